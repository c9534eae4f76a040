"""Pickling what holds closures, as optimizers and schedules do."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

import cloudpickle


class _ByValue(NamedTuple):
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self.value),)


def by_value(value: Any) -> Any:
    """For a ``__reduce__``: any pickler can write the result, and reads it back as ``value``."""
    if value is None or isinstance(value, int | float):
        return value
    return _ByValue(value)
