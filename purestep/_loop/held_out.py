"""The data that `fit` validates on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from purestep._loop.evaluate import EvalFn, tally_of
from purestep._loop.tally import Tally
from purestep._values import checks
from purestep._values.meters import Meter
from purestep._values.state import TrainState
from purestep._values.tree import Tree
from purestep.data import _Batches, _Wrapper
from purestep.data._sources import has_own_state, length_of, parts_of, require_batches

ValData = Iterable[Tree] | Mapping[str, Iterable[Tree]]
Show = Callable[[str, int, int | None], None]


class HeldOut:
    """The validation sets, and the step that evaluates them.

    Attributes:
        sets: Each under the words that name it in an error, with the prefix of its metrics.
    """

    def __init__(
        self, data: ValData | None, step: Any, eval_step: EvalFn | None, batches: int | None
    ) -> None:
        self.sets: dict[str, tuple[str, Iterable[Tree]]] = {}
        if batches is None:
            self._batches = None
        else:
            self._batches = checks.whole_number("val_batches", batches)
        self._eval_step: Any = eval_step or getattr(step, "evaluate", None)
        if data is None:
            if eval_step is not None or batches is not None:
                given = "val_batches" if eval_step is None else "eval_step"
                raise ValueError(f"{given} needs val_data to run on.")
            return
        for name, prefix, one in _named(data):
            require_batches(one, name)
            _refuse_loaders(one, name)
            is_kept = batches is not None and _moves_on(one)
            self.sets[name] = prefix, _Kept(one) if is_kept else one
        if self._eval_step is None:
            raise ValueError(
                "With a hand-written step, val_data needs eval_step=ps.make_eval(...)."
            )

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
    if not isinstance(data, Mapping):
        return [("val_data", "val/", data)]
    if not data:
        raise ValueError("val_data is an empty dict. Give it {name: batches}, or leave it out.")
    odd = [name for name in data if not (isinstance(name, str) and name)]
    if odd:
        raise TypeError(f"The keys of val_data are names for its sets, but one is {odd[0]!r}.")
    return [(f"val_data[{name!r}]", f"val/{name}/", one) for name, one in data.items()]


def _refuse_loaders(data: object, name: str) -> None:
    for item in data if isinstance(data, list | tuple) else ():
        if isinstance(item, DataLoader | _Batches | _Wrapper):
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


def shared_parts(reader: object, data: object, name: str) -> list[Any]:
    """What ``reader`` shares with the training data. Raises if reading it would disturb that."""
    own = {id(part) for part in parts_of(data)}
    shared = [part for part in parts_of(reader) if id(part) in own]
    for part in shared:
        has_place = isinstance(part, Iterable) and has_own_state(part)
        has_workers = isinstance(part, DataLoader) and part.persistent_workers
        is_safe = isinstance(part, _Batches | _Wrapper)
        if (has_place or has_workers or isinstance(part, Iterator)) and not is_safe:
            raise ValueError(
                f"{name} shares a {type(part).__name__} with the training data, and reading it "
                "within an epoch would move the run's place. Give it a loader of its own."
            )
    return shared
