"""All the programs of one function: finding the one that fits a call, or making it."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tqdm import tqdm

from purestep._jit.arguments import Call, Hidden
from purestep._jit.capture.unread import CARRIED, Outline
from purestep._jit.program import Program, Subject, cause_of
from purestep._jit.retrace import Pace
from purestep._module.gathering import placement_of
from purestep._module.lock import LOCK
from purestep._tracing import costs
from purestep._tracing.context import TraceError
from purestep._values import tree
from purestep._values.randomness import generator_states, set_generator_states
from purestep._values.state import TrainState

log = logging.getLogger("purestep")
_MOST_REMEMBERED_SHAPES = 4096
_MANY_FAILURES = 3
_MANY_ADAPTATIONS = 4
_STALE = (
    "no longer gives the graph that was compiled, so some calls ran with an old value. It reads "
    "something that ps.jit cannot watch, such as a file, the clock or a variable of torch. Keep "
    "that value in a Python variable or in a tensor. The state is intact, and a repeated call "
    "compiles again."
)


class Graph(NamedTuple):
    """Why a graph was compiled, and how long that took."""

    cause: str
    seconds: float


class Programs:
    """A method that gives a program leaves the call viewed through that program's outline."""

    def __init__(self, name: str, subject: Subject, strict: bool) -> None:
        self._name = name
        self._subject = subject
        self._strict = strict
        self._options = subject.options
        self._pace = Pace()
        self._recompiles = subject.recompiles
        self._latest_change = "a Python value that it reads changes"
        self.graphs: list[Graph] = []
        self.forget()

    def forget(self) -> None:
        self._outlines: list[Outline | None] = []
        self._by_pattern: dict[Hashable, list[Program]] = {}
        self._by_types: dict[Hashable, list[Program]] = {}
        self._recent: tuple[Hashable, list[Program]] = None, []
        self._latest: Program | None = None

    def find(self, call: Call) -> Program | None:
        """The program for a call. None if the function is no longer compiled."""
        pace = self._pace
        self._recompiles.calls += 1
        program = self._known(call) or self._found(call)
        pace.calls += 1
        if pace.calls < pace.next or program is None or program.failure is not None:
            return program
        if pace.is_due(program.trace_seconds):
            return self._checked(program, call)
        return program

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
                if program.guard_failure(call.leaves) is None:
                    return program
        return None

    def _found(self, call: Call) -> Program | None:
        """The slow way: an old program that fits the call, or else a new one."""
        if self._recompiles.reason is not None:
            return None
        if self._recompiles.retraces_too_often() and not is_sharded(call.args):
            self._give_up(f"it is traced again for almost every call, as {self._latest_change}")
            return None
        with LOCK, costs.compiling():
            failures = []
            for outline in self._outlines:
                if call.select(outline) and (outline is None or outline.counts_alike(call.given)):
                    program, guard_failure = self._among(self._family(call), call)
                    if program is not None:
                        return self._remember(program, call)
                    failures.append(guard_failure)
            return self._new_program(call, self._cause(call, failures))

    def _family(self, call: Call) -> list[Program]:
        """The programs for calls of the same structure, with sizes of the same magnitudes."""
        return self._by_pattern.get((call.key, call.patterns(self._options.dynamic)), [])

    def _among(self, family: list[Program], call: Call) -> tuple[Program | None, str | None]:
        """The program that fits; or else why none does, which is "" for another kind of call."""
        if not family:
            return None, None
        misfits = [program.conditions.misfit(call.leaves) for program in family]
        fitting = [program for program, misfit in zip(family, misfits, strict=True) if not misfit]
        if not fitting:
            sizes = tree.listing(_changed_types(family[-1], call), 3)
            return None, "; ".join(filter(None, [sizes, misfits[-1]]))

        failures = [program.guard_failure(call.leaves) for program in fitting]
        if None in failures:
            return fitting[failures.index(None)], None

        # Only Python values, and nothing in the call, stand against these.
        close = [program for program in fitting if program.call_guard_failure(call.leaves) is None]
        failed = [program for program in close if program.failure is not None]
        adapted = self._adapted([program for program in close if program.failure is None], call)
        if adapted is None and len(failed) >= _MANY_FAILURES:
            return failed[-1], None  # a value changes on every call, and eager is always right
        return adapted, next(filter(None, reversed(failures)), "")

    def _adapted(self, programs: list[Program], call: Call) -> Program | None:
        """A program whose graph is still right, although a Python value has changed."""
        known = next(filter(Program.recalls, programs), None)
        if known:
            return known
        change = programs and programs[-1].guard_failure(call.leaves)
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

    def _new_program(self, call: Call, change: str) -> Program | None:
        is_on_mesh = is_sharded(call.args)
        if self._options.memory_budget is not None and is_on_mesh:
            raise ValueError(
                "On a mesh, memory_budget would keep each gathered weight until the backward pass. "
                "Use torch.utils.checkpoint, or the model's gradient_checkpointing_enable()."
            )

        generators = generator_states()
        started = time.perf_counter()
        is_slow = self._options.backend == "inductor"
        try:
            with announcing(self._name) if is_slow else contextlib.nullcontext():
                program = Program(self._subject, call, may_give_up=not is_on_mesh)
        finally:
            set_generator_states(generators)

        if program.is_the_last:
            endless = f"it needs one graph after another, as {change or 'its counters move on'}"
            self._give_up(endless if program.failure is None else cause_of(program.failure))
            return None
        if program.failure is None:
            if change and self.graphs:
                log.warning("purestep: compiled %s again, as %s.", self._name, change)
            usual = "its counters or carried values differ"
            if not self.graphs:
                usual = "it was the first call"
            self.graphs.append(Graph(change or usual, time.perf_counter() - started))
            self._latest = program

        if program.outline not in self._outlines:
            self._outlines = [*self._outlines, program.outline]
        key = call.key, call.patterns(self._options.dynamic)
        self._by_pattern.setdefault(key, []).append(program)
        return self._remember(program, call)

    def _give_up(self, reason: str) -> None:
        if self._strict:
            raise TraceError(f"ps.jit cannot compile {self._name}: {reason}.")
        self._recompiles.reason = reason
        self.forget()

    def _checked(self, program: Program, call: Call) -> Program | None:
        """Traces again, to catch what the guards have missed."""
        with LOCK, costs.compiling():
            if program.guard_failure(call.leaves) is not None or not program.is_stale(call):
                return self._found(call)
            self.forget()
            raise TraceError(f"{self._name} {_STALE}")

    def _cause(self, call: Call, failures: list[str | None]) -> str:
        """Why a call needs a new program. Nothing is said of a branch on the host's counters."""
        said = [guard_failure for guard_failure in failures if guard_failure is not None]
        if said:
            return max(said, key=len)
        program = self._latest
        if program is None:
            return ""
        if not call.select(program.outline):
            call.select(None)
        if CARRIED in call.given[1] and not program.takes_attributes:
            return ""  # as after a model's first call, if that leaves a value in an attribute
        changes = _changed_types(program, call)
        if changes:
            return tree.listing(changes, 3)
        if program.ambient != call.ambient:
            return "a setting of torch changed, such as autocast, TF32 or the default dtype"
        if program.key == call.key:
            return ""
        return "the structure of its arguments changed"


def _changed_types(program: Program, call: Call) -> list[str]:
    old = dict(zip(program.names, program.types, strict=True))
    new = dict(zip(call.names(), call.types, strict=True))
    # Where the program's outline does not fit, the call shows the insides of its unread parts.
    shows_them = call.outline is None
    hidden = tuple(f"{name}/" for name, kind in old.items() if shows_them and type(kind) is Hidden)
    absent = "absent or None"
    return [
        f"{name} changed from {old.get(name, absent)} to {new.get(name, absent)}"
        for name in old | new
        if old.get(name) != new.get(name) and not f"{name}/".startswith(hidden)
    ]


def is_sharded(*arguments: object) -> bool:
    """Whether any state among the arguments is cut over a mesh."""
    parts = tree.flatten(arguments, lambda part: isinstance(part, TrainState))[0]
    return any(map(placement_of, parts))


QUIET_SECONDS = 2.0


@contextlib.contextmanager
def announcing(name: str) -> Iterator[None]:
    """A line at each end of a wait that one would notice, and on a terminal a clock in between."""
    started = time.perf_counter()
    done = threading.Event()

    def report() -> None:
        if done.wait(QUIET_SECONDS):
            return
        tqdm.write(f"purestep: compiling {name}; later runs reuse the kernels.", sys.stderr)
        with tqdm(bar_format="{desc}", leave=False, disable=None) as clock:
            while not done.wait(0.5):
                clock.set_description_str(f"compiling for {time.perf_counter() - started:.0f} s")
        seconds = time.perf_counter() - started
        tqdm.write(f"purestep: compiling {name} took {seconds:.0f} s.", sys.stderr)

    if not log.isEnabledFor(logging.WARNING) or os.environ.get("RANK", "0") != "0":
        yield
        return
    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
