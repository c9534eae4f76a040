"""From a call of a function to a graph with flat inputs and outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import arguments, nodes
from purestep._jit.arguments import Call, Constant, StateLayout, TensorType, Unsupported
from purestep._jit.capture import causes
from purestep._jit.capture.checks import Checks
from purestep._jit.capture.numbers import NumbersAsTensors
from purestep._jit.capture.recording import Recording
from purestep._jit.capture.side_effects import SideEffects
from purestep._jit.capture.signature import ExampleInputs, unfit
from purestep._jit.capture.traceable import TraceableCalls
from purestep._jit.capture.traceable_operators import TraceableOperators
from purestep._jit.capture.transcript import Transcript
from purestep._tracing.context import Section, TraceError
from purestep._values import carried, tree
from purestep._values.carried import Packed
from purestep._values.state import TrainState, with_attributes

Function = Callable[..., Any]
Sizes = Mapping[Any, int]
"""A value for the symbol of each dynamic size."""


_CONSTANTS = (int, float, str, bytes, type, torch.dtype, torch.device)


class DonationError(ValueError):
    """A function does not return anything that could take its first argument's memory."""


@dataclasses.dataclass
class Results:
    """How to build a function's result from a call's leaves and the graph's outputs.

    Each result is named by its place in ``[*leaves, *outputs, *constants]``; a constant, by its
    place from the end. ``stored`` has the structure and the sources of each `SideEffects.stored`,
    and ``attributes`` those of what the state carries.
    """

    layout: StateLayout | None
    state_sources: list[int]
    structure: optree.PyTreeSpec
    sources: list[int]
    constants: list[Any]
    state_is_alone: bool = False
    stored: list[tuple[optree.PyTreeSpec, list[int]]] = dataclasses.field(default_factory=list)
    attributes: tuple[optree.PyTreeSpec, list[int]] | None = None
    has_formulas: bool = False


@dataclasses.dataclass(frozen=True)
class Formula:
    """A constant among the results that the host works out from the call's sizes and numbers."""

    expression: Any
    kind: type


@dataclasses.dataclass
class Trace:
    """A function as a graph, which the passes rewrite in place.

    Attributes:
        module: Takes the call's tensors, then ``captured``, and then ``scalars``.
        fake_mode: Where the graph's tensors without data, and its dynamic sizes, live.
        donated: The positions of the leaves whose memory passes to the result, changed or not.
        checks: What the graph assumes of its data. If anything, its last output has the verdicts.
        captured: The tensors that the function closed over.
        scalars: The formula and the dtype of each input that the host works out from numbers.
        sizes: For the symbol of each dynamic size, the value to tune the kernels for.
        row_counts: The symbols among those that count a batch's live rows.
        assumptions: Tests of the dynamic sizes, which the compiled kernels rely on.
        can_be_cut: Whether it is known which of the graph's values share memory.
        is_scheduled: Whether its collectives must start and end exactly where they stand.
    """

    module: fx.GraphModule
    fake_mode: _torch.FakeMode
    recording: Recording
    results: Results
    donated: list[int]
    checks: Checks
    captured: list[Tensor] = dataclasses.field(default_factory=list)
    scalars: list[tuple[Any, torch.dtype]] = dataclasses.field(default_factory=list)
    sizes: dict[Any, int] = dataclasses.field(default_factory=dict)
    row_counts: set[Any] = dataclasses.field(default_factory=set)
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


def trace(
    function: Function, call: Call, given: ExampleInputs, recording: Recording, donate: bool
) -> Trace:
    """Runs a function once, on the example inputs that are ``given``, and records its graph."""
    _refuse_what_no_graph_takes(call)
    collected: list[_Collector] = []
    checks = Checks()
    transcript = recording.transcript
    tensor_count = len(given.tensors)

    def flat_function(*values: Any) -> list[Tensor]:
        inputs = dict(zip(given.tensors, values[:tensor_count], strict=True))
        numbers = dict(zip(given.numbers, values[tensor_count:], strict=True))
        example_inputs = inputs | numbers | given.unread
        leaves = [example_inputs.get(at, leaf) for at, leaf in enumerate(call.leaves)]
        args, kwargs = call.arguments(leaves)
        names = call.names()
        for at, tensor in inputs.items():
            transcript.name(tensor, names[at])

        def run() -> Any:
            recording.watch_function(function)
            with contextlib.ExitStack() as modes:
                modes.enter_context(causes.naming_the_call())
                modes.enter_context(TraceableCalls(recording, checks))
                modes.enter_context(TraceableOperators(checks))
                if numbers:
                    symbols = [s for x in numbers.values() for s in _torch.symbols_of(x)]
                    modes.enter_context(NumbersAsTensors(symbols))
                modes.enter_context(transcript)
                return function(*args, **kwargs)

        def finish(result: Any) -> _Collector:
            written = [at for at, tensor in inputs.items() if recording.is_written(tensor)]
            if written:
                name = names[written[0]]
                raise TraceError(f"it changes {name} in place, so it is not pure; clone it first")
            stored = [effect.new for effect in recording.side_effects.stored]
            _transcribe(transcript, (result, stored), call, names, given.unread)
            first = args[0] if args else None
            collector = _Collector(leaves, first, result, call, donate)
            collector.add_stored(recording.side_effects)
            collector.write_back(checks.verdicts())
            return collector

        collected.append(recording.run(run, finish, inputs))
        return collected[0].outputs

    # TorchScript's own fused kernels would bypass the trace.
    with _torch.quiet_fake_errors(), torch.jit.optimized_execution(False):
        try:
            module = given.fake_mode.trace(
                flat_function, [*given.tensors.values(), *given.numbers.values()]
            )
        finally:
            recording.frozen.take_effects()  # the tracer has taken its own patches away by now
    _drop_number_inputs(module.graph, tensor_count)
    _mark_sections(module.graph, recording.sections)
    if checks.causes and any(map(_torch.collective_of, module.graph.nodes)):
        raise TraceError(
            f"its graph would need to run eagerly when {checks.causes[0].partition(';')[0]}, and "
            "one rank cannot do so alone; leave the step uncompiled"
        )
    (found,) = collected
    return Trace(module, given.fake_mode, recording, found.results, found.donated, checks)


def _drop_number_inputs(graph: fx.Graph, tensor_count: int) -> None:
    """Like a size, a number is worked out from its formula wherever it is needed."""
    for node in graph.find_nodes(op="placeholder")[tensor_count:]:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            formula = graph.call_function(operator.pos, (0,))  # only its value is ever read
        formula.meta["val"] = node.meta["val"]
        nodes.replace(node, formula)


def _mark_sections(graph: fx.Graph, begins_after: Mapping[fx.Node, Section]) -> None:
    section = Section.FORWARD
    for node in graph.nodes:
        node.meta["section"] = section
        section = begins_after.get(node, section)
        node.meta.pop("tensor_meta", None)  # only repeats what the node's value says


def _refuse_what_no_graph_takes(call: Call) -> None:
    """An object among the other arguments is hidden, and does no harm unless it is read."""
    kinds = dict(enumerate(call.types))
    refused = [at for at, kind in kinds.items() if type(kind) is Unsupported]
    if call.outline is not None and not call.outline.counts_alike(call.given):
        refused += [len(call.own) + at for at in call.outline.unread]
    if refused:
        at = refused[0]
        raise TraceError(unfit(call.names()[at], call.leaves[at]))


def _transcribe(
    transcript: Transcript, results: Any, call: Call, names: list[str], unread: Mapping[int, Any]
) -> None:
    """Ends a transcript with the results. An unread part is spelled out as the leaves in it."""
    positions = {id(stand_in): at for at, stand_in in unread.items()}
    words = []
    for leaf in tree.flatten_with_attributes(results)[0]:
        at = positions.get(id(leaf))
        if at is None:
            words.append(transcript.described(leaf))
            continue
        leaves, structure = tree.flatten_with_attributes(call.leaves[at])
        for inner, path in zip(leaves, structure.paths(), strict=True):
            name = "/".join(map(str, [names[at], *path]))
            words.append(name if isinstance(inner, Tensor) else transcript.described(inner))
    parts = tree.flatten(results, lambda part: type(part) is Packed)[0]
    words += [repr(part.form) for part in parts if type(part) is Packed]
    transcript.add(" ".join(words), is_last=True)


def _split_state(result: Any) -> tuple[TrainState | None, Any]:
    """The state that a result begins with, if it does, and the rest."""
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
    ) -> None:
        self._leaves = leaves
        self._first_output = len(leaves)
        self._input_memory = {_torch.storage_id(x) for x in leaves if isinstance(x, Tensor)}
        self._position_of = {id(leaf): at for at, leaf in enumerate(leaves)}
        # Never donated: the host's counters, and weights whose memory may be the module's.
        self._spared = call.frozen_positions() | call.carried_positions()
        if call.layout:
            self._spared.update(call.layout.host)
        self.outputs: list[Tensor] = []
        self._constants: list[Any] = []

        state, rest = _split_state(result)
        is_alone = state is result
        attributes = carried.NONE
        if state is not None:  # they are no part of the memory that passes from call to call
            attributes = carried.attributes_of(state.buffers)
            state = with_attributes(state, carried.NONE)
            result = state if is_alone else (state, *rest)
        if type(first) is TrainState:
            first = with_attributes(first, carried.NONE)

        own, own_structure = tree.flatten_with_attributes(state)
        others, structure = tree.flatten_with_attributes(rest)
        values = own + others
        if own and call.layout and own_structure.paths() == call.layout.structure.paths():
            # A leaf that changed its strides would make the next call look like a new one.
            values[: len(own)] = map(_laid_out_like, own, leaves)

        self.donated = self._donatable(first, result, values) if donate else []
        self._changed = {at: values[at] for at in self.donated if values[at] is not leaves[at]}
        # The memory that the writes to donated leaves will overwrite.
        self._doomed = {_torch.storage_id(leaves[at]) for at in self._changed}

        reused = set(self.donated)
        places = [at if at in reused else self._place(value) for at, value in enumerate(values)]
        types = tuple(map(_type_of, values[: len(own)]))
        layout = None if state is None else arguments.state_layout(own_structure, types)
        of_state = places[: len(own)]
        rest = places[len(own) :]
        self.results = Results(layout, of_state, structure, rest, self._constants, is_alone)
        if attributes:
            values, structure = tree.flatten_with_attributes(attributes)
            self.results.attributes = structure, list(map(self._place, values))

    def add_stored(self, effects: SideEffects) -> None:
        for effect in effects.stored:
            values, structure = tree.flatten_with_attributes(effect.new)
            tensors = [value for value in values if issubclass(type(value), Tensor)]
            # One from outside the trace was there before, and may be another at the next call.
            if any(_torch.traced_node(tensor) is None for tensor in tensors):
                raise effects.refusal()
            try:
                self.results.stored.append((structure, list(map(self._place, values))))
            except TraceError:
                raise effects.refusal() from None
        self.results.has_formulas = Formula in map(type, self._constants)

    def write_back(self, verdicts: Tensor | None) -> None:
        """Overwrites the donated leaves. It comes last, when no result needs their old values."""
        leaves = self._leaves
        changed = self._changed
        if verdicts is not None:  # after a failed check, the eager step needs the old values
            self.outputs.append(verdicts)
            passed = verdicts.all()
            for at, value in changed.items():
                changed[at] = torch.where(passed.to(leaves[at].device), value, leaves[at])
        # All are set apart before any is written, as one may be a view of another's old memory.
        apart = {at: self._apart(value) for at, value in changed.items()}
        for at, value in apart.items():
            leaves[at].copy_(value.detach() if value.requires_grad else value)

    def _donatable(self, first: Any, result: Any, values: list[Any]) -> list[int]:
        """The places at which the result can take the first argument's memory."""
        olds = tree.flatten_with_attributes(first)[0]
        candidates = (result, result[0]) if type(result) is tuple and result else (result,)
        # A state's notes may change, so it is compared without them.
        flatten = tree.flatten if type(first) is TrainState else tree.flatten_with_attributes
        structure = flatten(first)[1]
        structures = [flatten(part)[1] for part in candidates]
        if not olds or structure not in structures:
            raise DonationError(
                "donate=True reuses the first argument's memory for the result, so the function "
                "must return a value of the same structure, alone or first in a tuple."
            )
        pairs = enumerate(zip(olds, values, strict=False))
        return [at for at, (old, new) in pairs if at not in self._spared and _fits(new, old)]

    def _apart(self, value: Tensor) -> Tensor:
        """A tensor that survives the writes to donated memory."""
        if _torch.storage_id(value) not in self._doomed:
            return value
        return value.clone()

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
            self.outputs.append(value)
            return self._first_output + len(self.outputs) - 1
        if type(value) in (torch.SymInt, torch.SymFloat):
            value = Formula(_torch.formula(value), int if type(value) is torch.SymInt else float)
        elif not issubclass(type(value), _CONSTANTS):
            raise TraceError(f"it returns a {type(value).__name__}; return tensors in a pytree")
        self._constants.insert(0, value)
        return -len(self._constants)


def _fits(new: Any, old: Any) -> bool:
    are_tensors = isinstance(new, Tensor) and isinstance(old, Tensor)
    return are_tensors and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _laid_out_like(new: Any, old: Any) -> Any:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)) or new.shape != old.shape:
        return new
    if new.stride() == old.stride():
        return new
    return new.clone(memory_format=arguments.memory_format(old))


def _type_of(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return Constant(type(value), value)
    repeated = arguments.repeated_type(value)
    if repeated:
        return repeated
    layout = arguments.memory_format(value)
    is_fixed = all(type(size) is int for size in value.shape)
    if not (is_fixed and value.is_contiguous(memory_format=layout)):
        return Unsupported("a tensor that must be looked at again")
    return TensorType(value.shape, value.dtype, value.device, layout)
