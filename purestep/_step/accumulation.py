"""Gradients that wait for the end of their window."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from purestep._values import tree
from purestep._values.meters import Mean, wide_float
from purestep._values.rows import Gradient, Rows, is_rows
from purestep.optim._scaling import times


@tree.node
class Pending:
    """Sums over the micro-batches of a window so far.

    Attributes:
        sums: Σ weight·gradient for each trained parameter.
        used: Whether any micro-batch used the parameter; for a sparse table, each row.
        loss: The sum of the losses, and of their weights.
        spoiled: Whether a micro-batch was not finite, which loses the whole window, just as it
            would lose the batch that the micro-batches were cut from.
    """

    sums: dict[str, Tensor]
    used: dict[str, Tensor]
    loss: Mean
    spoiled: Tensor

    @staticmethod
    def empty(params: Mapping[str, Tensor], tables: Collection[str]) -> Pending:
        device = next(iter(params.values())).device

        def unused(name: str, param: Tensor) -> Tensor:
            shape = param.shape[:1] if name in tables else ()
            return torch.zeros(shape, dtype=torch.bool, device=device)

        return Pending(
            {name: torch.zeros_like(param) for name, param in params.items()},
            {name: unused(name, param) for name, param in params.items()},
            Mean(*(torch.zeros((), dtype=wide_float(device), device=device) for _ in range(2))),
            torch.zeros((), dtype=torch.bool, device=device),
        )

    def emptied(self) -> Pending:
        return tree.map_tensors(torch.zeros_like, self)

    def adding(
        self, grads: Mapping[str, Gradient], loss: Mean, taken: Tensor, bad: Tensor
    ) -> Pending:
        """These sums with a micro-batch, if it is ``taken``."""
        sums, used = dict(self.sums), dict(self.used)
        for name, grad in grads.items():
            weighted = times(grad, loss.weight)
            if isinstance(weighted, Rows):
                at = (weighted.index,)
                values = sums[name][at] + torch.where(taken, weighted.values, 0)
                sums[name] = sums[name].index_put(at, values)
                used[name] = used[name].index_put(at, used[name][at] | taken)
            else:
                sums[name] = sums[name] + torch.where(taken, weighted, 0)
                used[name] = used[name] | taken
        kept = tree.map_tensors(lambda total: torch.where(taken, total, 0), loss)
        return Pending(sums, used, self.loss.merge(kept), self.spoiled | bad)

    def mean(self, latest: Mapping[str, Gradient]) -> tuple[dict[str, Gradient], dict[str, Tensor]]:
        """The window's gradient, and which parameters were used, where only the device knows.

        ``latest`` is the last micro-batch's gradient, which shows the tables that are not sparse.
        """
        inverse = torch.where(self.loss.weight == 0, 1, self.loss.weight).reciprocal()
        grads: dict[str, Gradient] = {}
        used = {}
        for name, total in self.sums.items():
            flags = self.used[name]
            sparse = flags.ndim and (name not in latest or is_rows(latest[name]))
            grads[name] = times(Rows.masking(total, flags) if sparse else total, inverse)
            used[name] = flags.any() if flags.ndim else flags
        return grads, used
