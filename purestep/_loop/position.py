"""Batches from any iterable, at a position that can be saved and found again.

Each epoch seeds the global generators from the state's seed and the epoch. A shuffling loader, and
a dataset that draws random numbers, then repeat themselves, and replaying finds any position.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import inspect
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from purestep import _torch
from purestep._hosts import Hosts
from purestep._loop import workers
from purestep._loop.signals import DATA, interrupted_after
from purestep._module.lock import LOCK
from purestep._values import checks, randomness
from purestep._values.tree import Tree
from purestep.data import _sources as sources
from purestep.data._batches import Batches

END = object()
_FROM_THE_START = "state.replace(counters=state.counters | {'cursor': torch.tensor(0)})."
# Keeping up with the data's own state may take this many seconds, and this share of the time.
_FREE_SECONDS = 0.5
_SHARE = 0.02
# Where recent calls of fit left their data, for a call that goes on without a checkpoint.
_left_off: collections.deque[tuple[Callable[[], object], Any, Any]] = collections.deque(maxlen=4)


class _Mark(NamedTuple):
    """The states of the data's generators, and its own ``state_dict()`` if it has one."""

    generators: list[Any]
    own: Any = None


class _Saved(NamedTuple):
    """How to find a position again. A checkpoint has it as a dict.

    Attributes:
        epoch_start: Where a replay of the epoch begins.
        fingerprint: Of the last batch that was used, to tell whether a replay found it.
        exact: The position itself, which spares the replay. ``global_generators`` go with it.
        behind: How many batches were used after ``exact``, and are replayed from there.
        in_place: The data is an iterator that is still there. This is never stored.
    """

    epoch_start: _Mark
    fingerprint: int | None = None
    exact: _Mark | None = None
    global_generators: Any = None
    behind: int = 0
    in_place: bool = False


def _ending_with_the_first(
    context: contextlib.ExitStack, batches: Iterator[Tree]
) -> Iterator[Tree]:
    """For a generator, which starts its loader's workers only when it is first read."""
    with context:
        first = list(itertools.islice(batches, 1))
    yield from first
    yield from batches


class Position:
    """One epoch's batches after another's. ``cursor`` counts those of this epoch that were used."""

    def __init__(
        self, data: Iterable[Tree], seed: int, cursor: int, hosts: Hosts, is_saved: bool
    ) -> None:
        self.data = data
        self._seed = seed
        self.cursor = cursor
        self.length = sources.length_of(data)
        self._hosts = hosts
        self._noted: Any = None  # the data's own state, from before a hook could move it
        self._generators = sources.generators_of(data)
        self._iterator: Iterator[Tree] | None = None
        self._saved: _Saved | None = None  # a position that was loaded, until a batch is used
        self._at_epoch_start = _Mark(self._generator_states())
        self._previous: Tree = None  # the last batch that was used
        self._fetched: Tree = END  # the last one that was fetched; None before an epoch's first
        self._settled = True  # whether the data has given just the batches that were used
        self._warn_once = checks.WarnOnce()
        self._workers_drew: Tensor | bool = False

        # Only another rank's error can come between a fetch from memory and its step.
        is_safe = isinstance(data, Batches) and hosts.size == 1
        # No replay could find the place in data from the state, as the earlier states are gone.
        self.live = sources.live_source(data)
        self._keeps_up = is_saved and sources.has_own_state(data) and not is_safe
        self._keep_up_from = time.perf_counter() - _FREE_SECONDS / _SHARE
        self._latest: tuple[int, _Mark, Any] | None = None  # a cursor, and its exact position

    def _source(self) -> Any:
        """The data under purestep's own wrappers, such as `prefetch`."""
        data: Any = self.data
        while hasattr(data, "source"):
            data = data.source
        return data

    def _is_one_shot(self) -> bool:
        return isinstance(self._source(), Iterator)

    def _generator_states(self) -> list[Any]:
        return list(map(sources.state_of, self._generators))

    def _set_generators(self, mark: _Mark) -> None:
        for generator, state in zip(self._generators, mark.generators, strict=False):
            sources.set_state(generator, state)

    def _seed_host(self, stream: str) -> None:
        # The ranks of a tensor-parallel group must draw alike.
        group = self._hosts.rank // self._hosts.tp_size
        key = randomness.derive_key(self._seed, self._epoch, f"{stream}@{group}")
        with LOCK:  # another thread's step may have the generators
            randomness.seed_host(key)

    @interrupted_after(DATA)
    def start_epoch(self, epoch: int, interrupt: Callable[[], None]) -> None:
        """Go to ``cursor`` in this epoch. The caller puts the global generators back.

        ``interrupt`` is called for each batch that is replayed, and may raise.
        """
        if self._saved:
            self._at_epoch_start = self._saved.epoch_start
        # With nothing saved, the data is already where the epoch starts.
        saved = self._saved or _Saved(_Mark([]))
        self._epoch = epoch
        self._fetched = None
        self._noted = None
        self._latest = None

        exact = saved.exact if sources.has_own_state(self.data) else None
        self._iterator = self._opened(saved.epoch_start, exact)
        if exact:
            with LOCK:
                randomness.set_generator_states(saved.global_generators)
            self._set_generators(exact)
            self._latest = self.cursor - saved.behind, exact, saved.global_generators

        if exact:
            to_replay = saved.behind
        elif saved.in_place or self.live is not None:
            to_replay = 0
        else:
            to_replay = self.cursor
        if to_replay:
            self._replay(self._iterator, to_replay, saved.fingerprint, interrupt)
        if self._saved:
            self._saved = saved._replace(in_place=self._is_one_shot())

    def _opened(self, start: _Mark, exact: _Mark | None) -> Iterator[Tree]:
        self._set_generators(start)
        sources.set_epoch(self.data, self._epoch)
        for part in sources.loaders_in(self.data):
            if part.persistent_workers:
                self._warn_once(
                    "fit restarts a loader's persistent workers each epoch, as their random "
                    "generators cannot be saved. Set persistent_workers=False to silence this."
                )
                _torch.stop_workers(part)

        has_own_state = sources.has_own_state(self.data)
        own = (exact or start).own
        if has_own_state and own is not None:
            self.data.load_state_dict(own)  # type: ignore[attr-defined]
            if not exact:
                workers.finish_loading(self.data)
                self._set_generators(start)

        self._seed_host("shuffle")
        if self._keeps_up and not self._saved and not self.cursor:
            self._note_start()

        with contextlib.ExitStack() as stack:
            watched = workers.witnessed(self.data if has_own_state else None)
            self._workers_drew = stack.enter_context(watched)
            iterator = iter(self.data)
            if has_own_state and inspect.isgenerator(iterator):  # its loader starts when it is read
                iterator = _ending_with_the_first(stack.pop_all(), iterator)
        self._seed_host("data")
        return iterator

    def _note_start(self) -> None:
        """A stream that is passed again after an error has moved on. A DataLoader starts afresh."""
        if self._at_epoch_start.own is None and not isinstance(self._source(), DataLoader):
            with contextlib.suppress(Exception):  # it may have no state until it has been read
                self._at_epoch_start = self._at_epoch_start._replace(own=self.own_state())

    def _replay(
        self,
        iterator: Iterator[Tree],
        count: int,
        fingerprint: int | None,
        interrupt: Callable[[], None],
    ) -> None:
        for taken in range(self.cursor - count, self.cursor):
            interrupt()
            batch = next(iterator, END)
            if batch is END and self._hosts.size > 1:  # this rank's share ended earlier
                break
            if batch is END:
                raise ValueError(
                    f"The state is {self.cursor} batches into its epoch, but data has only "
                    f"{taken}. Pass the same data, or start the epoch again with {_FROM_THE_START}"
                )
            self._previous = batch
        if self._workers_drew:
            logging.getLogger("purestep").warning(
                "purestep: %d batches were replayed, as the loader's workers draw from random "
                "generators that its state_dict lacks.",
                count,
            )
        found = self._fingerprint()
        if fingerprint is not None and found is not None and fingerprint != found:
            raise ValueError(
                "The data did not repeat its batches, so the resumed run would differ from an "
                "unbroken one. If it has a random generator of its own, give it set_epoch(epoch), "
                "or state_dict() and load_state_dict(). To go on with other data, start the epoch "
                f"again: load the state, and pass fit {_FROM_THE_START}"
            )

    @interrupted_after(DATA)
    def fetch(self) -> Tree:
        """The next batch, or `END`."""
        assert self._iterator is not None
        if self._fetched is not END:
            if self.live is not None:
                self._latest = self._exact()
            elif self._keeps_up and self._fetched is not None:
                self._keep_up()
            self._settled = False
            self._noted = None
            self._fetched = next(self._iterator, END)
            if self._fetched is END:  # now, as validation or a hook may read the same data next
                self._at_epoch_end = _Mark(self._generator_states(), self.own_state())
        return self._fetched

    def _keep_up(self) -> None:
        """Before a fetch, as one that fails leaves the data's own state anywhere in a batch."""
        started = time.perf_counter()
        if started >= self._keep_up_from:
            with contextlib.suppress(Exception):  # an earlier position will do
                self._latest = self._exact()
            self._keep_up_from += (time.perf_counter() - started) / _SHARE

    def own_state(self) -> Any:
        data: Any = self.data
        if not sources.has_own_state(data):
            return None
        return copy.deepcopy(data.state_dict())

    def note_place(self) -> None:
        """Before hooks run, as one may read the same data and so move its position."""
        if self._noted is None:
            self._noted = self.own_state()

    def has_ended(self) -> bool:
        """Whether it is known, without fetching, that the epoch has no more batches."""
        return self._fetched is END or self.cursor == self.length

    def emptiness(self) -> ValueError:
        """The error for an epoch without a batch."""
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
            self._previous = self._fetched
            self._settled = True
        self.cursor += 1
        self._saved = None

    def end_epoch(self) -> None:
        self._at_epoch_start = self._at_epoch_end
        self._saved = None
        self._latest = None
        self._iterator = None
        self._previous = None
        self._settled = True
        self.cursor = 0

    def _fingerprint(self) -> int | None:
        if self._previous is None:
            return None
        return sources.fingerprint_of(self._previous)

    def _exact(self) -> tuple[int, _Mark, Any]:
        own = self.own_state() if self._noted is None else self._noted
        with LOCK:
            return self.cursor, _Mark(self._generator_states(), own), randomness.generator_states()

    def _now(self) -> _Saved:
        if self._saved:  # loaded, and no batch used since
            return self._saved
        now = _Saved(self._at_epoch_start, self._fingerprint(), in_place=self._is_one_shot())
        is_midway = self.cursor and self._iterator is not None
        if not (is_midway and sources.has_own_state(self.data)) or self._workers_drew:
            return now
        latest = self._exact() if self._settled else self._latest
        if latest is None:
            return now
        cursor, exact, generators = latest
        return now._replace(exact=exact, global_generators=generators, behind=self.cursor - cursor)

    def state_dict(self) -> dict[str, Any]:
        now = self._now()
        state: dict[str, Any] = {"epoch_start": now.epoch_start._asdict()}
        if now.fingerprint is not None:
            state["fingerprint"] = now.fingerprint
        if now.exact:
            state["exact"] = now.exact._asdict() | {"global": now.global_generators}
        if now.behind:
            state["behind"] = now.behind
        return state

    def bare_state_dict(self) -> dict[str, Any]:
        """Without the data's own state, so the epoch is replayed."""
        start = self._at_epoch_start._replace(own=None)._asdict()
        return {"epoch_start": start, "fingerprint": self._fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = _Saved(_Mark(**state["epoch_start"]), state.get("fingerprint"))
        exact = state.get("exact")
        if exact:
            mark = _Mark(exact["generators"], exact["own"])
            self._saved = self._saved._replace(
                exact=mark, global_generators=exact["global"], behind=state.get("behind", 0)
            )

    def leave(self, place: object) -> None:
        """Remember this position of this data, under a name for the run's place."""
        data = self.data
        try:
            reference: Callable[[], object] = weakref.ref(data)
        except TypeError:
            if not isinstance(data, Iterator):
                return  # a list, say, which has no position of its own
            reference = lambda: data  # noqa: E731
        source = self._source()
        if inspect.isgenerator(source) and source.gi_frame is None and self._fetched is not END:
            return  # it has raised, and going on with it would look like the epoch's end
        with contextlib.suppress(Exception):  # a broken loader has raised its own error already
            _left_off.appendleft((reference, place, self._now()))

    def recall(self, place: object) -> None:
        """Go on from where `leave` left this same data, if it did."""
        for reference, then, state in _left_off:
            if reference() is self.data and then == place:
                self._saved = state
                return
