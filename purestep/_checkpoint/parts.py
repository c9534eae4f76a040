"""Which rank saves which part of a state, and how any number of ranks reads it back.

Most leaves are equal on all ranks, and rank 0 saves them as ``state/<path>``. A leaf that is spread
over the ranks has one tensor ``rank/<rank>/<path>`` from each: a part of a sharded moment, a
pending sum, or any leaf in which the ranks turn out to differ. On a mesh, each shard of a leaf that
is sharded is saved so too, by the first rank that holds it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from purestep._checkpoint import attributes, chunks, codec, frozen, migration, storage, tensor_file
from purestep._checkpoint.chunks import Chunked
from purestep._checkpoint.tensor_file import Concatenated, Stored, fill
from purestep._hosts import Hosts, hosts_of
from purestep._module.gathering import placement_of
from purestep._values import checks, tree
from purestep._values.placement import Grid, ShardSpec, are_shards
from purestep._values.ranks import Shard, is_shard
from purestep._values.state import TrainState, frozen_tensors, is_accumulating, non_persistent

T = TypeVar("T")


class Part(NamedTuple):
    """What one rank has for a checkpoint.

    Attributes:
        tensors: Those that it writes.
        values: The manifest's, if it is rank 0.
        left_out: The frozen weights that are not among the tensors, by digest.
    """

    tensors: dict[str, Tensor]
    values: dict[str, Any]
    left_out: dict[str, Tensor]


class Saved(NamedTuple):
    """A checkpoint, whose tensors are still in their files.

    Attributes:
        shared: The leaves that are the same for all ranks, by path.
        own: For each rank, the others.
        non_persistent: The buffers that the module leaves out of its ``state_dict``.
        run: Decodes what the loop saved. A reader of the state alone need not define its meters.
        mesh: The replicas, shards and tensor slices that wrote it, if it has shards.
        is_rearranged: Whether another mesh is reading it.
        carried: For each rank, the attributes that its model carries.
        notes: Those of the state's nodes, by path.
        version: Of the format that it was written in.
    """

    shared: dict[str, Any]
    own: list[dict[str, Any]]
    non_persistent: list[str]
    run: Callable[[], Any]
    mesh: tuple[int, ...] | None = None
    is_rearranged: bool = False
    carried: Sequence[attributes.ByPath] = ()
    notes: Mapping[str, Any] = {}
    version: int = storage.VERSION

    def leaves(self, hosts: Hosts) -> dict[str, Any]:
        """A rank's own; on another number of ranks, or on another mesh, the first one's."""
        rank = 0 if self.is_moved(hosts) else hosts.rank
        return self.shared | self.own[rank]

    def is_moved(self, hosts: Hosts) -> bool:
        return len(self.own) != hosts.size or self.is_rearranged

    def terms(self, name: str) -> list[Stored]:
        """What adds up to a pending sum, each once. Of a flag, all."""
        terms = [own[name] for own in self.own if name in own] or [self.shared[name]]
        if terms[0].dtype is torch.bool:
            return terms
        return terms[:: _sharers(name, self.mesh)]


def _sharers(name: str, mesh: tuple[int, ...] | None) -> int:
    """The number of neighbouring ranks that have one term of a pending sum between them."""
    _, shards, tensor = mesh or (1, 1, 1)
    if not re.match("pending/([^/]+/)?(sums|used)/", name):
        return tensor
    return shards * tensor


def _mesh_of(state: object) -> tuple[int, ...] | None:
    placement = placement_of(state)
    return placement.grid.sizes if placement else None


def saved_leaves(state: tree.Tree) -> dict[str, Any]:
    named = tree.named_leaves(state, _is_leaf)
    if isinstance(state, TrainState):
        named.pop("ranks/active", None)
    return {name: leaf for name, leaf in named.items() if not attributes.are_attributes(leaf)}


def _is_leaf(value: object) -> bool:
    return is_shard(value) or attributes.are_attributes(value)


def own_part(
    state: tree.Tree,
    hosts: Hosts,
    digests: frozen.Digests | None = None,
    rewritten: Collection[str] = (),
) -> Part:
    """With ``digests``, the frozen weights are left out, but for any in which the ranks differ.

    ``rewritten`` has the paths of those that the run has changed.
    """
    named = {**saved_leaves(state), **attributes.storable(state)}
    placement = placement_of(state)
    specs = chunks.sharded_leaves(placement, named)
    holders = {name: spec.holders(placement.grid) for name, spec in specs.items() if placement}

    # The frozen weights that all ranks describe alike go from the leaves to the manifest.
    described = hosts.attempt(lambda: frozen.described(state, named, digests, rewritten))
    agreed = {
        name: entry
        for name, entry in described[hosts.rank].items()
        if _is_agreed([rank.get(name) for rank in described], name in specs)
    }
    left_out = frozen.set_aside(named, agreed)
    if placement is not None:  # each goes into the run's store from its first holder
        held = (entry for name, entry in agreed.items() if hosts.rank in holders.get(name, [0]))
        left_out = {key: left_out[key] for entry in held for key in entry.get("sha256", ())}
    entries = dict(agreed)
    for name in agreed:
        if name in specs and digests is not None:  # a digest for each shard
            each = [described[rank][name]["sha256"][0] for rank in holders[name]]
            entries[name] = agreed[name] | chunks.as_entry(specs[name]) | {"sha256": each}

    spread = _spread(named, state, hosts, specs)
    tensors: dict[str, Tensor] = {}
    shared_values = {}  # the leaves that are no tensors
    own_values = {}
    for name, leaf in named.items():
        own_key = f"rank/{hosts.rank}/{name}"
        if name in specs:
            place = hosts.rank
            if spread[name]["sums"]:  # only in these do the replicas differ
                place %= _sharers(name, _mesh_of(state))
            if place in holders[name]:
                tensors[own_key] = leaf
        elif name in spread and isinstance(leaf, Shard):
            tensors[own_key] = leaf.values
        elif name in spread and isinstance(leaf, Tensor):
            tensors[own_key] = leaf
        elif name in spread:
            own_values[name] = leaf
        elif hosts.is_first and isinstance(leaf, Tensor):
            tensor_file.require_storable(leaf, name)
            tensors[f"state/{name}"] = leaf
        else:
            shared_values[name] = leaf
    if own_values:
        tensors |= codec.packed(own_values, f"own/{hosts.rank}/", "state")

    values: dict[str, Any] = {"ranks": hosts.size, "spread": spread, "frozen": entries}
    values["notes"] = codec.encode(tree.notes_in(state), tensors, "state")
    values["non_persistent"] = list(non_persistent(state) or ())
    if placement is not None:
        values["mesh"] = list(placement.grid.sizes)
    if hosts.is_first:
        values["state"] = codec.encode(shared_values, tensors, "state")
    return Part(tensors, values, left_out)


def _is_agreed(entries: list[dict[str, Any] | None], is_cut: bool) -> bool:
    """Whether all ranks describe a frozen weight alike, but for the digests of its shards."""
    if is_cut:
        entries = [entry and entry | {"sha256": None} for entry in entries]
    return all(entry == entries[0] for entry in entries)


def usual_bytes(state: TrainState, hosts: Hosts) -> int:
    """About those of `own_part` without frozen weights, found without the other ranks."""
    placement = placement_of(state)
    is_first_replica = placement and not placement.grid.replicas.place
    if hosts.is_first or is_first_replica:
        own = tree.tensors(state)
    else:
        moments = list(filter(is_shard, tree.flatten(state, is_shard)[0]))
        own = tree.tensors((moments, state.pending))
    left_out = set(map(id, frozen_tensors(state)))
    return sum(t.nbytes for t in own if id(t) not in left_out and t.layout is torch.strided)


def _spread(
    named: Mapping[str, Any], state: Any, hosts: Hosts, specs: Mapping[str, ShardSpec]
) -> dict[str, Any]:
    """The manifest's list of the leaves that each rank saves for itself."""
    spread: dict[str, Any] = {
        name: {"shape": list(leaf.shape), "sharded": True}
        for name, leaf in named.items()
        if is_shard(leaf)
    }
    if hosts.size == 1:
        _check_whole(state, bool(spread))
        return spread

    # Sums are each rank's own even where they happen to be equal.
    if is_accumulating(state):
        spread |= {name: {"sharded": False} for name in named if name.startswith("pending/")}
    for name in filter(named.__contains__, specs):
        spread[name] = {"sharded": False, "sums": name in spread, **chunks.as_entry(specs[name])}

    def digests() -> dict[str, str]:
        return {name: codec.digest(named[name], name) for name in named if name not in spread}

    first, *others = hosts.attempt(digests)
    differing = {name for other in others for name, _ in other.items() ^ first.items()}
    return spread | {name: {"sharded": False} for name in sorted(differing)}


def _check_whole(values: tree.Tree, has_shards: bool) -> None:
    """A tree that is not itself a state is saved by one process alone."""
    repair = "Pass ps.save the state itself, on every rank, and save the rest in another folder."
    parts = tree.flatten(values, lambda part: isinstance(part, TrainState))[0]
    is_bare = not any(isinstance(part, TrainState) for part in parts)
    holds_bare_shards = is_bare and are_shards(tree.named_leaves(values, is_shard))
    if holds_bare_shards or any(map(placement_of, parts)):
        raise ValueError(f"This holds only one rank's shards of a state on a mesh. {repair}")
    if has_shards:
        raise ValueError(f"This holds only one rank's part of a sharded optimizer. {repair}")
    if any(hosts_of(part).size > 1 and is_accumulating(part) for part in parts):
        raise ValueError(f"This holds only one rank's part of the pending gradients. {repair}")


def leaves_from(
    tensors: Mapping[str, Stored], values: Mapping[str, Any]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The leaves that all ranks share, and each rank's own."""
    ranks = range(values["ranks"])
    shared: dict[str, Any] = {
        key.removeprefix("state/"): tensors[key] for key in tensors if key.startswith("state/")
    }
    shared |= codec.decode(values["state"], tensors)
    own: list[dict[str, Any]] = [codec.unpacked(tensors, f"own/{rank}/") or {} for rank in ranks]
    for name, entry in values["spread"].items():
        keys = [f"rank/{rank}/{name}" for rank in ranks]
        if entry["sharded"]:  # by shard_optimizer
            shared[name] = Concatenated([tensors[key] for key in keys], tuple(entry["shape"]))
        elif "shard_axis" not in entry:
            for leaves, key in zip(own, keys, strict=True):
                if key in tensors:
                    leaves[name] = tensors[key]
        elif not entry["sums"]:
            shared[name] = _of_replica(tensors, keys, entry, values["mesh"])
        else:  # each replica has a sum of its own
            size = math.prod(values["mesh"][1:])
            for first in ranks[::size]:
                total = _of_replica(tensors, keys[first:], entry, values["mesh"])
                for leaves in own[first : first + size]:
                    leaves[name] = total
    return shared, own


def _of_replica(
    tensors: Mapping[str, Stored], keys: list[str], entry: Mapping[str, Any], mesh: list[int]
) -> Chunked:
    """The full tensor of a sharded leaf. ``keys`` has one for each rank of the replica."""
    spec = chunks.from_entry(entry)
    holders = spec.holders(Grid.of(tuple(mesh), 0))
    return Chunked.of([tensors[keys[rank]] for rank in holders], spec, tuple(mesh))


def filled(like: T, saved: Saved, keeps_attributes: bool = False) -> T:
    """``like``, with the saved values written over its own, but never over a frozen weight."""
    hosts = hosts_of(like)
    leaves = saved.leaves(hosts)
    is_moved = saved.is_moved(hosts)
    if is_moved:
        _warn_of_lost_leaves(saved)
    named = tree.named_leaves(like, _is_leaf)
    frozen_weights = frozen.restored(like, named, leaves)

    def restored(name: str, leaf: Any) -> Any:
        if name in frozen_weights:
            return frozen_weights[name]
        if name not in leaves:
            return leaf
        if isinstance(leaf, Shard):
            return leaf.holding(fill(leaf.values, leaves[name], leaf.start))
        if not isinstance(leaf, Tensor):
            return leaves[name]
        if is_moved and name.startswith("pending/"):
            return _all_sums(leaf, saved.terms(name), hosts.rank < _sharers(name, _mesh_of(like)))
        return fill(leaf, leaves[name])

    structure = tree.flatten(like, _is_leaf)[1]
    state: Any = structure.unflatten(map(restored, named, named.values()))
    carried = saved.carried[0 if is_moved else hosts.rank]
    state = attributes.restored(state, carried, keeps_attributes)
    state = tree.with_notes(state, saved.notes)

    # One process counts examples as they come; several, when they update.
    was_alone = len(saved.own) == 1
    if isinstance(state, TrainState) and was_alone != (hosts.size == 1):
        waiting = _pending_examples(saved, leaves)
        state = state.replace(samples=state.samples + (-waiting if was_alone else waiting))
    return state


def _warn_of_lost_leaves(saved: Saved) -> None:
    # Buffers are rank 0's after an update anyway, or are not meant to last.
    expected = ("pending/", "buffers/", "ema/")
    lost = sorted({name for own in saved.own for name in own if not name.startswith(expected)})
    ranks = len(saved.own)
    if lost:
        checks.warn(
            f"The checkpoint's {ranks} ranks differ in {tree.listing(lost)}, and only rank 0's is "
            f"read here. Load it on {ranks} ranks, or pass ps.load weights_only=True."
        )


def _all_sums(like: Tensor, terms: list[Stored], is_first: bool) -> Tensor:
    """On other ranks than those that saved them, the first take them all."""
    total = like.detach().zero_()
    if is_first:
        for term in terms:
            total.add_(term.load().to(total.device))
    return total


def _pending_examples(saved: Saved, leaves: Collection[str]) -> int:
    """The examples that wait for an update, on all ranks. Phases have seen the same ones."""
    counts = filter(migration.PENDING_EXAMPLES.fullmatch, leaves)
    return max((sum(int(term.load()) for term in saved.terms(name)) for name in counts), default=0)
