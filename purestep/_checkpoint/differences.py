"""How a checkpoint differs from a state, and how to say so in few words."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from purestep._checkpoint import frozen
from purestep._checkpoint.parts import Saved
from purestep._checkpoint.tensor_file import Stored
from purestep._values import tree
from purestep._values.ranks import Shard


def form(leaf: Any, as_float: torch.dtype | None = None) -> str:
    """A leaf's dtype and shape. With a float for ``as_float``, any float may be read as that."""
    if not isinstance(leaf, Tensor | Shard | Stored | frozen.LeftOut):
        return "not a tensor"
    dtype = leaf.dtype
    if as_float and as_float.is_floating_point and dtype.is_floating_point:
        dtype = as_float
    return f"{str(dtype).removeprefix('torch.')}{list(leaf.shape)}"


def misfits(forms: Mapping[str, str], wanted: Mapping[str, Any]) -> list[str]:
    """A few words for each leaf that does not fit, the weights first."""
    problems = [
        f"{name} is {forms[name]} there but {form(leaf)} here"
        for name, leaf in wanted.items()
        if name in forms and forms[name] != form(leaf)
    ]
    problems += [f"{name} is missing" for name in wanted if name not in forms]
    problems += [f"{name} is extra" for name in forms if name not in wanted]
    return sorted(problems, key=lambda problem: not is_weight(problem))


def is_weight(path: str) -> bool:
    return path.startswith(("params/", "buffers/"))


class Differences:
    """What a state takes from a checkpoint, and what it does not.

    Attributes:
        sources: For a path in the state, the path in the checkpoint.
        made: For a path in the state, values that were put together from the checkpoint's.
        new: What stays as it is in the state: names, under words such as ``"the moments of"``.
        dropped: What the checkpoint has and the state does not get, likewise.
    """

    def __init__(self, there: Iterable[str], here: Iterable[str]) -> None:
        self.sources: dict[str, str] = {}
        self.made: dict[str, Stored] = {}
        self.new: dict[str, list[str]] = collections.defaultdict(list)
        self.dropped: dict[str, list[str]] = collections.defaultdict(list)
        self._there, self._here = (
            {path.partition("/")[2]: path for path in paths if is_weight(path)}
            for paths in (there, here)
        )

    def renamed(self, saved: Saved) -> Saved:
        """Only what the state takes, under the state's paths."""
        shared, *own = (
            {name: leaves[source] for name, source in self.sources.items() if source in leaves}
            for leaves in (saved.shared, *saved.own)
        )
        notes = self.renamed_notes(saved.notes)
        return saved._replace(shared=shared | self.made, own=own, notes=notes)

    def renamed_notes(self, notes: Mapping[str, Any]) -> dict[str, Any]:
        """A node's notes go where its leaves go."""
        found = {}
        for path, value in notes.items():
            node, _, name = path.rpartition("/")
            for here, there in self.sources.items():
                rest = there.removeprefix(node)
                if there.startswith(f"{node}/") and here.endswith(rest):
                    found[f"{here.removesuffix(rest)}/{name}"] = value
        return found

    def __str__(self) -> str:
        new = _phrases(self.new, self._here)
        dropped = _phrases(self.dropped, self._there)
        return f"New: {new or 'nothing'}. Dropped: {dropped or 'nothing'}."


def _phrases(lists: Mapping[str, list[str]], weights: Mapping[str, str]) -> str:
    params = [name for name, path in weights.items() if path.startswith("params/")]
    phrases = []
    for words, names in lists.items():
        if names:
            among = params if set(names) <= set(params) else weights
            phrases.append(f"{words} {_grouped(names, among)}".strip())
    return "; ".join(phrases)


def _grouped(names: Iterable[str], among: Collection[str]) -> str:
    """``body.*`` in place of all names that begin so, and ``#`` in place of a layer's number."""
    chosen = dict.fromkeys(names)
    if len(among) > 1 and chosen.keys() == set(among):
        return "*"

    # Each name goes under the shortest prefix of which all names are chosen.
    partly = {prefix for name in among if name not in chosen for prefix in _prefixes(name)}
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for name in chosen:
        globs = (f"{prefix}.*" for prefix in _prefixes(name) if prefix not in partly)
        groups[next(globs, name) if name in among else name].append(name)

    layers: dict[str, list[str]] = collections.defaultdict(list)
    for glob, members in groups.items():
        name = glob if len(members) > 1 else members[0]
        layers[".".join("#" if key.isdecimal() else key for key in name.split("."))].append(name)

    short = []
    for pattern, each in layers.items():
        short += [f"{pattern} ({len(each)} times)"] if len(each) > 3 else each
    return tree.listing(short, 6)


def _prefixes(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]
