"""The user's hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from purestep._loop.observers.logs import Channel
from purestep._loop.progress import Progress
from purestep._values.randomness import Seeded, derive_key
from purestep._values.state import TrainState, require_state
from purestep.hooks import Run
from purestep.hooks._hook import Hook, obey, overrides


class UserHooks(Hook):
    """Gives hooks random numbers of their own, obeys them, and saves them and the loggers."""

    def __init__(self, progress: Progress, hooks: list[Hook], channels: list[Channel]) -> None:
        self._progress, self._hooks = progress, hooks
        self.needs_last_batch = any(hook.needs_last_batch for hook in self._hooks)
        self.listeners = functools.cache(lambda name: [h for h in hooks if overrides(h, name)])
        # By class, and by number within it, so that adding a hook disturbs no other.
        self._named: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {}
        kept: list[Any] = [(hook, hook.state_dict, hook.load_state_dict) for hook in self._hooks]
        for owner, save, load in kept + [(c.logger, c.saved, c.restore) for c in channels]:
            kind = f"{type(owner).__name__}/"
            self._named[f"{kind}{sum(name.startswith(kind) for name in self._named)}"] = save, load

    def _own_randomness(self, event: str) -> Seeded:
        """The data draws from the global generators, and must not notice that a hook did."""
        return Seeded(
            derive_key(self._progress.seed, self._progress.run.step, event), self._progress.device
        )

    def _tell(self, run: Run, event: str) -> None:
        if listeners := self.listeners(event):
            with self._own_randomness(event):
                for hook in listeners:
                    obey(getattr(hook, event)(run), run)

    def on_start(self, run: Run) -> None:
        self._tell(run, "on_start")

    def on_epoch_start(self, run: Run) -> None:
        self._tell(run, "on_epoch_start")

    def on_step(self, run: Run) -> None:
        self._tell(run, "on_step")

    def on_epoch_end(self, run: Run) -> None:
        self._tell(run, "on_epoch_end")

    def on_end(self, run: Run) -> None:
        self._tell(run, "on_end")

    def revise(self, state: TrainState) -> TrainState:
        for hook in self.listeners("revise"):
            with self._own_randomness("revise"):
                state = hook.revise(state)
            require_state(state, f"The result of {type(hook).__name__}.revise")
        return state

    def state_dict(self) -> dict[str, Any]:
        return {"observers": {name: save() for name, (save, _) in self._named.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, (_, load) in self._named.items():
            if name in saved["observers"]:
                load(saved["observers"][name])
