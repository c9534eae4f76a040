"""Running Inductor's code for a CPU on the buffers that it used the last time.

For a small model, the allocations take longer than the arithmetic. The kernels and their order
stay the same, so the results have the same bits.
"""

from __future__ import annotations

import dis
import operator
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from purestep import _torch

MOST_KEPT_BYTES = 32 * 2**20
Code = Callable[[list[Any]], Sequence[Any]]


class _Made(NamedTuple):
    """A tensor that the code allocated, or a view that it took."""

    memory: StorageWeakRef
    own_bytes: int | None
    dtype: torch.dtype
    geometry: tuple[Any, ...]


def replayed(code: Code) -> Code:
    """For code of fixed sizes. Any but Inductor's own stays as it is."""
    return _Replayed(code) if _intercepted(code, lambda name, make: make) else code


class _Replayed:
    """Its first call shows which buffers can be kept."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._taped: Any = None
        self._tape: list[Tensor | None] = []
        self._position: Iterator[Tensor | None] = iter(())
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if not self._lock.acquire(blocking=False):  # another thread has the buffers
            return self._code(inputs)
        try:
            if self._taped is None:
                return self._watched(inputs)
            self._position = iter(self._tape)
            return self._taped(inputs)
        finally:
            self._lock.release()

    def _watched(self, inputs: list[Any]) -> Sequence[Any]:
        made: list[_Made] = []
        noting: Any = _intercepted(self._code, lambda name, make: _noting(name, make, made))
        results = noting(inputs)
        self._tape = _tape_of(made)
        self._taped = _intercepted(self._code, self._playing)
        return results

    def _playing(self, name: str, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def play(*arguments: Any) -> Tensor:
            kept = next(self._position)
            return make(*arguments) if kept is None else kept

        return play


def _intercepted(code: Any, replace: Callable[[str, Any], Any]) -> Code | None:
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
    return copy if function is code else types.MethodType(copy, code.__self__)


def _noting(name: str, make: Callable[..., Tensor], made: list[_Made]) -> Callable[..., Tensor]:
    def note(*arguments: Any) -> Tensor:
        tensor = make(*arguments)
        storage = tensor.untyped_storage()
        own_bytes = storage.nbytes() if name == _torch.ALLOCATE else None
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        made.append(_Made(StorageWeakRef(storage), own_bytes, tensor.dtype, geometry))
        return tensor

    return note


def _tape_of(made: list[_Made]) -> list[Tensor | None]:
    """A tensor to use again in the place of each, or None. Results must stay new on each call."""
    spent = [one for one in made if one.own_bytes is not None and one.memory.expired()]
    storages, total = {}, 0
    for one in sorted(spent, key=operator.attrgetter("own_bytes")):
        total += one.own_bytes or 0
        if total <= MOST_KEPT_BYTES:
            storages[one.memory] = torch.UntypedStorage(one.own_bytes, device="cpu")
    with torch.inference_mode(False):  # or later calls could not write to them
        return [
            torch.empty(0, dtype=one.dtype, device="cpu").set_(storages[one.memory], *one.geometry)
            if one.memory in storages
            else None
            for one in made
        ]
