"""Frozen weights that are made of several tensors, such as quantized values and their scales.

A state holds each such part as a frozen parameter of its own. So compiling, saving and moving a
state meet only plain tensors, and the weight stays the user's object, with the state's tensors
under its parts. A weight is of one of two kinds:

- A wrapper names its parts in ``__tensor_flatten__``, and has no memory of its own.
- A subclass of ``Parameter`` keeps them in its attributes, or its layer does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from purestep import _torch
from purestep._module.lazy_copy import GUARD_ATTRIBUTES
from purestep._module.snapshot import joined
from purestep._tracing.watching import BUILT_IN
from purestep._values import foreign
from purestep._values.state import plain_parts

_DEEPEST = 3  # as in weight.quant_state.state2.absmax


def is_frozen_wrapper(weight: Tensor) -> bool:
    return hasattr(weight, "__tensor_flatten__") and not weight.requires_grad


def may_have_parts(weight: Tensor) -> bool:
    return type(weight) not in (Tensor, nn.Parameter) and not weight.requires_grad


class Parts:
    """Those of all of a model's weights.

    Attributes:
        tensors: By the names that the state has for them.
        aliases: By a weight's name, another object in its memory that its layer computes with.
        layers: For each weight that has parts, the name of its layer.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.aliases: dict[str, Tensor] = {}
        self.layers: dict[str, str] = {}
        self._seen: set[int] = set()
        for prefix, module in modules.items():
            for key, weight in _torch.own_parameters(module).items():
                if weight is not None and may_have_parts(weight) and id(weight) not in self._seen:
                    self._seen.add(id(weight))
                    with _torch.outside_the_trace():
                        self._add_weight(prefix, module, key)

    def by_name(self) -> dict[str, Tensor]:
        """The tensors and the aliases."""
        return self.tensors | {f"{name}.data": alias for name, alias in self.aliases.items()}

    def _add_weight(self, prefix: str, module: nn.Module, key: str) -> None:
        weight = _torch.own_parameters(module)[key]
        if is_frozen_wrapper(weight):
            found = dict(plain_parts(key, weight))
        else:
            found = self._beside(module, key, joined(prefix, key))
        if found:
            self.layers[joined(prefix, key)] = prefix
        for name, part in found.items():
            if id(part) not in self._seen:  # layers may share a table of codes
                self._seen.add(id(part))
                self.tensors[joined(prefix, name)] = part

    def _beside(self, module: nn.Module, key: str, name: str) -> dict[str, Tensor]:
        """A part may move from the weight to its layer, so `state_dict` names it where it can."""
        weight = _torch.own_parameters(module)[key]
        saved = {id(x): own for own, x in module.state_dict(keep_vars=True).items()}
        in_weight = {id(x): (f"{key}.{path}", x) for path, x in _tensors_in(weight, _DEEPEST)}
        in_layer = {id(x): (path, x) for path, x in _tensors_in(module, _DEEPEST)}
        found = {}
        for identity, (path, tensor) in (in_layer | in_weight).items():
            if _torch.shares_storage(tensor, weight) and tensor.shape == weight.shape:
                self.aliases[name] = tensor
            elif identity in saved or identity in in_weight:
                found[saved.get(identity, path)] = tensor
        return dict(sorted(found.items()))


def _tensors_in(owner: object, depth: int) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors in an object's attributes, and in those of the plain objects there."""
    for key, value in getattr(owner, "__dict__", {}).items():
        if key in BUILT_IN or key in GUARD_ATTRIBUTES or isinstance(value, nn.Module):
            continue
        if type(value) is Tensor:
            if not value.requires_grad:
                yield key, value
        elif depth > 1 and foreign.is_only_attributes(type(value)):
            yield from ((f"{key}.{path}", x) for path, x in _tensors_in(value, depth - 1))


def rebuilt(wrapper: Any, new_part: Callable[[Tensor], Tensor]) -> Tensor:
    """A wrapper like another, around other parts."""
    if not hasattr(wrapper, "__tensor_flatten__"):
        return new_part(wrapper)
    keys, settings = wrapper.__tensor_flatten__()
    parts = {key: rebuilt(getattr(wrapper, key), new_part) for key in keys}
    copy = type(wrapper).__tensor_unflatten__(parts, settings, wrapper.shape, wrapper.stride())
    if isinstance(wrapper, nn.Parameter):
        _torch.mark_parameter(copy)
    return copy
