"""Adafactor. It is no chain of parts, as its step is not proportional to its rate."""

from __future__ import annotations

import torch
from torch import Tensor

from purestep._values import checks
from purestep.optim._custom import FullTensors, Tensors
from purestep.optim._formula import Slot, blend
from purestep.optim._hyperparams import Setting, Settings
from purestep.optim._parts import norm
from purestep.optim._transform import Transform


def adafactor(
    lr: Setting = 1e-2,
    beta2_decay: Setting = -0.8,
    eps: tuple[Setting | None, Setting] = (None, 1e-3),
    d: Setting = 1.0,
    weight_decay: Setting = 0.0,
    *,
    maximize: bool = False,
) -> Transform:
    """Adafactor (Shazeer and Stern, 2018), as ``torch.optim.Adafactor`` has it.

    θ ← θ − lr·weight_decay·θ − min(lr, 1/√t)·max(eps₂, RMS(θ))·u/max(1, RMS(u)/d), where
    u = g/max(√v, eps₁). v is a moving average of g² at the rate t^beta2_decay. Of a matrix it keeps
    only the means of the rows and of the columns. With None, eps₁ is that of the parameter's dtype.

    >>> optimizer, params = optim.adafactor(0.5), {"w": torch.ones(1)}
    >>> optimizer.update({"w": torch.tensor([3.0])}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """
    if not isinstance(eps, tuple | list) or len(eps) != 2:
        raise TypeError(f"eps must be a pair such as (None, 1e-3), but is {eps!r}.")
    if isinstance(d, int | float):
        checks.finite_number("d", d, least=1.0)

    def rule(
        grads: Tensors, slots: dict[str, Slot], params: Tensors, h: Tensors, counts: Tensors
    ) -> tuple[Tensors, dict[str, Slot]]:
        # The scalars of all parameters are worked out together, as vectors.
        steps = torch.stack(list(counts.values())) + 1
        directions = {}
        for name, rate in zip(grads, (steps ** h["beta2_decay"]).unbind(), strict=True):
            least = h.get("eps1", torch.finfo(params[name].dtype).eps)
            directions[name], slots[name] = _normalized(grads[name], slots[name], rate, least)
        sizes = steps.rsqrt().minimum(h["lr"]) * _rms_of_each(params).maximum(h["eps2"])
        sizes = sizes / (_rms_of_each(directions) / h["d"]).clamp_min(1)
        each = zip(grads, (sizes if maximize else -sizes).unbind(), strict=True)
        shrink = -h["lr"] * h["weight_decay"]
        return {name: directions[name] * size + params[name] * shrink for name, size in each}, slots

    if eps[0] is None:
        floors = {"eps2": eps[1]}
    else:
        floors = {"eps1": eps[0], "eps2": eps[1]}
    settings = Settings(lr=lr, beta2_decay=beta2_decay, **floors, d=d, weight_decay=weight_decay)
    return FullTensors("adafactor", settings, rule, _first_slot).transform()


def _first_slot(param: Tensor) -> Slot:
    if param.is_complex():
        raise TypeError("adafactor takes no complex parameters. Give them to adamw with partition.")
    if param.ndim < 2:
        return {"variance": torch.zeros_like(param)}
    *stack, rows, columns = param.shape
    return {
        "row_var": param.new_zeros(*stack, rows, 1),
        "col_var": param.new_zeros(*stack, 1, columns),
    }


def _normalized(
    grad: Tensor, slot: Slot, rate: Tensor, least: Tensor | float
) -> tuple[Tensor, Slot]:
    """g/√v, and the next slot."""
    squares = grad * grad
    if "variance" in slot:
        variance = blend(slot["variance"], squares, rate)
        new = {"variance": variance}
    else:
        rows = blend(slot["row_var"], squares.mean(-1, keepdim=True), rate)
        columns = blend(slot["col_var"], squares.mean(-2, keepdim=True), rate)
        variance = rows * columns / rows.mean(-2, keepdim=True).clamp_min(least)
        new = {"row_var": rows, "col_var": columns}
    return grad * variance.clamp_min(least * least).rsqrt(), new


def _rms_of_each(tensors: Tensors) -> Tensor:
    return torch.stack([norm(each) / max(each.numel(), 1) ** 0.5 for each in tensors.values()])
