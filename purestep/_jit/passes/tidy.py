"""What every trace needs, whichever back end gets it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._tracing.context import TraceError

aten = torch.ops.aten
_FILLED_LIKE = (aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)


def drop_detaches(trace: Trace) -> None:
    """Autograd has left them. Writes: they are views, so nothing changes."""
    for node in trace.graph.find_nodes(op="call_function", target=aten.detach.default):
        nodes.replace(node, node.args[0])


def drop_idle_copies(trace: Trace) -> None:
    """Remove the protective copies that nothing wrote to.

    Writes: a copy stays if its source is overwritten before its last use, or if it is a result.
    """
    writes = nodes.Writes(trace.graph)
    for copy in sorted(trace.recording.idle_copies()):
        source: Any = copy.args[0]
        last = max(nodes.readers(copy), default=copy)
        if last.op != "output" and writes.spare([source], copy, last.next):
            nodes.replace(copy, source)


def select_rows_not_tables(trace: Trace) -> None:
    """where(ok, table.index_put(i, rows), table) → table.index_put(i, where(ok, rows, table[i]))

    A skipped update of a sparse table then costs only as much as its rows.

    Writes: it is left as it is if any part of it changes between the two operators, or the result
    does later.
    """
    writes = nodes.Writes(trace.graph)
    for node in trace.graph.find_nodes(op="call_function", target=aten.where.self):
        condition, new, old = node.args
        if not (new.target is aten.index_put.default and new.args[0] is old and len(new.args) == 3):
            continue
        if new.kwargs or not nodes.is_scalar(condition):
            continue
        if not writes.spare([new, *new.all_input_nodes], new, node):
            continue
        _, index, rows = new.args
        if nodes.meta(new) != nodes.meta(node) or writes.to(node):
            continue
        before = nodes.insert(node, aten.index.Tensor, old, index)
        chosen = nodes.insert(node, aten.where.self, condition, rows, before)
        table = nodes.insert(node, aten.index_put.default, old, index, chosen)
        table.meta["val"] = nodes.value(node)  # a second choice may follow, of the same rows
        nodes.replace(node, table)


def fill_like_the_destination(trace: Trace) -> None:
    """x.copy_(zeros_like(y)) → x.copy_(zeros_like(x)), so that y is not kept for its shape.

    Writes: no value of either is read.
    """
    for node in trace.graph.find_nodes(op="call_function", target=aten.copy_.default):
        destination, source = node.args[:2]
        if destination.op != "placeholder" or getattr(source, "target", None) not in _FILLED_LIKE:
            continue
        if nodes.metas(source.args[0]) == nodes.metas(destination):
            source.update_arg(0, destination)


def drop_dead_code(trace: Trace) -> None:
    """Writes: each counts as an effect, and stays."""
    trace.graph.eliminate_dead_code(_torch.has_effect)


def lift_captured_tensors(trace: Trace) -> None:
    """Make inputs of the tensors that the function closed over, so that none is folded away.

    Writes: a trace refuses those to such a tensor.
    """
    inputs: dict[int, fx.Node] = {}
    for node in trace.graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(trace.module)
        literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not isinstance(tensor, Tensor) or literal:
            continue
        if _torch.is_fake(tensor):
            raise TraceError(
                "it uses a tensor that an earlier trace left behind in a Python variable"
            )
        if id(tensor) not in inputs:
            example = trace.fake_mode.mode.from_tensor(tensor.detach())
            inputs[id(tensor)] = nodes.add_input(trace.graph, f"captured_{len(inputs)}", example)
            trace.captured.append(tensor)
        nodes.replace(node, inputs[id(tensor)])


def lift_numbers(trace: Trace) -> None:
    """Make an input of each scalar tensor that follows from the call's Python numbers.

    Writes: each use gets a copy, so none reaches the input.
    """
    inputs: dict[Any, fx.Node] = {}
    for node in trace.graph.find_nodes(op="call_function", target=aten.scalar_tensor.default):
        number = None
        if isinstance(node.args[0], fx.Node):
            number = nodes.value(node.args[0])
        if trace.fake_mode.numbers.isdisjoint(_torch.symbols_of(number)):
            continue
        scalar = nodes.value(node)
        key = _torch.formula(number), scalar.dtype
        if key not in inputs:
            with trace.fake_mode.inferring():
                example = torch.empty((), dtype=scalar.dtype, device="cpu")
            inputs[key] = nodes.add_input(trace.graph, f"number_{len(inputs)}", example)
            trace.scalars.append(key)
        node.target = aten._to_copy.default
        node.args = (inputs[key],)
        node.kwargs = {"device": scalar.device}


def symbols_in_use(graph: fx.Graph) -> set[Any]:
    """Those that an operator, or a result, needs."""
    found: set[Any] = set()
    for node in graph.nodes:
        if not nodes.is_size(node):
            sizes = map(nodes.value, filter(nodes.is_size, node.all_input_nodes))
            found.update(symbol for size in sizes for symbol in _torch.symbols_of(size))
    return found


def make_dropout_pure(trace: Trace) -> None:
    """empty_like(x).copy_(mask).div_(keep) → mask.to(x.dtype) / keep, which can be recomputed.

    That is how a CPU's dropout scales its mask.

    Writes: it removes these two, from a tensor that nothing else has seen.
    """
    for node in trace.graph.find_nodes(op="call_function", target=aten.div_.Scalar):
        filled = node.args[0]
        if filled.target is not aten.copy_.default or len(filled.users) > 1:
            continue
        blank, mask = filled.args[:2]
        if blank.target is not aten.empty_like.default or len(blank.users) > 1:
            continue
        dtype = nodes.value(blank).dtype
        if nodes.meta(mask)._replace(dtype=dtype) == nodes.meta(blank):
            filled.target = aten._to_copy.default
            filled.args = (mask,)
            filled.kwargs = {"dtype": dtype}
            node.target = aten.div.Scalar


def make_writes_pure(trace: Trace) -> None:
    """x.relu_(); f(x) → f(x.relu()), which later passes can follow.

    Writes: it removes those of an elementwise operator, if all that later reads the memory does so
    through the very tensor that was written.
    """
    node: Any
    for node in nodes.work(trace.graph):
        pure = _without_the_write(node)
        if pure is None:
            continue
        written = node.args[0]
        if nodes.maker(written).op != "call_function":  # an input's write is a result
            continue
        later = [user for user in written.users if node < user]
        if not _is_read_only_through(written, node):
            continue
        with trace.fake_mode.inferring():
            args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.value)
            result = pure(*args, **kwargs)
        if nodes.TensorMeta.of(result) == nodes.meta(written):
            node.target = pure
            node.meta["val"] = result
            for user in later:
                user.replace_input_with(written, node)


def _is_read_only_through(written: fx.Node, write: fx.Node) -> bool:
    """Whether all that reads some memory after a write takes the written tensor, or a new view."""
    for reader in nodes.readers(nodes.base(written)):
        if not write < reader:
            continue
        for source in reader.all_input_nodes:
            if nodes.base(source) is nodes.base(written):
                chain = [source, *_viewed(source)]
                if written not in chain or any(x < write for x in chain[: chain.index(written)]):
                    return False
    return True


def _viewed(node: Any) -> list[fx.Node]:
    """The tensors that a view was taken from, in turn."""
    if not nodes.is_view(node):
        return []
    return [node.args[0], *_viewed(node.args[0])]


def _without_the_write(node: Any) -> Any:
    """The operator that gives what an elementwise one writes in place, or None."""
    if not nodes.is_aten(node) or nodes.has_tag(node, torch.Tag.nondeterministic_seeded):
        return None
    name, overload = node.target.__name__.split(".")
    pure = None
    if name.endswith("_"):
        pure = getattr(getattr(aten, name[:-1], None), overload, None)
    is_elementwise = torch.Tag.pointwise in getattr(pure, "tags", ())
    if is_elementwise or name in ("masked_fill_", "scatter_add_"):
        return pure
    return None


def name_written_tensors_once(trace: Trace) -> None:
    """y = x.add_(1); f(y) → x.add_(1); f(x), so that only views share memory.

    Writes: it is what lets later passes tell them apart, so it comes early. A change of a tensor's
    shape in place becomes a view. A graph that resizes a tensor, or gives it other memory, is
    marked as not to be cut.
    """
    for node in nodes.work(trace.graph):
        if not hasattr(node.target, "tags") or not _torch.returns_what_it_wrote(node.target):
            continue
        name, overload = node.target.__name__.split(".")  # type: ignore[union-attr]
        written = list(_torch.written_arguments(node.target, node.args, dict(node.kwargs)))
        if name in ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"):
            overload = "int" if name == "transpose_" else overload
            node.target = getattr(getattr(aten, name[:-1]), overload)
        elif name != "set_" and [nodes.metas(node)] == list(map(nodes.metas, written)):
            node.replace_all_uses_with(written[0])
        elif isinstance(nodes.value(node), tuple) and _returns_each(node, written):
            item: Any
            for item in list(node.users):
                nodes.replace(item, written[item.args[1]])
        else:
            trace.can_be_cut = False


def _returns_each(node: fx.Node, written: list[fx.Node]) -> bool:
    """As an operator with several ``out=`` tensors does."""
    return list(nodes.metas(node)) == list(map(nodes.meta, written))
