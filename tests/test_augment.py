import pytest
import torch
from scipy import stats
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal
from purestep import augment


def plain_images(count, size=32):
    """Image i is all i, and so is its label."""
    return torch.arange(count).float().view(-1, 1, 1, 1).repeat(1, 2, size, size), torch.arange(
        count
    )


@pytest.mark.parametrize("alpha", [0.2, 1.0, 4.0])
def test_mixup_draws_lambda_from_the_beta_distribution(alpha):
    labels = torch.arange(8000) % 2
    _, targets = augment.mixup(2, alpha, per_example=True)((torch.zeros(8000, 1), labels))
    shares = targets.gather(1, labels[:, None]).flatten().double()
    # In float32, the draws nearest to 1 round to it.
    assert (
        stats.kstest(
            torch.minimum(shares, 1 - shares).clamp(min=1e-6),
            lambda x: 2 * stats.beta(alpha, alpha).cdf(x),
            alternative="greater",
        ).pvalue
        > 1e-3
    )
    assert shares.var().item() == pytest.approx(stats.beta(alpha, alpha).var(), rel=0.05)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize(
    "alphas", [{"mixup_alpha": 1}, {"cutmix_alpha": 1}, {"mixup_alpha": 1, "cutmix_alpha": 1}]
)
def test_targets_are_mixed_as_much_as_the_pixels(count, per_example, alphas):
    batch = plain_images(count)
    for _ in range(5):
        images, targets = augment.mix(5, per_example=per_example, **alphas)(batch)
        assert_trees_close(images.mean((1, 2, 3)), targets @ torch.arange(5.0))
    assert_trees_equal(batch, plain_images(count))
    assert (len(targets.diagonal().unique()) > 1) == (per_example and count > 1)


def test_an_8_by_8_patch_in_32_by_32():
    inside, share = augment._box(torch.zeros(1, 1, 32, 32), torch.full((200,), 0.9375))
    areas = inside.sum((1, 2, 3))
    assert areas.max() == 64 and areas.min() < 64  # some are clipped at an edge
    assert share[areas == 64].eq(0.9375).all() and torch.equal(share, 1 - areas / 1024)


def test_the_switch_and_the_probability():
    batch = (
        torch.arange(4000).remainder(2).float().view(-1, 1, 1, 1).repeat(1, 1, 8, 8),
        torch.arange(4000) % 2,
    )
    images, _ = augment.mix(
        2, mixup_alpha=5, cutmix_alpha=5, switch=0.25, probability=0.8, per_example=True
    )(batch)
    blended, unchanged = (images % 1 != 0).flatten(1).any(1), (images == batch[0]).flatten(1).all(1)
    assert [blended.float().mean(), unchanged.float().mean()] == pytest.approx([0.6, 0.2], abs=0.03)


def test_label_smoothing_on_a_mapping():
    found = augment.smooth_labels(4, 0.1)(
        {"input": torch.zeros(1), "target": torch.tensor([2]), "id": "a"}
    )
    assert_trees_close(
        found,
        {
            "input": torch.zeros(1),
            "target": torch.tensor([[0.025, 0.025, 0.925, 0.025]]),
            "id": "a",
        },
    )


def test_it_runs_inside_the_step_and_not_in_evaluation(wrap):
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 8))
    init, step = ps.make_step(
        model,
        kit.cross_entropy,
        ps.optim.sgd(0.1),
        augment=augment.mix(8, mixup_alpha=1, cutmix_alpha=1),
    )
    batch = plain_images(8, 4)
    state, metrics = wrap(step)(init(), batch, observe=True)
    sample = metrics["last_batch"]["sample"]
    assert not torch.equal(sample[0], batch[0])
    kit.assert_matches(
        state, kit.by_hand(model, kit.cross_entropy, lambda p: torch.optim.SGD(p, 0.1), [sample])
    )
    assert float(step.evaluate(init(), batch)["loss"]) == pytest.approx(
        kit.cross_entropy(model, batch).item()
    )
