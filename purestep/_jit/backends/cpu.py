"""The back end for a CPU."""

from __future__ import annotations

from typing import Any

from purestep import _torch
from purestep._jit import nodes, passes
from purestep._jit.backends import one_thread
from purestep._jit.backends.buffer_pool import BufferPool
from purestep._jit.backends.job import Job
from purestep._jit.compiler import Run
from purestep._jit.passes.arithmetic import precondition_factors
from purestep._jit.passes.channels_last import keep_channels_last
from purestep._jit.regions.driver import Tuning, in_regions
from purestep._jit.rows.call import on_live_rows
from purestep._jit.rows.chunks import run_heads_in_chunks

PASSES = (precondition_factors,)  # here operations count for more than kernel launches
INDUCTOR_PASSES = (keep_channels_last,)
TUNING = Tuning(fewest_compiled=3)


def compiled(job: Job) -> Run:
    if job.uses_inductor:
        passes.apply(INDUCTOR_PASSES, job.trace)
        _torch.prepare_inductor()()
    return on_live_rows(job, _kernels)


def _kernels(job: Job) -> Run:
    trace = job.trace
    run_heads_in_chunks(job)
    is_tiny = job.uses_inductor and one_thread.is_tiny(trace.graph)
    passes.apply(PASSES, trace)
    pool = BufferPool()
    wrap = (lambda code: code) if trace.is_lean else pool.through  # idle buffers add to the peak
    if job.stays_whole(is_tiny):
        run = job.as_one_region(_for_a_tiny_graph(job) if is_tiny else {}, wrap)
    else:
        run = in_regions(trace, job.compiler, TUNING, wrap)
    run = pool.around(run, len(trace.sizes))
    if not is_tiny:
        return run
    return one_thread.with_serial_products(run)


def _for_a_tiny_graph(job: Job) -> dict[str, Any]:
    # Checking strides takes a seventh of such a step, and a call's key holds those of the inputs.
    # But a custom operator may give other strides than its fake kernel says.
    return {"cpp.threads": 1, "size_asserts": not nodes.has_only_aten(job.trace.graph)}
