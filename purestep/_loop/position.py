"""Batches from any iterable, at a position that can be saved and found again.

Each epoch seeds the global generators from the state's seed and the epoch. A shuffling loader, and
a dataset that draws random numbers, then repeat themselves, and replaying finds any position.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from purestep import _torch
from purestep._values import checks, randomness
from purestep._values.tree import Tree
from purestep.data._sources import (
    fingerprint_of,
    generators_of,
    has_own_state,
    length_of,
    parts_of,
    set_epoch,
)
from purestep.parallel._hosts import Hosts

END = object()
# Where recent calls of fit left their data, for a call that goes on without a checkpoint.
_left_off: collections.deque[tuple[Callable[[], object], Any, Any]] = collections.deque(maxlen=4)


class Position:
    """One epoch's batches after another's. ``cursor`` counts those of this epoch that were used."""

    def __init__(self, data: Iterable[Tree], seed: int, cursor: int, hosts: Hosts) -> None:
        self.data, self._seed, self.cursor = data, seed, cursor
        self.length, self._hosts = length_of(data), hosts
        self._noted: Any = None
        self._generators = generators_of(data)
        self._iterator: Iterator[Tree] | None = None
        self._saved: dict[str, Any] = {}
        self._at_epoch_start: dict[str, Any] = {"generators": self._generator_states(), "own": None}
        self._previous: Tree = None
        self._fetched: Tree = END
        self._settled = True  # whether the data has given just the batches that were used
        self._warn_once = checks.WarnOnce()

    def _is_one_shot(self) -> bool:
        data: Any = self.data
        while hasattr(data, "source"):
            data = data.source
        return isinstance(data, Iterator)

    def _generator_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def start_epoch(self, epoch: int) -> None:
        """Go to ``cursor`` in this epoch. The caller puts the global generators back."""
        saved, self._saved = self._saved, {}
        self._epoch, self._fetched, self._noted = epoch, None, None
        self._at_epoch_start = saved.get("epoch_start", self._at_epoch_start)
        if saved:
            states = self._at_epoch_start["generators"]
            for generator, state in zip(self._generators, states, strict=False):
                generator.set_state(state)
        set_epoch(self.data, epoch)
        for part in parts_of(self.data):
            if isinstance(part, DataLoader) and part.persistent_workers:
                self._warn_once(
                    "fit restarts a loader's persistent workers each epoch, as their random "
                    "generators cannot be saved. Set persistent_workers=False to silence this."
                )
                _torch.stop_workers(part)
        exact = saved.get("exact") if has_own_state(self.data) else None
        own = exact["own"] if exact else self._at_epoch_start["own"] if saved else None
        if own is not None and has_own_state(self.data):
            self.data.load_state_dict(own)  # type: ignore[attr-defined]
        randomness.seed_host(
            randomness.derive_key(self._seed, epoch, f"shuffle@{self._hosts.rank}")
        )
        self._iterator = iter(self.data)
        randomness.seed_host(randomness.derive_key(self._seed, epoch, f"data@{self._hosts.rank}"))
        if exact:
            randomness.set_generator_states(exact["global"])
            for generator, state in zip(self._generators, exact["generators"], strict=False):
                generator.set_state(state)
        elif self.cursor and not saved.get("in_place"):
            self._replay(self._iterator, saved.get("fingerprint"))

    def _replay(self, iterator: Iterator[Tree], fingerprint: int | None) -> None:
        self._settled = False
        for taken in range(self.cursor):
            batch = next(iterator, END)
            if batch is END and self._hosts.size > 1:  # this rank's share ended earlier
                break
            self._previous = batch
            if batch is END:
                raise ValueError(
                    f"The state is {self.cursor} batches into its epoch, but data has only "
                    f"{taken}. Pass the same data, or start the epoch again with "
                    "state.replace(counters=state.counters | {'cursor': torch.tensor(0)})."
                )
        self._settled = True
        if fingerprint is not None and fingerprint != fingerprint_of(self._previous):
            checks.warn(
                "The data did not repeat its batches, so the resumed run will differ from an "
                "unbroken one. If it has a random generator of its own, give it set_epoch(epoch), "
                "or state_dict() and load_state_dict()."
            )

    def fetch(self) -> Tree:
        """The next batch, or `END`."""
        assert self._iterator is not None
        if self._fetched is not END:
            self._settled, self._noted = False, None
            self._fetched = next(self._iterator, END)
            if self._fetched is END:  # now, as validation or a hook may read the same data next
                self._at_epoch_end = {
                    "generators": self._generator_states(),
                    "own": self._own_state(),
                }
        return self._fetched

    def _own_state(self) -> Any:
        return copy.deepcopy(self.data.state_dict()) if has_own_state(self.data) else None  # type: ignore[attr-defined]

    def note_place(self) -> None:
        """Before hooks run, as one may read the same data and so move its position."""
        self._noted = self._own_state()

    def has_ended(self) -> bool:
        """Whether it is known, without fetching, that the epoch has no more batches."""
        return self._fetched is END or self.cursor == self.length

    def emptiness(self) -> ValueError:
        if self._epoch and self._is_one_shot():
            return ValueError(
                f"data is exhausted at the start of epoch {self._epoch + 1}: an iterator or "
                "generator can be read only once. Pass a list, a DataLoader, or an object "
                "whose __iter__ starts again."
            )
        return ValueError(
            "data is empty: it gave no batches. Check the dataset, and whether drop_last=True "
            "drops its only batch."
        )

    def used(self) -> None:
        """The step has taken the batch that was fetched."""
        if self._fetched is not END:
            self._previous, self._settled = self._fetched, True
        self.cursor += 1

    def end_epoch(self) -> None:
        self._at_epoch_start = self._at_epoch_end
        self._iterator, self._previous, self._settled, self.cursor = None, None, True, 0

    def state_dict(self) -> dict[str, Any]:
        if self._saved:  # loaded, and not used since
            return {key: value for key, value in self._saved.items() if key != "in_place"}
        state: dict[str, Any] = {"epoch_start": self._at_epoch_start}
        if self._previous is not None and self._previous is not END:
            state["fingerprint"] = fingerprint_of(self._previous)
        if (
            self.cursor
            and self._settled
            and self._iterator is not None
            and has_own_state(self.data)
        ):
            state["exact"] = {
                "own": self._own_state() if self._noted is None else self._noted,
                "global": randomness.generator_states(),
                "generators": self._generator_states(),
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def leave(self, place: object) -> None:
        """Remember this position of this data, under a name for the run's place."""
        data = self.data
        try:
            reference: Callable[[], object] = weakref.ref(data)
        except TypeError:
            if not isinstance(data, Iterator):
                return  # a list, say, which has no position of its own
            reference = lambda: data  # noqa: E731
        with contextlib.suppress(Exception):  # a broken loader has raised its own error already
            _left_off.appendleft((reference, place, self.state_dict()))

    def recall(self, place: object) -> None:
        """Go on from where `leave` left this same data, if it did."""
        for reference, then, state in _left_off:
            if reference() is self.data and then == place:
                self._saved = state | {"in_place": self._is_one_shot()}
                return
