"""The loop's batches, and their place in a checkpoint."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

from purestep._loop import storable
from purestep._loop.observers.signals import DeferredSignals
from purestep._loop.position import END, Position
from purestep._loop.progress import Progress
from purestep._values import tree
from purestep._values.tree import Tree
from purestep.hooks import Hook, Run


class Feed(Hook):
    """Gives the loop its batches, on the device. As an observer, it learns which were used."""

    def __init__(
        self, progress: Progress, signals: DeferredSignals, data: Iterable[Tree], is_watched: bool
    ) -> None:
        """``is_watched`` says that a hook runs after each step, and so may read the same data."""
        self._progress = progress
        self._signals = signals
        self._is_watched = is_watched
        self._is_unchecked = is_saved = progress.run.run_dir is not None
        self.position = Position(data, progress.seed, progress.run.batch, progress.hosts, is_saved)

    def rest_of_epoch(self, run: Run) -> Iterator[Tree]:
        self.position.start_epoch(run.epoch, self._signals.interrupt)
        self._is_first = True
        while True:
            started = time.perf_counter()
            batch = self._next(run)
            if batch is END:
                break
            self._progress.fetch_time = time.perf_counter() - started
            yield batch
        if run.batch == 0:
            raise self.position.emptiness()

    def _fetch(self) -> tuple[Tree, int]:
        """This process's next batch, or `END`, and its examples."""
        batch = self.position.fetch()
        if self._is_first:  # only now is a lazy loader sure to have its workers and its state
            self._is_first = False
            self._signals.guard_workers()
            if self._is_unchecked:
                self._is_unchecked = False
                storable.check(type(self.position.data).__name__, self.position.own_state)
        if batch is END:
            return END, 0
        self._note(batch)
        return tree.to_device(batch, self._progress.device), tree.count_examples(batch)

    def _note(self, batch: Tree) -> None:
        """Sees each batch where the loader has put it."""

    def _next(self, run: Run) -> Tree:
        batch, examples = self._fetch()
        if batch is not END:
            run.examples = self._progress.own_examples = examples
        return batch

    def on_start(self, run: Run) -> None:
        if self.position.live is not None:
            self.position.live.follow(lambda: run.state)
        self.position.recall(self._progress.place)
        self._progress.expect(self.position.length)

    def on_step(self, run: Run) -> None:
        self.position.used()
        if self._is_watched:
            self.position.note_place()

    def on_epoch_end(self, run: Run) -> None:
        self.position.end_epoch()

    def on_end(self, run: Run) -> None:
        if self.position.live is not None:
            self.position.live.follow(None)

    def leave(self) -> None:
        self.position.leave(self._progress.place)


class Bookmark(Hook):
    """Keeps the place in the data: in checkpoints, and for a later `fit` that has none."""

    def __init__(self, progress: Progress, feed: Feed) -> None:
        self._progress = progress
        self._hosts = progress.hosts
        self._feed = feed
        self._position = feed.position

    def on_end(self, run: Run) -> None:
        self._feed.leave()

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        own = storable.taken(
            type(position.data).__name__, position.state_dict, self._progress.error
        )
        feeds = self._hosts.gather(storable.portable(own or position.bare_state_dict()))
        return {"feeds": feeds[:: self._hosts.partners]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # The first suits any number of processes if, as in ps.data.batches, all are the same.
        feeds = saved["feeds"]
        hosts = self._hosts
        is_same = len(feeds) * hosts.partners == hosts.size
        self._position.load_state_dict(feeds[hosts.rank // hosts.partners if is_same else 0])
