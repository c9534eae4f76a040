"""Teach a chat model by GRPO (Shao et al., 2024) to answer a sum with the number alone."""

from __future__ import annotations

import argparse
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

import purestep as ps
from purestep import optim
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
CLIP = 0.2
UPDATES = 2
"""On each rollout, each with its own part of it."""

Batch = dict[str, Tensor]


def reward(answer: str, total: int) -> float:
    """Half for being right, and half for being brief."""
    is_right = re.findall(r"\d+", answer)[-1:] == [str(total)]
    return 0.5 * is_right + 0.5 * min(len(str(total)) / max(len(answer), 1), 1) * bool(answer)


def log_probabilities(model: nn.Module, batch: Batch) -> Tensor:
    mask = batch["attention_mask"]
    positions = (mask.cumsum(-1) - 1).clamp(min=0)  # as `generate` counts them
    inputs = {"attention_mask": mask, "position_ids": positions}
    return token_log_probabilities(model, batch["input_ids"], **inputs)


def loss_fn(model: nn.Module, batch: Batch) -> tuple[Any, dict[str, Any]]:
    ratios = (log_probabilities(model, batch) - batch["old"]).exp()
    advantages = batch["advantages"][:, None]
    is_answer = batch["is_answer"][:, 1:]
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = ps.Mean(-(gains * is_answer).sum(), is_answer.sum())
    return loss, {"reward": batch["rewards"], "tokens": ps.metrics.total(is_answer)}


def answered(args: argparse.Namespace, tokenizer: Any, model: Any, prompts: Batch) -> Batch:
    """Samples from the policy itself, whatever the model's own settings for generating."""
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    tokens = model.generate(**prompts, max_new_tokens=args.new_tokens, **sampling, **ends)
    given = prompts["attention_mask"]
    is_end = (tokens[:, given.shape[1] :] == tokenizer.eos_token_id).long()
    is_new = (is_end.cumsum(-1) - is_end == 0).long()  # up to the first end, and with it
    batch = {"input_ids": tokens, "attention_mask": torch.cat([given, is_new], 1)}
    batch["is_answer"] = torch.cat([torch.zeros_like(given), is_new], 1)
    return batch | {"old": log_probabilities(model, batch)}


def rollout(args: argparse.Namespace, tokenizer: Any, answer: Any, state: Any) -> list[Batch]:
    """Several answers to each of some sums. An answer's advantage is its lead in its group."""
    sums = torch.randint(1, 6, (args.prompts, 2)).repeat_interleave(args.group, 0).tolist()
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
    options = {"padding": True, "return_dict": True, "return_tensors": "pt"}
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)
    batch = answer(
        state, {key: prompts[key].to(state.device) for key in ("input_ids", "attention_mask")}
    )

    new_tokens = batch["input_ids"][:, prompts["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
    scores = [reward(text.strip(), a + b) for text, (a, b) in zip(texts, sums, strict=True)]
    batch["rewards"] = torch.tensor(scores, dtype=torch.float32, device=state.device)
    groups = batch["rewards"].view(-1, args.group)
    leads = groups - groups.mean(1, keepdim=True)
    batch["advantages"] = (leads / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    return [{key: x[part::UPDATES] for key, x in batch.items()} for part in range(UPDATES)]


def parsed(arguments: list[str] | None) -> argparse.Namespace:
    parser = argument_parser("grpo", __doc__, epochs=1)
    add = parser.add_argument
    add("--model", default=MODEL, help="a hub name or a folder")
    add("--output", help="where to export the adapter; by default <run-dir>/adapter")
    add("--steps", type=positive, default=30, help=f"in total; {UPDATES} for each rollout")
    add("--checkpoint-every", type=positive, default=5, metavar="STEPS")
    add("--prompts", type=positive, default=3, help="sums in a rollout")
    add("--group", type=positive, default=8, help="answers to each sum")
    add("--new-tokens", type=positive, default=12, help="the most in an answer")
    add("--rank", type=positive, default=8, help="of the adapter")
    add("--lr", type=float, default=5e-4, help="AdamW's learning rate")
    args = parser.parse_args(arguments)
    if args.group < 2:
        parser.error("--group must be at least 2, as an answer is judged against the others")
    return args


def main(arguments: list[str] | None = None) -> History:
    args = parsed(arguments)
    base, tokenizer = pretrained(args.model, args.device, torch.float32)
    tokenizer.padding_side = "left"
    model = with_lora(base, args.rank, args.seed)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(args.lr, weight_decay=0))
    init, step = ps.make_step(model, loss_fn, optimizer)
    answer = ps.make_apply(model, functools.partial(answered, args, tokenizer))
    state, history = ps.fit(
        ps.jit(step, donate=True, dynamic=True, backend=args.backend),
        init(seed=args.seed),
        ps.data.from_state(functools.partial(rollout, args, tokenizer, answer)),
        steps=args.steps,
        run_dir=args.run_dir,
        checkpoint_every=args.checkpoint_every,
        log_every=UPDATES,
        config=vars(args),
    )
    export(model, state, tokenizer, args.output or f"{args.run_dir}/adapter")
    return list(history)


if __name__ == "__main__":
    main()
