"""Ordering an update's operators, so that the work on all parameters falls into a few groups."""

from __future__ import annotations

import collections
import dataclasses
import enum
import graphlib
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._jit.regions.chains import Chain, is_elementwise

aten = torch.ops.aten
T = TypeVar("T")
FEWEST = 4
"""Tensors in a group. Fewer are compiled where they stand."""
Edges = Mapping[Any, set[Any]]


class Kind(enum.Enum):
    FUSED = enum.auto()
    """Operators for one region."""
    CHAINS = enum.auto()
    """Equal chains, for one kernel."""
    BLOCKS = enum.auto()
    """One parameter's update with moments in int8. It is a region, which its like share."""
    NORMS = enum.auto()
    """Norms, for torch's kernel that takes many tensors."""
    JOIN = enum.auto()
    """One concatenation of many tensors. torch's own is as quick, and needs no compiling."""
    COLLECTIVE = enum.auto()
    """The start of a collective, or the wait for one, where no compiler can move it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    members: tuple[fx.Node, ...]


class Part(NamedTuple):
    kind: Kind
    units: Sequence[Any]

    @property
    def operators(self) -> Sequence[fx.Node]:
        if self.kind in (Kind.CHAINS, Kind.BLOCKS):
            return [node for chain in self.units for node in chain.members]
        return self.units


def parts(trace: Trace, span: Sequence[fx.Node], lanes: int) -> list[Part]:
    """The operators of an update, in an order that gives the same results."""
    after = _successors(span)
    place = {node: at for at, node in enumerate(span)}
    in_blocks = [tuple(sorted(some, key=place.__getitem__)) for some in _in_blocks(span, after)]
    taken = {node for members in in_blocks for node in members}
    chained = (members for members in _chained(trace, span, after) if taken.isdisjoint(members))
    found = (sorted(members, key=place.__getitem__) for members in chained)
    chains = [Chain(trace.module, members, lanes) for members in found]
    counts = collections.Counter(chain.key for chain in chains if chain.is_sound)

    # Each operator belongs to a unit: a chain, the blocks of a parameter, or else itself.
    unit: dict[fx.Node, Any] = {node: node for node in span}
    for chain in chains:
        if chain.is_sound and counts[chain.key] >= FEWEST:
            unit |= dict.fromkeys(chain.members, chain)
    for members in in_blocks:
        unit |= dict.fromkeys(members, Blocks(members))

    between: dict[Any, set[Any]] = {one: set() for one in unit.values()}
    for node in span:
        between[unit[node]] |= {unit[later] for later in after[node]} - {unit[node]}
    has_norms = sum(map(_is_norm, span)) >= FEWEST

    def group(one: Any) -> Any:
        if isinstance(one, Chain):
            return Kind.CHAINS, one.key
        if isinstance(one, Blocks):
            return (Kind.BLOCKS,)
        if has_norms and _is_norm(one):
            return Kind.NORMS, nodes.value(one).dtype
        return (Kind.JOIN, one) if _is_wide_join(one) else None

    try:
        rounds = list(_rounds_from_the_end(between, group))
    except graphlib.CycleError:  # chains that each read what the other overwrites
        return [Part(Kind.FUSED, span)]
    return [Part(name[0] if name else Kind.FUSED, units) for name, units in reversed(rounds)]


def _is_norm(node: Any) -> bool:
    return (
        node.target is aten.linalg_vector_norm.default
        and node.args[1:] in ((), (2,))
        and node.args[0].target is not aten.stack.default
        and nodes.value(node.args[0]).is_floating_point()
    )


def _is_wide_join(node: Any) -> bool:
    is_join = node.target in (aten.cat.default, aten.stack.default)
    # A collective works in place on a tensor that its own region made.
    is_sent = any(map(_torch.collective_of, node.users))
    return is_join and not is_sent and len(set(nodes.reads(node))) >= FEWEST


def _successors(span: Sequence[fx.Node]) -> Edges:
    """For each operator, those that must follow it: for its result, or for memory that both use."""
    after: dict[fx.Node, set[fx.Node]] = {node: set() for node in span}
    writer: dict[Any, fx.Node] = {}
    readers: dict[Any, list[fx.Node]] = collections.defaultdict(list)
    for node in span:
        reads = nodes.reads(node)
        writes = nodes.writes(node)
        draws = nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
        # Collectives and draws keep their order, as if each wrote to one more place.
        order: list[Any] = [None] if draws or not nodes.is_aten(node) else []
        earlier = [*map(nodes.maker, reads), *map(writer.get, reads + order)]
        earlier += [reader for base in writes for reader in readers.pop(base, ())]
        for one in earlier:
            if one in after and one is not node:
                after[one].add(node)
        for base in reads:
            readers[base].append(node)
        writer |= dict.fromkeys(writes + order, node)
    return after


def _rounds_from_the_end(
    after: Edges, group: Callable[[T], Hashable], joined: Hashable = None
) -> Iterator[tuple[Any, list[T]]]:
    """Units of one group at a time, each as late as it can be, so that little is kept waiting.

    The group None goes only when no other can, and so in few rounds. In it, and in ``joined``, a
    round's units may depend on each other.
    """
    place = {unit: at for at, unit in enumerate(after)}
    sorter = graphlib.TopologicalSorter(after)
    sorter.prepare()
    ready: list[T] = list(sorter.get_ready())
    while ready:
        name = next(filter(None, map(group, sorted(ready, key=place.__getitem__))), None)
        taken: list[T] = []
        while some := [unit for unit in ready if group(unit) == name]:
            sorter.done(*some)
            ready = [unit for unit in ready if group(unit) != name] + list(sorter.get_ready())
            taken += some
            if name not in (None, joined):
                break
        yield name, sorted(taken, key=place.__getitem__)


def _chained(trace: Trace, span: Sequence[fx.Node], after: Edges) -> list[set[fx.Node]]:
    """Sets of elementwise operators that could each be one pass over one tensor of the state."""
    shapes = {meta.shape for node in trace.inputs for meta in nodes.metas(node)}
    elementwise = {node for node in filter(is_elementwise, span) if not _stores_result(node, after)}
    scalars = set(filter(nodes.is_scalar, elementwise))
    seeds = {node for node in elementwise - scalars if nodes.meta(node).shape in shapes}
    seeds.update(filter(nodes.writes, scalars))
    found: list[set[fx.Node]] = []
    units: list[fx.Node]
    for is_seed, units in _rounds_from_the_end(after, lambda x: x in seeds or None, joined=True):
        if is_seed:
            found += _connected(units)
    owner = {node: at for at, members in enumerate(found) for node in members}
    for node in reversed(span):  # a scalar that only one chain reads is part of it
        if node in scalars and node not in owner:
            owners = {owner.get(user) for user in node.users}
            at = owners.pop() if len(owners) == 1 else None
            if at is not None:
                found[at].add(node)
                owner[node] = at
    return found


def _in_blocks(span: Sequence[fx.Node], after: Edges) -> list[set[fx.Node]]:
    """All the work on each parameter with moments in int8, so that none is stored in float32."""

    def gives_codes(node: fx.Node) -> bool:
        return any(tensor.dtype is torch.int8 for tensor in nodes.tensors(node))

    if not any(map(gives_codes, span)):
        return []
    seeds = {node for node in span if nodes.is_aten(node) and not nodes.is_scalar(node)}
    found: list[set[fx.Node]] = []
    units: list[fx.Node]
    for is_seed, units in _rounds_from_the_end(after, lambda x: x in seeds or None, joined=True):
        if is_seed:
            found += _connected(units, nodes.base)
    return [members for members in found if any(map(gives_codes, members))]


def _stores_result(node: Any, span: Container[fx.Node]) -> bool:
    """Whether a node copies another kind of operator's result, such as a table with new rows.

    In one region with that operator, Inductor has it write in place.
    """
    if node.target is not aten.copy_.default or not isinstance(node.args[1], fx.Node):
        return False
    source = nodes.maker(node.args[1])
    return source in span and not is_elementwise(source)


def _connected(
    units: Iterable[fx.Node], origin: Callable[[fx.Node], fx.Node] = lambda node: node
) -> list[set[fx.Node]]:
    """Operators are connected by the tensors that pass between them, but not by scalars."""
    sets: dict[fx.Node, set[fx.Node]] = {}
    for node in units:
        sources = [origin(x) for x in node.all_input_nodes if not nodes.is_scalar(x)]
        members = {node}.union(*(sets.get(source, ()) for source in sources))
        sets |= dict.fromkeys(members, members)
    return list({id(members): members for members in sets.values()}.values())
