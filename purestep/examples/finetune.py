"""Fine-tune a Hugging Face language model on a text file with one example on each line."""

from __future__ import annotations

import codecs
import functools
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import purestep as ps
from purestep import optim
from purestep.examples._shared import argument_parser, needed

IGNORED = -100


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


def collate(tokenizer: Any, max_length: int, lines: list[str]) -> Any:
    """A batch as the tokenizer gives it, padded to its longest line."""
    ended = [line + tokenizer.eos_token for line in lines]
    return tokenizer(
        ended, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
    )


def loss_fn(model: nn.Module, batch: Any) -> tuple[ps.Mean, dict[str, Any]]:
    logits = model(**batch, use_cache=False).logits[:, :-1]
    targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)[:, 1:]
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    # Weighted by tokens, so that micro-batches of unequal lengths give the joined batch's update.
    loss = ps.Mean(total, (targets != IGNORED).sum())
    return loss, {"accuracy": ps.metrics.accuracy(logits, targets)}


def main(arguments: list[str] | None = None) -> list[dict[str, float]]:
    parser = argument_parser("finetune", __doc__, epochs=1)
    parser.add_argument("text", type=Path, help="the text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", help="where to export the model; by default <run-dir>/model")
    parser.add_argument("--steps", type=int, help="stop after this many micro-batches")
    parser.add_argument("--batch-size", type=int, default=4, help="lines in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches in an update")
    parser.add_argument("--max-length", type=int, default=128, help="tokens kept of each line")
    parser.add_argument("--lr", type=float, default=5e-5, help="AdamW's learning rate")
    parser.add_argument("--no-dropout", action="store_true", help="train without dropout")
    parser.add_argument("--no-shuffle", action="store_true", help="keep the file's order")
    # On a CPU, Inductor takes longer to compile this model than a short run takes to train it.
    parser.set_defaults(backend="eager")
    args = parser.parse_args(arguments)

    lines = read_lines(args.text)
    transformers = needed("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).to(args.device).train()
    if args.no_dropout:
        for module in model.modules():
            module.training = module is model  # a step keeps the parts that are in eval mode so
    if long := sum(len(ids) >= args.max_length for ids in tokenizer(lines)["input_ids"]):
        print(f"{long} of {len(lines)} lines are cut to {args.max_length} tokens (--max-length).")
    loader: DataLoader[str] = DataLoader(
        lines,  # type: ignore[arg-type]
        args.batch_size,
        shuffle=not args.no_shuffle,
        collate_fn=functools.partial(collate, tokenizer, args.max_length),
    )

    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(args.lr))
    init, step = ps.make_step(model, loss_fn, optimizer, accumulate=args.accumulate)
    state, history = ps.fit(
        ps.jit(step, donate=True, backend=args.backend, dynamic=True),
        init(seed=args.seed),
        loader,
        epochs=args.epochs,
        steps=args.steps,
        run_dir=args.run_dir,
        keep=1,
        log_every=10,
    )
    output = args.output or f"{args.run_dir}/model"
    trained: Any = ps.to_module(model, state)
    trained.save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(f"Load it with AutoModelForCausalLM.from_pretrained({output!r}).")
    return history


if __name__ == "__main__":
    main()
