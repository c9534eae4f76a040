"""Taking a batch apart into examples that cannot see each other, and joining what they give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._module.plain_layers import batch_norm_arguments
from purestep._values import counting, tree
from purestep._values.meters import Meter, is_additive
from purestep._values.scalars import widen
from purestep._values.selection import zero_unless
from purestep._values.tree import Tree

_SHARED = (bool, int, float, str, torch.dtype, torch.device, type(None))
_RECURRENT = {
    getattr(torch, kind + form)
    for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("", "_cell")
}


class Examples:
    """A batch, as tensors with a row for each example.

    Attributes:
        count: The number of examples, which is a dynamic size in some traces.
        columns: The tensors. Any rows after ``count`` are fillers, and must not count.
        size: Their number of rows: a plain number, and at least 1.
    """

    def __init__(self, batch: Tree) -> None:
        self._leaves, self._structure = tree.flatten(batch)
        self._places = [at for at, x in enumerate(self._leaves) if isinstance(x, Tensor) and x.ndim]
        reading = counting.read(batch)
        problem = self._problem(reading)
        if problem:
            raise ValueError(
                f"per_example cannot tell this batch's examples apart: {problem}. Pass only "
                "tensors with a row for each example, and scalars that all share. Pad sequences, "
                "and keep a tensor that is the same for all in a buffer of the model."
            )
        self.count = reading.examples
        self.columns = [self._leaves[at] for at in self._places]
        if type(self.count) is int:
            self.size = max(self.count, 1)
        else:
            self.size = _rounded_up(self.count)
        self.has_fillers = type(self.count) is not int or self.count == 0
        if self.has_fillers:
            self.columns = [self._filled(column) for column in self.columns]

    def _problem(self, reading: counting.Count) -> str | None:
        if reading.lists:
            return f"it has a list of {len(reading.lists[0])} that may be examples"
        for at, leaf in enumerate(self._leaves):
            if at in self._places:
                fits = leaf.shape[0] == reading.examples
            else:
                fits = isinstance(leaf, (Tensor, *_SHARED))
            if not fits:
                name = "/".join(filter(None, ["batch", tree.path_names(self._structure)[at]]))
                return f"it seems to have {reading.examples}, but {name} is {tree.describe(leaf)}"
        if self._places:
            return None
        return "it has no tensor with an axis"

    def _filled(self, column: Tensor) -> Tensor:
        if type(self.count) is int:  # no examples, but the step needs the loss's kinds of meters
            return column.new_zeros(1, *column.shape[1:])
        # Repeats, as zeros may give a NaN that no factor of 0 would undo.
        return column[torch.arange(self.size, device=column.device).clamp(max=self.count - 1)]

    def fix_other_sizes(self) -> bool:
        """Ties a trace to the sizes of an example. Whether any was dynamic."""
        was_dynamic = any(type(size) is not int for c in self.columns for size in c.shape[1:])
        self.columns = [c.new_empty([*map(int, c.shape)]).copy_(c) for c in self.columns]
        return was_dynamic

    def are_real(self, start: int, stop: int, device: torch.device) -> Tensor:
        return torch.arange(start, stop, device=device) < self.count

    def batch_of_one(self, rows: Sequence[Tensor]) -> Tree:
        leaves = list(self._leaves)
        for at, row in zip(self._places, rows, strict=True):
            leaves[at] = row[None]
        return self._structure.unflatten(leaves)

    def joined_meters(self, meters: dict[str, Meter]) -> dict[str, Meter]:
        """From meters with a first axis of ``size``."""
        if self.has_fillers:
            meters = tree.map_tensors(self._without_fillers, meters)
        return {name: _merged(meter, self.size) for name, meter in meters.items()}

    def _without_fillers(self, values: Tensor) -> Tensor:
        are_real = self.are_real(0, self.size, values.device)
        return torch.func.vmap(zero_unless)(values, are_real)

    def joined_output(self, output: Tensor) -> Tensor:
        """From the model's output for each batch of one."""
        if output.ndim > 1:
            return output[: self.count].squeeze(1)
        return output[: self.count]


def _rounded_up(count: int) -> int:
    """A plain size for a dynamic one, which vmap would fix. Four sizes serve each doubling."""
    size = 8
    while size < count:
        size += max(8, 2 ** (size.bit_length() - 3))
    return size


def _merged(meters: Meter, count: int) -> Meter:
    """One meter from ``count`` of them along a first axis."""
    if is_additive(meters):
        return tree.map_tensors(lambda totals: widen(totals).sum(0), meters)

    def part(at: int | slice) -> Meter:
        return tree.map_tensors(lambda totals: totals[at], meters)

    # In halves, so that a trace does not grow with the number of examples.
    half = count // 2
    merge = type(meters).merge
    parts = [part(-1)] if count % 2 else []
    if half:
        pairs = torch.func.vmap(merge)(part(slice(0, 2 * half, 2)), part(slice(1, 2 * half, 2)))
        parts.insert(0, _merged(pairs, half))
    return functools.reduce(merge, parts)


class Alone(TorchFunctionMode):
    """The context of one example's forward pass.

    It refuses the calls that mean something else on a batch of one, or that keep a record of it.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        problem = _problem_of(func, args, kwargs)
        if problem:
            raise ValueError(f"per_example cannot train with {problem}.")
        if func in _RECURRENT and len(args) > 1 and _torch.under_func_transform():
            # These add to their first state in place, so under vmap each example needs its own.
            zero = args[0].new_zeros(())
            args = args[0], tree.map_tensors(lambda h: h + zero.to(h.dtype), args[1]), *args[2:]
        return func(*args, **kwargs)


def _problem_of(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str | None:
    if func is F.batch_norm and batch_norm_arguments(args, kwargs).arguments["training"]:
        return (
            "BatchNorm in training mode, whose statistics mix the examples. Use GroupNorm or "
            "LayerNorm, or call eval() on pretrained BatchNorm layers"
        )
    if func in (F.embedding, F.embedding_bag) and kwargs["max_norm"] is not None:
        return "an embedding's max_norm, which rewrites the rows that it reads. Use after_update="
    is_labelled = func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()
    if is_labelled and kwargs["weight"] is not None and kwargs["reduction"] == "mean":
        return (
            "a mean by class weights, which cancel for one example. Pass reduction='none', and "
            "return the .mean() of that"
        )
    return None
