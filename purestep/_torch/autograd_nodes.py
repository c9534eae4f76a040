"""Looking into a running pass: what autograd's nodes have saved, and what a trace hides."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

__all__ = [
    "is_innermost_function_mode",
    "is_recomputed",
    "operands",
    "reduction_of",
    "result_shape",
    "saved_axes",
    "saved_by",
    "unobserved",
]
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


def operands(node: Any) -> list[tuple[Any, tuple[int, ...]]]:
    """The node behind each of a node's operands that has a gradient, and that operand's shape."""
    return [
        (parent, tuple(parent._input_metadata[at].shape))
        for parent, at in node.next_functions
        if parent is not None
    ]


def reduction_of(node: Any) -> str | None:
    """The ``reduction`` of one of torch's losses. None for any other node."""
    return _REDUCTIONS.get(getattr(node, "_saved_reduction", -1))


def is_recomputed(node: Any, name: str) -> bool:
    """Whether to read a saved tensor would run a checkpointed forward pass again."""
    saved = getattr(node, f"_raw_saved_{name}", None)  # a number is kept as it is
    return saved is not None and saved.unpack_hook is not None


def saved_by(node: Any, name: str) -> Any:
    return _signed(getattr(node, f"_saved_{name}"))


def saved_axes(node: Any, name: str = "dim") -> list[int] | None:
    """None if the operation took all of them."""
    axes = getattr(node, f"_saved_{name}", None)
    if axes is None or axes == ():
        return None
    return list(map(_signed, axes if isinstance(axes, tuple) else [axes]))


def _signed(value: Any) -> Any:
    """A negative number comes as an unsigned one."""
    if type(value) is int and value >= 2**63:
        return value - 2**64
    return value


def result_shape(node: Any) -> tuple[int, ...]:
    return tuple(node._input_metadata[0].shape)


def is_innermost_function_mode(mode: object) -> bool:
    return torch.overrides._get_current_function_mode() is mode


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No mode and no ``torch.func`` transform sees what runs in this context."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        # It holds the GIL during an operator, which deadlocks with gloo's threads.
        torch._C._DisablePythonDispatcher(),
    ):
        yield
