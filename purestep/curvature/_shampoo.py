"""Shampoo."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from purestep._module.layout import ModuleLayout
from purestep._module.lookups import sparse_tables
from purestep._step.gradient import Gradients
from purestep._step.makers import GradientMaker, Objective
from purestep._values import checks
from purestep.curvature._layers import Layer
from purestep.curvature._linalg import gram, identity, inverse_root
from purestep.curvature._method import CurvatureState, Evidence, Method, Slot, Timing
from purestep.optim._hyperparams import Setting, Settings


def shampoo(
    damping: Setting = 1e-4,
    every: int = 10,
    *,
    warmup: int = 0,
    statistics_every: int | None = None,
    decay: float | None = None,
    block_size: int = 1024,
    graft: bool = False,
) -> GradientMaker:
    """Shampoo (Gupta et al., 2018), for each parameter with k ≥ 2 axes.

    Each axis has a sum S of the gradient's Gram matrices along it, and multiplies the gradient by
    (S + λ·eigmax·I)^(−1/2k).

    Args:
        damping: λ, relative to the largest eigenvalue.
        every: Updates between roots.
        warmup: The first updates, which all refresh.
        statistics_every: Updates between additions to S. By default ``every``.
        decay: Makes S a moving average, with this weight on the old.
        block_size: Longer axes are cut into blocks, each preconditioned by itself.
        graft: Give each result the norm of its plain gradient, so that SGD's settings carry over.

    >>> maker = ps.curvature.shampoo(every=20, statistics_every=1, graft=True)
    """
    timing = Timing(every, warmup, statistics_every)
    settings = Settings(damping=damping)
    if decay is not None:
        settings = Settings(damping=damping, decay=decay)
    return _Shampoo(timing, settings, checks.whole_number("block_size", block_size), graft)


@dataclasses.dataclass(eq=False, repr=False)
class _Shampoo(Method):
    title = "shampoo"
    block_size: int
    graft: bool

    def layers_of(self, model: nn.Module, params: Mapping[str, Tensor]) -> list[Layer]:
        tables = sparse_tables(ModuleLayout(model))
        return [
            Layer("", name, None, False)
            for name, param in params.items()
            if param.ndim > 1 and param.numel() and param.is_floating_point() and name not in tables
        ]

    def _blocks(self, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        starts = (range(0, size, self.block_size) for size in tensor.shape)
        for number, corner in enumerate(itertools.product(*starts)):
            yield number, tensor[tuple(slice(start, start + self.block_size) for start in corner)]

    def _joined(self, blocks: list[Tensor], shape: torch.Size) -> Tensor:
        for axis in reversed(range(len(shape))):
            count = -(-shape[axis] // self.block_size)
            if count > 1:
                starts = range(0, len(blocks), count)
                blocks = [torch.cat(blocks[at : at + count], axis) for at in starts]
        return blocks[0]

    def first_slot(self, layer: Layer, params: Mapping[str, Tensor]) -> Slot:
        slot = {}
        for number, block in self._blocks(params[layer.weight]):
            for axis, size in enumerate(block.shape):
                slot[f"sum.{number}.{axis}"] = block.new_zeros(size, size)
                slot[f"root.{number}.{axis}"] = identity(size, block)
        return slot

    def zero_statistics(self, state: CurvatureState) -> None:
        return None  # the averaged gradient is all that it needs

    def gradients(self, objective: Objective, state: CurvatureState) -> Gradients:
        return objective()

    def advanced(self, layer: Layer, slot: Slot, seen: Evidence) -> Slot:
        slot = dict(slot)
        damping = seen.numbers["damping"]
        decay = seen.numbers.get("decay")
        gathers = self.timing.gathers(seen.context)
        refreshes = self.timing.refreshes(seen.context)
        for number, block in self._blocks(seen.grads[layer.weight]):
            for axis in range(block.ndim):
                key = f"sum.{number}.{axis}"
                if gathers:
                    old = slot[key]
                    new = gram(block.movedim(axis, -1))
                    slot[key] = old + new if decay is None else new + (old - new) * decay
                if refreshes:
                    slot[f"root.{number}.{axis}"] = inverse_root(slot[key], damping, 2 * block.ndim)
        return slot

    def applied(self, layer: Layer, slot: Slot, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        grad = grads[layer.weight]
        blocks = []
        for number, block in self._blocks(grad):
            roots = [slot[f"root.{number}.{axis}"] for axis in range(block.ndim)]
            if block.ndim == 2:
                if block.shape == grad.shape:  # no slice, so that `jit` can use its low rank
                    block = grad
                block = roots[0] @ (block @ roots[1])
            else:
                for root in roots:  # each product moves its axis to the end
                    block = torch.tensordot(block, root, ([0], [0]))
            blocks.append(block)
        shaped = self._joined(blocks, grad.shape)
        if self.graft:
            shaped = shaped * (grad.norm() / shaped.norm().clamp(min=torch.finfo(grad.dtype).tiny))
        return {layer.weight: shaped}
