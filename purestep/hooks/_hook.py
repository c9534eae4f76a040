"""What a hook is, what it sees, and when it runs."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from purestep._checkpoint import checkpoint
from purestep._checkpoint.checkpoint import PathLike
from purestep._hosts import hosts_of
from purestep._module.gathering import placement_of
from purestep._values import checks
from purestep._values.meters import Meter
from purestep._values.plain import flattened
from purestep._values.state import CURSOR, TrainState, counter
from purestep._values.tree import Tree

_ONLY_OBSERVE = "Hooks only observe. To change the state between epochs, use Hook.revise."


class LastBatch(NamedTuple):
    """The latest step's data, for hooks with ``needs_last_batch = True``.

    Attributes:
        batch: As the loader gave it, on the device, with its original target.
        sample: As the loss saw it, after ``augment``.
        output: What the model returned. A dict by submodule if the loss called several and not
            the model itself, and a dict by phase with named phases.
        loss: The loss; a dict by phase with named phases.
        fetch_time: Seconds spent waiting for the loader.
    """

    batch: Tree
    sample: Tree
    output: Tree
    loss: Any
    fetch_time: float


class Run:
    """What a hook sees of a run.

    Attributes:
        step: Steps taken.
        epoch: Epochs finished.
        batch: Batches taken from the current epoch.
        examples: Examples in the latest step.
        metrics: The latest step's metrics. They are on the device, so reading one waits for it.
        history: A dict of floats for each finished epoch, or for each validation if those are
            measured in steps, samples or seconds.
        meters: The meters of the latest validation or epoch.
        last_batch: A `LastBatch`, if a hook has asked for it.
        run_dir: The run's folder, or None.
        config: The ``config`` of `fit`, as dicts, lists, text and numbers. Empty without one.
        total_steps: The step at which the run will end, if that is known.
    """

    def __init__(self, state: TrainState, run_dir: Path | None) -> None:
        self._state = state
        # Asked once, as to read a field after a compiled step would unpack the state, and that
        # doubles a small step's time.
        self._sharing_hosts = hosts_of(state) if placement_of(state) else None
        self._loggers: list[Callable[..., None]] = []
        self._stopping = False
        self._has_failed = False
        self._stop_reason: str | None = None
        self._validate_every = 1
        # Whether the history has an entry for each epoch, or else for each validation.
        self._follows_epochs = True
        self._is_resumed = False
        self._is_final = False  # in the validation at the run's end, which no checkpoint has
        self._last_epoch: Mapping[str, float] = {}
        self._claimed: set[Path] = set()  # the folders of KeepBest hooks
        self._write = checkpoint.write  # with a run_dir, that of its `RunDirectory`
        self.step = int(state.step)
        self.epoch = int(state.epoch)
        self.batch = int(state.counters.get(CURSOR, 0))
        self.examples = 0
        self.metrics: Mapping[str, Any] = {}
        self.history: list[dict[str, float]] = []
        self.meters: Mapping[str, Meter] = {}
        self.last_batch: LastBatch | None = None
        self.run_dir = run_dir
        self.config: Mapping[str, Any] = {}
        self.total_steps: int | None = None

    @property
    def state(self) -> TrainState:
        """The current state. The next step may reuse its memory, so keep only a ``clone()``."""
        return self._state.replace(counters=self._state.counters | {CURSOR: counter(self.batch)})

    @state.setter
    def state(self, value: TrainState) -> None:
        raise AttributeError(_ONLY_OBSERVE)

    def stop(self, reason: str | None = None) -> None:
        """End the run before its next step. It is saved as usual.

        With a ``reason``, `fit` says "Stopped at step N: " and those words.
        """
        self._stopping = True
        self._stop_reason = reason or self._stop_reason

    def log(self, values: Mapping[str, Any]) -> None:
        """Send every logger numbers, text, or images of [C, H, W] or [N, C, H, W] in [0, 1].

        Dicts may be nested: ``{"norm": {"head": 2.0}}`` is logged as ``norm/head``.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"run.log takes {{name: value}}, not a {type(values).__name__}.")
        values = flattened(values, "The dict given to run.log")
        for write in self._loggers:
            write(self.step, values)


class Hook:
    """Observes a run. Override the methods that you need.

    A plain function of the `Run` is also a hook. It runs after each step, and stops the run by
    returning True. Random numbers that a hook draws do not disturb training.

    Attributes:
        needs_last_batch: Whether to fill in ``run.last_batch``.
        prepares_validation: Whether `revise` goes with validations, also those within an epoch.

    >>> class Largest(ps.hooks.Hook):
    ...     def on_epoch_end(self, run):
    ...         run.log({"largest": max(p.abs().max() for p in run.state.params.values())})
    """

    needs_last_batch = False
    prepares_validation = False

    def __init_subclass__(cls) -> None:
        events = [name for name in vars(Hook) if name.startswith("on_")]
        unknown = [name for name in vars(cls) if name.startswith("on_") and name not in events]
        if unknown:
            checks.warn(
                f"fit never calls {cls.__name__}.{unknown[0]}. It calls {', '.join(events)}."
            )

    def on_start(self, run: Run) -> None:
        """When `fit` begins, after a checkpoint has been loaded."""

    def on_epoch_start(self, run: Run) -> None:
        """Before an epoch's first step."""

    def on_step(self, run: Run) -> None:
        """After each step."""

    def revise(self, state: TrainState) -> TrainState:
        """The one chance to change the state: after an epoch's last step, before validation."""
        return state

    def on_validation(self, run: Run) -> None:
        """After each validation, which is ``run.history[-1]``."""

    def on_epoch_end(self, run: Run) -> None:
        """After an epoch, and after its validation if it has one."""

    def on_end(self, run: Run) -> None:
        """When `fit` ends, also by an error."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep for this hook: tensors, numbers, strings and containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Every:
    """How often: give one of the four.

    ``samples`` is due when one more batch like the last would exceed it.

    >>> hook = ps.hooks.Call(lambda run: print(run.step), ps.hooks.Every(seconds=60))
    """

    steps: int | None = None
    samples: int | None = None
    epochs: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if len(given) != 1:
            raise TypeError("Every takes exactly one of steps=, samples=, epochs= and seconds=.")
        if self.seconds is not None:
            checks.finite_number("seconds", self.seconds)
        else:
            checks.whole_number(*given.popitem())


class Trigger:
    """Tells when an `Every` is due. A whole number means steps."""

    def __init__(self, every: Every | int, name: str = "every") -> None:
        if not isinstance(every, Every):
            every = Every(steps=checks.whole_number(name, every))
        self.every = every
        self.restart()

    def restart(self) -> None:
        self.samples = 0
        self._last = time.monotonic()

    def after_step(self, run: Run) -> bool:
        every = self.every
        if every.steps is not None:
            return run.step % every.steps == 0
        if every.samples is not None:
            self.samples += run.examples
            due = self.samples + run.examples > every.samples
        elif every.seconds is not None:
            due = time.monotonic() - self._last >= every.seconds
            if run._sharing_hosts is not None:  # to read a sharded state takes all ranks
                (due,) = run._sharing_hosts.agree(due)
        else:
            return False
        if due:
            self.restart()
        return due

    def after_epoch(self, run: Run) -> bool:
        return self.every.epochs is not None and run.epoch % self.every.epochs == 0


def output_path(hook: str, path: PathLike | None, run: Run, name: str) -> Path:
    """Where a hook writes: to the path that it was given, or under a name in the run's folder."""
    if path is None and run.run_dir is None:
        raise ValueError(f"{hook} needs a path, or a run_dir in fit.")
    return checks.as_path(path or f"{run.run_dir}/{name}")


def overrides(hook: Hook, method: str) -> bool:
    return any(method in vars(base) for base in type(hook).__mro__ if base is not Hook)


def obey(answer: Any, run: Run) -> None:
    """Stop the run if a hook has returned True."""
    if isinstance(answer, TrainState):
        raise AttributeError(_ONLY_OBSERVE)
    is_flag = getattr(answer, "shape", None) == () and "bool" in str(answer.dtype)
    if answer is True or (is_flag and answer):
        run.stop()


class Call(Hook):
    """Calls ``function(run)`` now and then. It stops the run by returning True.

    >>> hook = ps.hooks.Call(lambda run: float(run.metrics["loss"]) < 0.01, every=100)
    """

    def __init__(
        self,
        function: Callable[[Run], object],
        every: Every | int = 1,
        *,
        needs_last_batch: bool = False,
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                "A hook must be an instance of ps.hooks.Hook or a function of the run, not "
                f"{function!r:.60}."
            )
        self._function = function
        self._trigger = Trigger(every)
        self.needs_last_batch = needs_last_batch

    def on_step(self, run: Run) -> None:
        if self._trigger.after_step(run):
            obey(self._function(run), run)

    def on_epoch_end(self, run: Run) -> None:
        if self._trigger.after_epoch(run):
            obey(self._function(run), run)

    def on_end(self, run: Run) -> None:
        self._trigger.restart()

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self._trigger.samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trigger.samples = state["samples"]
