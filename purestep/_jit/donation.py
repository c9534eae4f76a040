"""Taking over the memory of a call's first argument, where it is that argument's alone."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._values.state import DONATED, TrainState, mark_donated


class DonatedTensor(Tensor):
    """What a tensor becomes when its memory has been given to another."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(f"The state that held this tensor {DONATED}")

    def __repr__(self) -> str:  # type: ignore[override]
        return "tensor(donated)"


_RETIRED: dict[tuple[int, int], weakref.ref[Tensor]] = {}
"""By the ids of their memory and of themselves. They still hold that memory, but cannot read it.

It is pruned by hand, as Python would swallow a Ctrl-C that came during a reference's callback.
"""


def take_ownership(
    leaves: list[Any], positions: Iterable[int], spared: Iterable[Any]
) -> dict[int, Tensor]:
    """Put tensors that only the callee holds at some positions. Returns the ones to `retire`.

    A tensor is copied if it is one of ``spared``, or if anything else can read its memory.
    """
    uses = collections.Counter(map(id, [*leaves, *spared]))
    # Tensors that were donated earlier still hold their memory, but no longer count as its readers.
    for key in [key for key, tensor in list(_RETIRED.items()) if tensor() is None]:
        _RETIRED.pop(key, None)
    retired = collections.Counter(memory for memory, _ in list(_RETIRED))
    taken = {}
    for position in positions:
        leaf = leaves[position]
        memory = _torch.storage_id(leaf)
        is_alone = uses[id(leaf)] == 1 and _torch.holders_of_memory(leaf) - retired[memory] == 1
        if is_alone and type(leaf) is not nn.Parameter and not _torch.is_view(leaf):
            leaves[position] = leaf.detach()
            taken[memory] = leaf
        else:
            with torch.inference_mode(False):  # or later calls could not write to it
                leaves[position] = leaf.detach().clone()
    return taken


def retire(first: object, taken: Mapping[int, Tensor]) -> None:
    """Make any further use of a donated argument raise, through whatever reference.

    If it is interrupted, it can be run again.
    """
    for memory, tensor in taken.items():
        if type(tensor) is not DonatedTensor:
            _RETIRED[memory, id(tensor)] = weakref.ref(tensor)
            torch.autograd.graph.increment_version(tensor)  # autograd may have saved it
            tensor.__class__ = DonatedTensor
    if type(first) is TrainState:
        mark_donated(first)
