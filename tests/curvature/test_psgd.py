import torch
from torch import nn

from curvature_kit import F64, shaped
from purestep import curvature


def test_psgd_learns_the_inverse_of_a_kronecker_hessian():
    left, right = (
        torch.tensor([[4.0, 1], [1, 1]], dtype=F64),
        torch.tensor([[3.0, -1, 0], [-1, 1, 0.3], [0, 0.3, 0.5]], dtype=F64),
    )
    model = nn.Linear(3, 2, bias=False).double()
    found, _ = shaped(
        model,
        curvature.psgd(0.01, 1),
        [torch.zeros(1)] * 700,
        lambda m, _: (m.weight * (left @ m.weight @ right)).sum() / 2,
    )
    # Newton's step from W is W.
    assert (found[""] - model.weight).norm() < 0.1 * model.weight.norm()
