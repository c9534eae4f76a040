"""`jit`: a pure function, traced and compiled whole."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch

from purestep import _torch
from purestep._jit import donation, interrupts, notice
from purestep._jit.arguments import Call, is_string
from purestep._jit.checks import FailedCheck
from purestep._jit.compiler import Compiler
from purestep._jit.program import Options, Program, Subject, cause_of, free_sizes
from purestep._jit.retrace import Pace
from purestep._jit.trace import Function
from purestep._module.gathering import placement_of
from purestep._module.lock import LOCK, leaves_no_trace
from purestep._tracing.context import TraceError, tracer
from purestep._values import tree
from purestep._values.checks import WarnOnce, real_number, warn
from purestep._values.randomness import generator_states, set_generator_states
from purestep._values.state import TrainState

log = logging.getLogger("purestep")
_MOST_REMEMBERED_SHAPES = 4096
_MANY_FAILURES = 3
_MANY_ADAPTATIONS = 4
_STALE = (
    "no longer gives the graph that was compiled, so some calls ran with an old value. It reads "
    "something that ps.jit cannot watch, such as a file, the clock or a variable of torch. Keep "
    "that value in a Python variable or in a tensor."
)


class Jitted:
    """A compiled function. ``compilations`` counts the graphs that it has compiled."""

    def __init__(
        self, function: Function, options: Options, strict: bool, compiler: Compiler | None = None
    ) -> None:
        self.__wrapped__ = function
        self.__name__ = getattr(function, "__name__", type(function).__name__.lower())
        self.compilations = 0
        self.donates = options.donate
        self._options, self._strict = options, strict
        self._by_pattern: dict[Hashable, list[Program]] = {}
        self._by_types: dict[Hashable, list[Program]] = {}
        self._recent: tuple[Hashable, list[Program]] = None, []
        self._latest: Program | None = None
        self._warn_once = WarnOnce()
        self._pace = Pace()
        compiler = compiler or Compiler(options.backend, options.memory_budget)
        say = functools.cache(functools.partial(log.warning, "purestep: %s %s.", self.__name__))
        self._subject = Subject(function, options, compiler, say)

    @_torch.outside_dynamo
    @leaves_no_trace
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever traces or transforms the caller sees through this.
        if tracer().looks_inside or _torch.under_func_transform():
            tracer().watch_function(self.__wrapped__)
            return self.__wrapped__(*args, **kwargs)
        call = Call(args, kwargs)
        if call.exposed and call.wants_gradients():
            self._fall_back(TraceError("autograd is following its inputs; use torch.func.grad"))
            return self.__wrapped__(*args, **kwargs)
        key, (recent, programs) = (call.key, call.rest_types), self._recent
        if key != recent:  # comparing takes less time than hashing
            self._recent = key, (programs := self._by_types.get(key, []))
        for program in programs:
            if program.objection(call.leaves) is None:
                break
        else:
            with LOCK:
                program = self._program_for(call)
        pace = self._pace
        pace.calls += 1
        if (
            pace.calls >= pace.next
            and program.failure is None
            and pace.is_due(program.trace_seconds)
        ):
            with LOCK:
                program = self._checked(program, call)
        if (failure := program.failure) is None:
            try:
                result = program(call)
                if self.donates:
                    interrupts.bequeath(args[0], result)
                return result
            except FailedCheck as error:  # the state is intact
                failure = FailedCheck(*error.args)  # without the frames, which hold tensors
            except BaseException as error:
                if self.donates:
                    program.settle(call, error)
                raise
        if _has_pieces(args, kwargs):
            raise TraceError(
                f"ps.jit cannot compile {self.__name__}: {cause_of(failure)}. On a mesh it does "
                "not run eagerly instead, as each rank would then hold the whole model."
            ) from failure
        # Eager first: if the function itself is at fault, its own error is the useful one.
        result = self.__wrapped__(*args, **kwargs)
        self._fall_back(failure)
        first = result[0] if type(result) is tuple and result else result
        if self._options.donate and first is not args[0]:
            donation.retire(args[0], {})  # so that a script behaves the same, compiled or not
            interrupts.bequeath(args[0], result)
        return result

    def _checked(self, program: Program, call: Call) -> Program:
        """Traces again, to catch what the guards have missed."""
        if program.objection(call.leaves) is not None or not program.is_stale(call):
            return self._program_for(call)
        self._by_pattern.clear()
        self._by_types.clear()
        self._latest, self._recent = None, (None, [])
        if self._strict:
            raise TraceError(f"{self.__name__} {_STALE}")
        self._warn_once(f"{self.__name__} {_STALE} It is compiled again now.")
        return self._program_for(call)

    def _fall_back(self, failure: Exception) -> None:
        problem = f"ps.jit cannot compile {self.__name__}: {cause_of(failure)}."
        if self._strict:
            raise TraceError(problem) from failure
        self._warn_once(f"{problem} It runs eagerly instead; strict=True makes this an error.")

    def _program_for(self, call: Call) -> Program:
        patterns = call.patterns(self._options.dynamic)
        sizes = free_sizes(call, patterns)
        # A program checks the strings that it read, and ignores the rest.
        blanked = tuple(str if is_string(pattern) else pattern for pattern in patterns)
        family = self._by_pattern.setdefault((call.key, blanked), [])
        fitting = [program for program in family if program.takes_sizes(sizes)]
        objections = [program.objection(call.leaves) for program in fitting]
        if None not in objections and (adapted := self._adapted(fitting, call)) is not None:
            objections[fitting.index(adapted)] = None
        if None not in objections and len(failed := self._failed(fitting, call)) >= _MANY_FAILURES:
            return failed[-1]  # a value changes on every call, and running eagerly is always right
        if None not in objections:
            change = next(filter(None, reversed(objections)), "") if fitting else self._change(call)
            if change and family and not fitting:
                change += "; the code fixes a size, as len(x) does where x.shape[0] would not"
            if change:
                log.warning("purestep: compiling %s again, as %s.", self.__name__, change)
            fitting.append(self._compile(call, patterns))
            family.append(fitting[-1])
            objections.append(None)
        if len(self._by_types) >= _MOST_REMEMBERED_SHAPES:
            self._by_types.clear()
        self._by_types[call.key, call.rest_types] = fitting
        self._recent = (call.key, call.rest_types), fitting
        return fitting[objections.index(None)]

    @staticmethod
    def _failed(programs: list[Program], call: Call) -> list[Program]:
        return [p for p in programs if p.failure and p.objection(call.leaves, False) is None]

    def _adapted(self, programs: list[Program], call: Call) -> Program | None:
        """A program whose graph is still right, although a Python value has changed."""
        programs = [
            p for p in programs if p.failure is None and p.objection(call.leaves, False) is None
        ]
        if known := next(filter(Program.recalls, programs), None):
            return known
        change = programs and programs[-1].objection(call.leaves)
        if not change or not programs[-1].adapts(call):
            return None
        if programs[-1].adaptations == _MANY_ADAPTATIONS:
            self._subject.say(f"is traced again whenever a value that it reads changes: {change}")
        return programs[-1]

    def _compile(self, call: Call, patterns: tuple[Any, ...]) -> Program:
        if self._options.memory_budget is not None and _has_pieces(call.args):
            raise ValueError(
                "On a mesh, memory_budget would keep each gathered weight until the backward pass. "
                "Use torch.utils.checkpoint, or the model's gradient_checkpointing_enable()."
            )
        generators = generator_states()
        is_slow = self._options.backend == "inductor"
        try:
            with notice.compiling(self.__name__) if is_slow else contextlib.nullcontext():
                program = Program(self._subject, call, patterns)
        finally:
            set_generator_states(generators)
        if program.failure is None:
            self.compilations += 1
            self._latest = program
            if program.recording.overwritten:
                self._warn_once(
                    f"{self.__name__} changes {tree.listing(program.recording.overwritten)} as it "
                    "runs. Compiled, it will not, so its results may differ from the eager ones. "
                    "Count with context.step, or keep the value in a buffer of the model."
                )
            elif program.recording.side_effects and self.compilations == 1:
                changed = tree.listing(program.recording.side_effects)
                self._subject.say(
                    f"changes {changed} as it runs. Compiled, it will not, and it will go on "
                    "seeing the old value. Return what you need as a metric, or keep it in the "
                    "state"
                )
        return program

    def _change(self, call: Call) -> str:
        """How a call differs from the last one that was compiled."""
        if (program := self._latest) is None:
            return ""
        old = dict(zip(program.names, program.types, strict=True))
        new = dict(zip(call.names(), call.types, strict=True))
        changes = [
            f"{name} changed from {old.get(name, 'absent')} to {new.get(name, 'absent')}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        if changes:
            return tree.listing(changes, 3)
        if program.ambient != call.ambient:
            return "a setting of torch changed, such as autocast, TF32 or the default dtype"
        return "the structure of its arguments changed" if program.key != call.key else ""

    def _sibling(self, name: str, donate: bool) -> Jitted:
        function = getattr(self.__wrapped__, name)
        options = dataclasses.replace(self._options, donate=donate)
        return Jitted(function, options, self._strict, self._subject.compiler)

    @functools.cached_property
    def flush(self) -> Jitted:
        """The compiled ``step.flush``."""
        return self._sibling("flush", self._options.donate)

    @functools.cached_property
    def evaluate(self) -> Jitted:
        """The compiled ``step.evaluate``."""
        return self._sibling("evaluate", donate=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self.__wrapped__, self._options, self._strict)


def _has_pieces(*arguments: object) -> bool:
    parts = tree.flatten(arguments, lambda part: isinstance(part, TrainState))[0]
    return any(map(placement_of, parts))


def uncompiled(step: Any, transform: str) -> Callable[..., Any]:
    """Checks the argument of a transform that must come before `jit`."""
    if not callable(step):
        raise TypeError(f"{transform} needs a step, but got a {type(step).__name__}.")
    if isinstance(step, Jitted) and transform == "vmap":
        warn("A compiled step runs eagerly inside vmap. Compile last: ps.jit(ps.vmap(step)).")
    return step


def jit(
    fn: Callable[..., Any],
    *,
    donate: bool = False,
    backend: str | Callable[..., Any] = "inductor",
    strict: bool = False,
    dynamic: bool | None = None,
    cuda_graphs: bool = True,
    memory_budget: float | None = None,
) -> Jitted:
    """Compile a pure function of pytrees as one graph: forward, backward and update together.

    Args:
        fn: A step, or any pure function, also one that calls steps.
        donate: Reuse the first argument's memory for the result. Using it again raises.
        backend: A ``torch.compile`` backend. ``"eager"`` runs the traced graph as it is.
        strict: Raise `TraceError` where the function would warn and run eagerly.
        dynamic: Whether one graph serves many batch shapes. By default, round sizes get graphs of
            their own and the others share one.
        cuda_graphs: On a GPU, replay each call that repeats as one CUDA graph.
        memory_budget: Trades time for memory. Of the activations that a block would keep for the
            backward pass, this share is kept and the rest computed again; 0 keeps only its inputs.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).square().mean(), optim.sgd())
    >>> fast = ps.jit(step, donate=True, backend="eager")
    >>> state, metrics = fast(init(), torch.ones(8, 2))
    >>> state, metrics = fast(state, torch.ones(8, 2))
    >>> int(state.step), fast.compilations
    (2, 1)
    """
    if not callable(fn):
        hint = " make_step returns (init, step)." if isinstance(fn, tuple) else ""
        raise TypeError(f"jit needs a function, but got a {type(fn).__name__}.{hint}")
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be True, False or None, but is {dynamic!r}.")
    is_known = callable(backend) or backend == "inductor"  # listing the others takes seconds
    if not is_known and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(
            f"There is no backend {backend!r}. Use 'inductor', 'aot_eager' or 'eager'."
        )
    if memory_budget is not None:
        memory_budget = real_number("memory_budget", memory_budget, 0.0, 1.0)
    function = fn.__wrapped__ if isinstance(fn, Jitted) else fn
    return Jitted(function, Options(donate, backend, dynamic, cuda_graphs, memory_budget), strict)
