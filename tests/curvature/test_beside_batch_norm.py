"""BatchNorm makes some means zero but for rounding. No method may learn from that rounding."""

import pytest
import torch
from torch import nn

import purestep as ps
from kit import assert_trees_close, batches, cross_entropy, run, traced
from purestep import curvature, optim

MODELS = {
    "feeds it": lambda: [nn.Linear(4, 6), nn.BatchNorm1d(6, affine=False), nn.Tanh()],
    "between two": lambda: [
        nn.BatchNorm1d(4, affine=False),
        nn.Linear(4, 6, bias=False),
        nn.BatchNorm1d(6, affine=False),
        nn.Tanh(),
    ],
    "follows it": lambda: [nn.BatchNorm1d(4, affine=False), nn.Linear(4, 6, bias=False), nn.Tanh()],
    "a convolution": lambda: [
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 3, (1, 2)),
        nn.BatchNorm2d(3, affine=False),
        nn.Tanh(),
        nn.Flatten(),
    ],
}


def built(name, maker, dtype):
    model = nn.Sequential(*MODELS[name](), nn.Linear(6, 3)).to(dtype)
    return ps.make_step(model, cross_entropy, optim.sgd(0.1), grads=maker)


def reversed_rows(data):
    """The same batches, whose sums round in another way."""
    return [(inputs.flip(0), labels.flip(0)) for inputs, labels in data]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
def test_kbfgs_does_not_magnify_rounding(name, dtype, atol):
    init, step = built(name, curvature.kbfgs(every=1), dtype)
    data = batches(8, size=16, dtype=dtype)
    one, other = (run(step, init(), rows).params for rows in (data, reversed_rows(data)))
    assert_trees_close(one, other, atol=atol, rtol=0)


@pytest.mark.filterwarnings("ignore:shampoo leaves the plain gradient")
@pytest.mark.parametrize("method", ["kfac", "shampoo", "psgd"])
def test_nor_do_the_other_methods(method):
    options = {"fisher": "empirical"} if method == "kfac" else {}  # sampled labels follow the rows
    init, step = built("between two", getattr(curvature, method)(every=1, **options), torch.float64)
    data = batches(5, size=16)
    one, other = (run(step, init(), rows).params for rows in (data, reversed_rows(data)))
    assert_trees_close(one, other, atol=1e-9, rtol=0)


def test_a_layer_that_feeds_it_learns_the_damping_alone():
    """The change of its mean gradient is zero, so the secant equation is H·√λ·s = s."""
    init, step = built("feeds it", curvature.kbfgs(0.25, every=1), torch.float64)
    first, second = batches(2, size=16)
    before = init()
    middle, _ = step(before, first)
    moved = {name: middle.params[name] - before.params[name] for name in before.params}
    s = moved["0.weight"] @ second[0].mean(0) + moved["0.bias"]
    outer = step(middle, second)[0].grads_state.own.slots["0.weight"]["H_B"]
    assert_trees_close(outer @ (0.5 * s), s)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_kbfgs_equals_eager(backend):
    init, step = built("feeds it", curvature.kbfgs(every=1), torch.float32)
    data = batches(8, size=16, dtype=torch.float32)
    one, other = (run(f, init(), data).params for f in (step, traced(step, backend=backend)))
    assert_trees_close(one, other, atol=1e-4, rtol=0)
