"""Writing a checkpoint, and finding and reading one."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from purestep._checkpoint import attributes, codec, migration, parts, segments, storage, store
from purestep._checkpoint.frozen import Digests, digests_in, put_back
from purestep._checkpoint.parts import Part, Saved
from purestep._checkpoint.storage import CheckpointError, DamagedCheckpointError
from purestep._hosts import ALONE, Hosts, hosts_of
from purestep._module.gathering import placement_of
from purestep._values import checks, tree
from purestep._values.state import TrainState
from purestep._values.tree import Tree

PathLike = str | os.PathLike[str]
CHECKPOINTS = "checkpoints"


def save(path: PathLike, state: Tree, *, frozen: bool = True) -> None:
    """Write a state to the folder ``path``, as safetensors and JSON, all at once or not at all.

    With ``frozen=False``, it records only a digest of each frozen weight. `load` then takes them
    from ``like``, and refuses others than those that were left out.

    With several ranks, all must call it, and the folder must be one that they share.

    >>> state = ps.init_state(nn.Linear(2, 1), optim.adam())
    >>> ps.save(folder / "first", state.replace(step=5))
    >>> int(ps.load(folder / "first", like=state).step)
    5
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first: ps.save(path, state). It got {path!r:.60}.")
    nodes = tree.flatten(state, lambda node: isinstance(node, TrainState))[0]
    if not frozen and not any(isinstance(node, TrainState) for node in nodes):
        raise TypeError(
            f"frozen=False needs a TrainState, which knows what is frozen, but got a "
            f"{type(state).__name__}. Pass the state itself."
        )
    part = parts.own_part(state, hosts_of(state), None if frozen else Digests())
    write_part(checks.as_path(path), hosts_of(state), part, None)


def write(folder: Path, state: Tree, run: Any) -> None:
    """Save a whole state, with whatever else is needed to go on. That is rank 0's ``run``."""
    write_part(folder, hosts_of(state), parts.own_part(state, hosts_of(state)), run)


def add_run(
    folder: Path, part: Part, run: Any, earlier: segments.Segments | None
) -> dict[str, Any]:
    """Puts ``run`` in rank 0's part, and in segments. Returns the segment files' entries."""
    files: dict[str, Any] = {}
    if earlier is not None:
        run, files = earlier.put(folder, run)
    part.values["run"] = codec.encode(run, part.tensors, "run")
    return files


def write_part(
    folder: Path, hosts: Hosts, part: Part, run: Any, earlier: segments.Segments | None = None
) -> None:
    """Returns when the checkpoint is complete, with the parts of all ranks."""

    def own_files() -> dict[str, Any]:
        if not hosts.is_first:
            if not part.tensors:
                return {}
            return storage.write_tensors(folder, part.tensors)
        files = add_run(folder, part, run, earlier)
        return storage.write_tensors(folder, part.tensors) | files

    # Each line is a sync point, at which an error on any rank is raised on all.
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(storage.writing(folder)))
        files = {name: entry for own in hosts.attempt(own_files) for name, entry in own.items()}
        hosts.on_first(lambda: storage.write_manifest(folder, files, part.values))
        hosts.on_first(stack.close)


def read(folder: Path, hosts: Hosts = ALONE) -> Saved:
    """Ranks that read together share the checksums, or each would read every file."""
    found: list[Saved] = []
    hosts.attempt(lambda: found.append(_read(folder, slice(hosts.rank, None, hosts.size))))
    return found[0]


def readers_for(like: object) -> Hosts:
    """Those that must load a state together."""
    return hosts_of(like) if placement_of(like) else ALONE


def _read(folder: Path, share: slice) -> Saved:
    tensors, values, version = storage.read(folder, share)
    try:
        shared, own = parts.leaves_from(tensors, values)
        run = values["run"]
        needed = digests_in(values)
        weights = store.around(folder, needed)
        if len(weights) < len(needed) and not (folder / storage.MANIFEST).exists():
            raise ValueError("it has been removed")  # by a live run, and then its store has too
        put_back([shared, *own], values.get("frozen", {}), weights, folder)
        common, *by_rank = map(_take_attributes, (shared, *own))
        notes = codec.decode(values["notes"], tensors) if version >= 4 else {}
        return Saved(
            migration.upgraded(shared, version),
            own,
            values.get("non_persistent", []),
            lambda: segments.joined(codec.decode(run, tensors), tensors),
            tuple(values["mesh"]) if "mesh" in values else None,
            carried=[common | its for its in by_rank],
            notes=notes | migration.notes_for([shared, *own], version),
            version=version,
        )
    except (AttributeError, KeyError, TypeError, ValueError, IndexError) as error:
        raise DamagedCheckpointError(f"The checkpoint {folder} is damaged: {error!r}.") from None


def _take_attributes(leaves: dict[str, Any]) -> dict[str, Any]:
    return {path: leaves.pop(path) for path in list(filter(attributes.is_their_path, leaves))}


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


def read_newest(
    run_dir: Path, advice: str = "Copy the folder again, or load another.", hosts: Hosts = ALONE
) -> tuple[Path, Saved]:
    """The newest of a run's checkpoints that is undamaged."""
    failures: list[str] = []
    folders = saved_steps(run_dir)
    while folders:
        folder = folders.pop()
        try:
            saved = read(folder, hosts)
        except (OSError, CheckpointError) as failure:
            if not (folder / storage.MANIFEST).exists():  # a live run has pruned it
                failures = []
                folders = saved_steps(run_dir)
            elif isinstance(failure, DamagedCheckpointError):
                failures.append(str(failure))
            else:
                raise
            continue
        for skipped in failures:
            checks.warn(f"{skipped} Falling back to {folder}.")
        return folder, saved

    reason = failures[0] if failures else "They have been removed."
    reason = reason.removesuffix(storage.REPAIR).strip()  # there is no earlier one
    raise CheckpointError(f"No checkpoint in {run_dir} can be read. {reason} {advice}")
