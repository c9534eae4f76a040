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

from purestep import _torch
from purestep._values import counting, foreign

T = TypeVar("T")
Tree = Any
NAMESPACE = "purestep"
NODE_TYPES: dict[str, type] = {}
"""The classes made by `node`, by name: the only ones that reading a checkpoint can build."""

_EVERY_NAMESPACE: Any = vars(optree.registry)["__GLOBAL_NAMESPACE"]
_known_leaf_types: set[type] = {Tensor, torch.nn.Parameter, int, float, bool, str}


def register(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Make one of purestep's own classes a node for optree and for torch."""
    optree.register_pytree_node(cls, flatten, unflatten, namespace=_EVERY_NAMESPACE)
    _torch.register_pytree(cls, flatten, unflatten)


def static(**options: Any) -> Any:
    """Mark a field of a `node` as part of the tree's structure, not as a child."""
    return dataclasses.field(metadata={"static": True}, **options)


def stored_name(cls: type) -> str:
    """What a checkpoint calls a class. purestep's own leave their module out, so they can move."""
    module = "purestep" if cls.__module__.startswith("purestep.") else cls.__module__
    return f"{module}.{cls.__qualname__}"


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def node(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree node."""
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    statics = tuple(field.name for field in fields if field.metadata.get("static"))
    children = tuple(field.name for field in fields if field.name not in statics)

    def flatten(value: T) -> tuple[list[Any], tuple[Any, ...], tuple[str, ...]]:
        metadata = tuple([getattr(value, name) for name in statics])
        return [getattr(value, name) for name in children], metadata, children

    def unflatten(metadata: tuple[Any, ...], values: Iterable[Any]) -> T:
        # Skips __init__: a tree map may put anything in the place of a leaf.
        value = object.__new__(cls)
        vars(value).update(zip(statics + children, (*metadata, *values), strict=True))
        return value

    register(cls, flatten, unflatten)
    NODE_TYPES[stored_name(cls)] = cls
    return cls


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
        return FrozenMap({**self._items, **changes}) if changes else self

    def __repr__(self) -> str:
        return f"FrozenMap({self._items!r})"


register(
    FrozenMap,
    lambda mapping: (list(mapping.values()), tuple(mapping), tuple(mapping)),
    lambda names, values: FrozenMap(zip(names, values, strict=True)),
)


def _register_foreign(example: Any) -> bool:
    """Teach optree a user's mapping or dataclass, in purestep's namespace only."""
    functions = foreign.node_functions(type(example))
    if functions is None:
        return False
    with contextlib.suppress(ValueError):  # another thread was first
        optree.register_pytree_node(type(example), *functions, namespace=NAMESPACE)
    return True


def flatten(
    tree: Tree, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves and the structure of a tree. Any mapping or dataclass is a node."""
    leaves, structure = optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)
    if _known_leaf_types.issuperset(map(type, leaves)):
        return leaves, structure
    learned = False
    for leaf in leaves:
        cls = type(leaf)
        if cls in _known_leaf_types or (is_leaf is not None and is_leaf(leaf)):
            continue
        known = optree.register_pytree_node.get(cls, namespace=NAMESPACE)  # type: ignore[attr-defined]
        if known or (not isinstance(leaf, torch.nn.Module) and _register_foreign(leaf)):
            learned = True
        else:
            _known_leaf_types.add(cls)
    return flatten(tree, is_leaf) if learned else (leaves, structure)


def flatten_with_attributes(
    tree: Tree, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], optree.PyTreeSpec]:
    """`flatten` for a structure that serves other trees too, as a compiled graph's does.

    A mapping's attributes are children like its items, so the structure holds none of them.
    """
    return _with_attributes(flatten, tree, is_leaf)


def parts_at(structure: optree.PyTreeSpec, tree: Tree) -> list[Any]:
    """The subtrees at the leaves of a structure that comes from `flatten_with_attributes`."""
    return _with_attributes(structure.flatten_up_to, tree)


def _with_attributes(function: Callable[..., T], *arguments: Any) -> T:
    token = foreign.attributes_are_children.set(True)
    try:
        return function(*arguments)
    finally:
        foreign.attributes_are_children.reset(token)


def leaves(tree: Tree) -> list[Any]:
    if type(tree) in (tuple, list) and {Tensor}.issuperset(map(type, tree)):  # the usual batch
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
        return text if len(text) <= 40 else f"a {type(leaf).__name__}"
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
    values, structure = flatten(batch, _is_packed)
    return structure.unflatten(map(functools.partial(_move, device=device), values))  # type: ignore[return-value]


def _is_packed(value: object) -> bool:
    # Its batch_sizes must stay on the host, which its own .to() knows.
    return isinstance(value, torch.nn.utils.rnn.PackedSequence)


def _move(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        leaf = torch.from_numpy(np.array(leaf))
    if isinstance(leaf, Tensor):
        # Elsewhere, a non-blocking copy could be read before it has arrived, or outlive its source.
        return leaf.to(device, non_blocking=device.type == "cuda")
    if not isinstance(leaf, torch.nn.Module) and callable(getattr(leaf, "to", None)):
        return leaf.to(device)
    return leaf


count_examples = counting.count_examples


def take_rows(batch: Tree, rows: Sequence[int]) -> Tree:
    """Some examples of a batch. Leaves without an axis of examples stay whole."""
    count, _, lists = counting.read(batch)

    def is_listed(value: object) -> bool:
        return any(value is one for one in lists)

    values, structure = flatten(batch, is_listed)
    return structure.unflatten(
        type(value)(value[row] for row in rows)
        if is_listed(value)
        else value[list(rows)]
        if getattr(value, "ndim", 0) and len(value) == count
        else value
        for value in values
    )
