"""Giving each matrix product on a CPU to the library that is fastest for it."""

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
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_CAST = aten._to_copy.default
FEWEST_MULTIPLICATIONS = 2**21
THIN = 64
"""oneDNN copies a transposed left factor, which a thinner product does not pay for."""


@functools.cache
def prefers_onednn() -> bool:
    """Whether oneDNN's float32 products are twice as fast as MKL's, as on AMD's later CPUs.

    The CPU decides, and never a timing, which could differ when a run resumes.
    """
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # which MKL leaves idle there
    return is_amd and has_avx512 and torch.backends.mkldnn.is_available()


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    rows, inner = left.shape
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
    if not prefers_onednn():
        return
    node: Any
    for node in graph.nodes:
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, a, b = node.args
        left = nodes.meta(a)
        right = nodes.meta(b)
        lengths = [_torch.evaluate(size, sizes) for size in (*left.shape, right.shape[1])]
        if (
            (left.dtype, left.device.type) == (torch.float32, "cpu")
            and math.prod(lengths) >= FEWEST_MULTIPLICATIONS
            and (left.stride[1] == 1 or min(lengths) >= THIN)
            and right.stride in ((right.shape[1], 1), (1, right.shape[0]))
            and all(nodes.meta(x)[:2] == (right.shape[1:], (1,)) for x in bias)
        ):
            node.target = _operator()
            node.args = a, b, *(bias or [None])


def widen_products(graph: fx.Graph) -> None:
    """Multiplies bfloat16 matrices in float32, on a CPU that has no kernels for them.

    torch's own loops add in float32 too, but are up to seventy times slower than MKL.

    Writes: the casts stand next to the product.
    """
    if _torch.has_bfloat16_kernels():
        return
    node: Any
    for node in list(graph.nodes):
        if node.target not in _PRODUCTS:
            continue
        result = nodes.value(node)
        if result.dtype is torch.bfloat16 and result.is_cpu:
            factors = [nodes.insert(node, _CAST, x, dtype=torch.float32) for x in node.args]
            product = nodes.insert(node, node.target, *factors, **node.kwargs)
            nodes.replace(node, nodes.insert(node, _CAST, product, dtype=torch.bfloat16))
