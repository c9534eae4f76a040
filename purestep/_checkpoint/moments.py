"""Adam's moments, from one ``moment_dtype`` or one layout of blocks to another."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._checkpoint.chunks import Chunked
from purestep._checkpoint.parts import Saved
from purestep._checkpoint.tensor_file import InFile, Stored, fill
from purestep._values.ranks import Shard
from purestep._values.transform_state import BLOCK, SCALES
from purestep.optim import _small_moments

_MOMENT = re.compile(r"opt_state/.*/(max_)?exp_avg(_sq)?", re.DOTALL)
Leaves = Mapping[str, Any]


class _Decoded(Stored):
    """A moment in int8, which reads as float32."""

    dtype = torch.float32

    def __init__(self, path: str, codes: Stored, scales: Stored) -> None:
        self._path = path
        self._codes = codes
        self._scales = scales
        self.shape = codes.shape

    def read(self, flat: Tensor, start: int) -> None:
        # Only the blocks that have those elements.
        first = start // BLOCK
        end = -(-(start + len(flat)) // BLOCK)
        codes = torch.empty((end - first) * BLOCK, dtype=torch.int8, device="cpu")
        scales = torch.empty(end - first, dtype=torch.float32, device="cpu")
        fill(codes, self._codes, first * BLOCK)
        fill(scales, self._scales, first)
        values = _small_moments.decoded(self._path, codes, scales)
        flat.copy_(values[start - first * BLOCK :][: len(flat)])


def with_other_dtypes(there: Leaves, here: Leaves) -> list[str]:
    """The moments that both have, but for another ``moment_dtype``. A population's are left out."""
    if len(getattr(here.get("seed"), "shape", ())):
        return []
    paths = (path for path in here if path in there and _MOMENT.fullmatch(path))
    pairs = {path: {there[path].dtype, here[path].dtype} for path in paths}
    return [path for path, two in pairs.items() if len(two) == 2 and two & {*_small_moments.DTYPES}]


def without_blocks(saved: Saved) -> Saved:
    """With each moment in int8 as its values. On a mesh, its blocks are those of a rank's shard."""
    ranks = [saved.shared | own for own in saved.own]
    paths = [path for path in saved.shared if path + SCALES in ranks[0]]
    shared = dict(saved.shared)
    for path in paths:
        codes = shared[path]
        if not isinstance(codes, Chunked):
            shared[path] = _Decoded(path, codes, ranks[0][path + SCALES])
            continue
        decoded = [
            chunk._replace(source=_Decoded(path, chunk.source, ranks[chunk.rank][path + SCALES]))
            for chunk in codes.chunks
        ]
        shared[path] = Chunked(decoded, torch.float32, codes.shape)
    dropped = {path + SCALES for path in paths}
    shared, *own = (
        {path: leaf for path, leaf in leaves.items() if path not in dropped}
        for leaves in (shared, *saved.own)
    )
    return saved._replace(shared=shared, own=own)


def _in_dtype(path: str, values: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    if dtype is not torch.int8:
        return {path: values.to(dtype)}
    codes, scales = _small_moments.encoded(path, values.float())
    return {path: codes, path + SCALES: scales}


def stored_as(there: Leaves, here: Leaves) -> dict[str, Any]:
    """A checkpoint's leaves from `without_blocks`, with each moment in the state's dtype."""
    found = dict(there)
    decoded = {path for path in here if isinstance(there.get(path), _Decoded)}
    for path in decoded.union(with_other_dtypes(there, here)):
        room = torch.empty(there[path].shape, dtype=torch.float32, device="cpu")
        converted = _in_dtype(path, fill(room, there[path]), here[path].dtype)
        found |= {name: InFile.of(tensor) for name, tensor in converted.items()}
    return found


def held_as(there: Leaves, here: Leaves) -> dict[str, Any]:
    """The same for another state's leaves."""
    found = dict(there)
    for path in with_other_dtypes(there, here):
        values = there[path]
        if isinstance(values, Shard) or isinstance(here[path], Shard):
            raise ValueError(
                "This step has another moment_dtype, and shard_optimizer=True. Use ps.save and "
                "ps.load to carry the state over."
            )
        if path + SCALES in there:
            values = _small_moments.decoded(path, values, found.pop(path + SCALES))
        found |= _in_dtype(path, values, here[path].dtype)
    return found
