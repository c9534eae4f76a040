"""A user's own step from `ps.stages`, against make_step and against hand-written loops."""

import copy
import dataclasses
import operator
import re

import pytest
import torch

import kit
import purestep as ps
from purestep import optim, stages
from purestep.testing import assert_trees_close, assert_trees_equal


def documented():
    """The names that the first block of docs/how-to/own-step.md defines."""
    page = (kit.TESTS.parent / "docs/how-to/own-step.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope := {})
    return scope


def composed(plan, on_found=None, on_total=None, on_proposal=None, when=lambda total: True):
    def settle(state, sums):
        if not sums.is_due:
            return stages.finish(plan, *stages.hold(plan, state, sums))
        total = stages.precondition(plan, state, stages.reduce(plan, state, sums))
        total = on_total(total) if on_total else total
        proposal = stages.optimize(plan, state, total)
        proposal = on_proposal(proposal) if on_proposal else proposal
        return stages.finish(plan, *stages.commit(plan, state, proposal, when=when(total)))

    def step(state, batch):
        found = stages.differentiate(plan, state, batch)
        found = on_found(found) if on_found else found
        state, metrics = settle(state, stages.accumulate(plan, state, found, batch))
        return stages.advance(plan, state, batch), metrics

    step.flush = lambda state: settle(state, stages.waiting(plan, state))
    return step


def sgd_plan(model=None, **options):
    return stages.Plan(model or kit.mlp(), kit.cross_entropy, optim.sgd(0.1, 0.9), **options)


def heavy_ball(params):
    return torch.optim.SGD(params, 0.1, 0.9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 3, "ema": ps.EMA(0.5, every=2)},
        {"precision": ps.Precision(torch.float32, scaled=True), "ema": 0.9},
        {"accumulate": 2, "grads": ps.curvature.kfac(every=2)},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_stages_in_order_are_make_step(options, wrap):
    model, data = kit.mlp(), kit.batches(7)
    data[3] = kit.poisoned(data[3])
    init, step = ps.make_step(model, kit.cross_entropy, optim.sgd(0.1, 0.9), **options)
    plan = sgd_plan(model, **options)
    own, step = wrap(composed(plan)), wrap(step)
    ours, theirs = kit.run(own, stages.init(plan, seed=3), data), kit.run(step, init(3), data)
    assert_trees_equal(own.flush(ours), step.flush(theirs))
    assert ps.all_finite(ours) and int(ours.step) == 7


def test_the_documented_step_obeys_the_laws_and_partitions():
    own_step, model = documented()["own_step"], kit.mlp(torch.float32)
    ps.testing.check_step(
        *own_step(model, 2),
        kit.batches(4, dtype=torch.float32),
        partition=lambda calls: own_step(model, calls),
        compiled="eager",
        rtol=1e-2,
        atol=1e-3,
    )


def test_the_documented_step_equals_a_hand_written_loop():
    model, data = kit.mlp(torch.float32), kit.batches(8, dtype=torch.float32)
    model[2].bias.data.fill_(3.0)
    init, step = documented()["own_step"](model)
    state, by_hand = kit.run(step, init(), data), copy.deepcopy(model)
    optimizer, average = heavy_ball(by_hand.parameters()), model[2].bias.detach()
    for batch in (kit.joined(data[:4]), kit.joined(data[4:])):
        optimizer.zero_grad()
        kit.cross_entropy(by_hand, batch).backward()
        optimizer.step()
        for param in by_hand.parameters():
            param.data.clamp_(-1, 1)
        average = average.lerp(by_hand[2].bias.detach(), 0.01)
    kit.assert_matches(state, by_hand, atol=1e-3)
    assert_trees_close(state.ema["2.bias"], average)


def halved(grads):
    return {name: grad / 2 for name, grad in grads.items()}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "change",
    [
        {"on_found": lambda found: dataclasses.replace(found, grads=halved(found.grads))},
        {"on_total": lambda total: total.with_grads(halved(total.grads))},
    ],
    ids=list,
)
def test_a_changed_gradient_is_clipped_by_its_own_norm(change, accumulate, wrap):
    model, data = kit.mlp(), kit.batches(4)
    optimizer = optim.chain(optim.clip_by_global_norm(0.1), optim.sgd(0.1, 0.9))
    plan = stages.Plan(model, kit.cross_entropy, optimizer, accumulate=accumulate)
    state = kit.run(wrap(composed(plan, **change)), stages.init(plan), data)
    whole = [kit.joined(data[at : at + accumulate]) for at in range(0, 4, accumulate)]
    half_loss = lambda model, batch: kit.cross_entropy(model, batch) / 2  # noqa: E731
    kit.assert_matches(state, kit.by_hand(model, half_loss, heavy_ball, whole, clip=0.1))


def test_a_gradient_that_a_user_makes_nan_is_skipped_but_is_no_overflow(wrap):
    plan = sgd_plan(precision=ps.Precision(torch.float32, scaled=True), ema=0.5)
    spoil = lambda total: total.with_grads({n: g / 0 for n, g in total.grads.items()})  # noqa: E731
    first = stages.init(plan)
    state, metrics = wrap(composed(plan, on_total=spoil))(first, kit.batch())
    assert_trees_equal(kit.learned(state), kit.learned(first))
    assert metrics["nonfinite"] and state.scaler.scale == first.scaler.scale


@pytest.mark.parametrize("is_wanted", [False, True])
def test_a_condition_keeps_or_drops_all_of_a_proposal(is_wanted, wrap):
    plan = sgd_plan(ema=0.5)
    first = stages.init(plan).replace(extras={"updates": torch.tensor(0)})
    step = composed(
        plan,
        on_proposal=lambda new: new.replace(extras={"updates": new.state.extras["updates"] + 1}),
        when=lambda total: total.norm < (1e9 if is_wanted else 0),
    )
    state, metrics = wrap(step)(first, kit.batch())
    moved = [
        not torch.equal(part["0.bias"], first.params["0.bias"])
        for part in (state.params, state.ema)
    ]
    assert [*moved, bool(state.extras["updates"]), not metrics["skipped"]] == [is_wanted] * 4
    assert not metrics["nonfinite"]


def test_an_own_step_trains_a_population():
    plan, data = sgd_plan(accumulate=2, ema=0.5), kit.batches(4)
    members = [optim.with_hyperparams(stages.init(plan), lr=lr) for lr in (0.1, 0.5)]
    together = kit.run(ps.vmap(composed(plan)), ps.stack(members), data)
    assert_trees_close(ps.unstack(together), [kit.run(composed(plan), m, data) for m in members])


def test_a_flush_with_nothing_pending_changes_nothing():
    plan = sgd_plan(accumulate=2, ema=0.5)
    state = stages.init(plan)
    assert_trees_equal(composed(plan).flush(state), (state, {}))


def first_sums(plan):
    state = stages.init(plan)
    found = stages.differentiate(plan, state, kit.batch())
    return state, stages.accumulate(plan, state, found, kit.batch())


def test_sums_that_are_not_due_cannot_be_reduced():
    plan = sgd_plan(accumulate=2)
    with pytest.raises(ValueError, match="Call hold"):
        stages.reduce(plan, *first_sums(plan))


def test_sums_that_are_due_cannot_be_held_or_optimized():
    plan = sgd_plan()
    with pytest.raises(ValueError, match="Call reduce"):
        stages.hold(plan, *first_sums(plan))
    with pytest.raises(TypeError, match="what reduce gives"):
        stages.optimize(plan, *first_sums(plan))


def test_plans_that_cannot_share_a_state_are_refused():
    model = kit.mlp()
    with pytest.raises(ValueError, match="name="):
        stages.init(sgd_plan(model), sgd_plan(model))
    with pytest.raises(ValueError, match="same model, ema="):
        stages.init(sgd_plan(model, name="a"), sgd_plan(model, name="b", ema=0.5))
    with pytest.raises(TypeError, match="seed by name"):
        stages.init(sgd_plan(model), 3)


def test_parameters_that_no_plan_trains_are_named():
    with pytest.warns(ps.PurestepWarning, match="trains 2.weight, 2.bias"):
        stages.init(sgd_plan(params="0.*"))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_gradient_makers_state_may_be_a_bare_tensor(shape, wrap):
    class Counting(ps.GradientMaker):
        def init(self, model, params):
            return torch.zeros(shape)

        def precondition(self, grads, statistics, state, context):
            return grads, state + 1

    plan = sgd_plan(grads=Counting())
    state = kit.run(wrap(composed(plan)), stages.init(plan), kit.batches(2))
    assert_trees_equal(state.grads_state, torch.full(shape, 2.0))


@pytest.mark.parametrize("transform", [lambda step: step, kit.traced, ps.vmap])
def test_simultaneous_updates_of_two_plans_are_both_kept(transform):
    model, data = kit.mlp(), kit.batches(3)
    plans = [sgd_plan(model, name=name, params=f"{name}.*") for name in "02"]

    def step(state, batch):
        all_sums = [
            stages.accumulate(plan, state, stages.differentiate(plan, state, batch), batch)
            for plan in plans
        ]
        for plan, sums in zip(plans, all_sums, strict=True):
            proposal = stages.optimize(plan, state, stages.reduce(plan, state, sums))
            state, _ = stages.commit(plan, state, proposal)
        return stages.advance(plans[0], state, batch), {}

    state = stages.init(*plans)
    if transform is ps.vmap:
        state = ps.unstack(kit.run(ps.vmap(step), ps.stack([state] * 2), data))[1]
    else:
        state = kit.run(transform(step), state, data)
    kit.assert_matches(state, kit.by_hand(model, kit.cross_entropy, heavy_ball, data))


def test_a_gradient_taken_elsewhere_is_applied_here():
    plan, batch = stages.Plan(kit.mlp(), kit.cross_entropy, optim.sgd(0.5)), kit.batch()
    state = stages.init(plan)
    elsewhere = state.replace(params={name: p + 1 for name, p in state.params.items()})
    found = stages.differentiate(plan, elsewhere, batch)
    total = stages.reduce(plan, state, stages.accumulate(plan, state, found, batch))
    expected = {name: p - 0.5 * found.grads[name] for name, p in state.params.items()}
    assert_trees_close(stages.optimize(plan, state, total).state.params, expected)


def test_a_proposal_that_a_user_makes_nan_is_skipped(wrap):
    def roots(proposal):
        return proposal.replace(params={n: p.sqrt() for n, p in proposal.state.params.items()})

    plan = sgd_plan(ema=0.5)
    state, metrics = wrap(composed(plan, on_proposal=roots))(stages.init(plan), kit.batch())
    assert_trees_equal(kit.learned(state), kit.learned(stages.init(plan)))
    assert metrics["nonfinite"]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ({"when": lambda total: total.norm}, TypeError, "when must be one bool"),
        ({"on_total": lambda t: operator.setitem(t.grads, "0.bias", 0)}, TypeError, "assignment"),
        ({"on_total": lambda t: t.with_grads({"0.bias": t.norm})}, ValueError, "for 0.bias"),
        ({"on_proposal": lambda proposal: proposal.state}, TypeError, "what optimize gives"),
    ],
)
def test_mistakes_between_the_stages_are_loud(mistake, error, message):
    plan = sgd_plan()
    with pytest.raises(error, match=message):
        composed(plan, **mistake)(stages.init(plan), kit.batch())


def test_a_plans_gradient_maker_cannot_be_left_out():
    plan = sgd_plan(grads=ps.curvature.kfac())
    state, sums = first_sums(plan)
    with pytest.raises(ValueError, match="what precondition gives"):
        stages.optimize(plan, state, stages.reduce(plan, state, sums))


def test_a_state_without_the_plans_average_or_scale_is_named():
    model, batch = kit.mlp(torch.float32), kit.batch(dtype=torch.float32)
    state = stages.init(sgd_plan(model))
    with pytest.raises(ValueError, match="has no EMA"):
        composed(sgd_plan(model, ema=0.5))(state, batch)
    with pytest.raises(ValueError, match="no loss scale"):
        composed(sgd_plan(model, precision=ps.Precision(torch.float16)))(state, batch)
