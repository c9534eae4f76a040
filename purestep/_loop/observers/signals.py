"""Holding signals back until the run has been saved."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from purestep._loop import waits
from purestep._loop.progress import Progress
from purestep.hooks import Hook, Run

_WARNINGS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")  # from a closed terminal, or a scheduler
_TICK = 0.25
_ECHO = 1.0  # seconds in which torchrun passes on a signal that a rank has had itself


def _ending(number: int) -> BaseException:
    """An exception, not the default's sudden death, so that the caller's clean-up runs."""
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(128 + number)


class DeferredSignals(Hook):
    """Notes the first signal, and delivers it at the end. Only a second Ctrl-C does not wait.

    From then on a timer breaks into any wait that has outlasted its grace (see `waits`).
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._process = os.getpid()
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._joined = False
        self._since = math.inf
        self._timer: tuple[float, float] | None = None
        self._lost_worker: Exception | None = None

    @property
    def has_come(self) -> bool:
        return self.received is not None

    def _handle(self, number: int, handler: Any) -> None:
        self._previous[number] = signal.getsignal(number)  # first, as the handler needs it
        signal.signal(number, handler)

    def on_start(self, run: Run) -> None:
        if run.run_dir is None or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handle(number, self._note)
        for name in _WARNINGS:  # only where it would kill the process
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
                self._handle(getattr(signal, name), self._note)
        self.guard_workers()

    def on_validation(self, run: Run) -> None:
        self.guard_workers()

    def on_epoch_end(self, run: Run) -> None:
        self.guard_workers()  # those of validation

    def guard_workers(self) -> None:
        """With its first workers, torch sets a handler that raises wherever the process is.

        A signal to a job kills the workers too, and that error would break the step or the save.
        """
        handler = None
        if hasattr(signal, "SIGCHLD"):
            handler = signal.getsignal(signal.SIGCHLD)
        if self._previous and getattr(handler, "__module__", "").startswith("torch.utils.data"):
            self._handle(signal.SIGCHLD, self._note_child)

    def _note_child(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[number](number, frame)
        except Exception as error:
            if os.getpid() != self._process:
                raise
            if not self.has_come and waits.grace_at(frame) <= waits.DATA:
                raise
            self._lost_worker = error
            self._start_timer()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a loader's forked worker outlives Ctrl-C
            if number != signal.SIGINT:
                self._deliver(number)
        elif self.received is None:
            self.received = number
            self._start_timer()
            self.guard_workers()
        elif number == signal.SIGINT and (
            self._progress.hosts.size == 1 or time.monotonic() > self._since + _ECHO
        ):
            self.received = None
            self._joined = False
            self._progress.is_hurried = True
            self._deliver(number)

    def _start_timer(self) -> None:
        if self._since == math.inf:
            self._since = time.monotonic()
            if hasattr(signal, "setitimer") and signal.getsignal(signal.SIGALRM) is not None:
                self._handle(signal.SIGALRM, self._tick)
                self._timer = signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)

    def _tick(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._since > waits.grace_at(frame):
            self.interrupt()

    def interrupt(self) -> None:
        """Raises if a signal has come. The run is then saved as after any error."""
        if self.received is not None:
            raise _ending(self.received)
        self.report_workers()

    def report_workers(self) -> None:
        if self._lost_worker is not None and not self.has_come:
            raise self._lost_worker

    def join(self) -> None:
        """Some rank has had a signal, so this one ends too."""
        self._joined = signal.SIGTERM in self._previous
        self._progress.run._has_failed = True

    def _deliver(self, number: int) -> None:
        handler = self._previous[number]
        if callable(handler):
            handler(number, None)
        raise _ending(number)

    def on_end(self, run: Run) -> None:
        self._since, self._lost_worker = -math.inf, None  # so that no timer starts now
        if self._timer is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in list(self._previous.items()):
            signal.signal(number, handler)
        if self._timer is not None:
            signal.setitimer(signal.ITIMER_REAL, *self._timer)
        if self.received is not None or self._joined:
            self._deliver(self.received or signal.SIGTERM)
