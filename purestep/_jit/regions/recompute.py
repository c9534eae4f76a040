"""Having the backward pass compute again what torch's partitioner would not have it keep."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._tracing.context import Section
from purestep._tracing.keyed_random import draws_numbers
from purestep._values import tree

aten = torch.ops.aten


def recompute(trace: Trace, blocks: Sequence[Sequence[fx.Node]], budget: float) -> None:
    """Each block of the forward pass is decided alone, so that equal blocks stay equal.

    A lean trace drops whatever one pass over a kept result can make again, even if a product
    then needs that stored, as it does a GELU's output.

    Writes: a value that is written to is kept, and so is one whose inputs are overwritten.
    """
    order = {node: at for at, node in enumerate(trace.graph.nodes)}
    # The update overwrites the parameters, but only when nothing is left to recompute.
    backward = [at for node, at in order.items() if nodes.section(node) is Section.BACKWARD]
    until_then = list(order)[: max(backward, default=0) + 1]
    last_write = {base: order[node] for node in until_then for base in nodes.writes(node)}

    def can_run_again(node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node not in last_write and can_run_again(node.args[0])  # type: ignore[arg-type]
        return (
            nodes.is_aten(node)
            and node not in last_write
            and not _torch.has_effect(node)
            and not _draws_numbers(node)
            and (not trace.is_lean or _is_cheap(node))
            and all(last_write.get(source, -1) < order[node] for source in nodes.reads(node))
        )

    @functools.cache
    def examples(meta: nodes.TensorMeta) -> Tensor:
        with trace.fake_mode.inferring():
            return meta.example(trace.sizes)

    values: dict[fx.Node, list[fx.Node]] = {}
    for node in order:
        values.setdefault(nodes.maker(node), []).append(node)
    # What a later block recomputes may read an earlier one's values.
    for block in reversed(blocks):
        own = sorted((node for maker in block for node in values[maker]), key=order.__getitem__)
        inside = set(own)
        kept = {node for node in own if not nodes.is_view(node) and not can_run_again(node)}
        leaving = {nodes.base(n) for n in own if any(map(_is_elsewhere, n.users.keys() - inside))}
        # A mask is a byte for each element, and dropout's takes a hash to make.
        masks = {node for node in own if budget == 1 and _is_mask(node)}
        kept |= leaving | masks
        readers = _backward_readers(own, leaving)
        if readers:
            saved = _worth_saving(trace, own, readers, kept, budget, examples)
            kept |= {node for node in saved if not _is_cast_input(nodes.base(node))}
            _copy_into_backward(trace.graph, inside - kept, readers)
    trace.graph.eliminate_dead_code(_torch.has_effect)


def _draws_numbers(node: Any) -> bool:
    return nodes.has_tag(node, torch.Tag.nondeterministic_seeded) and draws_numbers(
        node.target, _torch.named_arguments(node.target, node.args, dict(node.kwargs))
    )


def _is_cheap(node: fx.Node) -> bool:
    """Reading a collective's result is not: it would keep a whole bucket of weights."""
    return nodes.is_generated(node) and not any(map(_torch.is_wait, nodes.reads(node)))


def _is_cast_input(node: Any) -> bool:
    """Kept, such casts would be a second model: in 16 bits, or no longer quantized."""
    return node.target is aten._to_copy.default and nodes.base(node.args[0]).op == "placeholder"


def _is_mask(node: fx.Node) -> bool:
    return not nodes.is_view(node) and getattr(nodes.value(node), "dtype", None) is torch.bool


def _is_elsewhere(user: fx.Node) -> bool:
    """Whether a user needs a value to be stored in any case."""
    return not nodes.is_size(user) and nodes.section(user) is not Section.BACKWARD


def _backward_readers(own: Sequence[fx.Node], leaving: set[fx.Node]) -> list[fx.Node]:
    """The backward pass's nodes that read a block's values, and the views on their way."""
    inside = set(own)
    found = set()
    waiting = [node for node in own if nodes.base(node) not in leaving]
    while waiting:
        for user in waiting.pop().users:
            if user not in inside and user not in found and not nodes.is_size(user):
                found.add(user)
                if nodes.is_view(user):
                    waiting.append(user)
    return sorted(found)


def _worth_saving(
    trace: Trace,
    own: list[fx.Node],
    readers: list[fx.Node],
    kept: set[fx.Node],
    budget: float,
    examples: Callable[[nodes.TensorMeta], Tensor],
) -> set[fx.Node]:
    """Shows the partitioner one block and its readers, at the typical sizes.

    At the call's own sizes its choice, and so the last bits, would depend on which call came first.
    """
    joint = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    primals: list[fx.Node] = []
    present = {*own, *readers}

    def typical(node: fx.Node) -> Any:
        return tree.map_tensors(lambda x: examples(nodes.TensorMeta.of(x)), nodes.value(node))

    # The partitioner tells the two passes' inputs apart by their names.
    for kind, users in (("primals", own), ("tangents", readers)):
        for source in (source for user in users for source in user.all_input_nodes):
            if nodes.is_size(source):
                copies[source] = _torch.evaluate(_torch.formula(nodes.value(source)), trace.sizes)
            elif source not in present and source not in copies:
                copies[source] = joint.placeholder(f"{kind}_{len(copies)}")
                copies[source].meta["val"] = typical(source)
                if kind == "primals":
                    primals.append(source)
    for notes, part in (({}, own), (_torch.IN_BACKWARD, readers)):
        for node in part:
            copies[node] = joint.node_copy(node, copies.__getitem__)
            copies[node].meta = {"val": typical(node), **notes}
            if node in kept:
                copies[node].meta |= _torch.NEVER_RECOMPUTED
    joint.output([copies[node] for node in (*own, *readers)])

    lasting = [at for at, node in enumerate(primals) if nodes.base(node).op == "placeholder"]
    module = fx.GraphModule({}, joint)
    with trace.fake_mode.inferring():
        saved = set(_torch.worth_saving(module, len(own), lasting, budget, trace.is_lean))
    return {nodes.base(node) for node in own if copies[node] in saved}


def _copy_into_backward(graph: fx.Graph, dropped: set[fx.Node], readers: list[fx.Node]) -> None:
    """Each dropped value is made again just before its first reader."""
    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        return copies.get(node, node)

    for reader in readers:
        needed: set[fx.Node] = set()
        waiting = [reader]
        while waiting:
            sources = dropped.intersection(waiting.pop().all_input_nodes) - needed - copies.keys()
            needed |= sources
            waiting += sources
        with graph.inserting_before(reader):
            for node in sorted(needed):
                copies[node] = graph.node_copy(node, copy)
                copies[node].meta["section"] = Section.BACKWARD
        reader.args, reader.kwargs = fx.map_arg((reader.args, reader.kwargs), copy)
