"""Properties of steps over generated models, optimizers, options and batches."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, learned, run
from lockstep import assert_in_step, make_step
from purestep._values import tree
from purestep.testing import splits
from recipes import (
    ONE_OBJECTIVE,
    Draw,
    architectures,
    draws,
    make_batch,
    make_model,
    recipes,
    runs,
    scales,
)
from reference import Trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse invariant checks", "ignore:There is a performance drop"
)
HALF = torch.float16
# vmap rounds in its own way, so a gradient at float16's limit might overflow on one side alone.
SAFELY_SCALED = recipes(HALF, scale=scales(64.0))
# A graph takes about a second to trace, and each size, set of keys and phase's turn would need one.
FEW_GRAPHS = {"objectives": ONE_OBJECTIVE, "accumulate": st.integers(1, 2)}
ALIKE = draws(size=st.just(6), uses_rare=st.just(False))


def follow_the_loop(recipe, data, wrap=lambda step: step):
    model = make_model(recipe)
    (init, step), trainer = make_step(model, recipe), Trainer(model, recipe)
    state, wrapped = init(), wrap(step)
    for batch in (make_batch(recipe, draw) for draw in data):
        state, metrics = wrapped(state, batch)
        assert_in_step(state, metrics, trainer, trainer.step(batch))
    assert_in_step(*step.flush(state), trainer, trainer.flush())


def follow_a_loop_each(recipe, data, wrap=lambda step: step):
    """Two members, with their own weights and batches: one may skip while the other updates."""
    models = [make_model(recipe, seed) for seed in range(2)]
    inits, steps = zip(*(make_step(model, recipe) for model in models), strict=True)
    trainers = [Trainer(model, recipe) for model in models]
    step = ps.vmap(steps[0], shared_batch=False)
    state, wrapped = ps.stack(init() for init in inits), wrap(step)

    def compare(state, metrics, reports):
        for at, member in enumerate(ps.unstack(state)):
            own = tree.map_tensors(lambda leaf, at=at: leaf[at], metrics)
            assert_in_step(member, own, trainers[at], reports[at])

    for draw, other in zip(data, reversed(data), strict=True):
        other = dataclasses.replace(draw, seed=other.seed + 1, kind=other.kind)
        batches = make_batch(recipe, draw), make_batch(recipe, other)
        state, metrics = wrapped(state, tree.map_tensors(lambda *two: torch.stack(two), *batches))
        compare(state, metrics, list(map(Trainer.step, trainers, batches)))
    compare(*step.flush(state), list(map(Trainer.flush, trainers)))


@settings(max_examples=120)
@given(recipes(), runs())
def test_a_step_follows_the_hand_written_loop(recipe, data):
    follow_the_loop(recipe, data)


@settings(max_examples=30)
@given(recipes(HALF) | recipes(torch.bfloat16), runs())
def test_a_16_bit_step_follows_the_hand_written_loop(recipe, data):
    follow_the_loop(recipe, data)


@settings(max_examples=8)
@given(recipes(**FEW_GRAPHS) | recipes(HALF, **FEW_GRAPHS), runs(ALIKE), st.booleans())
def test_a_traced_step_follows_the_hand_written_loop(recipe, data, donate):
    follow_the_loop(recipe, data, lambda step: kit.traced(step, donate=donate))


@settings(max_examples=24)
@given(recipes() | SAFELY_SCALED, runs(length=5))
def test_each_member_of_a_population_follows_its_hand_written_loop(recipe, data):
    follow_a_loop_each(recipe, data)


@settings(max_examples=3)
@given(recipes(HALF, scale=scales(64.0), **FEW_GRAPHS), runs(ALIKE, length=5))
def test_each_member_of_a_traced_population_follows_its_hand_written_loop(recipe, data):
    follow_a_loop_each(recipe, data, lambda step: kit.traced(step, donate=True))


def built(recipe, data):
    init, step = make_step(make_model(recipe), recipe)
    return init(), step, [make_batch(recipe, draw) for draw in data]


@settings(max_examples=40)
@given(
    recipes(objectives=ONE_OBJECTIVE) | recipes(HALF, objectives=ONE_OBJECTIVE),
    st.lists(draws(["good"]), max_size=4),
    draws(["nan", "overflow"]),
    st.booleans(),
)
def test_a_bad_batch_changes_no_bit_of_what_was_learned(recipe, good, bad, as_population):
    state, step, data = built(recipe, [*good, bad])
    if as_population:  # which, like a trace, cannot read its verdict on the host
        state, step = ps.stack([state, state]), ps.vmap(step)
    state = run(step, state, data[:-1])
    assert_trees_equal(learned(step(state, data[-1])[0]), learned(state))


@given(recipes(scale=scales(2.0**-8, 2.0**20)), runs(length=5))
def test_a_loss_scale_that_is_a_power_of_two_changes_no_bit(recipe, data):
    plain = dataclasses.replace(recipe, scale=None)
    scaled, unscaled = (
        run(step, state, some) for state, step, some in (built(recipe, data), built(plain, data))
    )
    assert_trees_equal(learned(scaled), learned(unscaled))


@given(
    recipes(architecture=architectures(batch_norm=False), objectives=ONE_OBJECTIVE),
    st.booleans(),
    st.data(),
)
def test_any_split_of_a_batch_gives_the_whole_batchs_update(recipe, uses_rare, data):
    whole = make_batch(recipe, Draw(0, size=8, uses_rare=uses_rare))
    parts = data.draw(splits(whole))

    def trained(batches):
        state, step, _ = built(dataclasses.replace(recipe, accumulate=len(batches)), [])
        return learned(run(step, state, batches * 2))

    assert_trees_close(trained(parts), trained([whole]))


@settings(max_examples=40)
@given(recipes(), runs(draws(uses_rare=st.just(False)), length=4), st.booleans())
def test_what_is_frozen_or_never_used_does_not_move(recipe, data, as_population):
    idle = dataclasses.replace(recipe.architecture, frozen=True, unused=True, rare=True)
    first, step, data = built(dataclasses.replace(recipe, architecture=idle), data)
    if as_population:
        first, step = ps.stack([first, first]), ps.vmap(step)
    last, _ = step.flush(run(step, first, data))
    for name in ("body.0.weight", "unused", "rare"):
        assert_trees_equal(last.params[name], first.params[name])
