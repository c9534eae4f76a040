"""Tune a chat model on conversations. It learns the assistant's answers, and not the prompts."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import purestep as ps
from purestep import optim
from purestep.examples import _chats
from purestep.examples._chats import IGNORED, Chat, Row
from purestep.examples._shared import (
    History,
    InitAndStep,
    Samples,
    argument_parser,
    export,
    positive,
    pretrained,
    with_lora,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARMUP = 10

Batch = dict[str, Tensor]


def loss_fn(model: nn.Module, batch: Batch) -> Any:
    """From the whole output, the step learns how many labels count, and weighs the batch so."""
    return model(**batch, use_cache=False)


def build(model: nn.Module, lr: float, accumulate: int) -> InitAndStep:
    adamw = optim.adamw(optim.schedules.warmup(lr, steps=WARMUP))
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), adamw)
    return ps.make_step(model, loss_fn, optimizer, accumulate=accumulate)


def rows_of(chats: dict[str, Chat], tokenizer: Any, max_length: int) -> list[Row]:
    """The chats as tokens, but for those that are cut before their first answer."""
    rows = [_chats.row_of(place, chat, tokenizer, max_length) for place, chat in chats.items()]
    answered = [row for row in rows if (row.labels != IGNORED).any()]
    full = sum(len(row.labels) == max_length for row in rows)
    if full:
        print(
            f"{full} of {len(rows)} chats fill --max-length {max_length}, and are cut there. "
            f"{len(rows) - len(answered)} of them are left out, as no answer remains."
        )
    return answered


def loaders(
    args: argparse.Namespace, chats: dict[str, Chat], tokenizer: Any
) -> tuple[DataLoader[Any], list[Batch]]:
    if args.pack:
        collate = _chats.packed
    else:
        collate = functools.partial(_chats.padded, tokenizer.pad_token_id)
    return _chats.loaders(args, rows_of(chats, tokenizer, args.max_length), collate)


def held_out_loss(step: Any, state: ps.TrainState, batches: list[Batch]) -> float:
    return float(ps.evaluate(step.evaluate, state, batches)["loss"])


def parsed(arguments: list[str] | None) -> argparse.Namespace:
    parser = argument_parser("instruct", __doc__, epochs=1)
    add = parser.add_argument
    add("chats", nargs="?", type=Path, help="JSON Lines; without it, Python's own docstrings")
    add("--model", default=MODEL, help="a hub name or a folder")
    add("--prompt", default="What does zlib.crc32 do in Python?", help="for the samples")
    add("--output", help="where to export the model; by default <run-dir>/model")
    add("--steps", type=positive, help="stop after this many batches, across resumes")
    add("--validate-every", type=positive, default=50, metavar="STEPS", help="also for samples")
    add("--val-batches", type=positive, default=8, help="the most batches to hold out")
    add("--batch-size", type=positive, default=4, help="chats in a batch")
    add("--accumulate", type=positive, default=2, help="batches in an update")
    add("--max-length", type=positive, default=256, help="tokens kept of each chat")
    add("--lr", type=float, default=1e-4, help=f"AdamW's rate, reached after {WARMUP} updates")
    add("--lora", type=positive, metavar="RANK", help="train and export only an adapter")
    add("--quantize", type=int, choices=(4, 8), metavar="BITS", help="the base: 4 or 8")
    add("--pack", action="store_true", help="join a batch's chats in one row, with no padding")
    args = parser.parse_args(arguments)
    if args.quantize and not args.lora:
        parser.error("--quantize freezes the model, so it needs --lora RANK")
    return args


def main(arguments: list[str] | None = None) -> History:
    args = parsed(arguments)
    if args.chats:
        chats = _chats.read_chats(args.chats)
    else:
        chats = _chats.docstring_chats()
    digest = _chats.digest_of(chats, args.run_dir)
    # Models are published in 16 bits, in which most of a small update would round away.
    model, tokenizer = pretrained(args.model, args.device, torch.float32, args.quantize)
    train, held_out = loaders(args, chats, tokenizer)
    if args.lora:
        model = with_lora(model, args.lora, args.seed)
    init, step = build(model, args.lr, args.accumulate)
    # With every size dynamic, a batch of 64 or 128 tokens needs no graph of its own.
    fast = ps.jit(step, donate=True, dynamic=True, backend=args.backend)

    state = init(seed=args.seed, donate=True)
    print(f"Training on {len(train)} batches an epoch, with {len(held_out)} held out.")
    print(f"Held-out loss before: {held_out_loss(fast, state, held_out):.4f}")
    question = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    state, history = ps.fit(
        fast,
        state,
        train,
        epochs=args.epochs,
        steps=args.steps,
        val_data=held_out,
        validate_every=ps.hooks.Every(steps=args.validate_every),
        hooks=[Samples(model, tokenizer, prompt.to(args.device))],
        run_dir=args.run_dir,
        keep=1,
        log_every=10,
        config=vars(args) | {"chats_digest": digest},
    )
    print(f"Held-out loss after: {held_out_loss(fast, state, held_out):.4f}")
    print(f"Graphs: {fast.compilations} to train, {fast.evaluate.compilations} to validate.")

    export(model, state, tokenizer, args.output or f"{args.run_dir}/model")
    return list(history)


if __name__ == "__main__":
    main()
