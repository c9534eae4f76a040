"""The loop's batches, and their place in a checkpoint."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

from purestep._loop.position import END, Position
from purestep._loop.progress import Progress
from purestep._values import tree
from purestep._values.tree import Tree
from purestep.hooks import Hook


class Feed(Hook):
    """Gives the loop its batches, on the device. As an observer, it learns which were used."""

    def __init__(self, run: Progress, data: Iterable[Tree], is_watched: bool) -> None:
        """``is_watched`` says that a hook runs after each step, and so may read the same data."""
        self.position, self._is_watched = Position(data, run.seed, run.batch, run.hosts), is_watched

    def rest_of_epoch(self, run: Progress) -> Iterator[Tree]:
        self.position.start_epoch(run.epoch)
        while True:
            started = time.perf_counter()
            if (batch := self._next(run)) is END:
                break
            batch = tree.to_device(batch, run.device)
            run.fetch_time = time.perf_counter() - started
            yield batch
        if run.batch == 0:
            raise self.position.emptiness()

    def _next(self, run: Progress) -> Tree:
        batch = self.position.fetch()
        if batch is not END:
            run.examples = run.own_examples = tree.count_examples(batch)
        return batch

    def on_start(self, run: Progress) -> None:
        self.position.recall(run.place)
        run.expect(self.position.length)

    def on_step(self, run: Progress) -> None:
        self.position.used()
        if self._is_watched:
            self.position.note_place()

    def on_epoch_end(self, run: Progress) -> None:
        self.position.end_epoch()


class Bookmark(Hook):
    """Keeps the place in the data: in checkpoints, and for a later `fit` that has none.

    It is late among the observers, so it ends before any that might read the same data.
    """

    def __init__(self, run: Progress, position: Position) -> None:
        self._hosts, self._position = run.hosts, position

    def on_end(self, run: Progress) -> None:
        self._position.leave(run.place)

    def state_dict(self) -> dict[str, Any]:
        return {"feeds": self._hosts.gather(self._position.state_dict())}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # The first suits any number of processes if, as in ps.data.batches, all are the same.
        feeds, hosts = saved["feeds"], self._hosts
        self._position.load_state_dict(feeds[hosts.rank if len(feeds) == hosts.size else 0])
