"""The loop's batches, and their place in a checkpoint."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

from purestep._loop.position import END, Position
from purestep._loop.progress import Progress
from purestep._values import tree
from purestep._values.tree import Tree
from purestep.hooks import Hook, Run


class Feed(Hook):
    """Gives the loop its batches, on the device. As an observer, it learns which were used."""

    def __init__(self, progress: Progress, data: Iterable[Tree], is_watched: bool) -> None:
        """``is_watched`` says that a hook runs after each step, and so may read the same data."""
        self._progress, self._is_watched = progress, is_watched
        self.position = Position(data, progress.seed, progress.run.batch, progress.hosts)

    def rest_of_epoch(self, run: Run) -> Iterator[Tree]:
        self.position.start_epoch(run.epoch)
        while True:
            started = time.perf_counter()
            if (batch := self._next(run)) is END:
                break
            batch = tree.to_device(batch, self._progress.device)
            self._progress.fetch_time = time.perf_counter() - started
            yield batch
        if run.batch == 0:
            raise self.position.emptiness()

    def _next(self, run: Run) -> Tree:
        batch = self.position.fetch()
        if batch is not END:
            run.examples = self._progress.own_examples = tree.count_examples(batch)
        return batch

    def on_start(self, run: Run) -> None:
        self.position.recall(self._progress.place)
        self._progress.expect(self.position.length)

    def on_step(self, run: Run) -> None:
        self.position.used()
        if self._is_watched:
            self.position.note_place()

    def on_epoch_end(self, run: Run) -> None:
        self.position.end_epoch()

    def leave(self) -> None:
        self.position.leave(self._progress.place)


class Bookmark(Hook):
    """Keeps the place in the data: in checkpoints, and for a later `fit` that has none."""

    def __init__(self, progress: Progress, feed: Feed) -> None:
        self._hosts, self._feed, self._position = progress.hosts, feed, feed.position

    def on_end(self, run: Run) -> None:
        self._feed.leave()

    def state_dict(self) -> dict[str, Any]:
        return {"feeds": self._hosts.gather(self._position.state_dict())}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # The first suits any number of processes if, as in ps.data.batches, all are the same.
        feeds, hosts = saved["feeds"], self._hosts
        self._position.load_state_dict(feeds[hosts.rank if len(feeds) == hosts.size else 0])
