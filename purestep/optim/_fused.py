"""Adam for an eager step on a CPU, through torch's fused kernel.

The formula would pass over each parameter a dozen times.
"""

from __future__ import annotations

import torch
from torch import Tensor

from purestep import _torch
from purestep.optim._hyperparams import Scalar, TransformState
from purestep.optim._per_parameter import Slot
from purestep.optim._transform import Named


def _is_plain(value: object, dtype: torch.dtype) -> bool:
    # The kernel reads memory in order, whatever the strides.
    return (
        type(value) is Tensor
        and value.dtype is dtype
        and value.is_cpu
        and not value.requires_grad
        and value.layout is torch.strided
        and value.is_contiguous()
    )


def _fits(grad: Tensor, param: Tensor, slot: Slot, dtype: torch.dtype) -> bool:
    return (
        _is_plain(grad, dtype)
        and _is_plain(param, dtype)
        and _is_plain(slot["exp_avg"], dtype)
        and _is_plain(slot["exp_avg_sq"], dtype)
        and grad.shape == param.shape == slot["exp_avg"].shape == slot["exp_avg_sq"].shape
    )


def fused_adam(
    h: dict[str, Scalar], grads: Named, params: Named, state: TransformState, *, decoupled: bool
) -> dict[str, tuple[Tensor, Slot]]:
    """The update and the next state of each parameter that the kernel can take."""
    dtype = next((param.dtype for param in params.values()), None)
    if dtype not in (torch.float32, torch.float64) or any(map(torch.is_tensor, h.values())):
        return {}
    slots = state.slots
    names = [n for n, g in grads.items() if n in slots and _fits(g, params[n], slots[n], dtype)]
    if not names or state.counts is None:
        return {}
    own, gradients = [params[name] for name in names], [grads[name] for name in names]
    if h["weight_decay"] and not decoupled:
        gradients = _torch.add_each(gradients, own, alpha=h["weight_decay"])
    # In the place of the parameters the kernel moves their decay, which makes that the update.
    shrink = -h["lr"] * h["weight_decay"] if decoupled else 0.0
    updates = _torch.multiply_each(own, torch.full((), shrink, dtype=dtype, device="cpu"))
    means = [slots[name]["exp_avg"].clone() for name in names]
    squares = [slots[name]["exp_avg_sq"].clone() for name in names]
    step_of = dict(zip(sorted(slots), (state.counts + 1).unbind(), strict=True))
    steps = [step_of[name] for name in names]
    _torch.adam_in_place(updates, gradients, means, squares, steps, h)
    return {
        name: (update, {"exp_avg": mean, "exp_avg_sq": square})
        for name, update, mean, square in zip(names, updates, means, squares, strict=True)
    }
