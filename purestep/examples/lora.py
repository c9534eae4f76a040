"""Train a LoRA adapter for a Hugging Face language model, and watch what the model writes."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples._shared import (
    History,
    InitAndStep,
    Samples,
    argument_parser,
    fit,
    needed,
    positive,
    pretrained,
)

MODEL = "HuggingFaceTB/SmolLM2-135M"
WARMUP = 10


def read_text(path: Path | None) -> str:
    """A file's text, or else the parts of the language reference that Python's `help` shows."""
    if path is None:
        # Some topics quote others whole, and would put held-out text among the training text.
        paragraphs = "\n\n".join(topics.values()).split("\n\n")
        return "\n\n".join(dict.fromkeys(paragraphs))
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None


def cut(tokens: list[int], length: int, batch_size: int) -> tuple[Tensor, Tensor]:
    """Rows of ``length`` tokens: those to train on, and the last tenth, which is held out."""
    count = len(tokens) // length
    held_out = max(count // 10, 1)
    if count - held_out < batch_size:
        raise SystemExit(
            f"The text has {len(tokens)} tokens, too few for a batch and a held-out row. "
            "Give a longer --text, or a lower --length or --batch-size."
        )
    rows = torch.tensor(tokens[: count * length]).view(count, length)
    return rows[:-held_out], rows[-held_out:]


def with_adapter(base: nn.Module, rank: int) -> Any:
    """PEFT freezes the base, so the state shares its memory and a run saves it only once."""
    peft = needed("peft")
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config)


def loss_fn(model: nn.Module, tokens: Tensor) -> tuple[Any, dict[str, Any]]:
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    return output, {"perplexity": ps.metrics.perplexity(output.logits[:, :-1], tokens[:, 1:])}


def build(model: nn.Module, lr: float) -> InitAndStep:
    adamw = optim.adamw(optim.schedules.warmup(lr, steps=WARMUP))
    return ps.make_step(model, loss_fn, optim.chain(optim.clip_by_global_norm(1.0), adamw))


def main(arguments: list[str] | None = None) -> History:
    # No backend by default: a model this deep takes minutes to compile, and the run is short.
    parser = argument_parser("lora", __doc__, epochs=3, backend=None)
    add = parser.add_argument
    add("--model", default=MODEL, help="a hub name or a folder")
    add("--text", type=Path, metavar="FILE", help="UTF-8; without it, Python's language reference")
    add("--prompt", default="The return statement", help="how each sample begins")
    add("--output", help="where to save the best adapter; by default <run-dir>/adapter")
    add("--steps", type=positive, default=100, help="in total, across resumes")
    add("--validate-every", type=positive, default=25, metavar="STEPS", help="also for samples")
    add("--val-batches", type=positive, default=8, help="held-out batches in a validation")
    add("--batch-size", type=positive, default=2, help="rows in a batch")
    add("--length", type=positive, default=128, help="tokens in a row")
    add("--rank", type=positive, default=8, help="of the adapter")
    add("--lr", type=float, default=1e-3, help="AdamW's learning rate")
    args = parser.parse_args(arguments)
    if args.length < 2:
        parser.error("--length must be at least 2, as each token predicts the next")
    if not args.prompt.strip():
        parser.error("--prompt must have some text")

    text = read_text(args.text)
    base, tokenizer = pretrained(args.model)
    train, held_out = cut(tokenizer(text, verbose=False).input_ids, args.length, args.batch_size)
    # Most CPUs are slow in the 16 bits that models are published in.
    base.to(args.device, torch.float32 if args.device == "cpu" else None)
    torch.manual_seed(args.seed)
    model = with_adapter(base, args.rank)
    init, step = build(model, args.lr)

    unseen = list(held_out.split(args.batch_size))[: args.val_batches]
    before = ps.evaluate(step.evaluate, init(), unseen)["perplexity"]
    print(f"Held-out perplexity before: {before:.2f}")
    prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    state, history = fit(
        args,
        step,
        init(seed=args.seed),
        ps.data.batches(train, args.batch_size, seed=args.seed, drop_last=True),
        steps=args.steps,
        val_data=unseen,
        validate_every=ps.hooks.Every(steps=args.validate_every),
        hooks=[
            ps.hooks.KeepBest("val/perplexity"),
            Samples(model, tokenizer, prompt.to(args.device)),
        ],
        log_every=5,
        config=vars(args),
    )

    best = ps.load(f"{args.run_dir}/best", like=state)
    after = ps.evaluate(step.evaluate, best, unseen)["perplexity"]
    print(f"Held-out perplexity at its best, after step {int(best.step)}: {after:.2f}")
    output = args.output or f"{args.run_dir}/adapter"
    trained: Any = ps.to_module(model, best)
    trained.save_pretrained(output)
    print(f"Load it with peft.AutoPeftModelForCausalLM.from_pretrained({output!r}).")
    return list(history)


if __name__ == "__main__":
    main()
