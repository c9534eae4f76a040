"""Gradual unfreezing and layer-wise rates, against hand-written loops."""

import copy

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from purestep import optim

DATA = kit.batches(6)
COSINE = optim.schedules.cosine(0.1, steps=8)


def deep():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)).double()


def by_hand(model, starts=(0, 0, 0), factors=(1, 1, 1)):
    model = copy.deepcopy(model)
    pairs = zip(model, factors, strict=True)
    groups = [{"params": layer.parameters(), "lr": 0.1 * factor} for layer, factor in pairs]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for step, batch in enumerate(DATA):
        for layer, start in zip(model, starts, strict=True):
            layer.requires_grad_(step >= start)
        optimizer.zero_grad()
        kit.cross_entropy(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    return model


def adamw(*after):
    clip = optim.clip_by_global_norm(0.1)
    return optim.chain(clip, optim.adamw(COSINE, weight_decay=0.5), *after)


@pytest.mark.parametrize(("accumulate", "wrap"), [(1, kit.traced), (2, lambda step: step)])
def test_unfreezing_equals_switching_requires_grad(accumulate, wrap):
    model, starts = deep(), {"0.*": 4 * accumulate, "1.*": 2 * accumulate}
    optimizer = optim.unfreeze(adamw(), starts)
    init, step = ps.make_step(model, kit.cross_entropy, optimizer, accumulate=accumulate)
    state = kit.run(wrap(step), init(), [one for one in DATA for _ in range(accumulate)])
    kit.assert_matches(state, by_hand(model, starts=(4, 2, 0)))
    assert state.opt_state[1].counts.tolist() == [2, 2, 4, 4, 6, 6]


def test_unfreezing_by_epoch_resumes_a_run_without_it_and_compiles_once_a_stage(tmp_path):
    model, options = deep(), {"run_dir": tmp_path, "loggers": []}
    optimizer = optim.unfreeze(adamw(), {"0.*": ps.Window(start_epoch=1), "1.*": 1})
    init, step = ps.make_step(model, kit.cross_entropy, optimizer)
    fast = kit.traced(step)
    state, _ = ps.fit(fast, init(), DATA[:3], **options)
    assert torch.equal(state.params["0.weight"], model[0].weight) and fast.compilations == 2
    init, step = ps.make_step(model, kit.cross_entropy, adamw())
    state, _ = ps.fit(step, init(), DATA[3:], epochs=2, **options)
    kit.assert_matches(state, by_hand(model, starts=(3, 1, 0)))


@pytest.mark.slow
def test_members_of_a_population_unfreeze_together():
    model = deep()
    init, step = ps.make_step(model, kit.cross_entropy, optim.unfreeze(adamw(), {"0.*": 3}))
    members = kit.run(kit.traced(ps.vmap(step)), ps.stack([init(0), init(1)]), DATA)
    kit.assert_matches(ps.unstack(members)[1], by_hand(model, starts=(3, 0, 0)))


@pytest.mark.parametrize("make", [optim.lion, optim.adafactor, optim.schedule_free_adamw])
def test_nothing_moves_while_every_layer_waits(make):
    optimizer = optim.unfreeze(make(0.1, weight_decay=0.1), {"*": 2})
    init, step = ps.make_step(deep(), kit.cross_entropy, optimizer)
    state = kit.run(step, init(), DATA[:2])
    kit.assert_trees_equal(state.params, init().params)
    assert not torch.equal(step(state, DATA[2])[0].params["0.bias"], state.params["0.bias"])


def test_layer_wise_rates_equal_parameter_groups(wrap):
    model = deep()
    slower = (optim.masked(optim.scale(0.5 ** (2 - i)), f"{i}.*") for i in range(2))
    init, step = ps.make_step(model, kit.cross_entropy, adamw(*slower))
    kit.assert_matches(kit.run(wrap(step), init(), DATA), by_hand(model, factors=(0.25, 0.5, 1)))


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ({"0": 3}, r"Write '0\.\*'"),
        ({"*": 3, "0.*": 5}, "first match wins"),
        ({"0.*": 0.5}, "start of '0.*' must be a whole number"),
        ("0.*", "takes a dict"),
    ],
)
def test_bad_starts_are_named(starts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ps.init_state(deep(), optim.unfreeze(optim.sgd(), starts))


def test_a_frozen_layer_that_is_to_start_later_is_told_to_stay_trainable():
    model = deep()
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match="Leave requires_grad on"):
        ps.init_state(model, optim.unfreeze(optim.sgd(), {"0.*": 2}))
