"""Replaying a compiled function as CUDA graphs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.arguments import picker
from purestep._jit.backends.cuda_pool import Pool, is_too_much, measured, pool_for
from purestep._jit.backends.job import Say
from purestep._jit.capture import schedules
from purestep._jit.compiler import Run
from purestep._jit.regions.driver import NothingWritten
from purestep._tracing.costs import spent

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
_IDLE_CALLS = 16 * _MOST_RECORDINGS
_MOST_NEW_CALLS = 64
_CALLS_BETWEEN_LOOKS = 256
_SHORT_OF_MEMORY = "its recordings would hold over an eighth of the memory that is left"
_MOST_AS_BYTES = 2**17


def obstacle(graph: fx.Graph, uses_inductor: bool = False) -> str | None:
    """Why a graph cannot be recorded, as a clause; or None."""
    for node in nodes.work(graph):
        if _torch.collective_of(node):
            return "it has collectives"
        name = str(node.target)
        if nodes.has_tag(node, torch.Tag.cudagraph_unsafe):
            return f"{name} is tagged cudagraph_unsafe"
        if name.startswith("purestep.opaque") and str(node.args[0]).startswith(schedules.NAME):
            return "a schedule reads its count in Python; write it with torch's operations"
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


class _Recording:
    """One CUDA graph. It owns no memory: its copied inputs and its outputs lie in the pool.

    Any other call may use that memory, so a replay fills the inputs and copies the outputs out.
    """

    def __init__(self, run: Run, inputs: list[Any], copied: Sequence[int], pool: Pool) -> None:
        fixed = list(inputs)
        # Without inference mode, or later calls could not write to the inputs.
        with pool.running(), torch.inference_mode(False):
            for at in copied:
                fixed[at] = torch.empty_like(inputs[at], device=pool.device)
        own = [fixed[at] for at in copied]
        with pool.recording() as self._graph:
            outputs = run(fixed)
        with torch.inference_mode(False):
            buffers = list(map(_torch.without_ownership, own))
            self._outputs = _Buffers(list(map(_torch.without_ownership, outputs)))
        is_from_host = [inputs[at].is_cpu for at in copied]
        on_the_device = [n for n, from_host in enumerate(is_from_host) if not from_host]
        self._from_host = [(n, buffers[n]) for n, from_host in enumerate(is_from_host) if from_host]
        self._on_device = picker(on_the_device)
        self._inputs = _Buffers([buffers[n] for n in on_the_device])
        self.last_call = 0

    def replay(self, values: Sequence[Tensor]) -> list[Any]:
        for at, buffer in self._from_host:
            if buffer.ndim:
                buffer.copy_(values[at])
            else:  # a copy would wait for the device
                buffer.fill_(values[at])
        self._inputs.fill(self._on_device(values))
        self._graph.replay()
        spent.replays += 1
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

    It takes inputs, so many ``constants``, and then dynamic sizes. A recording is for one value of
    each size. A CUDA graph reads and writes fixed addresses. The ``resident`` inputs, such as a
    donated state, are used where they lie: a recording is for their addresses, and holds none of
    them alive. Others are copied in. Outputs are copied out, so that they keep their values.

    A call that is new runs plainly, which tunes the kernels. Both ways give the same bits. If the
    function ``keeps_nothing`` between calls, it does so in the recordings' own memory.
    """

    def __init__(
        self,
        run: Run,
        device: torch.device,
        resident: list[bool],
        constants: int,
        keeps_nothing: bool,
        lose_graph: Say,
    ) -> None:
        self._run = run
        self._device = device
        self._lose_graph = lose_graph
        self._keeps_nothing = keeps_nothing
        self._tensors = len(resident) + constants
        self._copied = [at for at, stays in enumerate(resident) if not stays]
        self._pick_resident = picker([at for at, stays in enumerate(resident) if stays])
        self._pick_copied = picker(self._copied)
        self._pools: dict[int, Pool] = {}
        self.recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._calls = self._new_calls_in_a_row = 0
        self._recordable = True

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        stream = _torch.current_cuda_stream(self._device.index)
        pool = self._pools.get(stream) or self._pools.setdefault(stream, pool_for(self._device))
        # Asking for an address also gives a copy-on-write tensor memory that will not move again.
        addresses = map(Tensor.data_ptr, self._pick_resident(inputs))
        key = (stream, *addresses, *inputs[self._tensors :])
        self._calls += 1
        # Waiting for another thread could be for ever, as it may be waiting for this one.
        if self._recordable and pool.turn.take():
            try:
                if self._calls % _CALLS_BETWEEN_LOOKS == 0:
                    self._keep_to_the_share(pool)
                recording = self.recordings.get(key) or self._record(key, inputs, pool)
                if recording is not None:
                    recording.last_call = self._calls
                    self._new_calls_in_a_row = 0
                    return recording.replay(self._pick_copied(inputs))
                if self._calls == 1:
                    return self._first_call(inputs, pool)
                if self._recordable and self._keeps_nothing:
                    return self._in_the_pool(inputs, pool)
            finally:
                pool.turn.give_back()
        return self._run(on_device(inputs, self._device))

    def _first_call(self, inputs: list[Any], pool: Pool) -> Sequence[Any]:
        """It gets all the memory that there is, as nobody knows yet how much it needs."""
        pool.release()
        outputs, needed = measured(lambda: self._run(on_device(inputs, self._device)), self._device)
        if is_too_much(needed // 2, self._device):  # half, as tuning its kernels took some
            self._give_up(pool, _SHORT_OF_MEMORY)
        return outputs

    def _in_the_pool(self, inputs: list[Any], pool: Pool) -> Sequence[Any]:
        values = on_device(inputs, self._device)  # held until the pool's stream is done with them
        try:
            with pool.running():
                outputs = self._run(list(values))
        except NothingWritten as carrier:
            if not isinstance(carrier.__cause__, torch.OutOfMemoryError):
                raise
        else:
            with torch.no_grad():
                outputs = _Buffers(outputs).copies()
            self._keep_to_the_share(pool)
            return outputs
        self._give_up(pool, _SHORT_OF_MEMORY)  # here the error, and its tensors, are gone
        return self._run(values)

    def _record(self, key: Hashable, inputs: list[Any], pool: Pool) -> _Recording | None:
        """Records a call that has come before. None if it is new, or is not to be recorded."""
        if key not in self._seen:
            self._note_new_call(key)
            return None
        if not self._recordable or not self._has_a_free_place():
            return None
        try:
            recording = _Recording(self._run, inputs, self._copied, pool)
        except Exception as error:  # recording runs no kernel, so the state is intact
            cause = f"recording it failed with {_first_line(error)}"
        else:
            if not is_too_much(pool.bytes, self._device):
                pool.users.add(self)
                self.recordings[key] = recording
                return recording
            del recording
            cause = _SHORT_OF_MEMORY
        self._give_up(pool, cause)
        return None

    def _has_a_free_place(self) -> bool:
        """Only an idle recording makes way, or with many lengths most calls would record."""
        if len(self.recordings) < _MOST_RECORDINGS:
            return True
        oldest = min(self.recordings, key=lambda key: self.recordings[key].last_call)
        is_idle = self._calls - self.recordings[oldest].last_call > _IDLE_CALLS
        if is_idle:
            del self.recordings[oldest]
        return is_idle

    def _keep_to_the_share(self, pool: Pool) -> None:
        if is_too_much(pool.bytes, self._device):
            self._give_up(pool, _SHORT_OF_MEMORY)

    def _give_up(self, pool: Pool, cause: str) -> None:
        self._recordable = False
        pool.release()
        self._lose_graph(cause)

    def _note_new_call(self, key: Hashable) -> None:
        if len(self._seen) >= _IDLE_CALLS:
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
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


def on_device(inputs: Sequence[Any], device: torch.device) -> list[Any]:
    """The inputs, with the host's tensors sent over."""
    return [_sent(x, device) if isinstance(x, Tensor) and x.is_cpu else x for x in inputs]


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.ndim:
        return tensor.to(device)
    return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)  # a copy would wait
