"""Some of a graph's nodes, as a graph of their own that does not show where it came from."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._jit.nodes import TensorMeta

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Region:
    """``module`` takes tensors of these ``metas``, and then the dynamic sizes, ``symbols``."""

    module: fx.GraphModule
    metas: tuple[TensorMeta, ...]
    symbols: tuple[Any, ...]
    constants: tuple[Hashable, ...] = ()

    @property
    def key(self) -> Hashable:
        """Equal for regions that one compiled function can serve."""
        return self.module.code, self.metas, self.symbols, self.constants

    def copy(self) -> Region:
        """Compiling uses a region up."""
        module = fx.GraphModule(self.module, copy.deepcopy(self.module.graph))
        return dataclasses.replace(self, module=module)


class Copier:
    """Builds a graph from nodes of another. Any value that they lack becomes an input.

    Views, constants and sizes are made again where they are used. So the inputs never share
    memory, and a write to one is seen by all that read it later.

    Attributes:
        inputs: The nodes that the new graph takes, before its sizes.
        copies: The new graph's node for each of the old one's.
    """

    def __init__(self, source: fx.GraphModule, inputs: Iterable[fx.Node] = ()) -> None:
        self.graph = fx.Graph()
        self.inputs: list[fx.Node] = []
        self.copies: dict[fx.Node, fx.Node] = {}
        self._source = source
        self._attributes: dict[str, Any] = {}
        self._constants: list[Hashable] = []
        self._symbols: dict[Any, fx.Proxy] = {}
        self._sizes: dict[Any, Any] = {}
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        # Marks that keep the tensors before the sizes, and both before the work.
        self._tensors_end, self._sizes_end = (self.graph.placeholder("end") for _ in range(2))
        for node in inputs:
            self.add_input(node)

    def add_input(self, node: fx.Node) -> fx.Node:
        with self.graph.inserting_before(self._tensors_end):
            copy = self.copies[node] = self.graph.placeholder(f"input_{len(self.inputs)}")
        copy.meta["val"] = nodes.value(node)
        self.inputs.append(node)
        return copy

    def symbol(self, symbol: Any) -> fx.Proxy:
        if symbol not in self._symbols:
            with self.graph.inserting_before(self._sizes_end):
                node = self.graph.placeholder(f"size_{len(self._symbols)}")
            self._symbols[symbol] = fx.Proxy(node, self._tracer)
        return self._symbols[symbol]

    def size(self, formula: Any) -> Any:
        if formula not in self._sizes:
            symbols = {symbol: self.symbol(symbol) for symbol in _symbols_in([formula])}
            found = _torch.evaluate(formula, symbols)
            self._sizes[formula] = found.node if isinstance(found, fx.Proxy) else found
        return self._sizes[formula]

    def take(self, node: fx.Node) -> Any:
        """The new graph's value for a node."""
        if node in self.copies:
            return self.copies[node]
        if nodes.is_size(node):
            return self.size(_torch.formula(nodes.value(node)))
        if node.op == "get_attr":
            name = f"constant_{len(self._attributes)}"
            self._attributes[name] = operator.attrgetter(node.target)(self._source)  # type: ignore[arg-type]
            self._constants.append(nodes.fingerprint(self._source, node))
            return self.copies.setdefault(node, self.graph.get_attr(name))
        if nodes.is_view(node):
            return self._copy(node)
        return self.add_input(node)

    def _copy(self, node: Any) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.take)
        copy = self.copies[node] = self.graph.call_function(node.target, args, kwargs)
        copy.meta["val"] = nodes.value(node)
        return copy

    def add(self, node: fx.Node) -> list[fx.Node]:
        """Copies an operator. Returns the nodes of its results."""
        self._copy(node)
        items = [user for user in node.users if user.target is operator.getitem]
        if not items:
            return [node]
        return [result for item in items for result in self.add(item)]

    def laid_out(self, node: fx.Node) -> fx.Node:
        """A node's value with the strides that it was traced with. Inductor might choose others."""
        (meta,) = nodes.metas(node)
        if len(meta.shape) < 2:
            return self.take(node)
        geometry = [list(map(self.size, sizes)) for sizes in (meta.shape, meta.stride)]
        place: dict[str, Any] = {"dtype": meta.dtype, "device": meta.device}
        empty = self.graph.call_function(aten.empty_strided.default, tuple(geometry), place)
        return self.graph.call_function(aten.copy_.default, (empty, self.take(node)))

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> fx.Node:
        """Calls a function with a list that it may empty, and so free each value early."""
        listed = self.graph.call_function(_listed, tuple(arguments))
        return self.graph.call_function(function, (listed,))

    def finish(self, results: Sequence[Any], metas: Sequence[TensorMeta] | None = None) -> Region:
        if metas is None:
            metas = list(map(nodes.meta, self.inputs))
        for symbol in _symbols_in(x for meta in metas for x in (*meta.shape, *meta.stride)):
            self.symbol(symbol)
        self.graph.erase_node(self._tensors_end)
        self.graph.erase_node(self._sizes_end)
        self.graph.output(list(results))
        module = fx.GraphModule(self._attributes, self.graph)
        return Region(module, tuple(metas), tuple(self._symbols), tuple(self._constants))


def _listed(*values: Any) -> list[Any]:
    return list(values)


def _symbols_in(formulas: Iterable[Any]) -> list[Any]:
    symbols = {symbol for formula in formulas for symbol in getattr(formula, "free_symbols", ())}
    return sorted(symbols, key=str)


def whole(module: fx.GraphModule, symbols: Iterable[Any]) -> Region:
    """All of a graph as one region."""
    copier = Copier(module, module.graph.find_nodes(op="placeholder"))
    for symbol in symbols:
        copier.symbol(symbol)
    for node in module.graph.nodes:
        if node.op == "call_function" and node not in copier.copies and not nodes.is_size(node):
            copier.add(node)
    return copier.finish(fx.map_arg(module.graph.output_node().args[0], copier.take))  # type: ignore[arg-type]


def uncompiled_part(trace: Trace, results: Sequence[fx.Node]) -> fx.GraphModule:
    """Some values of a graph, as a function of the same inputs. No write may reach them."""
    needed = set(results)
    for node in reversed(trace.graph.nodes):
        if node in needed and not nodes.is_size(node):
            needed.update(node.all_input_nodes)
    copier = Copier(trace.module, trace.inputs)
    for symbol in trace.sizes:
        copier.symbol(symbol)
    for node in filter(nodes.is_work, sorted(needed)):
        copier.add(node)
    return copier.finish(list(map(copier.take, results))).module
