"""Code that can tell a stand-in from its value, or that changes its closure, gets eager results."""

import collections
import functools
import math
import types

import numpy as np
import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import (
    assert_trees_close,
    assert_trees_equal,
    batches,
    cross_entropy,
    momentum_step,
    run,
    traced,
)
from purestep import optim


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * isinstance(grad.shape[0], int)


TELLS = {
    "isinstance": lambda x: x / (x.shape[0] if isinstance(x.shape[0], int) else 1),
    "only at a later size": lambda x: x * 2 if type(x.shape[0]) is int and x.shape[0] > 6 else x,
    "str": lambda x: x * len(str(x.shape[0])),
    "text at a later size": lambda x: x * {"7": 3}.get(f"{x.shape[0]}", 1),
    "a result": lambda x: (x + 1, isinstance(x.shape[0], int)),
    "hash": lambda x: x * {5: 2}.get(x.shape[0], 1),
}


@pytest.mark.parametrize("name", TELLS)
def test_code_that_tells_a_free_size_from_an_int(name):
    fast = traced(TELLS[name])
    for rows in (5, 7, 11):
        assert_trees_equal(fast(torch.ones(rows, 1)), TELLS[name](torch.ones(rows, 1)))


def test_a_backward_function_that_tells_them_apart(caplog):
    init, step = ps.make_step(nn.Linear(1, 1), lambda m, x: Scaling.apply(m(x)).sum(), optim.sgd())
    data = [torch.ones(5, 1), torch.ones(7, 1)]
    assert_trees_close(run(traced(step), init(), data), run(step, init(), data))
    assert (
        "test_stand_ins.py:" in caplog.text and "tells a dynamic size from its value" in caplog.text
    )


def test_a_test_of_another_values_type_leaves_the_size_free():
    def pooled(x, side=2):
        sides = (side, side) if isinstance(side, int) else side
        return x.sum(0) * sides[0] / x.shape[0]

    fast = traced(pooled)
    assert [fast(torch.ones(rows)).item() for rows in (5, 7)] == [2, 2]
    assert fast.compilations == 1


def counting_in_a_list():
    calls = [0]

    def gain(loss):
        calls[0] += 1
        return loss * calls[0]

    return gain, lambda: calls


def counting_for_later():
    calls = 0

    def gain(loss):
        nonlocal calls
        calls += 1
        return loss * (2 if calls > 3 else 1)

    return gain, lambda: calls


def counting_on_a_class():
    class Counter:
        calls = 0

    def gain(loss):
        Counter.calls += 1
        return loss * Counter.calls

    return gain, lambda: Counter.calls


def counting_in_a_new_attribute():
    seen = types.SimpleNamespace()

    def gain(loss):
        seen.calls = getattr(seen, "calls", 0) + 1
        return loss * seen.calls

    return gain, lambda: vars(seen)


def appending():
    losses = []

    def gain(loss):
        losses.append(loss.detach())
        return loss

    return gain, lambda: losses


def keeping_the_last_few():
    losses = collections.deque([torch.zeros(()).double()] * 2, maxlen=2)

    def gain(loss):
        losses.append(loss.detach())
        return loss

    return gain, lambda: list(losses)


def averaging():
    running = {"mean": torch.ones(()).double()}

    def gain(loss):
        running["mean"] = 0.5 * running["mean"] + 0.5 * loss.detach()
        return loss / running["mean"]

    return gain, lambda: running


def noting_the_first():
    first = {}

    def gain(loss):
        return loss / first.setdefault("loss", loss.detach())

    return gain, lambda: first


def acting_once():
    done = set()

    def gain(loss):
        is_first = not done
        done.add("once")
        return loss * (5 if is_first else 1)

    return gain, lambda: list(done)


def drawing():
    generator, gains = np.random.default_rng(0), iter([1, 2, 3, 4, 5, 6])
    return lambda loss: loss * generator.random() * next(gains), lambda: list(gains)


def storing_the_latest():
    latest = {}

    def gain(loss):
        latest["loss"] = loss.detach()
        return loss * latest["loss"]

    return gain, lambda: latest


def collecting_anew():
    parts = []

    def gain(loss):
        parts.clear()
        parts.extend([loss.detach(), loss.detach() * 2])
        return loss * sum(parts)

    return gain, lambda: parts


def filling_a_cache_of_numbers():
    cache = {}
    return lambda loss: loss * cache.setdefault("gain", math.e), lambda: cache


def switching_a_teacher():
    teacher = nn.Dropout(0.5)
    return lambda loss: teacher.eval()(loss), lambda: teacher.training


def compare(make, wrap):
    """A run with one closure must equal an uncompiled run with another, as must the closures."""
    model, ends = kit.mlp(), []
    for way in (wrap, lambda step: step):
        gain, seen = make()
        init, step = momentum_step(lambda m, b: gain(cross_entropy(m, b)), model)  # noqa: B023
        ends.append((run(way(step), init(), batches(5)), seen()))
    assert_trees_close(*ends)


@pytest.mark.parametrize(
    "make",
    [
        *(counting_in_a_list, counting_for_later, counting_on_a_class, counting_in_a_new_attribute),
        *(appending, keeping_the_last_few, averaging, noting_the_first, acting_once, drawing),
    ],
)
def test_a_closure_that_carries_values_runs_uncompiled(make):
    with pytest.warns(ps.PurestepWarning, match="it (changes|draws from)") as caught:
        compare(make, functools.partial(ps.jit, backend="eager", donate=True))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "make", [storing_the_latest, collecting_anew, filling_a_cache_of_numbers, switching_a_teacher]
)
def test_a_closure_that_only_holds_values_is_compiled_and_filled(make):
    compare(make, functools.partial(traced, donate=True))


def test_activations_that_a_hook_keeps_are_those_of_the_latest_call():
    model, kept = kit.mlp(), {}
    model[1].register_forward_hook(lambda module, inputs, output: kept.update(hidden=output))
    init, step = momentum_step(lambda m, b: cross_entropy(m, b) + kept["hidden"].mean(), model)
    fast, data = traced(step), [kit.batch(rows) for rows in (5, 7, 6)]
    found = run(fast, init(), data), kept["hidden"]
    assert_trees_close(found, (run(step, init(), data), kept["hidden"].detach()))
    assert fast.compilations == 1


def test_a_failed_trace_leaves_no_tensor_without_data_in_a_cache():
    mask, cache = functools.lru_cache(lambda size: torch.ones(size).cumsum(0)), {}

    def function(x):
        if "bias" not in cache:
            cache["bias"] = x.new_ones(2)
        return (x * mask(2) + cache["bias"]) * float(x.sum())

    with pytest.warns(ps.PurestepWarning, match="reads a tensor's value"):
        assert ps.jit(function, backend="eager")(torch.ones(2)).tolist() == [4, 6]


@pytest.mark.slow
def test_a_function_under_torch_compile_still_compiles_after_a_trace():
    graphs = []
    inner = torch.compile(lambda x: x.sin(), backend=lambda g, _: (graphs.append(g), g.forward)[1])
    x = torch.ones(2)
    assert_trees_equal(traced(lambda x: inner(x) + 1)(x), inner(x) + 1)
    assert len(graphs) == 1


def test_the_length_of_a_data_set_is_watched_and_not_its_rows(capsys):
    rows = [{"text": str(number)} for number in range(100)]

    def function(x):
        print("traced")
        return x * len(rows)

    fast = traced(function)
    fast(torch.ones(1))
    rows[3]["text"] = "another"
    assert fast(torch.ones(1)).item() == 100 and capsys.readouterr().out.count("traced") == 1
    rows.pop()
    assert fast(torch.ones(1)).item() == 99


def test_a_data_set_that_is_measured_and_then_read_is_watched_whole():
    rows = list(range(100))

    def function(x):
        x = x * len(rows)
        return x + rows[3]

    fast = traced(function)
    fast(torch.ones(1))
    rows[3] = 50
    assert fast(torch.ones(1)).item() == 150


def warm_then_cosine(t):
    return 0.1 * (t + 1) / 3 if t < 3 else 0.05 * (1 + math.cos(math.pi * (t - 3) / 5))


@pytest.mark.parametrize(
    "rate",
    [
        lambda t: {0: 0.1, 2: 0.2}.get(t, 0.01),
        lambda t: 0.1 if t + 1 in {1, 3} else 0.01,
        lambda t: 0.1 / (1 + round(t / 2)),
        lambda t: [0.1, 0.01][t // 2],
    ],
)
@pytest.mark.parametrize("around", [lambda rate: rate, lambda r: optim.schedules.every(r, 1)])
def test_a_schedule_may_use_its_count_as_a_number(rate, around, wrap):
    init, step = ps.make_step(kit.mlp(), cross_entropy, optim.sgd(around(rate)))
    state, step = init(), wrap(step)
    for count, batch in enumerate(batches(4)):
        state, metrics = step(state, batch)
        assert float(metrics["lr"]) == rate(count)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_schedule_with_if_and_math_is_compiled_once(backend):
    def with_schedule(params):
        optimizer = torch.optim.SGD(params, 1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_then_cosine)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    model, data = kit.mlp(), batches(7)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(warm_then_cosine))
    fast = traced(step, donate=True, backend=backend)
    state = run(fast, init(), [*data[:2], kit.poisoned(data[0]), *data[2:]])  # one is skipped
    kit.assert_matches(state, kit.by_hand(model, cross_entropy, with_schedule, data))
    assert fast.compilations == 1


def test_so_is_one_by_epoch_one_inside_another_and_one_for_the_average():
    rate = optim.schedules.warmup(lambda t: [0.3, 0.2, 0.1][min(int(t), 2)], steps=2)
    momentum = optim.schedules.by_epoch(lambda epoch: 0.5 if epoch < 1 else 0.9)
    optimizer = optim.sgd(rate, momentum)
    init, step = ps.make_step(kit.mlp(), cross_entropy, optimizer, ema=lambda t: min(0.9, t / 4))
    ends = [ps.fit(x, init(), batches(3), epochs=2, loggers=[])[0] for x in (traced(step), step)]
    assert_trees_close(*ends)
