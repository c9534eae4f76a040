"""Turns a function of full tensors into a transform, for users and for purestep's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._module.gathering import full_tensors, in_turn
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.checks import WarnOnce
from purestep._values.context import Context
from purestep._values.placement import in_force
from purestep._values.ranks import Shard, is_shard
from purestep._values.scalars import wide_float
from purestep._values.transform_state import TransformState
from purestep.optim._counts import Counts
from purestep.optim._formula import Slot
from purestep.optim._hyperparams import Settings, UsersSettings, named_betas
from purestep.optim._per_parameter import densified, require_slots
from purestep.optim._transform import Named, Transform, named_transform
from purestep.parallel._collectives import gathered

Tensors = dict[str, Tensor]
Rule = Callable[
    [Tensors, dict[str, Slot], Tensors, Tensors, Tensors], tuple[Tensors, dict[str, Slot]]
]
"""(gradients, slots, parameters, hyperparameters, counts) -> (updates, next slots)"""


def custom(
    update: Rule, init: Callable[[Tensor], Slot] | None = None, **hyperparams: Any
) -> Transform:
    """Your own transform, with hyperparameters and counts of updates as the built-in ones have.

    ``init(param)`` gives one parameter's slot: a dict of the tensors that it needs to keep.
    ``update(grads, slots, params, h, counts)`` gives ``(updates, slots)``. All but ``h`` are dicts
    by name, of only the parameters that have a gradient. ``counts[name]`` is the number of that
    parameter's earlier updates. ``h`` has this update's hyperparameters. Both hold scalar tensors.

    Each keyword is a number or a schedule, which `with_hyperparams` can change and a step reports.
    ``betas`` arrives as ``beta1`` and ``beta2``. Draw random numbers from torch as usual: the step
    seeds them from the state.

    >>> def update(grads, slots, params, h, counts):
    ...     return {n: -h["lr"] * g.sign() / (1 + counts[n]) for n, g in grads.items()}, slots
    >>> sign_descent, params = optim.custom(update, lr=0.5), {"w": torch.zeros(1)}
    >>> sign_descent.update({"w": torch.tensor([3.0])}, sign_descent.init(params), params)[0]
    {'w': tensor([-0.5000])}
    """
    if not callable(update) or not (init is None or callable(init)):
        raise TypeError(
            "custom takes the functions update and init, and then hyperparameters by keyword, "
            "as in optim.custom(update, init, lr=1e-3)."
        )
    if "group" in hyperparams:
        raise ValueError("with_hyperparams has its own group=, so give that number another name.")
    if "betas" in hyperparams:
        hyperparams |= named_betas(hyperparams.pop("betas"))
    return FullTensors("custom", UsersSettings(**hyperparams), update, init).transform()


@dataclasses.dataclass(frozen=True)
class FullTensors:
    """A transform that is not elementwise. `custom` says what ``rule`` and ``first_slot`` get.

    The rule sees dense gradients and full slots, even where ranks keep shards of them. On a mesh,
    purestep's own rules get a few parameters at a time, as they treat each by itself.
    """

    title: str
    settings: Settings
    rule: Rule
    first_slot: Callable[[Tensor], Slot] | None = None
    warn_once: WarnOnce = dataclasses.field(default_factory=WarnOnce)

    def transform(self) -> Transform:
        draws = self.settings.is_users or self.settings.may_draw
        return named_transform(self._init, self._update, draws=draws)

    def _init(self, params: Named) -> TransformState:
        slots = {name: self._first_slot(name, param) for name, param in params.items()}
        return TransformState(self.settings.init(params), slots, Counts.first(params))

    def _first_slot(self, name: str, param: Tensor) -> Slot:
        placement = in_force()
        if self.first_slot is None:
            slot = {}
        else:
            slot = self.first_slot(full_tensors(placement, {name: param})[name])
        if not isinstance(slot, Mapping) or not all(isinstance(v, Tensor) for v in slot.values()):
            raise TypeError(
                f"The init of {self.title} must give a dict of tensors, such as "
                f"{{'mean': torch.zeros_like(param)}}, but gave {slot!r:.60} for {name}."
            )
        if placement is not None and name in placement.specs:
            size, rank, _ = placement.grid.world
            return {k: Shard.of(v, rank, size) if v.ndim else v.clone() for k, v in slot.items()}  # type: ignore[misc]
        # Copies, as a donated state may not hold one tensor twice.
        return {key: value.clone() for key, value in slot.items()}

    def _update(
        self, grads: Named, state: TransformState, params: Named, context: Context | None
    ) -> tuple[Named, TransformState]:
        require_slots(self.title, grads, state)
        _, hyper = self.settings.advance(state.hyper, context)
        if not grads:
            return {}, dataclasses.replace(state, hyper=hyper)
        assert state.counts is not None
        each = state.counts.to(wide_float(state.counts.device)).unbind()
        counts = dict(zip(sorted(state.slots), each, strict=True))
        h = hyper.constants | hyper.scheduled
        placement = in_force()
        updates: Tensors = {}
        slots = dict(state.slots)
        # A user's rule may relate the parameters to each other, so it gets them all at once.
        for names in in_turn(None if self.settings.is_users else placement, grads):
            dense = {name: densified(self.title, grads[name], self.warn_once) for name in names}
            own, new = self._applied(
                full_tensors(placement, dense),
                full_slots({name: slots[name] for name in names}),
                full_tensors(placement, {name: params[name] for name in names}),
                h,
                {name: counts[name] for name in names},
            )
            if placement is not None:
                own = placement.shards(own)
            updates |= own
            slots |= {name: sharded_like(slots[name], new[name]) for name in names}
        updates = {name: updates[name] for name in grads}
        return updates, TransformState(hyper, slots, Counts(state, grads, None).after)

    def _applied(
        self, grads: Tensors, old: dict[str, Slot], params: Tensors, h: Tensors, counts: Tensors
    ) -> tuple[Tensors, dict[str, Slot]]:
        if self.settings.is_users:
            tracer().watch_function(self.rule)
            old = tree.map_tensors(tracer().clone, old)  # torch's habit is to write to moments
            if in_force() is not None:
                self.warn_once(
                    "optim.custom gives its rule all tensors whole, so during the update each "
                    "rank holds the whole model. Give it fewer with optim.partition."
                )
        # Dicts of its own, so that it may assign to them.
        result = self.rule(dict(grads), {n: dict(s) for n, s in old.items()}, params, h, counts)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"The update of {self.title} must return (updates, slots).")
        return self._like(grads, result[0], "updates"), self._like(old, result[1], "slots")

    def _like(self, old: Any, new: Any, path: str) -> Any:
        """``new`` in the dtypes of ``old``. Against a scalar, a hyperparameter sets the dtype."""
        if isinstance(old, Tensor):
            if isinstance(new, Tensor) and new.shape == old.shape:
                return new.to(old.dtype)
            expected = tree.describe(old)
            found = tree.describe(new)
        elif isinstance(new, Mapping) and new.keys() == old.keys():
            return {key: self._like(old[key], new[key], f"{path}[{key!r}]") for key in old}
        else:
            expected = f"a dict of {list(old)!r:.200}"
            if isinstance(new, Mapping):
                found = f"one of {list(new)!r:.200}"
            else:
                found = tree.describe(new)
        raise ValueError(f"The update of {self.title} gave {found} as {path}. Give {expected}.")


def full_slots(slots: dict[str, Any]) -> dict[str, Slot]:
    """Slots with their shards all-gathered."""
    shards = [value for slot in slots.values() for value in slot.values() if is_shard(value)]
    if not shards:
        return slots
    flat = gathered([shard.values for shard in shards], shards[0].size)
    joined = {
        id(shard): values[: torch.Size(shard.shape).numel()].view(shard.shape)
        for shard, values in zip(shards, flat, strict=True)
    }
    return {n: {k: joined.get(id(v), v) for k, v in slot.items()} for n, slot in slots.items()}


def sharded_like(old: dict[str, Any], new: Slot) -> dict[str, Any]:
    """A slot that is sharded as ``old`` is. They are copies: a view would keep the rest alive."""
    return {
        key: was.holding(was.part_of(new[key]).clone()) if is_shard(was) else new[key]
        for key, was in old.items()
    }
