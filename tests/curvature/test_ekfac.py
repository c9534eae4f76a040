import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kit
from curvature_kit import F64, descended, example_gradients, shaped, trained
from kit import assert_trees_close, batch, batches, mlp
from purestep import curvature


def factors(rows, units):
    """B and A, for a Linear whose bias has δ for its gradient, so that g = δaᵀ shows a."""
    grads = rows.view(len(rows), units, -1)
    deltas = grads[..., -1]
    inputs = torch.einsum("nu,nui->ni", deltas, grads) / deltas.square().sum(1, keepdim=True)
    return deltas.T @ deltas, inputs.T @ inputs / len(inputs)


@pytest.mark.parametrize("fisher", ["empirical", "exact"])
@pytest.mark.parametrize(("every", "decay"), [(1, 0.0), (2, 0.6)])
def test_ekfac_matches_dense_kronecker_products(fisher, every, decay):
    model, data, layers = mlp(), batches(5, size=12), [{}, {}]

    def blend(old, new):
        return new if old is None else decay * old + (1 - decay) * new

    def one_layer(own, number, rows, units, slope):
        outer, inner = factors(rows, units)
        own["B"], own["A"] = blend(own.get("B"), outer / 12), blend(own.get("A"), inner)
        if number:
            own["s"] = blend(own["s"], (rows @ own["Q"]).square().sum(0) / 12)
            own["F"] = own["Q"] * own["s"] @ own["Q"].T
        if number % every == 0:
            own["F"] = own.get("F", torch.kron(own["B"], own["A"]))
            own["Q"] = torch.kron(*(torch.linalg.eigh(own[key])[1].contiguous() for key in "BA"))
            own["s"] = (own["Q"].T @ own["F"] @ own["Q"]).diagonal()
        return torch.linalg.solve(own["F"] + 0.05 * torch.eye(len(slope), dtype=F64), slope)

    def direction(number, params, one, slope):
        rows = example_gradients(model, params, one, fisher).split([30, 21], 1)
        parts = zip(layers, rows, (6, 3), slope.split([30, 21]), strict=True)
        return torch.cat([one_layer(own, number, *rest) for own, *rest in parts])

    maker = curvature.ekfac(0.05, every, fisher, statistics_every=1, decay=decay)
    assert_trees_close(trained(model, maker, data, 0.05), descended(model, data, 0.05, direction))


def test_on_a_convolution_the_scales_are_those_of_whole_examples():
    convolution, images = nn.Conv2d(2, 3, 2).double(), torch.randn(6, 2, 3, 3, dtype=F64)
    maker = curvature.ekfac(0.1, 1, "empirical")
    found, _ = shaped(convolution, maker, [images] * 2, lambda m, x: m(x).square().sum() / 12)
    inputs = F.pad(F.unfold(images, 2), (0, 0, 0, 1), value=1.0)
    deltas = convolution(images).detach().flatten(2)
    left, right = (torch.linalg.eigh((x @ x.mT).sum(0))[1] for x in (deltas, inputs))
    turned = left.T @ deltas @ inputs.mT @ right
    expected = left @ (turned.mean(0) / (turned.square().mean(0) + 0.1)) @ right.T
    assert_trees_close(found[""], expected)


def test_rounding_does_not_choose_the_scales_where_a_batch_is_narrower_than_a_layer():
    model, parts = mlp(), [batch(1, seed) for seed in range(6)]
    pairs = [kit.joined(parts[at : at + 2][::-1]) for at in (0, 2, 4)]
    maker = curvature.ekfac(every=1, fisher="empirical")
    assert_trees_close(trained(model, maker, parts, accumulate=2), trained(model, maker, pairs))


def test_the_gradient_is_plain_until_a_refresh_has_been_kept():
    model, data = mlp(), [kit.poisoned(batch()), *batches(3)]
    maker = curvature.ekfac(every=3, statistics_every=1, fisher="empirical")
    assert_trees_close(trained(model, maker, data[:3]), trained(model, None, data[:3]))
    found, plain = trained(model, maker, data), trained(model, None, data)
    assert not torch.allclose(found["0.weight"], plain["0.weight"])
