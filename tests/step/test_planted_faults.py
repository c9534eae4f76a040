"""Do the properties notice a broken stage? Each fault here must fail the one that it names.

A fault replaces some text in one function, in memory. When that function is rewritten its fault
stops applying, and says so: write the same mistake for the new code.
"""

import inspect
import runpy
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest

import kit
from purestep._step import stages
from purestep._step.gradient import Differentiator
from purestep._values.pending import Pending

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Sparse invariant", "ignore:There is a performance drop"),
]
STEP = "test_a_step_follows_the_hand_written_loop"
HALF = "test_a_16_bit_step_follows_the_hand_written_loop"
BAD_BATCH = "test_a_bad_batch_changes_no_bit_of_what_was_learned"
SCALE = "test_a_loss_scale_that_is_a_power_of_two_changes_no_bit"
SPLIT = "test_any_split_of_a_batch_gives_the_whole_batchs_update"
IDLE = "test_what_is_frozen_or_never_used_does_not_move"


class Fault(NamedTuple):
    function: types.FunctionType
    right: str
    wrong: str
    caught_by: str


FAULTS = {
    "no unscaling": Fault(Differentiator._run, "scale.reciprocal()", "scale / scale", SCALE),
    "each micro-batch has the same weight": Fault(
        stages.accumulate, "found.loss,", "type(found.loss)(found.loss.total, 1.0),", SPLIT
    ),
    "sums are not divided by their weight": Fault(
        Pending.averaged, "divisor(self.loss.weight)", "divisor(self.loss.weight * 0)", SPLIT
    ),
    "an update is due one call late": Fault(
        stages.accumulate, ">= plan.accumulate - 1", ">= plan.accumulate", SPLIT
    ),
    "a bad micro-batch is forgotten": Fault(
        Pending.adding, "self.spoiled | bad", "self.spoiled", STEP
    ),
    "pending sums are not emptied": Fault(stages.commit, "pending=emptied", "pending=None", STEP),
    "a flush drops a single batch": Fault(
        stages.waiting, "accumulated > 0", "accumulated > 1", STEP
    ),
    "a bad micro-batch keeps its buffers": Fault(
        stages.accumulate, "select(taken,", "select(True,", BAD_BATCH
    ),
    "an update drops its buffers": Fault(
        stages.optimize, "buffers=buffers", "buffers=state.buffers", STEP
    ),
    "commit ignores the verdict": Fault(
        stages.commit, "_chosen(applied, proposal", "_chosen(True, proposal", BAD_BATCH
    ),
    "the loss scale does not back off": Fault(
        stages.commit, "found.is_bad | found.is_usable", "found.is_usable", HALF
    ),
    "unused parameters decay": Fault(
        Pending.gradients,
        "flags.any() if flags.ndim else flags",
        "True",
        IDLE,
    ),
    "unused parameters decay where the host cannot tell": Fault(
        stages.optimize, "if total.unsure:", "if False:", IDLE
    ),
    "the EMA is stale": Fault(
        stages.finish,
        "next_ema(plan.ema, state, plan.module.trainable, when)",
        "state.ema",
        STEP,
    ),
    "the EMA moves on a skipped update": Fault(
        stages.finish, "functools.reduce(operator.or_, tried)", "True", STEP
    ),
    "the EMA ignores every=": Fault(stages.finish, "if since != 0:", "if False:", STEP),
    "a bad batch stays in the meters": Fault(
        stages._judged, "**found.metrics}, counts)", "**found.metrics}, True)", STEP
    ),
    "the step is not counted": Fault(stages.advance, "state.step + 1", "state.step", STEP),
    "the samples are not counted": Fault(stages.advance, "=samples", "=state.samples", STEP),
}


def plant(fault, monkeypatch):
    function = inspect.unwrap(fault.function)
    source = textwrap.dedent(inspect.getsource(function))
    if source.count(fault.right) != 1:
        pytest.fail(f"{function.__qualname__} no longer has {fault.right!r} exactly once.")
    module = compile(source.replace(fault.right, fault.wrong), "<planted fault>", "exec")
    (code,) = (c for c in module.co_consts if getattr(c, "co_name", None) == function.__name__)
    monkeypatch.setattr(function, "__code__", code)


@pytest.fixture(scope="module")
def properties():
    """A second copy of them that does not shrink. A property takes its settings when defined."""
    usual = hypothesis.settings.get_profile("seeded")
    hypothesis.settings.register_profile(
        "unshrunk", usual, phases=[hypothesis.Phase.generate], report_multiple_bugs=False
    )
    hypothesis.settings.load_profile("unshrunk")
    try:
        return runpy.run_path(str(Path(__file__).with_name("test_generated.py")))
    finally:
        hypothesis.settings.load_profile("seeded")


@pytest.mark.parametrize("name", FAULTS)
def test_a_property_fails_on_the_fault(name, properties, monkeypatch):
    check = properties[FAULTS[name].caught_by]
    plant(FAULTS[name], monkeypatch)
    with pytest.raises(AssertionError) as caught:
        check()
    # An assert of the stages' own would be a crash, and no sign that the property can see.
    raised_in = Path(caught.traceback[-1].path)
    assert raised_in.is_relative_to(kit.TESTS) or raised_in.parent.name == "testing"
