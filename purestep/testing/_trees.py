"""Assertions about pytrees that name the leaf."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.carried import Packed
from purestep._values.tree import Tree

_TOLERANCES = {64: (1e-9, 1e-9), 32: (1e-4, 1e-5)}  # bits: relative and absolute


def _label(name: str) -> str:
    return name or "the value"


def _named_leaves(values: Tree) -> dict[str, Any]:
    """With the Python values that a state carries, which are otherwise part of its structure."""
    named = {}
    for path, leaf in tree.named_leaves(values, lambda part: type(part) is Packed).items():
        if type(leaf) is not Packed:
            named[path] = leaf
            continue
        named[path] = leaf.form
        named |= {f"{path}/{at}": x for at, x in enumerate([*leaf.tensors, *leaf.numbers])}
    return named


def paired_leaves(actual: Tree, expected: Tree) -> Iterator[tuple[str, Any, Any]]:
    """The leaves of two trees, which must have the same paths, shapes, dtypes and devices."""
    ours = _named_leaves(actual)
    theirs = _named_leaves(expected)
    if ours.keys() != theirs.keys():
        problems = [f"{_label(name)} is missing" for name in theirs if name not in ours]
        problems += [f"{_label(name)} is extra" for name in ours if name not in theirs]
        raise AssertionError(f"The structures differ: {tree.listing(problems)}.")
    for name, one in ours.items():
        other = theirs[name]
        one, other = (torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in (one, other))
        if isinstance(one, Tensor) or isinstance(other, Tensor):
            found = tree.describe(one)
            wanted = tree.describe(other)
            if found != wanted:
                raise AssertionError(f"{_label(name)} is {found}, not {wanted}.")
        yield _label(name), one, other


def _bits(tensor: Tensor) -> Tensor:
    """A row of bytes for each element."""
    flat = tensor.detach().resolve_conj().cpu().flatten()
    flat = flat.clone(memory_format=torch.contiguous_format)  # a view as bytes needs a stride of 1
    return flat.view(torch.uint8).view(tensor.numel(), tensor.itemsize)


def _refuse(name: str, wrong: Tensor, one: Tensor, other: Tensor) -> None:
    """Raises if any element is wrong."""
    if wrong.any():
        first = int(wrong.flatten().int().argmax())
        raise AssertionError(
            f"{name} differs in {int(wrong.sum())} of {one.numel()} values; the first is "
            f"{one.flatten()[first].item()!r}, not {other.flatten()[first].item()!r}."
        )


def assert_trees_equal(actual: Tree, expected: Tree) -> None:
    """Two trees have the same paths and the same bits. So NaN equals NaN, and −0.0 is not 0.0.

    >>> ps.testing.assert_trees_equal({"w": torch.ones(2)}, {"w": torch.tensor([1.0, 2.0])})
    Traceback (most recent call last):
    AssertionError: w differs in 1 of 2 values; the first is 1.0, not 2.0.
    """
    for name, one, other in paired_leaves(actual, expected):
        if not isinstance(one, Tensor):
            if one != other and (one == one or other == other):  # NaN equals NaN
                raise AssertionError(f"{name} is {one!r}, not {other!r}.")
        elif one.numel() and not one.is_meta:
            _refuse(name, (_bits(one) != _bits(other)).any(1), one, other)


def assert_trees_close(
    actual: Tree, expected: Tree, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Two trees have the same paths, and |actual − expected| ≤ atol + rtol·|expected|.

    Both default to 1e-9 for float64, 1e-4 and 1e-5 for float32, and 1e-2 for 16 bits. Integers must
    be equal, and NaN equals NaN.

    >>> ps.testing.assert_trees_close({"w": torch.ones(2)}, {"w": torch.ones(2) + 1e-6})
    """
    for name, one, other in paired_leaves(actual, expected):
        if isinstance(one, float) and isinstance(other, float):
            one, other = (torch.tensor(x, dtype=torch.float64) for x in (one, other))
        if not isinstance(one, Tensor) or not (one.is_floating_point() or one.is_complex()):
            assert_trees_equal({name: one}, {name: other})
            continue
        relative, absolute = _TOLERANCES.get(torch.finfo(one.dtype).bits, (1e-2, 1e-2))
        if rtol is not None:
            relative = rtol
        if atol is not None:
            absolute = atol
        _refuse(name, ~torch.isclose(one, other, relative, absolute, equal_nan=True), one, other)


def assert_finite(values: Tree) -> None:
    """No tensor in a tree holds a NaN or an infinity.

    >>> ps.testing.assert_finite({"w": torch.tensor([1.0, float("inf")])})
    Traceback (most recent call last):
    AssertionError: w has 1 of 2 values that are not finite.
    """
    for name, leaf in tree.named_leaves(values).items():
        if not isinstance(leaf, Tensor | float):
            continue
        wrong = ~torch.as_tensor(leaf).isfinite()
        if wrong.any():
            count = f"{int(wrong.sum())} of {wrong.numel()}"
            raise AssertionError(f"{_label(name)} has {count} values that are not finite.")
