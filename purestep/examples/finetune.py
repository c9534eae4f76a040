"""Fine-tune a Hugging Face language model on a text file with one example on each line."""

from __future__ import annotations

import codecs
import functools
import random
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import purestep as ps
from purestep import optim
from purestep.examples._shared import History, InitAndStep, argument_parser, pretrained

IGNORED = -100
MODEL = "distilbert/distilgpt2"


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 or UTF-16 file that are not blank."""
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} is not UTF-8 text: it has NUL bytes. Save it as UTF-8.")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        raise SystemExit(f"{path} has no text in it.")
    return lines


def split(lines: list[str], fraction: float) -> tuple[list[str], list[str]]:
    """The lines to train on and those held out, in the file's order and the same on every run."""
    count = int(len(lines) * fraction + 1e-9)  # 100 * 0.29 is just under 29
    chosen = set(random.Random(0).sample(range(len(lines)), count))
    kept = [line for at, line in enumerate(lines) if at not in chosen]
    return kept, [lines[at] for at in sorted(chosen)]


def collate(tokenizer: Any, max_length: int, lines: list[str], rows: int = 1) -> Any:
    """A batch as the tokenizer gives it, filled up to ``rows`` with lines that have no target.

    Its length is a multiple of 8, so that lengths recur and a GPU can replay their CUDA graphs.
    """
    ended = [line + tokenizer.eos_token for line in lines + [""] * (rows - len(lines))]
    tokens = tokenizer(ended, truncation=True, max_length=max_length)
    return tokenizer.pad(tokens, pad_to_multiple_of=8, return_tensors="pt")


def loss_fn(model: nn.Module, batch: Any) -> tuple[ps.Mean, dict[str, Any]]:
    logits = model(**batch, use_cache=False).logits[:, :-1]
    targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)[:, 1:]
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    # Weighted by tokens, so that micro-batches of unequal lengths give the joined batch's update.
    loss = ps.Mean(total, (targets != IGNORED).sum())
    return loss, {"accuracy": ps.metrics.accuracy(logits, targets)}


def build(model: nn.Module, lr: float, accumulate: int) -> InitAndStep:
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(lr))
    return ps.make_step(model, loss_fn, optimizer, accumulate=accumulate)


def compiled(step: Any, **options: Any) -> Any:
    """With every size dynamic, so that all lengths and a short last batch share their graphs."""
    return ps.jit(step, donate=True, dynamic=True, **options)


def main(arguments: list[str] | None = None) -> History:
    parser = argument_parser("finetune", __doc__, epochs=1)
    parser.add_argument("text", type=Path, help="the text file")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--output", help="where to export the model; by default <run-dir>/model")
    parser.add_argument("--steps", type=int, help="stop after this many micro-batches")
    parser.add_argument("--batch-size", type=int, default=4, help="lines in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches in an update")
    parser.add_argument("--max-length", type=int, default=128, help="tokens kept of each line")
    parser.add_argument("--lr", type=float, default=5e-5, help="AdamW's learning rate")
    parser.add_argument("--no-dropout", action="store_true", help="train without dropout")
    parser.add_argument("--no-shuffle", action="store_true", help="keep the file's order")
    purpose = "of the lines, rounded down, to measure the loss on and not to train on"
    parser.add_argument("--held-out", type=float, default=0.1, metavar="FRACTION", help=purpose)
    args = parser.parse_args(arguments)
    if not 0 <= args.held_out < 1:
        parser.error(f"--held-out must be at least 0 and below 1, but is {args.held_out}")

    lines = read_lines(args.text)
    model, tokenizer = pretrained(args.model)
    model.to(args.device)
    if args.no_dropout:
        for module in model.modules():
            # A step keeps parts in eval mode, and would take layers with weights for an oversight.
            module.training = module is model or any(True for _ in module.parameters(False))
    long = sum(len(ids) >= args.max_length for ids in tokenizer(lines)["input_ids"])
    if long:
        print(f"{long} of {len(lines)} lines are cut to {args.max_length} tokens (--max-length).")
    lines, held_out = split(lines, args.held_out)
    # A last batch of one line would be compiled by itself, as a size of 1 is never dynamic.
    as_batch = functools.partial(collate, tokenizer, args.max_length, rows=min(args.batch_size, 2))
    dataset: Any = lines  # a list is all that a DataLoader needs
    loader = DataLoader(dataset, args.batch_size, shuffle=not args.no_shuffle, collate_fn=as_batch)
    starts = range(0, len(held_out), args.batch_size)
    unseen = [as_batch(held_out[at : at + args.batch_size]) for at in starts]

    init, step = build(model, args.lr, args.accumulate)
    state = init(seed=args.seed, donate=True)
    if unseen:
        before = ps.evaluate(step.evaluate, state, unseen)["loss"]
        print(f"Training on {len(lines)} lines, with {len(held_out)} held out.")
        print(f"Held-out loss before: {before:.4f}")
    else:
        print(f"Training on all {len(lines)} lines, so there is no held-out loss (--held-out).")
    state, history = ps.fit(
        compiled(step, backend=args.backend),
        state,
        loader,
        epochs=args.epochs,
        steps=args.steps,
        val_data=unseen or None,
        # Uncompiled: a few forward passes take less time than compiling them would.
        eval_step=step.evaluate if unseen else None,
        compile=False,
        run_dir=args.run_dir,
        keep=1,
        log_every=10,
    )
    if unseen:
        print(f"Held-out loss after: {ps.evaluate(step.evaluate, state, unseen)['loss']:.4f}")
    output = args.output or f"{args.run_dir}/model"
    trained: Any = ps.to_module(model, state)
    trained.save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(f"Load it with AutoModelForCausalLM.from_pretrained({output!r}).")
    return history


if __name__ == "__main__":
    main()
