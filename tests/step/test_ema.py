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
