"""Replaying a compiled function as CUDA graphs."""

from __future__ import annotations

import contextlib
import logging
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from purestep import _torch

log = logging.getLogger("purestep")
# These read values on the host, or talk to other processes, which a CUDA graph cannot record.
_WAITING = (
    "purestep.opaque",
    "aten.linalg_",
    "aten._linalg_",
    "aten.cholesky",
    "aten.multinomial",
    "_c10d",
)
_MOST_RECORDINGS = 256
_shape = operator.attrgetter("shape")


def is_replayable(graph: torch.fx.Graph) -> bool:
    names = {str(node.target) for node in graph.nodes} - {"aten.linalg_vector_norm.default"}
    return not any(name.startswith(_WAITING) for name in names)


class _Pool:
    """The work memory of all recordings on one stream.

    They can share it, as they run in turn and each one's outputs are copied out at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self._stream = torch.cuda.Stream(device)  # memory is reused only within a stream
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self.users: weakref.WeakSet[CudaGraphed] = weakref.WeakSet()
        self._bytes = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        other = next(iter(self._graphs), None)  # a pool ends with its last graph
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self.device) - (self._bytes if other else 0)
        with (
            torch.cuda.stream(torch.cuda.current_stream(self.device)),  # even if recording fails
            torch.cuda.graph(graph, other and other.pool(), self._stream, "thread_local"),
            _raising_on_waits(),
        ):
            yield graph
        self._graphs.add(graph)
        self._bytes = torch.cuda.memory_reserved(self.device) - before

    def make_room(self) -> None:
        """Before a plain run, which needs as much again: give the pool up if both do not fit."""
        if self._graphs and torch.cuda.mem_get_info(self.device)[0] < 1.25 * self._bytes:
            for user in self.users:
                user.recordings.clear()
            torch.cuda.empty_cache()


_pools: dict[Hashable, _Pool] = {}


def _pool_for(device: torch.device) -> _Pool:
    key = device.index, _torch.current_cuda_stream(device.index)
    return _pools.get(key) or _pools.setdefault(key, _Pool(device))


@contextlib.contextmanager
def _raising_on_waits() -> Iterator[None]:
    """An operator that waits for the device then raises before it has spoiled the recording."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _Recording:
    """One CUDA graph, with the buffers that its copied inputs and its outputs lie in."""

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[Any],
        copied: Sequence[int],
        pool: _Pool,
    ) -> None:
        self._buffers = [torch.empty_like(inputs[at], device=pool.device) for at in copied]
        fixed = list(inputs)
        for at, buffer in zip(copied, self._buffers, strict=True):
            fixed[at] = buffer
        with pool.recording() as self._graph:
            self._outputs = list(function(*fixed))
            # A copy costs the host as much as a small step's kernel, so scalars leave together.
            scalars: dict[torch.dtype, list[int]] = {}
            self._others: list[int] = []
            for at, output in enumerate(self._outputs):
                if isinstance(output, Tensor):
                    kind = self._others if output.ndim else scalars.setdefault(output.dtype, [])
                    kind.append(at)
            self._scalars = [
                (group, torch.stack([self._outputs[at] for at in group]))
                for group in scalars.values()
            ]

    def replay(self, values: Sequence[Tensor]) -> list[Any]:
        for buffer, value in zip(self._buffers, values, strict=True):
            if value.is_cpu and not value.ndim:
                buffer.fill_(value)
            else:
                buffer.copy_(value)
        self._graph.replay()
        outputs = self._outputs.copy()
        for group, stacked in self._scalars:
            for at, scalar in zip(group, stacked.clone().unbind(), strict=True):
                outputs[at] = scalar
        for at in self._others:
            outputs[at] = outputs[at].clone()
        return outputs


class CudaGraphed:
    """A function of CUDA tensors that is recorded, and then replayed, when a call repeats.

    A CUDA graph reads and writes fixed addresses. The ``resident`` inputs, such as a donated
    state, are used where they lie: a recording is for their addresses, and holds none of them
    alive. The other tensors are copied in, and a recording is for their shapes. Outputs are
    copied out, so that they keep their values.

    A call that is new runs plainly, which tunes the kernels. Both ways give the same bits.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        device: torch.device,
        resident: Collection[int],
        copied: Sequence[int],
    ) -> None:
        self._function, self._device = function, device
        self._resident, self._copied = sorted(resident), copied
        self.recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._recordable = True

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        pool, values = _pool_for(self._device), [inputs[at] for at in self._copied]
        addresses = map(Tensor.data_ptr, map(inputs.__getitem__, self._resident))
        key = (pool, *addresses, *map(_shape, values))
        with pool.lock:
            recording = self.recordings.get(key) or self._record(key, inputs, pool)
            if recording is not None:
                return recording.replay(values)
            if self._recordable:
                pool.make_room()
        return self._function(*on_device(inputs, self._device))

    def _record(self, key: Hashable, inputs: Sequence[Any], pool: _Pool) -> _Recording | None:
        if not self._recordable:
            return None
        if key not in self._seen:
            if len(self._seen) >= 16 * _MOST_RECORDINGS:
                self._seen.clear()
            self._seen.add(key)
            return None
        if len(self.recordings) >= _MOST_RECORDINGS:
            del self.recordings[next(iter(self.recordings))]
        try:
            with torch.cuda.device(self._device):
                self.recordings[key] = _Recording(self._function, inputs, self._copied, pool)
        except RuntimeError as error:  # recording runs no kernel, so the state is intact
            self._recordable = False
            log.warning("purestep: this step runs without a CUDA graph: %.200s", error)
            return None
        pool.users.add(self)
        return self.recordings[key]


def on_device(inputs: Sequence[Any], device: torch.device) -> list[Any]:
    """The inputs, with the host's tensors sent over. A scalar is sent without waiting."""
    return [
        value
        if not (isinstance(value, Tensor) and value.is_cpu)
        else value.to(device)
        if value.ndim
        else torch.full((), value.item(), dtype=value.dtype, device=device)
        for value in inputs
    ]
