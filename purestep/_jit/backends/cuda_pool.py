"""The memory in which CUDA graphs work.

A recording uses fixed addresses, so no other work can borrow its memory between replays. Hence all
recordings on a stream share one pool, plain calls of the same functions run in it too, and it is
given up when it holds more than a small share of what the device has left.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from purestep import _torch
from purestep._module.lock import Turn

T = TypeVar("T")
SHARE = 1 / 8
"""So other work lacks at most this much of what it would have without CUDA graphs. A step that
needs more has kernels that take far longer than their launches, and gains little from a replay."""


class Pool:
    """Its users take turns, and each copies its outputs out before the next one runs.

    Attributes:
        users: Those with ``recordings`` in it.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream) -> None:
        self.device = device
        self.turn = Turn()
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stream = stream  # memory is reused only within a stream
        self._anchor: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph
        self.bytes = 0

    @contextlib.contextmanager
    def _on_its_stream(self) -> Iterator[None]:
        """In order with the caller's stream. The host does not wait."""
        callers = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

    @contextlib.contextmanager
    def _using(self) -> Iterator[Any]:
        """Gives the pool's handle, and counts what it grows by."""
        with self._on_its_stream():
            if self._anchor is None:
                # What plain calls have left in the cache would otherwise lie idle beside the pool.
                torch.cuda.empty_cache()
                # cuBLAS keeps a workspace for each stream, which must not pin the pool's memory.
                torch.cuda.current_blas_handle()
                self._anchor = self._empty_graph()
            before = _reserved(self.device)
            try:
                yield self._anchor.pool()
            finally:
                self.bytes += max(_reserved(self.device) - before, 0)

    def _empty_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with _capturing(graph, None):
            torch.zeros((), device=self.device)
        return graph

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For a plain call. Whatever it allocates, it must free before the next replay."""
        with self._using() as handle, _torch.allocating_to(handle, self.device):
            yield

    @contextlib.contextmanager
    def recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        with self._using() as handle:
            try:
                with _capturing(graph, handle):
                    yield graph
            except BaseException:
                # After a wait spoils a recording, the allocator and the generator think it goes on.
                _torch.stop_allocating_to(handle, self.device)
                self._empty_graph()  # its end releases the generator
                raise

    def release(self) -> None:
        """Drops all recordings, and gives the memory back to the device."""
        for user in self.users:
            user.recordings.clear()
        if self._anchor is not None:
            self._anchor = None
            self.bytes = 0
            torch.cuda.empty_cache()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, handle: Any) -> Iterator[None]:
    """Unlike ``torch.cuda.graph``, it neither waits for the device nor empties the cache."""
    graph.capture_begin(handle, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


def _reserved(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]


def measured(work: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Some work's result, and the bytes that it needed: what an emptied cache has grown by."""
    torch.cuda.empty_cache()
    before = _reserved(device)
    return work(), _reserved(device) - before


def is_too_much(held: int, device: torch.device) -> bool:
    return held > SHARE * (held + _free_bytes(device))


def _free_bytes(device: torch.device) -> int:
    """What this process may still take from a device."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return max(min(free, allowed - _reserved(device)), 0)


_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()


def pool_for(device: torch.device) -> Pool:
    """That of the current stream. It lives while a compiled function holds it."""
    key = device, _torch.current_cuda_stream(device.index)
    return _pools.get(key) or _pools.setdefault(key, Pool(device, _side_stream(*key)))


@functools.cache
def _side_stream(device: torch.device, callers: int) -> torch.cuda.Stream:
    """It outlives its pools, as cuBLAS never frees the workspace that it keeps for a stream."""
    return torch.cuda.Stream(device)


def give_way(device: torch.device, needed: int | None) -> bool:
    """Releases a device's pools, unless so many bytes are free beside them. Says if it did."""
    pools = [pool for pool in list(_pools.values()) if pool.device == device and pool.bytes]
    if not pools or (needed is not None and _free_bytes(device) >= 2 * needed):
        return False
    for pool in pools:
        if pool.turn.take():
            try:
                pool.release()
            finally:
                pool.turn.give_back()
    return True
