"""`fit`: its arguments, its observers, and resuming."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from purestep._checkpoint import run_directory
from purestep._checkpoint.checkpoint import PathLike
from purestep._checkpoint.handover import Handover
from purestep._checkpoint.run_directory import RunDirectory
from purestep._hosts import hosts_of
from purestep._jit.jit import Jitted, jit
from purestep._loop import resuming
from purestep._loop.config import share_config
from purestep._loop.evaluate import EvalFn
from purestep._loop.feed import Bookmark, Feed
from purestep._loop.held_out import HeldOut, ValData
from purestep._loop.loop import train
from purestep._loop.observers import Observers
from purestep._loop.observers.agenda import Agenda
from purestep._loop.observers.divergence import Divergence
from purestep._loop.observers.epoch import Flush
from purestep._loop.observers.logs import Channel
from purestep._loop.observers.metrics import Metrics
from purestep._loop.observers.saving import Saving
from purestep._loop.observers.signals import DeferredSignals
from purestep._loop.observers.timing import Stopwatch
from purestep._loop.observers.users import UserHooks
from purestep._loop.observers.validation import Validation, ValidationClock
from purestep._loop.progress import Progress, StepFn
from purestep._loop.ranks import SharedFeed, check_orders, check_ranks
from purestep._module.generators import kept_generators
from purestep._values import checks
from purestep._values.plain import plain_config
from purestep._values.state import WITHOUT_VALUES, TrainState, require_state
from purestep._values.tree import Tree
from purestep.data._sources import live_source, require_batches
from purestep.hooks._hook import Cadence, Call, Every, Hook, Run
from purestep.loggers import Console, Logger, TensorBoard


def fit(
    step: StepFn,
    state: TrainState,
    data: Iterable[Tree],
    *,
    epochs: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    val_data: ValData | None = None,
    val_batches: int | None = None,
    eval_step: EvalFn | None = None,
    validate_every: Every | int = 1,
    run_dir: PathLike | None = None,
    checkpoint_every: Every | int | None = None,
    keep: int | None = 3,
    hooks: Sequence[Hook | Callable[[Run], object]] = (),
    loggers: Sequence[Logger] | None = None,
    log_every: Every | int = 50,
    config: object = None,
    max_nonfinite: int | None = 10,
    compile: bool | None = None,
    alone: bool = False,
) -> tuple[TrainState, list[dict[str, float]]]:
    """Run a step over data. Returns the last state, and the history.

    The history has a dict of floats for each epoch, or for each validation if ``validate_every``
    is in steps, samples or seconds.

    ``epochs`` and ``steps`` are totals, so the same call with the same ``run_dir`` resumes and
    finishes the same run, bit for bit. The caller's ``state`` stays valid. If it is on a GPU, it
    waits in the host's memory until it is next read, to leave the room to the run.

    Any exception that ends the run, Ctrl-C too, has the latest ``error.state`` and the
    ``error.history``.

    Args:
        step: ``step(state, batch) -> (state, metrics)``, compiled or not.
        state: Where to start, unless ``run_dir`` has a checkpoint of a later step.
        data: Any iterable of batches. They are moved to the state's device.
        epochs: Stop when this many epochs are finished. Without any other limit, 1.
        steps: Stop at this step. An unfinished epoch gets a last entry in the history.
        seconds: Stop when this call has run for so long. The next call gets as long again.
        val_data: Batches to evaluate, reported as ``"val/<metric>"``. Or a dict of several sets,
            reported as ``"val/<name>/<metric>"``.
        val_batches: Evaluate only so many batches of each set.
        eval_step: What to evaluate them with. By default ``step.evaluate``.
        validate_every: In epochs, or an `Every`.
        run_dir: A folder for checkpoints and TensorBoard's logs.
        checkpoint_every: In steps, or an `Every`. By default with each epoch and validation, at
            least every 10 minutes, and every 500 steps of data without a length. Always at the end.
        keep: How many checkpoints to keep. None keeps all.
        hooks: `Hook` objects, or functions of the `Run` to call after each step.
        loggers: In place of the default `Console` and, with a ``run_dir``, `TensorBoard`.
        log_every: The interval of the default loggers, in steps, or an `Every`.
        config: The run's settings, for the record: a dict, a dataclass or a namespace. They go to
            ``config.json`` in ``run_dir``, to TensorBoard's HParams, to W&B and to ``run.config``.
        max_nonfinite: Raise FloatingPointError after this many non-finite steps in a row.
        compile: Whether to `jit` the step, with donation. By default only on CUDA.
        alone: Among several processes, train a state without ``parallel=`` on purpose.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).pow(2).mean(), optim.sgd(0.1))
    >>> state, history = ps.fit(step, init(), [torch.ones(4, 2)] * 5, epochs=2, loggers=[])
    >>> int(state.step), history[1]["loss"] < history[0]["loss"]
    (10, True)
    """
    if seconds is None:
        allowed = math.inf
    else:
        allowed = checks.finite_number("seconds", seconds)
    deadline = time.monotonic() + allowed
    require_state(state, "fit(step, state, data)")
    require_batches(data, "data")
    if not callable(step):
        raise TypeError(f"step must be a function, but is a {type(step).__name__}.")
    if run_dir is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs a run_dir to write to.")
    if state.device.type == "meta" and hasattr(step, "flush"):  # its metrics could not be read
        raise ValueError(WITHOUT_VALUES)
    if state.device.type == "cuda" if compile is None else compile:
        if not isinstance(step, Jitted):
            step = jit(step, donate=True)
        if eval_step is not None and not isinstance(eval_step, Jitted):
            eval_step = jit(eval_step)
    if steps is None and seconds is None and live_source(data) is not None:
        raise ValueError("from_state's data is endless, so fit needs steps= or seconds=.")
    if epochs is None and steps is None and seconds is None:
        epochs = 1
    limits = _limit("epochs", epochs, least=0), _limit("steps", steps, least=0)
    held_out = HeldOut(val_data, step, eval_step, val_batches)
    if not isinstance(validate_every, Every):
        validate_every = Every(epochs=checks.whole_number("validate_every", validate_every))
    validations = Cadence(validate_every)
    saves = None
    if checkpoint_every is not None:
        saves = Cadence(checkpoint_every, "checkpoint_every")
    divergence = Divergence(_limit("max_nonfinite", max_nonfinite))
    if keep is not None:
        keep = checks.whole_number("keep", keep)
    settings = None if config is None else plain_config(config)
    hosts = hosts_of(state)
    check_ranks(hosts, state, data, run_dir, alone)
    for batches in (data, *(one for _, one in held_out.sets.values())):
        check_orders(hosts, batches)
    path = None if run_dir is None else checks.as_path(run_dir)
    directory = None if path is None else RunDirectory(path, keep, hosts)
    loggers = _loggers(loggers, log_every, directory is not None)
    if not hosts.is_first:
        loggers = []
    hooks = _hooks(hooks, step)

    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_generators())
        if directory is not None:
            hosts.on_first(lambda: stack.enter_context(run_directory.locked(directory.path)))
        if directory is not None and hosts.size > 1:
            directory.require_shared()
        was_returned = resuming.is_as_returned(state, path)
        # A step that donates must not take the caller's memory, so the run has a copy.
        handover = Handover(state)
        del state
        state, launch, folder, saved, news = resuming.start(
            directory, handover.take(evict=True), was_returned
        )
        progress = Progress(state, path, *limits)
        del state  # or it would outlive the first step
        stack.push(functools.partial(_keep_the_training, progress))

        channels = [Channel(logger, progress.members) for logger in loggers]
        compiled = [function for function in (step, eval_step) if isinstance(function, Jitted)]
        users = UserHooks(progress, hooks, channels, compiled)  # type: ignore[arg-type]
        is_watched = bool(users.listeners("on_step"))
        signals = DeferredSignals(progress)
        stopwatch = Stopwatch(progress.device)
        feed = (Feed if hosts.size == 1 else SharedFeed)(progress, signals, data, is_watched)
        agenda = Agenda(progress, signals, feed.position, channels, saves, validations, deadline)
        metrics = Metrics(progress, agenda, stopwatch, divergence, channels)
        observers = Observers()
        observers += [
            signals,  # ends last, and so delivers a signal when all is saved and closed
            stopwatch,  # before any work that is not the step's
            feed,
            ValidationClock(progress, validations),  # before any hook can raise
            Flush(progress, step, metrics),  # so that hooks revise an updated state
            *channels,  # open while any hook can log
            users,
            agenda,  # after the hooks, which may ask to stop
            metrics,
            divergence,
            Validation(progress, held_out, feed.position, metrics, users, channels, observers),
            Bookmark(progress, feed),  # ends before any that might read the same data
        ]
        if directory is not None:  # last, so that it saves what all others have done
            saving = Saving(progress, directory, observers, agenda, metrics, divergence, launch)
            observers.append(saving)
        stack.callback(observers.clear)  # they refer to each other, and to the run's tensors

        run = progress.run
        if saved is not None:
            run._is_resumed = True
            hosts.attempt(lambda: observers.load_state_dict(saved))
        if folder is not None and hosts.is_first:
            _say(loggers, f"Resuming from {folder}, at step {run.step}.")
        for line in news if hosts.is_first else ():
            _say(loggers, line)
        if progress.is_finished() and hosts.is_first:
            place = f"step {run.step} and has finished {run.epoch} epochs"
            _say(loggers, f"Nothing to do: epochs and steps are totals, and the run is at {place}.")
        share_config(progress, settings, functools.partial(_say, loggers))
        progress.keeps_last_batch = users.needs_last_batch
        if users.needs_last_batch:
            step = functools.partial(step, observe=True)
        first_step = run.step
        train(progress, progress.exchanging(stopwatch.timed(step, progress)), feed, observers)
        reason = _why_early(progress, allowed)
        if reason and hosts.is_first:
            was_idle = folder is not None and run.step == first_step
            if was_idle or any(isinstance(logger, Console) for logger in loggers):
                _say(loggers, f"Stopped at step {run.step}: {reason}.")
        if run.step > first_step and any(isinstance(logger, Console) for logger in loggers):
            _say(loggers, _where_the_weights_are(progress))
        resuming.note_returned(state := run.state, path)
        return state, run.history + progress.unfinished


def _where_the_weights_are(progress: Progress) -> str:
    run_dir = progress.run.run_dir
    saved = "" if run_dir is None else f", and in {run_dir}"
    return (
        f"The trained weights are in the state that fit returns{saved}. Your module is unchanged: "
        "ps.to_module(model, state) gives a trained copy."
    )


def _keep_the_training(progress: Progress, kind: object, error: Any, trace: object) -> None:
    if error is None:
        return
    error.state, error.history = progress.latest_state(), list(progress.run.history)
    if error.state is not None and int(error.state.step):
        error.add_note(
            f"The state of step {int(error.state.step)} is in error.state, and the history in "
            "error.history. In a notebook: import sys; state = sys.last_value.state"
        )


def _why_early(progress: Progress, seconds: float) -> str | None:
    """What has ended the run short of its epochs and steps, unless it was a hook of the user's."""
    if progress.is_finished():
        return None
    if progress.is_out_of_time and not progress.run._stopping:
        return f"this call has used its seconds={seconds:g}"
    return progress.run._stop_reason


def _limit(name: str, value: int | None, least: int = 1) -> float:
    if value is None:
        return math.inf
    return checks.whole_number(name, value, least)


def _loggers(loggers: Any, log_every: Every | int, has_run_dir: bool) -> Sequence[Logger]:
    log_every = Cadence(log_every, "log_every").every
    if loggers is None:
        return [Console(log_every), *([TensorBoard(every=log_every)] if has_run_dir else [])]
    if not isinstance(loggers, Sequence):
        raise TypeError(f"loggers must be a list, but is a {type(loggers).__name__}.")
    for logger in loggers:
        if not isinstance(logger, Logger):
            raise TypeError(f"loggers must hold ps.loggers.Logger objects, not {logger!r:.60}.")
        if logger._needs_run_dir and not has_run_dir:
            raise ValueError(f"{type(logger).__name__} needs a path, or a run_dir in fit.")
    return loggers


def _hooks(given: Any, step: StepFn) -> list[Hook]:
    if not isinstance(given, Iterable):
        raise TypeError(f"hooks must be a list, but is a {type(given).__name__}.")
    given = list(given)
    if any(isinstance(hook, Logger) for hook in given):
        raise TypeError("hooks holds a logger. Pass it in loggers=[...].")
    hooks = [hook if isinstance(hook, Hook) else Call(hook) for hook in given]
    if any(hook.needs_last_batch for hook in hooks):
        try:
            inspect.signature(step).bind(None, None, observe=True)
        except TypeError:
            raise TypeError(
                "A hook needs the last batch, so fit calls step(state, batch, observe=True). "
                "Give your step that keyword, and pass it on to make_step's or to differentiate."
            ) from None
    return hooks


def _say(loggers: Iterable[Logger], message: str) -> None:
    console = next((logger for logger in loggers if isinstance(logger, Console)), None)
    if console is None:
        logging.getLogger("purestep").warning("purestep: %s", message)
    else:
        with contextlib.suppress(OSError, ValueError):  # a closed stream must not lose the run
            console.say(message)
