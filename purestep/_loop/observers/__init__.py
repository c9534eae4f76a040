"""All that happens around the step. Each observer is a `Hook`, as a user's own is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from purestep._loop import waits
from purestep._loop.progress import Progress
from purestep._values.state import TrainState
from purestep.hooks import Hook, Run


class Observers(list[Hook]):
    """Each event reaches them in order, and ``on_end`` in reverse, also after an error."""

    @contextlib.contextmanager
    def watching(self, progress: Progress) -> Iterator[None]:
        @waits.interrupted_after(waits.NEVER)
        def end(observer: Hook, kind: object, error: BaseException | None, trace: object) -> None:
            if error is not None:
                progress.fail(error)
            observer.on_end(progress.run)

        with contextlib.ExitStack() as stack:
            stack.callback(setattr, progress, "error", None)  # its traceback holds the tensors
            for observer in self:
                stack.push(functools.partial(end, observer))
                observer.on_start(progress.run)
            yield

    def on_epoch_start(self, run: Run) -> None:
        for observer in self:
            observer.on_epoch_start(run)

    def on_step(self, run: Run) -> None:
        for observer in self:
            observer.on_step(run)

    def revise(self, state: TrainState) -> TrainState:
        for observer in self:
            state = observer.revise(state)
        return state

    def on_validation(self, run: Run) -> None:
        """Only for one that does not end an epoch. That comes with ``on_epoch_end``."""
        for observer in self:
            observer.on_validation(run)

    def on_epoch_end(self, run: Run) -> None:
        for observer in self:
            observer.on_epoch_end(run)

    def state_dict(self) -> dict[str, Any]:
        """Each observer has keys of its own, which are part of the checkpoint's format."""
        return {key: value for observer in self for key, value in observer.state_dict().items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for observer in self:
            observer.load_state_dict(saved)
