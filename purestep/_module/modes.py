"""Which of a model's parts train in eval mode."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator

from torch import nn

from purestep import _torch
from purestep._module.layout import ModuleLayout
from purestep._module.lock import LOCK

_mode = operator.attrgetter("training")
Wishes = tuple[bool | None, ...]
"""A mode for each module, or None to leave it to the model's ``train()``."""


class Modes:
    """Follows the modes that the user gives a model's parts, while the model is in training mode.

    A whole model in eval mode was loaded so, or is being looked at. Its parts then say nothing
    about training, so their last wishes stand.
    """

    def __init__(self, layout: ModuleLayout) -> None:
        self._layout = layout
        self._modules = list(layout.modules.values())
        self._by_train = layout.own_train.effects(True).modes
        self._seen: list[bool] = []
        self._was_off: set[int] = set()
        self._wishes: Wishes = (None,) * len(self._modules)
        self.wishes()

    def wishes(self) -> Wishes:
        if list(map(_mode, self._modules)) != self._seen:
            with LOCK:  # the modes may be those of another thread's step
                seen = list(map(_mode, self._modules))
                if seen[0]:
                    self._follow(seen)
                self._seen = seen
        return self._wishes

    def _follow(self, modes: list[bool]) -> None:
        self._was_off.update(at for at, mode in enumerate(modes) if not mode)
        # A new layer is in training mode only because train() has not been called yet.
        insists = {at for at in self._was_off if not self._by_train[at]}
        self._wishes = tuple(
            None if mode and at not in insists else mode for at, mode in enumerate(modes)
        )

    def in_training(self) -> list[bool]:
        pairs = zip(self._by_train, self.wishes(), strict=True)
        return [usual if wish is None else wish for usual, wish in pairs]

    def forgotten(self, trainable: Collection[str]) -> Iterator[str]:
        """The parts that train, but seem to be in eval mode only because they were loaded so."""
        triples = zip(self._layout.modules, self._by_train, self.wishes(), strict=True)
        off = [name for name, usual, wish in triples if usual and wish is False]
        outermost = set(off) - {name for name in off if name.rpartition(".")[0] in off}
        for part in filter(outermost.__contains__, off):
            inside = [self._layout.modules[n] for n in off if f"{n}.".startswith(f"{part}.")]
            trains = any(name.startswith(f"{part}.") for name in trainable)
            # Who switches dropout or BatchNorm off on purpose leaves the other layers alone.
            wholesale = any(len(_torch.own_parameters(m)) and not _has_modes(m) for m in inside)
            if trains and wholesale and any(map(_has_modes, inside)):
                yield part


def _has_modes(module: nn.Module) -> bool:
    """Whether a layer has dropout of some kind, or running statistics."""
    rates = [
        value
        for key, value in vars(module).items()
        if "drop" in key or (key == "p" and "Drop" in type(module).__name__)
    ]
    drops = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return drops or bool(getattr(module, "track_running_stats", False))
