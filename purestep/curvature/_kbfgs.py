"""K-BFGS."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._tracing.opaque import call_opaque
from purestep._values.scalars import divisor
from purestep._values.selection import surely
from purestep._values.tree import Tree
from purestep.curvature import _linalg as linalg
from purestep.curvature._layers import Capture, Layer
from purestep.curvature._method import CurvatureState, Evidence, Method, Slot, Timing
from purestep.optim._hyperparams import Setting, Settings

POWELL = 0.2


def kbfgs(
    damping: Setting = 0.3, every: int = 10, *, warmup: int = 0, decay: Setting = 0.9
) -> GradientMaker:
    """K-BFGS (Goldfarb et al., 2020): G ← H_B·G·H_A for each layer, both kept by BFGS updates.

    H_A starts as (A + √λ·I)⁻¹, for the moving average A of the inputs' aaᵀ with weight ``decay``
    on the old, and learns the pair s = H_A·mean(a), y = (A + √λ·I)·s. H_B starts as I, and learns
    how the mean output gradient y changed with the mean output s since the last refresh, after
    Powell's damping with μ = 0.2, and y ← y + √λ·s. Both ends of that pair are measured on the same
    batch, so a refresh takes a second pass, at the parameters of the refresh before. A mean or a
    change that is mere rounding error, as next to a BatchNorm, counts as zero.

    >>> maker = ps.curvature.kbfgs(damping=0.1, every=5)
    """
    return _KBFGS(Timing(every, warmup), Settings(damping=damping, decay=decay))


def powell_damped(inverse: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The step, moved towards H·y until sᵀy ≥ μ·yᵀHy."""
    mapped = inverse @ change
    expected = change @ mapped
    actual = step @ change
    too_flat = actual < POWELL * expected
    share = torch.where(too_flat, (1 - POWELL) * expected / (expected - actual), 1)
    return share * step + (1 - share) * mapped


def _unless_noise(vector: Tensor, size: Tensor, precision: float) -> Tensor:
    """Zeros for a vector that may be the rounding error of terms of some size.

    BatchNorm makes the mean of its output, and of the gradient at its input, zero but for rounding.
    A BFGS update takes only the direction of a pair, so it would learn as much from that noise as
    from a real pair. The power leaves a margin of 200 roundings in float32, and 5 in bfloat16.
    """
    return torch.where(vector.norm() <= precision ** (2 / 3) * size, 0, vector)


def _mean(rows: Tensor, count: Tensor | int | None = None) -> tuple[Tensor, Tensor]:
    """Over [examples, positions, features]: the mean, and the size of its terms together."""
    if count is None:
        count = rows.shape[0] * rows.shape[1]
    return rows.sum((0, 1)) / count, torch.linalg.vector_norm(rows) / count


def _started_inverse(inverse: Tensor, given: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """Only the first refresh that is kept must factorise, and only the device knows which."""
    moment, damping, started = given
    if surely(started):
        return inverse
    return torch.where(started, inverse, linalg.damped_inverse(moment, damping))


class _KBFGS(Method):
    title = "kbfgs"

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        matrix = layer.matrix(params)
        outer, inner = (linalg.identity(size, matrix) for size in matrix.shape)
        matrices = {"A": inner * 0, "H_A": inner, "H_B": outer, "earlier": matrix.clone()}
        return matrices | {"started": matrix.new_zeros((), dtype=torch.bool)}

    def zeros_for(self, slot: Slot) -> Slot:
        moment = slot["A"]
        outputs = slot["H_B"][0]
        like = {"A": moment, "a": moment[0], "s": outputs, "y": outputs, "now": slot["earlier"]}
        return {key: torch.zeros_like(value) for key, value in like.items()}

    def measure(self, objective: Objective, state: CurvatureState) -> Gradients:
        capture = Capture(state.layers)
        params = objective.params

        def means(loss: Tensor, weight: Tensor, _: Tree, scale: Tensor | None) -> Tree:
            """Each layer's mean output, and the mean gradient there."""
            deltas = capture.deltas(loss, weight, scale)
            count = divisor(weight)
            found = {}
            for layer in capture.called:
                name = layer.weight
                found[name] = _mean(capture.outputs(layer)), _mean(deltas[name], count)
            return found

        earlier: dict[str, Tensor] = {}
        for layer in state.layers:
            earlier |= layer.parts(state.own.slots[layer.weight]["earlier"], params)
        before = capture.run(objective, means, earlier).statistics

        def statistics(*given: Any) -> Tree:
            now = means(*given)
            found = {}
            for layer in capture.called:
                name = layer.weight
                inputs = capture.inputs(layer)
                precision = capture.precision(layer)
                (outputs, output_size), (grads, grad_size) = now[name]
                (old_outputs, _), (old_grads, _) = before.get(name, now[name])
                step = _unless_noise(outputs - old_outputs, output_size, precision)
                change = _unless_noise(grads - old_grads, grad_size, precision)
                found[name] = {
                    "A": linalg.second_moment(inputs),
                    "a": _unless_noise(*_mean(inputs), precision),
                    "s": step,
                    "y": change,
                    "now": layer.matrix(params),
                }
            return found

        return capture.run(objective, statistics)

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        statistics = seen.statistics
        root = seen.numbers["damping"] ** 0.5
        started = slot["started"]
        moment = linalg.running_mean(slot["A"], statistics["A"], seen.numbers["decay"], started)
        given = moment, torch.zeros_like(moment[0, 0]) + root, started
        inner = call_opaque("kbfgs start", _started_inverse, slot["H_A"], given)
        step = inner @ statistics["a"]
        inner = linalg.bfgs_update(inner, step, moment @ step + root * step)

        # Where ranks share a BatchNorm, their changes cancel only now that they are averaged.
        size = root * statistics["s"].norm()
        precision = torch.finfo(moment.dtype).eps
        change = _unless_noise(statistics["y"], size, precision)
        step = powell_damped(slot["H_B"], statistics["s"], change)
        outer = linalg.bfgs_update(slot["H_B"], step, change + root * step)
        outer = torch.where(started, outer, slot["H_B"])  # the first pair has no step in it

        matrices = {"A": moment, "H_A": inner, "H_B": outer, "earlier": statistics["now"]}
        return matrices | {"started": torch.ones_like(started)}

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        return layer.between(slot["H_B"], grads, slot["H_A"])
