"""Frozen weights in a checkpoint: what is recorded of them, and where a loaded state gets them.

They share their memory with the user's module. So nothing here writes to one or keeps a copy.
"""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import re
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep import _torch
from purestep._checkpoint import chunks, tensor_file
from purestep._checkpoint.storage import CheckpointError
from purestep._checkpoint.tensor_file import Concatenated, InFile, fill
from purestep._hosts import hosts_of
from purestep._values import checksums, tree
from purestep._values.placement import ShardSpec
from purestep._values.state import (
    TrainState,
    frozen_names,
    frozen_tensors,
    is_repeated,
    population_size,
)


class Digests:
    """Reads a tensor only once, for as long as it lives and no write to it is seen."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()

    def of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> str:
        """Of the tensor's shape and values, as they would be in ``dtype``."""
        dtype = dtype or tensor.dtype
        known = self._known.setdefault(tensor.untyped_storage(), {})
        key = _view(tensor), dtype, _torch.version_of(tensor), checksums.digest(tensor)
        if key not in known:
            total = hashlib.sha256(f"{_name(dtype)}{list(tensor.shape)}".encode())
            for content in tensor_file.contents(tensor, dtype):
                total.update(content)
            known[key] = total.hexdigest()[:32]
        return known[key]


class LeftOut(NamedTuple):
    """A frozen weight of which a checkpoint has only the digest.

    Attributes:
        members: The size of its population, if it is in one.
        digests: One, or one for each member if they differ.
        store: What the run's store has, by digest.
        folder: The checkpoint's.
        spec: How it was sharded over a mesh. There is then a digest for each shard.
        is_rewritten: Whether the run has changed it, as it does a momentum encoder's.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    members: int | None
    digests: list[str]
    store: Mapping[str, InFile]
    folder: Path
    spec: ShardSpec | None = None
    is_rewritten: bool = False


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _view(tensor: Tensor) -> tuple[Any, ...]:
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, flags


def _is_same(one: Tensor, other: Tensor) -> bool:
    return _torch.shares_storage(one, other) and _view(one) == _view(other)


def ema_of(path: str) -> str:
    """``ema/fc.weight`` for ``params/fc.weight``."""
    return re.sub(r"^(.*/|)params/", r"\1ema/", path, count=1, flags=re.DOTALL)


def paths(values: tree.Tree) -> dict[str, int | None]:
    """The frozen weights of the states in a tree, each with the size of its population."""
    parts, structure = tree.flatten(values, lambda part: isinstance(part, TrainState))
    return {
        "/".join(map(str, (*path, "params", name))): population_size(part)
        for path, part in zip(structure.paths(), parts, strict=True)
        for name in frozen_names(part)
        if isinstance(part.params.get(name), Tensor)
    }


def trainable(state: TrainState) -> list[Tensor]:
    names = set(frozen_names(state))
    return [param for name, param in state.params.items() if name not in names]


def _each(weight: Tensor, members: int | None) -> Sequence[Tensor]:
    """The distinct tensors of a weight: itself, or those of a population's members."""
    if members is None:
        return [weight]
    if is_repeated(weight):
        return [weight[0]]
    return weight.unbind()


def _distinct(
    weight: Tensor, members: int | None, digests: Digests, dtype: torch.dtype | None = None
) -> list[str]:
    """A weight's digest. Of a population, each member's, unless they are all equal."""
    found = [digests.of(one, dtype) for one in _each(weight, members)]
    return found[:1] if len(set(found)) == 1 else found


def described(
    state: tree.Tree, named: Mapping[str, Any], digests: Digests | None, rewritten: Collection[str]
) -> dict[str, dict[str, Any]]:
    """The manifest's entry for each frozen weight. With ``digests``, they are to be left out."""
    checksums.refuse_writes(frozen_tensors(state), thorough=True)
    entries = {}
    for path, members in paths(state).items():
        weight = named[path]
        average = named.get(ema_of(path))
        tensor_file.require_storable(weight, path)
        entry: dict[str, Any] = {}
        is_own_ema = isinstance(average, Tensor) and _is_same(average, weight)
        if digests is not None:
            found = _distinct(weight, members, digests)
            entry = {"dtype": _name(weight.dtype), "shape": list(weight.shape), "sha256": found}
            if path in rewritten:
                entry["rewritten"] = True
            if not is_own_ema and isinstance(average, Tensor) and average.dtype == weight.dtype:
                is_own_ema = _distinct(average, members, digests) == found
        if members is not None and (digests is not None or is_repeated(weight)):
            entry["members"] = members
        if is_own_ema:
            entry["ema"] = True
        if entry:
            entries[path] = entry
    return entries


def set_aside(named: dict[str, Any], entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """Removes from ``named`` what the entries stand for. Returns what is left out, by digest."""
    left_out: dict[str, Tensor] = {}
    for path, entry in entries.items():
        if "ema" in entry:
            del named[ema_of(path)]
        if "sha256" in entry:
            each = _each(named.pop(path), entry.get("members"))
            left_out.update(zip(entry["sha256"], each, strict=False))
        elif "members" in entry:
            named[path] = named[path][0]
    return left_out


def put_back(
    ranks: list[dict[str, Any]],
    entries: Mapping[str, Any],
    store: Mapping[str, InFile],
    folder: Path,
) -> None:
    """Undoes `set_aside`, in a checkpoint's shared leaves and then those of each rank."""
    for path, entry in entries.items():
        members = entry.get("members")
        if "sha256" in entry:
            dtype = vars(torch)[entry["dtype"]]
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"{path} has no dtype")
            shape = torch.Size(entry["shape"])
            spec = chunks.from_entry(entry) if "shard_axis" in entry else None
            ranks[0][path] = LeftOut(
                dtype, shape, members, entry["sha256"], store, folder, spec, "rewritten" in entry
            )
        elif members is not None:
            one = ranks[0][path]
            ranks[0][path] = Concatenated([one] * members, torch.Size([members, *one.shape]))
        if "ema" in entry:
            for leaves in ranks:
                if path in leaves:
                    leaves[ema_of(path)] = leaves[path]


def digests_in(values: Mapping[str, Any]) -> set[str]:
    """Those of the weights that a manifest's checkpoint leaves out."""
    return {one for entry in values.get("frozen", {}).values() for one in entry.get("sha256", ())}


def restored(like: tree.Tree, named: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The loaded value of each weight and average that is frozen in ``like``, or was left out.

    ``named`` has the leaves of ``like`` that are wanted, and the shapes must fit. A trainable one
    is overwritten. A frozen one is kept if it has the saved values, and is replaced otherwise.
    """
    weights = paths(like)
    digests = Digests()
    owners = {ema_of(path): path for path in weights} | {path: path for path in weights}
    wanted = [n for n in named if n in saved and (n in owners or isinstance(saved[n], LeftOut))]
    weight_of = {ema_of(name): name for name in wanted if ema_of(name) != name}

    found: dict[str, Tensor | None] = {}
    for name in sorted(wanted, key=weight_of.__contains__):  # averages follow their weights
        own = named[name]
        leaf = saved[name]
        weight = found.get(weight_of.get(name, ""))
        if name in weight_of and leaf is saved[weight_of[name]]:
            if weight is None:
                continue
            value: Tensor | None = weight
        elif isinstance(leaf, LeftOut):
            value = _left_out(own, leaf, digests)
        else:
            same = (t for t in (weight, own) if t is not None and t.dtype == own.dtype)
            value = next((t for t in same if tensor_file.holds(t, leaf)), None)
            if value is None:
                value = fill(torch.empty_like(own), leaf)
                if weights[owners[name]] is not None:
                    value = _once(value, digests)
        if value is not None and name in owners:
            value = _as(value, own.dtype)
        elif value is not None and value is not own:
            value = own.detach().copy_(value)
        found[name] = value

    lacking = [name for name, value in found.items() if value is None]
    if lacking:
        raise _refusal(lacking, named, saved)
    others = [n for n in found if n in weights and _is_other(named[n], saved[n], found[n], digests)]
    if others and hosts_of(like).is_first:
        # Not a warning, as frozen layers that are random at each launch must pass -W error.
        logging.getLogger("purestep").warning(
            "purestep: %s was trained with other frozen weights than the model has: %s. The state "
            "takes the run's own, as a second copy beside the model's. What it has trained, such "
            "as an adapter, fits only those, so do not ship it for this model's base. To share the "
            "memory, load the run's base into the model before init().",
            saved[others[0]].folder,
            tree.listing(others),
        )
    return found


def _is_other(own: Tensor, leaf: Any, value: Any, digests: Digests) -> bool:
    """Whether the run's store has given a weight that differs from ``own`` by more than a cast."""
    if not isinstance(leaf, LeftOut) or leaf.is_rewritten:
        return False
    if _distinct(own, leaf.members, digests, leaf.dtype) == leaf.digests:
        return False
    return own.dtype == leaf.dtype or not torch.equal(own, value)


def _refusal(
    lacking: list[str], named: Mapping[str, Any], saved: Mapping[str, Any]
) -> CheckpointError:
    dtypes = [
        f"{name} is {_name(saved[name].dtype)} there but {_name(named[name].dtype)} here. "
        for name in lacking
        if saved[name].dtype != named[name].dtype
    ]
    return CheckpointError(
        f"The checkpoint {saved[lacking[0]].folder} leaves its frozen weights out, and was saved "
        f"against other values of {tree.listing(lacking)} than this state has. "
        f"{''.join(dtypes[:1])}Load the weights that it was trained with into the model, in their "
        "dtype, before init(). If it is a run's, you can instead put it back beside a whole copy "
        "of the run's frozen/."
    )


def _as(value: Tensor, dtype: torch.dtype) -> Tensor:
    """In another dtype, members that share their memory still do."""
    if value.dtype != dtype and is_repeated(value):
        return value[:1].to(dtype).expand_as(value)
    return value.to(dtype)


def _once(stacked: Tensor, digests: Digests) -> Tensor:
    """Members that are all equal need the memory of one."""
    if len(_distinct(stacked, len(stacked), digests)) > 1:
        return stacked
    return stacked[0].clone().expand_as(stacked)


def is_at_hand(own: Tensor, leaf: Any) -> bool:
    """Whether a saved weight is in the checkpoint, in its run's store, or else in ``own``."""
    if not isinstance(leaf, LeftOut) or all(digest in leaf.store for digest in leaf.digests):
        return True
    return _distinct(own, leaf.members, Digests(), leaf.dtype) == leaf.digests


def _left_out(own: Tensor, leaf: LeftOut, digests: Digests) -> Tensor | None:
    """The saved values: those of ``own`` if they are the same, or else those in the run's store."""
    if _distinct(own, leaf.members, digests, leaf.dtype) == leaf.digests:
        return _as(own, leaf.dtype)
    if not all(digest in leaf.store for digest in leaf.digests):
        return None

    # Members that are all equal are stored once.
    shape = leaf.shape
    if leaf.members is not None:
        shape = (len(leaf.digests), *leaf.shape[1:])
    stored = [leaf.store[digest] for digest in leaf.digests]
    if leaf.dtype.is_complex:  # its file has pairs of reals
        stored = [dataclasses.replace(x, dtype=leaf.dtype, shape=x.shape[:-1]) for x in stored]

    if shape == own.shape:
        value = torch.empty_like(own, dtype=leaf.dtype)  # with its strides
    else:
        value = own.new_empty(shape, dtype=leaf.dtype)
    value = fill(value, Concatenated(stored, shape))
    if _distinct(value, leaf.members, digests) != leaf.digests:
        return None  # the store is damaged
    return value if shape == own.shape else value.expand(leaf.shape)
