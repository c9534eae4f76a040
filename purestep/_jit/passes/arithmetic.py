"""The same numbers, from fewer operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from purestep import _torch
from purestep._jit.nodes import Form, has_tag, is_scalar, value, writes
from purestep._jit.trace import Trace

aten = torch.ops.aten
_CHEAP = (aten.add, aten.sub, aten.rsub, aten.mul, aten.neg)
MOST_JOINED = 8  # Inductor reads so many in place, and copies more
MOST_JOINED_ELEMENTS = 2**15


def _spreads_member_scalars(node: fx.Node) -> bool:
    """Whether a node broadcasts a hyperparameter's values, one for each member under ``vmap``."""
    if node.target is not aten.view.default or "val" not in node.meta:
        return False
    source: Any = node.args[0]
    members, spread = value(source), value(node)
    if members is None or members.ndim != 1 or spread.ndim < 2 or type(members.numel()) is not int:
        return False
    if source.target is aten._to_copy.default:
        source = source.args[0]
    return (
        has_tag(source, torch.Tag.pointwise)
        and not _torch.is_mutating(source.target)
        and source.meta["val"].dtype is torch.float64
        and spread.shape[0] == members.numel()
        and members.is_contiguous()
    )


def _picks_scalars(node: Any) -> bool:
    """Whether a node takes a computed vector apart, such as the step sizes of all parameters."""
    if node.target not in (aten.unbind.int, aten.select.int):
        return False
    source = node.args[0]
    return (
        has_tag(source, torch.Tag.pointwise)
        and not _torch.is_mutating(source.target)
        and value(source).dtype is torch.float64
        and value(source).ndim <= 2
        and Form.of(value(source)).is_fixed
        and value(source).is_contiguous()
    )


def _is_dear(node: Any) -> bool:
    is_cheap = getattr(node.target, "overloadpacket", None) in _CHEAP
    return node.op != "placeholder" and (not is_cheap or any(map(_is_dear, node.all_input_nodes)))


def hoist_scalars(graph: fx.Graph) -> None:
    """Have Inductor compute a scalar once, before the loops that use it.

    Left alone it would inline Adam's bias correction, and call pow() for every weight.
    It may be a vector too, with a value for each parameter, or under ``vmap`` for each member.
    ``as_strided`` needs memory to look at, so it makes Inductor store the value.
    """
    for node in list(graph.nodes):
        if _spreads_member_scalars(node) or _picks_scalars(node):
            with graph.inserting_before(node):
                vector = value(node.args[0])
                arguments = node.args[0], list(vector.shape), list(vector.stride())
                node.update_arg(0, graph.call_function(aten.as_strided.default, arguments))
        if node.op != "call_function" or not is_scalar(node):
            continue
        loops = [
            user
            for user in node.users
            if has_tag(user, torch.Tag.pointwise)
            and not is_scalar(user)
            and not _torch.is_mutating(user.target)
        ]
        # On a GPU, storing a sum or a product of inputs would take a launch, and save less.
        if loops and has_tag(node, torch.Tag.pointwise) and (value(node).is_cpu or _is_dear(node)):
            with graph.inserting_after(node):
                stored = graph.call_function(aten.as_strided.default, (node, [], []))
            stored.meta["val"] = node.meta["val"]
            for user in loops:
                user.replace_input_with(node, stored)


def _factors(node: fx.Node) -> tuple[fx.Node, bool] | None:
    """The product that a matrix is, behind transposes and idle views; and whether transposed."""
    flipped = False
    while node.target is not aten.mm.default:
        source: Any = node.args[0] if node.args else None
        if node.target is aten.t.default:
            flipped = not flipped
        elif (
            node.target is not aten.view.default
            or source.meta["val"].shape != node.meta["val"].shape
        ):
            return None
        node = source
    return node, flipped


def precondition_factors(trace: Trace) -> None:
    """L·((P·Q)·R) → (L·P)·(Q·R), for square L and R, where that takes fewer operations.

    A layer's gradient is such a product, as thin as the batch, and L and R its preconditioner.
    """
    graph = trace.graph
    for outer in graph.find_nodes(op="call_function", target=aten.mm.default):
        left, inner = outer.args
        if inner.target is not aten.mm.default or len(inner.users) > 1:
            continue
        result, (middle, right) = value(outer), inner.args
        static = all(
            type(size) is int for node in (left, middle, right) for size in node.meta["val"].shape
        )
        if not static or result.itemsize < 4 or (found := _factors(middle)) is None:
            continue
        (product, flipped), (rows, columns) = found, result.shape
        thin = product.args[0].meta["val"].shape[1]  # type: ignore[union-attr]
        if type(thin) is not int or middle.meta["val"].shape != result.shape:
            continue
        if thin * (rows**2 + columns**2 + rows * columns) >= rows * columns * (rows + columns):
            continue
        with graph.inserting_before(outer):
            parts = (
                [graph.call_function(aten.t.default, (x,)) for x in product.args[::-1]]
                if flipped
                else product.args
            )
            sides = ((left, parts[0]), (parts[1], right))
            outer.args = tuple(graph.call_function(aten.mm.default, side) for side in sides)
        graph.erase_node(inner)


def join_small_norms(trace: Trace) -> None:
    """‖(‖a‖, ‖b‖, …)‖ → ‖(a, b, …)‖, for a few small tensors, where launches take all the time."""
    graph, norm = trace.graph, aten.linalg_vector_norm.default
    for outer in graph.find_nodes(op="call_function", target=norm):
        stack: Any = outer.args[0]
        if stack.target is not aten.stack.default or len(stack.args[0]) > MOST_JOINED:
            continue
        norms = [outer, *stack.args[0]]
        if not all(n.target is norm and len(n.args) == 1 and not n.kwargs for n in norms):
            continue
        parts = [inner.args[0] for inner in norms[1:]]
        forms = [Form.of(value(part)) for part in parts]
        if (
            all(form.is_fixed and form.dtype is value(outer).dtype for form in forms)
            and sum(value(part).numel() for part in parts) <= MOST_JOINED_ELEMENTS
            and not any(writes(node) for node in graph.nodes if min(norms) < node < outer)
        ):
            with graph.inserting_before(outer):
                flat = [graph.call_function(aten.reshape.default, (x, [-1])) for x in parts]
                outer.update_arg(0, graph.call_function(aten.cat.default, (flat,)))
    graph.eliminate_dead_code(_torch.has_effect)
