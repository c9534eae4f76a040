"""Reading a plan for tensor parallelism: which layers are sliced, and along which axis."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from purestep._module.layout import ModuleLayout, Place
from purestep._values import tree
from purestep.parallel import _peft

COLUMNS = "colwise"
COLUMNS_JOINED = "colwise_gather_output"
ROWS = "rowwise"
ROWS_OF_FULL = "rowwise_split_input"
SHARED = "replicated_with_grad_allreduce"
_TABLE = "embedding_rowwise"  # stays whole on this axis, which gives the same numbers
_WEIGHT_AXES = {COLUMNS: 0, COLUMNS_JOINED: 0, ROWS: 1, ROWS_OF_FULL: 1}
_STYLES = (*_WEIGHT_AXES, SHARED, _TABLE)


class Resolved(NamedTuple):
    """The styles by module, the sliced axis by parameter, and the biases to add only once."""

    styles: dict[str, str]
    axes: dict[str, int]
    once: frozenset[str]


def checked(plan: object) -> dict[str, str]:
    if not (isinstance(plan, Mapping) and all(isinstance(x, str) for x in (*plan, *plan.values()))):
        raise TypeError(
            "plan must be a dict from globs of modules' names to styles, such as "
            f"{{'*.up': 'colwise', '*.down': 'rowwise'}}, not {plan!r:.80}."
        )
    for glob, style in plan.items():
        if style not in _STYLES:
            raise ValueError(
                f"The plan gives {glob!r} the style {style!r}, but purestep has only "
                f"{', '.join(_STYLES)}. Pass a plan= of those, or use shards= alone."
            )
    return dict(plan)


def resolved(layout: ModuleLayout, plan: Mapping[str, str] | None, size: int) -> Resolved:
    if size == 1:
        return Resolved({}, {}, frozenset())
    styles = {}
    axes = {}
    once = set()
    places: dict[str, list[Place]] = {}
    for place in layout.params:
        places.setdefault(place.name, []).append(place)
    for name, style in _styles(layout, plan, size).items():
        module = layout.modules[name]
        own = {place.key: place.name for place in layout.params if place.module is module}
        is_tied = any(len(places[param]) > 1 for param in own.values())
        # An output layer that is tied to the embedding stays whole with it.
        if style == _TABLE or (is_tied and style == COLUMNS_JOINED):
            continue
        styles[name] = style
        if style == SHARED:
            continue
        axis = _WEIGHT_AXES[style]
        problem = _obstacle(module, own, axis, size, is_tied)
        if problem:
            raise ValueError(
                f"The plan makes {name} {style}, but {problem}. Leave it and its counterpart out "
                "of plan=, or use shards= in place of tensor=."
            )
        axes[own["weight"]] = axis
        if "bias" in own and axis == 0:
            axes[own["bias"]] = 0
        elif "bias" in own:
            once.add(own["bias"])
    if not axes:
        raise ValueError("The plan slices no layer. Give some 'colwise' and some 'rowwise'.")
    return Resolved(styles, axes, frozenset(once))


def _obstacle(
    module: nn.Module, own: Mapping[str, str], axis: int, size: int, is_tied: bool
) -> str | None:
    """Why a module cannot be sliced, or None if it can."""
    if type(module).forward is not nn.Linear.forward or "weight" not in own:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        return f"it is a {kind}, and only a plain nn.Linear can be sliced"
    if is_tied:
        return "it shares a parameter with another layer"
    features: Any = module.in_features if axis else module.out_features
    if features % size:
        return f"tensor={size} does not divide its {features} features"
    return None


def _styles(layout: ModuleLayout, plan: Mapping[str, str] | None, size: int) -> dict[str, str]:
    """By module. The first glob that matches decides."""
    for glob in plan or ():
        if not any(_matches(name, glob) for name in layout.modules):
            linear = [name for name, part in layout.modules.items() if isinstance(part, nn.Linear)]
            raise ValueError(
                f"The glob {glob!r} of plan= matches no module. The linear layers are: "
                f"{tree.listing(linear, 12)}."
            )
    rules = _models_own(layout.model, size) if plan is None else plan
    styles: dict[str, str] = {}
    for name, module in layout.modules.items():
        matching = [glob for glob in rules if _matches(name, glob)]
        if not matching:
            continue
        style = rules[matching[0]]
        parts = [name]
        if style in _WEIGHT_AXES:
            parts = _peft.linear_parts(name, module, _WEIGHT_AXES[style])
        for part in parts:
            styles.setdefault(part, style)
    return styles


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name.removeprefix(_peft.PREFIX), glob)


def _models_own(model: nn.Module, size: int) -> dict[str, str]:
    plan = getattr(model, "tp_plan", None)
    if not plan:
        raise ValueError(
            f"tensor={size} needs a plan=, as this {type(model).__name__} has no tp_plan of its "
            "own. Pass one such as {'*.up': 'colwise', '*.down': 'rowwise'}."
        )
    for key in ("num_attention_heads", "num_key_value_heads"):
        heads = getattr(getattr(model, "config", None), key, None)
        if heads and heads % size:
            raise ValueError(
                f"tensor={size} does not divide the model's {key}={heads}. Use a tensor= that "
                "does, and shards= for the rest."
            )
    return checked(plan)
