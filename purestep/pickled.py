"""The one name of purestep's that a pickled state holds: `new`. It never moves.

A pickle usually names each class by its module, which would fix the layout of the package for good.
"""

from __future__ import annotations

from typing import Any, TypeVar

__all__: list[str] = []

Class = TypeVar("Class", bound=type)
CLASSES: dict[str, Any] = {}
"""Those of purestep's classes that a state can hold. Their names and fields are stored data."""


def new(name: str, *args: Any) -> Any:
    """An object of one of `CLASSES`. The unpickler then gives it its fields."""
    cls = CLASSES[name]
    return cls.__new__(cls, *args)


def by_name(cls: Class) -> Class:
    """A decorator that has a class pickled by its bare name, through `new`."""
    name = cls.__qualname__
    assert CLASSES.setdefault(name, cls) is cls, f"Two stored classes are called {name}."
    cls.__reduce_ex__ = _reduce  # type: ignore[assignment, method-assign]
    return cls


def _reduce(value: Any, protocol: int) -> Any:
    cls = type(value)
    usual: Any = object.__reduce_ex__(value, 2)  # later ones add only keywords for __new__
    is_subclass = CLASSES.get(cls.__qualname__) is not cls  # a user's, which its module must define
    if is_subclass or cls.__reduce__ is not object.__reduce__:
        return usual
    _, (_, *args), *fields = usual
    return new, (cls.__qualname__, *args), *fields
