"""Which state a run goes on from: the one that the script passes, or its folder's."""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch

from purestep import _torch
from purestep._checkpoint import loading
from purestep._checkpoint.optimizers import values_of
from purestep._checkpoint.parts import Saved
from purestep._checkpoint.run_directory import RunDirectory
from purestep._hosts import hosts_of
from purestep._values import checks, tree
from purestep._values.state import TrainState, first_seed
from purestep._values.transform_state import with_own_settings

Launch = dict[str, Any]
"""The step and the optimizer's constants of the state that a script began the run with."""

# The states that fit has returned. A last validation may have revised one, so it is not an edited
# state: the run goes on from its checkpoint, as if it had not ended.
_RETURNED: weakref.WeakKeyDictionary[TrainState, Any] = weakref.WeakKeyDictionary()


class Start(NamedTuple):
    """Where a call of `fit` begins.

    Attributes:
        folder: The checkpoint's, if there is one.
        loop_state: What the loop saved there beside the state.
        news: What to tell the user.
    """

    launch: Launch
    folder: Path | None = None
    loop_state: Any = None
    news: tuple[str, ...] = ()


def note_returned(state: TrainState, run_dir: Path | None) -> None:
    _RETURNED[state] = run_dir, _versions(state)


def is_as_returned(state: TrainState, run_dir: Path | None) -> bool:
    return state in _RETURNED and _RETURNED[state] == (run_dir, _versions(state))


def _versions(state: TrainState) -> list[int | None]:
    """Each write in place raises a tensor's version."""
    return list(map(_torch.version_of, tree.tensors(state)))


def choose(
    directory: RunDirectory | None, given: TrainState, was_returned: bool
) -> tuple[TrainState, Start]:
    """The state to go on from. Loading a checkpoint overwrites ``given``."""
    launch = {"step": int(given.step), "constants": _constants(given)}
    if directory is None or not directory.has_checkpoint():
        return given, Start(launch)

    folder, saved = directory.newest(given)
    loop_state = saved.run()
    earlier_launch = (loop_state or {}).get("launch", launch)
    saved_step, saved_epoch = _place(saved)
    step = int(given.step)
    # The releases that wrote earlier versions always resumed from the checkpoint.
    heeds_given_state = saved.version >= 4
    if heeds_given_state and step > saved_step:
        raise ValueError(
            f"The state is at step {step}, but the run in {directory.path} is only at step "
            f"{saved_step}. To go on from this state, use a new run_dir. To go on from that run, "
            "pass a state from init()."
        )

    is_at_checkpoint = step > 0 and step == saved_step and int(given.epoch) >= saved_epoch
    if heeds_given_state and is_at_checkpoint and not was_returned:  # the user has edited it
        loading.require_same_model(folder, saved, given)
        directory.go_on_from(folder)
        return given, Start(earlier_launch, folder, loop_state)

    state, news = _resumed(folder, saved, given, launch, earlier_launch)
    directory.go_on_from(folder)
    if launch["step"] != earlier_launch["step"]:  # a state from within the run is no new launch
        launch = earlier_launch
    return state, Start(launch, folder, loop_state, news)


def _place(saved: Saved) -> tuple[int, ...]:
    """The checkpoint's step and epoch."""
    leaves = saved.shared | saved.own[0]
    return tuple(int(values_of(leaves[name])) for name in ("step", "epoch"))


def _constants(state: TrainState) -> dict[str, Any]:
    leaves = tree.named_leaves({"opt_state": state.opt_state, "grads_state": state.grads_state})
    return {path: leaf.tolist() for path, leaf in leaves.items() if "/hyper/constants/" in path}


def _resumed(
    folder: Path, saved: Saved, given: TrainState, launch: Launch, earlier_launch: Launch
) -> tuple[TrainState, tuple[str, ...]]:
    """The checkpoint's state, with the settings that the script has changed since it last ran."""
    seed = first_seed(given)
    settings = _copy_of_settings(given)
    state, differences = loading.resume(folder, saved, given)
    if differences is not None:
        told = f"The step has changed since the checkpoint {folder}. {differences}"
        hosts_of(state).on_first(lambda: checks.warn(told))

    news = []
    if first_seed(state) != seed:
        news.append(f"The run goes on with its own seed, {first_seed(state)}, and not with {seed}.")

    now = launch["constants"]
    if saved.version < 4:  # it has not recorded what the script said
        kept = [path for path, value in _constants(state).items() if value != now[path]]
        if kept:
            news.append(
                f"The run goes on with its own {_names(kept)}, as an earlier release has saved it. "
                "To change that, load the state, and fit it in a new run_dir."
            )
        return state, tuple(news)

    if earlier_launch["step"] == launch["step"]:
        before = earlier_launch["constants"]
    else:
        before = {}
    edited = [path for path, value in now.items() if before.get(path, value) != value]
    state, changes = with_own_settings(state, settings, edited)
    for path, (old, new) in changes.items():
        if not torch.equal(old, new):
            change = f"{_names([path])} changes from {_shown(old)} to {_shown(new)}"
            news.append(f"As the script now says, {change} at step {int(state.step)}.")
    return state, tuple(news)


def _copy_of_settings(state: TrainState) -> TrainState:
    """Loading overwrites the state's own."""
    named = tree.named_leaves(state)
    structure = tree.flatten(state)[1]
    leaves = (leaf.clone() if "/hyper/" in path else leaf for path, leaf in named.items())
    return structure.unflatten(leaves)  # type: ignore[return-value]


def _names(paths: list[str]) -> str:
    return tree.listing(dict.fromkeys(path.rpartition("/")[2] for path in paths))


def _shown(values: torch.Tensor) -> str:
    return ", ".join(f"{value:g}" for value in values.flatten().tolist())
