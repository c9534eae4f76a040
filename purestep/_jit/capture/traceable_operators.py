"""Operators that a trace could not hold as they are, in the forward or the backward pass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from purestep import _torch
from purestep._jit.capture import causes, fixed_shapes
from purestep._jit.capture.checks import Checks, outcome_that_goes_on
from purestep._tracing.context import TraceError

aten = torch.ops.aten
MOST_RANDOM_BRANCHES = 3
"""Each doubles the number of graphs that a run may need."""


class TraceableOperators(_torch.DispatchMode):
    """Each method gives NotImplemented for a call that it leaves as it is."""

    supports_higher_order_operators = True

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks
        self._random_branches = 0
        self._replacements: dict[Any, Any] = {
            _torch.GROUPED_MM: fixed_shapes.grouped_mm,
            _torch.READ_SCALAR: self._truth,
            aten.bincount.default: self._bincount,
            aten.gather.default: _match_sizes,
            aten.nonzero.default: self._nonzero,
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper runs first, and the trace gets its parts' operators
        result = NotImplemented
        if op in self._replacements:
            result = self._replacements[op](*args, **kwargs)
        if result is not NotImplemented:
            return result
        return op(*args, **kwargs)

    def _truth(self, tensor: Tensor) -> Any:
        """A test that guards a ``raise`` is taken to pass, and numbers to be finite."""
        if tensor.dtype is not torch.bool or _torch.is_traced_constant(tensor):
            return NotImplemented
        node = _torch.traced_node(tensor)
        outcome = outcome_that_goes_on()
        if outcome is None:
            outcome = _if_all_is_finite(node)
        if outcome is not None:
            cause = f"the check{causes.place()} fails; if that is usual, use torch.where"
            self._checks.assume(tensor if outcome else ~tensor, cause)
            return outcome
        outcome = _torch.READ_SCALAR(tensor)  # refused, unless the host can work it out
        self._random_branches += _is_random(node)
        if self._random_branches > MOST_RANDOM_BRANCHES:
            raise TraceError(
                f"it branches on many random numbers{causes.place()}, as layer drop does, and each "
                "mix of outcomes would need a graph; use torch.where, or in a Hugging Face config "
                "set layerdrop, encoder_layerdrop and decoder_layerdrop to 0"
            )
        return outcome

    def _bincount(self, values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
        """``minlength`` is taken to be the length, as when it is the number of experts."""
        if not minlength or values.ndim != 1 or values.is_floating_point():
            return NotImplemented
        cause = f"bincount{causes.place()} meets a value of minlength or more; raise minlength"
        index = values.long().clamp(0, minlength - 1)
        self._checks.assume(index == values, cause)
        if weights is None:
            weights = torch.ones_like(index)
        elif weights.dtype is not torch.float32:
            weights = weights.double()
        return weights.new_zeros(minlength).index_add(0, index, weights)

    def _nonzero(self, mask: Tensor) -> Any:
        """``(labels >= 0).nonzero()`` leaves out unlabelled examples, which most data lacks."""
        node: Any = _torch.traced_node(mask)
        is_test = getattr(node, "target", None) is aten.ge.Scalar and node.args[1] == 0
        if not is_test or mask.ndim != 1 or node.args[0].meta["val"].is_floating_point():
            return NotImplemented
        cause = (
            f"the shape that nonzero gives{causes.place()} depends on the data, as a label is "
            "negative; label such examples -100 for cross_entropy, which a Hugging Face model uses "
            "with config.problem_type = 'single_label_classification'"
        )
        self._checks.assume(mask, cause)
        return torch.arange(mask.shape[0], device=mask.device).unsqueeze(1)


def _match_sizes(source: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    """An index may be shorter than its source, so ``gather`` leaves their dynamic sizes apart.

    To compare them makes equal ones one symbol. Only then can dead rows be followed through it.
    """
    for axis, (one, other) in enumerate(zip(source.shape, index.shape, strict=False)):
        if axis != dim % source.ndim and _torch.symbols_of(one) and _torch.symbols_of(other):
            bool(one == other)  # a guard, whichever way it goes
    return NotImplemented


def _if_all_is_finite(node: Any) -> bool | None:
    """The outcome of a test for overflow where there is none. None for any other test."""
    target = getattr(node, "target", None)
    if target in (aten.all.default, aten.any.default):
        return _if_all_is_finite(node.args[0])
    if target is aten.mul.Tensor and getattr(node.args[1], "target", None) is aten.ne.Scalar:
        return True if node.args[1].args[1] == math.inf else None  # what isfinite comes to
    if target in (aten.isnan.default, aten.isinf.default):
        return False
    return None


def _is_random(node: fx.Node | None) -> bool:
    """Whether a value comes from the hash that a graph's random numbers are made with."""
    seen: set[fx.Node] = set()
    waiting = [node] if node else []
    while waiting:
        node = waiting.pop()
        if node.target is aten.bitwise_xor.Tensor:
            return True
        waiting += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return False
