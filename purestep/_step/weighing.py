"""What a scalar loss is the mean of, which is its weight among other batches.

The reduction that made the loss knows its divisor. Where batches are joined, a `Listener` notes it
as it runs. Elsewhere the weight serves only the logs, and autograd's graph shows it for nothing.
"""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._values.scalars import wide_float
from purestep._values.selection import known
from purestep._values.tree import Tree

IGNORED = -100
Shape = Sequence[int]
_LONGEST_PENALTY = 4  # operations between a parameter and its reduction


class Term(NamedTuple):
    """One of the reductions that a loss is made from.

    Attributes:
        count: Its divisor: a number or a tensor. None for a sum, or if it counts the examples.
        shape: Of what it counted, by which terms that count the same know each other.
        is_of_labels: Whether it is a cross entropy over the labels that are not ignored.
        is_sum: Whether nothing has divided it yet.
    """

    count: Any
    shape: Shape = ()
    is_of_labels: bool = False
    is_sum: bool = False


_SUM = Term(None, is_sum=True)
_OVER_EXAMPLES = Term(None)


def weight_of(terms: Sequence[Term]) -> Any:
    """None if the batch's size must decide."""
    means = [term for term in terms if not term.is_sum]
    deciding = [term for term in means if term.is_of_labels] or means
    if deciding and all(_count_alike(term, deciding[0]) for term in deciding[1:]):
        return deciding[0].count
    return None


def _count_alike(one: Term, other: Term) -> bool:
    if one.is_of_labels:  # such as a main head's and an auxiliary one's
        return math.prod(one.shape) == math.prod(other.shape)
    if isinstance(one.count, Tensor) or isinstance(other.count, Tensor):
        # Only a device could compare two such divisors, so the shapes under them must do.
        are_tensors = isinstance(one.count, Tensor) and isinstance(other.count, Tensor)
        return are_tensors and tuple(one.shape) == tuple(other.shape)
    return tuple(one.shape) == tuple(other.shape) and one.count == other.count


def _mean_over(shape: Shape) -> Term:
    return Term(math.prod(shape), shape)


def _sum_over(shape: Shape) -> Term:
    return _SUM._replace(shape=shape)


def _labels(target: Tensor, ignored: int, class_weights: Tensor | None) -> Term:
    counts = target != ignored
    if class_weights is not None:
        counts = class_weights.float()[(target * counts).long()] * counts
    return Term(counts.sum(), target.shape, is_of_labels=True)


def _divided(terms: list[Term], divisor: Any) -> list[Term]:
    """A sum becomes a mean. To divide a mean only scales it."""
    if not terms or not all(term.is_sum for term in terms):
        return terms
    count: Any
    if isinstance(divisor, Tensor):
        count = divisor.detach().reshape(()).to(wide_float(divisor.device)).abs()
    elif type(divisor) in (int, float):
        count = abs(float(divisor))  # a float, as a trace may have made a tensor of the same number
    else:
        count = torch.sym_float(divisor)
    return [Term(count, terms[0].shape)]


def _is_one_number(shape: Shape) -> bool:
    return all(size == 1 for size in shape)


class GraphReader:
    """Finds a loss's terms in autograd's graph. It runs no checkpointed pass again to do so."""

    def __init__(self) -> None:
        self._known: dict[Any, list[Term]] = {}

    def terms(self, loss: Tensor) -> list[Term]:
        # A loss may add up thousands of scalars, so this does not recurse along them.
        waiting = [] if loss.grad_fn is None else [loss.grad_fn]
        while waiting:
            node = waiting[-1]
            reduced = self._reduction(node)
            if reduced is not None:
                self._known[waiting.pop()] = reduced
                continue
            operands = _torch.operands(node)
            scalars = [parent for parent, shape in operands if _is_one_number(shape)]
            unknown = [parent for parent in scalars if parent not in self._known]
            if unknown:
                waiting += unknown
                continue
            self._known[waiting.pop()] = self._joined(node, operands, scalars)
        return self._known.get(loss.grad_fn, [])

    def _joined(self, node: Any, operands: list[Any], scalars: list[Any]) -> list[Term]:
        if len(scalars) < len(operands):  # such as a norm, or a dot product
            if _is_of_parameters(node):
                return []
            return [_sum_over(operands[0][1])]
        terms = _distinct([term for parent in scalars for term in self._known[parent]])
        if node.name().startswith("DivBackward") and len(operands) == 1:
            is_divisor_constant = node.next_functions[0][0] is not None
            if is_divisor_constant and terms and all(term.is_sum for term in terms):
                divisor = self._saved(node, "other")
                if divisor is None:
                    return terms
                return _divided(terms, _number_in(divisor))
        return terms

    def _reduction(self, node: Any) -> list[Term] | None:
        name = node.name()
        reduction = _torch.reduction_of(node)
        if name.startswith("NllLoss") and reduction == "mean":
            return self._cross_entropy(node)
        is_mean = reduction == "mean" or name.startswith("MeanBackward")
        if not (is_mean or reduction == "sum" or name.startswith("SumBackward")):
            return None
        parent, shape = _torch.operands(node)[0]
        if not shape:  # it has nothing to reduce
            return None
        if reduction is None and _is_of_parameters(node):
            return []
        if is_mean and parent.name().startswith("StackBackward") and len(shape) == 1:
            return [_OVER_EXAMPLES]  # of each example's loss, or of several losses of all
        return [_mean_over(shape) if is_mean else _sum_over(shape)]

    def _cross_entropy(self, node: Any) -> list[Term]:
        target = self._saved(node, "target")
        if target is None:
            return []
        class_weights = _torch.saved_by(node, "weight")
        total = _torch.saved_by(node, "total_weight").detach()
        if class_weights is None and total.itemsize >= 4 and not _torch.under_func_transform():
            count = known(total)  # the kernel has counted already
            count = count.long() if isinstance(count, Tensor) else int(count)
            return [Term(count, target.shape, is_of_labels=True)]
        return [_labels(target, _torch.saved_by(node, "ignore_index"), class_weights)]

    def _saved(self, node: Any, name: str) -> Any:
        if _torch.is_recomputed(node, name):
            return None
        return _torch.saved_by(node, name)


def _number_in(divisor: Any) -> Any:
    """autograd saves a Python number as a tensor on the host, which no trace has seen."""
    if not isinstance(divisor, Tensor) or _torch.is_fake(_torch.unwrap_func_tensor(divisor)):
        return divisor
    if not divisor.is_cpu or divisor.ndim or _torch.unwrap_func_tensor(divisor) is not divisor:
        return divisor
    with _torch.unobserved():
        return divisor.item()


def _is_of_parameters(node: Any) -> bool:
    """Whether a reduction is a penalty on one parameter, which counts nothing of the batch."""
    for _ in range(_LONGEST_PENALTY):
        operands = _torch.operands(node)
        if len(operands) != 1 or not node.name().startswith(_PENALTY_NODES):
            return False
        node = operands[0][0]
        if hasattr(node, "variable"):
            return isinstance(node.variable, nn.Parameter)
    return False


_PENALTY_NODES = ("Mean", "Sum", "Pow", "Abs", "LinalgVectorNorm", "Norm", "ToCopy")
_PENALTY_CALLS = {"pow", "__pow__", "square", "abs", "float", "mean", "sum", "norm", "vector_norm"}


def _distinct(terms: list[Term]) -> list[Term]:
    """Without repeats, or a running total would take quadratic time."""
    if len(terms) < 2:
        return terms
    found: list[Term] = []
    for term in terms:
        kind = term.is_sum, term.is_of_labels
        if not any((x.is_sum, x.is_of_labels) == kind and _count_alike(term, x) for x in found):
            found.append(term)
    return found


class Listener(TorchFunctionMode):
    """Follows each scalar back to its terms. It adds microseconds to each call of torch."""

    def __init__(self, examples: Any) -> None:
        super().__init__()
        self._examples = examples
        # By id. Each holds its tensor, so that the id stays its own.
        self._terms: dict[int, tuple[Tensor, list[Term]]] = {}
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        """For a scalar that is a sum, or is one but for a guard against zero: that sum."""
        self._divisors = _torch.by_tensor_identity()
        """For a tensor that has been divided by such a scalar, as in mask / mask.sum()."""
        self._penalties = _torch.by_tensor_identity()
        self._stacks = _torch.by_tensor_identity()

    def __exit__(self, *error: Any) -> None:
        # Ctrl-C may come while torch has set this mode aside. Only a frame's end brings it back.
        if error[2] is not None and not _torch.is_innermost_function_mode(self):
            traceback.clear_frames(error[2])
        if _torch.is_innermost_function_mode(self):
            super().__exit__(*error)

    def terms(self, value: object) -> list[Term]:
        return self._terms.get(id(value), (value, []))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or not args:
            return result
        name = getattr(func, "__name__", "")
        first = args[0]
        if name in _PENALTY_CALLS and (isinstance(first, nn.Parameter) or first in self._penalties):
            self._penalties[result] = True
        elif name == "stack" and result.ndim == 1:
            self._stacks[result] = list(first)
        elif name in _FOLLOWED or not result.ndim or _is_one_number(result.shape):
            name = name.strip("_")
            self._note_divisors(name, args, kwargs or {}, result)
            if result.is_floating_point() and _is_one_number(result.shape):
                self._terms[id(result)] = result, self._heard(func, name, args, kwargs or {})
        return result

    def _sum_in(self, value: object) -> Tensor | None:
        return self._sums.get(id(value), (None, None))[1]

    def _divisor_of(self, value: object) -> Tensor | None:
        if not isinstance(value, Tensor):
            return None
        return self._divisors.get(value)

    def _note_divisors(self, name: str, args: Any, kwargs: Any, result: Tensor) -> None:
        """Follows a count through casts and guards, to the tensors that it divides."""
        total = self._sum_in(args[0])
        divided_by = self._sum_in(args[-1])
        if name in ("sum", "count_nonzero") and not result.ndim:
            self._sums[id(result)] = result, result
        elif total is not None and _keeps_a_count(name, args, kwargs):
            self._sums[id(result)] = result, total
        elif total is not None and name in _INVERSES:
            self._divisors[result] = total
        elif divided_by is not None and name in _DIVISIONS:
            if result.ndim:  # a scalar has its terms
                self._divisors[result] = divided_by
        elif name in _SCALINGS:
            for divisor in map(self._divisor_of, args):
                if divisor is not None:
                    self._divisors[result] = divisor

    def _heard(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Term]:
        """The terms of the scalar that a call has given."""
        first = args[0]
        reduction = kwargs.get("reduction")
        shape = first.shape if isinstance(first, Tensor) else ()
        if reduction == "mean" and func in (F.cross_entropy, F.nll_loss):
            if not args[1].is_floating_point():
                return [_labels(args[1], kwargs["ignore_index"], kwargs["weight"])]
            return [_mean_over([*shape[:1], *shape[2:]])]
        if reduction == "batchmean" or (reduction == "mean" and func is F.ctc_loss):
            batch_axis = 1 if func is F.ctc_loss else 0
            return [_mean_over([shape[batch_axis]])]
        losses = self._stacks.get(first) if shape and name in ("mean", "sum") else None
        if losses is not None:
            if name == "sum" or len(losses) != self._examples:  # several losses of the whole batch
                return self._joined(losses) or [_OVER_EXAMPLES if name == "mean" else _SUM]
            return [_OVER_EXAMPLES]

        if shape and name == "nanmean":
            return [Term((~first.isnan()).sum(), shape)]
        if shape and (reduction == "mean" or name == "mean"):
            return [_mean_over(shape)]
        if shape and (reduction == "sum" or name == "sum" or not _is_one_number(shape)):
            divisor = self._divisor_of(first) if name == "sum" else None
            if divisor is None:
                return [_sum_over(shape)]
            return _divided([_sum_over(shape)], divisor)

        if name in _DIVISIONS and len(args) == 2:
            return self._quotient(*args)
        if name in _SCALINGS and len(args) == 2:
            for factor, other in (args, args[::-1]):
                divisor = self._divisor_of(factor)
                if divisor is not None:
                    return _divided(self.terms(other), divisor)
        return self._joined(args)

    def _joined(self, operands: Any) -> list[Term]:
        return _distinct([term for operand in operands for term in self.terms(operand)])

    def _quotient(self, dividend: Any, divisor: Any) -> list[Term]:
        terms = self.terms(dividend)
        below = self.terms(divisor)
        if len(terms) == len(below) == 1 and not any(term.is_sum for term in (*terms, *below)):
            (above,) = terms
            (share,) = below
            counts = above.count, share.count
            if not any(count is None or isinstance(count, Tensor) for count in counts):
                # As in (x * mask).mean() / mask.mean()
                return _divided([_sum_over(above.shape)], divisor.detach() * above.count)
        total = self._sum_in(divisor)
        return _divided(terms, divisor if total is None else total)


_DIVISIONS = ("div", "truediv", "itruediv", "idiv", "divide", "true_divide")
_INVERSES = ("reciprocal", "rdiv", "rtruediv")
_SCALINGS = ("mul", "rmul", "imul", "neg")
_FOLLOWED = {form.format(x) for x in _DIVISIONS + _SCALINGS for form in ("{}", "{}_", "__{}__")}


def _keeps_a_count(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call only casts a count, or keeps it from being zero, as clamp(min=1) does."""
    if name in ("float", "double", "to", "detach"):
        return True
    others = [*args[1:], *kwargs.values()]
    is_floor = name in ("clamp", "clamp_min", "clip") and len(others) == 1 and "max" not in kwargs
    return is_floor and type(others[0]) in (int, float) and others[0] <= 1


def listening(is_joined: bool, examples: Any) -> contextlib.AbstractContextManager[Listener | None]:
    """A `Listener` where the weight decides an update, or where there is no graph to read."""
    if is_joined or not torch.is_grad_enabled():
        return Listener(examples)
    return contextlib.nullcontext()


def by_convention(output: Any, batch: Tree) -> Tensor | None:
    """The labels that count in a Hugging Face model's own loss, if a fused kernel has hidden it."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.dtype is not torch.int64:
        return None
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[:-1] != labels.shape:
        return None
    if labels.ndim > 1 and "CausalLM" in type(output).__name__:
        labels = batch.get("shift_labels", labels[..., 1:])
    return _labels(labels, IGNORED, None).count
