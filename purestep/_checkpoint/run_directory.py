"""A run's folder: its lock and its checkpoints."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from purestep._checkpoint import checkpoint, loading, pieces, storage
from purestep._checkpoint.locks import locked as locked
from purestep._checkpoint.store import Store
from purestep._checkpoint.volumes import Volumes
from purestep._values.state import TrainState
from purestep.parallel._hosts import Hosts, hosts_of

NONFINITE = "nonfinite"


class RunDirectory:
    def __init__(self, path: Path, keep: int | None, hosts: Hosts) -> None:
        self.path, self._keep, self._hosts = path, keep, hosts
        self._volumes, self._store = Volumes(keep), Store(path)

    def has_checkpoint(self) -> bool:
        return bool(checkpoint.saved_steps(self.path))

    def resume(self, like: TrainState) -> tuple[Path, TrainState, Any]:
        """The newest whole checkpoint's folder, state and run. It is written over ``like``."""
        folder, saved = checkpoint.read_newest(self.path)
        resumed = folder, loading.restore(folder, saved, like, overwrite=True), saved.run()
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
        self._write(folder, state, run, self._volumes)
        self._hosts.on_first(self._prune)
        return folder

    def write(self, folder: Path, state: TrainState, run: Any) -> None:
        """As `checkpoint.write`. In the run's folder, the frozen weights go in the run's store."""
        if self.path.resolve() in folder.resolve().parents:
            self._write(folder, state, run, None)
        else:
            checkpoint.write(folder, state, run)

    def _write(self, folder: Path, state: TrainState, run: Any, volumes: Volumes | None) -> None:
        hosts = hosts_of(state)
        part = pieces.own_part(state, hosts, self._store.digests)
        hosts.on_first(lambda: self._store.add(part.left_out))
        checkpoint.write_part(folder, hosts, part, run, volumes)

    def _prune(self) -> None:
        if self._keep is not None:
            for folder in checkpoint.saved_steps(self.path)[: -self._keep]:
                (folder / storage.MANIFEST).unlink()  # first, so that no half is taken for whole
        for folder in (self.path / checkpoint.CHECKPOINTS).glob("step-*"):
            if folder.name[5:].isdigit() and not (folder / storage.MANIFEST).exists():
                shutil.rmtree(folder, ignore_errors=True)
        self._store.prune(reversed(checkpoint.saved_steps(self.path)))
