"""What a logger is."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

from purestep._checkpoint.checkpoint import PathLike
from purestep.hooks._hook import Every, Run, Trigger


class Logger:
    """Gets the exact means of the steps since it last did, and each epoch's summary.

    Subclass it and define `write`. Names are ``train/...`` for an interval, ``epoch/...`` for an
    epoch and ``val/...`` for a validation. If a logger raises, `fit` warns once and goes on.

    >>> class Remember(ps.loggers.Logger):
    ...     losses = []
    ...     def write(self, step, values):
    ...         self.losses.append(values.get("train/loss"))
    >>> logger = Remember(every=10)
    """

    every: Every | int = 50
    _needs_run_dir = False

    def __init__(self, every: Every | int = 50) -> None:
        self.every = Trigger(every).every

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        """When `fit` begins. ``saved`` is from `state_dict`, if the run is resuming.

        The run's settings are in ``run.config``.
        """

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Record numbers."""
        raise NotImplementedError(f"{type(self).__name__} must define write(step, values).")

    def write_media(self, step: int, name: str, value: str | Tensor) -> None:
        """Record text, or images of [N, C, H, W] in [0, 1]."""

    def write_epoch(self, run: Run, values: Mapping[str, float]) -> None:
        """Record an epoch's summary."""
        self.write(run.step, values)

    def write_validation(self, run: Run, values: Mapping[str, float]) -> None:
        """Record a validation. One that ends an epoch is part of that epoch's summary instead."""
        self.write(run.step, values)

    def on_step(self, run: Run) -> None:
        """After each step. It must not read from the device."""

    def _show_validation(self, name: str | None, done: int, total: int | None) -> None:
        """Before a set's first batch and after each. The name is None once all sets are done."""

    def state_dict(self) -> dict[str, Any]:
        """Make all that was written durable, and say where the log stands."""
        return {}

    def close(self) -> None:
        """When `fit` ends, also by an error."""


class FileLogger(Logger):
    """Writes to a path, or by default into the run's folder."""

    def __init__(self, path: PathLike | None = None, every: Every | int = 50) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"The first argument is a path, but is {path!r}. Write every={path!r}.")
        super().__init__(every)
        self._given_path = path
        self._needs_run_dir = path is None


def run_name(saved: dict[str, Any] | None) -> str:
    """By which a logger knows what it has written itself, where other runs may write too."""
    return (saved or {}).get("run") or uuid.uuid4().hex[:12]


T = TypeVar("T")

# Elsewhere, brackets and question marks are a class's number or the user's own words.
_HAS_GLOB = re.compile(r"\*|(^|/)lr/.*[?\[]")
_IN_WORDS = (
    (r"(?<![^/])\*(?![^/])", "rest"),  # of a partition, in which the first match wins
    (r"(?<=[^\W_])\*", "_*"),
    (r"\*(?=[^\W_])", "*_"),
    (r"\*+", "any"),
    (r"\?", "x"),
    (r"\[!", "not-"),
    (r"[\[\]]", ""),
    (r",", "+"),
)


class Tags:
    """Spells out globs, which dashboards would take for patterns. No two names get one tag."""

    def __init__(self) -> None:
        self._tags: dict[str, str] = {}

    def __call__(self, values: Mapping[str, T]) -> dict[str, T]:
        new = [name for name in values if name not in self._tags]
        if new:
            taken = set(self._tags.values())
            # A name without a glob has the first claim to itself.
            for name in sorted(new, key=lambda name: (_in_words(name) != name, name)):
                tag = _in_words(name)
                number = 2
                while tag in taken:
                    tag = f"{_in_words(name)}_{number}"
                    number += 1
                self._tags[name] = tag
                taken.add(tag)
        return {self._tags[name]: value for name, value in values.items()}


def _in_words(name: str) -> str:
    if not _HAS_GLOB.search(name):
        return name
    for pattern, words in _IN_WORDS:
        name = re.sub(pattern, words, name)
    return name
