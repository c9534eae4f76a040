"""Schedule-free AdamW, which averages its weights in place of lowering its rate."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from purestep._values.context import Context
from purestep._values.scalars import divisor
from purestep._values.selection import known
from purestep._values.transform_state import EVALUATED, Hyperparams, TransformState
from purestep.optim._counts import Factors
from purestep.optim._formula import Formula, Moved, Slot, add_scaled
from purestep.optim._hyperparams import Scalar, Setting, Settings, is_zero, named_betas
from purestep.optim._parts import add_decayed_weights, scale_by_adam
from purestep.optim._per_parameter import PerParameter
from purestep.optim._transform import Named, Transform, chain


def schedule_free_adamw(
    lr: Setting = 0.0025,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    warmup_steps: int = 0,
    r: Setting = 0.0,
    weight_lr_power: Setting = 2.0,
) -> Transform:
    """Schedule-free AdamW (Defazio et al., 2024), with the arguments of the authors' package.

    z ← z − lr·(g/(√v̂ + eps) + weight_decay·y), x ← (1 − c)·x + c·z, and y ← β₁·x + (1 − β₁)·z.
    x is an average in which update t has the weight tʳ·lr^weight_lr_power, with the largest rate so
    far. The rate rises in a line over ``warmup_steps``.

    Gradients are taken at y, which is ``state.params``. Evaluation and `to_module` use x.

    >>> optimizer = optim.schedule_free_adamw(2.5e-3, warmup_steps=100)
    """
    beta1, beta2 = named_betas(betas).values()
    if is_zero(beta1):
        raise ValueError("schedule_free_adamw needs the first of betas above 0, such as 0.9.")
    settings = _Averaging(
        lr=lr, beta1=beta1, warmup_steps=warmup_steps, r=r, weight_lr_power=weight_lr_power
    )
    moments = {"z": 0.0, EVALUATED: None}
    average = _Average("schedule_free_adamw", settings, moments, _formula_for, _is_first)
    return chain(
        scale_by_adam((0.0, beta2), eps), add_decayed_weights(weight_decay), average.transform()
    )


class _Average(PerParameter):
    """A parameter that waits for its first gradient is its own average, whatever replaces it."""

    def _update(
        self, grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        updates, state = super()._update(grads, state, params, context)
        slots = dict(state.slots)
        for at, name in enumerate(sorted(slots)):
            if name not in grads and state.counts is not None:
                average = torch.where(state.counts[at] == 0, params[name], slots[name][EVALUATED])
                slots[name] = slots[name] | {EVALUATED: average}
        return updates, dataclasses.replace(state, slots=slots)


class _Averaging(Settings):
    """Adds to an update's values its ``warmed`` rate, and its ``share`` c of the average."""

    def init(self, params: Mapping[str, Tensor]) -> Hyperparams:
        odd = [name for name, param in params.items() if param.is_complex()]
        if odd:
            raise TypeError(
                f"schedule_free_adamw takes no complex parameter, such as {odd[0]}. Give it to "
                "adamw with partition."
            )
        hyper = super().init(params)
        like = (hyper.constants | hyper.scheduled)["lr"]
        sums = {key: torch.zeros_like(like) for key in ("count", "largest_lr", "weight_sum")}
        return dataclasses.replace(hyper, memory=hyper.memory | {"average": sums})

    def advance(
        self, state: Hyperparams, context: Context | None
    ) -> tuple[dict[str, Scalar], Hyperparams]:
        h, state = super().advance(state, context)
        values = state.constants | state.scheduled
        old = state.memory["average"]
        count = old["count"] + 1
        warmed = values["lr"] * (count / values["warmup_steps"].clamp_min(1)).clamp_max(1)
        largest = warmed.maximum(old["largest_lr"])
        weight = count ** values["r"] * largest ** values["weight_lr_power"]
        total = old["weight_sum"] + weight
        h |= {"warmed": known(warmed), "share": known(weight / divisor(total))}
        sums = {"count": count, "largest_lr": largest, "weight_sum": total}
        return h, dataclasses.replace(state, memory=state.memory | {"average": sums})


def _is_first(h: dict[str, Scalar], count: Scalar) -> Factors:
    """1 at a parameter's first update, and then 0."""
    if isinstance(count, Tensor):
        return ((1 - count).clamp_min(0),)
    return (max(1 - count, 0),)


def _formula_for(h: dict[str, Scalar]) -> Formula:
    beta = h["beta1"]
    share = h["share"]
    descent = -h["warmed"]
    size = descent * (1 - beta * (1 - share))
    beyond = (1 - beta) / beta

    def formula(direction: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
        # z starts at the first update, and x follows from y and z. So both take notice of
        # weights that are loaded or changed after init.
        z = add_scaled(slot["z"], factors[0], param)
        update = add_scaled(direction * size, share, z - param)
        y = param + update
        z = add_scaled(z, descent, direction)
        return update, {"z": z, EVALUATED: y + (y - z) * beyond}

    return formula
