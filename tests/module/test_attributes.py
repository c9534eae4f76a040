"""What a model keeps outside its parameters and buffers."""

import collections
import types

import numpy as np
import pytest
import torch

import purestep as ps
from kit import batch, batches, cross_entropy, mlp, run
from purestep import optim
from zoo import Custom


def counts(m):
    m.calls += 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("calls", counts),
        ("seen", lambda m: m.seen.append(1)),
        ("bank", lambda m: m.bank.append(torch.ones(1))),
        ("array", lambda m: m.array.fill(1)),
        ("config.counts", lambda m: m.config.counts.update(a=1)),
        ("hidden", lambda m: setattr(m, "hidden", torch.ones(1))),
        ("late", lambda m: m.register_buffer("late", torch.ones(1))),
    ],
)
def test_python_state_is_undone_and_named_once(name, change, wrap):
    model = Custom(lambda m, x: (change(m), m.a(x))[1]).double()
    model.calls, model.seen, model.hidden = 0, [], None
    model.bank, model.array, model.config = (
        collections.deque(),
        np.zeros(2),
        types.SimpleNamespace(counts={}),
    )
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    with pytest.warns(ps.PurestepWarning, match=f"sets {name} during a step") as caught:
        run(wrap(step), init(), batches(3))
    assert len(caught) == 1
    assert (model.calls, model.seen, model.hidden, list(model.buffers())) == (0, [], None, [])
    assert not (model.bank or model.array.any() or model.config.counts)


def test_a_models_own_generator_is_named():
    model = Custom(lambda m, x: m.a(x) * m.generator.random()).double()
    model.generator = np.random.default_rng(0)
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    with pytest.warns(ps.PurestepWarning, match="moves generator on"):
        step(init(), batch())


def test_a_dict_with_lookups_of_its_own_is_watched(wrap):
    class ByType(dict):
        def __setitem__(self, key, value):
            super().__setitem__(type(key).__name__, value)

        def get(self, key):
            return super().get(type(key).__name__)

    model = mlp()
    model.factors = ByType()
    init, step = ps.make_step(
        model, lambda m, b: cross_entropy(m, b) * m.factors.get(m), optim.sgd()
    )
    step, losses = wrap(step), []
    for factor in (1, 2):
        model.factors[model] = factor
        losses.append(float(step(init(), batch())[1]["loss"]))
    assert losses[1] == pytest.approx(2 * losses[0])
