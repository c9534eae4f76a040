"""A step on several ranks. Data parallelism is the mesh that has only replicas.

Each batch's gradient is summed over the shards at once, so that only pieces wait in the state. The
replicas add theirs up when an update is due.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from purestep import _torch
from purestep._hosts import Hosts
from purestep._module.layout import ModuleLayout, held
from purestep._module.lookups import sparse_tables
from purestep._tracing.context import tracer
from purestep._values import checks, seals, tree
from purestep._values.meters import Mean, is_additive
from purestep._values.pending import Pending
from purestep._values.placement import Grid, Placement, in_buckets
from purestep._values.ranks import Ranks, Shard
from purestep._values.roles import frozen_names
from purestep._values.rows import Gradient, times, times_each
from purestep._values.scalars import divisor, widen
from purestep._values.selection import zero_unless
from purestep._values.state import TrainState
from purestep._values.transform_state import BLOCK, EVALUATED, SCALES, is_transform_state
from purestep._values.tree import FrozenMap, Tree
from purestep.parallel._batch_check import compare_batches
from purestep.parallel._batch_norm import SharedBatchNorm
from purestep.parallel._collectives import (
    BUCKET_BYTES,
    as_bits,
    from_bits,
    start_summing,
    summed,
    summed_exactly,
)
from purestep.parallel._metric_names import SameNames
from purestep.parallel._rows import summed_rows
from purestep.parallel._shards import scattered
from purestep.parallel._strategy import Share, Strategy
from purestep.parallel._tensor import check_borders

if TYPE_CHECKING:
    from purestep.parallel._data_parallel import DataParallel

_LEAST_BUCKET_BYTES = 2**20
_SMALL = 2**16
_SMALL_BUFFER = 2**10


class OnMesh(Strategy):
    """One of several ranks. After `reduce` all hold the same verdict, so they agree unasked."""

    exchanges = True

    def __init__(
        self,
        parallel: DataParallel,
        grid: Grid,
        placement: Placement | None,
        hosts: Hosts,
        layout: ModuleLayout,
        accumulates: bool,
    ) -> None:
        self._parallel = parallel
        self._grid = grid
        self.placement = placement
        self._hosts = hosts
        self._layout = layout
        self._accumulates = accumulates
        self.fills_meta = parallel.fills_meta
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
        self._check_names = SameNames(hosts)
        self._buckets = in_buckets(held(layout.params), _LEAST_BUCKET_BYTES, BUCKET_BYTES)
        self._has_seen_a_batch = self._has_seen_a_loss = grid.tensor.size == 1
        self._has_run_eagerly = grid.shards.size == 1 or not hosts.is_first

    def check_batch(self, batch: Tree) -> None:
        if not self._has_seen_a_batch:
            compare_batches(self._hosts, batch)
            self._has_seen_a_batch = True
        if not (self._has_run_eagerly or tracer().makes_graph):
            self._has_run_eagerly = True
            logging.getLogger("purestep").warning(
                "purestep: an uncompiled step gathers the whole model on each rank. Under ps.jit, "
                "also with backend='eager', a rank holds only a few layers at a time."
            )

    def check_loss(self, loss: Tensor, lent: Mapping[str, Tensor]) -> None:
        if self.placement is not None and (tracer().makes_graph or not self._has_seen_a_loss):
            if self.placement.styles:
                check_borders(self.placement, self._layout.modules, loss, lent)
            self._has_seen_a_loss = True

    def home(self) -> torch.device | None:
        return self._parallel.home()

    def place(self, state: TrainState) -> TrainState:
        """Every rank starts from rank 0's weights and seed. Only one tensor at a time is whole."""
        seed, equal = self._compared(state) if self._hosts.size > 1 else (state.seed, ())
        cuts = self.placement.cuts if self.placement else {}
        frozen = set(frozen_names(state))

        def own(name: str, tensor: Tensor) -> Tensor:
            if not (name in equal or tensor.is_meta):
                # Those are the module's own memory, where the others are fresh copies.
                tensor = _from_the_first_rank(
                    tensor.clone() if name in frozen or name in cuts else tensor
                )
            if name not in cuts:
                return tensor
            piece = cuts[name].piece(tensor, self._grid)
            if piece.itemsize < 4 and name in self._layout.trainable():
                return piece.float()
            return piece

        params, buffers = (
            {name: own(name, tensor) for name, tensor in weights.items()}
            for weights in (state.params, state.buffers)
        )
        active = torch.ones((), dtype=torch.bool, device=state.device)
        ranks = Ranks(active, self._parallel.rank, self._parallel.size, self.placement)
        return state.replace(params=params, buffers=buffers, seed=seed, ranks=ranks)

    def _compared(self, state: TrainState) -> tuple[int, set[str]]:
        """Rank 0's seed, and the frozen weights that need not travel, as all ranks have them."""
        weights = state.params | state.buffers
        shapes = {(name, (*x.shape, x.dtype, x.is_meta)) for name, x in weights.items()}
        digests = {(name, seals.digest(weights[name])) for name in frozen_names(state)}
        everyone: list[Any] = [None] * self._parallel.size
        torch.distributed.all_gather_object(everyone, (shapes, int(state.seed), digests))
        for other, (theirs, *_) in enumerate(everyone):
            odd = sorted({name for name, _ in theirs ^ everyone[0][0]})
            if odd:
                raise ValueError(f"Ranks 0 and {other} have other models: see {tree.listing(odd)}.")
        common = digests.intersection(*(own for *_, own in everyone))
        return everyone[0][1], {name for name, digest in common if digest}

    def place_optimizer(self, opt_state: Tree, params: Mapping[str, Tensor]) -> Tree:
        if not self._parallel.shard_optimizer:
            return opt_state
        parts, structure = tree.flatten(opt_state, is_transform_state)
        for part in filter(is_transform_state, parts):
            for name in part.slots:  # fresh, so ours to change: each whole is freed once it is cut
                part.slots[name] = self._own_slot(name, part.slots[name], params)
        moments = structure.unflatten(p.slots if is_transform_state(p) else p for p in parts)
        left = tree.named_leaves(moments, lambda leaf: isinstance(leaf, Shard)).items()
        whole = [name for name, leaf in left if isinstance(leaf, Tensor) and leaf.ndim]
        if whole:
            checks.warn(
                f"Every rank keeps the whole of {tree.listing(whole, 3)}. shard_optimizer splits "
                "the state of purestep.optim's own optimizers, except for sparse tables, factored "
                "moments and averaged weights."
            )
        return opt_state

    def _own_slot(self, name: str, slot: dict[str, Any], params: Mapping[str, Tensor]) -> Any:
        """A formula works element by element if all its moments are shaped like the parameter."""
        shape = params[name].shape if name in params and name not in self._tables else ()
        moments = [moment for key, moment in slot.items() if not key.endswith(SCALES)]
        if not shape or any(moment.shape != shape for moment in moments):
            return slot
        if EVALUATED in slot:  # one rank may evaluate or export without the others
            return slot
        rank = self._parallel.rank
        size = self._parallel.size
        # A rank that has whole blocks of a moment has their scales too.
        blocks = {key: BLOCK if key + SCALES in slot else 1 for key in slot}
        return {key: Shard.of(moment, rank, size, blocks[key]) for key, moment in slot.items()}

    def forward(self, state: TrainState) -> contextlib.AbstractContextManager[object]:
        assert state.ranks is not None
        shares = self._parallel.sync_batch_norm
        if shares:
            return SharedBatchNorm(state.ranks)
        return contextlib.nullcontext()

    def weighed(
        self, state: TrainState, loss: Mean, scale: Tensor | None
    ) -> tuple[Mean, Tensor | None]:
        loss, scale = super().weighed(state, loss, scale)
        if not self._parallel.sync_batch_norm:
            return loss, scale
        # Shared statistics add the ranks' backward passes together, so those need one unit.
        share = loss.weight / summed(loss.weight.double()).clamp(min=1e-30)
        return loss, share if scale is None else share * scale

    def scatter(
        self, grads: dict[str, Gradient], weight: Tensor, trained: Mapping[str, Tensor]
    ) -> tuple[dict[str, Gradient], Tensor]:
        if self.placement is None or self._grid.shards.size == 1:
            return grads, weight
        via = self._parallel.exchange
        return scattered(self.placement, grads, weight, trained, self._tables, via)

    def examples(self, state: TrainState, count: int) -> Tensor | int:
        assert state.ranks is not None
        return state.ranks.active * count

    def counted(self, state: TrainState, count: int) -> Tensor:
        return state.samples  # ranks learn of each other's examples only on an update

    def own_numbers(self, numbers: Tensor) -> Tensor:
        rank, size = self._parallel.rank, self._parallel.size  # dealt out in turn
        return torch.where(numbers % size == rank, numbers // size, -1)

    def reduce(self, share: Share) -> Share:
        pending = share.pending
        buffers = share.buffers
        # Calls that only accumulate exchange nothing, so then all calls' meters stay local.
        meters = {n: m for n, m in share.meters.items() if is_additive(m) and not self._accumulates}
        self._check_names(meters)
        meters = tree.map_tensors(widen, meters)  # as when they merge
        small, large = self._buffer_terms(buffers, self._once(pending.loss.weight))
        flags = {name: used for name, used in pending.used.items() if used.ndim == 0}
        loss, examples, meters = self._once((pending.loss, pending.examples, meters))
        counts = loss, examples, pending.spoiled, pending.lost_statistics
        statistics = pending.statistics if share.has_statistics else None

        exact, means, rows, (large, statistics) = self._exchanged(
            share, (counts, flags, small, meters), (large, statistics)
        )
        (loss, examples, spoiled, lost), flags, small, meters = exact
        inverse = divisor(loss.weight).reciprocal()

        buffers = buffers | {
            name: torch.where(loss.weight == 0, buffers[name], (total * inverse).to(buffers[name]))
            if name in self._averaged
            else from_bits(total, buffers[name])
            for name, total in (small | large).items()
        }
        statistics = tree.map_tensors(lambda total: times(total, inverse), statistics)
        return share._replace(
            pending=Pending(means, flags | rows, loss, spoiled, examples, statistics, lost),
            buffers=buffers,
            meters=share.meters
            if self._accumulates
            else zero_unless(share.meters | meters, ~spoiled),
            # Earlier calls have let them drift apart, which even a skipped update must end.
            buffers_if_skipped=buffers if self._accumulates else None,
            uncounted=examples,
        )

    def _once(self, values: Tree) -> Tree:
        """Of what the ranks of a ``tensor`` group all have, what this one adds to a sum."""
        return zero_unless(values, self._grid.tensor.place == 0)

    def _exchanged(self, share: Share, exact: Tree, rest: Tree) -> tuple[Any, ...]:
        """All ranks' ``exact``; the mean gradients; the used rows of sparse tables; ``rest``."""
        sums = share.pending.sums
        half = self._parallel.exchange
        world = self._grid.world
        rows = {name: used for name, used in share.pending.used.items() if used.ndim}
        # For a small model a collective costs by the call, not by the byte, so all goes in one.
        is_small = sum(map(Tensor.numel, tree.tensors((sums, rows, rest)))) <= _SMALL
        if is_small and half is None and self.placement is None:
            exact, sums, rows, rest = summed_exactly((exact, sums, rows, rest), world)
            inverse = divisor(exact[0][0].weight).reciprocal()
            return exact, times_each(sums, inverse), rows, rest
        weight = start_summing(self._once(share.weight), over=world, early=True)()
        inverse = divisor(weight).reciprocal()
        # Divided first, so that a gradient fits half precision whenever one batch's would.
        means = times_each(sums, inverse)
        replicas = self._grid.replicas
        dense = [
            {n: means[n] for n in some if n in means and n not in rows} for some in self._buckets
        ]
        # In the order in which a backward pass is likely to have them.
        waits = [start_summing(some, over=replicas, via=half, early=True) for some in dense[::-1]]
        for name in rows:
            means[name], rows[name] = summed_rows(means[name], rows[name], replicas)
        exact = summed_exactly(exact, world)
        rest = summed(rest, over=world)
        for wait in waits:
            means |= wait()
        return exact, means | self._of_the_first_slice(means, rows), rows, rest

    def _of_the_first_slice(self, means: dict[str, Tensor], rows: Tree) -> dict[str, Tensor]:
        """A GPU's sums come in any order, so weights that are not sliced would drift apart."""
        if self.placement is None or (ranks := self._grid.tensor).size == 1:
            return {}
        sliced = {name for name, cut in self.placement.cuts.items() if cut.tensor_axis is not None}
        own = self._once({name: mean for name, mean in means.items() if name not in sliced})
        tables = {name: summed_rows(own.pop(name), rows[name], ranks)[0] for name in rows}
        return tables | summed(own, over=ranks)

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


def _from_the_first_rank(tensor: Tensor) -> Tensor:
    whole = tensor.contiguous()
    # As bytes, since a back end knows only some dtypes.
    torch.distributed.broadcast(whole.as_strided([whole.numel()], [1]).view(torch.uint8), 0)
    return tensor.copy_(whole)
