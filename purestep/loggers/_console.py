"""A progress bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from torch import Tensor
from tqdm import tqdm

from purestep.hooks._hook import Every, Run
from purestep.loggers._logger import Logger

_QUIET_IF_ZERO = ("skipped",)
_NEVER_SHOWN = ("nonfinite", "updated")
_MOST_ELEMENTS = 10  # of one metric by class


def _printable(text: str) -> str:
    """A model's sample may hold control codes, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def _fields(values: Mapping[str, float]) -> list[str]:
    """The values that are worth showing, each as a name and a number with its unit."""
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
        elif name == "flops_per_second":
            fields.append(f"{tqdm.format_sizeof(value)}FLOP/s")
        elif name == "mfu":
            fields.append(f"MFU {value:.1%}")
        elif name.endswith("_per_second"):
            unit = _printable(name.removesuffix("_per_second"))
            fields.append(f"{unit}/s {value:.0f}" if value >= 100 else f"{unit}/s {value:.3g}")
        else:
            fields.append(f"{_printable(name)} {value:.4g}")
    return fields


class Console(Logger):
    """A progress bar on a terminal; elsewhere, a line for each interval. A line for each epoch.

    The bar shows the metrics that fit beside it, losses first, and each validation set's progress.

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
        self._lock = lock
        self._stream = stream
        self._bar: Any = None

    def say(self, line: str) -> None:
        """Print one line, whole."""
        stream = self._stream or sys.stdout
        with self._lock or contextlib.nullcontext():
            if self._bar is not None:
                self._bar.clear()
            stream.write(f"{self._prefix}{_printable(line)}\n")
            stream.flush()
            if self._bar is not None:
                self._bar.refresh()

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        self._run: Run | None = run
        self._first_step = run.step
        self._in_bar: dict[str, float] = {}
        self._last_interval: tuple[int, list[str]] | None = None
        stream = self._stream or sys.stdout
        if stream.isatty() and not self._prefix and self._lock is None:
            from purestep.loggers._bar import Bar

            self._bar = Bar(stream, run.step, run.total_steps)

    def on_step(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.advance()

    def _show_validation(self, name: str | None, done: int, total: int | None) -> None:
        if self._bar is not None:
            self._bar.show_validation(name, done, total)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        run = self._run
        assert run is not None
        if self._bar is not None and all(name.startswith("train/") for name in values):
            self._in_bar |= values
            losses = {name: value for name, value in self._in_bar.items() if name.endswith("/loss")}
            self._bar.fields = _fields(losses | self._in_bar)
            return
        fields = _fields(values)
        if "train/step_time" in values:  # an interval, and not a hook's log
            if run.batch == 0 or step == self._first_step:
                return  # the epoch's line has these steps, or the call before this one had
            self._last_interval = step, fields
        place = f"epoch {run.epoch} batch {run.batch} " if run.batch else ""
        self._say_fields(f"{place}step {step}", fields)

    def write_media(self, step: int, name: str, value: str | Tensor) -> None:
        if isinstance(value, str):
            self.say(f"step {step}:  {name}: {value}")

    def write_validation(self, run: Run, values: Mapping[str, float]) -> None:
        if not (run._is_final and run.step == self._first_step and run._is_resumed):
            self.write(run.step, values)  # or else the call that took the steps has shown it

    def write_epoch(self, run: Run, values: Mapping[str, float]) -> None:
        validation = {name: value for name, value in values.items() if name.startswith("val/")}
        training = _fields({name: v for name, v in values.items() if name not in validation})
        if self._last_interval == (run.step, training):  # the interval was the whole epoch
            training = []
        fields = _fields(validation) + training
        self._say_fields(f"epoch {run.epoch - 1} done, step {run.step}", fields)

    def _say_fields(self, place: str, fields: list[str]) -> None:
        lines = [f"{place}:" if fields else place]
        for field in fields:
            # A terminal would break the line within a number.
            if self._bar is None or self._bar.fits(f"{lines[-1]}  {field}"):
                lines[-1] += f"  {field}"
            else:
                lines.append(f"    {field}")
        self.say("\n".join(lines))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._run = None
