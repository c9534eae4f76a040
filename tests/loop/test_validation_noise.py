"""Noise in a validation loss, as in diffusion."""

import pytest
import torch

import kit
import purestep as ps
from purestep import optim

DATA = [kit.batch()] * 3


def noisy(model, batch, context):
    metrics = {"noise": torch.rand(()), "at": context.step}
    return kit.cross_entropy(model, batch), metrics


def draws(eval_step, state):
    seen = []

    def recorded(state, batch):
        metrics = eval_step(state, batch)
        seen.append(metrics["noise"].compute())
        return metrics

    ps.evaluate(recorded, state, DATA)
    return torch.stack(seen)


def test_each_batch_draws_its_own_numbers_and_the_same_at_every_step(wrap):
    init, step = kit.momentum_step(noisy)
    evaluate = wrap(step).evaluate
    first = draws(evaluate, init())
    assert len(first.unique()) == len(DATA)
    kit.assert_trees_equal(draws(evaluate, kit.run(step, init(), DATA)), first)
    assert not torch.isin(draws(evaluate, init(seed=1)), first).any()
    assert evaluate(init(), DATA[0])["noise"].compute() == first[0]
    assert getattr(evaluate, "compilations", 1) == 1


def test_members_of_a_population_draw_their_own_numbers(wrap):
    init, step = kit.momentum_step(noisy)
    state, evaluate = ps.stack([init(0), init(1)]), wrap(ps.vmap(step)).evaluate
    first = draws(evaluate, state)
    assert len(first.unique()) == 2 * len(DATA)
    kit.assert_trees_equal(draws(evaluate, kit.run(ps.vmap(step), state, DATA)), first)


def test_every_validation_of_a_run_has_the_same_noise_and_the_true_step(wrap):
    init, step = kit.momentum_step(noisy)
    _, history = ps.fit(wrap(step), init(), DATA[:2], val_data=DATA, epochs=3, loggers=[])
    assert [epoch["val/at"] for epoch in history] == [2, 4, 6]
    assert len({epoch["val/noise"] for epoch in history}) == 1
    assert len({epoch["noise"] for epoch in history}) == 3


def test_phases_draw_their_own_numbers():
    phases = {name: ps.Phase(noisy, optim.sgd()) for name in "ab"}
    init, step = ps.make_step(kit.mlp(), phases=phases)
    found = ps.evaluate(step.evaluate, init(), DATA)
    assert found["a/noise"] != pytest.approx(found["b/noise"])
