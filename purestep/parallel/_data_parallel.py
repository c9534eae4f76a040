"""Data parallelism: each rank has the whole model, and its own examples."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._module.layout import ModuleLayout
from purestep._module.lookups import sparse_tables
from purestep._values import checks, seals, tree
from purestep._values.meters import Mean, is_additive
from purestep._values.pending import Pending
from purestep._values.ranks import Ranks, Shard
from purestep._values.roles import frozen_names
from purestep._values.rows import times, times_each
from purestep._values.scalars import divisor, widen
from purestep._values.selection import zero_unless
from purestep._values.state import TrainState
from purestep._values.transform_state import EVALUATED, is_transform_state
from purestep._values.tree import FrozenMap, Tree
from purestep.parallel._batch_norm import SharedBatchNorm
from purestep.parallel._collectives import as_bits, from_bits, summed, summed_exactly
from purestep.parallel._metric_names import SameNames
from purestep.parallel._strategy import Share, Strategy

_SMALL = 2**16
_SMALL_BUFFER = 2**10


@dataclasses.dataclass(frozen=True)
class DataParallel(Strategy):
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

    def applied_to(self, layout: ModuleLayout, accumulates: bool) -> Strategy:
        return self if self.size == 1 else _Replica(self, layout, accumulates)


class _Replica(Strategy):
    """One of several ranks. After `reduce` all hold the same bits, so they agree unasked."""

    exchanges = True

    def __init__(self, parallel: DataParallel, layout: ModuleLayout, accumulates: bool) -> None:
        self._parallel, self._accumulates = parallel, accumulates
        for name, module in layout.modules.items():
            if getattr(module, "max_norm", None) is not None:
                raise ValueError(
                    f"{name} has a max_norm, by which each rank would change other rows."
                )
        kept = [p for p in layout.buffers if _torch.is_persistent(p.module, p.key)]
        running = (p for p in kept if p.key in ("running_mean", "running_var"))
        self._averaged = {p.name for p in running if widen(p.store[p.key]).dtype is not torch.int64}
        self._buffers = list(dict.fromkeys(place.name for place in kept))
        self._tables = sparse_tables(layout)
        self._check_names = SameNames(parallel.rank, parallel.size)

    def place(self, state: TrainState) -> TrainState:
        """Every rank starts from rank 0's weights and seed. Equal frozen weights do not travel."""
        weights, rank, size = state.params | state.buffers, self._parallel.rank, self._parallel.size
        shapes = {(name, (*value.shape, value.dtype)) for name, value in weights.items()}
        everyone: list[Any] = [None] * size
        digests = {name: seals.digest(weights[name]) for name in frozen_names(state)}
        torch.distributed.all_gather_object(everyone, (shapes, int(state.seed), digests))
        for other, (theirs, *_) in enumerate(everyone):
            if odd := sorted({name for name, _ in theirs ^ everyone[0][0]}):
                raise ValueError(f"Ranks 0 and {other} have other models: see {tree.listing(odd)}.")
        (_, seed, firsts), params = everyone[0], dict(state.params)
        for name, tensor in weights.items():
            if firsts.get(name) and all(own.get(name) == firsts[name] for *_, own in everyone):
                continue
            if digests.get(name):  # the module's own memory, where the others are fresh copies
                tensor = params[name] = tensor.clone()
            whole = tensor.contiguous()
            # As bytes, since a back end knows only some dtypes.
            torch.distributed.broadcast(whole.as_strided([whole.numel()], [1]).view(torch.uint8), 0)
            tensor.copy_(whole)
        active = torch.ones((), dtype=torch.bool, device=state.device)
        return state.replace(params=params, seed=seed, ranks=Ranks(active, rank, size))

    def place_optimizer(self, opt_state: Tree, params: Mapping[str, Tensor]) -> Tree:
        if not self._parallel.shard_optimizer:
            return opt_state
        parts, structure = tree.flatten(opt_state, is_transform_state)
        for part in filter(is_transform_state, parts):
            for name in part.slots:  # fresh, so ours to change: each whole is freed once it is cut
                part.slots[name] = self._own_slot(name, part.slots[name], params)
        moments = structure.unflatten(p.slots if is_transform_state(p) else p for p in parts)
        left = tree.named_leaves(moments, lambda leaf: isinstance(leaf, Shard)).items()
        if whole := [name for name, leaf in left if isinstance(leaf, Tensor) and leaf.ndim]:
            checks.warn(
                f"Every rank keeps the whole of {tree.listing(whole, 3)}. shard_optimizer splits "
                "the state of purestep.optim's own optimizers, except for sparse tables, factored "
                "moments and averaged weights."
            )
        return opt_state

    def _own_slot(self, name: str, slot: dict[str, Any], params: Mapping[str, Tensor]) -> Any:
        """A formula works element by element if all its moments are shaped like the parameter."""
        shape = params[name].shape if name in params and name not in self._tables else ()
        if not shape or any(moment.shape != shape for moment in slot.values()):
            return slot
        if EVALUATED in slot:  # one rank may evaluate or export without the others
            return slot
        rank, size = self._parallel.rank, self._parallel.size
        return {key: Shard.of(moment, rank, size) for key, moment in slot.items()}

    def forward(self, state: TrainState) -> contextlib.AbstractContextManager[object]:
        assert state.ranks is not None
        shares = self._parallel.sync_batch_norm
        return SharedBatchNorm(state.ranks) if shares else contextlib.nullcontext()

    def weighed(
        self, state: TrainState, loss: Mean, scale: Tensor | None
    ) -> tuple[Mean, Tensor | None]:
        loss, scale = super().weighed(state, loss, scale)
        if not self._parallel.sync_batch_norm:
            return loss, scale
        # Shared statistics add the ranks' backward passes together, so those need one unit.
        share = loss.weight / summed(loss.weight.double()).clamp(min=1e-30)
        return loss, share if scale is None else share * scale

    def examples(self, state: TrainState, count: int) -> Tensor | int:
        assert state.ranks is not None
        return state.ranks.active * count

    def counted(self, state: TrainState, count: int) -> Tensor:
        return state.samples  # ranks learn of each other's examples only on an update

    def own_numbers(self, numbers: Tensor) -> Tensor:
        rank, size = self._parallel.rank, self._parallel.size  # dealt out in turn
        return torch.where(numbers % size == rank, numbers // size, -1)

    def reduce(self, share: Share) -> Share:
        pending, buffers = share.pending, share.buffers
        # Calls that only accumulate exchange nothing, so then all calls' meters stay local.
        meters = {n: m for n, m in share.meters.items() if is_additive(m) and not self._accumulates}
        self._check_names(meters)
        meters = tree.map_tensors(widen, meters)  # as when they merge
        small, large = self._buffer_terms(buffers, pending.loss.weight)
        flags = {name: used for name, used in pending.used.items() if used.ndim == 0}
        rows = {name: used.float() for name, used in pending.used.items() if used.ndim}
        counts = pending.loss, pending.examples, pending.spoiled, pending.lost_statistics
        statistics = pending.statistics if share.has_statistics else None

        exact, means, rest, inverse = self._exchanged(
            (counts, flags, small, meters), pending.sums, (rows, large, statistics)
        )
        (loss, examples, spoiled, lost), flags, small, meters = exact
        rows, large, statistics = rest

        buffers = buffers | {
            name: torch.where(loss.weight == 0, buffers[name], (total * inverse).to(buffers[name]))
            if name in self._averaged
            else from_bits(total, buffers[name])
            for name, total in (small | large).items()
        }
        used = flags | {name: count > 0 for name, count in rows.items()}
        statistics = tree.map_tensors(lambda total: times(total, inverse), statistics)
        return share._replace(
            pending=Pending(means, used, loss, spoiled, examples, statistics, lost),
            buffers=buffers,
            meters=share.meters
            if self._accumulates
            else zero_unless(share.meters | meters, ~spoiled),
            # Earlier calls have let them drift apart, which even a skipped update must end.
            buffers_if_skipped=buffers if self._accumulates else None,
            uncounted=examples,
        )

    def _exchanged(self, exact: Tree, sums: dict[str, Tensor], rest: Tree) -> tuple[Any, ...]:
        """All ranks' ``exact``, in float64; ``sums`` as means; ``rest``; and 1 / the weight."""
        half, bulk = self._parallel.exchange, tree.tensors((sums, rest))
        # For a small model a collective costs by the call, not by the byte, so all goes in one.
        if at_once := sum(map(Tensor.numel, bulk)) <= _SMALL and half is None:
            exact, sums, rest = summed_exactly((exact, sums, rest))
        else:
            exact = summed_exactly(exact)
        inverse = divisor(exact[0][0].weight).reciprocal()
        # Divided first, so that a gradient fits half precision whenever one batch's would.
        means = times_each(sums, inverse)
        if half is not None:
            means, rest = summed(means, via=half), summed(rest)
        elif not at_once:
            means, rest = summed((means, rest))
        return exact, means, rest, inverse

    def _buffer_terms(
        self, buffers: FrozenMap, weight: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What this rank adds to each buffer's sum: those that go with the counts, and the others.

        Running statistics are averaged. Other buffers are rank 0's, as zeros add nothing.
        """
        small: dict[str, Tensor] = {}
        large: dict[str, Tensor] = {}
        for name in self._buffers:
            if name in self._averaged:
                small[name] = widen(buffers[name]) * weight
                continue
            bits = as_bits(buffers[name])
            terms = small if bits.numel() <= _SMALL_BUFFER else large
            terms[name] = torch.zeros_like(bits) if self._parallel.rank else bits
        return small, large
