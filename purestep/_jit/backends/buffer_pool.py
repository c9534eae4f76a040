"""Running Inductor's code for a CPU on the buffers that it used the last time.

For a small model, allocating and the page faults that follow take as long as the arithmetic. The
kernels and their order stay the same, so the results have the same bits.
"""

from __future__ import annotations

import collections
import dis
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from purestep import _torch
from purestep._jit.compiler import Run
from purestep._module.lock import Turn

MOST_KEPT_BYTES = 32 * 2**20
MOST_SPENT_BYTES = 4 * MOST_KEPT_BYTES
"""A graph that needs more would gain little time, and idle buffers would add to its peak."""


class BufferPool:
    """The buffers of one graph, at the sizes of its first call. That shows which can be kept."""

    def __init__(self) -> None:
        self._notes = _Notes()
        self._kept: list[Tensor | None] | None = None
        self._waiting: list[Tensor | None] = []  # in reverse
        self._turn = Turn()
        self._thread = 0

    def through(self, code: Run) -> Run:
        """One region of the graph, with its buffers in the pool. Only Inductor's can be."""
        noting, playing = (_intercepted(code, way) for way in (self._noting, self._playing))
        if noting is None or playing is None:
            return code

        def run(inputs: list[Any]) -> Sequence[Any]:
            if self._thread != threading.get_ident():
                return code(inputs)
            if self._kept is None:
                return noting(inputs)
            return playing(inputs)

        return run

    def around(self, graph: Run, dynamic_sizes: int) -> Run:
        """The whole graph, with which the pool starts over. It takes its dynamic sizes last."""
        first_sizes: list[int] = []

        def run(inputs: list[Any]) -> Sequence[Any]:
            if dynamic_sizes:
                first_sizes[:] = first_sizes or inputs[-dynamic_sizes:]
                if inputs[-dynamic_sizes:] != first_sizes:
                    return graph(inputs)
            if not self._turn.take():  # another thread has the buffers
                return graph(inputs)
            try:
                self._thread = threading.get_ident()
                if self._kept is not None:
                    self._waiting[:] = self._kept
                    return graph(inputs)
                self._notes = _Notes()
                results = graph(inputs)
                self._kept = _pool_of(self._notes)[::-1]
                self._notes = _Notes()
                return results
            finally:
                self._thread = 0
                self._turn.give_back()

        return run

    def _noting(self, name: str, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For the first call, in which the code allocates as usual."""
        return lambda *arguments: self._notes.add(make(*arguments), name == _torch.ALLOCATE)

    def _playing(self, name: str, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For later calls, which ask for the same buffers in the same order."""
        take = self._waiting.pop

        def play(*arguments: Any) -> Tensor:
            kept = take()
            return make(*arguments) if kept is None else kept

        return play


def _intercepted(code: Any, replace: Callable[[str, Any], Any]) -> Run | None:
    """A copy of the code with other functions to allocate and view. None if it has a branch."""
    function = getattr(code, "__func__", code)
    names = (_torch.ALLOCATE, _torch.VIEW)
    if not all(name in getattr(function, "__globals__", ()) for name in names):
        return None
    if not set(dis.hasjrel).isdisjoint(function.__code__.co_code[::2]):
        return None
    scope = function.__globals__
    scope = scope | {name: replace(name, scope[name]) for name in names}
    copy = types.FunctionType(function.__code__, scope, closure=function.__closure__)
    if function is code:
        return copy
    return types.MethodType(copy, code.__self__)


class _Place(NamedTuple):
    """Memory for buffers of one size whose lives do not overlap."""

    size: int
    number: int


class _Notes:
    """Each tensor that the code allocated, or view that it took; and each allocation's slot."""

    def __init__(self) -> None:
        self.made: list[tuple[StorageWeakRef, torch.dtype, tuple[Any, ...]]] = []
        self.slots: dict[StorageWeakRef, _Place] = {}
        self._occupants: dict[int, list[StorageWeakRef]] = collections.defaultdict(list)

    def add(self, tensor: Tensor, is_allocation: bool) -> Tensor:
        memory = StorageWeakRef(tensor.untyped_storage())
        size = tensor.untyped_storage().nbytes()
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.made.append((memory, tensor.dtype, geometry))
        if is_allocation:
            occupants = self._occupants[size]
            free = (number for number, other in enumerate(occupants) if other.expired())
            number = next(free, len(occupants))
            occupants[number : number + 1] = [memory]
            self.slots[memory] = _Place(size, number)
        return tensor


def _pool_of(notes: _Notes) -> list[Tensor | None]:
    """A tensor to use again in the place of each, or None. Results must stay new on each call."""
    spent = {memory: slot for memory, slot in notes.slots.items() if memory.expired()}
    slots = sorted(set(spent.values()))
    if sum(slot.size for slot in slots) > MOST_SPENT_BYTES:
        slots = []
    storages = {}
    total = 0
    for slot in slots:
        total += slot.size
        if total <= MOST_KEPT_BYTES:
            storages[slot] = torch.UntypedStorage(slot.size, device="cpu")

    kept: list[Tensor | None] = []
    with torch.inference_mode(False):  # or later calls could not write to them
        for memory, dtype, geometry in notes.made:
            if spent.get(memory) in storages:
                empty = torch.empty(0, dtype=dtype, device="cpu")
                kept.append(empty.set_(storages[spent[memory]], *geometry))
            else:
                kept.append(None)
    return kept
