"""Python numbers among a call's arguments, as inputs of its graph.

A trace sees such a number as a symbol. Where the symbol meets a tensor in plain arithmetic, it
becomes a scalar tensor that the host fills on each call, so one graph serves all of its values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._values.scalars import wide_float

# For each function, the positions at which it takes a scalar tensor as it takes a number.
_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "truediv", "pow", "lt", "le", "gt", "ge")
_PLACES = {
    name: (0, 1)
    for stem in (*_ARITHMETIC, "eq", "ne", "floordiv", "mod", "remainder")
    for name in (stem, f"{stem}_", f"__{stem}__", f"__r{stem}__", f"__i{stem}__")
} | {"__rdiv__": (1,), "lerp": (2,), "where": (1, 2), "masked_fill": (2,), "masked_fill_": (2,)}
_CLAMPS = ("clamp", "clamp_", "clip", "clamp_min", "clamp_max")


class NumbersAsTensors(TorchFunctionMode):
    """Makes a tensor of each operand that follows from some symbols."""

    def __init__(self, symbols: Collection[Any]) -> None:
        super().__init__()
        self._symbols = set(symbols)

    def _is_input(self, value: object) -> bool:
        is_symbolic = type(value) in (torch.SymInt, torch.SymFloat)
        return is_symbolic and not self._symbols.isdisjoint(_torch.symbols_of(value))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and args and self._has_inputs(args[0]):
            return _tensor_of(*args, **kwargs)
        if name in _CLAMPS and args and self._has_inputs([*args[1:], *kwargs.values()]):
            # Its bounds must both be numbers, or both tensors.
            bounds = [_operand(bound, args[0]) for bound in args[1:]]
            return func(args[0], *bounds, **{k: _operand(x, args[0]) for k, x in kwargs.items()})
        places = [at for at in _PLACES.get(name, ()) if at < len(args) and self._is_input(args[at])]
        operands = args[1:] if func is torch.where else args
        partner = next((x for x in operands if isinstance(x, Tensor)), None) if places else None
        if partner is not None:
            args = [_operand(x, partner) if at in places else x for at, x in enumerate(args)]
        return func(*args, **kwargs)

    def _has_inputs(self, data: Any) -> bool:
        items = data if type(data) in (list, tuple) else [data]
        return any(map(self._is_input, items))


def _is_number(value: object) -> bool:
    return type(value) in (int, float, torch.SymInt, torch.SymFloat)


def _is_integer(number: object) -> bool:
    return type(number) in (int, torch.SymInt)


def _scalar(number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    exact = torch.int64 if _is_integer(number) else wide_float(device)
    return torch.scalar_tensor(number, dtype=exact, device=device).to(dtype)


def _operand(number: Any, partner: Tensor) -> Any:
    """A scalar tensor that, with ``partner``, gives the dtype and the precision of the number."""
    if not _is_number(number):
        return number
    dtype = torch.result_type(partner, 1 if _is_integer(number) else 1.0)
    if dtype.is_floating_point and dtype.itemsize < 4:
        if not partner.ndim:  # a wider scalar would widen the result
            return number
        dtype = torch.float32
    return _scalar(number, dtype, partner.device)


def _tensor_of(data: Any, dtype: Any = None, device: Any = None, **others: Any) -> Tensor:
    """``torch.tensor`` of a number, or of a list of them."""
    numbers = [data] if _is_number(data) else data
    if others or not all(map(_is_number, numbers)):
        return torch.tensor(data, dtype=dtype, device=device, **others)
    if dtype is None:
        dtype = torch.int64 if all(map(_is_integer, numbers)) else torch.get_default_dtype()
    device = torch.device(device or torch.get_default_device())
    scalars = [_scalar(number, dtype, device) for number in numbers]
    if _is_number(data):
        return scalars[0]
    return torch.stack(scalars)
