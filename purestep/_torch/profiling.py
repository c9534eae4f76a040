"""Counting FLOPs, and reading a profile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def flop_formula(operator: Any) -> Callable[..., Any] | None:
    """It takes an ATen operator's arguments, and its result as ``out_val``."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(getattr(operator, "overloadpacket", None))


def allocations(profile: Any, device: torch.device) -> list[tuple[float, int]]:
    """On the clock of a profile's events, when the memory in use changed, and by how many bytes."""
    results = profile.profiler.kineto_results
    events = [event for event in results.events() if event.name() == "[memory]"]
    own = (event for event in events if event.device_type().name.lower() == device.type)
    start = results.trace_start_ns()
    changes = [((event.start_ns() - start) / 1000, event.nbytes()) for event in own]
    return sorted(changes, key=lambda change: change[0])
