"""Turns a formula for one parameter into a transform, and the arithmetic such formulas use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from purestep._math import collectives
from purestep._values import bundles
from purestep._values.checks import WarnOnce
from purestep._values.context import Context
from purestep._values.ranks import Shard, part_length
from purestep._values.rows import Gradient, Rows
from purestep.optim._constants import as_numbers
from purestep.optim._counts import Factors, FactorsFor, advanced, factors_by_name
from purestep.optim._hyperparams import Scalar, Settings, TransformState
from purestep.optim._transform import Named, Transform, named_transform

Slot = dict[str, Tensor]
Formula = Callable[[Tensor, Tensor, Slot, Factors], tuple[Tensor, Slot]]
"""(gradient, parameter, its moments, the factors for its count) -> (update, next moments)

On a GPU the tensors may be `Bundle` values, so a formula uses only the operators of those.
"""


def per_parameter(
    title: str,
    settings: Settings,
    moments: Mapping[str, float],
    formula_for: Callable[[dict[str, Scalar]], Formula],
    *,
    factors_for: FactorsFor | None = None,
    sparse: Literal["densify", "rows", "only"] = "densify",
    shortcut: Callable[..., dict[str, tuple[Tensor, Slot]]] | None = None,
) -> Transform:
    """A transform whose state for a parameter is ``moments``.

    ``formula_for`` gets the hyperparameters once an update. With ``factors_for``, the state also
    counts each parameter's updates. ``sparse`` says what to do with `Rows`: make them dense, or
    apply the formula to those rows alone, or accept nothing else.
    ``shortcut`` gives the formula's results for some of the parameters, more quickly.
    """
    warn_once = WarnOnce()

    def first_moment(name: str, param: Tensor, value: float) -> Tensor | Shard:
        ranks = collectives.sharded_among(name)
        if ranks is None or param.ndim == 0 or param.is_complex():
            return torch.full_like(_as_real(param), value)
        part = param.new_full((part_length(param.shape, ranks.size),), value)
        return Shard(part, tuple(param.shape), ranks.rank, ranks.size)

    def first_slot(name: str, param: Tensor) -> dict[str, Any]:
        return {key: first_moment(name, param, value) for key, value in moments.items()}

    def init(params: Named) -> TransformState:
        slots = {name: first_slot(name, param) for name, param in params.items()}
        counts = None
        if factors_for and params:
            counts = next(iter(params.values())).new_zeros(len(params), dtype=torch.int64)
        return TransformState(settings.init(params), slots, counts)

    def update(
        grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        values, hyper = settings.advance(state.hyper, context)
        if on_gpu := bundles.has_foreach_kernels(next(iter(params.values()), None)):
            values |= as_numbers(hyper.constants)
            grads = {name: _laid_out_like(params.get(name), grad) for name, grad in grads.items()}
        updates: dict[str, Gradient] = {}
        slots = dict(state.slots)
        shards: dict[str, Shard] = {}
        names, factors = sorted(slots), {}
        counts = None if state.counts is None else advanced(state.counts, names, grads)
        done = shortcut(values, grads, params, slots, counts) if shortcut else {}
        if left := {name: grad for name, grad in grads.items() if name not in done}:
            formula = formula_for(values)
            if factors_for and state.counts is not None:
                factors = factors_by_name(factors_for, values, state.counts, names)
            if on_gpu and sparse != "only":
                rows = {
                    name: (grad, params[name], *(slots[name][key] for key in moments))
                    for name, grad in left.items()
                    if name in slots
                }
                for keys, columns in bundles.bundled(rows, *values.values()):
                    done |= _on_bundles(formula, keys, columns, list(moments), factors)
        for name, grad in grads.items():
            if name in done:
                updates[name], slots[name] = done[name]
                continue
            if name not in slots:
                raise ValueError(
                    f"{title} has no state for {name!r}. Give init() every trainable parameter."
                )
            own = params[name], slots[name], factors.get(name, ())
            if isinstance(grad, Rows) and sparse != "densify":
                updates[name], slots[name] = _on_rows(formula, grad, *own)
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
            updates[name], slots[name] = on_part(formula, grad, *own)
        if shards:
            parts: list[Any] = [updates[name] for name in shards]
            wholes = collectives.gathered(parts, next(iter(shards.values())).size)
            for name, whole in zip(shards, wholes, strict=True):
                updates[name] = whole[: params[name].numel()].view(params[name].shape)
        return updates, TransformState(hyper, slots, counts)

    return named_transform(init, update)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _laid_out_like(param: Tensor | None, grad: Gradient) -> Gradient:
    """One copy is fewer launches than leaving a parameter out of its bundle."""
    if param is None or isinstance(grad, Rows) or grad.is_sparse or grad.shape != param.shape:
        return grad
    in_step = grad.is_contiguous() if param.is_contiguous() else grad.stride() == param.stride()
    if in_step or not bundles.can_bundle(grad):
        return grad
    return torch.empty_like(param, dtype=grad.dtype).copy_(grad)


def _on_bundles(
    formula: Formula,
    names: list[str],
    columns: list[Any],
    moments: list[str],
    factors: Mapping[str, Factors],
) -> dict[str, tuple[Tensor, Slot]]:
    grad, param, *old = columns
    each = zip(*(factors.get(name, ()) for name in names), strict=True)
    shared = tuple(own[0] if all(factor is own[0] for factor in own) else own for own in each)
    results: Any = formula(grad, param, dict(zip(moments, old, strict=True)), shared)
    update, new = results
    return {
        name: (update.tensors[at], {key: moment.tensors[at] for key, moment in new.items()})
        for at, name in enumerate(names)
    }


def _on_dense(
    formula: Formula, grad: Tensor, param: Tensor, slot: Slot, factors: Factors
) -> tuple[Tensor, Slot]:
    if param.is_complex():
        update, new = formula(_as_real(grad), _as_real(param), slot, factors)
        return torch.view_as_complex(update), new
    update, new = formula(grad, param, slot, factors)
    if param.ndim == 0:  # against another scalar, a float64 hyperparameter sets the dtype
        return update.to(param.dtype), {key: new[key].to(slot[key].dtype) for key in new}
    return update, new


def _on_shard(
    formula: Formula, grad: Tensor, param: Tensor, slot: Any, factors: Factors
) -> tuple[Tensor, Any]:
    shard = next(iter(slot.values()))
    own = {key: moment.values for key, moment in slot.items()}
    update, new = formula(shard.cut(grad), shard.cut(param), own, factors)
    return update, {key: shard.holding(values) for key, values in new.items()}


def _on_rows(
    formula: Formula, grad: Rows, param: Tensor, slot: Slot, factors: Factors
) -> tuple[Rows, Slot]:
    index = grad.index
    rows = {key: moment[index] for key, moment in slot.items()}
    update, new = formula(grad.values, param[index], rows, factors)
    new = {key: slot[key].index_put((index,), values) for key, values in new.items()}
    return grad.with_values(update), new


def add_scaled(base: Any, factor: Scalar, other: Any) -> Any:
    """base + factor·other"""
    if isinstance(factor, Tensor | tuple):
        return base + other * factor
    return base.add(other, alpha=factor) if factor else base


def blend(average: Tensor, value: Tensor, weight: Scalar) -> Tensor:
    """average + weight·(value − average)"""
    if isinstance(weight, Tensor):
        return average + (value - average) * weight
    return average.lerp(value, weight)


def blend_square(average: Tensor, value: Tensor, weight: Scalar) -> Tensor:
    """average + weight·(value² − average)"""
    if isinstance(weight, Tensor):
        return average + (value * value - average) * weight
    return (average * (1 - weight)).addcmul_(value, value, value=weight)


def root(squares: Tensor) -> Tensor:
    """√squares, with a slope of 0 in place of infinity at 0, for callers who differentiate."""
    if not squares.requires_grad:
        return squares.sqrt()
    positive = squares > 0
    return torch.where(positive, torch.where(positive, squares, 1).sqrt(), 0)
