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
            func in _SEQUENCE_CELLS and not isinstance(args[3], bool)
        ):
            raise TraceError("it packs sequences, whose lengths the host must read")
        if func in _SEQUENCE_CELLS:
            return _unrolled(_SEQUENCE_CELLS[func], *args)
        if func in _SINGLE_CELLS:
            return _once(_SINGLE_CELLS[func], *args)
        if func in (Tensor.numpy, Tensor.__array__):
            raise TraceError(f"it reads a tensor on the host with {func.__name__}()")
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            raise TraceError("it assigns to a tensor's .data, which no trace sees; use .copy_()")
        return func(*args, **(kwargs or {}))


Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
"""(the gates from the input, the gates from the hidden state, what is carried) -> the next"""


def _lstm(given: Tensor, recalled: Tensor, carried: list[Tensor]) -> list[Tensor]:
    enter, forget, new, leave = (given + recalled).chunk(4, -1)
    cell = forget.sigmoid() * carried[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, recalled: Tensor, carried: list[Tensor]) -> list[Tensor]:
    a, b = given.chunk(3, -1), recalled.chunk(3, -1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return [new + (a[1] + b[1]).sigmoid() * (carried[0] - new)]


_SEQUENCE_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda given, recalled, _: [(given + recalled).tanh()],
    torch.rnn_relu: lambda given, recalled, _: [(given + recalled).relu()],
}
_SINGLE_CELLS: dict[Any, Cell] = {torch.lstm_cell: _lstm, torch.gru_cell: _gru}


def _once(
    cell: Cell,
    inputs: Tensor,
    first: Any,
    from_input: Tensor,
    from_hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    carried = [first] if isinstance(first, Tensor) else list(first)
    given = F.linear(inputs, from_input, input_bias)
    carried = cell(given, F.linear(carried[0], from_hidden, hidden_bias), carried)
    return carried[0] if isinstance(first, Tensor) else tuple(carried)


def _unrolled(
    cell: Cell,
    sequence: Tensor,
    first: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """A recurrent layer. oneDNN's and cuDNN's backward passes need opaque workspaces."""
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    firsts = [first] if isinstance(first, Tensor) else first
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    lasts = []
    for layer in range(layers):
        if layer > 0:
            sequence = F.dropout(sequence, dropout, training)
        sides = []
        for direction in range(directions):
            at = layer * directions + direction
            from_input, from_hidden, *others = weights[at * each : (at + 1) * each]
            biases = (others.pop(0), others.pop(0)) if has_biases else (None, None)
            carried = [part[at] for part in firsts]
            steps = F.linear(sequence, from_input, biases[0]).unbind(0)
            outputs = []
            for given in reversed(steps) if direction else steps:
                carried = cell(given, F.linear(carried[0], from_hidden, biases[1]), carried)
                if others:  # proj_size
                    carried[0] = F.linear(carried[0], others[0])
                outputs.append(carried[0])
            sides.append(torch.stack(outputs[::-1] if direction else outputs))
            lasts.append(carried)
        sequence = torch.cat(sides, -1)
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    return sequence, *map(torch.stack, zip(*lasts, strict=True))
