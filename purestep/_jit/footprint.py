"""What a compiled graph will allocate and send, worked out from its plan of regions."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence

from torch import fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.regions.update import Part


def _bytes(node: fx.Node) -> int:
    return sum(meta.elements({}) * meta.dtype.itemsize for meta in nodes.metas(node))


def peak_bytes(graph: fx.Graph, parts: Sequence[Part], *, on_gloo: bool) -> int:
    """The most that is allocated at once, beside the inputs.

    A value takes memory from its operator to its last reader, unless it is fused with its readers.
    """
    order = [*(node for part in parts for node in part.operators), graph.output_node()]
    part_of = {node: at for at, part in enumerate(parts) for node in part.operators}
    place = {node: at for at, node in enumerate(order)}
    readers = collections.defaultdict(list)
    for node in order:
        for source in nodes.reads(node):
            readers[source].append(node)
    # By place in the order, how the allocated bytes change there.
    changes = [0] * (len(order) + 1)
    read_until: dict[fx.Node, int] = {}

    def hold(size: int, start: int, end: int) -> None:
        changes[start] += size
        changes[end + 1] -= size

    def last_read(value: fx.Node, default: int) -> int:
        return max((read_until.get(x, place[x]) for x in readers[value]), default=default)

    for node in reversed(order[:-1]):
        at = place[node]
        own = readers[node]
        is_fused = all(part_of.get(x) == part_of[node] and nodes.is_generated(x) for x in own)
        if _torch.is_wait(node) or (nodes.is_inlined(node) and is_fused):
            read_until[node] = last_read(node, at)  # it has no memory of its own
        elif not nodes.writes(node):
            results = [x for x in node.users if nodes.base(x) is x and not nodes.is_work(x)]
            for value in results or [node]:
                hold(_bytes(value), at, last_read(value, at))
        if _torch.collective_of(node) and own and _torch.is_wait(own[0]):
            sent = _bytes(node.all_input_nodes[0])
            if on_gloo and _torch.collective_of(node) != "all_reduce":  # it works on a whole copy
                hold(max(sent, _bytes(node)), at, place[own[0]])
            else:
                read_until[node] = place[own[0]] if sent != _bytes(node) else at
    return max(itertools.accumulate(changes))


def sent_bytes(graph: fx.Graph, group_sizes: Mapping[object, int]) -> int:
    """By one rank in one call, if each collective goes round a ring."""
    total = 0.0
    for node in graph.nodes:
        name = _torch.collective_of(node)
        if name and not _torch.is_wait(node):
            ranks = group_sizes[node.args[-1]]
            size = max(_bytes(node), _bytes(node.all_input_nodes[0]))
            # An all-reduce is a reduce-scatter and then an all-gather.
            rounds = 1 if "gather" in name or "scatter" in name else 2
            total += size * (ranks - 1) / ranks * rounds
    return round(total)
