"""From a state back to a module."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._hosts import hosts_of
from purestep._module import donated, quantized
from purestep._module.attributes import Carrier, Places
from purestep._module.functional_call import without_modes
from purestep._module.gathering import full_tensors, placement_of
from purestep._module.layout import ModuleLayout, held
from purestep._module.lazy_copy import GUARD_ATTRIBUTES, CopiedOnWrite, lazy_copy
from purestep._module.lock import LOCK
from purestep._module.rope import dynamic_ropes
from purestep._values import carried, checksums
from purestep._values.state import WITHOUT_VALUES, TrainState, frozen_names, require_state
from purestep._values.transform_state import evaluated_params

M = TypeVar("M", bound=nn.Module)


def weights(state: TrainState, ema: bool) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
    """The parameters and buffers to evaluate with, or their EMA."""
    if not ema:
        return state.params | evaluated_params(state.opt_state), state.buffers
    if not state.ema:
        raise ValueError("ema=True needs a state with an EMA: pass make_step ema=0.999, say.")
    unaveraged = set(frozen_names(state)).difference(state.ema)
    return (
        state.params | {name: state.ema[name] for name in state.params if name not in unaveraged},
        state.buffers | {name: state.ema[name].to(x.dtype) for name, x in state.buffers.items()},
    )


def to_module(model: M, state: TrainState, *, ema: bool = False) -> M:
    """A copy of ``model`` that holds copies of the state's weights, or of their EMA.

    It is on the state's device, in the model's dtypes and mode, and has the attributes that the
    state carries. Tied weights stay tied, and a wrapper from ``torch.compile`` is left out, so that
    parameters have their plain names. The copy of a frozen weight takes no memory until something
    writes to it. If the state is sharded, all ranks must call this, and each gets the full model.

    >>> model = nn.Linear(2, 1)
    >>> trained = ps.to_module(model, ps.init_state(model, optim.sgd(0.1)))
    >>> trained is not model and torch.equal(trained.weight, model.weight)
    True
    """
    require_state(state, "to_module(model, state)")
    if state.device.type == "meta":
        raise ValueError(WITHOUT_VALUES)
    if placement_of(state):
        hosts_of(state).sync_for("ps.to_module")
    with LOCK:  # another thread's step may have the model
        copied = _copy_with(model, state, ema)

    modes = [module.training for module in copied.modules.values()]
    if not (all(modes) or copied.own_train.is_plain):
        # The weights are those of training mode, whatever the model's attributes say.
        copied.own_train.begin()
        copied.own_train.switch(modes)

    attributes = without_modes(carried.attributes_of(state.buffers))
    tensors = held(copied.params) | held(copied.buffers) | copied.parts.by_name()
    Carrier(Places(copied.modules), tensors).put_for_good(attributes)
    for module in copied.modules.values():
        _refresh_derived_weights(module)
    for rope in dynamic_ropes(copied.modules):
        if rope.label not in attributes:
            setattr(rope.module, rope.key, int(rope.length()))
    return copied.model  # type: ignore[return-value]


def _copy_with(model: nn.Module, state: TrainState, ema: bool) -> ModuleLayout:
    layout = ModuleLayout(model)
    params, buffers = weights(state, ema)
    params = full_tensors(placement_of(state), params)
    layout.check_state(params, buffers)
    frozen = set(frozen_names(state))
    checksums.refuse_writes(params.values(), thorough=True)

    # deepcopy takes what its memo holds in place of copying the module's own tensors.
    memo: dict[int, Any] = {}
    for name, own in held(layout.params).items():
        param = params[name]
        # torchao saves no model that has a tensor of another subclass, as a lazy copy may be.
        is_lazy = name in frozen and param.dtype is own.dtype and not layout.wrappers
        if is_lazy:
            values = lazy_copy(param, lasts=True)
        else:
            values = param.detach().to(own.dtype, copy=True)
        memo[id(own)] = _parameter_like(own, values)
        if name in layout.parts.aliases:
            memo[id(layout.parts.aliases[name])] = memo[id(own)].detach()
    for name, part in layout.parts.tensors.items():
        values = lazy_copy(params.get(name, part), lasts=True)
        memo[id(part)] = values if type(values) is Tensor else values.clone()
    for wrapper in held(layout.wrappers).values():
        memo[id(wrapper)] = quantized.rebuilt(wrapper, lambda part: memo[id(part)])
    for name, own in held(layout.buffers).items():
        memo[id(own)] = buffers[name].detach().to(own.dtype, copy=True)
    for module in layout.modules.values():
        for value in vars(module).values():
            if isinstance(value, Tensor) and value.grad_fn is not None:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()

    result = copy.deepcopy(layout.model, memo)
    for own in (held(layout.params) | held(layout.buffers)).values():
        # The attributes of tensors, which deepcopy has skipped along with the tensors.
        for key, value in vars(own).items():
            if key not in (*GUARD_ATTRIBUTES, *vars(memo[id(own)])):
                vars(memo[id(own)])[key] = copy.deepcopy(value, memo)
    copied = ModuleLayout(result)
    donated.drop_guards(copied.modules.values())
    pairs = zip(layout.params + layout.buffers, copied.params + copied.buffers, strict=True)
    for source, place in pairs:  # a scripted module ignores the memo
        place.store[place.key] = memo[id(source.store[source.key])]
    for store, key, child in copied.compiled_children:
        store[key] = child
    return copied


def _parameter_like(own: Tensor, values: Tensor) -> Tensor:
    """Of the same class, without calling that: its constructor may want other arguments."""
    is_subclass = type(own) is not nn.Parameter and issubclass(type(own), nn.Parameter)
    if is_subclass and not isinstance(own, CopiedOnWrite):
        if isinstance(values, CopiedOnWrite):
            values = values.clone()
        parameter: Any = nn.Parameter(values, own.requires_grad)
        parameter.__class__ = type(own) if type(parameter) is nn.Parameter else type(parameter)
        return parameter
    return nn.Parameter(values, own.requires_grad)


def _refresh_derived_weights(module: nn.Module) -> None:
    """Recompute a weight that old-style weight_norm or pruning keeps as a plain attribute."""
    for hook in _torch.own_hooks(module)[0].values():
        if type(hook).__module__ in ("torch.nn.utils.weight_norm", "torch.nn.utils.prune"):
            with torch.no_grad():
                hook(module, ())
