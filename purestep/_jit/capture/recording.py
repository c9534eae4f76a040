"""Recording a pure function as one graph of ATen operators."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx, nn

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.arguments import Call, tensor_positions
from purestep._jit.capture import schedules
from purestep._jit.capture.side_effects import SideEffects
from purestep._jit.capture.transcript import Transcript
from purestep._tracing.context import (
    Collective,
    DrawsFromIterator,
    Section,
    TraceError,
    Tracer,
    tracing,
)
from purestep._tracing.following import Follower
from purestep._tracing.keyed_random import KeyedRandom
from purestep._tracing.watching import Watcher
from purestep._values import checks
from purestep._values.placement import Axis
from purestep._values.randomness import derive_key, host_generator_states
from purestep._values.selection import as_array

aten = torch.ops.aten
T = TypeVar("T")
U = TypeVar("U")
Formulas = Mapping[Any, Callable[..., Any]]
_REPEATS = "a graph would repeat one draw for ever"


class HostValue:
    """A value that follows from a few of a call's leaves, so that the host can work it out first.

    ``sources`` has the positions of those leaves, and ``writes`` counts the writes to each storage.
    """

    def __init__(self, node: fx.Node, sources: dict[Any, int], writes: Mapping[int, int]) -> None:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        self.positions: list[int] = []
        ancestors = nodes.ancestors(node)
        own_writes = collections.Counter(
            _torch.storage_id(nodes.value(x)) for one in ancestors for x in nodes.writes(one)
        )

        def can_be_repeated(source: fx.Node) -> bool:
            value = nodes.value(source)
            if source.op != "call_function" or not isinstance(value, Tensor):
                return False
            memory = _torch.storage_id(value)
            has_only_own_writes = writes.get(memory, 0) == own_writes[memory]
            is_random = nodes.has_tag(source, torch.Tag.nondeterministic_seeded)
            return has_only_own_writes and not is_random

        for source in ancestors:
            if source in sources:
                self.positions.append(sources[source])
                copies[source] = graph.placeholder(source.name)
            elif can_be_repeated(source):
                copies[source] = graph.node_copy(source, copies.__getitem__)
            else:
                raise LookupError(source)
        self.is_on_host = all(nodes.value(source).is_cpu for source in ancestors)
        graph.output(copies[node])
        self.module = fx.GraphModule({}, graph)
        self._run = self.module.forward

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        return self._run(*[inputs[position] for position in self.positions]).item()


class Decision(NamedTuple):
    """A branch that the trace took on the host."""

    test: HostValue
    outcome: bool


def _with_fakes(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An operator's arguments, with the fake tensor for each of the model's own objects."""
    changes_shape = torch.Tag.inplace_view in getattr(op, "tags", ())
    if changes_shape and args and id(args[0]) in _torch.FAKE_UNDER:
        raise TraceError(f"it changes the shape of a parameter or a buffer{_users_line()}")

    def traced(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(traced, value))
        return _torch.traced_as(value)

    return traced(args), {key: traced(value) for key, value in kwargs.items()}


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Recording.run.__code__:
        if not checks.is_library_frame(frame):
            return f" at {frame.f_code.co_filename}:{frame.f_lineno}"
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            return f" in {type(frame.f_locals['self']).__name__}"
        frame = frame.f_back
    return ""


class Recording(_torch.DispatchMode, Tracer):
    """Sees each operator of one trace, and collects what the graph alone does not say.

    Attributes:
        decisions: Branches on the host's counters and on small buffers. The graph holds only if
            they go the same way.
        frozen: Python values that the graph has frozen.
        buffers: Where the modules that the function can reach keep their own buffers.
        keys: What to seed the generators with, if the graph still draws from them.
        changes: Tests of a call's leaves, by their names. Each gives a guard failure or None.
        notes: What each call tells the step's own code: a callback, and the count to give it.
        side_effects: What the traced code changed in Python values around it.
        sections: The section that begins after each of some nodes.
        recomputes: Whether the backward pass ran part of the forward pass again, to save memory.
        collectives: The starts of the collectives that may be moved.
        lockstep: The ranks whose graphs must all make the same collectives, if there are such.
    """

    supports_higher_order_operators = makes_graph = looks_inside = True

    def __init__(
        self, call: Call, formulas: Formulas, transcript: Transcript, is_repeat: bool
    ) -> None:
        """``formulas`` are recorded in the place of some operators."""
        super().__init__()
        self._is_repeat = is_repeat
        self._host = call.state_positions()[1]
        self._formulas = formulas
        self._real_inputs: Sequence[Any] = call.leaves
        self._tensor_positions = tensor_positions(call.types)
        self.transcript = transcript
        self._flag_positions = call.flag_positions()
        names = call.names()
        # An integer buffer may be a place in a memory bank. BatchNorm's count is none.
        self.may_have_pointers = any(
            not call.leaves[at].is_floating_point() and not names[at].endswith("_batches_tracked")
            for at in self._flag_positions
        )

        self._counters: dict[Any, int] = {}
        self._flags: dict[Any, int] = {}
        self._writes: collections.Counter[int] = collections.Counter()
        self._constants: dict[int, Tensor] = {}
        self._written: dict[int, Tensor] = {}  # holds each storage, so that its id stays its own
        self._clones: dict[int, tuple[Tensor, int, Any]] = {}

        self._watcher = Watcher()
        self.follower = Follower(self._watcher)
        self.frozen = self._watcher.guards

        self.buffers: list[Any] = []
        self.refusal: Exception | None = None
        self.decisions: list[Decision] = []
        self.keys: list[HostValue] = []
        self.changes: list[Callable[[Any, Any], str | None]] = []
        self.side_effects = SideEffects()
        self.sections: dict[fx.Node, Section] = {}
        self.recomputes = False
        self.notes: list[tuple[Callable[[int], None], Callable[[Any], int]]] = []
        self.collectives: dict[Any, tuple[Collective, Hashable]] = {}
        self.lockstep: Axis | None = None

    def run(
        self, function: Callable[[], T], finish: Callable[[T], U], inputs: Mapping[int, Tensor]
    ) -> U:
        """Records the traced code, and then what ``finish`` does with its result."""
        self._counters = {_torch.traced_node(inputs[at]): at for at in self._host}
        self._flags = {_torch.traced_node(inputs[at]): at for at in self._flag_positions}
        generators = host_generator_states()
        for leaf in filter(callable, self._real_inputs):
            self.watch_function(leaf)
        try:
            # A GPU's backward pass would run on a thread of its own, which is not followed.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, self, tracing(self), self.follower:
                result = function()
        except Exception as error:
            self.refusal = self.refusal or error
        finally:
            effects, moved = self.frozen.take_effects()
            self.side_effects = SideEffects(effects, self._watcher.memoized)
            self.buffers = list(map(_torch.own_buffers, self._watcher.modules()))
            self._watcher.close()
            self._real_inputs = ()

        if moved:
            raise DrawsFromIterator(f"it draws from {moved[0]}, and {_REPEATS}")
        if self.refusal is not None:  # the code may have caught it, or raised another for it
            raise self.refusal
        # A repeat may meet a loader's thread that draws. Its own draws would show in its graph.
        after = generators if self._is_repeat else host_generator_states()
        for name, old, new in zip(("Python", "NumPy"), generators, after, strict=True):
            if old != new:
                problem = f"it draws from {name}'s random generator, and {_REPEATS}"
                raise TraceError(f"{problem}; use torch.rand and its kin")
        with self:
            return finish(result)

    def forget_the_trace(self) -> None:
        """Lets go of what only the search for a graph needed."""
        self.transcript = Transcript()
        self.side_effects = SideEffects()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_following = self.follower.pause()  # nearly all of a trace's time is spent below
        try:
            kwargs = kwargs or {}
            if _torch.FAKE_UNDER:
                args, kwargs = _with_fakes(op, args, kwargs)
            return self._record(op, args, kwargs)
        finally:
            if was_following:
                self.follower.resume()

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(op, "tags"):  # torch.cond and its kin, whose functions Dynamo has read
            self._watcher.on_blindness()
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags and not _torch.is_traced_constant(args[0]):
            return self._decide(op, args[0])
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise DrawsFromIterator(f"it draws from a torch.Generator of its own{_users_line()}")

        for tensor in _torch.written_arguments(op, args, kwargs):
            if not _torch.is_fake(tensor):
                raise TraceError(
                    f"it changes a tensor that is not in its arguments{_users_line()}, so it is "
                    "not pure; register the tensor as a buffer, or return it"
                )
            self._written[_torch.storage_id(tensor)] = tensor
            self._writes[_torch.storage_id(tensor)] += 1

        self.recomputes |= torch.is_grad_enabled() and _torch.in_backward_pass()
        result = NotImplemented
        if op in self._formulas:
            result = self._formulas[op](*args, **kwargs)
        if result is NotImplemented:
            result = op(*args, **kwargs)
        if torch.Tag.dynamic_output_shape in op.tags and _torch.has_unknown_size(result):
            raise TraceError(
                f"the shape that {op.overloadpacket.__name__} gives{_users_line()} depends on the "
                "data; mask with torch.where instead"
            )
        return result

    def _host_value(self, tensor: Tensor) -> HostValue | None:
        """None if the tensor depends on more than the host's counters."""
        value = self._worked_out(_torch.traced_node(tensor), self._counters)
        if value is not None and value.is_on_host:
            return value
        return None

    def _worked_out(self, node: fx.Node | None, sources: dict[Any, int]) -> HostValue | None:
        if node is None:
            return None
        try:
            return HostValue(node, sources, self._writes)
        except LookupError:
            return None

    def from_small_buffers(self, tensor: Tensor) -> HostValue | None:
        """None unless the tensor depends on such a buffer, and otherwise only on the counters."""
        value = self._worked_out(_torch.traced_node(tensor), self._counters | self._flags)
        is_of_buffers = value is not None and not self._flag_positions.isdisjoint(value.positions)
        return value if is_of_buffers else None

    def constant(self, tensor: Tensor) -> Tensor | None:
        """The real tensor behind a copy of one that the model holds, until that is written."""
        real = self._constants.get(id(_torch.traced_as(tensor)))
        if real is None or self.is_written(tensor):
            return None
        return real

    def _decide(self, op: Any, tensor: Tensor) -> bool:
        """Takes the branch that the real call would, and notes it as a guard."""
        is_branch = op is aten._local_scalar_dense.default and tensor.dtype is torch.bool
        test = None
        if is_branch:
            test = self._host_value(tensor) or self.from_small_buffers(tensor)
        if test is None:
            raise TraceError(
                f"it reads a tensor's value on the host{_users_line()}, as `if`, float() and "
                ".item() do; use tensor operations such as torch.where"
            )
        with _torch.without_modes():
            self.decisions.append(Decision(test, test(self._real_inputs)))
        return self.decisions[-1].outcome

    def is_written(self, tensor: Tensor) -> bool:
        return _torch.storage_id(tensor) in self._written

    def idle_copies(self) -> set[fx.Node]:
        """The nodes of the copies from `clone` that nothing wrote to."""
        return {node for _, storage, node in self._clones.values() if storage not in self._written}

    def refuse(self, error: TraceError) -> None:
        self.refusal = self.refusal or error

    def begin(self, section: Section) -> None:
        self.sections[_torch.last_traced_node()] = section

    def note_collective(self, started: Tensor, kind: Collective, label: Hashable) -> None:
        self.collectives[_torch.traced_node(started)] = kind, label

    def in_lockstep(self, ranks: Axis) -> None:
        self.lockstep = ranks

    def watch_modules(self, modules: Mapping[str, nn.Module]) -> None:
        self._watcher.add_model("model", modules)

    def note_undone(self, containers: Iterable[object]) -> None:
        self.frozen.look_again(set(map(id, containers)))

    def bookkeeping(self) -> contextlib.AbstractContextManager[object]:
        return self.transcript.paused()

    def watch_function(self, function: Callable[..., object]) -> None:
        self._watcher.add("self", function)

    def scheduled(self, schedule: Callable[[Tensor], Any], count: Tensor) -> Any:
        """A schedule is traced if it can be, and is otherwise one operator that calls it."""
        self.watch_function(schedule)
        earlier = self.refusal
        trial = schedules.tried(schedule, count.dtype)
        try:
            if not trial.looks_up:
                return schedule(count)
        except (TraceError, TypeError) as error:  # it needs the count's value
            if trial.draws or type(error) not in (TraceError, TypeError):
                raise
        self.refusal = earlier
        return schedules.as_operator(schedule, count)

    def peek(self, tensor: Tensor) -> Any:
        tensors = [self._real_inputs[at] for at in self._tensor_positions]
        with self.transcript.paused():  # it sees more in a trace with fixed sizes
            return peek(tensor, tensors, self._written)

    def on_each_call(self, note: Callable[[int], None], count: Tensor) -> None:
        value = self._host_value(count)
        if value is not None:
            self.notes.append((note, value))

    def watch_calls(self, change: Callable[[Any, Any], str | None]) -> None:
        self.changes.append(change)

    def clone(self, tensor: Tensor) -> Tensor:
        copy = self.transcript.copied(tensor)
        plain = _torch.unwrap_func_tensor(copy)
        self._clones[id(plain)] = (plain, _torch.storage_id(plain), _torch.traced_node(plain))
        if not _torch.is_fake(_torch.unwrap_func_tensor(tensor)):
            with _torch.outside_the_trace():
                self._constants[id(copy)] = tensor.detach()
        elif self.constant(tensor) is not None:  # a copy of such a copy
            self._constants[id(copy)] = self._constants[id(_torch.traced_as(tensor))]
        return copy

    def was_read(self, copy: Tensor) -> bool:
        return bool(self._clones[id(_torch.unwrap_func_tensor(copy))][2].users)

    def was_written(self, copy: Tensor) -> bool:
        plain = _torch.unwrap_func_tensor(_torch.traced_as(copy))
        if id(plain) not in self._clones:  # its .data was set
            return True
        storage = self._clones[id(plain)][1]
        if _torch.storage_id(plain) != storage:
            raise TraceError("it assigns to a parameter's .data, which no trace sees; use .copy_()")
        return storage in self._written

    @contextlib.contextmanager
    def randomness(self, seed: Tensor, count: Tensor, stream: str, device: Any) -> Iterator[None]:
        key = _torch.unwrap_func_tensor(derive_key(seed, count, stream))
        with KeyedRandom(key) as mode:
            yield
        if mode.needs_generator:
            seeding = self._host_value(key)
            if seeding is None:
                raise TraceError("its random numbers need a seed that only the device has")
            self.keys.append(seeding)


_MOST_OPERATORS = 60  # enough to prepare labels, and too few for a model


def peek(tensor: Tensor, given: Sequence[Tensor], written: Any) -> Any:
    """As a NumPy array. None unless a few plain operators make it from the ``given`` ones."""
    plain = _torch.unwrap_func_tensor(tensor)
    if plain.is_meta or plain.ndim != tensor.ndim:  # under vmap, it has the members' axis too
        return None
    last = _torch.traced_node(plain)
    if last is None:
        return None
    inputs = last.graph.find_nodes(op="placeholder")
    work: list[fx.Node] = []
    values: dict[fx.Node, Any] = dict(zip(inputs, given, strict=False))

    def value_of(node: fx.Node) -> Any:
        traced = nodes.value(node)
        if isinstance(traced, Tensor) and _torch.storage_id(traced) in written:
            raise LookupError(node)
        if node not in values:
            work.append(node)
            is_plain = getattr(node.target, "namespace", "aten") == "aten"
            is_plain &= not nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
            if len(work) > _MOST_OPERATORS or not (callable(node.target) and is_plain):
                raise LookupError(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            values[node] = node.target(*args, **kwargs)
        return values[node]

    try:
        with _torch.unobserved():
            return as_array(value_of(last).cpu())
    except LookupError:
        return None
