"""Convolutions on CUDA whose images have one pixel, or one channel.

Such an image is both contiguous and channels-last. cuDNN and Inductor then guess the layout of the
results in different ways, so that those would be read with the wrong strides.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.arguments import memory_format
from purestep._jit.capture.trace import Trace
from purestep._values import tree

aten = torch.ops.aten
_FORWARD = aten.convolution.default
_BACKWARD = aten.convolution_backward.default


def settle_thin_layouts(trace: Trace) -> None:
    """Runs such convolutions on contiguous tensors. All other nodes see the strides that they had.

    Writes: it copies only new tensors, before anything uses them.
    """
    thin = list(filter(_has_a_thin_image, trace.graph.nodes))
    for node in thin:
        results = [node] if node.target is _FORWARD else list(node.users)
        for result in filter(nodes.tensors, results):
            _keep_layout(result)
        node.target = _contiguous_version(node.target)
    if thin:
        nodes.infer_values(trace.graph, trace.fake_mode, thin)


def _has_a_thin_image(node: Any) -> bool:
    if node.target not in (_FORWARD, _BACKWARD):
        return False
    images = (node, node.args[0]) if node.target is _FORWARD else node.args[:2]
    shapes = [nodes.meta(image).shape for image in images]
    return any(len(shape) > 3 and (shape[1] == 1 or set(shape[2:]) == {1}) for shape in shapes)


def _keep_layout(result: fx.Node) -> None:
    layout = memory_format(nodes.value(result))
    copy = nodes.insert(result.next, aten.clone.default, result, memory_format=layout)
    copy.meta["section"] = nodes.section(result)
    result.replace_all_uses_with(copy, lambda user: user is not copy)


def _plainly_contiguous(value: Any) -> Any:
    """`contiguous` leaves the strides of axes of 1 as they are, and cuDNN goes by those."""
    if not isinstance(value, Tensor):
        return value
    strides = [math.prod(value.shape[axis + 1 :]) for axis in range(value.ndim)]
    return value.contiguous().as_strided(value.shape, strides)


@functools.cache
def _contiguous_version(op: Any) -> Any:
    """The same operator, but that Inductor cannot choose layouts for it."""

    def run(*arguments: Any) -> Any:
        results = op(*map(_plainly_contiguous, arguments))
        return tree.map_tensors(Tensor.contiguous, results)

    name = f"contiguous_{op.overloadpacket.__name__}"
    torch.library.define(f"purestep::{name}", _torch.signature(op))
    torch.library.impl(f"purestep::{name}", "default", run)
    torch.library.register_fake(f"purestep::{name}", run)
    return getattr(torch.ops.purestep, name).default
