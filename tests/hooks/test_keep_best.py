"""The best state stays, whatever happens to the run's history."""

import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep._checkpoint.run_directory import RunDirectory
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
    def write(directory, folder, state, run, real=RunDirectory.write):
        if folder.name == "best" and state.epoch == 2:
            raise OSError("no space")
        real(directory, folder, state, run)

    with mock.patch.object(RunDirectory, "write", write), pytest.raises(OSError, match="no space"):
        fit([3, 1, 2], KeepBest(), run_dir=tmp_path)
    fit([3, 1, 2], KeepBest(), run_dir=tmp_path)
    assert_is_of(tmp_path / "best", 2)


def test_a_run_that_goes_back_to_an_older_checkpoint_keeps_the_later_best(tmp_path):
    fit([3, 2, 1], KeepBest(), run_dir=tmp_path)
    for step in (4, 6):
        (tmp_path / f"checkpoints/step-{step:08d}/manifest.json").unlink()
    fit([3, 2], KeepBest(), run_dir=tmp_path)
    assert_is_of(tmp_path / "best", 3)


def by_steps(losses, hook, **options):
    """Validates every second step. ``losses`` has a value for each step that may be validated."""
    usual = {
        "val_data": DATA[:1],
        "eval_step": lambda state, batch: {"loss": losses[int(state.step)]},
        "validate_every": Every(steps=2),
        "steps": max(losses),
        "keep": None,
    }
    ps.fit(STEP, INIT(), itertools.cycle(DATA), hooks=[hook], loggers=[], **usual | options)


def steps_in(best):
    """The step of the best state, and those of the subfolders. Each must be that step's state."""
    found = []
    for folder in (best, *sorted(best.glob("step-*"))):
        state = ps.load(folder, INIT())
        found.append(int(state.step))
        assert_trees_equal(state.params, kit.run(STEP, INIT(), (DATA * 9)[: found[-1]]).params)
        assert folder == best or folder.name == f"step-{found[-1]:08d}"
    return found[0], found[1:]


LOSSES = {2: 5.0, 4: 3.0, 6: 4.0, 8: 4.0, 10: 1.0, 12: 3.5}


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize(("keep", "expected"), [(1, []), (2, [4, 10]), (4, [4, 6, 10, 12])])
def test_the_best_few_are_kept(tmp_path, monkeypatch, keep, expected, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError("not supported")))
    by_steps(LOSSES, KeepBest(path=tmp_path, keep=keep))
    assert steps_in(tmp_path) == (10, expected)


def test_going_back_to_an_older_checkpoint_loses_and_rewrites_none(tmp_path):
    by_steps(LOSSES, KeepBest(keep=2), run_dir=tmp_path)
    files = set((tmp_path / "best").rglob("*"))
    for steps in (8, 12):
        for step in (6, 8, 10, 12):
            (tmp_path / f"checkpoints/step-{step:08d}/manifest.json").unlink(missing_ok=True)
        by_steps(LOSSES, KeepBest(keep=2), run_dir=tmp_path, steps=steps)
        assert set((tmp_path / "best").rglob("*")) == files


@pytest.mark.parametrize("keep", [1, 2])
def test_the_last_validation_counts_until_the_run_goes_on(tmp_path, keep):
    losses, best = LOSSES | {1: 0.0, 3: 0.0, 7: 0.0, 9: 3.5, 11: 9.0}, tmp_path / "best"
    ends = [(1, 1, [1]), (3, 3, [2, 3]), (7, 7, [4, 7]), (7, 7, [4, 7]), (8, 4, [4, 6])]
    for steps, top, both in [*ends, (9, 4, [4, 9]), (11, 10, [4, 10])]:
        by_steps(losses, KeepBest(keep=keep), run_dir=tmp_path, steps=steps)
        assert steps_in(best) == (top, both if keep == 2 else [])
    assert not (best / "displaced").exists()


def test_keep_may_change_between_fits(tmp_path):
    for keep, steps, expected in [(1, 4, (4, [])), (3, 8, (4, [4, 6, 8])), (2, 8, (4, [4, 6]))]:
        by_steps(LOSSES, KeepBest(keep=keep), run_dir=tmp_path, steps=steps)
        assert steps_in(tmp_path / "best") == expected


def test_other_folders_beside_the_best_are_left_alone(tmp_path):
    ps.save(tmp_path / "step-00000001", INIT())
    (tmp_path / "step-00000003").mkdir()
    (tmp_path / "step-00000003" / "notes.txt").touch()
    by_steps(LOSSES, KeepBest(path=tmp_path, keep=2))
    assert sorted(int(folder.name[5:]) for folder in tmp_path.glob("step-*")) == [1, 3, 4, 10]


@pytest.mark.parametrize("keep", [1, 2])
def test_a_kill_at_any_change_to_the_folder_is_repaired(tmp_path, keep):
    """Copies of the run, from before each file of the best states is renamed or deleted."""
    losses, run_dir, copies = {2: 5.0, 4: 3.0, 5: 0.0, 6: 4.0}, tmp_path / "run", []

    def copying(real):
        def call(*paths, **options):
            if "best" in Path(paths[-1]).parts:
                copies.append(tmp_path / str(len(copies)))
                shutil.copytree(run_dir / "best", copies[-1] / "best")
                shutil.copytree(tmp_path / "saved", copies[-1] / "checkpoints")
            return real(*paths, **options)

        return call

    by_steps(losses, Call(lambda run: None), run_dir=tmp_path / "ended", steps=5)
    (tmp_path / "ended" / "checkpoints").rename(tmp_path / "saved")
    by_steps(losses, KeepBest(keep=keep), run_dir=run_dir, steps=4)
    with mock.patch.multiple(os, replace=copying(os.replace), unlink=copying(os.unlink)):
        for steps in (5, 6):
            by_steps(losses, KeepBest(keep=keep), run_dir=run_dir, steps=steps)
    assert len(copies) > 5
    for copy in copies:
        ps.load(copy / "best", INIT())
        by_steps(losses, KeepBest(keep=keep), run_dir=copy)
        assert steps_in(copy / "best") == (4, [4, 6] if keep == 2 else []), copy


def test_the_best_states_share_the_runs_frozen_weights(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        base = torch.nn.Linear(4, 4096).requires_grad_(False)
        model = torch.nn.Sequential(base, torch.nn.AdaptiveAvgPool1d(4), torch.nn.Linear(4, 3))
        return ps.make_step(model.double(), kit.cross_entropy, ps.optim.sgd(0.1))

    (init, step), data = build(0), kit.batches(2)
    options = {"epochs": 4, "val_data": data, "hooks": [KeepBest(keep=2)], "loggers": []}
    state, _ = ps.fit(step, init(), data, run_dir=tmp_path, **options)
    large = [p for p in tmp_path.rglob("*") if p.stat().st_size > state.params["0.bias"].nbytes]
    assert [path.parent.name for path in large] == ["frozen"]
    kit.assert_trees_equal(ps.load(tmp_path / "best", like=build(1)[0]()).params, state.params)
