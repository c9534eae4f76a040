"""Taking a user's own mapping or dataclass apart, and building its like from other values.

Each object is rebuilt from itself. Nothing is kept of a class's first object, or of any other.
"""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

Flattened = tuple[list[Any], Any, tuple[Any, ...]]
"""As optree wants it: the children, all else, and the children's names."""

attributes_are_children = contextvars.ContextVar("attributes_are_children", default=False)


def node_functions(cls: Any) -> tuple[Callable[..., Flattened], Callable[..., Any]] | None:
    """How to flatten and unflatten a class's objects. None if they are leaves."""
    is_dataclass = dataclasses.is_dataclass(cls)
    if issubclass(cls, Mapping) and is_dataclass:  # such as a Hugging Face model's output
        return _items_of, lambda keys, values: cls(**dict(zip(keys, values, strict=True)))
    if issubclass(cls, dict | MutableMapping):
        return _flatten_mapping, functools.partial(_unflatten_mapping, cls)
    if issubclass(cls, Mapping):
        return _items_of, lambda keys, values: cls(dict(zip(keys, values, strict=True)))
    if is_dataclass:
        return _fields_of, functools.partial(_with_fields, cls)
    return None


def _items_of(mapping: Mapping[Any, Any]) -> Flattened:
    keys = tuple(mapping)
    return list(mapping.values()), keys, keys


def _fields_of(value: Any) -> Flattened:
    names = tuple(field.name for field in dataclasses.fields(value))
    return [getattr(value, name) for name in names], names, names


def _with_fields(cls: Any, names: Iterable[str], values: Iterable[Any]) -> Any:
    rebuilt = object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(rebuilt, name, value)
    return rebuilt


class _Layout(NamedTuple):
    """Where a mapping keeps its items.

    Attributes:
        holder: The name and class of the attribute that has them, as ``data`` does in a UserDict.
        mirrored: The items that are attributes too.
        is_own_namespace: Whether its class has set ``self.__dict__ = self``.
        attributes: The names of the other attributes.
    """

    keys: tuple[Any, ...]
    holder: tuple[str, type] | None
    mirrored: tuple[str, ...]
    is_own_namespace: bool
    attributes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Shell:
    """A mapping without its children. ``carried`` has the attributes, unless they are children."""

    layout: _Layout
    # Left out of comparisons, as two batches of one form differ in a tokenizer's encodings.
    carried: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)


def _attributes_of(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)
    namespace, slots = state if isinstance(state, tuple) else (state, {})
    attributes = dict(dict.items(namespace or {})) | slots
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    return attributes


def _dict_class(cls: type) -> Any:
    """A subclass may give its own methods another meaning, so those of its base are used."""
    return collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict


def _holds(store: object, items: dict[Any, Any]) -> bool:
    if type(store) not in (dict, collections.OrderedDict):
        return False
    assert isinstance(store, dict)
    return list(store) == list(items) and all(store[key] is items[key] for key in items)


def _flatten_mapping(mapping: Any) -> Flattened:
    is_dict = isinstance(mapping, dict)
    items = dict(_dict_class(type(mapping)).items(mapping) if is_dict else mapping.items())
    is_own_namespace = is_dict and getattr(mapping, "__dict__", None) is mapping
    attributes = {} if is_own_namespace else _attributes_of(mapping)
    holders = ((name, type(x)) for name, x in attributes.items() if _holds(x, items))
    holder = None if is_dict else next(holders, None)
    if holder is not None:
        del attributes[holder[0]]
    # Where the items are cannot be told, so the attributes that hide them are the children.
    is_opaque = not is_dict and holder is None
    if is_opaque:
        items = {}
    mirrored = tuple(name for name, x in attributes.items() if name in items and items[name] is x)
    for name in mirrored:
        del attributes[name]

    layout = _Layout(tuple(items), holder, mirrored, is_own_namespace, tuple(attributes))
    if is_opaque or attributes_are_children.get():
        return [*items.values(), *attributes.values()], _Shell(layout, ()), (*items, *attributes)
    return list(items.values()), _Shell(layout, tuple(attributes.values())), layout.keys


def _unflatten_mapping(cls: Any, shell: _Shell, children: Iterable[Any]) -> Any:
    layout = shell.layout
    values = [*children, *shell.carried]
    count = len(layout.keys)
    items = dict(zip(layout.keys, values[:count], strict=True))
    attributes = dict(zip(layout.attributes, values[count:], strict=True))
    attributes |= {name: items[name] for name in layout.mirrored}
    if layout.holder is not None:
        name, holder_class = layout.holder
        attributes[name] = holder_class(items)

    if issubclass(cls, dict):
        rebuilt = _dict_class(cls).__new__(cls)
        for key, item in items.items():
            _dict_class(cls).__setitem__(rebuilt, key, item)
    else:
        rebuilt = object.__new__(cls)
    if layout.is_own_namespace:
        attributes = {"__dict__": rebuilt}
    for name, value in attributes.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt
