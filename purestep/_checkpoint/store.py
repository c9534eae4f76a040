"""A run's one copy of its frozen weights, which its checkpoints leave out.

It is a folder of safetensors files whose keys are digests. A file gets its name only when it is
whole, before any checkpoint refers to it, and it is never changed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from purestep._checkpoint import frozen, locks, storage, tensor_file
from purestep._checkpoint.tensor_file import InFile

FOLDER = "frozen"
_FILES = "frozen-" + "[0-9a-f]" * 12


def _files(folder: Path) -> dict[Path, dict[str, InFile]]:
    """What each holds. One that cannot be read counts as absent, so a save writes it again."""
    found = {}
    for path in sorted(folder.glob(f"{_FILES}.safetensors")):
        with contextlib.suppress(OSError, AttributeError, KeyError, TypeError, ValueError):
            if path.is_file():
                found[path] = tensor_file.stored_in(tensor_file.opened(path), ())
    return found


def around(checkpoint: Path, digests: Collection[str]) -> dict[str, InFile]:
    """What the store of the run that a checkpoint lies in has of some weights."""
    found: dict[str, InFile] = {}
    # The run's folder is one of the parents, as they are written or with links resolved.
    for parent in dict.fromkeys([*checkpoint.absolute().parents, *checkpoint.resolve().parents]):
        if len(found) == len(digests):
            break
        with contextlib.suppress(OSError):
            for held in _files(parent / FOLDER).values():
                found = {digest: held[digest] for digest in held if digest in digests} | found
    return found


class Store:
    """The store of one run, for writing."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._folder = run_dir / FOLDER
        self.digests = frozen.Digests()
        self._checked: set[Path] = set()

    def add(self, weights: Mapping[str, Tensor], *, in_turn: bool = True) -> None:
        """Writes those of some weights, by digest, that it does not have yet."""
        if not weights:
            return
        self._folder.mkdir(exist_ok=True)
        # Two ranks that outlive a third both come here, with the same weights.
        with locks.in_turn(self._folder) if in_turn else contextlib.nullcontext():
            held: set[str] = set()
            for path, file in _files(self._folder).items():
                if self._is_whole(path, file, weights):
                    held.update(file)
            missing = {digest: t for digest, t in weights.items() if digest not in held}
            if missing:
                self._write(missing)

    def _is_whole(self, path: Path, file: dict[str, InFile], weights: Mapping[str, Tensor]) -> bool:
        """Compares a file with the weights, once. A damaged one is set aside."""
        if path in self._checked:
            return True
        for digest in filter(weights.__contains__, file):
            weight = weights[digest]
            if weight.is_complex():
                weight = torch.view_as_real(weight.resolve_conj())
            if not tensor_file.holds(weight, file[digest]):
                with contextlib.suppress(FileNotFoundError):  # another rank was first
                    path.rename(path.with_name(f"damaged-{path.name}"))
                return False
            self._checked.add(path)
        return True

    def _write(self, weights: Mapping[str, Tensor]) -> None:
        partial = self._folder / f"frozen-{uuid.uuid4().hex[:12]}.partial"
        try:
            storage.write_file(partial, weights)
            if any(self.digests.of(weight) != digest for digest, weight in weights.items()):
                raise RuntimeError(
                    f"A frozen weight was changed while it was being written to {self._folder}. "
                    "Change a run's weights only in a hook's revise, with state.replace."
                )
            storage.publish(partial, partial.with_suffix(".safetensors"))
            self._checked.add(partial.with_suffix(".safetensors"))
        finally:
            partial.unlink(missing_ok=True)

    def prune(self, checkpoints: Iterable[Path]) -> None:
        """Removes the files that no checkpoint in the run's folder refers to."""
        for partial in self._folder.glob(f"{_FILES}.partial"):  # of a run that was killed
            partial.unlink()
        unused = {path: set(held) for path, held in _files(self._folder).items()}
        if not unused:
            return
        others = (Path(at) for at, _, names in os.walk(self._run_dir) if storage.MANIFEST in names)
        # The run's own come first, as they usually account for every file.
        for folder in itertools.chain(checkpoints, others):
            try:
                needed = frozen.digests_in(storage.read_manifest(folder)["values"])
            except storage.CheckpointError:
                continue
            except OSError:
                return  # it may need any of them
            unused = {path: held for path, held in unused.items() if not held & needed}
            if not unused:
                return
        for path in unused:
            path.unlink()
