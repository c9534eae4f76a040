"""Calls that a trace would miss or get wrong: each is replaced, or refused."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._jit import recurrent
from purestep._tracing.context import TraceError


class TraceableCalls(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence" or (
            func in recurrent.SEQUENCE_CELLS and not isinstance(args[3], bool)
        ):
            raise TraceError("it packs sequences, whose lengths the host must read")
        if func in recurrent.SEQUENCE_CELLS:
            return recurrent.sequence_layers(func, *args)
        if func in recurrent.SINGLE_CELLS:
            return recurrent.one_step(recurrent.SINGLE_CELLS[func], *args)
        if func is Tensor.data_ptr and _torch.is_fake(args[0]):
            # Told that its weights share an address, a recurrent module leaves them where they are.
            callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
            if nn.RNNBase.flatten_parameters.__code__ in callers:
                return 0
            raise TraceError("it asks for a tensor's address, and a traced tensor has none")
        if func in (Tensor.numpy, Tensor.__array__):
            raise TraceError(f"it reads a tensor on the host with {func.__name__}()")
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            raise TraceError("it assigns to a tensor's .data, which no trace sees; use .copy_()")
        return func(*args, **(kwargs or {}))
