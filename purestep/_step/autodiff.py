"""Getting gradients out of autograd, alone or under ``torch.func``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import torch
from torch import Tensor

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


def backward(
    objective: Tensor,
    scale: Tensor | None,
    inputs: list[Tensor],
    strays: dict[str, Tensor],
    keep_graph: bool,
    reentrant: bool,
) -> tuple[Tensor | None, ...]:
    """Gradients for ``inputs``. ``strays`` are the module's own tensors, which must get none."""
    if _torch.under_func_transform():
        strays = {}
    found: tuple[Tensor | None, ...] = ()
    if objective.requires_grad:
        seed = None if scale is None else scale.to(objective.dtype)
        differentiate = _grad_by_backward if reentrant else _torch.gradients
        found = differentiate(objective, [*inputs, *strays.values()], seed, create_graph=keep_graph)
    of_strays = zip(strays, found[len(inputs) :], strict=False)
    if used := [name for name, grad in of_strays if grad is not None]:
        raise ValueError(
            f"The loss uses the module's own {tree.listing(used)} through a reference taken before "
            "the step, such as a saved list of parameters, so it would miss the trained values. "
            "Reach them through the model argument, inside loss_fn or forward."
        )
    if all(grad is None for grad in found):
        raise ValueError(
            "The loss does not depend on any parameter being trained. Look for .detach(), .item(), "
            "argmax, no_grad or inference_mode on its path, and use loss_fn's own model argument."
        )
    return found[: len(inputs)]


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
