"""Getting gradients out of autograd, alone or under ``torch.func``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._values import tree

T = TypeVar("T")


def _grad_by_backward(
    objective: Tensor, inputs: list[Tensor], seed: Tensor | None, *, create_graph: bool
) -> tuple[Tensor | None, ...]:
    """For reentrant activation checkpointing, which works only with ``backward``."""
    before = []
    for tensor in inputs:
        tensor.retain_grad()
        before.append(tensor.grad)
        tensor.grad = None
    try:
        objective.backward(seed, create_graph=create_graph)
        return tuple(tensor.grad for tensor in inputs)
    finally:
        for tensor, grad in zip(inputs, before, strict=True):
            tensor.grad = grad


def deposits(params: Mapping[str, Tensor], keep_graph: bool) -> dict[str, Tensor]:
    """Takes what the user's own calls of ``backward`` have put in the parameters' .grad."""
    if keep_graph or _torch.under_func_transform():  # where such a call raises
        return {}
    found = {name: param.grad for name, param in params.items() if param.grad is not None}
    for name in found:
        params[name].grad = None
    return found


@contextlib.contextmanager
def refusing_backward(params: Mapping[str, Tensor]) -> Iterator[None]:
    """For parameters with a history, down which ``backward`` would run into the caller's .grad."""

    def refuse(_: object) -> None:
        raise ValueError(
            "A step cannot be differentiated if backward() is called inside it: by the loss, a "
            "hook, or a checkpoint with use_reentrant=True. Return the whole loss, and pass "
            "use_reentrant=False."
        )

    with contextlib.ExitStack() as stack:
        for param in params.values():
            if param.grad_fn is not None:
                stack.enter_context(param.grad_fn.register_prehook(refuse))
        yield


def backward(
    objective: Tensor,
    scale: Tensor | None,
    inputs: list[Tensor],
    strays: dict[str, Tensor],
    others: Sequence[Tensor],
    keep_graph: bool,
    reentrant: bool,
) -> tuple[Tensor | None, ...]:
    """Gradients for ``inputs``. ``strays`` are the module's own tensors, which must get none.

    The pass goes to the ``others`` too, for the sake of the hooks and functions on the way.
    """
    if _torch.under_func_transform():
        strays = {}
    if others and not reentrant:  # such as a teacher's, whose backward pass can be spared
        others = [leaf for leaf in others if not isinstance(leaf, nn.Parameter)]
    found: tuple[Tensor | None, ...] = ()
    if objective.requires_grad:
        seed = None if scale is None else scale.to(objective.dtype)
        differentiate = _grad_by_backward if reentrant else _torch.gradients
        ends = [*inputs, *strays.values(), *others]
        found = differentiate(objective, ends, seed, create_graph=keep_graph)
    of_strays = zip(strays, found[len(inputs) :], strict=False)
    refuse_strays([name for name, grad in of_strays if grad is not None])
    return found[: len(inputs)] or (None,) * len(inputs)


def refuse_strays(used: list[str]) -> None:
    if used:
        raise ValueError(
            f"The loss uses the module's own {tree.listing(used)} through something made before "
            "the step, such as a view of it, so it would miss the trained values. Reach them "
            "through the model argument, inside loss_fn or forward."
        )


def require_some(grads: Mapping[str, object], rows: Sequence[Tensor | None]) -> None:
    if not grads and all(grad is None for grad in rows):
        raise ValueError(
            "The loss does not depend on any parameter being trained. Look for .detach(), .item(), "
            "argmax, no_grad or inference_mode on its path, or for a checkpoint with "
            "use_reentrant=True whose inputs need no gradient. Use loss_fn's own model argument."
        )


def in_func_grad(
    run: Callable[[Mapping[str, Tensor], Tensor | None], T],
    params: Mapping[str, Tensor],
    trained: Collection[str],
    anchor: Tensor | None,
) -> T:
    """Under torch.func, only its own ``vjp`` can make a tensor require a gradient."""
    structures = []

    def opened(sources: dict[str, Tensor], anchors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        values, structure = tree.flatten(run({**params, **sources}, next(iter(anchors), None)))
        structures.append(structure)
        return torch.zeros(()), values

    sources = {name: param for name, param in params.items() if name in trained}
    anchors = [] if anchor is None else [anchor]
    values = torch.func.vjp(opened, sources, anchors, has_aux=True)[2]  # type: ignore[misc]
    return structures[0].unflatten(values)  # type: ignore[return-value]
