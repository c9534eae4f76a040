"""What a back end is given, and the choice that all of them make."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection

import torch

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.compiler import Compiler
from purestep._jit.trace import Trace

MOST_OPERATORS = 600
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

    def stays_whole(self, is_small: bool) -> bool:
        """Regions save compile time and memory, but each call of one takes some microseconds."""
        if not self.trace.can_be_cut:
            if self.compiler.memory_budget is not None:
                self.say("ignores memory_budget, as it resizes a tensor in place")
            return True
        if self.compiler.memory_budget is not None:
            return False
        return not self.uses_inductor or (is_small and not self.trace.recording.recomputes)


def is_small(trace: Trace) -> bool:
    """Whether a graph has few operators, and modest tensors."""
    operators = nodes.work(trace.graph)
    sizes = (
        math.prod(_torch.evaluate(size, trace.sizes) for size in form.shape)
        for node in operators
        for form in nodes.forms(node)
    )
    return len(operators) <= MOST_OPERATORS and max(sizes, default=0) <= MOST_ELEMENTS
