"""Sizing a run on a mesh, on one CPU and without its weights."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep._jit import footprint
from purestep._jit.arguments import Call
from purestep._jit.capture.search import Search, Tracing
from purestep._jit.regions.driver import planned
from purestep._module.layout import ModuleLayout, held
from purestep._module.lock import LOCK
from purestep._step.loss import LossFn
from purestep._step.step import Step, make_step
from purestep._values import tree
from purestep._values.state import TrainState, counter
from purestep._values.tree import Tree
from purestep.optim import Transform
from purestep.parallel._arranging import imagined_mesh


@dataclasses.dataclass(frozen=True)
class Estimate:
    """From `purestep.parallel.estimate`, in bytes for each rank.

    Attributes:
        state: The rank's parameters, moments, EMA and pending gradients.
        working: The most that a step needs beside: gathered weights, activations and gradients.
        sent: What it sends in a call that updates, if each collective goes round a ring.
    """

    state: int
    working: int
    sent: int

    @property
    def memory(self) -> int:
        """``state`` and ``working`` together."""
        return self.state + self.working

    def __str__(self) -> str:
        unit = "GiB" if self.memory >= 2**30 else "MiB"
        size = {"GiB": 2**30, "MiB": 2**20}[unit]
        memory, state, working, sent = (
            f"{count / size:.2f} {unit}" for count in (self.memory, *dataclasses.astuple(self))
        )
        return f"A rank needs {memory} ({state} of state, {working} in a step), and sends {sent}."


def estimate(
    model: nn.Module,
    loss_fn: LossFn | None,
    optimizer: Transform | None,
    batch: Tree,
    *,
    replicas: int = 1,
    shards: int = 1,
    tensor: int = 1,
    plan: Mapping[str, str] | None = None,
    gather: torch.dtype | None = None,
    exchange: torch.dtype | None = None,
    backend: str = "nccl",
    **options: Any,
) -> Estimate:
    """The ``memory`` that a rank needs under ``ps.jit(step, donate=True)``, and the bytes ``sent``.

    It traces the step on this CPU, without other processes and without allocating a weight, so
    ``model`` may be on the meta device. ``batch`` is one rank's. The mesh's arguments are those of
    `mesh`, and other keywords go to `make_step`. ``backend="gloo"`` adds that library's buffers.
    The result also has ``state`` and ``working``, which add up to ``memory``.

    >>> with torch.device("meta"):
    ...     model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
    >>> loss_fn, batch = lambda model, x: model(x).square().mean(), torch.ones(8, 4096)
    >>> ps.parallel.estimate(model, loss_fn, optim.adamw(), batch, shards=64).state // 2**20
    12
    """
    if backend not in ("nccl", "gloo"):
        raise ValueError(f"backend must be 'nccl' or 'gloo', but is {backend!r}.")
    if "parallel" in options:
        raise TypeError(
            "estimate takes the mesh's sizes, such as shards=64, in place of parallel=."
        )

    mesh = imagined_mesh(replicas, shards, tensor, plan, gather, exchange)
    init, step = make_step(_on_meta(model), loss_fn, optimizer, parallel=mesh, **options)
    state = _untouched(init(), options.get("accumulate", 1))
    batch = tree.map_tensors(
        lambda x: torch.zeros_like(x, device="cpu") if x.is_meta else x.cpu(), batch
    )

    traced = _traced(step, state, batch)
    sent = footprint.sent_bytes(traced.graph, {axis.group: axis.size for axis in mesh._axes})
    _, parts = planned(traced, None, 1)
    working = footprint.peak_bytes(traced.graph, parts, on_gloo=backend == "gloo")
    distinct = {id(leaf): leaf.nbytes for leaf in tree.tensors(state)}
    batch_bytes = sum(tensor.nbytes for tensor in tree.tensors(batch))
    return Estimate(state=sum(distinct.values()), working=working + batch_bytes, sent=sent)


def _on_meta(model: nn.Module) -> nn.Module:
    with LOCK:
        layout = ModuleLayout(model)
        memo: dict[int, Any] = {id(x): x.to("meta") for x in held(layout.buffers).values()}
        for param in held(layout.params).values():
            memo[id(param)] = nn.Parameter(param.detach().to("meta"), param.requires_grad)
        return copy.deepcopy(layout.model, memo)


def _untouched(state: TrainState, accumulate: int) -> TrainState:
    """The state before an update, in memory that takes no room as nothing writes to it."""
    made: dict[int, Tensor] = {}

    def on_host(leaf: Tensor) -> Tensor:
        if not leaf.is_meta:
            return leaf
        return made.setdefault(id(leaf), torch.empty_like(leaf, device="cpu"))

    due = {
        name: counter(accumulate - 1) for name in state.counters if name.startswith("accumulated")
    }
    return tree.map_tensors(on_host, state.replace(counters=state.counters | due))


def _traced(step: Step, state: TrainState, batch: Tree) -> Any:
    call = Call((state, batch), {})
    with LOCK:
        tracing = Tracing(step, donate=True, uses_formulas=True)
        made = next(Search(tracing, call, dynamic=False).attempts())
    if made.failure is not None:
        raise made.failure
    return made.graph
