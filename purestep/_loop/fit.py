"""`fit`: its arguments, the parts of its loop, and what it tells the user."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from purestep._checkpoint import run_directory
from purestep._checkpoint.checkpoint import PathLike
from purestep._checkpoint.handover import Handover
from purestep._checkpoint.run_directory import RunDirectory
from purestep._hosts import hosts_of
from purestep._jit.jit import Jitted, jit
from purestep._loop import resuming
from purestep._loop.config import share_config
from purestep._loop.evaluate import EvalFn
from purestep._loop.feed import Feed, SharedFeed
from purestep._loop.logs import LogWriter
from purestep._loop.loop import Loop
from purestep._loop.progress import Progress, StepFn
from purestep._loop.ranks import ErrorSync, check_orders, check_ranks
from purestep._loop.saving import Checkpointer
from purestep._loop.signals import DeferredSignals
from purestep._loop.state_dicts import Stateful, UserObjects
from purestep._loop.step_metrics import StepMetrics
from purestep._loop.user_hooks import UserHooks
from purestep._loop.validation import HeldOut, ValData, Validation
from purestep._module.generators import kept_generators
from purestep._values import checks
from purestep._values.plain import plain_config
from purestep._values.state import WITHOUT_VALUES, TrainState, require_state
from purestep._values.tree import Tree
from purestep.data._sources import live_source, require_batches
from purestep.hooks._hook import Call, Every, Hook, Run, Trigger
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
    started = time.monotonic()
    require_state(state, "fit(step, state, data)")
    require_batches(data, "data")
    step, eval_step = _steps(step, eval_step, state, compile)
    limits = _limits(epochs, steps, seconds, data)
    nonfinite_limit = _limit("max_nonfinite", max_nonfinite)
    held_out = HeldOut(val_data, step, eval_step, val_batches)
    if not isinstance(validate_every, Every):
        validate_every = Every(epochs=checks.whole_number("validate_every", validate_every))
    save_trigger = _save_trigger(checkpoint_every, run_dir)
    if keep is not None:
        keep = checks.whole_number("keep", keep)
    settings = None if config is None else plain_config(config)
    user_hooks = _hooks(hooks, step)
    loggers = _loggers(loggers, log_every, has_run_dir=run_dir is not None)

    hosts = hosts_of(state)
    check_ranks(hosts, state, data, run_dir, alone)
    for batches in (data, *held_out.data_by_name().values()):
        check_orders(hosts, batches)
    if not hosts.is_first:
        loggers = []
    announcer = _Announcer(loggers, is_silent=not hosts.is_first)
    path = None if run_dir is None else checks.as_path(run_dir)
    directory = None if path is None else RunDirectory(path, keep, hosts)

    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_generators())
        if directory is not None:
            hosts.on_first(lambda: stack.enter_context(run_directory.locked(directory.path)))
            if hosts.size > 1:
                directory.require_shared()

        # A step that donates must not take the caller's memory, so the run has a copy.
        # No variable here may keep either state, or it would outlive the first step.
        was_returned = resuming.is_as_returned(state, path)
        handover = Handover(state)
        del state
        state, start = resuming.choose(directory, handover.take(evict=True), was_returned)
        progress = Progress(state, path, limits.epochs, limits.steps)
        del state
        stack.push(functools.partial(_attach_to_error, progress))

        signals = DeferredSignals(is_saved=directory is not None, ranks=hosts.size)
        feed_class = Feed if hosts.size == 1 else SharedFeed
        feed = feed_class(progress, signals, data)
        logs = [LogWriter(logger, progress.members) for logger in loggers]
        hook_caller = UserHooks(progress, signals, user_hooks)
        validation = Validation(progress, held_out, validate_every, logs)
        validation.check_sharing(data, hook_caller.validation_data())
        checkpoints = None
        if directory is not None:
            length = feed.position.length
            checkpoints = Checkpointer(progress, directory, save_trigger, length, start.launch)
        loop = Loop(
            step=functools.partial(step, observe=True) if hook_caller.need_last_batch else step,
            flush=getattr(step, "flush", None),
            progress=progress,
            feed=feed,
            hooks=hook_caller,
            metrics=StepMetrics(progress, logs, nonfinite_limit),
            logs=logs,
            validation=validation,
            checkpoints=checkpoints,
            objects=UserObjects(hosts, _stateful(user_hooks, [step, eval_step], logs)),
            signals=signals,
            errors=ErrorSync(hosts),
            deadline=started + limits.seconds,
        )

        run = progress.run
        if start.loop_state is not None:
            run._is_resumed = True
            hosts.attempt(functools.partial(loop.load_state_dict, start.loop_state))
        announcer.before(progress, start)
        share_config(progress, settings, announcer.say)
        loop.run()
        announcer.after(loop, start, limits.seconds)

        state = run.state
        resuming.note_returned(state, path)
        return state, run.history + progress.history.unfinished


class _Limits(NamedTuple):
    """Infinite where there is no limit."""

    epochs: float
    steps: float
    seconds: float


def _steps(
    step: StepFn, eval_step: EvalFn | None, state: TrainState, compile: bool | None
) -> tuple[StepFn, EvalFn | None]:
    """The training and the evaluation step, compiled if that is asked for."""
    if not callable(step):
        raise TypeError(f"step must be a function, but is a {type(step).__name__}.")
    if state.device.type == "meta" and hasattr(step, "flush"):  # its metrics could not be read
        raise ValueError(WITHOUT_VALUES)
    if compile is None:
        compile = state.device.type == "cuda"
    if compile and not isinstance(step, Jitted):
        step = jit(step, donate=True)
    if compile and eval_step is not None and not isinstance(eval_step, Jitted):
        eval_step = jit(eval_step)
    return step, eval_step


def _limits(epochs: int | None, steps: int | None, seconds: float | None, data: object) -> _Limits:
    if steps is None and seconds is None:
        if live_source(data) is not None:
            raise ValueError("from_state's data is endless, so fit needs steps= or seconds=.")
        if epochs is None:
            epochs = 1
    return _Limits(
        epochs=_limit("epochs", epochs, least=0),
        steps=_limit("steps", steps, least=0),
        seconds=math.inf if seconds is None else checks.finite_number("seconds", seconds),
    )


def _save_trigger(checkpoint_every: Every | int | None, run_dir: object) -> Trigger | None:
    if checkpoint_every is None:
        return None
    if run_dir is None:
        raise ValueError("checkpoint_every needs a run_dir to write to.")
    return Trigger(checkpoint_every, "checkpoint_every")


def _limit(name: str, value: int | None, least: int = 1) -> float:
    if value is None:
        return math.inf
    return checks.whole_number(name, value, least)


def _loggers(loggers: Any, log_every: Every | int, has_run_dir: bool) -> Sequence[Logger]:
    log_every = Trigger(log_every, "log_every").every
    if loggers is None and has_run_dir:
        return [Console(log_every), TensorBoard(every=log_every)]
    if loggers is None:
        return [Console(log_every)]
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


def _stateful(
    hooks: list[Hook], steps: list[object], logs: list[LogWriter]
) -> list[tuple[str, Stateful]]:
    """The user's objects whose state a checkpoint keeps, each with the name of its class."""
    # A compiled step that turns to running eagerly computes other bits from then on.
    compiled = [step for step in steps if isinstance(step, Jitted)]
    own: list[Stateful] = [*hooks, *compiled]
    named = [(type(stateful).__name__, stateful) for stateful in own]
    return [*named, *((type(log.logger).__name__, log) for log in logs)]


def _attach_to_error(progress: Progress, kind: object, error: Any, trace: object) -> None:
    """Keeps the training of a run that an exception ends."""
    if error is None:
        return
    error.state = progress.latest_state()
    error.history = list(progress.run.history)
    if error.state is not None and int(error.state.step):
        error.add_note(
            f"The state of step {int(error.state.step)} is in error.state, and the history in "
            "error.history. In a notebook: import sys; state = sys.last_value.state"
        )


class _Announcer:
    """Tells the user how a run begins and ends: on its `Console`, or else through ``logging``."""

    def __init__(self, loggers: Sequence[Logger], is_silent: bool) -> None:
        self._console = next((one for one in loggers if isinstance(one, Console)), None)
        self._is_silent = is_silent
        self._first_step = 0

    def say(self, message: str) -> None:
        if self._is_silent:
            return
        if self._console is None:
            logging.getLogger("purestep").warning("purestep: %s", message)
            return
        with contextlib.suppress(OSError, ValueError):  # a closed stream must not lose the run
            self._console.say(message)

    def before(self, progress: Progress, start: resuming.Start) -> None:
        run = progress.run
        self._first_step = run.step
        if start.folder is not None:
            self.say(f"Resuming from {start.folder}, at step {run.step}.")
        for line in start.news:
            self.say(line)
        if progress.is_finished():
            place = f"step {run.step} and has finished {run.epoch} epochs"
            self.say(f"Nothing to do: epochs and steps are totals, and the run is at {place}.")

    def after(self, loop: Loop, start: resuming.Start, seconds: float) -> None:
        run = loop.progress.run
        has_trained = run.step > self._first_step
        has_console = self._console is not None

        # A resumed run that took no step would be a riddle, so that is told even without a console.
        reason = _why_early(loop, seconds)
        was_idle = start.folder is not None and not has_trained
        if reason and (has_console or was_idle):
            self.say(f"Stopped at step {run.step}: {reason}.")
        if has_trained and has_console:
            saved = "" if run.run_dir is None else f", and in {run.run_dir}"
            self.say(
                f"The trained weights are in the state that fit returns{saved}. Your module is "
                "unchanged: ps.to_module(model, state) gives a trained copy."
            )


def _why_early(loop: Loop, seconds: float) -> str | None:
    """What has ended the run short of its epochs and steps, unless a hook gave no reason."""
    run = loop.progress.run
    if loop.progress.is_finished():
        return None
    if loop.is_out_of_time and not run._stopping:
        return f"this call has used its seconds={seconds:g}"
    return run._stop_reason
