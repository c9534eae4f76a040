"""Holding Ctrl-C and SIGTERM back until the run has been saved."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

from purestep.hooks import Hook, Run


class DeferredSignals(Hook):
    """Notes the first signal, and delivers it at the end. A second one is delivered at once."""

    def __init__(self, defers: bool) -> None:
        self._defers = defers
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._joined = False
        self._process = os.getpid()

    @property
    def has_come(self) -> bool:
        return self.received is not None

    def on_start(self, run: Run) -> None:
        if self._defers and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)

    def join(self) -> None:
        """Another rank has had a signal, so this one ends too."""
        if self.received is None and signal.SIGTERM in self._previous:
            self._joined = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process and number == signal.SIGINT:
            return  # a loader's forked worker, which must live until the step has finished
        if self.received is None and os.getpid() == self._process:
            self.received = number
        else:
            self.received = None
            self._deliver(number)

    def _deliver(self, number: int) -> None:
        handler = self._previous[number]
        if callable(handler):
            handler(number, None)
        # An exception, not the default's sudden death, so that the caller's clean-up runs.
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def on_end(self, run: Run) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is not None or self._joined:
            self._deliver(self.received or signal.SIGTERM)
