"""The attributes that a model carries, in a checkpoint.

They are no leaves of a fresh state, so they are kept apart from those, and are not compared.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep._checkpoint import tensor_file
from purestep._module import packing
from purestep._values import carried, tree
from purestep._values.carried import Attributes, Packed
from purestep._values.tree import FrozenMap

T = TypeVar("T")
ByPath = Mapping[str, Mapping[str, Packed]]
"""The attributes of each state in a tree, under a path such as ``buffers/.attributes``."""


def are_attributes(value: object) -> bool:
    return type(value) is Attributes


def is_their_path(path: str) -> bool:
    return path.rpartition("/")[2] == carried.KEY


def storable(values: tree.Tree) -> ByPath:
    """A sparse tensor, say, is lost: a resumed call can still replace it."""
    named = tree.named_leaves(values, are_attributes)
    return {
        path: {name: _storable(packed) for name, packed in attributes.items()}
        for path, attributes in named.items()
        if are_attributes(attributes)
    }


def _storable(packed: Packed) -> Packed:
    if all(map(tensor_file.is_storable, packed.tensors)):
        return packed
    return packing.lost(Tensor)


def as_weights(saved: ByPath) -> ByPath:
    """Only what ``load_state_dict`` would bring."""
    return {
        path: {name: packed for name, packed in attributes.items() if carried.in_state_dict(name)}
        for path, attributes in saved.items()
    }


def restored(like: T, saved: ByPath, keeps_own: bool = False) -> T:
    """A tree with the saved attributes. Of its own, it keeps those that count as weights."""
    parts, structure = tree.flatten(like, lambda part: isinstance(part, FrozenMap))
    if not saved and carried.Buffers not in map(type, parts):
        return like
    device = next(iter(tree.tensors(like)), torch.empty(0)).device
    for at, path in enumerate(structure.paths()):
        if isinstance(parts[at], FrozenMap):
            own = carried.attributes_of(parts[at])
            kept = {name: own[name] for name in own if keeps_own or carried.in_state_dict(name)}
            found = saved.get("/".join(map(str, (*path, carried.KEY))), {})
            kept |= {name: _moved(packed, device) for name, packed in found.items()}
            parts[at] = carried.with_attributes(parts[at], dict(sorted(kept.items())))
    return structure.unflatten(parts)  # type: ignore[return-value]


def _moved(packed: Packed, device: Any) -> Packed:
    tensors = enumerate(packed.tensors)
    return packed.holding(x if at in packed.on_host else x.to(device) for at, x in tensors)
