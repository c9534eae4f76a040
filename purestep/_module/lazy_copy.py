"""Copies of frozen weights that take no memory until something writes to them."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._values import checksums

_WRITING_OPERATORS = {"__setitem__", "__array__", "__dlpack__", "numpy"} | {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
_WRITING_OPTIONS = ("out", "inplace", "max_norm")
GUARD_ATTRIBUTES = ("_plain", "_memory")
_TENSOR: Any = Tensor
_SETS_REQUIRES_GRAD = (_TENSOR.requires_grad.__set__, Tensor.requires_grad_)


def lazy_copy(tensor: Tensor, *, lasts: bool = False) -> Tensor:
    """torch's own copy on write where that works. It does not for a file that is mapped.

    Nor does it on a GPU for a copy that ``lasts`` beyond the call: the next kernel to read the
    original would copy that, to whichever device and stream were current then.
    """
    with _torch.outside_func_transforms():
        is_safe = _torch.can_copy_on_write(tensor) and not (lasts and tensor.is_cuda)
        if not is_safe and checksums.can_share(tensor):
            return _Memory(tensor).guard(tensor.data)  # .data has a version of its own
    return _torch.copy_on_write(tensor.detach())


def lazy_copies(frozen: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For those that are plain values. A trace needs none: it drops a copy that stays unwritten."""
    if not frozen or _torch.under_dispatch_mode():
        return {}
    checksums.refuse_writes(frozen.values())
    return {
        name: lazy_copy(weight)
        for name, weight in frozen.items()
        if not weight.requires_grad and _torch.unwrap_func_tensor(weight) is weight
    }


def shared_address(lazy: Any) -> int | None:
    """Of the memory that a lazy copy still shares. None once it is written, or if it is no such."""
    if issubclass(type(lazy), CopiedOnWrite):
        return _torch.address_of(_torch.unwrap_func_tensor(lazy._plain))
    plain = _torch.unwrap_func_tensor(lazy)
    if not _torch.is_unwritten_copy(plain):
        return None
    return _torch.address_of(plain)


def pass_guard(guarded: Any, heir: Tensor) -> None:
    """For a parameter that has taken a lazy copy's tensor. It is still of its own class too."""
    plain = guarded._plain
    memory = guarded._memory
    drop_guard(guarded)
    memory.watch(heir, plain, _guarded_class(type(heir)))


def drop_guard(tensor: Any) -> None:
    """It may run twice."""
    kind = type(tensor)
    if issubclass(kind, CopiedOnWrite):
        is_plain = kind is CopiedOnWrite
        unguarded = nn.Parameter if is_plain and _torch.unmark_parameter(tensor) else Tensor
        tensor.__class__ = unguarded if is_plain else kind.__bases__[1]
    vars(tensor).pop("_plain", None)
    memory = vars(tensor).pop("_memory", None)
    if memory is not None:
        memory.guarded.pop(id(tensor), None)


@functools.cache
def _guarded_class(cls: type) -> type:
    if issubclass(cls, CopiedOnWrite):
        return cls
    if cls is Tensor:
        return CopiedOnWrite
    return type(cls.__name__, (CopiedOnWrite, cls), {})


def for_reading(tensor: Tensor) -> Tensor:
    """A plain tensor in the same memory."""
    return (tensor._plain if isinstance(tensor, CopiedOnWrite) else tensor).detach()


class _Memory:
    """A weight that is not ours to write to, and the lazy copies that look into it."""

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self.guarded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def guard(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.guard, value))
        is_dense = type(value) is Tensor and value.layout is torch.strided
        if not is_dense or not _torch.shares_storage(value, self.source):
            return value
        return self.watch(value.detach(), value, CopiedOnWrite)

    def watch(self, tensor: Any, plain: Tensor, cls: type) -> Any:
        vars(tensor).update(_plain=plain, _memory=self)
        tensor.__class__ = cls
        self.guarded[id(tensor)] = tensor
        return tensor

    def copy(self) -> None:
        """Moves every lazy copy to new memory, as an ordinary tensor."""
        own = self.source.clone()
        start = self.source.storage_offset() * self.source.itemsize
        for tensor in list(self.guarded.values()):
            plain = tensor._plain
            drop_guard(tensor)
            offset = plain.storage_offset() - start // plain.itemsize
            place = own.untyped_storage(), offset, plain.shape, plain.stride()
            tensor.data = plain.new_empty(0).set_(*place)


class CopiedOnWrite(Tensor):
    """Reads a frozen weight where it lies. A write first gives it, and its views, a real copy."""

    _plain: Tensor
    _memory: _Memory

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Without the class, so that torch's own function runs.
        memories = []
        if func in _SETS_REQUIRES_GRAD and not all([*args[1:], *kwargs.values()]):
            return args[0]
        if torch.compiler.is_compiling():
            with _torch.without_subclass_functions():
                return func(*args, **kwargs)

        def plain(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(plain, value))
            if not issubclass(type(value), CopiedOnWrite):
                return value
            memories.append(value._memory)
            return value._plain

        plain_args = plain(args)
        plain_kwargs = {key: plain(x) for key, x in kwargs.items()}
        if not memories:  # in a container of another kind
            with _torch.without_subclass_functions():
                return func(*args, **kwargs)
        if _writes(func, kwargs) and _is_target(args, kwargs):
            with _torch.without_modes(), _torch.outside_func_transforms():
                for memory in set(memories):
                    memory.copy()
            return func(*args, **kwargs)
        checksums.refuse_writes(memory.source for memory in memories)
        return memories[0].guard(func(*plain_args, **plain_kwargs))

    def _ordinary(self) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        if not is_parameter:
            return self._plain
        return nn.Parameter(self._plain, requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._ordinary(), memo)


def _writes(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """By torch's conventions. A write that breaks them is left to the checksum."""
    if func in (_TENSOR.data.__set__, *_SETS_REQUIRES_GRAD):
        return True
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return True
    return any(x is not None and x is not False for x in map(kwargs.get, _WRITING_OPTIONS))


def _is_target(args: Any, kwargs: dict[str, Any]) -> bool:
    """Not if the write is plainly to another tensor, as in ``output += bias``."""
    names_another = any(option in kwargs for option in _WRITING_OPTIONS)
    return names_another or not args or type(args[0]) not in (Tensor, nn.Parameter)
