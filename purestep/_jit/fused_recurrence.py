"""One recurrent layer through torch's own kernels, as a pair of operators that a graph can hold.

The backward pass needs a workspace whose size no trace can know. On a CPU it travels from one
operator to the other as an attribute of an empty tensor, the receipt. A CUDA graph could not replay
that, so on a GPU the backward operator runs the layer forward again.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purestep import _torch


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
        results, _ = vars(receipt)["recorded"] = _recorded(kind, has_biases, values)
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
def operator(unrolled: Callable[..., list[Tensor]]) -> Any:
    """``(kind, has_biases, trains, [sequence, *carried, *weights])`` gives the first two anew.

    A receipt follows them. A second derivative goes through the ``unrolled`` layer.
    """
    forward = torch.library.custom_op("purestep::recurrence", _forward, mutates_args=())
    backward = torch.library.custom_op("purestep::recurrence_backward", _backward, mutates_args=())
    forward.register_fake(_forward_shapes)
    backward.register_fake(lambda kind, has_biases, values, receipt, grads: _empty_like(values))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = inputs[:2]
        ctx.save_for_backward(*inputs[3], output[-1])

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        (kind, has_biases) = ctx.settings
        (*values, receipt) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, None, backward(kind, has_biases, values, receipt, grads[:-1])
        values = [x if x.requires_grad else x.detach().requires_grad_() for x in values]
        results = unrolled(getattr(torch, kind), *_parts(kind, values), has_biases)
        found = torch.autograd.grad(results, values, grads[:-1], create_graph=True)
        return None, None, None, list(found)

    forward.register_autograd(differentiate, setup_context=remember)
    return forward
