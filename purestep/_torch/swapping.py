"""Putting another tensor under a Python object, which keeps its class, attributes and identity."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["FAKE_UNDER", "identity_of", "swap", "traced_as"]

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
