import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kit
import purestep as ps
from curvature_kit import (
    F64,
    cnn,
    descended,
    example_gradients,
    flat,
    matrices,
    params_of,
    trained,
)
from kit import assert_trees_close, batch, batches, cross_entropy, mlp
from purestep import curvature, optim
from purestep.curvature import _linalg, _memory

STRUCTURES = ("full", "layer", "unit", "diagonal")


def normalised():
    """With sequences, a layer that has no bias, and each kind of normalisation."""
    frozen_statistics = nn.BatchNorm1d(2).eval()
    frozen_statistics.running_mean += 0.3
    layers = [nn.Unflatten(1, (2, 2)), nn.Linear(2, 3, bias=False), nn.LayerNorm(3), nn.Tanh()]
    layers += [nn.GroupNorm(1, 2), nn.RMSNorm(3), frozen_statistics, nn.Flatten(), nn.Linear(6, 3)]
    return nn.Sequential(*layers).double()


def kept(structure, params):
    """The entries of the whole matrix that a structure has."""
    sizes = []
    for units, width in (matrix.shape for matrix in matrices(params).values()):
        sizes += {"unit": [width] * units, "diagonal": [1] * units * width}.get(
            structure, [units * width]
        )
    sizes = [sum(sizes)] if structure == "full" else sizes
    return torch.block_diag(*(torch.ones(size, size) for size in sizes))


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(
    ("make", "fisher"), [(mlp, "exact"), (cnn, "empirical"), (normalised, "exact")]
)
def test_each_structure_matches_a_dense_solution(make, fisher, structure):
    model, data, memory = make(), batches(4, size=4), {}

    def direction(number, params, one, slope):
        rows = example_gradients(model, params, one, fisher)
        new = rows.T @ rows / 4 * kept(structure, params)
        memory["mean"] = 0.7 * memory.get("mean", new) + 0.3 * new
        if number % 2 == 0:
            memory["damped"] = memory["mean"] + 0.05 * torch.eye(len(new), dtype=F64)
        return torch.linalg.solve(memory["damped"], slope)

    maker = curvature.natural_gradient(
        0.05, 2, fisher, structure=structure, statistics_every=1, decay=0.7
    )
    assert_trees_close(trained(model, maker, data, 0.02), descended(model, data, 0.02, direction))


def test_sampled_labels_estimate_the_exact_matrix():
    model, one = mlp(), batch(4)
    maker = curvature.natural_gradient(structure="full")
    init, step = ps.make_step(model, cross_entropy, optim.sgd(), grads=maker)
    found = step(init(), kit.joined([one] * 2000))[0].grads_state.own.slots["*"]["F"][0]
    rows = example_gradients(model, params_of(model), one, "exact")
    assert 0 < (found - rows.T @ rows / 4).norm() < 0.05 * found.norm()


def test_a_batch_norm_that_trains_has_a_block_for_each_channel():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    maker = curvature.natural_gradient(fisher="empirical", structure="unit")
    init, step = ps.make_step(model, cross_entropy, optim.sgd(), grads=maker)
    (inputs, labels), state = batch(), step(init(), batch())[0]
    logits = model(inputs).detach()  # the first weights are 1 and the biases 0
    errors = logits.softmax(1) - F.one_hot(labels)
    rows = torch.stack([errors * logits, errors], 2)
    expected = torch.einsum("nci,ncj->cij", rows, rows) / 8
    assert_trees_close(state.grads_state.own.slots["1.weight"]["F"], expected)
    assert state.buffers["1.num_batches_tracked"] == 1


def test_the_diagonal_is_the_same_when_formed_in_pieces(monkeypatch):
    model, maker = cnn(), curvature.natural_gradient(fisher="empirical")
    whole = trained(model, maker, [batch()])
    monkeypatch.setattr(_linalg, "_FORMED_AT_ONCE", 20)
    assert_trees_close(trained(model, maker, [batch()]), whole)


class Bypassing(nn.Module):
    """One layer is never used, and one is used without being called."""

    def __init__(self):
        super().__init__()
        self.unused, self.bypassed, self.body = nn.Linear(2, 2), nn.Linear(4, 4), mlp()

    def forward(self, x):
        return self.body(F.linear(x, self.bypassed.weight, self.bypassed.bias))


@pytest.mark.filterwarnings("ignore:.*unused")
def test_a_full_matrix_leaves_out_the_layers_that_are_not_called(wrap):
    model, one = Bypassing().double(), batch()
    maker = curvature.natural_gradient(fisher="exact", structure="full")
    with pytest.warns(ps.PurestepWarning, match="plain gradient to bypassed.weight, bypassed.bias"):
        found = trained(model, maker, [one], wrap=wrap)
    body = trained(model.body, maker, [(model.bypassed(one[0]).detach(), one[1])])
    expected = trained(model, None, [one]) | {f"body.{name}": v for name, v in body.items()}
    assert_trees_close(found, expected)


@pytest.mark.parametrize("structure", ["full", "unit"])
def test_a_layer_that_only_some_micro_batches_use_counts_as_in_the_whole_batch(structure):
    model = nn.ModuleDict({"always": nn.Linear(4, 3), "some": nn.Linear(4, 3)}).double()

    def loss_fn(model, batch):
        inputs, labels, chosen = batch
        extra = model.some(inputs) * chosen if chosen.any() else 0
        return F.cross_entropy(model.always(inputs) + extra, labels)

    parts = [(*batch(3), torch.ones(3, 1)), (*batch(5, 1), torch.zeros(5, 1))]
    maker = curvature.natural_gradient(fisher="empirical", structure=structure)
    assert_trees_close(
        trained(model, maker, parts, loss_fn=loss_fn, accumulate=2),
        trained(model, maker, [kit.joined(parts)], loss_fn=loss_fn),
    )


def test_a_matrix_that_cannot_fit_is_refused_by_make_step(monkeypatch):
    model = nn.Sequential(nn.Linear(999, 1000), nn.Linear(1000, 2))

    def make(structure):
        maker = curvature.natural_gradient(structure=structure)
        return ps.make_step(model, cross_entropy, optim.sgd(), grads=maker)

    for structure in ("full", "layer"):
        with pytest.raises(
            ValueError, match=r"1,002,002 weights takes 4.0 TB.*'diagonal' \(4.0 MB"
        ):
            make(structure)
    monkeypatch.setattr(_memory, "capacity", lambda device: 30e9)
    with pytest.raises(ValueError, match=r"takes 4.0 GB.* has 30.0 GB. Use structure='diagonal'"):
        make("unit")
    model[0].requires_grad_(False)
    make("full")


def test_a_failed_inversion_keeps_the_last_matrix():
    model, maker = mlp(), curvature.natural_gradient(0.0, 1, "empirical", structure="layer")
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), grads=maker)
    state, metrics = step(init(), batch(2))
    assert metrics["curvature_failures"] == 2
    assert_trees_close(flat(state.params), flat(trained(model, None, [batch(2)])))


@pytest.mark.parametrize("method", [curvature.natural_gradient, curvature.ekfac])
def test_examples_that_cannot_be_told_apart_are_loud(method):
    def attempt(fisher, loss_fn):
        trained(mlp(), method(fisher=fisher), [torch.ones(2, 5, 4, dtype=F64)], loss_fn=loss_fn)

    with pytest.raises(ValueError, match=r"one prediction for each example.*fisher='mc'"):
        attempt("exact", lambda model, x: model(x).logsumexp(-1).mean())
    with pytest.warns(ps.PurestepWarning, match="takes the first axis at"):
        attempt("mc", lambda model, x: model(x.transpose(0, 1)).logsumexp(-1).mean())


@pytest.mark.filterwarnings("ignore:.*takes the first axis")
def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"structure must be one of \('full', 'layer'"):
        curvature.natural_gradient(structure="kron")
    with pytest.raises(ValueError, match="fisher must be one of"):
        curvature.natural_gradient(fisher="true")
    model = nn.Sequential(nn.Linear(4, 4), nn.Flatten(0, 1), nn.Linear(4, 3))
    maker = curvature.natural_gradient(structure="full")
    with pytest.raises(ValueError, match=r"that of 2\.weight has another length"):
        trained(model, maker, [torch.ones(2, 5, 4)], loss_fn=lambda m, x: m(x).mean())


def test_a_loss_of_independent_labels_is_refused():
    def loss_fn(model, x):
        return torch.nn.functional.binary_cross_entropy_with_logits(model(x), x.sigmoid())

    grads = ps.curvature.natural_gradient()
    init, step = ps.make_step(torch.nn.Linear(3, 3), loss_fn, ps.optim.sgd(), grads=grads)
    with pytest.raises(ValueError, match="each output as a label of its own"):
        step(init(), torch.randn(4, 3))
