"""What the hosts of a run's processes tell each other. Alone, a process tells itself.

Every sync point begins with one all-reduce of the same size. So a rank that has failed can answer
whichever sync point the others come to next, and they learn of its error there.
"""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import logging
import pickle
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from purestep import _torch
from purestep._values.state import TrainState

T = TypeVar("T")
_patience = datetime.timedelta(minutes=10)
# Weak, or destroy_process_group could not end a group's threads.
_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_failure: contextvars.ContextVar[BaseException | None] = contextvars.ContextVar(
    "failure", default=None
)
_SLOTS = 12  # counts in that all-reduce
_EVERY_RANK = "Every rank must call fit, evaluate and save, with the same hooks."
_UNANSWERED = f"Another rank has died, or did not make this call. {_EVERY_RANK}"
_RELAYED = "This error was raised on rank "


def wait_at_most(patience: datetime.timedelta) -> None:
    """How long hosts wait for each other beside NCCL. It holds from a process group's first use."""
    global _patience
    _patience = patience


def _new_host_group() -> Any:
    """A group for tensors on the host, so that agreeing never waits for a GPU."""
    backends = dist.get_backend_config()
    if "nccl" in backends:
        # The hosts must give up first: gloo raises an error, but NCCL ends the process.
        limit = 0.8 * _torch.collective_timeout(torch.device("cuda"))
        return dist.new_group(backend="gloo", timeout=min(_patience, limit))
    if "gloo" in backends:
        return None
    return dist.new_group(backend="gloo", timeout=_patience)


def _host_group(world: Any) -> Any:
    if world not in _host_groups:
        _host_groups[world] = _new_host_group()
    return _host_groups[world]


def _together(collective: Callable[..., object], *arguments: object) -> None:
    try:
        collective(*arguments, group=_host_group(dist.group.WORLD))
    except RuntimeError as error:
        error.add_note(_UNANSWERED)
        raise


def _portable(error: BaseException, rank: int) -> BaseException:
    """A copy for another rank to raise."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not _has_note(copy, _RELAYED):
        copy.add_note(f"{_RELAYED}{rank}.")
    return copy


def _has_note(error: BaseException, start: str) -> bool:
    return any(note.startswith(start) for note in getattr(error, "__notes__", ()))


class Hosts:
    """``tp_size`` neighbouring ranks have the same batches, and so the same results."""

    def __init__(self, rank: int, size: int, tp_size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.is_first = rank == 0
        self.tp_size = tp_size

    def _summed(self, *counts: int) -> list[int]:
        padded = counts + (0,) * (_SLOTS - len(counts))
        tensor = torch.tensor(padded, dtype=torch.int64, device="cpu")
        _together(dist.all_reduce, tensor)
        return tensor.tolist()[: len(counts)]

    def _gathered(self, value: T) -> list[T]:
        values = [value] * self.size
        _together(dist.all_gather_object, values, value)
        return values

    def _sync(self, gathers: bool, *counts: int) -> list[int]:
        """A sync point, which sums ``counts``. With ``gathers``, an all-gather follows it."""
        own = _failure.get()
        failed, _, gathering, *sums = self._summed(own is not None, False, gathers, *counts)
        if failed:
            errors = self._gathered(None if own is None else _portable(own, self.rank))
            raise next(error for error in (own, *errors) if error is not None)
        if gathering % self.size:
            raise RuntimeError(f"The ranks have made different calls. {_EVERY_RANK}")
        return sums

    def fail(self, error: BaseException) -> bool:
        """Makes the others' sync points raise this error, until they too have called `fail`.

        Returns whether they all did. They must not be waiting in a collective of the step's.
        """
        if _has_note(error, _UNANSWERED):
            return False
        if not _has_note(error, _RELAYED):  # now, as a rank that hangs would hide it for long
            message = "purestep: rank %d waits for the others, to end with %r."
            logging.getLogger("purestep").warning(message, self.rank, error)
        with contextlib.suppress(RuntimeError):
            while self._summed(True, True)[1] < self.size:
                self._gathered(_portable(error, self.rank))
            return True
        return False

    @contextlib.contextmanager
    def failing(self, error: BaseException) -> Iterator[None]:
        """For work after an error. This rank may have missed a sync point, so any raises it."""
        token = _failure.set(error)
        try:
            yield
        finally:
            _failure.reset(token)

    def sums(self, *counts: int) -> list[int]:
        """Each count's sum over the ranks."""
        if self.size == 1:
            return list(counts)
        return self._sync(False, *counts)

    def agree(self, *wishes: bool) -> list[bool]:
        """Whether any process has each wish."""
        return list(map(bool, self.sums(*wishes)))

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        if self.size == 1:
            return [value]
        self._sync(True)
        return self._gathered(value)

    def attempt(self, action: Callable[[], T]) -> list[T]:
        """Each rank's result. If one rank raises, all do, and none is left waiting."""
        if self.size == 1:
            return [action()]
        try:
            result = action()
        except Exception as error:
            self.gather((None, _portable(error, self.rank)))
            raise
        outcomes: list[Any] = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def sync_for(self, call: str) -> None:
        """Begins a call that takes all ranks, so that none waits in a collective for ever."""
        rule = f"On a mesh each rank has only shards, so every rank must call {call}."
        try:
            calls = self.gather(call)
        except RuntimeError as error:
            error.add_note(rule)
            raise
        if any(other != call for other in calls):
            raise RuntimeError(f"The ranks have made different calls. {rule}")

    def on_first(self, action: Callable[[], object]) -> None:
        """Rank 0 acts, and the others wait for it."""

        def act() -> None:
            if self.is_first:
                action()

        self.attempt(act)


ALONE = Hosts(0, 1)


def hosts_of(state: object) -> Hosts:
    ranks = state.ranks if isinstance(state, TrainState) else None
    if ranks is None:
        return ALONE
    return Hosts(ranks.rank, ranks.size, ranks.tp_size)


def finishes(device: torch.device, seconds: float) -> bool:
    """Whether a device does its work in time. One that is stuck in a collective never would."""
    if device.type != "cuda":
        return True
    stream = torch.cuda.current_stream(device)
    deadline = time.monotonic() + seconds
    while not stream.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
