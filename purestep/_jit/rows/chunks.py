"""Running a head, its loss and their gradients on a few rows at a time.

The logits then never exist in full. Packed operators treat each row alone and take any number of
rows, so one compiled region serves every chunk.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.arguments import ambient
from purestep._jit.backends.job import Job
from purestep._jit.capture.trace import Trace
from purestep._jit.compiler import Run
from purestep._jit.nodes import TensorMeta
from purestep._jit.regions.region import Copier
from purestep._jit.rows import rules
from purestep._jit.rows.masks import Mask
from purestep._jit.rows.rules import aten
from purestep._tracing.context import Section

FEWEST_CLASSES = 4096
LOGITS_IN_A_CHUNK = 2**24
FEWEST_ROWS = {"cpu": 256, "cuda": 1024}
"""In a full chunk. Each chunk reads the head's weight, and adds to its gradient."""
_MEAN = 1
_SUM = 2
_RANKINGS = (aten.argmax, aten.topk)
_OVER_CLASSES = (aten._log_softmax, aten.logsumexp, *_RANKINGS)
_SUMS = (aten.mm, aten.sum, aten.nll_loss_forward)
_LOOPS: weakref.WeakValueDictionary[str, Loop] = weakref.WeakValueDictionary()


class Loop:
    """Some nodes as one operator.

    Attributes:
        name: By which a graph calls it. Inductor's cache takes it to stand for what the loop does.
    """

    def __init__(self, job: Job, head: Head, inside: list[fx.Node]) -> None:
        copier = Copier(job.trace.module)
        for node in filter(nodes.is_work, inside):
            copier.add(node)
        self.outputs = _outputs(inside)
        region = copier.finish(list(map(copier.laid_out, self.outputs)))
        self.inputs = copier.inputs
        self.symbols = region.symbols
        self._count_at = self.symbols.index(head.count)
        self._is_split = [head.has_rows(node) for node in self.inputs]
        self._are_rows = [head.has_rows(node) for node in self.outputs]
        self._metas: list[TensorMeta] = list(map(nodes.meta, self.outputs))
        self._rows = max(FEWEST_ROWS[job.device.type], LOGITS_IN_A_CHUNK // head.classes)
        identity = region.key, self._rows, job.compiler.backend, ambient(), job.trace.sizes
        self.name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        typical = job.trace.sizes | {head.count: self._rows}
        self._run: Run = job.compiler.for_any_sizes(region, typical, {})

    def empty_results(self, sizes: Sequence[Any]) -> list[Tensor]:
        return [meta.example(dict(zip(self.symbols, sizes, strict=True))) for meta in self._metas]

    def __call__(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        count = sizes[self._count_at]
        chunks = min(-(-count // self._rows), count // 2)  # a kernel takes 2 rows or more
        if chunks == 1:
            return list(self._run([*tensors, *sizes]))
        sizes = list(sizes)
        totals: dict[int, Tensor] = {}
        by_chunk: list[list[Tensor]] = [[] for _ in self._metas]
        for chunk in range(chunks):
            start = count * chunk // chunks
            end = count * (chunk + 1) // chunks
            sizes[self._count_at] = end - start
            pairs = zip(tensors, self._is_split, strict=True)
            given = [tensor[start:end] if is_split else tensor for tensor, is_split in pairs]
            found = list(self._run([*given, *sizes]))
            for at, are_rows in enumerate(self._are_rows):
                if are_rows:
                    by_chunk[at].append(found[at])
                elif at in totals:
                    totals[at] += found[at]
                else:
                    totals[at] = found[at].to(torch.promote_types(found[at].dtype, torch.float32))
            del found  # or the weight's gradient would exist three times
        return [
            totals[at].to(meta.dtype) if at in totals else torch.cat(by_chunk[at])
            for at, meta in enumerate(self._metas)
        ]


@functools.cache
def _operator() -> Any:
    name = "purestep::in_chunks"
    schema = "(str loop, Tensor[] tensors, SymInt[] sizes) -> Tensor[]"
    torch.library.define(name, schema, tags=[torch.Tag.needs_exact_strides])
    torch.library.impl(name, "default", lambda loop, *given: _LOOPS[loop](*given))
    torch.library.register_fake(name, lambda loop, _, sizes: _LOOPS[loop].empty_results(sizes))
    return torch.ops.purestep.in_chunks.default


class Head:
    """The values that have a number for each of ``count`` rows and each of some classes."""

    def __init__(self, count: Any, classes: int) -> None:
        self.count = count
        self.classes = classes

    def has_rows(self, node: fx.Node) -> bool:
        return any(self.count in meta.shape for meta in nodes.metas(node))

    def is_wide(self, node: fx.Node) -> bool:
        return any({self.count, self.classes} <= {*meta.shape} for meta in nodes.metas(node))

    def around(self, start: fx.Node) -> list[fx.Node]:
        """All that makes or reads the wide values that are linked to one."""
        found = {start}
        waiting = [start]
        while waiting:
            node = waiting.pop()
            linked = [source for source in rules.operands(node) if self.is_wide(source)]
            if self.is_wide(node) or isinstance(nodes.value(node), tuple | list):
                linked += [user for user in node.users if not nodes.is_size(user)]
            waiting += set(linked) - found
            found.update(linked)
        return sorted(found)

    def goes_by_rows(self, node: fx.Node) -> bool:
        """Whether a node gives a row for each row, or a sum over the rows."""
        if node.target is operator.getitem:
            return True
        if not nodes.is_aten(node) or _torch.has_effect(node):
            return False
        if node.target is aten.index.Tensor:  # it may not pick other rows
            return not self.has_rows(node.args[0])  # type: ignore[arg-type]
        return self.has_rows(node) or nodes.is_one_of(node, _SUMS)

    def can_cross(self, node: fx.Node) -> bool:
        """Whether a value can be split into chunks, or put together from them."""
        if not self.has_rows(node):
            return True
        return nodes.meta(node).shape[0] == self.count and nodes.value(node).is_contiguous()


def _outputs(inside: list[fx.Node]) -> list[fx.Node]:
    own = set(inside)
    return [n for n in inside if any(u not in own and not nodes.is_size(u) for u in n.users)]


def _inputs(inside: list[fx.Node]) -> set[fx.Node]:
    return {source for node in inside for source in rules.operands(node)}.difference(inside)


def give_meters_their_own_logits(graph: fx.Graph, packed: Mapping[fx.Node, Mask]) -> bool:
    """Where a meter reads other rows than the loss, no chunk serves both. Says if it did any.

    Writes: it copies only packed nodes, which touch no memory that is written.
    """
    node: Any
    has_copied = False
    for node in [node for node in packed if nodes.is_one_of(node, _RANKINGS)]:
        chain = [node.args[0]]  # back to the head's product
        while chain[-1] in packed and not nodes.is_one_of(chain[-1], (aten.mm, aten.addmm)):
            chain.append(rules.operands(chain[-1])[0])
        classes = nodes.meta(chain[0]).shape[-1]
        is_wide = type(classes) is int and classes >= FEWEST_CLASSES
        if not is_wide or all(len(rows) == 1 for rows in packed.get(chain[-1], {}).values()):
            continue
        copies: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(node):
            for link in reversed(chain):
                copies[link] = graph.node_copy(link, lambda x, own=copies: own.get(x, x))  # type: ignore[misc]
        node.replace_input_with(chain[0], copies[chain[0]])
        has_copied = True
    graph.eliminate_dead_code(_torch.has_effect)
    return has_copied


def run_heads_in_chunks(job: Job) -> None:
    """Writes: packed nodes touch no memory that is written, and no other node moves if it does."""
    trace = job.trace
    if not trace.row_counts or callable(job.compiler.backend):  # a user's own expects one graph
        return
    done: set[fx.Node] = set()
    while True:
        found = _next_head(trace.graph, trace.row_counts, done)
        if found is None:
            break
        head, start = found
        done.add(start)
        _loosen(trace, head, head.around(start))
        inside = head.around(start)
        crossing = [*map(nodes.base, _inputs(inside)), *_outputs(inside)]
        if not (all(map(head.goes_by_rows, inside)) and all(map(head.can_cross, crossing))):
            continue
        # A loss such as DPO's needs all rows for the gradient of any, so the logits are made twice.
        if _place_for(trace, inside):
            parts = [inside]
        else:
            parts = _in_two_passes(trace, head, inside)
        for part in parts:
            done.update(part)
            place = _place_for(trace, part)
            if place is not None:
                job.compiler.kept.append(_replace(job, head, part, *place))
    trace.graph.eliminate_dead_code(_torch.has_effect)


def _next_head(graph: fx.Graph, counts: Any, done: set[fx.Node]) -> tuple[Head, fx.Node] | None:
    """A softmax or a ranking over many classes, on packed rows, that is not yet ``done``."""
    node: Any
    for node in graph.nodes:
        if node not in done and nodes.is_one_of(node, _OVER_CLASSES):
            sizes = nodes.meta(node.args[0]).shape
            is_wide = sizes and type(sizes[-1]) is int and sizes[-1] >= FEWEST_CLASSES
            if is_wide and sizes[0] in counts:
                return Head(sizes[0], sizes[-1]), node
    return None


def _loosen(trace: Trace, head: Head, inside: list[fx.Node]) -> None:
    """Makes the backward pass of a plain loss independent of that loss's value."""
    node: Any
    for node in inside:
        if node.target is aten.nll_loss_forward.default and node.args[3] == _MEAN:
            _count_labels_apart(node)
    for node in trace.graph.find_nodes(op="call_function", target=aten.ones_like.default):
        if nodes.is_scalar(node):
            place = {"dtype": nodes.value(node).dtype, "device": nodes.value(node).device}
            node.target = aten.full.default
            node.args = ([], 1)
            node.kwargs = place
    trace.graph.eliminate_dead_code(_torch.has_effect)
    nodes.infer_values(trace.graph, trace.fake_mode)


def _count_labels_apart(loss: Any) -> None:
    """mean → sum / count, with the count from the labels alone."""
    scores, labels, class_weights, _, ignored = loss.args
    weights = nodes.insert(loss, aten.ne.Scalar, labels, ignored)
    if class_weights is not None:
        classes = nodes.insert(loss, aten.mul.Tensor, labels, weights)
        own = nodes.insert(loss, aten.index.Tensor, class_weights, [classes])
        weights = nodes.insert(loss, aten.mul.Tensor, own, weights)
    count = nodes.insert(loss, aten.sum.default, weights, dtype=nodes.value(scores).dtype)
    loss.update_arg(3, _SUM)
    for item in list(loss.users):
        if item.args[1] == 1:
            nodes.replace(item, count)
        else:
            users = list(item.users)
            mean = nodes.insert(item.next, aten.div.Tensor, item, count)
            for user in users:
                user.replace_input_with(item, mean)


def _place_for(trace: Trace, inside: list[fx.Node]) -> tuple[fx.Node, list[fx.Node]] | None:
    """The node before which all of some can run, and the others that must first move there."""
    own = set(inside)
    written = nodes.written_in_the_passes(trace.graph)
    readers = [user for node in _outputs(inside) for user in node.users if user not in own]
    if all(inside[-1] < user for user in readers if not nodes.is_size(user)):
        return inside[-1], []
    moving: set[fx.Node] = set()
    waiting = list(_inputs(inside))
    while waiting:
        node = waiting.pop()
        if node < inside[0] or node in moving:
            continue
        is_pure = node.op == "get_attr" or node.target is operator.getitem or nodes.is_aten(node)
        is_free = is_pure and not _torch.has_effect(node) and written.isdisjoint(nodes.reads(node))
        if node in own or not is_free:
            return None
        moving.add(node)
        waiting += rules.operands(node)
    return inside[0], sorted(moving)


def _in_two_passes(trace: Trace, head: Head, inside: list[fx.Node]) -> list[list[fx.Node]]:
    """Gives the backward pass its own copies of the wide values that it reads."""
    forward = [node for node in inside if nodes.section(node) is Section.FORWARD]
    backward = [node for node in inside if nodes.section(node) is not Section.FORWARD]
    if not forward or not backward:
        return []
    copies: dict[fx.Node, fx.Node] = {}

    def again(node: Any) -> fx.Node:
        if node in forward and head.is_wide(node) and node not in copies:
            fx.map_arg((node.args, node.kwargs), again)
            with trace.graph.inserting_before(backward[0]):
                copies[node] = trace.graph.node_copy(node, again)
            copies[node].meta["section"] = Section.BACKWARD
        return copies.get(node, node)

    for node in backward:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), again)
    return [forward, sorted([*copies.values(), *backward])]


def _replace(job: Job, head: Head, inside: list[fx.Node], at: fx.Node, moving: list[Any]) -> Loop:
    """Puts a `Loop` of some nodes before the node ``at``, and gives their readers its results."""
    loop = Loop(job, head, inside)
    section = nodes.section(at)
    trace = job.trace
    for node in moving:
        at.prepend(node)
        node.meta["section"] = section
        for size in filter(nodes.is_size, node.all_input_nodes):
            node.replace_input_with(size, nodes.insert_size(node, nodes.value(size)))
    symbols = {_torch.formula(symbol): symbol for symbol in trace.fake_mode.symbols}
    sizes = [nodes.insert_size(at, symbols[symbol]) for symbol in loop.symbols]
    call = nodes.insert(at, _operator(), loop.name, loop.inputs, sizes)
    call.meta.update(val=list(map(nodes.value, loop.outputs)), section=section)
    own = set(inside)
    for number, output in enumerate(loop.outputs):
        item = nodes.insert(at, operator.getitem, call, number)
        item.meta.update(val=nodes.value(output), section=section)
        output.replace_all_uses_with(item, lambda user: user not in own)
    return _LOOPS.setdefault(loop.name, loop)  # an equal one serves as well
