"""The system's locks on a run's folder, and on a checkpoint that is being written."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from purestep._module.lock import IN_A_CHILD, prepare_for_forks
from purestep._values import checks

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_descriptors: set[int] = set()
_is_writing = contextvars.ContextVar("is_writing", default=False)


def _close_in_child() -> None:
    """A lock would pass to a loader's workers, which outlive a killed run."""
    while _descriptors:
        os.close(_descriptors.pop())


IN_A_CHILD.append(_close_in_child)


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    prepare_for_forks()
    _descriptors.add(descriptor)
    process = os.getpid()
    try:
        yield descriptor
    finally:
        if os.getpid() == process:
            with contextlib.suppress(OSError):  # a child that was just forked may still share it
                _set_lock(descriptor, False)
            _descriptors.remove(descriptor)
            os.close(descriptor)


def _set_lock(descriptor: int, on: bool) -> None:
    """The lock is this descriptor's. That of lockf is the process's, and any close ends it."""
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if on else msvcrt.LK_UNLCK, 1)
        return
    if sys.platform == "linux":  # unlike flock's, it holds across machines wherever lockf's does
        whole_file = struct.pack("h", fcntl.F_WRLCK if on else fcntl.F_UNLCK).ljust(64, b"\0")
        try:
            fcntl.fcntl(descriptor, getattr(fcntl, "F_OFD_SETLK", 37), whole_file)
            if on:
                return
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if on else fcntl.LOCK_UN)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system frees the lock however the process ends."""
    if path.is_file():
        raise FileExistsError(f"run_dir must be a folder, but {path} is a file.")
    path.mkdir(parents=True, exist_ok=True)
    with _opened(path / ".lock", os.O_RDWR | os.O_CREAT) as descriptor:
        try:
            _set_lock(descriptor, True)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise RuntimeError(
                    f"Another run is using {path}. Wait for it, or choose another run_dir."
                ) from None
            checks.warn(
                f"{path} cannot be locked ({error}), so keep other runs out of it yourself."
            )
        yield


@contextlib.contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Waits for any other writer of a checkpoint, as each clears away the files of the others."""
    with contextlib.ExitStack() as stack:
        # A signal's handler that saves must not wait for the save that it has interrupted.
        if sys.platform != "win32" and not _is_writing.get():
            stack.callback(_is_writing.reset, _is_writing.set(True))
            with contextlib.suppress(OSError):  # not every file system locks folders
                fcntl.flock(stack.enter_context(_opened(folder, os.O_RDONLY)), fcntl.LOCK_EX)
        yield
