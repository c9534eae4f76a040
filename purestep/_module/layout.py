"""Where a module keeps its tensors, under the names that the state uses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module.attributes import Carrier, Places
from purestep._module.edits import Edits
from purestep._module.lazy_copy import for_reading
from purestep._module.own_train import OwnTrain
from purestep._module.quantized import Parts, is_frozen_wrapper, may_have_parts
from purestep._module.snapshot import joined
from purestep._values import carried, checksums, tree
from purestep._values.tree import FrozenMap

_requires_grad = operator.attrgetter("requires_grad")
_accumulation_hooks = operator.attrgetter(_torch.ACCUMULATION_HOOKS)


class Place(NamedTuple):
    """One attribute that holds the tensor called ``name``. A tied tensor has several."""

    name: str
    module: nn.Module
    store: dict[str, Any]
    key: str


class ModuleLayout:
    """The submodules, parameters and buffers of a module, as if nothing in it were compiled."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, but is a {type(model).__name__}. "
                "Put several networks in an nn.ModuleDict."
            )
        self.model = _torch.without_compile_wrapper(model)
        self.modules = dict(_walk(self.model, "", set()))
        weights = self._places(_torch.own_parameters)
        # The state has a frozen wrapper's parts in its place.
        self.params = [p for p in weights if not is_frozen_wrapper(p.store[p.key])]
        self.wrappers = [p for p in weights if is_frozen_wrapper(p.store[p.key])]
        self._subclassed = [p for p in weights if may_have_parts(p.store[p.key])]
        self._parts: tuple[list[Any], Parts] | None = None
        self.buffers = self._places(_torch.own_buffers)
        self._slots = [(store, key) for _, _, store, key in self.params]
        self._trainable: tuple[list[bool], list[str]] = [], []
        # Where a wrapper from torch.compile is kept, and the module inside it.
        self.compiled_children = [
            (_torch.own_children(module), key, _torch.without_compile_wrapper(child))
            for module in self.modules.values()
            for key, child in module.named_children()
            if _torch.without_compile_wrapper(child) is not child
        ]

    def _places(self, store_of: Callable[[nn.Module], dict[str, Any]]) -> list[Place]:
        places: list[Place] = []
        names: dict[int, str] = {}
        for prefix, module in self.modules.items():
            store = store_of(module)
            for key, tensor in store.items():
                if tensor is None:
                    continue
                name = names.setdefault(id(tensor), joined(prefix, key))
                if nn.parameter.is_lazy(tensor):
                    raise ValueError(
                        f"{name} belongs to a lazy layer that has no shape yet. "
                        "Call the model once on a batch before you pass it to purestep."
                    )
                places.append(Place(name, module, store, key))
        return places

    @functools.cached_property
    def own_train(self) -> OwnTrain:
        return OwnTrain(self.modules, self.params + self.buffers)

    @functools.cached_property
    def edits(self) -> Edits:
        return Edits(self.model, self.params + self.buffers)

    @property
    def parts(self) -> Parts:
        """They are looked for again after the model has moved, which gives it new ones."""
        if self._parts is not None and (self.edits.open_calls or not self._subclassed):
            return self._parts[1]
        marks = [(id(weight), weight.device) for weight in held(self._subclassed).values()]
        if self._parts is None or self._parts[0] != marks:
            self._parts = marks, Parts(self.modules)
        return self._parts[1]

    def parameters(self) -> dict[str, Tensor]:
        return held(self.params)

    def requires_grad(self) -> list[bool]:
        return list(map(_requires_grad, starmap(operator.getitem, self._slots)))

    def hooked_after_accumulation(self) -> dict[str, list[Callable[[Tensor], None]]]:
        """The parameters that have such hooks."""
        if not any(map(_accumulation_hooks, starmap(operator.getitem, self._slots))):
            return {}
        hooks = {name: _accumulation_hooks(param) for name, param in held(self.params).items()}
        return {name: list(own.values()) for name, own in hooks.items() if own}

    def trainable(self) -> list[str]:
        """The parameters that require a gradient once the model's ``train()`` has run."""
        flags = self.requires_grad()
        if flags != self._trainable[0]:
            wanted = {name: param.requires_grad for name, param in held(self.params).items()}
            by_train = self.own_train.effects(True).requires_grad
            self._trainable = flags, [n for n, flag in wanted.items() if by_train.get(n, flag)]
        return self._trainable[1]

    def frozen(self) -> set[str]:
        """Without those that ``train()`` or ``eval()`` rewrites: a state cannot share them."""
        rewritten = (self.own_train.effects(training).rewritten for training in (True, False))
        names = {*held(self.params), *self.parts.tensors}
        return names.difference(self.trainable(), *rewritten)

    def non_persistent(self) -> set[str]:
        """The buffers that ``state_dict`` leaves out."""
        kept = {p.name for p in self.buffers if _torch.is_persistent(p.module, p.key)}
        return {place.name for place in self.buffers} - kept

    def is_on_meta(self) -> bool:
        return any(param.is_meta for param in held(self.params).values())

    def check_state(
        self,
        params: Mapping[str, Tensor],
        buffers: Mapping[str, Tensor],
        sliced: Mapping[str, tuple[int, ...]] | None = None,
    ) -> dict[str, Tensor]:
        """Raises unless the tensors fit the module. Returns its own parameters and buffers.

        ``sliced`` has the shapes of those of which the module gets a tensor-parallel slice.
        """
        own = held(self.params)
        # A state that was built from named_parameters() lacks the parts, and uses the module's.
        own |= {name: part for name, part in self.parts.tensors.items() if name in params}
        if sliced:
            params = {
                name: own.get(name, param) if param.shape == sliced.get(name) else param
                for name, param in params.items()
            }
        own_buffers = held(self.buffers)
        _check_fit("params", params, own)
        _check_fit("buffers", buffers, own_buffers)
        return own | own_buffers


def _check_fit(field: str, given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    if given.keys() == own.keys() and all(t.shape == own[n].shape for n, t in given.items()):
        return
    problems = [f"it lacks {name}" for name in own if name not in given]
    problems += [f"the model has no {name}" for name in given if name not in own]
    problems += [
        f"{name} is {list(given[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in own.items()
        if name in given and given[name].shape != tensor.shape
    ]
    repair = "Use the state that this model's init() made, and keep tied weights tied."
    if all(name in given and given[name].shape[1:] == own[name].shape for name in own):
        repair = "Step a population with ps.vmap(step), or split it with ps.unstack."
    raise ValueError(f"state.{field} does not fit this model: {tree.listing(problems)}. {repair}")


def _walk(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    module = _torch.without_compile_wrapper(module)
    if id(module) not in seen:
        seen.add(id(module))
        yield prefix, module
        for key, child in module.named_children():
            yield from _walk(child, joined(prefix, key), seen)


def held(places: list[Place]) -> dict[str, Tensor]:
    """The tensors that the places hold now."""
    return {place.name: place.store[place.key] for place in places}


def copy_tensors(
    layout: ModuleLayout, *, fills_meta: bool = False, uncopied: Collection[str] = ()
) -> tuple[FrozenMap, FrozenMap]:
    """Copies of a module's tensors as they are in training mode, with float32 masters.

    A frozen parameter is the module's own memory. With ``fills_meta``, the caller will give values
    to those on the meta device, so that only some need be there. It copies the ``uncopied`` itself.
    """
    params = held(layout.params) | layout.parts.tensors
    buffers = held(layout.buffers)
    devices = {tensor.device: name for name, tensor in (params | buffers).items()}
    if len([device for device in devices if not (fills_meta and device.type == "meta")]) > 1:
        places = " but ".join(f"{name} is on {device}" for device, name in devices.items())
        raise ValueError(f"The model is on several devices: {places}. Call model.to(device) first.")

    layout.edits.accept()
    trainable = set(layout.trainable())
    rewritten = layout.own_train.effects(True).rewritten
    frozen = layout.frozen()

    def copied(name: str, own: Tensor) -> tuple[str, Tensor]:
        if name in uncopied:
            return name, for_reading(rewritten.get(name, own)).detach()
        if name in frozen and checksums.can_share(for_reading(own)):
            return name, checksums.checksummed(name, for_reading(own))
        # In 16 bits, small updates would round to nothing.
        dtype = torch.float32 if name in trainable and own.itemsize < 4 else own.dtype
        return name, rewritten.get(name, own).detach().to(dtype, copy=True)

    extra_state = Carrier(Places(layout.modules), {}).extra_state()
    own_buffers = carried.with_attributes(dict(starmap(copied, buffers.items())), extra_state)
    return FrozenMap(starmap(copied, params.items())), own_buffers
