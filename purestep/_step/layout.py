"""Where a module keeps its tensors, under the names that the state uses."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._values import tree
from purestep._values.state import TrainState, require_state
from purestep._values.tree import FrozenMap

M = TypeVar("M", bound=nn.Module)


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
        self.params = self._places(_torch.own_parameters)
        self.buffers = self._places(_torch.own_buffers)
        self.compiled_children = [
            (_torch.own_children(module), key, child)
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
                name = names.setdefault(id(tensor), f"{prefix}.{key}" if prefix else key)
                if nn.parameter.is_lazy(tensor):
                    raise ValueError(
                        f"{name} belongs to a lazy layer that has no shape yet. "
                        "Call the model once on a batch before you pass it to purestep."
                    )
                places.append(Place(name, module, store, key))
        return places

    def trainable(self) -> list[str]:
        return [name for name, param in held(self.params).items() if param.requires_grad]

    def check_state(self, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        for field, places, given in (
            ("params", self.params, params),
            ("buffers", self.buffers, buffers),
        ):
            own = held(places)
            if given.keys() == own.keys() and all(
                t.shape == own[n].shape for n, t in given.items()
            ):
                continue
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
            raise ValueError(
                f"state.{field} does not fit this model: {tree.listing(problems)}. {repair}"
            )


def _walk(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    module = _torch.without_compile_wrapper(module)
    if id(module) not in seen:
        seen.add(id(module))
        yield prefix, module
        for key, child in module.named_children():
            yield from _walk(child, f"{prefix}.{key}" if prefix else key, seen)


def held(places: list[Place]) -> dict[str, Tensor]:
    """The tensors that the places hold now."""
    return {place.name: place.store[place.key] for place in places}


def copy_tensors(layout: ModuleLayout) -> tuple[FrozenMap, FrozenMap]:
    """Copies of a module's parameters and buffers; trainable half-precision ones in float32."""
    params, buffers = held(layout.params), held(layout.buffers)
    devices = {tensor.device: name for name, tensor in (params | buffers).items()}
    if len(devices) > 1:
        places = " but ".join(f"{name} is on {device}" for device, name in devices.items())
        raise ValueError(f"The model is on several devices: {places}. Call model.to(device) first.")

    def master(param: Tensor) -> Tensor:
        # In 16 bits, small updates would round to nothing.
        widen = param.requires_grad and param.itemsize < 4
        return param.detach().to(torch.float32 if widen else param.dtype, copy=True)

    return (
        FrozenMap((name, master(param)) for name, param in params.items()),
        FrozenMap((name, buffer.detach().clone()) for name, buffer in buffers.items()),
    )


def weights(state: TrainState, ema: bool) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
    """A state's parameters and buffers, or their moving averages."""
    if not ema:
        return state.params, state.buffers
    if not state.ema:
        raise ValueError("ema=True needs a state with an average: pass make_step ema=0.999, say.")
    return (
        {name: state.ema[name] for name in state.params},
        {name: state.ema[name].to(buffer.dtype) for name, buffer in state.buffers.items()},
    )


def to_module(model: M, state: TrainState, *, ema: bool = False) -> M:
    """A copy of ``model`` that holds copies of the state's weights, or of their averages.

    It is on the state's device, in the model's dtypes and mode. Tied weights stay tied, and a
    wrapper from ``torch.compile`` is left out, so that parameters have their plain names.

    >>> model = nn.Linear(2, 1)
    >>> trained = ps.to_module(model, ps.init_state(model, optim.sgd(0.1)))
    >>> trained is not model and torch.equal(trained.weight, model.weight)
    True
    """
    require_state(state, "to_module(model, state)")
    layout = ModuleLayout(model)
    params, buffers = weights(state, ema)
    layout.check_state(params, buffers)
    # deepcopy takes what its memo holds in place of copying the module's own tensors.
    memo: dict[int, Any] = {}
    for name, own in held(layout.params).items():
        param = nn.Parameter(params[name].detach().to(own.dtype, copy=True), own.requires_grad)
        memo[id(own)] = param
    for name, own in held(layout.buffers).items():
        memo[id(own)] = buffers[name].detach().to(own.dtype, copy=True)
    for module in layout.modules.values():
        for value in vars(module).values():
            if isinstance(value, Tensor) and value.grad_fn is not None:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()
    result = copy.deepcopy(layout.model, memo)
    copied = ModuleLayout(result)
    for source, place in zip(
        layout.params + layout.buffers, copied.params + copied.buffers, strict=True
    ):
        place.store[place.key] = memo[
            id(source.store[source.key])
        ]  # a scripted module ignores the memo
    for store, key, child in copied.compiled_children:
        store[key] = _torch.without_compile_wrapper(child)
    for module in copied.modules.values():
        _refresh_derived_weights(module)
    return result  # type: ignore[return-value]


def _refresh_derived_weights(module: nn.Module) -> None:
    """Recompute a weight that old-style weight_norm or pruning keeps as a plain attribute."""
    for hook in _torch.own_hooks(module)[0].values():
        if type(hook).__module__ in ("torch.nn.utils.weight_norm", "torch.nn.utils.prune"):
            with torch.no_grad():
                hook(module, ())
