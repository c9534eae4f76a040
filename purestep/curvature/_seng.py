"""SENG: the empirical natural gradient, from sketches of each example's gradient."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values import checks, tree
from purestep._values.tree import Tree
from purestep.curvature._layers import Capture, Layer
from purestep.curvature._linalg import damped_inverse
from purestep.curvature._method import CurvatureState, Evidence, Method, Slot, Timing
from purestep.optim._hyperparams import Setting, Settings

_CONVOLUTION_RANK = 16
_SIDES = ("deltas", "inputs")  # the factors of an example's gradient: its rows, and its columns


def seng(
    damping: Setting = 1.0,
    every: int = 10,
    *,
    warmup: int = 0,
    examples: int = 128,
    sketch: int = 1024,
    rank: int | None = None,
) -> GradientMaker:
    """SENG (Yang et al., 2022): g ← (g − Uᵀ(UUᵀ + nλI)⁻¹Ug)/λ for each layer.

    That is (UᵀU/n + λI)⁻¹g, where the n rows of U are single examples' gradients at the last
    refresh. Each is kept as two thin factors, and never formed.

    Args:
        damping: λ.
        every: Updates between refreshes.
        warmup: The first updates, which all refresh.
        examples: The most examples to keep: the first of the refreshing batch.
        sketch: On a wider side of a layer, UUᵀ and Ug are estimated from this many coordinates.
        rank: The rank kept of each example's gradient. By default 1 for Linear, which is exact
            without sequences, and 16 for Conv2d.

    >>> maker = ps.curvature.seng(damping=0.3, examples=64)
    """
    timing = Timing(every, warmup)
    settings = Settings(damping=damping)
    examples = checks.whole_number("examples", examples)
    sketch = checks.whole_number("sketch", sketch)
    if rank is not None:
        rank = checks.whole_number("rank", rank)
    return _SENG(timing, settings, examples, sketch, rank)


def _thinned(deltas: Tensor, inputs: Tensor, rank: int) -> list[Tensor]:
    """Factors with ``rank`` positions of each example's δᵀa: exact if its rank is no higher."""
    if inputs.shape[1] > rank:
        test = torch.randn(inputs.shape[2], rank, dtype=inputs.dtype, device=inputs.device)
        basis = torch.linalg.qr(deltas.mT @ (inputs @ test)).Q
        inputs = (deltas @ basis).mT @ inputs
        deltas = basis.mT
    return [F.pad(side, (0, 0, 0, rank - side.shape[1])) for side in (deltas, inputs)]


@dataclasses.dataclass(eq=False, repr=False)
class _SENG(Method):
    title = "seng"
    examples: int
    sketch: int
    rank: int | None

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params)
        rank = self.rank or (_CONVOLUTION_RANK if layer.convolves else 1)
        slot = {"core": matrix.new_zeros(self.examples, self.examples), "gain": matrix.new_ones(())}
        for side, size in zip(_SIDES, matrix.shape, strict=True):
            slot[side] = matrix.new_zeros(self.examples, rank, size)
            if size > self.sketch:
                slot[f"{side}_kept"] = torch.arange(self.sketch, device=matrix.device)
        return slot

    def zeros_for(self, slot: Slot) -> Slot:
        zeros = {side: torch.zeros_like(slot[side]) for side in _SIDES}
        return zeros | {"present": torch.zeros_like(slot["core"][0])}

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        capture = Capture(state.layers)

        def statistics(loss: Tensor, weight: Tensor, params: Tree, scale: Tensor | None) -> Tree:
            found = {}
            deltas = capture.deltas(loss, weight, scale)
            for layer in capture.called:
                name = layer.weight
                inputs = capture.inputs(layer)
                rank = state.own.slots[name]["inputs"].shape[1]
                if self.rank is None and not layer.convolves and inputs.shape[1] > 1:
                    self.warn_once(
                        "seng keeps rank 1 of a Linear's gradient on a sequence. Raise rank= "
                        "for more."
                    )
                self.check_first_axis(layer, inputs, tree.count_examples(objective._batch))
                # Each micro-batch and rank fills rows of its own, so their sum is all of them.
                source = objective._example_numbers(self.examples)
                present = (source >= 0) & (source < inputs.shape[0])
                source = source.clamp(0, inputs.shape[0] - 1)
                with self.shared_randomness(objective.context, inputs.device, name):
                    thin = _thinned(deltas[name][source], inputs[source], rank)
                masked = (torch.where(present[:, None, None], side, 0) for side in thin)
                found[name] = dict(zip(_SIDES, masked, strict=True), present=present)
            return found

        return capture.run(objective, statistics)

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        # Averaging scaled each row by its batch's share of the weight, which "present" records.
        present = seen.statistics["present"]
        share = torch.where(present == 0, 1, present)[:, None, None]
        slot = slot | {side: seen.statistics[side] / share for side in _SIDES}
        for side in _SIDES:
            if f"{side}_kept" in slot:
                with self.shared_randomness(seen.context, present.device, layer.weight, side):
                    order = torch.rand(slot[side].shape[2], device=present.device).argsort()
                slot[f"{side}_kept"] = order[: self.sketch].sort().values
        deltas, inputs, ratio = _sketched(slot)
        count, rank = deltas.shape[:2]
        rows = deltas.flatten(0, 1), inputs.flatten(0, 1)
        products: Any = math.prod(side @ side.T for side in rows)
        kernel = products.view(count, rank, count, rank).sum((1, 3)) * ratio
        damping = torch.zeros_like(slot["gain"]) + seen.numbers["damping"]
        core = damped_inverse(kernel, (present != 0).sum().clamp(min=1) * damping) * ratio
        return slot | {"core": core, "gain": (1 / damping).to(slot["gain"].dtype)}

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        matrix = layer.matrix(grads)
        small = matrix
        deltas, inputs, _ = _sketched(slot)
        for axis, side in enumerate(_SIDES):
            if f"{side}_kept" in slot:
                small = small.index_select(axis, slot[f"{side}_kept"])
        overlaps = ((inputs @ small.T) * deltas).sum((1, 2))
        weighted = slot["deltas"] * (slot["core"] @ overlaps)[:, None, None]
        along_examples = weighted.flatten(0, 1).T @ slot["inputs"].flatten(0, 1)
        return layer.parts((matrix - along_examples) * slot["gain"], grads)


def _sketched(slot: Slot) -> tuple[Tensor, Tensor, float]:
    """The kept coordinates of both factors, and the inverse of the share that is kept."""

    def kept(side: str) -> Tensor:
        if f"{side}_kept" not in slot:
            return slot[side]
        return slot[side].index_select(2, slot[f"{side}_kept"])

    deltas, inputs = map(kept, _SIDES)
    elements = slot["deltas"].shape[2] * slot["inputs"].shape[2]
    return deltas, inputs, elements / (deltas.shape[2] * inputs.shape[2])
