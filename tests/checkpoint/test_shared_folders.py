"""A folder that others read, write or lock while it is in use."""

import itertools
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep._checkpoint import storage, tensor_file
from purestep._checkpoint.run_directory import RunDirectory, locked
from purestep._hosts import ALONE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="removes open files, and forks")
READS = [
    (os, "open"),
    (os, "scandir"),
    (os, "stat"),
    (os, "fstat"),
    (pathlib.Path, "open"),
    (tensor_file.Stored, "read"),
]


def state_at(step):
    return ps.TrainState({"w": torch.full((3,), float(step))}, step=step)


@pytest.mark.parametrize("in_a_row", [1, 12])
@pytest.mark.parametrize("target", ["run", "best"])
def test_a_load_survives_a_save_at_any_moment(tmp_path, monkeypatch, target, in_a_row):
    monkeypatch.setattr(storage, "_sync", lambda path: None)
    directory, steps = RunDirectory(tmp_path, 1, ALONE), itertools.count()
    calls, moments = itertools.count(), range(0)

    def save():
        state = state_at(next(steps))
        directory.save(state, {}) if target == "run" else ps.save(tmp_path, state)

    def after_a_save(real):
        def call(*arguments, **options):
            nonlocal calls
            if calls is not None and next(calls) in moments:
                paused, calls = calls, None
                save()
                calls = paused
            return real(*arguments, **options)

        return call

    save()
    for owner, name in READS:
        monkeypatch.setattr(owner, name, after_a_save(getattr(owner, name)))
    for first in itertools.count():
        calls, moments = itertools.count(), range(first, first + in_a_row)
        loaded = ps.load(tmp_path, state_at(0))
        assert_trees_equal(loaded, state_at(int(loaded.step)))
        if next(calls) <= first:
            break
    assert first > 5  # the load made that many reads, and met a save before each


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_stays_open_after_a_load(tmp_path):
    for step in (1, 2):
        newest = RunDirectory(tmp_path, 3, ALONE).save(state_at(step), {})
    os.truncate(next(newest.glob("*.safetensors")), 10)
    with pytest.warns(ps.PurestepWarning, match="Falling back"):
        ps.load(tmp_path, state_at(0))
    files = [os.path.realpath(link) for link in pathlib.Path("/proc/self/fd").iterdir()]
    assert not [file for file in files if file.startswith(str(tmp_path.resolve()))]


def test_two_writers_of_one_folder_take_turns(tmp_path, monkeypatch):
    """As when every rank saves ``state.params``. The second begins when the first is half done."""
    import fcntl

    second = threading.Thread(target=lambda: (ps.save(tmp_path, state_at(2)), went_on.set()))
    went_on, write_manifest, flock = threading.Event(), storage.write_manifest, fcntl.flock

    def after_the_second(*arguments):
        if threading.current_thread() is not second:
            second.start()
            assert went_on.wait(60)
        write_manifest(*arguments)

    def telling(descriptor, operation):
        if threading.current_thread() is second:
            went_on.set()
        flock(descriptor, operation)

    monkeypatch.setattr(storage, "write_manifest", after_the_second)
    monkeypatch.setattr(fcntl, "flock", telling)
    ps.save(tmp_path, state_at(1))
    second.join()
    assert_trees_equal(ps.load(tmp_path, state_at(0)), state_at(2))


def test_a_signals_handler_can_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    def handler(*arguments):
        monkeypatch.undo()
        ps.save(tmp_path, state_at(2))
        raise SystemExit

    monkeypatch.setattr(storage, "write_manifest", handler)
    with pytest.raises(SystemExit):
        ps.save(tmp_path, state_at(1))
    assert_trees_equal(ps.load(tmp_path, state_at(0)), state_at(2))


def is_free(run_dir):
    """To another process, which asks as the earlier release does."""
    script = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return kit.python("-S", "-c", script, run_dir / ".lock", check=False).returncode == 0


def test_the_lock_holds_when_the_script_reads_every_file_of_its_run(tmp_path):
    run_dir, free = tmp_path / "run", []

    def back_up(run):
        shutil.copytree(run_dir, tmp_path / "copy")
        free.append(is_free(run_dir))

    init, step = kit.momentum_step()
    ps.fit(step, init(), kit.batches(1), run_dir=run_dir, hooks=[back_up], loggers=[])
    assert [*free, is_free(run_dir)] == [False, True]


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_the_lock_holds_under_another_name_and_after_a_refusal(tmp_path, monkeypatch, platform):
    if sys.platform == "linux":
        monkeypatch.setattr(sys, "platform", platform)
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with locked(tmp_path / "run"):
        for name in ("link", "run"):
            with pytest.raises(RuntimeError, match="Another run is using"), locked(tmp_path / name):
                pass
    with locked(tmp_path / "link"):
        pass


OUTLIVED = """
import multiprocessing, os, pathlib, sys
from purestep._checkpoint.run_directory import locked

def work():
    print(os.getpid(), flush=True)
    os.read(pipe, 1)

pipe = os.dup(0)
with locked(pathlib.Path(sys.argv[1])):
    multiprocessing.get_context("fork").Process(target=work).start()
    os.read(pipe, 1)
"""


@pytest.mark.slow
def test_a_worker_neither_frees_the_lock_nor_keeps_it_when_its_run_is_killed(tmp_path):
    command, pipe = [sys.executable, "-c", OUTLIVED, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, env=kit.environment(), stdin=pipe, stdout=pipe) as run:
        worker = int(run.stdout.readline())
        assert not is_free(tmp_path)
        run.send_signal(signal.SIGKILL)
        run.wait()
        os.kill(worker, 0)  # it is alive, until its input ends
        assert is_free(tmp_path)
