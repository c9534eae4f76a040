"""A run's hooks and loggers, called together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from purestep._loop.hook import Call, Hook, Run, obey
from purestep._loop.logger import Channel, Logger
from purestep._values import randomness
from purestep._values.state import TrainState, require_state


class Observers:
    def __init__(
        self, hooks: Iterable[Any], loggers: Iterable[Logger], members: int | None
    ) -> None:
        self.hooks = [hook if isinstance(hook, Hook) else Call(hook) for hook in hooks]
        self.channels = [Channel(logger, members) for logger in loggers]
        self.need_last_batch = any(hook.needs_last_batch for hook in self.hooks)
        self.listeners = {
            event: [h for h in self.hooks if getattr(type(h), event) is not getattr(Hook, event)]
            for event in (
                "on_start",
                "on_epoch_start",
                "on_step",
                "revise",
                "on_epoch_end",
                "on_end",
            )
        }

    @contextlib.contextmanager
    def watching(self, run: Run, seed: int) -> Iterator[None]:
        self._seed, self._device = seed, run._state.device
        run._loggers = [channel.log for channel in self.channels]
        with contextlib.ExitStack() as stack:
            for channel in self.channels:
                stack.callback(channel.attempt, "close")
                channel.open(run)
            stack.callback(self.tell, "on_end", run)
            self.tell("on_start", run)
            yield

    def _own_randomness(self, event: str, step: int) -> contextlib.AbstractContextManager[None]:
        """The data draws from the global generators, and must not notice that a hook did."""
        return randomness.seeded(randomness.derive_key(self._seed, step, event), self._device)

    def tell(self, event: str, run: Run) -> None:
        if self.listeners[event]:
            with self._own_randomness(event, run.step):
                for hook in self.listeners[event]:
                    obey(getattr(hook, event)(run), run)

    def revised(self, state: TrainState) -> TrainState:
        for hook in self.listeners["revise"]:
            with self._own_randomness("revise", int(state.step)):
                state = hook.revise(state)
            require_state(state, f"The result of {type(hook).__name__}.revise")
        return state

    def _by_name(self) -> dict[str, Hook | Channel]:
        """Named by class and rank among their kind, so that adding a hook disturbs no other."""
        named: dict[str, Hook | Channel] = {}
        observers: list[Hook | Channel] = [*self.hooks, *self.channels]
        for observer in observers:
            kind = type(observer.logger if isinstance(observer, Channel) else observer).__name__
            named[f"{kind}/{sum(name.startswith(kind + '/') for name in named)}"] = observer
        return named

    def state_dict(self) -> dict[str, Any]:
        return {name: observer.state_dict() for name, observer in self._by_name().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, observer in self._by_name().items():
            if name in state:
                observer.load_state_dict(state[name])
