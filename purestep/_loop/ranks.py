"""What a loop needs on several ranks: checks of their arguments, and news of an error."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from purestep._hosts import Hosts
from purestep._module.gathering import placement_of
from purestep._values.state import TrainState
from purestep.data._batches import Batches
from purestep.data._sources import fingerprint_of, parts_of
from purestep.optim import hyperparams

T = TypeVar("T")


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

    unsplit = [part for part in parts_of(data) if isinstance(part, Batches) and part._ranks == 1]
    sources = hosts.gather([(part._order, fingerprint_of(part._tensors)) for part in unsplit])
    # The ranks of one tensor-parallel group are meant to have the same batches.
    if sources[0] and sources[0] in sources[hosts.tp_size :]:
        raise ValueError(
            "Every rank would get the same batches. Pass ps.data.batches parallel= too. To give "
            "each rank all the examples on purpose, give each another seed."
        )

    placement = placement_of(state)
    sharded = placement.specs if placement else ()
    replicated = {name: param for name, param in state.params.items() if name not in sharded}
    own = {
        "weights": fingerprint_of(replicated),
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
    shared = (part for part in parts_of(data) if isinstance(part, Batches) and part._ranks > 1)
    # A seed matters only if it shuffles.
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
    shares = hosts.size // hosts.tp_size
    own = {part.seed for part in samplers if part.shuffle and part.num_replicas == shares}
    if len({frozenset(seeds) for seeds in hosts.gather(own) if seeds}) > 1:
        raise ValueError(
            "The ranks' DistributedSamplers have different seeds, so some examples would be lost "
            "and others repeated. Give all the same seed: each takes its own part of one order."
        )


class ErrorSync:
    """Sees to it that an error on one rank ends the run on all.

    Attributes:
        are_ranks_in_step: Whether all ranks stood at the same place when an error ended the run.
            Only then can they write a checkpoint.
    """

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._have_parted = hosts.size == 1
        self.are_ranks_in_step = hosts.size == 1

    def call(self, step: Callable[..., T], *arguments: Any) -> T:
        """If the step raises, the other ranks wait in its collectives, and cannot be told."""
        try:
            return step(*arguments)
        except BaseException:
            self._have_parted = True
            raise

    def share(self, error: BaseException, place: object, can_wait: bool) -> None:
        """Has the other ranks raise the run's first error at their next sync point."""
        if self._have_parted:
            return
        self._have_parted = True
        if can_wait and self._hosts.fail(error):
            self.are_ranks_in_step = len(set(self._hosts.gather(place))) == 1

    def part(self) -> None:
        """The last sync point, so that no rank returns while another raises."""
        if not self._have_parted:
            self._hosts.sums()
            self._have_parted = True
