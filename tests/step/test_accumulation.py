"""Accumulation, and losses that carry their own weight."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import kit
import purestep as ps
from kit import assert_matches, batch, batches, by_hand, cross_entropy, mlp, run
from purestep import optim
from purestep.testing import assert_finite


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


def test_the_loss_of_a_masked_micro_batch_reads_as_nan_and_not_as_0():
    init, step = ps.make_step(mlp(), token_loss, optim.adamw(0.1), accumulate=2)
    assert math.isnan(float(step(init(), masked(0, 0))[1]["loss"]))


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
