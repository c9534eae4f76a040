"""Seeding the global generators from a state, for the time of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from purestep import _torch
from purestep._module.lock import LOCK, Borrowed
from purestep._tracing.context import tracer
from purestep._values.randomness import (
    LOW_32,
    Seeded,
    derive_key,
    generator_states,
    set_generator_states,
)
from purestep._values.state import TrainState


def randomness(state: TrainState, stream: str = "") -> contextlib.AbstractContextManager[object]:
    """A context in which random numbers depend only on the seed, step, rank and ``stream``.

    Code inside uses the global generators as usual; they are as before when it ends. Give each
    use within one step its own ``stream``.

    >>> state = ps.init_state(nn.Linear(1, 1), optim.sgd(0.1))
    >>> def noise(state):
    ...     with ps.randomness(state, "noise"):
    ...         return torch.randn(3)
    >>> torch.equal(noise(state), noise(state))
    True
    """
    rank = state.ranks.rank // state.ranks.tp_size if state.ranks else 0
    return keyed(state.seed, state.step, f"{stream}@{rank}" if rank else stream, state.device)


def keyed(seed: Tensor, count: Tensor, stream: str, device: torch.device) -> Borrowed:
    """`randomness` for any count, the same on all ranks."""
    # Under vmap one key serves all members, as vmap itself gives each its own numbers.
    seed = _torch.unwrap_func_tensor(seed)
    count = _torch.unwrap_func_tensor(count)
    if seed.ndim or count.ndim:
        members = torch.arange(seed.numel(), device="cpu")
        seed = (derive_key(seed.flatten(), members, "member") & LOW_32).sum()
        seed, count = (_torch.unwrap_func_tensor(value) for value in (seed, count.max()))
    return Borrowed(lambda: tracer().randomness(seed, count, stream, device))


class SeededBetweenSteps(Seeded):
    """For code that may run long, and so cannot hold the lock. It waits for any running step."""

    def __enter__(self) -> None:
        with LOCK:
            super().__enter__()

    def __exit__(self, *error: object) -> None:
        with LOCK:
            super().__exit__(*error)


@contextlib.contextmanager
def kept_generators() -> Iterator[None]:
    """Afterwards, the host's global generators are as they were."""
    with LOCK:
        states = generator_states()
    try:
        yield
    finally:
        with LOCK:
            set_generator_states(states)
