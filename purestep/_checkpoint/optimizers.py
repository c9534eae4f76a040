"""Which part of a saved optimizer's state belongs to which part of one that was built otherwise.

A checkpoint has only paths. So a transform is known by the names of its hyperparameters and its
moments, and by the keys of the phases and groups above it, but not by its position in a chain.
"""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from purestep._checkpoint import frozen
from purestep._checkpoint.differences import Differences, form
from purestep._checkpoint.tensor_file import InFile, Stored
from purestep._values import tree
from purestep._values.state import TrainState
from purestep._values.transform_state import is_transform_state

_IN_TRANSFORM = re.compile(
    r"(opt_state(?:/.*?)??)/(hyper/(?:count|(?:constants|scheduled|memory)/.+)|slots/.+|counts)",
    re.DOTALL,
)
_SETTING = re.compile(r"hyper/(?:constants|scheduled)/(.+)", re.DOTALL)


@dataclasses.dataclass(eq=False)
class _Transform:
    """One transform's leaves, by their paths below its own."""

    path: str
    hyper: dict[str, Any] = dataclasses.field(default_factory=dict)
    slots: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    counts: Any = None

    @property
    def kind(self) -> tuple[str, ...]:
        """The names of its hyperparameters."""
        return tuple(sorted(match[1] for match in map(_SETTING.fullmatch, self.hyper) if match))

    def constants(self) -> dict[str, Any]:
        own = {name: leaf for name, leaf in self.hyper.items() if "/constants/" in name}
        return {name: values_of(leaf).tolist() for name, leaf in own.items()}

    def moments(self, param: str) -> dict[str, str]:
        return {key: form(leaf) for key, leaf in self.slots[param].items()}

    def has_moments_like(self, other: _Transform) -> bool:
        shared = self.slots.keys() & other.slots.keys()
        return not shared or any(self.slots[n].keys() == other.slots[n].keys() for n in shared)

    def __str__(self) -> str:
        names = f"({', '.join(self.kind)})"
        group = "/".join(_keys(self.path)[1:])
        return f"{names} in {group}" if group else names


def values_of(leaf: Tensor | Stored) -> Tensor:
    return leaf.load() if isinstance(leaf, Stored) else leaf


def _keys(path: str) -> tuple[str, ...]:
    """A path without its positions in chains."""
    return tuple(key for key in path.split("/") if not key.isdecimal())


def _in_order(paths: Iterable[str]) -> list[str]:
    """With position 10 of a chain after position 9."""
    return sorted(paths, key=lambda path: [key.rjust(9, "0") for key in path.split("/")])


def _parsed(leaves: Mapping[str, Any]) -> tuple[list[_Transform], list[str]]:
    """The built-in transforms, and the paths in the states of a user's own."""
    transforms: dict[str, _Transform] = {}
    others = []
    for name in _in_order(name for name in leaves if name.partition("/")[0] == "opt_state"):
        match = _IN_TRANSFORM.fullmatch(name)
        if not match:
            others.append(name)
            continue
        transform = transforms.setdefault(match[1], _Transform(match[1]))
        keys = match[2].split("/")
        if keys[0] == "hyper":
            transform.hyper[match[2]] = leaves[name]
        elif keys[0] == "counts":
            transform.counts = leaves[name]
        else:  # a parameter's name may have a slash in it, and so may a moment's
            ends = (at for at in range(2, len(keys)) if "/".join(["params", *keys[1:at]]) in leaves)
            end = next(ends, 2)
            transform.slots.setdefault("/".join(keys[1:end]), {})["/".join(keys[end:])] = leaves[
                name
            ]
    return list(transforms.values()), others


def _twins(old: list[_Transform], new: list[_Transform]) -> dict[_Transform, _Transform]:
    """For new transforms, the old one of the same kind in the same group."""
    alike: dict[Any, tuple[list[_Transform], list[_Transform]]] = collections.defaultdict(
        lambda: ([], [])
    )
    for side, transforms in enumerate((old, new)):
        for transform in transforms:
            alike[transform.kind, _keys(transform.path)][side].append(transform)
    twins = {}
    for olds, news in alike.values():
        is_sure = len(olds) == len(news)  # or else only their numbers tell which is which
        for transform in news:
            same = (old for old in olds if is_sure or old.constants() == transform.constants())
            twin = next(filter(transform.has_moments_like, same), None)
            if twin:
                olds.remove(twin)
                twins[transform] = twin
    return twins


class OptimizerMatch:
    """Adds the optimizer's leaves to ``found``. Only the ``loaded`` parameters keep their moments.

    Attributes:
        was_trained: The parameters that have moments in the checkpoint.
        fresh: Those that have moments in the state, and not from the checkpoint.
        is_another: Whether one kind of optimizer has taken the place of another.
    """

    def __init__(
        self,
        there: Mapping[str, Any],
        here: Mapping[str, Any],
        like: TrainState,
        loaded: Collection[str],
        found: Differences,
    ) -> None:
        self._there = there
        self._here = here
        self._loaded = loaded
        self._found = found
        self._old, old_others = _parsed(there)
        self._new, new_others = _parsed(here)
        parts, structure = tree.flatten({"opt_state": like.opt_state}, is_transform_state)
        states = dict(zip(tree.path_names(structure), parts, strict=True))
        for transform in self._new:  # an empty slot has no leaf, but it has a count
            names = getattr(states.get(transform.path), "slots", ())
            transform.slots = {name: {} for name in names} | transform.slots

        self.was_trained = {name for transform in self._old for name in transform.slots}
        self.fresh: set[str] = set()
        self._twins = _twins(self._old, self._new)
        self._taken: set[tuple[_Transform, str]] = set()
        self._used: set[_Transform] = set(self._twins.values())

        for transform in self._new:
            self._match(transform)
        self.is_another = self._judge(*self._match_others(old_others, new_others))

    def _donor(self, transform: _Transform, param: str) -> _Transform | None:
        """Its twin, or else the transform of its kind from which the parameter has moved to it."""
        if param not in self._loaded:
            return None
        twin = self._twins.get(transform)
        # Those that had the parameter, and whose own twin does not have it any more.
        left = [
            old
            for old in self._old
            if param in old.slots
            and (old, param) not in self._taken
            and old.kind == transform.kind
            and not any(o is old and param in new.slots for new, o in self._twins.items())
        ]
        olds = [twin] if twin and param in twin.slots else left
        if len(olds) == 1 and olds[0].moments(param) == transform.moments(param):
            return olds[0]
        return None

    def _match(self, transform: _Transform) -> None:
        found = {name: self._donor(transform, name) for name in transform.slots}
        donors = {name: old for name, old in found.items() if old}
        for name, old in donors.items():
            self._taken.add((old, name))
            for key in transform.slots[name]:
                self._found.sources[f"{transform.path}/slots/{name}/{key}"] = (
                    f"{old.path}/slots/{name}/{key}"
                )
        fresh = [name for name, slot in transform.slots.items() if slot and name not in donors]
        self.fresh.update(fresh)
        self._found.new["the moments of"] += fresh
        self._match_counts(transform, donors)
        self._match_settings(transform, donors.values())

    def _match_counts(self, transform: _Transform, donors: Mapping[str, _Transform]) -> None:
        if transform.counts is None:
            return
        counts = transform.counts.to("cpu", copy=True)
        twin = self._twins.get(transform)
        olds = {
            old: self._counts_by_name(old, transform) for old in {twin, *donors.values()} if old
        }
        for at, name in enumerate(sorted(transform.slots)):
            has_only_count = name in self._loaded and not transform.slots[name]
            old = twin if has_only_count else donors.get(name)
            if old and name in olds[old]:
                counts[..., at] = olds[old][name]  # a population's axis leads
            elif not transform.slots[name] or name in donors:
                self._found.new["the counts of"].append(name)
        self._found.made[f"{transform.path}/counts"] = InFile.of(counts)

    def _counts_by_name(self, old: _Transform, new: _Transform) -> dict[str, Tensor]:
        """Parameters without moments have left no names, so their number must tell who they are."""
        if old.counts is None:
            return {}
        counts = values_of(old.counts).unbind(-1)
        params = {
            path.removeprefix("params/"): leaf
            for path, leaf in self._there.items()
            if path.startswith("params/")
        }
        trained = [name for name, leaf in params.items() if not isinstance(leaf, frozen.LeftOut)]
        for names in (old.slots, trained, params, new.slots):
            if len(names) == len(counts):
                return dict(zip(sorted(names), counts, strict=True))
        return {}

    def _match_settings(self, transform: _Transform, donors: Iterable[_Transform]) -> None:
        """In a new group, a transform has the script's constants, and continues the schedules."""
        twin = self._twins.get(transform)
        paired = self._twins.values()
        regrouped = (
            old
            for old in self._old
            if old.kind == transform.kind
            and old not in paired
            and _keys(old.path) != _keys(transform.path)
        )
        old = twin or next(iter(donors), None) or next(regrouped, None)
        if twin is None:
            label = "the transform with" if old is None else "the numbers"
            self._found.new[label].append(str(transform))
        if old is None:
            return
        self._used.add(old)
        for name, leaf in transform.hyper.items():
            if twin is None and "/constants/" in name:
                continue
            if name in old.hyper and form(old.hyper[name]) == form(leaf):
                self._found.sources[f"{transform.path}/{name}"] = f"{old.path}/{name}"
            elif name != "hyper/count":
                label = "the constant" if "/constants/" in name else "the schedule for"
                self._found.new[label].append(name.split("/")[2])

    def _match_others(self, old: list[str], new: list[str]) -> tuple[bool, bool]:
        """Whether a user's own transforms lose any state, and whether they gain any."""
        alike: dict[Any, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
        for side, (names, leaves) in enumerate(((old, self._there), (new, self._here))):
            for name in names:
                alike[_keys(name), form(leaves[name])][side].append(name)
        lost: list[str] = []
        gained: list[str] = []
        for olds, news in alike.values():
            owner = self._owner([*olds, *news][0])
            if len(olds) == len(news) and (owner is None or owner in self._loaded):
                self._found.sources.update(zip(news, olds, strict=True))
            else:
                lost += olds
                gained += news
        self._found.new["the leaves"] += gained
        self._found.dropped["the leaves"] += lost

        before, after = ({self._owner(name) for name in names} for names in (lost, gained))
        if lost and gained and None not in before | after and not before & after:
            return False, False  # some parameters were frozen, and others unfrozen
        return bool(lost), bool(gained)

    def _owner(self, path: str) -> str | None:
        """The parameter that a leaf of a user's own transform belongs to, if its path names one."""
        return next((key for key in path.split("/") if f"params/{key}" in self._here), None)

    def _judge(self, loses_others: bool, gains_others: bool) -> bool:
        """Notes what is dropped. A transform may come or go, but none may take another's place."""
        trained = {name for transform in self._new for name in transform.slots}
        lost = [(old, n) for old in self._old for n in old.slots if (old, n) not in self._taken]
        self._found.dropped["the moments of"] += [name for _, name in lost]
        self._found.dropped["the transform with"] += [
            str(old) for old in self._old if old not in self._used
        ]

        # A parameter that is still trained has lost its moments to another rule.
        for old, name in lost:
            if name in self.fresh or (name in trained and "lr" in old.kind):
                return True
        # Or one rule, which is a transform with a learning rate, has gone as another has come.
        before = {old.kind for old in self._old if "lr" in old.kind}
        after = {new.kind for new in self._new if "lr" in new.kind}
        return bool((loses_others or before - after) and (gains_others or after - before))
