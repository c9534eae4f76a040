"""Questions about a traced graph's nodes: what they hold, share and write, and which fuse."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._tracing.context import Section

aten = torch.ops.aten


class TensorMeta(NamedTuple):
    """All that a kernel knows of a tensor. A dynamic size is a SymPy expression."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    offset: Any = 0

    @staticmethod
    def of(tensor: Tensor) -> TensorMeta:
        shape, stride = (tuple(map(_torch.formula, x)) for x in (tensor.shape, tensor.stride()))
        offset = _torch.formula(tensor.storage_offset())
        return TensorMeta(shape, stride, tensor.dtype, tensor.device, offset)

    def elements(self, sizes: Mapping[Any, int]) -> int:
        return math.prod(_torch.evaluate(size, sizes) for size in self.shape)

    def example(self, sizes: Mapping[Any, Any]) -> Tensor:
        """An empty tensor of this form, with numbers or symbols for the dynamic sizes."""
        shape = [_torch.evaluate(size, sizes) for size in self.shape]
        stride = [_torch.evaluate(step, sizes) for step in self.stride]
        if not self.offset:
            return torch.empty_strided(shape, stride, dtype=self.dtype, device=self.device)
        offset = _torch.evaluate(self.offset, sizes)
        end = offset + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        memory = torch.empty(end, dtype=self.dtype, device=self.device)
        return memory.as_strided(shape, stride, offset).detach()

    @property
    def is_fixed(self) -> bool:
        return all(type(size) is int for size in (*self.shape, *self.stride, self.offset))


def value(node: Any) -> Any:
    """A node's result, as tensors without data."""
    return node.meta.get("val")


def tensors(node: fx.Node) -> list[Tensor]:
    found = value(node)
    parts = found if isinstance(found, tuple | list) else [found]
    return [part for part in parts if isinstance(part, Tensor)]


def metas(node: fx.Node) -> tuple[TensorMeta, ...]:
    return tuple(map(TensorMeta.of, tensors(node)))


def meta(node: Any) -> TensorMeta:
    """Of a node whose value is one tensor."""
    return TensorMeta.of(value(node))


def section(node: fx.Node) -> Section:
    """A node that a pass has added is in the section of the one that follows it."""
    while "section" not in node.meta:
        node = node.next
    return node.meta["section"]


def has_tag(node: fx.Node, tag: Any) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_aten(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def is_one_of(node: fx.Node, operators: Collection[Any]) -> bool:
    """Whether a node calls any overload of some operators."""
    return getattr(node.target, "overloadpacket", None) in operators


def is_scalar(node: fx.Node) -> bool:
    return isinstance(value(node), Tensor) and value(node).ndim == 0


def is_size(node: fx.Node) -> bool:
    return isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def is_work(node: fx.Node) -> bool:
    """Whether a node runs a kernel. The others cost nothing to repeat."""
    is_free = node.target is operator.getitem or is_view(node) or is_size(node)
    return node.op == "call_function" and not is_free


def work(graph: fx.Graph) -> list[fx.Node]:
    return list(filter(is_work, graph.nodes))


def has_only_aten(graph: fx.Graph) -> bool:
    """Whether all its work is torch's own, with no custom operator."""
    return all(map(is_aten, work(graph)))


def base(node: Any) -> fx.Node:
    """The node that owns a view's memory."""
    while is_view(node):
        node = node.args[0]
    return node


def maker(node: Any) -> fx.Node:
    """The operator or input that a value comes from."""
    node = base(node)
    if node.target is not operator.getitem:
        return node
    return maker(node.args[0])


def ancestors(node: fx.Node) -> list[fx.Node]:
    """The node and all whose values it needs, in order. A size needs none."""
    found = {node}
    waiting = [node]
    while waiting:
        child = waiting.pop()
        parents = set() if is_size(child) else set(child.all_input_nodes) - found
        found |= parents
        waiting += parents
    return sorted(found)


def reads(node: fx.Node) -> list[fx.Node]:
    """The owners of the memory that a node reads."""
    return [base(source) for source in node.all_input_nodes if not is_size(source)]


def writes(node: fx.Node) -> list[fx.Node]:
    """The owners of the memory that a node writes to in place."""
    if not hasattr(node.target, "tags"):
        return []
    return list(map(base, _torch.written_arguments(node.target, node.args, dict(node.kwargs))))


def written(some: Iterable[fx.Node]) -> set[fx.Node]:
    return {base for node in some for base in writes(node)}


def written_in_the_passes(graph: fx.Graph) -> set[fx.Node]:
    """`written`, without the inputs that are overwritten only in the last update."""
    found = set[fx.Node]()
    is_late = True  # whether only the last update follows
    for node in reversed(graph.nodes):
        is_late = is_late and section(node) is Section.UPDATE
        found.update(base for base in writes(node) if not (is_late and base.op == "placeholder"))
    return found


class Writes:
    """Where a graph writes in place. A pass must ask before it reads a value at another place.

    It knows the writes that the graph had when it was made.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._writers: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            for owner in writes(node):
                self._writers[owner].append(node)

    def to(self, node: fx.Node) -> Sequence[fx.Node]:
        """The operators that write to a value's memory, through whichever view, in order."""
        return self._writers.get(base(node), ())

    def spare(self, values: Iterable[fx.Node], start: fx.Node, end: fx.Node) -> bool:
        """Whether some values are still at ``end`` what they were at ``start``."""
        return not any(start <= writer < end for value in values for writer in self.to(value))


def readers(node: fx.Node) -> list[fx.Node]:
    """The operators, and the output, that read a value's memory through whichever view."""
    found = []
    for user in node.users:
        if is_view(user) and user.args[0] is node:
            found += readers(user)
        elif not is_size(user):
            found.append(user)
    return found


def writes_input(node: fx.Node) -> bool:
    return any(base.op == "placeholder" for base in writes(node))


def fingerprint(module: fx.GraphModule, node: Any) -> Hashable:
    """Equal for constants that could stand in for each other."""
    constant = operator.attrgetter(node.target)(module)
    if isinstance(constant, Tensor):
        return TensorMeta.of(constant), constant.is_meta or repr(constant.tolist())
    if isinstance(constant, fx.GraphModule):  # a branch of torch.cond, say
        inner = constant.graph.find_nodes(op="get_attr")
        return constant.code, *(fingerprint(constant, one) for one in inner)
    return constant


def insert(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call of an operator to a graph."""
    with before.graph.inserting_before(before):
        return before.graph.call_function(target, args, kwargs)


def insert_size(before: fx.Node, size: Any) -> Any:
    """A node for a dynamic size. Only its formula is ever used, so any tensor will do to ask."""
    if type(size) is int:
        return size
    node = insert(before, aten.sym_size.int, next(iter(before.graph.nodes)), 0)
    node.meta["val"] = size
    return node


def replace(node: fx.Node, other: Any) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def add_input(graph: fx.Graph, name: str, example: Tensor) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.placeholder(name)
    node.meta["val"] = example
    return node


def infer_values(
    graph: fx.Graph, fake_mode: _torch.FakeMode, stale: Collection[fx.Node] = ()
) -> None:
    """Work out the values of new and ``stale`` nodes, and of all that this changes."""
    changed = set(stale)
    with fake_mode.inferring():
        for node in graph.nodes:
            is_new = "val" not in node.meta and bool(node.users)
            is_due = is_new or node in changed or not changed.isdisjoint(node.all_input_nodes)
            if node.op != "call_function" or not is_due or is_size(node):
                continue
            before = metas(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), value)
            node.meta["val"] = node.target(*args, **kwargs)
            if metas(node) != before:
                changed.add(node)


# A compiler fuses pointwise operators into loops of its own. These lack torch's tag for that.
_ALSO_INLINED = {
    *(aten._to_copy, aten.clone, aten.constant_pad_nd, aten.masked_fill, aten.slice_backward),
    *(aten.zeros, aten.zeros_like, aten.ones_like, aten.full, aten.full_like, aten.new_zeros),
    *(aten.select_backward, aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward),
    *(aten.nll_loss_backward, aten.scatter, aten.embedding),
}
_ALSO_GENERATED = {
    *(aten.cat, aten.stack, aten.copy_, aten.sum, aten.mean, aten.amax, aten.var_mean),
    *(aten._log_softmax, aten._log_softmax_backward_data, aten.nll_loss_forward),
    *(aten._softmax, aten._softmax_backward_data, aten.embedding_dense_backward),
    *(aten.native_layer_norm, aten.native_layer_norm_backward),
    *(aten.native_group_norm, aten.native_group_norm_backward),
    *(aten._fused_rms_norm, aten._fused_rms_norm_backward),
}


def is_inlined(node: fx.Node) -> bool:
    """Whether it can be computed where it is read, and so need no memory."""
    return has_tag(node, torch.Tag.pointwise) or is_one_of(node, _ALSO_INLINED)


def is_generated(node: fx.Node) -> bool:
    """Whether it is a loop that others can be inlined into, and costs one pass over its data."""
    return is_inlined(node) or is_one_of(node, _ALSO_GENERATED)
