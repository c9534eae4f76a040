"""Recurrent layers in forms that can be traced: unrolled, or as one fused operator.

The fused layer is a pair of operators around torch's own kernels. Its backward pass needs a
workspace whose size no trace can know. On a CPU that travels from one operator to the other as an
attribute of an empty tensor, the receipt. A CUDA graph could not replay that, so on a GPU the
backward operator runs the layer forward again.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep import _torch

Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
"""(the gates from the input, the gates from the hidden state, what is carried) -> the next"""


def _lstm(given: Tensor, recalled: Tensor, carried: list[Tensor]) -> list[Tensor]:
    enter, forget, new, leave = (given + recalled).chunk(4, -1)
    cell = forget.sigmoid() * carried[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, recalled: Tensor, carried: list[Tensor]) -> list[Tensor]:
    given_reset, given_update, given_new = given.chunk(3, -1)
    own_reset, own_update, own_new = recalled.chunk(3, -1)
    new = (given_new + (given_reset + own_reset).sigmoid() * own_new).tanh()
    return [new + (given_update + own_update).sigmoid() * (carried[0] - new)]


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
    run = _fused if has_fused_kernels(kind, sequence, is_projected) else _unrolled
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
    return _fused_operator()(kind.__name__, has_biases, trains, values)[:-1]


def _parts(kind: str, values: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The sequence, what is carried into its first step, and the weights."""
    end = 3 if kind == "lstm" else 2
    return values[0], values[1:end], values[end:]


def _layer(kind: str, has_biases: bool, values: list[Tensor]) -> list[Tensor]:
    sequence, firsts, weights = _parts(kind, [value.contiguous() for value in values])
    first = firsts if kind == "lstm" else firsts[0]
    bidirectional = len(firsts[0]) == 2
    settings = has_biases, 1, 0.0, torch.is_grad_enabled(), bidirectional, False
    with warnings.catch_warnings():  # its advice is for a module, and a state's tensors lie apart
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return list(getattr(torch, kind)(sequence, first, weights, *settings))


def _recorded(kind: str, has_biases: bool, values: list[Tensor]) -> tuple[Any, Any]:
    """The results, and the inputs that autograd follows them to."""
    with _torch.autograd_inside_operator():
        # Copies, as the graph may reuse the memory of its own.
        inputs = [value.clone().requires_grad_() for value in values]
        return _layer(kind, has_biases, inputs), inputs


def _forward(kind: str, has_biases: bool, trains: bool, values: list[Tensor]) -> list[Tensor]:
    receipt = values[0].new_empty(0)
    if trains and receipt.is_cpu:
        results, inputs = _recorded(kind, has_biases, values)
        vars(receipt)["recorded"] = results, inputs
        return [*_apart(result.detach() for result in results), receipt]
    with torch.no_grad():
        return [*_apart(_layer(kind, has_biases, values)), receipt]


def _backward(
    kind: str, has_biases: bool, values: list[Tensor], receipt: Tensor, grads: list[Tensor]
) -> list[Tensor]:
    results, inputs = vars(receipt).pop("recorded", None) or _recorded(kind, has_biases, values)
    with _torch.autograd_inside_operator():
        found = torch.autograd.grad(results, inputs, grads)
    return _apart(found)


def _apart(results: Any) -> list[Tensor]:
    """The graph relies on plain strides, and on memory that nothing else holds."""
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


def _forward_shapes(
    kind: str, has_biases: bool, trains: bool, values: list[Tensor]
) -> list[Tensor]:
    sequence, firsts, _ = _parts(kind, values)
    width = firsts[0].shape[0] * firsts[0].shape[2]
    outputs = sequence.new_empty((*sequence.shape[:2], width))
    return [outputs, *_empty_like(firsts), sequence.new_empty(0)]


def _empty_like(values: list[Tensor]) -> list[Tensor]:
    return [value.new_empty(value.shape) for value in values]


@functools.cache
def _fused_operator() -> Any:
    """``(kind, has_biases, trains, [sequence, *carried, *weights])`` gives the first two anew.

    A receipt follows them. A second derivative goes through the unrolled layer.
    """
    forward = torch.library.custom_op("purestep::recurrence", _forward, mutates_args=())
    backward = torch.library.custom_op("purestep::recurrence_backward", _backward, mutates_args=())
    forward.register_fake(_forward_shapes)
    backward.register_fake(lambda kind, has_biases, values, receipt, grads: _empty_like(values))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = inputs[:2]
        ctx.save_for_backward(*inputs[3], output[-1])

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        kind, has_biases = ctx.settings
        *values, receipt = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, None, backward(kind, has_biases, values, receipt, grads[:-1])
        values = [x if x.requires_grad else x.detach().requires_grad_() for x in values]
        results = _unrolled(getattr(torch, kind), *_parts(kind, values), has_biases)
        found = torch.autograd.grad(results, values, grads[:-1], create_graph=True)
        return None, None, None, list(found)

    forward.register_autograd(differentiate, setup_context=remember)
    return forward
