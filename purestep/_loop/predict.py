"""`predict`: a model's outputs for all of some data."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data as loading

from purestep._checkpoint.tensor_file import checksum
from purestep._hosts import Hosts, hosts_of
from purestep._loop.evaluate import carrying, no_batches, one_pass
from purestep._loop.joining import Joiner, on_host
from purestep._loop.ranks import check_orders
from purestep._values import checks, tree
from purestep._values.state import TrainState, population_size, require_state
from purestep._values.tree import Tree
from purestep.data._batches import Batches
from purestep.data._sources import parts_of, require_batches

ApplyFn = Callable[[TrainState, Tree], Any]
_SHUFFLERS = (loading.RandomSampler, loading.SubsetRandomSampler, loading.WeightedRandomSampler)
_UNKNOWN_ORDER = (
    "so predict cannot tell the order of the examples. Use ps.data.batches(..., shuffle=False, "
    "parallel=...), or a DataLoader with a DistributedSampler(shuffle=False) and a batch_size."
)


class _Share(NamedTuple):
    """A rank's part of the data: where each of its examples stands among all ``total``."""

    places: Tensor
    total: int


class _Found(NamedTuple):
    """One rank's work. ``digest`` is of its batches, if it has no `_Share` to go by."""

    outputs: list[Tree]
    counts: list[int]
    digest: bytes


def _share_of(data: object) -> _Share | None:
    """None if the data is not split over ranks in a way that purestep knows."""
    for part in parts_of(data):
        if isinstance(part, Batches) and part._ranks > 1:
            size = part._order.batch_size
            places = torch.arange(min(part._order.examples, len(part) * size), device="cpu")
            # The ranks take the rows of each batch in turn.
            return _Share(places[places % size % part._ranks == part._rank], len(places))
        sampler = _splitter(part) if isinstance(part, loading.DataLoader) else None
        if sampler is not None:
            if getattr(part.batch_sampler, "drop_last", False):  # a rank's last, short batch
                raise ValueError("The loader would leave some examples out. Pass drop_last=False.")
            total = sampler.total_size if sampler.drop_last else len(sampler.dataset)
            places = torch.arange(total, device="cpu")
            return _Share(places[sampler.rank :: sampler.num_replicas], total)
    return None


def _splitter(loader: Any) -> Any:
    """A loader's DistributedSampler, if it has one that splits the data."""
    samplers = (p for p in parts_of(loader) if isinstance(p, loading.DistributedSampler))
    sampler = next((one for one in samplers if one.num_replicas > 1), None)
    if sampler is None:
        return None
    keeps_order = (
        type(sampler).__iter__ is loading.DistributedSampler.__iter__
        and type(loader.batch_sampler) is loading.BatchSampler
        and loader.batch_sampler.sampler is sampler
        and loader.in_order
    )
    if not keeps_order:
        raise ValueError(f"The loader may reorder each rank's examples, {_UNKNOWN_ORDER}")
    return sampler


def _shuffles(part: Any) -> bool:
    if isinstance(part, Batches):
        return part._order.shuffle
    if isinstance(part, loading.DistributedSampler):
        return part.shuffle
    return isinstance(part, _SHUFFLERS)


def _check_shares(hosts: Hosts, shares: list[_Share | None]) -> None:
    """Before any work: together, the ranks must have every example."""
    known = [share for share in shares if share is not None]
    if not known:
        return
    if hosts.size == 1:
        raise ValueError(
            "The data is one rank's share, but the state was made without parallel=, so the other "
            "shares would be missing. Pass the whole data, or a state made with parallel=."
        )
    places = torch.cat([share.places for share in known]).unique()
    if len(known) < len(shares) or any(share.total != len(places) for share in known):
        raise ValueError(
            "The ranks' shares do not add up to one data set. Give every rank the same examples "
            "and arguments: each takes its own part."
        )


def _each_ranks_outputs(
    apply: ApplyFn, state: TrainState, data: Iterable[Tree], axis: int, digests: bool
) -> list[_Found]:
    applied = carrying(apply)

    def one(seeded: TrainState, batch: Tree) -> tuple[list[str], Tree, int]:
        contents = list(map(_content, tree.leaves(batch))) if digests else []
        return contents, on_host(applied(seeded, batch)), tree.count_examples(batch)

    def collected(results: Iterable[tuple[list[str], Tree, int]]) -> _Found:
        outputs: list[Tree] = []
        counts: list[int] = []
        digest = hashlib.sha256()
        for contents, output, count in results:
            digest.update("".join(contents).encode())
            outputs.append(output)
            counts.append(count)
            if len(outputs) == 1 and any(map(_is_state, tree.flatten(outputs, _is_state)[0])):
                raise TypeError("predict takes a function from ps.make_apply, not a training step.")
            # Raises what joining would, now and not after a long pass.
            Joiner([counts[0], counts[-1]], axis, is_trial=True)([outputs[0], outputs[-1]])
        return _Found(outputs, counts, digest.digest())

    return one_pass(one, collected, state, data)


def _is_state(value: object) -> bool:
    return isinstance(value, TrainState)


def _content(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{list(leaf.shape)}{checksum(leaf.to_dense())}"
    return repr(leaf.tolist() if hasattr(leaf, "tolist") else leaf)


def _rows(shares: list[_Share], ranks: list[_Found]) -> Tensor:
    """For each example of the data, its row among all ranks' outputs."""
    for rank, (share, found) in enumerate(zip(shares, ranks, strict=True)):
        if sum(found.counts) != len(share.places):
            raise ValueError(
                f"Rank {rank} has a share of {len(share.places)} examples, but its batches hold "
                f"{sum(found.counts)}, {_UNKNOWN_ORDER} Do not drop or add examples after that."
            )
    places, rows = torch.cat([share.places for share in shares]).sort(stable=True)
    # Ranks that split one model between them have the same share.
    return rows[places.diff(prepend=places[:1] - 1) > 0]


def predict(apply: ApplyFn, state: TrainState, data: Iterable[Tree]) -> Any:
    """The outputs of ``apply(state, batch)`` for all of ``data``: in its order, and on the CPU.

    Outputs may be any pytree. Tensors are joined along their first axis, which must be the
    examples, and so are lists with an item for each example. Each batch draws its own random
    numbers, and the same ones at every call. With ranks, all must call it, and each gets every
    example's outputs once.

    >>> apply = ps.make_apply(nn.Identity(), lambda model, x: {"twice": 2 * model(x)})
    >>> ps.predict(apply, ps.TrainState({}), [torch.tensor([1, 2]), torch.tensor([3])])
    {'twice': tensor([2, 4, 6])}
    """
    require_state(state, "predict(apply, state, data)")
    require_batches(data, "data")
    if isinstance(apply, torch.nn.Module) or not callable(apply):
        raise TypeError("predict takes a function of (state, batch). Pass ps.make_apply(model).")

    hosts = hosts_of(state)
    axis = int(population_size(state) is not None)
    check_orders(hosts, data)
    shares = hosts.attempt(functools.partial(_share_of, data))
    _check_shares(hosts, shares)
    if any(map(_shuffles, parts_of(data))):
        checks.warn(
            "The data is shuffled, so predict's outputs are too. For the order of the examples, "
            "give ps.data.batches, the DataLoader or its sampler shuffle=False."
        )

    # Ranks that do not split the data must all have the same, and then one's outputs do.
    is_split = shares[0] is not None
    digests = hosts.size > 1 and not is_split
    ranks = _each_ranks_outputs(apply, state, data, axis, digests)
    if not is_split:
        if len({found.digest for found in ranks}) > 1:
            raise ValueError(f"The ranks have different batches, {_UNKNOWN_ORDER}")
        ranks = ranks[:1]
    counts = [count for found in ranks for count in found.counts]
    if not counts:
        raise no_batches(data, "data")
    rows = None
    if is_split:
        rows = _rows([share for share in shares if share is not None], ranks)
    return Joiner(counts, axis, rows)([outputs for found in ranks for outputs in found.outputs])
