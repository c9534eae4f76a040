"""What a scalar loss is the mean of, which decides its weight among other batches.

No list of models says which of them shift their labels, or which label they ignore. So this looks
at the cross entropy that really ran: in autograd's graph, or without one by listening to the calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._tracing.context import tracer
from purestep._values import checks, counting
from purestep._values.tree import Tree

IGNORED = -100
_REPAIR = "Return ps.Mean(total, count) with the count that the loss is a mean over"


class CrossEntropy(NamedTuple):
    """One that was reduced to its mean."""

    target: Tensor
    ignored: int = IGNORED
    class_weights: Tensor | None = None

    def weight(self) -> Tensor:
        counts = self.target != self.ignored
        if self.class_weights is None:
            return counts.sum()
        return (self.class_weights.float()[(self.target * counts).long()] * counts).sum()


class Listener(TorchFunctionMode):
    """Notes each `CrossEntropy` with its result."""

    def __init__(self) -> None:
        super().__init__()
        self.heard: list[tuple[Tensor, CrossEntropy]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_mean = (func is F.cross_entropy or func is F.nll_loss) and kwargs["reduction"] == "mean"
        if is_mean and not args[1].is_floating_point():
            found = CrossEntropy(args[1], kwargs["ignore_index"], kwargs["weight"])
            self.heard.append((result, found))
        return result


def listening(model: nn.Module, batch: Tree) -> contextlib.AbstractContextManager[Listener | None]:
    """It slows each call of torch, so it is only for where a model may return its own loss."""
    if torch.is_grad_enabled():
        return contextlib.nullcontext()
    is_likely = _labels(batch) is not None or any(
        "loss_type" in vars(module) for module in model.modules()
    )
    return Listener() if is_likely else contextlib.nullcontext()


def _labels(batch: Tree) -> Any:
    return batch.get("labels") if isinstance(batch, Mapping) else None


def _cross_entropies(loss: Tensor, listener: Listener | None) -> list[CrossEntropy]:
    if listener is None:
        found = map(_torch.mean_cross_entropy, _torch.scalar_nodes(loss))
        return [CrossEntropy(*parts) for parts in found if parts is not None]
    itself = [one for result, one in listener.heard if result is loss]
    return itself or [one for _, one in listener.heard]


def of_output(output: Any, batch: Tree, listener: Listener | None) -> Tensor | None:
    """The labels that count in a model's own loss. None if it is no mean over one set of labels."""
    labels = _labels(batch)
    if isinstance(labels, list | tuple):  # a detector's: its loss has several terms and divisors
        return None
    if found := _cross_entropies(output.loss, listener):
        are_alike = all(one.target.numel() == found[0].target.numel() for one in found)
        return found[0].weight() if are_alike else None
    # A fused kernel shows nothing, so this goes by Hugging Face's conventions.
    if not isinstance(labels, Tensor) or labels.dtype is not torch.int64:
        return None
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[:-1] != labels.shape:
        return None
    if labels.ndim > 1 and "CausalLM" in type(output).__name__:
        labels = batch.get("shift_labels", labels[..., 1:])
    return CrossEntropy(labels).weight()


class Doubts:
    """Warns where a batch's size is not a scalar loss's weight. It never changes a result."""

    def __init__(self) -> None:
        self._has_warned = False
        self._first: dict[Any, Any] = {}

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            checks.warn(message)
            self._has_warned = True  # not if it was raised: jit would try again, and pass over it

    def check_count(self, batch: Tree) -> None:
        count = counting.read(batch)
        examples, rival = count.examples, count.rival
        if type(batch) in (list, tuple) and all(isinstance(item, Tensor) for item in batch):
            # Two images, or some of one size, look like the columns of a batch.
            is_listed = bool(count.lists)
            if self._first.setdefault("is_listed", is_listed) != is_listed and batch[0].ndim:
                other = batch[0].shape[0] if is_listed else len(batch)
                rival = other if other != examples else rival
        if rival is not None:
            self._warn(
                f"This batch counts as {_torch.size_hint(examples)} examples, but could as well "
                f"hold {_torch.size_hint(rival)}, and the count is the weight of its loss among "
                f"other batches. {_REPAIR}."
            )

    def check_mean(self, loss: Tensor, batch: Tree, examples: int) -> None:
        if not (examples := _torch.size_hint(examples)):
            return
        nodes = list(_torch.scalar_nodes(loss))
        for at, node in enumerate(nodes):
            place, cause = (at, len(nodes), node.name()), None
            if (parts := _torch.mean_cross_entropy(node)) is not None:
                cause = self._uneven_labels(place, CrossEntropy(*parts), batch, examples)
            elif (divisor := _torch.divisor_of_sum(node)) is not None:
                cause = self._uneven_divisor(place, divisor, examples)
            if cause:
                self._warn(
                    f"The loss is {cause}, but a scalar loss is weighted by its batch's size. So "
                    "with accumulation or ranks, the update is not that of the joined batch. "
                    f"{_REPAIR}, or a Hugging Face model's whole output in place of its .loss."
                )

    def _uneven_labels(
        self, place: Any, found: CrossEntropy, batch: Tree, examples: int
    ) -> str | None:
        if found.class_weights is not None:
            return "a mean by class weights"
        size = _torch.size_hint(found.target.numel())
        if (target := tracer().peek(found.target)) is None:
            is_padded = _labels(batch) is not None and "attention_mask" in batch
            if found.ignored != IGNORED or (is_padded and size > examples):
                return "a mean over those labels that are not ignored"
            place, each = (place, "shape"), [size / examples]
        else:
            rows = (target != found.ignored).reshape(1 if size % examples else examples, -1).sum(1)
            each = (rows * len(rows) / examples).tolist()
        is_even = {self._first.setdefault(place, each[0])} == set(each)
        return None if is_even else "a mean over labels, of which some examples have more"

    def _uneven_divisor(self, place: Any, divisor: Tensor, examples: int) -> str | None:
        if (value := tracer().peek(divisor)) is None:
            return None
        count = value.item()
        first, its_examples = self._first.setdefault(place, (count, examples))
        is_uneven = count != first and abs(count * its_examples - first * examples) > 1e-4 * count
        return "a sum divided by a count of its own" if is_uneven else None
