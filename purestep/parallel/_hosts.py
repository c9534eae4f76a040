"""What the hosts of a run's processes tell each other. Alone, a process tells itself."""

from __future__ import annotations

import datetime
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from purestep import _torch
from purestep._values.state import TrainState

T = TypeVar("T")
_patience = datetime.timedelta(minutes=10)
# Weak, or destroy_process_group could not end a group's threads.
_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def wait_at_most(patience: datetime.timedelta) -> None:
    """How long hosts wait for each other beside NCCL. It holds from a process group's first use."""
    global _patience
    _patience = patience


def _new_host_group() -> Any:
    """A group for tensors on the host, so that agreeing never waits for a GPU."""
    backends = dist.get_backend_config()
    if "nccl" in backends:
        # The hosts must give up first: gloo raises an error, but NCCL ends the process.
        limit = 0.8 * _torch.exchange_timeout(torch.device("cuda"))
        return dist.new_group(backend="gloo", timeout=min(_patience, limit))
    return None if "gloo" in backends else dist.new_group(backend="gloo", timeout=_patience)


def _host_group(world: Any) -> Any:
    if world not in _host_groups:
        _host_groups[world] = _new_host_group()
    return _host_groups[world]


def _together(collective: Callable[..., object], *arguments: object) -> None:
    try:
        collective(*arguments, group=_host_group(dist.group.WORLD))
    except RuntimeError as error:
        error.add_note(
            "Another rank has died, or did not make this call. Every rank must call fit, evaluate "
            "and save, with the same hooks."
        )
        raise


class Hosts:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.is_first = rank, size, rank == 0

    def sums(self, *counts: int) -> list[int]:
        if self.size == 1:
            return list(counts)
        tensor = torch.tensor(counts, dtype=torch.int64, device="cpu")
        _together(dist.all_reduce, tensor)
        return tensor.tolist()

    def agree(self, *wishes: bool) -> list[bool]:
        """Whether any process has each wish."""
        return list(map(bool, self.sums(*wishes)))

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        values = [value] * self.size
        if self.size > 1:
            _together(dist.all_gather_object, values, value)
        return values

    def attempt(self, action: Callable[[], T]) -> list[T]:
        """Each rank's result. If one rank raises, all do, and none is left waiting."""
        if self.size == 1:
            return [action()]
        outcome: tuple[Any, Exception | None]
        try:
            outcome = action(), None
        except Exception as error:
            outcome = None, error
        outcomes: list[Any] = self.gather(outcome)
        for _, failure in (outcome, *outcomes):
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def on_first(self, action: Callable[[], object]) -> None:
        """Rank 0 acts, and the others wait for it."""

        def act() -> None:
            if self.is_first:
                action()

        self.attempt(act)


ALONE = Hosts(0, 1)


def hosts_of(state: object) -> Hosts:
    ranks = state.ranks if isinstance(state, TrainState) else None
    return ALONE if ranks is None else Hosts(ranks.rank, ranks.size)
