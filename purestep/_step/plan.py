"""What the stages work from: one objective's settings, and its part of a state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep._checkpoint.matching import carried_over
from purestep._module import donated
from purestep._module.functional_call import PureModule
from purestep._module.layout import ModuleLayout, copy_tensors
from purestep._module.lock import LOCK
from purestep._step import unused
from purestep._step.after_update import AfterUpdate, require_after_update
from purestep._step.draws import shared_draws
from purestep._step.ema import EMA, Schedule, first_ema
from purestep._step.gradient import Differentiator
from purestep._step.loss import LossFn, takes_context
from purestep._step.makers import GradientMaker, require_maker
from purestep._step.phases import require_name
from purestep._step.precision import LossScale, Precision, as_precision, has_scale
from purestep._tracing.context import tracer
from purestep._values import checks, globs, tree
from purestep._values.context import Context
from purestep._values.pending import Pending
from purestep._values.placement import placed
from purestep._values.state import (
    TrainState,
    counter,
    frozen_names,
    population_size,
    require_state,
    with_roles,
)
from purestep._values.transform_state import evaluated_params, has_refreshes, is_transform_state
from purestep._values.tree import Tree
from purestep.optim import Transform
from purestep.optim._transform import (
    may_draw,
    require_transform,
    takes_shards,
    uphill,
    with_own_parameters,
)
from purestep.parallel._first_weights import with_first_weights
from purestep.parallel._pretrained import Weights
from purestep.parallel._strategy import Strategy

SINCE_EMA = "since_ema"


class Part(NamedTuple):
    """What a state holds for one plan. With several, each of these fields is a dict by name."""

    opt_state: Tree = None
    scaler: LossScale | None = None
    pending: Pending | None = None
    grads_state: Tree = None


class Counts(NamedTuple):
    """A plan's entries in ``state.counters``. One that the plan does not need is None.

    Attributes:
        accumulated: The calls whose gradients are pending.
        updates: The updating calls so far, for a gradient maker or an optimizer that refreshes.
        gathered: 1 if any of the calls that are pending gave the maker statistics.
    """

    accumulated: Any = None
    updates: Any = None
    gathered: Any = None


class Plan:
    """One objective and how to train it: the first argument of each stage.

    The arguments are those of `make_step`. A step with several plans gives each a ``name``, and
    globs for the ``params`` that it trains.

    >>> plan = ps.stages.Plan(nn.Linear(2, 1), lambda m, x: m(x).mean(), optim.sgd(), accumulate=2)
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        optimizer: Transform,
        *,
        precision: Precision | None = None,
        accumulate: int = 1,
        ema: EMA | float | Schedule | None = None,
        grads: GradientMaker | None = None,
        parallel: Strategy | None = None,
        name: str | None = None,
        params: globs.Globs = "*",
        after_update: AfterUpdate | None = None,
    ) -> None:
        require_transform(optimizer, "optimizer")
        require_maker(grads)
        require_after_update(after_update)
        if name is not None:
            require_name(name)
        if not isinstance(parallel, Strategy | None):
            raise TypeError(
                f"parallel must be ps.parallel.data_parallel() or mesh(), not {parallel!r:.60}."
            )
        self.name = name
        self.optimizer = optimizer
        self.precision = as_precision(precision)
        self.after_update = after_update
        self.optimizer_may_draw = may_draw(optimizer)
        self.accumulate = checks.whole_number("accumulate", accumulate)
        self.ema = ema if ema is None or isinstance(ema, EMA) else EMA(ema)
        self.maker = None if type(grads) is GradientMaker else grads  # the base class does nothing
        accumulates = accumulate > 1

        module = model if isinstance(model, PureModule) else PureModule(model)
        self.module = module
        self.parallel = (parallel or Strategy()).applied_to(module.layout, accumulates)
        if self.parallel.placement is not None:
            _refuse_what_needs_full_tensors(self)

        names = module.trainable and globs.matching(params, module.trainable, f"the phase {name!r}")
        can_be_late = callable(loss_fn) and takes_context(loss_fn, 2)
        patience = unused.PATIENCE_WITH_CONTEXT if can_be_late else unused.PATIENCE
        self.differentiator = Differentiator(
            module, loss_fn, self.precision, names, self.parallel, patience
        )
        self.differentiator.loss.is_joined = accumulates or self.parallel.has_collectives
        self.differentiator.accumulates = accumulates

        has_maker = self.maker is not None
        needs = Counts(accumulates, updates=has_maker, gathered=accumulates and has_maker)
        kinds = (kind for kind, is_needed in needs._asdict().items() if is_needed)
        self.counters = {kind: _counter_key(kind, name) for kind in kinds}
        if self.maker is not None:
            self.maker._check_plan(self)


def _refuse_what_needs_full_tensors(plan: Plan) -> None:
    repair = "ps.parallel.data_parallel(shard_optimizer=True), under which ranks hold full tensors"
    for option, value in (("grads", plan.maker), ("after_update", plan.after_update)):
        if value is not None:
            raise ValueError(
                f"{option}= needs full parameters, but on this mesh a rank has only shards. Leave "
                f"it out, or use {repair}."
            )
    if not takes_shards(plan.optimizer):
        raise ValueError(
            "On this mesh a rank has only shards of the parameters, for which optim.from_torch or "
            "a Transform of your own might silently give other updates. Use purestep.optim's own "
            f"optimizers or optim.custom; or {repair}."
        )


def _counter_key(kind: str, phase: str | None) -> str:
    return f"{kind}/{phase}" if phase else kind


def counters_of(plan: Plan, state: TrainState) -> dict[str, str]:
    """The keys of a plan's counts. Only a state shows whether the optimizer needs the updates'."""
    key = _counter_key("updates", plan.name)
    if key not in state.counters:
        return plan.counters
    return plan.counters | {"updates": key}


def trained(plan: Plan, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: param for name, param in params.items() if name in plan.differentiator.trained}


def no_sums(plan: Plan, params: Mapping[str, Tensor], statistics: Tree) -> Pending:
    return Pending.empty(trained(plan, params), plan.differentiator.tables, statistics)


def part_of(plan: Plan, state: TrainState) -> Part:
    require_state(state, "step(state, batch)")
    fields: Any = Part(state.opt_state, state.scaler, state.pending, state.grads_state)
    if plan.name is None:
        return fields
    return Part(*((field or {}).get(plan.name) for field in fields))


def check_fit(plan: Plan, state: TrainState, part: Part) -> None:
    plan.parallel.check(state)
    if plan.ema is not None and not state.ema:
        raise _of_another_step("has no EMA")
    if part.scaler is None and has_scale(plan.precision):
        raise _of_another_step("has no loss scale")
    if part.pending is not None and plan.accumulate == 1:
        raise _of_another_step("is for accumulation")


def refuse_another_optimizer(plan: Plan, opt_state: Tree, params: dict[str, Tensor]) -> None:
    """After an update has failed: raises if the cause is that the state is not the optimizer's."""
    if tracer().makes_graph:  # the eager call that follows will tell
        return

    def outline(values: Tree) -> list[str]:
        return tree.path_names(tree.flatten(values, is_transform_state)[1])

    try:
        own = plan.optimizer.init(params)
    except Exception:  # the update's own error is then the one to see
        return
    if outline(own) != outline(opt_state):
        raise _of_another_step("is of another optimizer") from None


def _of_another_step(sign: str) -> ValueError:
    return ValueError(
        f"This state {sign}, so it is another step's. Go on from step.adopt(state), which keeps "
        "the weights and all else that still applies; or start from this step's own init()."
    )


def counts_of(plan: Plan, state: TrainState) -> Counts:
    keys = counters_of(plan, state)
    try:
        return Counts(**{kind: state.counters[key] for kind, key in keys.items()})
    except KeyError as missing:
        raise _of_another_step(f"has no counter {missing}") from None


def with_part(
    plan: Plan, state: TrainState, part: Part, counts: Counts | None = None, **changes: Any
) -> TrainState:
    """The state with all of ``part`` and ``counts`` that is not None, and with other changes."""
    for field, value in zip(Part._fields, part, strict=True):
        if value is not None:
            if plan.name:
                changes[field] = (getattr(state, field) or {}) | {plan.name: value}
            else:
                changes[field] = value
    keys = counters_of(plan, state) if counts is not None else None
    if keys:
        given = {key: getattr(counts, kind) for kind, key in keys.items()}
        changes["counters"] = state.counters | {k: v for k, v in given.items() if v is not None}
    return state.replace(**changes) if changes else state


def context_of(plan: Plan, state: TrainState, **known: Any) -> Context:
    updates = counts_of(plan, state).updates if counters_of(plan, state) else None
    return Context(state.step, state.epoch, plan.name, updates=updates, _seed=state.seed, **known)


def init(
    *plans: Plan, seed: int = 0, weights: Weights | None = None, donate: bool = False
) -> TrainState:
    """The first state for some plans of one model, with copies of its current weights.

    ``weights`` is a safetensors file, a folder of them or a list of such, to read in their place.
    With ``donate``, the trained weights move into the state, and the module is left without them.

    >>> plan = ps.stages.Plan(nn.Linear(2, 1), lambda m, x: m(x).mean(), optim.sgd(), ema=0.9)
    >>> ps.stages.init(plan, seed=3)
    TrainState(step=0, epoch=0, seed=3, params=3 in 2 tensors, buffers=0, device=cpu, with ema)
    """
    if not plans or not all(isinstance(plan, Plan) for plan in plans):
        raise TypeError("init takes plans, and the seed by name: stages.init(plan, seed=0).")
    if len(plans) > 1 and len({plan.name for plan in plans if plan.name}) < len(plans):
        raise ValueError("Give each of several plans a name= of its own.")
    shared = {
        (p.module.layout.model, p.ema, p.parallel.has_collectives, p.parallel.placement)
        for p in plans
    }
    if len(shared) > 1:
        raise ValueError("Plans that share a state need the same model, ema= and parallel=.")
    warn_of_the_untrained(plans)
    return first_state(plans, seed, weights, donate)


def warn_of_the_untrained(plans: Sequence[Plan]) -> None:
    module = plans[0].module
    trackers = [plan.differentiator.unused for plan in plans]
    for tracker in trackers:  # they warn later, of what no phase's gradient reaches
        tracker.phases = trackers
    names = {name: None for plan in plans for name in plan.differentiator.trained}
    left = [name for name in module.trainable if name not in names]
    if left:
        module.warn_once(
            f"No phase trains {tree.listing(left)}. Widen a phase's params=, or freeze them "
            "with requires_grad_(False)."
        )


def first_state(
    plans: Sequence[Plan], seed: int, weights: Weights | None = None, donate: bool = False
) -> TrainState:
    first = plans[0]
    layout = first.module.layout
    placement = first.parallel.placement
    fills_meta = weights is not None or first.parallel.fills_meta
    with LOCK:
        _check_module(first.module, has_weights=weights is not None)
        uncopied = placement.specs if placement else ()
        params, buffers = copy_tensors(layout, fills_meta=fills_meta, uncopied=uncopied)
    state = TrainState(params, buffers=buffers, seed=seed)
    del params  # which place may replace
    state = with_roles(state, non_persistent=layout.non_persistent(), frozen=layout.frozen())
    state = first.parallel.place(state)
    if fills_meta:
        state = with_first_weights(state, layout, weights, first.parallel.home())
    state = _with_first_parts(plans, state)
    if donate:  # last, so that an error loses nothing. The gradients will need this room anyway.
        with LOCK:
            donated.give_away(layout)
    return state


def adopted(plans: Sequence[Plan], state: TrainState) -> TrainState:
    """Another step's state as that of some plans."""
    require_state(state, "step.adopt(state)")
    first = plans[0]
    layout = first.module.layout
    placement = first.parallel.placement
    if population_size(state) is not None:
        raise ValueError("This state is a population. Pass it to ps.vmap(step).adopt.")
    first.parallel.check(state)
    with LOCK:
        # Only their shapes are checked, so a shard counts as its full tensor.
        specs = placement.specs if placement else {}
        full = {name: torch.empty(spec.shape, device="meta") for name, spec in specs.items()}
        own = layout.check_state(state.params | full, state.buffers)
    trainable = set(first.module.trainable)

    def cast(name: str, param: Tensor) -> Tensor:
        is_master = name in trainable and own[name].itemsize < 4
        param = param.to(torch.float32 if is_master else own[name].dtype)
        # A frozen weight's memory is the module's, which a step that donates would overwrite.
        if name in trainable and name in frozen_names(state):
            return param.clone()
        return param

    params = {name: cast(name, param) for name, param in state.params.items()}
    kept = {name: getattr(state, name) for name in ("buffers", "extras", "ranks", "seed")}
    blank = with_roles(
        TrainState(params, **kept),
        non_persistent=layout.non_persistent(),
        frozen=first.module.frozen,
    )
    return carried_over(state, _with_first_parts(plans, blank))


def _with_first_parts(plans: Sequence[Plan], state: TrainState) -> TrainState:
    """Adds each plan's optimizer state, loss scale and counters, and the EMA."""
    first = plans[0]
    for plan in plans:
        find = plan.module.layout.parameters
        params = trained(plan, state.params)
        with shared_draws(state, "init", plan.name), placed(plan.parallel.placement):
            part = with_own_parameters(find, _first_part, plan, params)
        _refuse_shared_averages(plan, plans, part.opt_state)
        if has_refreshes(part.opt_state):
            updates = {_counter_key("updates", plan.name): counter()}
            state = state.replace(counters=state.counters | updates)
        state = with_part(plan, state, part, Counts(counter(), counter(), counter()))
    if first.ema is None:
        return state
    counters = state.counters | ({SINCE_EMA: counter()} if first.ema.every > 1 else {})
    return state.replace(ema=first_ema(first.ema, state), counters=counters)


def _refuse_shared_averages(plan: Plan, plans: Sequence[Plan], opt_state: Tree) -> None:
    elsewhere = {name for one in plans if one is not plan for name in one.differentiator.trained}
    shared = [name for name in evaluated_params(opt_state) if name in elsewhere]
    if shared:
        raise ValueError(
            f"Evaluation would use the schedule-free average of the phase {plan.name!r} for "
            f"{tree.listing(shared)}, and miss another phase's updates of those. Give the phases "
            "separate params=, or use another optimizer."
        )


def _check_module(module: PureModule, has_weights: bool) -> None:
    layout = module.layout
    if ModuleLayout(layout.model).modules != layout.modules or module.was_refrozen():
        raise ValueError(
            "The model's layers, or which are frozen, have changed since make_step. "
            "Call make_step again."
        )
    if layout.is_on_meta() and donated.has_donated(layout.modules.values()):
        raise ValueError(donated.GIVEN_AWAY)
    if layout.is_on_meta() and not (module.began_on_meta or has_weights):
        raise ValueError(
            'The model has no weights to copy since model.to("meta"). Call init before that, '
            "and use the state that it gave, also as ps.load's like=."
        )


def _first_part(plan: Plan, params: dict[str, Tensor]) -> Part:
    maker = plan.maker or GradientMaker()
    own = maker.init(plan.module.layout.model, params)
    opt_state = plan.parallel.place_optimizer(plan.optimizer.init(params), params)
    climbing = uphill(plan.optimizer, params)
    if climbing:
        raise ValueError(
            f"The optimizer would climb the loss for {tree.listing(sorted(climbing))}. Clipping "
            "alone, or a chain of transforms, needs an optimizer or "
            "optim.scale_by_learning_rate(lr) after it. optim.masked passes other parameters' "
            "gradients through: to train those otherwise, use optim.partition."
        )
    scaler = plan.precision.init(next(iter(params.values())).device)
    pending = None
    if plan.accumulate > 1:
        pending = no_sums(plan, params, maker.zero_statistics(own))
    return Part(opt_state, scaler, pending, own)
