"""What a logger is, and the loop's side of it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from purestep._loop.checkpoint import PathLike
from purestep._loop.hook import Cadence, Every, Run
from purestep._loop.tally import Tally
from purestep._values import checks


class Logger:
    """Gets the exact means of the steps since it last did, and each epoch's summary.

    Subclass it and define `write`. Names are ``train/...`` for a window, ``epoch/...`` and
    ``val/...`` for an epoch. If a logger raises, `fit` warns once and goes on.

    >>> class Remember(ps.loggers.Logger):
    ...     losses = []
    ...     def write(self, step, values):
    ...         self.losses.append(values.get("train/loss"))
    >>> logger = Remember(every=10)
    """

    every: Every | int = 50
    _needs_run_dir = False

    def __init__(self, every: Every | int = 50) -> None:
        self.every = Cadence(every).every

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        """When `fit` begins. ``saved`` is from `state_dict`, if the run is resuming."""

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Record numbers."""
        raise NotImplementedError(f"{type(self).__name__} must define write(step, values).")

    def write_media(self, step: int, name: str, value: str | Tensor) -> None:
        """Record text, or images of [N, C, H, W] in [0, 1]."""

    def write_epoch(self, run: Run, values: Mapping[str, float]) -> None:
        """Record an epoch's summary."""
        self.write(run.step, values)

    def on_step(self, run: Run) -> None:
        """After each step. It must not read from the device."""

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
        self._given_path, self._needs_run_dir = path, path is None


class Channel:
    """A logger with its own window, kept from harming the run."""

    def __init__(self, logger: Logger, members: int | None) -> None:
        if not isinstance(logger, Logger):
            raise TypeError(f"loggers must hold ps.loggers.Logger objects, not {logger!r:.60}.")
        self.logger, self._members = logger, members
        self.cadence = Cadence(logger.every)
        self.window = Tally()
        self.watches_steps = type(logger).on_step is not Logger.on_step
        self._saved: dict[str, Any] | None = None
        self._failed = False

    def attempt(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self.logger, method)(*args)
        except Exception as error:
            if not self._failed:
                self._failed = True
                checks.warn(
                    f"The logger {type(self.logger).__name__} failed, and its log may have gaps. "
                    f"Training goes on. {type(error).__name__}: {error}"
                )
            return None

    def open(self, run: Run) -> None:
        self.attempt("open", run, self._saved)

    def write_window(self, step: int) -> None:
        if self.window.meters:
            values, self.window = self.window.values(self._members), Tally()
            self.attempt("write", step, {f"train/{name}": v for name, v in values.items()})

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {}
        for name, value in values.items():
            if isinstance(value, Sequence) and all(isinstance(item, str) for item in value):
                self.attempt(
                    "write_media",
                    step,
                    name,
                    value if isinstance(value, str) else "\n\n".join(value),
                )
            elif isinstance(value, Tensor) and value.numel() != 1:
                self.attempt("write_media", step, name, _images(name, value))
            else:
                numbers[name] = float(value.detach() if isinstance(value, Tensor) else value)  # type: ignore[arg-type]
        if numbers:
            self.attempt("write", step, numbers)

    def state_dict(self) -> dict[str, Any]:
        own = self.attempt("state_dict")
        return {"window": self.window.meters, "samples": self.cadence.samples, "own": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.window, self.cadence.samples = Tally(state["window"]), state["samples"]
        self._saved = state["own"]


def _images(name: str, tensor: Tensor) -> Tensor:
    images = tensor[None] if tensor.ndim == 3 else tensor
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise ValueError(
            f"{name!r} must be a number, text, or images of [C, H, W] or [N, C, H, W] with 1 or 3 "
            f"channels, but has the shape {list(tensor.shape)}."
        )
    scale = 1 if images.is_floating_point() else 255
    return (images.detach().cpu().float() / scale).nan_to_num().clamp(0, 1)
