"""Parting a graph's work on the host's counters from its work on a device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from purestep._transforms.passes import is_scalar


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
    if len(accelerators) != 1 or not all(map(is_scalar, from_host)):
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
