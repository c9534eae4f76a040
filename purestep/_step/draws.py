"""Random numbers for the code that changes the weights: transforms, makers and `after_update`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from purestep import _torch
from purestep._module.generators import keyed
from purestep._tracing.context import TraceError, tracer
from purestep._values.state import TrainState

_NOTHING = contextlib.nullcontext()


def shared_draws(
    state: TrainState, use: str, phase: str | None, *, needed: bool = True
) -> contextlib.AbstractContextManager[None]:
    """A context in which all ranks draw the same numbers, or their weights would drift apart.

    Seeding takes a tenth of a small model's step, so purestep's own code says that it needs none.
    """
    if not needed:
        return _NOTHING
    return _seeded(state, f"{use}/{phase or ''}")


@contextlib.contextmanager
def _seeded(state: TrainState, stream: str) -> Iterator[None]:
    guard = _OnlyKeyedDraws() if tracer().makes_graph and state.ranks else _NOTHING
    with guard, keyed(state.seed, state.step, stream, state.device):
        yield


class _OnlyKeyedDraws(_torch.DispatchMode):
    """Gets the draws that stay on a graph's one generator, whose seed may be the rank's own."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise TraceError(
                f"its update draws from {op.overloadpacket.__name__}, which a graph cannot keep "
                "equal on all ranks; make the numbers from torch.rand or torch.randn"
            )
        return op(*args, **(kwargs or {}))
