"""Running a compiled graph: from a call's leaves to the function's result."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from purestep import _torch
from purestep._jit import donation, interrupts
from purestep._jit.arguments import Call, picker, tensor_positions
from purestep._jit.capture.signature import values_at
from purestep._jit.capture.trace import Trace
from purestep._jit.conditions import Conditions
from purestep._jit.regions.driver import NothingWritten
from purestep._jit.retrace import Guards
from purestep._module.lock import Borrowed
from purestep._values import carried, checksums
from purestep._values.randomness import SeededTorch
from purestep._values.state import IN_USE, packed_state, stand_for, unpack, with_attributes

_INTACT = "The step had not begun its update, so the state that it was given is still valid."
_FINISHED = "The step has finished, and the state that it was given now stands for the new one."
_LOST = (
    "The step may have overwritten part of the state that was donated to it, so that state is "
    "lost. Go on from a checkpoint."
)


class Inputs(NamedTuple):
    """What a back end must know of a graph's inputs, which it has by their numbers.

    Attributes:
        resident: Those that stay where they are from call to call.
        batch: Those that are in no state.
    """

    device: torch.device
    resident: set[int]
    batch: set[int]


def inputs_of(traced: Trace, call: Call) -> Inputs:
    """A graph takes the call's tensors, and then those that the function closes over."""
    positions = tensor_positions(call.types)
    tensors = [*(call.leaves[at] for at in positions), *traced.captured]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))

    in_states, _ = call.state_positions()
    staying = {*traced.donated, *call.frozen_positions().intersection(traced.results.state_sources)}
    if traced.results.layout is None:  # it returns no state, and so only reads one
        staying |= in_states
    resident = {number for number, at in enumerate(positions) if at in staying}
    resident.update(range(len(positions), len(tensors)))
    batch = {number for number, at in enumerate(positions) if at not in in_states}
    return Inputs(device, resident, batch)


class Executable:
    """All that happens on every compiled call, once its graph has been found.

    Attributes:
        graph: What a back end has made of the trace. It takes a list of inputs, and empties it.
    """

    graph: Callable[[list[Any]], Sequence[Any]]

    def __init__(
        self, traced: Trace, call: Call, conditions: Conditions, device: torch.device, donate: bool
    ) -> None:
        self._recording = traced.recording
        self._results = traced.results
        self._donated = traced.donated
        self._scalars = traced.scalars
        self._conditions = conditions
        self._device = device
        self._donates = donate
        frozen = sorted(call.frozen_positions())
        self._pick_frozen = picker(frozen) if frozen else None
        self._pick_tensors = picker(tensor_positions(call.types))
        self._pick_state = picker(traced.results.state_sources)
        self._pick_rest = picker(traced.results.sources)

    def run(self, call: Call, guards: Guards) -> Any:
        leaves = call.leaves
        for note, count in self._recording.notes:
            note(count(leaves))
        if self._pick_frozen is not None:
            checksums.refuse_writes(self._pick_frozen(leaves))
        if self._donated:
            self._take_memory(call, guards)

        inputs = [*self._pick_tensors(leaves), *guards.captured]
        if self._scalars:
            inputs += self._conditions.scalars(self._scalars, leaves)
        if self._conditions.size_places:
            inputs += values_at(self._conditions.size_places, leaves)

        if self._donates:
            interrupts.held_back(self._run_graph, call, inputs)
            donation.retire(call.args[0], call.taken)
        else:
            self._run_graph(call, inputs)
        return self._result(call, guards)

    def _take_memory(self, call: Call, guards: Guards) -> None:
        """Sees to it that nobody else can read what the graph is about to overwrite."""
        if call.layout is not None:
            fields = call.args[0].__dict__
            fields[IN_USE] = True
            call.exposed = call.exposed or "_packed" not in fields  # another thread has read it
        if call.exposed:
            buffers = (buffer for store in self._recording.buffers for buffer in store.values())
            spared = [*guards.captured, *buffers]
            call.taken = donation.take_ownership(call.leaves, self._donated, spared)

    def _run_graph(self, call: Call, inputs: list[Any]) -> None:
        had_gradients = torch.is_grad_enabled()
        try:
            _torch.set_grad_enabled(False)
            if self._recording.keys or _torch.any_autocast_enabled():
                with self._surroundings(call.leaves):
                    call.has_written = True
                    call.outputs = self.graph(inputs)
            else:  # the same without a context, which a small step would notice
                call.has_written = True
                call.outputs = self.graph(inputs)
        except NothingWritten as carrier:  # a large graph has failed before its update
            call.has_written = False
            cause: Any = carrier.__cause__
            raise cause from cause.__cause__
        finally:
            _torch.set_grad_enabled(had_gradients)

    def _surroundings(self, leaves: Sequence[Any]) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(_torch.without_autocast())  # the graph has its casts already
        if self._recording.keys:  # it draws from torch's own generator
            key = functools.reduce(operator.xor, {key(leaves) for key in self._recording.keys})
            stack.enter_context(Borrowed(lambda: SeededTorch(key, self._device)))
        return stack

    def _result(self, call: Call, guards: Guards) -> Any:
        results = self._results
        values = self._values(call)
        rest: Any = results.structure.unflatten(self._pick_rest(values))
        if results.stored:  # the function leaves these somewhere, as a hook does an activation
            for write, (structure, sources) in zip(guards.writers, results.stored, strict=True):
                write(structure.unflatten([values[at] for at in sources]))
        if results.layout is None:
            return rest
        state = self._state(call, values)
        return state if results.state_is_alone else (state, *rest)

    def _values(self, call: Call) -> list[Any]:
        """All that the results are picked from."""
        assert call.outputs is not None
        constants = self._results.constants
        if self._results.has_formulas:
            constants = self._conditions.worked_out(constants, call.leaves)
        return [*call.leaves, *call.outputs, *constants]

    def _state(self, call: Call, values: list[Any]) -> Any:
        layout: Any = self._results.layout
        own = self._pick_state(values)
        attributes = carried.NONE
        if self._results.attributes is not None:
            structure, sources = self._results.attributes
            attributes = structure.unflatten([values[at] for at in sources])
        if layout.all_tensors and layout is call.layout and self._donated:
            return packed_state(layout, own, attributes)
        if not (call.exposed or self._donated):
            unpack(call.args[0])  # the result may share its tensors
        return with_attributes(layout.structure.unflatten(own), attributes)

    def settle(self, call: Call, error: BaseException) -> None:
        """After a call that donates has raised: keeps what it can of the state, and says so."""
        if not call.has_written:
            error.add_note(_INTACT)
            return
        donation.retire(call.args[0], call.taken)
        if call.outputs is None or self._results.layout is None:
            error.add_note(_LOST)
            return
        stand_for(call.args[0], vars(self._state(call, self._values(call))))
        error.add_note(_FINISHED)
