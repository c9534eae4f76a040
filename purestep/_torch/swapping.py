"""Putting another tensor under a Python object, which keeps its class, attributes and identity."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

__all__ = [
    "FAKE_UNDER",
    "identity_of",
    "is_pinned",
    "is_profiling",
    "pins_tensors",
    "swap",
    "traced_as",
    "unprofiled",
]

swap: Callable[[Tensor, Tensor], None] = torch._C._swap_tensor_impl
"""Two objects trade their C++ tensors: values, autograd's history, ``.grad`` and hooks' wiring."""
identity_of: Callable[[Tensor], int] = operator.attrgetter("_cdata")
"""Of the C++ tensor that an object has now."""

FAKE_UNDER: dict[int, Tensor] = {}
"""During a trace, the fake tensor that each swapped object stands for, by the object's id.

A fake tensor's own class does its work, so operators must get the fake, and not the object.
"""


def traced_as(tensor: Tensor) -> Tensor:
    """The tensor by which a trace knows an object."""
    return FAKE_UNDER.get(id(tensor), tensor)


is_profiling = torch._C._autograd._profiler_enabled


def is_pinned(tensor: Tensor) -> bool:
    """Whether `swap` refuses it, as it does while a profile with ``record_shapes`` knows it."""
    try:
        swap(tensor, tensor)
    except RuntimeError:
        return True
    return False


def pins_tensors() -> bool:
    """Whether every tensor that an operator gets is pinned from then on."""
    if not is_profiling():
        return False
    probe = torch.empty(0, device="cpu")
    probe.detach()
    return is_pinned(probe)


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
