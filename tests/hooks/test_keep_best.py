"""The best state stays, whatever happens to the run's history."""

from unittest import mock

import pytest
import torch

import kit
import purestep as ps
from purestep._checkpoint import checkpoint
from purestep.hooks import Call, Every, KeepBest

MODEL, DATA = kit.mlp(), kit.batches(2)
INIT, STEP = ps.make_step(MODEL, kit.cross_entropy, ps.optim.sgd(0.1))


def fit(losses, *hooks, **options):
    def scripted(state, batch):
        return {"loss": losses[int(state.epoch)], "gain": -losses[int(state.epoch)]}

    validation = {"val_data": DATA[:1], "eval_step": scripted, "epochs": len(losses)}
    ps.fit(STEP, INIT(), DATA, hooks=hooks, loggers=[], **validation | options)


def assert_is_of(folder, epochs):
    expected = kit.by_hand(
        MODEL, kit.cross_entropy, lambda p: torch.optim.SGD(p, 0.1), DATA * epochs
    )
    kit.assert_matches(ps.load(folder, INIT()), expected)


@pytest.mark.parametrize("monitor", [("val/loss", "min"), ("val/gain", "max")])
def test_a_second_fit_replaces_the_best_only_with_a_better_one(tmp_path, caplog, monitor):
    fit([3, 1, 2], KeepBest(*monitor, path=tmp_path))
    fit([2, 3, 1.5], KeepBest(*monitor, path=tmp_path))
    assert_is_of(tmp_path, 2)
    assert "only a better one will replace" in caplog.text
    fit([2, 3, 0.5], KeepBest(*monitor, path=tmp_path))
    assert_is_of(tmp_path, 3)


def test_the_value_of_another_monitor_is_no_bar(tmp_path):
    fit([3, 1], KeepBest("val/gain", path=tmp_path))
    fit([3, 1], KeepBest(path=tmp_path))
    assert_is_of(tmp_path, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_hook_that_raises_after_the_best_epoch_does_not_lose_it(tmp_path, order):
    failing = Call(lambda run: 1 / 0, Every(epochs=2))
    with pytest.raises(ZeroDivisionError):
        fit([3, 1, 2], *[failing, KeepBest()][::order], run_dir=tmp_path)
    assert_is_of(tmp_path / "best", 2)
    fit([3, 1, 2], KeepBest(), run_dir=tmp_path)
    assert_is_of(tmp_path / "best", 2)


def test_a_best_that_could_not_be_written_is_written_on_resuming(tmp_path):
    def write(folder, state, run, *rest, real=checkpoint.write):
        if folder.name == "best" and state.epoch == 2:
            raise OSError("no space")
        real(folder, state, run, *rest)

    with mock.patch.object(checkpoint, "write", write), pytest.raises(OSError, match="no space"):
        fit([3, 1, 2], KeepBest(), run_dir=tmp_path)
    fit([3, 1, 2], KeepBest(), run_dir=tmp_path)
    assert_is_of(tmp_path / "best", 2)


def test_a_run_that_goes_back_to_an_older_checkpoint_keeps_the_later_best(tmp_path):
    fit([3, 2, 1], KeepBest(), run_dir=tmp_path)
    for step in (4, 6):
        (tmp_path / f"checkpoints/step-{step:08d}/manifest.json").unlink()
    fit([3, 2], KeepBest(), run_dir=tmp_path)
    assert_is_of(tmp_path / "best", 3)
