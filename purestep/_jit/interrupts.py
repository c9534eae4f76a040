"""Keeping a donated state through Ctrl-C.

A graph that overwrites a state holds the signal back until it has finished. If the caller then
misses the result, the state that it gave comes to stand for the new one.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from purestep._values.state import TrainState, stand_for

T = TypeVar("T")


def held_back(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function, and has a first Ctrl-C handled only once it has ended."""
    # The wrappers in the signal module convert handlers to enums, which takes a tenth of a small
    # step's time.
    handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return function(*arguments)
    waiting: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        waiting.append(number)
        if len(waiting) > 1:  # the user will not wait
            deliver(frame)

    def deliver(frame: FrameType | None) -> None:
        while waiting:
            handler(waiting.pop(), frame)

    try:
        _signal.signal(_signal.SIGINT, note)
        return function(*arguments)
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if waiting:
            deliver(None)


class _Result(weakref.ref[TrainState]):
    """Kept by a donated state, to see whether the new one is dropped on its way to the caller.

    Python raises a pending interrupt as a call ends, and so discards the result.

    Attributes:
        fields: The new state's.
        old: The donated state.
        caller, instruction: The caller's frame by its id, and where it stands during the call.
    """

    __slots__ = ("caller", "fields", "instruction", "old")
    fields: dict[str, Any]
    old: weakref.ref[TrainState]
    caller: int
    instruction: int


def watch_result(old: object, result: Any) -> None:
    """For `Jitted.__call__` alone, as it counts the frames up to that one's caller."""
    new = result[0] if type(result) is tuple and result else result
    if type(old) is not TrainState or type(new) is not TrainState:
        return
    try:
        caller = sys._getframe(4)  # past its two decorators
    except ValueError:  # it was called from C
        return
    watch = _Result(new, _on_drop)
    watch.fields = new.__dict__
    watch.old = weakref.ref(old)
    watch.caller = id(caller)
    watch.instruction = caller.f_lasti
    old.__dict__["_donated"] = watch


def _on_drop(watch: Any) -> None:
    fields = watch.fields
    watch.fields = {}
    frame = sys._getframe().f_back  # the caller, or the wrapper that it called
    if frame is None:
        return
    for one in (frame, frame.f_back):
        is_at_call = one and (id(one), one.f_lasti) == (watch.caller, watch.instruction)
        old = watch.old() if is_at_call else None
        if old is not None:
            stand_for(old, fields)
