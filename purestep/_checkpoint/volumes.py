"""What only grows during a run: the history, and meters that keep their examples.

To write all of it at every save would be quadratic. So the older part is in volumes: files that
are written once, and that later checkpoints take over by a hard link.
"""

from __future__ import annotations

import functools
import operator
import os
import uuid
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from purestep._checkpoint import codec, storage, tensor_file
from purestep._values import tree
from purestep._values.meters import Meter, is_additive

FEWEST_EPOCHS = 32
FEWEST_EXAMPLES = 2**12
_MERGED = 16
"""A new volume takes in an older one that would be this many times smaller, so there are few."""
Keys = tuple[Any, ...]


class _Volume(NamedTuple):
    start: int
    end: int
    mark: object
    path: Path
    entry: dict[str, Any]


class Volumes:
    """Those of the latest checkpoints that this process has written."""

    def __init__(self, keep: int | None) -> None:
        # A checkpoint shares no file with the one before, which must do if it is damaged.
        self._reach = 1 if keep == 1 else 2
        self._written: dict[Path, dict[Keys, list[_Volume]]] = {}

    def put(self, folder: Path, run: Any) -> tuple[Any, dict[str, Any]]:
        """Gives a checkpoint its volumes. Returns the rest of the run, and the files' entries."""
        if folder not in self._written:
            is_full = len(self._written) == self._reach
            self._written[folder] = self._written.pop(next(iter(self._written))) if is_full else {}
        earlier = self._written[folder]
        now = {}

        def rest(value: Any, keys: Keys) -> Any:
            if type(value) is dict:
                return {key: rest(item, (*keys, key)) for key, item in value.items()}
            volumes = _volumes(folder, keys, value, earlier.get(keys, []))
            if volumes:
                now[keys] = volumes
                return _cut(value, _end(volumes), None)
            return value

        run = rest(run, ())
        self._written[folder] = now
        return run, {one.path.name: one.entry for volumes in now.values() for one in volumes}


def _volumes(folder: Path, keys: Keys, value: Any, earlier: list[_Volume]) -> list[_Volume]:
    end, fewest = _extent(keys, value)
    kept = list(takewhile(lambda v: v.end <= end and v.mark == _mark(value, *v[:2]), earlier))
    if end - _end(kept) >= fewest:
        kept = list(takewhile(lambda v: (v.end - v.start) * _MERGED > end - v.start, kept))
    linked = takewhile(functools.partial(_link, folder), kept)
    kept = [volume._replace(path=folder / volume.path.name) for volume in linked]
    if end - (start := _end(kept)) >= fewest:
        content = (keys, start, _cut(value, start, end))
        prefix = f"volume/{uuid.uuid4().hex[:12]}/"
        tensors = codec.packed(content, prefix, f"run{list(keys)}")
        ((name, entry),) = storage.write_tensors(folder, tensors).items()
        kept.append(_Volume(start, end, _mark(value, start, end), folder / name, entry))
    return kept


def _extent(keys: Keys, value: Any) -> tuple[int, int]:
    """How many of a value's items may go in volumes, and the fewest that are worth a file."""
    if keys == ("history",):  # a hook may still add to the latest epochs
        return len(value) - FEWEST_EPOCHS, FEWEST_EPOCHS
    keeps_examples = isinstance(value, Meter) and not is_additive(value)
    lengths = {t.shape[-1] if t.ndim else 0 for t in tree.tensors(value if keeps_examples else ())}
    return lengths.pop() if len(lengths) == 1 else 0, FEWEST_EXAMPLES


def _end(volumes: list[_Volume]) -> int:
    return volumes[-1].end if volumes else 0


def _cut(value: Any, start: int, end: int | None) -> Any:
    if isinstance(value, Meter):
        return tree.map_tensors(lambda tensor: tensor[..., start:end], value)
    return value[start:end]


def _mark(value: Any, start: int, end: int) -> object:
    """It stays equal while a volume holds what the value does."""
    if isinstance(value, Meter):
        parts = tree.tensors(_cut(value, start, end))
        structure = tree.flatten(value)[1]
        return structure, [(t.dtype, t.shape, tensor_file.checksum(t)) for t in parts]
    return id(value[end - 1]), value[end - 1]  # held, so that no other gets its id


def _link(folder: Path, volume: _Volume) -> bool:
    try:
        if volume.path.parent != folder:
            os.link(volume.path, folder / volume.path.name)
        return bool(volume.path.stat().st_size == volume.entry["bytes"])
    except OSError:  # it is gone, or the file system has no links
        return False


def joined(run: Any, tensors: Mapping[str, tensor_file.Stored]) -> Any:
    """The whole run, from the rest of it and a checkpoint's volumes."""
    heads = (key for key in tensors if key.startswith("volume/") and key.endswith(codec.PACKED))
    contents = (codec.unpacked(tensors, key.removesuffix(codec.PACKED)) for key in heads)
    found: dict[Keys, list[Any]] = {}
    for keys, _, part in sorted(contents, key=operator.itemgetter(1)):
        found.setdefault(keys, []).append(part)
    for (*keys, last), parts in found.items():
        owner = functools.reduce(operator.getitem, keys, run)
        rest = owner[last]
        if isinstance(rest, Meter):
            owner[last] = tree.map_tensors(lambda r, *old: torch.cat([*old, r], -1), rest, *parts)
        else:
            owner[last] = [epoch for part in (*parts, rest) for epoch in part]
    return run
