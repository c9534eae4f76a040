"""A ``torch.optim`` optimizer as a pure transform."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._module.lock import LOCK
from purestep._tracing.opaque import call_opaque
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.randomness import Seeded, derive_key, host_integer
from purestep._values.rows import Rows
from purestep._values.scalars import as_scalar
from purestep._values.transform_state import TransformState
from purestep.optim._hyperparams import Settings
from purestep.optim._stateful_schedules import StatefulSchedule
from purestep.optim._transform import Named, Transform, named_transform

_STARTED = "_started"  # torch builds a parameter's state on its first update, not before
_NUMBERS = ("lr", "weight_decay", "momentum", "eps")


def from_torch(cls: Callable[..., torch.optim.Optimizer], **kwargs: Any) -> Transform:
    """The optimizer ``cls(params, **kwargs)`` as a transform, with the same numbers.

    ``lr``, ``weight_decay``, ``momentum`` and ``eps`` live in the state, and any argument can be a
    schedule. In a compiled step the optimizer is one operator that runs its own code on copies: it
    is not fused, it waits for the device, and the step cannot be a CUDA graph.

    Optimizers that need a closure or sparse gradients, or that keep state outside
    ``optimizer.state`` or change its shapes, are refused.

    >>> optimizer, params = optim.from_torch(torch.optim.RAdam, lr=0.5), {"w": torch.zeros(1)}
    >>> optimizer.update({"w": torch.ones(1)}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise TypeError(
            "from_torch takes an optimizer's class, as in from_torch(torch.optim.RAdam, lr=1e-3), "
            f"but got a {type(cls).__name__}."
        )
    wrapped = _Wrapped(cls, kwargs)
    return named_transform(wrapped.init, wrapped.update, draws=wrapped.settings.may_draw)


class _Wrapped:
    def __init__(self, cls: type[torch.optim.Optimizer], kwargs: dict[str, Any]) -> None:
        self.cls: Any = cls
        closure = inspect.signature(cls.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise self._refusal("it evaluates the loss again through a closure")
        if issubclass(cls, torch.optim.SparseAdam):
            raise self._refusal("it needs torch's sparse tensors; use optim.sparse_adam")
        declared = inspect.signature(cls).parameters
        defaults = {name: declared[name].default for name in _NUMBERS if name in declared}
        numbers = {
            name: value
            for name, value in (defaults | kwargs).items()
            if _is_schedule(value)
            or (
                name in _NUMBERS
                and isinstance(value, int | float)
                and (value or name != "momentum")
            )
        }
        self.settings = Settings(**numbers)
        self.options = {name: value for name, value in kwargs.items() if name not in numbers}
        self.boxed: dict[str, type] = {}  # entries of the state that torch keeps as Python numbers
        self.on_host: set[str] = set()  # and those that it keeps on the host

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"from_torch cannot make {self.cls.__name__} pure: {reason}.")

    def init(self, params: Named) -> TransformState:
        hyper = self.settings.init(params)
        if not params:
            return TransformState(hyper, {})
        # Two trial updates show what the state looks like, and whether it stays so.
        trial = {name: torch.ones_like(param) for name, param in params.items()}
        numbers = {name: float(v) for name, v in (hyper.constants | hyper.scheduled).items()}
        optimizer = self.cls(list(trial.values()), **self.options, **numbers)
        before = _outside_state(optimizer)
        seen = []
        for _ in range(2):
            for param in trial.values():
                param.grad = torch.ones_like(param)
            with LOCK, Seeded(0, param.device):  # a trial must not move the generators
                optimizer.step()
            seen.append({name: self._blank(optimizer.state[p], p) for name, p in trial.items()})
        after = _outside_state(optimizer)
        if moved := [key for key in after if after[key] != before.get(key)]:
            raise self._refusal(f"it keeps {tree.listing(moved)} outside optimizer.state")
        shapes = [{k: v.shape for k, v in tree.named_leaves(slots).items()} for slots in seen]
        if shapes[0] != shapes[1] or len(optimizer.state) > len(trial):
            raise self._refusal("its state is not a fixed set of tensors for each parameter")
        return TransformState(hyper, seen[0])

    def _blank(self, own: dict[str, Any], param: Tensor) -> dict[str, Tensor]:
        slot = {_STARTED: torch.zeros((), dtype=torch.bool, device=param.device)}
        for key, value in own.items():
            if isinstance(value, int | float):
                self.boxed[key] = type(value)
            elif not isinstance(value, Tensor):
                raise self._refusal(f"its state {key!r} is a {type(value).__name__}, not a tensor")
            elif value.device != param.device:
                self.on_host.add(key)
            slot[key] = torch.zeros_like(as_scalar(value, param.device), device=param.device)
        return slot

    def update(
        self, grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        _, hyper = self.settings.advance(state.hyper, context)
        if not grads:
            return {}, TransformState(hyper, state.slots)
        if _torch.under_func_transform() or any(
            t.requires_grad for t in tree.tensors((grads, hyper))
        ):
            raise ValueError(
                f"{self.cls.__name__} runs outside autograd and torch.func, so its step cannot be "
                "vmapped or differentiated. Use one of purestep.optim's own optimizers."
            )
        dense = {name: g.to_dense() if isinstance(g, Rows) else g for name, g in grads.items()}
        own_params = {name: params[name] for name in grads}
        slots = {name: state.slots[name] for name in grads}
        identity = repr((tree.stored_name(self.cls), sorted(self.options.items())))
        name = f"from_torch({self.cls.__name__}) {_digest(identity)}"
        # It may draw random numbers, and no trace sees inside it, so it seeds the generators there.
        stream = f"from_torch/{context and context.phase}/{self.cls.__name__}/{min(state.slots)}"
        key = () if context is None or context._seed is None else (context._seed, context.step)
        updates, slots = call_opaque(
            f"{name} {_digest(stream)}",
            functools.partial(self._seeded_step, stream),
            (own_params, slots),
            (dense, hyper.constants | hyper.scheduled, key),
        )
        return updates, TransformState(hyper, state.slots | slots)

    def _seeded_step(self, stream: str, current: tuple[Named, Named], inputs: Any) -> Any:
        (params, slots), (grads, numbers, key) = current, inputs
        with contextlib.ExitStack() as stack:
            if key:
                seed, step = map(host_integer, key)
                device = next(iter(params.values())).device
                stack.enter_context(LOCK)
                stack.enter_context(_torch.without_modes())  # a replay's would replace the draws
                stack.enter_context(Seeded(derive_key(seed, step, stream), device))
            return self._step(params, slots, grads, numbers)

    def _step(self, params: Named, slots: Named, grads: Named, numbers: Named) -> Any:
        copies = {name: param.detach().clone() for name, param in params.items()}
        values = {name: float(value) for name, value in numbers.items()}
        optimizer = self.cls(list(copies.values()), **self.options, **values)
        for name, param in copies.items():
            param.grad = grads[name].detach().to(param.dtype, copy=True)
            if slots[name][_STARTED]:
                optimizer.state[param] = {
                    key: self._unboxed(key, value)
                    for key, value in slots[name].items()
                    if key != _STARTED
                }
        optimizer.step()
        new_slots = {}
        for name, param in copies.items():
            own = optimizer.state[param] | {_STARTED: True}
            if own.keys() != slots[name].keys():
                raise self._refusal(f"its state for {name!r} changed to {sorted(own)}")
            new_slots[name] = {
                k: as_scalar(v, param.device).to(slots[name][k]) for k, v in own.items()
            }
        return {name: copies[name] - param for name, param in params.items()}, new_slots

    def _unboxed(self, key: str, value: Tensor) -> Any:
        if key in self.boxed:
            return self.boxed[key](value.item())
        return value.to("cpu" if key in self.on_host else value.device, copy=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_schedule(value: object) -> bool:
    return isinstance(value, StatefulSchedule) or (callable(value) and not isinstance(value, type))


def _outside_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What an optimizer holds besides its state for each parameter, in a form that compares."""
    values = {
        f"param_groups[{k!r}]": v for k, v in optimizer.param_groups[0].items() if k != "params"
    }
    values |= {k: v for k, v in vars(optimizer).items() if k not in ("state", "param_groups")}
    return {
        key: value.tolist() if isinstance(value, Tensor) else copy.copy(value)
        for key, value in values.items()
        if isinstance(value, Tensor | int | float | list | tuple)
    }
