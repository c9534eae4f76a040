"""A run's folder: its lock and its checkpoints."""

from __future__ import annotations

import contextlib
import functools
import re
import time
import uuid
import weakref
from pathlib import Path
from typing import Any

from torch import Tensor

from purestep._checkpoint import background, checkpoint, parts, storage
from purestep._checkpoint.locks import locked as locked
from purestep._checkpoint.parts import Part, Saved
from purestep._checkpoint.segments import Segments
from purestep._checkpoint.snapshot import Snapshots, size_of
from purestep._checkpoint.store import Store
from purestep._hosts import Hosts, hosts_of
from purestep._values import checks
from purestep._values.state import TrainState, frozen_names

NONFINITE = "nonfinite"
_NETWORK_PATIENCE = 65.0  # seconds for which NFS may remember a folder as it was


class RunDirectory:
    """Writes a run's checkpoints, and keeps the newest ``keep``.

    Attributes:
        in_flight: The checkpoint that a thread is writing, if there is one.
    """

    def __init__(self, path: Path, keep: int | None, hosts: Hosts) -> None:
        self.path = path
        self._keep = keep
        self._hosts = hosts
        self._segments = Segments(keep)
        self._store = Store(path)
        self._snapshots = Snapshots()
        self._warn_once = checks.WarnOnce()
        self._first_frozen: dict[str, weakref.ref[Tensor]] = {}
        self.in_flight: background.Write | None = None

    def has_checkpoint(self) -> bool:
        return bool(checkpoint.saved_steps(self.path))

    def newest(self, like: TrainState) -> tuple[Path, Saved]:
        """The newest checkpoint that is whole."""
        advice = "To start again, use a new run_dir."
        return checkpoint.read_newest(self.path, advice, checkpoint.readers_for(like))

    def go_on_from(self, folder: Path) -> None:
        self._hosts.gather(None)  # every rank has finished reading
        self._hosts.on_first(lambda: self._set_aside_after(folder))

    def require_shared(self) -> None:
        """Each rank writes its own files, so a folder on each machine would hold no checkpoint."""
        probe = self.path / self._hosts.gather(f".shared-{uuid.uuid4().hex}")[0]
        self._hosts.on_first(probe.touch)
        deadline = time.monotonic() + _NETWORK_PATIENCE
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        blind = [rank for rank, sees in enumerate(self._hosts.gather(probe.exists())) if not sees]
        self._hosts.on_first(probe.unlink)
        if blind:
            raise ValueError(
                f"Rank {blind[0]} does not see what rank 0 writes to {self.path}, so the run could "
                "not resume. Give fit a run_dir on a file system that all machines share."
            )

    def _set_aside_after(self, folder: Path) -> None:
        """Move damaged checkpoints, so that pruning does not keep them in place of whole ones."""
        folders = checkpoint.saved_steps(self.path)
        for damaged in folders[folders.index(folder) + 1 :]:
            aside = damaged.with_name(f"damaged-{damaged.name}")
            while aside.exists():
                aside = aside.with_name(f"damaged-{aside.name}")
            damaged.rename(aside)

    def expect(self, state: TrainState) -> None:
        """Gets the memory for snapshots ready."""
        self._first_frozen = {name: weakref.ref(state.params[name]) for name in frozen_names(state)}
        self._snapshots.warm(parts.usual_bytes(state, self._hosts))

    def save(self, state: TrainState, run: Any, *, wait: bool = True) -> Path:
        """Without ``wait``, it waits only for the one before, and leaves this one `in_flight`."""
        self.finish()
        folder = self.path / checkpoint.CHECKPOINTS / f"step-{int(state.step):08d}"
        part = parts.own_part(state, self._hosts, self._store.digests, self._rewritten(state))
        self._store_shards(self._hosts, part)
        if wait or not self._have_room_for(part):
            self._write(folder, self._hosts, part, run, self._segments)
            self._hosts.on_first(self._prune)
        else:
            self._begin(folder, part, run)
        return folder

    def write(self, folder: Path, state: TrainState, run: Any) -> None:
        """As `checkpoint.write`. In the run's folder, the frozen weights go in the run's store."""
        if self.path.resolve() not in folder.resolve().parents:
            return checkpoint.write(folder, state, run)
        part = parts.own_part(state, hosts_of(state), self._store.digests, self._rewritten(state))
        # The write in flight adds to the store, and prunes it.
        if part.left_out or _has_frozen_shards(part):
            self.finish()
        self._store_shards(hosts_of(state), part)
        self._write(folder, hosts_of(state), part, run, None)

    def _rewritten(self, state: TrainState) -> list[str]:
        """A step passes a frozen weight on as it is, unless the model has written to it."""
        firsts = self._first_frozen.items()
        return [f"params/{name}" for name, first in firsts if state.params[name] is not first()]

    def _store_shards(self, hosts: Hosts, part: Part) -> None:
        """On a mesh, each rank has frozen weights that rank 0 has not."""
        if _has_frozen_shards(part):
            hosts.attempt(lambda: self._store.add(part.left_out, in_turn=False))

    def finish(self) -> None:
        """On all ranks: waits for the checkpoint in flight, and raises if it has failed."""
        if self.in_flight is not None:
            self.in_flight.finish()
            self.in_flight = None

    def close(self, patience: float | None = None) -> None:
        """Gives up the checkpoint in flight, and the memory for snapshots."""
        write = self.in_flight
        self.in_flight = None
        self._snapshots.release()
        if write is not None:
            write.cancel(patience)

    def _write(
        self, folder: Path, hosts: Hosts, part: Part, run: Any, segments: Segments | None
    ) -> None:
        hosts.on_first(lambda: self._store.add(part.left_out))
        checkpoint.write_part(folder, hosts, part, run, segments)

    def _have_room_for(self, part: Part) -> bool:
        (lacks_room,) = self._hosts.agree(not self._snapshots.have_room_for(size_of(part.tensors)))
        if lacks_room and self._hosts.is_first:
            self._warn_once(
                "The host has too little free memory for a copy of the state, so training waits "
                "while each checkpoint is written."
            )
        return not lacks_room

    def _begin(self, folder: Path, part: Part, run: Any) -> None:
        """Takes a snapshot, and has a thread write it."""
        hosts = self._hosts
        files = {}
        snapshots = []
        on_host = {digest: weight for digest, weight in part.left_out.items() if weight.is_cpu}

        def take_snapshot() -> Path | None:
            if hosts.is_first:
                # Not in the thread, where a read of a GPU would break the capture of a CUDA graph.
                self._store.add({d: w for d, w in part.left_out.items() if d not in on_host})
                storage.prepare(folder)
                files.update(checkpoint.add_run(folder, part, run, self._segments))
            snapshots.append(self._snapshots.take(part.tensors))
            if not part.tensors:
                return None
            return storage.partial_manifest(folder)

        # Each other rank that has tensors tells rank 0 of its file through a file of this name.
        paths = hosts.attempt(take_snapshot)
        receipts = {rank: folder / path.name for rank, path in enumerate(paths) if rank and path}
        add = functools.partial(self._store.add, on_host)
        job = background.Job(snapshots[0], receipts, files, part.values, add, self._prune)
        self.in_flight = background.Write(folder, hosts, job)
        self.in_flight.start()

    def _prune(self) -> None:
        """Removes the checkpoints beyond ``keep``, and what a killed write has left."""
        saved = list(filter(_has_our_name, checkpoint.saved_steps(self.path)))
        kept = saved if self._keep is None else saved[-self._keep :]
        for folder in (self.path / checkpoint.CHECKPOINTS).glob("step-*"):
            if _has_our_name(folder) and folder not in kept:
                with contextlib.suppress(storage.CheckpointError):  # it is another program's
                    storage.remove(folder)
        self._store.prune(reversed(checkpoint.saved_steps(self.path)))


def _has_our_name(folder: Path) -> bool:
    return bool(re.fullmatch(r"step-\d{8,}", folder.name)) and not folder.is_symlink()


def _has_frozen_shards(part: Part) -> bool:
    return "mesh" in part.values and bool(part.values["frozen"])
