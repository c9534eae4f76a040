"""The stages of an update, in the order in which they run.

A stage that has nothing to do, such as `reduce` for one batch on one process, returns what it got.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor

from purestep import _torch
from purestep._step.after_update import revised
from purestep._step.draws import shared_draws
from purestep._step.ema import next_ema
from purestep._step.gradient import Gradients, Request
from purestep._step.loss import refuse_reserved
from purestep._step.makers import Objective, checked_gradients, preconditioned
from purestep._step.phases import prefixed
from purestep._step.plan import (
    SINCE_EMA,
    Counts,
    Part,
    Plan,
    check_fit,
    context_of,
    counters_of,
    counts_of,
    no_sums,
    part_of,
    refuse_another_optimizer,
    trained,
    with_part,
)
from purestep._step.results import (
    Found,
    Metrics,
    Outcome,
    Proposal,
    Sums,
    Total,
    Verdict,
    Weights,
    Writes,
)
from purestep._step.unused import keep_unused
from purestep._tracing.context import Section, tracer
from purestep._values import carried, tree
from purestep._values.context import Context
from purestep._values.pending import Weighted
from purestep._values.placement import placed
from purestep._values.rows import Gradient
from purestep._values.selection import (
    Flag,
    as_flag,
    both,
    is_finite,
    known,
    negated,
    select,
    stays_finite,
    surely,
    zero_unless,
)
from purestep._values.state import TrainState, counter, with_attributes
from purestep._values.transform_state import evaluated_params, with_evaluated
from purestep._values.tree import Tree
from purestep.optim import apply_updates, global_norm
from purestep.optim._hyperparams import reported
from purestep.optim._scaling import full_norm
from purestep.optim._transform import with_own_parameters
from purestep.parallel._strategy import Share


@_torch.outside_dynamo
def differentiate(
    plan: Plan, state: TrainState, batch: Tree, *, observe: bool = False
) -> Gradients:
    """The forward and backward pass, under the loss scale. The gradient comes back unscaled.

    It gives what `value_and_grad` does: change it with ``dataclasses.replace``. With ``observe``
    that has the model's ``output``.
    """
    part = part_of(plan, state)
    check_fit(plan, state, part)
    plan.parallel.check_batch(batch)
    scale = None if part.scaler is None else part.scaler.scale
    by_examples = part.pending is not None and part.pending.by_examples
    call = Request(state, batch, context_of(plan, state), scale, observe, by_examples=by_examples)
    if plan.maker is None:
        found = plan.differentiator(call)
    else:
        before = None if part.pending is None else part.pending.examples
        objective = Objective(plan.differentiator, call, before)
        found = checked_gradients(plan.maker, objective, part.grads_state)
    return Found(**vars(found), _taken_at=Weights.of(state))


def accumulate(plan: Plan, state: TrainState, found: Gradients, batch: Tree) -> Sums:
    """Adds a batch's gradient, by its weight, to those that wait: S ← S + weight·gradient.

    If the result's ``is_due``, go on with `reduce`; if not, with `hold`.
    """
    if plan.accumulate == 1 and not plan.parallel.has_collectives:
        latest = _judged(plan, state, found, found.grads)
        return Sums(True, latest.writes, latest)
    grads, weight = plan.parallel.scatter(
        found.grads, found.loss.weight, trained(plan, state.params)
    )
    latest = _judged(plan, state, found, grads)
    counts = counts_of(plan, state)
    # Decided on the host: jit keeps a graph for each outcome.
    is_due = plan.accumulate == 1 or bool(counts.accumulated >= plan.accumulate - 1)
    norm, taken, bad = latest.verdict
    has_weight = known(weight) != 0
    if plan.parallel.placement is not None:  # they are shards, perhaps of others' examples
        bad = bad | (has_weight & negated(is_finite(known(norm))))
        if not is_due:
            norm = full_norm(grads, plan.parallel.placement, but_replicas=True).to(state.device)
        latest = latest._replace(verdict=Verdict(norm, taken, bad))
    # Ranks judge their sum. To wait for a verdict here would hold up the start of every collective.
    if is_due and plan.parallel.has_collectives:
        is_added = has_weight
    else:
        is_added = has_weight & negated(bad)

    before = part_of(plan, state).pending
    if before is None:
        before = no_sums(plan, state.params, tree.map_tensors(torch.zeros_like, found.statistics))
    examples = plan.parallel.examples(state, tree.count_examples(batch))
    gradient = Weighted(grads, weight, is_added)
    sums = before.adding(gradient, found.statistics, found.loss, examples, taken, bad)
    writes = latest.writes
    if not surely(taken):
        writes = writes._replace(after=select(taken, writes.after, writes.if_skipped().after))
    has_statistics = found.statistics is not None or (is_due and _has_gathered(counts))
    expected = None
    if plan.parallel.has_collectives:
        expected = before.loss.weight + found.loss.weight
    return Sums(is_due, writes, latest, sums, has_statistics, expected)


def _judged(plan: Plan, state: TrainState, found: Gradients, grads: dict[str, Gradient]) -> Total:
    """One batch as a total. Its meters are empty unless it counts."""
    taken_at = found._taken_at if isinstance(found, Found) else None
    writes = Writes(taken_at or Weights.of(state), Weights.of(found))
    norm = global_norm(grads)
    loss = found.loss
    # A running variance can overflow while the normalised output, and so the loss, stays finite.
    finite = is_finite(known(loss.total) + known(norm))
    finite = both(finite, stays_finite(found.buffers, writes.before.buffers))
    has_examples = known(loss.weight) != 0
    counts = finite & has_examples
    verdict = Verdict(norm, counts, has_examples ^ counts)
    meters = zero_unless({"loss": loss, **found.metrics}, counts)
    placement = plan.parallel.placement
    return Total(grads, loss, verdict, verdict, writes, meters, placement, found.statistics)


def _has_gathered(counts: Counts) -> bool:
    return counts.gathered is not None and bool(counts.gathered > 0)


def waiting(plan: Plan, state: TrainState) -> Sums:
    """The gradients that wait in a state, with no new batch: where a ``flush`` begins.

    The result's ``is_due`` says whether there are any.
    """
    tracer().begin(Section.UPDATE)
    pending = part_of(plan, state).pending
    counts = counts_of(plan, state)
    is_due = plan.accumulate > 1 and bool(counts.accumulated > 0)
    no_writes = Writes(Weights.of(state), Weights.of(state))
    return Sums(is_due, no_writes, None, pending, is_due and _has_gathered(counts))


def hold(plan: Plan, state: TrainState, sums: Sums) -> tuple[TrainState, Outcome]:
    """Keeps sums that are not due in the state, with what the forward pass wrote to buffers."""
    if sums.is_due:
        raise ValueError("These sums are due, so holding them would lose an update. Call reduce.")
    if sums.latest is None:
        return state, Outcome({})
    norm, _, bad = sums.latest.verdict
    metrics = sums.latest.meters | _report(part_of(plan, state), norm, bad, bad)
    metrics["updated"] = as_flag(False, norm.device)
    gathered = counter(1) if sums.has_statistics else None
    counts = Counts(accumulated=counts_of(plan, state).accumulated + 1, gathered=gathered)
    state = with_part(
        plan, state, Part(pending=sums.pending), counts, **sums.writes.onto(state)._asdict()
    )
    return state, Outcome(prefixed(plan.name, metrics))


def reduce(plan: Plan, state: TrainState, sums: Sums) -> Total:
    """The mean gradient of all batches on all processes, Σweight·gradient / Σweight.

    The result has ``grads``, their ``norm`` and the ``loss``. ``total.with_grads(grads)`` changes
    the gradient.
    """
    if not sums.is_due:
        raise ValueError("These sums are not due. Call hold unless sums.is_due.")
    if sums.pending is None:
        assert sums.latest is not None
        return sums.latest
    if sums.latest is None:
        newest = {}
        meters = {}
    else:
        newest = sums.latest.mean
        meters = sums.latest.meters
    params, buffers = sums.writes.onto(state)
    weight = sums.pending.loss.weight if sums.weight is None else sums.weight
    share = plan.parallel.reduce(Share(sums.pending, sums.has_statistics, buffers, meters, weight))
    means = share.pending
    grads, unsure = means.gradients(newest)
    norm = full_norm(grads or means.sums, plan.parallel.placement)  # zeros, if none was used
    bad = known(means.spoiled) | negated(is_finite(known(norm)))
    verdict = Verdict(norm, negated(bad) & (known(means.loss.weight) != 0), bad)
    return Total(
        mean=grads,
        loss=means.loss,
        verdict=verdict,
        as_found=verdict,
        writes=Writes(Weights.of(state), Weights(params, share.buffers)),
        meters=share.meters,
        placement=plan.parallel.placement,
        statistics=means.statistics_or_nan(),
        unsure=unsure,
        buffers_if_skipped=share.buffers_if_skipped,
        uncounted=share.uncounted,
    )


def precondition(plan: Plan, state: TrainState, total: Total) -> Total:
    """The gradient as the plan's `GradientMaker` reshapes it, such as by a curvature."""
    if plan.maker is None or surely(total.verdict.is_usable, False):
        return total
    old = part_of(plan, state).grads_state
    context = _context(plan, state, total)
    with shared_draws(state, "precondition", plan.name, needed=plan.maker._may_draw):
        grads, own = preconditioned(plan.maker, total.mean, total.statistics, old, context)
    total = total if grads is total.mean else total.with_grads(grads)  # the norm may be known
    return total.requiring(stays_finite(own, old))._replace(grads_state=own, is_preconditioned=True)


def optimize(plan: Plan, state: TrainState, total: Total) -> Proposal:
    """The proposal: the state as it would be after the optimizer's update, for `commit`.

    That includes the plan's ``after_update``. ``proposal.replace(params=...)`` changes
    ``proposal.state`` further.
    """
    _require("optimize", total, Total, "reduce")
    if surely(total.verdict.is_usable, False):  # an optimizer may well raise on a NaN
        return Proposal(state, total)
    if plan.maker is not None and not total.is_preconditioned:
        raise ValueError("This plan has grads=, so optimize takes what precondition gives.")
    part = part_of(plan, state)
    params, buffers = total.writes.onto(state)
    draws = shared_draws(state, "optimizer", plan.name, needed=plan.optimizer_may_draw)
    own = trained(plan, params)
    context = _context(plan, state, total)
    find = plan.module.layout.parameters
    update = plan.optimizer.update
    with draws, placed(plan.parallel.placement):
        try:
            updates, opt_state = with_own_parameters(
                find, update, total.mean, part.opt_state, own, context
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            refuse_another_optimizer(plan, part.opt_state, own)
            raise
    del own
    new = opt_state, total.grads_state, apply_updates(params, updates)
    del updates, opt_state  # each as large as the model, or larger
    if total.unsure:
        makers = None if total.grads_state is None else part.grads_state
        new = keep_unused(total.unsure, new, (part.opt_state, makers, params))
    moved = Part(opt_state=new[0], grads_state=new[1])
    proposed = with_part(plan, state, moved, params=new[2], buffers=buffers)
    return _after_update(plan, Proposal(proposed, total))


def _after_update(plan: Plan, proposal: Proposal) -> Proposal:
    if plan.after_update is None:
        return proposal
    state = proposal.state
    evaluated = evaluated_params(state.opt_state)
    if evaluated:  # they must meet the constraint too
        own = revised(plan.after_update, state.replace(params=state.params | evaluated), plan.name)
        proposal = proposal.replace(opt_state=with_evaluated(state.opt_state, own))
    return proposal.replace(params=revised(plan.after_update, state, plan.name))


def _require(stage: str, value: object, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{stage} takes what {source} gives, not a {type(value).__name__}.")


def _context(plan: Plan, state: TrainState, total: Total) -> Context:
    measured = total.mean, total.norm
    return context_of(plan, state, loss=total.loss, _measured=measured, _used=total.unsure)


def commit(
    plan: Plan, state: TrainState, proposal: Proposal, *, when: Flag = True
) -> tuple[TrainState, Outcome]:
    """All or nothing: keeps the proposal if all of it is finite and had examples, and else nothing.

    ``when`` is a further condition of your own, such as ``total.norm < 100``. Either way the loss
    scale moves on, and the next accumulation begins.
    """
    _require("commit", proposal, Proposal, "optimize")
    if not (type(when) is bool or tree.describe(when).startswith("bool[]")):
        raise TypeError(f"when must be one bool, as from a comparison, not {tree.describe(when)}.")
    part = part_of(plan, state)
    total = proposal.total
    found = proposal.total.as_found
    applied = both(total.verdict.is_usable, when)
    state = _chosen(applied, proposal, state)
    scaler = part.scaler
    if scaler is not None:  # a total of no examples says nothing about the scale
        moved = plan.precision.update(scaler, as_flag(negated(found.is_bad), state.device))
        scaler = select(found.is_bad | found.is_usable, moved, scaler)
    emptied = None if part.pending is None else part.pending.emptied(total.statistics is not None)
    state = with_part(plan, state, Part(scaler=scaler, pending=emptied), _restarted(plan, state))

    now = part_of(plan, state)._replace(scaler=part.scaler)  # the scale that this update used
    metrics = total.meters | _report(now, found.norm, negated(applied), total.verdict.is_bad)
    if plan.maker is not None:
        metrics |= refuse_reserved(plan.maker.metrics(now.grads_state))
    if plan.accumulate > 1:
        metrics["updated"] = as_flag(applied, state.device)
    return state, Outcome(prefixed(plan.name, metrics), applied, total.uncounted)


def _chosen(applied: Flag, proposal: Proposal, state: TrainState) -> TrainState:
    if surely(applied):
        return proposal.state
    total = proposal.total
    if carried.attributes_of(total.writes.after.buffers):
        state = state.replace(**total.writes.if_skipped().onto(state)._asdict())
    if total.buffers_if_skipped is not None:
        state = state.replace(buffers=total.buffers_if_skipped)
    chosen = select(applied, proposal.state, state)
    # An update that was known to be bad has made no proposal of its own.
    if surely(applied, False):
        return with_attributes(chosen, carried.attributes_of(state.buffers))
    return chosen


def _restarted(plan: Plan, state: TrainState) -> Counts | None:
    if not counters_of(plan, state):
        return None
    updates = counts_of(plan, state).updates
    return Counts(counter(), None if updates is None else updates + 1, counter())


def _report(part: Part, norm: Tensor, skipped: Flag, bad: Flag) -> Metrics:
    # Copies, as metrics must outlive a state that is donated later.
    applied = {name: value.clone() for name, value in reported(part.opt_state).items()}
    metrics = {"grad_norm": norm.detach()}
    if "lr" not in applied:
        metrics["lr"] = torch.full_like(norm, torch.nan)
    metrics |= applied
    metrics |= {"skipped": as_flag(skipped, norm.device), "nonfinite": as_flag(bad, norm.device)}
    if part.scaler is None:
        return metrics
    return metrics | {"loss_scale": part.scaler.scale.clone()}


def finish(plan: Plan, state: TrainState, *outcomes: Outcome) -> tuple[TrainState, Metrics]:
    """The state and the metrics after `hold` or `commit`, of one plan or of several in turn.

    If any of them kept an update, the EMA moves: once, however many they are.
    """
    for outcome in outcomes:
        _require("finish", outcome, Outcome, "hold or commit")
    metrics = {name: value for outcome in outcomes for name, value in outcome.metrics.items()}
    # Plans that update together have seen the same examples.
    uncounted = [outcome.uncounted for outcome in outcomes if outcome.uncounted is not None]
    if uncounted:
        state = state.replace(samples=state.samples + functools.reduce(torch.maximum, uncounted))
    tried = [outcome.applied for outcome in outcomes if outcome.applied is not None]
    if plan.ema is None or not tried:
        return state, metrics
    if plan.ema.every > 1:
        since = (state.counters[SINCE_EMA] + 1) % plan.ema.every
        state = state.replace(counters=state.counters | {SINCE_EMA: since})
        if since != 0:
            return state, metrics
    when = functools.reduce(operator.or_, tried)
    return state.replace(ema=next_ema(plan.ema, state, plan.module.trainable, when)), metrics


def advance(plan: Plan, state: TrainState, batch: Tree) -> TrainState:
    """Ends a call: counts the step, from which the next one's randomness comes, and the batch."""
    samples = plan.parallel.counted(state, tree.count_examples(batch))
    return state.replace(step=state.step + 1, samples=samples)
