"""The same numbers, from fewer operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from purestep import _torch
from purestep._jit.capture.trace import Trace
from purestep._jit.nodes import Writes, has_tag, insert, is_one_of, is_scalar, meta, value

aten = torch.ops.aten
_CHEAP = (aten.add, aten.sub, aten.rsub, aten.mul, aten.neg)
MOST_JOINED = 8  # Inductor reads so many in place, and copies more
MOST_JOINED_ELEMENTS = 2**15


def _is_pure_pointwise(node: fx.Node) -> bool:
    return has_tag(node, torch.Tag.pointwise) and not _torch.is_mutating(node.target)


def _computes_scalars(node: fx.Node) -> bool:
    """An optimizer works out its step sizes and the like in float64."""
    return _is_pure_pointwise(node) and value(node).dtype is torch.float64


def _spreads_member_scalars(node: fx.Node) -> bool:
    """Whether a node broadcasts a hyperparameter's values, one for each member under ``vmap``."""
    if node.target is not aten.view.default or "val" not in node.meta:
        return False
    source: Any = node.args[0]
    members = value(source)
    spread = value(node)
    if members is None or members.ndim != 1 or spread.ndim < 2 or type(members.numel()) is not int:
        return False
    if source.target is aten._to_copy.default:
        source = source.args[0]
    if not _computes_scalars(source):
        return False
    return spread.shape[0] == members.numel() and members.is_contiguous()


def _picks_scalars(node: Any) -> bool:
    """Whether a node takes a computed vector apart, such as the step sizes of all parameters."""
    if node.target not in (aten.unbind.int, aten.select.int) or not _computes_scalars(node.args[0]):
        return False
    vector = value(node.args[0])
    return vector.ndim <= 2 and meta(node.args[0]).is_fixed and vector.is_contiguous()


def _is_dear(node: Any) -> bool:
    is_cheap = is_one_of(node, _CHEAP)
    return node.op != "placeholder" and (not is_cheap or any(map(_is_dear, node.all_input_nodes)))


def hoist_scalars(graph: fx.Graph) -> None:
    """Have Inductor compute a scalar once, before the loops that use it.

    Left alone it would inline Adam's bias correction, and call pow() for every weight.
    It may be a vector too, with a value for each parameter, or under ``vmap`` for each member.
    ``as_strided`` needs memory to look at, so it makes Inductor store the value.

    Writes: it only adds views.
    """
    for node in list(graph.nodes):
        if _spreads_member_scalars(node) or _picks_scalars(node):
            vector = value(node.args[0])
            geometry = list(vector.shape), list(vector.stride())
            node.update_arg(0, insert(node, aten.as_strided.default, node.args[0], *geometry))
        if node.op != "call_function" or not is_scalar(node):
            continue
        loops = [user for user in node.users if _is_pure_pointwise(user) and not is_scalar(user)]
        # On a GPU, storing a sum or a product of inputs would take a launch, and save less.
        if loops and has_tag(node, torch.Tag.pointwise) and (value(node).is_cpu or _is_dear(node)):
            stored = insert(node.next, aten.as_strided.default, node, [], [])
            stored.meta["val"] = node.meta["val"]
            for user in loops:
                user.replace_input_with(node, stored)


def join_xorshifts(graph: fx.Graph) -> None:
    """x ^ (x >> n) → one operator, from which Inductor makes the same kernel in far less time.

    It writes a value's formula out again for each use. So its work on the hash behind dropout
    would double with each of these steps.

    Writes: the two reads of x must follow each other directly.
    """
    for node in graph.find_nodes(op="call_function", target=aten.bitwise_xor.Tensor):
        bits, shifted = node.args
        is_a_shift = shifted is node.prev and shifted.target is aten.__rshift__.Scalar
        if not is_a_shift or shifted.args[0] is not bits or len(shifted.users) > 1:
            continue
        if type(shifted.args[1]) is int and value(bits).dtype is torch.int64:
            node.target = _torch.xorshift()
            node.args = shifted.args
            graph.erase_node(shifted)


def _factors(node: fx.Node) -> tuple[fx.Node, bool] | None:
    """The product that a matrix is, behind transposes and idle views; and whether transposed."""
    flipped = False
    while node.target is not aten.mm.default:
        source: Any = node.args[0] if node.args else None
        if node.target is aten.t.default:
            flipped = not flipped
        elif node.target is not aten.view.default or value(source).shape != value(node).shape:
            return None
        node = source
    return node, flipped


def precondition_factors(trace: Trace) -> None:
    """L·((P·Q)·R) → (L·P)·(Q·R), for square L and R, where that takes fewer operations.

    A layer's gradient is such a product, as thin as the batch, and L and R its preconditioner.

    Writes: it is left as it is if a factor, or a partial product, changes before the last product.
    """
    graph = trace.graph
    writes = Writes(graph)
    for outer in graph.find_nodes(op="call_function", target=aten.mm.default):
        left, inner = outer.args
        if inner.target is not aten.mm.default or len(inner.users) > 1:
            continue
        result = value(outer)
        middle, right = inner.args
        static = all(type(size) is int for x in (left, middle, right) for size in value(x).shape)
        found = _factors(middle) if static and result.itemsize >= 4 else None
        if found is None:
            continue
        product, flipped = found
        rows, columns = result.shape
        thin = value(product.args[0]).shape[1]
        if type(thin) is not int or value(middle).shape != result.shape:
            continue
        # The multiplications after the rewrite, and before it.
        if thin * (rows**2 + columns**2 + rows * columns) >= rows * columns * (rows + columns):
            continue
        parts: Any = product.args
        is_unchanged = writes.spare([product, *parts], product, outer)
        if not (is_unchanged and writes.spare([inner, right], inner, outer)):
            continue
        if flipped:
            parts = tuple(insert(outer, aten.t.default, part) for part in reversed(parts))
        sides = (left, parts[0]), (parts[1], right)
        outer.args = tuple(insert(outer, aten.mm.default, *side) for side in sides)
        graph.erase_node(inner)


def join_small_norms(trace: Trace) -> None:
    """‖(‖a‖, ‖b‖, …)‖ → ‖(a, b, …)‖, for a few small tensors, where launches take all the time.

    Writes: it is left as it is if a tensor, or a norm, changes before the outer norm.
    """
    graph = trace.graph
    norm = aten.linalg_vector_norm.default
    writes = Writes(graph)
    for outer in graph.find_nodes(op="call_function", target=norm):
        stack: Any = outer.args[0]
        if stack.target is not aten.stack.default or len(stack.args[0]) > MOST_JOINED:
            continue
        norms = [outer, *stack.args[0]]
        if not all(n.target is norm and len(n.args) == 1 and not n.kwargs for n in norms):
            continue
        parts = [inner.args[0] for inner in norms[1:]]
        are_alike = all(x.is_fixed and x.dtype is value(outer).dtype for x in map(meta, parts))
        if not are_alike or sum(value(part).numel() for part in parts) > MOST_JOINED_ELEMENTS:
            continue
        if writes.spare([stack, *norms[1:], *parts], min(norms), outer):
            flat = [insert(outer, aten.reshape.default, part, [-1]) for part in parts]
            outer.update_arg(0, insert(outer, aten.cat.default, flat))
    graph.eliminate_dead_code(_torch.has_effect)
