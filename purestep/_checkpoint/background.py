"""Writing a checkpoint in a thread, while training goes on.

The threads of several ranks never use a collective. Each leaves its part of the manifest in the
checkpoint's folder, and rank 0's joins the parts. So a rank that fails leaves no thread stuck.
"""

from __future__ import annotations

import contextlib
import json
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from purestep._checkpoint import storage
from purestep._checkpoint.tensor_file import Packed
from purestep._hosts import Hosts
from purestep._module.lock import IN_A_CHILD

PATIENCE = 5.0
"""Seconds for which rank 0 waits for the others' files, where it cannot ask them."""
_POLL = 0.02
_writes: weakref.WeakValueDictionary[int, Write] = weakref.WeakValueDictionary()
IN_A_CHILD.append(_writes.clear)  # it has none of the threads


class Job(NamedTuple):
    """What one rank's thread is to do.

    Attributes:
        tensors: Its snapshot.
        receipts: For each rank but 0 that has tensors, the file for its part of the manifest.
        files: The manifest's entries for the files that are written already.
        values: The manifest's values.
        before: Rank 0 calls it first.
        after: Rank 0 calls it when the checkpoint is whole.
    """

    tensors: Packed
    receipts: Mapping[int, Path]
    files: Mapping[str, Any]
    values: Mapping[str, Any]
    before: Callable[[], object]
    after: Callable[[], object]


class Write:
    """A checkpoint on its way to the disk. All ranks make one at the same time."""

    def __init__(self, folder: Path, hosts: Hosts, job: Job) -> None:
        self._folder = folder
        self._hosts = hosts
        self._job = job
        self._own: dict[str, Any] = {}
        self._parts: list[dict[str, Any]] | None = None
        self._error: BaseException | None = None
        self._has_written = threading.Event()
        self._has_ended = threading.Event()
        self._has_news = threading.Event()

    def start(self) -> None:
        _writes[id(self)] = self
        try:
            threading.Thread(target=self._work, name="purestep-checkpoint", daemon=True).start()
        except RuntimeError as error:  # the system has no more threads
            self._end(error)

    def _work(self) -> None:
        try:
            if self._hosts.is_first:
                self._lead()
            else:
                self._follow()
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self._report(error)
        self._has_ended.set()

    def _report(self, error: BaseException | None) -> None:
        if error is not None and self._error is None:
            error.add_note(f"This came from writing {self._folder} in the background.")
            self._error = error
        self._has_written.set()

    def _follow(self) -> None:
        if self._job.tensors:
            self._own = storage.write_tensors(self._folder, self._job.tensors)
            self._job.receipts[self._hosts.rank].write_text(json.dumps(self._own), encoding="ascii")

    def _lead(self) -> None:
        job = self._job
        job.before()
        with storage.writing(self._folder):
            try:
                files = storage.write_tensors(self._folder, job.tensors) | dict(job.files)
            except OSError as error:
                self._report(error)
                self._others()  # to clear the folder now would give them another error
                raise
            self._report(None)
            for part in self._others():
                files |= part
            job.tensors.require_wanted()
            storage.write_manifest(self._folder, files, job.values)
        job.after()

    def _others(self) -> list[dict[str, Any]]:
        """Their receipts; or their word, as a shared file system may show a new file late."""
        while self._parts is None:
            with contextlib.suppress(OSError, ValueError):  # one is absent, or not yet whole
                return [json.loads(path.read_bytes()) for path in self._job.receipts.values()]
            self._job.tensors.require_wanted()
            self._has_news.wait(_POLL)
        return self._parts

    def check(self) -> None:
        """Raises this rank's error, if it has had one. It does not wait."""
        if self._error is not None:
            raise self._error

    def finish(self) -> None:
        """On all ranks: returns when the checkpoint is whole, or raises any rank's error."""

        def own() -> dict[str, Any]:
            self._has_written.wait()
            self.check()
            return self._own

        def whole() -> None:
            self._has_ended.wait()
            self.check()

        self._parts = self._hosts.attempt(own)
        self._has_news.set()
        self._hosts.on_first(whole)

    def wait_alone(self) -> None:
        """Waits for this rank's files, and only so long for those of the others."""
        self._has_written.wait()
        self._has_ended.wait(PATIENCE if self._job.receipts else None)

    def cancel(self, patience: float | None) -> None:
        """Unless its manifest is being written already, the checkpoint will never be whole."""
        self._job.tensors.is_wanted = False
        self._has_news.set()
        self._has_ended.wait(patience)


def wait_for(path: Path) -> None:
    """Lets a hook read the checkpoint that its own run has just begun, in or at ``path``."""
    for reference in _writes.valuerefs():
        write = reference()
        if write and write._folder.resolve().is_relative_to(path.resolve()):
            write.wait_alone()
