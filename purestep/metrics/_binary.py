"""Meters of one logit for each example."""

from __future__ import annotations

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.meters import Meter
from purestep._values.scalars import wide_float, widen
from purestep._values.selection import surely
from purestep.metrics._means import in_shape_of


class BinnedAUC(Meter):
    """The weights of positive and negative examples in equal bins of probability."""

    positives: Tensor
    negatives: Tensor

    def compute(self) -> Tensor:
        dtype = wide_float(self.positives.device)
        positives = self.positives.to(dtype)
        negatives = self.negatives.to(dtype)
        beaten = negatives.cumsum(-1) - negatives / 2  # a tie counts as half
        return (positives * beaten).sum(-1) / (positives.sum(-1) * negatives.sum(-1))

    def binned(self, bins: int) -> BinnedAUC:
        """The counts in ``bins`` bins, for a precision-recall curve."""
        own = self.positives.shape[-1]
        centres = (torch.arange(own, device=self.positives.device) + 0.5) / own
        return _binned(centres, self.positives, self.negatives, bins)


class ExactAUC(Meter):
    """Every example's logit, and its weight as a positive and as a negative."""

    logits: Tensor
    positives: Tensor
    negatives: Tensor

    def merge(self, other: Self) -> Self:
        return tree.map_tensors(lambda a, b: torch.cat([a, b], -1), self, other)

    def compute(self) -> Tensor:
        logits, order = self.logits.sort()
        tie = (logits != logits.roll(1)).cumsum(0)
        counts = _counted(tie, self.positives[order], self.negatives[order], len(logits) + 1)
        return counts.compute().masked_fill(logits.isnan().any(), torch.nan)

    def binned(self, bins: int) -> BinnedAUC:
        """The counts in ``bins`` bins, for a precision-recall curve."""
        return _binned(self.logits.sigmoid(), self.positives, self.negatives, bins)


def _binned(probabilities: Tensor, positives: Tensor, negatives: Tensor, bins: int) -> BinnedAUC:
    index = (probabilities.nan_to_num() * bins).long().clamp(0, bins - 1)
    return _counted(index, positives, negatives, bins)


def _counted(index: Tensor, positives: Tensor, negatives: Tensor, bins: int) -> BinnedAUC:
    """Each example's weights, added to the bin at its ``index``."""
    weights = widen(positives), widen(negatives)
    return BinnedAUC(*(side.new_zeros(bins).index_add(0, index, side) for side in weights))


def _binary(logits: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, ...]:
    """Flat logits, and each example's weight as a positive and as a negative."""
    labels = widen(in_shape_of("labels", labels, logits)).flatten()
    scale: Tensor | int = 1
    if weights is not None:
        scale = widen(in_shape_of("weights", weights, logits)).flatten()
    logits = logits.flatten().to(torch.promote_types(logits.dtype, torch.float32))
    counted = labels != -100
    wrong = counted & ((labels < 0) | (labels > 1))
    if surely(wrong.any()):
        raise ValueError(f"labels must be 0 or 1, or -100 to be ignored, not {labels[wrong][0]:g}.")
    # Where raising would wait for the device, the meter reads as NaN instead.
    labels = labels.to(wide_float(labels.device)).masked_fill(wrong, torch.nan)
    return logits, labels * scale * counted, (1 - labels) * scale * counted


def roc_auc(
    logits: Tensor, labels: Tensor, weights: Tensor | None = None, *, bins: int | None = None
) -> Meter:
    """The chance that a positive example outscores a negative one. Labels are 0 or 1.

    It is exact, and keeps every score. With ``bins``, it counts sigmoid(logit) in that many bins
    and takes fixed memory; scores in one bin tie. With only one class, it is NaN.

    >>> float(ps.metrics.roc_auc(torch.tensor([0.1, 0.4, 0.35, 0.8]), torch.tensor([0, 0, 1, 1])))
    0.75
    """
    exact = ExactAUC(*_binary(logits, labels, weights))
    if bins is None:
        return exact
    return exact.binned(checks.whole_number("bins", bins, least=2))


class NormalizedEntropy(Meter):
    loss: Tensor
    positives: Tensor
    weight: Tensor

    def compute(self) -> Tensor:
        rate = self.positives.to(self.loss.dtype) / self.weight
        entropy = -torch.xlogy(rate, rate) - torch.xlogy(1 - rate, 1 - rate)
        return self.loss / self.weight / torch.where(entropy > 0, entropy, torch.nan)


def normalized_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Meter:
    """The log loss over the entropy of the rate of positives. Below 1 beats guessing that rate.

    >>> round(float(ps.metrics.normalized_entropy(torch.zeros(2), torch.tensor([0, 1]))), 6)
    1.0
    """
    logits, positives, negatives = _binary(logits, labels, weights)
    loss = positives * widen(F.softplus(-logits)) + negatives * widen(F.softplus(logits))
    return NormalizedEntropy(loss.sum(), positives.sum(), (positives + negatives).sum())
