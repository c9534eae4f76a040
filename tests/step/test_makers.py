"""A user's own `GradientMaker`."""

import pytest
import torch

import kit
import purestep as ps
from kit import batch, cross_entropy, mlp
from purestep import optim


def step_with(**methods):
    maker = type("Own", (ps.GradientMaker,), {"init": lambda *_: torch.zeros(()), **methods})()
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(), grads=maker)
    return step(init(), batch())


@pytest.mark.parametrize(
    ("message", "methods"),
    [
        (
            "for 0.weight",
            {"precondition": lambda _, g, __, s, c: ({n: v.mean(0) for n, v in g.items()}, s)},
        ),
        ("left out 0.weight", {"precondition": lambda _, g, __, s, c: ({}, s)}),
        ("must return", {"precondition": lambda _, g, __, s, c: g}),
        ("dataclasses.replace", {"gradients": lambda _, objective, s: objective().grads}),
        ("reports 'loss' itself", {"metrics": lambda _, s: {"loss": s}}),
    ],
)
def test_a_makers_mistakes_are_named(message, methods):
    with pytest.raises((TypeError, ValueError), match=message):
        step_with(**methods)


def test_a_makers_state_stays_finite():
    state, metrics = step_with(precondition=lambda _, g, __, s, c: (g, s * kit.NAN))
    assert metrics["skipped"] and state.grads_state == 0
