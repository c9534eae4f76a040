"""Checkpoints that are written while training goes on. Events order the threads, and no clock."""

import errno
import multiprocessing
import signal
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep._checkpoint import background, checkpoint, snapshot, storage, tensor_file

INIT, STEP = ps.make_step(kit.mlp(), kit.cross_entropy, ps.optim.adam(0.01))
DATA = kit.batches(8)


def fit(run_dir, *hooks, step=STEP, data=DATA, **options):
    options = {"run_dir": run_dir, "checkpoint_every": 2, "loggers": []} | options
    return ps.fit(step, INIT(), data, hooks=hooks, **options)[0]


def after(steps):
    return ps.fit(STEP, INIT(), DATA, steps=steps, loggers=[])[0]


def at(step, act):
    return lambda run: run.step == step and act()


def saved(run_dir):
    return [int(folder.name[5:]) for folder in checkpoint.saved_steps(run_dir)]


class Disk:
    """Holds the background's write of one step up until `go`, and may then fail."""

    def __init__(self, monkeypatch, step, error=None):
        self.reached, self.is_free = threading.Event(), threading.Event()
        write = tensor_file.write

        def slow(path, tensors):
            if isinstance(tensors, tensor_file.Packed) and path.parent.name.endswith(f"0{step}"):
                self.reached.set()
                assert self.is_free.wait(60)
                if error is not None:
                    raise error
            return write(path, tensors)

        monkeypatch.setattr(tensor_file, "write", slow)

    def go(self):
        self.is_free.set()


def test_a_snapshot_outlives_the_steps_that_overwrite_its_state(tmp_path, monkeypatch):
    disk, seen = Disk(monkeypatch, 3), []

    def look():
        seen.append(saved(tmp_path))
        disk.go()

    donating = kit.traced(STEP, donate=True)
    fit(tmp_path, at(6, look), step=donating, checkpoint_every=3)
    assert seen == [[]] and saved(tmp_path) == [3, 6, 8]
    expected = ps.fit(donating, INIT(), DATA, steps=3, loggers=[])[0]
    assert_trees_equal(ps.load(tmp_path / "checkpoints/step-00000003", INIT()), expected)
    assert not list(tmp_path.rglob("*.partial"))


def test_the_old_checkpoint_stays_until_the_new_is_whole_and_load_waits(tmp_path, monkeypatch):
    disk, seen = Disk(monkeypatch, 4), []

    def look():
        assert disk.reached.wait(60)
        seen.append(saved(tmp_path))
        disk.go()
        seen.extend([int(ps.load(tmp_path, INIT()).step), saved(tmp_path)])

    fit(tmp_path, at(5, look), keep=1)
    assert seen == [[2], 4, [4]]


def test_what_a_hook_keeps_is_saved_as_it_was(tmp_path, monkeypatch):
    class Keeper(ps.hooks.Hook):
        def __init__(self):
            self.kept = {"total": torch.zeros(()), "steps": []}

        def on_step(self, run):
            self.kept["total"] += 1
            self.kept["steps"].append(run.step)

        def state_dict(self):
            return self.kept

        def load_state_dict(self, state):
            self.kept = state

    fit(tmp_path, Keeper(), at(3, Disk(monkeypatch, 2).go), steps=3)
    (tmp_path / "checkpoints/step-00000003/manifest.json").unlink()
    fit(tmp_path, resumed := Keeper(), steps=2)
    assert resumed.kept == {"total": 2, "steps": [1, 2]}


@pytest.mark.parametrize(("fails_at", "steps"), [(4, 8), (6, 8), (4, 4)])
def test_a_failed_write_is_raised_after_the_step_in_hand(tmp_path, monkeypatch, fails_at, steps):
    disk = Disk(monkeypatch, 3, OSError(errno.ENOSPC, "No space left on device"))

    def fail():
        disk.go()
        background.wait_for(tmp_path)

    with pytest.raises(OSError, match=r"(?s)No space.*step-00000003 in the background"):
        fit(tmp_path, at(fails_at, fail), checkpoint_every=3, steps=steps)
    assert saved(tmp_path) == [fails_at]  # by the second try
    assert_trees_equal(ps.load(tmp_path, INIT()), after(fails_at))


def test_a_write_that_fails_as_the_run_ends_is_made_again_and_noted(tmp_path, monkeypatch):
    disk = Disk(monkeypatch, 2, OSError("the disk went away"))

    def step(state, batch):
        if int(state.step) == 2:
            disk.go()
            raise KeyError("the step broke")
        return STEP(state, batch)

    with pytest.raises(KeyError, match="A checkpoint failed too: OSError: the disk went away"):
        fit(tmp_path, step=step)
    assert_trees_equal(ps.load(tmp_path, INIT()), after(2))


def test_a_signal_waits_for_the_write_in_flight_and_saves(tmp_path, monkeypatch):
    disk = Disk(monkeypatch, 2)
    with pytest.raises(SystemExit):
        fit(tmp_path, at(3, lambda: (signal.raise_signal(signal.SIGTERM), disk.go())))
    assert saved(tmp_path) == [2, 3]


def test_a_second_ctrl_c_gives_the_write_up(tmp_path, monkeypatch, request):
    # A job that a shell starts in the background ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    disk = Disk(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, at(5, lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"]), keep=1)
    disk.go()
    background.wait_for(tmp_path)
    assert saved(tmp_path) == [2]
    assert_trees_equal(fit(tmp_path), after(8))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_workers_that_fork_during_a_write_leave_it_whole(tmp_path, monkeypatch):
    contents, forked = tensor_file.Packed.contents, threading.Event()

    def once_forked(self):
        yield from contents(self)
        assert forked.wait(60)  # with the file open, and its end not yet flushed

    def on_step(run):
        if run.step == 3:
            forked.set()

    monkeypatch.setattr(tensor_file.Packed, "contents", once_forked)
    context = multiprocessing.get_context("fork")
    loader = DataLoader(DATA[:2], None, num_workers=1, multiprocessing_context=context)
    state = fit(tmp_path, on_step, data=loader, epochs=2)
    assert int(ps.load(tmp_path / "checkpoints/step-00000002", INIT()).step) == 2
    assert_trees_equal(ps.load(tmp_path, INIT()), state)


def test_without_memory_for_a_snapshot_training_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_available", lambda: 100)
    seen = []
    with pytest.warns(ps.PurestepWarning, match="too little free memory") as warnings:
        fit(tmp_path, at(5, lambda: seen.append(saved(tmp_path))))
    assert len(warnings) == 1 and seen == [[2, 4]]


def test_a_snapshot_gives_the_file_that_its_tensors_would(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_SPARE", 2**16)
    base = torch.randn(300, 300)
    tensors = {"flags": base[0, :3] > 0, "turned": base.T, "half": base[0, :5].bfloat16()}
    tensors |= {"complex": (base[:2] * 1j).conj(), "none": base[:0], "one": torch.tensor(2)}
    snapshots = snapshot.Snapshots()
    snapshots.warm(snapshot.size_of(tensors))
    for name, more in (("first", {}), ("larger", {"more": base.double()})):
        storage.write_file(tmp_path / name, snapshots.take(tensors | more))
        storage.write_file(tmp_path / f"{name}-plain", tensors | more)
        assert (tmp_path / name).read_bytes() == (tmp_path / f"{name}-plain").read_bytes()
