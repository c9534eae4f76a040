"""Turns a formula for one parameter into a transform."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import bundles
from purestep._values.checks import WarnOnce
from purestep._values.context import Context
from purestep._values.ranks import Shard
from purestep._values.rows import Gradient, Rows
from purestep._values.transform_state import TransformState
from purestep.optim import _small_moments
from purestep.optim._constants import as_numbers
from purestep.optim._counts import Counts, Factors, FactorsFor
from purestep.optim._formula import Formula, Kernel, Moved, Slot
from purestep.optim._hyperparams import Scalar, Settings
from purestep.optim._transform import Named, Transform, named_transform
from purestep.parallel._collectives import gathered

Done = dict[str, tuple[Any, Any]]
"""For some parameters, the update and the next moments."""


@dataclasses.dataclass(frozen=True)
class PerParameter:
    """An optimizer whose state for a parameter is ``moments``, which start at these values.

    A moment with None starts as the parameter. ``formula_for`` gets the hyperparameters once an
    update. With ``factors_for``, the state also counts each parameter's updates. ``sparse`` says
    what to do with `Rows`: make them dense, or apply the formula to those rows alone, or accept
    nothing else. With ``moment_dtype``, the moments start at 0 and are stored in that dtype.
    """

    title: str
    settings: Settings
    moments: Mapping[str, float | None]
    formula_for: Callable[[dict[str, Scalar]], Formula]
    factors_for: FactorsFor | None = None
    sparse: Literal["densify", "rows", "only"] = "densify"
    kernel: Kernel | None = None
    moment_dtype: torch.dtype | None = None
    warn_once: WarnOnce = dataclasses.field(default_factory=WarnOnce)

    def transform(self) -> Transform:
        return named_transform(self._init, self._update, draws=self.settings.may_draw)

    def _init(self, params: Named) -> TransformState:
        slots = {name: self._first_slot(_as_real(param)) for name, param in params.items()}
        counts = Counts.first(params) if self.factors_for else None
        return TransformState(self.settings.init(params), slots, counts)

    def _first_slot(self, param: Tensor) -> Slot:
        if self.moment_dtype is not None:
            return _small_moments.zeros(param, self.moments, self.moment_dtype)
        return {key: _first_moment(param, value) for key, value in self.moments.items()}

    def _update(
        self, grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        require_slots(self.title, grads, state)
        self._require_own_dtype(state, params)
        h, hyper = self.settings.advance(state.hyper, context)
        counts = Counts(state, grads, self.factors_for)
        slots = state.slots

        on_gpu = bundles.has_foreach_kernels(next(iter(params.values()), None))
        if on_gpu:
            h |= as_numbers(hyper.constants)
            grads = {name: _laid_out_like(params[name], grad) for name, grad in grads.items()}

        done: Done = {}
        can_group = self.sparse != "only" and self.moment_dtype is None
        if (on_gpu or self.kernel) and can_group and not _torch.is_observed():
            done = self._in_groups(h, grads, params, slots, counts)
        left = {name: grad for name, grad in grads.items() if name not in done}
        if left:
            formula = self.formula_for(h)
            if self.moment_dtype is not None:
                formula = _small_moments.on_stored_moments(formula, self.moment_dtype)
            done |= self._one_by_one(formula, left, params, slots, counts.factors(h))

        slots = slots | {name: slot for name, (_, slot) in done.items()}
        return {name: done[name][0] for name in grads}, TransformState(hyper, slots, counts.after)

    def _require_own_dtype(self, state: TransformState, params: Named) -> None:
        name = next(iter(state.slots), None)
        if name is None or name not in params or "exp_avg" not in state.slots[name]:
            return
        dtype = state.slots[name]["exp_avg"].dtype
        is_small = dtype in _small_moments.DTYPES and dtype is not params[name].dtype
        if dtype is not self.moment_dtype and (is_small or self.moment_dtype is not None):
            raise ValueError(
                f"This state has its moments in {dtype}, so it is of a step with another "
                "moment_dtype. Go on from step.adopt(state), which converts them."
            )

    def _in_groups(
        self, h: dict[str, Scalar], grads: Named, params: Named, slots: Named, counts: Counts
    ) -> Done:
        """Tensors of one device and dtype at once: by the fused kernel, or else by the formula."""
        done: Done = {}
        rows = {
            name: (grad, params[name], *map(slots[name].get, self.moments))
            for name, grad in grads.items()
        }
        for names, (grad, param, *old) in bundles.alike(rows):
            group: tuple[Any, Any, Any] = grad, param, dict(zip(self.moments, old, strict=True))
            steps = functools.partial(counts.steps, names)
            result = self.kernel and self.kernel(h, *group, steps)
            if result is None and bundles.saves_launches(param, *h.values()):
                result = self.formula_for(h)(*group, counts.factors_of_group(h, names))
            if result is not None:
                update, new = result
                for at, name in enumerate(names):
                    done[name] = update.tensors[at], {k: new[k].tensors[at] for k in new}
        return done

    def _one_by_one(
        self, formula: Formula, grads: Named, params: Named, slots: Named, factors: Named
    ) -> Done:
        done: Done = {}
        shards: dict[str, Shard] = {}
        for name, grad in grads.items():
            own = params[name], slots[name], factors[name]
            moment = next(iter(slots[name].values()), None)
            if isinstance(grad, Rows) and self.sparse != "densify":
                done[name] = _on_rows(formula, grad, *own)
            elif isinstance(moment, Shard):
                done[name] = _on_shard(formula, self._dense(name, grad), *own)
                shards[name] = moment
            else:
                done[name] = _on_dense(formula, self._dense(name, grad), *own)

        if shards:  # each rank has worked out its own part of these updates
            ranks = next(iter(shards.values())).size
            updates = gathered([done[name][0] for name in shards], ranks)
            for name, padded in zip(shards, updates, strict=True):
                update = padded[: params[name].numel()].view(params[name].shape)
                done[name] = update, done[name][1]
        return done

    def _dense(self, name: str, grad: Gradient) -> Tensor:
        if self.sparse == "only":
            raise ValueError(
                f"{self.title} got a dense gradient for {name!r}. Give it only tables built with "
                "sparse=True and used nowhere else, and the rest to optim.adam, with partition."
            )
        return densified(self.title, grad, self.warn_once)


def require_slots(title: str, grads: Named, state: TransformState) -> None:
    strangers = [name for name in grads if name not in state.slots]
    if strangers:
        raise ValueError(
            f"{title} has no state for {strangers[0]!r}. Give init() every trainable parameter."
        )


def densified(title: str, grad: Gradient, warn_once: WarnOnce) -> Tensor:
    """A gradient as a dense tensor, with a warning if that costs a sparse table its speed."""
    if not isinstance(grad, Rows):
        return grad
    warn_once(
        f"{title} updates every row of a sparse table on every step. For a cost that "
        "follows the batch, give tables to sparse_adam, or to adagrad or sgd without "
        "momentum and weight decay, with optim.partition."
    )
    return grad.to_dense()


def _first_moment(param: Tensor, value: float | None) -> Tensor:
    if value is None:
        return param.clone()
    return torch.full_like(param, value)


def _as_real(tensor: Tensor) -> Tensor:
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.resolve_conj())


def _laid_out_like(param: Tensor, grad: Gradient) -> Gradient:
    """One copy is fewer launches than leaving a parameter out of its bundle."""
    if isinstance(grad, Rows) or grad.is_sparse or grad.shape != param.shape:
        return grad
    if param.is_contiguous():
        in_step = grad.is_contiguous()
    else:
        in_step = grad.stride() == param.stride()
    if in_step or not bundles.can_bundle(grad):
        return grad
    return torch.empty_like(param, dtype=grad.dtype).copy_(grad)


def _on_dense(formula: Formula, grad: Tensor, param: Tensor, slot: Slot, factors: Factors) -> Moved:
    if param.is_complex():
        update, new = formula(_as_real(grad), _as_real(param), slot, factors)
        return torch.view_as_complex(update), new
    update, new = formula(grad, param, slot, factors)
    if param.ndim == 0:  # against another scalar, a float64 hyperparameter sets the dtype
        return update.to(param.dtype), {key: new[key].to(slot[key].dtype) for key in new}
    return update, new


def _on_shard(formula: Formula, grad: Tensor, param: Tensor, slot: Any, factors: Factors) -> Any:
    shard = next(iter(slot.values()))
    own = {key: moment.values for key, moment in slot.items()}
    update, new = formula(shard.part_of(grad), shard.part_of(param), own, factors)
    return update, {key: slot[key].holding(values) for key, values in new.items()}


def _on_rows(
    formula: Formula, grad: Rows, param: Tensor, slot: Slot, factors: Factors
) -> tuple[Rows, Slot]:
    index = grad.index
    rows = {key: moment[index] for key, moment in slot.items()}
    update, new = formula(grad.values, param[index], rows, factors)
    new = {key: slot[key].index_put((index,), values) for key, values in new.items()}
    return grad.with_values(update), new
