"""The same numbers, from fewer operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from purestep import _torch
from purestep._jit.nodes import is_scalar
from purestep._jit.trace import Trace

aten = torch.ops.aten


def _spreads_member_scalars(node: fx.Node) -> bool:
    """Whether a node broadcasts a hyperparameter's values, one for each member under ``vmap``."""
    if node.target is not aten.view.default or "val" not in node.meta:
        return False
    source: Any = node.args[0]
    value, spread = source.meta.get("val"), node.meta["val"]
    if value is None or value.ndim != 1 or spread.ndim < 2 or type(value.numel()) is not int:
        return False
    if source.target is aten._to_copy.default:
        source = source.args[0]
    return (
        torch.Tag.pointwise in getattr(source.target, "tags", ())
        and not _torch.is_mutating(source.target)
        and source.meta["val"].dtype is torch.float64
        and spread.shape[0] == value.numel()
        and value.is_contiguous()
    )


def hoist_scalars(graph: fx.Graph) -> None:
    """Have Inductor compute a scalar once, before the loops that use it.

    Left alone it would inline Adam's bias correction, and call pow() for every weight.
    Under ``vmap`` such a scalar is a vector, with a value for each member.
    ``as_strided`` needs memory to look at, so it makes Inductor store the value.
    """
    for node in list(graph.nodes):
        if _spreads_member_scalars(node):
            with graph.inserting_before(node):
                arguments = node.args[0], [node.meta["val"].shape[0]], [1]
                node.update_arg(0, graph.call_function(aten.as_strided.default, arguments))
        if node.op != "call_function" or not is_scalar(node):
            continue
        loops = [
            user
            for user in node.users
            if torch.Tag.pointwise in getattr(user.target, "tags", ())
            and not is_scalar(user)
            and not _torch.is_mutating(user.target)
        ]
        if loops and torch.Tag.pointwise in getattr(node.target, "tags", ()):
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
        value, (middle, right) = outer.meta["val"], inner.args
        static = all(
            type(size) is int for node in (left, middle, right) for size in node.meta["val"].shape
        )
        if not static or value.itemsize < 4 or (found := _factors(middle)) is None:
            continue
        (product, flipped), (rows, columns) = found, value.shape
        thin = product.args[0].meta["val"].shape[1]  # type: ignore[union-attr]
        if type(thin) is not int or middle.meta["val"].shape != value.shape:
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
