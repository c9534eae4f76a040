import copy
import dataclasses
import gc
import math
import pickle
import threading

import optree
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree

import kit
import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    by_hand,
    cross_entropy,
    learned,
    mlp,
    noisy_mlp,
    run,
)
from purestep import optim
from purestep.testing import assert_finite

F32 = torch.float32


def test_the_state_is_a_frozen_pytree_that_pickles_and_moves():
    init, step = ps.make_step(noisy_mlp(), cross_entropy, optim.adam(), accumulate=2, ema=0.9)
    state = run(kit.traced(step), init(seed=5), [batch(dtype=F32)])
    assert_trees_equal(pickle.loads(pickle.dumps(state)), state)
    for library in (optree, _pytree):
        assert_trees_equal(library.tree_map(torch.clone, state), state)
        assert len(library.tree_leaves(state)) > 30
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.step = 3
    with pytest.raises(TypeError):
        state.params["0.weight"] = None
    moved = state.to("meta")
    assert moved.params["0.weight"].is_meta and moved.pending.spoiled.is_meta
    assert (int(moved.step), int(moved.seed)) == (1, 5)
    assert len(repr(state)) < 120


def test_init_copies_the_current_weights():
    model = mlp()
    init, _ = ps.make_step(model, cross_entropy, optim.sgd())
    nn.init.ones_(model[0].weight)
    state = init()
    nn.init.zeros_(model[0].weight)
    assert state.params["0.weight"].eq(1).all()


def token_loss(model, batch):
    total = F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
    return ps.Mean(total, (batch[1] != -100).sum())


def masked(keep, seed):
    inputs, labels = batch(64, seed)
    return inputs, labels.masked_fill(torch.arange(64) >= keep, -100)


def test_micro_batches_of_3_and_40_tokens_give_the_joined_update(wrap):
    model, parts = mlp(), [masked(3, 0), masked(40, 1)]
    init, step = ps.make_step(model, token_loss, optim.sgd(0.5), accumulate=2)
    expected = by_hand(model, cross_entropy, lambda p: torch.optim.SGD(p, 0.5), [kit.joined(parts)])
    assert_matches(run(wrap(step), init(), parts), expected)


def test_a_masked_micro_batch_adds_nothing_and_an_empty_window_is_skipped(wrap):
    model, empty, full = mlp(), masked(0, 0), masked(9, 1)
    init, step = ps.make_step(model, token_loss, optim.adamw(0.1), accumulate=2)
    data = [empty, full, empty, empty, full, empty]
    state, history = ps.fit(wrap(step), init(), data, loggers=[])
    assert_matches(
        state, by_hand(model, cross_entropy, lambda p: torch.optim.AdamW(p, 0.1), [full] * 2)
    )
    assert (history[0]["skipped"], history[0]["nonfinite"], history[0]["updated"]) == (1, 0, 2)
    assert_finite((state, history))
    assert math.isnan(float(step(init(), empty)[1]["loss"]))  # not a loss of 0


def test_updates_fall_on_every_fourth_call():
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(0.1), accumulate=4)
    state, moved = init(), []
    for call, one in enumerate(batches(10, 32)):
        new, _ = step(state, one)
        moved += [call] * (not torch.equal(new.params["0.bias"], state.params["0.bias"]))
        state = new
    assert (moved, int(state.samples)) == ([3, 7], 320)


def test_a_bad_micro_batch_loses_its_window_and_no_more(wrap):
    model, data = mlp(), batches(4)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), accumulate=2)
    state = run(wrap(step), init(), [kit.poisoned(data[0]), *data[1:]])
    assert_matches(
        state,
        by_hand(model, cross_entropy, lambda p: torch.optim.SGD(p, 0.1), [kit.joined(data[2:])]),
    )


def test_parameters_used_by_some_micro_batches_or_none(wrap):
    model = nn.ModuleDict({name: mlp() for name in ("a", "b", "never")})
    data = [(*one, head) for one, head in zip(batches(4), "abbb", strict=True)]

    def loss_fn(model, batch):
        return cross_entropy(model[batch[2]], batch)

    init, step = ps.make_step(model, loss_fn, optim.adamw(0.1), accumulate=2)
    expected = by_hand(
        model,
        lambda m, two: (loss_fn(m, two[0]) + loss_fn(m, two[1])) / 2,
        lambda p: torch.optim.AdamW(p, 0.1),
        [data[:2], data[2:]],
    )
    assert_matches(run(wrap(step), init(), data), expected)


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


def test_batch_norm_returns_new_buffers(wrap):
    init, step = ps.make_step(nn.BatchNorm1d(4).double(), cross_entropy, optim.sgd())
    old = init()
    new, _ = wrap(step)(old, batch())
    assert_trees_close(new.buffers["running_mean"], 0.1 * batch()[0].mean(0))
    assert (int(new.buffers["num_batches_tracked"]), int(old.buffers["num_batches_tracked"])) == (
        1,
        0,
    )
    assert not old.buffers["running_mean"].any()


def test_modes_a_frozen_part_stays_frozen_and_an_eval_model_trains():
    def modes(model):
        init, step = ps.make_step(
            model,
            lambda m, b: (cross_entropy(m, b), {"bn": m[1].training, "drop": m[3].training}),
            optim.sgd(),
        )
        found = step(init(), batch(dtype=F32))[1], step.evaluate(init(), batch(dtype=F32))
        return [float(metrics[name]) for metrics in found for name in ("bn", "drop")]

    model = noisy_mlp()
    model[1].eval()
    assert modes(model) == [0, 1, 0, 0]
    assert modes(model.eval()) == [1, 1, 0, 0]
    assert not any(module.training for module in model.modules())


def test_a_loss_may_write_to_its_batch(wrap):
    init, step = ps.make_step(
        mlp(), lambda m, b: cross_entropy(m, (b[0].div_(255), b[1])), optim.sgd()
    )
    one = batch()
    wrap(step)(init(), one)
    assert_trees_equal(one, batch())


def test_the_context(wrap):
    def loss_fn(model, batch, context):
        seen = {"step": context.step, "epoch": context.epoch, "training": context.training}
        return cross_entropy(model, batch), seen

    init, step = ps.make_step(mlp(), loss_fn, optim.sgd())
    _, history = ps.fit(wrap(step), init(), batches(2), epochs=2, val_data=[batch()], loggers=[])
    assert (history[1]["step"], history[1]["metric/step"]) == (4, 2.5)
    assert [history[1][name] for name in ("training", "val/training", "val/step", "val/epoch")] == [
        1,
        0,
        4,
        1,
    ]


def test_a_third_parameter_with_a_default_is_no_context():
    init, step = ps.make_step(
        mlp(), lambda m, b, alpha=0.5: (cross_entropy(m, b), {"alpha": alpha}), optim.sgd()
    )
    assert float(step(init(), batch())[1]["alpha"]) == 0.5


@pytest.mark.parametrize("donate", [None, False, True])
def test_live_memory_is_flat(donate):
    init, step = ps.make_step(mlp(), kit.with_accuracy, optim.adam())
    step = step if donate is None else kit.traced(step, donate=donate)

    def live():
        gc.collect()
        objects = gc.get_objects()
        return sum(type(o) is torch.Tensor for o in objects), len(objects)

    state = run(step, init(), [batch()] * 10)
    before = live()
    state = run(step, state, [batch()] * 2000)
    after = live()
    assert after[0] <= before[0] and after[1] < before[1] + 200


def test_threads_do_not_disturb_each_other(wrap):
    model, data = noisy_mlp(), batches(30, dtype=F32)
    weights = copy.deepcopy(model.state_dict())
    init, step = ps.make_step(model, cross_entropy, optim.adam(0.01))
    alone, step, together = [run(wrap(step), init(seed), data) for seed in range(2)], wrap(step), {}
    threads = [
        threading.Thread(target=lambda s=s: together.update({s: run(step, init(s), data)}))
        for s in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_trees_equal([together[0], together[1]], alone)
    assert_trees_equal(model.state_dict(), weights)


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


@pytest.mark.filterwarnings("ignore:torch.compile cannot")
def test_plain_torch_compile_gives_the_same_results():
    init, step = ps.make_step(noisy_mlp(), kit.with_accuracy, optim.adam(), accumulate=2)
    data = batches(4, dtype=F32)
    assert_trees_equal(run(torch.compile(step), init(), data), run(step, init(), data))


def test_using_purestep_changes_no_process_wide_setting(tmp_path):
    script = """
import logging, os, random, signal, sys, warnings
import numpy, torch, torch._dynamo, torch._inductor.config as inductor
model, data = torch.nn.Linear(2, 2), [torch.ones(8, 2)]
torch.compile(lambda x: x + 1, backend="aot_eager")(data[0])  # torch's own first-use effects
def settings():
    return (
        dict(os.environ), torch.get_rng_state().tolist(), random.getstate(),
        numpy.random.get_state()[1].tolist(), torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM),
        list(logging.root.handlers), inductor.get_config_copy(),
        torch._dynamo.config.cache_size_limit, torch.backends.mkldnn.enabled,
    )
before = settings()
import purestep as ps
init, step = ps.make_step(model, lambda m, x: torch.dropout(m(x), 0.5, True).mean(), ps.optim.sgd())
ps.fit(ps.jit(step, backend="aot_eager"), init(), data, run_dir=sys.argv[1])
print([at for at, (old, new) in enumerate(zip(before, settings())) if old != new])
"""
    assert kit.python("-c", script, tmp_path).stdout.splitlines()[-1] == "[]"


def test_a_regulariser_adds_to_a_mean():
    model, one = mlp(), masked(9, 0)
    init, step = ps.make_step(
        model, lambda m, b: 2 * token_loss(m, b) + m[0].bias.square().sum(), optim.sgd(0.1)
    )
    expected = by_hand(
        model,
        lambda m, b: 2 * cross_entropy(m, b) + m[0].bias.square().sum(),
        lambda p: torch.optim.SGD(p, 0.1),
        [one],
    )
    assert_matches(step(init(), one)[0], expected)
