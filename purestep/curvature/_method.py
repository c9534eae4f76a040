"""What the methods share: their state, when they refresh, and what they do with a failure."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purestep import pickled
from purestep._module.generators import keyed
from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values import checks, tree
from purestep._values.context import Context
from purestep._values.scalars import widen
from purestep._values.selection import all_finite, select
from purestep._values.transform_state import TransformState
from purestep._values.tree import Tree
from purestep.curvature._layers import Layer, find_layers
from purestep.optim._hyperparams import Scalar, Settings

Slot = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Timing:
    """When a method works. The host decides: a compiled step has a graph with it, and one without.

    Attributes:
        every: Updates between refreshes of the preconditioner.
        warmup: The first updates, which all gather and refresh.
        statistics_every: Updates between measurements, if not ``every``.
    """

    every: int
    warmup: int
    statistics_every: int | None = None

    def __post_init__(self) -> None:
        if self.statistics_every is not None:
            checks.whole_number("every", self.statistics_every)
        checks.whole_number("every", self.every)
        checks.whole_number("warmup", self.warmup, least=0)

    def gathers(self, context: Context) -> bool:
        return self._is_due(self.statistics_every or self.every, context)

    def refreshes(self, context: Context) -> bool:
        return self._is_due(self.every, context)

    def _is_due(self, every: int, context: Context) -> bool:
        if every == 1:
            return True
        assert context.updates is not None
        count = context.updates - self.warmup
        return bool((count < 0) | (count % every == 0))


@pickled.by_name
class CurvatureState(NamedTuple):
    """``own.slots`` has each layer's matrices, under the name of its weight."""

    own: TransformState
    layers: tuple[Layer, ...]
    failures: Tensor


class Evidence(NamedTuple):
    """What a layer learns from in one update.

    Attributes:
        statistics: The layer's own, averaged over the micro-batches in which it ran, whose share
            of the update is under ``"seen"``. Empty if the update gathered none.
        grads: The averaged gradients of all layers.
        numbers: The method's settings, as they are at this update.
    """

    statistics: Slot
    grads: dict[str, Tensor]
    numbers: dict[str, Scalar]
    context: Context


@dataclasses.dataclass(eq=False, repr=False)
class Method(GradientMaker):
    """A method that keeps some matrices for each layer. A subclass gives the formulas."""

    timing: Timing
    settings: Settings
    title = ""

    def __post_init__(self) -> None:
        self.warn_once = checks.WarnOnce()
        self._may_draw = self.settings.may_draw  # the methods seed their own draws

    def layers_of(self, model: nn.Module, params: Mapping[str, Tensor]) -> list[Layer]:
        return find_layers(model, params)

    def blocks_of(self, layers: Sequence[Layer]) -> Sequence[Layer]:
        """What has a slot of its own."""
        return layers

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        """A layer's state, such that it gets the plain gradient until the first refresh."""
        raise NotImplementedError

    def zeros_for(self, slot: Slot) -> Slot:
        """Zeros shaped like a layer's statistics."""
        raise NotImplementedError

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        """The gradient, with the statistics of each layer that has any."""
        raise NotImplementedError

    def called(self, measured: Mapping[str, Slot]) -> Collection[str]:
        """The weights of the layers from which `measure` took these statistics."""
        return measured

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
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
        slots = {layer.weight: self.first_slot(layer, params) for layer in self.blocks_of(layers)}
        failures = torch.zeros((), dtype=torch.int64, device=next(iter(params.values())).device)
        own = TransformState(self.settings.init(params), slots)
        return CurvatureState(own, tuple(layers), failures)

    def announce_plain(self, names: list[str]) -> None:
        if names:
            self.warn_once(f"{self.title} leaves the plain gradient to {tree.listing(names, 20)}.")

    def check_first_axis(self, layer: Layer, values: Tensor, examples: int) -> None:
        if values.shape[0] != examples:
            self.warn_once(
                f"{self.title} takes the first axis at {layer.weight} for the examples, but its "
                "length is not the batch's. Keep the batch first, as with batch_first=True."
            )

    def zero_statistics(self, state: CurvatureState) -> Tree:
        # "seen" averages to the share of the accumulation in which the layer ran.
        statistics = {}
        for name, slot in state.own.slots.items():
            seen = widen(state.failures.new_zeros((), dtype=torch.float32))
            statistics[name] = self.zeros_for(slot) | {"seen": seen}
        return statistics

    def gradients(self, objective: Objective, state: CurvatureState) -> Gradients:
        if not self.timing.gathers(objective.context):
            return objective()
        found = self.measure(objective, state)
        measured = found.statistics or {}
        statistics = self.zero_statistics(state)
        # As in attention, which uses its output layer's weight without calling the layer.
        called = self.called(measured)
        missed = [x for x in state.layers if x.weight in found.grads and x.weight not in called]
        self.announce_plain([name for layer in missed for name in layer.names])
        for name, own in measured.items():
            zeros = statistics[name]
            own = zeros | own | {"seen": torch.ones_like(zeros["seen"])}
            statistics[name] = {key: own[key].to(zero.dtype) for key, zero in zeros.items()}
        return dataclasses.replace(found, statistics=statistics)

    def precondition(
        self, grads: dict[str, Any], statistics: Tree, state: CurvatureState, context: Context
    ) -> tuple[dict[str, Any], CurvatureState]:
        numbers, hyper = self.settings.advance(state.own.hyper, context)
        slots = dict(state.own.slots)
        failures = state.failures
        shaped = dict(grads)
        changes = self.timing.gathers(context) or self.timing.refreshes(context)
        for layer in self.blocks_of(state.layers):
            name = layer.weight
            old = slots[layer.weight]
            if not all(isinstance(grads.get(part), Tensor) for part in layer.names):
                continue
            if changes:
                own, ran = _of_layer(statistics, name, failures)
                new = self.advanced(layer, old, Evidence(own, grads, numbers, context))
                # Tensors are never written to, so one that was handed on needs no second look.
                sound = all_finite({k: v for k, v in new.items() if v is not old[k]}).to(ran.device)
                slots[name] = select(ran & sound, new, old)
                failures = failures + (ran & ~sound)
            shaped |= self.applied(layer, slots[name], grads)
        return shaped, CurvatureState(TransformState(hyper, slots), state.layers, failures)

    def metrics(self, state: CurvatureState) -> dict[str, Tensor]:
        return {"curvature_failures": state.failures.clone()}

    def shared_randomness(self, context: Context, device: torch.device, *stream: str) -> Any:
        """A context of random numbers that an update's micro-batches and ranks have in common."""
        assert context._seed is not None and context.updates is not None
        name = "/".join((self.title, *stream, str(context.phase)))
        return keyed(context._seed, context.updates, name, device)


def _of_layer(statistics: Tree, name: str, like: Tensor) -> tuple[Slot, Tensor]:
    """A layer's means over the micro-batches in which it ran, and whether it did."""
    if statistics is None:
        return {}, torch.ones_like(like, dtype=torch.bool)
    seen = statistics[name]["seen"]
    share = torch.where(seen == 0, 1, seen)
    means = {key: value / share for key, value in statistics[name].items()}
    return means | {"seen": seen}, seen != 0
