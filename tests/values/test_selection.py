"""`ps.select` in bundles, as on a GPU."""

import copy

import pytest
import torch
from torch.autograd import forward_ad

import purestep as ps
from kit import assert_trees_equal

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("condition", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool]
)
def test_select_keeps_every_bit(dtype, condition, as_on_a_gpu):
    used = as_on_a_gpu()
    values = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-40, -3.0])
    if not dtype.is_floating_point:
        values = torch.tensor([2**63 - 1, -(2**63), 0, -1, 1, 0, 7, 0])
    new = [values.to(dtype).roll(shift) for shift in range(8)] + [values.to(dtype)[0]]
    old = [values.to(dtype).clone() for _ in range(8)] + [values.to(dtype)[5]]
    before = copy.deepcopy((new, old))
    chosen = ps.select(torch.tensor(condition), new, old)
    assert_trees_equal(chosen, new if condition else old, nan_at="*")
    assert_trees_equal((new, old), before, nan_at="*")
    assert used == ["sub", "mul_", "add_"]


def test_select_passes_gradients_and_tangents_on(as_on_a_gpu):
    as_on_a_gpu()
    x, yes, old = torch.ones(2, requires_grad=True), torch.tensor(True), [*torch.zeros(6, 2)]
    sum(ps.select(yes, [x * k for k in range(6)], old)).sum().backward()
    assert x.grad.tolist() == [15, 15]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        total = sum(ps.select(yes, [dual * k for k in range(6)], old))
        assert forward_ad.unpack_dual(total).tangent.tolist() == [15, 15]
