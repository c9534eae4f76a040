"""What a back end is given, and the choice that all of them make."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch

from purestep import _torch
from purestep._jit import costs, nodes
from purestep._jit.capture.trace import Trace
from purestep._jit.compiler import Compiler, Run, Wrap
from purestep._jit.regions.region import whole

aten = torch.ops.aten
Say = Callable[[str], None]
MOST_TENSORS = 96
MOST_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True)
class Job:
    """A trace to compile.

    Attributes:
        resident: The inputs that stay where they are from call to call.
        of_the_batch: The inputs that are arguments beside the state.
        cuda_graphs: Whether the user wants CUDA graphs.
        say: Tells the user something, once.
        packs: Whether it may leave out dead rows.
        may_fail: Whether the graph may run on past a failed check, and so raise on valid data.
    """

    trace: Trace
    compiler: Compiler
    device: torch.device
    resident: Collection[int]
    of_the_batch: Collection[int]
    cuda_graphs: bool
    say: Say
    packs: bool
    may_fail: bool = False

    @property
    def uses_inductor(self) -> bool:
        return self.compiler.backend == "inductor"

    def as_one_region(self, settings: dict[str, Any], wrap: Wrap = lambda x: x) -> Run:
        """The whole graph, compiled with some of Inductor's settings."""
        region = whole(self.trace.module, self.trace.sizes)
        settings = settings | (_torch.KEEP_THE_ORDER if self.trace.is_scheduled else {})
        run = self.compiler.compiled(region, self.trace, settings)
        return costs.labelled(costs.label_of(nodes.work(self.trace.graph)), wrap(run))

    def stays_whole(self, is_tiny: bool) -> bool:
        """Regions save compile time and memory, but each call of one takes some microseconds."""
        trace = self.trace
        has_budget = self.compiler.memory_budget is not None
        if has_budget and not trace.can_be_cut:
            self.say("ignores memory_budget, as it resizes a tensor in place")
        if not trace.can_be_cut:
            return True
        if has_budget or self.compiler.keeps_sections_apart:
            return False
        if trace.is_scheduled and self.uses_inductor:
            return False
        if self.may_fail and not callable(self.compiler.backend):  # regions leave the state valid
            return False
        if is_tiny or callable(self.compiler.backend):  # a user's own backend expects one graph
            return True

        # A sparse table's cost does not follow its size, and regions would share none of its work.
        puts = trace.graph.find_nodes(op="call_function", target=aten.index_put.default)
        tables = {put.args[0] for put in puts}.intersection(trace.inputs)
        dense = [n for n in nodes.work(trace.graph) if tables.isdisjoint(n.all_input_nodes)]
        sizes = (meta.elements(trace.sizes) for node in dense for meta in nodes.metas(node))
        if any(size > MOST_ELEMENTS for size in sizes):
            return False
        tensors = [x for x in set(trace.inputs) - tables if x.users and not nodes.is_scalar(x)]
        # Within one graph, Inductor may fuse a recomputation with the forward pass, and store it.
        is_small = len(tensors) <= MOST_TENSORS and not trace.recording.recomputes
        return is_small or not self.uses_inductor
