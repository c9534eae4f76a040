"""fit resumes a run whose step has changed, as a torch.optim loop that makes the same change."""

import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from purestep import optim

DATA = kit.batches(6)
CLIP = optim.clip_by_global_norm(0.1)


def model_with(frozen=None):
    torch.manual_seed(0)
    model = kit.mlp()
    if frozen is not None:
        model[frozen].requires_grad_(False)
    return model


def fit(folder, steps, optimizer=None, model=None, loss=kit.cross_entropy, **options):
    model, optimizer = model or model_with(), optimizer or optim.adamw(0.01)
    init, step = ps.make_step(model, loss, optimizer, **options)
    return ps.fit(step, init(), DATA, steps=steps, run_dir=folder, keep=1, loggers=[])[0]


def told(function, *arguments, **options):
    with pytest.warns(ps.PurestepWarning) as caught:
        result = function(*arguments, **options)
    (warning,) = caught
    return result, str(warning.message)


def by_hand(model, optimizer, data, clip=None, after=lambda: None):
    for batch in data:
        model.zero_grad()
        kit.cross_entropy(model, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        after()


def begun(frozen=None, clip=None, data=DATA[:3]):
    model = model_with(frozen)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    by_hand(model, optimizer, data, clip)
    return model, optimizer


@pytest.mark.parametrize("clips", [(None, 0.1), (0.1, None)])
def test_clipping_comes_and_goes(tmp_path, clips):
    first, second = (optim.chain(CLIP, optim.adamw(0.01)) if clip else None for clip in clips)
    fit(tmp_path, 3, first)
    _, message = told(fit, tmp_path, 4, second)
    assert f"{'New' if second else 'Dropped'}: the transform with (max_norm)." in message
    model, optimizer = begun(clip=clips[0])
    by_hand(model, optimizer, DATA[3:], clips[1])
    kit.assert_matches(fit(tmp_path, 6, second), model)  # and it is not told again


def test_a_second_piece_of_a_kind_does_not_take_the_first_ones_numbers(tmp_path):
    fit(tmp_path, 3, optim.chain(optim.adamw(0.01), optim.scale(1.0)))
    doubled = optim.chain(optim.scale(2.0), optim.adamw(0.01), optim.scale(1.0))
    state, _ = told(fit, tmp_path, 3, doubled)
    assert [float(state.opt_state[at].hyper.constants["factor"]) for at in (0, 2)] == [2, 1]


def test_a_transform_of_ones_own_moves_in_its_chain(tmp_path):
    def update(grads, state, params, context=None):
        sums = {name: state["sums"][name] * 0.9 + grad for name, grad in grads.items()}
        return {name: -0.1 * total for name, total in sums.items()}, {"sums": sums}

    own = optim.Transform(lambda p: {"sums": {n: torch.zeros_like(p[n]) for n in p}}, update)
    fit(tmp_path, 3, own)
    with pytest.raises(ps.CheckpointError, match="another kind of optimizer"):
        fit(tmp_path, 6)
    state, _ = told(fit, tmp_path, 6, optim.chain(optim.clip_by_global_norm(1e9), own))
    kit.assert_trees_close(state.params, fit(None, 6, own).params)
    for layer in (0, 2):
        assert f"sums/{layer}.bias" in told(fit, tmp_path, 7 + layer, own, model_with(layer))[1]


def test_each_phase_keeps_its_own_moments_and_sums(tmp_path):
    def train(folder, steps, second):
        phases = {
            "first": ps.Phase(kit.cross_entropy, optim.adamw(0.01)),
            "second": ps.Phase(lambda model, batch: model(batch[0]).square().mean(), second),
        }
        init, step = ps.make_step(model_with(), phases=phases, accumulate=2)
        return ps.fit(step, init(), DATA, steps=steps, run_dir=folder, loggers=[])[0]

    train(tmp_path, 3, optim.adamw(0.02))
    idle = optim.chain(optim.clip_by_global_norm(1e9), optim.adamw(0.02))
    state, message = told(train, tmp_path, 6, idle)
    assert "New: the transform with (max_norm) in second. Dropped: nothing." in message
    kit.assert_trees_close(state.params, train(None, 6, optim.adamw(0.02)).params)


@pytest.mark.parametrize("layer", [0, 2])
def test_unfrozen_layers_begin_as_with_add_param_group(tmp_path, layer):
    fit(tmp_path, 3, model=model_with(layer))
    state, message = told(fit, tmp_path, 6)
    assert f"New: the moments of {layer}.*. Dropped: nothing." in message
    model, optimizer = begun(layer)
    optimizer.add_param_group({"params": list(model[layer].requires_grad_().parameters())})
    by_hand(model, optimizer, DATA[3:])
    kit.assert_matches(state, model)


def test_unfrozen_layers_get_a_group_of_their_own(tmp_path):
    fit(tmp_path, 3, model=model_with(0))
    groups = optim.partition({"0.*": optim.adamw(0.001), "*": optim.adamw(0.01)})
    state, _ = told(fit, tmp_path, 6, groups)
    model, optimizer = begun(0)
    optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.001})
    by_hand(model, optimizer, DATA[3:])
    kit.assert_matches(state, model)


@pytest.mark.parametrize("kind", [optim.adamw, optim.lion])
def test_regrouped_parameters_keep_their_moments_and_schedule(tmp_path, kind):
    optimizer = kind(optim.schedules.cosine(0.01, steps=6))
    fit(tmp_path, 3, optimizer)
    state, _ = told(fit, tmp_path, 6, optim.partition({"0.*": optimizer, "*": optimizer}))
    kit.assert_trees_close(state.params, fit(None, 6, optimizer).params)


def test_a_constant_becomes_a_schedule(tmp_path):
    fit(tmp_path, 3)
    state, message = told(fit, tmp_path, 6, optim.adamw(lambda count: 0.01 * 0.5**count))
    assert "New: the schedule for lr." in message
    model, optimizer = begun()
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    by_hand(model, optimizer, DATA[3:], after=halving.step)
    kit.assert_matches(state, model)


def test_frozen_layers_stay_as_trained_and_the_module_is_not_written(tmp_path):
    fit(tmp_path, 3, ema=0.5)
    module = model_with(0)
    state, message = told(fit, tmp_path, 6, model=module, ema=0.5)
    assert "Dropped: the moments of 0.*; the EMA of 0.*." in message
    model, optimizer = begun()
    model[0].requires_grad_(False)
    by_hand(model, optimizer, DATA[3:])
    kit.assert_matches(state, model)
    assert state.ema["0.weight"] is state.params["0.weight"]
    kit.assert_trees_equal(module.state_dict(), model_with().state_dict())


def test_a_16_bit_layer_gets_a_master_and_loses_it(tmp_path):
    def half(frozen):
        model = model_with(frozen)
        model[0].bfloat16()
        return model

    def loss(model, batch):
        hidden = model[0](batch[0].to(model[0].weight.dtype)).double()
        return nn.functional.cross_entropy(model[2](hidden), batch[1])

    before = fit(tmp_path, 2, model=half(0), loss=loss, ema=0.5)
    state, message = told(fit, tmp_path, 2, model=half(None), loss=loss, ema=0.5)
    assert "the dtype of 0.*" in message
    for weights in (state.params, state.ema):
        kit.assert_trees_equal(weights["0.weight"], before.params["0.weight"].float())
    trained, _ = told(fit, tmp_path, 4, model=half(None), loss=loss, ema=0.5)
    state, _ = told(fit, tmp_path, 6, model=half(0), loss=loss, ema=0.5)
    kit.assert_trees_equal(state.params["0.weight"], trained.params["0.weight"].bfloat16())


@pytest.mark.parametrize("before", [None, 0.5])
def test_an_average_or_its_schedule_is_added(tmp_path, before):
    saved = fit(tmp_path, 3, ema=before)
    state, message = told(fit, tmp_path, 6, ema=lambda count: (1 + count) / (3 + count))
    assert ("New: the schedule of the EMA's" if before else "New: the EMA.") in message
    (model, optimizer), average = begun(), dict(saved.ema or saved.params)
    for count, batch in enumerate(DATA[3:]):
        by_hand(model, optimizer, [batch])
        for name, param in model.named_parameters():
            average[name] = average[name].lerp(param.detach(), 2 / (3 + count))
    kit.assert_trees_close(dict(state.ema), average | {".count": torch.tensor(3)})
    assert "Dropped: the EMA." in told(fit, tmp_path, 6)[1]


@pytest.mark.parametrize(
    ("before", "after", "frozen", "updates", "words"),
    [
        (1, 3, None, [[0], [1], [2], [3, 4, 5]], "New: accumulation."),
        (2, 1, None, [[0, 1], [3], [4], [5]], "Dropped: the pending gradients of 1 call."),
        (2, 4, None, [[0, 1], [2, 3, 4, 5]], None),
        (6, 2, None, [[0, 1, 2, 3], [4, 5]], None),
        (4, 4, 0, [[0, 1, 2, 3], [4, 5]], "Dropped: the moments of 0.*."),
    ],
)
def test_pending_gradients_are_kept_if_they_can_apply(
    tmp_path, before, after, frozen, updates, words
):
    fit(tmp_path, 3, accumulate=before)
    with warnings.catch_warnings(record=True, action="always") as caught:
        state = fit(tmp_path, 6, model=model_with(frozen), accumulate=after)
    assert [words in str(warning.message) for warning in caught] == [True] * bool(words)
    model, _ = begun(frozen, data=[kit.joined([DATA[at] for at in each]) for each in updates])
    kit.assert_matches(state, model)


def test_pending_gradients_that_lack_an_unfrozen_layer_are_dropped(tmp_path):
    fit(tmp_path, 3, model=model_with(0), accumulate=4)
    state, message = told(fit, tmp_path, 6, accumulate=4)
    assert "Dropped: the pending gradients of 3 calls." in message
    kit.assert_matches(state, begun(data=[kit.joined(DATA[3:])])[0])


@pytest.mark.parametrize(
    ("before", "after", "other"),
    [
        ({}, {"optimizer": optim.lion(0.01)}, "kind of optimizer"),
        ({}, {"optimizer": optim.sgd(0.01)}, "kind of optimizer"),
        ({}, {"optimizer": optim.from_torch(torch.optim.NAdam)}, "kind of optimizer"),
        ({}, {"optimizer": optim.adamw(amsgrad=True)}, "kind of optimizer"),
        ({"optimizer": optim.sgd(0.01)}, {}, "kind of optimizer"),
        ({}, {"model": nn.Sequential(*kit.mlp()[:2], nn.Linear(6, 5).double())}, "model"),
        ({}, {"model": kit.mlp(torch.float32)}, "model"),
    ],
)
def test_another_model_or_optimizer_is_refused_and_nothing_is_lost(tmp_path, before, after, other):
    fit(tmp_path, 2, **before)
    files = {path: path.read_bytes() for path in tmp_path.glob("checkpoints/*/*")}
    with pytest.raises(ps.CheckpointError, match=f"of another {other}:.*new run_dir"):
        fit(tmp_path, 4, **after)
    assert files == {path: path.read_bytes() for path in tmp_path.glob("checkpoints/*/*")}


def test_a_population_changes_as_its_members_do(tmp_path):
    def train(folder, steps, frozen, optimizer, rates, **options):
        init, step = ps.make_step(model_with(frozen), kit.cross_entropy, optimizer, **options)
        states = [optim.with_hyperparams(init(), lr=rate) for rate in rates]
        state, step = (ps.stack(states), ps.vmap(step)) if len(rates) > 1 else (states[0], step)
        return ps.fit(step, state, DATA, steps=steps, run_dir=folder, loggers=[])[0]

    def changed(*rates):
        folder, clipped = tmp_path / str(rates), optim.chain(CLIP, optim.adamw())
        train(folder, 2, 0, optim.adamw(), rates)
        return told(train, folder, 4, None, clipped, rates, ema=0.5)[0]

    for member, rate in zip(ps.unstack(changed(0.01, 0.1)), (0.01, 0.1), strict=True):
        kit.assert_trees_close(kit.learned(member), kit.learned(changed(rate)))


@pytest.mark.parametrize("kind", ["alone", "sharded"])
@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats_resume_with_another_step(tmp_path, version, kind):
    folder = shutil.copytree(kit.TESTS / "fixtures" / f"format-{version}" / kind, tmp_path / kind)
    adamw = optim.adamw(optim.schedules.plateau(0.01, warmup=1))
    init, _ = ps.make_step(
        kit.mlp(),
        kit.with_accuracy,
        optim.chain(CLIP, adamw),
        precision=ps.Precision(torch.float32, scaled=True),
        accumulate=2,
        ema=ps.EMA(0.5, every=2),
        grads=ps.curvature.kfac(every=3, fisher="exact", decay=0.5),
    )
    saved = ps.load(folder, init())
    init, step = ps.make_step(model_with(0), kit.with_accuracy, adamw)
    state, message = told(
        lambda: ps.fit(step, init(), DATA, steps=int(saved.step), run_dir=folder, loggers=[])[0]
    )
    assert all(words in message for words in ("max_norm", "grads=", "loss scale", "the EMA"))
    old = saved.opt_state[1]
    kit.assert_trees_equal(dict(state.params), dict(saved.params))
    kit.assert_trees_equal(
        (state.opt_state.hyper, state.opt_state.slots, state.opt_state.counts),
        (old.hyper, {name: old.slots[name] for name in ("2.weight", "2.bias")}, old.counts[2:]),
    )


def main(folder):
    parallel = ps.parallel.data_parallel(shard_optimizer=True, timeout=120)
    fit(folder / "run", 3, model=model_with(0), parallel=parallel)
    clipped = optim.chain(CLIP, optim.adamw(0.01))
    with warnings.catch_warnings(record=True, action="always") as caught:
        state = fit(folder / "run", 6, clipped, ema=0.5, parallel=parallel)
    count = sum("has changed" in str(warning.message) for warning in caught)
    torch.save((dict(state.params), count), folder / f"rank-{parallel.rank}.pt")


@pytest.mark.slow
def test_sharded_moments_follow_their_parameters(tmp_path):
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    kit.python("-m", *launch, __file__, tmp_path, GLOO_SOCKET_IFNAME="lo")
    model, optimizer = begun(0)
    optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters())})
    by_hand(model, optimizer, DATA[3:], clip=0.1)
    for rank in range(2):
        params, count = torch.load(tmp_path / f"rank-{rank}.pt")
        kit.assert_trees_close(params, dict(model.state_dict()))
        assert count == (rank == 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
