"""Running ordinary Python as one operator of a compiled graph."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep import _torch
from purestep._tracing.context import tracer
from purestep._values import tree

T = TypeVar("T")
OPERATOR = "purestep::opaque"
_functions: dict[str, Callable[[list[Tensor]], list[Tensor]]] = {}


def call_opaque(name: str, function: Callable[[T, Any], T], current: T, inputs: tree.Tree) -> T:
    """``function(current, inputs)``, a pure function whose result is shaped like ``current``.

    A trace does not look inside it, so it may read values on the host. ``name`` must tell it from
    every function that computes something else, and be the same in every process.
    """
    if not tracer().makes_graph or _torch.under_func_transform():
        return function(current, inputs)
    own, own_structure = tree.flatten(current)
    values, structure = tree.flatten((current, inputs))
    key = f"{name} {hashlib.sha256(repr(structure).encode()).hexdigest()[:16]}"

    def flat_function(values: list[Tensor]) -> list[Tensor]:
        results: list[Any] = own_structure.flatten_up_to(function(*structure.unflatten(values)))  # type: ignore[arg-type]
        # The graph relies on the promised strides, and on memory that nothing else holds.
        return [torch.empty_like(old).copy_(new) for old, new in zip(values, results, strict=False)]  # type: ignore[arg-type]

    _functions[key] = flat_function
    return own_structure.unflatten(_operator()(key, len(own), values))  # type: ignore[return-value]


@functools.cache
def _operator() -> Any:
    def run(key: str, results: int, values: list[Tensor]) -> list[Tensor]:
        return _functions[key](values)

    def shapes(key: str, results: int, values: list[Tensor]) -> list[Tensor]:
        return [torch.empty_like(value) for value in values[:results]]

    operator = torch.library.custom_op(OPERATOR, run, mutates_args=())
    operator.register_fake(shapes)
    return operator
