"""Putting what a checkpoint holds into a state."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from purestep._checkpoint import attributes, background, frozen, pieces, storage
from purestep._checkpoint.changes import Changes
from purestep._checkpoint.checkpoint import (
    CHECKPOINTS,
    PathLike,
    read,
    read_newest,
    readers_for,
    saved_steps,
)
from purestep._checkpoint.differences import Differences, form, is_weight, misfits
from purestep._checkpoint.handover import Handover
from purestep._checkpoint.meshes import in_pieces_of
from purestep._checkpoint.pieces import Saved
from purestep._checkpoint.storage import CheckpointError
from purestep._hosts import ALONE, hosts_of
from purestep._values import checks, tree
from purestep._values.roles import non_persistent
from purestep._values.state import TrainState, require_state
from purestep._values.transform_state import EVALUATED, evaluated_params

T = TypeVar("T")


def restore(folder: Path, found: Saved, like: T, *, overwrite: bool = False) -> T:
    """``like``, with the saved leaves in the place of its own; by ``overwrite``, in its memory."""
    _require_members(folder, found, like)
    found = in_pieces_of(like, found)
    problems = _misfits(found, like)
    if problems:
        raise _refusal(folder, "model or step", problems, _advice(found, like))
    return pieces.filled(like if overwrite else Handover(like).take(), found)


def resume(folder: Path, found: Saved, like: TrainState) -> tuple[TrainState, Differences | None]:
    """Overwrites ``like`` with what still applies, if it is of the same model and optimizer."""
    _require_members(folder, found, like, resumes=True)
    found = in_pieces_of(like, found)
    problems = _misfits(found, like)
    if not problems:
        return pieces.filled(like, found), None
    changes = Changes(found.leaves(hosts_of(like)), like)
    if changes.other:
        advice = (
            f"Build the {changes.other.split()[-1]} as it was built then, or use a new run_dir."
        )
        ways = _ways(found, like)
        if ways:
            advice += f" To start that from this one: {ways}"
        raise _refusal(folder, changes.other, problems, advice)
    return changes.loaded(found), changes.found


def require_same_model(folder: Path, found: Saved, state: TrainState) -> None:
    _require_members(folder, found, state, resumes=True)
    found = in_pieces_of(state, found)
    if Changes(found.leaves(hosts_of(state)), state).other == "model":
        raise _refusal(folder, "model", _misfits(found, state), "Use a new run_dir.")


def _require_members(folder: Path, found: Saved, like: Any, *, resumes: bool = False) -> None:
    saved = getattr(found.leaves(ALONE).get("seed"), "shape", None)
    if not isinstance(like, TrainState) or saved is None or saved == like.seed.shape:
        return
    there, here = (f"a population of {n[0]}" if n else "one run" for n in (saved, like.seed.shape))
    state = "init()"
    if saved:
        state = f"ps.stack([init() for _ in range({saved[0]})])"
    if resumes:
        advice = f"Pass fit {state}, or use a new run_dir."
    else:
        advice = f"Pass like={state}. Then ps.unstack gives the members, and ps.stack joins states."
    raise CheckpointError(
        f"The checkpoint {folder} holds {there}, but this state is {here}. {advice}"
    )


def _misfits(found: Saved, like: Any) -> list[str]:
    wanted = pieces.saved_leaves(like)
    saved = found.leaves(hosts_of(like))
    forms = {name: form(leaf) for name, leaf in saved.items()}
    # Formats 1 and 2 have the average of a frozen weight in float32, whatever the weight's dtype.
    for name in map(frozen.average_of, frozen.paths(like)):
        if name in saved and name in wanted:
            forms[name] = form(saved[name], wanted[name].dtype)
    return misfits(forms, wanted)


def _refusal(folder: Path, other: str, problems: list[str], advice: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {folder} is of another {other}: {tree.listing(problems, 12)}. {advice}"
    )


def _advice(found: Saved, like: Any, *, weights_only: bool = False) -> str:
    if not isinstance(like, TrainState) or not any(map(is_weight, found.leaves(ALONE))):
        return (
            "Pass like= a tree of the same form as the one that was saved. For a run's checkpoint, "
            "that is a state from init()."
        )
    ways = _ways(found, like, weights_only=weights_only)
    return ways or "None of its parameters fits, so build the model as it was built then."


def _ways(found: Saved, like: TrainState, *, weights_only: bool = False) -> str:
    """The calls of `load` that would work, and would load some parameter."""
    forms, wanted = _weights(found, like)
    leaves = found.leaves(ALONE)
    fitting = [name for name, own in wanted.items() if forms.get(name) == form(own)]
    if not any(name.startswith("params/") for name in fitting):
        return ""
    if weights_only:
        ways = []
    else:
        ways = ["ps.load(path, like=state, strict=False) keeps all that fits"]
    if misfits(forms, wanted):
        call = "ps.load(path, like=state, weights_only=True, strict=False)"
        ways.append(f"{call} takes only the weights that fit")
    else:
        ways.append("ps.load(path, like=state, weights_only=True) takes only the weights")
    lacking = [name for name in fitting if not frozen.is_at_hand(wanted[name], leaves[name])]
    first = (
        f"It leaves out {tree.listing(lacking)}, so first load the values that it was trained with "
        "into the model, before init(). Then "
    )
    return f"{first if lacking else ''}{', and '.join(ways)}."


def load(path: PathLike, like: T, *, weights_only: bool = False, strict: bool = True) -> T:
    """The state in a checkpoint, or in the newest whole checkpoint of a ``run_dir``.

    ``like`` gives the structure and the devices; a fresh ``init()`` will do. With ``weights_only``,
    only the parameters, the buffers and their average are read, and the rest stays as in ``like``.
    So do non-persistent buffers and carried attributes, as with ``load_state_dict``. An average
    that the checkpoint lacks starts from the loaded weights. Of a schedule-free run, the averaged
    parameters are read. A frozen weight that has the saved values is taken as it is.

    With ``strict=False``, it loads what fits, keeps ``like``'s for the rest, and warns once with
    what is new and what was dropped. Moments follow their parameters, and are kept only for the
    same kind of optimizer. If no parameter fits, it raises.

    >>> model = nn.Linear(2, 1)
    >>> ps.save(folder / "weights", ps.init_state(model, optim.adam()).replace(step=5))
    >>> int(ps.load(folder / "weights", ps.init_state(model, optim.sgd()), weights_only=True).step)
    0
    """
    if weights_only or not strict:
        require_state(like, "load(weights_only=True)" if weights_only else "load(strict=False)")
    background.wait_for(folder := checks.as_path(path))
    readers = readers_for(like)
    readers.meet_in("ps.load")
    if saved_steps(folder) and not (folder / storage.MANIFEST).exists():
        folder, saved = read_newest(folder, hosts=readers)
    elif folder.name == CHECKPOINTS and saved_steps(folder.parent):
        raise CheckpointError(
            f"{folder} holds checkpoints. Pass one of them, or {folder.parent} for the newest."
        )
    else:
        saved = read(folder, readers)
    handover = Handover(like)
    del like  # a fresh init() is then freed as it is copied
    like = handover.take()
    if not isinstance(like, TrainState) or (strict and not weights_only):
        return restore(folder, saved, like, overwrite=True)
    _require_members(folder, saved, like)
    saved = in_pieces_of(like, saved)
    if not strict:
        _require_some_fit(folder, saved, like)
    if weights_only:
        return _with_weights(folder, saved, like, strict)  # type: ignore[return-value]
    if not _misfits(saved, like):
        return pieces.filled(like, saved)
    changes = Changes(saved.leaves(hosts_of(like)), like)
    state = changes.loaded(saved)
    _warn_of(changes.found, folder, state)
    return state  # type: ignore[return-value]


def _require_some_fit(folder: Path, saved: Saved, like: TrainState) -> None:
    forms, wanted = _weights(saved, like)
    there, here = (
        [f"{n.removeprefix('params/')} ({each[n]})" for n in each if n.startswith("params/")]
        for each in (forms, {name: form(own) for name, own in wanted.items()})
    )
    if here and set(here).isdisjoint(there):
        raise CheckpointError(
            f"No parameter in the checkpoint {folder} fits, so the state would stay untrained. It "
            f"has {tree.listing(there, 3) or 'none'}, and this state has {tree.listing(here, 3)}. "
            "Build the model with the names and shapes that it had then."
        )


def _warn_of(differences: Differences, folder: Path, like: TrainState) -> None:
    if hosts_of(like).is_first:
        checks.warn(f"The checkpoint {folder} fits only in part. {differences}")


def _evaluated(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that the saved optimizer evaluates with, under the names of the parameters."""
    found = (re.fullmatch(f"opt_state/(?:.*/)?slots/(.*)/{EVALUATED}", name) for name in leaves)
    return {f"params/{match[1]}": leaves[match[0]] for match in found if match}


def _weights(saved: Saved, like: TrainState) -> tuple[dict[str, str], dict[str, Any]]:
    """The saved weights' forms, and the weights of ``like``, but for buffers that do not last."""
    known = non_persistent(like)
    kept = set(saved.non_persistent if known is None else known)
    buffers = {name: buffer for name, buffer in like.buffers.items() if name not in kept}
    wanted = tree.named_leaves({"params": like.params, "buffers": buffers})
    left_out = {f"buffers/{name}" for name in (*kept, *saved.non_persistent)} - wanted.keys()
    forms = {
        # A weight that was frozen then may be trained now, and so be in another float type.
        name: form(leaf, wanted[name].dtype if name in wanted else None)
        for name, leaf in saved.leaves(ALONE).items()
        if is_weight(name) and name not in left_out
    }
    return forms, wanted


def _with_weights(folder: Path, saved: Saved, like: TrainState, strict: bool) -> TrainState:
    """Overwrites ``like``. Every rank gets the weights of rank 0."""
    leaves = saved.leaves(ALONE)
    (forms, wanted) = _weights(saved, like)
    problems = misfits(forms, wanted)
    if problems and strict:
        raise _refusal(folder, "model", problems, _advice(saved, like, weights_only=True))
    sources = leaves | _evaluated(leaves)
    chosen = {name: sources[name] for name, own in wanted.items() if forms.get(name) == form(own)}
    named = tree.named_leaves(like)
    frozen_here = frozen.paths(like)
    averages = {f"ema/{name.partition('/')[2]}": name for name in wanted}
    averages = {name: live for name, live in averages.items() if name in named}
    counts = [f"ema/{n}" for n in like.ema if n not in like.params and n not in like.buffers]
    kept = [name for name, live in averages.items() if live in chosen]
    chosen |= {name: leaves[name] for name in (*kept, *counts) if name in leaves}
    loaded = named | (settled := frozen.restored(like, named, chosen))
    loaded |= {
        n: pieces.leaf_from(named[n], leaf) for n, leaf in chosen.items() if n not in settled
    }
    for name, live in averages.items():
        if name not in chosen:
            own = named[name]
            value = loaded[live]
            loaded[name] = value.to(own.dtype) if live in frozen_here else own.copy_(value)
    for name, own in evaluated_params(like.opt_state).items():
        own.copy_(loaded[f"params/{name}"])
    if problems:
        found = Differences(forms, wanted)
        for paths, lists in ((wanted, found.new), (forms, found.dropped)):
            lists["the weights"] += [n.partition("/")[2] for n in paths if n not in chosen]
        _warn_of(found, folder, like)
    state: Any = tree.flatten(like)[1].unflatten(loaded.values())
    return attributes.restored(state, attributes.as_weights(saved.carried[0]), keeps_own=True)
