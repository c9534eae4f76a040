"""The nodes that the host can work out before a call, from its integers and flags."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.rows import rules
from purestep._jit.rows.rules import aten
from purestep._jit.rows.sight import HIDING, Condition, Order, is_not_hiding, is_true
from purestep._values import host_copies

_BLANK = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_ORDERS = {
    aten.le.Tensor: operator.le,
    aten.lt.Tensor: operator.lt,
    aten.ge.Tensor: operator.ge,
    aten.gt.Tensor: operator.gt,
}
_SWAPPED = {operator.le: operator.ge, operator.lt: operator.gt}
_SWAPPED |= {other: one for one, other in _SWAPPED.items()}
_NEGATED = {operator.le: operator.gt, operator.lt: operator.ge}
_NEGATED |= {other: one for one, other in _NEGATED.items()}


class Bias(NamedTuple):
    """What the host knows of a term of attention's scores. The fields are those of a `Sight`."""

    conditions: frozenset[Condition | Order] = frozenset()
    is_soft: bool = False

    def joined(self, other: Bias) -> Bias:
        return Bias(self.conditions | other.conditions, self.is_soft or other.is_soft)


class Known:
    """Each known node stands for the first one like it, so that all layers name the same mask.

    The host has the values of the ``readable`` inputs.
    """

    def __init__(
        self, graph: fx.Graph, readable: Collection[fx.Node], written: Collection[fx.Node]
    ) -> None:
        self._readable = readable
        self._firsts: dict[fx.Node, fx.Node] = {}
        self._of_inputs: set[fx.Node] = set()
        by_formula: dict[str, fx.Node] = {}
        for node in graph.nodes:
            if nodes.base(node) in written or not self._follows(node):
                continue
            arguments = fx.map_arg((node.args, node.kwargs), self._described)
            self._firsts[node] = by_formula.setdefault(repr((node.target, arguments)), node)
            if node.op == "placeholder" or not self._of_inputs.isdisjoint(rules.operands(node)):
                self._of_inputs.add(node)

    def _described(self, node: fx.Node) -> Any:
        return self._firsts.get(node, nodes.value(node))  # a size is its formula

    def _follows(self, node: fx.Node) -> bool:
        """Whether the host can work out a node from those that it knows."""
        value = nodes.value(node)
        if not isinstance(value, torch.Tensor):
            return False
        if node.op == "placeholder":  # a scalar is a counter, or the key of the random numbers
            return node in self._readable and value.ndim > 0 and host_copies.is_integral(value)
        if node.op == "get_attr":
            return True
        is_pure = nodes.is_aten(node) and not _torch.has_effect(node)
        is_random = nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
        if not is_pure or is_random or nodes.is_one_of(node, _BLANK):
            return False
        return all(source in self for source in rules.operands(node))

    def __contains__(self, node: object) -> bool:
        return node in self._firsts

    def __getitem__(self, node: fx.Node) -> fx.Node:
        return self._firsts[node]

    def is_of_inputs(self, node: object) -> bool:
        """Whether a known node may differ from batch to batch of one shape."""
        return node in self._of_inputs

    def number(self, node: Any) -> float | None:
        """The value of a constant scalar."""
        if type(node) in (int, float):
            return float(node)
        if node not in self:
            return None
        if node.target is aten.scalar_tensor.default:
            return self.number(node.args[0])
        if node.target is aten.full.default:
            return self.number(node.args[1])
        return None

    def bias(self, node: Any) -> Bias:
        """Of a known tensor that is added to the scores."""
        if _keeps_values(node):
            return self.bias(node.args[0])
        if _undoes_padding(node):
            return self.bias(node.args[0].args[0])
        choice = self.choice(node)
        if choice is not None:
            bias, other = choice
            if other not in self:
                return bias
            return bias.joined(self.bias(other))
        if self.number(node) == 0 or nodes.is_one_of(node, (aten.zeros, aten.zeros_like)):
            return Bias()
        return Bias(frozenset([Condition(self[node], is_not_hiding)]), is_soft=True)

    def choice(self, node: Any) -> tuple[Bias, Any] | None:
        """If a node puts a hiding number where a known mask says: that, and what it has else."""
        if node.target is aten.where.self:
            mask, if_so, if_not = node.args
        elif nodes.is_one_of(node, [aten.masked_fill]):
            if_not, mask, if_so = node.args
        else:
            return None
        for hider, other, shows in ((if_not, if_so, True), (if_so, if_not, False)):
            number = self.number(hider)
            if mask in self and number is not None and number <= HIDING:
                return Bias(frozenset(self._conditions(mask, shows)), number > -math.inf), other
        return None

    def _conditions(self, mask: Any, value: bool) -> list[Condition | Order]:
        """Some that all hold where a mask has that value."""
        if _keeps_values(mask):
            return self._conditions(mask.args[0], value)
        is_negation = nodes.is_one_of(mask, (aten.logical_not, aten.bitwise_not))
        if is_negation and nodes.value(mask.args[0]).dtype is torch.bool:
            return self._conditions(mask.args[0], not value)
        ands = (aten.bitwise_and, aten.logical_and)
        ors = (aten.bitwise_or, aten.logical_or)
        parts = rules.operands(mask)
        are_masks = len(parts) == 2 and all(nodes.value(x).dtype is torch.bool for x in parts)
        if are_masks and nodes.is_one_of(mask, ands if value else ors):
            return [one for part in parts for one in self._conditions(part, value)]
        if mask.target in _ORDERS and len(parts) == 2:
            if value:
                compare = _ORDERS[mask.target]
            else:
                compare = _NEGATED[_ORDERS[mask.target]]
            for (key, query), order in ((parts, compare), (parts[::-1], _SWAPPED[compare])):
                if not (_varies(key, -2) or _varies(query, -1)):
                    return [Order(self[key], order, self[query])]
        return [Condition(self[mask], is_true if value else torch.logical_not)]


def _keeps_values(node: Any) -> bool:
    """Whether a node only copies or broadcasts."""
    if not (nodes.is_one_of(node, rules.COPIES) or rules.is_idle_slice(node)):
        return False
    return bool(nodes.value(node).dtype is nodes.value(node.args[0]).dtype)


def _undoes_padding(node: Any) -> bool:
    """CUDA's attention aligns a bias so: it pads each row at its end, and slices it back."""
    if not nodes.is_one_of(node, [aten.slice]) or rules.named(node)["start"] not in (0, None):
        return False
    padded = node.args[0]
    if not nodes.is_one_of(padded, [aten.constant_pad_nd]) or padded.args[1][:-1] != [0]:
        return False
    is_same_shape = nodes.meta(node).shape == nodes.meta(padded.args[0]).shape
    return is_same_shape and rules.named(node)["step"] == 1


def _varies(node: fx.Node, axis: int) -> bool:
    meta = nodes.meta(node)
    return len(meta.shape) >= -axis and meta.shape[axis] != 1 and meta.stride[axis] != 0
