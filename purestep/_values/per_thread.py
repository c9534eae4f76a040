"""A setting that holds for one thread, inside a ``with``."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(threading.local, Generic[T]):
    value: T | None = None

    def get(self) -> T | None:
        return self.value

    @contextlib.contextmanager
    def set_to(self, value: T | None) -> Iterator[None]:
        before, self.value = self.value, value
        try:
            yield
        finally:
            self.value = before
