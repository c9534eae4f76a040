import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jacrev, vmap

import purestep as ps
from curvature_kit import F32, F64, loss_of, matrices, params_of, shaped
from kit import assert_trees_close, assert_trees_equal, batch, batches, cross_entropy, mlp, run
from purestep import curvature, optim
from purestep.testing import assert_finite


def test_kfac_is_the_inverse_of_the_dense_kronecker_product_with_a_column_of_ones():
    model, (x, y) = mlp(), batch()
    found, _ = shaped(model, curvature.kfac(0.1, fisher="exact"), [(x, y)])
    plain = matrices(grad(loss_of(model))(params_of(model), x, y))["0."]
    hidden = model[0](x).detach()
    chances, slopes = model(x).detach().softmax(1), vmap(jacrev(model[1:]))(hidden).detach()
    outer = (
        slopes.mT @ (chances.diag_embed() - chances[:, :, None] * chances[:, None]) @ slopes
    ).mean(0)
    inner = F.pad(x, (0, 1), value=1).T @ F.pad(x, (0, 1), value=1) / 8
    pi = (inner.trace() / 5 / (outer.trace() / 6)).sqrt()
    dense = torch.kron(
        outer + 0.1**0.5 / pi * torch.eye(6, dtype=F64),
        inner + 0.1**0.5 * pi * torch.eye(5, dtype=F64),
    )
    assert_trees_close(found["0."], torch.linalg.solve(dense, plain.flatten()).view(6, 5))


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_the_sampled_fisher_approaches_the_exact(likelihood):
    model, data = mlp(), [batch(20_000)]
    model[2].weight.data *= 4
    sampled, exact = (
        shaped(model, curvature.kfac(fisher=kind, likelihood=likelihood), data)[
            1
        ].grads_state.own.slots
        for kind in ("mc", "exact")
    )
    for name in exact:
        assert 0 < (sampled[name]["B"] - exact[name]["B"]).norm() < 0.05 * exact[name]["B"].norm()


def test_kfac_on_a_sequence_sums_over_positions():
    model, x, target = (
        nn.Linear(3, 2).double(),
        torch.randn(4, 5, 3, dtype=F64),
        torch.randn(4, 5, 2, dtype=F64),
    )
    _, state = shaped(
        model,
        curvature.kfac(fisher="empirical"),
        [x],
        lambda m, x: (m(x) * target).sum((1, 2)).mean(),
    )
    slot, rows = state.grads_state.own.slots["weight"], F.pad(x, (0, 1), value=1).flatten(0, 1)
    assert_trees_close(
        (slot["A"], slot["B"]),
        (rows.T @ rows / 20, target.flatten(0, 1).T @ target.flatten(0, 1) / 4),
    )


def test_a_of_4_and_b_of_1_divide_the_gradient_by_4_41():
    model, root = nn.Linear(2, 2, bias=False).double(), 2**0.5 * torch.eye(2, dtype=F64)
    found, _ = shaped(
        model,
        curvature.kfac(0.01, fisher="empirical"),
        [2 * root],
        lambda m, x: (m(x) * root).sum(1).mean(),
    )
    assert_trees_close(found[""], 2 * torch.eye(2, dtype=F64) / 4.41)


def changes(maker, key):
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(), grads=maker)
    state, moved = init(), []
    for at, one in enumerate(batches(10)):
        old, (state, _) = state.grads_state.own.slots["0.weight"][key], step(state, one)
        moved += [at] * (not torch.equal(old, state.grads_state.own.slots["0.weight"][key]))
    return moved


def test_the_refresh_schedule():
    assert changes(curvature.kfac(every=3, warmup=2), "A_inv") == [0, 1, 2, 5, 8]


def test_statistics_and_inverses_can_have_their_own_schedules():
    two_rates = curvature.kfac(every=6, statistics_every=2, decay=0.9)
    assert (changes(two_rates, "A"), changes(two_rates, "A_inv")) == ([0, 2, 4, 6, 8], [0, 6])


def test_statistics_are_a_moving_average():
    model, data = mlp(), batches(2)
    first, second, both = (
        shaped(model, curvature.kfac(every=1, decay=0.75), d)[1].grads_state.own.slots["0.weight"][
            "A"
        ]
        for d in (data[:1], data[1:], data)
    )
    assert_trees_close(both, 0.75 * first + 0.25 * second)


def test_only_a_refresh_factorises_and_it_does_so_in_float32():
    graphs = []
    init, step = ps.make_step(
        mlp(F32),
        cross_entropy,
        optim.sgd(),
        grads=curvature.kfac(every=3),
        precision=ps.Precision(torch.bfloat16),
    )
    state = run(
        ps.jit(step, strict=True, backend=lambda g, _: (graphs.append(g.code), g.forward)[1]),
        init(),
        batches(7, dtype=F32),
    )
    assert ["cholesky" in code for code in graphs] == [True, False]
    assert state.grads_state.own.slots["0.weight"]["A_inv"].dtype is F32


def test_a_failed_factorisation_keeps_the_last_good_one_and_is_counted(wrap):
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(), grads=curvature.kfac(every=1))
    step = wrap(step)
    good, _ = step(init(), batch())
    singular = torch.zeros(8, 4, dtype=F64), batch()[1]
    state, metrics = step(optim.with_hyperparams(good, damping=0.0), singular)
    assert_trees_equal(
        state.grads_state.own.slots["0.weight"], good.grads_state.own.slots["0.weight"]
    )
    assert metrics["curvature_failures"] >= 1 and not metrics["skipped"]
    assert_finite(state)


def test_layers_left_alone_are_named_once_and_get_the_plain_gradient():
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True), nn.LayerNorm(3)).double()
    with pytest.warns(
        ps.PurestepWarning, match="kfac leaves the plain gradient to 2.weight, 2.bias"
    ) as caught:
        init, step = ps.make_step(model, cross_entropy, optim.sgd(1.0), grads=curvature.kfac())
        state, _ = step(init(), batch()), init()
    plain = grad(loss_of(model))(params_of(model), *batch())
    assert len(caught) == 1
    assert_trees_close(model[2].weight - state[0].params["2.weight"], plain["2.weight"])


def test_kfac_finds_the_classes_of_a_segmentation():
    class ChannelsLast(nn.Sequential):
        def forward(self, x):
            return super().forward(x).permute(0, 2, 3, 1).flatten(1, 2)

    layer, data = (
        nn.Conv2d(2, 3, 1).double(),
        [(torch.randn(4, 2, 5, 5, dtype=F64), torch.randint(3, (4, 5, 5)))],
    )
    first = shaped(nn.Sequential(layer), curvature.kfac(fisher="exact"), data)[0]
    last = shaped(
        ChannelsLast(layer),
        curvature.kfac(fisher="exact"),
        data,
        lambda m, b: F.cross_entropy(m(b[0]).mT, b[1].flatten(1)),
    )[0]
    assert_trees_close(first, last)


def test_kfac_refuses_a_prediction_that_comes_from_a_softmax():
    with pytest.raises(ValueError, match="comes from a Softmax"):
        shaped(mlp().append(nn.Softmax(1)), curvature.kfac(), [batch()])


def test_kfac_refuses_a_squared_error_under_the_categorical_likelihood():
    with pytest.raises(ValueError, match="squared error"):
        shaped(mlp(), curvature.kfac(), [batch()], lambda m, b: F.mse_loss(m(b[0]), b[0][:, :3]))


def test_kfac_names_the_layers_that_the_prediction_does_not_depend_on():
    with pytest.warns(ps.PurestepWarning, match="does not depend on 0.0.weight"):
        shaped(
            nn.ModuleList([mlp(), mlp()]),
            curvature.kfac(),
            [batch()],
            lambda m, b: cross_entropy(m[0], b) + m[1](b[0]).mean(),
        )
