"""Kernels for many tensors at once, and the threads that kernels use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

norm_of_each: Callable[..., Any] = torch._foreach_norm


def each(operation: str) -> Callable[..., Any]:
    """An elementwise operator, such as ``"add_"``, for lists of tensors."""
    return getattr(torch, f"_foreach_{operation}")


def is_recorded(tensor: Tensor) -> bool:
    """Whether forward-mode autograd or the capture of a CUDA graph may be following a tensor."""
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return capturing or torch.autograd.forward_ad._current_level >= 0


def version_of(tensor: Tensor) -> int | None:
    """A number that each write to the tensor raises; None if it keeps none."""
    if tensor.is_inference():
        return None
    return tensor._version


def by_tensor_identity() -> MutableMapping[Tensor, Any]:
    """A dict that does not keep its keys alive."""
    return WeakIdKeyDictionary()


def adam_in_place(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    moments: Sequence[Sequence[Tensor]],
    steps: Sequence[Tensor],
    h: dict[str, Any],
) -> None:
    """``moments`` are the means, the squares and, for AMSGrad, the largest squares."""
    means, squares, largest = (*moments, [])[:3]
    numbers = {name: h[name] for name in ("lr", "beta1", "beta2", "eps")}
    plain = {"weight_decay": 0.0, "amsgrad": bool(largest), "maximize": False}
    torch._fused_adam_(params, grads, means, squares, largest, steps, **numbers, **plain)  # type: ignore[call-overload]


def cpu_has_bfloat16() -> bool:
    """Whether this processor has instructions for products of bfloat16 matrices."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def has_bfloat16_kernels() -> bool:
    """Whether oneDNN multiplies bfloat16 matrices here, with such instructions or without."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def mkl_threads_setter() -> Callable[[int], int] | None:
    """MKL's function that sets the calling thread's number of threads and returns the old one."""
    return getattr(ctypes.PyDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)
