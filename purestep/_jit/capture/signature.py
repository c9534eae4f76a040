"""What a graph leaves free of a call, and the example inputs with which it is traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep import _torch
from purestep._jit.arguments import Call, Hidden, TensorType, tensor_positions
from purestep._jit.capture.unread import Unread

Place = tuple[int, int | None]
"""A leaf of a call and one of its axes, or None for a leaf that is a number."""


class ExampleInputs(NamedTuple):
    """What a trace passes in the place of some of a call's leaves, by position."""

    fake_mode: _torch.FakeMode
    tensors: dict[int, Tensor]
    numbers: dict[int, Any]
    unread: dict[int, Unread]


class Signature(NamedTuple):
    """Which of a call's sizes and numbers are symbols.

    Attributes:
        patterns: The call's types, with a magnitude for each size that may be free.
        sizes: The sizes that the trace sees as symbols.
        fixed: Those that might be free, and are not.
        numbers: The positions of the numbers that it sees as symbols.
    """

    patterns: tuple[Any, ...]
    sizes: tuple[Place, ...]
    fixed: tuple[Place, ...]
    numbers: tuple[int, ...]

    @staticmethod
    def of(
        call: Call, dynamic: bool | None, has_dynamic_sizes: bool, numbers: Sequence[int]
    ) -> Signature:
        patterns = call.patterns(dynamic)
        sizes = tuple(
            (at, axis)
            for at in tensor_positions(patterns)
            for axis, size in enumerate(patterns[at].shape)
            if isinstance(size, str)
        )
        if has_dynamic_sizes:
            return Signature(patterns, sizes, (), tuple(numbers))
        return Signature(patterns, (), sizes, tuple(numbers))

    @property
    def places(self) -> tuple[Place, ...]:
        """Where a call has the value of each symbol."""
        return (*self.sizes, *((at, None) for at in self.numbers))

    def example_inputs(self, call: Call, values: Sequence[Any] | None = None) -> ExampleInputs:
        """A tensor without data for each of a call's. By default, symbols have its values."""
        if values is None:
            values = values_at(self.places, call.leaves)
        value_at = dict(zip(self.places, values, strict=True))
        fake_mode = _torch.FakeMode(guard_addresses=True)
        symbols = {place: fake_mode.symbol(value_at[place]) for place in self.sizes}
        numbers = {at: fake_mode.number(value_at[at, None]) for at in self.numbers}
        given = ExampleInputs(fake_mode, {}, numbers, {})
        names = call.names() if call.outline else []
        for at, kind in enumerate(call.types):
            if type(kind) is TensorType:
                shape = [symbols.get((at, axis), size) for axis, size in enumerate(kind.shape)]
                with fake_mode.mode:
                    given.tensors[at] = _empty(shape, kind)
            elif type(kind) is Hidden:
                given.unread[at] = Unread(at, kind.kind, unfit(names[at], call.leaves[at]))
        return given


def unfit(name: str, leaf: object) -> str:
    """Why no graph can read a leaf."""
    is_plain_tensor = type(leaf) in (Tensor, torch.nn.Parameter)
    what = "sparse or nested tensor" if is_plain_tensor else type(leaf).__name__
    return f"{name} is a {what}; pass tensors in dicts, tuples, lists or dataclasses"


def values_at(places: Sequence[Place], leaves: Sequence[Any]) -> list[Any]:
    return [leaves[at] if axis is None else leaves[at].shape[axis] for at, axis in places]


def _empty(shape: list[Any], kind: TensorType) -> Tensor:
    if kind.is_repeated:
        return _empty(shape[1:], kind._replace(is_repeated=False)).expand(shape).detach()
    return torch.empty(
        shape, dtype=kind.dtype, device=kind.device, memory_format=kind.memory_format
    )
