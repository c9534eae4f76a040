"""16 bits, the loss scale, and overflow."""

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    cross_entropy,
    learned,
    mlp,
    noisy_mlp,
    run,
)
from purestep import optim

F32 = torch.float32


def half_step(model, **precision):
    optimizer = optim.chain(
        optim.clip_by_global_norm(0.5), optim.adamw(optim.schedules.linear(0.1, steps=10))
    )
    return ps.make_step(
        model, cross_entropy, optimizer, precision=ps.Precision(torch.float16, **precision), ema=0.9
    )


def test_overflow_leaves_schedule_moments_average_and_statistics(wrap):
    init, step = half_step(noisy_mlp(), init_scale=256)
    step, good = wrap(step), batch(dtype=F32)
    state, _ = step(init(), good)
    after, metrics = step(state, kit.poisoned(good, 1e30))  # beyond float16, in the forward pass
    assert_trees_equal(learned(after), learned(state))
    assert (float(metrics["skipped"]), float(metrics["loss_scale"]), float(after.scaler.scale)) == (
        1,
        256,
        128,
    )
    assert float(step(after, good)[1]["lr"]) == pytest.approx(0.09)


def test_statistics_that_overflow_under_a_finite_loss_roll_back(wrap):
    init, step = ps.make_step(
        nn.BatchNorm1d(4), lambda m, x: m(x).nan_to_num().mean() * 0 + m.bias.sum(), optim.sgd()
    )
    state, metrics = wrap(step)(init(), batch(dtype=F32)[0] * 1e25)
    assert metrics["skipped"]
    assert_trees_equal(learned(state), learned(init()))


def test_float16_matches_a_loop_with_gradscaler():
    model, data = mlp(F32), batches(12, dtype=F32)
    options = {"init_scale": 2.0**21, "growth_interval": 2}
    optimizer = optim.chain(optim.clip_by_global_norm(0.1), optim.sgd(0.5, 0.9))
    init, step = ps.make_step(
        model, cross_entropy, optimizer, precision=ps.Precision(torch.float16, **options)
    )
    state, scales = init(), []
    reference, scaler = (
        torch.optim.SGD(model.parameters(), 0.5, 0.9),
        torch.amp.GradScaler("cpu", **options),
    )
    for one in data:
        state, _ = step(state, one)
        reference.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(model, one)
        scaler.scale(loss).backward()
        scaler.unscale_(reference)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(reference)
        scaler.update()
        scales.append(scaler.get_scale())
        assert float(state.scaler.scale) == scales[-1]
    assert scales != sorted(scales) and scales != sorted(scales, reverse=True)
    assert_matches(state, model, atol=1e-4)


@pytest.mark.parametrize("finite", [True, False])
def test_the_scale_stays_finite_and_positive(finite):
    precision = ps.Precision(torch.float16, growth_interval=1)
    scaler = precision.init("cpu")
    for _ in range(500):
        scaler = precision.update(scaler, torch.tensor(finite))
    assert float(scaler.scale) == (2.0**127 if finite else 2.0**-14)


@pytest.mark.parametrize("scale", [1, 65536])
def test_clipping_sees_the_unscaled_gradient(scale, wrap):
    model = nn.Linear(2, 1, bias=False)
    precision = ps.Precision(torch.float32, scaled=True, init_scale=scale)
    optimizer = optim.chain(optim.clip_by_global_norm(0.5), optim.sgd(1.0))
    init, step = ps.make_step(model, lambda m, x: m(x).sum(), optimizer, precision=precision)
    state, metrics = wrap(step)(init(), torch.tensor([[0.6, 0.8]]))
    assert float(metrics["grad_norm"]) == pytest.approx(1)
    assert_trees_close(model.weight - state.params["weight"], torch.tensor([[0.3, 0.4]]))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("donate", [None, True])
def test_the_float16_step_reads_nothing_on_the_host(accumulate, donate):
    """A meta tensor has no value, so any read of one raises."""
    init, step = half_step(noisy_mlp().to("meta"))[1].accumulating(accumulate)
    step = kit.traced(step, donate=True) if donate else step
    state = run(step, init(), [tuple(t.to("meta") for t in batch(dtype=F32))] * 3)
    assert int(state.step) == 3
    with pytest.raises(RuntimeError, match="meta"):
        float(state.scaler.scale)


def test_a_bfloat16_module_tracks_a_float32_run():
    def train(dtype):
        model = nn.Linear(2, 1, bias=False).to(dtype)
        nn.init.ones_(model.weight)
        init, step = ps.make_step(model, lambda m, x: m(x).sum(), optim.sgd(1e-4), ema=0.99)
        state = run(step, init(), [torch.ones(1, 2, dtype=dtype)] * 1000)
        assert ps.to_module(model, state).weight.dtype is dtype
        return state.params, state.ema

    params, ema = train(torch.bfloat16)
    assert_trees_close((params, ema), train(F32))
    assert_trees_close(params["weight"], torch.full((1, 2), 0.9))
