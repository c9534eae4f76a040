"""What a back end is given, and the choice that all of them make."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import torch

from purestep._jit import nodes
from purestep._jit.compiler import Compiler
from purestep._jit.trace import Trace

aten = torch.ops.aten
MOST_TENSORS = 96
MOST_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True)
class Job:
    """A trace to compile.

    Attributes:
        resident: The inputs that stay where they are from call to call.
        cuda_graphs: Whether the user wants CUDA graphs.
        say: Tells the user something, once.
    """

    trace: Trace
    compiler: Compiler
    device: torch.device
    resident: Collection[int]
    cuda_graphs: bool
    say: Callable[[str], None]

    @property
    def uses_inductor(self) -> bool:
        return self.compiler.backend == "inductor"

    def stays_whole(self, is_tiny: bool) -> bool:
        """Regions save compile time and memory, but each call of one takes some microseconds."""
        trace, has_budget = self.trace, self.compiler.memory_budget is not None
        if has_budget and not trace.can_be_cut:
            self.say("ignores memory_budget, as it resizes a tensor in place")
        if has_budget or not trace.can_be_cut:
            return not trace.can_be_cut
        if is_tiny or callable(self.compiler.backend):  # a user's own backend expects one graph
            return True
        # A sparse table's cost does not follow its size, and regions would share none of its work.
        puts = trace.graph.find_nodes(op="call_function", target=aten.index_put.default)
        tables = {put.args[0] for put in puts}.intersection(trace.inputs)
        dense = (
            node for node in nodes.work(trace.graph) if tables.isdisjoint(node.all_input_nodes)
        )
        if any(
            x.elements(trace.sizes) > MOST_ELEMENTS for node in dense for x in nodes.forms(node)
        ):
            return False
        tensors = [
            x for x in trace.inputs if x.users and x not in tables and not nodes.is_scalar(x)
        ]
        # Within one graph, Inductor may fuse a recomputation with the forward pass, and store it.
        is_small = len(tensors) <= MOST_TENSORS and not trace.recording.recomputes
        return is_small or not self.uses_inductor
