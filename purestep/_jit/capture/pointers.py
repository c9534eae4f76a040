"""A whole number that a model reads from a small buffer, such as its place in a memory bank.

``int(pointer)`` would need a graph for each value. So in a trace the number stays on the device,
and a slice that begins at it becomes an index.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purestep._jit.capture import causes
from purestep._jit.capture.checks import Checks
from purestep._tracing.context import TraceError

_INTEGERS = (int, torch.SymInt)


class Pointer:
    """``base + offset``. Two with one base are a known distance apart."""

    def __init__(self, base: Tensor, offset: Any = 0) -> None:
        self.base = base
        self.offset = offset

    @property
    def tensor(self) -> Tensor:
        return self.base + self.offset

    @property  # type: ignore[misc]  # so that it passes isinstance(pointer, int)
    def __class__(self) -> Any:
        return int

    def __add__(self, other: Any) -> Any:
        if type(other) in _INTEGERS:
            return Pointer(self.base, self.offset + other)
        return self._computed(operator.add, other)

    def __sub__(self, other: Any) -> Any:
        if type(other) is Pointer and other.base is self.base:
            return self.offset - other.offset
        if type(other) in _INTEGERS:
            return self + -other
        return self._computed(operator.sub, other)

    def _computed(self, operation: Callable[[Any, Any], Tensor], other: Any) -> Any:
        if isinstance(other, Tensor):
            return operation(self.tensor, other)
        if type(other) not in (*_INTEGERS, Pointer):
            self._refuse()
        result = operation(self.tensor, as_operand(other))
        if result.dtype is torch.bool:
            return bool(result)
        return Pointer(result)

    def _refuse(self, *_: object) -> Any:
        raise TraceError(
            f"it reads a tensor's value on the host{causes.place()}, as `if`, float() and .item() "
            "do; use tensor operations such as torch.where"
        )

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(as_operand, args), **{k: as_operand(x) for k, x in (kwargs or {}).items()})

    __radd__ = __add__
    __mul__ = __rmul__ = functools.partialmethod(_computed, operator.mul)
    __mod__ = functools.partialmethod(_computed, operator.mod)
    __floordiv__ = functools.partialmethod(_computed, operator.floordiv)
    __rsub__ = functools.partialmethod(_computed, lambda pointer, other: other - pointer)
    __eq__ = functools.partialmethod(_computed, operator.eq)  # type: ignore[assignment]
    __ne__ = functools.partialmethod(_computed, operator.ne)  # type: ignore[assignment]
    __lt__ = functools.partialmethod(_computed, operator.lt)
    __le__ = functools.partialmethod(_computed, operator.le)
    __gt__ = functools.partialmethod(_computed, operator.gt)
    __ge__ = functools.partialmethod(_computed, operator.ge)
    __index__ = __int__ = __float__ = __hash__ = __repr__ = __str__ = __format__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __rmod__ = __rfloordiv__ = __neg__ = _refuse


def as_operand(value: Any) -> Any:
    if type(value) is not Pointer:
        return value
    return value.tensor


def has_pointer(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    ends = (end for part in parts if type(part) is slice for end in (part.start, part.stop))
    return Pointer in map(type, (*parts, *ends))


def write_at(bank: Tensor, index: Any, value: Any, checks: Checks) -> None:
    """``bank[index] = value``, for an index that `has_pointer`."""
    parts = list(index) if type(index) is tuple else [index]
    axis, *others = [at for at, part in enumerate(parts) if has_pointer(part)]
    part = parts[axis]
    if type(part) is Pointer and axis == 0:
        part = slice(part, part + 1)
    start: Any = part.start if type(part) is slice else None
    is_plain = all(type(one) is slice for at, one in enumerate(parts) if at != axis)
    has_length = type(start) is Pointer and type(part.stop) is Pointer
    has_length = has_length and start.base is part.stop.base
    if others or not (is_plain and has_length and part.step is None):
        raise TraceError(
            f"the size of a slice{causes.place()} depends on a buffer's value; write at "
            "(pointer + torch.arange(count)) % size"
        )

    rows = start.tensor + torch.arange(part.stop - start, device=bank.device)
    parts[axis] = rows.clamp(0, bank.shape[axis] - 1)
    checks.assume(parts[axis] == rows, f"a slice{causes.place()} runs past the end; wrap it around")
    is_tensor = isinstance(value, Tensor)
    bank[tuple(parts)] = value.to(bank.dtype) if is_tensor else as_operand(value)


class IntInATrace:
    """In the place of ``int``, which would insist on a real number."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 and not kwargs else None
        if issubclass(type(value), Tensor) and value.dtype in INTEGERS:  # type: ignore[union-attr]
            value = value.item()  # type: ignore[union-attr]
        if type(value) is Pointer:
            return value
        return int(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(int, name)


INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
