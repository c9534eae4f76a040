"""Tensor parallelism: layers that compute with their slice of a weight.

Between a layer that forks and one that joins, each rank has its own slice of the activations.
Everywhere else the ranks have the same values, and so the same gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._values import tree
from purestep._values.placement import Axis, Placement
from purestep.parallel._sliced_axis import SlicedAxis
from purestep.parallel._tensor_plan import COLUMNS, COLUMNS_JOINED, ROWS, ROWS_OF_FULL, SHARED

Way = Callable[[Tensor, Axis], Tensor]


def _same(x: Tensor, ranks: Axis) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor, ranks: Axis) -> Tensor:
    return _torch.wait(_torch.start_sum(x.contiguous(), ranks.group))


def _concatenated(x: Tensor, ranks: Axis) -> Tensor:
    stack = _torch.wait(_torch.start_gather(x.contiguous()[None], ranks.size, ranks.group))
    return torch.cat(stack.unbind(), -1)


def _own_slice(x: Tensor, ranks: Axis) -> Tensor:
    return x.chunk(ranks.size, -1)[ranks.place].contiguous()


# style: the way forward, and that of the gradient
_FORKS: dict[str, tuple[Way, Way]] = {
    COLUMNS: (_same, _sum),
    COLUMNS_JOINED: (_same, _sum),
    ROWS_OF_FULL: (_own_slice, _concatenated),
}
_JOINS: dict[str, tuple[Way, Way]] = {
    ROWS: (_sum, _same),
    ROWS_OF_FULL: (_sum, _same),
    COLUMNS_JOINED: (_concatenated, _own_slice),
}


class _Border(torch.autograd.Function):
    """Where full activations become slices, or the reverse."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, ways: tuple[Way, Way], ranks: Axis, layer: str, joins: bool
    ) -> Tensor:
        context.way_back = ways[1]
        context.ranks = ranks
        context.border_of = layer
        context.joins = joins
        return ways[0](x, ranks)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return context.way_back(grad, context.ranks), None, None, None, None


def sliced_layers(
    placement: Placement | None, modules: Mapping[str, nn.Module]
) -> contextlib.AbstractContextManager[None]:
    """For while the modules hold their slices. A checkpoint's backward pass needs it too."""
    if placement is None or not placement.styles:
        return contextlib.nullcontext()
    return _hooked(placement.styles, placement.grid.tensor, modules)


@contextlib.contextmanager
def _hooked(
    styles: Mapping[str, str], ranks: Axis, modules: Mapping[str, nn.Module]
) -> Iterator[None]:
    latest: list[Any] = [None, None, None]  # the last fork's input, its occasion, and its output

    def fork(name: str, module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        ways = _FORKS[styles[name]]
        # Layers with one input, such as query, key and value, all-reduce its gradient once.
        occasion = ways, _torch.version(x), torch.is_grad_enabled()
        if latest[0] is not x or latest[1] != occasion:
            latest[:] = x, occasion, _Border.apply(x, ways, ranks, name, False)
        return latest[2]

    def join(name: str, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        latest[:] = None, None, None
        return _Border.apply(output, _JOINS[styles[name]], ranks, name, True)

    with contextlib.ExitStack() as stack:
        for name, style in styles.items():
            module = modules[name]
            if style in _FORKS:
                stack.enter_context(module.register_forward_pre_hook(functools.partial(fork, name)))
            if style in _JOINS:
                hook = functools.partial(join, name)
                stack.enter_context(module.register_forward_hook(hook, prepend=True))
        for name, module in modules.items():
            if getattr(module.forward, "__func__", None) is nn.Linear.forward:
                stack.enter_context(module.register_forward_pre_hook(functools.partial(_fit, name)))
        for param in _shared(styles, modules).values():
            if param.requires_grad:  # each rank has the part of the gradient that its slices gave
                stack.enter_context(param.register_hook(functools.partial(_sum, ranks=ranks)))
        yield


def _fit(name: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
    """Explains a mismatch of sizes, before torch reports one."""
    if not inputs:
        return
    given = inputs[0].shape[-1]
    taken = module.weight.shape[1]
    if given != taken:
        raise ValueError(
            f"Under tensor=, {name} gets {given} features, but takes {taken}. A {COLUMNS!r} layer "
            f"gives a slice of its outputs, and only a {ROWS!r} one takes such a slice. Pair them "
            "in plan=, in that order."
        )


def _shared(styles: Mapping[str, str], modules: Mapping[str, nn.Module]) -> dict[int, Tensor]:
    parts = (modules[name] for name, style in styles.items() if style == SHARED)
    return {id(param): param for part in parts for param in part.parameters()}


def check_borders(
    placement: Placement,
    modules: Mapping[str, nn.Module],
    loss: Tensor,
    params: Mapping[str, Tensor],
) -> None:
    """Follows the loss back to the parameters. A plan with a gap would give wrong gradients."""
    names = {id(param): name for name, param in params.items()}
    expected = {name for name, spec in placement.specs.items() if spec.tensor_axis is not None}
    shared = {names[at] for at in _shared(placement.styles, modules) if at in names}
    inside: dict[str, None] = {}  # used on slices, where it should not be
    outside: dict[str, None] = {}  # sliced, but used on full activations
    by_outputs = {name for name in expected if placement.specs[name].tensor_axis == 0}

    def slicer(node: Any) -> str | None:
        name = names.get(id(getattr(node, "variable", None)))
        return name if name in by_outputs else None

    sliced_axis = SlicedAxis(slicer)
    waiting: list[tuple[Any, bool]] = [(loss.grad_fn, False)]
    seen = set()
    while waiting:
        visit = waiting.pop()
        node, is_sliced = visit
        if node is None or visit in seen:
            continue
        seen.add(visit)
        if hasattr(node, "run_function"):
            raise ValueError(
                "A checkpoint with use_reentrant=True hides its layers, so the plan of tensor= "
                "cannot be checked. Pass use_reentrant=False."
            )
        crossing = sliced_axis.crossed_by(node) if is_sliced else None
        if crossing is not None:
            raise ValueError(
                f"The plan slices the outputs of {crossing[1]}, but a {crossing[0]} works across "
                "them, so each rank would compute it on its own slice. In plan=, make that layer "
                f"{COLUMNS_JOINED!r}, and the next one {ROWS_OF_FULL!r}."
            )

        name = names.get(id(getattr(node, "variable", None)))
        belongs_inside = False
        if hasattr(node, "border_of"):
            name = node.border_of
            belongs_inside = not node.joins
        elif name is not None:
            belongs_inside = name in expected or name in shared or name in placement.once
        if name is not None and is_sliced != belongs_inside:
            misplaced = inside if is_sliced else outside
            misplaced[name] = None
        is_sliced = getattr(node, "joins", is_sliced)
        waiting += [(source, is_sliced) for source, _ in node.next_functions]

    if outside:
        raise ValueError(
            f"The plan slices {tree.listing(outside)}, but that reaches the loss without passing a "
            f"{ROWS!r} layer, so each rank would have another loss. Make the next layer {ROWS!r}, "
            f"or this one {COLUMNS_JOINED!r}. The loss itself must not read sliced weights."
        )
    if inside:
        raise ValueError(
            f"{tree.listing(inside)} is used where each rank has only a slice of the activations, "
            f"so its gradient would be partial. In plan=, make such a module {SHARED!r}, as for a "
            f"norm of each head; and put a {COLUMNS!r} layer before each {ROWS!r} one."
        )
