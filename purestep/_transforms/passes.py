"""Rewrites of a traced graph, before a backend sees it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch

aten = torch.ops.aten


def lift_captured_tensors(module: fx.GraphModule) -> list[Tensor]:
    """Make inputs of the tensors that the function closed over, so that none is folded away."""
    captured: dict[int, tuple[Tensor, fx.Node]] = {}
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not isinstance(value, Tensor) or literal:
            continue
        if id(value) not in captured:
            captured[id(value)] = value, add_input(graph, f"captured_{len(captured)}")
        node.replace_all_uses_with(captured[id(value)][1])
        graph.erase_node(node)
    return [value for value, _ in captured.values()]


def add_input(graph: fx.Graph, name: str) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        return graph.placeholder(name)


def drop_idle_copies(graph: fx.Graph, clones: set[fx.Node]) -> None:
    """Remove the protective copies that nothing wrote to, and the detaches that autograd left."""
    for node in list(graph.nodes):
        if node in clones or node.target is aten.detach.default:
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            graph.erase_node(node)


def select_rows_not_tables(graph: fx.Graph) -> None:
    """where(ok, table.index_put(i, rows), table) → table.index_put(i, where(ok, rows, table[i]))

    A skipped update of a sparse table then costs only as much as its rows.
    """
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        condition, new, old = node.args
        if not (new.target is aten.index_put.default and new.args[0] is old and len(new.args) == 3):
            continue
        if new.kwargs or condition.meta["val"].ndim:
            continue
        _, index, rows = new.args
        with graph.inserting_before(node):
            before = graph.call_function(aten.index.Tensor, (old, index))
            chosen = graph.call_function(aten.where.self, (condition, rows, before))
            written = graph.call_function(aten.index_put.default, (old, index, chosen))
        written.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(written)
        graph.erase_node(node)


def _is_scalar(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.ndim == 0


def hoist_scalars(graph: fx.Graph) -> None:
    """Have Inductor compute a scalar once, before the loops that use it.

    Left alone it would inline Adam's bias correction, and call pow() for every weight.
    ``as_strided`` needs memory to look at, so it makes Inductor store the value.
    """
    for node in list(graph.nodes):
        if node.op != "call_function" or not _is_scalar(node):
            continue
        loops = [
            user
            for user in node.users
            if torch.Tag.pointwise in getattr(user.target, "tags", ())
            and not _is_scalar(user)
            and not _torch.is_mutating(user.target)
        ]
        if loops and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            with graph.inserting_after(node):
                stored = graph.call_function(aten.as_strided.default, (node, [], []))
            stored.meta["val"] = node.meta["val"]
            for user in loops:
                user.replace_input_with(node, stored)


def split_off_host(
    module: fx.GraphModule,
) -> tuple[fx.GraphModule, fx.GraphModule, list[bool]] | None:
    """Cut a graph into its work on the host's counters and its work on the device.

    Returns the host's graph, the device's, and for each output whether the host gives it; or None
    if the host's work needs values from the device. The host's graph takes all the inputs, and
    returns the device graph's inputs and its own outputs. Scalars that cross are filled in on the
    device, which waits for nothing.
    """
    nodes = [node for node in module.graph.nodes if node.op != "output"]
    results: Sequence[fx.Node] = module.graph.output_node().args[0]  # type: ignore[assignment]
    devices = {node: _devices(node.meta.get("val")) for node in nodes}
    accelerators = {
        device for found in devices.values() for device in found if device.type != "cpu"
    }
    early: set[fx.Node] = set()
    for node in nodes:
        on_host = bool(devices[node]) and all(device.type == "cpu" for device in devices[node])
        if node.op in ("placeholder", "get_attr") or (
            on_host and early.issuperset(node.all_input_nodes)
        ):
            early.add(node)
        elif on_host and node.target is not operator.getitem:
            return None
    late = [node for node in nodes if node not in early]
    crossing = list(dict.fromkeys(n for node in late for n in node.all_input_nodes if n in early))
    from_host = [node for node in crossing if any(d.type == "cpu" for d in devices[node])]
    if len(accelerators) != 1 or not all(map(_is_scalar, from_host)):
        return None

    host = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        if node in early:
            copies[node] = host.node_copy(node, copies.__getitem__)
    place = next(iter(accelerators))
    sent = [
        host.call_function(_filled, (copies[node], place)) if node in from_host else copies[node]
        for node in crossing
    ]
    host.output((sent, [copies[node] for node in results if node in early]))

    device = fx.Graph()
    copies = {node: device.placeholder(f"input_{i}") for i, node in enumerate(crossing)}
    for node in late:
        copies[node] = device.node_copy(node, copies.__getitem__)
    device.output([copies[node] for node in results if node not in early])
    given_by_host = [node in early for node in results]
    return fx.GraphModule(module, host), fx.GraphModule(module, device), given_by_host


def _devices(value: Any) -> set[torch.device]:
    values = value if isinstance(value, tuple | list) else [value]
    return {item.device for item in values if isinstance(item, Tensor)}


def _filled(scalar: Tensor, device: torch.device) -> Tensor:
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def device_inputs(
    host: fx.GraphModule, inputs: Sequence[Tensor], fake_mode: Any
) -> tuple[list[Tensor], list[int | None]]:
    """Examples of what the host's graph sends, and the position of each that is a plain input."""
    placeholders = list(host.graph.find_nodes(op="placeholder"))
    examples, positions = [], []
    returned: Any = host.graph.output_node().args[0]
    for node in returned[0]:
        position = placeholders.index(node) if node in placeholders else None
        positions.append(position)
        if position is not None:
            examples.append(inputs[position])
        elif node.op == "get_attr":
            examples.append(fake_mode.from_tensor(operator.attrgetter(node.target)(host)))
        else:
            with fake_mode:
                dtype = node.args[0].meta["val"].dtype
                examples.append(torch.empty((), dtype=dtype, device=node.args[1]))
    return examples, positions
