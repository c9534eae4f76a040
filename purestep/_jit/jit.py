"""`jit`: a pure function, traced and compiled whole."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from purestep import _torch
from purestep._jit import donation, interrupts, notice
from purestep._jit.arguments import Call
from purestep._jit.checks import FailedCheck
from purestep._jit.compiler import Compiler
from purestep._jit.program import Options, Program, Subject, cause_of
from purestep._jit.recompiles import Recompiles
from purestep._jit.retrace import Pace
from purestep._jit.search import Tracing
from purestep._jit.trace import Function
from purestep._jit.unread import Outline
from purestep._module.gathering import placement_of
from purestep._module.lock import LOCK, leaves_no_trace
from purestep._tracing.context import TraceError, tracer
from purestep._values import tree
from purestep._values.checks import WarnOnce, real_number, warn
from purestep._values.randomness import generator_states, set_generator_states
from purestep._values.state import TrainState

log = logging.getLogger("purestep")
_MOST_REMEMBERED_SHAPES = 4096
_SIBLINGS = ("flush", "evaluate")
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
        self._forget_programs()
        self._warn_once = WarnOnce()
        self._pace = Pace()
        self._recompiles = Recompiles()
        self._latest_change = "a Python value that it reads changes"
        compiler = compiler or Compiler(options.backend, options.memory_budget)
        say = functools.cache(functools.partial(log.warning, "purestep: %s %s.", self.__name__))
        tracing = Tracing(function, options.donate, uses_formulas=options.backend == "inductor")
        self._subject = Subject(tracing, options, compiler, say, self._recompiles)

    def _forget_programs(self) -> None:
        self._outlines: list[Outline | None] = []
        self._by_pattern: dict[Hashable, list[Program]] = {}
        self._by_types: dict[Hashable, list[Program]] = {}
        self._recent: tuple[Hashable, list[Program]] = None, []
        self._latest: Program | None = None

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
        self._recompiles.calls += 1
        program = self._known(call) or self._found(call)
        pace = self._pace
        pace.calls += 1
        is_due = pace.calls >= pace.next and program is not None and program.failure is None
        if is_due and program is not None and pace.is_due(program.trace_seconds):
            program = self._checked(program, call)

        failure: Exception
        if program is None:
            failure = TraceError(self._recompiles.reason)
        elif program.failure is not None:
            failure = program.failure
        else:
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

    def _known(self, call: Call) -> Program | None:
        """The quick way: a program that has taken a call of these very types before."""
        for outline in self._outlines:
            if not call.select(outline):
                continue
            key = (call.key, call.rest_types, call.examples)
            recent, programs = self._recent
            if key != recent:  # comparing takes less time than hashing
                programs = self._by_types.get(key, [])
                self._recent = key, programs
            for program in programs:
                if program.objection(call.leaves) is None:
                    return program
        return None

    def _found(self, call: Call) -> Program | None:
        """A program that fits the call, old or new. None if the function is no longer compiled."""
        if self._recompiles.reason is not None:
            return None
        if self._recompiles.retraces_too_often() and not _has_pieces(call.args):
            self._give_up(f"it is traced again for almost every call, as {self._latest_change}")
            return None
        with LOCK:
            objections = []
            for outline in self._outlines:
                if call.select(outline) and (outline is None or outline.counts_alike(call.given)):
                    program, objection = self._among(self._family(call), call)
                    if program is not None:
                        return self._remember(program, call)
                    objections.append(objection)
            return self._new_program(call, next(filter(None, objections), None))

    def _family(self, call: Call) -> list[Program]:
        """The programs for calls of the same structure, with sizes of the same magnitudes."""
        return self._by_pattern.get((call.key, call.patterns(self._options.dynamic)), [])

    def _among(self, family: list[Program], call: Call) -> tuple[Program | None, str | None]:
        """The program that fits; or else why none does."""
        misfits = [program.conditions.misfit(call.leaves) for program in family]
        fitting = [program for program, misfit in zip(family, misfits, strict=True) if not misfit]
        if not fitting:
            return None, misfits[-1] if misfits else None
        objections = [program.objection(call.leaves) for program in fitting]
        if None in objections:
            return fitting[objections.index(None)], None
        # Only Python values, and nothing in the call, stand against these.
        close = [program for program in fitting if program.objection(call.leaves, False) is None]
        failed = [program for program in close if program.failure is not None]
        adapted = self._adapted([program for program in close if program.failure is None], call)
        if adapted is None and len(failed) >= _MANY_FAILURES:
            return failed[-1], None  # a value changes on every call, and eager is always right
        return adapted, next(filter(None, reversed(objections)), None)

    def _adapted(self, programs: list[Program], call: Call) -> Program | None:
        """A program whose graph is still right, although a Python value has changed."""
        if known := next(filter(Program.recalls, programs), None):
            return known
        change = programs and programs[-1].objection(call.leaves)
        if not change or not programs[-1].adapts(call):
            return None
        self._recompiles.note_retrace()
        self._latest_change = change
        if programs[-1].adaptations == _MANY_ADAPTATIONS:
            self._subject.say(f"is traced again whenever a value that it reads changes: {change}")
        return programs[-1]

    def _remember(self, program: Program, call: Call) -> Program:
        if len(self._by_types) >= _MOST_REMEMBERED_SHAPES:
            self._by_types.clear()
        key = (call.key, call.rest_types, call.examples)
        others = [other for other in self._by_types.get(key, []) if other is not program]
        self._by_types[key] = [*others, program]
        self._recent = None, []
        return program

    def _new_program(self, call: Call, objection: str | None) -> Program | None:
        is_on_mesh = _has_pieces(call.args)
        if self._options.memory_budget is not None and is_on_mesh:
            raise ValueError(
                "On a mesh, memory_budget would keep each gathered weight until the backward pass. "
                "Use torch.utils.checkpoint, or the model's gradient_checkpointing_enable()."
            )
        change = "; ".join(filter(None, [self._change(call), objection]))
        generators = generator_states()
        is_slow = self._options.backend == "inductor"
        try:
            with notice.compiling(self.__name__) if is_slow else contextlib.nullcontext():
                program = Program(self._subject, call, may_give_up=not is_on_mesh)
        finally:
            set_generator_states(generators)
        if program.is_the_last:
            endless = f"it needs one graph after another, as {change or 'its counters move on'}"
            self._give_up(endless if program.failure is None else cause_of(program.failure))
            return None
        if change and program.failure is None:
            log.warning("purestep: compiled %s again, as %s.", self.__name__, change)
        if program.failure is None:
            self.compilations += 1
            self._latest = program
        if program.outline not in self._outlines:
            self._outlines = [*self._outlines, program.outline]
        key = call.key, call.patterns(self._options.dynamic)
        self._by_pattern.setdefault(key, []).append(program)
        return self._remember(program, call)

    def _give_up(self, reason: str) -> None:
        if self._strict:
            raise TraceError(f"ps.jit cannot compile {self.__name__}: {reason}.")
        self._recompiles.reason = reason
        self._forget_programs()

    def _checked(self, program: Program, call: Call) -> Program | None:
        """Traces again, to catch what the guards have missed."""
        with LOCK:
            if program.objection(call.leaves) is not None or not program.is_stale(call):
                return self._found(call)
            self._forget_programs()
            if self._strict:
                raise TraceError(f"{self.__name__} {_STALE}")
            self._warn_once(f"{self.__name__} {_STALE} It is compiled again now.")
            return self._found(call)

    def _fall_back(self, failure: Exception) -> None:
        problem = f"ps.jit cannot compile {self.__name__}: {cause_of(failure)}."
        if self._strict:
            raise TraceError(problem) from failure
        self._warn_once(f"{problem} It runs eagerly instead; strict=True makes this an error.")

    def state_dict(self) -> dict[str, Any]:
        """What decides when the function stops compiling. `fit` keeps it in its checkpoints.

        >>> resumed = ps.jit(torch.sin)
        >>> resumed.load_state_dict(ps.jit(torch.sin).state_dict())
        """
        siblings = {name: vars(self)[name].state_dict() for name in _SIBLINGS if name in vars(self)}
        return self._recompiles.state_dict() | siblings

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`. A strict function does not, as it never runs uncompiled."""
        if self._strict:
            return
        self._recompiles.load_state_dict(saved)
        if self._recompiles.reason is not None:
            self._forget_programs()
        for name in _SIBLINGS:
            if name in saved and hasattr(self.__wrapped__, name):
                getattr(self, name).load_state_dict(saved[name])

    def _change(self, call: Call) -> str:
        """How a call differs from the last one that was compiled."""
        if (program := self._latest) is None:
            return ""
        if not call.select(program.outline):
            return "the structure of its arguments changed"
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
