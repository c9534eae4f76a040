"""`fit`: its arguments, its defaults, and resuming."""

from __future__ import annotations

import contextlib
import inspect
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from purestep._jit.jit import Jitted, jit
from purestep._loop import run_directory
from purestep._loop.checkpoint import PathLike
from purestep._loop.console import Console
from purestep._loop.evaluate import EvalFn, first_seed
from purestep._loop.feed import require_batches
from purestep._loop.group import group_of
from purestep._loop.handover import Handover
from purestep._loop.hook import Cadence, Every, Hook, Run
from purestep._loop.logger import Logger
from purestep._loop.loop import Loop, Plan, StepFn
from purestep._loop.observers import Observers
from purestep._loop.rank_checks import check_ranks
from purestep._loop.run_directory import RunDirectory
from purestep._loop.tensorboard import TensorBoard
from purestep._values import checks, randomness, tree
from purestep._values.state import TrainState, counter, population_size, require_state
from purestep._values.tree import Tree


def fit(
    step: StepFn,
    state: TrainState,
    data: Iterable[Tree],
    *,
    epochs: int | None = None,
    steps: int | None = None,
    val_data: Iterable[Tree] | None = None,
    eval_step: EvalFn | None = None,
    validate_every: int = 1,
    run_dir: PathLike | None = None,
    checkpoint_every: Every | int | None = None,
    keep: int | None = 3,
    hooks: Sequence[Hook | Callable[[Run], object]] = (),
    loggers: Sequence[Logger] | None = None,
    log_every: Every | int = 50,
    max_nonfinite: int | None = 10,
    compile: bool | None = None,
) -> tuple[TrainState, list[dict[str, float]]]:
    """Run a step over data. Returns the last state, and a dict of floats for each epoch.

    ``epochs`` and ``steps`` are totals, so the same call with the same ``run_dir`` resumes and
    finishes the same run, bit for bit. The caller's ``state`` stays valid. If it is on a GPU, it
    waits in the host's memory until it is next read, to leave the room to the run.

    Args:
        step: ``step(state, batch) -> (state, metrics)``, compiled or not.
        state: Where to start, unless ``run_dir`` has a checkpoint.
        data: Any iterable of batches. They are moved to the state's device.
        epochs: Stop when this many epochs are finished. Without ``steps`` either, 1.
        steps: Stop at this step. An unfinished epoch gets a last entry in the history.
        val_data: Batches to evaluate after an epoch, reported as ``"val/<name>"``.
        eval_step: What to evaluate them with. By default ``step.evaluate``.
        validate_every: In epochs.
        run_dir: A folder for checkpoints and TensorBoard's logs.
        checkpoint_every: In steps, or an `Every`. By default each epoch; always at the end.
        keep: How many checkpoints to keep. None keeps all.
        hooks: `Hook` objects, or functions of the `Run` to call after each step.
        loggers: In place of the default `Console` and, with a ``run_dir``, `TensorBoard`.
        log_every: The window of the default loggers, in steps, or an `Every`.
        max_nonfinite: Raise FloatingPointError after this many non-finite steps in a row.
        compile: Whether to `jit` the step, with donation. By default only on CUDA.

    >>> init, step = ps.make_step(nn.Linear(2, 1), lambda m, x: m(x).pow(2).mean(), optim.sgd(0.1))
    >>> state, history = ps.fit(step, init(), [torch.ones(4, 2)] * 5, epochs=2, loggers=[])
    >>> int(state.step), history[1]["loss"] < history[0]["loss"]
    (10, True)
    """
    require_state(state, "fit(step, state, data)")
    require_batches(data, "data")
    if not callable(step):
        raise TypeError(f"step must be a function, but is a {type(step).__name__}.")
    if run_dir is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs a run_dir to write to.")
    if state.device.type == "cuda" if compile is None else compile:
        step = step if isinstance(step, Jitted) else jit(step, donate=True)
        if eval_step is not None and not isinstance(eval_step, Jitted):
            eval_step = jit(eval_step)
    plan = Plan(
        step,
        _limit("epochs", 1 if epochs is None and steps is None else epochs),
        _limit("steps", steps),
        _eval_step(step, eval_step, val_data),
        val_data,
        checks.whole_number("validate_every", validate_every),
        Cadence(
            Every(epochs=1) if checkpoint_every is None else checkpoint_every, "checkpoint_every"
        ),
        max_nonfinite
        if max_nonfinite is None
        else checks.whole_number("max_nonfinite", max_nonfinite),
    )
    keep = keep if keep is None else checks.whole_number("keep", keep)
    group = group_of(state)
    check_ranks(group, state, data, run_dir)
    directory = None if run_dir is None else RunDirectory(Path(run_dir), keep, group)
    if not isinstance(loggers, Sequence | None):
        raise TypeError(f"loggers must be a list, but is a {type(loggers).__name__}.")
    log_every = Cadence(log_every, "log_every").every
    if loggers is None:
        loggers = [Console(log_every), *([TensorBoard(every=log_every)] if directory else [])]
    if run_dir is None and (
        homeless := [x for x in loggers if getattr(x, "_needs_run_dir", False)]
    ):
        raise ValueError(f"{type(homeless[0]).__name__} needs a path, or a run_dir in fit.")
    loggers = loggers if group.rank == 0 else []
    observers = _observers(step, hooks, loggers, state)

    with contextlib.ExitStack() as stack:
        stack.callback(randomness.set_generator_states, randomness.generator_states())
        if directory is not None:
            group.on_first(lambda: stack.enter_context(run_directory.locked(directory.path)))
        # A step that donates must not take the caller's memory, so the run has a copy.
        handover = Handover(state)
        del state
        state = handover.take(evict=True)
        folder, saved_run = None, None
        if directory is not None:
            folder, state, saved_run = _resumed(directory, state)
        loop = Loop(plan, state, data, observers, directory)
        del state  # or it would outlive the first step
        if directory is not None and folder is not None:
            directory.set_aside_after(folder)
            if saved_run is not None:
                loop.load_state_dict(saved_run)
            if group.rank == 0:
                _say(loggers, f"Resuming from {folder}, at step {loop.run.step}.")
        if loop.is_finished() and group.rank == 0:
            place = f"step {loop.run.step} and has finished {loop.run.epoch} epochs"
            _say(loggers, f"Nothing to do: epochs and steps are totals, and the run is at {place}.")
        return loop()


def _limit(name: str, value: int | None) -> float:
    return math.inf if value is None else checks.whole_number(name, value, least=0)


def _eval_step(
    step: StepFn, given: EvalFn | None, val_data: Iterable[Tree] | None
) -> EvalFn | None:
    if val_data is None:
        if given is not None:
            raise ValueError("eval_step needs val_data to run on.")
        return None
    require_batches(val_data, "val_data")
    if given is None and not hasattr(step, "evaluate"):
        raise ValueError("With a hand-written step, val_data needs eval_step=ps.make_eval(...).")
    return given or step.evaluate  # type: ignore[attr-defined]


def _observers(step: StepFn, hooks: Any, loggers: Any, state: TrainState) -> Observers:
    if not isinstance(hooks, Iterable):
        raise TypeError(f"hooks must be a list, but is a {type(hooks).__name__}.")
    hooks = list(hooks)
    if any(isinstance(hook, Logger) for hook in hooks):
        raise TypeError("hooks holds a logger. Pass it in loggers=[...].")
    observers = Observers(hooks, loggers, population_size(state))
    if observers.need_last_batch:
        try:
            inspect.signature(step).bind(state, None, observe=True)
        except TypeError:
            raise TypeError(
                "A hook needs the last batch, so fit calls step(state, batch, observe=True). "
                "Give your step that keyword, and pass it on to the step from make_step."
            ) from None
    return observers


def _say(loggers: Iterable[Logger], message: str) -> None:
    console = next((logger for logger in loggers if isinstance(logger, Console)), None)
    if console is None:
        logging.getLogger("purestep").warning("purestep: %s", message)
    else:
        with contextlib.suppress(OSError, ValueError):  # a closed stream must not lose the run
            console.say(message)


def _resumed(directory: RunDirectory, state: TrainState) -> tuple[Path | None, TrainState, Any]:
    """The newest checkpoint's folder, state and run. Without one, the state as it is."""
    given = _settings(state)
    resumed = directory.resume(state)
    if resumed is None:
        return None, state, None
    saved = _settings(resumed[1])
    # A script that was edited and run again would otherwise go on with the old settings.
    if changed := [name for name, value in given.items() if not torch.equal(value, saved[name])]:
        logging.getLogger("purestep").warning(
            "purestep: the run in %s has another %s than the state passed to fit, and goes on with "
            "its own. To change it, load the state, and fit it in a new run_dir.",
            directory.path,
            tree.listing(dict.fromkeys(name.rpartition("/")[2] for name in changed)),
        )
    return resumed


def _settings(state: TrainState) -> dict[str, torch.Tensor]:
    leaves = tree.named_leaves((state.opt_state, state.grads_state))
    constants = {name: leaf.clone() for name, leaf in leaves.items() if "/constants/" in name}
    return constants | {"seed": counter(first_seed(state))}
