"""The first weights of a module that has none of its own: from files, or from its initialisers."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._hosts import Hosts, hosts_of
from purestep._module.gathering import placement_of
from purestep._module.layout import ModuleLayout, Place, held
from purestep._module.lock import LOCK
from purestep._module.snapshot import joined
from purestep._tracing.following import Origin, origin
from purestep._values import checks, tree
from purestep._values.placement import padded
from purestep._values.randomness import Seeded, derive_key
from purestep._values.state import TrainState, frozen_names
from purestep.parallel import _peft
from purestep.parallel._pretrained import Files, Weights

_INITIALISERS = ("reset_parameters", "_reset_parameters", "_init_weights")


def with_first_weights(
    state: TrainState, layout: ModuleLayout, weights: Weights | None, home: torch.device | None
) -> TrainState:
    """A placed state with what the files have, and with values for all else that is on meta.

    No more than one layer is ever held in full, and the values do not depend on the mesh.
    """
    tensors = {**state.params, **state.buffers}
    placement = placement_of(state)
    real = (tensor.device for tensor in tensors.values() if not tensor.is_meta)
    if home and layout.is_on_meta():
        device = home
    else:
        device = next(real, torch.device("cpu"))
    found = {}
    if weights is not None:
        found = _read(state, layout, weights, device)
    else:
        frozen = [name for name in frozen_names(state) if tensors[name].is_meta]
        if frozen:
            names = tree.listing(frozen, 3)
            _warn(state, f"The frozen {names} will stay random. Pass init weights=.")

    missing = [name for name, x in tensors.items() if x.is_meta and name not in found]
    if missing:
        with LOCK:
            _refuse_lost_attributes(layout)
            for name, value in _initialised(layout, missing, int(state.seed), device):
                if placement is not None:
                    value = placement.shards({name: value})[name]
                found[name] = value.to(tensors[name].dtype)

    return state.replace(
        params={name: found.get(name, x).to(device) for name, x in state.params.items()},
        buffers={name: found.get(name, x).to(device) for name, x in state.buffers.items()},
        samples=torch.zeros_like(state.samples, device=device),
        ranks=tree.map_tensors(lambda x: torch.ones_like(x, device=device), state.ranks),
    )


def _read(
    state: TrainState, layout: ModuleLayout, weights: Weights, device: torch.device
) -> dict[str, Tensor]:
    """This rank's shards of all that the files have."""
    tensors = {**state.params, **state.buffers}
    placement = placement_of(state)
    found = {}
    files = _same_on_all_ranks(hosts_of(state), weights, layout)
    _tell_of_misfits(state, layout, files)
    wanted: dict[str, Any] = {name: (tuple(tensors[name].shape), None) for name in files.found}
    if placement is not None:
        for name in wanted.keys() & placement.specs.keys():
            spec = placement.specs[name]
            wanted[name] = spec.shape, spec.box(placement.grid)
    for name, part in files.read(wanted):
        like = tensors[name]
        can_cast = all(x.is_floating_point() and x.itemsize > 1 for x in (part, like))
        if part.dtype != like.dtype and not can_cast:
            raise ValueError(
                f"{name} is {part.dtype} in {files.title}, but {like.dtype} in the model. "
                "Quantized weights would lose their scales: use files that are not quantized."
            )
        found[name] = torch.empty_like(like, device=device).copy_(padded(part, like.shape))
    return found


def _same_on_all_ranks(hosts: Hosts, weights: Weights, layout: ModuleLayout) -> Files:
    everyone = hosts.attempt(lambda: Files(weights, layout))
    for rank, files in enumerate(everyone):
        odd = sorted(dict(files.samples.items() ^ everyone[0].samples.items()))
        if odd:
            raise ValueError(
                f"{everyone[0].title} on rank 0 and {files.title} on rank {rank} differ in "
                f"{tree.listing(odd, 3)}. Give every machine the same files."
            )
    return everyone[hosts.rank]


def _tell_of_misfits(state: TrainState, layout: ModuleLayout, files: Files) -> None:
    """Raises if the files leave much of the model random, and warns if they leave a little."""
    params = held(layout.params)
    frozen = frozen_names(state)
    non_persistent = layout.non_persistent()
    absent = [name for name in (*params, *state.buffers) if name not in files.found]
    absent = [name for name in absent if name not in non_persistent]
    absent = [name for name in absent if not _peft.needs_no_weights(name)]
    spare = f"has {tree.listing(files.unused, 3)}, which the model has not."
    also = f" It {spare}" if files.unused else ""
    lacking = sum(params[name].numel() for name in absent if name in params)
    is_most = 2 * lacking > sum(param.numel() for param in params.values())
    if is_most or any(name in frozen and params[name].is_meta for name in absent):
        repair = "Build the model that was saved there, or save it under this model's names."
        if any(map(_peft.is_of_lora, files.found)):
            repair = "An adapter needs its base: pass weights=[base, adapter]."
        raise ValueError(
            f"{files.title} does not have {tree.listing(absent, 3)}, which "
            f"{'is most of the model' if is_most else 'would stay random where it is frozen'}."
            f"{also} {repair}"
        )
    if absent:
        lacks = f"does not have {tree.listing(absent)}, so those are not pretrained."
        _warn(state, f"{files.title} {lacks}{also}")
    elif files.unused:
        _warn(state, f"{files.title} {spare} Those are left out.")


def _warn(state: TrainState, message: str) -> None:
    if hosts_of(state).is_first:
        checks.warn(message)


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
    unrepeated: list[str] = []
    for place in model.params + model.buffers:
        prefix = prefixes[id(place.module)]
        if place.name in names and place.name == joined(prefix, place.key):
            by_layer.setdefault(prefix, []).append(place)

    for prefix, places in by_layer.items():
        blank = held(places)
        # NaN shows the elements that no initialiser sets.
        for name, _, store, key in places:
            unset = math.nan if blank[name].is_floating_point() else 0
            store[key] = _like(blank[name], torch.full_like(blank[name], unset, device=device))
        given = {name: (x, _torch.version(x)) for name, x in held(places).items()}
        with Seeded(derive_key(seed, 0, f"weights/{prefix}"), device), torch.no_grad():
            _run_initialisers(model, prefix)
        for name, _, store, key in places:
            value = store[key]
            store[key] = blank[name]
            tensor, version = given[name]
            if value.is_meta:
                is_unset = True
            elif value.is_floating_point():
                is_unset = bool(value.isnan().any())
            else:
                is_unset = value is tensor and _torch.version(value) == version
            if is_unset:
                raise ValueError(
                    f"{name} is on the meta device, and no initialiser sets it. Set it in a method "
                    "reset_parameters() of its module, give the module a tensor with values in "
                    "its place, or pass init weights= that have it."
                )
            # A tensor on the meta device still counts the writes to it.
            was_set = _torch.version(own[name]) > _torch.version(value)
            if (value is tensor and was_set) or _may_set_data(layout, prefix):
                unrepeated.append(name)
            yield name, value.detach().to(device)
    if unrepeated:
        raise ValueError(
            f"Code that init cannot repeat seems to have set {tree.listing(unrepeated)} on the "
            "meta device, where that leaves no values. Move a constructor's code into a method "
            "reset_parameters() of its module. For saved weights, such as an adapter, pass init "
            "weights=."
        )


def _may_set_data(layout: ModuleLayout, prefix: str) -> bool:
    """A write through ``.data`` is not counted, so only the code of a constructor can show it."""
    for module in _around(layout, prefix):
        classes = [cls for cls in type(module).__mro__ if origin(cls.__module__) is Origin.USER]
        if any(name in vars(cls) for cls in classes for name in _INITIALISERS):
            continue
        codes = [getattr(vars(cls).get("__init__"), "__code__", None) for cls in classes]
        helpers = [name for code in codes if code for name in code.co_names]
        codes += [getattr(getattr(type(module), name, None), "__code__", None) for name in helpers]
        for code in filter(None, codes):
            writes = any(re.fullmatch(r"[a-z]\w*[a-z]_", name) for name in code.co_names)
            if "data" in code.co_names and writes and "/torch/" not in code.co_filename:
                return True
    return False


def _around(layout: ModuleLayout, prefix: str) -> list[nn.Module]:
    """A layer and those that hold it, from the inside out."""
    keys = prefix.split(".") if prefix else []
    return [layout.modules[".".join(keys[:depth])] for depth in reversed(range(len(keys) + 1))]


def _like(own: Tensor, values: Tensor) -> Tensor:
    if not isinstance(own, nn.Parameter):
        return values
    return nn.Parameter(values, own.requires_grad)


def _run_initialisers(model: ModuleLayout, prefix: str) -> None:
    """In the order of construction: torch's from the inside out, Hugging Face's, and PEFT's."""
    around = _around(model, prefix)
    for module in around:
        for method in ("reset_parameters", "_reset_parameters"):
            getattr(module, method, lambda: None)()
    for at, module in enumerate(around):
        found = (getattr(outer, "_init_weights", None) for outer in around[at:])
        initialise = next(filter(None, found), None)
        if initialise:
            initialise(module)
    if _peft.is_of_lora(prefix):
        for module in around:
            _peft.reset_lora(module, model.model)
