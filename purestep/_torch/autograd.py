"""The nodes of autograd's graph, and reentrant activation checkpointing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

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
