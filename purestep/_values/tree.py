"""Pytrees: how purestep's values, and users' batches, are taken apart and put together."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, dataclass_transform

import numpy as np
import optree
import torch
from torch import Tensor

from purestep import _torch, pickled
from purestep._values import counting, foreign, host_copies

T = TypeVar("T")
Tree = Any
NAMESPACE = "purestep"
WITH_ATTRIBUTES = "purestep.attributes"
"""The namespace of `flatten_with_attributes`."""
NODE_TYPES: dict[str, type] = {}
"""The classes made by `node`, by name: the only ones that reading a checkpoint can build."""

_EVERY_NAMESPACE: Any = vars(optree.registry)["__GLOBAL_NAMESPACE"]
_known_leaf_types: dict[str, set[type]] = {
    namespace: {Tensor, torch.nn.Parameter, int, float, bool, str}
    for namespace in (NAMESPACE, WITH_ATTRIBUTES)
}
_TENSORS = {Tensor}
_NOTES: dict[type, tuple[str, ...]] = {}


def register(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Make one of purestep's own classes a node for optree and for torch."""
    optree.register_pytree_node(cls, flatten, unflatten, namespace=_EVERY_NAMESPACE)
    _torch.register_pytree(cls, flatten, unflatten)


def register_with_attributes(
    cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    """Give a class a way of its own through `flatten_with_attributes`."""
    optree.register_pytree_node(cls, flatten, unflatten, namespace=WITH_ATTRIBUTES)


def static(**options: Any) -> Any:
    """Mark a field of a `node` as part of the tree's structure, not as a child."""
    return dataclasses.field(metadata={"static": True}, **options)


def note(default: Any) -> Any:
    """A `static` field that does not keep two trees from being mapped together.

    `jit` still tells its values apart, and a checkpoint keeps it.
    """
    return dataclasses.field(metadata={"static": True, "note": True}, default=default)


class _Notes(tuple[Any, ...]):
    """The values of a node's notes. They equal any others."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return False

    def __hash__(self) -> int:
        return 0


def stored_name(cls: type) -> str:
    """What a checkpoint calls a class. purestep's own leave their module out, so they can move."""
    module = "purestep"
    if not cls.__module__.startswith("purestep."):
        module = cls.__module__
    return f"{module}.{cls.__qualname__}"


@dataclass_transform(frozen_default=True, field_specifiers=(static, note, dataclasses.field))
def node(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree node."""
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    statics = tuple(field.name for field in fields if field.metadata.get("static"))
    notes = tuple(field.name for field in fields if field.metadata.get("note"))
    children = tuple(field.name for field in fields if field.name not in statics)
    names = statics + children
    assert not notes or notes == statics, "A node with notes has no other static fields."

    def flatten(value: T) -> tuple[list[Any], tuple[Any, ...], tuple[str, ...]]:
        metadata = tuple([getattr(value, name) for name in statics])
        return [getattr(value, name) for name in children], metadata, children

    def unflatten(metadata: tuple[Any, ...], values: Iterable[Any]) -> T:
        # Skips __init__: a tree map may put anything in the place of a leaf.
        value = object.__new__(cls)
        value.__dict__.update(zip(names, (*metadata, *values), strict=True))
        return value

    def flatten_leniently(value: T) -> tuple[list[Any], tuple[Any, ...], tuple[str, ...]]:
        values, metadata, _ = flatten(value)
        return values, _Notes(metadata), children

    register(cls, flatten_leniently if notes else flatten, unflatten)
    if notes:
        register_with_attributes(cls, flatten, unflatten)
        _NOTES[cls] = notes
    if cls.__module__.startswith("purestep."):
        pickled.by_name(cls)
    NODE_TYPES[stored_name(cls)] = cls
    return cls


def _has_notes(value: object) -> bool:
    return type(value) in _NOTES


def notes_in(tree: Tree) -> dict[str, Any]:
    """Each `note` of a tree's nodes, by its path."""
    parts, structure = flatten(tree, _has_notes)
    return {
        "/".join(map(str, (*path, name))): getattr(part, name)
        for path, part in zip(structure.paths(), parts, strict=True)
        for name in _NOTES.get(type(part), ())
    }


def with_notes(tree: T, notes: Mapping[str, Any]) -> T:
    """A tree with other values in some of its notes."""
    parts, structure = flatten(tree, _has_notes)
    for at, path in enumerate(structure.paths()):
        for name in _NOTES.get(type(parts[at]), ()):
            key = "/".join(map(str, (*path, name)))
            if key in notes:
                parts[at] = dataclasses.replace(parts[at], **{name: notes[key]})
    return structure.unflatten(parts)  # type: ignore[return-value]


@pickled.by_name
class FrozenMap(Mapping[str, Tensor]):
    """A read-only mapping that keeps its order."""

    __slots__ = ("_items",)

    def __init__(self, items: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = ()) -> None:
        self._items: dict[str, Tensor] = dict(
            items._items if isinstance(items, FrozenMap) else items
        )

    def __getitem__(self, name: str) -> Tensor:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def keys(self) -> Any:
        return self._items.keys()

    def items(self) -> Any:
        return self._items.items()

    def values(self) -> Any:
        return self._items.values()

    def __or__(self, changes: Mapping[str, Tensor]) -> FrozenMap:
        if not changes:
            return self
        return FrozenMap({**self._items, **changes})

    def __repr__(self) -> str:
        return f"FrozenMap({self._items!r})"


register(
    FrozenMap,
    lambda mapping: (list(mapping.values()), tuple(mapping), tuple(mapping)),
    lambda names, values: FrozenMap(zip(names, values, strict=True)),
)


register_with_attributes(
    torch.Size, lambda size: (list(size), None), lambda _, sizes: foreign.size_of(sizes)
)


def _learn(leaf: Any, namespace: str) -> bool:
    """Teach optree a user's class, in purestep's namespaces only. False if it stays a leaf."""
    cls = type(leaf)
    if optree.register_pytree_node.get(cls, namespace=namespace):  # type: ignore[attr-defined]
        return True
    with_attributes = namespace == WITH_ATTRIBUTES
    functions = foreign.node_functions(cls, with_attributes)
    if functions is None:
        _known_leaf_types[namespace].add(cls)
        return False
    if not foreign.is_container(cls) and not foreign.is_tree_of_tensors(leaf):
        return False
    with contextlib.suppress(ValueError):  # another thread was first
        optree.register_pytree_node(cls, *functions, namespace=namespace)
    return True


def flatten(
    tree: Tree, is_leaf: Callable[[Any], bool] | None = None, namespace: str = NAMESPACE
) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves and the structure of a tree. Any mapping or dataclass is a node."""
    leaves, structure = optree.tree_flatten(tree, is_leaf, namespace=namespace)
    known = _known_leaf_types[namespace]
    if known.issuperset(map(type, leaves)):
        return leaves, structure
    learned = [
        _learn(leaf, namespace)
        for leaf in leaves
        if type(leaf) not in known and not (is_leaf is not None and is_leaf(leaf))
    ]
    if not any(learned):
        return leaves, structure
    return flatten(tree, is_leaf, namespace)  # the new nodes may hold further classes


def flatten_with_attributes(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    """`flatten`, down to all that a user's code could read.

    A mapping's attributes are children like its items, and any object that holds tensors is a node.
    """
    return flatten(tree, None, WITH_ATTRIBUTES)


def children(value: Any) -> Iterable[Any]:
    """One level of `flatten_with_attributes`."""
    if type(value) in (dict, list, tuple):
        return value.values() if type(value) is dict else value  # type: ignore[no-any-return]
    found = optree.tree_leaves(value, lambda part: part is not value, namespace=WITH_ATTRIBUTES)
    return [part for part in found if part is not value]


def map_with_attributes(function: Callable[[Tensor], Any], tree: T) -> T:
    """A copy of a tree's objects, with a function applied to each tensor in them."""
    values, structure = flatten_with_attributes(tree)
    mapped = (function(value) if isinstance(value, Tensor) else value for value in values)
    return structure.unflatten(mapped)  # type: ignore[return-value]


def are_columns(tree: Tree) -> bool:
    """Whether it is a tuple or a list of plain tensors: the usual batch, and worth a shortcut."""
    return type(tree) in (tuple, list) and _TENSORS.issuperset(map(type, tree))


def leaves(tree: Tree) -> list[Any]:
    if are_columns(tree):
        return list(tree)
    return flatten(tree)[0]


def tensors(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def path_names(structure: optree.PyTreeSpec) -> list[str]:
    """A name such as ``params/fc.weight`` for each leaf."""
    return ["/".join(map(str, path)) for path in structure.paths()]


def named_leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    values, structure = flatten(tree, is_leaf)
    named = dict(zip(path_names(structure), values, strict=True))
    if len(named) < len(values):
        names = path_names(structure)
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two leaves have the path {twice!r}. Rename a key that contains '/'.")
    return named


def map_tensors(function: Callable[..., Any], tree: T, *others: Tree) -> T:
    """Apply a function to the tensors of a tree, and to the same places in other trees."""
    values, structure = flatten(tree)
    columns = [structure.flatten_up_to(other) for other in others]
    return structure.unflatten(  # type: ignore[return-value]
        function(value, *rest) if isinstance(value, Tensor) else value
        for value, *rest in zip(values, *columns, strict=True)
    )


def describe(leaf: object) -> str:
    """A leaf in a few characters, for messages: ``float32[8, 3]``."""
    if not isinstance(leaf, Tensor):
        text = repr(leaf)
        if len(text) <= 40:
            return text
        return f"a {type(leaf).__name__}"
    place = "" if leaf.device.type == "cpu" else f" on {leaf.device}"
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}{place}"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Some names for a message, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def to_device(batch: T, device: torch.device) -> T:
    """A batch on a device, without waiting for the copy. NumPy arrays become tensors."""
    if all(type(value) is Tensor and value.device == device for value in leaves(batch)):
        return batch
    values, structure = flatten(batch, _moves_itself)
    return structure.unflatten(map(functools.partial(_move, device=device), values))  # type: ignore[return-value]


def _moves_itself(value: object) -> bool:
    # A packed sequence's batch_sizes must stay on the host, and a TensorDict notes its device.
    is_packed = isinstance(value, torch.nn.utils.rnn.PackedSequence)
    return is_packed or (isinstance(value, Mapping) and hasattr(type(value), "device"))


def _move(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        leaf = torch.from_numpy(np.array(leaf))
    if isinstance(leaf, Tensor):
        # Elsewhere, a non-blocking copy could be read before it has arrived, or outlive its source.
        sent = leaf.to(device, non_blocking=device.type == "cuda")
        host_copies.keep(leaf, sent)
        return sent
    if type(leaf) in (str, int, float) or isinstance(leaf, torch.nn.Module):
        return leaf
    if callable(getattr(leaf, "to", None)):
        return map_with_attributes(lambda tensor: tensor, leaf).to(device)  # PyG's works in place
    return map_with_attributes(functools.partial(_move, device=device), leaf)


count_examples = counting.count_examples


def take_rows(batch: Tree, rows: Sequence[int]) -> Tree:
    """Some examples of a batch. Leaves without an axis of examples stay whole."""
    count, lists = counting.read(batch)

    def is_listed(value: object) -> bool:
        return any(value is one for one in lists)

    def take(value: Any) -> Any:
        if is_listed(value):
            return type(value)(value[row] for row in rows)
        if getattr(value, "ndim", 0) and len(value) == count:
            return value[list(rows)]
        return value

    values, structure = flatten(batch, is_listed)
    return structure.unflatten(map(take, values))
