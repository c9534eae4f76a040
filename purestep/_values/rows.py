"""The gradient of an embedding table, with shapes that do not depend on the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep._values import bundles, tree


@tree.node
class Rows:
    """Some rows of a table that is zero elsewhere: the gradient of a ``sparse=True`` embedding.

    A row may be listed many times. Each listing holds the row's whole value, so all write the
    same thing, and ``counted`` is true for exactly one of them.

    >>> rows = optim.Rows.summing(torch.tensor([2, 0, 2]), torch.ones(3, 1), size=4)
    >>> rows.to_dense().flatten()
    tensor([1., 0., 2., 0.])
    """

    index: Tensor
    values: Tensor
    counted: Tensor
    size: int = tree.static()

    @staticmethod
    def summing(index: Tensor, values: Tensor, size: int) -> Rows:
        """The table with ``values[i]`` added to row ``index[i]``."""
        return summed_rows(index[None], values[None], [size])[0]

    @staticmethod
    def masking(table: Tensor, touched: Tensor) -> Rows:
        """The rows of a dense table where ``touched`` is true."""
        position = torch.arange(table.shape[0], device=table.device)
        index = torch.where(touched, position, touched.int().argmax())
        return Rows(index, table[index], touched, table.shape[0])

    def with_values(self, values: Tensor) -> Rows:
        """The same rows, holding other values."""
        return Rows(self.index, values, self.counted, self.size)

    def distinct_values(self) -> Tensor:
        """``values``, with zeros in the repeated listings."""
        return torch.where(self.counted.unsqueeze(-1), self.values, 0)

    def to_dense(self) -> Tensor:
        """The whole table."""
        table = self.values.new_zeros(self.size, self.values.shape[-1])
        return table.index_put((self.index,), self.values)

    def __mul__(self, factor: Tensor | float) -> Rows:
        return self.with_values(self.values * factor)


def summed_rows(index: Tensor, values: Tensor, sizes: Sequence[int]) -> list[Rows]:
    """`Rows.summing` for several tables at once, as one sort is much quicker than many."""
    # Sorting puts the listings of a row side by side. Each such group is summed, and its first
    # counts.
    index, order = index.long().sort(stable=True)
    tables, count = index.shape
    first = (index != index.roll(1, 1)) | (torch.arange(count, device=index.device) == 0)
    group = first.flatten().cumsum(0) - 1
    ordered = values[torch.arange(tables, device=index.device)[:, None], order].flatten(0, 1)
    sums = torch.zeros_like(ordered).index_add(0, group, ordered)[group].view(values.shape)
    return [Rows(index[at], sums[at], first[at], size) for at, size in enumerate(sizes)]


Gradient = Tensor | Rows
G = TypeVar("G", bound=Gradient)


def is_rows(value: object) -> bool:
    return type(value) is Rows


def times(grad: G, factor: Any) -> G:
    """A gradient times a scalar, in the gradient's own dtype."""
    scaled: Any = grad * factor
    if isinstance(grad, Tensor) and grad.ndim == 0:
        return scaled.to(grad.dtype)
    return scaled


def times_each(grads: Mapping[str, G], factor: Any) -> dict[str, G]:
    """`times` for each gradient, in few launches."""
    if type(factor) is float and all(map(_is_float32_on_host, grads.values())):
        # The operator would convert a number again for each tensor.
        factor = torch.scalar_tensor(factor, dtype=torch.float32, device="cpu")
    return bundles.map_rows(times, {name: (grad,) for name, grad in grads.items()}, factor)


def _is_float32_on_host(grad: Gradient) -> bool:
    return type(grad) is Tensor and grad.dtype is torch.float32 and grad.is_cpu
