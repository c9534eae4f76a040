"""Where a signal may break in, if the run does not come to its end by itself.

The signal's handler looks for these functions on the stack, so marking one costs its calls nothing.
"""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from purestep._hosts import Hosts

F = TypeVar("F", bound=Callable[..., Any])
DATA = 2.0
HOOK = 10.0
NEVER = math.inf
"""Seconds of grace. A resumed run reads its data again, but does not call a hook again."""
_grace: dict[CodeType, float] = {Hosts.sums.__code__: NEVER, Hosts.gather.__code__: NEVER}


def interrupted_after(seconds: float) -> Callable[[F], F]:
    def mark(function: F) -> F:
        _grace[function.__code__] = seconds
        return function

    return mark


def grace_at(frame: FrameType | None) -> float:
    """The longest of the marked functions that are running. Unmarked code is not interrupted."""
    codes = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    return max((_grace[code] for code in codes if code in _grace), default=NEVER)
