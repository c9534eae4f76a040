"""The insides of modules, tensors' hooks and loaders."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]


def state_dict_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._state_dict_pre_hooks


def all_hook_stores(module: nn.Module) -> list[dict[int, Any]]:
    extras = (
        module._forward_hooks_with_kwargs,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks_always_called,
    )
    return [*own_hooks(module), module._backward_pre_hooks, *extras]


def hooks_that_run(module: nn.Module) -> list[dict[int, Any]]:
    return [*own_hooks(module), module._backward_pre_hooks]


def shared_hooks() -> list[dict[int, Any]]:
    """The hooks that are registered for all modules."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_extra_state(module: nn.Module) -> bool:
    methods = ("get_extra_state", "set_extra_state")
    return all(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def has_plain_train(module: nn.Module) -> bool:
    """Whether ``train()`` and ``eval()`` only set modes, as torch's and Hugging Face's do."""
    owners = {getattr(getattr(module, name), "__module__", None) for name in ("train", "eval")}
    is_known = owners <= {nn.Module.__module__, "transformers.modeling_utils"}
    return is_known and not vars(module).get("_use_kernels")


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` wrapped, or the module itself."""
    while type(module).__name__ == "OptimizedModule":
        module = module._modules["_orig_mod"]  # type: ignore[assignment]
    return module


version = operator.attrgetter("_version")  # of a tensor; each write raises it
VALIDATES = "_validate_args"  # whether a Distribution checks its arguments
TENSOR_HOOKS = "_backward_hooks"  # None until a tensor has one
ACCUMULATION_HOOKS = "_post_accumulate_grad_hooks"  # likewise
COMPILED_CALL = "_compiled_call_impl"  # where Module.compile() keeps its compiled forward
HOOK_FLAG = "_output_capturing_hooks_installed"  # transformers sets it with its hooks
NON_PERSISTENT = "_non_persistent_buffers_set"
RECOMPUTED_ATTRIBUTES = frozenset({"_flat_weights", "_flat_weight_refs"})  # of nn.RNNBase


def stop_workers(loader: torch.utils.data.DataLoader[Any]) -> None:
    """End a loader's persistent workers, so that its next epoch starts new ones."""
    iterator: Any = loader._iterator
    loader._iterator = None
    if iterator is not None:
        iterator._shutdown_workers()
