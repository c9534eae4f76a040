"""A progress bar that always fits on one line of the terminal."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.utils import disp_len, disp_trim

from purestep._tracing.costs import spent

_LOG = logging.getLogger("purestep")
_NARROWEST_BAR = 10
_SHORTEST_FIELD = 20
_SIZED = "{desc}{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
_UNSIZED = "{desc}{unit} {n_fmt} [{elapsed}, {rate_fmt}]"


def _columns(stream: TextIO) -> int:
    """How many may be written to. A character in the last one makes some terminals wrap."""
    widths = []
    with contextlib.suppress(KeyError, ValueError):
        widths.append(int(os.environ["COLUMNS"]))
    with contextlib.suppress(AttributeError, OSError, ValueError):
        widths.append(os.get_terminal_size(stream.fileno()).columns)
    return min((width for width in widths if width > 1), default=80) - 1


def _shortened(text: str, room: int) -> str:
    """Without its middle, as both ends of a name tell it from others."""
    if disp_len(text) <= room:
        return text
    end = disp_trim(text[::-1], max(room - 3, 0) * 2 // 3)[::-1]
    return f"{disp_trim(text, max(room - 3 - disp_len(end), 0))}...{end}"


class Bar(tqdm):  # type: ignore[type-arg]
    """Shows the run's steps with the `fields` that fit, or for a while a validation's batches."""

    def __init__(self, stream: TextIO, step: int, total: int | None) -> None:
        self.fields: list[str] = []
        self._stream = stream
        self._began = 0.0
        self._drawn = 0.0
        self._validation: dict[str, Any] = {}
        # With a size given, tqdm does not hide the bar on a terminal that reports none.
        size: dict[str, Any] = {"ncols": 80, "nrows": 20}
        super().__init__(total=total, initial=step, file=stream, unit="step", leave=False, **size)
        self._compiling = spent.compiling
        _LOG.addFilter(self._make_room)

    def _make_room(self, record: object) -> bool:
        """A message would otherwise begin at the end of the bar's line."""
        self.clear()
        return True

    def advance(self) -> None:
        """One step. The time that went into compiling says nothing about the steps to come."""
        pause = spent.compiling - self._compiling
        self._compiling = spent.compiling
        if pause and not self.disable:
            self.start_t += pause
            self.last_print_t += pause
        self.update()

    def close(self) -> None:
        _LOG.removeFilter(self._make_room)
        super().close()

    def fits(self, line: str) -> bool:
        return bool(disp_len(line) <= _columns(self._stream))

    def show_validation(self, name: str | None, done: int, total: int | None) -> None:
        now = time.monotonic()
        if done == 0:
            self._began = now
        own = {"n": done, "total": total, "elapsed": now - self._began, "rate": None, "initial": 0}
        self._validation = {}
        if name is not None:
            self._validation = own | {"prefix": name, "unit": "batch"}
        if done in (0, total) or now - self._drawn >= self.mininterval:
            self._drawn = now
            self.refresh()

    def __str__(self) -> str:
        meter: dict[str, Any] = {**self.format_dict, **self._validation, "ncols": None}
        template = _UNSIZED
        if meter["total"] and meter["n"] <= meter["total"]:
            template = _SIZED
        columns = _columns(self._stream)
        name = meter["prefix"]
        narrowest = template.replace("{bar}", " " * _NARROWEST_BAR)
        bare: dict[str, Any] = {**meter, "prefix": "", "bar_format": narrowest}
        room = columns - disp_len(self.format_meter(**bare))
        text = ""
        if name:
            meter["prefix"] = _shortened(" ".join(name.split()), room - 1) + " "
        for number, field in enumerate(() if name else self.fields):
            if number == 0 and room > _SHORTEST_FIELD:  # the loss, however long its name
                field = _shortened(field, room - 2)
            longer = f"{text}  {' '.join(field.split())}"
            if disp_len(longer) <= room:
                text = longer
        meter |= {"ncols": max(columns - disp_len(text), 1), "bar_format": template}
        return str(disp_trim(self.format_meter(**meter) + text, columns))
