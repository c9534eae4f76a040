"""A traced tensor's value in the call that is being traced, for a check that is made once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._values.selection import as_array

_MOST_OPERATORS = 60  # enough to prepare labels, and too few for a model


def peek(tensor: Tensor, given: Sequence[Tensor], written: Any) -> Any:
    """As a NumPy array. None unless a few plain operators make it from the ``given`` ones."""
    plain = _torch.unwrap_func_tensor(tensor)
    if plain.is_meta or plain.ndim != tensor.ndim or (last := _torch.traced_node(plain)) is None:
        return None
    inputs = last.graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = dict(zip(inputs, given, strict=False))

    def value_of(node: fx.Node) -> Any:
        traced = nodes.value(node)
        if isinstance(traced, Tensor) and _torch.storage_id(traced) in written:
            raise LookupError(node)
        if node not in values:
            work.append(node)
            is_plain = getattr(node.target, "namespace", "aten") == "aten"
            is_plain &= not nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
            if len(work) > _MOST_OPERATORS or not (callable(node.target) and is_plain):
                raise LookupError(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            values[node] = node.target(*args, **kwargs)
        return values[node]

    work: list[fx.Node] = []
    try:
        with _torch.unobserved():
            return as_array(value_of(last).cpu())
    except LookupError:
        return None
