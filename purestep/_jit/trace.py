"""From a call of a function to a graph with flat inputs and outputs."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit.arguments import (
    Call,
    Constant,
    StateLayout,
    TensorType,
    Unsupported,
    memory_format,
    state_layout,
)
from purestep._jit.recording import Recording
from purestep._jit.traceable import TraceableCalls
from purestep._tracing.context import Section, TraceError
from purestep._values import tree
from purestep._values.state import TrainState


class DonationError(ValueError):
    """A function does not return anything that could take its first argument's memory."""


class UnreadText:
    """Stands in for a string, to learn whether the graph depends on it. File names seldom do."""

    def _read(self, *_: object) -> Any:
        raise TraceError("it reads a string")

    def __getattr__(self, name: str) -> Any:
        if not hasattr(str, name):
            raise AttributeError(name)
        return self._read()

    __eq__ = __hash__ = __str__ = __repr__ = __format__ = __bool__ = _read
    __len__ = __getitem__ = __contains__ = __iter__ = __add__ = __radd__ = __lt__ = _read
    __int__ = __float__ = __fspath__ = _read

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(("purestep.", "abc")):
            self._read()
        return UnreadText


@dataclasses.dataclass
class Results:
    """How to build a function's result from a call's leaves and the graph's outputs.

    Each result is named by its place in ``[*leaves, *outputs, *constants]``.
    """

    layout: StateLayout | None
    state_sources: list[int]
    structure: optree.PyTreeSpec
    sources: list[int]
    constants: list[Any]
    state_is_alone: bool = False


@dataclasses.dataclass
class Trace:
    """A function as a graph, which the passes rewrite in place.

    Attributes:
        module: Takes the call's tensors, and then ``captured``.
        world: Where the graph's tensors without data, and its free sizes, live.
        donated: The positions of the leaves whose memory passes to the result, changed or not.
        captured: The tensors that the function closed over.
        sizes: For the symbol of each free size, the value to tune the kernels for.
        assumptions: Tests of the free sizes, which the compiled kernels rely on.
        can_be_cut: Whether it is known which of the graph's values share memory.
    """

    module: fx.GraphModule
    world: _torch.FakeWorld
    recording: Recording
    results: Results
    donated: list[int]
    captured: list[Tensor] = dataclasses.field(default_factory=list)
    sizes: dict[Any, int] = dataclasses.field(default_factory=dict)
    assumptions: list[Callable[[Mapping[Any, int]], bool]] = dataclasses.field(default_factory=list)
    can_be_cut: bool = True

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def inputs(self) -> list[fx.Node]:
        return self.graph.find_nodes(op="placeholder")


def fake_inputs(
    world: _torch.FakeWorld, patterns: Sequence[Any], sizes: Sequence[int], symbolic: bool
) -> list[Tensor]:
    """A tensor without data for each pattern. The free sizes take ``sizes``, in order."""
    free = iter(list(map(world.symbol, sizes)) if symbolic else sizes)
    with world.mode:
        return [
            torch.empty(
                [next(free) if isinstance(size, str) else size for size in pattern.shape],
                dtype=pattern.dtype,
                device=pattern.device,
                memory_format=pattern.memory_format,
            )
            for pattern in patterns
            if type(pattern) is TensorType
        ]


def trace(
    function: Callable[..., Any],
    call: Call,
    world: _torch.FakeWorld,
    inputs: list[Tensor],
    recording: Recording,
    *,
    donate: bool,
    hide_strings: bool,
) -> Trace:
    for name, kind in zip(call.names(), call.types, strict=True):
        if type(kind) is Unsupported:
            raise TraceError(
                f"{name} is {kind}; pass tensors in dicts, tuples, lists or dataclasses"
            )
    positions = [at for at, kind in enumerate(call.types) if type(kind) is TensorType]
    collected: list[_Collector] = []

    def flat_function(*tensors: Tensor) -> list[Tensor]:
        leaves = list(call.leaves)
        for at, kind in enumerate(call.types):
            if hide_strings and type(kind) is Constant and kind.kind is str:
                leaves[at] = UnreadText()
        for at, tensor in zip(positions, tensors, strict=True):
            leaves[at] = tensor
        args, kwargs = call.rebuild(leaves)

        def run() -> None:
            recording.watch_function(function)
            with TraceableCalls():
                result = function(*args, **kwargs)
            for at, name in enumerate(call.names()):
                if isinstance(call.leaves[at], Tensor) and recording.is_written(leaves[at]):
                    raise TraceError(
                        f"it changes {name} in place, so it is not pure; clone it first"
                    )
            collected.append(_Collector(leaves, args[0] if args else None, result, call, donate))

        recording.run(run, dict(zip(positions, tensors, strict=True)))
        return collected[0].outputs

    # TorchScript's own fused kernels would bypass the trace.
    with _torch.quiet_fake_errors(), torch.jit.optimized_execution(False):
        module = world.trace(flat_function, inputs)
    section = Section.FORWARD
    for node in module.graph.nodes:
        node.meta["section"], section = section, recording.sections.get(node, section)
    return Trace(module, world, recording, collected[0].results, collected[0].donated)


def _split_state(result: Any) -> tuple[TrainState | None, Any]:
    if type(result) is TrainState:
        return result, None
    if type(result) is tuple and result and type(result[0]) is TrainState:
        return result[0], result[1:]
    return None, result


class _Collector:
    """Runs at the end of a trace: sorts the result's leaves, and writes the donated ones back."""

    def __init__(
        self, leaves: list[Any], first: Any, result: Any, call: Call, donate: bool
    ) -> None:
        self._input_memory = {_torch.storage_id(x) for x in leaves if isinstance(x, Tensor)}
        self._position_of = {id(leaf): at for at, leaf in enumerate(leaves)}
        self._host = set(call.layout.host) if call.layout else set()  # never donated
        self.outputs: list[Tensor] = []
        self._constants: list[Any] = []
        state, rest = _split_state(result)
        own, own_structure = tree.flatten(state)
        others, structure = tree.flatten(rest)
        values = own + others
        if own and call.layout and own_structure == call.layout.structure:
            # A leaf that changed its strides would make the next call look like a new one.
            values[: len(own)] = map(_laid_out_like, own, leaves)
        reused = self._pair_donated(first, result, values) if donate else {}
        writes = {
            at: values[index] for index, at in reused.items() if values[index] is not leaves[at]
        }
        self.donated = list(reused.values())
        self._doomed = {_torch.storage_id(leaves[at]) for at in writes}

        sources = [
            ("leaf", reused[index]) if index in reused else self._source(value)
            for index, value in enumerate(values)
        ]
        writes = {at: self._apart(value) for at, value in writes.items()}
        for at, value in writes.items():
            leaves[at].copy_(value.detach() if value.requires_grad else value)

        starts = {"leaf": 0, "output": len(leaves), "constant": len(leaves) + len(self.outputs)}
        places = [starts[kind] + index for kind, index in sources]
        layout = None
        if state is not None:
            layout = state_layout(own_structure, tuple(map(_type_of, values[: len(own)])))
        self.results = Results(
            layout,
            places[: len(own)],
            structure,
            places[len(own) :],
            self._constants,
            state is result,
        )

    def _pair_donated(self, first: Any, result: Any, values: list[Any]) -> dict[int, int]:
        """For each of the result's leaves that can, the leaf whose memory it takes."""
        olds, structure = tree.flatten(first)
        candidates = (result, result[0]) if type(result) is tuple and result else (result,)
        if not olds or not any(tree.flatten(part)[1] == structure for part in candidates):
            raise DonationError(
                "donate=True reuses the first argument's memory for the result, so the function "
                "must return a value of the same structure, alone or first in a tuple."
            )
        return {
            at: at
            for at, (old, new) in enumerate(zip(olds, values, strict=False))
            if isinstance(old, Tensor)
            and isinstance(new, Tensor)
            and at not in self._host
            and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        }

    def _apart(self, value: Tensor) -> Tensor:
        """A tensor that survives the writes to donated memory."""
        return value.clone() if _torch.storage_id(value) in self._doomed else value

    def _source(self, value: Any) -> tuple[str, int]:
        at = self._position_of.get(id(value))
        is_tensor = issubclass(type(value), Tensor)
        # Passing a leaf through could hand out memory that a later call overwrites.
        if at is not None and (at in self._host or not (is_tensor and self.donated)):
            return "leaf", at
        if is_tensor:
            shared = _torch.storage_id(value) in self._input_memory
            self.outputs.append(value.detach().clone() if shared else value.detach())
            return "output", len(self.outputs) - 1
        if isinstance(value, torch.SymInt):
            self.outputs.append(value)  # type: ignore[arg-type]
            return "output", len(self.outputs) - 1
        if not isinstance(value, int | float | str | bytes | torch.dtype | torch.device):
            raise TraceError(f"it returns a {type(value).__name__}; return tensors in a pytree")
        self._constants.append(value)
        return "constant", len(self._constants) - 1


def _laid_out_like(new: Any, old: Any) -> Any:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)) or new.shape != old.shape:
        return new
    return new if new.stride() == old.stride() else new.clone(memory_format=memory_format(old))


def _type_of(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return Constant(type(value), value)
    form = memory_format(value)
    if not all(type(size) is int for size in value.shape) or not value.is_contiguous(
        memory_format=form
    ):
        return Unsupported("a tensor that must be looked at again")
    return TensorType(value.shape, value.dtype, value.device, form)
