"""What the methods share: their state, when they refresh, and what they do with a failure."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep._module.generators import keyed
from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values import checks, tree
from purestep._values.context import Context
from purestep._values.scalars import widen
from purestep._values.selection import all_finite, select
from purestep._values.transform_state import TransformState
from purestep._values.tree import Tree
from purestep.curvature._layers import Capture, Layer, find_layers
from purestep.optim._hyperparams import Scalar, Setting, Settings

Slot = dict[str, Any]
Numbers = dict[str, Scalar]


@dataclasses.dataclass(frozen=True)
class Refresh:
    every: int
    warmup: int

    def __post_init__(self) -> None:
        checks.whole_number("every", self.every)
        checks.whole_number("warmup", self.warmup, least=0)

    def is_due(self, context: Context) -> bool:
        """Decided on the host: a compiled step has one graph with the work, and one without."""
        if self.every == 1:
            return True
        assert context.updates is not None
        count = context.updates - self.warmup
        return bool((count < 0) | (count % self.every == 0))


class CurvatureState(NamedTuple):
    """``own.slots`` has each layer's matrices, under the name of its weight."""

    own: TransformState
    layers: tuple[Layer, ...]
    failures: Tensor


class Tapping(NamedTuple):
    """A `Tap` from its two halves."""

    recording: Callable[[Mapping[str, nn.Module]], contextlib.AbstractContextManager[object]]
    statistics: Callable[..., Tree]


class Method(GradientMaker):
    """A method that keeps some matrices for each layer. A subclass gives the formulas."""

    title = ""

    def __init__(
        self, refresh: Refresh, gather: Refresh | None = None, **settings: Setting
    ) -> None:
        self.refresh, self.gather = refresh, gather or refresh
        self.settings = Settings(**settings)
        self.warn_once = checks.WarnOnce()

    def layers_of(self, model: nn.Module, params: Mapping[str, Tensor]) -> list[Layer]:
        return find_layers(model, params)

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        """A layer's state, such that it gets the plain gradient until the first refresh."""
        raise NotImplementedError

    def zeros_for(self, slot: Slot) -> Slot:
        """Zeros shaped like a layer's statistics."""
        raise NotImplementedError

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        """The gradient, with the statistics of each layer that has any."""
        raise NotImplementedError

    def advanced(
        self,
        layer: Layer,
        slot: Slot,
        statistics: Slot | None,
        grads: dict[str, Tensor],
        numbers: Numbers,
        context: Context,
    ) -> Slot:
        """A layer's next state, on an update that gathers or refreshes."""
        raise NotImplementedError

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        """A layer's preconditioned gradients."""
        raise NotImplementedError

    def init(self, model: nn.Module, params: Mapping[str, Tensor]) -> CurvatureState:
        layers = self.layers_of(model, params)
        if not layers:
            raise ValueError(f"{self.title} finds no layer of this model that it can precondition.")
        covered = {name for layer in layers for name in layer.names}
        self.announce_plain([name for name in params if name not in covered])
        slots = {layer.weight: self.first_slot(layer, params) for layer in layers}
        failures = torch.zeros((), dtype=torch.int64, device=next(iter(params.values())).device)
        return CurvatureState(
            TransformState(self.settings.init(params), slots), tuple(layers), failures
        )

    def announce_plain(self, names: list[str]) -> None:
        if names:
            self.warn_once(f"{self.title} leaves the plain gradient to {tree.listing(names, 20)}.")

    def zero_statistics(self, state: CurvatureState) -> Tree:
        # "seen" averages to the share of the window in which the layer ran.
        return {
            name: self.zeros_for(slot)
            | {"seen": widen(state.failures.new_zeros((), dtype=torch.float32))}
            for name, slot in state.own.slots.items()
        }

    def gradients(self, objective: Objective, state: CurvatureState) -> Gradients:
        if not self.gather.is_due(objective.context):
            return objective()
        found = self.measure(objective, state)
        measured, statistics = found.statistics or {}, self.zero_statistics(state)
        # As in attention, which uses its output layer's weight without calling the layer.
        missed = [x for x in state.layers if x.weight in found.grads and x.weight not in measured]
        self.announce_plain([name for layer in missed for name in layer.names])
        for name, own in measured.items():
            own = own | {"seen": torch.ones_like(statistics[name]["seen"])}
            statistics[name] = {
                key: own[key].to(zero.dtype) for key, zero in statistics[name].items()
            }
        return dataclasses.replace(found, statistics=statistics)

    def precondition(
        self, grads: dict[str, Any], statistics: Tree, state: CurvatureState, context: Context
    ) -> tuple[dict[str, Any], CurvatureState]:
        numbers, hyper = self.settings.advance(state.own.hyper, context)
        slots, failures, shaped = dict(state.own.slots), state.failures, dict(grads)
        changes = self.gather.is_due(context) or self.refresh.is_due(context)
        for layer in state.layers:
            name = layer.weight
            if not all(isinstance(grads.get(part), Tensor) for part in layer.names):
                continue
            if changes:
                own, ran = _of_layer(statistics, name, failures)
                new = self.advanced(layer, slots[name], own, grads, numbers, context)
                sound = all_finite({k: v for k, v in new.items() if v is not slots[name][k]}).to(
                    ran.device
                )
                slots[name], failures = (
                    select(ran & sound, new, slots[name]),
                    failures + (ran & ~sound),
                )
            shaped |= self.applied(layer, slots[name], grads)
        return shaped, CurvatureState(TransformState(hyper, slots), state.layers, failures)

    def metrics(self, state: CurvatureState) -> dict[str, Tensor]:
        return {"curvature_failures": state.failures.clone()}


def _of_layer(statistics: Tree, name: str, like: Tensor) -> tuple[Slot | None, Tensor]:
    """A layer's means over the micro-batches in which it ran, and whether it did."""
    if statistics is None:
        return None, torch.ones_like(like, dtype=torch.bool)
    seen = statistics[name]["seen"]
    share = torch.where(seen == 0, 1, seen)
    return {key: value / share for key, value in statistics[name].items()}, seen != 0


def captured(
    objective: Objective, capture: Capture, statistics: Callable[..., Tree], params: Any = None
) -> Gradients:
    """One pass, with ``statistics(loss, weight, params, scale)`` of what the layers saw."""
    return objective(params, _tap=Tapping(capture.recording, statistics))


def shared_randomness(
    context: Context, stream: str, device: torch.device
) -> contextlib.AbstractContextManager[object]:
    """Random numbers that all micro-batches and ranks of an update have in common."""
    assert context._seed is not None and context.updates is not None
    return keyed(context._seed, context.updates, f"{stream}/{context.phase}", device)


def running_mean(old: Tensor, new: Tensor, decay: Scalar, started: Tensor) -> Tensor:
    """decay·old + (1 − decay)·new, and just ``new`` the first time."""
    return new + (old - new) * (started.to(old.dtype) * decay)
