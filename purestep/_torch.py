"""Every use of torch's private API. A new torch release can break this file and no other.

The compiler's modules take seconds to import, so functions import them when they are called.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C import _functorch
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DispatchMode = TorchDispatchMode
without_modes = _disable_current_modes
never_dynamo = torch._disable_dynamo
under_func_transform = torch._C._are_functorch_transforms_active
any_autocast_enabled = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
set_grad_enabled = torch._C._set_grad_enabled
without_autocast = torch._C._DisableAutocast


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
        (static, absent), kept = context, iter(values)
        return unflatten(static, [None if gap else next(kept) for gap in absent])

    _pytree.register_pytree_node(cls, children, rebuild, flatten_with_keys_fn=keyed_children)


def is_observed() -> bool:
    """Whether a tracer, a dispatch mode or a ``torch.func`` transform sees each operation."""
    return is_dynamo_compiling() or _dispatch_modes() > 0 or under_func_transform()


def under_func_grad() -> bool:
    """Whether ``torch.func.grad``, ``vjp`` or ``jvp`` is differentiating the running code."""
    kinds = (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)
    return any(layer.key() in kinds for layer in _functorch.get_interpreter_stack() or ())


def unwrap_func_tensor(tensor: Tensor) -> Tensor:
    """The plain tensor behind ``torch.func``'s wrappers, with its ``vmap`` axes showing."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that costs nothing until something writes to it."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # memory that torch does not own, such as a NumPy array's
        return tensor.clone()


def is_unwritten_copy(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a call of an ATen operator writes to."""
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
            yield from (item for item in values if isinstance(item, Tensor))


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def has_effect(node: fx.Node) -> bool:
    """Whether a node matters even if nothing uses its result."""
    return node.is_impure() or any(name in str(node.target) for name in ("batch_norm", "c10d"))


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an ATen operator by name, defaults included."""
    declared = op._schema.arguments
    defaults = {a.name: a.default_value for a in declared if a.has_default_value()}
    return defaults | {a.name: value for a, value in zip(declared, args, strict=False)} | kwargs


# Kernels for many tensors at once

add_each: Callable[..., Any] = torch._foreach_add
multiply_each: Callable[..., Any] = torch._foreach_mul
norm_of_each: Callable[..., Any] = torch._foreach_norm


def adam_in_place(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: Sequence[Tensor],
    h: dict[str, float],
) -> None:
    numbers = {name: h[name] for name in ("lr", "beta1", "beta2", "eps")}
    plain = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
    torch._fused_adam_(params, grads, means, squares, [], steps, **numbers, **plain)  # type: ignore[call-overload]


def mkl_threads_setter() -> Callable[[int], int] | None:
    """MKL's function that sets the calling thread's number of threads and returns the old one."""
    return getattr(ctypes.PyDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]


def all_hook_stores(module: nn.Module) -> list[dict[int, Any]]:
    extras = (
        module._forward_hooks_with_kwargs,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks_always_called,
    )
    return [*own_hooks(module), module._backward_pre_hooks, *extras]


@contextlib.contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Validation reads values on the host, and raises on the NaN that a step should skip."""
    base = torch.distributions.Distribution
    before, base._validate_args = base._validate_args, False
    try:
        yield
    finally:
        base._validate_args = before


def version(tensor: Tensor) -> int:
    return tensor._version


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` wrapped, or the module itself."""
    while type(module).__name__ == "OptimizedModule":
        module = module._modules["_orig_mod"]  # type: ignore[assignment]
    return module


COMPILED_CALL = "_compiled_call_impl"  # where Module.compile() keeps its compiled forward
HARMLESS_FLAGS = frozenset({"_output_capturing_hooks_installed"})  # of Hugging Face's models
RECOMPUTED_ATTRIBUTES = frozenset({"_flat_weights", "_flat_weight_refs"})  # of nn.RNNBase


def stop_workers(loader: torch.utils.data.DataLoader[Any]) -> None:
    """End a loader's persistent workers, so that its next epoch starts new ones."""
    iterator: Any = loader._iterator
    loader._iterator = None
    if iterator is not None:
        iterator._shutdown_workers()


# Tracing and compiling


@functools.cache
def prepare_inductor() -> Callable[[], None]:
    """Has Inductor test the C++ compiler while the caller traces. Returns a wait for that."""
    import torch._inductor.compile_fx  # noqa: F401  # here, as two threads importing can deadlock
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    def probe() -> None:
        with contextlib.suppress(Exception):  # compiling meets the same error, and reports it
            pick_vec_isa()

    thread = threading.Thread(target=probe)
    thread.start()
    return thread.join


class FakeWorld:
    """Makes tensors that have no data, and sizes that are symbols."""

    def __init__(self) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._shapes = ShapeEnv()
        self.mode = FakeTensorMode(
            shape_env=self._shapes, allow_non_fake_inputs=True, static_shapes=True
        )
        self.symbols: list[Any] = []

    def symbol(self, size: int) -> Any:
        from torch._dynamo.source import LocalSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = LocalSource(f"size{len(self.symbols)}")
        expression = self._shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        # Makes the size part of Inductor's cache key, as kernels are tuned to it.
        self._shapes.var_to_hint_override[expression] = size
        self.symbols.append(self._shapes.create_symintnode(expression, hint=size, source=source))
        return self.symbols[-1]

    def formulas(self) -> list[Any]:
        """Each symbol as a SymPy expression of those that have stayed free."""
        return [symbol.node.expr for symbol in self.symbols]

    def assumptions(self) -> Callable[[Sequence[int]], bool]:
        """A test of whether sizes meet all that has been assumed of the symbols so far."""
        code = self._shapes.produce_guards_expression(self.symbols) if self.symbols else None
        if not code:
            return lambda sizes: True
        return lambda sizes: bool(self._shapes.evaluate_guards_expression(code, sizes))

    def trace(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
        from torch.fx._lazy_graph_module import _use_lazy_graph_module
        from torch.fx.experimental.proxy_tensor import make_fx

        with self.mode, _use_lazy_graph_module(True):  # writes its code once, after the passes
            mode = "symbolic" if self.symbols else "fake"
            return make_fx(function, tracing_mode=mode)(*inputs)  # type: ignore[arg-type]

    def compile(
        self, graph: fx.GraphModule, inputs: Sequence[Any], backend: Any, options: dict[str, Any]
    ) -> Callable[..., Any]:
        """Hand a graph to a ``torch.compile`` backend, with no Dynamo guards in front of it."""
        context = torch._guards.TracingContext(self.mode)
        with torch._guards.tracing(context), torch.no_grad():
            if backend == "inductor":
                from torch._inductor.compile_fx import compile_fx

                prepare_inductor()()
                return compile_fx(graph, list(inputs), config_patches=options)  # type: ignore[return-value]
            return find_backend(backend)(graph, list(inputs))


ALLOCATE, VIEW = "empty_strided_cpu", "reinterpret_tensor"  # in the code that Inductor writes


def inductor_output(compiled: Callable[..., Any]) -> Any:
    """The object inside AOTAutograd's wrappers whose ``current_callable`` runs Inductor's code.

    None unless there is just one.
    """
    from torch._inductor.output_code import CompiledFxGraph

    found, seen, waiting = [], set(), [compiled]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, CompiledFxGraph):
            found.append(value)
        elif isinstance(value, types.FunctionType):
            cells = gc.get_referents(*value.__closure__ or ())
            waiting += [*cells, *vars(value).values()]
    return found[0] if len(found) == 1 else None


def find_backend(backend: Any) -> Callable[..., Any]:
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend(backend)


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)


def traced_node(tensor: Tensor) -> fx.Node | None:
    """The node that computes ``tensor`` in the graph being traced."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode: Any = get_proxy_mode()
    slot = get_proxy_slot(tensor, mode.tracer, None)
    return None if slot is None else slot.proxy.node


def has_unknown_size(result: Any) -> bool:
    """Whether a traced operator's result has a size that only the data can tell."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(result))


def is_traced_constant(tensor: Tensor) -> bool:
    """Whether the traced code built ``tensor`` from Python numbers alone."""
    return getattr(tensor, "constant", None) is not None


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """Keep fake tensors from logging a traceback for an error that they also raise."""
    from torch._subclasses.fake_tensor import log

    def drop(record: object) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)


# Collectives that return their result, and so can be traced


def _world() -> str:
    import torch.distributed._functional_collectives  # registers their fake kernels

    return torch.distributed.group.WORLD.group_name  # type: ignore[union-attr]


def start_sum(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.all_reduce(tensor, "sum", _world())


def start_gather(tensor: Tensor, size: int) -> Tensor:
    return torch.ops._c10d_functional.all_gather_into_tensor(tensor, size, _world())


def wait(started: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(started)
