"""`load`, and the other ways to put what a checkpoint holds into a state.

Each takes the same steps: read the manifest, reshard, match the leaves, and fill the state.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from purestep._checkpoint import background, frozen, parts, storage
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
from purestep._checkpoint.matching import Match
from purestep._checkpoint.parts import Saved
from purestep._checkpoint.resharding import resharded_for
from purestep._checkpoint.storage import CheckpointError
from purestep._hosts import ALONE, Hosts, hosts_of
from purestep._values import checks, tree
from purestep._values.state import TrainState, non_persistent, require_state
from purestep._values.transform_state import EVALUATED

T = TypeVar("T")


def load(path: PathLike, like: T, *, weights_only: bool = False, strict: bool = True) -> T:
    """The state in a checkpoint, or in the newest undamaged checkpoint of a ``run_dir``.

    ``like`` gives the structure and the devices; a fresh ``init()`` will do. With ``weights_only``,
    only the parameters, the buffers and their EMA are read, and the rest stays as in ``like``.
    So do non-persistent buffers and carried attributes, as with ``load_state_dict``. An EMA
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
    if weights_only:
        require_state(like, "load(weights_only=True)")
    elif not strict:
        require_state(like, "load(strict=False)")
    folder, saved = _read(checks.as_path(path), readers_for(like))

    # The checkpoint overwrites a copy. A fresh init() is freed as it is copied.
    handover = Handover(like)
    del like
    copy: Any = handover.take()
    if strict and not weights_only:
        return restore(folder, saved, copy, overwrite=True)

    _require_members(folder, saved, copy)
    saved = resharded_for(copy, saved)
    if not strict:
        _require_some_fit(folder, saved, copy)
    if not weights_only and not _misfits(saved, copy):
        return parts.filled(copy, saved)

    if weights_only:
        match = _match_weights(saved, copy)
    else:
        match = Match(saved.leaves(hosts_of(copy)), copy)
    if strict and match.other:
        advice = _advice(saved, copy, weights_only=True)
        raise _refusal(folder, match.other, match.misfit_weights(), advice)
    state: Any = match.loaded(saved)
    fits_in_part = match.other or not weights_only
    if fits_in_part and hosts_of(state).is_first:
        checks.warn(f"The checkpoint {folder} fits only in part. {match.found}")
    return state


def _read(path: Path, readers: Hosts) -> tuple[Path, Saved]:
    """The checkpoint that a path means, and its folder."""
    background.wait_for(path)
    readers.sync_for("ps.load")
    if saved_steps(path) and not (path / storage.MANIFEST).exists():
        return read_newest(path, hosts=readers)
    if path.name == CHECKPOINTS and saved_steps(path.parent):
        raise CheckpointError(
            f"{path} holds checkpoints. Pass one of them, or {path.parent} for the newest."
        )
    return path, read(path, readers)


def restore(folder: Path, found: Saved, like: T, *, overwrite: bool = False) -> T:
    """``like``, with the saved leaves in the place of its own; by ``overwrite``, in its memory."""
    _require_members(folder, found, like)
    found = resharded_for(like, found)
    problems = _misfits(found, like)
    if problems:
        raise _refusal(folder, "model or step", problems, _advice(found, like))
    return parts.filled(like if overwrite else Handover(like).take(), found)


def resume(folder: Path, found: Saved, like: TrainState) -> tuple[TrainState, Differences | None]:
    """Overwrites ``like`` with what still applies, if it is of the same model and optimizer."""
    _require_members(folder, found, like, resumes=True)
    found = resharded_for(like, found)
    problems = _misfits(found, like)
    if not problems:
        return parts.filled(like, found), None
    match = Match(found.leaves(hosts_of(like)), like)
    if match.other:
        advice = f"Build the {match.other.split()[-1]} as it was built then, or use a new run_dir."
        ways = _ways(found, like)
        if ways:
            advice += f" To start that from this one: {ways}"
        raise _refusal(folder, match.other, problems, advice)
    return match.loaded(found), match.found


def require_same_model(folder: Path, found: Saved, state: TrainState) -> None:
    _require_members(folder, found, state, resumes=True)
    found = resharded_for(state, found)
    if Match(found.leaves(hosts_of(state)), state).other == "model":
        raise _refusal(folder, "model", _misfits(found, state), "Use a new run_dir.")


def _require_members(folder: Path, found: Saved, like: Any, *, resumes: bool = False) -> None:
    """Raises unless both are a single run, or populations of one size."""
    saved = getattr(found.leaves(ALONE).get("seed"), "shape", None)
    if not isinstance(like, TrainState) or saved is None or saved == like.seed.shape:
        return
    there, here = (f"a population of {n[0]}" if n else "one run" for n in (saved, like.seed.shape))
    state = f"ps.stack([init() for _ in range({saved[0]})])" if saved else "init()"
    if resumes:
        advice = f"Pass fit {state}, or use a new run_dir."
    else:
        advice = f"Pass like={state}. Then ps.unstack gives the members, and ps.stack joins states."
    raise CheckpointError(
        f"The checkpoint {folder} holds {there}, but this state is {here}. {advice}"
    )


def _misfits(found: Saved, like: Any) -> list[str]:
    wanted = parts.saved_leaves(like)
    saved = found.leaves(hosts_of(like))
    forms = {name: form(leaf) for name, leaf in saved.items()}
    # Formats 1 and 2 have the EMA of a frozen weight in float32, whatever the weight's dtype.
    for name in map(frozen.ema_of, frozen.paths(like)):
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
    match = _match_weights(found, like)
    if not match.takes_a_parameter():
        return ""

    ways = []
    if not weights_only:
        ways.append("ps.load(path, like=state, strict=False) keeps all that fits")
    if match.other:
        call = "ps.load(path, like=state, weights_only=True, strict=False)"
        ways.append(f"{call} takes only the weights that fit")
    else:
        ways.append("ps.load(path, like=state, weights_only=True) takes only the weights")
    advice = f"{', and '.join(ways)}."

    lacking = match.lacking_weights()
    if not lacking:
        return advice
    return (
        f"It leaves out {tree.listing(lacking)}, so first load the values that it was trained with "
        f"into the model, before init(). Then {advice}"
    )


def _match_weights(saved: Saved, like: TrainState) -> Match:
    """Rank 0's weights and their EMA against those of ``like``, without non-persistent buffers."""
    known = non_persistent(like)
    ignored = set(saved.non_persistent if known is None else known)
    # One that was not persistent then, and is now, is loaded.
    ignored |= {name for name in saved.non_persistent if name not in like.buffers}
    paths = {f"{field}/{name}" for name in ignored for field in ("buffers", "ema")}
    leaves = saved.leaves(ALONE)
    return Match(leaves | _evaluated(leaves), like, weights_only=True, ignored=paths)


def _evaluated(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that the saved optimizer evaluates with, under the names of the parameters."""
    found = (re.fullmatch(f"opt_state/(?:.*/)?slots/(.*)/{EVALUATED}", name) for name in leaves)
    return {f"params/{match[1]}": leaves[match[0]] for match in found if match}


def _require_some_fit(folder: Path, saved: Saved, like: TrainState) -> None:
    if not like.params or _match_weights(saved, like).takes_a_parameter():
        return
    there = _described_parameters(saved.leaves(ALONE))
    here = _described_parameters(parts.saved_leaves(like))
    raise CheckpointError(
        f"No parameter in the checkpoint {folder} fits, so the state would stay untrained. It "
        f"has {tree.listing(there, 3) or 'none'}, and this state has {tree.listing(here, 3)}. "
        "Build the model with the names and shapes that it had then."
    )


def _described_parameters(leaves: Mapping[str, Any]) -> list[str]:
    paths = (path for path in leaves if path.startswith("params/"))
    return [f"{path.removeprefix('params/')} ({form(leaves[path])})" for path in paths]
