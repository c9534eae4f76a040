"""Passes that make regions equal, or move work to the region that it fuses with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._tracing.context import Section

aten = torch.ops.aten


def lift_salts(trace: Trace) -> list[Tensor]:
    """Make inputs of the numbers that tell one layer's dropout from another's. Returns them.

    Writes: the new inputs are only read.
    """
    salts = []
    for node in trace.graph.find_nodes(op="call_function", target=aten.bitwise_xor.Scalar):
        key = nodes.value(node)
        if key.ndim == 0 and key.dtype is torch.int64 and type(node.args[1]) is int:
            salts.append(torch.full((), node.args[1], dtype=key.dtype, device=key.device))
            salt = nodes.add_input(trace.graph, f"salt_{len(salts)}", key)
            node.target = aten.bitwise_xor.Tensor
            node.args = (node.args[0], salt)
    return salts


def copy_inputs_where_used(trace: Trace) -> None:
    """A layer's buffers and cast weights are copied in its own region, and not all at the start.

    Writes: no copy moves past the first one to an input.
    """
    first_write = next(filter(nodes.writes_input, trace.graph.nodes), trace.graph.output_node())
    for node in nodes.work(trace.graph):
        is_copy = node.target in (aten.clone.default, aten._to_copy.default)
        if is_copy and getattr(node.args[0], "op", None) == "placeholder" and node.users:
            reader = min(node.users)
            if reader < first_write and nodes.section(reader) is nodes.section(node):
                reader.prepend(node)


def widen_gradients_in_the_update(trace: Trace) -> None:
    """The update reads 16-bit gradients as they are, and no float32 copy of them is stored.

    Writes: a gradient that any write reaches is left as it is.
    """
    written = nodes.written(trace.graph.nodes)
    node: Any
    for node in trace.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if not node.all_input_nodes:  # vmap casts Python's numbers too
            continue
        narrow = nodes.value(node.args[0])
        wide = nodes.value(node)
        if (
            nodes.section(node) is not Section.BACKWARD
            or (narrow.itemsize, wide.dtype, narrow.device) != (2, torch.float32, wide.device)
            or not narrow.is_floating_point()
            or not written.isdisjoint((node, *nodes.reads(node)))
            or {nodes.section(user) for user in node.users} != {Section.UPDATE}
        ):
            continue
        for user in list(node.users):
            if user.target is aten.linalg_vector_norm.default and not user.kwargs:
                user.replace_input_with(node, node.args[0])
                user.update_kwarg("dtype", wide.dtype)
        if node.users:
            min(node.users).prepend(node)
            node.meta["section"] = Section.UPDATE
        else:
            trace.graph.erase_node(node)
