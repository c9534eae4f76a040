"""Making sure that a checkpoint can hold what a hook, a logger or a loader wants kept."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purestep._checkpoint import codec
from purestep._values import checks


def _encoded(name: str, value: Any) -> tuple[Any, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    encoded = codec.encode(value, tensors, where := f"{name}.state_dict()")
    if any(tensor.layout is not torch.strided or tensor.is_meta for tensor in tensors.values()):
        raise TypeError(f"{where} holds a sparse or meta tensor. A checkpoint stores dense ones.")
    return encoded, tensors


def check(name: str, state_dict: Callable[[], Any]) -> None:
    """Before the first step, so that no work is at stake."""
    try:
        value = state_dict()
    except Exception as error:  # no more than a warning, as it may work once there are steps
        checks.warn(
            f"{name}.state_dict() raises before the first step, so an early checkpoint would "
            f"fail. Make it work from the start. {type(error).__name__}: {error}"
        )
    else:
        _encoded(name, value)


def taken(name: str, state_dict: Callable[[], Any], ending: BaseException | None) -> Any:
    """If an error is ``ending`` the run, a value that fails is None, so that the rest is saved."""
    try:
        _encoded(name, value := state_dict())
        return value
    except Exception:
        if ending is None:
            raise
        ending.add_note(f"The checkpoint lacks {name}.state_dict(), which could not be saved.")
        return None


def portable(value: Any) -> Any:
    """As a checkpoint gives it back: on the host, and of types that can be sent to another rank."""
    encoded, tensors = _encoded("", value)
    return codec.decode(encoded, {key: tensor.detach().cpu() for key, tensor in tensors.items()})


def digest(value: Any) -> bytes:
    encoded, tensors = _encoded("", value)
    total = hashlib.sha256(repr(encoded).encode())
    for tensor in tensors.values():
        total.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return total.digest()
