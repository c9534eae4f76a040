"""Recurrent layers in forms that can be traced: unrolled, or as one fused operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep import _torch
from purestep._jit import fused_recurrence

Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
"""(the gates from the input, the gates from the hidden state, what is carried) -> the next"""


def _lstm(given: Tensor, recalled: Tensor, carried: list[Tensor]) -> list[Tensor]:
    enter, forget, new, leave = (given + recalled).chunk(4, -1)
    cell = forget.sigmoid() * carried[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, recalled: Tensor, carried: list[Tensor]) -> list[Tensor]:
    a = given.chunk(3, -1)
    b = recalled.chunk(3, -1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return [new + (a[1] + b[1]).sigmoid() * (carried[0] - new)]


SEQUENCE_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda given, recalled, _: [(given + recalled).tanh()],
    torch.rnn_relu: lambda given, recalled, _: [(given + recalled).relu()],
}
SINGLE_CELLS: dict[Any, Cell] = {torch.lstm_cell: _lstm, torch.gru_cell: _gru}


def one_step(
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
    if isinstance(first, Tensor):
        return carried[0]
    return tuple(carried)


def sequence_layers(
    kind: Any,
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
    """``kind``, such as ``torch.lstm``, one layer at a time, so that its dropout is the trace's."""
    if batch_first:
        sequence = sequence.transpose(0, 1)
    firsts = [first] if isinstance(first, Tensor) else first
    directions = 1 + bidirectional
    each = len(weights) // layers
    is_projected = firsts[0].shape[-1] != firsts[-1].shape[-1]
    run = _unrolled
    if has_fused_kernels(kind, sequence, is_projected):
        run = _fused
    lasts = []
    for layer in range(layers):
        if layer > 0:
            sequence = F.dropout(sequence, dropout, training)
        carried = [part[layer * directions : (layer + 1) * directions] for part in firsts]
        own = weights[layer * each : (layer + 1) * each]
        sequence, *last = run(kind, sequence, carried, own, has_biases)
        lasts.append(last)
    if batch_first:
        sequence = sequence.transpose(0, 1)
    return sequence, *map(torch.cat, zip(*lasts, strict=True))


def has_fused_kernels(kind: Any, sequence: Tensor, is_projected: bool) -> bool:
    """cuDNN has them for every kind, and oneDNN for a plain LSTM. Neither has a rule for vmap."""
    if _torch.under_func_transform():
        return False
    if sequence.is_cuda:
        return bool(torch.backends.cudnn.enabled)
    is_plain = kind is torch.lstm and sequence.dtype is torch.float32 and not is_projected
    return is_plain and sequence.is_cpu and torch.backends.mkldnn.is_available()


def _unrolled(
    kind: Any, sequence: Tensor, firsts: list[Tensor], weights: list[Tensor], has_biases: bool
) -> list[Tensor]:
    directions = firsts[0].shape[0]
    each = len(weights) // directions
    sides = []
    lasts = []
    for direction in range(directions):
        from_input, from_hidden, *others = weights[direction * each : (direction + 1) * each]
        biases = (others.pop(0), others.pop(0)) if has_biases else (None, None)
        carried = [part[direction] for part in firsts]
        steps = F.linear(sequence, from_input, biases[0]).unbind(0)
        outputs = []
        for given in reversed(steps) if direction else steps:
            recalled = F.linear(carried[0], from_hidden, biases[1])
            carried = SEQUENCE_CELLS[kind](given, recalled, carried)
            if others:  # proj_size
                carried[0] = F.linear(carried[0], others[0])
            outputs.append(carried[0])
        sides.append(torch.stack(outputs[::-1] if direction else outputs))
        lasts.append(carried)
    return [torch.cat(sides, -1), *map(torch.stack, zip(*lasts, strict=True))]


def _fused(
    kind: Any, sequence: Tensor, firsts: list[Tensor], weights: list[Tensor], has_biases: bool
) -> list[Tensor]:
    values = [sequence, *firsts, *weights]
    place = sequence.device.type
    if torch.is_autocast_enabled(place) and sequence.dtype is not torch.float64:
        values = [value.to(torch.get_autocast_dtype(place)) for value in values]
    trains = torch.is_grad_enabled() and any(value.requires_grad for value in values)
    return fused_recurrence.operator(_unrolled)(kind.__name__, has_biases, trains, values)[:-1]
