"""What code inside a step may ask of the tracer that `jit` runs it under."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from purestep import _torch

PROCESS_LOCK = threading.RLock()
"""Held while code borrows what all threads share: a module, the global generators, the tracer."""


class TraceError(RuntimeError):
    """A function cannot be compiled as one graph. `jit` raises it with ``strict=True``."""


class Watch(Protocol):
    """Python values that a trace may have read, and so frozen."""

    def change(self) -> str | None:
        """What has changed since the trace, in words; None if nothing has."""


class Tracer(Protocol):
    def watch(self, owner: object, make: Callable[[], Watch]) -> None:
        """Trace again when the watch, made once for each owner, reports a change."""

    def watch_function(self, function: Callable[..., object]) -> None:
        """Trace again when a value that the function reads from outside itself changes."""

    def was_written(self, copy: Tensor) -> bool:
        """Whether the traced code has written to a tensor that `clone` returned."""

    def clone(self, tensor: Tensor) -> Tensor: ...

    def randomness(self, key: Tensor) -> contextlib.AbstractContextManager[object]:
        """Make random operators functions of the key."""


_local = threading.local()


def current_tracer() -> Tracer | None:
    return getattr(_local, "tracer", None)


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    _local.tracer = tracer
    try:
        yield
    finally:
        _local.tracer = None


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether reading a tensor on the host neither waits for a device nor hides it from a trace."""
    return not _torch.is_observed() and tensor.is_cpu and not tensor.requires_grad
