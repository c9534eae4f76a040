"""Some operators in forms from which Inductor makes faster loops for a CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _suits(*tensors: Tensor | None) -> bool:
    """Whether the tensors are on a CPU, in float32 and of fixed sizes, as those measured were."""
    return all(
        tensor is not None
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and all(type(size) is int and size for size in tensor.shape)
        for tensor in tensors
    )


def _are_images(tensor: Tensor) -> bool:
    """With other strides, the operator's result would be laid out otherwise than a formula's."""
    return tensor.ndim == 4 and (
        tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    )


def _channel_sums(images: Tensor) -> Tensor:
    """Row by row first. Inductor would pass over all the images once for every few channels."""
    return images.permute(0, 2, 3, 1).sum(2).sum((0, 1))


def _each_channel(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1)


def _batch_norm(
    images: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not (training and _suits(images, weight, bias, running_mean) and _are_images(images)):
        return NotImplemented
    count = images.numel() // images.shape[1]
    mean = _channel_sums(images) / count
    centred = images - _each_channel(mean)
    variance = _channel_sums(centred * centred) / count
    running_mean.copy_(torch.lerp(running_mean, mean, momentum))
    running_var.copy_(torch.lerp(running_var, variance * (count / (count - 1)), momentum))
    inverse = (variance + eps).rsqrt()
    return centred * _each_channel(inverse * weight) + _each_channel(bias), mean, inverse


def _batch_norm_backward(
    grad: Tensor,
    images: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    if not (training and _suits(grad, images, weight) and _are_images(images)):
        return NotImplemented
    count = images.numel() // images.shape[1]
    centred = images - _each_channel(mean)
    of_bias = _channel_sums(grad)
    of_weight = _channel_sums(grad * centred) * inverse
    along = _each_channel(of_bias / count) + centred * _each_channel(of_weight * inverse / count)
    grads = (grad - along) * _each_channel(inverse * weight), of_weight, of_bias
    return tuple(one if keep else None for one, keep in zip(grads, wanted, strict=True))


def _linear(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    """The next loop adds the bias, which saves copying it into the product beforehand."""
    if factors or not _suits(bias, left, right):
        return NotImplemented
    return left @ right - -bias  # with a plus, Inductor would make an addmm of it again


def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    """Φ(x) + x·φ(x), with one exponential for both.

    Φ is from formula 7.1.26 of Abramowitz and Stegun, as in torch's own vectorised erf.
    """
    if approximate != "none" or not _suits(grad, x):
        return NotImplemented
    bell = (-0.5 * x * x).exp()
    t = (1 + 0.3275911 * 0.5**0.5 * x.abs()).reciprocal()
    series: Any = 0.0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient / 2) * t
    below = torch.where(x < 0, series * bell, 1 - series * bell)
    return grad * (below + x * bell * (2 * math.pi) ** -0.5)


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _linear,
    aten.gelu_backward.default: _gelu_backward,
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
}
"""Each returns NotImplemented for arguments that it leaves to the operator itself."""
