"""The first weights of a module that has none of its own: from files, or from its initialisers."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module.attributes import joined
from purestep._module.gathering import placement_of
from purestep._module.layout import ModuleLayout, Place, held
from purestep._module.lock import LOCK
from purestep._values import checks, tree
from purestep._values.placement import padded
from purestep._values.randomness import Seeded, derive_key
from purestep._values.state import TrainState
from purestep.parallel._hosts import hosts_of
from purestep.parallel._pretrained import Files, PathLike


def with_first_weights(
    state: TrainState, layout: ModuleLayout, path: PathLike | None, home: torch.device | None
) -> TrainState:
    """A placed state with what the files have, and with values for all else that is on meta.

    No more than one layer is ever whole, and the values do not depend on the mesh.
    """
    tensors, placement = {**state.params, **state.buffers}, placement_of(state)
    real = (tensor.device for tensor in tensors.values() if not tensor.is_meta)
    device = next(real, torch.device("cpu") if home is None else home)
    cuts, found = placement.cuts if placement else {}, {}
    files = None if path is None else Files(path, layout)
    for name in files.found if files else ():
        assert files is not None
        like, cut = tensors[name], cuts.get(name)
        box = cut.box(placement.grid) if cut and placement else None
        part = files.read(name, cut.shape if cut else tuple(like.shape), box)
        found[name] = torch.empty_like(like, device=device).copy_(padded(part, like.shape))
    if files is not None:
        _tell_of_the_missing(state, files, path)
    if missing := [name for name, x in tensors.items() if x.is_meta and name not in found]:
        with LOCK:
            _refuse_lost_attributes(layout)
            for name, whole in _initialised(layout, missing, int(state.seed), device):
                piece = placement.pieces({name: whole})[name] if placement else whole
                found[name] = piece.to(tensors[name].dtype)
    params, buffers = (
        {n: found.get(n, x) for n, x in own.items()} for own in (state.params, state.buffers)
    )
    state = state.replace(params=params, buffers=buffers)
    made = tree.map_tensors(lambda x: torch.ones_like(x, device=device), state.ranks)
    return state.replace(samples=torch.zeros_like(state.samples, device=device), ranks=made)


def _tell_of_the_missing(state: TrainState, files: Files, path: object) -> None:
    absent = [name for name in state.params if name not in files.found]
    if len(absent) == len(state.params):
        raise ValueError(
            f"{path} has none of the model's parameters. It has {tree.listing(files.keys, 3)}, and "
            f"the model has {tree.listing(absent, 3)}. Build the model that was saved there."
        )
    if absent and hosts_of(state).is_first:
        checks.warn(f"{path} does not have {tree.listing(absent)}, so those are not pretrained.")


def _refuse_lost_attributes(layout: ModuleLayout) -> None:
    for prefix, module in layout.modules.items():
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta and not value.requires_grad:
                raise ValueError(
                    f"{joined(prefix, key)} is a plain attribute on the meta device, so it has no "
                    "values. Compute it again off that device, and assign it before make_step."
                )


def _initialised(
    layout: ModuleLayout, names: Collection[str], seed: int, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Runs the initialisers of each layer and of those around it, while only it has memory."""
    own = held(layout.params) | held(layout.buffers)
    blanks = {id(x): _like(x, torch.empty_like(x, device="meta")) for x in own.values()}
    model = ModuleLayout(copy.deepcopy(layout.model, blanks))
    prefixes = {id(module): prefix for prefix, module in model.modules.items()}
    by_layer: dict[str, list[Place]] = {}
    for place in model.params + model.buffers:
        prefix = prefixes[id(place.module)]
        if place.name in names and place.name == joined(prefix, place.key):
            by_layer.setdefault(prefix, []).append(place)
    for prefix, places in by_layer.items():
        blank = held(places)
        for name, _, store, key in places:
            unset = math.nan if blank[name].is_floating_point() else 0
            store[key] = _like(blank[name], torch.full_like(blank[name], unset, device=device))
        given = {name: (x, _torch.version(x)) for name, x in held(places).items()}
        with Seeded(derive_key(seed, 0, f"weights/{prefix}"), device), torch.no_grad():
            _run_initialisers(model, prefix)
        for name, _, store, key in places:
            value, store[key] = store[key], blank[name]
            is_untouched = value is given[name][0] and _torch.version(value) == given[name][1]
            if value.is_meta or (
                value.isnan().any() if value.is_floating_point() else is_untouched
            ):
                raise ValueError(
                    f"{name} is on the meta device, and no initialiser sets it. Set it in a method "
                    "reset_parameters() of its module, give the module a tensor with values in "
                    "its place, or pass init weights= that have it."
                )
            yield name, value.detach().to(device)


def _like(own: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, own.requires_grad) if isinstance(own, nn.Parameter) else values


def _run_initialisers(model: ModuleLayout, prefix: str) -> None:
    """In the order of construction: torch's from the inside out, and then Hugging Face's."""
    keys = prefix.split(".") if prefix else []
    around = [model.modules[".".join(keys[:depth])] for depth in reversed(range(len(keys) + 1))]
    for module in around:
        for method in ("reset_parameters", "_reset_parameters"):
            getattr(module, method, lambda: None)()
    for at, module in enumerate(around):
        found = (getattr(outer, "_init_weights", None) for outer in around[at:])
        if initialise := next(filter(None, found), None):
            initialise(module)
