"""`check_transform`: the contract of an optimizer."""

from __future__ import annotations

import torch
from torch import Tensor

from purestep._jit.jit import jit
from purestep._tracing.context import TraceError
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.state import counter
from purestep._values.tree import Tree
from purestep.optim import Transform, apply_updates
from purestep.optim._transform import require_transform
from purestep.testing._laws import call_purely, check_stable_shape, law, reloaded
from purestep.testing._trees import (
    assert_finite,
    assert_trees_close,
    assert_trees_equal,
    paired_leaves,
)


def check_transform(
    transform: Transform, params: dict[str, Tensor] | None = None, *, compiled: bool | str = "eager"
) -> None:
    """Check that an optimizer keeps the contract that a step relies on.

    It must be pure and deterministic, keep its state's shape, give finite updates shaped like the
    gradients, also for zero gradients, leave out a parameter that has no gradient, survive saving
    and loading, and agree with itself under `jit` with the backend ``compiled``.

    >>> ps.testing.check_transform(optim.sgd(0.1, momentum=0.9), compiled=False)
    """
    require_transform(transform, "transform")
    generator = torch.Generator().manual_seed(0)
    if params is None:
        shapes = {"weight": (3, 4), "bias": (3,), "gain": ()}
        params = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    params = {name: param.detach() for name, param in params.items()}

    def update(grads: Tree, state: Tree, params: Tree, step: Tensor) -> dict[str, Tree]:
        loss = torch.ones((), device=next(iter(params.values())).device)
        updates, state = transform.update(grads, state, params, Context(step, step // 2, loss=loss))
        return {"updates": updates, "state": state}

    fast = (
        jit(update, backend="inductor" if compiled is True else compiled, strict=True)
        if compiled
        else None
    )
    state = first = call_purely(transform.init, {"params": params})
    for step, size in enumerate((0.0, 1.0, 1.0, 100.0, 1.0)):
        grads = {
            n: size * torch.randn(p.shape, generator=generator).to(p) for n, p in params.items()
        }
        if step == 2 and len(grads) > 1:
            grads.popitem()
        arguments = {"grads": grads, "state": state, "params": params, "step": counter(step)}
        try:
            result = call_purely(update, arguments)
        except KeyError as error:
            if grads.keys() == params.keys():
                raise
            with law("unused parameters", "a parameter may have no gradient"):
                raise AssertionError(f"update raised KeyError({error}).") from None
        check_stable_shape({"state": result["state"]}, {"state": state}, result)
        with law(
            "update shape", "there must be one finite update for each gradient, shaped like it"
        ):
            list(paired_leaves(result["updates"], grads))
            assert_finite(result["updates"])
        with law("resume", "a loaded state must go on with the same bits"):
            assert_trees_equal(update(grads, reloaded(state, first), params, counter(step)), result)
        if fast is not None:
            with law("compiled equals eager", "update must trace, and agree with itself"):
                try:
                    traced = fast(*arguments.values())
                except TraceError as error:
                    raise AssertionError(str(error)) from None
                narrow = tree.map_tensors(
                    lambda t: t.float() if t.dtype is torch.float64 else t, (traced, result)
                )
                assert_trees_close(*narrow)
        state, params = result["state"], apply_updates(params, result["updates"])
