import pytest
import torch
from torch import nn

from curvature_kit import F64, shaped
from kit import assert_trees_close
from purestep import curvature

pytestmark = pytest.mark.filterwarnings(
    "ignore:shampoo leaves the plain", "ignore::FutureWarning", "ignore:Full backward hook"
)


def linear_loss(model, slope):
    return (model.weight * slope).sum()


def test_shampoos_first_step_on_diag_3_4_is_the_identity():
    found, _ = shaped(
        nn.Linear(2, 2, bias=False).double(),
        curvature.shampoo(0.0),
        [torch.tensor([3.0, 4.0], dtype=F64).diag()],
        linear_loss,
    )
    assert_trees_close(found[""], torch.eye(2, dtype=F64))


@pytest.mark.parametrize("graft", [False, True])
def test_shampoo_in_blocks_matches_scipy(graft):
    from scipy.linalg import fractional_matrix_power

    slopes = list(torch.randn(3, 5, 7, dtype=F64))
    found, _ = shaped(
        nn.Linear(7, 5, bias=False).double(),
        curvature.shampoo(0.01, 1, block_size=4, graft=graft),
        slopes,
        linear_loss,
    )

    def root(total):
        damped = total + 0.01 * torch.linalg.matrix_norm(total, 2) * torch.eye(
            len(total), dtype=F64
        )
        return torch.tensor(fractional_matrix_power(damped.numpy(), -0.25).real)

    expected = torch.empty(5, 7, dtype=F64)
    for place in [
        (rows, columns) for rows in (slice(4), slice(4, 5)) for columns in (slice(4), slice(4, 7))
    ]:
        blocks = [slope[place] for slope in slopes]
        expected[place] = (
            root(sum(b @ b.T for b in blocks)) @ blocks[-1] @ root(sum(b.T @ b for b in blocks))
        )
    assert_trees_close(found[""], expected * (slopes[-1].norm() / expected.norm() if graft else 1))
