"""A progress bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from torch import Tensor

from purestep.hooks._hook import Every, Run
from purestep.loggers._logger import Logger

_QUIET_IF_ZERO = ("skipped",)
_NEVER_SHOWN = ("nonfinite", "updated")
_MOST_ELEMENTS = 10  # of one metric by class


def _fields(values: Mapping[str, float]) -> list[str]:
    fields = []
    sizes = collections.Counter(name.partition("[")[0] for name in values if name.endswith("]"))
    for tagged, value in values.items():
        name = tagged.removeprefix("train/").removeprefix("epoch/")
        last = name.rpartition("/")[2]
        is_member = last.isdigit() and tagged.rpartition("/")[0] in values
        if is_member or last in _NEVER_SHOWN or (last in _QUIET_IF_ZERO and not value):
            continue
        if name.endswith("]") and sizes[tagged.partition("[")[0]] > _MOST_ELEMENTS:
            continue
        if name in ("data_time", "step_time"):
            fields.append(f"{name} {value * 1000:.3g}ms" if value < 1 else f"{name} {value:.3g}s")
        elif name == "total_time":
            fields.append(f"{name} {value:.1f}s")
        elif name == "peak_memory":
            fields.append(f"{name} {value / 2**20:.0f}MiB")
        elif name == "samples_per_second":
            fields.append(f"samples/s {value:.0f}" if value >= 100 else f"samples/s {value:.3g}")
        else:
            fields.append(f"{name} {value:.4g}")
    return fields


class Console(Logger):
    """A progress bar on a terminal; elsewhere, a line for each interval. A line for each epoch.

    Trainers in several processes can share a console: give each a ``trainer`` id for its lines,
    and all the same ``lock``, such as a ``multiprocessing.Lock``. They print lines, not bars.

    >>> ps.loggers.Console(trainer=3).say("ready")
    [3] ready
    """

    def __init__(
        self,
        every: Every | int = 50,
        *,
        trainer: str | int | None = None,
        lock: contextlib.AbstractContextManager[Any] | None = None,
        stream: TextIO | None = None,
    ) -> None:
        super().__init__(every)
        self._prefix = "" if trainer is None else f"[{trainer}] "
        self._lock, self._stream = lock, stream
        self._bar: Any = None

    def say(self, line: str) -> None:
        """Print one line, whole."""
        stream = self._stream or sys.stdout
        with self._lock or contextlib.nullcontext():
            if self._bar is not None:
                self._bar.clear()
            stream.write(f"{self._prefix}{line}\n")
            stream.flush()

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        self._run: Run | None = run
        stream = self._stream or sys.stdout
        if stream.isatty() and not self._prefix and self._lock is None:
            from tqdm import tqdm

            looks: dict[str, Any] = {"unit": "step", "dynamic_ncols": True, "leave": False}
            self._bar = tqdm(total=run.total_steps, initial=run.step, file=stream, **looks)

    def on_step(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.update()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        assert self._run is not None
        if self._bar is not None and all(name.startswith("train/") for name in values):
            self._bar.set_postfix_str(", ".join(_fields(values)[:4]), refresh=False)
            return
        place = f"epoch {self._run.epoch} batch {self._run.batch} " if self._run.batch else ""
        self.say("  ".join([f"{place}step {step}:", *_fields(values)]))

    def write_media(self, step: int, name: str, value: str | Tensor) -> None:
        if isinstance(value, str):
            self.say(f"step {step}:  {name}: {value}")

    def write_epoch(self, run: Run, values: Mapping[str, float]) -> None:
        validation = {name: value for name, value in values.items() if name.startswith("val/")}
        fields = _fields({**validation, **values})  # validation first
        self.say("  ".join([f"epoch {run.epoch - 1} done, step {run.step}:", *fields]))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._run = None
