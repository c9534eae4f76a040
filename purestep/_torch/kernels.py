"""Kernels for many tensors at once, and the threads that kernels use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

add_each: Callable[..., Any] = torch._foreach_add
multiply_each: Callable[..., Any] = torch._foreach_mul
norm_of_each: Callable[..., Any] = torch._foreach_norm


def adam_in_place(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: Sequence[Tensor],
    h: dict[str, float],
) -> None:
    numbers = {name: h[name] for name in ("lr", "beta1", "beta2", "eps")}
    plain = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
    torch._fused_adam_(params, grads, means, squares, [], steps, **numbers, **plain)  # type: ignore[call-overload]


def mkl_threads_setter() -> Callable[[int], int] | None:
    """MKL's function that sets the calling thread's number of threads and returns the old one."""
    return getattr(ctypes.PyDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)
