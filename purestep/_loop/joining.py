"""The outputs of many batches as one tree."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.tree import Tree

_AS_LIST = "Or return a list with an item for each example."


def on_host(outputs: Tree) -> Tree:
    """A copy on the CPU, as a view would keep all of a larger tensor alive."""
    values, structure = tree.flatten(outputs, _is_cache)
    return structure.unflatten(None if _is_cache(value) else _copied(value) for value in values)


def _copied(leaf: object) -> object:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().to("cpu", copy=True)


def _is_cache(value: object) -> bool:
    """A Hugging Face decoder returns its keys and values unasked. They are no prediction."""
    return any(cls.__module__ == "transformers.cache_utils" for cls in type(value).__mro__)


@dataclasses.dataclass(frozen=True)
class Joiner:
    """Joins trees along their examples.

    Attributes:
        counts: The examples of each batch.
        axis: Where tensors have their examples. A population's members come first.
        rows: Which of all examples to keep, in order. None keeps all.
        is_trial: Only raise what joining would, of what these batches can already show.
    """

    counts: Sequence[int]
    axis: int
    rows: Tensor | None = None
    is_trial: bool = False

    def __call__(self, parts: Sequence[Any], name: str = "outputs") -> Tree:
        if all(part is None for part in parts):
            return None
        if all(isinstance(part, np.ndarray) for part in parts):
            return self._arrays(parts, name)
        if all(isinstance(part, Tensor) for part in parts):
            return self._tensors(parts, name)
        if self._are_examples(parts, name):
            items = list(itertools.chain(*parts))
            if self.rows is None:
                return items
            return [items[row] for row in self.rows.tolist()]

        children, structures = zip(*map(_one_level, parts), strict=True)
        if any(structure != structures[0] for structure in structures):
            raise ValueError(f"{name} has other keys, lengths or types in one batch than another.")
        if structures[0].is_leaf():
            raise TypeError(
                f"{name} is {tree.describe(parts[0])}, which cannot be joined over batches. Leave "
                f"it out, or make it a tensor with a row for each example. {_AS_LIST}"
            )
        columns = zip(tree.path_names(structures[0]), zip(*children, strict=True), strict=True)
        return structures[0].unflatten(self(column, f"{name}/{key}") for key, column in columns)

    def _has_rows(self, value: Any, count: int) -> bool:
        return tuple(getattr(value, "shape", ())[self.axis :][:1]) == (count,)

    def _check(self, parts: Sequence[Any], name: str) -> None:
        for part, count in zip(parts, self.counts, strict=True):
            if not self._has_rows(part, count):
                raise ValueError(
                    f"{name} has the shape {list(part.shape)} for a batch of {count} examples, but "
                    f"predict needs them on axis {self.axis}. Reshape it, or leave it out: a "
                    f"summary such as a loss is for ps.evaluate. {_AS_LIST}"
                )
            if part.shape[self.axis + 1 :] != parts[0].shape[self.axis + 1 :]:
                raise ValueError(
                    f"{name} has the shape {list(parts[0].shape)} in one batch and "
                    f"{list(part.shape)} in another. Pad it to one size. {_AS_LIST}"
                )

    def _tensors(self, parts: Sequence[Tensor], name: str) -> Tensor | None:
        self._check(parts, name)
        if self.is_trial:
            return None
        joined = torch.cat(list(parts), self.axis)
        if self.rows is None:
            return joined
        return joined.index_select(self.axis, self.rows)

    def _arrays(self, parts: Sequence[Any], name: str) -> Any:
        self._check(parts, name)
        if self.is_trial:
            return None
        joined = np.concatenate(parts, self.axis)
        if self.rows is None:
            return joined
        return joined.take(self.rows.numpy(), self.axis)

    def _are_examples(self, parts: Sequence[Any], name: str) -> bool:
        """Whether these are lists with an item for each example, and not for each output."""
        pairs = list(zip(parts, self.counts, strict=True))
        if self.axis or not all(type(part) is list and len(part) == n for part, n in pairs):
            return False
        are_columns = len(set(self.counts)) == 1 and all(
            self._has_rows(leaf, count) for part, count in pairs for leaf in tree.leaves(part)
        )
        if are_columns and not self.is_trial and tree.leaves(parts):
            raise ValueError(
                f"{name} is a list of {self.counts[0]} items with as many rows, so it may have an "
                "item for each example or for each output. Return a tuple of several outputs, or "
                "torch.stack the examples."
            )
        return True


def _one_level(value: Tree) -> tuple[list[Any], Any]:
    return tree.flatten(value, lambda part: part is not value)
