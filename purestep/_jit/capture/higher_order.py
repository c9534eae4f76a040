"""``torch.cond`` and FlexAttention in a trace.

Both take functions, which may use any tensor around them. Dynamo makes operands of those, so that
they get gradients. A trace runs without Dynamo, so it does the same here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._jit.capture import causes
from purestep._tracing.context import TraceError
from purestep._tracing.keyed_random import draws_numbers
from purestep._values import tree

Function = Callable[..., Any]


def lifted_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of one of those operators. NotImplemented for any other function."""
    lift = _LIFTS.get(_torch.higher_order_name(func))
    if lift is None:
        return NotImplemented
    return lift(func, *args, **kwargs)


def _cond(
    operator: Any, predicate: Any, if_true: Function, if_false: Function, operands: Any
) -> Any:
    operands = tuple(operands)
    closure = _Closure([if_true, if_false], operands)
    branches = [closure.lifted(branch, len(operands)) for branch in (if_true, if_false)]
    results = operator(predicate, *branches, (*map(_traced, operands), *closure.operands()))
    return closure.structure.unflatten(results)


def _flex_attention(
    operator: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    *no_operands: Any,
) -> Any:
    *blocks, mask_mod = block_mask
    with _torch.without_recording():
        indices = [query.new_zeros((), dtype=torch.int32) for _ in range(4)]
        score = query.new_zeros(())
    with _torch.indexing_as_in_flex_attention():
        of_scores = _Closure([score_mod], [score, *indices])
        of_mask = _Closure([mask_mod], indices)

    def alone(lifted: Function) -> Function:
        return lambda *given: lifted(*given)[0]

    return operator(
        *map(_traced, (query, key, value)),
        # A score function takes a score and four indices, and a mask function only the indices.
        alone(of_scores.lifted(score_mod, 5)),
        (*map(_traced, blocks), alone(of_mask.lifted(mask_mod, 4))),
        scale,
        options,
        of_scores.operands(),
        of_mask.operands(),
    )


_LIFTS: dict[str | None, Function] = {"cond": _cond, "flex_attention": _flex_attention}


def _traced(value: Any) -> Any:
    """A tensor of the trace itself, in the place of one of the model's objects or a constant."""
    is_foreign = isinstance(value, Tensor) and _torch.traced_as(value) is not value
    if is_foreign or (isinstance(value, Tensor) and not _torch.is_fake(value)):
        return value.view_as(value)
    return value


class _Closure(TorchFunctionMode):
    """The tensors that some functions use without being given them. It runs each once to see.

    Attributes:
        structure: That of the functions' results.
    """

    def __init__(self, functions: Sequence[Function], arguments: Sequence[Any]) -> None:
        super().__init__()
        self._free: dict[int, Tensor] = {}
        with _torch.without_recording():
            # New objects, as a function may get a tensor and also close over it.
            given = tree.map_tensors(Tensor.detach, list(arguments))
            self._known = {id(tensor): tensor for tensor in tree.tensors(given)}
            with torch.enable_grad(), _NoDraws(), self:
                for function in functions:
                    self.structure = tree.flatten(function(*given))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tree.tensors([args, kwargs]):
            if id(tensor) in self._known:
                continue
            self._free[id(tensor)] = tensor
            if tensor.requires_grad and not torch.is_grad_enabled():
                raise TraceError(
                    f"a function of torch.cond or FlexAttention{causes.place()} closes over a "
                    "tensor whose gradient a trace would miss; pass that tensor as an operand"
                )
        result = func(*args, **(kwargs or {}))
        self._known |= {id(x): x for x in tree.tensors(result) if id(x) not in self._free}
        return result

    def operands(self) -> tuple[Tensor, ...]:
        return tuple(map(_traced, self._free.values()))

    def lifted(self, function: Function, count: int) -> Function:
        """A function of its ``count`` own arguments and then `operands`, with flat results."""

        def with_operands(*given: Any) -> tuple[Any, ...]:
            with _Replacing(dict(zip(self._free, given[count:], strict=True))):
                return tuple(tree.leaves(function(*given[:count])))

        return with_operands


class _Replacing(TorchFunctionMode):
    def __init__(self, others: dict[int, Tensor]) -> None:
        super().__init__()
        self._others = others

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.map_tensors(lambda x: self._others.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


class _NoDraws(_torch.DispatchMode):
    """The backward pass runs such a function again, and would get other numbers."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        may_draw = torch.Tag.nondeterministic_seeded in op.tags
        if may_draw and draws_numbers(op, _torch.named_arguments(op, args, kwargs)):
            raise TraceError(
                f"it draws random numbers in a branch of torch.cond{causes.place()}; draw them "
                "before, and pass them in"
            )
        return op(*args, **kwargs)
