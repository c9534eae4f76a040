"""A way to look inside the forward and backward passes of any step, for debugging."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

from torch import nn

from purestep._values.per_thread import PerThread
from purestep._values.state import TrainState


class Probe(Protocol):
    def begin(
        self, modules: dict[str, nn.Module], phase: str | None, stack: contextlib.ExitStack
    ) -> None:
        """Before a forward pass. The stack closes after the backward pass."""

    def end(self, state: TrainState, result: Any) -> None:
        """With the `Gradients` of that pass."""


# A probe sees the passes of its thread's steps. Compiled ones run eagerly meanwhile.
_probe: PerThread[Probe] = PerThread()
current_probe, probing = _probe.get, _probe.set_to
