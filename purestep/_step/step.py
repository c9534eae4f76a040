"""`make_step`: the stages, put together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from purestep import _torch
from purestep._module import donated
from purestep._module.functional_call import PureModule
from purestep._module.generators import randomness
from purestep._module.layout import ModuleLayout, copy_tensors
from purestep._module.lock import LOCK, leaves_no_trace
from purestep._step import stages
from purestep._step.after_update import AfterUpdate
from purestep._step.draws import shared_draws
from purestep._step.ema import EMA, Schedule
from purestep._step.evaluation import EvalStep
from purestep._step.loss import LossFn, private_batch, takes_context
from purestep._step.makers import GradientMaker, require_maker
from purestep._step.per_example import refuse_mixing
from purestep._step.phases import Phase, checked_phases
from purestep._step.plan import Plan, adopted, first_state, warn_of_the_untrained
from purestep._step.precision import Precision, as_precision
from purestep._step.results import Metrics, Outcome, Sums
from purestep._tracing.context import tracer
from purestep._values import checks
from purestep._values.context import Context, has_closed
from purestep._values.pickling import by_value
from purestep._values.state import TrainState, require_state, with_roles
from purestep._values.tree import Tree
from purestep.optim import Transform
from purestep.optim._transform import require_transform, with_own_parameters
from purestep.parallel._pretrained import Weights
from purestep.parallel._strategy import Strategy


def update(
    plan: Plan, state: TrainState, batch: Tree, sample: Tree, observe: bool
) -> tuple[TrainState, Outcome, Tree]:
    """One objective's part of a step, and the model's output. ``sample`` is the augmented batch."""
    outputs = []

    def summed() -> Sums:
        found = stages.differentiate(plan, state, sample, observe=observe)
        outputs.append(found.output)
        return stages.accumulate(plan, state, found, batch)

    # No variable here holds the gradient or the sums, so `settle` can free them.
    return *settle(plan, state, summed()), outputs[0]


def settle(plan: Plan, state: TrainState, sums: Sums) -> tuple[TrainState, Outcome]:
    """The rest of an update, which a flush shares."""
    if not sums.is_due:
        return stages.hold(plan, state, sums)
    total = stages.reduce(plan, state, sums)
    del sums  # with the latest gradient, twice the model's size
    total = stages.precondition(plan, state, total)
    proposal = stages.optimize(plan, state, total)
    return stages.commit(plan, state, proposal)


class Step:
    """``step(state, batch) -> (state, metrics)``, as `make_step` builds it.

    ``step.flush(state)`` applies the gradients that are pending, and ``step.evaluate`` is the
    evaluation step for the same losses. `jit` carries both over, and `fit` uses them.
    """

    def __init__(
        self,
        model: nn.Module,
        phases: Mapping[str | None, Phase],
        augment: Callable[..., Tree] | None,
        grads: GradientMaker | None,
        **shared: Any,
    ) -> None:
        self._rebuild = functools.partial(Step, model, phases, augment, grads, **shared)
        self._module = PureModule(model)
        self._augment = augment
        self._augment_takes_context = augment is not None and takes_context(augment, 1)
        module: Any = self._module
        self._plans = [
            Plan(
                module,
                phase.loss_fn,
                phase.optimizer,
                name=name,
                params=phase.params,
                grads=phase.grads or grads,
                **shared,
            )
            for name, phase in phases.items()
        ]
        refuse_mixing(augment, [plan.maker for plan in self._plans])
        self._windows = [phase.window for phase in phases.values()]
        first = self._plans[0]
        losses = {plan.name: plan.differentiator.loss for plan in self._plans}
        self.evaluate = EvalStep(self._module, losses, first.precision, ema=False)
        warn_of_the_untrained(self._plans)

    @leaves_no_trace
    def __call__(
        self, state: TrainState, batch: Tree, *, observe: bool = False
    ) -> tuple[TrainState, Metrics]:
        """One step. ``observe=True`` adds ``metrics["last_batch"]``, for hooks."""
        if torch.compiler.is_dynamo_compiling():
            return self._under_dynamo(state, batch, observe)
        require_state(state, "step(state, batch)")
        now = Context(state.step, state.epoch)
        # Decided on the host: jit keeps a graph for each outcome.
        active = [window is None or bool(window.contains(now)) for window in self._windows]
        sample = self._augmented(state, batch, now) if any(active) else batch

        outcomes = []
        outputs = {}
        for plan, window, is_active in zip(self._plans, self._windows, active, strict=True):
            if is_active:
                state, outcome, outputs[plan.name] = update(plan, state, batch, sample, observe)
            elif plan.accumulate > 1 and window is not None and has_closed(window, now):
                # What it has pending is applied now, while that is fresh.
                state, outcome = settle(plan, state, stages.waiting(plan, state))
            else:
                continue
            outcomes.append(outcome)

        state, metrics = stages.finish(self._plans[0], state, *outcomes)
        if observe:
            metrics["last_batch"] = {"sample": sample, "output": outputs.get(None, outputs)}
        return stages.advance(self._plans[0], state, batch), metrics

    @leaves_no_trace
    def flush(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Update with the gradients that are pending, if any. The step counter stands still."""
        outcomes = []
        for plan in self._plans:
            state, outcome = settle(plan, state, stages.waiting(plan, state))
            outcomes.append(outcome)
        return stages.finish(self._plans[0], state, *outcomes)

    def init(
        self, seed: int = 0, *, weights: Weights | None = None, donate: bool = False
    ) -> TrainState:
        """The first state, with the module's current weights. All but frozen ones are copied.

        ``weights`` is a safetensors file, a folder of them or a list of such, to read in their
        place. The module may then be on the meta device, and a rank reads only its own shards.

        With ``donate``, the state has the only copy of the trained weights. To call the module by
        itself, or ``init`` again, then raises.

        >>> model = nn.Linear(2, 1)
        >>> init, step = ps.make_step(model, lambda m, x: m(x).sum(), optim.sgd())
        >>> state, _ = step(init(donate=True), torch.ones(1, 2))
        >>> model.weight.is_meta, ps.to_module(model, state).weight.is_meta
        (True, False)
        """
        return first_state(self._plans, seed, weights, donate)

    def adopt(self, state: TrainState) -> TrainState:
        """A state of the same model from another step, as this step's.

        It keeps the weights, the counters and the moments that still apply. Its settings, such as
        the learning rate, are this step's.

        >>> model, loss_fn = nn.Linear(2, 1), lambda m, x: m(x).mean()
        >>> init, step = ps.make_step(model, loss_fn, optim.adam(0.5))
        >>> state, _ = step(init(), torch.ones(1, 2))
        >>> _, slower = ps.make_step(model, loss_fn, optim.adam(0.25), ema=0.9)
        >>> state, metrics = slower(slower.adopt(state), torch.ones(1, 2))
        >>> int(state.step), float(metrics["lr"])
        (2, 0.25)
        """
        return adopted(self._plans, state)

    def __reduce__(self) -> tuple[Any, ...]:
        model, phases, *others = self._rebuild.args
        options = {name: by_value(option) for name, option in self._rebuild.keywords.items()}
        return _rebuilt, (model, phases, *map(by_value, others), options)

    def accumulating(self, calls: int) -> tuple[Callable[..., TrainState], Step]:
        """The ``(init, step)`` of the same `make_step` call with ``accumulate=calls``."""
        step = self._rebuild(accumulate=checks.whole_number("calls", calls))
        return step.init, step

    @_torch.outside_dynamo
    def _under_dynamo(self, state: TrainState, batch: Tree, observe: bool) -> Any:
        self._module.warn_once(
            "torch.compile cannot look inside a step, so it runs eagerly. ps.jit(step) compiles it."
        )
        return self(state, batch, observe=observe)

    def _augmented(self, state: TrainState, batch: Tree, context: Context) -> Tree:
        if self._augment is None:
            return batch
        tracer().watch_function(self._augment)
        with randomness(state, "augment"):
            batch = private_batch(batch, state.device)
            if self._augment_takes_context:
                batch = self._augment(batch, context)
            else:
                batch = self._augment(batch)
        if batch is None:
            raise TypeError("augment returned None. It must return the batch.")
        return batch


def _rebuilt(model: nn.Module, phases: Any, augment: Any, grads: Any, shared: Any) -> Step:
    return Step(model, phases, augment, grads, **shared)


def make_step(
    model: nn.Module,
    loss_fn: LossFn | None = None,
    optimizer: Transform | None = None,
    *,
    phases: Mapping[str, Phase] | None = None,
    precision: Precision | None = None,
    accumulate: int = 1,
    ema: EMA | float | Schedule | None = None,
    grads: GradientMaker | None = None,
    augment: Callable[..., Tree] | None = None,
    parallel: Strategy | None = None,
    after_update: AfterUpdate | None = None,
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
        ema: A decay, a schedule of it, or an `EMA`, for a moving average of the weights.
        grads: A `GradientMaker`, such as one from `purestep.curvature`.
        augment: A function of the batch, run inside the step with its randomness.
        parallel: From `purestep.parallel.data_parallel` or `mesh`, to train on several processes.
        after_update: ``after_update(params) -> params``, to clamp, project or mask the weights. It
            runs inside the step, after each phase's optimizer and before the EMA.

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
    shared = {"precision": precision, "accumulate": accumulate, "ema": ema, "parallel": parallel}
    step = Step(model, named, augment, grads, after_update=after_update, **shared)
    return step.init, step


def init_state(
    model: nn.Module, optimizer: Transform, *, seed: int = 0, precision: Precision | None = None
) -> TrainState:
    """The first state of a hand-written step, with copies of the module's current weights.

    >>> ps.init_state(nn.Linear(3, 2), optim.adam(), seed=1)
    TrainState(step=0, epoch=0, seed=1, params=8 in 2 tensors, buffers=0, device=cpu)
    """
    require_transform(optimizer, "optimizer")
    with LOCK:
        layout = ModuleLayout(model)
        if donated.has_donated(layout.modules.values()):
            raise ValueError(donated.GIVEN_AWAY)
        params, buffers = copy_tensors(layout)
        trainable = {name: params[name] for name in layout.trainable()}
    state = TrainState(params, buffers=buffers, seed=seed)
    state = with_roles(state, non_persistent=layout.non_persistent(), frozen=layout.frozen())
    with shared_draws(state, "init", None):
        opt_state = with_own_parameters(layout.parameters, optimizer.init, trainable)
    return state.replace(opt_state=opt_state, scaler=as_precision(precision).init(state.device))
