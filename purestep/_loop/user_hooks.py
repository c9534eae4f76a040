"""Calling the user's hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from purestep._loop.progress import Progress
from purestep._loop.signals import HOOK, DeferredSignals, interrupted_after
from purestep._module.generators import SeededBetweenSteps
from purestep._values.randomness import derive_key
from purestep._values.state import TrainState, require_state
from purestep.hooks import RecomputeBatchNorm
from purestep.hooks._hook import Hook, obey, overrides

_EVENTS = "on_start", "on_epoch_start", "on_step", "on_validation", "on_epoch_end", "on_end"


class UserHooks:
    """Sends each event to the hooks in their order, with random numbers of their own.

    Attributes:
        watch_steps: Whether any hook runs after each step.
    """

    def __init__(self, progress: Progress, signals: DeferredSignals, hooks: list[Hook]) -> None:
        self._progress = progress
        self._signals = signals
        self._hooks = hooks
        # Seeding costs more than a small step, so an event that no hook overrides is not sent.
        self._listeners = {
            event: [hook for hook in hooks if overrides(hook, event)]
            for event in (*_EVENTS, "revise")
        }
        self.need_last_batch = any(hook.needs_last_batch for hook in hooks)
        self.watch_steps = bool(self._listeners["on_step"])

    def on_start(self) -> None:
        self._send("on_start")

    def on_epoch_start(self) -> None:
        self._send("on_epoch_start")

    def on_step(self) -> None:
        if self.watch_steps:
            self._send("on_step")

    def on_validation(self) -> None:
        self._send("on_validation")

    def on_epoch_end(self, has_validated: bool) -> None:
        if has_validated:
            self._send("on_validation", "on_epoch_end")
        else:
            self._send("on_epoch_end")

    def on_end(self) -> None:
        self._send("on_end")

    @interrupted_after(HOOK)
    def _send(self, *events: str) -> None:
        run = self._progress.run
        waiting = [(hook, event) for event in events for hook in self._listeners[event]]
        try:
            for event in events:
                if not self._listeners[event]:
                    continue
                with self._own_randomness(event):
                    for hook in self._listeners[event]:
                        del waiting[0]
                        obey(getattr(hook, event)(run), run)
        except BaseException as error:
            if self._signals.allow_clean_up(error):
                self._send_despite(error, waiting)
            raise

    def _send_despite(self, error: BaseException, waiting: list[tuple[Hook, str]]) -> None:
        """The run is saved as past these events, so the other hooks must not miss them."""
        for hook, event in waiting:
            failing = self._progress.hosts.failing(error)
            with failing, contextlib.suppress(Exception), self._own_randomness(event):
                getattr(hook, event)(self._progress.run)

    def revise(self, state: TrainState, before_validation: bool) -> TrainState:
        """The state as the hooks revise it at an epoch's end."""
        hooks = self._listeners["revise"]
        if not (before_validation or self._progress.run._follows_epochs):
            hooks = [hook for hook in hooks if not hook.prepares_validation]
        return self._revised(state, hooks)

    def prepare_validation(self, state: TrainState) -> TrainState:
        """The state for a validation that does not end an epoch."""
        hooks = [hook for hook in self._listeners["revise"] if hook.prepares_validation]
        return self._revised(state, hooks)

    @interrupted_after(HOOK)
    def _revised(self, state: TrainState, hooks: Iterable[Hook]) -> TrainState:
        for hook in hooks:
            with self._own_randomness("revise"):
                state = hook.revise(state)
            require_state(state, f"The result of {type(hook).__name__}.revise")
        self._progress.hosts.sums()  # no rank goes on if another's hook has raised
        return state

    def validation_data(self) -> dict[str, object]:
        """What purestep's own hooks read before a validation, under a name for messages."""
        return {
            f"{type(hook).__name__}'s data": hook._data
            for hook in self._hooks
            if isinstance(hook, RecomputeBatchNorm)
        }

    def _own_randomness(self, event: str) -> SeededBetweenSteps:
        """The data draws from the global generators, and must not notice that a hook did."""
        progress = self._progress
        key = derive_key(progress.seed, progress.run.step, event)
        return SeededBetweenSteps(key, progress.device)
