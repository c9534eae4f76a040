"""A run's folder: its lock and its checkpoints."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep._checkpoint import checkpoint, storage
from purestep._values import checks
from purestep._values.state import TrainState
from purestep.parallel._hosts import Hosts

NONFINITE = "nonfinite"
_held: dict[Path, Exception] = {}


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Unlike flock, this lock does not pass to a loader's workers, which outlive a killed run.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system frees the lock however the process ends."""
    if path.is_file():
        raise FileExistsError(f"run_dir must be a folder, but {path} is a file.")
    path.mkdir(parents=True, exist_ok=True)
    busy = RuntimeError(f"Another run is using {path}. Wait for it, or choose another run_dir.")
    path = path.resolve()
    with contextlib.ExitStack() as stack:
        # The system's lock does not tell one thread from another, but setdefault is atomic.
        if _held.setdefault(path, busy) is not busy:
            raise busy
        stack.callback(_held.pop, path)
        descriptor = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, descriptor)
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise busy from None
            checks.warn(
                f"{path} cannot be locked ({error}), so keep other runs out of it yourself."
            )
        yield


class RunDirectory:
    def __init__(self, path: Path, keep: int | None, hosts: Hosts) -> None:
        self.path, self._keep, self._hosts = path, keep, hosts

    def has_checkpoint(self) -> bool:
        return bool(checkpoint.saved_steps(self.path))

    def resume(self, like: TrainState) -> tuple[Path, TrainState, Any]:
        """The newest whole checkpoint's folder, state and run. It is written over ``like``."""
        folder, saved = checkpoint.read_newest(self.path)
        resumed = folder, checkpoint.restore(folder, saved, like, overwrite=True), saved.run()
        self._hosts.gather(None)  # every rank has finished reading
        self._hosts.on_first(lambda: self._set_aside_after(folder))
        return resumed

    def _set_aside_after(self, folder: Path) -> None:
        """Move damaged checkpoints, so that pruning does not keep them in place of whole ones."""
        folders = checkpoint.saved_steps(self.path)
        for damaged in folders[folders.index(folder) + 1 :]:
            aside = damaged.with_name(f"damaged-{damaged.name}")
            shutil.rmtree(aside, ignore_errors=True)
            damaged.rename(aside)

    def save(self, state: TrainState, run: Any) -> Path:
        folder = self.path / checkpoint.CHECKPOINTS / f"step-{int(state.step):08d}"
        checkpoint.write(folder, state, run)
        self._hosts.on_first(self._prune)
        return folder

    def _prune(self) -> None:
        if self._keep is not None:
            for folder in checkpoint.saved_steps(self.path)[: -self._keep]:
                (folder / storage.MANIFEST).unlink()  # first, so that no half is taken for whole
        for folder in (self.path / checkpoint.CHECKPOINTS).glob("step-*"):
            if folder.name[5:].isdigit() and not (folder / storage.MANIFEST).exists():
                shutil.rmtree(folder, ignore_errors=True)
