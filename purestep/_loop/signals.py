"""Holding signals back until the run has been saved.

A run that has had a signal ends after its current step. If it is stuck, in a loader or a hook, a
timer breaks into the wait. `interrupted_after` marks the functions where that is safe.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from purestep._hosts import Hosts

F = TypeVar("F", bound=Callable[..., Any])

# Seconds of grace. A resumed run reads its data again, but does not call a hook again.
DATA = 2.0
HOOK = 10.0
NEVER = math.inf

_WARNINGS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")  # from a closed terminal, or a scheduler
_TICK = 0.25
_ECHO = 1.0  # seconds in which torchrun passes on a signal that a rank has had itself
_grace: dict[CodeType, float] = {Hosts.sums.__code__: NEVER, Hosts.gather.__code__: NEVER}


def interrupted_after(seconds: float) -> Callable[[F], F]:
    """The timer looks for the marked functions on the stack, so a mark costs a call nothing."""

    def mark(function: F) -> F:
        _grace[function.__code__] = seconds
        return function

    return mark


def _grace_at(frame: FrameType | None) -> float:
    """The longest of the marked functions that are running. Unmarked code is not interrupted."""
    codes = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    return max((_grace[code] for code in codes if code in _grace), default=NEVER)


def _ending(number: int) -> BaseException:
    """An exception, not the default's sudden death, so that the caller's clean-up runs."""
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(128 + number)


class DeferredSignals:
    """Notes the first signal, and delivers it at the end. Only a second Ctrl-C does not wait.

    A run that is not saved has nothing to wait for, and leaves the signals alone.
    """

    def __init__(self, is_saved: bool, ranks: int) -> None:
        self._is_saved = is_saved
        self._ranks = ranks
        self._process = os.getpid()
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._joined = False
        self._is_hurried = False
        self._since = math.inf
        self._timer: tuple[float, float] | None = None
        self._lost_worker: Exception | None = None

    @property
    def has_come(self) -> bool:
        return self.received is not None

    def allow_clean_up(self, error: BaseException) -> bool:
        """Whether to end in order after an error. A Ctrl-C that was not held back means at once."""
        return isinstance(error, Exception) or (self._is_saved and not self._is_hurried)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        try:
            if self._is_saved and threading.current_thread() is threading.main_thread():
                self._install()
            yield
        finally:
            self._uninstall()
            if self.received is not None or self._joined:
                self._deliver(self.received or signal.SIGTERM)

    def _install(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handle(number, self._note)
        for name in _WARNINGS:  # only where it would kill the process
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
                self._handle(getattr(signal, name), self._note)
        self.guard_workers()

    def _uninstall(self) -> None:
        self._since = -math.inf  # so that no timer starts now
        self._lost_worker = None
        if self._timer is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in list(self._previous.items()):
            signal.signal(number, handler)
        if self._timer is not None:  # the user's own, now that its handler is back
            signal.setitimer(signal.ITIMER_REAL, *self._timer)

    def _handle(self, number: int, handler: Any) -> None:
        self._previous[number] = signal.getsignal(number)  # first, as the handler needs it
        signal.signal(number, handler)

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
            if not self.has_come and _grace_at(frame) <= DATA:  # a fetch is the place to raise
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
        elif number == signal.SIGINT and not self._may_be_echo():
            self.received = None
            self._joined = False
            self._is_hurried = True
            self._deliver(number)

    def _may_be_echo(self) -> bool:
        return self._ranks > 1 and time.monotonic() <= self._since + _ECHO

    def _start_timer(self) -> None:
        if self._since == math.inf:
            self._since = time.monotonic()
            if hasattr(signal, "setitimer") and signal.getsignal(signal.SIGALRM) is not None:
                self._handle(signal.SIGALRM, self._tick)
                self._timer = signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)

    def _tick(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._since > _grace_at(frame):
            self.interrupt()

    def interrupt(self) -> None:
        """Raises if a signal has come. The run is then saved as after any error."""
        if self.received is not None:
            raise _ending(self.received)
        self.report_workers()

    def report_workers(self) -> None:
        """Raises the error of a loader's dead worker, unless a signal explains its death."""
        if self._lost_worker is not None and not self.has_come:
            raise self._lost_worker

    def join(self) -> None:
        """Some rank has had a signal, so this one ends too."""
        self._joined = signal.SIGTERM in self._previous

    def _deliver(self, number: int) -> None:
        handler = self._previous[number]
        if callable(handler):
            handler(number, None)
        raise _ending(number)
