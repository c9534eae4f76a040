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
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from purestep import _torch
from purestep._values import checks, randomness
from purestep._values.tree import Tree
from purestep.data import _sources as sources
from purestep.parallel._hosts import Hosts

END = object()
# Where recent calls of fit left their data, for a call that goes on without a checkpoint.
_left_off: collections.deque[tuple[Callable[[], object], Any, Any]] = collections.deque(maxlen=4)


class _Mark(NamedTuple):
    """The states of the data's generators, and its own ``state_dict()`` if it has one."""

    generators: list[Tensor]
    own: Any = None


class _Saved(NamedTuple):
    """How to find a position again. A checkpoint has it as a dict.

    Attributes:
        epoch_start: Where a replay of the epoch begins.
        fingerprint: Of the last batch that was used, to tell whether a replay found it.
        exact: The position itself, which spares the replay. ``global_generators`` go with it.
        in_place: The data is an iterator that is still there. This is never stored.
    """

    epoch_start: _Mark
    fingerprint: int | None = None
    exact: _Mark | None = None
    global_generators: Any = None
    in_place: bool = False


class Position:
    """One epoch's batches after another's. ``cursor`` counts those of this epoch that were used."""

    def __init__(self, data: Iterable[Tree], seed: int, cursor: int, hosts: Hosts) -> None:
        self.data, self._seed, self.cursor = data, seed, cursor
        self.length, self._hosts = sources.length_of(data), hosts
        self._noted: Any = None
        self._generators = sources.generators_of(data)
        self._iterator: Iterator[Tree] | None = None
        self._saved: _Saved | None = None
        self._at_epoch_start = _Mark(self._generator_states())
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

    def _set_generators(self, mark: _Mark) -> None:
        for generator, state in zip(self._generators, mark.generators, strict=False):
            generator.set_state(state)

    def _seed_host(self, stream: str) -> None:
        key = randomness.derive_key(self._seed, self._epoch, f"{stream}@{self._hosts.rank}")
        randomness.seed_host(key)

    def start_epoch(self, epoch: int) -> None:
        """Go to ``cursor`` in this epoch. The caller puts the global generators back."""
        if self._saved:
            self._at_epoch_start = self._saved.epoch_start
        # With nothing saved, the data is already where the epoch starts.
        saved, self._saved = self._saved or _Saved(_Mark([])), None
        self._epoch, self._fetched, self._noted = epoch, None, None
        self._set_generators(saved.epoch_start)
        sources.set_epoch(self.data, epoch)
        for part in sources.parts_of(self.data):
            if isinstance(part, DataLoader) and part.persistent_workers:
                self._warn_once(
                    "fit restarts a loader's persistent workers each epoch, as their random "
                    "generators cannot be saved. Set persistent_workers=False to silence this."
                )
                _torch.stop_workers(part)
        has_own_state = sources.has_own_state(self.data)
        exact = saved.exact if has_own_state else None
        if has_own_state and (own := (exact or saved.epoch_start).own) is not None:
            self.data.load_state_dict(own)  # type: ignore[attr-defined]
        self._seed_host("shuffle")
        self._iterator = iter(self.data)
        self._seed_host("data")
        if exact:
            randomness.set_generator_states(saved.global_generators)
            self._set_generators(exact)
        elif self.cursor and not saved.in_place:
            self._replay(self._iterator, saved.fingerprint)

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
        if fingerprint is not None and fingerprint != sources.fingerprint_of(self._previous):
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
                self._at_epoch_end = _Mark(self._generator_states(), self._own_state())
        return self._fetched

    def _own_state(self) -> Any:
        return copy.deepcopy(self.data.state_dict()) if sources.has_own_state(self.data) else None  # type: ignore[attr-defined]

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

    def _now(self) -> _Saved:
        if self._saved:  # loaded, and not used since
            return self._saved
        has_batch = self._previous is not None and self._previous is not END
        fingerprint = sources.fingerprint_of(self._previous) if has_batch else None
        is_midway = self.cursor and self._settled and self._iterator is not None
        if not (is_midway and sources.has_own_state(self.data)):
            return _Saved(self._at_epoch_start, fingerprint)
        own = self._own_state() if self._noted is None else self._noted
        exact = _Mark(self._generator_states(), own)
        return _Saved(self._at_epoch_start, fingerprint, exact, randomness.generator_states())

    def state_dict(self) -> dict[str, Any]:
        now = self._now()
        exact = now.exact and now.exact._asdict() | {"global": now.global_generators}
        start = now.epoch_start._asdict()
        state = {"epoch_start": start, "fingerprint": now.fingerprint, "exact": exact}
        return {key: value for key, value in state.items() if value is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = _Saved(_Mark(**state["epoch_start"]), state.get("fingerprint"))
        if exact := state.get("exact"):
            mark = _Mark(exact["generators"], exact["own"])
            self._saved = self._saved._replace(exact=mark, global_generators=exact["global"])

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
            _left_off.appendleft((reference, place, self._now()))

    def recall(self, place: object) -> None:
        """Go on from where `leave` left this same data, if it did."""
        for reference, then, state in _left_off:
            if reference() is self.data and then == place:
                self._saved = state._replace(in_place=self._is_one_shot())
                return
