"""Which rank saves which part of a state, and how any number of ranks reads it back.

Most leaves are equal on all ranks, and rank 0 saves them as ``state/<path>``. A leaf that is spread
over the ranks has one tensor ``rank/<rank>/<path>`` from each: a part of a sharded moment, a
pending sum, or any leaf in which the ranks turn out to differ. On a mesh, each piece of a leaf that
is cut is saved so too, by the first rank that holds it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from purestep._checkpoint import attributes, codec, frozen, storage, tensor_file, tiles
from purestep._checkpoint.tensor_file import Sharded as Sharded
from purestep._checkpoint.tensor_file import Stored, fill
from purestep._checkpoint.tiles import Tiled
from purestep._hosts import Hosts, hosts_of
from purestep._module.gathering import placement_of
from purestep._values import checks, tree
from purestep._values.placement import Cut, Grid, are_pieces
from purestep._values.ranks import Shard, is_shard
from purestep._values.roles import non_persistent
from purestep._values.state import TrainState, frozen_tensors, is_accumulating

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
        mesh: The replicas, shards and tensor slices that wrote it, if it has pieces.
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
        """A rank's own; on other ranks, the first one's."""
        return self.shared | self.own[0 if self.is_moved(hosts) else hosts.rank]

    def is_moved(self, hosts: Hosts) -> bool:
        return len(self.own) != hosts.size or self.is_rearranged

    def parts(self, name: str) -> list[Stored]:
        """What adds up to a pending sum, each once. Of a flag, all."""
        parts = [own[name] for own in self.own if name in own] or [self.shared[name]]
        if parts[0].dtype is torch.bool:
            return parts
        return parts[:: _sharers(name, self.mesh)]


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
    named = tree.named_leaves(state, _is_whole)
    if isinstance(state, TrainState):
        named.pop("ranks/active", None)
    return {name: leaf for name, leaf in named.items() if not attributes.are_attributes(leaf)}


def _is_whole(value: object) -> bool:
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
    cuts = tiles.cut_leaves(placement, named)
    holders = {name: cut.holders(placement.grid) for name, cut in cuts.items() if placement}
    ranks = hosts.attempt(lambda: frozen.described(state, named, digests, rewritten))
    mine = {
        name: entry
        for name, entry in ranks[hosts.rank].items()
        if _is_agreed([own.get(name) for own in ranks], name in cuts)
    }
    left_out = frozen.set_aside(named, mine)
    entries = dict(mine)
    if placement is not None:  # each goes into the run's store from its first holder
        first = (entry for name, entry in mine.items() if hosts.rank in holders.get(name, [0]))
        left_out = {key: left_out[key] for entry in first for key in entry.get("sha256", ())}
    for name in (name for name in mine if name in cuts and digests is not None):
        each = [ranks[rank][name]["sha256"][0] for rank in holders[name]]
        entries[name] = mine[name] | tiles.as_entry(cuts[name]) | {"sha256": each}
    spread = _spread(named, state, hosts, cuts)
    tensors: dict[str, Tensor] = {}
    shared = {}
    own = {}
    for name, leaf in named.items():
        if name in cuts:  # the replicas differ only in their pending sums
            if spread[name]["sums"]:
                place = hosts.rank % _sharers(name, _mesh_of(state))
            else:
                place = hosts.rank
            tensors |= {f"rank/{hosts.rank}/{name}": leaf} if place in holders[name] else {}
        elif name in spread and isinstance(leaf, Tensor | Shard):
            tensors[f"rank/{hosts.rank}/{name}"] = leaf.values if isinstance(leaf, Shard) else leaf
        elif name in spread:
            own[name] = leaf
        elif hosts.is_first and isinstance(leaf, Tensor):
            tensor_file.require_storable(leaf, name)
            tensors[f"state/{name}"] = leaf
        else:
            shared[name] = leaf
    if own:
        tensors |= codec.packed(own, f"own/{hosts.rank}/", "state")
    values: dict[str, Any] = {"ranks": hosts.size, "spread": spread, "frozen": entries}
    values["notes"] = codec.encode(tree.notes_in(state), tensors, "state")
    values["non_persistent"] = list(non_persistent(state) or ())
    if placement is not None:
        values["mesh"] = list(placement.grid.sizes)
    if hosts.is_first:
        values["state"] = codec.encode(shared, tensors, "state")
    return Part(tensors, values, left_out)


def _is_agreed(entries: list[dict[str, Any] | None], is_cut: bool) -> bool:
    """Whether all ranks describe a frozen weight alike, but for the digests of its pieces."""
    alike = entries
    if is_cut:
        alike = [entry and entry | {"sha256": None} for entry in entries]
    return all(entry == alike[0] for entry in alike)


def usual_bytes(state: TrainState, hosts: Hosts) -> int:
    """About those of `own_part` without frozen weights, found without the other ranks."""
    shards = list(filter(is_shard, tree.flatten(state, is_shard)[0]))
    shared = set(map(id, frozen_tensors(state)))
    placement = placement_of(state)
    has_pieces = placement and not placement.grid.replicas.place
    own = tree.tensors(state if hosts.is_first or has_pieces else (shards, state.pending))
    return sum(t.nbytes for t in own if id(t) not in shared and t.layout is torch.strided)


def _spread(
    named: Mapping[str, Any], state: Any, hosts: Hosts, cuts: Mapping[str, Cut]
) -> dict[str, Any]:
    """The manifest's list of the leaves that each rank saves for itself."""
    spread: dict[str, Any] = {
        n: {"shape": list(leaf.shape), "sharded": True}
        for n, leaf in named.items()
        if is_shard(leaf)
    }
    if hosts.size == 1:
        _check_whole(state, bool(spread))
        return spread
    # Sums are each rank's own even where they happen to be equal.
    if is_accumulating(state):
        sums = [name for name in named if name.startswith("pending/")]
    else:
        sums = []
    spread |= {name: {"sharded": False} for name in sums}
    for name in filter(named.__contains__, cuts):
        spread[name] = {"sharded": False, "sums": name in spread, **tiles.as_entry(cuts[name])}
    ranks = hosts.attempt(lambda: {n: _digest(n, named[n]) for n in named if n not in spread})
    differing = {name for own in ranks[1:] for name, _ in own.items() ^ ranks[0].items()}
    return spread | {name: {"sharded": False} for name in sorted(differing)}


def _digest(name: str, leaf: Any) -> str:
    tensors: dict[str, Tensor] = {}
    encoded = codec.encode(leaf, tensors, name)
    return repr([encoded, [(t.dtype, t.shape, tensor_file.checksum(t)) for t in tensors.values()]])


def _check_whole(values: tree.Tree, has_shards: bool) -> None:
    """A tree that is not itself a state is saved by one process alone."""
    repair = "Pass ps.save the state itself, on every rank, and save the rest in another folder."
    parts = tree.flatten(values, lambda part: isinstance(part, TrainState))[0]
    is_bare = not any(isinstance(part, TrainState) for part in parts)
    if any(map(placement_of, parts)) or (
        is_bare and are_pieces(tree.named_leaves(values, is_shard))
    ):
        raise ValueError(f"This holds only one rank's pieces of a state on a mesh. {repair}")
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
        k.removeprefix("state/"): v for k, v in tensors.items() if k.startswith("state/")
    }
    shared |= codec.decode(values["state"], tensors)
    own: list[dict[str, Any]] = [codec.unpacked(tensors, f"own/{rank}/") or {} for rank in ranks]
    for name, entry in values["spread"].items():
        keys = [f"rank/{rank}/{name}" for rank in ranks]
        if entry["sharded"]:
            shared[name] = Sharded([tensors[key] for key in keys], tuple(entry["shape"]))
            continue
        if "shard_axis" in entry:
            cut = tiles.from_entry(entry)
            mesh = tuple(values["mesh"])
            holders = cut.holders(Grid.of(mesh, 0))
            each = math.prod(mesh[1:])
            for first in ranks[::each] if entry["sums"] else [0]:
                whole = Tiled.of([tensors[keys[first + rank]] for rank in holders], cut, mesh)
                for leaves in own[first : first + each] if entry["sums"] else [shared]:
                    leaves[name] = whole
            continue
        for leaves, key in zip(own, keys, strict=True):
            leaves |= {name: tensors[key]} if key in tensors else {}
    return shared, own


def leaf_from(like: Any, saved: Any) -> Any:
    if not isinstance(like, Tensor | Shard):
        return saved
    parts = saved.parts if isinstance(saved, Sharded) else [saved]
    if isinstance(like, Shard):
        return like.holding(fill(like.values, parts, like.start))
    return fill(like, parts)


def _all_sums(like: Tensor, parts: list[Stored], is_first: bool) -> Tensor:
    """On other ranks than those that saved them, the first take them all."""
    total = like.detach().zero_()
    for part in parts if is_first else ():
        total.add_(part.load().to(total.device))
    return total


def filled(like: T, saved: Saved) -> T:
    """``like``, with the saved values written over its own, but never over a frozen weight."""
    hosts = hosts_of(like)
    ranks = len(saved.own)
    leaves = saved.leaves(hosts)
    is_moved = saved.is_moved(hosts)
    mesh = _mesh_of(like)
    # Buffers are rank 0's after an update anyway, or are not meant to last.
    expected = ("pending/", "buffers/", "ema/")
    lost = sorted({name for own in saved.own for name in own if not name.startswith(expected)})
    if is_moved and lost:
        checks.warn(
            f"The checkpoint's {ranks} ranks differ in {tree.listing(lost)}, and only rank 0's is "
            f"read here. Load it on {ranks} ranks, or pass ps.load weights_only=True."
        )

    named = tree.named_leaves(like, _is_whole)
    settled = frozen.restored(like, named, leaves)

    def restored(name: str, leaf: Any) -> Any:
        if name in settled:
            return settled[name]
        is_sum = name.startswith("pending/") and isinstance(leaf, Tensor) and name in leaves
        if is_sum and is_moved:
            return _all_sums(leaf, saved.parts(name), hosts.rank < _sharers(name, mesh))
        if name not in leaves:
            return leaf
        return leaf_from(leaf, leaves[name])

    state: Any = tree.flatten(like, _is_whole)[1].unflatten(map(restored, named, named.values()))
    state = attributes.restored(state, saved.carried[0 if is_moved else hosts.rank])
    state = tree.with_notes(state, saved.notes)
    if isinstance(state, TrainState) and (ranks == 1) != (hosts.size == 1):
        # One process counts examples as they come; several, when they update.
        waiting = (
            saved.parts(n)
            for n in leaves
            if n.startswith("pending/")
            and n.endswith("/examples")
            and "/sums/" not in n
            and "/used/" not in n
        )
        most = max((sum(int(part.load()) for part in parts) for parts in waiting), default=0)
        state = state.replace(samples=state.samples + int(math.copysign(most, ranks - hosts.size)))
    return state
