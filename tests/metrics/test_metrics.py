import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from sklearn import metrics as sk

import kit
import purestep as ps
from purestep import metrics
from purestep.testing import splits

GENERATOR = torch.Generator().manual_seed(0)
DATA = {
    "scores": torch.randn(40, 5, generator=GENERATOR, dtype=torch.float64),
    "classes": torch.arange(40) % 5,
    "tags": (torch.rand(40, 5, generator=GENERATOR) < 0.4).long().index_fill(1, torch.tensor(0), 1),
    "logits": torch.randn(40, generator=GENERATOR, dtype=torch.float64).round(
        decimals=1
    ),  # with ties
    "labels": (torch.rand(40, generator=GENERATOR) < 0.3).long(),
    "weights": torch.rand(40, generator=GENERATOR, dtype=torch.float64),
}


def top(d, k):
    return torch.zeros_like(d["tags"]).scatter(1, d["scores"].topk(k).indices, 1)


def entropy_ratio(d):
    rate = (d["labels"] * d["weights"]).sum() / d["weights"].sum()
    losses = (
        sk.log_loss(d["labels"], p, sample_weight=d["weights"])
        for p in (d["logits"].sigmoid(), rate.expand(40))
    )
    return next(losses) / next(losses)


METERS = {
    "accuracy": (
        lambda d: metrics.accuracy(d["scores"], d["classes"]),
        lambda d: sk.accuracy_score(d["classes"], d["scores"].argmax(1)),
    ),
    "top 3": (
        lambda d: metrics.accuracy(d["scores"], d["classes"], 3),
        lambda d: sk.top_k_accuracy_score(d["classes"], d["scores"], k=3),
    ),
    "soft top 2": (
        lambda d: metrics.accuracy(
            d["scores"],
            0.7 * F.one_hot(d["classes"], 5).double()
            + 0.3 * F.one_hot(4 - d["classes"], 5).double(),
            2,
        ),
        lambda d: sum(
            w * sk.top_k_accuracy_score(c, d["scores"], k=2)
            for w, c in ((0.7, d["classes"]), (0.3, 4 - d["classes"]))
        ),
    ),
    "precision": (
        lambda d: metrics.precision_at_k(d["scores"], d["tags"], 2),
        lambda d: sk.precision_score(d["tags"], top(d, 2), average="micro"),
    ),
    "recall": (
        lambda d: metrics.recall_at_k(d["scores"], d["tags"], 2),
        lambda d: sk.recall_score(d["tags"], top(d, 2), average="micro"),
    ),
    "auc": (
        lambda d: metrics.roc_auc(d["logits"], d["labels"]),
        lambda d: sk.roc_auc_score(d["labels"], d["logits"]),
    ),
    "weighted auc": (
        lambda d: metrics.roc_auc(d["logits"][:, None], d["labels"], d["weights"]),
        lambda d: sk.roc_auc_score(d["labels"], d["logits"], sample_weight=d["weights"]),
    ),
    "binned auc": (
        lambda d: metrics.roc_auc(d["logits"], d["labels"], bins=7),
        lambda d: sk.roc_auc_score(d["labels"], (d["logits"].sigmoid() * 7).floor()),
    ),
    "entropy": (
        lambda d: metrics.normalized_entropy(d["logits"], d["labels"], d["weights"]),
        entropy_ratio,
    ),
    "mean": (
        lambda d: metrics.weighted_mean(d["logits"].abs(), d["weights"]),
        lambda d: sk.mean_absolute_error(d["logits"], 0 * d["logits"], sample_weight=d["weights"]),
    ),
}


@pytest.mark.parametrize("name", METERS)
@given(parts=splits(DATA))
def test_merged_meters_match_scikit_learn(name, parts):
    ours, theirs = METERS[name]
    expected = pytest.approx(theirs(DATA), rel=1e-9)
    assert float(functools.reduce(lambda a, b: a.merge(b), map(ours, parts))) == expected
    assert (
        ps.evaluate(lambda state, part: {"it": ours(part)}, ps.TrainState({}), parts)["it"]
        == expected
    )


def test_all_meters_compile():
    found = kit.traced(lambda d: {name: ours(d) for name, (ours, _) in METERS.items()})(DATA)
    assert {n: float(m) for n, m in found.items()} == pytest.approx(
        {n: m[1](DATA) for n, m in METERS.items()}
    )


def test_auc_of_the_small_case_and_of_one_class():
    scores = torch.tensor([0.1, 0.4, 0.35, 0.8])
    assert float(metrics.roc_auc(scores, torch.tensor([0, 0, 1, 1]))) == 0.75
    assert math.isnan(float(metrics.roc_auc(scores, torch.ones(4))))


def test_sample_weights_in_the_objective_and_in_the_report():
    def loss_fn(model, batch):
        losses, weights = batch[0] * model.weight.sum(), batch[1]
        return (weights * losses).mean(), {"reported": metrics.weighted_mean(losses, weights)}

    model = torch.nn.LayerNorm(1)
    init, step = ps.make_step(model, loss_fn, ps.optim.sgd())
    _, found = step(init(), (torch.tensor([1.0, 3.0]), torch.tensor([1.0, 3.0])))
    assert (float(found["loss"]), float(found["reported"])) == (5, 2.5)


def test_counts_stay_exact_past_2_to_the_24():
    big, one = (
        ps.Mean(torch.tensor(2.0**24), torch.tensor(2.0**24)),
        ps.Mean(torch.tensor(0.0), torch.tensor(1.0)),
    )
    assert int(big.merge(one).weight) == 2**24 + 1
    found = ps.evaluate(lambda state, meter: {"it": meter}, ps.TrainState({}), [big, one])
    assert found["it"] == 2**24 / (2**24 + 1)


def test_ignored_targets_are_not_counted():
    assert float(metrics.accuracy(torch.eye(3), torch.tensor([0, -100, 0]))) == 0.5


class Largest(metrics.Meter):
    value: torch.Tensor

    def compute(self):
        return self.value

    def merge(self, other):
        return Largest(torch.maximum(self.value, other.value))


def test_a_users_meter_compiles_and_survives_resume(tmp_path):
    init, step = ps.make_step(
        kit.mlp(),
        lambda m, b: (kit.cross_entropy(m, b), {"largest": Largest(b[0].max())}),
        ps.optim.sgd(),
    )
    data, fast = sorted(kit.batches(5), key=lambda b: -b[0].max()), kit.traced(step)
    for stop in (2, 5):
        _, history = ps.fit(fast, init(), data, steps=stop, run_dir=tmp_path, loggers=[])
    assert history[0]["largest"] == float(data[0][0].max())


def test_labels_other_than_0_and_1_are_never_scored():
    scores = torch.tensor([0.1, 0.4, 0.35, 0.8, 0.9])
    assert float(metrics.roc_auc(scores, torch.tensor([0, 0, 1, 1, -100]))) == 0.75
    signs = torch.tensor([-1, -1, 1, 1, 1])
    with pytest.raises(ValueError, match="not -1"):
        metrics.roc_auc(scores, signs)
    assert math.isnan(float(kit.traced(metrics.roc_auc)(scores, signs)))


@pytest.mark.filterwarnings("ignore:The loss or its gradient")
def test_a_skipped_batch_stays_out_of_a_users_meter():
    init, step = ps.make_step(
        torch.nn.Linear(1, 1), lambda m, x: (m(x).sum(), {"it": Largest(x.max())}), ps.optim.sgd()
    )
    _, history = ps.fit(
        step, init(), [torch.tensor([x]) for x in (-2.0, kit.NAN, -3.0)], loggers=[]
    )
    assert history[0]["it"] == -2
