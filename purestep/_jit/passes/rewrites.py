"""Rewrites of a traced graph, before a backend sees it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch

aten = torch.ops.aten


def lift_captured_tensors(module: fx.GraphModule) -> list[Tensor]:
    """Make inputs of the tensors that the function closed over, so that none is folded away."""
    captured: dict[int, tuple[Tensor, fx.Node]] = {}
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not isinstance(value, Tensor) or literal:
            continue
        if id(value) not in captured:
            captured[id(value)] = value, add_input(graph, f"captured_{len(captured)}")
        node.replace_all_uses_with(captured[id(value)][1])
        graph.erase_node(node)
    return [value for value, _ in captured.values()]


def add_input(graph: fx.Graph, name: str) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        return graph.placeholder(name)


def drop_idle_copies(graph: fx.Graph, clones: set[fx.Node]) -> None:
    """Remove the protective copies that nothing wrote to, and the detaches that autograd left."""
    for node in list(graph.nodes):
        if node in clones or node.target is aten.detach.default:
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            graph.erase_node(node)


def select_rows_not_tables(graph: fx.Graph) -> None:
    """where(ok, table.index_put(i, rows), table) → table.index_put(i, where(ok, rows, table[i]))

    A skipped update of a sparse table then costs only as much as its rows.
    """
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        condition, new, old = node.args
        if not (new.target is aten.index_put.default and new.args[0] is old and len(new.args) == 3):
            continue
        if new.kwargs or condition.meta["val"].ndim:
            continue
        _, index, rows = new.args
        with graph.inserting_before(node):
            before = graph.call_function(aten.index.Tensor, (old, index))
            chosen = graph.call_function(aten.where.self, (condition, rows, before))
            written = graph.call_function(aten.index_put.default, (old, index, chosen))
        written.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(written)
        graph.erase_node(node)


def is_scalar(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.ndim == 0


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


def precondition_factors(graph: fx.Graph) -> None:
    """L·((P·Q)·R) → (L·P)·(Q·R), for square L and R, where that takes fewer operations.

    A layer's gradient is such a product, as thin as the batch, and L and R its preconditioner.
    """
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
