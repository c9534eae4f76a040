"""The package's one lock, and giving back what was borrowed under it."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from purestep import _torch
from purestep._tracing.context import put_in_charge, tracer
from purestep._values.randomness import SeededTorch

F = TypeVar("F", bound=Callable[..., Any])

LOCK: Any = threading.RLock()
"""Held while code borrows what all threads share: a module, the global generators or the compiler.

With one lock there is no order to get wrong.
"""

UNDO_STACK: list[Callable[[], object]] = []
"""How to undo what the lock's holder has changed, the latest change last.

Ctrl-C can come between any two instructions. So an entry is added before its change begins, and
is removed after it has run, and running it twice does no harm.
"""

_times_held = getattr(LOCK, "_recursion_count", LOCK._is_owned)  # the first is new in 3.11.6


def is_borrowing() -> bool:
    """Whether this thread holds the lock, as it does in a step."""
    return bool(_times_held())


def unwind(mark: int) -> None:
    """Undoes all but the first ``mark`` changes."""
    while len(UNDO_STACK) > mark:
        try:
            UNDO_STACK[-1]()
        except Exception:  # it would only fail again
            UNDO_STACK.pop()
            raise
        UNDO_STACK.pop()


class Borrowed(contextlib.ContextDecorator):
    """Holds the lock around the context that ``make`` gives, and unwinds before it lets go."""

    def __init__(self, make: Callable[[], Any] = contextlib.nullcontext) -> None:
        self._make = make

    def __enter__(self) -> None:
        LOCK.acquire()
        self._mark = len(UNDO_STACK)
        self._open: Any = None
        try:
            context = self._make()
            if isinstance(context, SeededTorch):
                UNDO_STACK.append(context.__exit__)
                context.__enter__()
            else:
                context.__enter__()
                self._open = context
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, *error: Any) -> None:
        try:
            unwind(self._mark)
            if self._open is not None:
                self._open.__exit__(*error)
        except BaseException:
            unwind(self._mark)
            raise
        finally:
            LOCK.release()


def leaves_no_trace(function: F) -> F:
    """Finishes what an interruption cuts short: a ``with`` cannot protect its own two ends."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        held = _times_held()
        switches = _torch.thread_switches()
        current = tracer()
        mark = len(UNDO_STACK) if held else 0
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if _times_held():
                unwind(mark)
            # It was cut short inside a trace, or inside one of torch's modes.
            if tracer() is not current or _torch.thread_switches()[2:] != switches[2:]:
                # Contexts made of generators end when they are dropped: now, and not at random.
                traceback.clear_frames(error.__traceback__)
            _torch.set_thread_switches(switches)
            put_in_charge(current)
            while _times_held() > held:
                LOCK.release()
            _torch.explain_if_missing(error)
            raise

    return call  # type: ignore[return-value]


def _take_over() -> None:
    """In a forked child, a thread that was in a step is gone, and cannot give anything back."""
    if not _times_held():
        LOCK._at_fork_reinit()
        while UNDO_STACK:
            with contextlib.suppress(Exception):  # a GPU is out of a child's reach
                unwind(0)


IN_A_CHILD: list[Callable[[], object]] = [_take_over]
"""What a forked child does first, once `prepare_for_forks` has run."""


@functools.cache
def prepare_for_forks() -> None:
    """For whatever makes a step. Only to import purestep changes nothing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_torch.end_worker_threads, after_in_child=_begin_child)


def _begin_child() -> None:
    for task in IN_A_CHILD:
        task()


class Turn:
    """The use of some memory that only saves time. A thread that misses it goes on without."""

    def __init__(self) -> None:
        self._token = [True]

    def take(self) -> bool:
        try:
            return self._token.pop()  # atomic
        except IndexError:
            return False

    def give_back(self) -> None:
        self._token.append(True)
