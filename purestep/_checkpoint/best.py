"""The folder of a run's best states.

It is itself a checkpoint of the best one. If it keeps several, each is also in ``step-<n>``.

Each state has its score with it, so the folder is the only record of what it holds. A run that
resumes from an older checkpoint offers the same states again, and nothing changes.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from purestep._checkpoint import checkpoint, storage
from purestep._checkpoint.storage import CheckpointError

_DISPLACED = "displaced"


class Score(NamedTuple):
    """Lower is better, and then earlier.

    Attributes:
        is_final: It is from a validation that took place only because a run ended there.
    """

    cost: float
    step: int
    is_final: bool = False


class BestStates:
    """Only one process may call the methods that read or change the folder.

    Attributes:
        scores: Of the states that are kept, the best first.
    """

    def __init__(self, path: Path, keep: int, monitor: list[Any]) -> None:
        self.path = path
        self._keep = keep
        self._monitor = monitor
        self.scores: list[Score] = []

    def folder(self, score: Score) -> Path:
        if self._keep == 1:
            return self.path
        return self.path / f"step-{score.step:08d}"

    def label(self, score: Score) -> dict[str, Any]:
        """What to save with a state."""
        return {"monitor": self._monitor, **score._asdict()}

    def rival(self, score: Score) -> Score | None:
        """The state that must go if this one comes."""
        same = [kept for kept in self.scores if self.folder(kept) == self.folder(score)]
        return next(iter(same or self.scores[self._keep - 1 :]), None)

    def open(self) -> list[Score]:
        """Finds the states, and finishes any change that a kill cut short."""
        top = self._score_in(self.path)
        if self._keep == 1:
            found = [top]
        else:
            found = list(map(self._score_in, self._step_folders()))
        self.scores = sorted(score for score in found if score is not None)
        if top is not None and (not self.scores or top.cost < self.scores[0].cost):
            _copy(self.path, self.folder(top))  # an earlier run kept only one
            return self.add(top)
        return self._settle()

    def add(self, score: Score) -> list[Score]:
        """A state has been written to its folder."""
        others = [kept for kept in self.scores if self.folder(kept) != self.folder(score)]
        self.scores = sorted([*others, score])
        return self._settle()

    def spare_rival(self, score: Score) -> None:
        """Before a final state is written, so that `withdraw` can undo that."""
        rival = self.rival(score)
        if rival is None:
            storage.remove(self.path / _DISPLACED)
        else:
            _copy(self.folder(rival), self.path / _DISPLACED)

    def withdraw(self, step: int) -> list[Score]:
        """A run goes on from the step at which it had ended, so that was no end after all."""
        displaced = self._score_in(self.path / _DISPLACED)
        for final in [kept for kept in self.scores if kept.is_final and kept.step == step]:
            self.scores.remove(final)
            if displaced is not None:
                _copy(self.path / _DISPLACED, self.folder(displaced))
                self.add(displaced)
            elif self.scores:
                self._settle()
            else:
                storage.remove(self.path)
            if displaced is None or self.folder(displaced) != self.folder(final):
                storage.remove(self.folder(final))
        if not any(kept.is_final for kept in self.scores):
            storage.remove(self.path / _DISPLACED)
        return self.scores

    def _settle(self) -> list[Score]:
        if self.scores and self._keep > 1:
            _copy(self.folder(self.scores[0]), self.path)
        while len(self.scores) > self._keep:
            storage.remove(self.folder(self.scores.pop()))
        return self.scores

    def _step_folders(self) -> list[Path]:
        folders = [f for f in self.path.glob("step-*") if re.fullmatch(r"step-\d{8,}", f.name)]
        for folder in folders:
            if folder.is_dir() and not (folder / storage.MANIFEST).exists():
                storage.remove(folder)
        return folders

    def _score_in(self, folder: Path) -> Score | None:
        """A state that was kept for another monitor is the worst, and so the first to go."""
        with contextlib.suppress(FileNotFoundError, CheckpointError):
            saved = checkpoint.read(folder)
            label = saved.run() or {}
            if "monitor" in label:
                cost = label["cost"] if label["monitor"] == self._monitor else math.inf
                return Score(cost, int(saved.shared["step"].load()), label.get("is_final", False))
        return None


def _copy(source: Path, target: Path) -> None:
    """All at once or not at all, and by hard links where the file system has them."""
    manifest = storage.read_manifest(source)
    with contextlib.suppress(FileNotFoundError, CheckpointError):
        if storage.read_manifest(target) == manifest:
            return
    with storage.writing(target):
        for name in (*manifest["files"], storage.MANIFEST):
            partial = target / f".tmp{uuid.uuid4().hex}"
            try:
                os.link(source / name, partial)
            except OSError:
                shutil.copyfile(source / name, partial)
                storage._sync(partial)
            os.replace(partial, target / name)
            storage._sync(target)
