"""The plan of a graph's regions, and the function that calls them in turn."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from purestep import _torch
from purestep._jit import costs, nodes
from purestep._jit.capture.trace import Trace
from purestep._jit.compiler import Compiler, Run, Wrap
from purestep._jit.regions import prepare, repeats, update
from purestep._jit.regions.chains import Kernel
from purestep._jit.regions.recompute import recompute
from purestep._jit.regions.region import Copier
from purestep._jit.regions.update import Kind, Part
from purestep._tracing.context import Section

Nodes = Sequence[fx.Node]
# Folding makes x of x + zeros, and a region cannot see that a later one overwrites x.
_NO_SHARED_MEMORY = {"joint_graph_constant_folding": False}
_TURNS = (torch.ops.aten.t.default, torch.ops.aten.view.default)


class NothingWritten(Exception):
    """Carries, as its cause, an error that came before any input was written to."""


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How a device wants its regions.

    Attributes:
        for_update: Inductor's settings for the regions of the update.
        width: The tensors that one call of the update's kernel takes.
        lanes: See `Chain.lanes`.
        fewest_compiled: A region with fewer operators, which has little to fuse, runs as it is.
    """

    for_update: dict[str, Any] = dataclasses.field(default_factory=dict)
    width: int = 1
    lanes: int = 1
    fewest_compiled: int = 1


def in_regions(trace: Trace, compiler: Compiler, tuning: Tuning, wrap: Wrap = lambda x: x) -> Run:
    """The graph, compiled region by region. Each region's code goes through ``wrap``."""
    count = len(trace.inputs)
    _drop_garbage(trace)
    salts, parts = planned(trace, compiler.memory_budget, tuning.lanes)
    _drop_garbage(trace)
    driver = _Driver(trace, compiler, tuning, wrap)
    for part in parts:
        pieces = _by_section(part) if compiler.keeps_sections_apart else [part]
        for piece in pieces:
            driver.add(piece)
    forward = driver.finish()
    return lambda inputs: forward(*inputs[:count], *salts, *inputs[count:])


def _by_section(part: Part) -> list[Part]:
    if part.kind is not Kind.FUSED:
        return [part]
    return [Part(part.kind, list(some)) for _, some in itertools.groupby(part.units, nodes.section)]


def _drop_garbage(trace: Trace) -> None:
    """Python seldom gives memory back, so each stage should reuse that of the one before."""
    if trace.is_lean:
        gc.collect()


def planned(trace: Trace, budget: float | None, lanes: int) -> tuple[list[Any], list[Part]]:
    """Rewrites the graph for regions. Gives the inputs that it has gained, and the parts."""
    salts = prepare.lift_salts(trace)
    prepare.copy_inputs_where_used(trace)
    prepare.widen_gradients_in_the_update(trace)
    return salts, _plan(trace, budget, lanes)


def _plan(trace: Trace, budget: float | None, lanes: int) -> list[Part]:
    """The parts in turn. Where one section meets the next, their outer blocks are one region."""
    # Where the two passes meet, one region spares storing the last layer's results.
    joins_passes = budget is None and not (trace.is_lean or trace.recording.recomputes)
    apart: list[list[fx.Node]] = []
    for section, span in _spans(trace):
        if section is Section.FORWARD:
            blocks = _blocks(trace, span)
            apart += blocks[:-1] if joins_passes else blocks
    recompute(trace, apart, 1.0 if budget is None else budget)

    plan: list[Part] = []
    unfinished: list[fx.Node] = []  # the block that the next section may add to
    for section, span in _spans(trace):  # anew, as recomputing has added and dropped nodes
        if section is Section.UPDATE:
            plan.append(Part(Kind.FUSED, unfinished))
            for _, stretch in _between_collectives(trace, span):
                plan += update.parts(trace, stretch, lanes)
            unfinished = []
            continue
        if section is Section.FORWARD:
            blocks = _same_blocks(span, apart)
        else:
            blocks = _blocks(trace, span)
        *finished, unfinished = [unfinished + blocks[0], *blocks[1:]]
        plan += [Part(Kind.FUSED, block) for block in finished]
    plan.append(Part(Kind.FUSED, unfinished))
    return [piece for part in plan if part.units for piece in _with_collectives_apart(trace, part)]


def _between_collectives(trace: Trace, span: Nodes) -> list[tuple[bool, list[fx.Node]]]:
    """Stretches of operators in turn, each with whether they are collectives that must stay put."""
    stays = itertools.groupby(span, lambda x: trace.is_scheduled and bool(_torch.collective_of(x)))
    return [(are_collectives, list(stretch)) for are_collectives, stretch in stays]


def _with_collectives_apart(trace: Trace, part: Part) -> list[Part]:
    if part.kind is not Kind.FUSED:
        return [part]
    stretches = _between_collectives(trace, part.units)
    return [Part(Kind.COLLECTIVE if stays else Kind.FUSED, units) for stays, units in stretches]


def _same_blocks(span: list[fx.Node], apart: list[list[fx.Node]]) -> list[list[fx.Node]]:
    """What is left of a forward span, cut as before. Nothing may join a block that is apart."""
    numbers = {node: number for number, block in enumerate(apart) for node in block}
    blocks = [list(block) for _, block in itertools.groupby(span, numbers.get)]
    return [*blocks, []] if span[-1] in numbers else blocks


def _spans(trace: Trace) -> list[tuple[Section, list[fx.Node]]]:
    spans = itertools.groupby(nodes.work(trace.graph), nodes.section)
    return [(section, list(span)) for section, span in spans]


def _blocks(trace: Trace, span: list[fx.Node]) -> list[list[fx.Node]]:
    """The first and the last are what lies outside the repeats, and may be empty."""
    places = [0, *repeats.cuts(trace, span), len(span)]
    return [span[start:end] for start, end in itertools.pairwise(places)]


class _Driver:
    """Writes the function that calls the parts. It drops each value after its last use."""

    def __init__(self, trace: Trace, compiler: Compiler, tuning: Tuning, wrap: Wrap) -> None:
        self._trace = trace
        self._compiler = compiler
        self._tuning = tuning
        self._wrap = wrap
        self._copier = Copier(trace.module, trace.inputs)
        self._has_written = False
        self._label = ""
        for symbol in trace.sizes:
            self._copier.symbol(symbol)

    def add(self, part: Part) -> None:
        self._label = costs.label_of(part.operators)
        self._has_written |= any(map(nodes.writes_input, part.operators))
        adders: dict[Kind, Callable[[Any], None]] = {
            Kind.FUSED: self._add_region,
            Kind.CHAINS: self._add_chains,
            Kind.BLOCKS: self._add_blocks,
            Kind.NORMS: self._add_norms,
            Kind.JOIN: self._add_join,
            Kind.COLLECTIVE: self._add_collectives,
        }
        adders[part.kind](part.units)

    def _copied(self, operators: Nodes, inputs: Nodes = ()) -> tuple[Copier, list[fx.Node]]:
        """Some operators in a graph of their own, and those of their results that others read."""
        copier = Copier(self._trace.module, inputs)
        own = set(operators)
        made = [result for node in operators for result in copier.add(node)]
        return copier, [n for n in made if nodes.tensors(n) and _is_read_outside(n, own)]

    def _add_collectives(self, operators: Nodes) -> None:
        copier, outputs = self._copied(operators)
        region = copier.finish(list(map(copier.take, outputs)))
        run = _torch.emptying_its_inputs(region.module)
        self._call(run, copier.inputs, outputs, region.symbols)

    def _add_region(self, operators: Nodes) -> None:
        copier, outputs = self._copied(operators)
        region = copier.finish(self._results(copier, outputs))
        is_update = nodes.section(operators[0]) is Section.UPDATE
        settings = self._tuning.for_update if is_update else {}
        if len(operators) < self._tuning.fewest_compiled:
            run = _torch.emptying_its_inputs(region.module)
        else:
            run = self._compiler.compiled(region, self._trace, settings | _NO_SHARED_MEMORY)
        self._call(self._wrap(run), copier.inputs, outputs, region.symbols)

    def _results(self, copier: Copier, outputs: Nodes) -> list[fx.Node]:
        if self._compiler.backend == "inductor":
            return list(map(copier.laid_out, outputs))
        return list(map(copier.take, outputs))

    def _add_chains(self, chains: Sequence[Any]) -> None:
        kernel = Kernel(chains, self._tuning.width)
        # Its caller sees to the sizes.
        settings = self._tuning.for_update | _NO_SHARED_MEMORY | {"size_asserts": False}
        run = self._compiler.for_any_length(kernel.region, kernel.typical_sizes, settings)
        self._call(kernel.caller(self._wrap(run)), kernel.inputs, kernel.outputs)

    def _add_blocks(self, parameters: Sequence[update.Blocks]) -> None:
        settings = self._tuning.for_update | _NO_SHARED_MEMORY
        for blocks in parameters:
            # Each has its own item of a vector of factors. As inputs, those do not show which.
            sources = dict.fromkeys(x for node in blocks.members for x in node.all_input_nodes)
            items = [x for x in sources if nodes.is_scalar(x) and nodes.is_view(x)]
            copier, outputs = self._copied(blocks.members, items)
            metas = [nodes.meta(node) for node in copier.inputs]
            metas[: len(items)] = [meta._replace(offset=1) for meta in metas[: len(items)]]
            region = copier.finish(self._results(copier, outputs), metas)
            run = self._compiler.compiled(region, self._trace, settings)
            self._call(self._wrap(run), copier.inputs, outputs, region.symbols)

    def _add_norms(self, norms: Nodes) -> None:
        dtype = nodes.value(norms[0]).dtype
        by_dtype: dict[torch.dtype, list[fx.Node]] = {}
        for norm in norms:
            by_dtype.setdefault(nodes.value(norm.args[0]).dtype, []).append(norm)
        for some in by_dtype.values():
            tensors = [norm.all_input_nodes[0] for norm in some]
            self._call(lambda values: _torch.norm_of_each(values, 2, dtype=dtype), tensors, some)

    def _add_join(self, joins: Sequence[Any]) -> None:
        (node,) = joins
        join = node.target
        others = node.args[1:]
        named = dict(node.kwargs)
        self._call(lambda values: [join(values, *others, **named)], node.args[0], joins)

    def _call(self, run: Run, inputs: Nodes, outputs: Nodes, symbols: Sequence[Any] = ()) -> None:
        copier = self._copier
        arguments = [*(copier.take(_plainest(node)) for node in inputs), *map(copier.size, symbols)]
        results = copier.call(
            _as_region(costs.labelled(self._label, run), self._has_written), arguments
        )
        for at, node in enumerate(outputs):
            copier.copies[node] = copier.graph.call_function(operator.getitem, (results, at))

    def finish(self) -> Callable[..., Sequence[Any]]:
        results: Any = fx.map_arg(self._trace.graph.output_node().args[0], self._copier.take)
        stray = self._copier.inputs[len(self._trace.inputs) :]
        if stray:
            raise LookupError(f"no region gives {stray[0]}")
        return self._copier.finish(results).module.forward


def _plainest(node: fx.Node) -> fx.Node:
    """The tensor itself in the place of a view that changes nothing, such as a gradient's x.T.T"""
    base = nodes.base(node)
    if nodes.metas(base) == nodes.metas(node) and _only_turns(node):
        return base
    return node


def _only_turns(node: Any) -> bool:
    return not nodes.is_view(node) or (node.target in _TURNS and _only_turns(node.args[0]))


def _is_read_outside(node: fx.Node, own: set[fx.Node]) -> bool:
    return any(
        _is_read_outside(user, own) if nodes.is_view(user) else user not in own
        for user in node.users
        if not nodes.is_size(user)
    )


def _as_region(run: Run, has_written: bool) -> Run:
    """A plain function, which fx can name in its code, that marks a failure before any write."""

    def region(values: list[Any]) -> Sequence[Any]:
        try:
            return run(values)
        except BaseException as error:
            if has_written:
                raise
            raise NothingWritten from error

    return region
