"""Looking into a running pass: what autograd's nodes have saved, and what a trace hides."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["divisor_of_sum", "mean_cross_entropy", "scalar_nodes", "unobserved"]
_MEAN = 1


def scalar_nodes(loss: Tensor) -> Iterator[Any]:
    """The nodes that make a loss from other scalars, and the reductions that make those."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if all(len(output.shape) == 0 for output in node._input_metadata):
                yield node
                waiting += (parent for parent, _ in reversed(node.next_functions))


def _saved(node: Any, name: str) -> Any:
    # Under activation checkpointing, reading it would run the forward pass again.
    is_packed = getattr(node, f"_raw_saved_{name}").unpack_hook is not None
    return None if is_packed else getattr(node, f"_saved_{name}")


def mean_cross_entropy(node: Any) -> tuple[Tensor, int, Tensor | None] | None:
    """The target, ``ignore_index`` and class weights, if the node is such a loss."""
    if not node.name().startswith("NllLoss") or node._saved_reduction != _MEAN:
        return None
    if (target := _saved(node, "target")) is None:
        return None
    ignored = node._saved_ignore_index  # comes as an unsigned number
    return target, ignored - 2**64 if ignored >= 2**63 else ignored, node._saved_weight


def divisor_of_sum(node: Any) -> Tensor | None:
    """The ``n`` of ``x.sum() / n``, if the node is that and no gradient goes to ``n``."""
    if node.name() != "DivBackward0":
        return None
    (above, _), (below, _) = node.next_functions
    is_total = above is not None and above.name().startswith(("Sum", "NllLoss"))
    found = _saved(node, "other") if is_total and below is None else None
    return found if isinstance(found, Tensor) else None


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
