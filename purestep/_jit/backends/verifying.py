"""Verifying on each call what a trace has assumed of its data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from purestep._jit import nodes
from purestep._jit.backends.job import Job
from purestep._jit.capture.causes import gist
from purestep._jit.capture.checks import FailedCheck
from purestep._jit.capture.trace import Trace
from purestep._jit.compiler import Run
from purestep._jit.regions.driver import NothingWritten
from purestep._jit.regions.region import uncompiled_part

MOST_EARLY_OPERATORS = 12
"""A check of the batch takes few. It runs first, so that no kernel meets a label out of range."""


def verified(job: Job, compiled: Callable[[Job], Run]) -> Run:
    """The back end's graph, made to raise `FailedCheck` for a call that it is not right for."""
    trace = job.trace
    causes = job.trace.checks.causes
    if not causes:
        return compiled(job)
    outputs: Any = trace.graph.output_node().args[0]
    flags = outputs[-1].args[0]  # the verdicts are a stack of them
    # A check runs before the graph if it can. Any other is one of the graph's outputs.
    needs = [_early_work(trace, flag) for flag in flags]
    early = [at for at, work in enumerate(needs) if work]
    ahead = uncompiled_part(trace, [flags[at] for at in early]).forward
    is_late = len(early) < len(flags)
    run = compiled(dataclasses.replace(job, may_fail=is_late))

    def require(passed: Sequence[Any], numbers: Sequence[int]) -> None:
        for at, flag in zip(numbers, passed, strict=True):
            if not flag:  # the code itself asked to read this
                raise NothingWritten from FailedCheck(f"for some calls, {causes[at]}")

    def run_and_verify(inputs: list[Any]) -> Sequence[Any]:
        require(ahead(*inputs), early)
        try:
            *outputs, verdicts = run(inputs)
        except NothingWritten as carrier:
            if not (is_late and isinstance(carrier.__cause__, Exception)):
                raise
            # The graph may have gone on past a failed check. The eager call will tell.
            cause = f"for some calls, its graph raises {gist(carrier.__cause__)}"
            raise NothingWritten from FailedCheck(cause)
        if is_late:
            require(verdicts.tolist(), range(len(causes)))
        return outputs

    return run_and_verify


def _early_work(trace: Trace, flag: fx.Node) -> set[fx.Node]:
    """The nodes that give a flag, if they can run before the graph at little cost; else none."""
    found = {flag}
    waiting = [flag]
    while waiting:
        parents = {x for x in waiting.pop().all_input_nodes if not nodes.is_size(x)} - found
        found |= parents
        waiting += parents
        if sum(map(nodes.is_work, found)) > MOST_EARLY_OPERATORS:
            return set()
    work = set(filter(nodes.is_work, found))
    is_written = not found.isdisjoint(nodes.written(x for x in trace.graph.nodes if x < flag))
    is_random = any(nodes.has_tag(node, torch.Tag.nondeterministic_seeded) for node in work)
    if is_written or is_random or not all(map(nodes.is_aten, work)):
        return set()
    return work
