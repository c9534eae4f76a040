"""Augmentation for ``make_step(augment=...)``: it runs inside the step, and not in evaluation.

A batch is ``(input, target, ...)``, or a mapping with ``"input"`` and ``"target"`` or with the two
``keys`` that you name. Targets are class indices or rows of probabilities, and come out as the
latter, which ``F.cross_entropy`` and `purestep.metrics.accuracy` take as they are.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.tree import Tree

__all__ = ["cutmix", "mix", "mixup", "smooth_labels"]

Keys = tuple[Any, Any] | None
Augment = Callable[[Tree], Tree]
Change = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the inputs and their soft targets to new ones."""
_GAMMA_TRIES = 8  # each is accepted 95 times in 100 or more


def _beta(alpha: float, count: int, device: torch.device) -> Tensor:
    """Draws from Beta(α, α), in a fixed number of operations, so that they compile.

    Each is a ratio of Gamma(α) draws, by the method of Marsaglia and Tsang (2000). Logarithms keep
    the ratio exact for a small α, whose draws underflow.
    """
    shape = alpha + 1 - 1 / 3
    normal = torch.randn(2, count, _GAMMA_TRIES, device=device)
    cube = ((1 + normal / (9 * shape) ** 0.5) ** 3).clamp(min=1e-30)
    accepted = torch.rand_like(normal).log() < normal**2 / 2 + shape * (1 - cube + cube.log())
    log_gamma = cube.log().gather(-1, accepted.int().argmax(-1, keepdim=True)).squeeze(-1)
    log_gamma = log_gamma + torch.log1p(-torch.rand_like(log_gamma)) / alpha
    return (log_gamma[0] - log_gamma[1]).sigmoid()


def _soft(target: Tensor, classes: int, smoothing: float, dtype: torch.dtype) -> Tensor:
    if target.ndim == 1 and not target.is_floating_point():
        # Unlike a comparison, scatter refuses an index that is out of range.
        zeros = target.new_zeros(target.shape[0], classes, dtype=dtype)
        target = zeros.scatter(1, target.long()[:, None], 1.0)
    elif target.ndim != 2 or target.shape[1] != classes:
        raise ValueError(
            f"The target must be class indices of [n] or probabilities of [n, {classes}], "
            f"but is {tree.describe(target)}."
        )
    return target.to(dtype) * (1 - smoothing) + smoothing / classes


def _on_pair(change: Change, classes: int, smoothing: float, keys: Keys) -> Augment:
    classes = checks.whole_number("classes", classes, least=2)
    smoothing = checks.real_number("smoothing", smoothing, 0.0, 1.0)

    def augment(batch: Tree) -> Tree:
        if keys:
            first, second = keys
        elif isinstance(batch, Mapping):
            first, second = "input", "target"
        else:
            first, second = 0, 1
        try:
            if isinstance(batch, Tensor):
                raise TypeError
            inputs = batch[first]
            target = batch[second]
        except (KeyError, IndexError, TypeError):
            raise ValueError(
                f"The batch has no input at {first!r} and target at {second!r}. "
                "Say where they are with keys=('image', 'label')."
            ) from None
        if inputs.dtype is torch.float64:
            dtype = torch.float64
        else:
            dtype = torch.float32
        result: Any = list(batch) if isinstance(batch, tuple) else copy.copy(batch)
        result[first], result[second] = change(inputs, _soft(target, classes, smoothing, dtype))
        if not isinstance(batch, tuple):
            return result
        return getattr(batch, "_make", tuple)(result)

    return augment


def _box(inputs: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """A random box of 1 − share of the image, and the share outside it once clipped."""
    if inputs.ndim < 4:
        given = tree.describe(inputs)
        raise ValueError(f"CutMix needs images of [n, channels, h, w], not {given}.")
    sides = []
    for size in inputs.shape[-2:]:
        length = (size * (1 - share).sqrt()).floor()
        start = (torch.rand_like(share) * size).floor() - (length / 2).floor()
        position = torch.arange(size, device=inputs.device)
        sides.append((position >= start[:, None]) & (position < (start + length)[:, None]))
    inside = sides[0][:, :, None] & sides[1][:, None, :]
    outside = 1 - inside.float().mean((1, 2))
    return inside.view(-1, *[1] * (inputs.ndim - 3), *inside.shape[1:]), outside


def mix(
    classes: int,
    *,
    mixup_alpha: float = 0.0,
    cutmix_alpha: float = 0.0,
    switch: float = 0.5,
    probability: float = 1.0,
    per_example: bool = False,
    smoothing: float = 0.0,
    keys: Keys = None,
) -> Augment:
    """Mixup or CutMix, whichever has an α; with both, CutMix with probability ``switch``.

    Each example is mixed with the one before it in the batch, so any batch size works. One λ and
    one choice serve the batch, unless ``per_example``. With 1 − ``probability`` nothing is mixed.

    >>> augment = ps.augment.mix(10, mixup_alpha=0.2, cutmix_alpha=1.0, smoothing=0.1)
    >>> images, targets = augment((torch.rand(5, 3, 8, 8), torch.arange(5)))
    >>> torch.allclose(targets.sum(1), torch.ones(5))
    True
    """
    blends = checks.finite_number("mixup_alpha", mixup_alpha) > 0
    cuts = checks.finite_number("cutmix_alpha", cutmix_alpha) > 0
    if not (blends or cuts):
        raise ValueError("Mixing needs an alpha above 0. For smoothing alone, use smooth_labels.")
    checks.real_number("switch", switch, 0.0, 1.0)
    checks.real_number("probability", probability, 0.0, 1.0)

    def change(inputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if blends and not inputs.is_floating_point():
            raise ValueError(f"Mixup needs float inputs, not {tree.describe(inputs)}.")
        count = inputs.shape[0] if per_example else 1
        device = inputs.device
        others = inputs.roll(1, 0)

        def spread(values: Tensor) -> Tensor:
            return values.view(-1, *[1] * (inputs.ndim - 1))

        wanted = torch.rand(count, device=device) < probability
        chance = (switch if blends else 1.0) * cuts
        cut = wanted & (torch.rand(count, device=device) < chance)
        share = torch.ones(count, device=device)
        if blends:
            share = torch.where(wanted & ~cut, _beta(mixup_alpha, count, device), share)
            inputs = others.lerp(inputs, spread(share).to(inputs.dtype))
        if cuts:
            inside, outside = _box(inputs, _beta(cutmix_alpha, count, device))
            inputs = torch.where(inside & spread(cut), others, inputs)
            share = torch.where(cut, outside, share)
        return inputs, target.roll(1, 0).lerp(target, share[:, None].to(target.dtype))

    augment = _on_pair(change, classes, smoothing, keys)
    vars(augment)["_mixes_examples"] = True  # which per_example's noise would not cover
    return augment


def mixup(classes: int, alpha: float = 0.2, **options: Any) -> Augment:
    """Mixup (Zhang et al., 2018): λ·x + (1 − λ)·x′ and likewise the targets, with λ ~ Beta(α, α).

    ``options`` are those of `mix`.

    >>> augment = ps.augment.mixup(10, alpha=0.2, per_example=True)
    """
    return mix(classes, mixup_alpha=alpha, **options)


def cutmix(classes: int, alpha: float = 1.0, **options: Any) -> Augment:
    """CutMix (Yun et al., 2019): a box of x′ in x. λ is the share outside the clipped box.

    ``options`` are those of `mix`.

    >>> augment = ps.augment.cutmix(10, smoothing=0.1)
    """
    return mix(classes, cutmix_alpha=alpha, **options)


def smooth_labels(classes: int, smoothing: float, *, keys: Keys = None) -> Augment:
    """Label smoothing: y ← (1 − ε)·y + ε/classes.

    >>> ps.augment.smooth_labels(4, 0.1)((torch.zeros(1), torch.tensor([2])))[1]
    tensor([[0.0250, 0.0250, 0.9250, 0.0250]])
    """
    return _on_pair(lambda inputs, target: (inputs, target), classes, smoothing, keys)
