"""The natural gradient, with a Fisher matrix that is full or has dense blocks on its diagonal."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from purestep._step.makers import GradientMaker
from purestep._step.plan import Plan, trained
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.tree import Tree
from purestep.curvature import _linalg as linalg
from purestep.curvature import _memory as memory
from purestep.curvature._fisher import (
    Fisher,
    FisherMethod,
    Likelihood,
    Term,
    moving_means,
    require_choice,
)
from purestep.curvature._layers import Capture, Layer, find_layers
from purestep.curvature._method import CurvatureState, Evidence, Slot, Timing
from purestep.optim._hyperparams import Setting, Settings

Structure = Literal["full", "layer", "unit", "diagonal"]
# A refresh holds the old and the new matrix and inverse, the statistics, and a factorisation's own.
_COPIES = 10
_RAN = "ran "


def natural_gradient(
    damping: Setting = 1e-2,
    every: int = 10,
    fisher: Fisher = "mc",
    *,
    structure: Structure = "diagonal",
    likelihood: Likelihood = "categorical",
    warmup: int = 0,
    statistics_every: int | None = None,
    decay: Setting = 0.0,
    output: str | None = None,
) -> GradientMaker:
    """The natural gradient (Amari, 1998): g ← (F + λI)⁻¹g.

    F is the mean of ggᵀ over the examples' gradients g, for Linear, Conv2d and normalisation
    layers. ``make_step`` refuses a structure whose matrices cannot fit in the device's memory.

    Args:
        damping: λ.
        every: Updates between inversions.
        fisher: As for `kfac`. ``"exact"`` needs one prediction for each example.
        structure: What is kept of F. ``"full"`` keeps all, ``"layer"`` a block for each layer,
            ``"unit"`` a block for the weights and the bias of each output, and ``"diagonal"`` a
            number for each weight.
        likelihood: As for `kfac`.
        warmup: The first updates, which all refresh.
        statistics_every: Updates between measurements of F. By default ``every``.
        decay: The weight of the old F in a moving average.
        output: As for `kfac`.

    >>> maker = ps.curvature.natural_gradient(damping=0.03, structure="unit")
    """
    require_choice("structure", structure, Structure)
    timing = Timing(every, warmup, statistics_every)
    settings = Settings(damping=damping, decay=decay)
    method = _Full if structure == "full" else _Blocks
    return method(timing, settings, fisher, likelihood, output, structure)


def _blocks(structure: str, units: int, width: int) -> tuple[int, int]:
    """How many blocks a layer's matrix has, and of how many weights each is."""
    size = {"unit": width, "diagonal": 1}.get(structure, units * width)
    return units * width // size, size


def _example_gradients(deltas: Tensor, inputs: Tensor, normalises: bool) -> Tensor:
    """Each example's gradient, shaped like the layer's matrix."""
    if not normalises:
        return deltas.mT @ inputs
    units = deltas.shape[2]
    of_weight = (deltas * inputs[..., :units]).sum(1)
    return torch.cat([of_weight[..., None], deltas.mT @ inputs[..., units:]], 2)


@dataclasses.dataclass(eq=False, repr=False)
class _Blocks(FisherMethod):
    """``F`` and its ``inverse`` are stacks of blocks, of the shape [blocks, size, size]."""

    title = "natural_gradient"
    structure: str

    def layers_of(self, model: nn.Module, params: Mapping[str, Tensor]) -> list[Layer]:
        return find_layers(model, params, norms=True)

    def _check_plan(self, plan: Plan) -> None:
        model = plan.module.layout.model
        params = trained(plan, dict(model.named_parameters()))
        layers = self.layers_of(model, params)
        if layers:
            self._require_room(layers, params)

    def _require_room(self, layers: list[Layer], params: Mapping[str, Tensor]) -> None:
        weights = [params[layer.weight] for layer in layers]
        shapes = [
            (len(weight), math.prod(weight.shape[1:]) + (layer.bias is not None))
            for layer, weight in zip(layers, weights, strict=True)
        ]
        itemsize = max(4, weights[0].itemsize)
        room = memory.capacity(weights[0].device)
        sizes = {}
        for structure in get_args(Structure):
            parts = shapes
            if structure == "full":
                parts = [(1, sum(map(math.prod, shapes)))]
            blocks = (_blocks(structure, *part) for part in parts)
            sizes[structure] = itemsize * sum(count * size**2 for count, size in blocks)
        size = sizes[self.structure]
        if _COPIES * size <= room:
            return
        fitting = [
            f"structure={name!r} ({memory.in_words(own)})"
            for name, own in sizes.items()
            if _COPIES * own <= room
        ]
        raise ValueError(
            f"With structure={self.structure!r}, the Fisher matrix of these "
            f"{sum(map(math.prod, shapes)):,} weights takes {memory.in_words(size)}. A refresh "
            f"needs about {_COPIES} times that, and {weights[0].device} has "
            f"{memory.in_words(room)}. Use {' or '.join([*fitting, 'ps.curvature.kfac'])}."
        )

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params)
        count, size = _blocks(self.structure, *matrix.shape)
        return {
            "F": matrix.new_zeros(count, size, size),
            "inverse": linalg.identity(size, matrix).repeat(count, 1, 1),
            "started": matrix.new_zeros((), dtype=torch.bool),
        }

    def zeros_for(self, slot: Slot) -> Slot:
        return {"F": torch.zeros_like(slot["F"])}

    def estimate(self, capture: Capture, terms: Iterator[Term], state: CurvatureState) -> Tree:
        inputs = {layer: capture.inputs(layer) for layer in capture.called}
        found: dict[str, Slot] = {layer.weight: {"F": 0} for layer in inputs}
        for deltas, count in terms:
            for layer, given in inputs.items():
                own = found[layer.weight]
                squares = self._squares(deltas[layer.weight], given, capture.normalises(layer))
                own["F"] = own["F"] + squares / count
        return found

    def _squares(self, deltas: Tensor, inputs: Tensor, normalises: bool) -> Tensor:
        """The blocks of Σggᵀ."""
        if self.structure == "diagonal" and not normalises:  # which need not hold every g
            return linalg.squared_gradients(deltas, inputs).reshape(-1, 1, 1)
        grads = _example_gradients(deltas, inputs, normalises)
        rows = grads.flatten(1).unflatten(1, _blocks(self.structure, *grads.shape[1:]))
        return rows.permute(1, 2, 0) @ rows.transpose(0, 1)

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        new = seen.statistics
        if new:  # where the layer did not run, its examples' gradients were zeros
            over_all = seen._replace(statistics=new | {"F": new["F"] * new["seen"]})
            slot = moving_means(slot, over_all, *(key for key in new if key != "seen"))
        if not self.timing.refreshes(seen.context):
            return slot
        inverse = self._inverse(layer, slot, seen.numbers["damping"])
        return slot | {"inverse": torch.where(slot["started"], inverse, slot["inverse"])}

    def _inverse(self, layer: Layer, slot: Slot, damping: Tensor | float) -> Tensor:
        if self.structure == "diagonal":
            return (slot["F"] + damping).reciprocal()
        return linalg.damped_inverse(slot["F"], damping).contiguous()  # as a loaded one is

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        matrix = layer.matrix(grads)
        inverse = slot["inverse"]
        columns = matrix.reshape(*inverse.shape[:2], 1)
        if self.structure == "diagonal":
            shaped = inverse * columns
        else:
            shaped = inverse @ columns
        return layer.parts(shaped.reshape(matrix.shape), grads)


@dataclasses.dataclass(frozen=True)
class _Joined:
    """All layers as one, whose matrix is a single row."""

    layers: Sequence[Layer]
    weight = "*"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for layer in self.layers for name in layer.names)

    def matrix(self, values: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([layer.matrix(values).flatten() for layer in self.layers])[None]

    def parts(self, matrix: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes = [sum(like[name].numel() for name in layer.names) for layer in self.layers]
        found: dict[str, Tensor] = {}
        for layer, part in zip(self.layers, matrix[0].split(sizes), strict=True):
            found |= layer.parts(part.view(len(like[layer.weight]), -1), like)
        return found


class _Full(_Blocks):
    """Beside F, the slot has ``"ran <name>"`` for each parameter: above 0 if F has measured it."""

    def blocks_of(self, layers: Sequence[Layer]) -> Sequence[Any]:
        return [_Joined(layers)]

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        ran = {_RAN + name: params[name].new_zeros(params[name].shape) for name in layer.names}
        return super().first_slot(layer, params) | ran

    def zeros_for(self, slot: Slot) -> Slot:
        return super().zeros_for(slot) | {_RAN + n: zeros for n, zeros in _zeros(slot).items()}

    def estimate(self, capture: Capture, terms: Iterator[Term], state: CurvatureState) -> Tree:
        inputs = {layer: capture.inputs(layer) for layer in capture.called}
        if not inputs:
            return {}
        first = capture.called[0]
        examples = inputs[first].shape[0]
        zeros = _zeros(state.own.slots[_Joined.weight])
        odd = [layer.weight for layer, given in inputs.items() if given.shape[0] != examples]
        if odd:
            raise ValueError(
                f"structure='full' needs the same examples on each layer's first axis, but that of "
                f"{tree.listing(odd)} has another length than at {first.weight}. Keep the batch "
                "first, or pass structure='layer'."
            )

        def rows(layer: Layer, deltas: dict[str, Tensor]) -> Tensor:
            if layer not in inputs:
                return layer.matrix(zeros).reshape(1, -1).expand(examples, -1)
            given = deltas[layer.weight], inputs[layer], capture.normalises(layer)
            return _example_gradients(*given).flatten(1)

        total: Any = 0
        for deltas, count in terms:
            grads = torch.cat([rows(layer, deltas) for layer in state.layers], 1)
            total = total + linalg.gram(grads) / count
        ran = {_RAN + name: zeros[name] + 1 for layer in inputs for name in layer.names}
        return {_Joined.weight: {"F": total[None]} | ran}

    def called(self, measured: Mapping[str, Slot]) -> Collection[str]:
        return [key.removeprefix(_RAN) for key in measured.get(_Joined.weight, ())]

    def _inverse(self, layer: Layer, slot: Slot, damping: Tensor | float) -> Tensor:
        # A layer that was not called has only zeros in F, and a 1 leaves its gradient plain.
        ran = layer.matrix({name: slot[_RAN + name] for name in layer.names})
        return super()._inverse(layer, slot, torch.where(ran > 0, ran * 0 + damping, 1))

    def precondition(
        self, grads: dict[str, Any], statistics: Tree, state: CurvatureState, context: Context
    ) -> tuple[dict[str, Any], CurvatureState]:
        unused = _zeros(state.own.slots[_Joined.weight])
        shaped, state = super().precondition(unused | grads, statistics, state, context)
        return {name: shaped[name] for name in grads}, state


def _zeros(slot: Slot) -> dict[str, Tensor]:
    """Zeros shaped like each parameter of a full matrix."""
    return {
        k.removeprefix(_RAN): torch.zeros_like(v) for k, v in slot.items() if k.startswith(_RAN)
    }
