"""The locks on a run's folder, and on a checkpoint that is being written."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from purestep._values import checks

_F_OFD_SETLK = 37  # Linux's, which Python names only if it was built with it
_is_writing = contextvars.ContextVar("is_writing", default=False)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other runs out of a folder. The system frees the lock however the process ends."""
    if path.is_file():
        raise FileExistsError(f"run_dir must be a folder, but {path} is a file.")
    path.mkdir(parents=True, exist_ok=True)
    # A soft lock is only a file, which a killed run would leave in the way of its own resume.
    lock = filelock.FileLock(
        path / ".lock", timeout=0, fallback_to_soft=False, on_acquired=_lock_across_machines
    )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except (filelock.Timeout, BlockingIOError):
            raise RuntimeError(
                f"Another run is using {path}. Wait for it, or choose another run_dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            checks.warn(
                f"{path} cannot be locked ({error}), so keep other runs out of it yourself."
            )
        yield


def _lock_across_machines(descriptor: int) -> None:
    """filelock uses flock, which some file systems of clusters honour only on one machine."""
    if sys.platform == "linux":
        import fcntl

        whole_file = struct.pack("h", fcntl.F_WRLCK).ljust(64, b"\0")
        try:
            fcntl.fcntl(descriptor, _F_OFD_SETLK, whole_file)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that there are no such locks here
                raise


@contextlib.contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Waits for any other writer of a checkpoint, as each clears away the files of the others.

    The lock is on the folder itself, so that a checkpoint has no file but its own.
    """
    with contextlib.ExitStack() as stack:
        # A signal's handler that saves must not wait for the save that it has interrupted.
        if not _is_writing.get():
            stack.callback(_is_writing.reset, _is_writing.set(True))
            with contextlib.suppress(OSError):  # not every system locks folders
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                filelock.lock_descriptor(descriptor)
                stack.callback(filelock.unlock_descriptor, descriptor)
        yield
