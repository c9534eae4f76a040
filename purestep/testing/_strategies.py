"""Hypothesis strategies for batches, their splits, and pytrees."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.tree import Tree

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def _strategies() -> Any:
    try:
        from hypothesis import strategies
    except ImportError:
        raise ImportError("Strategies need Hypothesis: pip install hypothesis.") from None
    return strategies


def batches_like(
    example: Tree,
    *,
    min_size: int = 1,
    max_size: int | None = None,
    extreme: bool = False,
    non_finite: bool = False,
) -> SearchStrategy[Tree]:
    """Batches of any size, 1 and odd sizes included, drawn from the rows of an example.

    Integers, such as labels, are never altered. With ``extreme``, a few floats may become zero,
    tiny or huge; with ``non_finite``, NaN or infinite. Use ``min_size=2`` with BatchNorm1d.

    >>> strategy = ps.testing.batches_like((torch.randn(8, 3), torch.arange(8)), extreme=True)
    """
    st = _strategies()
    if not any(tensor.ndim and len(tensor) for tensor in tree.tensors(example)):
        raise ValueError("batches_like needs an example batch with at least one example in it.")
    count = tree.count_examples(example)
    min_size = checks.whole_number("min_size", min_size)
    max_size = checks.whole_number("max_size", max_size or max(count + 1, min_size), min_size)

    def specials(dtype: torch.dtype) -> list[float]:
        info = torch.finfo(dtype)
        large = [1e4, -1e4, math.sqrt(info.max), info.max, info.min]
        values = []
        if extreme:
            values += [0.0, info.tiny, *large]
        if non_finite:
            values += [math.nan, math.inf, -math.inf]
        return values

    @st.composite
    def batches(draw: Any) -> Tree:
        rows = draw(st.lists(st.integers(0, count - 1), min_size=min_size, max_size=max_size))
        batch = tree.map_tensors(torch.clone, tree.take_rows(example, rows))
        floats = [leaf for leaf in tree.tensors(batch) if leaf.is_floating_point() and leaf.numel()]
        if not (floats and (extreme or non_finite)):
            return batch
        for _ in range(draw(st.integers(0, 3))):
            leaf = floats[draw(st.integers(0, len(floats) - 1))].detach()
            place = tuple(draw(st.integers(0, size - 1)) for size in leaf.shape)
            leaf[place] = draw(st.sampled_from(specials(leaf.dtype)))
        return batch

    return batches()


def splits(batch: Tree, parts: int | None = None) -> SearchStrategy[list[Tree]]:
    """A batch cut into ``parts`` micro-batches, or any number of them. None is empty.

    >>> strategy = ps.testing.splits((torch.randn(8, 3), torch.arange(8)), parts=3)
    """
    st = _strategies()
    count = tree.count_examples(batch)
    if parts is not None and checks.whole_number("parts", parts) > count:
        raise ValueError(f"A batch of {count} examples cannot be cut into {parts} parts.")
    if count == 1:
        return st.just([batch])
    sizes = {} if parts is None else {"min_size": parts - 1, "max_size": parts - 1}
    return st.sets(st.integers(1, count - 1), **sizes).map(lambda cuts: cut(batch, sorted(cuts)))


def cut(batch: Tree, cuts: Sequence[int]) -> list[Tree]:
    edges = [0, *cuts, tree.count_examples(batch)]
    return [tree.take_rows(batch, range(start, end)) for start, end in itertools.pairwise(edges)]


def pytrees(
    leaves: SearchStrategy[Any] | None = None,
    *,
    max_leaves: int = 6,
    dtype: torch.dtype = torch.float64,
) -> SearchStrategy[Tree]:
    """Nested dicts, lists and tuples; by default of small tensors, scalars and empty ones too.

    >>> strategy = ps.testing.pytrees(dtype=torch.float32)
    """
    st = _strategies()

    def tensor(shape: list[int], seed: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))

    if leaves is None:
        leaves = st.builds(tensor, st.lists(st.integers(0, 4), max_size=3), st.integers(0, 999))

    def containers(inner: Any) -> Any:
        lists = st.lists(inner, max_size=3)
        dicts = st.dictionaries(st.sampled_from("abcd"), inner, max_size=3)
        return lists | lists.map(tuple) | dicts

    return st.recursive(leaves, containers, max_leaves=max_leaves)
