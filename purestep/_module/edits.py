"""Refusing a write to the module between steps, which would reach no state."""

from __future__ import annotations

import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module.attributes import alike
from purestep._module.lock import LOCK
from purestep._values import selection, tree
from purestep._values.carried import Packed

_SAMPLED = 256  # elements of each tensor
_LOOKS_IN_A_ROW = 4  # so that two of them are a step apart, also with several phases


@dataclasses.dataclass
class _Seen:
    marks: list[Any] = dataclasses.field(default_factory=list)
    samples: list[str | None] | None = None
    looks: int = 0
    next_sample: int = 0
    excused: set[str] = dataclasses.field(default_factory=set)
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    open_calls: list[object] = dataclasses.field(default_factory=list)


# By model, as the init of any of its steps makes a write count.
_SEEN: weakref.WeakKeyDictionary[nn.Module, _Seen] = weakref.WeakKeyDictionary()


class Edits:
    """Watches the tensors in some places of a model.

    Every look compares their versions and addresses. A write through ``.data`` changes neither, so
    on a CPU the first looks, and then ever fewer, also compare a sample of the values.
    """

    def __init__(self, model: nn.Module, places: Sequence[Any]) -> None:
        self._places = [place for place in places if _is_ordinary(place.store[place.key])]
        self._stores = [place.store for place in self._places]
        self._keys = [place.key for place in self._places]
        self._seen = _SEEN.setdefault(model, _Seen())
        self.excused = self._seen.excused
        """The names of the tensors that the model writes to by itself."""
        self.open_calls = self._seen.open_calls
        """The functional calls that are open. The model then holds some state's tensors."""

    def _tensors(self) -> list[Any]:
        return list(map(operator.getitem, self._stores, self._keys))

    def _marks(self) -> list[Any]:
        try:
            tensors: list[Any] = [*map(operator.getitem, self._stores, self._keys)]
            return [*map(_torch.version, tensors), *map(_torch.address_of, tensors)]
        except (KeyError, AttributeError, TypeError, RuntimeError):  # one is gone, or not ordinary
            return []

    def accept(self) -> None:
        """Takes the tensors as they are now for those that a state began with."""
        if not _torch.is_observed():
            seen = self._seen
            seen.marks = self._marks()
            seen.attributes = {}
            seen.looks = seen.next_sample = 0
            seen.samples = list(map(_sample, self._tensors())) if seen.marks else None

    def are_none(self) -> bool:
        """The look that nearly every call gets by with. If it fails, ask `lost`."""
        seen = self._seen
        if seen.looks + 1 >= seen.next_sample or self._marks() != seen.marks:
            return False
        seen.looks += 1
        seen.samples = None
        return True

    def lost(self, state: Callable[[], Mapping[str, Any]]) -> list[str]:
        """The tensors that were written since the last look, and now differ from the state's."""
        seen = self._seen
        seen.looks += 1
        looks = seen.looks
        # Values are sampled in the first few looks after each power of two.
        since_power = looks - (1 << looks.bit_length() - 1)
        samples_due = since_power < _LOOKS_IN_A_ROW
        is_next_due = since_power + 1 < _LOOKS_IN_A_ROW
        seen.next_sample = looks + 1 if is_next_due else 1 << looks.bit_length()

        with LOCK:  # the tensors may be those of another thread's step
            if _torch.is_observed() or self.open_calls:
                return []
            marks = self._marks()
            if not marks:
                return []
            samples = list(map(_sample, self._tensors())) if samples_due else None
            written = self._written(marks, samples) if len(marks) == len(seen.marks) else {}
            leaves = state() if written else {}
            lost = [name for name, tensor in written.items() if _is_lost(name, tensor, leaves)]
            if lost:  # the next look must find them again
                seen.looks = seen.next_sample = looks - 1
            else:
                seen.marks = marks
                seen.samples = samples
            return lost

    def refuse(self, lost: list[str]) -> None:
        names = [name for name in lost if name not in self.excused]
        if names:
            raise ValueError(
                f"Something wrote to the module's own {tree.listing(names)} after init, but a step "
                "uses the state's tensors. To clamp or mask weights after each update, pass "
                "make_step(after_update=fn). To set them once, call init again, or use "
                "state.replace(params=..., buffers=...). For a module with a state's weights, use "
                "ps.to_module."
            )

    def note_attributes(self, own: Iterable[tuple[str, Any]]) -> None:
        """What the module has in the places that a state has begun to carry."""
        self._seen.attributes.update(own)

    def check_attributes(self, own: Iterable[tuple[str, Any]], carried: Mapping[str, Any]) -> None:
        """Raises if one of those places has been set since."""
        for name, value in own:
            before = self._seen.attributes.setdefault(name, value)
            if alike(value, before) or not _is_setting(value):
                continue
            if not _holds(carried[name], value):
                raise ValueError(
                    f"Something set the module's own {name} between steps, but the model changes "
                    "that too, so the state has its own value. Set it inside loss_fn, or pass the "
                    f"step state.reset_attributes({name!r}), which then takes the module's."
                )
            self._seen.attributes[name] = value

    def _written(self, marks: list[Any], samples: list[str | None] | None) -> dict[str, Tensor]:
        seen = self._seen
        count = len(self._places)
        # The marks are the tensors' versions, and then their addresses.
        changed = list(map(operator.ne, marks, seen.marks))
        was_moved = count > 1 and all(changed[count:])  # as by model.to()
        written = {}
        for at, (name, module, store, key) in enumerate(self._places):
            old, new = (some[at] if some else None for some in (seen.samples, samples))
            # A buffer that is not saved, and is replaced, is a cache.
            replaced = changed[count + at] and _torch.is_persistent(module, key) and not was_moved
            in_place = not changed[count + at] and (changed[at] or (old and new and old != new))
            if (replaced or in_place) and name not in seen.excused:
                written[name] = store[key]
        return written


def _is_setting(value: Any) -> bool:
    """Not what a call of the module itself leaves behind, such as an activation."""
    leaves = tree.leaves(value)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not all(isinstance(leaf, Tensor | int | float | str) for leaf in leaves):
        return False
    with _torch.outside_the_trace():
        real = (tensor for tensor in tensors if not _torch.is_fake(tensor))
        return not any(tensor.grad_fn is not None or tensor.any() for tensor in real)


def _holds(packed: Packed, value: Any) -> bool:
    if packed.form[0] == "constant":
        if isinstance(value, Tensor):
            return False
        return bool(packed.form[1] == value)
    numbers = [leaf for leaf in tree.leaves(value) if type(leaf) in (int, float)]
    return bool(numbers) and not packed.tensors and numbers == list(packed.numbers)


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_wrapped = _torch.unwrap_func_tensor(tensor) is not tensor
    return not (is_wrapped or tensor.is_inference() or tensor.is_quantized)


def _sample(tensor: Tensor) -> str | None:
    if _torch.is_profiling():  # which might pin it
        return None
    if not tensor.is_cpu:
        return None
    values = tensor.detach()
    if not selection.is_free_to_read(values):
        return None
    values = values.flatten()[:: values.numel() // _SAMPLED | 1]
    return repr(selection.known(values))  # as text, NaN equals NaN


def _is_lost(name: str, own: Tensor, state: Mapping[str, Any]) -> bool:
    """Not if the module was given the state's weights or their EMA, or is trained by hand."""
    if own.is_meta or (own.is_leaf and own.grad is not None):
        return False
    named = (leaf for path, leaf in state.items() if path.rpartition("/")[2] == name)
    alike = [leaf for leaf in named if isinstance(leaf, Tensor) and leaf.shape == own.shape]
    return bool(alike) and not any(torch.equal(own, leaf.to(own)) for leaf in alike)
