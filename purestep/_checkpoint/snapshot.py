"""A copy of a checkpoint's tensors in the host's memory, so that training can overwrite them."""

from __future__ import annotations

import contextlib
import math
import mmap
import re
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from purestep._checkpoint import tensor_file

_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK, which Python does not name
_SPARE = 2**24  # for what hooks keep. A page costs nothing until it is written to


class Snapshots:
    """They all use the same memory, as the first write to a page costs more than the copy."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._warming: tuple[threading.Thread, threading.Event] | None = None

    def warm(self, size: int) -> None:
        """Has a thread make those first writes, while training goes on."""
        if size > _SPARE and self.have_room_for(size):
            pages = self._bytes()[: size : mmap.PAGESIZE]
            stop = threading.Event()
            thread = threading.Thread(target=_touch, args=(pages, stop), name="purestep-snapshot")
            with contextlib.suppress(RuntimeError):  # the system has no more threads
                thread.start()
                self._warming = thread, stop

    def _stop_warming(self) -> None:
        if self._warming is not None:
            thread, stop = self._warming
            stop.set()
            thread.join()
            self._warming = None

    def _bytes(self) -> Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def have_room_for(self, size: int) -> bool:
        if self._memory is not None and size <= len(self._memory):
            return True
        self.release()
        if size < _available() / 2:  # other ranks, and the loader, need some too
            with contextlib.suppress(OSError):
                self._memory = _mapped(size + _SPARE)
        return self._memory is not None

    def take(self, tensors: Mapping[str, Tensor]) -> tensor_file.Packed:
        """The one before it must no longer be in use."""
        self._stop_warming()
        size = size_of(tensors)
        if self._memory is None or size > len(self._memory):
            self._memory = _mapped(size + _SPARE)
        everything = self._bytes()
        end = 0
        copies = {}
        for key in tensor_file.in_order(tensors):
            tensor = tensors[key].detach()
            start = end
            end += tensor.nbytes
            room = everything[start:end].view(tensor.dtype).view(tensor.shape)
            copies[key] = room.copy_(tensor)
        return tensor_file.Packed(copies, memoryview(self._memory)[:size])

    def release(self) -> None:
        self._stop_warming()
        self._memory = None


def size_of(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _touch(pages: Tensor, stop: threading.Event) -> None:
    with torch.inference_mode():  # under which fit may have made the tensor
        for some in pages.split(_SPARE // mmap.PAGESIZE):
            if stop.is_set():
                return
            some.zero_()


def _mapped(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Large pages fault less often. And a loader's forked workers would hold on to the old pages.
    for advice in (mmap.MADV_HUGEPAGE, _WIPE_ON_FORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return memory


def _available() -> float:
    """Bytes that the process can still take. Linux grants more, and ends it when they are used."""
    machine = _number("/proc/meminfo", "MemAvailable:") * 1024
    groups = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError):
        own = groups / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for group in (own, *own.parents):  # a container's limit, or a scheduler's
            used = _number(group / "memory.stat", "anon")
            if used < math.inf:
                machine = min(machine, _number(group / "memory.max", "") - used)
    return machine


def _number(path: Path | str, label: str) -> float:
    with contextlib.suppress(OSError):
        found = re.search(rf"^{label}\s*(\d+)", Path(path).read_text(), re.MULTILINE)
        if found:
            return int(found[1])
    return math.inf
