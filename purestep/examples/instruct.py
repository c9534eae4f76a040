"""Tune a chat model on conversations. It learns the assistant's answers, and not the prompts."""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import random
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
    needed,
    positive,
    pretrained,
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
    if tokenizer.chat_template is None:
        raise SystemExit(f"{tokenizer.name_or_path} has no chat template. Give another --model.")
    rows = []
    for place, chat in chats.items():
        try:
            rows.append(_chats.tokenized(tokenizer, chat, max_length))
        except (ValueError, needed("jinja2").TemplateError) as error:
            raise SystemExit(f"{place} does not fit the model's chat template: {error}") from None
    answered = [row for row in rows if (row.labels != IGNORED).any()]
    if full := sum(len(row.labels) == max_length for row in rows):
        print(
            f"{full} of {len(rows)} chats fill --max-length {max_length}, and are cut there. "
            f"{len(rows) - len(answered)} of them are left out, as no answer remains."
        )
    return answered


def loaders(
    args: argparse.Namespace, chats: dict[str, Chat], tokenizer: Any
) -> tuple[DataLoader[Any], list[Batch]]:
    """The batches to train on, and those that are held out: the same on every run."""
    rows: Any = rows_of(chats, tokenizer, args.max_length)
    size = args.batch_size
    # Whole batches only. A last batch of one row would need graphs of its own.
    held_out = size * min(args.val_batches, max(len(rows) // (10 * size), 1))
    if len(rows) < held_out + size:
        raise SystemExit(
            f"There are {len(rows)} chats to learn from, too few for a batch and a held-out batch. "
            "Give more chats, or a lower --batch-size."
        )
    random.Random(0).shuffle(rows)
    collate = functools.partial(_chats.padded, tokenizer.pad_token_id)
    train = DataLoader(rows[held_out:], size, shuffle=True, drop_last=True, collate_fn=collate)
    return train, [collate(rows[at : at + size]) for at in range(0, held_out, size)]


def held_out_loss(step: Any, state: ps.TrainState, batches: list[Batch]) -> float:
    return float(ps.evaluate(step.evaluate, state, batches)["loss"])


def chats_digest(chats: dict[str, Chat], run_dir: str) -> str:
    """For the run's config. With other chats, a resumed run might validate on learned ones."""
    digest = hashlib.sha256(json.dumps(list(chats.values())).encode()).hexdigest()[:16]
    config = Path(run_dir, "config.json")
    if config.is_file() and json.loads(config.read_bytes()).get("chats_digest", digest) != digest:
        raise SystemExit(f"The run in {run_dir} began with other chats. Give a new --run-dir.")
    return digest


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
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> History:
    args = parsed(arguments)
    chats = _chats.read_chats(args.chats) if args.chats else _chats.docstring_chats()
    digest = chats_digest(chats, args.run_dir)
    model, tokenizer = pretrained(args.model)
    train, held_out = loaders(args, chats, tokenizer)
    # Models are published in 16 bits, in which most of a small update would round away.
    model.to(args.device, torch.float32)
    init, step = build(model, args.lr, args.accumulate)
    # With every size left free, a batch of 64 or 128 tokens needs no graph of its own.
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

    output = args.output or f"{args.run_dir}/model"
    trained: Any = ps.to_module(model, state)
    trained.save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(f"Load it with AutoModelForCausalLM.from_pretrained({output!r}).")
    return list(history)


if __name__ == "__main__":
    main()
