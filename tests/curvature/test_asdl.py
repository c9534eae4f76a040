"""K-FAC, the natural gradient and Shampoo against ASDL's."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F

import purestep as ps
from curvature_kit import F32, cnn, params_of
from kit import assert_matches, batches, cross_entropy, mlp, run
from purestep import curvature, optim

pytestmark = pytest.mark.filterwarnings(
    "ignore:shampoo leaves the plain", "ignore::FutureWarning", "ignore:Full backward hook"
)


def squared_error(model, batch):
    return (model(batch[0]) - F.one_hot(batch[1], 3)).square().sum(1).mean() / 2


@pytest.fixture
def asdl(monkeypatch):
    # It decorates some helpers with TorchScript, which newer releases of torch lack.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    for name in ("range_push", "range_pop"):  # its marks for a profiler need a CUDA build
        monkeypatch.setattr(torch.cuda.nvtx, name, lambda *_: None)
    return importlib.import_module("asdl")


def with_asdl(model, maker, data, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for inputs, labels in data:
        optimizer.zero_grad()
        maker.setup_loss_call(loss, maker.setup_model_call(model, inputs), labels)
        maker.forward_and_backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("make", [mlp, cnn])
@pytest.mark.parametrize(
    ("fisher", "likelihood"),
    [("empirical", "categorical"), ("exact", "categorical"), ("exact", "gaussian")],
)
def test_kfac_matches_asdl(asdl, make, fisher, likelihood):
    model, data = make(), batches(7)
    maker = curvature.kfac(0.05, 3, fisher, likelihood=likelihood, warmup=2, bias="separate")
    gaussian = likelihood == "gaussian"
    init, step = ps.make_step(
        model, squared_error if gaussian else cross_entropy, optim.sgd(0.02), grads=maker
    )
    state = run(step, init(), data)
    config = asdl.PreconditioningConfig(
        data_size=8, damping=0.05, preconditioner_upd_interval=3, preconditioner_warmup_steps=2
    )
    theirs = asdl.KfacGradientMaker(
        model,
        config,
        fisher_type=asdl.FISHER_EMP if fisher == "empirical" else asdl.FISHER_EXACT,
        loss_type=asdl.LOSS_MSE if gaussian else asdl.LOSS_CROSS_ENTROPY,
    )

    def half_squares(output, labels, reduction="mean"):
        losses = (output - F.one_hot(labels, 3)).square().sum(1) / 2
        return losses.mean() if reduction == "mean" else losses.sum()

    assert_matches(
        state,
        with_asdl(model, theirs, data, half_squares if gaussian else F.cross_entropy),
        atol=1e-7,
    )


@pytest.mark.parametrize("fisher", ["empirical", "exact"])
@pytest.mark.parametrize(
    ("structure", "shape"),
    [("full", "full"), ("layer", "layer_wise"), ("unit", "unit_wise"), ("diagonal", "diag")],
)
def test_natural_gradient_matches_asdl(asdl, structure, shape, fisher, monkeypatch):
    # Its layer-wise matrices lack an attribute that it asks them for.
    monkeypatch.setattr(asdl.SymMatrix, "has_inv", True, raising=False)
    model, data = mlp(), batches(5)
    maker = curvature.natural_gradient(0.05, 2, fisher, structure=structure)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.02), grads=maker)
    state = run(step, init(), data)
    # With an ema_decay of 1 it keeps no old statistics, but inverts after dividing by data_size.
    config = asdl.PreconditioningConfig(
        data_size=8,
        damping=0.05,
        preconditioner_upd_interval=2,
        curvature_upd_interval=2,
        ema_decay=1,
    )
    kind = asdl.FISHER_EMP if fisher == "empirical" else asdl.FISHER_EXACT
    theirs = asdl.NaturalGradientMaker(model, config, kind, shape)
    assert_matches(state, with_asdl(model, theirs, data, F.cross_entropy), atol=1e-7)


@pytest.mark.parametrize("make", [mlp, cnn])
def test_shampoo_matches_asdl(asdl, make, monkeypatch):
    # ASDL's root adds the damping to the stored sum itself, so give it a copy. And its iteration
    # gives up early on some ill-conditioned sums, so damp well.
    root = asdl.precondition.shampoo.ComputePower
    monkeypatch.setattr(
        asdl.precondition.shampoo, "ComputePower", lambda s, *a, **k: root(s.clone(), *a, **k)
    )
    model, data = make().float(), batches(6, dtype=F32)
    start = copy.deepcopy(params_of(model))
    init, step = ps.make_step(
        model, cross_entropy, optim.sgd(0.02), grads=curvature.shampoo(0.1, 2)
    )
    state = run(step, init(), data)
    config = asdl.PreconditioningConfig(damping=0.1, preconditioner_upd_interval=2)
    theirs = params_of(
        with_asdl(model, asdl.ShampooGradientMaker(model, config), data, F.cross_entropy)
    )
    for name, param in state.params.items():
        assert (param - theirs[name]).norm() < 0.01 * (param - start[name]).norm(), name
