"""Donation destroys nothing but the state that was given, and Ctrl-C not even that."""

import _thread
import copy
import itertools
import signal
import sys

import pytest
import torch
from torch import nn

from kit import (
    assert_trees_close,
    assert_trees_equal,
    batch,
    cross_entropy,
    momentum_step,
    noisy_mlp,
    run,
    traced,
)

ALIASES = {
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "view": lambda x: x[:],
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "dlpack": torch.from_dlpack,
    "parameter": nn.Parameter,
}


@pytest.fixture(scope="module")
def increment():
    return traced(lambda x: x + 1, donate=True)


@pytest.mark.parametrize("name", ALIASES)
def test_memory_that_is_borrowed_is_not_overwritten(name, increment):
    owner = torch.zeros(4)
    with torch.no_grad():
        assert increment(increment(ALIASES[name](owner))).tolist() == [2] * 4
    assert owner.tolist() == [0] * 4


@pytest.mark.parametrize("alias", [torch.detach, torch.Tensor.numpy, lambda x: x[:], nn.Parameter])
def test_memory_that_is_lent_out_is_not_overwritten(alias, increment):
    given = torch.zeros(4)
    kept = alias(given)
    assert increment(given).tolist() == [1] * 4
    assert kept.tolist() == [0] * 4


def test_memory_that_other_processes_may_map_is_not_overwritten(increment):
    given = torch.zeros(4).share_memory_()
    assert increment(given).data_ptr() != given.data_ptr()


def test_a_state_made_of_the_modules_own_tensors_leaves_the_module_alone():
    model, data = noisy_mlp(torch.float64), [batch()] * 2
    before = copy.deepcopy(model.state_dict())
    init, step = momentum_step(model=model)
    fast, state = traced(step, donate=True), init()
    params = {name: model.state_dict()[name] for name in state.params}
    state = run(fast, state.replace(params=params, buffers=dict(model.named_buffers())), data)
    assert_trees_equal(model.state_dict(), before)
    assert_trees_equal(state, run(fast, init(), data))


def test_a_tensor_that_the_loss_closes_over_is_not_overwritten():
    def loss_fn(model, batch):
        return cross_entropy(model, batch) + (model[0].weight - anchor).square().sum()

    init, step = momentum_step(loss_fn)
    state, data = init(), [batch()] * 3
    anchor = state.params["0.weight"]
    expected = run(step, state.clone(), data)
    assert_trees_close(run(traced(step, donate=True), state, data), expected)


def test_memory_is_reused_although_spent_tensors_are_kept():
    init, step = momentum_step()
    fast, state, spent, addresses = traced(step, donate=True), init(), [], set()
    for _ in range(4):
        spent.append(state.replace(epoch=1))
        addresses.add(state.params["0.weight"].data_ptr())
        state, _ = fast(state, batch())
    assert len(addresses) == 1


def interrupt_at(count):
    """A profiler that calls the signal's handler: as a function begins, or as one of C's ends."""
    events = itertools.count()

    def profiler(frame, event, _):
        is_outside = frame.f_code.co_name in ("_on_drop", "interrupted")
        if event in ("call", "c_return") and not is_outside and next(events) == count:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    return profiler


def interrupted(fast, state, one, count):
    sys.setprofile(interrupt_at(count))
    try:
        state, _ = fast(state, one)
    except KeyboardInterrupt:
        return state, True
    finally:
        sys.setprofile(None)
    return state, False


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_ctrl_c_at_any_point_leaves_the_old_state_or_the_new(backend):
    init, step = momentum_step(model=nn.Linear(4, 3).double())
    fast, one = traced(step, donate=True, backend=backend), batch()
    old, new = (run(fast, init(), [one] * count) for count in (1, 2))
    steps = set()
    for count in itertools.count():
        state = run(fast, init(), [one])
        if count % 2:
            state.params  # noqa: B018  # as a loop that looks at its state does
        state, was_interrupted = interrupted(fast, state, one, count)
        if not was_interrupted:
            break
        steps.add(int(state.step))
        assert_trees_equal(state, new if int(state.step) == 2 else old)
        fast(state, one)
    assert steps == {1, 2}
    assert torch.is_grad_enabled()


def test_ctrl_c_as_the_call_returns_leaves_the_new_state():
    def tripwire():
        """Freed as the call ends, it sends a signal that no Python code sees before the caller."""
        inputs, labels = batch()
        inputs.wire = type("Wire", (), {"__del__": staticmethod(_thread.interrupt_main)})()
        return inputs, labels

    init, step = momentum_step()
    fast, one = traced(step, donate=True), batch()
    state = run(fast, init(), [one])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            state, _ = fast(state, tripwire())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_trees_equal(state, run(fast, init(), [one] * 2))


def test_ctrl_c_in_the_update_of_a_graph_in_regions_leaves_the_new_state():
    armed = []

    @torch.library.custom_op("tests::interrupting", mutates_args=())
    def interrupting(x: torch.Tensor) -> torch.Tensor:
        if armed:
            signal.raise_signal(armed.pop())
        return x.clone()

    interrupting.register_fake(torch.empty_like)
    init, step = momentum_step(after_update=lambda p: p | {"2.bias": interrupting(p["2.bias"])})
    fast, one = traced(step, donate=True, memory_budget=1.0), batch()
    state = run(fast, init(), [one])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        armed.append(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            state, _ = fast(state, one)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_trees_equal(state, run(fast, init(), [one] * 2))
