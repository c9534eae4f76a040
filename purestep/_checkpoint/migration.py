"""What earlier releases saved or pickled, as this one has it."""

from __future__ import annotations

import importlib
import itertools
import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep import pickled
from purestep._checkpoint.tensor_file import InFile
from purestep._values.state import FIELDS, Names, TrainState, frozen_names, plain_parts

_LEARNING_RATE = re.compile(r"(|.*/)hyper/(?:constants|scheduled)/lr", re.DOTALL)
PENDING_EXAMPLES = re.compile(r"((?:.*/)?pending/(?:(?!sums/|used/)[^/]+/)?)examples", re.DOTALL)

OLD_NAMES = {
    "_loop.tally": ["Last", "Sum"],
    "_math": [],
    "_math.precision": ["LossScale"],
    "_step.accumulation": ["Pending"],
    "_step.precision": ["LossScale"],
    "_values.meters": ["Mean"],
    "_values.pending": ["Pending"],
    "_values.persistence": ["NonPersistent"],
    "_values.placement": ["Axis", "Cut", "Grid", "Placement"],
    "_values.ranks": ["Ranks", "Shard"],
    "_values.roles": ["Names"],
    "_values.rows": ["Rows"],
    "_values.state": ["_assemble"],
    "_values.transform_state": ["Hyperparams", "TransformState"],
    "_values.tree": ["FrozenMap"],
    "curvature._layers": ["Layer"],
    "curvature._method": ["CurvatureState"],
    "metrics": [
        "BinnedAUC",
        "ClassScore",
        "ConfusionMatrix",
        "ExactAUC",
        "NormalizedEntropy",
        "Perplexity",
    ],
    "metrics._torchmetrics": ["Extreme", "Kept", "MergedTorchmetric", "Summed", "Torchmetric"],
    "optim._hyperparams": ["Hyperparams", "TransformState"],
    "optim._stateful_schedules": ["PlateauState", "_PlateauRule"],
}
"""The private names in states that were pickled before format 4, by the modules that had them."""


def restore_old_names() -> None:
    """Lets the unpickler find each of `OLD_NAMES`, wherever its class is now."""
    renamed = {"Cut": pickled.CLASSES["ShardSpec"], "NonPersistent": Names, "_assemble": _old_state}
    for path, names in OLD_NAMES.items():
        try:
            module = importlib.import_module(f"purestep.{path}")
        except ModuleNotFoundError:
            module = types.ModuleType(f"purestep.{path}")
            sys.modules[module.__name__] = module
        for name in names:
            setattr(module, name, renamed.get(name) or pickled.CLASSES[name])


def _old_state(non_persistent: Any, values: Iterable[Any], frozen: Any = None) -> TrainState:
    """A state pickled before format 4. That held a frozen wrapper, and not the tensors in it."""
    fields = dict(zip(FIELDS, values, strict=True))
    params = fields["params"]
    wrappers = {name for name in frozen or () if hasattr(params.get(name), "__tensor_flatten__")}

    def with_parts(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # The parts come last, as in a state from init.
        found = {name: weight for name, weight in weights.items() if name not in wrappers}
        for name in filter(wrappers.__contains__, weights):
            found.update(plain_parts(name, weights[name]))
        return found

    if wrappers:
        frozen = Names(sorted(with_parts({name: params[name] for name in frozen})))
        fields.update(params=with_parts(params), ema=with_parts(fields["ema"]))
    state = TrainState(**fields)
    vars(state).update(_non_persistent=non_persistent, _frozen=frozen)
    return state


def current_name(stored: str) -> str:
    """Version 1 has a class's module in its name: ``purestep._loop.tally.Sum``."""
    return re.sub(r"^purestep\.[a-z_.]+\.", "purestep.", stored)


def upgraded(leaves: dict[str, Any], version: int) -> dict[str, Any]:
    """A checkpoint's leaves, by the paths that they have now."""
    if version < 2:
        return _with_joined_counts(leaves)
    return leaves


def with_parts_of(like: Any, leaves: dict[str, Any], version: int) -> dict[str, Any]:
    """Before version 4, a quantized weight's scales were not saved, and the module's were used."""
    if version >= 4:
        return leaves
    frozen = frozen_names(like)
    lacking = [name for name in frozen if f"params/{name}" not in leaves]
    added = {}
    for name in lacking:
        owners = itertools.accumulate(name.split("."), "{}.{}".format)
        if any(f"params/{owner}" in leaves for owner in owners):
            added[f"params/{name}"] = InFile.of(like.params[name])
            if name in like.ema:
                added[f"ema/{name}"] = added[f"params/{name}"]
    return leaves | added


def notes_for(ranks: list[dict[str, Any]], version: int) -> dict[str, Any]:
    """Before version 4, a scalar loss was weighted by its batch's size, whatever it had counted."""
    if version >= 4:
        return {}
    found = (PENDING_EXAMPLES.fullmatch(path) for leaves in ranks for path in leaves)
    return {
        f"{match[1]}by_examples": True
        for match in filter(None, found)
        if any(leaves[match[0]].load().any() for leaves in ranks if match[0] in leaves)
    }


def _with_joined_counts(leaves: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has ``slots/<name>/step`` for each parameter, where version 2 has ``counts``."""
    leaves = dict(leaves)
    rates = filter(None, map(_LEARNING_RATE.fullmatch, leaves))
    for optimizer in [match[1] for match in rates]:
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
            leaves[f"{optimizer}counts"] = InFile.of(torch.stack(steps, dim=-1))
    return leaves
