"""Python values as JSON and tensors, without pickle."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purestep._checkpoint import migration, tensor_file
from purestep._checkpoint.storage import CheckpointError
from purestep._checkpoint.tensor_file import Stored
from purestep._values import tree

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}
_LONG_LIST = 16
PACKED = "json"


def encode(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """A value as JSON. Its tensors go into ``tensors``; ``where`` names it in errors."""
    if isinstance(value, Tensor | np.ndarray):
        key = f"run/{len(tensors)}"
        if isinstance(value, Tensor):
            tensors[key] = value
        else:
            tensors[key] = torch.from_numpy(value.copy())
        tensor_file.require_storable(tensors[key], where)
        return {"tensor" if isinstance(value, Tensor) else "array": key}
    if isinstance(value, np.integer | np.float16 | np.float32):  # their arithmetic is not Python's
        return {"scalar": [value.dtype.name, encode(value.item(), tensors, where)]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) is list and len(value) >= _LONG_LIST and (bulk := _as_arrays(value)):
        return {bulk[0]: encode(bulk[1], tensors, where)}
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


def _as_arrays(items: list[Any]) -> tuple[str, Any] | None:
    """Floats, or dicts of floats such as a history's, in a form that costs the manifest little."""
    is_table = set(map(type, items)) == {dict}
    numbers = items
    if is_table:
        numbers = list(itertools.chain.from_iterable(map(dict.values, items)))
    if set(map(type, numbers)) != {float}:
        return None
    if not is_table:
        return "floats", np.array(numbers)
    headings: dict[tuple[Any, ...], int] = {}
    rows = [headings.setdefault(tuple(row), len(headings)) for row in items]
    return "table", (list(headings), np.array(rows), np.array(numbers))


def decode(encoded: Any, tensors: Mapping[str, Stored | Tensor]) -> Any:
    """Undo `encode`. Other mappings and dataclasses come back as dicts, named tuples as tuples."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, body),) = encoded.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(item, tensors) for item in body)
    match kind:
        case "tensor" | "array":
            found = tensors[body]
            tensor = found.load() if isinstance(found, Stored) else found
            return tensor if kind == "tensor" else tensor.numpy()
        case "scalar":
            return np.dtype(body[0]).type(decode(body[1], tensors))
        case "floats":
            return decode(body, tensors).tolist()
        case "table":
            headings, rows, numbers = decode(body, tensors)
            numbers = iter(numbers.tolist())
            return [dict(zip(headings[row], numbers, strict=False)) for row in rows]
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


def packed(value: Any, prefix: str, where: str) -> dict[str, Tensor]:
    """A value as tensors alone, for a file of its own. One of them holds the JSON."""
    tensors: dict[str, Tensor] = {}
    text = json.dumps(encode(value, tensors, where), allow_nan=False)
    tensors[PACKED] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    return {prefix + key: tensor for key, tensor in tensors.items()}


def digest(value: Any, where: str) -> str:
    """Equal for two values that a checkpoint would store alike."""
    tensors: dict[str, Tensor] = {}
    encoded = encode(value, tensors, where)
    contents = [(x.dtype, x.shape, tensor_file.checksum(x)) for x in tensors.values()]
    return hashlib.sha256(repr([encoded, contents]).encode()).hexdigest()


def unpacked(tensors: Mapping[str, Stored], prefix: str) -> Any:
    """Undo `packed`. None if there is no such value."""
    if prefix + PACKED not in tensors:
        return None
    own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    return decode(json.loads(own[PACKED].load().numpy().tobytes()), own)


def _stored_type(name: str) -> type:
    cls = tree.NODE_TYPES.get(migration.current_name(name))
    if cls is None:
        raise CheckpointError(
            f"The checkpoint holds a {name}, a class that this program has not defined. Define or "
            "import it under that name before fit. Or go on in a new run_dir, from "
            "ps.load(run_dir, like=state), which leaves the history and the hooks behind."
        )
    return cls
