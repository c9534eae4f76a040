"""Building a user's optimizer around copies, and running it for one update."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purestep import _torch
from purestep._module.lock import LOCK
from purestep._values.randomness import Seeded
from purestep._values.transform_state import EVALUATED
from purestep.optim._interop import slot_format
from purestep.optim._interop.inventory import Inventory, Path, Restoration, UnstorableError, owner
from purestep.optim._interop.slot_format import RATE, STARTED, Slots

Params = Mapping[str, Tensor]
SOME_RATE = 1e-3  # for a constructor, while a schedule is at 0


def has_modes(optimizer: object) -> bool:
    """Whether it trains other weights than it evaluates, as a schedule-free optimizer does."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class _Muted:
    """A stream that drops what the thread that made it writes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread:
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def quietly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For what prints a greeting, and is called once in a torch loop but on every update here."""
    with LOCK, contextlib.redirect_stdout(_Muted(sys.stdout)):  # type: ignore[type-var]
        return function(*args, **kwargs)


def seeded(seed: int, params: Params) -> contextlib.ExitStack:
    """A context in which the optimizer's draws follow from a seed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(LOCK)
        stack.enter_context(_torch.without_modes())  # a replay's would replace the draws
        stack.enter_context(Seeded(seed, next(iter(params.values())).device))
        return stack.pop_all()


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make one optimizer, and what its trials have shown of it.

    Attributes:
        first_rate: The lr for the constructor. The current one then goes into ``param_groups``, as
            a scheduler would put it. With None, the constructor gets the current one.
        outsiders: By id, the objects that every instance refers to, and so are not its memory.
        always: Paths to note even when they are as in a new optimizer.
        numbers: The keys of plain slots that are Python numbers.
        omits_unused: Whether it is built around only the parameters that have a gradient.
    """

    make: Callable[..., Any]
    options: Mapping[str, Any]
    first_rate: float | None
    outsiders: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    known: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    numbers: Mapping[str, type] = dataclasses.field(default_factory=dict)
    always: frozenset[Path] = frozenset()
    on_host: frozenset[Path] = frozenset()
    omits_unused: bool = False

    def build(self, params: Params, values: Mapping[str, float]) -> tuple[Any, dict[str, Tensor]]:
        """A new optimizer in training mode, and the copies of ``params`` that it moves."""
        copies: dict[str, Tensor] = {n: nn.Parameter(p.detach().clone()) for n, p in params.items()}
        first = {} if self.first_rate is None else {"lr": self.first_rate}
        optimizer = quietly(self.make, list(copies.values()), **self.options, **{**values, **first})
        if not hasattr(optimizer, "param_groups"):
            raise UnstorableError(f"it gives a {type(optimizer).__name__}, with no param_groups")
        if first and values["lr"] != self.first_rate:
            for group in optimizer.param_groups:
                group["lr"] = values["lr"] * (group.get("lr", first["lr"]) / first["lr"])
        if has_modes(optimizer):
            quietly(optimizer.train)
        return optimizer, copies

    def inventory(self, optimizer: object, copies: Params) -> Inventory:
        return Inventory(optimizer, copies, self.outsiders)

    @torch.no_grad()
    def update(
        self, params: Params, grads: Params, slots: Slots, values: Mapping[str, float]
    ) -> tuple[dict[str, Tensor], Slots]:
        """The updates of all parameters, and the next slots."""
        if self.omits_unused and len(grads) < len(params):
            used = {name: param for name, param in params.items() if name in grads}
            own: Slots = {name: slots[name] for name in used}
            updates: dict[str, Tensor] = {}
            if used:
                updates, own = self.update(used, grads, own, values)
            rest = {n: torch.zeros_like(p) for n, p in params.items() if n not in used}
            return updates | rest, slots | own

        is_first = not any(slot[STARTED] for slot in slots.values())
        # Only the first optimizer's draws count. Those of the others are overwritten.
        with contextlib.nullcontext() if is_first else seeded(0, params):
            optimizer, copies = self.build(params, values)
        new = self.inventory(optimizer, copies)
        notes = slot_format.read(slots, self.numbers)
        rates = [group.get("lr") for group in optimizer.param_groups]
        Restoration(new, notes, self.known, self.on_host).apply()
        if None in slots and "lr" in values:
            if values["lr"] != float(slots[None][RATE]):  # else it may have a rate of its own
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    group["lr"] = rate
            given = torch.full_like(slots[None][RATE], values["lr"])
            slots = slots | {None: slots[None] | {RATE: given}}

        step(optimizer, copies, grads)
        always = {path for path in self.always if owner(path) is None or owner(path) in params}
        always |= notes.entries.keys() & new.entries.keys()
        notes = self.inventory(optimizer, copies).changes_from(new, always)
        slots = slot_format.written(slots, notes, copy=has_modes(optimizer))
        updates = {name: copies[name] - param for name, param in params.items()}
        if has_modes(optimizer):
            _evaluate(optimizer, [copies[name] for name in slot_format.by_owner(notes) if name])
            slots |= {name: slots[name] | {EVALUATED: p.detach()} for name, p in copies.items()}
        return updates, slots


@torch.no_grad()
def step(optimizer: Any, copies: Params, grads: Params) -> None:
    for name, grad in grads.items():
        copies[name].grad = grad.detach().to(copies[name].dtype, copy=True)
    optimizer.step()


def _evaluate(optimizer: Any, started: list[Tensor]) -> None:
    """Some ``eval()`` methods fail on a parameter that has had no gradient yet."""
    known = set(started)
    for group in optimizer.param_groups:
        group["params"] = [param for param in group["params"] if param in known]
    quietly(optimizer.eval)
