"""Writing a checkpoint, and finding and reading one."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from purestep._checkpoint import codec, migration, pieces, storage, volumes
from purestep._checkpoint.pieces import Saved
from purestep._checkpoint.storage import CheckpointError, DamagedCheckpointError
from purestep._values import checks
from purestep._values.tree import Tree
from purestep.parallel._hosts import hosts_of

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
