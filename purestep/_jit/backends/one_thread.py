"""Running a tiny graph on one thread: moving its data between cores costs more than it saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from purestep import _torch
from purestep._values import tree

MOST_ELEMENTS = 2**15
MOST_MULTIPLICATIONS = 2**20
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)


def is_tiny(graph: fx.Graph) -> bool:
    """Whether each tensor, and each matrix product, is small and of a fixed size."""
    for node in graph.nodes:
        sizes = [tensor.numel() for tensor in tree.tensors(node.meta.get("val"))]
        if any(type(size) is not int or size > MOST_ELEMENTS for size in sizes):
            return False
        if node.target in _PRODUCTS:
            terms = node.all_input_nodes[0].meta["val"].shape[-1]
            if sizes[0] * terms > MOST_MULTIPLICATIONS:
                return False
    return True


def with_serial_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with MKL held to the calling thread meanwhile. Other threads are unaffected."""
    set_threads = _torch.mkl_threads_setter()
    if set_threads is None:
        return function

    def run(*inputs: Any) -> Any:
        torch.get_num_threads()  # torch sets MKL's threads when a thread first asks
        before = set_threads(1)
        try:
            return function(*inputs)
        finally:
            set_threads(before)

    return run
