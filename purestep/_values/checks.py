"""Checks of arguments, and warnings that are given once."""

from __future__ import annotations

import math
import numbers
import os
import sys
import warnings
from pathlib import Path
from types import FrameType

import torch
from tqdm import tqdm

_LIBRARIES = tuple(
    path + os.sep
    for path in (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))
)


class PurestepWarning(UserWarning):
    """The category of every warning from purestep, for use in warning filters."""


def is_library_frame(frame: FrameType) -> bool:
    """Whether a frame runs purestep's code, torch's, or a graph's, and not the user's."""
    file = frame.f_code.co_filename
    return file.startswith((*_LIBRARIES, "<eval_with_key>")) or file.endswith("contextlib.py")


def warn(message: str) -> None:
    """Warn, pointing at the user's line."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and is_library_frame(frame):
        frame = frame.f_back
        level += 1
    with tqdm.external_write_mode(sys.stderr, nolock=True):  # clears the line of a progress bar
        warnings.warn(message, PurestepWarning, stacklevel=level)


class WarnOnce:
    """Gives each warning once in the life of its owner, whatever the warning filters say."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)


def as_path(path: str | os.PathLike[str]) -> Path:
    """With ``~`` for the home folder, and still the same place after ``os.chdir``."""
    return Path(path).expanduser().absolute()


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def real_number(
    name: str, value: object, least: float = 0.0, most: float = math.inf, *, below: bool = False
) -> float:
    """A number in [least, most], or in [least, most) with ``below``. Never NaN."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    number = float(value)
    if not least <= number <= most or (below and number == most):
        bracket = ")" if below else "]"
        raise ValueError(f"{name} must be in [{least:g}, {most:g}{bracket}, but is {value}.")
    return number


def finite_number(name: str, value: object, least: float = 0.0) -> float:
    return real_number(name, value, least, below=True)
