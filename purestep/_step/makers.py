"""The contract for ``grads=``: other ways to get from a loss to a gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep._module.generators import randomness
from purestep._step.gradient import Differentiator, Gradients, Request, Tap
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.context import Context
from purestep._values.tree import Tree


class Objective:
    """The loss on one batch, as a function of the trained parameters.

    ``objective()`` gives its `Gradients` at ``objective.params``, and ``objective(others)`` at
    other values. Each call draws the same random numbers, and its gradient is unscaled.
    """

    def __init__(self, run: Differentiator, call: Request, examples_before: Tensor | None) -> None:
        self.context = call.context
        self._batch = call.batch
        self._run = run
        self._call = call
        self._examples_before = examples_before
        self._draws: contextlib.ExitStack | None = None
        self._stretches = 0

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        """The context of a maker's own code, which gets random numbers as a loss does."""
        with contextlib.ExitStack() as self._draws:
            self._seed()
            yield

    def _seed(self) -> None:
        if self._draws is not None:
            self._stretches += 1
            stream = f"maker {self._stretches}/{self.context.phase or ''}"
            self._draws.enter_context(randomness(self._call.state, stream))

    @property
    def params(self) -> dict[str, Tensor]:
        return {name: self._call.state.params[name] for name in self._run.trained}

    def _example_numbers(self, count: int) -> Tensor:
        """Where each of an update's first ``count`` examples is in this batch, if it is."""
        numbers = self._run.parallel.own_numbers(
            torch.arange(count, device=self._call.state.device)
        )
        if self._examples_before is None:
            return numbers
        return numbers - self._examples_before

    def _taken_over(self) -> tuple[Differentiator, Request]:
        """For a maker that runs passes of its own, and draws no numbers besides theirs."""
        if self._draws is not None:
            self._draws.close()
        return self._run, self._call

    def __call__(
        self, params: Mapping[str, Tensor] | None = None, *, _tap: Tap | None = None
    ) -> Gradients:
        call = self._call if _tap is None else self._call._replace(tap=_tap)
        if params is not None:
            call = call._replace(state=call.state.replace(params=call.state.params | params))
        if self._draws is not None:
            self._draws.close()  # a pass has its own numbers, and in a trace the two do not nest
        found = self._run(call)
        self._seed()
        return found


class GradientMaker:
    """A value for ``make_step(grads=...)``. This class itself gives the plain gradient.

    `gradients` runs on each micro-batch of each rank. Its ``grads`` and ``statistics`` are averaged
    with the batches' weights, and `precondition` gets both once an update, before clipping. The
    maker's state is in ``state.grads_state``, and is rolled back with the rest on a bad step.
    Random numbers come from the state: in `gradients` each rank's own, and elsewhere shared.

    >>> class Signs(ps.GradientMaker):
    ...     def precondition(self, grads, statistics, state, context):
    ...         return {name: grad.sign() for name, grad in grads.items()}, state
    """

    _may_draw = True

    def _check_plan(self, plan: Any) -> None:
        """Refuses, in ``make_step``, a plan that this maker cannot serve."""

    def init(self, model: nn.Module, params: Mapping[str, Tensor]) -> Tree:
        """The maker's first state, for the parameters that it will get."""
        return None

    def gradients(self, objective: Objective, state: Tree) -> Gradients:
        """The gradient on one batch. Change a result with ``dataclasses.replace``."""
        return objective()

    def zero_statistics(self, state: Tree) -> Tree:
        """Zeros shaped like the ``statistics`` that `gradients` gives, on calls that give any."""
        return None

    def precondition(
        self, grads: dict[str, Any], statistics: Tree, state: Tree, context: Context
    ) -> tuple[dict[str, Any], Tree]:
        """The gradient for the optimizer, and the next state. ``statistics`` may be None."""
        return grads, state

    def metrics(self, state: Tree) -> dict[str, Tensor]:
        """Scalars to report with each step."""
        return {}


def require_maker(value: object) -> None:
    if not isinstance(value, GradientMaker | None):
        raise TypeError(f"grads must be like ps.curvature.kfac(), but is {value!r:.60}.")


def checked_gradients(maker: GradientMaker, objective: Objective, state: Tree) -> Gradients:
    tracer().watch_function(maker.gradients)
    with objective._drawing() if maker._may_draw else contextlib.nullcontext():
        found = maker.gradients(objective, state)
    if not isinstance(found, Gradients):
        raise TypeError(
            f"{type(maker).__name__}.gradients must return what objective() does. "
            "Change it with dataclasses.replace(found, grads=...)."
        )
    check_shapes(f"{type(maker).__name__}.gradients", found.grads, objective.params)
    return found


def preconditioned(
    maker: GradientMaker, grads: dict[str, Any], statistics: Tree, state: Tree, context: Context
) -> tuple[dict[str, Any], Tree]:
    result = maker.precondition(grads, statistics, state, context)
    label = f"{type(maker).__name__}.precondition"
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
        raise TypeError(f"{label} must return (grads, state).")
    missing = [name for name in grads if name not in result[0]]
    if missing:
        raise ValueError(f"{label} left out {tree.listing(missing)}. Return grads | changed.")
    check_shapes(label, result[0], grads)
    return result


def check_shapes(label: str, grads: Mapping[str, Any], like: Mapping[str, Any]) -> None:
    for name, grad in grads.items():
        if name not in like:
            raise ValueError(f"{label} gave a gradient for {name!r}, which it was not asked for.")
        are_dense = isinstance(grad, Tensor) and isinstance(like[name], Tensor)
        if are_dense and grad.shape != like[name].shape:
            raise ValueError(
                f"{label} gave {tree.describe(grad)} for {name}, which is "
                f"{tree.describe(like[name])}."
            )
