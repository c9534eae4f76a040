"""Choosing parameters by name."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from purestep._values import tree

Globs = str | tuple[str, ...] | list[str]


def as_globs(globs: Globs) -> tuple[str, ...]:
    patterns = (globs,) if isinstance(globs, str) else globs
    if not isinstance(patterns, tuple | list) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(
            f"Name parameters with a glob such as 'head.*', or a tuple of them, not {globs!r:.60}."
        )
    return tuple(patterns)


def matches(name: str, globs: Globs) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in as_globs(globs))


def matching(globs: Globs, names: Iterable[str], owner: str, advice: str = "") -> list[str]:
    """The names that match. A glob that matches none is a mistake."""
    names = list(names)
    for pattern in as_globs(globs):
        if any(fnmatchcase(name, pattern) for name in names):
            continue
        if any(name.startswith(pattern + ".") for name in names):  # it names a module
            repair = f"Write {pattern + '.*'!r}."
        else:
            repair = f"Correct it or remove it. {advice}".rstrip()
        raise ValueError(
            f"The glob {pattern!r} of {owner} matches no trainable parameter. {repair} "
            f"The names are: {tree.listing(names, 12)}."
        )
    return [name for name in names if matches(name, globs)]
