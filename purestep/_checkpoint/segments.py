"""What only grows during a run: the history, and meters that keep their examples.

To write all of it at every save would be quadratic. So the older part is in segments: files that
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
"""A new segment takes in an older one that would be this many times smaller, so there are few."""
_PREFIX = "volume/"  # of the keys of their tensors, in the format
Keys = tuple[Any, ...]


class _Segment(NamedTuple):
    """A file with the items of one value from ``start`` to ``end``.

    Attributes:
        mark: What `_mark` gave for those items.
        entry: The file's, for a manifest.
    """

    start: int
    end: int
    mark: object
    path: Path
    entry: dict[str, Any]


class Segments:
    """Those of the latest checkpoints that this process has written."""

    def __init__(self, keep: int | None) -> None:
        # A checkpoint shares no file with the one before, which must do if it is damaged.
        self._reach = 1 if keep == 1 else 2
        self._written: dict[Path, dict[Keys, list[_Segment]]] = {}

    def put(self, folder: Path, run: Any) -> tuple[Any, dict[str, Any]]:
        """Gives a checkpoint its segments. Returns the rest of the run, and the files' entries."""
        if folder not in self._written:  # it takes over the files of the oldest one in reach
            oldest = {}
            if len(self._written) == self._reach:
                oldest = self._written.pop(next(iter(self._written)))
            self._written[folder] = oldest
        earlier = self._written[folder]
        now = {}

        def rest(value: Any, keys: Keys) -> Any:
            if type(value) is dict:
                return {key: rest(item, (*keys, key)) for key, item in value.items()}
            segments = _segments(folder, keys, value, earlier.get(keys, []))
            if segments:
                now[keys] = segments
                return _cut(value, _end(segments), None)
            return value

        run = rest(run, ())
        self._written[folder] = now
        return run, {one.path.name: one.entry for segments in now.values() for one in segments}


def _segments(folder: Path, keys: Keys, value: Any, earlier: list[_Segment]) -> list[_Segment]:
    """The files of one value: the earlier ones that still hold, and perhaps a new one."""
    end, fewest = _extent(keys, value)

    def still_holds(old: _Segment) -> bool:
        return old.end <= end and old.mark == _mark(value, old.start, old.end)

    def is_large(old: _Segment) -> bool:
        return (old.end - old.start) * _MERGED > end - old.start

    kept = list(takewhile(still_holds, earlier))
    if end - _end(kept) >= fewest:
        kept = list(takewhile(is_large, kept))
    linked = takewhile(functools.partial(_link, folder), kept)
    kept = [segment._replace(path=folder / segment.path.name) for segment in linked]

    start = _end(kept)
    if end - start >= fewest:
        content = (keys, start, _cut(value, start, end))
        tensors = codec.packed(content, f"{_PREFIX}{uuid.uuid4().hex[:12]}/", f"run{list(keys)}")
        ((name, entry),) = storage.write_tensors(folder, tensors).items()
        kept.append(_Segment(start, end, _mark(value, start, end), folder / name, entry))
    return kept


def _extent(keys: Keys, value: Any) -> tuple[int, int]:
    """How many of a value's items may go in segments, and the fewest that are worth a file."""
    if keys == ("history",):  # a hook may still add to the latest epochs
        return len(value) - FEWEST_EPOCHS, FEWEST_EPOCHS
    if isinstance(value, Meter) and not is_additive(value):  # its examples are on the last axis
        lengths = {tensor.shape[-1] if tensor.ndim else 0 for tensor in tree.tensors(value)}
        if len(lengths) == 1:
            return lengths.pop(), FEWEST_EXAMPLES
    return 0, FEWEST_EXAMPLES


def _end(segments: list[_Segment]) -> int:
    return segments[-1].end if segments else 0


def _cut(value: Any, start: int, end: int | None) -> Any:
    if isinstance(value, Meter):
        return tree.map_tensors(lambda tensor: tensor[..., start:end], value)
    return value[start:end]


def _mark(value: Any, start: int, end: int) -> object:
    """It stays equal while a segment holds what the value does."""
    if isinstance(value, Meter):
        return codec.digest(_cut(value, start, end), "run")
    return id(value[end - 1]), value[end - 1]  # held, so that no other gets its id


def _link(folder: Path, segment: _Segment) -> bool:
    try:
        if segment.path.parent != folder:
            os.link(segment.path, folder / segment.path.name)
        return bool(segment.path.stat().st_size == segment.entry["bytes"])
    except OSError:  # it is gone, or the file system has no links
        return False


def joined(run: Any, tensors: Mapping[str, tensor_file.Stored]) -> Any:
    """The whole run, from the rest of it and a checkpoint's segments."""
    heads = (key for key in tensors if key.startswith(_PREFIX) and key.endswith(codec.PACKED))
    contents = (codec.unpacked(tensors, key.removesuffix(codec.PACKED)) for key in heads)
    found: dict[Keys, list[Any]] = {}
    for keys, _, part in sorted(contents, key=operator.itemgetter(1)):
        found.setdefault(keys, []).append(part)
    for (*keys, last), parts in found.items():
        owner = functools.reduce(operator.getitem, keys, run)
        rest = owner[last]
        if isinstance(rest, Meter):
            owner[last] = tree.map_tensors(lambda *each: torch.cat(each, -1), *parts, rest)
        else:
            owner[last] = [epoch for part in (*parts, rest) for epoch in part]
    return run
