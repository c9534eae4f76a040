"""Calls that a trace would miss or get wrong: each is replaced, or refused."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture import causes, fixed_shapes, higher_order, pointers, recurrent
from purestep._jit.capture.checks import Checks
from purestep._jit.capture.recording import Recording
from purestep._module.lookups import without_sparse_gradient
from purestep._tracing.context import TraceError
from purestep._values import tree
from purestep._values.randomness import host_generator_states

_KEEP = "use tensor operations, or wrap that code in a torch.library.custom_op"
_READS = (Tensor.tolist, Tensor.__bool__, Tensor.item)


def _set_data(own: Tensor, values: Tensor) -> None:
    """From here on, the model's object stands for another tensor. Older views keep the old one."""
    is_alike = tree.describe(own) == tree.describe(values)
    if id(own) not in _torch.FAKE_UNDER or (own.requires_grad and not is_alike):
        raise TraceError("it assigns to a tensor's .data, which no trace sees; use .copy_()")
    is_same_memory = _torch.storage_id(own) == _torch.storage_id(values)
    if is_same_memory and nodes.TensorMeta.of(own) == nodes.TensorMeta.of(values):
        return
    values = values.detach()
    if not is_alike:  # the object itself must tell the new shape and dtype
        with _torch.without_modes():
            _torch.swap(own, values.detach())
    if (values.stride(), values.storage_offset()) != (own.stride(), own.storage_offset()):
        values = torch.empty_like(own).copy_(values)
    _torch.FAKE_UNDER[id(own)] = values


class TraceableCalls(TorchFunctionMode):
    """Sees each call of torch's Python API, before it becomes operators."""

    def __init__(self, recording: Recording, checks: Checks) -> None:
        super().__init__()
        self._recording = recording
        self._checks = checks
        if recording.may_have_pointers:
            recording.follower.in_place_of_int = pointers.IntInATrace()
        self._selections: list[fixed_shapes.Selection] = []
        self._numpy_state = host_generator_states()[1]

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        # Any other use of a selection raises, but the code may have caught that.
        misused = [one for one in self._selections if error is not None or not one.is_used]
        if misused and (error is None or isinstance(error, TypeError | AttributeError)):
            raise TraceError(
                f"the shape that masked_select gives{misused[0].place} depends on the data; mask "
                "with torch.where instead"
            ) from error

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        takes_packed = func in recurrent.SEQUENCE_CELLS and not isinstance(args[3], bool)
        if takes_packed or getattr(func, "__name__", "") == "_pack_padded_sequence":
            raise TraceError("it packs sequences, whose lengths the host must read")
        if func in recurrent.SEQUENCE_CELLS:
            return recurrent.sequence_layers(func, *args)
        if func in recurrent.SINGLE_CELLS:
            return recurrent.one_step(recurrent.SINGLE_CELLS[func], *args)

        lifted = higher_order.lifted_call(func, args, kwargs)
        if lifted is not NotImplemented:
            return lifted
        if func is F.ctc_loss:
            return fixed_shapes.ctc_loss(*args, **kwargs)
        is_selection = func in (torch.masked_select, Tensor.masked_select) and len(args) == 2
        if is_selection and args[0].dtype in (torch.int32, torch.int64) and not kwargs:
            self._selections.append(fixed_shapes.Selection(args[0], args[1], causes.place()))
            return self._selections[-1]

        if args and isinstance(args[0], np.ndarray):
            self._refuse_numpys_draws()
        if func is Tensor.data_ptr and _torch.is_fake(args[0]):
            # Told that its weights share an address, a recurrent module leaves them where they are.
            callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
            if nn.RNNBase.flatten_parameters.__code__ in callers:
                return 0
            raise TraceError("it asks for a tensor's address, and a traced tensor has none")
        if func in (Tensor.numpy, Tensor.__array__):
            raise TraceError(f"it reads a tensor on the host with numpy(){causes.place()}; {_KEEP}")
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            return _set_data(*args)
        value = self._read(func, args[0]) if func in _READS else NotImplemented
        if value is not NotImplemented:
            return value
        if func is Tensor.__setitem__ and pointers.has_pointer(args[1]):
            return pointers.write_at(args[0], args[1], args[2], self._checks)
        if func is Tensor.__setitem__:
            args = (*args[:2], pointers.as_operand(args[2]))
        return without_sparse_gradient(func, args, kwargs)

    def _read(self, func: Callable[..., Any], tensor: Tensor) -> Any:
        """A tensor's value in Python, where a graph can do without it."""
        recording = self._recording
        real = recording.constant(tensor) if func is Tensor.tolist else None
        if real is not None:
            with _torch.outside_the_trace():
                return real.tolist()
        if func is Tensor.__bool__ and tensor.dtype is not torch.bool and tensor.numel() == 1:
            return bool(tensor != 0)  # two outcomes, where the number has many
        is_number = func is Tensor.item and tensor.dtype in pointers.INTEGERS
        if is_number and tensor.numel() == 1 and recording.from_small_buffers(tensor) is not None:
            return pointers.Pointer(tensor.reshape(()).to(torch.int64, copy=True))
        return NotImplemented

    def _refuse_numpys_draws(self) -> None:
        """The end of the trace would notice them too, but could not say where."""
        if host_generator_states()[1] != self._numpy_state:
            raise TraceError(
                f"it draws from NumPy's random generator{causes.place()}, and a graph would repeat "
                "one draw for ever; use torch.rand and its kin"
            )
