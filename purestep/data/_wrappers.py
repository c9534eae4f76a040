"""Wrappers for any loader."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from purestep._values import checks, tree
from purestep._values.tree import Tree
from purestep.data._sources import has_own_state, live_source, require_batches


@dataclasses.dataclass(eq=False, repr=False)
class Wrapper:
    """`fit` finds the loader behind ``source``, to set its epoch and to save its generator."""

    source: Any
    wrap: Callable[[Iterator[Tree]], Iterator[Tree]]

    def __post_init__(self) -> None:
        require_batches(self.source, "data")

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Tree]:
        return self.wrap(iter(self.source))


class _StatefulWrapper(Wrapper):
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
    wrapper = _StatefulWrapper if has_own_state(data) else Wrapper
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

    return Wrapper(data, early)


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
