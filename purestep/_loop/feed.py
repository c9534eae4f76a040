"""The loop's batches: on the device, and at a place that a checkpoint keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from purestep._loop import state_dicts
from purestep._loop.position import END, Position
from purestep._loop.progress import Progress
from purestep._loop.signals import DeferredSignals
from purestep._values import tree
from purestep._values.state import is_donated
from purestep._values.tree import Tree
from purestep.data._sources import fingerprint_of, has_own_state
from purestep.parallel._agreement import require_same_batches


class Feed:
    """The batches of one process.

    Attributes:
        latest_batch: The last one that a step has taken.
        own_examples: Of the last one that was fetched, on this rank.
        fetch_time: The seconds that it took to fetch.
    """

    def __init__(self, progress: Progress, signals: DeferredSignals, data: Iterable[Tree]) -> None:
        is_saved = progress.run.run_dir is not None
        self._progress = progress
        self._signals = signals
        self._must_check_state = is_saved
        self._is_first_of_epoch = True
        self.position = Position(data, progress.seed, progress.run.batch, progress.hosts, is_saved)
        self.latest_batch: Tree = None
        self.own_examples = 0
        self.fetch_time = 0.0

    def open(self) -> None:
        run = self._progress.run
        if self.position.live is not None:
            self.position.live.follow(lambda: run.state)
        self.position.recall(self._progress.place)
        self._progress.set_total_steps(self.position.length)

    def rest_of_epoch(self) -> Iterator[Tree]:
        run = self._progress.run
        self.position.start_epoch(run.epoch, self._signals.interrupt)
        self._is_first_of_epoch = True
        while True:
            started = time.perf_counter()
            batch = self._next()
            if batch is END:
                break
            self.fetch_time = time.perf_counter() - started
            yield batch
        if run.batch == 0:
            raise self.position.emptiness()

    def _next(self) -> Tree:
        batch = self._fetch()
        if batch is END:
            return END
        self.own_examples = tree.count_examples(batch)
        self._progress.run.examples = self.own_examples
        return tree.to_device(batch, self._progress.device)

    def _fetch(self) -> Tree:
        """This process's next batch as the loader gives it, or `END`."""
        batch = self.position.fetch()
        if self._is_first_of_epoch:  # only now is a lazy loader sure to have its workers and state
            self._is_first_of_epoch = False
            self._signals.guard_workers()
            if self._must_check_state:
                self._must_check_state = False
                state_dicts.check(type(self.position.data).__name__, self.position.own_state)
        return batch

    def mark_used(self, batch: Tree) -> None:
        self.position.used()
        self.latest_batch = batch

    def has_more(self) -> bool:
        """Whether the epoch may go on, as far as the data's length tells."""
        length = self.position.length
        return length is None or self._progress.run.batch < length

    @contextlib.contextmanager
    def sharing(self, parts: list[Any]) -> Iterator[None]:
        """Within it, a validation may read these parts of the training data."""
        if parts:
            self.position.note_place()
        yield
        for part in parts:  # validation has set them to another epoch
            if callable(getattr(part, "set_epoch", None)) and not has_own_state(part):
                part.set_epoch(self._progress.run.epoch)

    def leave(self) -> None:
        """Remembers the place in the data, for a later `fit` that has no checkpoint."""
        self.position.leave(self._progress.place)

    def close(self) -> None:
        if self.position.live is not None:
            self.position.live.follow(None)

    def state_dict(self, error: BaseException | None) -> dict[str, Any]:
        position = self.position
        hosts = self._progress.hosts
        own = state_dicts.take(type(position.data).__name__, position.state_dict, error)
        feeds = hosts.gather(state_dicts.portable(own or position.bare_state_dict()))
        return {"feeds": feeds[:: hosts.tp_size]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        feeds = saved["feeds"]
        hosts = self._progress.hosts
        if len(feeds) * hosts.tp_size == hosts.size:
            self.position.load_state_dict(feeds[hosts.rank // hosts.tp_size])
        else:  # the first suits any number of ranks if, as in ps.data.batches, all are the same
            self.position.load_state_dict(feeds[0])


class SharedFeed(Feed):
    """The batches of one rank among several. An epoch lasts while any rank has data.

    A rank that has run out steps on an old batch, at no weight, as the collectives need all ranks.
    """

    _is_idle = False

    def _next(self) -> Tree:
        hosts = self._progress.hosts
        device = self._progress.device

        # All that may raise comes before the sync point.
        batch = self._fetch()
        own = 0
        fingerprint = 0
        if batch is not END:
            own = tree.count_examples(batch)
            if hosts.tp_size > 1:  # of the host's tensors, as reading a GPU's would wait for it
                fingerprint = 1 + fingerprint_of([x for x in tree.tensors(batch) if x.is_cpu])
            batch = tree.to_device(batch, device)

        # These terms cancel if the ranks of each tensor-parallel group have the same batch.
        is_first_of_group = hosts.rank % hosts.tp_size == 0
        term = fingerprint * (hosts.tp_size - 1) if is_first_of_group else -fingerprint
        has_nothing = not own and self.latest_batch is None
        have_data, examples, have_nothing, mismatch = hosts.sums(
            batch is not END, own, has_nothing, term
        )
        if mismatch:
            require_same_batches(hosts, hosts.gather(fingerprint))
        if not have_data:
            return END
        if have_nothing:  # some rank has no old batch either, and borrows one
            offers = hosts.gather(tree.to_device(batch, torch.device("cpu")) if own else None)
            offer = next((offer for offer in offers if offer is not None), batch)
            self.latest_batch = tree.to_device(offer, device)

        self._progress.run.examples = examples // hosts.tp_size
        self.own_examples = own
        self._set_idle(not own)
        return batch if own else self.latest_batch

    def _set_idle(self, is_idle: bool) -> None:
        if is_idle == self._is_idle:
            return
        self._is_idle = is_idle
        state = self._progress.current
        assert state.ranks is not None
        active = torch.full_like(state.ranks.active, not is_idle)
        ranks = dataclasses.replace(state.ranks, active=active)
        self._progress.current = state.replace(ranks=ranks)

    def leave(self) -> None:
        super().leave()
        if not is_donated(self._progress.current):
            self._set_idle(False)
