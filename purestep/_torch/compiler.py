"""Tracing and compiling.

The compiler's modules take seconds to import, so functions import them when they are called.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from purestep._torch.sizes import remember_arithmetic_on_sizes, shape_environment
from purestep._torch.swapping import traced_as

GROUPED_MM = torch.ops.aten._grouped_mm.default
READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # what `if` and .item() come to
TENSOR_CHECK = torch._check_tensor_all_with.__code__  # raises unless a tensor is all true


@functools.cache
def prepare_inductor() -> Callable[[], object]:
    """Has Inductor try out the C++ compiler while the caller traces. Returns a wait for that."""
    import torch._inductor.compile_fx  # noqa: F401  # here, as two threads importing can deadlock
    from torch._inductor import config
    from torch._inductor import cpu_vec_isa as isa
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    has_chosen = threading.Event()

    def choose_instructions() -> None:
        # Inductor would test each of the processor's sets, for seconds each. They nest, so a
        # compiler that can do the widest can do all.
        flags = set(isa.x86_isa_checker())
        sets = (one for one in isa.supported_vec_isa_list if flags.issuperset(str(one).split()))
        with config.patch({"cpp.vec_isa_ok": True} if next(sets, None) else {}):
            isa.pick_vec_isa()

    def prepare() -> None:
        with contextlib.suppress(Exception):  # compiling meets the same error, and reports it
            try:
                choose_instructions()
            finally:
                has_chosen.set()
            # This precompiles the kernels' header, while the caller lowers its first graph.
            CppPythonBindingsCodeCache.load_pybinding_async(
                ["float*"], _EMPTY_KERNEL, submit_fn=lambda build: None
            )

    threading.Thread(target=prepare).start()
    return has_chosen.wait


_EMPTY_KERNEL = """#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* nothing) {}"""


class FakeMode:
    """Makes tensors that have no data, and sizes that are symbols."""

    def __init__(self, guard_addresses: bool = False) -> None:
        """``guard_addresses`` makes asking for one raise, before a kernel is launched on none."""
        from torch._subclasses.fake_tensor import FakeTensorMode

        self._shapes = shape_environment()()
        self.mode = FakeTensorMode(
            shape_env=self._shapes, allow_non_fake_inputs=True, static_shapes=True
        )
        self.mode._allow_unsafe_data_ptr_access = not guard_addresses
        self.symbols: list[Any] = []
        self.numbers: set[Any] = set()

    def symbol(self, size: int) -> Any:
        from torch._dynamo.source import LocalSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = LocalSource(f"size{len(self.symbols)}")
        expression = self._shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        # Makes the size part of Inductor's cache key, as kernels are tuned to it.
        self._shapes.var_to_hint_override[expression] = size
        self.symbols.append(self._shapes.create_symintnode(expression, hint=size, source=source))
        return self.symbols[-1]

    def number(self, value: float) -> Any:
        """A symbol for an int or a float of any size and sign."""
        from torch._dynamo.source import LocalSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = LocalSource(f"number{len(self.symbols)}")
        shapes = self._shapes
        expression = shapes.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        if type(value) is int:
            make = shapes.create_symintnode
        else:
            make = shapes.create_symfloatnode
        self.symbols.append(make(expression, hint=value, source=source))
        self.numbers.add(expression)
        return self.symbols[-1]

    def formulas(self) -> list[Any]:
        """Each symbol as a SymPy expression of those that have stayed free."""
        return [symbol.node.expr for symbol in self.symbols]

    def assumed(self) -> str | None:
        """All that has been assumed of the symbols so far, as code."""
        if not self.symbols:
            return None
        return self._shapes.produce_guards_expression(self.symbols)

    def assumptions(self, without: Collection[int] = ()) -> Callable[[Sequence[Any]], bool]:
        """A test of whether values meet all that has been assumed of the symbols so far.

        It leaves out the symbols at the places ``without``, and whatever involves them.
        """
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        left_out = {self.symbols[at].node._expr for at in without}
        symbols = [x for at, x in enumerate(self.symbols) if at not in without]
        guards = [g for g in self._shapes.guards if left_out.isdisjoint(g.expr.free_symbols)]
        text = symbols and self._shapes.produce_guards_expression(symbols, guards=guards)
        if not text:
            return lambda values: True
        code = compile(text, "<guards>", "eval")
        names = [f"t{at}" for at in range(len(symbols))]

        def holds(values: Sequence[Any]) -> bool:
            try:
                return bool(eval(code, SYMPY_INTERP, {"L": dict(zip(names, values, strict=True))}))
            except (ArithmeticError, ValueError):  # such as a number that is zero, as a divisor
                return False

        return holds

    def trace(self, function: Callable[..., Any], inputs: Sequence[Any]) -> fx.GraphModule:
        from torch.fx._lazy_graph_module import _use_lazy_graph_module
        from torch.fx.experimental.proxy_tensor import make_fx

        def traced(*values: Any) -> Any:
            remember_arithmetic_on_sizes()
            return function(*values)

        with (
            # Dynamo would give up for good on any function that it met under a trace's modes.
            torch.compiler.set_stance("force_eager"),
            torch._dynamo.config.patch(error_on_nested_fx_trace=False),
            self.mode,
            _use_lazy_graph_module(True),  # writes its code once, after the passes
        ):
            mode = "symbolic" if self.symbols else "fake"
            return make_fx(traced, tracing_mode=mode)(*inputs)  # type: ignore[arg-type]

    def assuming_nothing(self) -> contextlib.AbstractContextManager[object]:
        """A context in which to compare dynamic sizes adds no guard."""
        return self._shapes.suppress_guards()

    @contextlib.contextmanager
    def inferring(self) -> Iterator[None]:
        """A context in which operators only work out their results' types."""
        from torch._dispatch.python import enable_python_dispatcher

        with self.mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
            yield

    def compile(
        self, graph: fx.GraphModule, inputs: Sequence[Any], backend: Any, options: dict[str, Any]
    ) -> Callable[..., Any]:
        """Hand a graph to a ``torch.compile`` backend, with no Dynamo guards in front of it."""
        context = torch._guards.TracingContext(self.mode)
        with torch._guards.tracing(context), torch.no_grad():
            if backend == "inductor":
                from torch._inductor.compile_fx import compile_fx

                with warnings.catch_warnings():  # a remark on a choice of its own
                    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
                    return compile_fx(graph, list(inputs), config_patches=options)  # type: ignore[return-value]
            from torch._dynamo.backends.registry import lookup_backend

            return lookup_backend(backend)(graph, list(inputs))


@functools.cache
def xorshift() -> Any:
    """An operator for ``bits ^ (bits >> places)`` on int64, which Inductor fuses like its own."""
    from torch._inductor.lowering import make_pointwise, register_lowering
    from torch._inductor.virtualized import ops

    def run(bits: Tensor, places: int) -> Tensor:
        return bits ^ (bits >> places)

    def lower(bits: Any, places: int) -> Any:
        def formula(own: Any) -> Any:
            shifted = ops.bitwise_right_shift(own, ops.constant(places, torch.int64))
            return ops.bitwise_xor(own, shifted)

        return make_pointwise(formula)(bits)

    name = "purestep::xorshift"
    tags = torch.Tag.pointwise, torch.Tag.flexible_layout
    torch.library.define(name, "(Tensor bits, int places) -> Tensor", tags=tags)
    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, run)
    operator = torch.ops.purestep.xorshift.default
    register_lowering(operator, type_promotion_kind=None)(lower)
    return operator


# In the code that Inductor writes:
ALLOCATE = "empty_strided_cpu"
VIEW = "reinterpret_tensor"


def inductor_code(compiled: Callable[..., Any], graph: fx.GraphModule, outputs: int) -> Any:
    """The code that Inductor wrote for a graph, which takes a list of inputs and empties it.

    None if AOTAutograd's wrappers around it have work to do, which shows as further outputs.
    """
    from torch._inductor.output_code import CompiledFxGraph

    found = []
    seen = set()
    waiting = [compiled]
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
    if len(found) != 1 or len(found[0].output_strides or ()) != outputs:
        return None
    code: Any = found[0].current_callable
    # AOTAutograd makes inputs of a graph's literals, such as torch.tensor([1.0]), before the rest.
    literals = [tensor for _, tensor in graph.named_buffers(remove_duplicate=False)]

    def with_literals(inputs: list[Any]) -> Any:
        inputs[:0] = literals
        return code(inputs)

    if literals:
        return with_literals
    return code


def emptying_its_inputs(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """A graph as a function of a list, which drops each input after its last use."""
    from torch.fx.graph import _BoxedCodeGen

    module.graph.set_codegen(_BoxedCodeGen())
    module.recompile()
    return module.forward


def worth_saving(
    joint: fx.GraphModule, outputs: int, lasting: list[int], budget: float, lean: bool
) -> list[fx.Node]:
    """The values that torch's partitioner would keep for the backward pass.

    ``joint`` is in AOTAutograd's form: its inputs are named primals and tangents, and the first
    ``outputs`` of its results are the forward pass's. The primals at ``lasting`` cost nothing.
    With ``lean``, they are the fewest bytes that spare repeating a product or a reduction.
    """
    from torch._functorch import partitioners

    kinds = partitioners.classify_nodes(joint, lasting, outputs)
    node: Any
    for node in reversed(joint.graph.nodes):
        nearest = min((user.dist_from_bw + 1 for user in node.users), default=10**9)
        is_forward = node.op == "output" or kinds.is_required_fw(node)
        node.dist_from_bw = min(nearest, 10**9) if is_forward else 0
    if not lean:
        return partitioners.choose_saved_values_set(joint.graph, kinds, budget)
    bans = partitioners.MinCutOptions(
        ban_if_used_far_apart=True,  # or a residual stream would be made again all at once
        ban_if_long_fusible_chains=True,
        ban_if_materialized_backward=False,
        ban_if_not_in_allowlist=False,
        ban_if_reduction=True,
    )
    return partitioners.solve_min_cut(joint.graph, kinds, bans)[0]


IN_BACKWARD = {"partitioner_tag": "must_be_in_backward"}  # a node's notes for the partitioner
NEVER_RECOMPUTED = {"recompute": CheckpointPolicy.MUST_SAVE}


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(traced_as(tensor), FakeTensor)


def last_traced_node() -> fx.Node:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    return next(iter(reversed(mode.tracer.graph.nodes)))


def traced_node(tensor: Tensor) -> fx.Node | None:
    """The node that computes ``tensor`` in the graph being traced."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode: Any = get_proxy_mode()
    slot = get_proxy_slot(traced_as(tensor), mode.tracer, None)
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


def higher_order_name(function: object) -> str | None:
    """Of an operator that takes functions, such as ``torch.cond``'s."""
    if not isinstance(function, torch._ops.HigherOrderOperator):
        return None
    return function.name()


def without_recording() -> contextlib.AbstractContextManager[object]:
    """Inside a trace, a context whose operators do not go into the graph."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def indexing_as_in_flex_attention() -> contextlib.AbstractContextManager[object]:
    """A context in which ``x[i]`` does not read the value of a scalar tensor ``i``."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()
