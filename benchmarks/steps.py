"""The time of one step, beside hand-written loops and other libraries."""

from typing import Any

import torch
from torch import nn

from benchmarks import contenders, timing
from benchmarks.contenders import EAGER, HAND_WRITTEN, JAX, JITTED
from benchmarks.workloads import AVAILABLE, Workload

SCAN_LENGTH = 8
SCANNED = f"`ps.jit(ps.scan(step), donate=True)`, {SCAN_LENGTH} steps a call"


def contender(label: str, workload: Workload, model: nn.Module, batches: Any) -> timing.Contender:
    dtype = workload.dtype
    if label in HAND_WRITTEN:
        return contenders.hand_written(model, dtype, **HAND_WRITTEN[label])
    if label in contenders.OTHERS:
        return contenders.OTHERS[label](model, dtype)
    if label == JAX:
        from benchmarks.jax_peer import with_jax

        return with_jax(model, batches)
    init, step = contenders.pure(model, dtype)
    if label == SCANNED:
        return contenders.scanning(step, init(), SCAN_LENGTH)
    return timing.carrying({EAGER: step, JITTED: contenders.jitted(step)}[label], init())


def hand_written_labels(workload: Workload) -> list[str]:
    return [*HAND_WRITTEN, *[contenders.CUDA_GRAPH] * (workload.device == "cuda")]


def main(name: str) -> dict[str, list[float]]:
    workload = AVAILABLE[name]
    model, batches = workload.build()
    torch.compiler.reset()  # or an earlier workload would make the peers' sizes free
    peers = hand_written_labels(workload)
    labels = [*peers, contenders.ACCELERATE, contenders.TORCHOPT]
    labels += [JAX] * (workload.device == "cpu") + [EAGER, JITTED]
    labels += [SCANNED] * (name in ("mlp", "gpu_mlp"))  # elsewhere a call's cost does not count
    everyone = {label: contender(label, workload, model, batches) for label in labels}
    timing.check_losses(everyone, timing.learnable(batches), workload.tolerance)
    times = timing.interleaved(everyone, batches, workload.steps, rounds=41)
    return timing.report(workload.title, times, peers)
