"""The user's hooks."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from purestep._jit.jit import Jitted
from purestep._loop import storable, waits
from purestep._loop.observers.logs import Channel
from purestep._loop.progress import Progress
from purestep._module.generators import SeededBetweenSteps
from purestep._values import checks, tree
from purestep._values.randomness import derive_key
from purestep._values.state import TrainState, require_state
from purestep.hooks import RecomputeBatchNorm, Run
from purestep.hooks._hook import Hook, obey, overrides


class UserHooks(Hook):
    """Gives hooks random numbers of their own, obeys them, and saves the user's objects."""

    def __init__(
        self, progress: Progress, hooks: list[Hook], channels: list[Channel], compiled: list[Jitted]
    ) -> None:
        self._progress = progress
        self._hooks = hooks
        self.needs_last_batch = any(hook.needs_last_batch for hook in self._hooks)
        self.listeners = functools.cache(lambda name: [h for h in hooks if overrides(h, name)])
        # By class, and by number within it, so that adding a hook disturbs no other.
        self._named: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {}
        kept: list[Any] = [(hook, hook.state_dict, hook.load_state_dict) for hook in self._hooks]
        # A step that turns to running uncompiled computes other bits from then on.
        kept += [(function, function.state_dict, function.load_state_dict) for function in compiled]
        for owner, save, load in kept + [(c.logger, c.saved, c.restore) for c in channels]:
            kind = f"{type(owner).__name__}/"
            self._named[f"{kind}{sum(name.startswith(kind) for name in self._named)}"] = save, load

    def _own_randomness(self, event: str) -> SeededBetweenSteps:
        """The data draws from the global generators, and must not notice that a hook did."""
        return SeededBetweenSteps(
            derive_key(self._progress.seed, self._progress.run.step, event), self._progress.device
        )

    @waits.interrupted_after(waits.HOOK)
    def _tell(self, run: Run, *events: str) -> None:
        waiting = ((hook, event) for event in events for hook in self.listeners(event))
        try:
            for event in filter(self.listeners, events):
                with self._own_randomness(event):
                    for hook, _ in itertools.islice(waiting, len(self.listeners(event))):
                        obey(getattr(hook, event)(run), run)
        except BaseException as error:
            # The run is saved as past these events, so the others must not miss them.
            for hook, event in waiting if self._progress.outlives(error) else ():
                failing = self._progress.hosts.failing(error)
                with failing, contextlib.suppress(Exception), self._own_randomness(event):
                    getattr(hook, event)(run)
            raise

    def on_start(self, run: Run) -> None:
        self._tell(run, "on_start")
        for name, (save, _) in self._named.items() if run.run_dir else ():
            storable.check(_kind(name), save)

    def on_epoch_start(self, run: Run) -> None:
        self._tell(run, "on_epoch_start")

    def on_step(self, run: Run) -> None:
        self._tell(run, "on_step")

    def on_validation(self, run: Run) -> None:
        self._tell(run, "on_validation")

    def on_epoch_end(self, run: Run) -> None:
        validation = ["on_validation"] if self._progress.has_validated_epoch else []
        self._tell(run, *validation, "on_epoch_end")

    def on_end(self, run: Run) -> None:
        self._tell(run, "on_end")
        self._progress.part()

    def revise(self, state: TrainState) -> TrainState:
        are_all_due = self._progress.run._follows_epochs or self._progress.is_validation_due
        return self._revised(state, lambda hook: are_all_due or not hook.prepares_validation)

    def prepare(self, state: TrainState) -> TrainState:
        """The state for a validation that does not end an epoch."""
        state = self._revised(state, lambda hook: hook.prepares_validation)
        self._progress.hosts.sums()  # no process validates if another's hook has raised
        return state

    def validation_data(self) -> dict[str, object]:
        """What purestep's own hooks read before a validation."""
        hooks = (hook for hook in self._hooks if isinstance(hook, RecomputeBatchNorm))
        return {f"{type(hook).__name__}'s data": hook._data for hook in hooks}

    @waits.interrupted_after(waits.HOOK)
    def _revised(self, state: TrainState, is_due: Callable[[Hook], bool]) -> TrainState:
        for hook in filter(is_due, self.listeners("revise")):
            with self._own_randomness("revise"):
                state = hook.revise(state)
            require_state(state, f"The result of {type(hook).__name__}.revise")
        return state

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's values, and for each rank those in which it differs."""
        hosts = self._progress.hosts
        error = self._progress.error
        taken = {n: storable.taken(_kind(n), save, error) for n, (save, _) in self._named.items()}
        own = {name: value for name, value in taken.items() if value is not None}
        if hosts.size == 1:
            return {"observers": own}
        digests = {name: storable.digest(value) for name, value in own.items()}
        first = hosts.gather(digests)[0]
        odd = {name: value for name, value in own.items() if digests[name] != first.get(name)}
        return {"observers": own, "observers_by_rank": hosts.gather(storable.portable(odd))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        hosts = self._progress.hosts
        values = saved["observers"]
        by_rank = saved.get("observers_by_rank", [])
        if len(by_rank) == hosts.size:
            values = values | by_rank[hosts.rank]
        elif odd := {_kind(n) for own in by_rank for n in own if n in self._named} - {"Jitted"}:
            checks.warn(
                f"{tree.listing(sorted(odd))} kept other values on each of {len(by_rank)} ranks, "
                f"and all {hosts.size} now get rank 0's. To keep them, resume on {len(by_rank)}."
            )
        for name, (_, load) in self._named.items():
            if name in values:
                load(values[name])


def _kind(name: str) -> str:
    return name.partition("/")[0]
