"""K-FAC."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor

from purestep._step.makers import GradientMaker
from purestep._values.tree import Tree
from purestep.curvature import _linalg as linalg
from purestep.curvature._fisher import FisherMethod, Term, moving_means, require_choice
from purestep.curvature._layers import Capture, Layer
from purestep.curvature._method import CurvatureState, Evidence, Slot, Timing
from purestep.optim._hyperparams import Setting, Settings

Bias = Literal["joint", "separate"]


def kfac(
    damping: Setting = 1e-2,
    every: int = 10,
    fisher: Literal["mc", "empirical", "exact"] = "mc",
    *,
    likelihood: Literal["categorical", "gaussian"] = "categorical",
    warmup: int = 0,
    statistics_every: int | None = None,
    decay: Setting = 0.0,
    bias: Literal["joint", "separate"] = "joint",
    output: str | None = None,
) -> GradientMaker:
    """K-FAC (Martens and Grosse, 2015): G ← (B + √λ/π·I)⁻¹·G·(A + π√λ·I)⁻¹ for each layer.

    A is the mean of aaᵀ over examples and positions, for the layer's inputs a. B = Σδδᵀ/n, for the
    gradients δ of each example's loss at its outputs. π = √(mean diag A / mean diag B).

    Args:
        damping: λ.
        every: Updates between inversions.
        fisher: Whose gradients δ are: of labels sampled from the model, of your own loss, or of
            all labels by their probability, which takes a backward pass for each class.
        likelihood: What the prediction is for ``"mc"`` and ``"exact"``: logits, with the classes
            last or as a convolution's channels; or the mean of a Gaussian of variance 1.
        warmup: The first updates, which all refresh.
        statistics_every: Updates between measurements of A and B. By default ``every``.
        decay: The weight of the old A and B in a moving average.
        bias: ``"joint"`` appends a 1 to a, as the paper does. ``"separate"`` gives a bias B⁻¹g.
        output: The module that gives the prediction. By default the last to return one.

    >>> maker = ps.curvature.kfac(damping=0.03, every=10)
    """
    require_choice("bias", bias, Bias)
    timing = Timing(every, warmup, statistics_every)
    settings = Settings(damping=damping, decay=decay)
    return _KFAC(timing, settings, fisher, likelihood, output, bias == "joint")


@dataclasses.dataclass(eq=False, repr=False)
class _KFAC(FisherMethod):
    title = "kfac"
    sums_positions = False
    joint: bool

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        if self.joint:
            matrix = layer.matrix(params)
        else:
            matrix = params[layer.weight].flatten(1)
        outer, inner = (linalg.identity(size, matrix) for size in matrix.shape)
        started = matrix.new_zeros((), dtype=torch.bool)
        return {"A": inner * 0, "B": outer * 0, "A_inv": inner, "B_inv": outer, "started": started}

    def zeros_for(self, slot: Slot) -> Slot:
        return {key: torch.zeros_like(slot[key]) for key in "AB"}

    def estimate(self, capture: Capture, terms: Iterator[Term], state: CurvatureState) -> Tree:
        found: dict[str, Slot] = {layer.weight: {"B": 0} for layer in capture.called}
        for deltas, count in terms:
            for name, delta in deltas.items():
                found[name]["B"] = linalg.gram(delta) / count + found[name]["B"]
        for layer in capture.called:
            found[layer.weight]["A"] = linalg.second_moment(capture.inputs(layer, ones=self.joint))
        return found

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        slot = moving_means(slot, seen, "A", "B")
        if not self.timing.refreshes(seen.context):
            return slot
        balance = (slot["A"].diagonal().mean() / slot["B"].diagonal().mean()).sqrt()
        balance = torch.where(balance.isfinite() & (balance > 0), balance, 1)
        root = seen.numbers["damping"] ** 0.5
        slot = dict(slot)
        for key, damping in (("A", root * balance), ("B", root / balance)):
            inverse = linalg.damped_inverse(slot[key], damping)
            slot[f"{key}_inv"] = torch.where(slot["started"], inverse, slot[f"{key}_inv"])
        return slot

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        return layer.between(slot["B_inv"], grads, slot["A_inv"])
