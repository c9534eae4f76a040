"""Logs as a table."""

from __future__ import annotations

import csv
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purestep.hooks._hook import Run
from purestep.loggers._logger import FileLogger


def _as_text(name: str) -> str:
    """A spreadsheet would run ``=...`` as a formula, and read ``1/2`` or ``1e3`` as a number."""
    is_safe = name[:1].isalpha() and name.upper() not in ("TRUE", "FALSE", "STEP")
    return name if is_safe else f"'{name}"


class CSV(FileLogger):
    """A row for each interval and each epoch, and a column for each name.

    On resume the file is cut back to the checkpoint. A name that does not begin with a letter gets
    an apostrophe, so that a spreadsheet keeps it as text.

    >>> logger = ps.loggers.CSV(every=100)  # metrics.csv in the run's folder
    """

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        self._path: Path | None = None
        path = Path(self._given_path or f"{run.run_dir}/metrics.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._columns, rows = _read(path) if path.exists() else (["step"], [])
        if saved:
            rows = rows[: saved["rows"]]
        elif self._given_path is None:  # the same run, which died before its first checkpoint
            rows = [row for row in rows if int(row["step"]) <= run.step]
        self._path, self._count = path, len(rows)
        self._rewrite(path, rows)

    def _rewrite(self, path: Path, rows: list[dict[str, str]]) -> None:
        partial = path.with_name(f"{path.name}.partial")
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
        os.replace(partial, path)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._path is None:
            return
        row = {"step": step} | {_as_text(name): value for name, value in values.items()}
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite(self._path, _read(self._path)[1])
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        self._count += 1

    def state_dict(self) -> dict[str, Any]:
        return {} if self._path is None else {"rows": self._count}


def _read(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """A log's columns and rows. A file in any other form is left alone, not guessed at."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        table = [row for row in csv.reader(file) if any(row)]
    columns, *rows = table or [["step"]]
    if columns[0] != "step" or any(len(row) > len(columns) or not row[0].isdigit() for row in rows):
        raise ValueError(
            f"{path} is not a log with commas and a first column 'step', so it is left as it is. "
            "If a spreadsheet saved it in another form, move it away."
        )
    return columns, [dict(zip(columns, row, strict=False)) for row in rows]
