"""Gradients that wait for an update."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep._values import bundles, tree
from purestep._values.meters import Mean
from purestep._values.rows import Gradient, Rows, is_rows, times
from purestep._values.scalars import divisor, wide_float
from purestep._values.selection import Flag, all_finite, surely, zero_unless
from purestep._values.tree import Tree


class Weighted(NamedTuple):
    """A mean gradient, the weight of its examples, and whether it goes into the sums."""

    grads: Mapping[str, Gradient]
    weight: Tensor
    is_added: Flag


@tree.node
class Pending:
    """Sums over the micro-batches of an accumulation so far.

    Attributes:
        sums: Σ weight·gradient for each trained parameter.
        used: Whether any micro-batch used the parameter; for a sparse table, each row.
        loss: The sum of the losses, and of their weights.
        spoiled: Whether a micro-batch was not finite, which loses them all, just as it
            would lose the batch that the micro-batches were split from.
        examples: The number of examples.
        statistics: Σ weight·statistic, for a gradient maker.
        lost_statistics: Whether those overflowed.
        by_examples: Whether the sums come from a checkpoint of format 3 or older, which weighed
            each scalar loss by its batch's size. The accumulation then ends in that unit.
    """

    sums: dict[str, Tensor]
    used: dict[str, Tensor]
    loss: Mean
    spoiled: Tensor
    examples: Tensor
    statistics: Tree
    lost_statistics: Tensor
    by_examples: bool = tree.note(default=False)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if "by_examples" not in fields and "examples" in fields:  # a pickle of format 3 or older
            vars(self)["by_examples"] = bool(fields["examples"].any())

    @staticmethod
    def empty(params: Mapping[str, Tensor], tables: Collection[str], statistics: Tree) -> Pending:
        device = next(iter(params.values())).device

        def zeros(dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        wide = wide_float(device)
        return Pending(
            sums=bundles.zeros_like(dict(params)),
            used={
                name: zeros(torch.bool, param.shape[:1] if name in tables else ())
                for name, param in params.items()
            },
            loss=Mean(zeros(wide), zeros(wide)),
            spoiled=zeros(torch.bool),
            examples=zeros(torch.int64),
            statistics=statistics,
            lost_statistics=zeros(torch.bool),
        )

    def emptied(self, gathers: bool) -> Pending:
        """With ``gathers`` false, the statistics are zeros already."""
        if gathers:
            return dataclasses.replace(bundles.zeros_like(self), by_examples=False)
        rest = dataclasses.replace(self, statistics=None).emptied(True)
        return dataclasses.replace(rest, statistics=self.statistics)

    def adding(
        self,
        gradient: Weighted,
        statistics: Tree,
        loss: Mean,
        examples: Tensor | int,
        taken: Flag,
        bad: Flag,
    ) -> Pending:
        """These sums with a micro-batch, if it is ``taken``. Its gradient has its own say."""

        def add(total: Tensor, value: Tensor, weight: Tensor, flag: Flag = taken) -> Tensor:
            return total + zero_unless(times(value, weight), flag)

        grads, weight, is_added = gradient
        add_grad = functools.partial(add, flag=is_added)
        dense = {n: (self.sums[n], grad) for n, grad in grads.items() if not is_rows(grad)}
        sums = self.sums | bundles.map_rows(add_grad, dense, weight)
        flags = {name: (self.used[name],) for name in dense}
        used = self.used | bundles.map_rows(operator.or_, flags, is_added)
        for name, grad in grads.items():
            if isinstance(grad, Rows):
                at = (grad.index,)
                sums[name] = sums[name].index_put(at, add_grad(sums[name][at], grad.values, weight))
                used[name] = used[name].index_put(at, used[name][at] | is_added)

        totals = self.statistics
        lost = self.lost_statistics
        if statistics is not None:
            if totals is None:
                raise TypeError("A gradient maker that gives statistics needs zero_statistics().")
            totals = tree.map_tensors(
                functools.partial(add, weight=loss.weight), totals, statistics
            )
            lost = lost | ~all_finite(totals)
            totals = tree.map_tensors(lambda total: total.masked_fill(lost, 0), totals)

        loss = self.loss.merge(zero_unless(loss, taken))
        spoiled = self.spoiled | bad
        examples = self.examples + examples
        return Pending(sums, used, loss, spoiled, examples, totals, lost, self.by_examples)

    def averaged(self, gathers: bool) -> Pending:
        """The sums as means."""
        inverse = divisor(self.loss.weight).reciprocal()
        statistics = self.statistics if gathers else None
        sums, statistics = bundles.map_tensors(times, (self.sums, statistics), inverse)
        return dataclasses.replace(self, sums=sums, statistics=statistics)

    def gradients(
        self, latest: Mapping[str, Gradient]
    ) -> tuple[dict[str, Gradient], dict[str, Tensor]]:
        """The sums that may have been used, sparse tables as rows; and the flags in doubt.

        ``latest`` is the last micro-batch's gradient, which shows the tables that are not sparse.
        """
        grads: dict[str, Gradient] = {}
        in_doubt = {}
        for name, total in self.sums.items():
            flags = self.used[name]
            is_used = flags.any() if flags.ndim else flags
            if surely(is_used, False):
                continue
            grads[name] = total
            if flags.ndim and (name not in latest or is_rows(latest[name])):
                grads[name] = Rows.masking(total, flags)
            if not surely(is_used):
                in_doubt[name] = is_used
        return grads, in_doubt

    def statistics_or_nan(self) -> Tree:
        lost = self.lost_statistics
        return tree.map_tensors(lambda total: total.masked_fill(lost, torch.nan), self.statistics)
