"""Layers in forms that can be mapped over members, and differentiated through."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._module.lookups import without_sparse_gradient
from purestep._values import tree

_BATCH_NORM = inspect.signature(F.batch_norm)
# vmap has no rule for these, but has for their parts.
_RECURRENT = {
    getattr(torch, name): getattr(torch.ops.aten, name).input.decompose
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
# Under torch.func, autocast leaves these with operands of mixed dtypes.
_IN_FLOAT32 = {
    *(F.batch_norm, F.layer_norm, F.group_norm, F.instance_norm),
    *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
    *_RECURRENT,
}


def layers_for(keep_graph: bool) -> contextlib.AbstractContextManager[object]:
    """The context of a pass. ``keep_graph`` says that the caller differentiates through it."""
    if keep_graph or _torch.under_func_transform():
        return _plain_layers(keep_graph)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _plain_layers(keep_graph: bool) -> Iterator[None]:
    # Fused attention has neither second derivatives nor a rule for vmap.
    with sdpa_kernel(SDPBackend.MATH), _PlainLayers(keep_graph):
        yield


def batch_norm_arguments(args: Any, kwargs: Any) -> inspect.BoundArguments:
    given = _BATCH_NORM.bind(*args, **(kwargs or {}))
    given.apply_defaults()
    return given


class _PlainLayers(TorchFunctionMode):
    def __init__(self, keep_graph: bool) -> None:
        super().__init__()
        self._keep_graph = keep_graph

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _IN_FLOAT32:
            return without_sparse_gradient(func, args, kwargs)
        if func is F.batch_norm and self._keep_graph:
            func = _batch_norm
            args = batch_norm_arguments(args, kwargs).args
            kwargs = {}
        elif func in _RECURRENT and not torch.is_grad_enabled():  # or autograd takes it apart
            is_packed = not isinstance(args[3], bool)
            if not is_packed:
                func = _RECURRENT[func]

        if not _torch.any_autocast_enabled():
            return func(*args, **kwargs)
        dtype = tree.tensors((args, kwargs))[0].dtype
        args, kwargs = tree.map_tensors(_at_least_float32, (args, kwargs))
        with _torch.without_autocast():
            result = func(*args, **kwargs)
        return tree.map_tensors(lambda tensor: tensor.to(dtype), result)


def _at_least_float32(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.itemsize < 4:
        return tensor.float()
    return tensor


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """torch's own has no gradient for the running statistics, on which evaluation depends."""
    if running_mean is None or running_var is None:
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    if training:
        result = F.batch_norm(x, None, None, weight, bias, training, momentum, eps)
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)])
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
        running_var.copy_((1 - momentum) * running_var + momentum * variance)
        return result
    x = (x.movedim(1, -1) - running_mean) * (running_var + eps).rsqrt()
    if weight is not None:
        x = x * weight
    return (x if bias is None else x + bias).movedim(-1, 1)
