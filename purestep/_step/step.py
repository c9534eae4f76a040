"""`make_step`: the pieces of a step, put together."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._math.ema import EMA
from purestep._math.precision import Precision, as_precision
from purestep._step.binding import Binding
from purestep._step.evaluation import EvalStep
from purestep._step.gradient import Differentiator, outside_dynamo, private_batch
from purestep._step.layout import ModuleLayout, copy_tensors
from purestep._step.loss import LossFn, takes_context
from purestep._step.makers import GradientMaker, require_maker
from purestep._step.phases import Phase, checked_phases, prefixed
from purestep._step.replicas import DataParallel, Exchange, joined, warn_of_unsharded
from purestep._step.update import Metrics, Outcome, Updater
from purestep._values import checks, globs, tree
from purestep._values.context import Context
from purestep._values.randomness import randomness
from purestep._values.selection import select
from purestep._values.state import TrainState, counter, require_state
from purestep._values.tracing import PROCESS_LOCK, Stage, begin, current_tracer
from purestep._values.tree import Tree
from purestep.optim import Transform
from purestep.optim._transform import require_transform

_EMA_CALLS = "since_ema"


def init_state(
    model: nn.Module, optimizer: Transform, *, seed: int = 0, precision: Precision | None = None
) -> TrainState:
    """The first state of a hand-written step, with copies of the module's current weights.

    >>> ps.init_state(nn.Linear(3, 2), optim.adam(), seed=1)
    TrainState(step=0, epoch=0, seed=1, params=8 in 2 tensors, buffers=0, device=cpu)
    """
    require_transform(optimizer, "optimizer")
    with PROCESS_LOCK:
        layout = ModuleLayout(model)
        params, buffers = copy_tensors(layout)
        trainable = {name: params[name] for name in layout.trainable()}
    state = TrainState(params, buffers=buffers, opt_state=optimizer.init(trainable), seed=seed)
    return state.replace(scaler=as_precision(precision).init(state.device))


def _are_meta(params: Mapping[str, Tensor]) -> bool:
    return any(param.is_meta for param in params.values())


class Step:
    """``step(state, batch) -> (state, metrics)``, as `make_step` builds it.

    ``step.flush(state)`` applies a partly filled accumulation window, and ``step.evaluate`` is the
    evaluation step for the same losses. `jit` carries both over, and `fit` uses them.
    """

    def __init__(
        self,
        model: nn.Module,
        phases: Mapping[str | None, Phase],
        precision: Precision,
        accumulate: int,
        ema: EMA | None,
        augment: Callable[..., Tree] | None,
        grads: GradientMaker,
        parallel: DataParallel | None,
    ) -> None:
        self._rebuild = functools.partial(
            Step, model, phases, precision, ema=ema, augment=augment, grads=grads, parallel=parallel
        )
        self._binding = Binding(model)
        self._ema, self._augment = ema, augment
        self._augment_takes_context = augment is not None and takes_context(augment, 1)
        self._trainable = self._binding.layout.trainable()
        self._began_on_meta = _are_meta(self._binding.own_params())
        self._windows = [phase.window for phase in phases.values()]
        self._parallel = parallel if parallel is not None and parallel.size > 1 else None
        exchange = Exchange(self._parallel, self._binding.layout) if self._parallel else None
        sync = self._parallel is not None and self._parallel.sync_batch_norm
        self._updaters = []
        for name, phase in phases.items():
            trained = self._trainable and globs.matching(
                phase.params, self._trainable, f"the phase {name!r}"
            )
            differentiate = Differentiator(self._binding, phase.loss_fn, precision, trained, sync)
            self._updaters.append(
                Updater(
                    name, differentiate, phase.grads or grads, phase.optimizer, accumulate, exchange
                )
            )
        losses = {updater.name: updater.differentiate.loss for updater in self._updaters}
        self.evaluate = EvalStep(self._binding, losses, precision, ema=False)
        self._warn_of_the_untrained()

    def _warn_of_the_untrained(self) -> None:
        trained = {name for updater in self._updaters for name in updater.differentiate.trained}
        if left := [name for name in self._trainable if name not in trained]:
            checks.warn(
                f"No phase trains {tree.listing(left)}. Widen a phase's params=, or freeze them "
                "with requires_grad_(False)."
            )
        own = self._binding.own_params()
        if hooked := [name for name in trained if _torch.has_accumulation_hooks(own[name])]:
            checks.warn(
                f"A step never sets .grad, so the post-accumulate hooks of {tree.listing(hooked)} "
                "will not run. Use register_hook, or a transform in optim.chain."
            )

    def init(self, seed: int = 0) -> TrainState:
        """The first state, with copies of the module's current weights."""
        with PROCESS_LOCK:
            layout = self._binding.layout
            modules = ModuleLayout(layout.model).modules
            if modules != layout.modules or self._was_refrozen():
                raise ValueError(
                    "The model's layers, or which are frozen, have changed since make_step. "
                    "Call make_step again."
                )
            params, buffers = copy_tensors(layout)
        if _are_meta(params) and not self._began_on_meta:
            raise ValueError(
                'The model has no weights to copy since model.to("meta"). Call init before that, '
                "and use the state that it gave, also as ps.load's like=."
            )
        state = TrainState(params, buffers=buffers, seed=seed)
        if self._parallel is not None:
            state = joined(state, self._parallel)
        shard_among = state.ranks if self._parallel and self._parallel.shard_optimizer else None
        parts = {
            updater.name: updater.init(state.params, shard_among) for updater in self._updaters
        }
        fields: dict[str, Any] = (
            parts[None]
            if None in parts
            else {
                field: {name: own[field] for name, own in parts.items() if own[field] is not None}
                or None
                for field in next(iter(parts.values()))
            }
        )
        if shard_among is not None:
            warn_of_unsharded(fields["opt_state"])
        counters = [name for updater in self._updaters for name in updater.counters]
        if self._ema is not None:
            fields["ema"] = self._ema.init({**state.params, **state.buffers})
            counters += [_EMA_CALLS] * (self._ema.every > 1)
        return state.replace(**fields, counters=state.counters | {n: counter() for n in counters})

    def accumulating(self, calls: int) -> tuple[Callable[..., TrainState], Step]:
        """The ``(init, step)`` of the same `make_step` call with ``accumulate=calls``."""
        step = self._rebuild(accumulate=checks.whole_number("calls", calls))
        return step.init, step

    def _was_refrozen(self) -> bool:
        with PROCESS_LOCK:
            return self._binding.layout.trainable() != self._trainable

    def __call__(
        self, state: TrainState, batch: Tree, *, observe: bool = False
    ) -> tuple[TrainState, Metrics]:
        """One step. ``observe=True`` adds ``metrics["last_batch"]``, for hooks."""
        if torch.compiler.is_dynamo_compiling():
            return self._under_dynamo(state, batch, observe)
        return self._step(state, batch, observe)

    @outside_dynamo
    def _under_dynamo(
        self, state: TrainState, batch: Tree, observe: bool
    ) -> tuple[TrainState, Metrics]:
        self._binding.warn_once(
            "torch.compile cannot look inside a step, so it runs eagerly. ps.jit(step) compiles it."
        )
        return self._step(state, batch, observe)

    def _step(self, state: TrainState, batch: Tree, observe: bool) -> tuple[TrainState, Metrics]:
        require_state(state, "step(state, batch)")
        if self._was_refrozen():
            self._binding.warn_once(
                "requires_grad has changed on the model since make_step, and this step ignores "
                "that. Make a new step, or start parameters late with a ps.Phase and a ps.Window."
            )
        if (state.ranks is None) != (self._parallel is None):
            raise ValueError("Of this step and this state, only one was made with parallel=.")
        examples: Any = tree.count_examples(batch)
        if state.ranks is not None:
            examples = state.ranks.active * examples
        now = Context(state.step, state.epoch)
        active = [
            updater
            for updater, window in zip(self._updaters, self._windows, strict=True)
            if window is None or window.contains(now)  # on the host: a graph for each outcome
        ]
        if active and self._augment is not None:
            batch = self._augmented(state, batch, now)
        # A phase whose window has closed applies what it has pending now, while that is fresh.
        closing = [
            updater
            for updater, window in zip(self._updaters, self._windows, strict=True)
            if window is not None and updater.accumulates and window._has_closed(now)
        ]
        state, metrics = self._run(
            state,
            [updater for updater in self._updaters if updater in active or updater in closing],
            lambda u, state: u(state, batch, examples, observe) if u in active else u.flush(state),
        )
        samples = state.samples + examples if state.ranks is None else state.samples
        if observe:
            outputs = {
                u.name: metrics.pop(f"{u.name}/output" if u.name else "output") for u in active
            }
            metrics["last_batch"] = {"sample": batch, "output": outputs.get(None, outputs)}
        return state.replace(step=state.step + 1, samples=samples), metrics

    def flush(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Update with the gradients that are pending, if any. The step counter stands still."""
        begin(Stage.UPDATE)
        return self._run(state, self._updaters, Updater.flush)

    def _augmented(self, state: TrainState, batch: Tree, context: Context) -> Tree:
        assert self._augment is not None
        if tracer := current_tracer():
            tracer.watch_function(self._augment)
        with randomness(state, "augment"):
            batch = private_batch(batch, state.device)
            batch = self._augment(batch, *([context] if self._augment_takes_context else []))
        if batch is None:
            raise TypeError("augment returned None. It must return the batch.")
        return batch

    def _run(
        self,
        state: TrainState,
        updaters: list[Updater],
        run: Callable[[Updater, TrainState], Outcome],
    ) -> tuple[TrainState, Metrics]:
        metrics: Metrics = {}
        applied: list[Tensor] = []
        examples: list[Tensor] = []
        for updater in updaters:
            outcome = run(updater, state)
            state = outcome.state
            examples += [] if outcome.examples is None else [outcome.examples]
            metrics |= prefixed(updater.name, outcome.metrics)
            applied += [] if outcome.applied is None else [outcome.applied]
        if examples and state.ranks is not None:  # ranks learn of each other's only on an update
            state = state.replace(samples=state.samples + functools.reduce(torch.maximum, examples))
        if applied and self._ema is not None:
            state = self._averaged(state, self._ema, functools.reduce(operator.or_, applied))
        return state, metrics

    def _averaged(self, state: TrainState, ema: EMA, applied: Tensor) -> TrainState:
        if ema.every > 1:
            calls = (state.counters[_EMA_CALLS] + 1) % ema.every
            state = state.replace(counters=state.counters | {_EMA_CALLS: calls})
            if calls != 0:
                return state
        average = ema.update(state.ema, {**state.params, **state.buffers})
        return state.replace(ema=select(applied, average, state.ema))


def make_step(
    model: nn.Module,
    loss_fn: LossFn | None = None,
    optimizer: Transform | None = None,
    *,
    phases: Mapping[str, Phase] | None = None,
    precision: Precision | None = None,
    accumulate: int = 1,
    ema: EMA | float | None = None,
    grads: GradientMaker | None = None,
    augment: Callable[..., Tree] | None = None,
    parallel: DataParallel | None = None,
) -> tuple[Callable[..., TrainState], Step]:
    """Build ``init(seed) -> state`` and the pure ``step(state, batch) -> (state, metrics)``.

    Args:
        model: Any module. It is never changed.
        loss_fn: ``loss_fn(model, batch)``, with a `Context` if it declares a third parameter. It
            returns a scalar mean or a `Mean`, alone or with a dict of metrics.
        optimizer: A transform from `purestep.optim`.
        phases: Several objectives by name, in place of ``loss_fn`` and ``optimizer``.
        precision: Autocast, and loss scaling.
        accumulate: Every ``accumulate``-th call updates, with the gradient of the joined batches.
        ema: A decay, or an `EMA`, for a moving average of the weights.
        grads: A `GradientMaker`, such as one from `purestep.curvature`.
        augment: A function of the batch, run inside the step with its randomness.
        parallel: From `purestep.parallel.data_parallel`, to train on several processes.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).pow(2).mean(), optim.sgd(0.5))
    >>> state, metrics = step(init(seed=0), torch.ones(4, 2))
    >>> int(state.step), float(metrics["lr"]), sorted(metrics)
    (1, 0.5, ['grad_norm', 'loss', 'lr', 'nonfinite', 'skipped'])
    """
    if phases is None and loss_fn is not None and optimizer is not None:
        named: dict[str | None, Phase] = {None: Phase(loss_fn, optimizer)}
    elif phases is not None and loss_fn is None and optimizer is None:
        named = checked_phases(phases)
    else:
        raise TypeError("make_step needs either loss_fn and optimizer, or phases=.")
    if augment is not None and not callable(augment):
        raise TypeError(f"augment must be a function of the batch, but is {augment!r}.")
    require_maker(grads)
    if not isinstance(parallel, DataParallel | None):
        raise TypeError(f"parallel must be ps.parallel.data_parallel(), but is {parallel!r:.60}.")
    average = ema if ema is None or isinstance(ema, EMA) else EMA(ema)
    accumulate = checks.whole_number("accumulate", accumulate)
    step = Step(
        model,
        named,
        as_precision(precision),
        accumulate,
        average,
        augment,
        grads or GradientMaker(),
        parallel,
    )
    return step.init, step
