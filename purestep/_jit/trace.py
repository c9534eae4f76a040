"""From a call of a function to a graph with flat inputs and outputs."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import arguments, causes
from purestep._jit.arguments import Call, Constant, StateLayout, TensorType, Unsupported
from purestep._jit.checks import Checks
from purestep._jit.recording import Recording
from purestep._jit.traceable import TraceableCalls
from purestep._jit.traceable_operators import TraceableOperators
from purestep._tracing.context import Section, TraceError
from purestep._values import tree
from purestep._values.state import TrainState

Function = Callable[..., Any]
Sizes = Mapping[Any, int]
"""A value for the symbol of each free size."""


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

    Each result is named by its place in ``[*leaves, *outputs, *constants]``; a constant, by its
    place from the end.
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
        checks: What the graph assumes of its data. If anything, its last output has the verdicts.
        captured: The tensors that the function closed over.
        sizes: For the symbol of each free size, the value to tune the kernels for.
        assumptions: Tests of the free sizes, which the compiled kernels rely on.
        can_be_cut: Whether it is known which of the graph's values share memory.
        is_scheduled: Whether its collectives must start and end exactly where they stand.
    """

    module: fx.GraphModule
    world: _torch.FakeWorld
    recording: Recording
    results: Results
    donated: list[int]
    checks: Checks
    captured: list[Tensor] = dataclasses.field(default_factory=list)
    sizes: dict[Any, int] = dataclasses.field(default_factory=dict)
    assumptions: list[Callable[[Sizes], bool]] = dataclasses.field(default_factory=list)
    can_be_cut: bool = True
    is_scheduled: bool = False

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def inputs(self) -> list[fx.Node]:
        return self.graph.find_nodes(op="placeholder")

    @property
    def is_lean(self) -> bool:
        """Whether memory is worth a little time. A model is cut over a mesh for lack of it."""
        return self.recording.lockstep is not None


class StandIns(NamedTuple):
    """What a trace passes in the place of some of a call's leaves, by position."""

    world: _torch.FakeWorld
    tensors: dict[int, Tensor]
    strings: dict[int, UnreadText]


def stand_ins(patterns: Sequence[Any], sizes: list[int], symbolic: bool, unread: bool) -> StandIns:
    """A tensor without data for each pattern. The free sizes take ``sizes``, in order."""
    world = _torch.FakeWorld(guard_addresses=True)
    given = StandIns(world, {}, {})
    free = iter(list(map(world.symbol, sizes)) if symbolic else sizes)
    for at, kind in enumerate(patterns):
        if type(kind) is TensorType:
            shape = [next(free) if isinstance(size, str) else size for size in kind.shape]
            with world.mode:
                given.tensors[at] = _empty(shape, kind)
        elif unread and arguments.is_string(kind):
            given.strings[at] = UnreadText()
    return given


def _empty(shape: list[Any], kind: TensorType) -> Tensor:
    if kind.is_repeated:
        return _empty(shape[1:], kind._replace(is_repeated=False)).expand(shape).detach()
    return torch.empty(
        shape, dtype=kind.dtype, device=kind.device, memory_format=kind.memory_format
    )


def trace(
    function: Function, call: Call, given: StandIns, recording: Recording, donate: bool
) -> Trace:
    for name, kind in zip(call.names(), call.types, strict=True):
        if type(kind) is Unsupported:
            advice = "pass tensors in dicts, tuples, lists or dataclasses"
            raise TraceError(f"{name} is {kind}; {advice}")
    collected: list[_Collector] = []
    checks = Checks()

    def flat_function(*tensors: Tensor) -> list[Tensor]:
        inputs = dict(zip(given.tensors, tensors, strict=True))
        leaves = [inputs.get(at, given.strings.get(at, x)) for at, x in enumerate(call.leaves)]
        args, kwargs = call.rebuild(leaves)

        def run() -> None:
            recording.watch_function(function)
            with causes.naming_the_call(), TraceableCalls(), TraceableOperators(checks):
                result = function(*args, **kwargs)
            if written := [at for at, tensor in inputs.items() if recording.is_written(tensor)]:
                name = call.names()[written[0]]
                raise TraceError(f"it changes {name} in place, so it is not pure; clone it first")
            first = args[0] if args else None
            collected.append(_Collector(leaves, first, result, call, donate, checks.verdicts()))

        recording.run(run, inputs)
        return collected[0].outputs

    # TorchScript's own fused kernels would bypass the trace.
    with _torch.quiet_fake_errors(), torch.jit.optimized_execution(False):
        module = given.world.trace(flat_function, list(given.tensors.values()))
    section = Section.FORWARD
    for node in module.graph.nodes:
        node.meta["section"], section = section, recording.sections.get(node, section)
        node.meta.pop("tensor_meta", None)  # only repeats the value's form
    if checks.causes and any(map(_torch.exchange_of, module.graph.nodes)):
        raise TraceError(
            f"its graph would need to run eagerly when {checks.causes[0].partition(';')[0]}, and "
            "one rank cannot do so alone; leave the step uncompiled"
        )
    (found,) = collected
    return Trace(module, given.world, recording, found.results, found.donated, checks)


def _split_state(result: Any) -> tuple[TrainState | None, Any]:
    if type(result) is TrainState:
        return result, None
    if type(result) is tuple and result and type(result[0]) is TrainState:
        return result[0], result[1:]
    return None, result


class _Collector:
    """Runs at the end of a trace: sorts the result's leaves, and writes the donated ones back."""

    def __init__(
        self,
        leaves: list[Any],
        first: Any,
        result: Any,
        call: Call,
        donate: bool,
        verdicts: Tensor | None,
    ) -> None:
        self._first_output = len(leaves)
        self._input_memory = {_torch.storage_id(x) for x in leaves if isinstance(x, Tensor)}
        self._position_of = {id(leaf): at for at, leaf in enumerate(leaves)}
        # Never donated: the host's counters, and weights whose memory may be the module's.
        self._spared = {*(call.layout.host if call.layout else ()), *call.frozen_positions()}
        self.outputs: list[Tensor] = []
        self._constants: list[Any] = []
        state, rest = _split_state(result)
        own, own_structure = tree.flatten_with_attributes(state)
        others, structure = tree.flatten_with_attributes(rest)
        values = own + others
        if own and call.layout and own_structure == call.layout.structure:
            # A leaf that changed its strides would make the next call look like a new one.
            values[: len(own)] = map(_laid_out_like, own, leaves)
        self.donated = self._donatable(first, result, values) if donate else []
        changed = [at for at in self.donated if values[at] is not leaves[at]]
        self._doomed = {_torch.storage_id(leaves[at]) for at in changed}

        reused = set(self.donated)
        places = [at if at in reused else self._place(value) for at, value in enumerate(values)]
        if verdicts is not None:  # after a failed check, the eager step needs the old values
            self.outputs.append(verdicts)
            passed = verdicts.all()
            for at in changed:
                values[at] = torch.where(passed.to(leaves[at].device), values[at], leaves[at])
        # All are set apart before any is written, as one may be a view of another's old memory.
        for at, value in {at: self._apart(values[at]) for at in changed}.items():
            leaves[at].copy_(value.detach() if value.requires_grad else value)

        types = tuple(map(_type_of, values[: len(own)]))
        layout = None if state is None else arguments.state_layout(own_structure, types)
        of_state, rest = places[: len(own)], places[len(own) :]
        self.results = Results(layout, of_state, structure, rest, self._constants, state is result)

    def _donatable(self, first: Any, result: Any, values: list[Any]) -> list[int]:
        """The places at which the result can take the first argument's memory."""
        olds, structure = tree.flatten_with_attributes(first)
        candidates = (result, result[0]) if type(result) is tuple and result else (result,)
        structures = [tree.flatten_with_attributes(part)[1] for part in candidates]
        if not olds or structure not in structures:
            raise DonationError(
                "donate=True reuses the first argument's memory for the result, so the function "
                "must return a value of the same structure, alone or first in a tuple."
            )
        pairs = enumerate(zip(olds, values, strict=False))
        return [at for at, (old, new) in pairs if at not in self._spared and _fits(new, old)]

    def _apart(self, value: Tensor) -> Tensor:
        """A tensor that survives the writes to donated memory."""
        return value.clone() if _torch.storage_id(value) in self._doomed else value

    def _place(self, value: Any) -> int:
        """Where `Results` finds a value, which becomes an output or a constant if it must."""
        at = self._position_of.get(id(value))
        is_tensor = issubclass(type(value), Tensor)
        # Passing a leaf through could hand out memory that a later call overwrites.
        if at is not None and (at in self._spared or not (is_tensor and self.donated)):
            return at
        if is_tensor:
            shared = _torch.storage_id(value) in self._input_memory
            value = value.detach().clone() if shared else value.detach()
        if is_tensor or isinstance(value, torch.SymInt):
            self.outputs.append(value)
            return self._first_output + len(self.outputs) - 1
        if not isinstance(value, int | float | str | bytes | torch.dtype | torch.device):
            raise TraceError(f"it returns a {type(value).__name__}; return tensors in a pytree")
        self._constants.insert(0, value)
        return -len(self._constants)


def _fits(new: Any, old: Any) -> bool:
    are_tensors = isinstance(new, Tensor) and isinstance(old, Tensor)
    return are_tensors and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _laid_out_like(new: Any, old: Any) -> Any:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)) or new.shape != old.shape:
        return new
    form = arguments.memory_format(old)
    return new if new.stride() == old.stride() else new.clone(memory_format=form)


def _type_of(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return Constant(type(value), value)
    if repeated := arguments.repeated_type(value):
        return repeated
    form, is_fixed = arguments.memory_format(value), all(type(size) is int for size in value.shape)
    if not (is_fixed and value.is_contiguous(memory_format=form)):
        return Unsupported("a tensor that must be looked at again")
    return TensorType(value.shape, value.dtype, value.device, form)
