"""A user's settings and logs as plain data."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import math
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
from torch import Tensor

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MOST_ELEMENTS = 1000
_DEEPEST = 50


def flattened(nested: Mapping[Any, Any], owner: str) -> dict[str, Any]:
    """``{"a": {"b": 1}}`` as ``{"a/b": 1}``."""

    def entries(part: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in part.items():
            if isinstance(value, Mapping):
                yield from entries(value, f"{prefix}{key}/")
            else:
                yield f"{prefix}{key}", value

    return _distinct(list(entries(nested, "")), owner)


def plain_config(config: object) -> dict[str, Any]:
    """A copy that strict JSON can hold, and that is the same in each process."""
    entries = _entries(config)
    if entries is None and (isinstance(config, type) or type(config).__repr__ is object.__repr__):
        public = ((name, getattr(config, name)) for name in dir(config) if name[0] != "_")
        entries = {name: value for name, value in public if not inspect.ismethod(value)}
    if entries is None:
        raise TypeError(
            "config must be a dict, a dataclass or a namespace of settings, but is a "
            f"{type(config).__name__}. Pass {{name: value}}."
        )
    plain: dict[str, Any] = _plain(entries, ())
    flattened(plain, "config")  # two settings of one name are refused now, and not by a logger
    return plain


def _distinct(entries: list[tuple[str, Any]], owner: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in entries:
        if name in found:
            raise ValueError(f"{owner} has two values that are both named {name!r}. Rename one.")
        found[name] = value
    return found


def _entries(value: Any) -> Mapping[Any, Any] | None:
    """The settings in a value that has named ones, or else None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if isinstance(value, type):
        return None
    # Before a dataclass's fields, as transformers' to_dict leaves out access tokens.
    for method in ("to_dict", "model_dump", "_asdict"):
        if callable(getattr(type(value), method, None)):
            return dict(getattr(value, method)())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _plain(value: Any, path: tuple[str, ...]) -> Any:
    if len(path) > _DEEPEST:
        raise ValueError(f"config[{path[0]!r}] contains itself. Leave that part out.")
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return _plain(_numbers(value), path)
    if isinstance(value, enum.Enum):
        return _text(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return str(value)
    entries = _entries(value)
    if entries is not None:
        named = _distinct([(_text(key), item) for key, item in entries.items()], "config")
        return {name: _plain(item, (*path, name)) for name, item in named.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | range):
        items = [_plain(item, (*path, "")) for item in value]
        if not isinstance(value, Set):
            return items
        return sorted(items, key=repr)
    return _text(value)


def _numbers(array: Any) -> Any:
    if math.prod(array.shape) > _MOST_ELEMENTS:
        return f"{type(array).__name__} of shape {list(array.shape)}"
    # Through text, so that a float32 of 0.1 is not kept as 0.10000000149011612.
    if str(array.dtype).endswith(("float16", "float32")):
        return np.array(array.tolist(), np.float32).astype(str).astype(float).tolist()
    return (array.astype(float) if array.dtype == np.longdouble else array).tolist()


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        text = str(value.name)
    elif isinstance(value, str):
        text = value
    elif isinstance(value, os.PathLike):
        text = os.fsdecode(value)
    elif isinstance(value, type) or inspect.isroutine(value):
        text = value.__name__
    else:  # an address would differ on each resume
        text = _ADDRESS.sub("", str(value))
    return text.encode(errors="backslashreplace").decode()  # a file's name may be no Unicode
