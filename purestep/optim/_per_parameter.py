"""Turns a formula for one parameter into a transform, and the arithmetic such formulas use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from purestep._math import collectives
from purestep._values.checks import WarnOnce
from purestep._values.context import Context
from purestep._values.ranks import Shard, is_shard, part_length
from purestep._values.rows import Gradient, Rows
from purestep.optim._hyperparams import Scalar, Settings, TransformState
from purestep.optim._transform import Named, Transform, named_transform

Slot = dict[str, Tensor]
Formula = Callable[[Tensor, Tensor, Slot], tuple[Tensor, Slot]]
"""(gradient, parameter, the parameter's state) -> (update, next state)"""


def per_parameter(
    title: str,
    settings: Settings,
    moments: Mapping[str, float],
    formula_for: Callable[[dict[str, Scalar]], Formula],
    *,
    counts_steps: bool = True,
    sparse: Literal["densify", "rows", "only"] = "densify",
    shortcut: Callable[..., dict[str, tuple[Tensor, Slot]]] | None = None,
) -> Transform:
    """A transform whose state for a parameter is ``moments``, and a count of its own updates.

    ``formula_for`` gets the hyperparameters once an update. ``sparse`` says what to do with
    `Rows`: make them dense, or apply the formula to those rows alone, or accept nothing else.
    ``shortcut`` gives the formula's results for some of the parameters, more quickly.
    """
    warn_once = WarnOnce()

    def first_moment(name: str, param: Tensor, value: float) -> Tensor | Shard:
        ranks = collectives.sharded_among(name)
        if ranks is None or param.ndim == 0 or param.is_complex():
            return torch.full_like(_as_real(param), value)
        part = param.new_full((part_length(param.shape, ranks.size),), value)
        return Shard(part, tuple(param.shape), ranks.rank, ranks.size)

    def first_slot(name: str, param: Tensor) -> Slot:
        slot: dict[str, Any] = {key: first_moment(name, param, v) for key, v in moments.items()}
        if counts_steps:
            slot["step"] = torch.zeros((), dtype=torch.int64, device=param.device)
        return slot

    def init(params: Named) -> TransformState:
        slots = {name: first_slot(name, param) for name, param in params.items()}
        return TransformState(settings.init(params), slots)

    def update(
        grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        values, hyper = settings.advance(state.hyper, context)
        formula = formula_for(values)
        updates: dict[str, Gradient] = {}
        slots = dict(state.slots)
        shards: dict[str, Shard] = {}
        done = shortcut(values, grads, params, slots) if shortcut else {}
        for name, grad in grads.items():
            if name in done:
                updates[name], slots[name] = done[name]
                continue
            if name not in slots:
                raise ValueError(
                    f"{title} has no state for {name!r}. Give init() every trainable parameter."
                )
            if isinstance(grad, Rows) and sparse != "densify":
                updates[name], slots[name] = _on_rows(formula, grad, params[name], slots[name])
                continue
            if sparse == "only":
                raise ValueError(
                    f"{title} got a dense gradient for {name!r}. Give it only tables built with "
                    "sparse=True and used nowhere else, and the rest to optim.adam, with partition."
                )
            if isinstance(grad, Rows):
                warn_once(
                    f"{title} updates every row of a sparse table on every step. For a cost that "
                    "follows the batch, give tables to sparse_adam, or to adagrad or sgd without "
                    "momentum and weight decay, with optim.partition."
                )
                grad = grad.to_dense()
            on_part = _on_dense
            if moments and isinstance(shard := slots[name][next(iter(moments))], Shard):
                on_part, shards[name] = _on_shard, shard
            updates[name], slots[name] = on_part(formula, grad, params[name], slots[name])
        if shards:
            parts: list[Any] = [updates[name] for name in shards]
            wholes = collectives.gathered(parts, next(iter(shards.values())).size)
            for name, whole in zip(shards, wholes, strict=True):
                updates[name] = whole[: params[name].numel()].view(params[name].shape)
        return updates, TransformState(hyper, slots)

    return named_transform(init, update)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _on_dense(formula: Formula, grad: Tensor, param: Tensor, slot: Slot) -> tuple[Tensor, Slot]:
    if param.is_complex():
        update, new = formula(_as_real(grad), _as_real(param), slot)
        return torch.view_as_complex(update), new
    update, new = formula(grad, param, slot)
    if param.ndim == 0:  # against another scalar, a float64 hyperparameter sets the dtype
        return update.to(param.dtype), {key: new[key].to(slot[key].dtype) for key in new}
    return update, new


def _on_shard(formula: Formula, grad: Tensor, param: Tensor, slot: Any) -> tuple[Tensor, Any]:
    shard = next(filter(is_shard, slot.values()))
    own = {key: value.values if is_shard(value) else value for key, value in slot.items()}
    update, new = formula(shard.cut(grad), shard.cut(param), own)
    return update, {k: shard.holding(v) if is_shard(slot[k]) else v for k, v in new.items()}


def _on_rows(formula: Formula, grad: Rows, param: Tensor, slot: Slot) -> tuple[Rows, Slot]:
    index = grad.index
    rows = {key: value[index] if value.ndim else value for key, value in slot.items()}
    update, new = formula(grad.values, param[index], rows)
    new = {
        key: slot[key].index_put((index,), new[key]) if new[key].ndim else new[key] for key in new
    }
    return grad.with_values(update), new


def add_scaled(base: Tensor, factor: Scalar, other: Tensor) -> Tensor:
    """base + factor·other"""
    if isinstance(factor, Tensor):
        return base + factor * other
    return torch.add(base, other, alpha=factor) if factor else base


def blend(average: Tensor, value: Tensor, weight: Scalar) -> Tensor:
    """average + weight·(value − average)"""
    if isinstance(weight, Tensor):
        return average + weight * (value - average)
    return torch.lerp(average, value, weight)


def blend_square(average: Tensor, value: Tensor, weight: Scalar) -> Tensor:
    """average + weight·(value² − average)"""
    if isinstance(weight, Tensor):
        return average + weight * (value * value - average)
    return (average * (1 - weight)).addcmul_(value, value, value=weight)


def root(squares: Tensor) -> Tensor:
    """√squares, with a slope of 0 in place of infinity at 0, for callers who differentiate."""
    if not squares.requires_grad:
        return squares.sqrt()
    positive = squares > 0
    return torch.where(positive, torch.where(positive, squares, 1).sqrt(), 0)
