"""Tracing and compiling.

The compiler's modules take seconds to import, so functions import them when they are called.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx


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
