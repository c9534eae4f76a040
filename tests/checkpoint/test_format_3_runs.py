"""Runs that use what format 3 was the first to store go on as unbroken ones do.

write_fixtures.sh wrote them, so what a run computes must never change.
"""

import shutil
import sys
from pathlib import Path

import pytest
import released_runs
import torch
import torchmetrics
from released_runs import END, STOP, batches, cross_entropy, curved, mlp, untimed
from schedulefree import AdamWScheduleFree
from torch import nn

import kit
import purestep as ps
from purestep import curvature, optim
from purestep.optim import _soap

FIXTURES = kit.TESTS / "fixtures" / "format-3" / "features"


def optimizers():
    def signs(grads, slots, params, h, counts):
        return {n: -h["lr"] * grad.sign() / (1 + counts[n]) for n, grad in grads.items()}, slots

    pieces = optim.scale_by_adam(), optim.scale_by_trust_ratio(), optim.momentum(0.5)
    groups = {
        "0.weight": optim.muon(0.05),
        "0.bias": optim.lion(0.01),
        "2.weight": optim.soap(0.01),
        "2.bias": optim.schedule_free_adamw(0.01),
        "3.weight": optim.adafactor(0.01),
        "3.bias": optim.custom(signs, lr=0.01),
        "4.weight": optim.chain(*pieces, optim.scale_by_learning_rate(0.01)),
        "4.bias": optim.from_torch(AdamWScheduleFree, lr=0.01),
    }
    model = mlp(nn.Linear(3, 3), nn.Linear(3, 3))
    init, step = ps.make_step(model, cross_entropy, optim.partition(groups))
    return step, init(), {}


def validated():
    """Stops between two validations, with meters by class, the best two and a scheduled decay."""
    auroc = ps.metrics.from_torchmetrics(torchmetrics.AUROC("multiclass", num_classes=2))

    def with_meters(model, batch):
        scores, target = model(batch[0]), batch[1]
        return cross_entropy(model, batch), {
            "f1": ps.metrics.f1(scores, target, average=None),
            "confusion": ps.metrics.confusion_matrix(scores, target),
            "perplexity": ps.metrics.perplexity(scores, target),
            "auroc": auroc(scores.softmax(-1), target),
        }

    decay = optim.schedules.linear(0.0, 0.9, steps=END)
    init, step = ps.make_step(mlp(), with_meters, optim.sgd(0.1), ema=decay)
    options = {"validate_every": ps.hooks.Every(steps=3), "hooks": [ps.hooks.KeepBest(keep=2)]}
    return step, init(), {"val_data": batches(3)[:2], "config": {"lr": 0.1}, **options}


RUNS = {
    "optimizers": optimizers,
    "validated": validated,
    "ekfac": curved(lambda: curvature.ekfac(0.1, 2, "empirical")),
    "natural_gradient": curved(
        lambda: curvature.natural_gradient(0.1, 2, "empirical", structure="unit")
    ),
    "newton": curved(lambda: curvature.newton(iterations=2), accumulate=1),
}


def train(name, run_dir, steps):
    step, first, options = RUNS[name]()
    state, history = ps.fit(
        step, first, batches(), steps=steps, run_dir=run_dir, keep=1, loggers=[], **options
    )
    best = {path.name: ps.load(path, like=first) for path in run_dir.glob("best/step-*")}
    return state, [untimed(entry) for entry in history], best


def start_soap_in_the_saved_bases(monkeypatch):
    """Its first gradient has rank 1, so each kind of CPU finds other eigenvectors for the rest."""
    (folder,) = (FIXTURES / "optimizers" / "checkpoints").iterdir()
    slot = ps.load(folder, like=optimizers()[1]).opt_state["2.weight"][0].slots["2.weight"]
    bases = [slot["basis1"][None], slot["basis2"][None]]  # not yet refreshed at STOP

    def eigenvectors(gram):
        basis, values = bases.pop(0), torch.linalg.eigvalsh(gram).flip(1)
        torch.testing.assert_close(basis @ basis.mT, torch.eye(3).double()[None])
        torch.testing.assert_close(basis @ gram, values[..., None] * basis, rtol=0, atol=1e-15)
        return basis

    monkeypatch.setattr(_soap, "_eigenvectors", eigenvectors)


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run_finishes_as_an_unbroken_one(name, tmp_path, caplog, monkeypatch):
    resumed = train(name, shutil.copytree(FIXTURES / name, tmp_path / "resumed"), END)
    assert [message.rpartition(", ")[2] for message in caplog.messages] == [f"at step {STOP}."]
    if name == "optimizers":
        start_soap_in_the_saved_bases(monkeypatch)
    kit.assert_trees_close(resumed, train(name, tmp_path / "unbroken", END))


def test_the_runs_cover_every_curvature_method():
    assert set(ps.curvature.__all__) <= RUNS.keys() | released_runs.RUNS.keys()


if __name__ == "__main__":
    for name in RUNS:
        train(name, Path(sys.argv[1], name), STOP)
