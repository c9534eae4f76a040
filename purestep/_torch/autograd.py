"""Autograd's graph: its leaves, what its nodes have saved, and reentrant checkpointing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]
"""Each operation that autograd records on this thread takes the next number."""


def graph_leaves(output: Tensor, first_node: int) -> list[Tensor]:
    """The leaves that a backward pass would reach, without going through any older node."""
    if output.grad_fn is None:
        return [output] if output.requires_grad else []
    leaves: list[Tensor] = []
    waiting: list[Any] = [output.grad_fn]
    seen = {None, output.grad_fn}
    while waiting:
        node = waiting.pop()
        if type(node) is torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
            leaves.append(node.variable)
        elif node._sequence_nr() >= first_node:
            for parent, _ in node.next_functions:
                if parent not in seen:
                    seen.add(parent)
                    waiting.append(parent)
    return leaves


@contextlib.contextmanager
def noting_severed_checkpoints(note: Callable[[], None]) -> Iterator[None]:
    """Calls ``note`` for each reentrant checkpoint that no gradient can enter.

    Such a call leaves nothing in the graph. A mode or a module's hook could see it, but those make
    attention take other kernels, and so change the bits.
    """
    function: Any = checkpoint.CheckpointFunction
    own = vars(function).get("apply")
    apply = function.apply

    def noting(*args: Any) -> Any:
        tensors = (value for value in args if isinstance(value, Tensor))
        if torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in tensors):
            note()
        return apply(*args)

    try:
        function.apply = noting
        yield
    finally:
        if own is not None:
            function.apply = own
        elif "apply" in vars(function):
            del function.apply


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
