"""torch's own kernels as operators that a graph can hold, where torch cannot trace them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep import _torch


def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The product of a mixture of experts. torch traces it right only for bfloat16 on a GPU."""
    is_known = a.dtype is torch.bfloat16 and not a.is_cpu
    if is_known or bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    return _grouped_operator()(a, b, offs)


@functools.cache
def _grouped_operator() -> Any:
    def run(a: Tensor, b: Tensor, offsets: Tensor | None) -> Tensor:
        result = _torch.GROUPED_MM(a, b, offsets)
        promised = empty(a, b, offsets)
        if result.stride() == promised.stride():
            return result
        return promised.copy_(result)

    def empty(a: Tensor, b: Tensor, offsets: Any) -> Tensor:
        groups = a.shape[0] if offsets is None else offsets.shape[0]
        rows = a.shape[-2]
        columns = b.shape[-1]
        unit = 16 // a.itemsize
        padded = (columns + unit - 1) // unit * unit  # the kernel wants rows aligned to 16 bytes
        if a.ndim != b.ndim:
            return a.new_empty_strided((rows, columns), (padded, 1))
        return a.new_empty_strided((groups, rows, columns), (rows * padded, padded, 1))

    operator = torch.library.custom_op("purestep::grouped_mm", run, mutates_args=())
    operator.register_fake(empty)
    return operator


class Selection:
    """Stands in for ``labels.masked_select(mask)``, in case it is only a CTC loss's targets."""

    __slots__ = ("is_used", "labels", "mask", "place")

    def __init__(self, labels: Tensor, mask: Tensor, place: str) -> None:
        self.labels = labels.clone()
        self.mask = mask.clone()
        self.place = place
        self.is_used = False


class _Ctc(NamedTuple):
    """The arguments of ``F.ctc_loss``."""

    log_probs: Tensor
    targets: Tensor | Selection
    input_lengths: Any
    target_lengths: Any
    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False


def ctc_loss(*args: Any, **kwargs: Any) -> Tensor:
    """``F.ctc_loss``, whose workspace has a size that depends on the lengths."""
    given = _Ctc(*args, **kwargs)
    scores = given.log_probs
    targets = given.targets
    mask = None
    if isinstance(targets, Selection):
        targets.is_used = True
        mask = targets.mask
        targets = targets.labels
    lengths = [torch.as_tensor(x, device=scores.device) for x in given[2:4]]
    if torch.is_autocast_enabled(scores.device.type) and scores.itemsize < 4:
        scores = scores.float()
    settings = given.blank, given.zero_infinity
    losses, _ = _ctc_operator()(scores, targets, mask, *lengths, *settings)
    if given.reduction == "mean":
        return (losses / lengths[1].clamp(min=1)).mean()
    return {"sum": losses.sum(), "none": losses}[given.reduction]


def _ctc(
    scores: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """Each example's loss, and its gradient, so that the workspace never leaves."""
    if mask is not None:
        targets = targets.masked_select(mask)
    with _torch.autograd_inside_operator():
        own = scores.clone().requires_grad_()
        labelled = targets.clone(), input_lengths.clone(), target_lengths.clone()
        losses = F.ctc_loss(own, *labelled, blank, "none", zero_infinity)
        (slopes,) = torch.autograd.grad(losses.sum(), own)
    return losses.detach().clone(), scores.new_empty(scores.shape).copy_(slopes)


@functools.cache
def _ctc_operator() -> Any:
    operator = torch.library.custom_op("purestep::ctc_loss", _ctc, mutates_args=())
    operator.register_fake(lambda x, *_: (x.new_empty(x.shape[1:-1]), x.new_empty(x.shape)))

    def remember(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1])

    @torch.autograd.function.once_differentiable
    def differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad.unsqueeze(-1), *[None] * 6

    operator.register_autograd(differentiate, setup_context=remember)
    return operator
