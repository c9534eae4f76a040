"""The back end for CUDA. Other accelerators get the same, without CUDA graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from purestep._jit import nodes, passes
from purestep._jit.arguments import picker
from purestep._jit.backends.cuda_graph import CudaGraphed, obstacle, on_device
from purestep._jit.backends.host_split import HostNeedsDevice, split_off_host
from purestep._jit.backends.job import Job
from purestep._jit.backends.one_thread import is_tiny
from purestep._jit.compiler import Run
from purestep._jit.passes.arithmetic import join_small_norms
from purestep._jit.passes.channels_last import keep_channels_last
from purestep._jit.regions.driver import Tuning, in_regions

INDUCTOR_PASSES = (keep_channels_last, join_small_norms)
# A kernel takes a microsecond or two however little it does, so small ones are launched as one.
# Tuning one that writes to the state would copy the state first.
_FEW_LAUNCHES = {
    "combo_kernels": True,
    "benchmark_combo_kernel": False,
    "combo_kernels_autotune": 0,
    "triton.autotune_pointwise": False,
}
TUNING = Tuning(for_update=_FEW_LAUNCHES, width=8, lanes=16)


def compiled(job: Job) -> Run:
    device, inputs = job.device, job.trace.inputs
    count = len(inputs)
    wants_graph = job.cuda_graphs and device.type == "cuda"

    def lose_graph(cause: str) -> None:
        if wants_graph:
            job.say(f"runs without a CUDA graph, as {cause}")

    if job.uses_inductor and device.type == "cuda":
        passes.apply(INDUCTOR_PASSES, job.trace)
    try:
        split = split_off_host(job.trace, device)
    except HostNeedsDevice as reason:
        lose_graph(str(reason))
        return _kernels(job)
    cause = obstacle(split.device.graph, job.uses_inductor)
    plain = _kernels(dataclasses.replace(job, trace=split.device))
    if cause is None and wants_graph:
        staying = {at for at in job.resident if not nodes.value(inputs[at]).is_cpu}
        is_resident = [at in staying for at in split.device_inputs]
        run: Run = CudaGraphed(plain, device, is_resident, len(split.constants), lose_graph)
    else:
        lose_graph(cause or "")

        def run(values: list[Any]) -> Sequence[Any]:
            return plain(on_device(values, device))

    for_host, for_device = picker(split.host_inputs), picker(split.device_inputs)
    host, constants, given_by_host = split.host, split.constants, split.given_by_host

    def run_both(values: list[Any]) -> list[Any]:
        late = run([*for_device(values), *constants, *values[count:]])
        parts = iter(late), iter(host(*for_host(values), *values[count:]))
        return [next(parts[from_host]) for from_host in given_by_host]

    return run_both


def _kernels(job: Job) -> Run:
    is_cuda = job.device.type == "cuda"
    if not job.stays_whole(is_tiny=False):
        return in_regions(job.trace, job.compiler, TUNING if is_cuda else Tuning())
    if is_cuda and is_tiny(job.trace.graph):
        # One block sums so little sooner than two kernels start.
        return job.as_one_region(_FEW_LAUNCHES | {"split_reductions": False})
    return job.as_one_region(_FEW_LAUNCHES if is_cuda else {})
