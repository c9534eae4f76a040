"""Which rank saves which part of a state, and how any number of ranks reads it back.

Most leaves are equal on all ranks, and rank 0 saves them as ``state/<path>``. A leaf that is spread
over the ranks has one tensor ``rank/<rank>/<path>`` from each: a part of a sharded moment; or, in
the middle of an accumulation, the rank's own pending sums and buffers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.ranks import Shard, is_shard
from purestep._values.state import TrainState, is_accumulating
from purestep.parallel._hosts import Hosts, hosts_of

T = TypeVar("T")


class Spread(NamedTuple):
    parts: list[Tensor]
    shape: tuple[int, ...]
    sharded: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype


class Saved(NamedTuple):
    leaves: dict[str, Any]
    ranks: int
    run: Callable[[], Any] = dict
    """Decodes what the loop saved. A reader of the state alone need not define its meters."""

    def of_first_rank(self) -> dict[str, Any]:
        return {
            n: leaf.parts[0] if isinstance(leaf, Spread) else leaf
            for n, leaf in self.leaves.items()
        }


def saved_leaves(state: tree.Tree) -> dict[str, Any]:
    named = tree.named_leaves(state, is_shard)
    if isinstance(state, TrainState):
        named.pop("ranks/active", None)
    return named


def own_tensors(
    named: Mapping[str, Any], state: Any, hosts: Hosts
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What this rank writes, and the manifest's list of the leaves that are spread."""
    local = ("pending/", "buffers/") if hosts.size > 1 and is_accumulating(state) else ()
    tensors, spread = {}, {}
    for name, leaf in named.items():
        if is_shard(leaf) or (isinstance(leaf, Tensor) and name.startswith(local)):
            tensors[f"rank/{hosts.rank}/{name}"] = leaf.values if is_shard(leaf) else leaf
            spread[name] = {"shape": list(leaf.shape), "sharded": is_shard(leaf)}
        elif isinstance(leaf, Tensor) and hosts.rank == 0:
            tensors[f"state/{name}"] = leaf
    return tensors, spread


def leaves_from(tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> dict[str, Any]:
    leaves: dict[str, Any] = {
        k.removeprefix("state/"): v for k, v in tensors.items() if k.startswith("state/")
    }
    for name, entry in values["spread"].items():
        parts = [tensors[f"rank/{rank}/{name}"] for rank in range(values["ranks"])]
        leaves[name] = Spread(parts, tuple(entry["shape"]), entry["sharded"])
    return leaves


def _stretch(parts: list[Tensor], start: int, like: Tensor) -> Tensor:
    """From ``start`` on in the joined parts, as much as fills ``like``; without joining them."""
    flat, offset = parts[0].new_zeros(like.numel()), 0
    for part in parts:
        first, last = max(start, offset), min(start + len(flat), offset + part.numel())
        if first < last:
            flat[first - start : last - start] = part.reshape(-1)[first - offset : last - offset]
        offset += part.numel()
    return like.detach().copy_(flat.view(like.shape))


def _leaf(name: str, saved: Any, like: Any, ranks: int, hosts: Hosts) -> Any:
    if not isinstance(like, Tensor | Shard):
        return saved
    parts = saved.parts if isinstance(saved, Spread) else [saved]
    if isinstance(like, Shard):
        return like.holding(_stretch(parts, like.start, like.values))
    if isinstance(saved, Spread) and saved.sharded:
        return _stretch(parts, 0, like)
    value = parts[hosts.rank] if len(parts) == hosts.size else parts[0]
    if name.startswith("pending/") and ranks != hosts.size:  # sums: rank 0 takes them all
        value = torch.stack(parts).sum(0) * (hosts.rank == 0)
    return like.detach().copy_(value)


def filled(like: T, saved: Saved) -> T:
    """``like``, with the saved values written over its own."""
    hosts, named = hosts_of(like), tree.named_leaves(like, is_shard)
    state: Any = tree.flatten(like, is_shard)[1].unflatten(
        _leaf(name, saved.leaves[name], leaf, saved.ranks, hosts) if name in saved.leaves else leaf
        for name, leaf in named.items()
    )
    if isinstance(state, TrainState) and (saved.ranks == 1) != (hosts.size == 1):
        # One process counts examples as they come; several, when they update.
        waiting = (
            leaf
            for n, leaf in saved.leaves.items()
            if n.startswith("pending/")
            and n.endswith("/examples")
            and "/sums/" not in n
            and "/used/" not in n
        )
        counts = (sum(leaf.parts) if isinstance(leaf, Spread) else leaf for leaf in waiting)
        most = max(map(int, counts), default=0)
        state = state.replace(
            samples=state.samples + int(math.copysign(most, saved.ranks - hosts.size))
        )
    return state
