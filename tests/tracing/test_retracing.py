"""The rare second trace, which catches what no guard can watch."""

import functools
import gc
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import purestep as ps
from kit import assert_trees_equal, batches, cross_entropy, momentum_step, noisy_mlp, run, traced
from purestep._jit import retrace

X = torch.ones(2)


@pytest.fixture
def always(monkeypatch):
    """Every call traces again."""
    monkeypatch.setattr(retrace, "FIRST_CALL", 0)
    monkeypatch.setattr(retrace.Pace, "is_due", lambda self, seconds: True)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, gain: x * gain,
        lambda x, gain: x * torch.tensor([gain, gain]),
        lambda x, gain: (x * 2, gain),
        lambda x, gain: x.clone().mul_(gain),
        lambda x, gain: x * 2 if x.shape[0] > gain else x,
    ],
)
def test_a_value_that_no_guard_sees_is_refused(use, tmp_path, monkeypatch):
    monkeypatch.setattr(retrace, "RUNNING_PER_TRACING", 0)
    (file := tmp_path / "gain").write_text("1")
    fast = ps.jit(lambda x: use(x, float(file.read_text())), backend="eager")
    fast(X)
    file.write_text("3")
    with pytest.raises(ps.TraceError, match="no longer gives the graph"):
        for _ in range(40):
            fast(X)
    assert_trees_equal(fast(X), use(X, 3.0))
    assert fast.compilations == 2


def test_a_strict_function_raises_and_spares_the_state(always, tmp_path):
    (file := tmp_path / "start").write_text("5")

    def loss_fn(model, batch, context):
        return cross_entropy(model, batch) * (2 if context.step >= int(file.read_text()) else 1)

    init, step = momentum_step(loss_fn)
    fast, data = traced(step, donate=True), batches(1)
    state = run(fast, init(), data)
    file.write_text("4")  # so far the same branch, but not for ever
    with pytest.raises(ps.TraceError, match="no longer gives the graph"):
        fast(state, data[0])
    assert int(state.step) == 1


def test_tracing_again_changes_nothing(monkeypatch):
    monkeypatch.setattr(retrace, "FIRST_CALL", 3)

    def loss_fn(model, batch):
        warnings.warn("a user's own", stacklevel=1)
        inputs = batch[0] + 0 * model[0].weight.sum()
        return cross_entropy(lambda _: checkpoint(model, inputs, use_reentrant=True), batch)

    init, step = momentum_step(loss_fn, noisy_mlp())
    fast, data = traced(step, donate=True), [batches(1, n, torch.float32)[0] for n in (5, 7)]
    with pytest.warns(UserWarning, match="own"):
        expected = run(fast, init(), data)
    monkeypatch.setattr(retrace.Pace, "is_due", lambda self, seconds: True)
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        assert_trees_equal(run(fast, init(), data), expected)
    after = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
    assert (after, caught, fast.compilations) == (before, [], 1)


def test_a_cache_of_tensors_is_no_cause_for_alarm(always):
    mask, cache = functools.cache(lambda size: torch.ones(size).cumsum(0)), {}

    def function(x):
        if "bias" not in cache:
            cache["bias"] = torch.ones(2) * 2
        return x * mask(2) + cache["bias"]

    fast = traced(function)
    assert [fast(X).tolist() for _ in range(3)] == [[3, 4]] * 3


def test_traces_take_a_small_and_shrinking_share_of_the_time(monkeypatch):
    pace, now, due = retrace.Pace(), [0.0], []
    monkeypatch.setattr(retrace.time, "perf_counter", lambda: now[0])
    for call in range(1, 100_000):
        now[0] += 0.01
        pace.calls = call
        due += [call] * (call >= pace.next and pace.is_due(1.0))
    assert 4000 <= due[0] < 6100
    assert 5 <= len(due) <= 9
    assert len({call % 4 for call in due}) > 1


@pytest.mark.parametrize("function", [lambda x: x * float(x.sum()), lambda x: x * 2])
@pytest.mark.filterwarnings("ignore:ps.jit cannot compile")
def test_a_compiled_function_keeps_no_argument_alive(function):
    fast, x = ps.jit(function, backend="eager"), torch.ones(3)
    held = weakref.ref(x)
    fast(x)
    del x
    gc.collect()
    assert held() is None


def test_a_strict_failure_still_shows_where_it_was():
    def unlucky(x):
        return x.no_such_method()

    with pytest.raises(ps.TraceError) as caught:
        traced(
            lambda x: unlucky(x) if x.device.type == "cpu" and type(x) is not torch.Tensor else x
        )(X)
    assert "in unlucky" in "".join(caught.value.__cause__.__cause__.__notes__)
