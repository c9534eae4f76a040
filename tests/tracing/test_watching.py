"""What a trace reads from Python must not be frozen into its graph."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from kit import assert_trees_close, batch, batches, cross_entropy, mlp, momentum_step, run, traced

SETTINGS = {"factor": 1.0}


def test_python_values_that_change_between_calls_are_not_frozen(caplog):
    model, weights, extra = mlp(), torch.ones(3, dtype=torch.float64), 1.0
    model.temperature = 1.0

    def loss_fn(model, batch):
        logits = model(batch[0]) / model.temperature
        return F.cross_entropy(logits, batch[1], weights) * SETTINGS["factor"] * extra

    init, step = momentum_step(loss_fn, model)
    fast = traced(step)

    def agrees(compilations):
        assert_trees_close(fast(init(), batch()), step(init(), batch()))
        assert fast.compilations == compilations

    agrees(1)
    weights[0] = 5
    model.eval()
    agrees(1)
    model.temperature = 2.0
    agrees(2)
    SETTINGS["factor"] += 1
    agrees(3)
    extra = 3.0
    agrees(4)
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    agrees(5)
    assert "model.temperature changed from 1.0 to 2.0" in caplog.text


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_private_generator_is_not_frozen(make):
    generator = make(0)
    init, step = momentum_step(lambda m, b: cross_entropy(m, b) * generator.random())
    with pytest.raises(ps.TraceError, match="draws from generator"):
        traced(step)(init(), batch())


def test_closed_over_modules_and_arrays_are_watched():
    criterion, factor = nn.CrossEntropyLoss(torch.ones(3).double()), np.ones(1)
    init, step = momentum_step(lambda m, b: criterion(m(b[0]), b[1]) * factor[0])
    fast = traced(step)
    for change in (
        lambda: None,
        lambda: setattr(criterion, "weight", torch.rand(3).double()),
        lambda: factor.fill(3),
    ):
        change()
        assert_trees_close(fast(init(), batch()), step(init(), batch()))


def test_a_step_that_cannot_be_traced_is_not_tried_on_every_call(capsys):
    losses = []

    def noting(model, one):
        print("ran")
        loss = cross_entropy(model, one)
        losses.append(loss.item())
        return loss

    init, step = momentum_step(noting)
    with pytest.warns(ps.PurestepWarning, match="runs eagerly"):
        run(traced(step, strict=False), init(), batches(8))
    # Three calls are traced, each with its real sizes and with free ones.
    assert len(losses) == 8 and capsys.readouterr().out.count("ran") == 8 + 3 * 2


def test_a_warning_that_is_an_error_is_not_lost_in_a_trace():
    outside = torch.ones((), requires_grad=True)
    init, step = momentum_step(lambda model, batch: cross_entropy(model, batch) * outside)
    with pytest.raises(ps.PurestepWarning, match="gradient for"):
        traced(step, strict=False)(init(), batch(5))


def test_a_late_write_to_a_parameter_is_refused_by_the_next_compiled_call():
    model = mlp()
    init, step = momentum_step(model=model)
    fast = traced(step)
    state = run(fast, init(), [batch()] * 40)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(ValueError, match="wrote to"):
        fast(state, batch())
