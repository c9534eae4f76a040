"""Any history of steps, flushes, saves, loads, compiling and stops, against a hand-written loop."""

import copy
import functools
import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import kit
import purestep as ps
from lockstep import TOLERANCES, assert_in_step, assert_same_state, make_step
from recipes import Architecture, Layer, Objective, Recipe, Scale, draws, make_batch, make_model
from reference import Trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse invariant checks", "ignore:The .*loss or its gradient was not finite"
)
# Fixed, so that all histories share a few graphs. test_generated.py varies them instead.
RECIPES = {
    "accumulating": Recipe(
        Architecture((Layer(5, "BatchNorm1d"),), unused=True, table=True),
        (Objective("adamw", "cosine", clip=0.5),),
        accumulate=3,
        ema_decay=0.5,
        ema_every=2,
        scale=Scale(64.0, growth_interval=2),
        weighted=True,
    ),
    "float16 phases": Recipe(
        Architecture((Layer(4, "BatchNorm1d"),), frozen=True, tied=True),
        (
            Objective("momentum", "warmup", name="first"),
            Objective("adam", clip=0.2, name="second", params="head.*", every=2),
        ),
        ema_decay=0.9,
        autocast=torch.float16,
        scale=Scale(256.0, growth_interval=3),
        weighted=True,
    ),
}
batches_of = functools.partial(draws, size=st.just(6))


class Training(RuleBasedStateMachine):
    def __init__(self, recipe, model, init, eager, compiled):
        super().__init__()
        self.recipe, self.init, self.steps = recipe, init, {False: eager, True: compiled}
        self.state, self.trainer, self.is_compiled = init(), Trainer(model, recipe), False
        self.folder, self.saved, self.paths = tempfile.TemporaryDirectory(), [], 0

    def teardown(self):
        self.folder.cleanup()

    @property
    def step(self):
        return self.steps[self.is_compiled]

    def new_path(self):
        self.paths += 1
        return Path(self.folder.name, str(self.paths))

    def take(self, draw):
        batch = make_batch(self.recipe, draw)
        self.state, metrics = self.step(self.state, batch)
        assert_in_step(self.state, metrics, self.trainer, self.trainer.step(batch))

    @rule(some=st.lists(batches_of(["good"]), min_size=1, max_size=4))
    def good_batches(self, some):
        for draw in some:
            self.take(draw)

    @rule(draw=batches_of(["overflow", "nan"]))
    def bad_batch(self, draw):
        self.take(draw)

    @rule(draw=batches_of(["empty"]))
    def empty_batch(self, draw):
        self.take(draw)

    @rule()
    def flush(self):
        self.state, metrics = self.step.flush(self.state)
        assert_in_step(self.state, metrics, self.trainer, self.trainer.flush())

    @rule()
    def switch_jit(self):
        self.is_compiled = not self.is_compiled

    @rule()
    def save(self):
        path = self.new_path()
        ps.save(path, self.state)
        self.saved.append((path, self.state.clone(), copy.deepcopy(self.trainer)))

    @precondition(lambda self: self.saved)
    @rule(data=st.data())
    def load(self, data):
        path, state, trainer = self.saved[data.draw(st.integers(0, len(self.saved) - 1))]
        self.state, self.trainer = ps.load(path, like=self.init(seed=9)), copy.deepcopy(trainer)
        kit.assert_trees_equal(self.state, state)

    @rule(
        some=st.lists(batches_of(), min_size=2, max_size=4),
        stop=st.integers(1, 3),
        by_hook=st.booleans(),
    )
    def fit_an_epoch_with_a_stop(self, some, stop, by_hook):
        data = [make_batch(self.recipe, draw) for draw in some]
        stop, first_step = min(stop, len(data) - 1), self.trainer.steps
        options = {"epochs": self.trainer.epochs + 1, "run_dir": self.new_path(), "loggers": []}

        def interrupt(run):
            if by_hook and run.step == first_step + stop:
                run.stop()

        options |= {"hooks": [interrupt], "max_nonfinite": None}
        limit = None if by_hook else first_step + stop
        stopped, _ = ps.fit(self.step, self.state, data, steps=limit, **options)
        reports = list(map(self.trainer.step, data[:stop]))
        assert_same_state(stopped, self.trainer)

        # As a new process would: all that it knows of the run is in the folder.
        self.state, history = ps.fit(self.step, self.init(), data, **options)
        self.assert_sums_up(history[-1], reports + self.trainer.epoch(data[stop:]))

    def assert_sums_up(self, summary, reports):
        for name in self.trainer.learners:
            own, prefix = [one[name] for one in reports if name in one], f"{name}/" if name else ""
            total, weight = (sum(one.get(key, 0) for one in own) for key in ("total", "weight"))
            expected = {"loss": total / weight if weight else math.nan}
            for key in ("skipped", "nonfinite", *["updated"] * (self.recipe.accumulate > 1)):
                expected[key] = sum(one.get(key, False) for one in own)
            found = {key: summary[prefix + key] for key in expected}
            tolerance = TOLERANCES[self.recipe.autocast]
            assert found == pytest.approx(expected, tolerance, nan_ok=not weight)

    @invariant()
    def both_sides_agree(self):
        assert_same_state(self.state, self.trainer)


@pytest.mark.parametrize("name", RECIPES)
def test_any_history_follows_the_hand_written_loop(name):
    recipe, model = RECIPES[name], make_model(RECIPES[name])
    init, step = make_step(model, recipe)
    compiled = kit.traced(step, donate=True)
    run_state_machine_as_test(
        lambda: Training(recipe, model, init, step, compiled),
        settings=settings(max_examples=12, stateful_step_count=14),
    )
    assert compiled.compilations
