"""What purestep asks of any iterable of batches."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.tree import Tree

_PARTS = ("source", "sampler", "batch_sampler", "dataset")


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
        if (part := getattr(data, "__dict__", {}).get(name)) is not None:
            yield from parts_of(part)


def has_own_state(data: object) -> bool:
    return all(callable(getattr(data, name, None)) for name in ("state_dict", "load_state_dict"))


def generators_of(data: object) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in parts_of(data))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def set_epoch(data: object, epoch: int) -> None:
    for part in parts_of(data):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


@contextlib.contextmanager
def borrowed(data: object, epoch: int) -> Iterator[None]:
    """For a pass beside training, which gives the same batches whatever passes came before."""
    generators = generators_of(data)
    states = [generator.get_state() for generator in generators]
    set_epoch(data, epoch)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def fingerprint_of(batch: Tree) -> int:
    """A checksum of a sample of each tensor."""
    total = 0
    for tensor in tree.tensors(batch):
        if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested):
            sample = tensor.detach().flatten()[:: tensor.numel() // 256 + 1]
            total = zlib.crc32(repr(sample.tolist()).encode(), total)
    return total
