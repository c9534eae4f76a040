"""Teach a chat model preferences by DPO (Rafailov et al., 2023), with a LoRA adapter."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples import _chats
from purestep.examples._chats import IGNORED, Chat, Row
from purestep.examples._shared import (
    History,
    argument_parser,
    export,
    positive,
    pretrained,
    token_log_probabilities,
    with_lora,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Batch = dict[str, Tensor]
"""The chats with the chosen answers, and then those with the rejected ones."""


def answer_log_probabilities(model: nn.Module, batch: Batch) -> Tensor:
    each = token_log_probabilities(
        model, batch["input_ids"], attention_mask=batch["attention_mask"]
    )
    return (each * (batch["labels"][:, 1:] != IGNORED)).sum(-1)


def loss_fn(beta: float, model: Any, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Here ``model`` is the policy. Without its adapter, it is the reference."""
    with torch.no_grad(), model.disable_adapter():
        reference = answer_log_probabilities(model, batch)
    rewards = beta * (answer_log_probabilities(model, batch) - reference)
    chosen, rejected = rewards.view(2, -1)
    margins = chosen - rejected
    return -F.logsigmoid(margins).mean(), {"accuracy": (margins > 0).float(), "margin": margins}


def rows_of(
    pairs: dict[str, tuple[Chat, Chat]], tokenizer: Any, max_length: int
) -> list[list[Row]]:
    """The pairs as tokens, but for those that are cut before an answer."""
    rows = [
        [_chats.row_of(place, chat, tokenizer, max_length) for chat in pair]
        for place, pair in pairs.items()
    ]
    answered = [pair for pair in rows if all((row.labels != IGNORED).any() for row in pair)]
    lost = len(rows) - len(answered)
    if lost:
        print(f"{lost} of {len(rows)} pairs are left out, as their prompts fill --max-length.")
    return answered


def collate(pad_token_id: int, pairs: list[list[Row]]) -> Batch:
    chosen, rejected = zip(*pairs, strict=True)
    return _chats.padded(pad_token_id, [*chosen, *rejected])


def parsed(arguments: list[str] | None) -> argparse.Namespace:
    parser = argument_parser("dpo", __doc__, epochs=1)
    add = parser.add_argument
    add("pairs", nargs="?", type=Path, help="JSON Lines; without it, Python's own docstrings")
    add("--model", default=MODEL, help="a hub name or a folder")
    add("--output", help="where to export the adapter; by default <run-dir>/adapter")
    add("--steps", type=positive, help="stop after this many batches, across resumes")
    add("--validate-every", type=positive, default=50, metavar="STEPS")
    add("--val-batches", type=positive, default=8, help="the most batches to hold out")
    add("--batch-size", type=positive, default=4, help="pairs in a batch")
    add("--max-length", type=positive, default=192, help="tokens kept of each chat")
    add("--rank", type=positive, default=16, help="of the adapter")
    add("--beta", type=float, default=0.1, help="how close to stay to the reference")
    add("--lr", type=float, default=1e-4, help="AdamW's learning rate")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> History:
    args = parsed(arguments)
    if args.pairs:
        pairs = _chats.read_pairs(args.pairs)
    else:
        pairs = _chats.docstring_pairs()
    digest = _chats.digest_of(pairs, args.run_dir)
    base, tokenizer = pretrained(args.model, args.device, torch.float32)
    rows = rows_of(pairs, tokenizer, args.max_length)
    train, held_out = _chats.loaders(args, rows, functools.partial(collate, tokenizer.pad_token_id))

    model = with_lora(base, args.rank, args.seed)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):  # its noise would count as a reward
            layer.eval()
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(args.lr, weight_decay=0))
    init, step = ps.make_step(model, functools.partial(loss_fn, args.beta), optimizer)
    fast = ps.jit(step, donate=True, dynamic=True, backend=args.backend)
    state, history = ps.fit(
        fast,
        init(seed=args.seed),
        train,
        epochs=args.epochs,
        steps=args.steps,
        val_data=held_out,
        validate_every=ps.hooks.Every(steps=args.validate_every),
        run_dir=args.run_dir,
        keep=1,
        log_every=10,
        config=vars(args) | {"chats_digest": digest},
    )
    accuracy = ps.evaluate(fast.evaluate, state, held_out)["accuracy"]
    print(f"Of the held-out pairs, it rewards the chosen answer more in {accuracy:.0%}.")
    export(model, state, tokenizer, args.output or f"{args.run_dir}/adapter")
    return list(history)


if __name__ == "__main__":
    main()
