"""The tests' own comparisons, which the other tests rely on to notice a NaN."""

import numpy as np
import pytest
import torch

import kit
import purestep as ps

COMPARISONS = ["assert_trees_close", "assert_trees_equal"]
NANS = [
    kit.NAN,
    torch.tensor([1.0, kit.NAN]),
    torch.tensor(complex(0, kit.NAN)),
    np.full(2, np.nan),
]


@pytest.mark.parametrize("name", COMPARISONS)
@pytest.mark.parametrize("nan", NANS)
def test_a_nan_on_both_sides_fails_only_the_strict_comparison(name, nan):
    values = {"a": {"b": nan}}
    getattr(ps.testing, name)(values, values)
    with pytest.raises(AssertionError, match="a/b has a NaN"):
        getattr(kit, name)(values, values)


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_nan_passes_only_where_it_is_expected(name):
    compare, values = getattr(kit, name), {"a": kit.NAN, "b": kit.NAN}
    compare(values, values, nan_at=["a", "b"])
    with pytest.raises(AssertionError, match="b has a NaN"):
        compare(values, values, nan_at="a")


@pytest.mark.parametrize("name", COMPARISONS)
def test_an_expected_nan_must_still_be_on_both_sides(name):
    with pytest.raises(AssertionError):
        getattr(kit, name)({"a": kit.NAN}, {"a": 1.0}, nan_at="a")
