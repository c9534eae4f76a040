"""Adam for an uncompiled step, through torch's fused kernel.

The formula would pass over each parameter a dozen times.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import bundles
from purestep._values.tracing import is_free_to_read
from purestep.optim._hyperparams import Scalar
from purestep.optim._per_parameter import Slot, add_scaled
from purestep.optim._transform import Named


def _has_kernel(param: Tensor, lr: Scalar) -> bool:
    if isinstance(lr, Tensor):  # the kernel reads it as float32
        return param.dtype is torch.float32 and bundles.can_bundle(param)
    return param.dtype in (torch.float32, torch.float64) and param.is_cpu


def _as_scalars(counts: Tensor) -> Sequence[Tensor]:
    if not is_free_to_read(counts):
        return counts.float().unbind()
    numbers = counts.tolist()  # mostly all equal, so this makes fewer tensors
    scalars = {count: torch.scalar_tensor(count, device=counts.device) for count in set(numbers)}
    return [scalars[count] for count in numbers]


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
    for name, value in h.items():
        takes_tensor = name in ("lr", "weight_decay")
        if type(value) is not float and not (takes_tensor and bundles.can_bundle(value)):
            return {}
    moments_in = operator.itemgetter(*moments)
    rows = {
        name: (params[name], grad, *moments_in(slots[name]))
        for name, grad in grads.items()
        if name in slots
    }
    groups = [group for group in bundles.alike(rows) if _has_kernel(params[group[0][0]], lr)]
    if not groups:
        return {}
    steps = dict(zip(sorted(slots), _as_scalars(counts), strict=True))
    lr = lr.float() if isinstance(lr, Tensor) else lr
    shrink = lr * -decay if decoupled else 0.0
    done: dict[str, tuple[Tensor, Slot]] = {}
    for names, (param, grad, *old) in groups:
        grad = -grad if maximize else grad
        grad = grad if decoupled else add_scaled(grad, decay, param)
        # In the place of the parameters the kernel moves their decay, which makes that the update.
        updates = (param * shrink).tensors
        copies = bundles.Bundle([t for moment in old for t in moment.tensors]).clone().tensors
        new = [copies[at : at + len(names)] for at in range(0, len(copies), len(names))]
        _torch.adam_in_place(updates, grad.tensors, new, [steps[n] for n in names], h | {"lr": lr})
        new_slots: list[Slot] = [{} for _ in names]
        for key, column in zip(moments, new, strict=True):
            for slot, moment in zip(new_slots, column, strict=True):
                slot[key] = moment
        done.update(zip(names, zip(updates, new_slots, strict=True), strict=True))
    return done
