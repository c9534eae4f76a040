"""What a model has changed in itself, apart from its parameters and buffers.

A state holds that with its buffers, so that a hand-written step passes it on without knowing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from purestep import pickled
from purestep._values import tree
from purestep._values.tree import FrozenMap

KEY = ".attributes"
"""Where they are in the tree of some buffers. No buffer's name begins with a dot."""
EXTRA_STATE = "_extra_state"
"""The last part of the name for what a module's ``get_extra_state`` gives, as in torch."""


@tree.node
class Packed:
    """A Python value as data. `purestep._module.packing` makes and reads these.

    Attributes:
        tensors: Those in the value.
        form: Nested tuples that say how to build the value from its tensors and numbers.
        numbers: Its ints and floats. They are apart, so that a graph can take them as inputs.
        on_host: Which tensors were on the host while the model was not.
    """

    tensors: tuple[Tensor, ...]
    form: tuple[Any, ...] = tree.static()
    numbers: tuple[Any, ...] = tree.static(default=())
    on_host: tuple[int, ...] = tree.static(default=())

    def holding(self, tensors: Iterable[Tensor]) -> Self:
        return dataclasses.replace(self, tensors=tuple(tensors))


def _with_numbers(packed: Packed) -> tuple[Sequence[Any], Any]:
    return [*packed.tensors, *packed.numbers], (packed.form, packed.on_host, len(packed.tensors))


def _from_numbers(static: Any, children: Iterable[Any]) -> Packed:
    form, on_host, count = static
    values = tuple(children)
    return Packed(values[:count], form, values[count:], on_host)


tree.register_with_attributes(Packed, _with_numbers, _from_numbers)


@pickled.by_name
class Attributes(FrozenMap):
    """A `Packed` for each place in the model that has changed, by a name such as ``rnn.hidden``."""

    __slots__ = ()


tree.register(
    Attributes,
    lambda mapping: (list(mapping.values()), tuple(mapping), tuple(mapping)),
    lambda names, values: Attributes(zip(names, values, strict=True)),
)
NONE: Any = Attributes()


@pickled.by_name
class Buffers(FrozenMap):
    """The buffers of a model that has changed some attributes. As a mapping, only the buffers."""

    __slots__ = ("attributes",)

    def __init__(self, buffers: Any, attributes: Attributes) -> None:
        super().__init__(buffers)
        self.attributes = attributes

    def __or__(self, changes: Mapping[str, Tensor]) -> FrozenMap:
        if not changes and type(changes) is not Buffers:
            return self
        return with_attributes({**self, **changes}, attributes_of(changes) or self.attributes)

    def __ror__(self, other: Any) -> Any:
        if type(other) is not FrozenMap:
            return NotImplemented
        joined = FrozenMap({**other, **self})
        if len(joined) != len(self):  # `params | buffers`, which carries no attributes
            return joined
        return with_attributes(joined, self.attributes)


def _buffers_from(names: Sequence[str], children: Iterable[Any]) -> Buffers:
    *values, attributes = children
    return Buffers(zip(names, values, strict=True), attributes)


tree.register(
    Buffers,
    lambda buffers: ([*buffers.values(), buffers.attributes], tuple(buffers), (*buffers, KEY)),
    _buffers_from,
)


def attributes_of(buffers: Mapping[str, Tensor]) -> Mapping[str, Packed]:
    return buffers.attributes if type(buffers) is Buffers else NONE  # type: ignore[return-value]


def with_attributes(buffers: Mapping[str, Tensor], attributes: Mapping[str, Any]) -> FrozenMap:
    """The buffers, with these attributes in the place of any that they have."""
    if attributes is attributes_of(buffers) and isinstance(buffers, FrozenMap):
        return buffers
    if not attributes:
        if type(buffers) is FrozenMap:
            return buffers
        return FrozenMap(buffers)
    if type(attributes) is not Attributes:
        attributes = Attributes(attributes)
    return Buffers(buffers, attributes)


def may_differ_on_host(one: Mapping[str, Packed], other: Mapping[str, Packed]) -> bool:
    """Whether a flag or a number may have changed. It compares no numbers, as a trace could not."""
    if one is other:
        return False
    if list(one) != list(other) or any(packed.numbers for packed in one.values()):
        return True
    return any(packed.form != other[name].form for name, packed in one.items())


def in_state_dict(name: str) -> bool:
    """Whether torch's ``state_dict`` would have a value too, so that it counts as a weight."""
    return name.rpartition(".")[2] == EXTRA_STATE
