import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from curvature_kit import F64, cnn, loss_of, matrices, params_of, shaped
from kit import assert_trees_close, batch, mlp
from purestep import curvature


@pytest.mark.parametrize(
    "options",
    [{"padding": "same", "padding_mode": "reflect", "dilation": 2}, {"stride": 2, "padding": 1}],
)
def test_a_convolutions_patches_give_its_gradient(options):
    model, data = nn.Conv2d(2, 3, (2, 3), **options).double(), [torch.randn(1, 2, 5, 6, dtype=F64)]
    _, state = shaped(
        model, curvature.seng(examples=1, rank=32), data, lambda m, x: m(x).sin().sum()
    )
    slot = state.grads_state.own.slots["weight"]
    expected = grad(lambda p: functional_call(model, p, data[0]).sin().sum())(params_of(model))
    assert_trees_close(slot["deltas"][0].T @ slot["inputs"][0], matrices(expected)[""])


@pytest.mark.parametrize(("make", "examples"), [(mlp, 16), (mlp, 5), (cnn, 8)])
def test_seng_solves_the_dense_damped_empirical_fisher(make, examples):
    model, first, later = make(), batch(), batch(3, seed=1)
    found, _ = shaped(model, curvature.seng(0.1, examples=examples, rank=3), [first, later])
    each = vmap(grad(loss_of(model)), (None, 0, 0))(
        params_of(model), first[0][:examples, None], first[1][:examples, None]
    )
    plain = matrices(grad(loss_of(model))(params_of(model), *later))
    for layer, rows in matrices(each, lead=1).items():
        rows = rows.flatten(1)
        fisher = rows.T @ rows / len(rows) + 0.1 * torch.eye(rows.shape[1], dtype=F64)
        assert_trees_close(
            found[layer].flatten(), torch.linalg.solve(fisher, plain[layer].flatten())
        )


def test_sengs_sketch_approximates_the_exact_step():
    model, data = nn.Linear(400, 3).double(), [(torch.randn(8, 400, dtype=F64), batch()[1])]
    sketched, exact, plain = (
        shaped(model, maker, data)[0][""]
        for maker in (curvature.seng(5.0, sketch=200), curvature.seng(5.0), None)
    )
    assert 0 < (sketched - exact).norm() < 0.1 * (plain / 5 - exact).norm()
