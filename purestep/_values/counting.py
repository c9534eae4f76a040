"""How many examples a batch holds.

A tensor has them on its first axis. A list may be a list of examples, such as images of several
sizes, or of columns, as a DataLoader makes it. The count follows from the batch alone, or a resumed
run could weigh its batches differently.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import optree
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from purestep._values import foreign

Shape = Sequence[int]
_CHANNELS = (1, 3)
_TENSORS = {Tensor}
_SCALARS = {int, float, bool, str, type(None)}


class Count(NamedTuple):
    """A reading of a batch.

    Attributes:
        examples: The likeliest number.
        lists: The lists that have an item for each example.
    """

    examples: int
    lists: Sequence[Any] = ()


def count_examples(batch: Any) -> int:
    if type(batch) is Tensor:
        return batch.shape[0] if batch.ndim else 1
    columns = batch.values() if type(batch) is dict else batch
    if type(batch) in (tuple, list, dict) and _TENSORS.issuperset(map(type, columns)):
        sizes = [column.shape[0] for column in columns if column.ndim]
        if not sizes:
            return 1
        # The usual batches, in which there is nothing to weigh up.
        if len(sizes) < 3 and type(batch) is not dict:
            return sizes[-1] or sizes[0]
        if sizes.count(sizes[0]) == len(sizes) and not _are_images(c.shape for c in columns):
            return sizes[0]
    return read(batch).examples


def read(batch: Any) -> Count:
    """The first dimension that most of a batch's parts share; in a tie, the last one's.

    An empty part, such as the boxes of images that show nothing, has no say unless all are empty.
    """
    parts = list(_parts(batch, is_whole=True))
    lists = [part for part in parts if not isinstance(part, _Rows)]
    inner = {id(part): _shapes(part) for part in lists}
    # The sizes that are beyond doubt: the tensors', or else those of lists that cannot be columns.
    sure = [part[0] for part in parts if isinstance(part, _Rows)]
    sure = sure or [len(part) for part in lists if _shows_examples(inner[id(part)])]
    is_ragged = _differ([shape[0] for shapes in inner.values() for shape in shapes])

    votes: list[Shape] = []
    of_examples = []
    for part in parts:
        if isinstance(part, _Rows):
            votes.append(part)
        elif _is_of_examples(len(part), inner[id(part)], sure, is_ragged):
            votes.append((len(part),))
            of_examples.append(part)
        else:  # columns
            votes += inner[id(part)]
    if not votes:
        return Count(1)

    sizes = [shape[0] for shape in votes if shape[0] != 0] or [0]
    examples = sizes[0]
    if _differ(sizes):
        examples = max(reversed(sizes), key=sizes.count)
    return Count(examples, [part for part in of_examples if len(part) == examples])


class _Rows(tuple[int, ...]):
    """The shape of something that has a first axis."""


def _parts(value: Any, is_whole: bool = False) -> Iterator[Any]:
    """The `_Rows` in a batch, and the lists whose items might be examples."""
    if type(value) in _SCALARS:
        return
    if _attribute(value, "ndim"):
        yield _Rows(value.shape)
    elif isinstance(value, PackedSequence):
        order = value.sorted_indices
        yield _Rows((int(value.batch_sizes[0]),) if order is None else order.shape)
    elif (graphs := _graphs(value)) is not None:
        yield _Rows((graphs,))
    elif _is_uniform(value) and (not is_whole or _is_more_than_columns(value)):
        yield value
    else:
        for child in _children(value):
            yield from _parts(child)


def _children(value: Any) -> Sequence[Any]:
    if type(value) is dict:  # a tree has a dict's keys in sorted order
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, Mapping):
        return [value[key] for key in value]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    found = optree.tree_leaves(value, lambda part: part is not value, namespace="purestep")
    if len(found) == 1 and found[0] is value:
        if not foreign.is_tree_of_tensors(value):
            return []
        return foreign.parts_of(value)
    return found


def _graphs(value: Any) -> int | None:
    """The graphs that were joined into one, as PyTorch Geometric and DGL do it."""
    if isinstance(value, Mapping):
        if "ptr" in value and "edge_index" in value:
            return value["ptr"].shape[0] - 1
        return None
    is_of_dgl = _attribute(value, "batch_num_nodes") is not None
    return _attribute(value, "batch_size" if is_of_dgl else "num_graphs")  # type: ignore[no-any-return]


def _attribute(value: Any, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except KeyError:  # its class has __getattr__ = dict.__getitem__
        return None


def _shapes(value: Any) -> list[Shape]:
    """Of all the tensors within a list, as if none of it held examples."""
    shapes: list[Shape] = []
    for child in value:
        for part in _parts(child):
            if isinstance(part, _Rows):
                shapes.append(part)
            else:
                shapes += _shapes(part)
    return shapes


def _kind(value: Any) -> Any:
    """What the items of a list of examples have in common."""
    if _attribute(value, "ndim") is not None:
        return value.ndim, getattr(value, "dtype", None)
    if isinstance(value, Mapping):
        return list(value)
    return type(value)


def _is_uniform(value: Any) -> bool:
    return type(value) in (list, tuple) and not _differ(list(map(_kind, value)))


def _is_more_than_columns(batch: Any) -> bool:
    """Whether a whole batch may be a list of examples. Most are ``(inputs, targets)``."""
    if not batch or _is_uniform(batch[0]):
        return False
    if _attribute(batch[0], "ndim") is not None:
        is_list = type(batch) is list or _are_images([batch[0].shape])
        return len(batch) > 2 and batch[0].ndim > 0 and is_list
    return type(batch) is list or len(batch) > 2


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values[1:])  # a dynamic size cannot be hashed


def _are_images(shapes: Iterable[Shape]) -> bool:
    return all(len(shape) == 3 and shape[0] in _CHANNELS for shape in shapes)


def _shows_examples(shapes: list[Shape]) -> bool:
    """Whether a list's own tensors show that they are no columns."""
    if _differ([shape[0] for shape in shapes]):
        return True
    if not _are_images(shapes):
        return False
    # Three sequences in each of several columns look like images, but their sizes come in pairs.
    sides = ([shape[axis] for shape in shapes] for axis in (1, 2))
    distinct = (sum(size not in side[:at] for at, size in enumerate(side)) for side in sides)
    return 2 * max(distinct) > len(shapes) > 1


def _is_of_examples(length: int, shapes: list[Shape], sure: list[int], is_ragged: bool) -> bool:
    """Whether a list has an item for each example. ``sure`` has the sizes of the other parts."""
    if not sure:
        return is_ragged or not shapes
    is_column = bool(shapes) and shapes[0][0] in sure
    if length in sure:
        return not is_column or _shows_examples(shapes)
    return not is_column and _shows_examples(shapes)
