"""A ``torch.optim`` optimizer as a pure transform."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from purestep import _torch
from purestep._tracing.opaque import call_opaque
from purestep._values import tree
from purestep._values.checks import WarnOnce
from purestep._values.context import Context
from purestep._values.randomness import derive_key, host_integer
from purestep._values.rows import Rows
from purestep._values.transform_state import TransformState
from purestep.optim._hyperparams import Settings
from purestep.optim._interop.inventory import UnstorableError, label
from purestep.optim._interop.recipe import SOME_RATE, Recipe, seeded
from purestep.optim._interop.slot_format import Slot, Slots, slots_of, with_slots
from purestep.optim._interop.trial import Findings, examine
from purestep.optim._stateful_schedules import StatefulSchedule
from purestep.optim._transform import Named, Transform, named_transform

_NUMBERS = ("lr", "weight_decay", "momentum", "eps")
_NAMESAKES: dict[str, list[Any]] = {}
_OWN_WARM_UP = "Give it a constant lr, and chain optim.scale(schedule) after it."


def from_torch(cls: Callable[..., torch.optim.Optimizer], **kwargs: Any) -> Transform:
    """The optimizer ``cls(params, **kwargs)`` as a transform, with the same numbers.

    ``cls`` is an optimizer's class, or a function that makes one from a list of parameters. All
    that the optimizer remembers goes into the state. If it has ``train()`` and ``eval()``,
    evaluation and export use the weights of ``eval()``.

    ``lr``, ``weight_decay``, ``momentum`` and ``eps`` live in the state, and any number can be a
    schedule. In a compiled step the optimizer is one operator that runs its own code on copies: it
    is not fused, it waits for the device, and the step cannot be a CUDA graph.

    Optimizers that need a closure, the model, second derivatives or sparse gradients, or whose
    state keeps growing, are refused.

    >>> optimizer, params = optim.from_torch(torch.optim.RAdam, lr=0.5), {"w": torch.zeros(1)}
    >>> optimizer.update({"w": torch.ones(1)}, optimizer.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """
    is_other_class = isinstance(cls, type) and not issubclass(cls, torch.optim.Optimizer)
    if is_other_class or not callable(cls):
        raise TypeError(
            "from_torch takes an optimizer's class, as in from_torch(torch.optim.RAdam, lr=1e-3), "
            f"or a function that makes an optimizer, but got a {type(cls).__name__}."
        )
    wrapped = _Wrapped(cls, kwargs)
    return named_transform(
        wrapped.init, wrapped.update, draws=wrapped.settings.may_draw, shards=False
    )


class _Wrapped:
    """One use of `from_torch`: the optimizer's recipe, and what its trials have found."""

    def __init__(self, make: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.title = getattr(make, "__name__", type(make).__name__)
        if isinstance(make, type):
            reason = _obstacle(make, kwargs)
            if reason:
                raise self._refusal(reason)
        declared = {name: one.default for name, one in inspect.signature(make).parameters.items()}
        defaults = {name: declared[name] for name in _NUMBERS if name in declared}
        numbers = {
            name: value
            for name, value in (defaults | kwargs).items()
            if _lives_in_state(name, value, declared.get(name))
        }
        self.settings = Settings(**numbers)
        with seeded(0, {"": torch.empty(0, device="cpu")}):
            hyper = self.settings.init({})
            self.first = {n: float(v) for n, v in (hyper.constants | hyper.scheduled).items()}
        options = {name: value for name, value in kwargs.items() if name not in numbers}
        rate = None
        if "lr" in numbers:
            rate = self.first["lr"] or SOME_RATE
        self.recipe = Recipe(make, options, rate)
        self.identity = _identity(make, repr((sorted(options.items()), self.first)))
        self.findings: dict[Any, Findings] = {}
        self.warn_once = WarnOnce()

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"from_torch cannot make {self.title} pure: {reason}.")

    @contextlib.contextmanager
    def _refusing(self, *, in_trial: bool) -> Iterator[None]:
        try:
            yield
        except UnstorableError as error:
            raise self._refusal(str(error)) from None
        except Exception as error:
            if not in_trial or isinstance(error, TypeError | torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"from_torch cannot run {self.title}: a trial of {self.title}(params).step() on a "
                f"list of parameters raised {error!r}. If it needs a closure, as SAM does, write a "
                "gradient maker instead (docs/how-to/second-order.md). If it needs parameter "
                "groups or another optimizer, pass a function that builds it. If it takes only "
                "some shapes, give it those with optim.partition."
            ) from error

    def _examined(self, params: Named) -> Findings:
        key = tuple((name, p.shape, p.stride(), p.dtype, p.device) for name, p in params.items())
        if key not in self.findings:
            values: dict[str, Any] = dict(self.first)
            if "lr" in values:
                values["lr"] = self.recipe.first_rate
            with self._refusing(in_trial=True):
                found = examine(self.recipe, params, values)
            if found.keeps_rate and found.recipe.first_rate and not self.first["lr"]:
                raise ValueError(
                    f"{self.title} keeps its first lr in {found.keeps_rate}, so that cannot be 0. "
                    + _OWN_WARM_UP
                )
            self.findings[key] = found
        return self.findings[key]

    def init(self, params: Named) -> TransformState:
        state = TransformState(self.settings.init(params), {})
        if not params:
            return state
        return with_slots(state, self._examined(params).blank(params))

    def update(
        self, grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        slots = slots_of(state)
        _, hyper = self.settings.advance(state.hyper, context)
        state = dataclasses.replace(state, hyper=hyper)
        if not grads and None not in slots:  # else it may count this step too
            return {}, state
        is_differentiated = any(tensor.requires_grad for tensor in tree.tensors((grads, hyper)))
        if is_differentiated or _torch.under_func_transform():
            raise ValueError(
                f"{self.title} runs outside autograd and torch.func, so its step cannot be "
                "vmapped or differentiated. Use one of purestep.optim's own optimizers."
            )
        dense = {name: g.to_dense() if isinstance(g, Rows) else g for name, g in grads.items()}
        # It may draw random numbers, and no trace sees inside it, so it seeds the generators there.
        stream = f"from_torch/{context and context.phase}/{self.title}/{min(state.slots)}"
        key: tuple[Any, ...] = ()
        used = {}
        if context is not None and context._seed is not None:
            key = context._seed, context.step
        if context is not None and context._used:
            used = {name: flag for name, flag in context._used.items() if name in grads}
        own = {name: param for name, param in params.items() if name in slots}
        updates, (common, each) = call_opaque(
            f"from_torch({self.title}) {self.identity} {_digest(stream)}",
            functools.partial(self._seeded_step, stream),
            ({name: own[name] for name in grads}, (slots.get(None), state.slots)),
            (own, dense, used, hyper.constants | hyper.scheduled, key),
        )
        return updates, with_slots(state, _joined(common, each))

    def _seeded_step(self, stream: str, current: Any, inputs: Any) -> Any:
        wanted, (common, each) = current
        params, grads, used, numbers, key = inputs
        found = self._examined(params)
        values = {name: float(value) for name, value in numbers.items()}
        grads = {name: grad for name, grad in grads.items() if used.get(name, True)}
        if found.keeps_rate and not math.isclose(values["lr"], self.first["lr"], rel_tol=1e-6):
            raise ValueError(_two_rates(self.title, found))
        with contextlib.ExitStack() as stack:
            if key:
                seed, step = map(host_integer, key)
                stack.enter_context(seeded(derive_key(seed, step, stream), params))
            stack.enter_context(self._refusing(in_trial=False))
            updates, slots = found.recipe.update(params, grads, _joined(common, each), values)
        moved = [name for name in params if name not in grads and updates[name].any()]
        if moved:
            raise ValueError(
                f"{self.title} moves {tree.listing(moved)} without a gradient, but in a step a "
                "parameter that went unused stands still. Freeze it, or give it another optimizer "
                "with optim.partition."
            )
        common = slots.pop(None, None)
        return {name: updates[name] for name in wanted}, (common, slots)


def _two_rates(title: str, found: Findings) -> str:
    return (
        f"{title} keeps a copy of lr in {found.keeps_rate}, so what it does under a changing rate "
        "depends on the rate that it was built with. Give it that as a constant lr, and chain "
        "optim.scale(schedule) after it."
    )


def _joined(common: Slot | None, each: Any) -> Slots:
    """They pass through the operator apart, as a tree sorts the keys of a dict."""
    if not common:
        return each
    return {**each, None: common}


def _lives_in_state(name: str, value: object, default: object) -> bool:
    """Whether an argument is a hyperparameter of the state, and not a fixed option."""
    if _is_schedule(value) and not _is_function(default):
        return True
    if name not in _NUMBERS or not isinstance(value, int | float):
        return False
    return name != "momentum" or value != 0  # at 0 it keeps no buffer, so that cannot change


def _obstacle(cls: Any, kwargs: dict[str, Any]) -> str | None:
    """What its signatures show that an optimizer needs, beyond parameters and their gradients."""
    of_step = inspect.signature(cls.step).parameters
    if "closure" in of_step and of_step["closure"].default is inspect.Parameter.empty:
        return "it evaluates the loss again through a closure"
    if "hessian" in of_step:
        return "it differentiates the gradient again; see ps.curvature"
    if issubclass(cls, torch.optim.SparseAdam):
        return "it needs torch's sparse tensors; use optim.sparse_adam"
    model = inspect.signature(cls).parameters.get("model")
    if "model" in kwargs or (model is not None and model.default is model.empty):
        return "it needs the model itself, whose own parameters a step never changes"
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _identity(make: Callable[..., Any], arguments: str) -> str:
    """The same in every process, and yet different for two lambdas or classes of one name."""
    namesakes = _NAMESAKES.setdefault(label(make), [])
    if make not in namesakes:
        namesakes.append(make)
    return _digest(f"{label(make)} {namesakes.index(make)} {arguments}")


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_schedule(value: object) -> bool:
    return isinstance(value, StatefulSchedule) or _is_function(value)
