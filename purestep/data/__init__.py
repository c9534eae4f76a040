"""Batches of tensors in memory, and wrappers for any loader. All of them resume exactly."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from optree import PyTreeSpec
from torch import Tensor

from purestep._values import checks, tree
from purestep._values.randomness import derive_key
from purestep._values.tree import Tree
from purestep.data._from_state import from_state
from purestep.data._sources import has_own_state, live_source, require_batches
from purestep.parallel._data_parallel import DataParallel

__all__ = ["batches", "from_state", "keep_on_device", "map_batches", "prefetch", "require_keys"]


class _Order(NamedTuple):
    """All that decides which examples a batch has. It is saved, and must not change in an epoch."""

    examples: int
    batch_size: int
    shuffle: bool
    seed: int


def _share(parallel: DataParallel) -> tuple[int, int]:
    return getattr(parallel, "data_rank", parallel.rank), getattr(
        parallel, "data_size", parallel.size
    )


def _places_of_rows(whole: Tree, count: int) -> list[tuple[dict[str, Any], str]]:
    """The attributes that have an item for each example, as a tokenizer's encodings do."""
    if isinstance(whole, Mapping):
        namespace = getattr(whole, "__dict__", {})
    else:
        namespace = {}
    lists = (name for name, value in namespace.items() if type(value) is list)
    return [(namespace, name) for name in lists if len(namespace[name]) == count]


def _with_own_rows(batch: Tree, count: int, rows: Tensor) -> Tree:
    for namespace, name in _places_of_rows(batch, count):
        namespace[name] = [namespace[name][row] for row in rows.tolist()]
    return batch


class _Batches:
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
        self._rank, self._ranks = _share(parallel) if parallel else (0, 1)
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
            yield _with_own_rows(batch, count, order[rows]) if self._has_rows else batch
        self.set_epoch(epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "position": self._position, **self._order._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._order._asdict().items() if state["position"] else ():
            if state[name] != value:
                raise ValueError(
                    f"The run stopped in the middle of an epoch with {name}={state[name]}, and "
                    f"cannot go on with {value}. Finish the epoch as it began."
                )
        self._epoch = state["epoch"]
        self._position = self._resume_at = state["position"]


def batches(
    tensors: Tree,
    batch_size: int,
    *,
    shuffle: bool = True,
    seed: int = 0,
    drop_last: bool = False,
    parallel: DataParallel | None = None,
) -> _Batches:
    """Batches of a tree of tensors, in an order that depends only on ``seed`` and the epoch.

    It has ``len``, ``set_epoch``, ``state_dict`` and ``load_state_dict``, and resumes without
    replaying. Tensors on a GPU are indexed there. With ``parallel``, ``batch_size`` is that of all
    ranks together, and each gets its own examples of it: of a last batch, perhaps none. Give
    every rank the same arguments, the seed too.

    >>> list(ps.data.batches({"x": torch.arange(5)}, 3, shuffle=False))
    [{'x': tensor([0, 1, 2])}, {'x': tensor([3, 4])}]
    """
    (values, structure) = tree.flatten(tensors)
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
    return _Batches(values, structure, order, drop_last, parallel)


@dataclasses.dataclass(eq=False, repr=False)
class _Wrapper:
    """`fit` finds the loader behind ``source``, to set its epoch and to save its generator."""

    source: Any
    wrap: Callable[[Iterator[Tree]], Iterator[Tree]]

    def __post_init__(self) -> None:
        require_batches(self.source, "data")

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Tree]:
        return self.wrap(iter(self.source))


class _StatefulWrapper(_Wrapper):
    def state_dict(self) -> Any:
        return self.source.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.source.load_state_dict(state)


def map_batches(data: Iterable[Tree], function: Callable[[Tree], Tree]) -> Iterable[Tree]:
    """Each batch through a function on the host, in every epoch.

    >>> list(ps.data.map_batches([(1, 2)], lambda pair: {"input": pair[0], "target": pair[1]}))
    [{'input': 1, 'target': 2}]
    """
    if not callable(function):
        raise TypeError(f"map_batches takes the data and then a function, not {function!r:.60}.")
    wrapper = _StatefulWrapper if has_own_state(data) else _Wrapper
    return wrapper(data, lambda source: map(function, source))


def require_keys(
    data: Iterable[Tree], keys: Collection[str] = ("input", "target")
) -> Iterable[Tree]:
    """The same batches, after a check that each is a mapping with these keys.

    >>> list(ps.data.require_keys([{"input": 1}]))
    Traceback (most recent call last):
    KeyError: "A batch lacks 'target'; it has 'input'. Rename its keys with ps.data.map_batches."
    """
    keys = [keys] if isinstance(keys, str) else list(keys)

    def checked(batch: Tree) -> Tree:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A batch must be a mapping with {tree.listing(map(repr, keys))}, but is a "
                f"{type(batch).__name__}. Make it one with ps.data.map_batches."
            )
        missing = [repr(key) for key in keys if key not in batch]
        if missing:
            raise KeyError(
                f"A batch lacks {tree.listing(missing)}; it has {tree.listing(map(repr, batch))}. "
                "Rename its keys with ps.data.map_batches."
            )
        return batch

    return map_batches(data, checked)


def _device(device: torch.device | str) -> torch.device:
    return torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"


def prefetch(data: Iterable[Tree], device: torch.device | str, ahead: int = 2) -> Iterable[Tree]:
    """Batches on a device, copied ``ahead`` batches early; on CUDA, beside the running step.

    Give a DataLoader ``pin_memory=True``, or the copies wait. As the loader runs ahead of
    training, resuming replays the epoch and does not use the loader's own ``state_dict``.

    >>> [batch.device.type for batch in ps.data.prefetch([torch.ones(2)] * 2, "meta")]
    ['meta', 'meta']
    """
    place = _device(device)
    ahead = checks.whole_number("ahead", ahead)
    if live_source(data) is not None:
        raise TypeError("prefetch would make from_state's batches from an old state. Leave it out.")

    def early(source: Iterator[Tree]) -> Iterator[Tree]:
        stream = torch.cuda.Stream(place) if place.type == "cuda" else None

        def send(batch: Tree) -> tuple[Tree, Any]:
            if stream is None:
                return tree.to_device(batch, place), None
            if any(tensor.is_cuda for tensor in tree.tensors(batch)):
                stream.wait_stream(torch.cuda.current_stream(place))
            with torch.cuda.stream(stream):
                return tree.to_device(batch, place), stream.record_event()

        waiting = collections.deque(map(send, itertools.islice(source, ahead)))
        while waiting:
            waiting.extend(map(send, itertools.islice(source, 1)))
            batch, arrival = waiting.popleft()
            if arrival is not None:
                user = torch.cuda.current_stream(place)
                user.wait_event(arrival)
                for tensor in tree.tensors(batch):
                    if tensor.is_cuda:  # or its memory could be reused while the step reads it
                        tensor.record_stream(user)
            yield batch

    return _Wrapper(data, early)


def keep_on_device(data: Sequence[Tree], device: torch.device | str, first: int) -> list[Tree]:
    """A list of preloaded batches whose ``first`` ones stay on a device. `fit` moves the rest.

    >>> [batch.device.type for batch in ps.data.keep_on_device([torch.ones(2)] * 3, "meta", 2)]
    ['meta', 'meta', 'cpu']
    """
    if not isinstance(data, Sequence):
        raise TypeError(
            "keep_on_device takes a list of batches, as keeping a loader's would freeze its "
            "shuffling. If that is what you want, pass list(loader)."
        )
    place = _device(device)
    first = checks.whole_number("first", first, least=0)
    return [tree.to_device(batch, place) if at < first else batch for at, batch in enumerate(data)]
