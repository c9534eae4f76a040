"""Telling when a function would compile without end, in a way that a resumed run agrees with."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

WINDOW = 1000
"""Calls. Graphs that are further apart, such as one for each epoch, are worth their time."""
MOST_VARIANTS = 8
"""Within a window, for calls that differ only in the values that a graph has built in."""
MOST_GRAPHS = 64
"""Within a window, of any kind."""
BLOCK = 32
MOST_RETRACES = 12
"""So many calls of a block may need a new trace that gives an old graph. A resumed process misses
one or two of those, so the limit is not near a half, a third or a quarter of the block."""


class Recompiles:
    """When each of a function's graphs was first needed.

    A resumed process compiles its graphs again, so they are known by digests and count only once.

    Attributes:
        reason: Why the function runs uncompiled from now on, if it does.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.reason: str | None = None
        self._first_calls: dict[str, int] = {}
        self._retraces: dict[str, int] = {}
        self._made_here: collections.Counter[str] = collections.Counter()

    def admits(self, family: str, variant: str) -> bool:
        """Counts a graph. False if it is one too many."""
        graph = f"{family}/{variant}"
        # What a digest leaves out, such as which function was passed, may tell two graphs apart.
        self._made_here[graph] += 1
        name = f"{graph}/{self._made_here[graph]}"
        if name in self._first_calls:
            return True
        recent = [old for old, call in self._first_calls.items() if call > self.calls - WINDOW]
        self._first_calls[name] = self.calls
        variants = [old for old in recent if old.startswith(f"{family}/")]
        return len(variants) < MOST_VARIANTS and len(recent) < MOST_GRAPHS

    def note_retrace(self) -> None:
        block = self.calls // BLOCK
        now = str(block)
        before = str(block - 1)
        self._retraces = {
            before: self._retraces.get(before, 0),
            now: self._retraces.get(now, 0) + 1,
        }

    def retraces_too_often(self) -> bool:
        return self._retraces.get(str(self.calls // BLOCK - 1), 0) >= MOST_RETRACES

    def state_dict(self) -> dict[str, Any]:
        counts = {"graphs": dict(self._first_calls), "retraces": dict(self._retraces)}
        return {"calls": self.calls, "reason": self.reason, **counts}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.calls = saved["calls"]
        self.reason = saved["reason"]
        self._first_calls = dict(saved["graphs"])
        self._retraces = dict(saved["retraces"])
