"""One recurrent layer through torch's own kernels, as a pair of operators that a graph can hold.

cuDNN's backward pass needs a workspace whose size no trace can know. So the backward operator runs
the layer forward again, and the workspace never leaves it.
"""

from __future__ import annotations

import functools
import warnings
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
    first, bidirectional = firsts if kind == "lstm" else firsts[0], len(firsts[0]) == 2
    settings = has_biases, 1, 0.0, torch.is_grad_enabled(), bidirectional, False
    with warnings.catch_warnings():  # its advice is for a module, and a state's tensors lie apart
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        return list(getattr(torch, kind)(sequence, first, weights, *settings))


def _forward(kind: str, has_biases: bool, values: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return _apart(_layer(kind, has_biases, values))


def _backward(
    kind: str, has_biases: bool, values: list[Tensor], grads: list[Tensor]
) -> list[Tensor]:
    with _torch.autograd_inside_operator():
        inputs = [value.clone().requires_grad_() for value in values]
        found = torch.autograd.grad(_layer(kind, has_biases, inputs), inputs, grads)
    return _apart(found)


def _apart(results: Any) -> list[Tensor]:
    """The graph relies on plain strides, and on memory that nothing else holds."""
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


def _forward_shapes(kind: str, has_biases: bool, values: list[Tensor]) -> list[Tensor]:
    sequence, firsts, _ = _parts(kind, values)
    width = firsts[0].shape[0] * firsts[0].shape[2]
    return [sequence.new_empty((*sequence.shape[:2], width)), *_empty_like(firsts)]


def _empty_like(values: list[Tensor]) -> list[Tensor]:
    return [value.new_empty(value.shape) for value in values]


@functools.cache
def operator() -> Any:
    """``(kind, has_biases, [sequence, *carried, *weights]) -> [sequence, *carried]``"""
    forward = torch.library.custom_op("purestep::recurrence", _forward, mutates_args=())
    backward = torch.library.custom_op("purestep::recurrence_backward", _backward, mutates_args=())
    forward.register_fake(_forward_shapes)
    backward.register_fake(lambda kind, has_biases, values, grads: _empty_like(values))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = inputs[:2]
        ctx.save_for_backward(*inputs[2])

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[None, None, list[Tensor]]:
        return None, None, backward(*ctx.settings, list(ctx.saved_tensors), grads)

    forward.register_autograd(differentiate, setup_context=remember)
    return forward
