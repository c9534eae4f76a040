"""The state of `from_torch`, from and to an optimizer object of the user's own."""

from __future__ import annotations

import copy
import functools
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.transform_state import EVALUATED, TransformState
from purestep.optim._interop import slot_format
from purestep.optim._interop.inventory import (
    STATE,
    Inventory,
    Notes,
    Restoration,
    UnstorableError,
    label,
    owner,
)
from purestep.optim._interop.paired_moments import count_device
from purestep.optim._interop.recipe import Params, has_modes, quietly
from purestep.optim._interop.slot_format import RATE, STARTED, Slot, cells, slots_of, with_slots

_GROUP = repr("param_groups"), "0"
_TORCHS = re.compile(r"'(defaults|_optimizer_\w+_hooks|_opt_called|_zero_grad_profile_name)'")


def is_wrapped(part: TransformState) -> bool:
    return any(STARTED in slot for slot in part.slots.values())


def _require_whole(part: TransformState, optimizer: Any, params: Params) -> None:
    """What an optimizer keeps for all its parameters together cannot be split or joined."""
    groups = optimizer.param_groups
    if len(groups) != 1 or {*groups[0]["params"]} != {params.get(name) for name in part.slots}:
        raise UnstorableError(
            "it keeps values for all its parameters together, so it needs one group with just "
            f"those that the state gives to its from_torch: {tree.listing(part.slots)}"
        )
    _, made_by = slot_format.read({None: slots_of(part)[None]}, {}).entries[()]
    if made_by != label(type(optimizer)):
        raise UnstorableError(f"the state is that of a {made_by}")


@torch.no_grad()
def imported(part: TransformState, optimizer: Any, params: Params) -> TransformState:
    """``params`` are those of the optimizer that the part trains, by name."""
    slots = slots_of(part)
    if None in slots:
        _require_whole(part, optimizer, params)
        notes = _all_but_settings(Inventory(optimizer, params), part)
        rate = float(optimizer.param_groups[0].get("lr", 0))
        slots[None] = slots[None] | {RATE: torch.full_like(slots[None][RATE], rate)}
    else:
        _require_same_keys(part, optimizer, params)
        state = {p: own for p in params.values() if (own := optimizer.state.get(p))}
        found = Inventory(types.SimpleNamespace(state=state), params)
        entries = {p: entry for p, entry in found.entries.items() if p[:1] == (STATE,) and owner(p)}
        notes = Notes(entries, found.tensors)
        slots = {name: slots[name] for name in params}
    slots = slot_format.written(slots, notes, copy=True)
    for name, weight in _evaluated(optimizer, params).items():
        slots[name][EVALUATED] = torch.empty_like(slots[name][EVALUATED]).copy_(weight)
    return with_slots(part, slots_of(part) | slots)


def _all_but_settings(found: Inventory, part: TransformState) -> Notes:
    """There is no new optimizer to compare with, so this notes all that the state does not set."""
    settings = (part.hyper.constants | part.hyper.scheduled).keys()
    left = {(*_GROUP, repr(key)) for key in ("params", "initial_lr", *settings - {"lr"})}
    entries = {
        path: entry
        for path, entry in found.entries.items()
        if path[:3] not in left and entry[0] != "kept" and not _TORCHS.fullmatch("".join(path[:1]))
    }
    return Notes(entries, found.tensors)


def _require_same_keys(part: TransformState, optimizer: Any, params: Params) -> None:
    for name, param in params.items():
        theirs = optimizer.state.get(param, {})
        ours = cells(part.slots[name])
        if theirs and theirs.keys() != ours.keys():
            raise UnstorableError(
                f"for {name} it keeps {tree.listing(theirs)}, but the state keeps "
                f"{tree.listing(ours) or 'nothing'}"
            )


def _evaluated(optimizer: Any, params: Params) -> Params:
    """The weights that a schedule-free optimizer evaluates with. It asks a copy."""
    if not has_modes(optimizer):
        return {}
    twin, copies = copy.deepcopy((optimizer, params))
    quietly(twin.train)
    if not all(torch.equal(copies[name], param) for name, param in params.items()):
        raise UnstorableError("it is in eval mode; call its train() before the step's init()")
    quietly(twin.eval)
    return copies


def exporter(
    part: TransformState, optimizer: Any, params: Params, weights: Params
) -> Callable[[], None]:
    """Checks that the optimizer can take the part, and gives the function that puts it there."""
    if None in slots_of(part):
        _require_whole(part, optimizer, params)
        notes = slot_format.read(slots_of(part), {})
        return functools.partial(_put_notes, notes, optimizer, params, weights)
    _require_same_keys(part, optimizer, params)
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    states = {p: _plain(part.slots[name], optimizer, groups[p], p) for name, p in params.items()}
    return functools.partial(put_states, optimizer, states)


def put_states(optimizer: Any, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
    for param, own in states.items():
        optimizer.state.pop(param, None)
        if own:
            optimizer.state[param] = dict(own)


def _plain(slot: Slot, optimizer: Any, group: Any, param: Tensor) -> dict[str, Any]:
    """A plain slot as ``optimizer.state[param]``."""
    old = optimizer.state.get(param, {})
    if not slot[STARTED]:  # Adagrad relies on what its constructor made
        if old.get("step", 1):
            return {}
        return old
    own: dict[str, Any] = {}
    for key, cell in cells(slot).items():
        # A Python number is in a scalar of the widest dtype.
        is_wide = cell.dtype in (torch.int64, torch.float64) and cell.dtype is not param.dtype
        if key in old:
            is_number = not isinstance(old[key], Tensor)
        else:
            is_number = is_wide and not cell.ndim and not _is_torchs(optimizer)
        if key in ("step", "mu_product"):
            device = count_device(group, param)
        else:
            device = param.device
        if cell.ndim and cell.is_floating_point():
            dtype = param.dtype
        else:
            dtype = cell.dtype
        own[key] = cell.item() if is_number else cell.to(device, dtype, copy=True)
    return own


def _is_torchs(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


@torch.no_grad()
def _put_notes(notes: Notes, optimizer: Any, params: Params, weights: Params) -> None:
    if has_modes(optimizer):
        quietly(optimizer.train)
    for param in params.values():
        optimizer.state.pop(param, None)
    # The optimizer's helpers, which it may not have made yet.
    beside = vars(sys.modules[type(optimizer).__module__]).values()
    known = {label(value): value for value in beside if isinstance(value, type)}
    Restoration(Inventory(optimizer, params), notes, known, ()).apply()
    if has_modes(optimizer):  # its weights are a part of its state
        for name, param in params.items():
            param.copy_(weights[name])
        quietly(optimizer.eval)
