"""Names for charts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

# Elsewhere, brackets and question marks are a class's number or the user's own words.
_HAS_GLOB = re.compile(r"\*|(^|/)lr/.*[?\[]")
_IN_WORDS = (
    (r"(?<![^/])\*(?![^/])", "rest"),  # of a partition, in which the first match wins
    (r"(?<=[^\W_])\*", "_*"),
    (r"\*(?=[^\W_])", "*_"),
    (r"\*+", "any"),
    (r"\?", "x"),
    (r"\[!", "not-"),
    (r"[\[\]]", ""),
    (r",", "+"),
)


class Tags:
    """Spells out globs, which dashboards would take for patterns. No two names get one tag."""

    def __init__(self) -> None:
        self._tags: dict[str, str] = {}

    def __call__(self, values: Mapping[str, T]) -> dict[str, T]:
        new = [name for name in values if name not in self._tags]
        if new:
            taken = set(self._tags.values())
            # A name without a glob has the first claim to itself.
            for name in sorted(new, key=lambda name: (_in_words(name) != name, name)):
                tag = _in_words(name)
                number = 2
                while tag in taken:
                    tag = f"{_in_words(name)}_{number}"
                    number = number + 1
                self._tags[name] = tag
                taken.add(tag)
        return {self._tags[name]: value for name, value in values.items()}


def _in_words(name: str) -> str:
    for pattern, words in _IN_WORDS if _HAS_GLOB.search(name) else ():
        name = re.sub(pattern, words, name)
    return name
