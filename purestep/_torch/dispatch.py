"""Modes, transforms, memory and the schemas of operators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch._C import _functorch
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from purestep._torch.collectives import collective_of
from purestep._torch.compiler import is_fake
from purestep._torch.cuda import is_on_default_stream
from purestep._torch.swapping import traced_as

T = TypeVar("T")
DispatchMode = TorchDispatchMode
without_modes = _disable_current_modes
under_func_transform = torch._C._are_functorch_transforms_active
any_autocast_enabled = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
set_grad_enabled = torch._C._set_grad_enabled
without_autocast = torch._C._DisableAutocast
outside_func_transforms = torch._C._DisableFuncTorch
without_function_modes = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def register_pytree(
    cls: type,
    flatten: Callable[[Any], tuple[Sequence[Any], Any, Sequence[Any]]],
    unflatten: Callable[[Any, Any], Any],
) -> None:
    """Register an optree-style node with the pytree that ``torch.func`` uses."""

    def keyed_children(node: Any) -> tuple[list[Any], Any]:
        values, static, keys = flatten(node)
        # To optree None is an empty node; to torch it would be a leaf.
        kept: list[Any] = [
            (_pytree.MappingKey(k), v) for k, v in zip(keys, values, strict=True) if v is not None
        ]
        return kept, (static, tuple(value is None for value in values))

    def children(node: Any) -> tuple[list[Any], Any]:
        kept, context = keyed_children(node)
        return [value for _, value in kept], context

    def rebuild(values: Any, context: Any) -> Any:
        static, absent = context
        kept = iter(values)
        return unflatten(static, [None if gap else next(kept) for gap in absent])

    _pytree.register_pytree_node(cls, children, rebuild, flatten_with_keys_fn=keyed_children)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """No mode sees what runs in this context. Tensors' subclasses still have their say."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(without_modes())
        stack.enter_context(outside_func_transforms())
        stack.enter_context(torch._C._DisablePythonDispatcher())
        yield


def is_observed() -> bool:
    """Whether a tracer, a dispatch mode or a ``torch.func`` transform sees each operation."""
    return is_dynamo_compiling() or _dispatch_modes() > 0 or under_func_transform()


def under_dispatch_mode() -> bool:
    """`is_observed`, but for the transforms of ``torch.func``."""
    return is_dynamo_compiling() or _dispatch_modes() > 0


def outside_dynamo(function: Callable[..., T]) -> Callable[..., T]:
    """Keeps plain ``torch.compile`` out of a function that puts other tensors in a module.

    Dynamo cannot follow that, nor the seeding of generators. `jit` traces both.
    """
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        if is_dynamo_compiling():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def under_func_grad() -> bool:
    """Whether ``torch.func.grad``, ``vjp`` or ``jvp`` is differentiating the running code."""
    kinds = (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)
    return any(layer.key() in kinds for layer in _functorch.get_interpreter_stack() or ())


def func_level() -> int | None:
    """Identifies the innermost ``torch.func`` transform that is running."""
    return _functorch.maybe_current_level()


def is_mapped(tensor: Tensor) -> bool:
    """Directly inside ``vmap``: whether a tensor may differ along that ``vmap``'s own axis."""
    return _functorch.maybe_get_level(tensor) == func_level()


def unwrap_func_tensor(tensor: Tensor) -> Tensor:
    """The plain tensor behind ``torch.func``'s wrappers, with its ``vmap`` axes showing."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that costs nothing until something writes to it."""
    if not can_copy_on_write(tensor):
        return tensor.clone()
    return torch._lazy_clone(tensor)


def can_copy_on_write(tensor: Tensor) -> bool:
    """Whether torch's own copy on write is safe for a tensor."""
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        return False  # unsafe on MPS, and unknown on the other devices
    # The copy is made on the current device, and waits only for the default stream.
    if tensor.is_cuda and not is_on_default_stream(tensor.device):
        return False
    # Memory from torch.load has no allocator, so the first write would end the process.
    return owns_memory(unwrap_func_tensor(tensor))


def is_unwritten_copy(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


copy_each: Callable[..., Any] = torch._foreach_copy_


def gradients(
    output: Tensor, inputs: list[Tensor], seed: Tensor | None, *, create_graph: bool
) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad`` of a scalar. Its checks take 3% of a small model's step."""
    # The public call would switch a trace's modes off, and hide hooks and functions from them.
    if torch.overrides.has_torch_function([output, *inputs]) and not is_fake(output):
        return torch.autograd.grad(output, inputs, seed, None, create_graph, allow_unused=True)
    seeds = (torch.ones_like(output) if seed is None else seed,)
    return torch.autograd.graph._engine_run_backward(
        (output,), seeds, create_graph, create_graph, tuple(inputs), True, accumulate_grad=False
    )


def storage_id(tensor: Tensor) -> int:
    return traced_as(tensor).untyped_storage()._cdata


def _address_of(tensor: Tensor) -> int:
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + tensor.storage_offset() * tensor.itemsize


# Tensor.data_ptr would copy memory that a copy on write shares. Older torch lacks the method.
address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_of)


def shares_storage(one: Tensor, other: Tensor) -> bool:
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def has_own_dispatch(cls: type) -> bool:
    """Whether a class of tensors computes in Python, as a quantized weight's does."""
    return cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def owns_memory(tensor: Tensor) -> bool:
    """False if a tensor's memory is NumPy's, a file's or another process's."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def holders_of_memory(tensor: Tensor) -> int:
    """How many tensors use a tensor's memory; 0 unless torch `owns_memory`."""
    if not owns_memory(tensor):
        return 0
    return torch._C._storage_Use_Count(storage_id(tensor)) - 1  # one is Python's object for it


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The tensors, or nodes, that a call of an ATen operator writes to."""
    schema = op._schema
    # The schemas of the batch norm operators do not admit that they update the statistics.
    updates_statistics = "batch_norm" in schema.name and "backward" not in schema.name
    if not (schema.is_mutable or updates_statistics):
        return
    given = named_arguments(op, args, kwargs)
    updates_statistics = updates_statistics and given.get("training", False)
    for argument in schema.arguments:
        declared = argument.alias_info is not None and argument.alias_info.is_write
        if declared or (updates_statistics and argument.name.startswith("running_")):
            value = given.get(argument.name)
            values = value if isinstance(value, list | tuple) else [value]
            yield from (item for item in values if isinstance(item, Tensor | fx.Node))


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def returns_what_it_wrote(op: Any) -> bool:
    return op._schema.is_mutable and any(result.alias_info for result in op._schema.returns)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Lets a custom operator, which runs below autograd, differentiate on its own thread."""
    keys = torch._C.DispatchKey
    excluded = torch._C._SetExcludeDispatchKeyGuard  # type: ignore[attr-defined]
    with (
        torch.inference_mode(False),
        excluded(keys.AutogradFunctionality, False),
        excluded(keys.ADInplaceOrView, False),
        torch.autograd.set_multithreading_enabled(False),
        torch.enable_grad(),
    ):
        yield


def kernel_switches() -> tuple[Any, ...]:
    """The process's settings by which torch chooses a device's kernels."""
    c: Any = torch._C
    return (
        c._get_fp32_precision_getter("cuda", "matmul"),
        c._get_fp32_precision_getter("cuda", "conv"),
        c._get_fp32_precision_getter("cuda", "rnn"),
        c._get_cublas_allow_bf16_reduced_precision_reduction(),
        c._get_cublas_allow_fp16_reduced_precision_reduction(),
        c._get_cudnn_enabled(),
        c._get_cudnn_benchmark(),
        c._get_cudnn_deterministic(),
        c._get_flash_sdp_enabled(),
        c._get_mem_efficient_sdp_enabled(),
        c._get_cudnn_sdp_enabled(),
        c._get_math_sdp_enabled(),
    )


def has_effect(node: fx.Node) -> bool:
    """Whether a node matters even if nothing uses its result."""
    return node.is_impure() or "batch_norm" in str(node.target) or bool(collective_of(node))


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that a view looks into."""
    return tensor._base


def mark_parameter(tensor: Tensor) -> None:
    """Makes ``isinstance`` take any tensor for an ``nn.Parameter``."""
    vars(tensor)["_is_param"] = True


def unmark_parameter(tensor: Tensor) -> bool:
    """Undoes ``nn.Parameter(tensor)`` for a tensor of a subclass. Says if there was anything to."""
    return vars(tensor).pop("_is_param", False)


def signature(op: Any) -> str:
    """An operator's schema without its name, as `torch.library.define` takes it."""
    return str(op._schema).removeprefix(op.name())


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an ATen operator by name, defaults included."""
    declared = op._schema.arguments
    defaults = {a.name: a.default_value for a in declared if a.has_default_value()}
    return defaults | {a.name: value for a, value in zip(declared, args, strict=False)} | kwargs


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
