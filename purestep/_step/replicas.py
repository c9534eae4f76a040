"""Data parallelism inside a step: from each rank's sums to those of all ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep import _torch
from purestep._math import collectives
from purestep._step.accumulation import Pending
from purestep._step.layout import ModuleLayout
from purestep._step.plain_layers import batch_norm_arguments
from purestep._values import checks, tree
from purestep._values.meters import Meter, divisor, is_additive
from purestep._values.ranks import Ranks, is_shard
from purestep._values.state import TrainState
from purestep._values.tree import FrozenMap
from purestep.optim._hyperparams import is_transform_state
from purestep.optim._scaling import times, times_each

_SMALL = 2**16


@dataclasses.dataclass(frozen=True)
class DataParallel:
    """From `purestep.parallel.data_parallel`.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        device: Where this process should put its model.
    """

    rank: int
    size: int
    device: torch.device
    shard_optimizer: bool
    exchange: torch.dtype | None
    sync_batch_norm: bool


def joined(state: TrainState, parallel: DataParallel) -> TrainState:
    """A rank's first state, with rank 0's weights and seed."""
    shapes = [
        (name, tuple(value.shape)) for name, value in {**state.params, **state.buffers}.items()
    ]
    everyone: list[Any] = [None] * parallel.size
    torch.distributed.all_gather_object(everyone, (shapes, int(state.seed)))
    for rank, (theirs, _) in enumerate(everyone):
        if odd := [name for name, _ in set(theirs) ^ set(everyone[0][0])]:
            raise ValueError(
                f"Ranks 0 and {rank} have other models: see {tree.listing(sorted(set(odd)))}."
            )
    for tensor in tree.tensors((state.params, state.buffers)):  # fresh copies, so ours to fill
        flat = tensor.contiguous()
        torch.distributed.broadcast(flat, 0)
        tensor.copy_(flat)
    active = torch.ones((), dtype=torch.bool, device=state.device)
    return state.replace(seed=everyone[0][1], ranks=Ranks(active, parallel.rank, parallel.size))


def warn_of_unsharded(opt_state: tree.Tree) -> None:
    leaves = tree.named_leaves(opt_state, is_shard)
    parts = tree.named_leaves(opt_state, is_transform_state).values()
    counts = {id(part.counts) for part in parts if is_transform_state(part)}
    whole = [n for n, leaf in leaves.items() if getattr(leaf, "ndim", 0) and id(leaf) not in counts]
    if whole:
        checks.warn(
            f"Every rank keeps the whole of {tree.listing(whole, 3)}. shard_optimizer splits the "
            "state of purestep.optim's own optimizers, except for sparse tables."
        )


class Exchange:
    """What the ranks of one step send each other on an updating call."""

    def __init__(self, parallel: DataParallel, layout: ModuleLayout) -> None:
        self._parallel = parallel
        for name, module in layout.modules.items():
            if getattr(module, "max_norm", None) is not None:
                raise ValueError(
                    f"{name} has a max_norm, by which each rank would change other rows."
                )
        kept = [p for p in layout.buffers if _torch.is_persistent(p.module, p.key)]
        self._averaged = {p.name for p in kept if p.key in ("running_mean", "running_var")}
        self._buffers = list(dict.fromkeys(place.name for place in kept))

    def __call__(
        self, pending: Pending, gathers: bool, buffers: FrozenMap, meters: dict[str, Meter]
    ) -> tuple[Pending, FrozenMap, dict[str, Meter]]:
        """The window, buffers and meters of all ranks. Its sums come back as means."""
        additive = {name: meter for name, meter in meters.items() if is_additive(meter)}
        small, large = self._buffer_terms(buffers, pending.loss.weight)
        flags = {name: used for name, used in pending.used.items() if used.ndim == 0}
        counts = pending.loss, pending.examples, pending.spoiled, pending.lost_statistics
        exact = counts, flags, small, additive
        rest = (
            {name: used.float() for name, used in pending.used.items() if used.ndim},
            large,
            pending.statistics if gathers else None,
        )
        sums, half = pending.sums, self._parallel.exchange
        bulk = tree.tensors((sums, rest))
        # For a small model a collective costs by the call, not by the byte, so all goes in one.
        at_once = (
            half is None
            and sum(map(Tensor.numel, bulk)) <= _SMALL
            and not any(map(Tensor.is_complex, bulk))
        )
        if at_once:
            exact, sums, rest = collectives.summed((exact, sums, rest), via=torch.float64)
        else:
            exact = collectives.summed(exact, via=torch.float64)
        (loss, examples, spoiled, lost), flags, small, additive = exact
        inverse = divisor(loss.weight).reciprocal()
        # Divided first, so that a gradient fits half precision whenever one batch's would.
        means = times_each(sums, inverse)
        if half is not None:
            means, rest = collectives.summed(means, via=half), collectives.summed(rest)
        elif not at_once:
            means, rest = collectives.summed((means, rest))
        rows, large, statistics = rest
        statistics = tree.map_tensors(lambda total: times(total, inverse), statistics)
        for name in self._averaged:
            mean = (small[name] * inverse).to(buffers[name].dtype)
            small[name] = torch.where(loss.weight == 0, buffers[name], mean)
        used = flags | {name: count > 0 for name, count in rows.items()}
        joined = Pending(means, used, loss, spoiled, examples, statistics, lost)  # type: ignore[arg-type]
        return joined, buffers | small | large, meters | additive

    def _buffer_terms(
        self, buffers: FrozenMap, weight: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What this rank adds to each buffer's sum: those to add exactly, and the others.

        Running statistics are averaged. Other buffers are rank 0's, as zeros add nothing.
        """
        exact: dict[str, Tensor] = {}
        others: dict[str, Tensor] = {}
        for name in self._buffers:
            buffer = buffers[name]
            if name in self._averaged:
                exact[name] = buffer.double() * weight
                continue
            terms = others if buffer.is_floating_point() or buffer.is_complex() else exact
            terms[name] = torch.zeros_like(buffer) if self._parallel.rank else buffer
        return exact, others


class SharedBatchNorm(TorchFunctionMode):
    """Normalises with the statistics of all ranks' examples together."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._active = ranks.active

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm:
            given = batch_norm_arguments(args, kwargs)
            if given.arguments["training"]:
                return self._normalised(*given.args)
        return func(*args, **(kwargs or {}))

    def _normalised(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        x = inputs.to(torch.promote_types(inputs.dtype, torch.float32)).movedim(1, -1)
        # In float64, as E[x²] − E[x]² cancels.
        rows = x.reshape(-1, x.shape[-1]).double()
        totals = torch.cat([rows.sum(0), rows.square().sum(0), rows.new_full((1,), rows.shape[0])])
        totals = collectives.differentiable_sum(torch.where(self._active, totals, 0))
        count = totals[-1].clamp(min=1)
        mean, squares = (totals[:-1] / count).chunk(2)
        variance = (squares - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                unbiased = variance * count / (count - 1).clamp(min=1)
                running_mean.copy_(running_mean + momentum * (mean - running_mean))
                running_var.copy_(running_var + momentum * (unbiased - running_var))
        x = (x - mean.to(x.dtype)) * (variance + eps).rsqrt().to(x.dtype)
        x = x if weight is None else x * weight
        return (x if bias is None else x + bias).movedim(-1, 1).contiguous().to(inputs.dtype)
