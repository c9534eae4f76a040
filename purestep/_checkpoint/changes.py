"""What of a checkpoint, or of another step's state, still applies to a step's own state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from purestep._checkpoint import attributes, frozen, moments, pieces
from purestep._checkpoint.differences import Differences, form, is_weight
from purestep._checkpoint.optimizers import OptimizerMatch, values_of
from purestep._checkpoint.pieces import Saved
from purestep._values import tree
from purestep._values.ranks import is_shard
from purestep._values.roles import frozen_names
from purestep._values.state import TrainState
from purestep._values.transform_state import evaluated_params, with_own_settings

_PER_PHASE = ("accumulated", "gathered", "updates")
"""The counters that last only as long as the pending gradients or the gradient maker's state."""


class Changes:
    """Compares the two, and writes nothing before `loaded`. ``there`` has the leaves by path.

    Attributes:
        found: What the state takes, and what is new or dropped.
        other: What the checkpoint is of, if that is more than a change to the same run.
    """

    def __init__(self, there: Mapping[str, Any], like: TrainState) -> None:
        self._like = like
        self._frozen = set(frozen_names(like))
        self._there = there
        self._here = pieces.saved_leaves(like)
        self.found = Differences(self._there, self._here)
        self._loaded = self._match_weights()
        self._optimizer = OptimizerMatch(self._there, self._here, like, self._loaded, self.found)
        weights = {name for name in (*self._there, *self._here) if is_weight(name)}
        has_same_weights = self._has_same_weights = weights <= self.found.sources.keys()
        self._match_average()
        self._match_pending(self._match_maker(has_same_weights) and has_same_weights)
        has_same_extras = self._match_rest()
        is_same_model = has_same_weights and all(map(self._may_be_cast, weights))
        same = {
            "model": is_same_model,
            "kind of optimizer": not self._optimizer.is_another,
            "step": has_same_extras,
        }
        self.other = next((what for what, is_same in same.items() if not is_same), None)

    def loaded(self, saved: Saved) -> TrainState:
        """Overwrites the state with the checkpoint that has those leaves."""
        if not self._has_same_weights:  # what another model has noted need not hold for this one
            saved = saved._replace(carried=list(map(attributes.as_weights, saved.carried)))
        return self.completed(pieces.filled(self._like, self.found.renamed(saved)))

    def completed(self, state: TrainState) -> TrainState:
        """A new average begins at the weights that the state has got."""
        live = state.params | state.buffers
        average = dict(state.ema)
        for name in average.keys() & live.keys():
            if name in self._frozen:
                average[name] = live[name]
            elif f"ema/{name}" not in self.found.sources:
                average[name] = average[name].detach().copy_(live[name].detach())
        for name, own in evaluated_params(state.opt_state).items():
            if name in self._optimizer.fresh:
                own.detach().copy_(live[name].detach())
        return state.replace(ema=average)

    def _fits(self, path: str, *, cast: bool = False) -> bool:
        if path not in self._there or path not in self._here:
            return False
        own = self._here[path]
        dtype = own.dtype if cast and isinstance(own, Tensor) else None
        return form(self._there[path], dtype) == form(own)

    def _take(self, paths: Any) -> None:
        self.found.sources.update((path, path) for path in paths)

    def _below(self, prefix: str) -> tuple[list[str], list[str]]:
        there, here = (
            [path for path in leaves if f"{path}/".startswith(f"{prefix}/")]
            for leaves in (self._there, self._here)
        )
        return there, here

    def _match_weights(self) -> set[str]:
        taken = {path for path in self._here if is_weight(path) and self._fits(path, cast=True)}
        self._take(taken)
        for leaves, lists in ((self._here, self.found.new), (self._there, self.found.dropped)):
            left = (path for path in leaves if is_weight(path) and path not in taken)
            lists["the weights"] += map(_name, left)
        cast = (path for path in self._here if path in taken and not self._fits(path))
        self.found.new["the dtype of"] += map(_name, cast)
        return set(map(_name, taken))

    def _may_be_cast(self, path: str) -> bool:
        """A frozen weight keeps the module's dtype, and a trained one is float32 or better."""
        if self._fits(path):
            return True
        name = _name(path)
        old = self._there[path]
        new = self._here[path]
        if name in self._frozen:
            return not isinstance(old, frozen.LeftOut)
        return name not in self._optimizer.was_trained and old.dtype.itemsize < 4 <= new.itemsize

    def _match_average(self) -> None:
        there, here = ([_name(path) for path in paths] for paths in self._below("ema"))
        live = self._like.params | self._like.buffers
        kept = {
            name
            for name in here
            if name not in self._frozen
            and (name in self._loaded or name not in live)
            and self._fits(f"ema/{name}", cast=True)
        }
        self._take(f"ema/{name}" for name in kept)
        if bool(there) != bool(here):
            (self.found.new if here else self.found.dropped)["the average"].append("")
            return
        # A weight that was frozen, and still is, is its own average.
        kept |= (self._frozen & self._loaded) - self._optimizer.was_trained
        for names, lists in ((here, self.found.new), (there, self.found.dropped)):
            for name in names:
                if name not in kept and name.startswith("."):
                    lists["the schedule of the average's decay"].append("")
                elif name not in kept:
                    lists["the average of"].append(name)

    def _match_maker(self, has_same_weights: bool) -> bool:
        """Its factors belong together, so it is kept whole or not at all."""
        there, here = self._below("grads_state")
        if not there and not here:
            is_kept = True
        else:
            is_kept = has_same_weights and all(map(self._fits, (*there, *here)))
        if is_kept:
            self._take([*here, *filter(self._fits, self._below("counters/updates")[1])])
        for paths, lists in ((here, self.found.new), (there, self.found.dropped)):
            lists["the state of grads="] += [""] * (bool(paths) and not is_kept)
        return is_kept

    def _match_pending(self, can_apply: bool) -> None:
        """Sums are kept if they have every parameter that is trained now."""
        there, here = self._below("counters/accumulated")
        for counter in dict.fromkeys((*there, *here)):
            phase = counter.removeprefix("counters/accumulated")
            sums = self._below(f"pending{phase}")[1]
            if can_apply and self._fits(counter) and all(map(self._fits, sums)):
                self._take([counter, *sums, *filter(self._fits, [f"counters/gathered{phase}"])])
            elif counter not in there:
                self.found.new["accumulation"].append(f"in {phase[1:]}" if phase else "")
            elif count := int(values_of(self._there[counter]).max()):
                calls = f"{count} call{'s' * (count > 1)}" + (f" in {phase[1:]}" if phase else "")
                self.found.dropped["the pending gradients of"].append(calls)
            elif counter not in here:
                self.found.dropped["accumulation"].append(f"in {phase[1:]}" if phase else "")

    def _match_rest(self) -> bool:
        """Whether all that differs is the step's own, and nothing of the user's."""
        done = ("params", "buffers", "ema", "opt_state", "grads_state", "pending")
        skipped = tuple(f"{field}/" for field in (*done, *(f"counters/{c}" for c in _PER_PHASE)))
        is_same = True
        for leaves, lists in ((self._here, self.found.new), (self._there, self.found.dropped)):
            for path in (path for path in leaves if not f"{path}/".startswith(skipped)):
                if self._fits(path):
                    self._take([path])
                elif path.startswith("scaler/"):
                    lists["the loss scale"].append("")
                elif path != "counters/since_ema":
                    lists["the leaves"].append(path)
                    is_same = False
        return is_same


def carried_over(state: TrainState, like: TrainState) -> TrainState:
    """``like``, which has the weights of ``state``, with all else of it that still applies."""
    there = moments.held_as(pieces.saved_leaves(state), pieces.saved_leaves(like))
    changes = Changes(there, like)
    found = changes.found
    taken = {path: there[source] for path, source in found.sources.items()}
    taken |= {path: stored.load() for path, stored in found.made.items()}

    def leaf(path: str, own: Any) -> Any:
        if path not in taken or is_weight(path):
            return own
        if is_shard(own) != is_shard(taken[path]):
            raise ValueError(
                "Of this step and this state, only one has shard_optimizer=True. Use ps.save and "
                "ps.load to carry the state over."
            )
        if not isinstance(own, Tensor):
            return taken[path]
        return taken[path].to(own)

    named = tree.named_leaves(like, is_shard)
    adopted: Any = tree.flatten(like, is_shard)[1].unflatten(map(leaf, named, named.values()))
    adopted = tree.with_notes(adopted, found.renamed_notes(tree.notes_in(state)))
    return with_own_settings(changes.completed(adopted), like)[0]


def _name(path: str) -> str:
    return path.partition("/")[2]
