"""The moving average."""

import pytest
import torch

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, batches, cross_entropy, mlp, noisy_mlp, run
from purestep import optim

F32 = torch.float32


def test_ema_matches_a_hand_written_average(wrap):
    init, step = ps.make_step(
        noisy_mlp(), cross_entropy, optim.sgd(0.1), accumulate=2, ema=ps.EMA(0.75, every=2)
    )
    state, step = init(), wrap(step)
    expected = {**state.params, **state.buffers}
    for call, one in enumerate(batches(9, dtype=F32)):
        state, _ = step(state, one)
        for name, value in {**state.params, **state.buffers}.items() if call % 4 == 3 else ():
            expected[name] = (
                0.75 * expected[name] + 0.25 * value if value.is_floating_point() else value
            )
    assert_trees_close(dict(state.ema), expected)


def test_ema_of_decay_0_is_the_live_model():
    model, data = noisy_mlp(), batches(3, dtype=F32)
    init, step = ps.make_step(model, kit.with_accuracy, optim.sgd(0.1), ema=0.0)
    state = run(step, init(), data)
    averaged = ps.make_eval(model, kit.with_accuracy, ema=True)
    assert ps.evaluate(averaged, state, data) == ps.evaluate(step.evaluate, state, data)
    assert int(state.ema["1.num_batches_tracked"]) == 3
    assert_trees_equal(
        ps.to_module(model, state, ema=True).state_dict(), ps.to_module(model, state).state_dict()
    )


def test_evaluation_and_export_use_the_average():
    model, data = mlp(), batches(3)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.5), ema=1.0)
    state = run(step, init(), data)
    assert_trees_equal(ps.to_module(model, state, ema=True).state_dict(), model.state_dict())
    loss = ps.evaluate(ps.make_eval(model, cross_entropy, ema=True), state, data)["loss"]
    assert loss == pytest.approx(cross_entropy(model, kit.joined(data)).item())


@pytest.mark.parametrize("gpu", [False, True])
def test_the_decay_follows_a_schedule_that_skipped_steps_leave_alone(wrap, gpu, as_on_a_gpu):
    if gpu:
        as_on_a_gpu()
    decay = optim.schedules.linear(0.0, 0.9, steps=4)
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(0.1), ema=decay)
    state, step = init(), wrap(step)
    expected = dict(state.params)
    for count, one in enumerate(batches(6)):
        state, _ = step(step(state, kit.poisoned(one))[0], one)
        kept = 0.9 * min(count / 4, 1)
        expected = {n: kept * expected[n] + (1 - kept) * x for n, x in state.params.items()}
    assert_trees_close(dict(ps.to_module(mlp(), state, ema=True).state_dict()), expected)
    assert getattr(step, "compilations", 1) == 1


def test_a_decay_that_cannot_work_is_refused():
    with pytest.raises(ValueError, match="The first decay of ema must be in"):
        ps.EMA(lambda count: count + 2)
    with pytest.raises(TypeError, match="cannot follow by_epoch or plateau"):
        ps.EMA(optim.schedules.by_epoch(optim.schedules.constant(0.5)))
    state = ps.make_step(mlp(), cross_entropy, optim.sgd(), ema=0.5)[0]()
    _, step = ps.make_step(mlp(), cross_entropy, optim.sgd(), ema=lambda count: 0.5)
    with pytest.raises(ValueError, match="no count for its decay"):
        step(state, kit.batch())
