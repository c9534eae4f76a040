"""The leaves of a checkpoint in an earlier format version, as the current version has them."""

from __future__ import annotations

import re
from typing import Any

import torch

_LEARNING_RATE = re.compile(r"(|.*/)hyper/(?:constants|scheduled)/lr", re.DOTALL)


def upgraded(leaves: dict[str, Any], version: int) -> dict[str, Any]:
    return _with_joined_counts(leaves) if version < 2 else leaves


def _with_joined_counts(leaves: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has ``slots/<name>/step`` for each parameter, where version 2 has ``counts``."""
    leaves = dict(leaves)
    for optimizer in [match[1] for path in leaves if (match := _LEARNING_RATE.fullmatch(path))]:
        slots = f"{optimizer}slots/"
        names = sorted(
            path.removeprefix(slots).removesuffix("/step")
            for path in leaves
            if path.startswith(slots) and path.endswith("/step")
        )
        # The "step" of from_torch, whose slots have "_started", is torch's own and stays.
        if names and f"{slots}{names[0]}/_started" not in leaves:
            steps = [leaves.pop(f"{slots}{name}/step") for name in names]
            leaves[f"{optimizer}counts"] = torch.stack(steps, dim=-1)  # a population's axis leads
    return leaves
