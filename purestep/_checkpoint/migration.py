"""What earlier releases saved or pickled, as this one has it."""

from __future__ import annotations

import importlib
import itertools
import re
import sys
from typing import Any

import torch

from purestep._checkpoint.tensor_file import Stored
from purestep._values.roles import frozen_names

_LEARNING_RATE = re.compile(r"(|.*/)hyper/(?:constants|scheduled)/lr", re.DOTALL)
_EXAMPLES = re.compile(r"((?:.*/)?pending/(?:(?!sums/|used/)[^/]+/)?)examples", re.DOTALL)


_MOVED_MODULES = {
    "_math": "_step",
    "_math.ema": "_step.ema",
    "_math.precision": "_step.precision",
    "_math.window": "_values.window",
    "_step.accumulation": "_values.pending",
    "_step.replicas": "parallel._data_parallel",
    "_loop.console": "loggers._console",
    "_loop.csv_logger": "loggers._csv",
    "_loop.hook": "hooks._hook",
    "_loop.logger": "loggers._logger",
    "_loop.storage": "_checkpoint.storage",
    "_loop.tensorboard": "loggers._tensorboard",
    "_loop.wandb_logger": "loggers._wandb",
    "_values.persistence": "_values.roles",
    "_values.tracing": "_tracing.context",
}


def alias_moved_modules() -> None:
    """A pickle names a class by the module that it was in when it was written."""
    for old, new in _MOVED_MODULES.items():
        sys.modules[f"purestep.{old}"] = importlib.import_module(f"purestep.{new}")


def current_name(stored: str) -> str:
    """Version 1 has a class's module in its name: ``purestep._loop.tally.Sum``."""
    return re.sub(r"^purestep\.[a-z_.]+\.", "purestep.", stored)


def upgraded(leaves: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        return _with_joined_counts(leaves)
    return leaves


def with_parts_of(like: Any, leaves: dict[str, Any], version: int) -> dict[str, Any]:
    """Before version 4, a quantized weight's scales were not saved, and the module's were used."""
    frozen = frozen_names(like) if version < 4 else ()
    lacking = [name for name in frozen if f"params/{name}" not in leaves]
    added = {}
    for name in lacking:
        owners = itertools.accumulate(name.split("."), "{}.{}".format)
        if any(f"params/{owner}" in leaves for owner in owners):
            added[f"params/{name}"] = Stored.of(like.params[name])
            if name in like.ema:
                added[f"ema/{name}"] = added[f"params/{name}"]
    return leaves | added


def notes_for(ranks: list[dict[str, Any]], version: int) -> dict[str, Any]:
    """Before version 4, a scalar loss was weighted by its batch's size, whatever it had counted."""
    found = (_EXAMPLES.fullmatch(path) for leaves in ranks if version < 4 for path in leaves)
    return {
        f"{match[1]}by_examples": True
        for match in filter(None, found)
        if any(leaves[match[0]].load().any() for leaves in ranks if match[0] in leaves)
    }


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
            steps = [leaves.pop(f"{slots}{name}/step").load() for name in names]
            # A population's axis leads.
            leaves[f"{optimizer}counts"] = Stored.of(torch.stack(steps, dim=-1))
    return leaves
