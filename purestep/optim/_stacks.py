"""Matrix algebra on all parameters of one shape at once."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from purestep._values import tree
from purestep.optim._formula import Slot

# Elements in a stack. On a CPU stacking saves only calls, and costs time once it leaves the cache.
_MOST_ON_A_CPU = 2**18
_MOST_ELSEWHERE = 2**25


def map_stacked(function: Callable[[Slot], Slot], slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """The function of each slot. It gets many that are alike, stacked on a new first axis.

    The results are views of a stack, so copy one that goes into a state.
    """
    results: dict[str, Slot] = {}
    for names in _stacks(slots):
        stack = {key: _stacked([slots[name][key] for name in names]) for key in slots[names[0]]}
        parts = {key: value.unbind() for key, value in function(stack).items()}
        for at, name in enumerate(names):
            results[name] = {key: values[at] for key, values in parts.items()}
    return {name: results[name] for name in slots}


def _stacks(slots: Mapping[str, Slot]) -> Iterator[list[str]]:
    alike = collections.defaultdict(list)
    for name in sorted(slots):  # a stack's size can change the rounding, so no other order counts
        metadata = ((key, x.shape, x.dtype, x.device) for key, x in slots[name].items())
        alike[frozenset(metadata)].append(name)
    for names in alike.values():
        tensors = list(slots[names[0]].values())
        most = _MOST_ON_A_CPU if tensors[0].is_cpu else _MOST_ELSEWHERE
        size = max(1, most // max(1, sum(x.numel() for x in tensors)))
        yield from (names[start : start + size] for start in range(0, len(names), size))


def _stacked(tensors: list[Tensor]) -> Tensor:
    if len(tensors) > 1:
        return torch.stack(tensors)
    return tensors[0].unsqueeze(0)


def refuse(title: str, names: list[str], problem: str, repair: str = "") -> None:
    """Raises if there are any names. They are of parameters that an optimizer cannot take."""
    if names:
        repair = repair or "Give those to another optimizer, with optim.partition."
        raise ValueError(f"{title} takes no {problem}, but got {tree.listing(names)}. {repair}")
