"""Batches of tensors that are in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from optree import PyTreeSpec
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.randomness import derive_key
from purestep._values.tree import Tree
from purestep.parallel._data_parallel import DataParallel


class _Order(NamedTuple):
    """All that decides which examples a batch has. It is saved, and must not change in an epoch."""

    examples: int
    batch_size: int
    shuffle: bool
    seed: int


def _share(parallel: DataParallel) -> tuple[int, int]:
    """Which share of the data is this process's, and of how many."""
    rank = getattr(parallel, "data_rank", parallel.rank)
    size = getattr(parallel, "data_size", parallel.size)
    return rank, size


def _places_of_rows(data: Tree, count: int) -> list[tuple[dict[str, Any], str]]:
    """The attributes that have an item for each example, as a tokenizer's encodings do."""
    if isinstance(data, Mapping):
        namespace = getattr(data, "__dict__", {})
    else:
        namespace = {}
    lists = (name for name, value in namespace.items() if type(value) is list)
    return [(namespace, name) for name in lists if len(namespace[name]) == count]


def _with_own_rows(batch: Tree, count: int, rows: Tensor) -> Tree:
    for namespace, name in _places_of_rows(batch, count):
        namespace[name] = [namespace[name][row] for row in rows.tolist()]
    return batch


class Batches:
    def __init__(
        self,
        tensors: list[Tensor],
        structure: PyTreeSpec,
        order: _Order,
        drop_last: bool,
        parallel: DataParallel | None,
    ) -> None:
        self._tensors = tensors
        self._structure = structure
        self._order = order
        self._drop_last = drop_last
        self._has_rows = bool(_places_of_rows(structure.unflatten(tensors), order.examples))
        self._rank = 0
        self._ranks = 1
        if parallel:
            self._rank, self._ranks = _share(parallel)
        self.set_epoch(0)

    def __len__(self) -> int:
        whole, rest = divmod(self._order.examples, self._order.batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of an epoch. Without it, each finished pass moves to the next."""
        self._epoch = epoch
        self._position = 0
        self._resume_at = 0

    def __iter__(self) -> Iterator[Tree]:
        start = self._resume_at
        self._resume_at = 0
        self._position = start
        return self._pass(self._epoch, start)

    def _pass(self, epoch: int, start: int) -> Iterator[Tree]:
        count, size, shuffle, seed = self._order
        order = torch.arange(count, device="cpu")
        if shuffle:
            generator = torch.Generator().manual_seed(derive_key(seed, epoch, "batches"))
            order = torch.randperm(count, generator=generator, device="cpu")
        orders = {device: order.to(device) for device in {t.device for t in self._tensors}}
        for position in range(start, len(self)):
            rows = slice(position * size + self._rank, (position + 1) * size, self._ranks)
            index = {device: own[rows] for device, own in orders.items()}
            self._epoch = epoch
            self._position = position + 1
            taken = [tensor.index_select(0, index[tensor.device]) for tensor in self._tensors]
            batch = self._structure.unflatten(taken)
            if self._has_rows:
                batch = _with_own_rows(batch, count, order[rows])
            yield batch
        self.set_epoch(epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "position": self._position, **self._order._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._order._asdict().items():
            if state["position"] and state[name] != value:
                raise ValueError(
                    f"The run stopped in the middle of an epoch with {name}={state[name]}, and "
                    f"cannot go on with {value}. Finish the epoch as it began."
                )
        self._epoch = state["epoch"]
        self._position = state["position"]
        self._resume_at = state["position"]


def batches(
    tensors: Tree,
    batch_size: int,
    *,
    shuffle: bool = True,
    seed: int = 0,
    drop_last: bool = False,
    parallel: DataParallel | None = None,
) -> Batches:
    """Batches of a tree of tensors, in an order that depends only on ``seed`` and the epoch.

    It has ``len``, ``set_epoch``, ``state_dict`` and ``load_state_dict``, and resumes without
    replaying. Tensors on a GPU are indexed there. With ``parallel``, ``batch_size`` is that of all
    ranks together, and each gets its own examples of it: of a last batch, perhaps none. Give
    every rank the same arguments, the seed too.

    >>> list(ps.data.batches({"x": torch.arange(5)}, 3, shuffle=False))
    [{'x': tensor([0, 1, 2])}, {'x': tensor([3, 4])}]
    """
    values, structure = tree.flatten(tensors)
    cpu = torch.device("cpu")
    values = [v if isinstance(v, Tensor) else tree.to_device(v, cpu) for v in values]
    if not values or not all(isinstance(value, Tensor) and value.ndim for value in values):
        raise TypeError(
            "batches takes tensors or arrays with examples on their first axis, alone or in a "
            "tuple or dict. For a Dataset, use a DataLoader."
        )
    if len(set(map(len, values))) > 1:
        named = zip(tree.path_names(structure), values, strict=True)
        lengths = tree.listing(f"{name} has {len(value)}" for name, value in named)
        raise ValueError(f"The tensors must have equally many examples: {lengths}.")
    size = checks.whole_number("batch_size", batch_size)
    order = _Order(len(values[0]), size, shuffle, checks.whole_number("seed", seed, least=0))
    return Batches(values, structure, order, drop_last, parallel)
