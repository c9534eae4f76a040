"""Trained parameters that no gradient reaches: naming them, and holding them still."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from purestep import _torch
from purestep._module.functional_call import PureModule
from purestep._module.lock import LOCK
from purestep._tracing.context import tracer
from purestep._values import tree
from purestep._values.selection import select_each
from purestep._values.transform_state import is_transform_state
from purestep._values.tree import Tree

PATIENCE = 100
"""The steps after which a parameter counts as left out."""
PATIENCE_WITH_CONTEXT = 10_000
"""The same for a loss that can read the step, and so may bring a part in late."""
_MARGIN = 10  # if one parameter took n steps to be reached, the rest get ten times as many
_NOTHING = contextlib.nullcontext()
_ALL: weakref.WeakSet[UnusedParameters] = weakref.WeakSet()


class UnusedParameters:
    """Which of one loss's parameters still wait for their first gradient from any loss.

    It only warns, so it is no part of the state. Once none waits, it costs nothing. With no
    ``patience``, it names only those that a checkpoint has cut off.

    Attributes:
        phases: Those of the step's phases, which all get their chance at a parameter.
    """

    def __init__(self, module: PureModule, trained: Collection[str], patience: int | None) -> None:
        self._module = module
        self._waiting = dict.fromkeys(trained)
        self._patience = patience
        self._passes = 0
        self._is_severed = False
        self.phases: Sequence[UnusedParameters] = ()
        with LOCK:
            _ALL.add(self)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """The context of a pass."""
        return self._watching() if self._waiting else _NOTHING

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        def note() -> None:
            self._is_severed = True

        self._is_severed = False
        with _torch.noting_severed_checkpoints(note):
            yield

    def note(self, reached: Collection[str], step: Tensor, frozen: Collection[str] = ()) -> None:
        """Takes the names that have a gradient after a pass, and those that are to have none."""
        if not self._waiting:
            return
        self._settle(list(frozen))
        new = [name for name in self._waiting if name in reached]
        if new:
            self._settle(new)
            self._patience = self._patience and max(self._patience, _MARGIN * self._passes)
        if self._waiting and self._is_severed:
            self._name(
                list(self._waiting),
                "A checkpoint with use_reentrant=True passes no gradient to the parameters inside "
                "it when none of its inputs requires one, as after frozen embeddings. Pass "
                "use_reentrant=False, or call requires_grad_() on its input.",
            )
        step = _torch.unwrap_func_tensor(step)
        if self._waiting and self._patience and not step.ndim:
            tracer().on_each_call(self._count, step)

    def _count(self, step: int) -> None:
        self._passes = min(self._passes, step) + 1  # many short runs are not one long one
        if not self._waiting or self._is_patient():
            return
        with LOCK:
            hopeful = [phase._waiting for phase in self.phases if phase._is_patient()]
            names = [n for n in self._waiting if not any(n in some for some in hopeful)]
            if names:
                self._name(
                    names,
                    f"That is after {self._passes} steps. Look for .detach(), .data or "
                    "no_grad on their way to the loss, or freeze them with requires_grad_(False). "
                    "If they are meant to start later, nothing is wrong.",
                )

    def _is_patient(self) -> bool:
        return self._patience is None or self._passes < self._patience

    def _name(self, names: list[str], advice: str) -> None:
        self._settle(names)
        self._module.warn_once(
            f"No gradient has reached {tree.listing(names)}, so those are not trained. {advice}"
        )

    def _settle(self, names: list[str]) -> None:
        """For every loss of this model, as two steps may take turns with one state."""
        for other in {self, *_ALL}:
            if other._module.layout.model is self._module.layout.model:
                for name in names:
                    other._waiting.pop(name, None)


def keep_unused(used: Mapping[str, Tensor], new: Tree, old: Tree) -> Tree:
    """Undo the update of all that is filed under the name of a parameter that went unused."""
    return select_each(_conditions(used, new), new, old)


def _conditions(used: Mapping[str, Tensor], values: Tree) -> list[Tensor | None]:
    """For each leaf, whether its parameter was used; None if it belongs to no parameter."""
    parts, structure = tree.flatten(values, is_transform_state)
    conditions: list[Tensor | None] = []
    for part, path in zip(parts, structure.paths(), strict=True):
        if is_transform_state(part) and not used.keys().isdisjoint(part.slots):
            conditions += [None] * len(tree.leaves(part.hyper)) + _conditions(used, part.slots)
            if part.counts is not None:
                conditions.append(_in_order_of_counts(used, sorted(part.slots), part.counts))
        else:
            flag = next((used[key] for key in reversed(path) if key in used), None)
            conditions += [flag] * (len(tree.leaves(part)) if is_transform_state(part) else 1)
    return conditions


def _in_order_of_counts(used: Mapping[str, Tensor], names: list[str], counts: Tensor) -> Tensor:
    return torch.stack(
        [used[name] if name in used else counts.new_ones((), dtype=torch.bool) for name in names]
    )
