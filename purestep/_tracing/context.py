"""The one context in which a step runs: eagerly, under `jit`'s trace, or replayed for a check."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._tracing.costs import spent
from purestep._values import schedule_count, selection
from purestep._values.placement import Axis
from purestep._values.randomness import Seeded, derive_key, host_integer


class TraceError(RuntimeError):
    """A function cannot be compiled as one graph. `jit` raises it with ``strict=True``."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        tracer().refuse(self)  # the traced code might catch it, and take another path


class DrawsFromIterator(TraceError):
    """Not every iterator can be wound back, so code that draws from one is never traced again."""


class Section(enum.Enum):
    """What a stretch of a trace does. A function that never says is all `FORWARD`."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Collective(enum.Enum):
    """What a collective is for, and so where a compiler may move it."""

    FETCH = enum.auto()
    """It gathers weights: to just before they are used, and again for a later use."""
    SCATTER = enum.auto()
    """It leaves a rank its shard of some gradients: to where those are ready."""
    SUM = enum.auto()
    """It adds up what the update needs: likewise, but its wait stays."""


class Tracer:
    """What a step tells, and asks of, whoever runs it. This class itself runs it eagerly."""

    makes_graph = False
    looks_inside = False
    """Whether a compiled function that is called meanwhile must run as plain code."""

    def begin(self, section: Section) -> None:
        """Says where the step is, so that calls of several kinds can share a section's kernels."""
        if spent.on_section is not None:
            spent.on_section(section.value)

    def note_collective(self, started: Tensor, kind: Collective, label: Hashable) -> None:
        """Lets a collective that has just started be moved. ``label`` says what it carries."""

    def in_lockstep(self, ranks: Axis) -> None:
        """Says that these ranks all run a graph, and must have the same collectives."""

    def refuse(self, error: TraceError) -> None:
        """Says that the running code cannot be one graph."""

    def watch_modules(self, modules: Mapping[str, nn.Module]) -> None:
        """Trace again when an attribute or a hook of the step's own modules changes."""

    def bookkeeping(self) -> contextlib.AbstractContextManager[object]:
        """A context for code that treats a dynamic size unlike a number, to the same end."""
        return contextlib.nullcontext()

    def watch_function(self, function: Callable[..., object]) -> None:
        """Trace again when a value that the function reads from outside itself changes."""

    def note_undone(self, containers: Iterable[object]) -> None:
        """Says that these are as they were before the call, whatever they have held meanwhile."""

    def on_each_call(self, note: Callable[[int], None], count: Tensor) -> None:
        """Gives ``note`` one of the host's counters on each call of the step, compiled or not."""
        note(host_integer(count))

    def watch_calls(self, change: Callable[[Any, Any], str | None]) -> None:
        """Ask ``change(names, leaves)`` before each call of the graph. Words mean: trace again."""

    def probed(self, run: Callable[[], Any], modules: Any, state: Any, phase: str | None) -> Any:
        """The result of ``run``, which is one forward and backward pass of the modules."""
        return run()

    def peek(self, tensor: Tensor) -> Any:
        """A tensor as a NumPy array where that costs a step nothing, or None. Only for warnings."""
        if not selection.is_free_to_read(tensor):
            return None
        return selection.as_array(tensor)

    def scheduled(self, schedule: Callable[[Tensor], Any], count: Tensor) -> Any:
        """A schedule's value. It may read the count in Python, as ``if`` and ``math.cos`` do."""
        return schedule_count.value_at(schedule, count)

    def clone(self, tensor: Tensor) -> Tensor:
        """A copy that code may write to. It is free, or nearly so, if nothing does."""
        if tensor.requires_grad or tensor.is_meta or _torch.is_observed():
            return tensor.clone()
        return _torch.copy_on_write(tensor)

    def was_written(self, copy: Tensor) -> bool:
        """Whether anything may have written to a tensor that `clone` returned."""
        return _torch.is_observed() or not _torch.is_unwritten_copy(copy)

    def was_read(self, copy: Tensor) -> bool:
        """Whether anything may have used one."""
        return True

    def randomness(
        self, seed: Tensor, count: Tensor, stream: str, device: torch.device
    ) -> AbstractContextManager[object]:
        """A context in which random numbers are a function of the first three arguments."""
        return Seeded(derive_key(host_integer(seed), host_integer(count), stream), device)


class _Current(threading.local):
    tracer = Tracer()


_current = _Current()


def tracer() -> Tracer:
    return _current.tracer


def put_in_charge(new: Tracer) -> None:
    _current.tracer = new


@contextlib.contextmanager
def tracing(new: Tracer) -> Iterator[None]:
    """Puts a tracer in charge of this thread's steps."""
    before = _current.tracer
    _current.tracer = new
    try:
        yield
    finally:
        _current.tracer = before
