"""The back end for CUDA. Other accelerators get the same, without CUDA graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from purestep import _torch
from purestep._jit import nodes, passes
from purestep._jit.arguments import picker
from purestep._jit.backends.cuda_graph import CudaGraphed, obstacle, on_device
from purestep._jit.backends.cuda_pool import give_way, measured
from purestep._jit.backends.host_split import HostNeedsDevice, split_off_host
from purestep._jit.backends.job import Job
from purestep._jit.backends.one_thread import is_tiny
from purestep._jit.compiler import Run
from purestep._jit.passes.arithmetic import join_small_norms
from purestep._jit.passes.channels_last import keep_channels_last
from purestep._jit.passes.thin_images import settle_thin_layouts
from purestep._jit.regions.driver import Tuning, in_regions
from purestep._jit.rows.call import on_live_rows
from purestep._jit.rows.chunks import run_heads_in_chunks

INDUCTOR_PASSES = (keep_channels_last, join_small_norms)
# A kernel takes a microsecond or two however little it does, so small ones are launched as one.
# Tuning one that writes to the state would copy the state first.
_FEW_LAUNCHES = {
    "combo_kernels": True,
    "benchmark_combo_kernel": False,
    "combo_kernels_autotune": 0,
    "triton.autotune_pointwise": False,
}
# Kernels that each rank had chosen by timing would add in other orders, and replicas would drift.
_AS_ON_EVERY_RANK = {"deterministic": True}
TUNING = Tuning(for_update=_FEW_LAUNCHES, width=8, lanes=16)


def compiled(job: Job) -> Run:
    if job.uses_inductor and job.device.type == "cuda":
        passes.apply(INDUCTOR_PASSES, job.trace)
    run = on_live_rows(job, _compiled)
    if job.device.type != "cuda":
        return run
    index = job.device.index

    def on_its_device(inputs: list[Any]) -> Sequence[Any]:
        """A tensor that is copied on write would be copied to the current device."""
        with torch.cuda.device(index):
            return run(inputs)

    if torch.cuda.device_count() == 1:
        return run
    return on_its_device


def _compiled(job: Job) -> Run:
    """The graph in two parts: the host's counters, and the rest as a CUDA graph if it can be."""
    device = job.device
    inputs = job.trace.inputs
    count = len(inputs)
    wants_graph = job.cuda_graphs and device.type == "cuda"

    def lose_graph(cause: str) -> None:
        if wants_graph:
            job.say(f"runs without a CUDA graph, as {cause}")

    try:
        split = split_off_host(job.trace, device)
    except HostNeedsDevice as reason:
        lose_graph(str(reason))
        return _beside_the_pool(_kernels(job), device)

    cause = obstacle(split.device.graph, job.uses_inductor)
    # A custom operator may keep a tensor, which a replay would then overwrite.
    is_plain = nodes.has_only_aten(split.device.graph)
    plain = _kernels(dataclasses.replace(job, trace=split.device))
    if cause is None and wants_graph:
        staying = {at for at in job.resident if not nodes.value(inputs[at]).is_cpu}
        is_resident = [at in staying for at in split.device_inputs]
        count_of_constants = len(split.constants)
        run: Run = CudaGraphed(plain, device, is_resident, count_of_constants, is_plain, lose_graph)
    else:
        lose_graph(cause or "")
        run = _beside_the_pool(lambda values: plain(on_device(values, device)), device)

    for_host = picker(split.host_inputs)
    for_device = picker(split.device_inputs)
    host = split.host
    constants = split.constants
    given_by_host = split.given_by_host

    def run_both(values: list[Any]) -> list[Any]:
        late = run([*for_device(values), *constants, *values[count:]])
        parts = iter(late), iter(host(*for_host(values), *values[count:]))
        return [next(parts[from_host]) for from_host in given_by_host]

    return run_both


def _beside_the_pool(run: Run, device: torch.device) -> Run:
    """For a graph that is never recorded, such as SOAP's refresh. It may need the pool's memory."""
    if device.type != "cuda":
        return run
    most_needed: int | None = None

    def with_room(inputs: list[Any]) -> Sequence[Any]:
        nonlocal most_needed
        if not give_way(device, most_needed):
            return run(inputs)
        outputs, needed = measured(lambda: run(inputs), device)
        most_needed = max(needed, most_needed or 0)
        return outputs

    return with_room


def _kernels(job: Job) -> Run:
    run_heads_in_chunks(job)
    is_cuda = job.device.type == "cuda"
    if is_cuda and job.uses_inductor:
        settle_thin_layouts(job.trace)
    tuning = TUNING if is_cuda else Tuning()
    if is_cuda and any(map(_torch.collective_of, job.trace.graph.nodes)):
        tuning = dataclasses.replace(tuning, for_update=_FEW_LAUNCHES | _AS_ON_EVERY_RANK)
    if not job.stays_whole(is_tiny=False):
        return in_regions(job.trace, job.compiler, tuning)
    if is_cuda and is_tiny(job.trace.graph):
        # One block sums so little sooner than two kernels start.
        return job.as_one_region(tuning.for_update | {"split_reductions": False})
    return job.as_one_region(tuning.for_update)
