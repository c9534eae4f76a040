"""Validation in `fit`: its data, when it is due, and what follows from it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from purestep import optim
from purestep._loop.evaluate import EvalFn, tally_of
from purestep._loop.logs import LogWriter
from purestep._loop.progress import Progress
from purestep._loop.signals import DATA, interrupted_after
from purestep._loop.tally import Tally
from purestep._values import checks
from purestep._values.meters import Meter
from purestep._values.state import TrainState
from purestep._values.tree import Tree
from purestep.data._batches import Batches
from purestep.data._sources import has_own_state, length_of, parts_of, require_batches
from purestep.data._wrappers import Wrapper
from purestep.hooks._hook import Every, Trigger
from purestep.hooks._monitors import unreported
from purestep.optim._stateful_schedules import monitored_names

ValData = Iterable[Tree] | Mapping[str, Iterable[Tree]]
Show = Callable[[str, int, int | None], None]


class Validation:
    """Evaluates the held-out sets into the run's history.

    Attributes:
        is_due: Whether a validation by steps, samples or seconds is due. It stays so, in
            checkpoints too, until it has been done.
        shared_with_training: The parts of the training data that a validation also reads.
    """

    def __init__(
        self, progress: Progress, held_out: HeldOut, every: Every, logs: list[LogWriter]
    ) -> None:
        self._progress = progress
        self._held_out = held_out
        self._logs = logs
        self.trigger = Trigger(every)
        self.is_due = False
        self.shared_with_training: list[Any] = []
        progress.run._validate_every = every.epochs or 1
        progress.run._follows_epochs = every.epochs is not None

    def check_sharing(self, data: object, hooks_data: Mapping[str, object]) -> None:
        """Raises if a validation within an epoch would move the place in the training data."""
        if self._progress.run._follows_epochs:
            return
        for name, reader in {**self._held_out.data_by_name(), **hooks_data}.items():
            self.shared_with_training += _shared_parts(reader, data, name)

    def check_trigger(self) -> None:
        self.is_due |= self.trigger.after_step(self._progress.run)

    def restart(self) -> None:
        """After a validation. Otherwise one that outlasts its interval would be due at once."""
        self.is_due = False
        self.trigger.restart()

    @interrupted_after(DATA)
    def evaluate(self, state: TrainState) -> None:
        self._progress.history.validation = self._held_out.tally(state, self._show)
        self._show(None, 0, None)

    def _show(self, name: str | None, done: int, total: int | None) -> None:
        for log in self._logs:
            log.show_validation(name, done, total)

    def report_to_schedules(self, state: TrainState) -> TrainState:
        """The state once its plateau schedules have seen the history's next entry."""
        monitored = monitored_names(state)
        if not monitored:
            return state
        summary = self._progress.history.summary()
        for name in monitored:
            if name not in summary:
                raise unreported("A plateau schedule", name, summary)
        return optim.report(state, summary)

    def end_epoch(self, state: TrainState) -> tuple[TrainState, bool]:
        """Validates if the epoch ends with that. Returns the state, and whether it did."""
        run = self._progress.run
        if not run._follows_epochs:
            validates = self.is_due
        elif self._held_out.sets:
            validates = (run.epoch + 1) % run._validate_every == 0
        else:  # a schedule may follow a training metric
            return self.report_to_schedules(state), False
        if not validates:
            return state, False
        self.evaluate(state)
        return self.report_to_schedules(state), True

    def is_due_at_the_end(self, is_out_of_time: bool) -> bool:
        """Whether a run that ends between two entries of its history validates once more."""
        progress = self._progress
        if progress.run._follows_epochs:
            return bool(self._held_out.sets) and (progress.is_finished() or is_out_of_time)
        return progress.is_finished() or not progress.run._has_failed  # a signal does not wait

    def state_dict(self) -> dict[str, Any]:
        if self._progress.run._follows_epochs:
            return {}
        meters = self._progress.history.since_entry.meters
        own = {"samples": self.trigger.samples, "is_due": self.is_due, "meters": meters}
        return {"validation": own}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if "validation" in saved and not self._progress.run._follows_epochs:
            self.trigger.samples = saved["validation"]["samples"]
            self.is_due = saved["validation"]["is_due"]


class HeldOut:
    """The validation sets, and the step that evaluates them.

    Attributes:
        sets: Each under the words that name it in an error, with the prefix of its metrics.
    """

    def __init__(
        self, data: ValData | None, step: Any, eval_step: EvalFn | None, batches: int | None
    ) -> None:
        self.sets: dict[str, tuple[str, Iterable[Tree]]] = {}
        self._batches = None if batches is None else checks.whole_number("val_batches", batches)
        self._eval_step: Any = eval_step or getattr(step, "evaluate", None)
        if data is None:
            if eval_step is not None or batches is not None:
                given = "val_batches" if eval_step is None else "eval_step"
                raise ValueError(f"{given} needs val_data to run on.")
            return
        for name, prefix, one in _named(data):
            require_batches(one, name)
            _refuse_loaders(one, name)
            if batches is not None and _moves_on(one):
                one = _Kept(one)
            self.sets[name] = prefix, one
        if self._eval_step is None:
            raise ValueError(
                "With a hand-written step, val_data needs eval_step=ps.make_eval(...)."
            )

    def data_by_name(self) -> dict[str, Iterable[Tree]]:
        return {name: data for name, (_, data) in self.sets.items()}

    def tally(self, state: TrainState, show: Show) -> Tally:
        """``show`` is told each set's name, the batches done, and their total if that is known."""
        meters: dict[str, Meter] = {}
        for name, (prefix, data) in self.sets.items():
            count = self._counter(prefix.removesuffix("/"), data, show)
            found = tally_of(self._eval_step, state, data, name, self._batches, count).meters
            meters |= {prefix + metric: meter for metric, meter in found.items()}
        return Tally(meters)

    def _counter(self, name: str, data: Iterable[Tree], show: Show) -> Callable[[], None]:
        limits = (limit for limit in (length_of(data), self._batches) if limit is not None)
        total = min(limits, default=None)
        done = itertools.count(1)
        show(name, 0, total)
        return lambda: show(name, next(done), total)


def _named(data: ValData) -> list[tuple[str, str, Any]]:
    """Each set with its name in messages, and the prefix of its metrics."""
    if not isinstance(data, Mapping):
        return [("val_data", "val/", data)]
    if not data:
        raise ValueError("val_data is an empty dict. Give it {name: batches}, or leave it out.")
    odd = [name for name in data if not (isinstance(name, str) and name)]
    if odd:
        raise TypeError(f"The keys of val_data are names for its sets, but one is {odd[0]!r}.")
    return [(f"val_data[{name!r}]", f"val/{name}/", one) for name, one in data.items()]


def _refuse_loaders(data: object, name: str) -> None:
    if not isinstance(data, list | tuple):
        return
    for item in data:
        if isinstance(item, DataLoader | Batches | Wrapper):
            raise TypeError(
                f"{name} holds a loader where a batch should be. For several sets, pass a dict: "
                "val_data={'a': loader_a, 'b': loader_b}. For one, pass the loader itself."
            )


def _moves_on(data: object) -> bool:
    """Whether a pass that is cut short would leave the next one to begin elsewhere."""
    is_one_shot = any(isinstance(part, Iterator) for part in parts_of(data))
    return is_one_shot or (has_own_state(data) and length_of(data) is None)


class _Kept:
    """Keeps a stream's batches, so that validations compare, also with those before a resume."""

    def __init__(self, source: Iterable[Tree]) -> None:
        self.source = source
        self._start: Iterator[Tree] | None = None

    def __iter__(self) -> Iterator[Tree]:
        self._start, fresh = itertools.tee(self.source if self._start is None else self._start)
        return fresh


def _shared_parts(reader: object, data: object, name: str) -> list[Any]:
    """What ``reader`` shares with the training data. Raises if reading it would disturb that."""
    own = {id(part) for part in parts_of(data)}
    shared = [part for part in parts_of(reader) if id(part) in own]
    for part in shared:
        has_place = isinstance(part, Iterable) and has_own_state(part)
        has_workers = isinstance(part, DataLoader) and part.persistent_workers
        is_safe = isinstance(part, Batches | Wrapper)
        if (has_place or has_workers or isinstance(part, Iterator)) and not is_safe:
            raise ValueError(
                f"{name} shares a {type(part).__name__} with the training data, and reading it "
                "within an epoch would move the run's place. Give it a loader of its own."
            )
    return shared
