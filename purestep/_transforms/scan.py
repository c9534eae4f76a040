"""Many steps as one call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from purestep._jit.jit import uncompiled
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.state import TrainState

Result = tuple[TrainState, dict[str, Any]]


def _scanned(step: Callable[..., Any], state: TrainState, batches: tree.Tree) -> Result:
    lengths = {leaf.shape[0] if leaf.ndim else 0 for leaf in tree.tensors(batches)}
    is_list = isinstance(batches, list) and all(isinstance(one, tuple | dict) for one in batches)
    if len(lengths) != 1 or 0 in lengths or is_list:
        raise ValueError(
            "scan takes batches stacked on a new first axis, equally long in each tensor."
        )
    tracer().watch_function(step)
    reports: dict[str, list[Any]] = {}
    for at in range(int(lengths.pop())):
        state, metrics = step(state, tree.map_tensors(lambda leaf, at=at: leaf[at], batches))
        for name, value in metrics.items():
            reports.setdefault(name, []).append(value)
    return state, {
        name: tree.map_tensors(lambda *leaves: torch.stack(leaves), *values)
        for name, values in reports.items()
    }


def scan(step: Callable[..., Any]) -> Callable[[TrainState, tree.Tree], Result]:
    """A function that steps through batches stacked on a new first axis, as calls in turn would.

    Each metric gets a first axis of the steps that reported it: read a meter with ``.compute()``.
    Under `jit` the steps are unrolled into one graph, which saves the cost of a call for each, and
    takes that much longer to compile.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).mean(), optim.sgd())
    >>> state, metrics = ps.scan(step)(init(), torch.ones(3, 8, 2))
    >>> int(state.step), metrics["loss"].compute().shape
    (3, torch.Size([3]))
    """
    return functools.partial(_scanned, uncompiled(step, "scan"))
