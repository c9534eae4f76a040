"""Telling whether a second trace of a function gave the graph of the first, and when to ask."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import operator
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.recording import Recording
from purestep._jit.capture.trace import Trace
from purestep._values.checks import PurestepWarning

aten = torch.ops.aten
FIRST_CALL = 16
RUNNING_PER_TRACING = 40
"""A function runs for this many times as long as a trace takes, before it is traced again."""
_TIMED_CALLS = 4


class Guards:
    """What one trace took from outside its arguments: Python values, and tensors."""

    def __init__(self, recording: Recording, captured: Sequence[Tensor] = ()) -> None:
        self._guards = recording.frozen
        self.captured = captured
        self.metas = _metas(captured)
        self.change = self._change if captured else self._guards.change  # on every call
        self.writers = [effect.write for effect in recording.side_effects.stored]

    def _change(self) -> str | None:
        if _metas(self.captured) != self.metas:
            return "a tensor that it closes over changed its shape, dtype or device"
        return self._guards.change()

    def have_tensors_of(self, other: Guards) -> bool:
        pairs = zip(self.captured, other.captured, strict=True)
        return all(one is two or one.is_meta or torch.equal(one, two) for one, two in pairs)


def _metas(tensors: Sequence[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]


class Pace:
    """Picks ever rarer calls at which to trace again, so that this takes a few percent at most.

    They come from a fixed series, so that ranks pause together. The time of the calls is estimated
    from a few, as the clock would also count a notebook's idle hours.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.next = FIRST_CALL
        self._checked_at = 0
        self._started: float | None = None

    def is_due(self, trace_seconds: float) -> bool:
        """To ask once the caller has counted ``calls`` up to ``next``."""
        calls = self.calls
        started = self._started
        if started is None:  # time the next few calls first
            self._started = time.perf_counter()
            self.next = calls + _TIMED_CALLS
            return False
        # Not a doubling, which under accumulation would always meet the same kind of call.
        self._started = None
        self.next = calls * 3 // 2
        seconds = (time.perf_counter() - started) / _TIMED_CALLS * (calls - self._checked_at)
        if seconds < RUNNING_PER_TRACING * trace_seconds:
            return False
        self._checked_at = calls
        return True


@contextlib.contextmanager
def unnoticed(modes: tuple[bool, bool]) -> Iterator[None]:
    """The context of a second trace: the first one's `grad_modes`, and no warning twice."""
    with (
        warnings.catch_warnings(record=True) as caught,
        torch.inference_mode(modes[0]),
        torch.set_grad_enabled(modes[1]),
    ):
        warnings.simplefilter("always")
        yield
    for one in caught:
        if one.category is PurestepWarning:  # each of these is given only once
            warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)


def grad_modes() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


def reads_leftovers(trace: Trace) -> bool:
    """Whether a trace met a tensor that an earlier one left in a cache, and so says nothing."""
    constants = trace.graph.find_nodes(op="get_attr")
    return any(_torch.is_fake(operator.attrgetter(x.target)(trace.module)) for x in constants)


def fingerprint(trace: Trace) -> str:
    """Equal for traces that compute the same, whatever the values in their captured tensors."""
    recording = trace.recording
    results = trace.results
    layout = results.layout and (results.layout.structure, results.layout.leaves)
    parts = [
        list(_lines(trace.module, _needed(trace.graph))),
        sorted({(*_lines(test.module), str(outcome)) for test, outcome in recording.decisions}),
        sorted({tuple(_lines(key.module)) for key in recording.keys}),
        (vars(results) | {"layout": layout}, trace.donated, trace.fake_mode.assumed()),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def digests(
    graph: Trace | None, recording: Recording, kind: object, values: object
) -> tuple[str, str]:
    """Names that are the same in every process: for a kind of call, and for its graph.

    The kind includes the branches on the host's counters.
    """
    outcomes = [decision.outcome for decision in recording.decisions]
    lines = None if graph is None else list(_lines(graph.module))
    return _short_digest((kind, outcomes)), _short_digest((lines, values))


def _short_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _needed(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that matter. A first trace may have others, from a pass that it gave up."""
    needed = {*graph.find_nodes(op="placeholder"), graph.output_node()}
    memory = _memory(needed)
    for node in reversed(graph.nodes):
        if nodes.is_size(node):
            continue
        written = nodes.writes(node)
        is_check = node.op == "call_function" and nodes.value(node) is None and not written
        if node in needed or is_check or not memory.isdisjoint(_memory(written)):
            needed.update([node, *node.all_input_nodes])
            memory |= _memory(node.all_input_nodes)
    return needed


def _memory(some: Collection[fx.Node]) -> set[int]:
    dense = (x for node in some for x in nodes.tensors(node) if x.layout is torch.strided)
    return set(map(_torch.storage_id, dense))


def _lines(module: fx.GraphModule, needed: Collection[fx.Node] | None = None) -> Iterator[str]:
    """A graph as text, with numbers for names, since those count the nodes that are left out."""
    numbers: dict[fx.Node, str] = {}
    captured: dict[int, int] = {}
    count = itertools.count()
    for node in module.graph.nodes:
        if nodes.is_size(node):  # it lies wherever it was first asked for
            numbers[node] = str(_torch.formula(nodes.value(node)))
            continue
        if needed is not None and node not in needed:
            continue
        numbers[node] = f"%{next(count)}"
        if node.op == "get_attr":
            target = _constant_text(module, node, captured)
        elif hasattr(node.target, "tags"):  # an operator
            target = node.target
        else:
            target = getattr(node.target, "__qualname__", "") if callable(node.target) else ""
        yield f"{node.op} {target} {fx.map_arg((node.args, node.kwargs), numbers.__getitem__)}"


def _constant_text(module: fx.GraphModule, node: Any, captured: dict[int, int]) -> Any:
    """A literal by its values, and a tensor from outside by its number among the ``captured``."""
    constant = operator.attrgetter(node.target)(module)
    if isinstance(constant, fx.GraphModule):
        return list(_lines(constant))
    if not isinstance(constant, Tensor):
        return type(constant)
    if all(user.target is aten.lift_fresh_copy.default for user in node.users):
        return nodes.fingerprint(module, node)
    return captured.setdefault(id(constant), len(captured))
