"""Saving and loading states."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from purestep._checkpoint import codec, migration, pieces, storage, volumes
from purestep._checkpoint.handover import Handover
from purestep._checkpoint.pieces import Saved, Sharded
from purestep._checkpoint.storage import CheckpointError, DamagedCheckpointError
from purestep._checkpoint.tensor_file import Stored, fill
from purestep._values import checks, tree
from purestep._values.persistence import non_persistent
from purestep._values.ranks import Shard
from purestep._values.state import TrainState, require_state
from purestep._values.tree import Tree
from purestep.parallel._hosts import ALONE, hosts_of

T = TypeVar("T")
PathLike = str | os.PathLike[str]
CHECKPOINTS = "checkpoints"


def save(path: PathLike, state: Tree) -> None:
    """Write a state to the folder ``path``, as safetensors and JSON, all at once or not at all.

    With several ranks, all must call it, and the folder must be one that they share.

    >>> state = ps.init_state(nn.Linear(2, 1), optim.adam())
    >>> ps.save(folder / "first", state.replace(step=5))
    >>> int(ps.load(folder / "first", like=state).step)
    5
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first: ps.save(path, state). It got {path!r:.60}.")
    write(Path(path), state, None)


def write(folder: Path, state: Tree, run: Any, earlier: volumes.Volumes | None = None) -> None:
    """Save a state, with whatever else the loop needs to go on. That is rank 0's ``run``."""
    hosts = hosts_of(state)
    tensors, values = pieces.own_part(state, hosts)

    def own_files() -> dict[str, Any]:
        if not hosts.is_first:
            return storage.write_tensors(folder, tensors) if tensors else {}
        rest, files = (run, {}) if earlier is None else earlier.put(folder, run)
        values["run"] = codec.encode(rest, tensors, "run")
        return storage.write_tensors(folder, tensors) | files

    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(storage.writing(folder)))
        files = {name: entry for own in hosts.attempt(own_files) for name, entry in own.items()}
        hosts.on_first(lambda: storage.write_manifest(folder, files, values))
        hosts.on_first(stack.close)


def read(folder: Path) -> Saved:
    tensors, values, version = storage.read(folder)
    try:
        (shared, own), run = pieces.leaves_from(tensors, values), values["run"]
        return Saved(
            migration.upgraded(shared, version),
            own,
            values.get("non_persistent", []),
            lambda: volumes.joined(codec.decode(run, tensors), tensors),
        )
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise DamagedCheckpointError(f"The checkpoint {folder} is damaged: {error!r}.") from None


def _step_folders(run_dir: Path) -> list[Path]:
    found = (run_dir / CHECKPOINTS).glob("step-*")
    numbered = (path for path in found if re.fullmatch(r"step-\d+", path.name))
    return sorted(numbered, key=lambda path: int(path.name.removeprefix("step-")))


def saved_steps(run_dir: Path) -> list[Path]:
    """A run's complete checkpoints, oldest first."""
    while True:
        # A live run completes one before it removes an older, so look at the older first.
        folders = _step_folders(run_dir)
        complete = [folder for folder in folders if (folder / storage.MANIFEST).exists()]
        if complete or _step_folders(run_dir) == folders:
            return complete


def read_newest(run_dir: Path) -> tuple[Path, Saved]:
    """The newest of a run's checkpoints that is whole."""
    failures: list[str] = []
    folders = saved_steps(run_dir)
    while folders:
        folder = folders.pop()
        try:
            saved = read(folder)
        except (OSError, CheckpointError) as failure:
            if not (folder / storage.MANIFEST).exists():  # a live run has pruned it
                failures, folders = [], saved_steps(run_dir)
            elif isinstance(failure, DamagedCheckpointError):
                failures.append(str(failure))
            else:
                raise
            continue
        for skipped in failures:
            checks.warn(f"{skipped} Falling back to {folder}.")
        return folder, saved
    reason = failures[0] if failures else "They have been removed."
    raise CheckpointError(
        f"No checkpoint in {run_dir} can be read. {reason} To start again, use a new run_dir."
    )


def restore(folder: Path, found: Saved, like: T, *, overwrite: bool = False) -> T:
    """``like``, with the saved leaves in the place of its own; by ``overwrite``, in its memory."""
    hosts = hosts_of(like)
    wanted, saved = pieces.saved_leaves(like), found.leaves(hosts)
    seeds = [getattr(leaves.get("seed"), "shape", None) for leaves in (saved, wanted)]
    if isinstance(like, TrainState) and None not in seeds and seeds[0] != seeds[1]:
        there, here = (f"a population of {shape[0]}" if shape else "one run" for shape in seeds)
        raise CheckpointError(
            f"The checkpoint {folder} holds {there}, but this state is {here}. "
            "Stack as many members as it has, or use a new run_dir."
        )
    _require_fit(folder, {name: _form(leaf) for name, leaf in saved.items()}, wanted)
    return pieces.filled(like if overwrite else Handover(like).take(), found)


def _require_fit(folder: Path, forms: Mapping[str, str], wanted: Mapping[str, Any]) -> None:
    problems = [
        f"{name} is {forms[name]} there but {_form(leaf)} here"
        for name, leaf in wanted.items()
        if name in forms and forms[name] != _form(leaf)
    ]
    problems += [f"{name} is missing" for name in wanted if name not in forms]
    problems += [f"{name} is extra" for name in forms if name not in wanted]
    if problems:
        problems.sort(key=lambda problem: not problem.startswith(("params/", "buffers/")))
        raise CheckpointError(
            f"The checkpoint {folder} is of another model or step: {tree.listing(problems, 12)}. "
            "Build the step as it was built then, or use a new run_dir. For the weights alone, "
            "use ps.load(path, like=state, weights_only=True)."
        )


def _form(leaf: Any) -> str:
    if not isinstance(leaf, Tensor | Shard | Stored | Sharded):
        return "not a tensor"
    dtype = leaf.values.dtype if isinstance(leaf, Shard) else leaf.dtype
    return f"{str(dtype).removeprefix('torch.')}{list(leaf.shape)}"


def load(path: PathLike, like: T, *, weights_only: bool = False) -> T:
    """The state in a checkpoint, or in the newest whole checkpoint of a ``run_dir``.

    ``like`` gives the structure and the devices; a fresh ``init()`` will do. With ``weights_only``,
    only the parameters, the buffers and their average are read, and the rest stays as in ``like``.
    So do non-persistent buffers, as with ``load_state_dict``. An average that the checkpoint lacks
    starts from the loaded weights.

    >>> model = nn.Linear(2, 1)
    >>> ps.save(folder / "weights", ps.init_state(model, optim.adam()).replace(step=5))
    >>> int(ps.load(folder / "weights", ps.init_state(model, optim.sgd()), weights_only=True).step)
    0
    """
    folder = Path(path)
    if saved_steps(folder) and not (folder / storage.MANIFEST).exists():
        folder, saved = read_newest(folder)
    else:
        saved = read(folder)
    handover = Handover(like)
    del like  # a fresh init() is then freed as it is copied
    like = handover.take()
    if not weights_only:
        return restore(folder, saved, like, overwrite=True)
    require_state(like, "load(weights_only=True)")
    return _with_weights(folder, saved, like)  # type: ignore[arg-type, return-value]


def _with_weights(folder: Path, saved: Saved, like: TrainState) -> TrainState:
    """Overwrites ``like``. Every rank gets the weights of rank 0."""
    leaves, known = saved.leaves(ALONE), non_persistent(like)
    kept = set(saved.non_persistent if known is None else known)
    buffers = {name: buffer for name, buffer in like.buffers.items() if name not in kept}
    wanted = tree.named_leaves({"params": like.params, "buffers": buffers})
    left_out = {f"buffers/{name}" for name in (*kept, *saved.non_persistent)} - wanted.keys()
    forms = {}
    for name, leaf in leaves.items():
        if name.startswith(("params/", "buffers/")) and name not in left_out:
            # A weight that was frozen then may be trained now, and so be in another float type.
            converts = name in wanted and leaf.dtype.is_floating_point
            forms[name] = _form(leaf._replace(dtype=wanted[name].dtype) if converts else leaf)
    _require_fit(folder, forms, wanted)
    for name, own in wanted.items():
        fill(own, [leaves[name]])
    live = like.params | buffers
    for name, own in like.ema.items():
        if name in live and f"ema/{name}" in leaves:
            fill(own, [leaves[f"ema/{name}"]])
        elif name in live:
            own.copy_(live[name])
    return tree.map_tensors(Tensor.detach, like)
