"""SmolLM2-135M on padded chats, beside a padded loop and one that removes the padding by hand."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers

import purestep as ps
from benchmarks import contenders, processes, timing

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS = 8
LENGTH = 128
IGNORED = -100
LR = 1e-4
WARM_UP = 2
TIMED = 4
PLAIN = "Padded"
COMPILED = "Padded, compiled model"
GRAPHED = "Padded, compiled model, with CUDA graphs"
PACKED = "Packed by hand"
JITTED = "`ps.jit(step, donate=True)`"
DYNAMIC = "`ps.jit(step, donate=True, dynamic=True)`"
Batch = dict[str, torch.Tensor]


def _batch(real: float, seed: int) -> Batch:
    """The longest row fills the batch, and the last five eighths of each row are labelled."""
    generator = torch.Generator().manual_seed(seed)
    mean = (real * ROWS - 1) / (ROWS - 1)
    spread = min(mean, 1 - mean) * 0.8 * (2 * torch.rand(ROWS, generator=generator) - 1)
    lengths = ((mean + spread - spread[1:].mean()) * LENGTH).round().clamp(8, LENGTH)
    lengths[0] = LENGTH
    positions = torch.arange(LENGTH)
    mask = positions < lengths[:, None]
    tokens = torch.randint(3, 49152, (ROWS, LENGTH), generator=generator) * mask
    labels = tokens.where(mask & (positions >= lengths[:, None] * 3 / 8), IGNORED)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def _model(lora: bool) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    if not lora:
        return model
    return peft.get_peft_model(model, config)


def _padded_loss(model: Any, batch: Batch) -> torch.Tensor:
    return model(**batch, use_cache=False).loss


def _packed_loss(model: Any, batch: Batch) -> torch.Tensor:
    """One row of all real tokens. transformers tells its chats apart by their positions."""
    base = model
    if isinstance(model, peft.PeftModel):
        base = model.get_base_model()
    real = batch["attention_mask"].bool()
    positions = torch.arange(LENGTH).expand_as(real)[real]
    tokens = batch["input_ids"][real]
    labels = F.pad(batch["labels"], (-1, 1), value=IGNORED)[real]
    output = base.model(tokens[None], position_ids=positions[None], use_cache=False)
    counts = labels != IGNORED
    logits = base.lm_head(output.last_hidden_state[0, counts])
    return F.cross_entropy(logits.float(), labels[counts])


def contender(label: str, model: Any, dtype: torch.dtype | None) -> Callable[[Batch], Any]:
    if label in (JITTED, DYNAMIC):
        precision = dtype and ps.Precision(dtype)
        init, step = ps.make_step(model, _padded_loss, ps.optim.adamw(LR), precision=precision)
        fast = ps.jit(step, donate=True, strict=True, dynamic=True if label == DYNAMIC else None)
        train = timing.carrying(fast, init(donate=True))
        return lambda batch: train([batch])[0]
    return _by_hand(label, model, dtype)


def _by_hand(label: str, model: Any, dtype: torch.dtype | None) -> Callable[[Batch], Any]:
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, fused=True)
    loss_fn = _packed_loss if label == PACKED else _padded_loss
    if label == COMPILED:
        model = torch.compile(model)
    if label == GRAPHED:
        model = torch.compile(model, mode="reduce-overhead")

    def by_hand(batch: Batch) -> torch.Tensor:
        with torch.autocast(batch["labels"].device.type, dtype, enabled=dtype is not None):
            loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().clone()  # the next replay of a CUDA graph overwrites its outputs

    return by_hand


def _run(label: str, lora: bool, dtype: str, shares: list[float]) -> list[Any]:
    """For each share of real tokens: seconds a step, the peak of memory so far, and the losses."""
    train = contender(label, _model(lora), None if dtype == "float32" else getattr(torch, dtype))
    results = []
    for real in shares:
        times = []
        losses = []
        for seed in range(WARM_UP * (not results) + TIMED):
            batch = _batch(real, seed)
            started = time.perf_counter()
            losses.append(float(train(batch)))
            times.append(time.perf_counter() - started)
        results.append([statistics.median(times[-TIMED:]), processes.peak_mebibytes("cpu"), losses])
    return results


def main(compiled: bool = False) -> dict[str, float]:
    """Returns the seconds for the chart: with LoRA, in float32, on 40% real tokens."""
    charted = {}
    shares = [0.4, 0.65, 1.0]
    labels = [PLAIN, *[COMPILED] * compiled, PACKED, JITTED]
    for lora, dtype in itertools.product((True, False), timing.DTYPES):
        runs = {x: processes.in_new_process(_run, x, lora, dtype, shares) for x in labels}
        losses = {label: run[0][2] for label, run in runs.items()}
        timing.require_same(losses, 1e-3 if dtype == "float32" else 2e-2)
        if lora and dtype == "float32":
            charted = {label: run[0][0] for label, run in runs.items()}
        title = f"{'LoRA' if lora else 'All weights'}, {dtype}"
        timing.table(
            [title, *(f"Seconds, {share:.0%} real" for share in shares), "Peak MiB, 40% real"],
            (
                [label, *(f"{seconds:.2f}" for seconds, _, _ in run), f"{run[0][1]:.0f}"]
                for label, run in runs.items()
            ),
        )
    return charted


def _head_peak(label: str, rows: int) -> float:
    words = 150_000
    width = 64
    layers = torch.nn.Embedding(1000, width), torch.nn.Linear(width, words), torch.nn.Flatten(0, 1)
    model = torch.nn.Sequential(*layers)
    batch = torch.randint(1000, (8, rows // 8)), torch.randint(words, (8, rows // 8))
    if label == JITTED:
        init, step = contenders.pure(model)
        train = timing.carrying(contenders.jitted(step), init(donate=True))
    else:
        train = timing.in_turn(contenders.hand_step(model, fused=True))
    train([batch] * 2)
    return processes.peak_mebibytes("cpu")


def head() -> None:
    """Peak memory with a vocabulary of 150,000 and every row labelled."""
    counts = 512, 5120
    timing.table(
        ["Loop", *(f"Peak MiB, {rows} rows" for rows in counts)],
        (
            [label, *(f"{processes.in_new_process(_head_peak, label, n):.0f}" for n in counts)]
            for label in (contenders.FUSED, JITTED)
        ),
    )
