"""A step on several ranks. Data parallelism is the mesh that has only replicas.

Each batch's gradient is reduce-scattered over the shards at once, so that only shards wait in the
state. The replicas all-reduce theirs when an update is due.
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
from purestep._values import checks, checksums, tree
from purestep._values.meters import Mean, is_additive
from purestep._values.pending import Pending
from purestep._values.placement import Grid, Placement, in_buckets
from purestep._values.ranks import Ranks, Shard
from purestep._values.rows import Gradient, times, times_each
from purestep._values.scalars import divisor, widen
from purestep._values.selection import zero_unless
from purestep._values.state import TrainState, frozen_names
from purestep._values.transform_state import BLOCK, EVALUATED, SCALES, is_transform_state
from purestep._values.tree import FrozenMap, Tree
from purestep.parallel._agreement import SameNames, compare_batches
from purestep.parallel._batch_norm import SharedBatchNorm
from purestep.parallel._collectives import (
    BUCKET_BYTES,
    as_bits,
    from_bits,
    start_summing,
    summed,
    summed_exactly,
    summed_rows,
)
from purestep.parallel._shards import scattered
from purestep.parallel._strategy import Share, Strategy
from purestep.parallel._tensor import check_borders

if TYPE_CHECKING:
    from purestep.parallel._data_parallel import DataParallel

_LEAST_BUCKET_BYTES = 2**20
_SMALL = 2**16  # elements of a model that is summed in one collective
_SMALL_BUFFER = 2**10  # elements of a buffer that travels with the counts


class OnMesh(Strategy):
    """One of several ranks. After `reduce` all hold the same verdict, so they agree unasked."""

    has_collectives = True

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
        # What is checked or said once. Each starts as true where it does not apply.
        self._has_seen_a_batch = grid.tensor.size == 1
        self._has_seen_a_loss = grid.tensor.size == 1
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

    def check_loss(self, loss: Tensor, params: Mapping[str, Tensor]) -> None:
        if self.placement is not None and (tracer().makes_graph or not self._has_seen_a_loss):
            if self.placement.styles:
                check_borders(self.placement, self._layout.modules, loss, params)
            self._has_seen_a_loss = True

    def home(self) -> torch.device | None:
        return self._parallel.home()

    def place(self, state: TrainState) -> TrainState:
        """Every rank starts from rank 0's weights and seed. It holds one full tensor at a time."""
        seed: Any = state.seed
        equal: set[str] = set()
        if self._hosts.size > 1:
            seed, equal = self._compared(state)
        specs = self.placement.specs if self.placement else {}
        frozen = set(frozen_names(state))

        def own(name: str, tensor: Tensor) -> Tensor:
            if not (name in equal or tensor.is_meta):
                if name in frozen or name in specs:  # the module's own memory; the rest are copies
                    tensor = tensor.clone()
                tensor = _from_the_first_rank(tensor)
            if name not in specs:
                return tensor
            shard = specs[name].shard(tensor, self._grid)
            if shard.itemsize < 4 and name in self._layout.trainable():
                return shard.float()  # a master weight
            return shard

        params = {name: own(name, tensor) for name, tensor in state.params.items()}
        buffers = {name: own(name, tensor) for name, tensor in state.buffers.items()}
        active = torch.ones((), dtype=torch.bool, device=state.device)
        ranks = Ranks(active, self._parallel.rank, self._parallel.size, self.placement)
        return state.replace(params=params, buffers=buffers, seed=seed, ranks=ranks)

    def _compared(self, state: TrainState) -> tuple[int, set[str]]:
        """Rank 0's seed, and the frozen weights that need not travel, as all ranks have them."""
        weights = state.params | state.buffers
        shapes = {(name, (*x.shape, x.dtype, x.is_meta)) for name, x in weights.items()}
        digests = {(name, checksums.digest(weights[name])) for name in frozen_names(state)}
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
            # In place, as it is fresh. So each full moment is freed once it is sharded.
            for name in part.slots:
                part.slots[name] = self._own_slot(name, part.slots[name], params)
        moments = structure.unflatten(p.slots if is_transform_state(p) else p for p in parts)
        left = tree.named_leaves(moments, lambda leaf: isinstance(leaf, Shard)).items()
        full = [name for name, leaf in left if isinstance(leaf, Tensor) and leaf.ndim]
        if full:
            checks.warn(
                f"Every rank keeps the whole of {tree.listing(full, 3)}. shard_optimizer splits "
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
        if self._parallel.sync_batch_norm:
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
        if scale is None:
            return loss, share
        return loss, share * scale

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
        # Calls that only accumulate have no collective, so then all calls' meters stay local.
        meters = {n: m for n, m in share.meters.items() if is_additive(m) and not self._accumulates}
        self._check_names(meters)
        meters = tree.map_tensors(widen, meters)  # as when they merge
        small, large = self._buffer_terms(buffers, self._once(pending.loss.weight))
        flags = {name: used for name, used in pending.used.items() if used.ndim == 0}
        loss, examples, meters = self._once((pending.loss, pending.examples, meters))
        counts = loss, examples, pending.spoiled, pending.lost_statistics
        statistics = pending.statistics if share.has_statistics else None

        exact, means, rows, (large, statistics) = self._all_reduced(
            share, (counts, flags, small, meters), (large, statistics)
        )
        (loss, examples, spoiled, lost), flags, small, meters = exact
        inverse = divisor(loss.weight).reciprocal()

        changed = {}
        for name, total in (small | large).items():
            old = buffers[name]
            if name in self._averaged:
                changed[name] = torch.where(loss.weight == 0, old, (total * inverse).to(old))
            else:
                changed[name] = from_bits(total, old)
        statistics = tree.map_tensors(lambda total: times(total, inverse), statistics)
        reduced = share._replace(
            pending=Pending(means, flags | rows, loss, spoiled, examples, statistics, lost),
            buffers=buffers | changed,
            buffers_if_skipped=None,
            uncounted=examples,
        )
        if self._accumulates:
            # Earlier calls have let the buffers drift apart, which even a skipped update must end.
            return reduced._replace(buffers_if_skipped=reduced.buffers)
        return reduced._replace(meters=zero_unless(share.meters | meters, ~spoiled))

    def _once(self, values: Tree) -> Tree:
        """Of what the ranks of a ``tensor`` group all have, what this one adds to a sum."""
        return zero_unless(values, self._grid.tensor.place == 0)

    def _all_reduced(self, share: Share, exact: Tree, rest: Tree) -> tuple[Any, ...]:
        """All ranks' ``exact``; the mean gradients; the used rows of sparse tables; ``rest``."""
        sums = share.pending.sums
        half = self._parallel.exchange
        world = self._grid.world
        rows = {name: used for name, used in share.pending.used.items() if used.ndim}
        # For a small model a collective costs by the call, not by the byte, so all goes in one.
        is_small = sum(map(Tensor.numel, tree.tensors((sums, rows, rest)))) <= _SMALL
        if is_small and half is None and self.placement is None:
            exact, sums, rows, rest = summed_exactly((exact, sums, rows, rest), world)
            (loss, *_), *_ = exact
            inverse = divisor(loss.weight).reciprocal()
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
        ranks = self._grid.tensor
        if self.placement is None or ranks.size == 1:
            return {}
        specs = self.placement.specs
        sliced = {name for name, spec in specs.items() if spec.tensor_axis is not None}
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
    dense = tensor.contiguous()
    # As bytes, since a back end knows only some dtypes.
    torch.distributed.broadcast(dense.as_strided([dense.numel()], [1]).view(torch.uint8), 0)
    return tensor.copy_(dense)
