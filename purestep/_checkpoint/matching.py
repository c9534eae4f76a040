"""What of a checkpoint, or of another step's state, still applies to a step's own state.

Throughout, ``there`` has the checkpoint's leaves by path, and ``here`` the state's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from purestep._checkpoint import attributes, frozen, moments, parts
from purestep._checkpoint.differences import Differences, form, is_weight, misfits
from purestep._checkpoint.optimizers import OptimizerMatch, values_of
from purestep._checkpoint.parts import Saved
from purestep._hosts import hosts_of
from purestep._values import tree
from purestep._values.ranks import is_shard
from purestep._values.state import TrainState, frozen_names
from purestep._values.transform_state import evaluated_params, with_own_settings

_PER_PHASE = ("accumulated", "gathered", "updates")
"""The counters that last only as long as the pending gradients or the gradient maker's state."""


class Match:
    """The one matcher, for resuming, a partial load and ``adopt``. It writes nothing until asked.

    With ``weights_only`` it compares just the weights and their EMA, but for the ``ignored`` paths.

    Attributes:
        found: What the state takes, and what is new or dropped.
        other: What the checkpoint is of, if that is more than a change to the same run.
    """

    def __init__(
        self,
        there: Mapping[str, Any],
        like: TrainState,
        *,
        weights_only: bool = False,
        ignored: Collection[str] = (),
    ) -> None:
        here = parts.saved_leaves(like)
        self._there = {path: leaf for path, leaf in there.items() if path not in ignored}
        self._here = {path: leaf for path, leaf in here.items() if path not in ignored}
        self._like = like
        self._weights_only = weights_only
        self._frozen = set(frozen_names(like))
        self.found = Differences(self._there, self._here)

        self._loaded = self._match_weights()
        self._weights = {path for path in (*self._there, *self._here) if is_weight(path)}
        self._has_same_weights = self._weights <= self.found.sources.keys()
        self.other: str | None
        if weights_only:
            self._take(f"ema/{name}" for name in self._fitting_ema())
            self.other = None if self._has_same_weights else "model"
        else:
            self.other = self._match_beyond_weights()

    def _match_beyond_weights(self) -> str | None:
        has_same_weights = self._has_same_weights
        self._optimizer = OptimizerMatch(
            self._there, self._here, self._like, self._loaded, self.found
        )
        self._match_ema()
        has_same_maker = self._match_maker(has_same_weights)
        self._match_pending(can_apply=has_same_maker and has_same_weights)
        has_same_extras = self._match_rest()

        if not has_same_weights or not all(map(self._may_be_cast, self._weights)):
            return "model"
        if self._optimizer.is_another:
            return "kind of optimizer"
        return None if has_same_extras else "step"

    def takes_a_parameter(self) -> bool:
        return any(path.startswith("params/") for path in self.found.sources)

    def lacking_weights(self) -> list[str]:
        """Those that fit, but that the checkpoint leaves out, and whose values are nowhere."""
        fitting = (path for path in self._here if is_weight(path) and path in self.found.sources)
        return [p for p in fitting if not frozen.is_at_hand(self._here[p], self._there[p])]

    def misfit_weights(self) -> list[str]:
        here = {path: leaf for path, leaf in self._here.items() if is_weight(path)}
        forms = {
            path: form(leaf, here[path].dtype if path in here else None)
            for path, leaf in self._there.items()
            if is_weight(path)
        }
        return misfits(forms, here)

    def loaded(self, saved: Saved) -> TrainState:
        """Overwrites the state with what it takes of the checkpoint that has those leaves."""
        if self._weights_only:  # every rank gets rank 0's
            ranks = hosts_of(self._like).size
            carried = [saved.carried[0]] * ranks
            saved = Saved(self._there, [{}] * ranks, [], saved.run, carried=carried)
        # What another model, or another run, has noted need not hold for this one.
        if self._weights_only or not self._has_same_weights:
            saved = saved._replace(carried=list(map(attributes.as_weights, saved.carried)))
        taken = self.found.renamed(saved)
        state = parts.filled(self._like, taken, keeps_attributes=self._weights_only)
        return self._completed(state)

    def adopted(self, state: TrainState) -> TrainState:
        """The state that has the weights of ``state``, with all else of it that still applies."""
        taken = {path: self._there[source] for path, source in self.found.sources.items()}
        taken |= {path: stored.load() for path, stored in self.found.made.items()}

        def leaf(path: str, own: Any) -> Any:
            if path not in taken or is_weight(path):
                return own
            if is_shard(own) != is_shard(taken[path]):
                raise ValueError(
                    "Of this step and this state, only one has shard_optimizer=True. Use ps.save "
                    "and ps.load to carry the state over."
                )
            return taken[path].to(own) if isinstance(own, Tensor) else taken[path]

        leaves, structure = tree.flatten(self._like, is_shard)
        adopted: Any = structure.unflatten(map(leaf, tree.path_names(structure), leaves))
        adopted = tree.with_notes(adopted, self.found.renamed_notes(tree.notes_in(state)))
        return self._completed(adopted)

    def _completed(self, state: TrainState) -> TrainState:
        """An EMA that is new begins at the weights that the state has got."""
        live = state.params | state.buffers
        ema = dict(state.ema)
        for name in ema.keys() & live.keys():
            path = f"ema/{name}"
            if path in self.found.sources or path not in self._here:
                continue
            if name in self._frozen:
                ema[name] = live[name]
            else:
                ema[name] = ema[name].detach().copy_(live[name].detach())

        # So do the weights that a schedule-free optimizer evaluates with.
        for name, own in evaluated_params(state.opt_state).items():
            if self._weights_only or name in self._optimizer.fresh:
                own.detach().copy_(live[name].detach())
        return state.replace(ema=ema)

    def _fits(self, path: str, *, cast: bool = False) -> bool:
        if path not in self._there or path not in self._here:
            return False
        own = self._here[path]
        dtype = own.dtype if cast and isinstance(own, Tensor) else None
        return form(self._there[path], dtype) == form(own)

    def _take(self, paths: Iterable[str]) -> None:
        self.found.sources.update((path, path) for path in paths)

    def _below(self, prefix: str) -> tuple[list[str], list[str]]:
        """The paths under a prefix: there, and here."""
        there, here = (
            [path for path in leaves if f"{path}/".startswith(f"{prefix}/")]
            for leaves in (self._there, self._here)
        )
        return there, here

    def _match_weights(self) -> set[str]:
        """Returns the names of those that the state takes."""
        taken = {path for path in self._here if is_weight(path) and self._fits(path, cast=True)}
        self._take(taken)
        for leaves, lists in ((self._here, self.found.new), (self._there, self.found.dropped)):
            left = (path for path in leaves if is_weight(path) and path not in taken)
            lists["the weights"] += map(_name, left)
        # A weight that was frozen then may be trained now, and so be in another float type.
        if not self._weights_only:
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

    def _fitting_ema(self) -> set[str]:
        """The EMA of each weight that is loaded, and its count, which has no live weight."""
        live = self._like.params | self._like.buffers
        return {
            name
            for name in self._like.ema
            if (name in self._loaded or name not in live) and self._fits(f"ema/{name}", cast=True)
        }

    def _match_ema(self) -> None:
        there, here = ([_name(path) for path in paths] for paths in self._below("ema"))
        kept = self._fitting_ema() - self._frozen
        self._take(f"ema/{name}" for name in kept)
        if bool(there) != bool(here):
            lists = self.found.new if here else self.found.dropped
            lists["the EMA"].append("")
            return

        # A weight that was frozen, and still is, is its own EMA.
        kept |= (self._frozen & self._loaded) - self._optimizer.was_trained
        for names, lists in ((here, self.found.new), (there, self.found.dropped)):
            for name in names:
                if name not in kept and name.startswith("."):
                    lists["the schedule of the EMA's decay"].append("")
                elif name not in kept:
                    lists["the EMA of"].append(name)

    def _match_maker(self, has_same_weights: bool) -> bool:
        """Its factors belong together, so it is kept whole or not at all."""
        there, here = self._below("grads_state")
        has_none = not there and not here
        if has_none or (has_same_weights and all(map(self._fits, (*there, *here)))):
            self._take([*here, *filter(self._fits, self._below("counters/updates")[1])])
            return True
        if here:
            self.found.new["the state of grads="].append("")
        if there:
            self.found.dropped["the state of grads="].append("")
        return False

    def _match_pending(self, can_apply: bool) -> None:
        """Sums are kept if they have every parameter that is trained now."""
        there, here = self._below("counters/accumulated")
        for counter in dict.fromkeys((*there, *here)):
            phase = counter.removeprefix("counters/accumulated")
            where = f"in {phase[1:]}" if phase else ""
            sums = self._below(f"pending{phase}")[1]
            if can_apply and self._fits(counter) and all(map(self._fits, sums)):
                self._take([counter, *sums, *filter(self._fits, [f"counters/gathered{phase}"])])
            elif counter not in there:
                self.found.new["accumulation"].append(where)
            elif count := int(values_of(self._there[counter]).max()):
                calls = "1 call" if count == 1 else f"{count} calls"
                self.found.dropped["the pending gradients of"].append(f"{calls} {where}".strip())
            elif counter not in here:
                self.found.dropped["accumulation"].append(where)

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
    there = moments.held_as(parts.saved_leaves(state), parts.saved_leaves(like))
    return with_own_settings(Match(there, like).adopted(state), like)[0]


def _name(path: str) -> str:
    return path.partition("/")[2]
