"""Hooks that follow a value in the history."""

from __future__ import annotations

import difflib
import logging
import math
import re
from collections.abc import Callable, Iterable
from typing import Literal

from purestep._checkpoint.best import BestStates, Score
from purestep._checkpoint.checkpoint import PathLike
from purestep._hosts import hosts_of
from purestep._values import checks, tree
from purestep._values.state import population_size
from purestep.hooks._hook import Hook, Run, output_path

Mode = Literal["min", "max"]


def nearest_names(wanted: str, names: Iterable[str]) -> str:
    """For a message, which is cut off: those most like ``wanted`` come first."""
    ranked = sorted(names, key=lambda name: -difflib.SequenceMatcher(None, wanted, name).ratio())
    return tree.listing(ranked, 30)


def unreported(owner: str, name: str, reported: Iterable[str]) -> ValueError:
    return ValueError(
        f"{owner} monitors {name!r}, which the run does not report. The history has "
        f"{nearest_names(name, reported)}."
    )


def is_misspelt(name: str, reported: Iterable[str]) -> bool:
    """Or else the run may report it later, as it does the metrics of a phase that starts late."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    return bool(difflib.get_close_matches(letters(name), map(letters, reported), cutoff=0.85))


class _Monitor(Hook):
    """Follows one name in the history, which is all the state that it needs.

    Of a population it follows the best member, as one that blows up would rule the mean.
    """

    _known: tuple[tuple[object, float], ...] = ()
    """Earlier epochs and their costs, as to look at each member of each again would take long."""

    def __init__(self, monitor: str = "val/loss", mode: Mode = "min") -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', but is {mode!r}.")
        self._monitor = monitor
        self._sign = 1 if mode == "min" else -1
        self._warn_once = checks.WarnOnce()

    def on_end(self, run: Run) -> None:
        has_had_its_chance = len(run.history) >= run._validate_every and run.step == run.total_steps
        is_known = any(self._monitor in entry for entry in run.history)
        if has_had_its_chance and not (is_known or run._has_failed):
            raise unreported(type(self).__name__, self._monitor, run.history[-1])
        if not run.history and run.step == run.total_steps and run._follows_epochs:
            self._warn_once(
                f"{type(self).__name__} acts when an epoch ends, and none has. For an endless "
                "stream, pass fit validate_every=ps.hooks.Every(steps=...)."
            )

    def on_validation(self, run: Run) -> None:
        if not run._follows_epochs:
            self._follow(run)

    def on_epoch_end(self, run: Run) -> None:
        if run._follows_epochs:  # only now, as a hook may add the value at this event
            self._follow(run)

    def _follow(self, run: Run) -> None:
        """The history has a new entry."""
        raise NotImplementedError

    def _costs(self, run: Run) -> list[float]:
        """The values so far, turned so that lower is better. NaN is the worst."""
        epochs = [epoch for epoch in run.history if self._monitor in epoch]
        if run.history and not epochs and is_misspelt(self._monitor, run.history[-1]):
            raise unreported(type(self).__name__, self._monitor, run.history[-1])
        members = range(population_size(run.state) or 0)
        names = [f"{self._monitor}/{member}" for member in members] or [self._monitor]
        known = self._known[: len(epochs)]
        if known and known[-1][0] is not epochs[len(known) - 1]:  # it is another run's history
            known = ()
        for epoch in epochs[len(known) :]:
            cost = min(self._cost(epoch, name) for name in names)
            known += ((epoch, cost),)
        self._known = known[:-1]  # a later hook may still change the latest
        return [cost for _, cost in known]

    def _cost(self, epoch: dict[str, float], name: str) -> float:
        value = epoch.get(name, epoch[self._monitor])
        if math.isnan(value):
            return math.inf
        return self._sign * value


class _Stopper(_Monitor):
    """A monitor that ends the run."""

    def _is_over(self, costs: list[float]) -> bool:
        raise NotImplementedError

    def _finding(self) -> str:
        raise NotImplementedError

    def _follow(self, run: Run) -> None:
        # The last validation is in no checkpoint, and something else has ended the run by then.
        if self._is_over(self._costs(run)) and not run._is_final:
            run.stop(f"{type(self).__name__} found that {self._monitor} {self._finding()}")

    def on_start(self, run: Run) -> None:
        # A run that has stopped early stays stopped.
        if run._follows_epochs:
            self.on_epoch_end(run)
        else:
            self.on_validation(run)


class EarlyStopping(_Stopper):
    """Stops when ``patience`` values in a row fail to beat the best by more than ``min_delta``.

    >>> hook = ps.hooks.EarlyStopping("val/accuracy", mode="max", patience=5)
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        mode: Mode = "min",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode)
        self._patience = checks.whole_number("patience", patience)
        self._min_delta = checks.finite_number("min_delta", min_delta)

    def _is_over(self, costs: list[float]) -> bool:
        best = math.inf
        misses = 0
        for cost in costs:
            if cost < best - self._min_delta:
                best = cost
                misses = 0
            else:
                misses += 1
        return misses >= self._patience

    def _finding(self) -> str:
        margin = f" by more than {self._min_delta:g}" if self._min_delta else ""
        return f"has not improved{margin} within patience={self._patience}"


class StopAtLocalOptimum(_Stopper):
    """Stops when a value is strictly worse than the one before, which was strictly an improvement.

    The first value counts as an improvement.

    >>> hook = ps.hooks.StopAtLocalOptimum("val/loss")
    """

    def _is_over(self, costs: list[float]) -> bool:
        got_worse = len(costs) > 1 and costs[-1] > costs[-2]
        return got_worse and (len(costs) == 2 or costs[-2] < costs[-3])

    def _finding(self) -> str:
        return "got worse after an improvement"


class KeepBest(_Monitor):
    """Saves the state with the best value so far: to ``path``, or ``<run_dir>/best``.

    With ``keep`` above 1, that many of the best states are in its subfolders ``step-<n>``. The
    value is saved with each state, so a later `fit` replaces it only with a better one.

    >>> hook = ps.hooks.KeepBest("val/accuracy", mode="max", keep=3)
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        mode: Mode = "min",
        *,
        path: PathLike | None = None,
        keep: int = 1,
    ) -> None:
        super().__init__(monitor, mode)
        self._path = path
        self._keep = checks.whole_number("keep", keep)

    def on_start(self, run: Run) -> None:
        folder = output_path("KeepBest", self._path, run, "best")
        if folder in run._claimed:
            raise ValueError(f"Two KeepBest hooks would write to {folder}. Give one a path=.")
        run._claimed.add(folder)
        best = BestStates(folder, self._keep, [self._monitor, self._sign])
        self._best = best
        self._change(run, best.open)
        if run._is_resumed and run.step != run.total_steps:
            self._change(run, lambda: best.withdraw(run.step))
        cost = best.scores[0].cost if best.scores else math.inf
        is_new = not (run.history or run._is_resumed)
        if cost < math.inf and is_new and hosts_of(run.state).is_first:
            logging.getLogger("purestep").warning(
                "purestep: %s has a state with %s %.4g, which only a better one will replace.",
                folder,
                self._monitor,
                self._sign * cost,
            )
        if run.history and run.history[-1]["step"] == run.step:
            self._follow(run)  # an error may have come between that entry and its saving

    def on_validation(self, run: Run) -> None:
        # A training metric at the run's end may be the mean of a few lucky batches.
        if not run._is_final:
            super().on_validation(run)
        elif self._monitor.startswith("val/"):
            self._follow(run)

    def _change(self, run: Run, action: Callable[[], list[Score]]) -> None:
        """Rank 0 does it, and all learn what the folder then holds."""
        hosts = hosts_of(run.state)
        self._best.scores = hosts.attempt(lambda: action() if hosts.is_first else [])[0]

    def _follow(self, run: Run) -> None:
        costs = self._costs(run)
        best = self._best
        if self._monitor not in run.history[-1]:
            return
        score = Score(costs[-1], run.step, run._is_final and run.run_dir is not None)
        rival = best.rival(score)
        if rival is None or rival.cost == math.inf:  # there is room, but not for a poor one
            bar = min(sorted(costs[:-1])[self._keep - 1 :], default=math.inf)
        else:
            bar = rival.cost
        if score.cost < bar:
            if score.is_final:
                hosts_of(run.state).on_first(lambda: best.spare_rival(score))
            run._write(best.folder(score), run.state, best.label(score))
            self._change(run, lambda: best.add(score))
