"""Click data in the layout of Criteo's public logs: a label, 13 counts and 26 categories."""

from __future__ import annotations

import csv
import lzma
import tarfile
import unicodedata
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purestep.examples._shared import needed

COUNTS = 13
CATEGORIES = 26
ENCODING = "utf-8-sig"  # UTF-8, with or without the mark that Windows puts first
_COLUMNS = 1 + COUNTS + CATEGORIES
_AS_TEXT = {
    "header": None,
    "dtype": str,
    "keep_default_na": False,
    "skip_blank_lines": False,
    "quoting": csv.QUOTE_NONE,  # or a stray quote would swallow the lines that follow it
    "engine": "python",  # only this one tells a short line from empty cells
}
_UNREADABLE = OSError, LookupError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        return cell[1:-1].strip()
    return cell


def _table(path: Path, rows: int | None, encoding: str) -> Any:
    """The file's cells as text, indexed by line number. Tabs, commas or semicolons part them."""
    pandas = needed("pandas")
    problem = "it is empty"
    for separator in "\t,;":
        try:
            table = pandas.read_csv(path, sep=separator, encoding=encoding, nrows=rows, **_AS_TEXT)
        except EOFError:
            raise SystemExit(f"{path} is cut short. Download or compress it again.") from None
        except UnicodeError:
            raise SystemExit(
                f"{path} is not in the encoding {encoding}. Name its own with --encoding, such as "
                "cp1252 or utf-16."
            ) from None
        except _UNREADABLE as error:
            raise SystemExit(f"Cannot read {path}: {error}.") from None
        except pandas.errors.EmptyDataError:
            continue
        except pandas.errors.ParserError as error:
            problem = str(error).strip().rstrip(".") + ". Even in quotes, a separator ends a cell"
            continue
        surplus = table.iloc[:, _COLUMNS:]  # lines may end with a separator
        if table.shape[1] >= _COLUMNS and surplus.fillna("").eq("").all(axis=None):
            table.index += 1
            return table.iloc[:, :_COLUMNS]
        if table.shape[1] > 1 or problem == "it is empty":
            problem = f"its first line has {table.shape[1]}"
    raise SystemExit(f"{path} must have {_COLUMNS} columns from its first line on, but {problem}.")


def read(
    path: Path, buckets: int, rows: int | None = None, encoding: str = ENCODING
) -> dict[str, Tensor]:
    """Counts become log(1 + count), and categories are hashed into ``buckets`` rows."""
    pandas = needed("pandas")
    table = _table(path, rows, encoding).map(_unquoted, na_action="ignore")
    table = table[(table.fillna("") != "").any(axis=1)]
    if len(table) and table.iloc[0, 0].lower() in ("label", "click", "target"):
        table = table.iloc[1:]
    short = table.isna().any(axis=1)
    if short.any():
        raise SystemExit(f"Line {short.idxmax()} of {path} has fewer than {_COLUMNS} columns.")
    cells = table.iloc[:, : 1 + COUNTS]
    numbers = cells.apply(pandas.to_numeric, errors="coerce")
    wrong = (numbers % 1 != 0) & (cells != "")
    wrong[0] = ~numbers[0].isin([0, 1])
    if wrong.any(axis=None):
        line, column = wrong.stack().idxmax()
        raise SystemExit(
            f"Line {line} of {path} has {table.loc[line, column]!r} in column {column + 1}. "
            "Column 1 must be 0 or 1, and columns 2 to 14 whole numbers or empty."
        )
    values = torch.tensor(numbers.fillna(0).to_numpy("float32"))
    hashed = table.iloc[:, 1 + COUNTS :].map(
        lambda text: zlib.crc32(unicodedata.normalize("NFC", text).lower().encode()) % buckets
    )
    return {
        "label": values[:, 0],
        "counts": values[:, 1:].clamp(min=0).log1p(),
        "categories": torch.tensor(hashed.to_numpy("int64")),
    }


def generate(rows: int, buckets: int) -> dict[str, Tensor]:
    """Made-up clicks, whose chance depends on a few of the columns."""
    generator = torch.Generator().manual_seed(0)
    counts = (torch.randn(rows, COUNTS, generator=generator) + 1).exp().floor().log1p()
    categories = (torch.rand(rows, CATEGORIES, generator=generator) ** 6 * buckets).long()
    effects = torch.randn(buckets, generator=generator)
    logits = effects[categories[:, :4]].sum(1) + counts[:, 0] - counts[:, 1]
    chance = (logits - logits.mean() - 1.5).sigmoid()
    label = chance.bernoulli(generator=generator)
    return {"label": label, "counts": counts, "categories": categories}
