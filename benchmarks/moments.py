"""AdamW with smaller moments: the held-out loss, the moments' memory, and the time of a step."""

import statistics
from typing import Any

import torch
from torchao.optim import AdamW8bit

import purestep as ps
from benchmarks import contenders, convergence, models, prose, timing, workloads
from purestep import optim

DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "int8": torch.int8}
TORCHAO = "torchao's `AdamW8bit`"


def _moment_bytes(dtype: torch.dtype | None) -> int:
    params = dict(convergence.gpt(0).named_parameters())
    slots = optim.adamw(moment_dtype=dtype).init(params).slots
    return sum(moment.nbytes for slot in slots.values() for moment in slot.values())


def _losses() -> None:
    """`convergence`'s full run, at AdamW's tuned rate."""
    train, held_out = prose.texts(convergence.HELD_OUT)
    rows = []
    for name, dtype in DTYPES.items():
        run = convergence.trainer(lambda _, own=dtype: convergence.adamw(own), train, held_out)
        losses = [
            run(convergence.METHODS["AdamW"][1], x, convergence.STEPS).loss
            for x in convergence.SEEDS
        ]
        share = _moment_bytes(dtype) / _moment_bytes(None)
        rows.append(
            [
                name,
                ", ".join(f"{x:.3f}" for x in losses),
                f"{statistics.mean(losses):.3f}",
                f"{share:.3f}",
            ]
        )
    timing.table(["Moments", "Held-out losses", "Their mean", "Share of float32's memory"], rows)


def _with_torchao(model: torch.nn.Module) -> Any:
    optimizer = AdamW8bit(model.parameters(), 1e-3)

    def train(batch: Any) -> torch.Tensor:
        loss = models.cross_entropy(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return timing.in_turn(train)


def _times() -> None:
    workload = workloads.CPU["gpt"]
    model, batches = workload.build()
    loops = {}
    for name, dtype in DTYPES.items():
        init, step = ps.make_step(
            model, models.cross_entropy, optim.adamw(1e-3, moment_dtype=dtype)
        )
        loops[f"`ps.jit`, {name}"] = timing.carrying(contenders.jitted(step), init())
    loops[TORCHAO] = _with_torchao(workload.build()[0])
    timing.check_losses(loops, timing.learnable(batches), tolerance=1e-2)
    timing.report(workload.title, timing.interleaved(loops, batches, 4), [TORCHAO])


def main() -> None:
    _losses()
    _times()
