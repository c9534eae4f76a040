import io
import itertools
import multiprocessing
import types

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kit
import purestep as ps
from kit import (
    assert_matches,
    assert_trees_equal,
    batch,
    batches,
    by_hand,
    cross_entropy,
    learned,
    mlp,
    run,
)
from purestep import optim
from purestep._loop import timing
from purestep.testing import assert_finite


def simple(model=None, **options):
    return ps.make_step(model or mlp(), kit.with_accuracy, optim.sgd(0.1), **options)


@pytest.fixture(scope="module")
def fitted():
    """Two epochs of a step that donates, with validation."""
    torch.manual_seed(0)
    init, step = simple()
    first, data, fast = init(), batches(3), kit.traced(step, donate=True)
    state, history = ps.fit(fast, first, data, epochs=2, val_data=data, loggers=[])
    return types.SimpleNamespace(
        init=init, step=step, fast=fast, first=first, data=data, state=state, history=history
    )


def test_fit_is_the_plain_loop(fitted):
    expected = run(fitted.fast, fitted.init(), fitted.data * 2)
    assert_trees_equal(learned(fitted.state), learned(expected))
    assert (int(fitted.state.step), int(fitted.state.epoch), len(fitted.history)) == (6, 2, 2)


def test_fit_spares_the_callers_state(fitted):
    assert_trees_equal(fitted.first, fitted.init())


def test_validation_evaluates_the_state_at_an_epochs_end(fitted):
    expected = ps.evaluate(fitted.step.evaluate, fitted.state, fitted.data)["loss"]
    assert fitted.history[1]["val/loss"] == pytest.approx(expected)


def test_the_history_holds_floats_for_metrics_and_timings(fitted):
    assert all(type(value) is float for epoch in fitted.history for value in epoch.values())
    timings = "samples_per_second", "data_time", "step_time", "peak_memory"
    for name in ("loss", "accuracy", "lr", "grad_norm", *timings):
        assert fitted.history[0][name] > 0, name


def test_ten_batches_with_accumulate_4_make_three_updates(wrap):
    model, data = mlp(), [batch(3 + seed % 2, seed) for seed in range(10)]
    init, step = simple(model, accumulate=4)
    state, history = ps.fit(wrap(step), init(), iter(data), epochs=1, loggers=[])
    windows = [kit.joined(data[at : at + 4]) for at in (0, 4, 8)]
    assert_matches(state, by_hand(model, cross_entropy, lambda p: torch.optim.SGD(p, 0.1), windows))
    assert (history[0]["updated"], int(state.step)) == (3, 10)


@pytest.mark.parametrize("make", [list, iter, lambda data: (one for one in data)])
def test_stopping_by_steps_keeps_the_window_pending_and_fit_goes_on(make):
    init, step = simple(accumulate=4)
    data = make(batches(10))
    state, history = ps.fit(step, init(), data, steps=6, loggers=[])
    assert float(state.pending.loss.weight) == 16 and len(history) == 1
    state, _ = ps.fit(step, state, data, epochs=1, loggers=[])
    assert_trees_equal(state, ps.fit(step, init(), batches(10), loggers=[])[0])


def test_steps_bound_an_endless_stream():
    init, step = simple()
    counter = itertools.count()
    state, _ = ps.fit(step, init(), (batch(seed=n) for n in counter), steps=7, loggers=[])
    assert int(state.step) == next(counter) == 7


def test_epoch_means_weigh_each_batch_by_its_real_size():
    init, step = ps.make_step(
        nn.Linear(1, 1), lambda m, x: x.mean() + 0 * m.bias.sum(), optim.sgd()
    )
    _, history = ps.fit(step, init(), [torch.ones(4), torch.tensor([3.0])], loggers=[])
    assert history[0]["loss"] == 1.4


def test_batches_move_to_the_states_device_recursively():
    seen = []

    def step(state, batch):
        seen.append(batch)
        return state.replace(step=state.step + 1), {}

    data = [{"a": [torch.ones(2), (torch.ones(2).numpy(), "name")], "b": None}]
    ps.fit(step, ps.TrainState({"w": torch.ones(1, device="meta")}), data, loggers=[])
    assert seen[0]["a"][0].is_meta and seen[0]["a"][1][0].is_meta and seen[0]["a"][1][1] == "name"


def test_nothing_is_read_between_log_points():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    init, step = simple(mlp(torch.float32), precision=ps.Precision(torch.float16))
    counts = []
    with Reads() as reads:
        ps.fit(
            step,
            init(),
            batches(25, dtype=torch.float32),
            log_every=10,
            hooks=[lambda run: counts.append(reads.count)],
        )
    assert [at + 1 for at, (a, b) in enumerate(itertools.pairwise(counts)) if a != b] == [10, 20]


def test_an_asynchronous_device_is_timed_by_its_own_events(monkeypatch):
    queue = types.SimpleNamespace(now=0.0, waits=0)

    class Event:
        def __init__(self, device, enable_timing):
            pass

        def record(self, stream):
            self.at = queue.now

        def elapsed_time(self, other):
            assert queue.waits
            return other.at - self.at

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: None)
    monkeypatch.setattr(
        torch.accelerator, "synchronize", lambda device: setattr(queue, "waits", queue.waits + 1)
    )
    stopwatch = timing.Stopwatch(torch.device("xpu"))
    for milliseconds in (100, 300):
        stopwatch.start(fetch_time=0.0)
        queue.now += milliseconds
        stopwatch.stop()
    assert float(stopwatch.read(2, 16)["step_time"][0]) == pytest.approx(0.2)
    assert queue.waits == 1


def test_the_first_bad_step_warns_and_stays_out_of_the_means():
    init, step = simple()
    data = batches(4)
    with pytest.warns(ps.PurestepWarning, match="not finite at step 1") as caught:
        _, history = ps.fit(
            step, init(), [data[0], *map(kit.poisoned, data[1:3]), data[3]], loggers=[]
        )
    clean = ps.fit(step, init(), [data[0], data[3]], loggers=[])[1]
    assert len(caught) == 1 and history[0]["skipped"] == 2
    assert [history[0][n] for n in ("loss", "accuracy", "grad_norm")] == [
        clean[0][n] for n in ("loss", "accuracy", "grad_norm")
    ]


@pytest.mark.filterwarnings("ignore:The loss or its gradient")
@pytest.mark.parametrize("precision", [None, ps.Precision(torch.float16, init_scale=1024)])
def test_endless_nan_raises_with_the_last_good_state_and_the_bad_batch_saved(tmp_path, precision):
    init, step = simple(mlp(torch.float32), precision=precision)
    good, fast = batches(3, dtype=torch.float32), kit.traced(step, donate=True)
    data = itertools.chain(good, itertools.repeat(kit.poisoned(good[0])))
    with pytest.raises(FloatingPointError, match="10 times in a row"):
        ps.fit(fast, init(), data, steps=10_000, run_dir=tmp_path)
    saved = ps.load(tmp_path, like=init())
    assert_finite(saved)
    assert_trees_equal(learned(saved), learned(run(fast, init(), good)))
    finding = ps.debug.explain(fast, *ps.debug.load(tmp_path, like=init()))
    assert (finding.stage, finding.name) == ("batch", "batch/0")


def test_overflows_that_the_scaler_corrects_are_no_cause_for_alarm():
    init, step = simple(
        mlp(torch.float32), precision=ps.Precision(torch.float16, init_scale=2.0**40)
    )
    _, history = ps.fit(step, init(), batches(40, dtype=torch.float32), loggers=[])
    assert 10 < history[0]["skipped"] < 40


@pytest.mark.parametrize("terminal", [False, True])
def test_a_bar_on_a_terminal_and_plain_lines_elsewhere(terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: terminal})()
    init, step = simple()
    ps.fit(step, init(), batches(4), loggers=[ps.loggers.Console(2, stream=stream)])
    text = stream.getvalue()
    assert ("\r" in text, "/4" in text, "epoch 0 batch 2 step 2:  loss" in text) == (
        terminal,
        terminal,
        not terminal,
    )
    assert "epoch 0 done, step 4:  loss" in text


def test_the_history_goes_through_a_pipe():
    init, step = simple()
    _, history = ps.fit(step, init(), batches(2), loggers=[])
    receiver, sender = multiprocessing.Pipe(duplex=False)
    sender.send(history)
    assert receiver.recv() == history


def test_a_run_by_steps_is_validated_at_its_end():
    init, step = simple()
    with pytest.warns(ps.PurestepWarning, match="acts when an epoch ends"):
        state, history = ps.fit(
            step,
            init(),
            itertools.cycle(batches(2)),
            steps=5,
            val_data=[batch()],
            hooks=[ps.hooks.EarlyStopping()],
        )
    assert history[-1]["val/loss"] == ps.evaluate(step.evaluate, state, [batch()])["loss"]
