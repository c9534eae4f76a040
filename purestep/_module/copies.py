"""Copies of a state's tensors that a model may write to, under the model's own objects."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module import lazy_copy
from purestep._module.lazy_copy import CopiedOnWrite
from purestep._module.lock import UNDO_STACK
from purestep._tracing.context import TraceError, Tracer
from purestep._values import checksums
from purestep._values.selection import is_free_to_read

_LARGEST_COPIED = 2**20
"""Bytes of a buffer. torch's copy on write fails if the model resizes it, as an observer does."""
_NOTHING = contextlib.nullcontext()


class Copy:
    """It can tell whether anything has written to it.

    Attributes:
        source: What it is a copy of.
        tensor: The object that has the copy's values.
    """

    __slots__ = ("_address", "_tracer", "_version", "source", "tensor")

    def __init__(self, source: Tensor, tensor: Tensor, tracer: Tracer) -> None:
        self.source = source
        self.tensor = tensor
        self._tracer = tracer
        self._address = self._version = None
        if tracer.makes_graph:
            return
        self._address = lazy_copy.shared_address(tensor)
        if self._address is None:
            self._version = _torch.version_of(tensor)

    def was_written(self, if_unsure: bool) -> bool:
        tensor = self.tensor
        source = self.source
        if self._tracer.makes_graph:
            return self._tracer.was_written(tensor)
        if self._address is not None:  # after `.data = ...` it may be another's copy on write
            return lazy_copy.shared_address(tensor) != self._address
        if _torch.version_of(tensor) != self._version:
            return True
        # A write through .data leaves the version as it was, and so does BatchNorm's kernel.
        if is_free_to_read(source) and type(source) is Tensor and source.layout is torch.strided:
            return not torch.equal(tensor, source.to(tensor.dtype))
        return if_unsure


class Shared(Copy):
    """The state's own memory, for a quantized weight or one of its parts.

    Their kernels ask for its address, at which torch would really copy a copy on write. A write
    in place is left to the checksum.
    """

    __slots__ = ()

    def was_written(self, if_unsure: bool) -> bool:
        return not _torch.shares_storage(self.tensor, self.source)


def of_quantized(tensor: Tensor, tracer: Tracer) -> Copy:
    if tracer.makes_graph or _torch.under_func_transform():
        return Copy(tensor, tracer.clone(tensor), tracer)
    checksums.refuse_writes([tensor])
    return Shared(tensor, tensor.detach(), tracer)


def of_buffer(buffer: Tensor, keep_graph: bool, tracer: Tracer) -> Copy:
    attached = buffer if keep_graph or not buffer.requires_grad else buffer.detach()
    is_small = not tracer.makes_graph and buffer.numel() * buffer.itemsize <= _LARGEST_COPIED
    return Copy(buffer, attached.clone() if is_small else tracer.clone(attached), tracer)


def can_go_under(own: Tensor, copy: Tensor) -> bool:
    """Whether all of both tensors is in C++. A quantized weight has parts of itself in Python."""
    if _torch.is_pinned(own):
        return False
    is_plain = type(copy) in (Tensor, CopiedOnWrite) or _torch.is_fake(copy)
    return is_plain and (type(own) is nn.Parameter or not _torch.has_own_dispatch(type(own)))


def dress(substitute: Tensor, own: Tensor) -> None:
    """Gives a tensor that takes another's place that one's class and attributes."""
    kind = type(own)
    if type(substitute) is Tensor and not _torch.has_own_dispatch(kind):
        substitute.__class__ = kind
    elif _torch.is_fake(substitute) and kind not in (Tensor, nn.Parameter):
        raise TraceError(f"a traced tensor cannot take the place of a {kind.__name__} here")
    elif isinstance(own, nn.Parameter):
        _torch.mark_parameter(substitute)
    for key, value in vars(own).items():
        vars(substitute).setdefault(key, value)


def _trade_data(own: Tensor, copy: Copy) -> None:
    """For a tensor that cannot be swapped, and gets no gradient."""
    UNDO_STACK.append(functools.partial(setattr, own, "data", own.data))
    own.data = copy.tensor
    if copy._version is not None:
        copy._version = _torch.version_of(own)


class Swaps:
    """Puts copies under the model's own objects, until `unwind`.

    The objects keep their class, attributes and identity, so a list that was made earlier has them.

    Attributes:
        originals: By an object's id, the one that has its own tensor meanwhile. Never read that.
    """

    def __init__(self) -> None:
        self.originals: dict[int, Tensor] = {}
        self._undoing: list[tuple[Tensor, Tensor, int, Any, Tensor | None]] = []
        UNDO_STACK.append(self._swap_back)

    def add(self, pairs: Iterable[tuple[Tensor, Copy]], is_traced: bool) -> None:
        torch.clear_autocast_cache()  # it knows tensors by their C++ identity
        is_profiled = not is_traced and _torch.pins_tensors()
        # None of this is part of a trace.
        with _torch.without_function_modes(), _torch.without_modes() if is_traced else _NOTHING:
            for own, copy in pairs:
                if not (is_profiled or _torch.is_pinned(own)):
                    self._swap(own, copy.tensor, is_traced)
                elif is_traced:  # it keeps its own tensor, and operators get the fake all the same
                    UNDO_STACK.append(functools.partial(_torch.FAKE_UNDER.pop, id(own), None))
                    _torch.FAKE_UNDER[id(own)] = copy.tensor
                else:
                    _trade_data(own, copy)
                copy.tensor = own

    def _swap(self, own: Tensor, copy: Tensor, is_traced: bool) -> None:
        fake = copy if is_traced and _torch.is_fake(copy) else None
        if fake is not None:  # operators will get the fake, which must keep its own tensor
            copy = fake.detach().requires_grad_(fake.requires_grad)
        hooks = getattr(own, _torch.TENSOR_HOOKS)
        outer_fake = _torch.FAKE_UNDER.get(id(own))
        self._undoing.append((own, copy, _torch.identity_of(own), hooks, outer_fake))
        self.originals[id(own)] = copy

        _torch.swap(own, copy)
        if fake is not None:
            _torch.FAKE_UNDER[id(own)] = fake
        elif type(copy) is CopiedOnWrite:
            lazy_copy.pass_guard(copy, own)
        if hooks is not None:  # the dict is the object's, but is wired to one C++ tensor
            setattr(own, _torch.TENSOR_HOOKS, None)
            if own.requires_grad:
                for hook in hooks.values():
                    own.register_hook(hook)

    def _swap_back(self) -> None:
        torch.clear_autocast_cache()
        with _torch.without_function_modes():
            for own, partner, identity, hooks, outer_fake in reversed(self._undoing):
                if _torch.identity_of(own) == identity:  # this may run twice
                    continue
                if type(own) is not nn.Parameter:
                    lazy_copy.drop_guard(own)
                if getattr(own, _torch.TENSOR_HOOKS) is not hooks:
                    setattr(own, _torch.TENSOR_HOOKS, hooks)
                if outer_fake is None:
                    _torch.FAKE_UNDER.pop(id(own), None)
                else:
                    _torch.FAKE_UNDER[id(own)] = outer_fake
                _torch.swap(own, partner)
