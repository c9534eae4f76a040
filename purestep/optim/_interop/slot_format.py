"""An optimizer's notes as a fixed set of tensors: a slot for each parameter, and a common one.

Each tensor has a cell of its own in its parameter's slot. All else is JSON in the bytes of
``_notes``. A *plain* slot has no ``_notes``: it mirrors ``optimizer.state[param]`` key for key,
numbers included, which is enough for all of ``torch.optim``.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.scalars import as_scalar
from purestep._values.transform_state import EVALUATED, TransformState
from purestep.optim._interop.inventory import (
    NUMBERS,
    STATE,
    Notes,
    Path,
    UnstorableError,
    is_direct,
    label,
    number_entry,
    owner,
    small_entry,
    spelled,
    tensor_entry,
)

Slot = dict[str, Tensor]
Slots = dict[str | None, Slot]
"""By parameter. None has what belongs to no parameter, unless the slots are plain."""

STARTED = "_started"  # torch builds a parameter's state on its first update, not before
NOTES = "_notes"
RATE = "_rate"  # in the common slot: the lr that the optimizer was last given
COMMON = "_optimizer"
"""Where the common slot is, in the memory of a state's `Hyperparams`."""
_RESERVED = (STARTED, NOTES, RATE, EVALUATED)


def slots_of(state: TransformState) -> Slots:
    slots: Any = state.slots
    if COMMON not in state.hyper.memory:
        return dict(slots)
    return slots | {None: state.hyper.memory[COMMON]}


def with_slots(state: TransformState, slots: Slots) -> TransformState:
    memory = dict(state.hyper.memory)
    if None in slots:
        memory[COMMON] = slots[None]
    each = {name: slot for name, slot in slots.items() if name is not None}
    hyper = dataclasses.replace(state.hyper, memory=memory)
    return dataclasses.replace(state, hyper=hyper, slots=each)


def cell_name(path: Path) -> str:
    """The key in its slot for the tensor at a path. It is stored data."""
    keys = [key.strip("'") for key in path if key[0] not in "@#"]
    if path[0] == STATE and owner(path) and len(keys) > 1:
        keys = keys[1:]
    name = ".".join(keys)
    if name in _RESERVED:
        return f"state.{name}"
    return name


def cells(slot: Slot) -> Slot:
    return {key: cell for key, cell in slot.items() if key not in _RESERVED}


def by_owner(notes: Notes) -> dict[str | None, Notes]:
    parts: dict[str | None, Notes] = {}
    for path, entry in notes.entries.items():
        part = parts.setdefault(owner(path), Notes({}, {}))
        part.entries[path] = entry
        if path in notes.tensors:
            part.tensors[path] = notes.tensors[path]
    return parts


def read(slots: Slots, numbers: Mapping[str, type]) -> Notes:
    """The notes in some slots. ``numbers`` has the keys of plain slots that are not tensors."""
    notes = Notes({}, {})
    for name, slot in slots.items():
        if NOTES in slot:
            _read_noted(slot, notes)
        elif slot[STARTED] and cells(slot):
            notes.entries[STATE, f"@{name}"] = ["dict", label(dict)]
            for key, cell in cells(slot).items():
                path = STATE, f"@{name}", repr(key)
                if key in numbers:
                    notes.entries[path] = number_entry(numbers[key](cell.item()))
                else:
                    notes.entries[path] = tensor_entry(cell)
                    notes.tensors[path] = cell
    return notes


def _read_noted(slot: Slot, notes: Notes) -> None:
    text = slot[NOTES].cpu().numpy().tobytes().rstrip(b"\0")
    for keys, entry in json.loads(text or "[]"):
        path = tuple(keys)
        notes.entries[path] = entry
        if entry and entry[0] in ("tensor", "array", "generator"):
            cell = slot[cell_name(path)]
            size = math.prod(entry[2])
            notes.tensors[path] = cell if cell.numel() == size else cell.flatten()[:size]


def written(slots: Slots, notes: Notes, *, copy: bool) -> Slots:
    """Slots like these that hold the notes. Without ``copy``, they may take the notes' tensors."""
    parts = by_owner(notes)
    strays = [part for name, part in parts.items() if name not in slots]
    if strays:
        raise _no_room(next(iter(strays[0].entries)))
    new = {}
    for name, slot in slots.items():
        part = parts.get(name, Notes({}, {}))
        write = _noted if NOTES in slot else _plain
        new[name] = slot | write(slot, part, copy)
    return new


def _no_room(path: Path, value: object = None) -> UnstorableError:
    what = "has changed"
    if value is not None:
        what = f"has become {tree.describe(value)}"
    return UnstorableError(
        f"{spelled(path)} {what}, and the state has no room for that, as its first updates did "
        "not show it"
    )


def _plain(slot: Slot, notes: Notes, copy: bool) -> Slot:
    """The new cells of a plain slot."""
    new = {}
    for path, entry in notes.entries.items():
        if len(path) == 2 and path[0] == STATE:
            continue
        cell = slot.get(cell_name(path)) if is_direct(path) and entry else None
        value = notes.tensors.get(path)
        if cell is not None and entry[0] in NUMBERS:
            value = as_scalar(NUMBERS[entry[0]](entry[1]), cell.device)
        if cell is None or value is None or value.shape != cell.shape or not _fits(value, cell):
            raise _no_room(path, value)
        new[cell_name(path)] = _filled(cell, value, copy)
    is_whole = new.keys() == cells(slot).keys()
    if new and not is_whole and slot[STARTED]:
        raise UnstorableError(f"it has dropped {tree.listing(cells(slot).keys() - new.keys())}")
    # A part of a state is what the constructor made, for a parameter that has had no gradient.
    started = {STARTED: torch.full_like(slot[STARTED], is_whole)}
    if not is_whole:
        return started
    return new | started


def _noted(slot: Slot, notes: Notes, copy: bool) -> Slot:
    """The new cells of a slot with ``_notes``."""
    new = {}
    entries = dict(notes.entries)
    for path, tensor in notes.tensors.items():
        name = cell_name(path)
        if name in slot and name not in new and _fits(tensor, slot[name]):
            new[name] = _filled(slot[name], tensor, copy)
            continue
        entry = small_entry(tensor) if entries[path][0] == "tensor" else None
        if not entry:
            raise _no_room(path, tensor)
        entries[path] = entry
    text = json.dumps(list(entries.items()), separators=(",", ":"))
    room = len(slot[NOTES])
    if len(text) > room:
        last = spelled(next(reversed(entries)))
        raise UnstorableError(f"its Python values, such as {last}, have outgrown {room} bytes")
    padded = bytearray(text.encode().ljust(room, b"\0"))
    new[NOTES] = torch.frombuffer(padded, dtype=torch.uint8).to(slot[NOTES].device, copy=True)
    return new | {STARTED: torch.ones_like(slot[STARTED])}


def _fits(tensor: Tensor, cell: Tensor) -> bool:
    is_exact = tensor.dtype is cell.dtype or (
        torch.promote_types(tensor.dtype, cell.dtype) is cell.dtype
        and (tensor.is_floating_point() or cell.dtype is torch.float64)
    )
    return is_exact and tensor.numel() <= cell.numel()


def _filled(cell: Tensor, tensor: Tensor, copy: bool) -> Tensor:
    """A tensor like the cell that holds this one; a smaller one at its start."""
    if tensor.numel() < cell.numel():
        flat = cell.new_zeros(cell.numel())
        flat[: tensor.numel()] = tensor.flatten()
        tensor = flat
    tensor = tensor.reshape(cell.shape)
    is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes
    if not copy and is_whole and tensor.stride() == cell.stride():
        return tensor.to(cell)
    return torch.empty_like(cell).copy_(tensor)
