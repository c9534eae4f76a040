"""Tests of a tensor's value that a graph takes as passed, and verifies on each call."""

import pytest
import torch
import torch.nn.functional as F

import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    by_hand,
    cross_entropy,
    mlp,
    momentum_step,
    poisoned,
    run,
    traced,
)
from purestep import _torch


def raises_if(x):
    if x.max() > 50:
        raise ValueError(f"too large: {x.max()}")


def raises_unless(x):
    if not (x < 50).all():
        message = "too large"
        raise ValueError(message)


def raises_on_either(x):
    if (x < -50).any() or (x > 50).any().item():
        raise ValueError("too large")


def raises_last(x):
    if bool(x.max() < 50):
        return
    raise ValueError("too large")


def changes_the_flag_afterwards(x):
    if is_large := x.max() > 50:
        raise ValueError("too large")
    is_large.fill_(False)


_plain = {}  # pytest rewrites the asserts of this file
exec("def asserts(x): assert x.min() > -50 and x.max() < 50, 'too large'", _plain)
CHECKS = {
    **{f.__name__: f for f in (raises_if, raises_unless, raises_on_either, raises_last)},
    "changed flag": changes_the_flag_afterwards,
    "assert": _plain["asserts"],
    "torch's assert": lambda x: torch._assert(x.max() < 50, "too large"),
    "torch's check": lambda x: torch._check_tensor_all(x < 50, lambda: "too large"),
    "inside a loss of torch's": lambda x: F.gaussian_nll_loss(x, x, 50 - x),
}


def checking(check):
    def loss_fn(model, batch):
        check(batch[0])
        return cross_entropy(model, batch)

    return loss_fn


def sgd(params):
    return torch.optim.SGD(params, 0.1, 0.9)


def far_in(check):
    """As a check of a deep layer's output is."""

    def late(x):
        for _ in range(15):
            x = x + 0.001
        check(x)

    return late


def check_the_error_and_the_state(check, **options):
    model, bad = mlp(), poisoned(batch(), 99.0)
    init, step = momentum_step(checking(check), model)
    fast, (first, second) = traced(step, **options), batches(2)
    state, _ = fast(init(), first)
    before = state.clone()
    with pytest.raises((ValueError, AssertionError, RuntimeError)) as eager:
        check(bad[0])
    with pytest.raises(eager.type) as compiled:
        fast(state, bad)
    assert str(compiled.value) == str(eager.value)
    assert_trees_equal(state, before)
    assert_matches(fast(state, second)[0], by_hand(model, cross_entropy, sgd, [first, second]))
    assert fast.compilations == 1


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_traces_and_raises_its_own_error_and_spares_a_donated_state(name):
    check_the_error_and_the_state(CHECKS[name], donate=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"donate": True},
        {"donate": True, "backend": lambda graph, inputs: graph.forward},
        pytest.param({"donate": True, "backend": "inductor"}, marks=pytest.mark.slow),
    ],
    ids=["not donated", "in regions", "whole", "inductor"],
)
def test_a_late_check_holds_however_the_step_is_compiled(options):
    check_the_error_and_the_state(far_in(raises_if), **options)


@pytest.mark.parametrize("when", [lambda check: check, far_in], ids=["early", "late"])
def test_a_check_speaks_before_the_operator_that_it_guards(when):
    def loss_fn(model, batch):
        when(raises_if)(batch[1])
        return cross_entropy(model, batch)

    init, step = momentum_step(loss_fn)
    fast, state = traced(step, donate=True), init()
    with pytest.raises(ValueError, match="too large"):
        fast(state, (batch()[0], batch()[1] + 99))
    assert_trees_equal(state, init())


def test_a_check_sees_what_was_written_before_it_at_any_size():
    def shifted(x):
        x = x.clone()
        x[0] -= 90
        raises_if(x)
        raises_if(x.new_ones(x.shape[0]).sum())
        return x

    fast = traced(shifted)
    assert [float(fast(torch.eye(size)[0] * 99)[0]) for size in (5, 7)] == [9, 9]
    with pytest.raises(ValueError, match="too large: 55"):
        fast(torch.ones(55))
    assert fast.compilations == 1


def caught(model, batch):
    try:
        raises_if(batch[0])
    except ValueError:
        return cross_entropy(model, (batch[0].clamp(max=1), batch[1]))
    return cross_entropy(model, batch)


def mending(is_broken):
    def loss_fn(model, batch):
        x = batch[0]
        if is_broken(x):
            x = x.nan_to_num(0, 1)
        return cross_entropy(model, (x, batch[1]))

    return loss_fn


def counting(model, batch):
    counts = torch.bincount(batch[0].abs().flatten().long(), minlength=8)
    return cross_entropy(model, batch) * counts.double().std()


def labelled_only(model, batch):
    kept = (batch[1] >= 0).nonzero()[:, 0]
    return cross_entropy(model, (batch[0][kept], batch[1][kept]))


SURPRISES = {
    "caught": (caught, poisoned(batch(), 99.0)),
    "isnan": (mending(lambda x: x.isnan().any()), poisoned(batch())),
    "isinf": (mending(lambda x: x.sum().isinf()), poisoned(batch(), torch.inf)),
    "isfinite": (mending(lambda x: not torch.isfinite(x).all()), poisoned(batch())),
    "bincount": (counting, poisoned(batch(), 20.0)),
    "negative label": (labelled_only, (batch()[0], torch.tensor([0, 1, -1, 2] * 2))),
}


@pytest.mark.parametrize("name", SURPRISES)
def test_a_call_that_goes_the_other_way_runs_eagerly_after_one_warning(name):
    (loss_fn, odd), model = SURPRISES[name], mlp()
    init, step = momentum_step(loss_fn, model)
    fast, usual = ps.jit(step, backend="eager", donate=True), batches(2)
    state = run(fast, init(), usual)
    with pytest.warns(ps.PurestepWarning, match=r"some calls, .*test_data_checks.py:\d+") as said:
        state = run(fast, state, [odd, *usual, odd])
    assert len(said) == 1 and fast.compilations == 1
    assert_matches(state, by_hand(model, loss_fn, sgd, [*usual, odd] * 2))
    with pytest.raises(ps.TraceError, match="for some calls"):
        traced(step)(init(), odd)


@pytest.mark.parametrize("weights", [None, torch.float32, torch.float64, torch.int64])
def test_bincount_has_torchs_values_and_dtype(weights):
    def count(values, weights):
        return torch.bincount(values, weights, minlength=5)

    given = torch.tensor([0, 3, 3, 1], dtype=torch.int32), weights and torch.arange(4).to(weights)
    assert_trees_equal(traced(count)(*given), count(*given))


def test_a_branch_that_may_not_raise_is_no_check():
    def sometimes(x):
        if x.sum() > 0:
            if x.ndim == 5:
                raise ValueError("too many axes")
            return x
        return -x

    with pytest.raises(ps.TraceError, match="reads a tensor's value on the host"):
        traced(sometimes)(torch.ones(8))


def test_a_check_in_evaluation_raises_too():
    init, step = momentum_step(checking(raises_if))
    fast, state = traced(step), init()
    assert_trees_close(fast.evaluate(state, batch()), step.evaluate(state, batch()))
    with pytest.raises(ValueError, match="too large: 99"):
        fast.evaluate(state, poisoned(batch(), 99.0))


def test_a_check_is_refused_in_a_graph_that_other_ranks_take_part_in():
    def shared(x):
        raises_if(x)
        return _torch.wait(_torch.start_sum(x))

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with pytest.raises(ps.TraceError, match=r"test_data_checks.py.*one rank cannot"):
            traced(shared)(torch.ones(8))
    finally:
        torch.distributed.destroy_process_group()
