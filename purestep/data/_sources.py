"""What purestep asks of any iterable of batches."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from purestep._module import packing
from purestep._module.packing import GENERATORS, is_global
from purestep._values import foreign, tree
from purestep._values.tree import Tree
from purestep.data._from_state import FromState

_PARTS = ("source", "sampler", "batch_sampler", "dataset")
_DEEPEST = 3


def require_batches(data: object, name: str) -> None:
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if not iterable or isinstance(data, Tensor | Mapping | str):
        raise TypeError(
            f"{name} must be an iterable of batches, but is a {type(data).__name__}. "
            "For one batch, pass [batch]; for tensors in memory, ps.data.batches(tensors, size)."
        )


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def parts_of(data: object) -> Iterator[Any]:
    """The data and the objects behind it, such as a loader's sampler."""
    yield data
    for name in _PARTS:
        part = getattr(data, "__dict__", {}).get(name)
        if part is not None:
            yield from parts_of(part)


def live_source(data: object) -> FromState | None:
    """What `from_state` gave, if that is behind the data."""
    return next((part for part in parts_of(data) if isinstance(part, FromState)), None)


def has_own_state(data: object) -> bool:
    return all(callable(getattr(data, name, None)) for name in ("state_dict", "load_state_dict"))


def _within(data: object) -> list[Any]:
    """`parts_of`, and then what those hold under any other name, as a class of the user's may."""
    found = {id(part): part for part in parts_of(data)}
    for _ in range(_DEEPEST):
        objects = (part for part in found.values() if foreign.is_only_attributes(type(part)))
        inner = [x for part in objects for x in getattr(part, "__dict__", {}).values()]
        found |= {id(x): x for x in inner if hasattr(x, "__dict__") or type(x) in GENERATORS}
    return list(found.values())


def loaders_in(data: object) -> list[DataLoader[Any]]:
    return [part for part in _within(data) if isinstance(part, DataLoader)]


def generators_of(data: object) -> list[Any]:
    """Loaders' and samplers' own come first, as a checkpoint of format 3 has only those."""
    usual = (getattr(part, "generator", None) for part in parts_of(data))
    found = [generator for generator in usual if isinstance(generator, torch.Generator)]
    others = (part for part in _within(data) if type(part) in GENERATORS and not is_global(part))
    return found + [part for part in others if not any(part is known for known in found)]


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return packing.position_of(generator)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        packing.move_to(generator, state)


def set_epoch(data: object, epoch: int) -> None:
    for part in parts_of(data):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


@contextlib.contextmanager
def borrowed(data: object, epoch: int) -> Iterator[None]:
    """For a pass beside training, which gives the same batches whatever passes came before."""
    generators = generators_of(data)
    states = list(map(state_of, generators))
    set_epoch(data, epoch)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def fingerprint_of(batch: Tree) -> int:
    """A checksum of a sample of each tensor."""
    total = 0
    for tensor in tree.tensors(batch):
        if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested):
            sample = tensor.detach().flatten()[:: tensor.numel() // 256 + 1]
            total = zlib.crc32(repr(sample.tolist()).encode(), total)
    return total
