"""Trial updates, which show what room an optimizer's state needs, and that it misses nothing.

They run on made-up weights, so that the state's shape is the same for every ``init``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep._values.scalars import as_scalar, wide_float
from purestep._values.transform_state import EVALUATED
from purestep.optim._interop.inventory import (
    NUMBERS,
    STATE,
    Entry,
    Inventory,
    Notes,
    Path,
    Restoration,
    UnstorableError,
    is_direct,
    label,
    owner,
    spelled,
)
from purestep.optim._interop.recipe import Params, Recipe, has_modes, seeded, step
from purestep.optim._interop.slot_format import NOTES, RATE, STARTED, Slots, cell_name, written

_QUIET_UPDATES = 3  # with nothing new in so many, a state counts as complete
_MOST_UPDATES = 32
_NAMES_A_STEP = re.compile("step|start|warm|freq|interval|period|gap|every|iter")
_MadeUp = Callable[[Tensor], Tensor]


class Findings(NamedTuple):
    """The recipe, completed; the slots, without memory; where the first lr is kept; the class."""

    recipe: Recipe
    slots: Slots
    keeps_rate: str | None
    root: Entry

    def blank(self, params: Params) -> Slots:
        """The first slots."""
        device = next(iter(params.values())).device

        def first(name: str | None, key: str, cell: Tensor) -> Tensor:
            if name is None:
                return torch.zeros_like(cell, device=device)
            if key == EVALUATED:
                return params[name].detach().clone()
            return torch.zeros_like(cell, device=params[name].device)

        slots: Slots = {
            name: {key: first(name, key, cell) for key, cell in slot.items()}
            for name, slot in self.slots.items()
        }
        if None in slots:  # the class is noted from the start, for whoever imports into this state
            named = written({None: slots[None]}, Notes({(): self.root}, {}), copy=False)
            slots[None] |= {NOTES: named[None][NOTES]}
        return slots


def _noise(param: Tensor) -> Tensor:
    return torch.randn_like(param) * 0.1


def _steady(param: Tensor) -> Tensor:
    """Some optimizers change course once the gradient settles, or choose the smallest weights."""
    return torch.full_like(param, 1e-4)


def _made_up(fill: _MadeUp, params: Params) -> dict[str, Tensor]:
    return {name: fill(param.detach()) for name, param in params.items()}


def examine(recipe: Recipe, params: Params, values: Mapping[str, float]) -> Findings:
    """Runs the trials. Raises `UnstorableError` if a state cannot hold the optimizer."""
    survey = _Survey(_constructor_examined(recipe, params, values), params, values)
    count, expected = survey.run(_noise)
    with contextlib.suppress(torch.linalg.LinAlgError):  # such gradients have rank one
        survey.run(_steady)
    slots = survey.slots()
    is_plain_class = isinstance(recipe.make, type) and None not in slots
    recipe, keeps_rate = _rate_examined(
        survey.completed(), params, values, is_plain_class=is_plain_class
    )
    recipe = dataclasses.replace(recipe, omits_unused=is_plain_class)
    findings = Findings(recipe, slots, keeps_rate, survey.root)
    if _is_torchs(recipe):
        return findings

    # Through the slots, the same updates must reach the weights that its own loop reached.
    slots = findings.blank(params)
    weights: Params = {}
    for at in range(count):
        with seeded(at, params):
            grads = _made_up(_noise, params)
            weights = weights or _made_up(_noise, params)
            updates, slots = findings.recipe.update(weights, grads, slots, values)
        weights = {name: weights[name] + update for name, update in updates.items()}
    if not _agree(weights, expected):
        raise UnstorableError(
            "it remembers something that is not among its attributes, such as a global variable, a "
            "closure's or a view of a tensor"
        )
    return findings


def _is_torchs(recipe: Recipe) -> bool:
    """Those hide nothing."""
    return label(recipe.make).startswith("torch.optim.")


def _agree(ours: Params, theirs: Params) -> bool:
    def close(one: Tensor, other: Tensor) -> bool:
        # A GPU's sums may round differently from one run to the next.
        slack = max(4 * torch.finfo(one.dtype).eps, 0 if one.is_cpu else 1e-4)
        return torch.allclose(one, other, rtol=slack, atol=slack / 10, equal_nan=True)

    return all(close(ours[name], weight) for name, weight in theirs.items())


def _new(
    recipe: Recipe, params: Params, values: Mapping[str, float], fill: _MadeUp, seed: int = 0
) -> Inventory:
    with seeded(seed, params):
        return recipe.inventory(*recipe.build(_made_up(fill, params), values))


def _differences(one: Inventory, other: Inventory) -> list[Path]:
    return [
        path
        for path in one.entries | other.entries
        if one.entries.get(path) != other.entries.get(path)
        or (path in one.tensors and not torch.equal(one.tensors[path], other.tensors[path]))
    ]


def _constructor_examined(recipe: Recipe, params: Params, values: Mapping[str, float]) -> Recipe:
    """Finds what two new optimizers share, and what depends on their weights or on chance."""
    with seeded(0, params):
        pair = [recipe.build(params, values)[0] for _ in range(2)]
    recipe = dataclasses.replace(recipe, outsiders=dict(_shared(pair[0], pair[1], set())))
    del pair
    varying = _differences(
        _new(recipe, params, values, _noise), _new(recipe, params, values, _steady, 1)
    )
    return dataclasses.replace(recipe, always=frozenset(varying))


def _shared(one: Any, other: Any, seen: set[int]) -> Iterable[tuple[int, Any]]:
    if type(one) is not type(other) or id(one) in seen:
        return
    seen.add(id(one))
    if one is other and not isinstance(one, tuple):
        yield id(one), one
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=False):
            yield from _shared(*pair, seen)
    elif isinstance(one, dict):
        for pair in zip(one.values(), other.values(), strict=False):
            yield from _shared(*pair, seen)
    elif hasattr(one, "__dict__"):
        yield from _shared(vars(one), vars(other), seen)


def _rate_examined(
    recipe: Recipe, params: Params, values: Mapping[str, float], *, is_plain_class: bool
) -> tuple[Recipe, str | None]:
    """Finds whether a later lr must go to the constructor. Names a copy of it that is in doubt."""
    rate = recipe.first_rate
    if rate is None or _is_torchs(recipe):
        return recipe, None
    halved = dataclasses.replace(recipe, first_rate=rate / 2)

    def end(built: Recipe, lr: float) -> Params:
        with seeded(0, params):
            optimizer, copies = built.build(_made_up(_noise, params), {**values, "lr": lr})
            for _ in range(_QUIET_UPDATES):
                step(optimizer, copies, _made_up(_noise, params))
        return copies

    def differs(one: Params, other: Params) -> bool:
        return not all(torch.allclose(one[n], other[n], 0, 0, equal_nan=True) for n in params)

    traces = _differences(*(_new(one, params, values, _noise) for one in (recipe, halved)))
    traces = [path for path in traces if "'defaults'" not in path]
    in_groups = [path for path in traces if "'param_groups'" in path and path[-1] == "'lr'"]
    if traces and in_groups == traces and not is_plain_class:  # they keep their ratios
        return recipe, None
    usual = end(recipe, rate)
    if not traces and not differs(usual, end(halved, rate)):
        return recipe, None
    if traces and recipe.always.issuperset(traces):  # the state would overwrite a new one
        return recipe, spelled(traces[0])
    current = dataclasses.replace(recipe, first_rate=None)
    if not differs(usual, end(recipe, rate / 2)):
        return current, None
    kept = next((spelled(path) for path in traces), "its defaults or a closure")
    # Nothing tells a rate to follow from one to measure against, so the user is told the choice.
    if is_plain_class:
        return current, kept
    return recipe, kept


class _Survey:
    """All that an optimizer has held in some runs of its own loop."""

    def __init__(self, recipe: Recipe, params: Params, values: Mapping[str, float]) -> None:
        self._recipe = recipe
        self._params = params
        self._values = values
        self._cells: dict[Path, Tensor] = {}
        self._bytes: dict[Path, int] = {}
        self._forms: list[dict[Path, Any]] = []
        self._known: dict[str, Any] = {}
        self._always = set(recipe.always)
        self._on_host = set[Path]()
        self._has_modes = False
        self.root: Entry = None
        self._constructed: set[Path] = set()

    def run(self, fill: _MadeUp) -> tuple[int, Params]:
        """Steps until nothing new appears. Gives the number of updates, and the weights then."""
        count = 0
        quiet = 0
        while quiet < _QUIET_UPDATES:
            with seeded(count, self._params):
                grads = _made_up(fill, self._params)
                if not count:
                    weights = _made_up(fill, self._params)
                    optimizer, copies = self._recipe.build(weights, self._values)
                    new = self._recipe.inventory(optimizer, copies)
                    self._see(new)
                step(optimizer, copies, grads)
            for name, param in copies.items():  # rounds as adding an update does
                weights[name] = weights[name] + (param.detach() - weights[name])
                param.detach().copy_(weights[name])
            now = self._recipe.inventory(optimizer, copies)
            count += 1
            news = self._see_changes(now, new)
            quiet = 0 if news else quiet + 1
            queues = [entry[2] or 0 for entry in now.entries.values() if entry[0] == "deque"]
            if news and count > _MOST_UPDATES + max(queues, default=0):
                raise UnstorableError(f"its state keeps growing, as at {spelled(news[-1])}")
        self._has_modes = has_modes(optimizer)
        self.root = now.entries[()]
        self._constructed |= new.entries.keys()
        if fill is _noise:
            with seeded(0, self._params), contextlib.suppress(Exception):  # counts may not jump
                self._look_ahead(now, new, count)
        return count, weights

    def _look_ahead(self, now: Inventory, new: Inventory, count: int) -> None:
        """Jumps to each step that a setting names, as some state appears only after a warm-up."""
        counters = [path for path, entry in now.entries.items() if entry == ["int", count]]
        counters = [path for path in counters if new.entries.get(path) != ["int", count]]
        settings = {
            entry[1]
            for path, entry in new.entries.items()
            if entry[0] == "int" and entry[1] > count and _NAMES_A_STEP.search(path[-1])
        }
        optimizer = now.values[()]
        copies = now.params
        if not counters:
            return
        for setting in sorted(settings):
            jump = Notes({path: ["int", setting - 1] for path in counters}, {})
            Restoration(now, jump, {}, ()).apply()
            for _ in range(2):
                step(optimizer, copies, _made_up(_noise, copies))
                now = self._recipe.inventory(optimizer, copies)
                self._see_changes(now, new)

    def _see_changes(self, now: Inventory, new: Inventory) -> list[Path]:
        changes = now.changes_from(new).entries
        self._forms.append({path: _form(entry) for path, entry in changes.items()})
        self._always |= changes.keys() & new.entries.keys()
        return self._see(now)

    def _see(self, now: Inventory) -> list[Path]:
        """Gives the paths that need more room than before."""
        self._known |= now.known
        news = [path for path in now.entries if path not in self._bytes]
        for path, entry in now.entries.items():
            self._bytes[path] = max(self._bytes.get(path, 0), _most_bytes(path, entry))
            value = now.values[path]
            if isinstance(value, Tensor) and value.is_cpu:
                self._on_host.add(path)
        for path, tensor in now.tensors.items():
            old = self._cells.get(path)
            if old is None or tensor.numel() > old.numel():
                self._cells[path] = torch.empty_like(tensor, device="meta")
                news.append(path)
            dtype = torch.promote_types(tensor.dtype, (tensor if old is None else old).dtype)
            self._cells[path] = self._cells[path].to(dtype)
        return news

    def _is_plain(self) -> bool:
        first = self._forms[0]

        def is_simple(path: Path, form: Any) -> bool:
            if form is None:
                return False
            if is_direct(path):
                return form[0] in ("tensor", *NUMBERS)
            return len(path) == 2 and path[0] == STATE and path[1][0] == "@" and form[0] == "dict"

        simple = all(is_simple(path, form) for path, form in first.items())
        # A plain slot holds a whole state or none, so a part that varies would be lost.
        holds_first = not self._recipe.always or first.keys() <= self._constructed
        return simple and holds_first and all(form == first for form in self._forms)

    def _numbers(self) -> dict[Path, type]:
        forms = self._forms[0].items() if self._is_plain() else ()
        return {path: NUMBERS[form[0]] for path, form in forms if form[0] in NUMBERS}

    def completed(self) -> Recipe:
        return dataclasses.replace(
            self._recipe,
            known=self._known,
            numbers={cell_name(path): kind for path, kind in self._numbers().items()},
            always=frozenset(self._always),
            on_host=frozenset(self._on_host),
        )

    def slots(self) -> Slots:
        device = next(iter(self._params.values())).device
        is_plain = self._is_plain()
        names = [*self._params, *([] if is_plain else [None])]
        slots: Slots = {name: {STARTED: _room((), torch.bool)} for name in names}
        # How many weights a mask picks can change, so what follows it gets room for them all.
        masks = self._recipe.always & self._cells.keys()
        masked = {owner(path) for path in masks if not self._cells[path].is_floating_point()}
        for path, cell in self._cells.items():
            name = owner(path)
            if name is not None and name in masked and cell.ndim == 1:
                cell = _room((max(len(cell), self._params[name].numel()),), cell.dtype)
            slots[name][cell_name(path)] = cell
        for path, kind in self._numbers().items():
            slots[owner(path)][cell_name(path)] = _room((), as_scalar(kind(), device).dtype)
        if self._has_modes:
            for name, param in self._params.items():
                slots[name][EVALUATED] = _room(param.shape, param.dtype)
        if is_plain:
            return slots
        needs = dict.fromkeys(names, 0)
        for path, size in self._bytes.items():
            needs[owner(path)] += size
        for name, need in needs.items():
            # Few sizes, so that another release of the optimizer most likely has the same.
            least = 12_000 if name is None else 3_000
            size = 4 ** math.ceil(math.log(max(2 * need, least), 4))
            slots[name][NOTES] = _room((size,), torch.uint8)
        slots[None][RATE] = _room((), wide_float(device))
        return slots


def _room(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _form(entry: Entry) -> Any:
    """An entry without its value."""
    return entry and entry[: 1 if entry[0] in NUMBERS else 3]


def _most_bytes(path: Path, entry: Entry) -> int:
    """What an entry may take as JSON, whatever its numbers are."""
    if entry[0] == "param":  # lists of the parameters stay as they were made
        return 0
    numbers = len(entry[4]) if entry[0] == "small" else 1
    return len(json.dumps([path, _form(entry)])) + 26 * numbers
