"""One workload on a GPU: time, launches, peak memory and the time to the first step."""

import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from benchmarks import processes, steps, timing
from benchmarks.contenders import COMPILED_LOSS, CUDA_GRAPH, EAGER, FUSED, JAX, JITTED
from benchmarks.workloads import GPU, Workload

PEERS = [FUSED, COMPILED_LOSS, CUDA_GRAPH]
ROUNDS = 21


def _prepared(name: str) -> tuple[Workload, nn.Module, list[Any]]:
    torch.backends.cudnn.benchmark = True
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU
    return GPU[name], *GPU[name].build()


def _jax_has_a_gpu() -> bool:
    if importlib.util.find_spec("jax") is None:
        return False
    import jax

    return jax.default_backend() == "gpu"


def _device_events(train: timing.Contender, batches: Sequence[Any]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        float(train(batches)[-1])
        torch.cuda.synchronize()
    return sum(
        event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        for event in profile.events()
    )


def _launches(train: timing.Contender, batches: Sequence[Any]) -> float:
    """Kernels, copies and fills that the device runs for a step, also inside a CUDA graph."""
    some = timing.learnable(batches)
    # A difference, so that reading the loss does not count.
    return (_device_events(train, some * 2) - _device_events(train, some)) / len(some)


def _side_by_side(name: str, labels: list[str]) -> dict[str, Any]:
    workload, model, batches = _prepared(name)
    everyone = {label: steps.contender(label, workload, model, batches) for label in labels}
    losses = {
        label: [float(loss) for loss in train(timing.learnable(batches))]
        for label, train in everyone.items()
    }
    times = timing.interleaved(everyone, batches, workload.steps, ROUNDS)
    # Last, as launches stay slower once the profiler has run.
    launches = {label: _launches(train, batches) for label, train in everyone.items()}
    return {"losses": losses, "times": times, "launches": launches}


def _alone(name: str, label: str) -> dict[str, float]:
    workload, model, batches = _prepared(name)
    batches = batches[:2]
    trainable = (param for param in model.parameters() if param.requires_grad)
    weights = sum(tensor.nbytes for tensor in (*trainable, *model.buffers()))
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    train = steps.contender(label, workload, model, batches, in_place=True)
    float(train(batches[:1])[-1])
    seconds = time.perf_counter() - started
    float(train(timing.learnable(batches))[-1])  # far enough for a CUDA graph to be replayed
    if label == JAX:
        from benchmarks.jax_peer import peak_bytes

        peak = peak_bytes()
    else:
        # The hand-written loops train the module's own weights, and a step never reads them.
        peak = torch.cuda.max_memory_allocated() - weights * (label not in PEERS)
    return {"seconds": seconds, "peak": peak / 2**20, "weights": weights / 2**20}


def _cold_and_warm(name: str, label: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        empty = processes.caches_in(folder)
        return [processes.in_new_process(_alone, name, label, **empty) for _ in range(2)]


def main(name: str, repeats: int = processes.REPEATS) -> None:
    workload = GPU[name]
    labels = [*PEERS, EAGER, JITTED]
    if name == "gpu_mlp":
        if processes.in_new_process(_jax_has_a_gpu):
            labels.insert(len(PEERS), JAX)
        else:
            print("\nJAX is left out, as it sees no GPU. Run: pip install 'jax[cuda13]'")
        labels.append(steps.SCANNED)
    together = processes.in_new_process(_side_by_side, name, labels)
    timing.report(
        workload.title,
        together["times"],
        PEERS,
        Launches={
            label: f"{n:.0f}" if n else "unseen" for label, n in together["launches"].items()
        },
        Loss={label: f"{own[-1]:.4g}" for label, own in together["losses"].items()},
    )
    # Dropout and bfloat16 part the losses by chance too, so the figures are kept beside the doubt.
    for difference in timing.differences(together["losses"], workload.tolerance):
        print(f"\nCheck that the work is the same. {difference}")
    _report_starts(name, [label for label in labels if label != steps.SCANNED], repeats)


def _report_starts(name: str, labels: list[str], repeats: int) -> None:
    runs: dict[str, list[list[dict[str, float]]]] = {label: [] for label in labels}
    for label in labels * repeats:
        runs[label].append(_cold_and_warm(name, label))
    # With a warm cache, as tuning kernels takes memory of its own.
    peaks = {label: [warm["peak"] for _, warm in own] for label, own in runs.items()}
    timing.table(
        [GPU[name].title, "First step, seconds, cold", "Warm", "Peak MiB", "Ratio"],
        (
            [
                label,
                timing.spread([cold["seconds"] for cold, _ in own]),
                timing.spread([warm["seconds"] for _, warm in own]),
                timing.spread(peaks[label]),
                f"{statistics.median(peaks[label]) / statistics.median(peaks[FUSED]):.2f}",
            ]
            for label, own in runs.items()
        ),
    )
    weights = runs[JITTED][0][0]["weights"]
    print(f"\npurestep's peaks leave out the module's trainable weights, {weights:.1f} MiB.")
