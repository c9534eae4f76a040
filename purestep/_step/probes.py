"""A way to look inside the forward and backward passes of any step, for debugging."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn

from purestep._values.state import TrainState


class Probe(Protocol):
    def begin(
        self, modules: dict[str, nn.Module], phase: str | None, stack: contextlib.ExitStack
    ) -> None:
        """Before a forward pass. The stack closes after the backward pass."""

    def end(self, state: TrainState, result: Any) -> None:
        """With the `Gradients` of that pass."""


_local = threading.local()


def current_probe() -> Probe | None:
    return getattr(_local, "probe", None)


@contextlib.contextmanager
def probing(probe: Probe) -> Iterator[None]:
    """Show a probe the passes of this thread's steps. Compiled ones run eagerly meanwhile."""
    _local.probe = probe
    try:
        yield
    finally:
        _local.probe = None
