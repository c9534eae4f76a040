"""Sparse gradients: differentiating with respect to the rows that an embedding looks up."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purestep._module.layout import ModuleLayout
from purestep._values import tree
from purestep._values.rows import Gradient, summed_rows

_SIGNATURES = {f: inspect.signature(f) for f in (F.embedding, F.embedding_bag)}


def sparse_tables(layout: ModuleLayout) -> frozenset[str]:
    """The names of the weights of embeddings built with ``sparse=True``."""
    return frozenset(
        place.name
        for place in layout.params
        if isinstance(place.module, nn.Embedding | nn.EmbeddingBag)
        and place.module.sparse
        and place.key == "weight"
    )


def without_sparse_gradient(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A call, with ``sparse=False`` if it is a lookup that `Lookups` has left alone.

    A step makes such a gradient dense in any case, and neither a graph nor vmap can hold it.
    """
    if func in _SIGNATURES:
        given = _SIGNATURES[func].bind(*args, **kwargs).arguments
        is_refused = given.get("scale_grad_by_freq") or given.get("mode") == "max"  # by torch
        if not is_refused:
            given["sparse"] = False
            return func(**given)
    return func(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Lookup:
    table: str
    index: Tensor
    rows: Tensor
    padding: int | None


class Lookups(TorchFunctionMode):
    """Cuts each sparse lookup from its table, so that autograd stops at the gathered rows."""

    def __init__(self, tables: Mapping[str, Tensor], anchor: Tensor | None) -> None:
        super().__init__()
        self._names = {id(table): name for name, table in tables.items()}
        self._anchor = anchor
        self.seen: list[Lookup] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _SIGNATURES or not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        given = _SIGNATURES[func].bind(*args, **(kwargs or {})).arguments
        name = self._names.get(id(given["weight"]))
        if name is None or not given.get("sparse"):
            return func(*args, **(kwargs or {}))
        if given.get("scale_grad_by_freq"):
            raise ValueError(f"{name}: torch has no scale_grad_by_freq for sparse=True. Drop one.")

        table = given["weight"]
        index = given["input"]
        padding = given.get("padding_idx")
        if padding is not None:
            padding = padding % table.shape[0]
        flat = index.flatten()
        rows = F.embedding(
            flat, table.detach(), None, given.get("max_norm"), given.get("norm_type", 2.0)
        )
        assert self._anchor is not None
        rows = rows + self._anchor  # requires_grad_() is not allowed under torch.func
        self.seen.append(Lookup(name, flat, rows, padding))
        if func is F.embedding:
            return rows.view(*index.shape, table.shape[1])
        return _bags(given, rows, None if padding is None else flat == padding)


def _bags(given: dict[str, Any], rows: Tensor, is_padding: Tensor | None) -> Tensor:
    """``embedding_bag`` of rows that are already gathered."""
    index = given["input"]
    mode = given.get("mode", "mean")
    if mode == "max":
        raise ValueError("torch has no sparse gradient for mode='max'. Use sparse=False.")
    position = torch.arange(rows.shape[0], device=rows.device)
    if index.ndim == 2:
        count = index.shape[0]
        bag = position // max(index.shape[1], 1)
    else:
        offsets = given["offsets"].long()
        count = offsets.shape[0] - bool(given.get("include_last_offset"))
        bag = torch.searchsorted(offsets[:count].contiguous(), position, right=True) - 1

    if is_padding is None:
        present = torch.ones_like(rows[:, :1])
    else:
        present = (~is_padding[:, None]).to(rows)
    weights = given.get("per_sample_weights")
    if weights is not None and mode != "sum":
        raise ValueError("embedding_bag takes per_sample_weights only with mode='sum'.")
    rows = rows * (present if weights is None else present * weights.reshape(-1, 1))
    sums = rows.new_zeros(count, rows.shape[1]).index_add(0, bag, rows)
    if mode == "sum":
        return sums
    return sums / present.new_zeros(count, 1).index_add(0, bag, present).clamp(min=1)


def with_row_gradients(
    grads: dict[str, Gradient],
    tables: Mapping[str, Tensor],
    lookups: Sequence[Lookup],
    row_grads: Sequence[Tensor | None],
) -> dict[str, Gradient]:
    """The gradients with each table's lookups added, in the order of ``tables``."""
    found: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for lookup, grad in zip(lookups, row_grads, strict=True):
        if grad is not None and lookup.index.shape[0]:
            if lookup.padding is not None:
                grad = torch.where((lookup.index == lookup.padding)[:, None], 0, grad)
            found.setdefault(lookup.table, []).append((lookup.index, grad))

    # Tables whose gradients have one shape are summed together.
    alike: dict[str, list[tuple[str, Tensor, Tensor]]] = {}
    for name, parts in found.items():
        index, values = (torch.cat(c) if len(c) > 1 else c[0] for c in zip(*parts, strict=True))
        values = values.to(tables[name].dtype)
        dense = grads.get(name)
        if isinstance(dense, Tensor):  # also used some other way, such as a tied output layer
            grads[name] = dense.index_add(0, index, values)
        else:
            alike.setdefault(tree.describe(values), []).append((name, index.long(), values))

    for names, indices, rows in (zip(*group, strict=True) for group in alike.values()):
        sizes = [tables[name].shape[0] for name in names]
        grads |= zip(
            names, summed_rows(torch.stack(indices), torch.stack(rows), sizes), strict=True
        )
    return {name: grads[name] for name in tables if name in grads}
