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
from benchmarks import processes, timing

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS, LENGTH, IGNORED, LR = 8, 128, -100, 1e-4
WARM_UP, TIMED = 2, 4
PLAIN, COMPILED, PACKED = "Padded", "Padded, compiled model", "Packed by hand"
JITTED = "`ps.jit(step, donate=True)`"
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
    return peft.get_peft_model(model, config) if lora else model


def _padded_loss(model: Any, batch: Batch) -> torch.Tensor:
    return model(**batch, use_cache=False).loss


def _packed_loss(model: Any, batch: Batch) -> torch.Tensor:
    """One row of all real tokens. transformers tells its chats apart by their positions."""
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    real = batch["attention_mask"].bool()
    positions = torch.arange(LENGTH).expand_as(real)[real]
    tokens, labels = batch["input_ids"][real], F.pad(batch["labels"], (-1, 1), value=IGNORED)[real]
    output = base.model(tokens[None], position_ids=positions[None], use_cache=False)
    counts = labels != IGNORED
    logits = base.lm_head(output.last_hidden_state[0, counts])
    return F.cross_entropy(logits.float(), labels[counts])


def _contender(label: str, model: Any, dtype: torch.dtype | None) -> Callable[[Batch], Any]:
    if label == JITTED:
        precision = dtype and ps.Precision(dtype)
        init, step = ps.make_step(model, _padded_loss, ps.optim.adamw(LR), precision=precision)
        train = timing.carrying(ps.jit(step, donate=True, strict=True), init(donate=True))
        return lambda batch: train([batch])[0]
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, fused=True)
    loss_fn = _packed_loss if label == PACKED else _padded_loss
    model = torch.compile(model) if label == COMPILED else model

    def by_hand(batch: Batch) -> torch.Tensor:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return by_hand


def _run(label: str, lora: bool, dtype: str, shares: list[float]) -> list[Any]:
    """For each share of real tokens: seconds a step, the peak of memory so far, and the losses."""
    train = _contender(label, _model(lora), None if dtype == "float32" else getattr(torch, dtype))
    results = []
    for real in shares:
        times, losses = [], []
        for seed in range(WARM_UP * (not results) + TIMED):
            batch, started = _batch(real, seed), time.perf_counter()
            losses.append(float(train(batch)))
            times.append(time.perf_counter() - started)
        results.append([statistics.median(times[-TIMED:]), processes.peak_mebibytes("cpu"), losses])
    return results


def main(compiled: bool = False) -> None:
    shares, labels = [0.4, 0.65, 1.0], [PLAIN, *[COMPILED] * compiled, PACKED, JITTED]
    for lora, dtype in itertools.product((True, False), ("float32", "bfloat16")):
        runs = {x: processes.in_new_process(_run, x, lora, dtype, shares) for x in labels}
        losses = {label: run[0][2] for label, run in runs.items()}
        timing.require_same(losses, 1e-3 if dtype == "float32" else 2e-2)
        title = f"{'LoRA' if lora else 'All weights'}, {dtype}"
        timing.table(
            [title, *(f"Seconds, {share:.0%} real" for share in shares), "Peak MiB, 40% real"],
            (
                [label, *(f"{seconds:.2f}" for seconds, _, _ in run), f"{run[0][1]:.0f}"]
                for label, run in runs.items()
            ),
        )
