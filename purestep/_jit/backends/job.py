"""What a back end is given, and the choice that all of them make."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch

from purestep._jit import nodes
from purestep._jit.compiler import Compiler
from purestep._jit.trace import Trace

aten = torch.ops.aten
MOST_OPERATORS = 1000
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
        operators = nodes.work(trace.graph)
        forms = (x for node in operators if not _writes_rows(node) for x in nodes.forms(node))
        if any(form.elements(trace.sizes) > MOST_ELEMENTS for form in forms):
            return False
        is_quick = len(operators) <= MOST_OPERATORS
        # Within one graph, Inductor may fuse a recomputation with the forward pass, and store it.
        return not self.uses_inductor or (is_quick and not trace.recording.recomputes)


def _writes_rows(node: Any) -> bool:
    """Whether a node is a sparse table's update, whose cost does not follow the table's size."""
    source = node.args[1] if node.target is aten.copy_.default else node
    is_put = getattr(source, "target", None) is aten.index_put.default
    return is_put and source.args[0].op == "placeholder"
