"""Layers whose fused kernels cannot be traced, in a form that can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep._values.tracing import TraceError


class TraceableLayers(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence" or (
            func is torch.lstm and isinstance(args[1], Tensor)
        ):
            raise TraceError("it packs sequences, whose lengths the host must read")
        if func is torch.lstm:
            return _lstm(*args)
        if func in (Tensor.numpy, Tensor.__array__):
            raise TraceError(f"it reads a tensor on the host with {func.__name__}()")
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            raise TraceError("it assigns to a tensor's .data, which no trace sees; use .copy_()")
        return func(*args, **(kwargs or {}))


def _lstm(
    sequence: Tensor,
    first: tuple[Tensor, Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """``torch.lstm``, unrolled. oneDNN's and cuDNN's backward passes need opaque workspaces."""
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    last_hidden, last_cell = [], []
    for layer in range(layers):
        if layer > 0:
            sequence = F.dropout(sequence, dropout, training)
        sides = []
        for direction in range(directions):
            at = layer * directions + direction
            from_input, from_hidden, *others = weights[at * each : (at + 1) * each]
            bias = others.pop(0) + others.pop(0) if has_biases else None
            hidden, cell = first[0][at], first[1][at]
            steps = F.linear(sequence, from_input, bias).unbind(0)
            outputs = []
            for gates in reversed(steps) if direction else steps:
                enter, forget, new, leave = (gates + F.linear(hidden, from_hidden)).chunk(4, -1)
                cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
                hidden = leave.sigmoid() * cell.tanh()
                hidden = F.linear(hidden, others[0]) if others else hidden  # proj_size
                outputs.append(hidden)
            sides.append(torch.stack(outputs[::-1] if direction else outputs))
            last_hidden.append(hidden)
            last_cell.append(cell)
        sequence = torch.cat(sides, -1)
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    return sequence, torch.stack(last_hidden), torch.stack(last_cell)
