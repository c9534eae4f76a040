"""Taking a user's own mapping or object apart, and building its like from other values.

Each object is rebuilt from itself. Nothing is kept of a class's first object, or of any other.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Flattened = tuple[list[Any], Any, tuple[Any, ...]]
"""As optree wants it: the children, all else, and the children's names."""

_MOST_SEARCHED = 2000


def is_container(cls: type) -> bool:
    """Whether a class's objects are nodes whatever they hold."""
    return issubclass(cls, Mapping) or dataclasses.is_dataclass(cls)


def node_functions(
    cls: Any, with_attributes: bool
) -> tuple[Callable[..., Flattened], Callable[..., Any]] | None:
    """How to flatten and unflatten a class's objects. None if they are leaves."""
    if issubclass(cls, nn.Module):
        return None
    is_dataclass = dataclasses.is_dataclass(cls)
    by_attributes = functools.partial(_flatten, with_attributes), functools.partial(_unflatten, cls)
    if issubclass(cls, Mapping) and is_dataclass:  # such as a Hugging Face model's output
        return _items_of, lambda keys, values: cls(**dict(zip(keys, values, strict=True)))
    if issubclass(cls, dict | MutableMapping):
        return by_attributes
    if with_attributes and is_only_attributes(cls):
        return by_attributes
    if issubclass(cls, Mapping):
        return _items_of, lambda keys, values: cls(dict(zip(keys, values, strict=True)))
    if is_dataclass:
        return _fields_of, functools.partial(_with_fields, cls)
    return None


def is_only_attributes(cls: type) -> bool:
    """Whether a blank object with the attributes of another is a copy of it."""
    if cls is types.SimpleNamespace:
        return True
    is_ours = cls.__module__.startswith("purestep._")
    if is_ours or cls is object or issubclass(cls, enum.Enum | nn.Module):
        return False
    if hasattr(cls, "__del__"):  # a copy would close what the original still uses
        return False
    try:
        object.__new__(cls)
    except TypeError:  # part of it is written in C
        return False
    return True


def blank(cls: Any) -> Any:
    """An object whose ``__init__`` has not run."""
    if cls is types.SimpleNamespace:
        return cls()
    if issubclass(cls, dict):
        return _dict_class(cls).__new__(cls)
    return object.__new__(cls)


def is_tree_of_tensors(root: Any) -> bool:
    """Whether an object holds a tensor, and nothing in it leads back to itself."""
    budget = _MOST_SEARCHED
    has_tensor = False

    def is_tree(value: Any, above: tuple[int, ...]) -> bool:
        nonlocal budget, has_tensor
        budget -= 1
        has_tensor |= issubclass(type(value), Tensor)
        if id(value) in above:
            return False
        return all(is_tree(part, (*above, id(value))) for part in parts_of(value) if budget > 0)

    return is_tree(root, ()) and has_tensor


def parts_of(value: Any) -> list[Any]:
    """The items of a built-in container, or the attributes of an object."""
    kind = type(value)  # isinstance would ask the object
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, list | tuple):
        return list(value)
    if not is_only_attributes(kind):
        return []
    return list(attributes_of(value).values())


def size_of(sizes: Iterable[Any]) -> Any:
    """A ``torch.Size``; or a tuple, if a tree map has put other things in the sizes' place."""
    sizes = tuple(sizes)
    if not {int, torch.SymInt}.issuperset(map(type, sizes)):
        return sizes
    return torch.Size(sizes)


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
    """Where an object keeps its items, if it is a mapping, and which attributes it has.

    Attributes:
        holder: The name and class of the attribute that has them, as ``data`` does in a UserDict.
        mirrored: The items that are attributes too.
        is_own_namespace: Whether its class has set ``self.__dict__ = self``.
        attributes: The names of the other attributes that are children.
        carried: The names of those that are not.
    """

    keys: tuple[Any, ...]
    holder: tuple[str, type] | None
    mirrored: tuple[str, ...]
    is_own_namespace: bool
    attributes: tuple[str, ...]
    carried: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Shell:
    """An object without its children.

    Attributes:
        carried: The values of the attributes that are not children.
        links: The weak references by which its parts point back at it, as PyG's stores do.
    """

    layout: _Layout
    # Left out of comparisons, as two batches of one form differ in a tokenizer's encodings.
    carried: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)
    links: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, in its ``__dict__`` and its slots, read without its class's code."""
    state: Any = vars(value) if type(value) is types.SimpleNamespace else object.__getstate__(value)
    if not isinstance(state, tuple):  # it has no slots
        state = (state, {})
    namespace, slots = state
    attributes = dict(dict.items(namespace or {})) | slots
    if issubclass(type(value), collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    return attributes


def put_attributes(owner: Any, attributes: Mapping[str, Any]) -> None:
    """Sets attributes without running any code of their owner's class."""
    for name, value in attributes.items():
        if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):  # a slot
            object.__setattr__(owner, name, value)
        else:
            vars(owner)[name] = value


def _dict_class(cls: type) -> Any:
    """A subclass may give its own methods another meaning, so those of its base are used."""
    if not issubclass(cls, collections.OrderedDict):
        return dict
    return collections.OrderedDict


def _holds(store: object, items: dict[Any, Any]) -> bool:
    """Whether ``store`` is the dict in which a mapping keeps these items."""
    if type(store) not in (dict, collections.OrderedDict):
        return False
    assert isinstance(store, dict)
    return list(store) == list(items) and all(store[key] is items[key] for key in items)


def _weak_references(attributes: Iterable[Any]) -> Iterable[tuple[Any, str]]:
    """The places of those in an object's parts, and in the parts that it keeps in dicts."""
    for attribute in attributes:
        parts = attribute.values() if type(attribute) is dict else [attribute]
        for part in parts:
            if not type(part).__dictoffset__ or issubclass(type(part), Tensor | type):
                continue
            for name, value in vars(part).items():
                if type(value) is weakref.ref:
                    yield vars(part), name


def _flatten(with_attributes: bool, value: Any) -> Flattened:
    is_dict = isinstance(value, dict)
    items: dict[Any, Any] = {}
    if isinstance(value, Mapping):
        items = dict(_dict_class(type(value)).items(value) if is_dict else value.items())
    is_own_namespace = is_dict and getattr(value, "__dict__", None) is value
    attributes = {} if is_own_namespace else attributes_of(value)

    holder = None
    if isinstance(value, Mapping) and not is_dict:
        holder = next(((name, type(x)) for name, x in attributes.items() if _holds(x, items)), None)
    if holder is not None:
        del attributes[holder[0]]
    # Where the items are cannot be told, so the attributes that hide them are the children.
    is_opaque = not is_dict and holder is None
    if is_opaque:
        items = {}

    mirrored = tuple(name for name, x in attributes.items() if name in items and items[name] is x)
    for name in mirrored:
        del attributes[name]

    references = [namespace[name] for namespace, name in _weak_references(attributes.values())]
    links = tuple(reference for reference in references if reference() is value)
    are_children = is_opaque or with_attributes
    carried = {n: x for n, x in attributes.items() if type(x) is weakref.ref or not are_children}
    children = {name: x for name, x in attributes.items() if name not in carried}
    layout = _Layout(tuple(items), holder, mirrored, is_own_namespace, (*children,), (*carried,))
    shell = _Shell(layout, tuple(carried.values()), links)
    return [*items.values(), *children.values()], shell, (*items, *children)


def _unflatten(cls: Any, shell: _Shell, children: Iterable[Any]) -> Any:
    layout = shell.layout
    values = list(children)
    count = len(layout.keys)
    items = dict(zip(layout.keys, values[:count], strict=True))
    attributes = dict(zip(layout.attributes, values[count:], strict=True))

    rebuilt = blank(cls)
    if shell.links:  # the parts now belong to the new object
        for namespace, name in list(_weak_references(attributes.values())):
            if any(namespace[name] is link for link in shell.links):
                namespace[name] = weakref.ref(rebuilt)
    attributes.update(zip(layout.carried, shell.carried, strict=True))
    attributes |= {name: items[name] for name in layout.mirrored}
    if layout.holder is not None:
        name, holder_class = layout.holder
        attributes[name] = holder_class(items)
    if issubclass(cls, dict):
        for key, item in items.items():
            _dict_class(cls).__setitem__(rebuilt, key, item)
    if layout.is_own_namespace:
        object.__setattr__(rebuilt, "__dict__", rebuilt)
    put_attributes(rebuilt, attributes)
    return rebuilt
