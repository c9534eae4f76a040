"""EKFAC: K-FAC's eigenvectors, with eigenvalues that are measured along them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._step.makers import GradientMaker
from purestep._values.selection import select
from purestep._values.tree import Tree
from purestep.curvature import _linalg as linalg
from purestep.curvature._fisher import Fisher, FisherMethod, Likelihood, Term, moving_means
from purestep.curvature._layers import Capture, Layer
from purestep.curvature._method import CurvatureState, Evidence, Slot, Timing
from purestep.optim._hyperparams import Scalar, Setting, Settings

_TIED_WITHIN = 32  # roundings of the largest eigenvalue


def ekfac(
    damping: Setting = 1e-2,
    every: int = 10,
    fisher: Fisher = "mc",
    *,
    likelihood: Likelihood = "categorical",
    warmup: int = 0,
    statistics_every: int | None = None,
    decay: Setting = 0.0,
    output: str | None = None,
) -> GradientMaker:
    """EKFAC (George et al., 2018): G ← U·(UᵀGV / (S + λ))·Vᵀ for each layer.

    U and V are the eigenvectors of `kfac`'s B and A. S is the mean of (UᵀgV)² over the examples'
    gradients g, and both the square and the division go element by element.

    U and V are known only once all micro-batches and ranks have been seen. So a refresh's U and V
    come into use at the next measurement, which finds their S. The first refresh is used at once,
    with the products of B's and A's eigenvalues for S.

    Args:
        damping: λ.
        every: Updates between eigendecompositions.
        fisher: As for `kfac`. ``"exact"`` needs one prediction for each example.
        likelihood: As for `kfac`.
        warmup: The first updates, which all refresh.
        statistics_every: Updates between measurements of A, B and S. By default ``every``.
        decay: The weight of the old A, B and S in a moving average.
        output: As for `kfac`.

    >>> maker = ps.curvature.ekfac(damping=0.03, every=50, statistics_every=5, decay=0.9)
    """
    timing = Timing(every, warmup, statistics_every)
    return _EKFAC(timing, Settings(damping=damping, decay=decay), fisher, likelihood, output)


def _ties(values: Tensor) -> Tensor:
    """A number for each of some rising eigenvalues, which is the same for those that are equal."""
    margin = _TIED_WITHIN * torch.finfo(values.dtype).eps * values[-1]
    return (values - torch.cat([values[:1], values[:-1]]) > margin).cumsum(0)


def _pooled(rows: Tensor, ties: Tensor) -> Tensor:
    """Each row as the mean of those that are tied with it.

    Rounding decides which eigenvectors equal eigenvalues get, such as the zeros that a small batch
    leaves. The mean along them is the same for every choice.
    """
    together = (ties[:, None] == ties).to(rows.dtype)
    return (together / together.sum(1, keepdim=True)) @ rows


def _in_use(slot: Slot, damping: Scalar) -> Slot:
    """The slot with its latest eigenvectors, and their scales, as the preconditioner."""
    gain = (slot["S"] + damping).reciprocal()
    return slot | {"U": slot["U_next"].clone(), "V": slot["V_next"].clone(), "gain": gain}


class _EKFAC(FisherMethod):
    """``U``, ``V`` and ``gain`` precondition. ``S`` is measured along ``U_next`` and ``V_next``."""

    title = "ekfac"

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params)
        slot = {"S": matrix.new_zeros(matrix.shape), "gain": matrix.new_ones(matrix.shape)}
        for factor, side, size in zip("BA", "UV", matrix.shape, strict=True):
            slot[factor] = matrix.new_zeros(size, size)
            slot |= {key: linalg.identity(size, matrix) for key in (side, f"{side}_next")}
            slot[f"{side}_ties"] = torch.arange(size, device=matrix.device)
        return slot | {key: matrix.new_zeros((), dtype=torch.bool) for key in ("started", "ready")}

    def zeros_for(self, slot: Slot) -> Slot:
        return {key: torch.zeros_like(slot[key]) for key in "ABS"}

    def estimate(self, capture: Capture, terms: Iterator[Term], state: CurvatureState) -> Tree:
        found: dict[str, Any] = {}
        slots = state.own.slots
        turned = {}
        for layer in capture.called:
            name = layer.weight
            inputs = capture.inputs(layer)
            found[name] = {"A": linalg.second_moment(inputs), "B": 0, "S": 0}
            turned[name] = inputs @ slots[name]["V_next"].to(inputs.dtype)
        for deltas, count in terms:
            for name, delta in deltas.items():
                own = found[name]
                basis = slots[name]["U_next"].to(delta.dtype)
                own["B"] = own["B"] + linalg.gram(delta) / count
                own["S"] = own["S"] + linalg.squared_gradients(delta @ basis, turned[name]) / count
        return found

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        damping = seen.numbers["damping"]
        ready = slot["ready"]
        new = seen.statistics
        if new:
            # Where the layer did not run, its examples' gradients were zeros.
            scales = _pooled(_pooled(new["S"].T, slot["V_ties"]).T, slot["U_ties"])
            over_all = {"S": scales * new["seen"], "B": new["B"] * new["seen"]}
            slot = moving_means(slot, seen._replace(statistics=new | over_all), "A", "B", "S")
            slot = select(ready, _in_use(slot, damping), slot)
        if not self.timing.refreshes(seen.context):
            return slot

        outer, left = linalg.eigen(slot["B"])
        inner, right = linalg.eigen(slot["A"])
        # The diagonal, along the new eigenvectors, of the matrix that S stands for.
        carried = (left.T @ slot["U_next"]).square() @ slot["S"]
        carried = carried @ (slot["V_next"].T @ right).square()
        turned = slot | {
            "S": torch.where(ready, carried, torch.outer(outer, inner)),
            "U_next": left,
            "V_next": right,
            "U_ties": _ties(outer),
            "V_ties": _ties(inner),
            "ready": torch.ones_like(ready),
        }
        turned = select(ready, turned, _in_use(turned, damping))
        return select(slot["started"], turned, slot)

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        left = slot["U"]
        right = slot["V"]
        scaled = (left.T @ layer.matrix(grads) @ right) * slot["gain"]
        return layer.parts(left @ scaled @ right.T, grads)
