"""SFT and DPO beside TRL's trainers, QLoRA beside a hand-written loop, and generating."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import purestep as ps
from benchmarks import processes, timing
from purestep import optim
from purestep.examples import _chats, dpo, instruct
from purestep.examples._chats import IGNORED
from purestep.examples._shared import pretrained, with_lora

STEPS = 20
BATCH = 4
LENGTH = 192
RANK = 16
LR = 1e-4
BETA = 0.1
OURS = "purestep"
UNCHECKPOINTED = {"activation_checkpointing": False}
TRL = {
    "SFT": {
        "TRL, defaults": {},
        "TRL, no checkpointing": UNCHECKPOINTED,
        "The same, `padding_free`": UNCHECKPOINTED | {"padding_free": True},
    },
    "DPO": {
        "TRL, defaults": {},
        "TRL, no checkpointing": UNCHECKPOINTED,
        "The same, `precompute_ref_log_probs`": UNCHECKPOINTED | {"precompute_ref_log_probs": True},
    },
}
Result = tuple[list[float], list[float], float]
"""The losses, the seconds of each step, and the peak of memory."""


def _job(kind: str) -> tuple[Any, Any, list[Any]]:
    """The model, its tokenizer, and the rows or pairs of rows in the order of training."""
    base, tokenizer = pretrained(instruct.MODEL, dtype=torch.float32)
    if kind == "SFT":
        rows = instruct.rows_of(_chats.docstring_chats(), tokenizer, LENGTH)
    else:
        rows = dpo.rows_of(_chats.docstring_pairs(), tokenizer, LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return with_lora(base, RANK, 0), tokenizer, [rows[at] for at in order[: STEPS * BATCH]]


def _timed(train: Callable[[Any], Any], batches: list[Any]) -> Result:
    losses = []
    seconds = []
    for batch in batches:
        started = time.perf_counter()
        losses.append(float(train(batch)))
        seconds.append(time.perf_counter() - started)
    return losses, seconds, processes.peak_mebibytes("cpu")


def _ours(kind: str, bf16: bool) -> Result:
    model, tokenizer, rows = _job(kind)
    collate = _chats.padded if kind == "SFT" else dpo.collate
    batches = [
        collate(tokenizer.pad_token_id, rows[at : at + BATCH]) for at in range(0, len(rows), BATCH)
    ]
    if kind == "SFT":
        loss_fn = instruct.loss_fn
    else:
        loss_fn = functools.partial(dpo.loss_fn, BETA)
    adamw = optim.adamw(optim.schedules.linear(LR, steps=STEPS), weight_decay=0)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), adamw)
    precision = ps.Precision(torch.bfloat16) if bf16 else None
    init, step = ps.make_step(model, loss_fn, optimizer, precision=precision)
    train = timing.carrying(ps.jit(step, donate=True, dynamic=True, strict=True), init())
    return _timed(lambda batch: train([batch])[0], batches)


def _record(row: Any) -> dict[str, list[int]]:
    """One of purestep's rows, or a pair, as TRL's collators take it."""
    if isinstance(row, _chats.Row):
        return {name: tokens.tolist() for name, tokens in row._asdict().items()}
    prompt = int((row[0].labels == IGNORED).sum())
    chosen, rejected = (one.input_ids.tolist() for one in row)
    return {
        "prompt_ids": chosen[:prompt],
        "chosen_ids": chosen[prompt:],
        "rejected_ids": rejected[prompt:],
    }


def _theirs(kind: str, bf16: bool, label: str) -> Result:
    import datasets
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.started)

    class Trainer(getattr(trl, f"{kind}Trainer")):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset  # it has the very tokens that purestep gets

    model, tokenizer, rows = _job(kind)
    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = getattr(trl, f"{kind}Config")(
            folder,
            use_cpu=True,
            bf16=bf16,
            learning_rate=LR,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            **TRL[kind][label],
        )
        data = datasets.Dataset.from_list(list(map(_record, rows)))
        trainer = Trainer(
            model,
            args=settings,
            train_dataset=data,
            processing_class=tokenizer,
            callbacks=[Clock()],
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, seconds, processes.peak_mebibytes("cpu")


def _seconds(run: Result) -> float:
    """The first two steps are left out, as they compile and warm up."""
    return statistics.mean(run[1][2:])


def _table(title: str, runs: dict[str, Result], tolerance: float) -> None:
    expected = next(iter(runs.values()))[0]
    rows = []
    for label, (losses, _, peak) in runs.items():
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
        rows.append(
            [
                label,
                f"{_seconds(runs[label]):.2f}",
                f"{peak:.0f}",
                f"{losses[-1]:.4f}",
                f"{gap:.1e}",
            ]
        )
    timing.table([title, "Seconds a step", "Peak MiB", "Last loss", "Largest gap in a loss"], rows)
    timing.require_same({label: run[0] for label, run in runs.items()}, tolerance)


def beside_trl(kind: str) -> dict[str, float]:
    """Returns the seconds in float32, for the chart."""
    seconds = {}
    for dtype in timing.DTYPES:
        bf16 = dtype == "bfloat16"
        runs = {label: processes.in_new_process(_theirs, kind, bf16, label) for label in TRL[kind]}
        runs[OURS] = processes.in_new_process(_ours, kind, bf16)
        _table(f"{kind}, {dtype}", runs, 5e-2 if bf16 else 1e-3)
        seconds[dtype] = {label: _seconds(run) for label, run in runs.items()}
    return seconds["float32"]


def _qlora(label: str) -> Result:
    base, tokenizer = pretrained(instruct.MODEL, dtype=torch.float32, bits=4)
    model = with_lora(base, RANK, 0)
    rows = instruct.rows_of(_chats.docstring_chats(), tokenizer, LENGTH)[: 8 * BATCH]
    batches = [_chats.padded(tokenizer.pad_token_id, rows[at::8]) for at in range(8)]
    if label != "By hand":
        init, step = ps.make_step(model, instruct.loss_fn, optim.adamw(LR))
        if label != "`step`":
            step = ps.jit(step, donate=True, dynamic=True, strict=True)
        train = timing.carrying(step, init(donate=True))
        return _timed(lambda batch: train([batch])[0], batches)
    optimizer = torch.optim.AdamW(
        [x for x in model.parameters() if x.requires_grad], LR, fused=True
    )

    def by_hand(batch: Any) -> torch.Tensor:
        loss = instruct.loss_fn(model, batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return _timed(by_hand, batches)


def qlora() -> None:
    labels = "By hand", "`step`", "`ps.jit(step, donate=True)`"
    _table("QLoRA", {label: processes.in_new_process(_qlora, label) for label in labels}, 1e-3)


def generation() -> None:
    """Greedy, so that all must give the same tokens."""
    model, tokenizer = pretrained(instruct.MODEL, dtype=torch.float32)
    prompt = dict(tokenizer(["def fibonacci(n):"] * 4, return_tensors="pt"))
    state = ps.init_state(model, optim.sgd())
    count = 32
    compiled = transformers.CompileConfig(mode="default")
    compiled._compile_all_devices = True  # transformers otherwise compiles only on a GPU

    def write(model: Any, prompt: Any, **options: Any) -> torch.Tensor:
        return model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, **options)

    static = functools.partial(write, cache_implementation="static", compile_config=compiled)
    writers = {
        "`model.generate`": functools.partial(write, model.eval()),
        "Through `make_apply`": functools.partial(ps.make_apply(model, write), state),
        "The same, compiled with a static cache": functools.partial(
            ps.make_apply(model, static), state
        ),
    }
    loops = {name: timing.in_turn(lambda x, own=own: own(x).sum()) for name, own in writers.items()}
    timing.check_losses(loops, [prompt] * 2, tolerance=0)
    times = timing.interleaved(loops, [prompt], 1, rounds=7)
    timing.report(f"4×{count} new tokens", times, ["`model.generate`"])
