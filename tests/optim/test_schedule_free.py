"""Schedule-free AdamW trains one set of weights, and evaluates another."""

import copy

import pytest
import schedulefree
import torch

import kit
import purestep as ps
from purestep import optim

DATA = kit.batches(6)


def by_hand(model, after_step=lambda model: None, lr_at=None, **options):
    """The model as it is trained, and as it is evaluated."""
    model = copy.deepcopy(model)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), **options)
    optimizer.train()
    for at, batch in enumerate(DATA):
        if lr_at:
            optimizer.param_groups[0]["lr"] = float(lr_at(at))
        optimizer.zero_grad()
        kit.cross_entropy(model, batch).backward()
        optimizer.step()
        with torch.no_grad():
            after_step(model)
    trained = copy.deepcopy(model)
    optimizer.eval()
    return trained, model


def trained(model, optimizer=None, wrap=lambda step: step, **options):
    optimizer = optimizer or optim.schedule_free_adamw(0.1)
    init, step = ps.make_step(model, kit.cross_entropy, optimizer, **options)
    return init, step, kit.run(wrap(step), init(), DATA)


def assert_exports(model, state, expected):
    kit.assert_trees_close(ps.to_module(model, state).state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "betas": (0.7, 0.8), "eps": 1e-3, "weight_decay": 0.2, "warmup_steps": 3},
        {"lr": 0.1, "warmup_steps": 4, "r": 1.5, "weight_lr_power": 0.5},
    ],
)
def test_both_sets_of_weights_equal_the_authors(options, wrap):
    model = kit.mlp()
    _, step, state = trained(model, optim.schedule_free_adamw(**options), wrap)
    live, averaged = by_hand(model, **options)
    kit.assert_matches(state, live)
    assert_exports(model, state, averaged)
    loss = ps.evaluate(wrap(step.evaluate), state, DATA[:1])["loss"]
    assert loss == pytest.approx(kit.cross_entropy(averaged, DATA[0]).item(), rel=1e-12)


def test_a_schedule_may_start_at_zero_and_fall_in_bundles(as_on_a_gpu):
    model, used = kit.mlp(), as_on_a_gpu()
    lr = optim.schedules.warmup(optim.schedules.linear(0.1, steps=5), steps=2)
    state = trained(model, optim.schedule_free_adamw(lr))[2]
    assert_exports(model, state, by_hand(model, lr_at=lr)[1])
    assert "sub" in used


@pytest.mark.parametrize(
    "around",
    [
        lambda make: optim.partition({"0.*": make(0.1), "*": make(0.1)}),
        lambda make: optim.masked(make(0.1), ("0.*", "2.*")),
        lambda make: optim.unfreeze(optim.chain(optim.scale(1.0), make(0.1)), {"0.*": 0}),
    ],
)
def test_the_average_is_found_inside_other_transforms(around, tmp_path):
    model = kit.mlp()
    init, _, state = trained(model, around(optim.schedule_free_adamw))
    ps.save(tmp_path / "state", state)
    for found in (state, ps.load(tmp_path / "state", init(), weights_only=True)):
        assert_exports(model, found, by_hand(model, lr=0.1)[1])


def test_nothing_may_follow_it_in_a_chain():
    with pytest.raises(ValueError, match="must come last"):
        ps.init_state(kit.mlp(), optim.chain(optim.schedule_free_adamw(), optim.scale(0.5)))


def test_no_other_phase_may_train_its_parameters():
    def phases(others):
        return {
            "a": ps.Phase(kit.cross_entropy, optim.schedule_free_adamw(), "0.*"),
            "b": ps.Phase(kit.cross_entropy, optim.adamw(), others),
        }

    ps.make_step(kit.mlp(), phases=phases("2.*"))[0]()
    with pytest.raises(ValueError, match="phase 'a' for 0.weight, 0.bias"):
        ps.make_step(kit.mlp(), phases=phases("*"))[0]()


def test_a_layer_that_waits_is_evaluated_with_weights_that_were_replaced(wrap):
    model, other = kit.mlp(), kit.mlp()
    optimizer = optim.unfreeze(optim.schedule_free_adamw(0.1), {"0.*": 99})
    init, step = ps.make_step(model, kit.cross_entropy, optimizer)
    state, _ = wrap(step)(init().replace(params=other.state_dict()), DATA[0])
    assert not torch.equal(model[0].weight, other[0].weight)
    assert torch.equal(ps.to_module(model, state)[0].weight, other[0].weight)


def test_weights_alone_are_the_average_and_a_new_run_starts_from_them(tmp_path):
    model = kit.mlp()
    init, step, state = trained(model)
    averaged = by_hand(model, lr=0.1)[1]
    ps.save(tmp_path / "state", state)
    like = ps.init_state(model, optim.sgd())
    kit.assert_matches(ps.load(tmp_path / "state", like, weights_only=True), averaged)
    again = kit.run(step, ps.load(tmp_path / "state", init(), weights_only=True), DATA)
    assert_exports(model, again, by_hand(averaged, lr=0.1)[1])


def test_after_update_holds_for_both_sets_of_weights(wrap):
    model, mask = kit.mlp(), torch.rand(6, 4) < 0.5

    def prune(params):
        return params | {"0.weight": params["0.weight"] * mask}

    state = trained(model, wrap=wrap, after_update=prune)[2]
    live, averaged = by_hand(model, lambda model: model[0].weight.mul_(mask), lr=0.1)
    kit.assert_matches(state, live)
    exported = ps.to_module(model, state)
    assert not exported[0].weight[~mask].any()
    kit.assert_trees_close(exported[0].weight, averaged[0].weight * mask)


def test_a_moving_average_follows_the_trained_weights():
    model = kit.mlp()
    expected = model[0].bias.detach().clone()
    by_hand(model, lambda model: expected.lerp_(model[0].bias, 0.25), lr=0.1)
    state = trained(model, ema=0.75)[2]
    kit.assert_trees_close(ps.to_module(model, state, ema=True)[0].bias, expected)


def test_the_best_state_and_batch_norm_are_those_of_the_average(tmp_path):
    model = kit.noisy_mlp(torch.float64)
    init, step = ps.make_step(model, kit.cross_entropy, optim.schedule_free_adamw(0.1))
    recompute = ps.hooks.RecomputeBatchNorm(model, lambda m, batch: m(batch[0]), DATA)
    options = {"val_data": DATA, "hooks": [recompute, ps.hooks.KeepBest()], "loggers": []}
    _, history = ps.fit(step, init(), DATA, epochs=2, run_dir=tmp_path, **options)
    best = ps.to_module(model, ps.load(tmp_path / "best", init(), weights_only=True)).eval()
    whole = kit.joined(DATA)
    lowest = min(entry["val/loss"] for entry in history)
    assert kit.cross_entropy(best, whole).item() == pytest.approx(lowest, rel=1e-12)
    kit.assert_trees_close(best[1].running_mean, best[0](whole[0]).mean(0))


def test_members_of_a_population_have_their_own_rates():
    model = kit.mlp()
    init, step, _ = trained(model)
    members = ps.stack([optim.with_hyperparams(init(), lr=lr) for lr in (0.1, 0.3)])
    second = ps.unstack(kit.run(ps.vmap(step), members, DATA))[1]
    assert_exports(model, second, by_hand(model, lr=0.3)[1])
