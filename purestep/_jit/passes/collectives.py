"""Moving a step's collectives, so that they travel while the rank computes.

The ranks' graphs differ with their batches' sizes, but must start their collectives in one order.
So nothing here looks at a size: only at which operator needs what.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import fx

from purestep import _torch
from purestep._hosts import Hosts
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._tracing.context import Collective, Section

aten = torch.ops.aten
_REMEMBERED = 3
"""A bucket is gathered again once this many others have been used since."""
_COPIES = (aten.clone.default, aten._to_copy.default, aten.cat.default)


def _starts(trace: Trace, *kinds: Collective) -> list[fx.Node]:
    marks = trace.recording.collectives
    return sorted(node for node, (kind, _) in marks.items() if kind in kinds)


def _wait_for(start: fx.Node) -> fx.Node:
    (wait,) = start.users
    return wait


def _only_moves_data(node: fx.Node) -> bool:
    return nodes.is_view(node) or node.target in _COPIES


@dataclasses.dataclass(eq=False)
class _Fetch:
    """A traced gather: the nodes that pack and start it, and those that only unpack its result."""

    bucket: Hashable
    packing: list[fx.Node]
    unpacking: set[fx.Node]

    @staticmethod
    def of(start: fx.Node, bucket: Hashable, written: set[fx.Node]) -> _Fetch:
        packing = [start]
        unpacking = [_wait_for(start)]
        for node in packing:
            sources = (x for x in node.all_input_nodes if len(x.users) == 1 and x not in written)
            packing += filter(_only_moves_data, sources)
        for node in unpacking:
            users = (x for x in node.users if len(nodes.reads(x)) == 1 and x not in written)
            unpacking += filter(_only_moves_data, users)
        return _Fetch(bucket, sorted(packing), set(unpacking))


def _copied(node: fx.Node, copies: dict[fx.Node, fx.Node], before: fx.Node) -> fx.Node:
    with node.graph.inserting_before(before):
        copies[node] = node.graph.node_copy(node, lambda source: copies.get(source, source))
    copies[node].meta["section"] = nodes.section(before)
    return copies[node]


def fetch_weights_when_needed(trace: Trace) -> None:
    """Each gather starts when the one before it is first used, and its result lives briefly.

    So the backward pass gathers again, as does a second call of the model.

    Writes: a value that any write reaches is neither moved nor made again.
    """
    marks = trace.recording.collectives
    starts = _starts(trace, Collective.FETCH)
    if not starts:
        return
    written = nodes.written(trace.graph.nodes)
    fetches = [_Fetch.of(start, marks[start][1], written) for start in starts]
    owners = {node: fetch for fetch in fetches for node in fetch.unpacking}
    at_hand: dict[Hashable, dict[fx.Node, fx.Node]] = {}  # by bucket, the latest last
    latest_wait: fx.Node | None = None

    def fetched(node: fx.Node, copies: dict[fx.Node, fx.Node], user: fx.Node) -> fx.Node:
        nonlocal latest_wait
        if node in copies:
            return copies[node]
        if not _torch.is_wait(node):
            fetched(next(filter(owners.__contains__, node.all_input_nodes)), copies, user)
            return _copied(node, copies, user)
        *_, start = packing = owners[node].packing
        place = max(start, latest_wait or start).next
        for step in packing:
            _copied(step, copies, place)
        marks[copies[start]] = marks[start]
        latest_wait = _copied(node, copies, user)
        return latest_wait

    for user in [node for node in trace.graph.nodes if node not in owners]:
        for source in filter(owners.__contains__, user.all_input_nodes):
            bucket = owners[source].bucket
            copies = at_hand.pop(bucket, {})
            at_hand[bucket] = copies
            at_hand = dict(list(at_hand.items())[-_REMEMBERED:])
            user.replace_input_with(source, fetched(source, copies, user))

    # Every user now reads a copy, so the gathers that were traced can go.
    for node in sorted([*owners, *(x for fetch in fetches for x in fetch.packing)], reverse=True):
        marks.pop(node, None)
        trace.graph.erase_node(node)
    trace.is_scheduled = True


def send_gradients_when_ready(trace: Trace) -> None:
    """Each collective of the update starts in the backward pass, once it has all that it sends.

    Writes: it starts after the last one to anything that it reads.
    """
    marks = trace.recording.collectives
    starts = _starts(trace, Collective.SCATTER, Collective.SUM)
    if not starts:
        return
    writers = list(filter(nodes.writes, trace.graph.nodes))
    ready = functools.partial(_ready, trace, writers)
    for kind, run in itertools.groupby(starts, lambda start: marks[start][0]):
        some = list(run)
        if kind is Collective.SCATTER:
            some.sort(key=lambda start: ready(start)[0])
        for start in some:
            anchor, work = ready(start)
            for node in reversed(work):
                anchor.append(node)
                node.meta["section"] = Section.BACKWARD
            trace.is_scheduled |= bool(work)
        if kind is Collective.SCATTER:  # until its wait, a scatter holds whole gradients
            for start, following in itertools.pairwise(sorted(some)):
                wait = _wait_for(start)
                place = min(following, *wait.users)
                place.prepend(wait)
                wait.meta["section"] = nodes.section(place)


def _before(node: fx.Node, test: Callable[[fx.Node], object]) -> fx.Node:
    """The nearest earlier node that passes a test, or else an input."""
    node = node.prev
    while node.op != "placeholder" and not test(node):
        node = node.prev
    return node


def _is_start(node: fx.Node) -> bool:
    return bool(_torch.collective_of(node)) and not _torch.is_wait(node)


def _ready(
    trace: Trace, writers: Iterable[fx.Node], start: fx.Node
) -> tuple[fx.Node, list[fx.Node]]:
    """The node after which a collective can start, and the update's work that must move with it."""
    end = _before(start, lambda node: nodes.section(node) is not Section.UPDATE)
    if nodes.section(end) is not Section.BACKWARD:
        return start, []

    work = {start}
    waiting = [start]
    needs = {_before(end, lambda node: nodes.section(node) is Section.FORWARD)}
    while waiting:
        sources = set(waiting.pop().all_input_nodes) - work
        needs |= {source for source in sources if source <= end}
        late = sources - needs
        work |= late
        waiting += late

    read = {base for node in work for base in nodes.reads(node)}
    needs |= {node for node in writers if node < start and not read.isdisjoint(nodes.writes(node))}
    if trace.recording.lockstep is None:  # another rank may be running the step uncompiled
        needs.add(_before(start, _is_start))
    is_pinned = any(
        _is_start(node) or nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
        for node in work - {start}
    )
    if is_pinned or max(needs) > end:
        return start, []
    return max(needs), sorted(work)


def settle_the_order(trace: Trace) -> None:
    """Ranks whose graphs send other things would mix their tensors up, so each call checks.

    Writes: it does not change the graph.
    """
    marks = trace.recording.collectives
    ranks = trace.recording.lockstep
    # Inductor does not know that this one is a collective, and might let it pass another.
    has_rows = any(_torch.collective_of(node) == "sum_of_rows" for node in trace.graph.nodes)
    trace.is_scheduled |= has_rows
    if ranks is None:
        return
    hosts = Hosts(ranks.place, ranks.size)
    order = zlib.crc32(repr([marks[start] for start in sorted(marks)]).encode()) % 2**24

    def compare(own: int) -> None:
        total, squares = hosts.sums(own, own**2)
        if total**2 != hosts.size * squares:  # so on every rank, unless all are equal
            raise RuntimeError(
                "The ranks' batches take different paths through the model, or call another "
                "function, so their compiled steps would all-gather different weights. On a mesh, "
                "every rank must use the same layers in the same order."
            )

    trace.recording.notes.append((compare, lambda leaves: order))
