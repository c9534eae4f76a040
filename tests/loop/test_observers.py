"""The order in which events reach hooks and loggers, and what an error at each one costs."""

import gc
import weakref

import pytest

import kit
import purestep as ps
from purestep import optim
from purestep.testing import assert_trees_equal

EVENTS = ["on_start", "on_epoch_start", "on_step", "revise", "on_epoch_end", "on_end"]


def hook_that(act):
    def method(event):
        def call(self, argument):
            act(event)
            return argument if event == "revise" else None

        return call

    return type("Acting", (ps.hooks.Hook,), {event: method(event) for event in EVENTS})()


def train(**options):
    model = kit.mlp()
    for param in model.parameters():
        param.data.fill_(0.1).cumsum_(0)
    init, step = ps.make_step(model, kit.cross_entropy, optim.adam(0.1), accumulate=2)
    options = {"epochs": 2, "val_data": kit.batches(1), "loggers": [], **options}
    state, history = ps.fit(step, init(), kit.batches(3), **options)
    return state, kit.untimed(history)


def test_hooks_and_loggers_hear_of_events_in_order():
    heard = []

    class Noting(ps.loggers.Logger):
        def open(self, run, saved):
            heard.append("open")

        def write(self, step, values):
            heard.append(f"write {next(iter(values)).partition('/')[0]}")

        def close(self):
            heard.append("close")

    train(steps=4, hooks=[hook_that(heard.append)], loggers=[Noting(every=3)])
    assert heard == [
        *("open", "on_start", "on_epoch_start", "on_step", "on_step", "on_step", "write train"),
        *("revise", "write epoch", "on_epoch_end"),
        *("on_epoch_start", "on_step", "write train", "write val", "on_end", "close"),
    ]


@pytest.mark.parametrize("event", EVENTS)
def test_a_run_that_a_hook_breaks_at_any_event_resumes_to_the_same_bits(event, tmp_path):
    def fail(now):
        if now == event:
            raise OSError("from the hook")

    with pytest.raises(OSError, match="from the hook"):
        train(run_dir=tmp_path, hooks=[hook_that(fail)])
    assert_trees_equal(train(run_dir=tmp_path), train())


def test_a_finished_run_holds_no_state_until_the_collector_comes(tmp_path):
    seen = []
    gc.disable()
    try:
        train(run_dir=tmp_path, hooks=[lambda run: seen.append(weakref.ref(run))])
        assert seen[0]() is None
    finally:
        gc.enable()


def test_hooks_may_keep_values_of_their_own_on_the_run():
    def scribble(run):
        for name in ("validation", "summary", "device", "seed", "tally", "error", "record"):
            setattr(run, name, 123)

    assert_trees_equal(train(hooks=[scribble]), train())


def test_an_epoch_of_unknown_length_is_saved_as_finished(tmp_path):
    class Unsized:
        def __iter__(self):
            return iter(kit.batches(3))

    init, step = ps.make_step(kit.mlp(), kit.cross_entropy, optim.sgd())
    ps.fit(step, init(), Unsized(), epochs=2, run_dir=tmp_path, checkpoint_every=3, loggers=[])
    assert ps.load(tmp_path / "checkpoints" / "step-00000003", like=init()).epoch == 1
