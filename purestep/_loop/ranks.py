"""What a loop needs on several processes: checks, and batches in step."""

from __future__ import annotations

import dataclasses

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from purestep._hosts import Hosts
from purestep._loop.feed import Feed
from purestep._loop.position import END
from purestep._module.gathering import placement_of
from purestep._values import tree
from purestep._values.state import TrainState
from purestep._values.tree import Tree
from purestep.data import _Batches
from purestep.data._sources import fingerprint_of, parts_of
from purestep.hooks import Run
from purestep.optim import hyperparams
from purestep.parallel._batch_check import require_same_batches


def check_ranks(
    hosts: Hosts, state: TrainState, data: object, run_dir: object, alone: bool
) -> None:
    """Finds the mistakes that would otherwise train on without a word."""
    if hosts.size == 1:
        is_among_others = (
            dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        )
        if is_among_others and state.ranks is None and not alone:
            raise ValueError(
                "This state was made without parallel=, so each process would train a model of its "
                "own. To train one together, pass make_step parallel=ps.parallel.data_parallel(). "
                "If that is what you want, pass fit alone=True."
            )
        return
    unsplit = [part for part in parts_of(data) if isinstance(part, _Batches) and part._ranks == 1]
    sources = hosts.gather([(part._order, fingerprint_of(part._tensors)) for part in unsplit])
    if sources[0] and sources[0] in sources[hosts.partners :]:
        raise ValueError(
            "Every rank would get the same batches. Pass ps.data.batches parallel= too. To give "
            "each rank all the examples on purpose, give each another seed."
        )
    placement = placement_of(state)
    cuts = placement.cuts if placement else ()
    own = {
        "weights": fingerprint_of({n: param for n, param in state.params.items() if n not in cuts}),
        "hyperparameters": fingerprint_of(hyperparams(state)),
        "step or epoch": (int(state.step), int(state.epoch)),
        "run_dir": str(run_dir),
    }
    first, *others = hosts.gather(own)
    for rank, theirs in enumerate(others, 1):
        odd = [name for name in first if theirs[name] != first[name]]
        if odd:
            raise ValueError(
                f"Ranks 0 and {rank} differ in their {' and '.join(odd)}. Whatever loads or "
                "changes the state must run on every rank, and all share one run_dir."
            )


def check_orders(hosts: Hosts, data: object) -> None:
    """Each rank takes its part of one order. With several, examples are lost and repeated."""
    shared = (part for part in parts_of(data) if isinstance(part, _Batches) and part._ranks > 1)
    orders = [
        part._order._replace(seed=part._order.seed * part._order.shuffle)._asdict()
        | {"drop_last": part._drop_last}
        for part in shared
    ]
    first, *others = hosts.gather(orders)
    for rank, theirs in enumerate(others, 1):
        odd = [n for a, b in zip(first, theirs, strict=False) for n in a if a[n] != b[n]]
        if odd:
            raise ValueError(
                f"Ranks 0 and {rank} give batches other {' and '.join(odd)}. With parallel=, pass "
                "every rank all the examples and the same arguments: each takes its own part."
            )
    samplers = (part for part in parts_of(data) if isinstance(part, DistributedSampler))
    shares = hosts.size // hosts.partners
    own = {part.seed for part in samplers if part.shuffle and part.num_replicas == shares}
    if len({frozenset(seeds) for seeds in hosts.gather(own) if seeds}) > 1:
        raise ValueError(
            "The ranks' DistributedSamplers have different seeds, so some examples would be lost "
            "and others repeated. Give all the same seed: each takes its own part of one order."
        )


class SharedFeed(Feed):
    """An epoch lasts while any rank has data. One that has none steps on old data, at no weight."""

    _is_idle = False
    _mark = 0

    def _note(self, batch: Tree) -> None:
        if self._progress.hosts.partners > 1:  # to read a GPU's tensors would wait for it
            self._mark = 1 + fingerprint_of([x for x in tree.tensors(batch) if x.is_cpu])

    def _next(self, run: Run) -> Tree:
        hosts = self._progress.hosts
        self._mark = 0
        batch, own = self._fetch()  # all that may raise comes before the ranks meet
        is_bare = not own and self._progress.latest_batch is None
        # These cancel if the ranks of each tensor group have the same batch.
        mark = self._mark * (-1 if hosts.rank % hosts.partners else hosts.partners - 1)
        busy, examples, bare, odd = hosts.sums(batch is not END, own, is_bare, mark)
        if odd:
            require_same_batches(hosts, hosts.gather(self._mark))
        if not busy:
            return END
        if bare:  # some rank has no old batch either
            offers = hosts.gather(tree.to_device(batch, torch.device("cpu")) if own else None)
            offer = next((offer for offer in offers if offer is not None), batch)
            self._progress.latest_batch = tree.to_device(offer, self._progress.device)
        run.examples = examples // hosts.partners
        self._progress.own_examples = own
        self._set_idle(not own)
        return batch if own else self._progress.latest_batch

    def _set_idle(self, is_idle: bool) -> None:
        if is_idle != self._is_idle:
            self._is_idle = is_idle
            ranks = self._progress.current.ranks
            assert ranks is not None
            active = torch.full_like(ranks.active, not is_idle)
            self._progress.current = self._progress.current.replace(
                ranks=dataclasses.replace(ranks, active=active)
            )

    def leave(self) -> None:
        super().leave()
        if self._progress.error is None:
            self._set_idle(False)
