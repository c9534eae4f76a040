"""Endless data that the model being trained makes itself."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from purestep._module import packing
from purestep._module.generators import SeededBetweenSteps
from purestep._values import tree
from purestep._values.carried import Packed
from purestep._values.randomness import derive_key
from purestep._values.state import TrainState, first_seed
from purestep._values.tree import Tree

_NAME = "a batch of from_state"


class _NoModel:
    """A `packing.Model` for batches, so that one from a checkpoint keeps its class."""

    def name_of(self, value: object) -> None:
        return None

    def named(self, name: str) -> Any:
        raise KeyError(name)

    def defines(self, cls: type) -> bool:
        return True

    def tensor_in(self, value: object) -> tuple[Any, bool, bool] | None:
        if not isinstance(value, Tensor):
            return None
        return value.detach(), False, False


class _Waiting(tuple[Packed, ...]):
    """The loop copies a ``state_dict`` at every step, and nothing changes these."""

    def __deepcopy__(self, memo: object) -> _Waiting:
        return self


class FromState:
    """What `from_state` returns."""

    def __init__(self, function: Callable[[TrainState], list[Tree]]) -> None:
        self._function = function
        self.follow(None)

    def follow(self, live: Callable[[], TrainState] | None) -> None:
        """A run begins or ends. It must not get the batches that another one has left."""
        self._live = live
        self._waiting: collections.deque[Packed] = collections.deque()

    def __iter__(self) -> Iterator[Tree]:
        while True:
            if not self._waiting:
                self._waiting.extend(map(_packed, self._made()))
            yield packing.unpack(_NAME, self._waiting.popleft(), _NoModel(), lambda x, _: x)

    def _made(self) -> list[Tree]:
        if self._live is None:
            raise TypeError(
                "from_state's data is for fit to train on. Elsewhere, call its function with a "
                "state, and use the list that it returns."
            )
        state = self._live()
        rank = state.ranks.rank // state.ranks.tp_size if state.ranks else 0
        key = derive_key(first_seed(state), int(state.step), f"from_state@{rank}")
        with SeededBetweenSteps(key, state.device):
            batches = self._function(state)
        if type(batches) is not list:
            raise TypeError(
                "from_state's function must return a list of batches, but gave a "
                f"{type(batches).__name__}. For one batch, return [batch]."
            )
        if not batches:
            raise ValueError(
                "from_state's function gave no batch, and would give none again for the same "
                "state. Let it go on drawing until it has one."
            )
        return batches

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": _Waiting(self._waiting)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._waiting = collections.deque(saved["waiting"])


def _packed(batch: Tree) -> Packed:
    try:
        packed = packing.pack(_NAME, batch, _NoModel())
    except ValueError:
        raise ValueError(
            f"A batch of from_state has more than {packing.MOST_ITEMS:,} Python values, too many "
            "for a checkpoint. Keep numbers in tensors."
        ) from None
    if not packing.has_lost(packed.form):
        return packed
    for path, leaf in tree.named_leaves(batch).items():
        if packing.pack(_NAME, leaf, _NoModel()).form[0] == "lost":
            raise TypeError(
                f"A batch of from_state has a {type(leaf).__name__} at {path!r}, which a "
                "checkpoint cannot keep. Use tensors, numbers, strings and arrays of up to 1 MiB "
                "of numbers, in lists, dicts and plain objects."
            )
    return packed


def from_state(fn: Callable[[TrainState], list[Tree]]) -> FromState:
    """Endless data for `fit`: ``fn(state)`` gives the next list of batches from the live state.

    It is called when the list before has been used up. Its random numbers follow from the state's
    seed and step. A checkpoint keeps the rest of the list, so a run resumes exactly, and makes
    nothing again.

    >>> model = nn.Linear(2, 2)
    >>> init, step = ps.make_step(model, lambda m, x: m(x).square().mean(), optim.sgd(0.1))
    >>> act = ps.make_apply(model, lambda m, x: m(x) + torch.randn(4, 2))
    >>> rollouts = ps.data.from_state(lambda state: [act(state, torch.ones(4, 2))] * 2)
    >>> int(ps.fit(step, init(), rollouts, steps=6, loggers=[])[0].step)
    6
    """
    if not callable(fn):
        raise TypeError(f"from_state takes a function of the state, not {fn!r:.60}.")
    return FromState(fn)
