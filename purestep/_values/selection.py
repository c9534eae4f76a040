"""Deciding without waiting for a device. Only this file asks whether a value is free to read.

An uncompiled step on a CPU can read any value for nothing, and Python's arithmetic is far quicker
than a scalar tensor's. So `known` gives a number there, and the tensor itself everywhere else.
Code that keeps to the operators of both, such as ``&``, ``^`` and ``!=``, has one path for both.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep import _torch
from purestep._values import bundles, carried, tree
from purestep._values.scalars import wide_float
from purestep._values.state import HOST_FIELDS, TrainState
from purestep._values.transform_state import TransformState

T = TypeVar("T")
Flag = Any
"""A bool where it is `known`, and else a scalar tensor. Negate it with `negated`, never ``~``."""
# Choosing in a bundle takes four launches, and three passes over the memory in place of one.
_FEWEST_BUNDLED = 5
_LARGEST_BUNDLED = 2**22
_JOINED_UP_TO = 2**14  # elements: beyond that, a copy costs more than the operations that it saves


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether reading a tensor neither waits for a device nor hides it from a trace or autograd."""
    return not _torch.is_observed() and tensor.is_cpu and not tensor.requires_grad


def known(tensor: Tensor) -> Any:
    """A tensor's number, or list of numbers, where that is free; else the tensor."""
    if not is_free_to_read(tensor):
        return tensor
    if tensor.ndim:
        return tensor.tolist()
    return tensor.item()


def known_float(scalar: Tensor) -> Any:
    """`known`, with a Python float's precision either way."""
    if is_free_to_read(scalar):
        return float(scalar.item())
    return scalar.to(wide_float(scalar.device))


def as_array(tensor: Tensor) -> Any:
    """A CPU tensor's values, for NumPy, which has no bfloat16."""
    return (tensor.double() if tensor.is_floating_point() else tensor).detach().numpy()


def surely(flag: Flag, value: bool = True) -> bool:
    """Whether the host knows, for free, that a flag has a value."""
    if isinstance(flag, Tensor) and not is_free_to_read(flag):
        return False
    return bool(flag) == value


def negated(flag: Flag) -> Flag:
    if isinstance(flag, Tensor):
        return ~flag
    return not flag


def both(one: Flag, other: Flag) -> Flag:
    """``one & other``, with no work for the device if ``other`` is plainly true."""
    if surely(other):
        return one
    return one & other


def as_flag(flag: Flag, device: torch.device) -> Tensor:
    if isinstance(flag, Tensor):
        return flag
    return torch.scalar_tensor(flag, dtype=torch.bool, device=device)


def select(condition: Tensor | bool, new: T, old: T) -> T:
    """``new`` if the condition holds and ``old`` if not, without waiting for the device.

    The host's counters, and the attributes that a model carries, always come from ``new``.

    >>> ps.select(torch.tensor(False), {"w": torch.ones(2)}, {"w": torch.zeros(2)})
    {'w': tensor([0., 0.])}
    """
    if surely(condition):
        return new
    old = _caught_up(old, new)
    if surely(condition, False):
        return old
    assert isinstance(condition, Tensor)
    return select_each([condition] * len(tree.leaves(new)), new, old)


def _caught_up(old: Any, new: Any) -> Any:
    """``old``, with all of ``new`` that the host holds, and that a device cannot choose."""
    if old is new:
        return old
    if isinstance(old, tree.FrozenMap):
        return carried.with_attributes(old, carried.attributes_of(new))
    if type(old) is not type(new):
        return old
    if type(old) is TrainState:
        counters = {name: getattr(new, name) for name in HOST_FIELDS}
        fields = ("buffers", "opt_state", "grads_state")
        parts = {name: _caught_up(getattr(old, name), getattr(new, name)) for name in fields}
        return old.replace(**counters, **parts)
    if type(old) is TransformState and old.hyper.given != new.hyper.given:
        # The update has put its own settings in the place of another step's.
        hyper = dataclasses.replace(new.hyper, scheduled=old.hyper.scheduled, count=old.hyper.count)
        return dataclasses.replace(old, hyper=hyper)
    if type(old) is dict and old.keys() == new.keys():
        return {key: _caught_up(part, new[key]) for key, part in old.items()}
    if isinstance(old, tuple) and len(old) == len(new):
        return getattr(old, "_make", tuple)(map(_caught_up, old, new))
    return old


def select_each(conditions: Sequence[Tensor | None], new: T, old: T) -> T:
    """`select` with a condition for each leaf. With None, the leaf comes from ``new``."""
    leaves, structure = tree.flatten(new)
    olds: list[Any] = structure.flatten_up_to(old)  # type: ignore[arg-type]
    changed = [at for at in _changed(leaves, olds) if conditions[at] is not None]
    left: dict[int, Any] = {at: conditions[at] for at in changed}
    rows = {at: (leaves[at], olds[at]) for at, flag in left.items() if _bundles(leaves[at], flag)}
    for keys, (news, befores) in bundles.bundled(rows, fewest=_FEWEST_BUNDLED):
        chosen = news.where(tuple(left.pop(at) for at in keys), befores)
        for at, tensor in zip(keys, chosen.tensors, strict=True):
            leaves[at] = tensor
    for at, condition in left.items():
        leaves[at] = torch.where(condition, leaves[at], olds[at])
    return structure.unflatten(leaves)  # type: ignore[return-value]


def _changed(news: Sequence[Any], olds: Sequence[Any]) -> list[int]:
    """Where there is work: trees are immutable, so the same tensor has the same values."""
    return [at for at, new in enumerate(news) if isinstance(new, Tensor) and new is not olds[at]]


def _bundles(leaf: Tensor, flag: Tensor) -> bool:
    fits = bundles.has_foreach_kernels(leaf) and leaf.numel() <= _LARGEST_BUNDLED
    return fits and flag.dtype is torch.bool and not flag.ndim and flag.device == leaf.device


def zero_unless(values: T, condition: Flag) -> T:
    """A tree or a bundle if the condition holds, and zeros if not, whatever NaN it has."""
    if surely(condition):
        return values
    if surely(condition, False):
        return bundles.zeros_like(values)
    if isinstance(values, Tensor | bundles.Bundle):
        return _zero_unless(values, condition)
    return bundles.map_tensors(_zero_unless, values, condition)


def _zero_unless(value: Any, condition: Tensor) -> Any:
    if isinstance(value, bundles.Bundle):
        return value.where(condition)
    if not (value.is_floating_point() or value.is_complex()):
        return value * condition
    if bundles.can_bundle(value) and not value.is_complex():  # spares the launch that makes a 0
        return (value.view(bundles.bits_of(value.dtype)) * condition).view(value.dtype)
    return torch.where(condition, value, 0)


def is_finite(value: Any) -> Flag:
    """``isfinite`` of a number or a real tensor, in half the launches."""
    return abs(value) < math.inf


def stays_finite(new: tree.Tree, old: tree.Tree) -> Flag:
    """Whether each value that was finite still is. A mask, say, may hold infinities throughout."""
    if new is old:
        return True
    news, structure = tree.flatten(new)
    olds: list[Any] = structure.flatten_up_to(_caught_up(old, new))
    floats = [at for at in _changed(news, olds) if news[at].is_floating_point()]
    pairs = [(news[at].flatten(), olds[at].flatten()) for at in floats]
    # Small tensors are checked as one.
    small = [pair for pair in pairs if pair[0].numel() <= _JOINED_UP_TO]
    if len(small) > 1:
        pairs = [pair for pair in pairs if pair[0].numel() > _JOINED_UP_TO]
        pairs.append((torch.cat([now for now, _ in small]), torch.cat([was for _, was in small])))
    finite = True
    for now, was in pairs:
        finite = both(known((is_finite(now) | ~is_finite(was)).all()), finite)
    return finite


def all_finite(values: tree.Tree) -> Tensor:
    """Whether no tensor in a tree holds a NaN or an infinity, as a tensor.

    >>> ps.all_finite({"loss": torch.tensor(1.0), "w": torch.tensor([float("nan")])})
    tensor(False)
    """
    flags = [leaf.isfinite().all() for leaf in tree.tensors(values)]
    if flags:
        return torch.stack(flags).all()
    return torch.tensor(True)
