"""Replaying a compiled function as CUDA graphs."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.arguments import picker
from purestep._jit.backends.job import Say
from purestep._jit.compiler import Run
from purestep._module.lock import Turn

aten = torch.ops.aten
# These read values on the host, or talk to other processes, which a CUDA graph cannot record.
_WAITING = {
    "purestep.opaque": "optim.from_torch, or the refresh of a preconditioner, runs Python",
    "purestep.grouped_mm": "grouped_mm waits for the device, unless its weights are in bfloat16",
    "purestep.ctc_loss": "ctc_loss reads its lengths on the host",
    "aten.linalg_": "{} waits for the device",
    "aten._linalg_": "{} waits for the device",
    "aten.cholesky": "{} waits for the device",
    "aten.multinomial": "{} waits for the device",
}
_MOST_RECORDINGS = 256
_MOST_NEW_CALLS = 64
_MOST_AS_BYTES = 2**17


def obstacle(graph: fx.Graph, uses_inductor: bool = False) -> str | None:
    """Why a graph cannot be recorded, as a clause; or None."""
    for node in nodes.work(graph):
        if _torch.exchange_of(node):
            return "it exchanges tensors with other ranks"
        name = str(node.target)
        is_put = name.startswith(("aten.index_put", "aten._index_put"))
        if is_put and _writes_by_mask(node) and not (uses_inductor and _is_fill(node)):
            return "a write through a boolean mask waits for the device; use torch.where"
        for start, cause in _WAITING.items():
            if name.startswith(start) and node.target is not aten.linalg_vector_norm.default:
                return cause.format(name)
    return None


def _writes_by_mask(node: Any) -> bool:
    return any(x is not None and nodes.value(x).dtype is torch.bool for x in node.args[1])


def _is_fill(node: Any) -> bool:
    """Of one number through one mask, Inductor makes a torch.where."""
    return len(node.args[1]) == 1 and nodes.is_scalar(node.args[2])


class _Pool:
    """The work memory of all recordings on one stream.

    They can share it, as they run in turn and each one's outputs are copied out at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.turn = device, Turn()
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
        memory = other.pool() if other else torch.cuda.graph_pool_handle()
        try:
            with self._capturing(graph, memory):
                yield graph
        except BaseException:
            self._recover(memory)
            raise
        self._graphs.add(graph)
        self._bytes = torch.cuda.memory_reserved(self.device) - before

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, memory: Any) -> Iterator[None]:
        restoring = torch.cuda.stream(torch.cuda.current_stream(self.device))  # even on a failure
        with restoring, torch.cuda.graph(graph, memory, self._stream, "thread_local"):
            yield

    def _recover(self, memory: Any) -> None:
        """After a wait spoils a recording, torch's allocator and generator think it goes on."""
        _torch.stop_allocating_to(memory, self.device)
        self._graphs.clear()  # later recordings start another pool
        with self._capturing(torch.cuda.CUDAGraph(), None):  # its end releases the generator
            torch.zeros((), device=self.device)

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


class _Recording:
    """One CUDA graph, with the buffers that its copied inputs and its outputs lie in."""

    def __init__(self, run: Run, inputs: list[Any], copied: Sequence[int], pool: _Pool) -> None:
        fixed = list(inputs)
        with torch.inference_mode(False):  # or later calls could not write to them
            for at in copied:
                fixed[at] = torch.empty_like(inputs[at], device=pool.device)
        self._from_host = [(n, fixed[at]) for n, at in enumerate(copied) if inputs[at].is_cpu]
        self._on_device = picker([n for n, at in enumerate(copied) if not inputs[at].is_cpu])
        self._inputs = _Buffers([fixed[at] for at in copied if not inputs[at].is_cpu])
        with pool.recording() as self._graph:
            outputs = run(fixed)
        self._outputs = _Buffers(outputs)

    def replay(self, values: Sequence[Tensor]) -> list[Any]:
        for at, buffer in self._from_host:
            buffer.copy_(values[at]) if buffer.ndim else buffer.fill_(values[at])
        self._inputs.fill(self._on_device(values))
        self._graph.replay()
        return self._outputs.copies()


class _Buffers:
    """Tensors that are copied to or from in a few launches.

    A launch costs as much as a small step's kernel. One takes many tensors, but of one dtype, so
    the small ones go as bytes.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        groups: dict[torch.dtype | None, list[int]] = {}
        for at, tensor in enumerate(tensors):
            is_small = tensor.is_contiguous() and 0 < tensor.nbytes <= _MOST_AS_BYTES
            groups.setdefault(None if is_small else tensor.dtype, []).append(at)
        self._groups = [(dtype is None, places) for dtype, places in groups.items()]
        self._own = self._grouped(tensors)

    def _grouped(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        return [
            [_bytes(tensors[at]) if as_bytes else tensors[at] for at in places]
            for as_bytes, places in self._groups
        ]

    def fill(self, values: Sequence[Tensor]) -> None:
        for own, given in zip(self._own, self._grouped(values), strict=True):
            _torch.copy_each(own, given)

    def copies(self) -> list[Tensor]:
        copies = list(map(torch.empty_like, self._tensors))
        for new, own in zip(self._grouped(copies), self._own, strict=True):
            _torch.copy_each(new, own)
        return copies


def _bytes(tensor: Tensor) -> Tensor:
    # Not view(-1), which would keep the stride of a single element, whatever it is.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class CudaGraphed:
    """A function of CUDA tensors that is recorded, and then replayed, when a call repeats.

    It takes inputs, so many ``constants``, and then the free sizes; a recording is for one value of
    each size. A CUDA graph reads and writes fixed addresses. The ``resident`` inputs, such as a
    donated state, are used where they lie: a recording is for their addresses, and holds none of
    them alive. Others are copied in. Outputs are copied out, so that they keep their values.

    A call that is new runs plainly, which tunes the kernels. Both ways give the same bits.
    """

    def __init__(
        self, run: Run, device: torch.device, resident: list[bool], constants: int, lose_graph: Say
    ) -> None:
        self._run, self._device, self._lose_graph = run, device, lose_graph
        self._tensors = len(resident) + constants
        self._copied = [at for at, stays in enumerate(resident) if not stays]
        self._pick_resident = picker([at for at, stays in enumerate(resident) if stays])
        self._pick_copied = picker(self._copied)
        self.recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._new_calls_in_a_row = 0
        self._recordable = True

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        pool, values = _pool_for(self._device), self._pick_copied(inputs)
        # Asking for an address also gives a copy-on-write tensor memory that will not move again.
        addresses = map(Tensor.data_ptr, self._pick_resident(inputs))
        key = (pool, *addresses, *inputs[self._tensors :])
        # Waiting for another thread could be for ever, as it may be waiting for this one.
        if pool.turn.take():
            try:
                recording = self.recordings.get(key) or self._record(key, inputs, pool)
                if recording is not None:
                    self._new_calls_in_a_row = 0
                    return recording.replay(values)
                pool.make_room()
            finally:
                pool.turn.give_back()
        return self._run(on_device(inputs, self._device))

    def _record(self, key: Hashable, inputs: list[Any], pool: _Pool) -> _Recording | None:
        if not self._recordable:
            return None
        if key not in self._seen:
            self._note_new_call(key)
            return None
        if len(self.recordings) >= _MOST_RECORDINGS:
            del self.recordings[next(iter(self.recordings))]
        try:
            with torch.cuda.device(self._device):
                self.recordings[key] = _Recording(self._run, inputs, self._copied, pool)
        except Exception as error:  # recording runs no kernel, so the state is intact
            self._recordable = False
            self._lose_graph(f"recording it failed with {_first_line(error)}")
            return None
        pool.users.add(self)
        return self.recordings[key]

    def _note_new_call(self, key: Hashable) -> None:
        if len(self._seen) >= 16 * _MOST_RECORDINGS:
            self._seen.clear()
        self._seen.add(key)
        self._new_calls_in_a_row += 1
        if self._new_calls_in_a_row == _MOST_NEW_CALLS:
            self._lose_graph(
                "its calls do not repeat: each has new shapes, or a state in new memory. Pad "
                "batches to a few lengths, and pass on the state that the step returns"
            )


def _first_line(error: BaseException) -> str:
    """Of the first error, as a failed recording raises another when it ends."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200].rstrip('.')}"


def on_device(inputs: Sequence[Any], device: torch.device) -> list[Any]:
    """The inputs, with the host's tensors sent over."""
    return [_sent(x, device) if isinstance(x, Tensor) and x.is_cpu else x for x in inputs]


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.ndim:
        return tensor.to(device)
    return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)  # a copy would wait
