"""Replaying a compiled function as one CUDA graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from purestep._values.randomness import seeded_torch

# These read values on the host, or talk to other processes, which a CUDA graph cannot record.
_WAITING = (
    "purestep.opaque",
    "aten.linalg_",
    "aten._linalg_",
    "aten.cholesky",
    "aten.multinomial",
    "_c10d",
)


def is_replayable(graph: torch.fx.Graph) -> bool:
    names = {str(node.target) for node in graph.nodes} - {"aten.linalg_vector_norm.default"}
    return not any(name.startswith(_WAITING) for name in names)


class CudaGraphed:
    """A function of CUDA tensors with fixed shapes, recorded once and replayed.

    A CUDA graph reads and writes fixed addresses. Inputs are copied to them unless they are
    there already, and outputs are copied out, so that results keep their values across replays.
    The inputs at ``in_place`` are the exception: they were donated, and they become the
    graph's own memory, so a donated state that comes back for the next step is never copied.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], in_place: Collection[int]
    ) -> None:
        self._function, self._in_place = function, frozenset(in_place)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._lock = threading.Lock()

    def _record(self, inputs: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        device = inputs[0].device
        with seeded_torch(0, device):
            # Warm up on copies: it tunes kernels, and must leave the real state alone.
            stream = torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                self._function(*(value.clone() for value in inputs))
            torch.cuda.current_stream(device).wait_stream(stream)
            self._inputs = [
                value.detach() if position in self._in_place else value.clone()
                for position, value in enumerate(inputs)
            ]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = list(self._function(*self._inputs))
        return graph

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with self._lock, torch.cuda.device(inputs[0].device):
            if self._graph is None:
                self._graph = self._record(inputs)
            if any(inputs[at].data_ptr() != self._inputs[at].data_ptr() for at in self._in_place):
                # Another run's state: the graph's memory may still belong to a living one.
                return self._function(*inputs)
            for position, (fixed, value) in enumerate(zip(self._inputs, inputs, strict=True)):
                if position not in self._in_place:
                    fixed.copy_(value)
            self._graph.replay()
            return [output.clone() for output in self._outputs]
