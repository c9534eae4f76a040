"""Safetensors files, written and read a block at a time.

The library takes all tensors at once, on the host and each in memory of its own, and it reads by
mapping a whole file. Either way the process would hold the state twice.
"""

from __future__ import annotations

import abc
import dataclasses
import io
import json
import math
import os
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purestep._values.scratch import scratch

BLOCK_BYTES = 2**22
_LARGEST_HEADER = 100_000_000  # as the format has it
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_storable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and (tensor.dtype in _NAMES or tensor.is_complex())


def require_storable(tensor: Tensor, where: str) -> None:
    if not is_storable(tensor):
        raise TypeError(
            f"{where} holds a tensor that a checkpoint cannot store: {tensor.dtype}, "
            f"{tensor.layout}, on {tensor.device}. Keep its values in a dense tensor of numbers."
        )


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Small views that cover a tensor in row-major order, whatever its strides."""
    if not tensor.numel():
        return
    if tensor.nbytes <= BLOCK_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _blocks(tensor[0])
    else:
        for rows in tensor.split(max(1, BLOCK_BYTES // tensor[0].nbytes)):
            yield from _blocks(rows)


def _bytes_of(flat: Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data


def contents(tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[memoryview]:
    """A tensor's bytes, in blocks. Each is overwritten by the next."""
    blocks = list(_blocks(tensor.detach()))
    room = scratch(max(map(Tensor.numel, blocks), default=0), dtype or tensor.dtype)
    for block in blocks:
        flat = room[: block.numel()]
        flat.view(block.shape).copy_(block)
        yield _bytes_of(flat)


def checksum(tensor: Tensor) -> int:
    total = 0
    for content in contents(tensor):
        total = zlib.crc32(content, total)
    return total


def in_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """That of a file, in which each tensor is aligned without padding."""
    return sorted(tensors, key=lambda key: -tensors[key].itemsize)


class Packed(dict[str, Tensor]):
    """Tensors that lie `in_order` in one stretch of memory, which is written as it is."""

    def __init__(self, tensors: Mapping[str, Tensor], memory: memoryview) -> None:
        super().__init__(tensors)
        self._memory = memory
        self.is_wanted = True

    def require_wanted(self) -> None:
        if not self.is_wanted:
            raise InterruptedError("The run ended before its checkpoint was whole.")

    def contents(self) -> Iterator[memoryview]:
        for start in range(0, len(self._memory), BLOCK_BYTES):
            self.require_wanted()
            yield self._memory[start : start + BLOCK_BYTES]


def write(path: Path, tensors: Mapping[str, Tensor]) -> int:
    """Returns the file's checksum. A complex tensor is stored as pairs of reals."""
    keys = in_order(tensors)
    entries = {}
    end = 0
    for key in keys:
        tensor = tensors[key]
        start = end
        end += tensor.nbytes
        entries[key] = {
            "dtype": _NAMES[tensor.dtype.to_real()],
            "shape": [*tensor.shape, 2] if tensor.is_complex() else [*tensor.shape],
            "data_offsets": [start, end],
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _LARGEST_HEADER:
        raise ValueError(f"{len(keys):,} tensors are too many for a file. Join the small ones.")
    header = len(header).to_bytes(8, "little") + header

    if isinstance(tensors, Packed):
        body = tensors.contents()
    else:
        body = (content for key in keys for content in contents(tensors[key]))
    with path.open("xb") as file:
        file.write(header)
        total = zlib.crc32(header)
        for content in body:
            file.write(content)
            total = zlib.crc32(content, total)
    return total


class Stored(abc.ABC):
    """A tensor that is still in a checkpoint's files. Loading needs to know no more than this."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @abc.abstractmethod
    def read(self, flat: Tensor, start: int) -> None:
        """Overwrites ``flat`` with the elements from ``start`` on, in row-major order."""

    @property
    def size(self) -> int:
        """The number of elements that can be read."""
        return math.prod(self.shape)

    def load(self) -> Tensor:
        return fill(torch.empty(self.shape, dtype=self.dtype, device="cpu"), self)


@dataclasses.dataclass(eq=False)
class InFile(Stored):
    """A tensor whose bytes lie in one file, from ``offset`` on."""

    file: Any
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> InFile:
        """For values that loading has worked out."""
        content = b"".join(map(bytes, contents(tensor)))
        return InFile(io.BytesIO(content), 0, tensor.dtype, tensor.shape)

    def read(self, flat: Tensor, start: int) -> None:
        self.file.seek(self.offset + start * self.dtype.itemsize)
        if self.file.readinto(_bytes_of(flat)) != flat.nbytes:
            raise OSError("A checkpoint's file was cut short while it was being read.")


class Concatenated(Stored):
    """A tensor whose elements are those of its parts, one after the other. Padding may follow."""

    def __init__(self, parts: Sequence[Stored], shape: tuple[int, ...]) -> None:
        self._parts = parts
        self.dtype = parts[0].dtype
        self.shape = shape

    @property
    def size(self) -> int:
        return sum(part.size for part in self._parts)

    def read(self, flat: Tensor, start: int) -> None:
        offset = 0
        for part in self._parts:
            first = max(start, offset)
            last = min(start + len(flat), offset + part.size)
            if first < last:
                part.read(flat[first - start : last - start], first - offset)
            offset += part.size


def fill(tensor: Tensor, stored: Stored, start: int = 0) -> Tensor:
    """Overwrites a tensor with the stored elements from ``start`` on, and then with zeros."""
    tensor = tensor.detach()
    for block, flat in _beside(tensor, stored, start):
        block.copy_(flat.view(block.shape))
    return tensor


def holds(tensor: Tensor, stored: Stored) -> bool:
    """Whether `fill` would leave every bit of a tensor as it is."""
    return all(
        bytes(next(contents(block))) == bytes(_bytes_of(flat.to(block.dtype)))
        for block, flat in _beside(tensor.detach(), stored, 0)
    )


def _beside(tensor: Tensor, stored: Stored, start: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each block of a tensor, with the stored values for it."""
    for block in _blocks(tensor):
        flat = torch.zeros(block.numel(), dtype=stored.dtype, device="cpu")
        if start < stored.size:
            stored.read(flat[: stored.size - start], start)
        yield block, flat
        start += len(flat)


def opened(path: Path) -> io.BufferedReader:
    """A file that closes when the last `Stored` in it is gone. Pruning cannot take it meanwhile."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    file = os.fdopen(descriptor, "rb", closefd=False)
    weakref.finalize(file, os.close, descriptor)
    return file


def stored_in(file: io.BufferedReader, complex_keys: Collection[str]) -> dict[str, InFile]:
    """The tensors that a file's header lists."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, _LARGEST_HEADER):
        raise ValueError("its header is too long")
    found = {}
    for key, entry in json.loads(file.read(length)).items():
        if key == "__metadata__":  # the format's place for text, which other tools fill
            continue
        dtype = _DTYPES[entry["dtype"]]
        shape = torch.Size(entry["shape"])
        if key in complex_keys:
            dtype = dtype.to_complex()
            shape = shape[:-1]
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if not 0 <= start <= end <= size or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{key} does not fit its place")
        found[key] = InFile(file, start, dtype, shape)
    return found
