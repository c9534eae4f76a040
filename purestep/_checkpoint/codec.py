"""Python values as JSON and tensors, without pickle."""

from __future__ import annotations

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep._checkpoint import migration
from purestep._checkpoint.storage import CheckpointError
from purestep._values import tree

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


def encode(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """A value as JSON. Its tensors go into ``tensors``; ``where`` names it in errors."""
    if isinstance(value, Tensor | np.ndarray):
        key = f"run/{len(tensors)}"
        tensors[key] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor" if isinstance(value, Tensor) else "array": key}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    name = tree.stored_name(type(value))
    if name in tree.NODE_TYPES:
        return {"node": [name, encode(vars(value), tensors, where)]}
    if isinstance(value, Mapping):
        pairs = [
            (encode(k, tensors, where), encode(v, tensors, f"{where}[{k!r}]"))
            for k, v in value.items()
        ]
        return {"dict": pairs}
    for kind, cls in _COLLECTIONS.items():
        if isinstance(value, cls):
            return {kind: [encode(item, tensors, where) for item in value]}  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(value):
        return encode(
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, tensors, where
        )
    raise TypeError(
        f"{where} holds a {type(value).__name__}, which a checkpoint cannot store without pickle. "
        "Use tensors, arrays, numbers, strings, lists, tuples and dicts."
    )


def decode(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Undo `encode`. Other mappings and dataclasses come back as dicts, named tuples as tuples."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, body),) = encoded.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(item, tensors) for item in body)
    match kind:
        case "tensor":
            return tensors[body]
        case "array":
            return tensors[body].numpy()
        case "float":
            return float(body)
        case "bytes":
            return base64.b64decode(body)
        case "dict":
            return {decode(key, tensors): decode(value, tensors) for key, value in body}
        case "node":
            value: Any = object.__new__(_stored_type(body[0]))
            # As in pickle, a class whose fields have changed reads its old ones in __setstate__.
            getattr(value, "__setstate__", vars(value).update)(decode(body[1], tensors))
            return value
    raise ValueError(f"unknown kind of value {kind!r}")


def _stored_type(name: str) -> type:
    if (cls := tree.NODE_TYPES.get(migration.current_name(name))) is None:
        raise CheckpointError(
            f"The checkpoint holds a {name}, a class that this program has not defined. Define or "
            "import it under that name before fit. Or go on in a new run_dir, from "
            "ps.load(run_dir, like=state), which leaves the history and the hooks behind."
        )
    return cls
