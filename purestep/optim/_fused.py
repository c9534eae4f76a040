"""Adam for an uncompiled step, through torch's fused kernel.

The formula would pass over each parameter a dozen times.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import bundles
from purestep._values.meters import as_scalar
from purestep.optim._hyperparams import Scalar
from purestep.optim._per_parameter import Slot, add_scaled
from purestep.optim._transform import Named


def _has_kernel(param: Tensor, lr: Scalar) -> bool:
    if isinstance(lr, Tensor):  # the kernel reads it as float32
        return param.dtype is torch.float32 and bundles.can_bundle(param)
    return param.dtype in (torch.float32, torch.float64) and param.is_cpu


def fused_adam(
    h: dict[str, Scalar],
    grads: Named,
    params: Named,
    slots: Mapping[str, Slot],
    counts: Tensor,
    *,
    moments: list[str],
    decoupled: bool,
    maximize: bool,
) -> dict[str, tuple[Tensor, Slot]]:
    """The update and the next moments of each parameter that the kernel can take.

    ``counts`` include this update.
    """
    lr, decay = h["lr"], h["weight_decay"]
    if any(isinstance(h[name], Tensor) for name in ("beta1", "beta2", "eps")) or any(
        isinstance(value, Tensor) and not bundles.can_bundle(value) for value in (lr, decay)
    ):
        return {}
    rows = {
        name: (params[name], grad, *(slots[name][key] for key in moments))
        for name, grad in grads.items()
        if name in slots
    }
    groups = [group for group in bundles.alike(rows) if _has_kernel(params[group[0][0]], lr)]
    if not groups:
        return {}
    steps = dict(zip(sorted(slots), counts.float().unbind(), strict=True))
    lr = lr.float() if isinstance(lr, Tensor) else lr
    shrink = as_scalar(lr * -decay if decoupled else 0.0, counts.device)
    done = {}
    for names, (param, grad, *old) in groups:
        grad = add_scaled(-grad if maximize else grad, 0.0 if decoupled else decay, param)
        # In the place of the parameters the kernel moves their decay, which makes that the update.
        updates = (param * shrink).tensors
        copies = bundles.Bundle([t for moment in old for t in moment.tensors]).clone().tensors
        new = [copies[at : at + len(names)] for at in range(0, len(copies), len(names))]
        _torch.adam_in_place(updates, grad.tensors, new, [steps[n] for n in names], h | {"lr": lr})
        for name, update, *own in zip(names, updates, *new, strict=True):
            done[name] = update, dict(zip(moments, own, strict=True))
    return done
