"""K-FAC."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values import tree
from purestep._values.scalars import divisor
from purestep._values.tree import Tree
from purestep.curvature import _linalg as linalg
from purestep.curvature._layers import Capture, Layer
from purestep.curvature._method import CurvatureState, Evidence, Method, Slot, Timing
from purestep.optim._hyperparams import Setting, Settings

_CHOICES = {
    "fisher": ("mc", "empirical", "exact"),
    "likelihood": ("categorical", "gaussian"),
    "bias": ("joint", "separate"),
}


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
    chosen = {"fisher": fisher, "likelihood": likelihood, "bias": bias}
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {_CHOICES[name]}, but is {value!r}.")
    timing = Timing(every, warmup, statistics_every)
    settings = Settings(damping=damping, decay=decay)
    return _KFAC(timing, settings, fisher, likelihood, bias == "joint", output)


@dataclasses.dataclass(eq=False, repr=False)
class _KFAC(Method):
    title = "kfac"
    fisher: str
    likelihood: str
    joint: bool
    output: str | None

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params) if self.joint else params[layer.weight].flatten(1)
        outer, inner = (linalg.identity(size, matrix) for size in matrix.shape)
        started = matrix.new_zeros((), dtype=torch.bool)
        return {"A": inner * 0, "B": outer * 0, "A_inv": inner, "B_inv": outer, "started": started}

    def zeros_for(self, slot: Slot) -> Slot:
        return {key: torch.zeros_like(slot[key]) for key in "AB"}

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        capture = Capture(state.layers, self.output)

        def statistics(loss: Tensor, weight: Tensor, params: Tree, scale: Tensor | None) -> Tree:
            if self.fisher == "empirical":
                count, deltas = divisor(weight), capture.deltas(loss, weight, scale)
                outer = {name: linalg.gram(delta) / count for name, delta in deltas.items()}
            else:
                outer = self._model_fisher(capture, loss)
            found = {}
            for layer in capture.called:
                inner = linalg.second_moment(capture.inputs(layer, ones=self.joint))
                found[layer.weight] = {"A": inner, "B": outer[layer.weight]}
            return found

        return capture.run(objective, statistics)

    def _prediction(self, capture: Capture, loss: Tensor) -> Tensor:
        """The likelihood's parameters, with classes last."""
        prediction, problem = capture.prediction, None
        if prediction is None:
            problem = "no module gives a prediction"
        elif self.likelihood == "categorical":
            if prediction.ndim == 4 and capture.ends_in_convolution:
                prediction = prediction.movedim(1, -1)
            if prediction.ndim < 2 or prediction.shape[-1] < 2:
                problem = f"the prediction has the shape {list(prediction.shape)}"
            elif isinstance(capture.predicted_by, nn.Softmax | nn.Sigmoid):
                problem = f"the prediction comes from a {type(capture.predicted_by).__name__}"
            elif loss.grad_fn is not None and "MseLoss" in loss.grad_fn.name():
                problem = "the loss is a squared error"
        if prediction is None or problem:
            raise ValueError(
                f"kfac needs logits, but {problem}. Name their module with output=, or pass "
                "likelihood='gaussian', or fisher='empirical' for any loss."
            )
        return prediction

    def _model_fisher(self, capture: Capture, loss: Tensor) -> dict[str, Tensor]:
        prediction = self._prediction(capture, loss)
        width = prediction.shape[-1] if prediction.ndim > 1 else 1
        values = linalg.working(prediction.detach()).reshape(-1, width)
        totals: dict[str, Tensor] = {}
        for seed in self._square_roots(values):
            pulled = capture.pulled_back(prediction, seed.reshape(prediction.shape))
            for name, grads in pulled.items():
                totals[name] = linalg.gram(grads) / values.shape[0] + totals.get(name, 0)
        if capture.unreached and self.output is None:
            self.warn_once(
                "kfac takes the last module to return as the prediction, which does not depend on "
                f"{tree.listing(capture.unreached)}. Choose the module with output=, or pass "
                "fisher='empirical'."
            )
        return totals

    def _square_roots(self, values: Tensor) -> Iterator[Tensor]:
        """Rows z whose Σzzᵀ is, or estimates, the Fisher matrix of each row of the prediction."""
        classes = torch.arange(values.shape[1], device=values.device)
        columns = range(values.shape[1])
        if self.likelihood == "gaussian":
            if self.fisher == "mc":
                yield torch.randn_like(values)
            else:
                yield from (torch.zeros_like(values) + (classes == column) for column in columns)
            return
        chances = values.softmax(-1)

        def error(label: Tensor | int) -> Tensor:
            return chances - (classes == label).to(chances.dtype)

        if self.fisher == "mc":
            passed = chances.cumsum(-1)[:, :-1] < torch.rand_like(chances[:, :1])
            yield error(passed.sum(-1, keepdim=True))
        else:
            yield from (chances[:, column, None].sqrt() * error(column) for column in columns)

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        if new := seen.statistics:
            decay, started = seen.numbers["decay"], slot["started"]
            means = {key: linalg.running_mean(slot[key], new[key], decay, started) for key in "AB"}
            slot = slot | means | {"started": torch.ones_like(started)}
        if not self.timing.refreshes(seen.context):
            return slot
        balance = (slot["A"].diagonal().mean() / slot["B"].diagonal().mean()).sqrt()
        balance = torch.where(balance.isfinite() & (balance > 0), balance, 1)
        root, slot = seen.numbers["damping"] ** 0.5, dict(slot)
        for key, damping in (("A", root * balance), ("B", root / balance)):
            inverse = linalg.damped_inverse(slot[key], damping)
            slot[f"{key}_inv"] = torch.where(slot["started"], inverse, slot[f"{key}_inv"])
        return slot

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        return layer.between(slot["B_inv"], grads, slot["A_inv"])
