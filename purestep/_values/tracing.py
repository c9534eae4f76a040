"""What code inside a step may ask of the tracer that `jit` runs it under."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor, nn

from purestep import _torch
from purestep._values.per_thread import PerThread

PROCESS_LOCK = threading.RLock()
"""Held while code borrows what all threads share: a module, the global generators, the tracer."""


class TraceError(RuntimeError):
    """A function cannot be compiled as one graph. `jit` raises it with ``strict=True``."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if tracer := current_tracer():  # the traced code might catch it, and take another path
            tracer.refusal = tracer.refusal or self


class Stage(enum.Enum):
    """What a stretch of a trace does. A function that never says is all `FORWARD`."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    UPDATE = enum.auto()


class Tracer(Protocol):
    refusal: TraceError | None

    def begin(self, stage: Stage) -> None: ...

    def watch_modules(self, modules: Mapping[str, nn.Module]) -> None:
        """Trace again when an attribute or a hook of the step's own modules changes."""

    def watch_function(self, function: Callable[..., object]) -> None:
        """Trace again when a value that the function reads from outside itself changes."""

    def was_written(self, copy: Tensor) -> bool:
        """Whether the traced code has written to a tensor that `clone` returned."""

    def clone(self, tensor: Tensor) -> Tensor: ...

    def randomness(self, key: Tensor) -> contextlib.AbstractContextManager[object]:
        """Make random operators functions of the key."""


_tracer: PerThread[Tracer] = PerThread()
current_tracer, tracing = _tracer.get, _tracer.set_to


def begin(stage: Stage) -> None:
    """Tell a trace where it is, so that calls of several kinds can share a stage's kernels."""
    if tracer := current_tracer():
        tracer.begin(stage)


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether reading a tensor on the host neither waits for a device nor hides it from a trace."""
    return not _torch.is_observed() and tensor.is_cpu and not tensor.requires_grad
