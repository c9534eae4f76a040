"""Hyperparameters as tensors in the state, so that changing one compiles nothing."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep._tracing.context import tracer
from purestep._values import checks, tree
from purestep._values.context import Context
from purestep._values.scalars import as_scalar, wide_float
from purestep._values.selection import known
from purestep._values.state import TrainState
from purestep._values.transform_state import Hyperparams, TransformState, is_transform_state
from purestep._values.tree import Tree
from purestep.optim._constants import remembered
from purestep.optim._stateful_schedules import PlateauState, StatefulSchedule

T = TypeVar("T")
Setting = float | Tensor | Callable[[Tensor], Tensor | float] | StatefulSchedule
Scalar = Any  # a Python float where that is free, else a scalar tensor

# name: (least, most, whether the most is excluded). The rest are finite and not negative.
_RANGES = {
    "beta1": (0.0, 1.0, True),
    "beta2": (0.0, 1.0, True),
    "shampoo_beta": (0.0, 1.0, True),
    "decay": (0.0, 1.0, True),
    "rate": (0.0, 1.0, True),
    "max_norm": (0.0, math.inf, False),
    "factor": (-math.inf, math.inf, True),
    "beta2_decay": (-math.inf, 0.0, False),
}
_USERS = "(custom)"
"""An empty entry in the ``memory`` of a transform whose hyperparameters a user has named."""


def _checked(name: str, value: object, label: str = "", *, is_users: bool = False) -> float:
    if is_users and name != "lr":  # we cannot know what the name means
        return checks.finite_number(label or name, value, -sys.float_info.max)
    least, most, below = _RANGES.get(name, (0.0, math.inf, True))
    return checks.real_number(label or name, value, least, most, below=below)


def _check_if_known(name: str, values: Tensor, label: str = "", *, is_users: bool) -> None:
    numbers = known(values.flatten())
    if isinstance(numbers, list):
        for number in numbers:
            _checked(name, number, label, is_users=is_users)


def named_betas(betas: tuple[Setting, Setting]) -> dict[str, Setting]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be a pair such as (0.9, 0.999), but is {betas!r}.")
    return {"beta1": betas[0], "beta2": betas[1]}


def is_zero(setting: Setting) -> bool:
    return isinstance(setting, int | float) and setting == 0


def _has_users_code(value: Any) -> bool:
    """Whether a schedule is, or wraps, a function that is not one of `optim.schedules`."""
    if isinstance(value, StatefulSchedule):
        value = list(vars(value).values())
    elif callable(value):
        is_own = getattr(value, "__globals__", {}).get("__name__") == "purestep.optim.schedules"
        if not is_own:
            return True
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    return isinstance(value, list) and any(map(_has_users_code, value))


class Settings:
    """The numbers and schedules that a transform was built with."""

    is_users = False

    def __init__(self, /, **settings: Setting) -> None:
        self.schedules: dict[str, Any] = {
            name: value
            for name, value in settings.items()
            if callable(value) or isinstance(value, StatefulSchedule)
        }
        self.constants = {
            name: _checked(name, value, is_users=self.is_users)
            for name, value in settings.items()
            if name not in self.schedules
        }
        given = dict(self.constants)
        for name, schedule in self.schedules.items():
            first = schedule.first_value() if isinstance(schedule, StatefulSchedule) else None
            if first is not None:
                given[name] = first
        self.given = tuple(sorted(given.items()))
        self.may_draw = _has_users_code(list(self.schedules.values()))

    def init(self, params: Mapping[str, Tensor]) -> Hyperparams:
        if params:
            device = next(iter(params.values())).device
        else:
            device = torch.device("cpu")
        zero = torch.zeros((), dtype=wide_float(device), device=device)
        scheduled = {}
        memory: dict[str, Tree] = {_USERS: {}} if self.is_users else {}
        for name, schedule in self.schedules.items():
            if isinstance(schedule, StatefulSchedule):
                value, memory[name] = schedule.init(zero)
            else:
                value = tracer().scheduled(schedule, zero)
            scheduled[name] = _like(zero, value)
            label = f"The first value of the schedule for {name}"
            _check_if_known(name, scheduled[name], label, is_users=self.is_users)
        constants = {
            name: remembered(zero + value, value) for name, value in self.constants.items()
        }
        count = zero.long() if scheduled else None
        return Hyperparams(constants, scheduled, memory, count, self.given)

    def _taken_over(self, state: Hyperparams) -> Hyperparams:
        """Another transform's state, with this one's numbers wherever the two were built apart."""
        own = (self.constants, self.schedules)
        theirs = (state.constants, state.scheduled)
        if any(one.keys() != other.keys() for one, other in zip(own, theirs, strict=True)):
            raise ValueError(
                f"This optimizer has the numbers {sorted(own[0])} and the schedules "
                f"{sorted(own[1])}, but the state is that of one with {sorted(theirs[0])} and "
                f"{sorted(theirs[1])}. Go on from step.adopt(state)."
            )
        if state.given is None or state.given == self.given:
            return state
        changed = dict(set(self.given) - set(state.given))
        return with_settings(state, changed, self.given)

    def advance(
        self, state: Hyperparams, context: Context | None
    ) -> tuple[dict[str, Scalar], Hyperparams]:
        """The values for one update, and the state after it."""
        if state.given != self.given or len(state.scheduled) != len(self.schedules):
            state = self._taken_over(state)
        if state.count is not None:
            count = state.count.to(wide_float(state.count.device))
            scheduled = {}
            memory = dict(state.memory)
            for name, schedule in self.schedules.items():
                if not isinstance(schedule, StatefulSchedule):
                    value = tracer().scheduled(schedule, count)
                elif context is None:
                    raise ValueError(
                        f"The schedule for {name} needs a fourth argument to update(): "
                        "ps.Context(state.step, state.epoch, loss=loss)."
                    )
                else:
                    value, memory[name] = schedule.advance(count, state.memory[name], context)
                scheduled[name] = _like(count, value)
            state = Hyperparams(state.constants, scheduled, memory, state.count + 1, state.given)
        values = state.constants | state.scheduled
        return {name: known(value) for name, value in values.items()}, state


def with_settings(state: Hyperparams, changed: Mapping[str, float], given: Any) -> Hyperparams:
    """A plateau goes on from its new peak, as a constant does from its new value."""
    constants = dict(state.constants)
    memory = dict(state.memory)
    for name, value in changed.items():
        if name in constants:
            constants[name] = _filled(constants[name], value)
            continue
        plateau = memory.get(name)
        if isinstance(plateau, PlateauState):
            memory[name] = dataclasses.replace(plateau, value=_filled(plateau.value, value))
    return dataclasses.replace(state, constants=constants, memory=memory, given=given)


class UsersSettings(Settings):
    """Those of `optim.custom`. They may be any finite numbers, and a step reports them all."""

    is_users = True


def _like(example: Tensor, value: Tensor | float) -> Tensor:
    return as_scalar(value, example.device).to(example.device, example.dtype)


def _filled(example: Tensor, value: Tensor | float) -> Tensor:
    filled = torch.zeros_like(example) + _like(example, value)
    if filled.ndim:
        return filled
    return remembered(filled, value)


def _transform_states(opt_state: Tree, group: str = "") -> Iterator[tuple[str, TransformState]]:
    """Each built-in transform's state, in order, with the phase and partition keys above it."""
    if isinstance(opt_state, TransformState):
        yield group, opt_state
    elif isinstance(opt_state, dict):
        for key, part in opt_state.items():
            yield from _transform_states(part, f"{group}/{key}" if group else str(key))
    elif isinstance(opt_state, tuple | list):
        for part in opt_state:
            yield from _transform_states(part, group)


def hyperparams_in(state: TrainState) -> list[Hyperparams]:
    return [part.hyper for _, part in _transform_states((state.opt_state, state.grads_state))]


def hyperparams(state: TrainState | Tree) -> dict[str, Tensor]:
    """The hyperparameters in a state or an optimizer's state; of a schedule, the last applied.

    In a phase or a partition the name is ``"<name>/<group>"``, and the first is also ``"<name>"``.

    >>> optimizer = optim.partition({"bias": optim.sgd(0.5), "*": optim.sgd(0.25)})
    >>> values = optim.hyperparams(ps.init_state(nn.Linear(1, 1), optimizer))
    >>> float(values["lr"]), float(values["lr/*"])
    (0.5, 0.25)
    """
    values: dict[str, Tensor] = {}
    opt_state = state
    if isinstance(state, TrainState):
        opt_state = (state.opt_state, state.grads_state)
    for group, part in _transform_states(opt_state):
        for name, value in (part.hyper.constants | part.hyper.scheduled).items():
            values.setdefault(name, value)
            if group:
                values.setdefault(f"{name}/{group}", value)
    return values


def reported(opt_state: Tree) -> dict[str, Tensor]:
    """For a step's metrics: the rates, and under ``hyperparams/`` a user's other numbers."""
    values: dict[str, Tensor] = {}
    for group, part in _transform_states(opt_state):
        for name, value in (part.hyper.constants | part.hyper.scheduled).items():
            if name == "lr" or _USERS in part.hyper.memory:
                key = name if name == "lr" else f"hyperparams/{name}"
                values.setdefault(key, value)
                if group:
                    values.setdefault(f"{key}/{group}", value)
    return values


def with_hyperparams(state: T, group: str | None = None, **values: Any) -> T:
    """A state with other hyperparameters. A compiled step takes it without compiling again.

    ``state`` is a `TrainState` or an optimizer's state. A value changes in every transform that
    has it; or only in ``group``, the name of a phase or a key of a partition. A tensor keeps its
    gradient, so that a step can be differentiated with respect to it.

    >>> state = ps.init_state(nn.Linear(1, 1), optim.adamw(1e-3))
    >>> float(optim.hyperparams(optim.with_hyperparams(state, lr=0.5))["lr"])
    0.5
    """
    if isinstance(state, TrainState):
        both = state.opt_state, state.grads_state
        opt_state, grads_state = with_hyperparams(both, group, **values)
        return state.replace(opt_state=opt_state, grads_state=grads_state)  # type: ignore[return-value]
    if "betas" in values:
        values["beta1"], values["beta2"] = values.pop("betas")
    found = list(_transform_states(state))
    chosen = [part for key, part in found if group is None or f"/{group}/" in f"/{key}/"]
    if group is not None and not chosen:
        groups = tree.listing(dict.fromkeys(repr(key) for key, _ in found if key)) or "none"
        raise ValueError(f"This state has no group {group!r}. Its groups are: {groups}.")
    for name, value in values.items():
        _check_change(name, value, [part.hyper for part in chosen])

    def changed(part: Any) -> Any:
        if not any(part is candidate for candidate in chosen):
            return part
        constants = {
            name: _filled(old, values[name]) if name in values else old
            for name, old in part.hyper.constants.items()
        }
        return dataclasses.replace(part, hyper=dataclasses.replace(part.hyper, constants=constants))

    parts, structure = tree.flatten(state, is_transform_state)
    return structure.unflatten(map(changed, parts))  # type: ignore[return-value]


def _check_change(name: str, value: object, hypers: list[Hyperparams]) -> None:
    if any(name in hyper.scheduled for hyper in hypers):
        raise ValueError(
            f"{name} follows a schedule, which would overwrite this value. Build the optimizer "
            "with a number, or chain it with optim.scale(1.0) and change that factor."
        )
    olds = [hyper.constants[name] for hyper in hypers if name in hyper.constants]
    if not olds:
        known = sorted({key for hyper in hypers for key in hyper.constants})
        hint = ""
        if name == "momentum":
            hint = " Build the optimizer with a momentum above 0."
        raise ValueError(f"This optimizer has no {name!r}; it has {', '.join(known)}.{hint}")
    if isinstance(value, list) and olds[0].ndim:
        raise TypeError(f"For a value for each member, pass {name}=torch.tensor({value!r:.40}).")
    is_users = all(_USERS in hyper.memory for hyper in hypers if name in hyper.constants)
    if not isinstance(value, Tensor):
        _checked(name, value, is_users=is_users)
        return
    if value.ndim and value.shape != olds[0].shape:
        raise ValueError(
            f"{name} must have the shape {list(olds[0].shape)}, not {list(value.shape)}."
        )
    _check_if_known(name, value, is_users=is_users)
