"""Sending large float32 products to oneDNN on AMD's CPUs, where it is twice as fast as MKL."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes

aten = torch.ops.aten
FEWEST_MULTIPLICATIONS = 2**21
THIN = 64
"""oneDNN copies a transposed left factor, which a thinner product does not pay for."""


@functools.cache
def prefers_onednn() -> bool:
    """The CPU decides, and never a timing, which could differ when a run resumes."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # which MKL leaves idle there
    return is_amd and has_avx512 and torch.backends.mkldnn.is_available()


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    (rows, inner) = left.shape
    columns = right.shape[1]
    # A weight's gradient has a transposed left factor, which oneDNN copies. The transposed
    # product copies the right factor and the result instead, which may be fewer numbers.
    swapping_copies_less = columns * (inner + rows) < rows * inner
    if bias is None and left.stride(1) != 1 and swapping_copies_less:
        return _torch.onednn_linear(right.t(), left, None).t().contiguous()
    return _torch.onednn_linear(left, right.t(), bias)


@functools.cache
def _operator() -> Any:
    """Of our own, as Inductor would copy a transposed right factor for oneDNN's."""
    name = "purestep::product"
    schema = torch.library.infer_schema(_product, mutates_args=())
    torch.library.define(name, schema, tags=[torch.Tag.needs_exact_strides])
    torch.library.impl(name, "cpu", _product)
    torch.library.register_fake(name, lambda a, b, _: a.new_empty(a.shape[0], b.shape[1]))
    return torch.ops.purestep.product.default


def use_onednn(graph: fx.Graph, sizes: Mapping[Any, int]) -> None:
    """For one region, so that the planner has seen plain products.

    Writes: each operator stays in its place.
    """
    node: Any
    for node in graph.nodes if prefers_onednn() else ():
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, a, b = node.args
        left = nodes.form(a)
        right = nodes.form(b)
        lengths = [_torch.evaluate(size, sizes) for size in (*left.shape, right.shape[1])]
        if (
            (left.dtype, left.device.type) == (torch.float32, "cpu")
            and math.prod(lengths) >= FEWEST_MULTIPLICATIONS
            and (left.stride[1] == 1 or min(lengths) >= THIN)
            and right.stride in ((right.shape[1], 1), (1, right.shape[0]))
            and all(nodes.form(x)[:2] == (right.shape[1:], (1,)) for x in bias)
        ):
            node.target = _operator()
            node.args = a, b, *(bias or [None])
