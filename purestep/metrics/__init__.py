"""Meters for a loss function to return: exact over batches, micro-batches and ranks.

Each function takes one batch and gives an immutable `Meter`. None of them reads a value on the
host, so they compile with the step.
"""

from __future__ import annotations

from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.meters import Mean, Meter
from purestep._values.scalars import as_scalar, divisor, wide_float, widen
from purestep._values.selection import surely
from purestep.metrics._torchmetrics import from_torchmetrics

__all__ = [
    "Meter",
    "accuracy",
    "confusion_matrix",
    "f1",
    "from_torchmetrics",
    "normalized_entropy",
    "perplexity",
    "precision",
    "precision_at_k",
    "recall",
    "recall_at_k",
    "roc_auc",
    "total",
    "weighted_mean",
]
Average = Literal["macro", "micro"] | None


def weighted_mean(values: Tensor, weights: Tensor | None = None) -> Mean:
    """Σ weight·value / Σ weight. A value of weight 0 adds nothing, even if it is not finite.

    >>> float(ps.metrics.weighted_mean(torch.tensor([1.0, 3.0]), torch.tensor([1, 3])))
    2.5
    """
    if weights is None:
        return Mean(widen(values).sum(), values.numel())
    weights = widen(_alike("weights", weights, values))
    return Mean((widen(torch.where(weights == 0, 0, values)) * weights).sum(), weights.sum())


class Total(Meter):
    total: Tensor

    def compute(self) -> Tensor:
        return self.total


def total(values: Tensor | float) -> Total:
    """A sum over all batches, such as of tokens. `fit` also logs it as ``<name>_per_second``.

    >>> mask = torch.tensor([[1, 1, 0], [1, 0, 0]])
    >>> float(ps.metrics.total(mask).merge(ps.metrics.total(4)))
    7.0
    """
    if not isinstance(values, Tensor | int | float | torch.SymInt):
        raise TypeError(f"total takes a tensor or a number, not a {type(values).__name__}.")
    return Total(widen(as_scalar(values, None)).sum())


def _alike(name: str, tensor: Tensor, example: Tensor) -> Tensor:
    """``tensor`` in the shape of ``example``. Broadcasting [n] with [n, 1] would be wrong."""
    if [n for n in tensor.shape if n != 1] != [n for n in example.shape if n != 1]:
        wanted = list(example.shape)
        given = list(tensor.shape)
        raise ValueError(f"{name} must have the shape {wanted}, not {given}.")
    return tensor.reshape(example.shape)


def _top(scores: Tensor, k: int) -> Tensor:
    if scores.ndim < 2 or scores.shape[-1] < max(checks.whole_number("k", k), 2):
        raise ValueError(
            f"The scores must have {max(k, 2)} or more classes on their last axis, but are "
            f"{tree.describe(scores)}. For one logit, pass torch.stack([-logit, logit], -1)."
        )
    if k == 1:
        return scores.argmax(-1, keepdim=True)
    return scores.topk(k).indices


def _is_soft(scores: Tensor, target: Tensor) -> bool:
    if target.shape == scores.shape:
        return True
    if target.shape != scores.shape[:-1] or target.is_floating_point():
        raise ValueError(
            f"For scores of {list(scores.shape)}, with classes last, the target must be integers "
            f"of {list(scores.shape[:-1])} or weights of {list(scores.shape)}, not "
            f"{tree.describe(target)}."
        )
    return False


def _hits(scores: Tensor, target: Tensor, k: int, ignore_index: int) -> tuple[Tensor, ...]:
    """The target's mass among the top k classes, its whole mass, and the number of examples."""
    top = _top(scores, k)
    if _is_soft(scores, target):
        mass = widen(target)
        return mass.gather(-1, top).sum(), mass.sum(), (mass != 0).any(-1).sum()
    counted = target != ignore_index
    count = counted.sum()
    return ((top == target.unsqueeze(-1)) & counted.unsqueeze(-1)).sum(), count, count


def accuracy(scores: Tensor, target: Tensor, k: int = 1, *, ignore_index: int = -100) -> Mean:
    """The share of examples whose class is among the ``k`` highest scores. Classes come last.

    With soft targets, such as mixup's, an example earns the probability of its top ``k`` classes.

    >>> scores = torch.tensor([[0.1, 0.7, 0.2], [0.5, 0.1, 0.4]])
    >>> float(ps.metrics.accuracy(scores, torch.tensor([1, 2])))
    0.5
    >>> float(ps.metrics.accuracy(scores, torch.tensor([1, 2]), k=2))
    1.0
    """
    if not _is_soft(scores, target):
        return Mean(*_hits(scores, target, k, ignore_index)[:2])
    earned = widen(target).gather(-1, _top(scores, k)).sum(-1).clamp(max=1)
    return Mean(earned.sum(), earned.numel())


def precision_at_k(scores: Tensor, target: Tensor, k: int, *, ignore_index: int = -100) -> Mean:
    """The share of the ``k`` highest-scored classes that are right. Targets may be multi-hot.

    >>> float(ps.metrics.precision_at_k(torch.tensor([[3.0, 2, 1]]), torch.tensor([[1, 0, 1]]), 2))
    0.5
    """
    hits, _, examples = _hits(scores, target, k, ignore_index)
    return Mean(hits, k * examples)


def recall_at_k(scores: Tensor, target: Tensor, k: int, *, ignore_index: int = -100) -> Mean:
    """The share of all right classes that are among their example's ``k`` highest scores.

    >>> float(ps.metrics.recall_at_k(torch.tensor([[3.0, 2, 1]]), torch.tensor([[1, 0, 1]]), 1))
    0.5
    """
    return Mean(*_hits(scores, target, k, ignore_index)[:2])


def _classes(scores: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """The target as flat classes, which of them count, and how many are no class at all."""
    if _is_soft(scores, target):
        raise ValueError(
            f"The target must be one class for each row of scores, not {tree.describe(target)}. "
            "Pass target.argmax(-1); or, for several labels, use from_torchmetrics."
        )
    target = target.flatten().long()
    counted = target != ignore_index
    last = scores.shape[-1] - 1
    wrong = counted & ((target < 0) | (target > last))
    if surely(wrong.any()):
        raise ValueError(
            f"The target must be from 0 to {last}, or {ignore_index} to be ignored, "
            f"not {int(target[wrong][0])}."
        )
    return target.clamp(0, last), counted, wrong.sum()


def _counts(index: Tensor, counted: Tensor, bins: int) -> Tensor:
    # bincount would wait for the device, to learn its shape.
    return index.new_zeros(bins).scatter_add(0, index, counted.long())


def _unless(is_void: Tensor, value: Tensor) -> Tensor:
    """NaN where a meter has no examples, or had a target that it could not raise an error for."""
    is_void = is_void.reshape(is_void.shape + (1,) * (value.ndim - is_void.ndim))
    return torch.where(is_void, torch.nan, value.to(wide_float(value.device)))


class ConfusionMatrix(Meter):
    counts: Tensor
    wrong: Tensor

    def compute(self) -> Tensor:
        return _unless(self.wrong > 0, self.counts)


def confusion_matrix(scores: Tensor, target: Tensor, *, ignore_index: int = -100) -> Meter:
    """At ``[i, j]``, the number of examples of class i whose highest score is for class j.

    >>> scores = torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])
    >>> ps.metrics.confusion_matrix(scores, torch.tensor([0, 1, 1])).compute().tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    chosen = _top(scores, 1).flatten()
    size = scores.shape[-1]
    target, counted, wrong = _classes(scores, target, ignore_index)
    counts = _counts(target * size + chosen, counted, size * size)
    return ConfusionMatrix(counts.view(size, size), wrong)


class ClassScore(Meter):
    """For each class, the examples that were rightly given it, over a weight of all that count.

    ``chosen`` and ``actual`` are the examples that were given a class and that have it, and
    ``lean`` is the share of the weight that comes from the second: 0 for precision, 1 for recall.
    """

    hits: Tensor
    chosen: Tensor
    actual: Tensor
    wrong: Tensor
    lean: float = tree.static()
    average: Average = tree.static()

    def compute(self) -> Tensor:
        dtype = wide_float(self.hits.device)
        weight = (1 - self.lean) * self.chosen.to(dtype) + self.lean * self.actual.to(dtype)
        score = self.hits / divisor(weight)
        if self.average == "micro":
            score = self.hits.sum(-1) / weight.sum(-1)
        elif self.average == "macro":
            score = score.sum(-1) / (self.chosen + self.actual > 0).sum(-1)
        return _unless((self.wrong > 0) | (self.actual.sum(-1) == 0), score)


def _class_score(
    scores: Tensor, target: Tensor, average: Average, ignore_index: int, lean: float
) -> Meter:
    if average not in ("macro", "micro", None):
        raise ValueError(f"average must be 'macro', 'micro' or None (by class), not {average!r}.")
    chosen = _top(scores, 1).flatten()
    size = scores.shape[-1]
    target, counted, wrong = _classes(scores, target, ignore_index)
    hits = _counts(chosen, counted & (chosen == target), size)
    sides = _counts(chosen, counted, size), _counts(target, counted, size)
    return ClassScore(hits, *sides, wrong, lean, average)


def precision(
    scores: Tensor, target: Tensor, average: Average = "macro", *, ignore_index: int = -100
) -> Meter:
    """Of the examples whose highest score is for a class, the share that have that class.

    ``"macro"`` is the mean over the classes that occur as a target or as a prediction,
    ``"micro"`` pools all examples, and None gives a value for each class. A share of none is 0.

    >>> scores = torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])
    >>> ps.metrics.precision(scores, torch.tensor([0, 1, 1]), None).compute().tolist()
    [0.5, 1.0]
    """
    return _class_score(scores, target, average, ignore_index, 0.0)


def recall(
    scores: Tensor, target: Tensor, average: Average = "macro", *, ignore_index: int = -100
) -> Meter:
    """Of the examples of a class, the share whose highest score is for it. See `precision`.

    >>> scores = torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])
    >>> float(ps.metrics.recall(scores, torch.tensor([0, 1, 1])))
    0.75
    """
    return _class_score(scores, target, average, ignore_index, 1.0)


def f1(
    scores: Tensor, target: Tensor, average: Average = "macro", *, ignore_index: int = -100
) -> Meter:
    """For each class, 2·precision·recall / (precision + recall), averaged as in `precision`.

    >>> scores = torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])
    >>> round(float(ps.metrics.f1(scores, torch.tensor([0, 1, 1]))), 3)
    0.667
    """
    return _class_score(scores, target, average, ignore_index, 0.5)


class Perplexity(Meter):
    loss: Tensor
    tokens: Tensor
    wrong: Tensor

    def compute(self) -> Tensor:
        return _unless(self.wrong > 0, (self.loss / self.tokens).exp())


def perplexity(logits: Tensor, target: Tensor, *, ignore_index: int = -100) -> Meter:
    """exp(Σ cross-entropy / tokens), over all tokens together. Classes come last.

    It shifts nothing. For a causal model, pass ``logits[:, :-1]`` and ``labels[:, 1:]``.

    >>> round(float(ps.metrics.perplexity(torch.zeros(2, 3, 5), torch.ones(2, 3).long())), 4)
    5.0
    """
    target, counted, wrong = _classes(logits, target, ignore_index)
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    right = logits.gather(-1, target.view(*logits.shape[:-1], 1)).squeeze(-1)
    losses = torch.where(counted, (logits.logsumexp(-1) - right).flatten(), 0)
    return Perplexity(widen(losses).sum(), counted.sum(), wrong)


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
    labels = widen(_alike("labels", labels, logits)).flatten()
    scale = widen(_alike("weights", weights, logits)).flatten() if weights is not None else 1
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
