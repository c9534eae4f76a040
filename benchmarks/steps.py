"""The time of one step, beside hand-written loops and other libraries."""

import copy
from typing import Any

import torch
from torch import nn

from benchmarks import contenders, timing
from benchmarks.contenders import COMPILED_LOSS, CUDA_GRAPH, EAGER, HAND_WRITTEN, JAX, JITTED
from benchmarks.workloads import CPU, OTHER_MODELS, Workload

SCAN_LENGTH = 8
SCANNED = f"`ps.jit(ps.scan(step), donate=True)`, {SCAN_LENGTH} steps a call"


def contender(
    label: str, workload: Workload, model: nn.Module, batches: Any, *, in_place: bool = False
) -> timing.Contender:
    """With ``in_place``, a hand-written loop trains ``model`` itself, and not a copy."""
    dtype = workload.dtype
    loops = HAND_WRITTEN | {COMPILED_LOSS: contenders.WITH_COMPILED_LOSS}
    if label in loops or label == CUDA_GRAPH:
        own = model if in_place else copy.deepcopy(model)
        if label == CUDA_GRAPH:
            return contenders.cuda_graphed(own, dtype)
        return timing.in_turn(contenders.hand_step(own, dtype, **loops[label]))
    if label in contenders.OTHERS:
        return contenders.OTHERS[label](model, dtype)
    if label == JAX:
        from benchmarks.jax_peer import with_jax

        return with_jax(model, batches, workload.device)
    init, step = contenders.pure(model, dtype)
    if label == SCANNED:
        return contenders.scanning(step, init(), SCAN_LENGTH)
    return timing.carrying({EAGER: step, JITTED: contenders.jitted(step)}[label], init())


def hand_written_labels(workload: Workload) -> list[str]:
    return [*HAND_WRITTEN, *[COMPILED_LOSS, CUDA_GRAPH] * (workload.device == "cuda")]


def main(name: str) -> None:
    workload = CPU[name]
    model, batches = workload.build()
    torch.compiler.reset()  # or an earlier workload would make the peers' sizes free
    peers = hand_written_labels(workload)
    labels = [*peers, contenders.ACCELERATE, contenders.TORCHOPT]
    labels += [JAX, EAGER, JITTED]
    labels += [SCANNED] * (name == "mlp")  # elsewhere a call's cost does not count
    everyone = {label: contender(label, workload, model, batches) for label in labels}
    timing.check_losses(everyone, timing.learnable(batches), workload.tolerance)
    times = timing.interleaved(everyone, batches, workload.steps, rounds=41)
    timing.report(workload.title, times, peers)


def beside_a_plain_loop(name: str) -> None:
    workload = OTHER_MODELS[name]
    model, batches = workload.build()
    labels = [contenders.FUSED, EAGER, JITTED]
    everyone = {label: contender(label, workload, model, batches) for label in labels}
    timing.check_losses(everyone, timing.learnable(batches), workload.tolerance)
    timing.report(workload.title, timing.interleaved(everyone, batches, workload.steps), labels[:1])
