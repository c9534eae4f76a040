"""Meters of scores for several classes."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.meters import Mean, Meter
from purestep._values.scalars import divisor, wide_float, widen
from purestep._values.selection import surely

Average = Literal["macro", "micro"] | None


def _top(scores: Tensor, k: int) -> Tensor:
    """The ``k`` classes with the highest scores."""
    if scores.ndim < 2 or scores.shape[-1] < max(checks.whole_number("k", k), 2):
        raise ValueError(
            f"The scores must have {max(k, 2)} or more classes on their last axis, but are "
            f"{tree.describe(scores)}. For one logit, pass torch.stack([-logit, logit], -1)."
        )
    if k == 1:
        return scores.argmax(-1, keepdim=True)
    return scores.topk(k).indices


def _is_soft(scores: Tensor, target: Tensor) -> bool:
    """Whether a target has a weight for each class, and not one class's index."""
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
