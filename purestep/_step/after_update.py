"""`after_update=`: a user's last word on the new weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from purestep import _torch
from purestep._module.functional_call import is_differentiated
from purestep._module.lazy_copy import lazy_copies, shared_address
from purestep._step.draws import shared_draws
from purestep._step.gradient import like_parameter
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.state import TrainState, frozen_names

AfterUpdate = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


def require_after_update(value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"after_update must be a function of the parameters, not {value!r:.60}.")


def revised(function: AfterUpdate, state: TrainState, phase: str | None) -> dict[str, Tensor]:
    """The parameters as the function leaves them. It gets copies, so it may write to them."""
    tracer().watch_function(function)
    lazy = lazy_copies({name: state.params[name] for name in frozen_names(state)})
    copies = {n: lazy[n] if n in lazy else tracer().clone(p) for n, p in state.params.items()}
    with shared_draws(state, "after_update", phase):
        result = function(dict(copies))
    _check(result, state.params)
    keeps_graph = _torch.under_func_transform() or is_differentiated(state.params)
    params = dict(state.params)
    for name, old in state.params.items():
        new = result[name]
        if new is not copies[name]:
            # A copy, as the function may keep what it returns, and a later step may donate it.
            params[name] = like_parameter(tracer().clone(new if keeps_graph else new.detach()), old)
            continue
        is_written = shared_address(new) is None if name in lazy else tracer().was_written(new)
        if is_written:
            params[name] = new if keeps_graph else new.detach()
    return params


def _check(result: object, params: Mapping[str, Tensor]) -> None:
    if not isinstance(result, Mapping):
        raise TypeError(
            f"after_update must return the parameters as a dict, not {tree.describe(result)}. "
            "Return params | {name: changed}."
        )
    unknown = [str(name) for name in result if name not in params]
    if unknown:
        raise ValueError(
            f"after_update gave {tree.listing(unknown)}, but the parameters are "
            f"{tree.listing(params)}."
        )
    missing = [name for name in params if name not in result]
    if missing:
        raise ValueError(
            f"after_update left out {tree.listing(missing)}. Return params | {{name: changed}}."
        )
    for name, old in params.items():
        new = result[name]
        if not isinstance(new, Tensor) or _form(new) != _form(old):
            raise ValueError(
                f"after_update gave {tree.describe(new)} for {name}, which must stay a dense "
                f"{tree.describe(old)}."
            )


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout
