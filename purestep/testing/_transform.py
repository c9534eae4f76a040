"""`check_transform`: the contract of an optimizer."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from purestep._module.generators import keyed
from purestep._tracing.context import TraceError, tracing
from purestep._tracing.keyed_random import Replay
from purestep._values.context import Context
from purestep._values.state import TrainState, counter
from purestep._values.tree import Tree
from purestep.optim import Transform, apply_updates
from purestep.optim._transform import require_transform
from purestep.testing import _laws as laws
from purestep.testing import _trees as trees
from purestep.testing._laws import law


def check_transform(
    transform: Transform, params: dict[str, Tensor] | None = None, *, compiled: bool | str = "eager"
) -> None:
    """Check that an optimizer keeps the contract that a step relies on.

    It must be pure and deterministic, keep its state's shape, give finite updates shaped like the
    gradients, also for zero gradients, leave out a parameter that has no gradient, survive saving
    and loading, and agree with itself under `jit` with the backend ``compiled``. The global
    generators are seeded for it, as in a step.

    >>> ps.testing.check_transform(optim.sgd(0.1, momentum=0.9), compiled=False)
    """
    require_transform(transform, "transform")
    generator = torch.Generator().manual_seed(0)
    if params is None:
        shapes = {"weight": (3, 4), "bias": (3,), "gain": ()}
        params = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    params = {name: param.detach() for name, param in params.items()}
    device = next(iter(params.values())).device

    def update(grads: Tree, state: Tree, params: Tree, clock: TrainState) -> dict[str, Tree]:
        step = clock.step
        seed = clock.seed
        loss = torch.ones((), device=device)
        context = Context(step, step // 2, loss=loss, _seed=seed)
        with keyed(seed, step, "optimizer", device):
            updates, state = transform.update(grads, state, params, context)
        return {"updates": updates, "state": state}

    def init(params: Tree) -> Tree:
        with keyed(counter(), counter(), "init", device):
            return transform.init(params)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    # One for each set of gradients, as a single one would log that it compiles again.
    compiled_for = functools.cache(lambda names: laws.strictly_compiled(update, compiled))
    first = laws.call_purely(init, {"params": params})
    state = first
    for step, size in enumerate((0.0, 1.0, 1.0, 100.0, 1.0)):
        grads = {name: size * noise(param) for name, param in params.items()}
        if step == 2 and len(grads) > 1:
            grads.popitem()
        clock = TrainState({}, step=step)  # a graph may branch only on a state's counters
        arguments = {"grads": grads, "state": state, "params": params, "clock": clock}
        try:
            result = laws.call_purely(update, arguments)
        except KeyError as error:
            if grads.keys() == params.keys():
                raise
            with law("unused parameters", "a parameter may have no gradient"):
                raise AssertionError(f"update raised KeyError({error}).") from None
        laws.check_stable_shape({"state": result["state"]}, {"state": state}, result)
        claim = "there must be one finite update for each gradient, shaped like it"
        with law("update shape", claim):
            list(trees.paired_leaves(result["updates"], grads))
            trees.assert_finite(result["updates"])
        with law("resume", "a loaded state must go on with the same bits"):
            resumed = update(grads, laws.reloaded(state, first), params, clock)
            trees.assert_trees_equal(resumed, result)
        fast = compiled_for(tuple(grads))
        if fast is not None:
            claim = "update must trace, and agree with itself"
            with law("compiled equals eager", claim, TraceError):
                with tracing(Replay(keyed=True)):  # the random numbers that a graph draws
                    eager = update(*arguments.values())
                trees.assert_trees_close(*laws.in_float32((fast(*arguments.values()), eager)))
        state = result["state"]
        params = apply_updates(params, result["updates"])
