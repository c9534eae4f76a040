"""What every trace needs, whichever back end gets it."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.trace import Trace
from purestep._tracing.context import TraceError

aten = torch.ops.aten
_FILLED_LIKE = (aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)


def drop_idle_copies(trace: Trace) -> None:
    """Remove the protective copies that nothing wrote to, and the detaches that autograd left."""
    clones = trace.recording.idle_copies()
    for node in list(trace.graph.nodes):
        if node in clones or node.target is aten.detach.default:
            nodes.replace(node, node.args[0])


def select_rows_not_tables(trace: Trace) -> None:
    """where(ok, table.index_put(i, rows), table) → table.index_put(i, where(ok, rows, table[i]))

    A skipped update of a sparse table then costs only as much as its rows.
    """
    for node in trace.graph.find_nodes(op="call_function", target=aten.where.self):
        condition, new, old = node.args
        if not (new.target is aten.index_put.default and new.args[0] is old and len(new.args) == 3):
            continue
        if new.kwargs or not nodes.is_scalar(condition):
            continue
        _, index, rows = new.args
        before = nodes.insert(node, aten.index.Tensor, old, index)
        chosen = nodes.insert(node, aten.where.self, condition, rows, before)
        nodes.replace(node, nodes.insert(node, aten.index_put.default, old, index, chosen))


def fill_like_the_destination(trace: Trace) -> None:
    """x.copy_(zeros_like(y)) → x.copy_(zeros_like(x)), so that y is not kept for its shape."""
    for node in trace.graph.find_nodes(op="call_function", target=aten.copy_.default):
        destination, source = node.args[:2]
        if destination.op != "placeholder" or getattr(source, "target", None) not in _FILLED_LIKE:
            continue
        if nodes.forms(source.args[0]) == nodes.forms(destination):
            source.update_arg(0, destination)


def drop_dead_code(trace: Trace) -> None:
    trace.graph.eliminate_dead_code(_torch.has_effect)


def lift_captured_tensors(trace: Trace) -> None:
    """Make inputs of the tensors that the function closed over, so that none is folded away."""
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
            example = trace.world.mode.from_tensor(tensor.detach())
            inputs[id(tensor)] = nodes.add_input(trace.graph, f"captured_{len(inputs)}", example)
            trace.captured.append(tensor)
        nodes.replace(node, inputs[id(tensor)])


def make_dropout_pure(trace: Trace) -> None:
    """empty_like(x).copy_(mask).div_(keep) → mask.to(x.dtype) / keep, which can be recomputed.

    That is how a CPU's dropout scales its mask.
    """
    for node in trace.graph.find_nodes(op="call_function", target=aten.div_.Scalar):
        filled = node.args[0]
        if filled.target is not aten.copy_.default or len(filled.users) > 1:
            continue
        blank, mask = filled.args[:2]
        if blank.target is not aten.empty_like.default or len(blank.users) > 1:
            continue
        dtype = nodes.value(blank).dtype
        if nodes.form(mask)._replace(dtype=dtype) == nodes.form(blank):
            filled.target = aten._to_copy.default
            filled.args, filled.kwargs = (mask,), {"dtype": dtype}
            node.target = aten.div.Scalar


def name_written_tensors_once(trace: Trace) -> None:
    """y = x.add_(1); f(y) → x.add_(1); f(x), so that only views share memory.

    A graph that resizes a tensor, or gives it other memory, is marked as not to be cut.
    """
    for node in nodes.work(trace.graph):
        if not hasattr(node.target, "tags") or not _torch.returns_what_it_wrote(node.target):
            continue
        name, overload = node.target.__name__.split(".")  # type: ignore[union-attr]
        written = list(_torch.written_arguments(node.target, node.args, dict(node.kwargs)))
        if name in ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"):
            node.target = getattr(getattr(aten, name[:-1]), overload)
        elif name != "set_" and [nodes.forms(node)] == list(map(nodes.forms, written)):
            node.replace_all_uses_with(written[0])
        else:
            trace.can_be_cut = False
