"""Parting a graph's work on the host's counters from its work on a device."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit import nodes
from purestep._jit.capture.trace import Trace
from purestep._jit.regions.region import whole

aten = torch.ops.aten
_HOST = torch.device("cpu")


class HostNeedsDevice(Exception):
    """A graph cannot be parted. The message is the cause, as a clause."""


@dataclasses.dataclass
class Split:
    """Two graphs that give one's outputs between them. Both take the dynamic sizes last.

    Attributes:
        host: Takes the inputs at ``host_inputs``, and gives the next counters.
        device: Takes the inputs at ``device_inputs`` and then ``constants``, all on the device.
        given_by_host: For each output, which of the two gives it.
    """

    host: Callable[..., Sequence[Any]]
    host_inputs: list[int]
    device: Trace
    device_inputs: list[int]
    constants: list[Tensor]
    given_by_host: list[bool]


def split_off_host(trace: Trace, place: torch.device) -> Split:
    """The device does for itself what it needs of the host's work: keys, index lists, constants.

    So only the counters cross, and a CUDA graph can record all the rest.
    """
    on_host = _on_host(trace.graph, place)
    results: Any = trace.graph.output_node().args[0]
    given_by_host = [node in on_host or nodes.is_size(node) for node in results]
    early = [node for node, by_host in zip(results, given_by_host, strict=True) if by_host]
    late = [node for node, by_host in zip(results, given_by_host, strict=True) if not by_host]
    host, host_inputs = _part(trace, early, on_host)
    device, device_inputs = _part(trace, late, set(trace.graph.nodes))
    constants = _move(device, trace.fake_mode, place)
    counting = whole(host, trace.sizes).module.forward
    on_device = dataclasses.replace(trace, module=device)
    return Split(counting, host_inputs, on_device, device_inputs, constants, given_by_host)


def _devices(node: fx.Node) -> set[torch.device]:
    return {tensor.device for tensor in nodes.tensors(node)}


def _on_host(graph: fx.Graph, place: torch.device) -> set[fx.Node]:
    """The nodes that need nothing from the device. Raises if the host's work cannot be parted."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        others = _devices(node) - {_HOST, place}
        if others:
            raise HostNeedsDevice(f"it uses both {place} and {others.pop()}")
        if _devices(node) != {_HOST} or node.op == "output":
            continue
        is_item = node.target is operator.getitem
        if node.op == "call_function" and not is_item:
            if not nodes.is_aten(node):
                raise HostNeedsDevice(f"it runs {node.target} on the host")
            if nodes.writes_input(node):
                raise HostNeedsDevice("it overwrites a donated tensor on the host")
        if all(source in found for source in node.all_input_nodes if _devices(source)):
            found.add(node)
        elif not is_item:  # attention may return its seed on the host
            raise HostNeedsDevice(f"it brings a tensor to the host, in {node.target}")
    return found


def _part(
    trace: Trace, results: list[fx.Node], effects: set[fx.Node]
) -> tuple[fx.GraphModule, list[int]]:
    """A graph of what some results and the effects of some nodes need; and its inputs."""
    needed = set(results)
    for node in reversed(trace.graph.nodes):
        if node in effects and node.op == "call_function" and _torch.has_effect(node):
            needed.add(node)
        if node in needed and not nodes.is_size(node):
            needed.update(node.all_input_nodes)
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in trace.graph.nodes:
        if node in needed:
            # A size is worked out from its formula later, and needs no tensor to ask.
            copies[node] = graph.node_copy(node, lambda source: copies.get(source))  # type: ignore[arg-type, return-value]
    graph.output([copies[node] for node in results]).meta["section"] = nodes.section(node)
    inputs = [at for at, node in enumerate(trace.inputs) if node in needed]
    return fx.GraphModule(trace.module, graph), inputs


def _move(module: fx.GraphModule, fake_mode: _torch.FakeMode, place: torch.device) -> list[Tensor]:
    """Puts all of a graph on the device. Returns its constants, which become inputs."""
    graph = module.graph
    constants: dict[Any, tuple[Tensor, fx.Node]] = {}
    moved = {node for node in graph.nodes if _HOST in _devices(node)}
    for node in list(graph.nodes):
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", place)
        if node.kwargs.get("pin_memory"):
            node.update_kwarg("pin_memory", False)
        if node.op == "placeholder" and node in moved:
            with fake_mode.inferring():
                node.meta["val"] = nodes.value(node).to(place)
        elif node.op == "get_attr" and nodes.tensors(node):
            key = nodes.fingerprint(module, node)
            if key not in constants:
                constant = operator.attrgetter(node.target)(module).to(place)
                name = f"constant_{len(constants)}"
                example = fake_mode.mode.from_tensor(constant)
                constants[key] = constant, nodes.add_input(graph, name, example)
            nodes.replace(node, constants[key][1])
        elif node.target is aten.lift_fresh_copy.default:
            node.target = aten.clone.default
    nodes.infer_values(graph, fake_mode, moved)
    return [constant for constant, _ in constants.values()]
