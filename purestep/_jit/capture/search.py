"""Finding the most general trace of a call that does just what the call itself would.

The first trace has the call's real sizes and Python values. Each further one puts symbols in
their place, and must make the same calls of torch. All this depends on the call alone, and never
on earlier ones, so that a resumed run finds the same graph.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from purestep import _torch
from purestep._jit import passes, retrace
from purestep._jit.arguments import Alias, Call, Constant, TensorType, Unsupported, Value
from purestep._jit.backends.cpu_formulas import FORMULAS
from purestep._jit.capture import causes
from purestep._jit.capture.recording import Recording
from purestep._jit.capture.signature import ExampleInputs, Signature
from purestep._jit.capture.trace import DonationError, Function, Trace, trace
from purestep._jit.capture.transcript import Transcript, WentAstray
from purestep._jit.capture.unread import Hiding, Outline, Path, WasRead
from purestep._jit.passes.tidy import symbols_in_use
from purestep._tracing.cells import undo
from purestep._tracing.context import DrawsFromIterator, TraceError
from purestep._values.checks import PurestepWarning
from purestep._values.randomness import generator_states, set_generator_states

_MOST_NUMBERS = 64
_MOST_READS = 6
"""Each part that turns out to be read costs another trace. After so many, none is hidden."""


@dataclasses.dataclass
class Attempt:
    """One trace, with its graph or else its ``failure``."""

    signature: Signature
    outline: Outline | None
    given: ExampleInputs
    recording: Recording
    graph: Trace | None = None
    failure: Exception | None = None
    seconds: float = 0.0
    fingerprint: str = ""

    def tidy(self) -> None:
        """Runs the passes that every graph needs."""
        assert self.graph is not None
        self.fingerprint = retrace.fingerprint(self.graph)
        passes.apply(passes.FOR_EVERY_BACKEND, self.graph)


class Tracing(NamedTuple):
    """How to trace one function."""

    function: Function
    donate: bool
    uses_formulas: bool

    def attempt(
        self,
        call: Call,
        signature: Signature,
        expected: list[str] | None = None,
        values: Any = None,
    ) -> Attempt:
        """The caller must undo its side effects, or keep them on purpose.

        ``expected`` is the transcript to hold it to. To repeat an earlier trace, pass the
        ``values`` that its symbols had.
        """
        started = time.perf_counter()
        formulas = FORMULAS if self.uses_formulas else {}
        recording = Recording(call, formulas, Transcript(expected), is_repeat=values is not None)
        made = Attempt(signature, call.outline, signature.example_inputs(call, values), recording)
        generators = generator_states()
        try:
            with _torch.unprofiled():  # which would pin the model's tensors
                made.graph = trace(self.function, call, made.given, recording, self.donate)
        except BaseException as error:
            recording.side_effects.undo()
            # A filter may have made a warning an error.
            is_for_user = isinstance(error, DonationError | PurestepWarning)
            if is_for_user or not isinstance(error, Exception):
                raise
            made.failure = error
        finally:
            recording.refusal = None  # it has frames
            set_generator_states(generators)
        made.seconds = time.perf_counter() - started
        return made


class Wishes(NamedTuple):
    """What a trace tries to leave out of its graph."""

    sizes: bool
    unread_parts: bool
    numbers: bool


class Search:
    """Each attempt leaves the call viewed through its own outline.

    Attributes:
        setback: Why the latest attempt is not the most general one, as a clause.
    """

    def __init__(self, tracing: Tracing, call: Call, dynamic: bool | None) -> None:
        self._tracing = tracing
        self._call = call
        self._dynamic = dynamic
        self.setback = ""
        call.select(None)
        self._kinds: tuple[Any, ...] = call.rest_types
        own = len(call.leaves) - len(self._kinds)
        # The leaves that cannot be hidden, by their positions among those after the leading
        # state's.
        in_full = call.state_positions()[0] | (call.first_positions() if tracing.donate else set())
        self._needed = {at - own for at in in_full if at >= own}
        self._needed.update(at for at, leaf in enumerate(call.all_leaves) if callable(leaf))

    def attempts(self) -> Iterator[Attempt]:
        """From the most general to the least. Each does what the real values do, even to fail."""
        real, refusal = self._with_real_values()
        if isinstance(real.failure, DrawsFromIterator):
            yield real
            return

        # A step learns some things in its first pass, such as how to run its backward pass. So a
        # first trace may differ from all later ones, and any verdict against it is checked again.
        if refusal is not None:
            real, refusal = self._with_real_values()
        self._needed |= self._tensors_used_by(real)

        for number, wishes in enumerate(self._wishes()):
            real.graph = None  # it is seldom needed again, and would add to the peak of memory
            made = self._general(wishes, real)
            if made is None and number == 0:
                earlier = real.recording.transcript.lines
                real, refusal = self._with_real_values()
                if real.recording.transcript.lines != earlier:
                    self.setback = ""
                    made = self._general(wishes, real)
            if made is not None:
                made.failure = refusal or made.failure
                yield made

        if real.graph is None and real.failure is None:
            real, refusal = self._with_real_values()
        self._call.select(real.outline)
        real.failure = refusal or real.failure
        if real.failure is None:
            _tidy(real)
        yield real

    def _positions(self, kind: type) -> list[int]:
        return [at for at, one in enumerate(self._kinds) if type(one) is kind]

    def _numbers(self) -> list[int]:
        return [at for at in self._positions(Value) if self._kinds[at].kind in (int, float)]

    def _hiding(self, hides: bool) -> Hiding:
        bare = {*self._positions(Constant), *self._numbers()}
        hiding = Hiding(self._call.structure, self._needed, bare, self._positions(Unsupported))
        if not hides:
            hiding.show_all()
        return hiding

    def _wishes(self) -> list[Wishes]:
        """Each choice among what this call allows, the most general first."""
        self._call.select(None)
        possible = Wishes(
            sizes=bool(Signature.of(self._call, self._dynamic, True, ()).places),
            unread_parts=self._hiding(True).outline() != self._hiding(False).outline(),
            numbers=bool(self._numbers()),
        )
        choices = itertools.product(*([True, False] if one else [False] for one in possible))
        return [Wishes(*choice) for choice in choices if any(choice)]

    def _with_real_values(self) -> tuple[Attempt, TraceError | None]:
        """The trace that the others must agree with; and why its side effects rule out a graph."""
        self._call.select(self._hiding(False).outline())
        signature = Signature.of(self._call, self._dynamic, False, ())
        first = self._tracing.attempt(self._call, signature)
        effects = first.recording.side_effects
        if first.failure is not None or not effects:
            return first, None
        # A second call, which meets what the first has left, shows whether that matters.
        second = self._tracing.attempt(self._call, signature, first.recording.transcript.lines)
        is_harmless = (
            second.graph is not None
            and not retrace.reads_leftovers(second.graph)
            and second.recording.side_effects.only_replaces_tensors()
        )
        second.recording.side_effects.undo()
        undo(effects.stored)
        if not is_harmless:
            undo(effects.plain)
            return first, effects.refusal()
        return second, None

    def _tensors_used_by(self, real: Attempt) -> set[int]:
        """The tensors that the graph reads. With no graph to tell, all of them."""
        positions = self._positions(TensorType)
        if real.graph is None:
            return {*positions, *self._positions(Alias)}
        copies = real.recording.idle_copies()
        inputs = real.graph.inputs[len(real.graph.inputs) - len(positions) :]

        def is_used(node: Any) -> bool:
            return any(user not in copies or is_used(user) for user in node.users)

        used = {at for at, node in zip(positions, inputs, strict=True) if is_used(node)}
        return used | {at for at in self._positions(Alias) if self._kinds[at].first in used}

    def _outline_that_counts_alike(self, hiding: Hiding) -> Outline | None:
        """Shows more of the batch until hiding the rest does not change its number of examples."""
        tensors = [*self._positions(TensorType), *self._positions(Alias)]
        show_tensors = functools.partial(hiding.show_containers, tensors)
        for show_more in (show_tensors, hiding.show_all):
            outline = hiding.outline()
            if outline is None or outline.counts_alike(self._call.given):
                return outline
            show_more()
        return hiding.outline()

    def _general(self, wishes: Wishes, real: Attempt) -> Attempt | None:
        """None if the code does not agree with the wishes."""
        call = self._call
        hiding = self._hiding(wishes.unread_parts)
        built_in: set[Path] = set()
        # Each round shows a part that was read, or builds in a number that the kernels need.
        for count in itertools.count():
            if count == _MOST_READS:
                hiding.show_all()
            call.select(self._outline_that_counts_alike(hiding))
            own = len(call.leaves) - len(hiding.parts)
            paths = {at: part.path for at, part in enumerate(hiding.parts, own)}
            numbers = [at for at in paths if _is_number(call, at) and paths[at] not in built_in]
            if not wishes.numbers or len(numbers) > _MOST_NUMBERS:
                numbers = []
            signature = Signature.of(call, self._dynamic, wishes.sizes, numbers)
            made = self._tracing.attempt(call, signature, real.recording.transcript.lines)
            made.recording.side_effects.undo()

            if isinstance(made.failure, WasRead) and hiding.show(made.failure.position - own):
                continue
            difference = _difference(made, real)
            if difference is not None:
                self.setback = difference
                return None
            if made.failure is not None:  # as it does with the real values
                return made
            _tidy(made)
            if made.failure is not None:
                self.setback = _fault_of_a_pass(made.failure)
                return None
            stuck = _stuck_numbers(made, call)
            if stuck:
                built_in.update(paths[at] for at in stuck)
                continue
            return made
        raise AssertionError


def _is_number(call: Call, at: int) -> bool:
    value = call.leaves[at]
    return type(value) in (int, float) and math.fabs(value) < 2**62  # and so not NaN


def _tidy(made: Attempt) -> None:
    try:
        made.tidy()
    except Exception as failure:  # whatever a pass cannot do, running eagerly still works
        made.failure = failure


def _fault_of_a_pass(failure: Exception) -> str:
    if isinstance(failure, TraceError):
        return causes.without_repair(str(failure))
    return f"a pass over its trace raised {causes.gist(failure)}"


def _difference(made: Attempt, real: Attempt) -> str | None:
    """How a general trace departs from the one with real values, as a clause."""
    ours = made.recording
    theirs = real.recording
    fails_alike = real.failure is not None and type(made.failure) is type(real.failure)
    if made.failure is not None and not fails_alike:
        return causes.without_repair(str(made.failure))
    if ours.follower.printed_size is not None and real.failure is None:
        return str(WentAstray(f" at {ours.follower.printed_size}"))
    missed = theirs.follower.path - ours.follower.path
    if real.failure is None and missed:
        code = min((code for code, _ in missed), key=lambda code: code.co_firstlineno)
        return str(WentAstray(f" in {code.co_name}"))
    is_alike = (
        ours.transcript.lines == theirs.transcript.lines
        and (made.failure is None) == (real.failure is None)
        and len(ours.side_effects.plain) == len(theirs.side_effects.plain)
    )
    return None if is_alike else str(WentAstray(""))


def _stuck_numbers(made: Attempt, call: Call) -> list[int]:
    """The numbers that the kernels themselves need. Only one that could be a size can be passed."""
    assert made.graph is not None
    if not made.signature.numbers:
        return []
    in_use = symbols_in_use(made.graph.graph)
    places = zip(made.signature.places, made.given.fake_mode.formulas(), strict=True)
    stuck = [at for (at, axis), formula in places if axis is None and formula in in_use]
    return [at for at in stuck if type(call.leaves[at]) is float or call.leaves[at] < 2]
