"""One objective's part of a step: from a batch to new parameters, or to none."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep._math import collectives
from purestep._math.precision import LossScale
from purestep._step.accumulation import Pending
from purestep._step.gradient import Differentiator, Gradients
from purestep._step.loss import refuse_reserved
from purestep._step.makers import GradientMaker, Objective, checked_gradients, preconditioned
from purestep._step.replicas import Exchange
from purestep._step.unused import keep_unused
from purestep._values import bundles, tree
from purestep._values.context import Context
from purestep._values.meters import Mean
from purestep._values.ranks import Ranks
from purestep._values.rows import Gradient
from purestep._values.selection import is_finite, select, zero_unless
from purestep._values.state import TrainState, counter
from purestep._values.tracing import current_tracer, is_free_to_read
from purestep._values.tree import FrozenMap, Tree
from purestep.optim import Transform, apply_updates, global_norm, hyperparams
from purestep.optim._hyperparams import TransformState

Metrics = dict[str, Any]
_JOINED_UP_TO = 2**14  # elements: beyond that, a copy costs more than the operations that it saves


class Outcome(NamedTuple):
    state: TrainState
    metrics: Metrics
    applied: Tensor | None = None
    """Whether the parameters moved; None if this call only accumulated."""
    examples: Tensor | None = None
    """The examples behind the update, on all ranks."""


class _Window(NamedTuple):
    """The gradient behind one update."""

    grads: dict[str, Gradient]
    statistics: Tree
    used: dict[str, Tensor]
    loss: Mean
    norm: Tensor
    bad: Tensor
    usable: Tensor


class Updater:
    """Runs one phase. Its name is None in a step with a single loss."""

    def __init__(
        self,
        name: str | None,
        differentiate: Differentiator,
        maker: GradientMaker,
        optimizer: Transform,
        accumulate: int,
        exchange: Exchange | None,
    ) -> None:
        self.name, self.differentiate, self._maker = name, differentiate, maker
        self._optimizer, self._accumulate, self._exchange = optimizer, accumulate, exchange
        suffix = "" if name is None else f"/{name}"
        # The host's counts: calls in this window, those of them that gave statistics, and updates.
        self._waiting, self._gathered, self._updates = (
            kind + suffix for kind in ("accumulated", "gathered", "updates")
        )
        accumulates, custom = accumulate > 1, type(maker) is not GradientMaker
        self.accumulates = accumulates
        self.counters = [self._waiting] * accumulates + [self._updates] * custom
        self.counters += [self._gathered] * (accumulates and custom)

    def init(self, params: Mapping[str, Tensor], shard_among: Ranks | None) -> dict[str, Tree]:
        """This phase's part of each field of the state."""
        trained = self._trained(params)
        own = self._maker.init(self.differentiate.binding.layout.model, trained)
        with collectives.sharding(shard_among, whole=self.differentiate.tables):
            opt_state = self._optimizer.init(trained)
        if isinstance(opt_state, TransformState) and "max_norm" in hyperparams(opt_state):
            raise ValueError("Clipping alone would climb the loss. Chain an optimizer after it.")
        return {
            "opt_state": opt_state,
            "scaler": self.differentiate.precision.init(next(iter(trained.values())).device),
            "pending": self._empty(params, self._maker.zero_statistics(own))
            if self._accumulate > 1
            else None,
            "grads_state": own,
        }

    def _trained(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        named = dict(params.items())  # a FrozenMap is slow to index
        return {name: named[name] for name in self.differentiate.trained}

    def _empty(self, params: Mapping[str, Tensor], statistics: Tree) -> Pending:
        return Pending.empty(self._trained(params), self.differentiate.tables, statistics)

    def _part(self, state: TrainState, field: str) -> Any:
        value = getattr(state, field)
        return value if self.name is None or value is None else value.get(self.name)

    def _with_parts(
        self, state: TrainState, counts: dict[str, Tensor], **parts: Tree
    ) -> TrainState:
        return state.replace(**self._changes(state, counts, parts))

    def _changes(
        self, state: TrainState, counts: dict[str, Tensor], parts: dict[str, Tree]
    ) -> dict[str, Tree]:
        parts = {field: part for field, part in parts.items() if part is not None}
        if self.name is not None:
            parts = {field: getattr(state, field) | {self.name: p} for field, p in parts.items()}
        counts = {name: count for name, count in counts.items() if name in self.counters}
        return parts | {"counters": state.counters | counts}

    def _context(self, state: TrainState) -> Context:
        if missing := [name for name in self.counters if name not in state.counters]:
            raise ValueError(
                f"This state has no counter {missing[0]!r}, so it is another step's. Use this "
                "step's own init(), and carry weights over with state.replace(params=...)."
            )
        updates = state.counters.get(self._updates)
        return Context(state.step, state.epoch, self.name, updates=updates, _seed=state.seed)

    def __call__(
        self, state: TrainState, batch: Tree, examples: Tensor | int, observe: bool
    ) -> Outcome:
        context, scaler, pending = (
            self._context(state),
            self._part(state, "scaler"),
            self._part(state, "pending"),
        )
        if tracer := current_tracer():
            tracer.watch_function(self._maker.gradients)
        scale, before = scaler.scale if scaler else None, pending.examples if pending else None
        objective = Objective(context, self.differentiate, state, batch, scale, observe, before)
        found = checked_gradients(self._maker, objective, self._part(state, "grads_state"))
        norm = global_norm(found.grads)
        taken, bad = _verdict(found, norm, state)
        meters = _only_if(taken, {"loss": found.loss, **found.metrics})
        seen = {"output": found.output} if observe else {}
        after = _with_weights(state, found.params, found.buffers)

        if pending is None and self._exchange is None:
            window = _Window(found.grads, found.statistics, {}, found.loss, norm, bad, taken)
            outcome = self._update(state, after, window, context)
            return outcome._replace(metrics=meters | outcome.metrics | seen)

        gathers = found.statistics is not None
        if pending is None:
            pending = self._empty(
                state.params, tree.map_tensors(torch.zeros_like, found.statistics)
            )
        pending = pending.adding(found.grads, found.statistics, found.loss, examples, taken, bad)
        after = _with_weights(
            state, *select(taken, (after.params, after.buffers), (state.params, state.buffers))
        )
        # A decision on the host: jit keeps a graph for each outcome.
        if self._accumulate == 1 or state.counters[self._waiting] >= self._accumulate - 1:
            outcome = self._close_window(
                state, after, pending, gathers, found.grads, meters, context
            )
            return outcome._replace(metrics=outcome.metrics | seen)
        counts = {self._waiting: state.counters[self._waiting] + 1}
        counts |= {self._gathered: counter(1)} if gathers else {}
        report = self._report(state, hyperparams(self._part(state, "opt_state")), norm, bad, bad)
        metrics = meters | report | {"updated": torch.zeros_like(bad)} | seen
        return Outcome(self._with_parts(after, counts, pending=pending), metrics)

    def flush(self, state: TrainState) -> Outcome:
        """Apply a window that is not full."""
        if self._accumulate == 1 or not state.counters[self._waiting] > 0:
            return Outcome(state, {})
        pending = self._part(state, "pending")
        return self._close_window(state, state, pending, False, {}, {}, self._context(state))

    def _close_window(
        self,
        state: TrainState,
        after: TrainState,
        pending: Pending,
        gathers: bool,
        latest: Mapping[str, Gradient],
        meters: Metrics,
        context: Context,
    ) -> Outcome:
        gathers = gathers or (
            self._gathered in self.counters and bool(state.counters[self._gathered] > 0)
        )
        if self._exchange is None:
            whole = pending.averaged(gathers)
        else:
            # Calls that only accumulate exchange nothing, so then all calls' meters stay local.
            shared = meters if self._accumulate == 1 else {}
            whole, buffers, shared = self._exchange(pending, gathers, after.buffers, shared)
            meters = meters | _only_if(~whole.spoiled, shared)
            after = after.replace(buffers=buffers)
            if self._accumulate > 1:  # even a skipped update leaves the ranks with equal buffers
                state = state.replace(buffers=buffers)
        grads = whole.gradients(latest)
        norm = global_norm(grads)
        bad = whole.spoiled | ~is_finite(norm)
        usable = ~bad & (whole.loss.weight != 0)
        statistics = tree.map_tensors(
            lambda s: s.masked_fill(whole.lost_statistics, torch.nan), whole.statistics
        )
        used = {name: flags.any() if flags.ndim else flags for name, flags in whole.used.items()}
        window = _Window(grads, statistics, used, whole.loss, norm, bad, usable)
        state, metrics, applied, _ = self._update(state, after, window, context)
        if self._accumulate > 1:
            counts = {self._waiting: counter(), self._gathered: counter()}
            state = self._with_parts(state, counts, pending=pending.emptied(gathers))
            metrics["updated"] = applied
        return Outcome(state, meters | metrics, applied, whole.examples)

    def _update(
        self, state: TrainState, after: TrainState, window: _Window, context: Context
    ) -> Outcome:
        """``after`` is ``state`` with what the forward pass wrote."""
        old = self._part(state, "opt_state"), self._part(state, "grads_state")
        grads, unsure, usable, bad = window.grads, window.used, window.usable, window.bad
        free = is_free_to_read(usable)
        if free and unsure:
            grads, unsure = (
                grads if all(unsure.values()) else {n: g for n, g in grads.items() if unsure[n]},
                {},
            )
        new, moved, norm = old, after.params, window.norm
        if not free or usable:
            known: dict[str, Any] = {"loss": _value_of(window.loss), "_measured": (grads, norm)}
            context = Context(**vars(context) | known)  # dataclasses.replace is much slower
            shaped, own = preconditioned(self._maker, grads, window.statistics, old[1], context)
            if shaped is not grads or own is not old[1]:
                norm = norm if shaped is grads else global_norm(shaped)
                sound = _stays_finite(is_finite(norm), own, old[1])
                usable, bad = usable & sound, bad | (usable & ~sound)
                context = dataclasses.replace(context, _measured=(shaped, norm))
            updates, opt_state = self._optimizer.update(
                shaped, old[0], self._trained(moved), context
            )
            new, moved = (opt_state, own), apply_updates(moved, updates)
            del updates, opt_state  # each as large as the model, or larger
        rates = hyperparams(new[0])
        if unsure:
            new = keep_unused(unsure, new, old)
            moved = keep_unused(unsure, moved, after.params)
        kept = old, state.params, state.buffers
        new, params, buffers = select(usable, (new, moved, after.buffers), kept)
        scaler: LossScale | None = self._part(state, "scaler")
        if scaler is not None:
            # A window with no examples says nothing about the scale.
            changed = self.differentiate.precision.update(scaler, ~window.bad)
            scaler = select(window.bad | window.usable, changed, scaler)
        metrics = self._report(state, rates, window.norm, ~usable, bad)
        if own_metrics := self._maker.metrics(new[1]):
            refuse_reserved(own_metrics)
            metrics |= own_metrics
        counts = {} if context.updates is None else {self._updates: context.updates + 1}
        parts = {"opt_state": new[0], "grads_state": new[1], "scaler": scaler}
        changes = self._changes(state, counts, parts)
        return Outcome(state.replace(params=params, buffers=buffers, **changes), metrics, usable)

    def _report(
        self, state: TrainState, applied: Metrics, norm: Tensor, skipped: Tensor, bad: Tensor
    ) -> Metrics:
        # Copies, as metrics must outlive a state that is donated later.
        rates = {k: v.clone() for k, v in applied.items() if k.partition("/")[0] == "lr"}
        metrics = {
            "grad_norm": norm.detach(),
            **(rates or {"lr": torch.full_like(norm, torch.nan)}),
        }
        metrics |= {"skipped": skipped, "nonfinite": bad}
        scaler = self._part(state, "scaler")
        return metrics if scaler is None else metrics | {"loss_scale": scaler.scale.clone()}


def _verdict(found: Gradients, norm: Tensor, state: TrainState) -> tuple[Tensor, Tensor]:
    """Whether a batch counts, and whether it is bad. One without examples is neither."""
    total, weight = found.loss.total, found.loss.weight
    same_buffers = found.buffers is state.buffers
    if same_buffers and is_free_to_read(norm) and is_free_to_read(total):  # with fewer operations
        sound, weighs = math.isfinite(total.item() + norm.item()), weight.item() != 0
        taken, bad = weighs and sound, weighs and not sound
        return torch.full((), taken, device="cpu"), torch.full((), bad, device="cpu")
    finite, has_examples = is_finite(total + norm), weight != 0
    # A running variance can overflow while the normalised output, and so the loss, stays finite.
    if not same_buffers:
        finite = _stays_finite(finite, found.buffers, state.buffers)
    counts = finite & has_examples
    return counts, has_examples ^ counts


def _value_of(loss: Mean) -> Tensor:
    if is_free_to_read(loss.total) and (weight := loss.weight.item()):  # with fewer operations
        return torch.scalar_tensor(loss.total.item() / weight, dtype=torch.float64, device="cpu")
    return loss.compute()


def _stays_finite(finite: Tensor, new: Tree, old: Tree) -> Tensor:
    """``finite``, and whether each value that was finite still is."""
    values, structure = tree.flatten(new)
    olds: list[Any] = structure.flatten_up_to(old)
    written = [
        (now.flatten(), before.flatten())
        for now, before in zip(values, olds, strict=True)
        if now is not before and isinstance(now, Tensor) and now.is_floating_point()
    ]
    small = [pair for pair in written if pair[0].numel() <= _JOINED_UP_TO]
    if len(small) > 1:
        written = [pair for pair in written if pair[0].numel() > _JOINED_UP_TO]
        written.append((torch.cat([now for now, _ in small]), torch.cat([old for _, old in small])))
    for now, before in written:
        finite = finite & (is_finite(now) | ~is_finite(before)).all()
    return finite


def _only_if(kept: Tensor, meters: Metrics) -> Metrics:
    """The meters, or meters of no examples."""
    if is_free_to_read(kept) and kept:
        return meters
    return bundles.map_tensors(zero_unless, meters, kept)


def _with_weights(state: TrainState, params: FrozenMap, buffers: FrozenMap) -> TrainState:
    same = params is state.params and buffers is state.buffers
    return state if same else state.replace(params=params, buffers=buffers)
