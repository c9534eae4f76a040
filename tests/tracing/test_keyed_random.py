import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import purestep as ps
from kit import assert_trees_equal, traced

DRAWS = {
    "rand": (lambda x: torch.rand_like(x), stats.uniform()),
    "randn": (lambda x: torch.randn(x.shape), stats.norm()),
    "normal_": (lambda x: x.clone().normal_(2, 3), stats.norm(2, 3)),
    "uniform_": (lambda x: x.clone().uniform_(-1, 3), stats.uniform(-1, 4)),
    "exponential_": (lambda x: x.clone().exponential_(2), stats.expon(scale=0.5)),
    "randint": (lambda x: torch.randint(3, 9, x.shape) + torch.rand_like(x), stats.uniform(3, 6)),
    "randperm": (lambda x: torch.randperm(len(x)).float(), stats.uniform(0, 2**14)),
    "dropout": (lambda x: F.dropout(x, 0.25) * 0.75, stats.bernoulli(0.75)),
    "gamma, which has no formula": (lambda x: torch._standard_gamma(x * 3), stats.gamma(3)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_compiled_random_numbers_have_their_distribution_and_follow_the_state(name):
    draw, distribution = DRAWS[name]

    def function(state, x):
        with ps.randomness(state):
            return draw(x), draw(x)

    fast, state, ones = traced(function), ps.TrainState({}), torch.ones(2**14)
    before = torch.get_rng_state()
    (first, second), (later, _) = fast(state, ones), fast(state.replace(step=1), ones)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(7)
    assert torch.equal(fast(state, ones)[0], first)
    if name == "dropout":
        assert stats.binomtest(int(first.sum().round()), 2**14, 0.75).pvalue > 1e-3
    else:
        assert stats.kstest(first, distribution.cdf).pvalue > 1e-3
    for other in (second, later, first.roll(1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.03


@pytest.mark.slow
@pytest.mark.smoke
def test_inductor_gives_the_bits_of_a_hash_and_of_its_lookalikes():
    def function(state, x):
        own = x + 1
        before = own >> 3
        own.mul_(5)
        shared = x >> 7
        with ps.randomness(state):
            drawn = torch.randint_like(x, 2**40)
        return drawn, x ^ (x >> 9), own ^ before, x ^ shared, shared, x ^ (own >> 2)

    numbers = torch.randint(-(2**50), 2**50, (7, 37), generator=torch.Generator().manual_seed(0))
    state = ps.TrainState({})
    found = ps.jit(function, strict=True)(state, numbers.T)
    assert_trees_equal(found[0], traced(function)(state, numbers.T)[0])
    assert_trees_equal(found[1:], function(state, numbers.T)[1:])
