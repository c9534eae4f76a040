"""One objective's part of a step: from a batch to new parameters, or to none."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep._math.precision import LossScale
from purestep._step.accumulation import Pending
from purestep._step.gradient import Differentiator, Gradients
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.meters import Mean
from purestep._values.rows import Gradient
from purestep._values.selection import select
from purestep._values.state import TrainState, counter
from purestep._values.tracing import is_free_to_read
from purestep._values.tree import FrozenMap, Tree
from purestep.optim import Transform, apply_updates, global_norm, hyperparams

Metrics = dict[str, Any]


class Outcome(NamedTuple):
    state: TrainState
    metrics: Metrics
    applied: Tensor | None
    """Whether the parameters moved; None if this call only accumulated."""


class Updater:
    """Runs one phase. Its name is None in a step with a single loss."""

    def __init__(
        self, name: str | None, differentiate: Differentiator, optimizer: Transform, accumulate: int
    ) -> None:
        self.name, self.differentiate = name, differentiate
        self.optimizer, self.accumulate = optimizer, accumulate
        self.precision = differentiate.precision
        self.waiting = "accumulated" if name is None else f"accumulated/{name}"

    def init(self, params: Mapping[str, Tensor]) -> dict[str, Tree]:
        """This phase's part of each field of the state."""
        trained = self._trained(params)
        tables = self.differentiate.tables
        return {
            "opt_state": self.optimizer.init(trained),
            "scaler": self.precision.init(next(iter(trained.values())).device),
            "pending": Pending.empty(trained, tables) if self.accumulate > 1 else None,
        }

    def _trained(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: params[name] for name in self.differentiate.trained}

    def _part(self, state: TrainState, field: str) -> Any:
        value = getattr(state, field)
        return value if self.name is None or value is None else value[self.name]

    def _with_parts(self, state: TrainState, **parts: Tree) -> TrainState:
        parts = {field: part for field, part in parts.items() if part is not None}
        if self.name is not None:
            parts = {field: getattr(state, field) | {self.name: p} for field, p in parts.items()}
        return state.replace(**parts)

    def __call__(self, state: TrainState, batch: Tree, context: Context, observe: bool) -> Outcome:
        scaler: LossScale | None = self._part(state, "scaler")
        found = self.differentiate(state, batch, context, scaler.scale if scaler else None, observe)
        norm = global_norm(found.grads)
        empty = found.loss.weight == 0
        finite = _is_finite(found, norm, state)
        taken, bad = finite & ~empty, ~(finite | empty)
        meters = {"loss": found.loss, **found.metrics}
        metrics: Metrics = _unless(~taken, meters)
        if observe:
            metrics["output"] = found.output
        after = state.replace(params=found.params, buffers=found.buffers)

        if self.accumulate == 1:
            window = _Window(found.grads, {}, found.loss, norm, bad, taken)
            outcome = self._update(state, after, window, context)
            return outcome._replace(metrics=metrics | outcome.metrics)

        pending: Pending = self._part(state, "pending").adding(found.grads, found.loss, taken, bad)
        after = _choose_weights(taken, after, state)
        waiting = state.counters[self.waiting]
        if waiting >= self.accumulate - 1:  # a decision on the host: jit keeps a graph for each
            outcome = self._close_window(state, after, pending, found.grads, context)
            return outcome._replace(metrics=metrics | outcome.metrics)
        after = after.replace(counters=state.counters | {self.waiting: waiting + 1})
        metrics |= self._report(self._part(state, "opt_state"), scaler, norm, bad, bad)
        metrics["updated"] = torch.zeros_like(bad)
        return Outcome(self._with_parts(after, pending=pending), metrics, None)

    def flush(self, state: TrainState, context: Context) -> Outcome:
        """Apply a window that is not full."""
        if self.accumulate == 1 or not state.counters[self.waiting] > 0:
            return Outcome(state, {}, None)
        return self._close_window(state, state, self._part(state, "pending"), {}, context)

    def _close_window(
        self,
        state: TrainState,
        after: TrainState,
        pending: Pending,
        latest: Mapping[str, Gradient],
        context: Context,
    ) -> Outcome:
        grads, used = pending.mean(latest)
        norm = global_norm(grads)
        bad = pending.spoiled | ~norm.isfinite()
        window = _Window(grads, used, pending.loss, norm, bad, ~bad & (pending.loss.weight != 0))
        state, metrics, applied = self._update(state, after, window, context)
        state = state.replace(counters=state.counters | {self.waiting: counter()})
        metrics["updated"] = window.usable
        return Outcome(self._with_parts(state, pending=pending.emptied()), metrics, applied)

    def _update(
        self, state: TrainState, after: TrainState, window: _Window, context: Context
    ) -> Outcome:
        """``after`` is ``state`` with what the forward pass wrote."""
        old, scaler = self._part(state, "opt_state"), self._part(state, "scaler")
        context = dataclasses.replace(
            context, loss=window.loss.compute(), _measured=(window.grads, window.norm)
        )
        grads, unsure = window.grads, window.used
        if unsure and is_free_to_read(window.usable):
            grads = grads if all(unsure.values()) else {n: g for n, g in grads.items() if unsure[n]}
            unsure = {}
        new, moved = old, after.params
        if not is_free_to_read(window.usable) or window.usable:
            updates, new = self.optimizer.update(grads, old, self._trained(after.params), context)
            moved = apply_updates(after.params, updates)
        metrics = self._report(new, scaler, window.norm, ~window.usable, window.bad)
        if unsure:
            new, moved = _keep_unused(unsure, (new, moved), (old, after.params))
        state = _choose_weights(window.usable, after.replace(params=moved), state)
        if scaler is not None:
            # A window with no examples says nothing about the scale.
            scaler = select(
                window.bad | window.usable, self.precision.update(scaler, ~window.bad), scaler
            )
        state = self._with_parts(state, opt_state=select(window.usable, new, old), scaler=scaler)
        return Outcome(state, metrics, window.usable)

    @staticmethod
    def _report(
        opt_state: Tree, scaler: LossScale | None, norm: Tensor, skipped: Tensor, bad: Tensor
    ) -> Metrics:
        rates = {k: v for k, v in hyperparams(opt_state).items() if k.partition("/")[0] == "lr"}
        metrics = {
            "grad_norm": norm.detach(),
            **(rates or {"lr": torch.full_like(norm, torch.nan)}),
        }
        metrics |= {"skipped": skipped, "nonfinite": bad}
        return metrics if scaler is None else metrics | {"loss_scale": scaler.scale}


class _Window(NamedTuple):
    """The gradient behind one update."""

    grads: dict[str, Gradient]
    used: dict[str, Tensor]
    loss: Mean
    norm: Tensor
    bad: Tensor
    usable: Tensor


def _is_finite(found: Gradients, norm: Tensor, state: TrainState) -> Tensor:
    finite = (found.loss.total + norm).isfinite()
    # A running variance can overflow while the normalised output, and so the loss, stays finite.
    written = [
        (new.flatten(), state.buffers[name].flatten())
        for name, new in found.buffers.items()
        if new is not state.buffers[name] and new.is_floating_point()
    ]
    if not written:
        return finite
    if is_free_to_read(finite):  # fewer, larger operations
        written = [tuple(torch.cat(column) for column in zip(*written, strict=True))]  # type: ignore[list-item]
    for new, old in written:
        finite = finite & (new.isfinite() | ~old.isfinite()).all()
    return finite


def _unless(dropped: Tensor, meters: Metrics) -> Metrics:
    """The meters, or meters of no examples."""
    if is_free_to_read(dropped) and not dropped:
        return meters
    return tree.map_tensors(lambda total: total.masked_fill(dropped, 0), meters)


def _choose_weights(condition: Tensor, new: TrainState, old: TrainState) -> TrainState:
    params, buffers = select(condition, (new.params, new.buffers), (old.params, old.buffers))
    return old.replace(params=params, buffers=buffers)


def _keep_unused(
    used: Mapping[str, Tensor], new: tuple[Tree, FrozenMap], old: tuple[Tree, FrozenMap]
) -> tuple[Tree, FrozenMap]:
    """Undo the update of all that is filed under the name of a parameter that went unused."""
    values, structure = tree.flatten(new)
    olds: list[Any] = structure.flatten_up_to(old)  # type: ignore[arg-type]
    for position, path in enumerate(structure.paths()):
        name = next((key for key in reversed(path) if key in used), None)
        if name is not None and values[position] is not olds[position]:
            values[position] = torch.where(used[name], values[position], olds[position])  # type: ignore[call-overload]
    return structure.unflatten(values)  # type: ignore[return-value]
