"""Parting a graph's work on the host's counters from its work on a device."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch


@dataclasses.dataclass
class Split:
    """Two graphs that give one's outputs between them.

    Attributes:
        host: Takes the inputs at ``host_inputs``, and gives the next counters.
        device: Takes the inputs at ``device_inputs`` and then ``constants``, all on the device.
        given_by_host: For each output, which of the two gives it.
    """

    host: fx.GraphModule
    host_inputs: list[int]
    device: fx.GraphModule
    device_inputs: list[int]
    constants: list[Tensor]
    given_by_host: list[bool]


def split_off_host(module: fx.GraphModule, place: torch.device) -> Split | None:
    """None if the host's work needs values from the device, or cannot be done there.

    Whatever the device needs of the host's work, such as random keys, index lists and constants,
    it does itself. So only the counters cross, and a CUDA graph can record all the rest.
    """
    nodes = [node for node in module.graph.nodes if node.op != "output"]
    results: Any = module.graph.output_node().args[0]
    devices = {node: _devices(node.meta.get("val")) for node in nodes}
    if any(device.type != "cpu" and device != place for own in devices.values() for device in own):
        return None
    on_host: set[fx.Node] = set()
    for node in nodes:
        if devices[node] != {torch.device("cpu")}:
            continue
        if node.op == "call_function" and not _can_move(node):
            return None
        sources = {source for source in node.all_input_nodes if devices[source]}
        if on_host.issuperset(sources):
            on_host.add(node)
        elif node.target is not operator.getitem:  # attention may return its seed on the host
            return None
    given_by_host = [node in on_host for node in results]

    host, host_inputs = _part(module, [n for n in results if n in on_host], on_host)
    device, device_inputs = _part(module, [n for n in results if n not in on_host], set(nodes))
    constants = []
    for node in list(device.nodes):
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", place)
        if node.op == "get_attr" and isinstance(
            value := operator.attrgetter(node.target)(module), Tensor
        ):
            first = next(other for other in device.nodes if other.op != "placeholder")
            with device.inserting_before(first):
                node.replace_all_uses_with(device.placeholder(f"constant_{len(constants)}"))
            device.erase_node(node)
            constants.append(value.to(place))
        elif node.target is torch.ops.aten.lift_fresh_copy.default:
            node.target = torch.ops.aten.clone.default
    parts = fx.GraphModule(module, host), fx.GraphModule(module, device)
    return Split(parts[0], host_inputs, parts[1], device_inputs, constants, given_by_host)


def _devices(value: Any) -> set[torch.device]:
    values = value if isinstance(value, tuple | list) else [value]
    return {item.device for item in values if isinstance(item, Tensor)}


def _can_move(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return True
    writes_input = (
        getattr(node.target, "namespace", None) == "aten"
        and _torch.is_mutating(node.target)
        and node.all_input_nodes[0].op == "placeholder"
    )
    return getattr(node.target, "namespace", None) == "aten" and not writes_input


def _part(
    module: fx.GraphModule, results: list[fx.Node], wanted: set[fx.Node]
) -> tuple[fx.Graph, list[int]]:
    """A graph of what some results and the ``wanted`` nodes' effects need; and its inputs."""
    needed = set(results)
    for node in reversed(module.graph.nodes):
        if node in wanted and node.op == "call_function" and _torch.has_effect(node):
            needed.add(node)
        if node in needed:
            needed.update(node.all_input_nodes)
    inputs = module.graph.find_nodes(op="placeholder")
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return graph, [at for at, node in enumerate(inputs) if node in needed]
