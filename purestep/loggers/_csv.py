"""Logs as a table."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purestep._checkpoint.storage import write_whole
from purestep._values import checks
from purestep.hooks._hook import Run
from purestep.loggers._logger import FileLogger, run_name


def _as_text(name: str) -> str:
    """A spreadsheet would run ``=...`` as a formula, and read ``1/2`` or ``1e3`` as a number."""
    is_safe = name[:1].isalpha() and name.upper() not in ("TRUE", "FALSE", "STEP")
    if is_safe:
        return name
    return f"'{name}"


class CSV(FileLogger):
    """A row for each interval and each epoch, and a column for each name.

    On resume, the rows that this run wrote after its checkpoint are cut. A name that does not begin
    with a letter gets an apostrophe, so that a spreadsheet keeps it as text.

    >>> logger = ps.loggers.CSV(every=100)  # metrics.csv in the run's folder
    """

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        self._path: Path | None = None
        path = checks.as_path(self._given_path or f"{run.run_dir}/metrics.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._name = run_name(saved)
        self._has_signed = self._given_path is None
        columns, rows = _read(path)
        if saved:
            rows = rows[: max(saved["rows"], self._first_own_row(path, len(rows)))]
        elif self._given_path is None and any(int(row["step"]) > run.step for row in rows):
            # They may be of this run, if it died before its first checkpoint, or of any other.
            names = (path.with_stem(f"{path.stem}-earlier-{n}") for n in itertools.count(1))
            shutil.copyfile(path, next(name for name in names if not name.exists()))
            rows = [row for row in rows if int(row["step"]) <= run.step]
        _rewrite(path, columns, rows)
        self._count = len(rows)
        self._columns = columns
        self._path = path

    def _first_own_row(self, path: Path, count: int) -> int:
        """From which on all rows are this run's. Other runs may share a path that was given."""
        if self._given_path is None:
            return 0
        with contextlib.suppress(OSError, ValueError):
            name, first = _signature_of(path).read_text().split()
            if name == self._name:
                return int(first)
        return count

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._path is None:
            return
        if not self._has_signed:
            write_whole(_signature_of(self._path), f"{self._name} {self._count}".encode())
            self._has_signed = True
        row = {"step": step} | {_as_text(name): value for name, value in values.items()}
        new = [name for name in row if name not in self._columns]
        if new:
            _rewrite(self._path, [*self._columns, *new], _read(self._path)[1])
            self._columns += new
        size = self._path.stat().st_size
        try:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        except OSError:
            os.truncate(self._path, size)  # half a row would spoil the next
            raise
        self._count += 1

    def state_dict(self) -> dict[str, Any]:
        if self._path is None:
            return {}
        return {"rows": self._count, "run": self._name}


def _signature_of(path: Path) -> Path:
    """The file that says which run wrote to a log last, and from which row on."""
    return path.with_name(f".{path.name}.purestep")


def _rewrite(path: Path, columns: list[str], rows: list[dict[str, str]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    write_whole(path, text.getvalue().encode())


def _read(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """A log's columns and rows. A file in any other form is left alone, not guessed at."""
    if not path.exists():
        return ["step"], []
    with path.open(newline="", encoding="utf-8-sig") as file:
        table = [row for row in csv.reader(file) if any(row)]
    columns, *rows = table or [["step"]]
    if columns[0] != "step" or any(len(row) > len(columns) or not row[0].isdigit() for row in rows):
        raise ValueError(
            f"{path} is not a log with commas and a first column 'step', so it is left as it is. "
            "If a spreadsheet saved it in another form, move it away."
        )
    return columns, [dict(zip(columns, row, strict=False)) for row in rows]
