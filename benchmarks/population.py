"""Many small models under vmap, against the same runs one after another."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

import purestep as ps
from benchmarks import contenders, timing
from benchmarks.workloads import CPU

MEMBERS = 32
BY_HAND = "Fused AdamW, in turn"
IN_TURN = "`ps.jit(step, donate=True)`, in turn"
TOGETHER = "`ps.jit(ps.vmap(step), donate=True)`"


def _each(members: list[timing.Contender]) -> timing.Contender:
    """Each member takes all the batches before the next starts, so its weights stay in cache."""
    return lambda batches: [train(batches)[-1] for train in members]


def main() -> None:
    workload = CPU["mlp"]
    model, batches = workload.build()
    init, step = contenders.pure(model)
    models = [workload.model() for _ in range(MEMBERS)]
    states = [init().replace(params=copy.deepcopy(one).state_dict()) for one in models]
    fast = contenders.jitted(step)
    mapped = contenders.jitted(ps.vmap(step))
    population = ps.stack(states)

    def together(batches: Sequence[Any]) -> torch.Tensor:
        nonlocal population
        for batch in batches:
            population, metrics = mapped(population, batch)
        return metrics["loss"].compute()

    everyone = {
        BY_HAND: _each([contenders.hand_written(one, fused=True) for one in models]),
        IN_TURN: _each([timing.carrying(fast, state) for state in states]),
        TOGETHER: together,
    }
    timing.check_losses(everyone, timing.learnable(batches))
    times = timing.interleaved(everyone, batches, steps=20)
    timing.report(f"{MEMBERS} of the {workload.title}", times, [BY_HAND])
