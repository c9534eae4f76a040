"""Keeping a graph's images with their channels last, as convolutions want them.

Inductor converts for each convolution by itself, and so stores each image up to three times.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from purestep._jit import nodes
from purestep._jit.arguments import memory_format
from purestep._jit.capture.trace import Trace
from purestep._tracing.context import Section

aten = torch.ops.aten
# operator: the positions of its images
_IMAGES = {aten.convolution.default: (0,), aten.convolution_backward.default: (0, 1)}
_VIEWS = (aten.view.default, aten._unsafe_view.default)


def _ndim(node: Any) -> int:
    return getattr(node.meta.get("val"), "ndim", 0)


def _may_read_strides(node: fx.Node) -> bool:
    is_own = nodes.is_aten(node) or node.target is operator.getitem
    return not is_own or "strided" in str(node.target) or node.target is aten.view.dtype


def keep_channels_last(trace: Trace) -> None:
    """Leaves a graph as it is if other strides could change its meaning.

    Writes: so it does if one goes through a view of an image, as that may have to become a copy.
    """
    if trace.sizes:
        return
    graph = trace.graph
    convolutions = [n for n in graph.nodes if n.target in _IMAGES and _ndim(n.args[0]) == 4]
    affected = set(convolutions)
    for node in graph.nodes:
        if node.op == "call_function" and not affected.isdisjoint(node.all_input_nodes):
            affected.add(node)
    views = [node for node in graph.nodes if node in affected and node.target in _VIEWS]
    changed = nodes.written(graph.nodes)
    written = {node for node in views if nodes.base(node) in changed}
    if any(map(_may_read_strides, affected)) or any(_ndim(n.args[0]) > 2 for n in written):
        return

    traced = {node: nodes.value(node) for node in graph.nodes if node in affected}
    for node in views:
        if node not in written:
            node.target = aten.reshape.default
    for node in convolutions:
        for at in _IMAGES[node.target]:
            node.update_arg(at, _laid_out(node.args[at], torch.channels_last, before=node))
    nodes.infer_values(graph, trace.fake_mode)
    for node, was in traced.items():
        if _ndim(node) > 1 and nodes.value(node).stride() != was.stride():
            _restore_layout(node, memory_format(was), is_settled=nodes.base(node) not in changed)


def _restore_layout(node: fx.Node, layout: torch.memory_format, is_settled: bool) -> None:
    """The next call must see the strides that it expects, and the update a parameter's own."""
    is_gradient = is_settled and nodes.section(node) is Section.BACKWARD
    updaters = set()
    if is_gradient:
        updaters = {user for user in node.users if nodes.section(user) is Section.UPDATE}
    users = [user for user in node.users if user.op == "output" or user in updaters]
    if users:
        copy = _laid_out(node, layout, before=node.next if is_gradient else users[0])
        copy.meta["section"] = nodes.section(node if is_gradient else users[0])
        for user in users:
            user.replace_input_with(node, copy)


def _laid_out(node: Any, layout: torch.memory_format, before: fx.Node) -> fx.Node:
    return nodes.insert(before, aten.clone.default, node, memory_format=layout)
