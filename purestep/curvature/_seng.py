"""SENG: the empirical natural gradient, from sketches of each example's gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values import checks, tree
from purestep._values.context import Context
from purestep._values.tree import Tree
from purestep.curvature._layers import Capture, Layer
from purestep.curvature._linalg import damped_inverse
from purestep.curvature._method import (
    CurvatureState,
    Method,
    Numbers,
    Refresh,
    Slot,
    captured,
    shared_randomness,
)
from purestep.optim._hyperparams import Setting

_CONVOLUTION_RANK = 16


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
    method = _SENG(Refresh(every, warmup), damping=damping)
    method.examples, method.sketch = (
        checks.whole_number("examples", examples),
        checks.whole_number("sketch", sketch),
    )
    method.rank = rank if rank is None else checks.whole_number("rank", rank)
    return method


def _thinned(deltas: Tensor, inputs: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Factors with ``rank`` positions of each example's δᵀa: exact if its rank is no higher."""
    if inputs.shape[1] > rank:
        test = torch.randn(inputs.shape[2], rank, dtype=inputs.dtype, device=inputs.device)
        basis = torch.linalg.qr(deltas.mT @ (inputs @ test)).Q
        deltas, inputs = basis.mT, (deltas @ basis).mT @ inputs
    return F.pad(deltas, (0, 0, 0, rank - deltas.shape[1])), F.pad(
        inputs, (0, 0, 0, rank - inputs.shape[1])
    )


class _SENG(Method):
    title = "seng"
    examples: int
    sketch: int
    rank: int | None

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params)
        rank = self.rank or (_CONVOLUTION_RANK if layer.convolves else 1)
        slot = {"core": matrix.new_zeros(self.examples, self.examples), "gain": matrix.new_ones(())}
        for side, size in zip(("deltas", "inputs"), matrix.shape, strict=True):
            slot[side] = matrix.new_zeros(self.examples, rank, size)
            if size > self.sketch:
                slot[f"{side}_kept"] = torch.arange(self.sketch, device=matrix.device)
        return slot

    def zeros_for(self, slot: Slot) -> Slot:
        return {side: torch.zeros_like(slot[side]) for side in ("deltas", "inputs")} | {
            "present": torch.zeros_like(slot["core"][0])
        }

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        capture = Capture(list(state.layers))

        def statistics(loss: Tensor, weight: Tensor, params: Tree, scale: Tensor | None) -> Tree:
            found, deltas = {}, capture.example_gradients(loss, weight, scale)
            for layer in capture.called:
                inputs, rank = (
                    capture.inputs(layer),
                    state.own.slots[layer.weight]["inputs"].shape[1],
                )
                if self.rank is None and not layer.convolves and inputs.shape[1] > 1:
                    self.warn_once(
                        "seng keeps rank 1 of a Linear's gradient on a sequence. Raise rank= "
                        "for more."
                    )
                if inputs.shape[0] != tree.count_examples(objective._batch):
                    self.warn_once(
                        f"seng takes the first axis at {layer.weight} for the examples, but its "
                        "length is not the batch's. Keep the batch first, as with batch_first=True."
                    )
                # Each micro-batch and rank fills rows of its own, so their sum is all of them.
                source = objective._example_numbers(self.examples)
                present = (source >= 0) & (source < inputs.shape[0])
                source = source.clamp(0, inputs.shape[0] - 1)
                with shared_randomness(objective.context, f"seng/{layer.weight}", inputs.device):
                    thin = _thinned(deltas[layer.weight][source], inputs[source], rank)
                masked = (torch.where(present[:, None, None], side, 0) for side in thin)
                found[layer.weight] = dict(zip(("deltas", "inputs"), masked, strict=True)) | {
                    "present": present
                }
            return found

        return captured(objective, capture, statistics)

    def advanced(
        self,
        layer: Layer,
        slot: Slot,
        statistics: Slot | None,
        grads: dict[str, Tensor],
        numbers: Numbers,
        context: Context,
    ) -> Slot:
        assert statistics is not None
        # Averaging scaled each row by its batch's share of the weight, which "present" records.
        present = statistics["present"]
        share = torch.where(present == 0, 1, present)[:, None, None]
        slot = slot | {side: statistics[side] / share for side in ("deltas", "inputs")}
        for side in ("deltas", "inputs"):
            if f"{side}_kept" in slot:
                with shared_randomness(context, f"seng/{layer.weight}/{side}", present.device):
                    order = torch.rand(slot[side].shape[2], device=present.device).argsort()
                slot[f"{side}_kept"] = order[: self.sketch].sort().values
        deltas, inputs, ratio = _sketched(slot)
        count, rank = deltas.shape[:2]
        products: Any = math.prod(
            side.flatten(0, 1) @ side.flatten(0, 1).T for side in (deltas, inputs)
        )
        kernel = products.view(count, rank, count, rank).sum((1, 3)) * ratio
        damping = torch.zeros_like(slot["gain"]) + numbers["damping"]
        core = damped_inverse(kernel, (present != 0).sum().clamp(min=1) * damping) * ratio
        return slot | {"core": core, "gain": (1 / damping).to(slot["gain"].dtype)}

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        matrix = small = layer.matrix(grads)
        deltas, inputs, _ = _sketched(slot)
        for axis, side in enumerate(("deltas", "inputs")):
            if f"{side}_kept" in slot:
                small = small.index_select(axis, slot[f"{side}_kept"])
        overlaps = ((inputs @ small.T) * deltas).sum((1, 2))
        weighted = slot["deltas"] * (slot["core"] @ overlaps)[:, None, None]
        return layer.parts(
            (matrix - weighted.flatten(0, 1).T @ slot["inputs"].flatten(0, 1)) * slot["gain"], grads
        )


def _sketched(slot: Slot) -> tuple[Tensor, Tensor, float]:
    """The kept coordinates of both factors, and the inverse of the share that is kept."""
    deltas, inputs = (
        slot[side].index_select(2, slot[f"{side}_kept"]) if f"{side}_kept" in slot else slot[side]
        for side in ("deltas", "inputs")
    )
    return (
        deltas,
        inputs,
        slot["deltas"].shape[2] * slot["inputs"].shape[2] / (deltas.shape[2] * inputs.shape[2]),
    )
