"""Saving and loading states."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from purestep._checkpoint import codec, migration, pieces, storage
from purestep._checkpoint.handover import Handover
from purestep._checkpoint.pieces import Saved
from purestep._checkpoint.storage import CheckpointError, DamagedCheckpointError
from purestep._values import checks, tree
from purestep._values.ranks import Shard
from purestep._values.state import TrainState, require_state
from purestep._values.tree import Tree
from purestep.parallel._hosts import hosts_of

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


def write(folder: Path, state: Tree, run: Any) -> None:
    """Save a state, with whatever else the loop needs to go on."""
    hosts, named = hosts_of(state), pieces.saved_leaves(state)
    tensors, spread = pieces.own_tensors(named, state, hosts)
    others = {n: leaf for n, leaf in named.items() if not isinstance(leaf, Tensor | Shard)}
    values: dict[str, Any] = {"ranks": hosts.size, "spread": spread}
    if hosts.rank == 0:
        values |= {
            "state": codec.encode(others, tensors, "state"),
            "run": codec.encode(run, tensors, "run"),
        }
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(storage.writing(folder)))
        entries = hosts.attempt(
            lambda: storage.write_tensors(folder, tensors) if tensors or not hosts.rank else {}
        )
        files = {name: entry for own in entries for name, entry in own.items()}
        hosts.on_first(lambda: storage.write_manifest(folder, files, values))
        hosts.on_first(stack.close)


def read(folder: Path) -> Saved:
    tensors, values, version = storage.read(folder)
    # Cloned, as safetensors maps the file, which pruning may soon remove.
    copies = {key: tensor.clone() for key, tensor in tensors.items() if key.startswith("run/")}
    try:
        leaves = pieces.leaves_from(tensors, values) | codec.decode(values["state"], copies)
        run = functools.partial(codec.decode, values["run"], copies)
        return Saved(migration.upgraded(leaves, version), values["ranks"], run)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise DamagedCheckpointError(f"The checkpoint {folder} is damaged: {error!r}.") from None


def saved_steps(run_dir: Path) -> list[Path]:
    """A run's complete checkpoints, oldest first."""
    found = [
        (int(match[1]), path.parent)
        for path in (run_dir / CHECKPOINTS).glob(f"step-*/{storage.MANIFEST}")
        if (match := re.fullmatch(r"step-(\d+)", path.parent.name))
    ]
    return [path for _, path in sorted(found)]


def read_newest(run_dir: Path) -> tuple[Path, Saved]:
    """The newest of a run's checkpoints that is whole."""
    failures: list[DamagedCheckpointError] = []
    for folder in reversed(saved_steps(run_dir)):
        try:
            saved = read(folder)
        except DamagedCheckpointError as failure:
            failures.append(failure)
            continue
        for skipped in failures:
            checks.warn(f"{skipped} Falling back to {folder}.")
        return folder, saved
    raise CheckpointError(
        f"No checkpoint in {run_dir} can be read. {failures[0]} To start again, use a new run_dir."
    )


def restore(folder: Path, found: Saved, like: T, *, overwrite: bool = False) -> T:
    """``like``, with the saved leaves in the place of its own; by ``overwrite``, in its memory."""
    wanted, saved = pieces.saved_leaves(like), found.leaves
    seeds = [getattr(leaves.get("seed"), "shape", None) for leaves in (saved, wanted)]
    if isinstance(like, TrainState) and None not in seeds and seeds[0] != seeds[1]:
        there, here = (f"a population of {shape[0]}" if shape else "one run" for shape in seeds)
        raise CheckpointError(
            f"The checkpoint {folder} holds {there}, but this state is {here}. "
            "Stack as many members as it has, or use a new run_dir."
        )
    problems = [
        f"{name} is {_form(saved[name])} there but {_form(leaf)} here"
        for name, leaf in wanted.items()
        if name in saved and _form(saved[name]) != _form(leaf)
    ]
    problems += [f"{name} is missing" for name in wanted if name not in saved]
    problems += [f"{name} is extra" for name in saved if name not in wanted]
    if problems:
        problems.sort(key=lambda problem: not problem.startswith(("params/", "buffers/")))
        raise CheckpointError(
            f"The checkpoint {folder} is of another model or step: {tree.listing(problems, 12)}. "
            "Build the step as it was built then, or use a new run_dir. For the weights alone, "
            "use ps.load(path, like=state, weights_only=True)."
        )
    return pieces.filled(like if overwrite else Handover(like).take(), found)


def _form(leaf: Any) -> str:
    if not isinstance(leaf, Tensor | Shard | pieces.Spread):
        return "not a tensor"
    dtype = leaf.values.dtype if isinstance(leaf, Shard) else leaf.dtype
    return f"{str(dtype).removeprefix('torch.')}{list(leaf.shape)}"


def load(path: PathLike, like: T, *, weights_only: bool = False) -> T:
    """The state in a checkpoint, or in the newest whole checkpoint of a ``run_dir``.

    ``like`` gives the structure and the devices; a fresh ``init()`` will do. With ``weights_only``,
    only the parameters, the buffers and their average are read, and the rest stays as in ``like``.
    An average that the checkpoint lacks starts from the loaded weights.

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
    return _with_weights(folder, saved.of_first_rank(), like)  # type: ignore[arg-type, return-value]


def _with_weights(folder: Path, saved: Mapping[str, Any], like: TrainState) -> TrainState:
    fields = {"params": like.params, "buffers": like.buffers}
    wanted = tree.named_leaves(fields)
    # A weight that was frozen then may be trained now, and so be kept in another float type.
    found = {
        name: leaf.to(wanted[name].dtype) if name in wanted and leaf.is_floating_point() else leaf
        for name, leaf in saved.items()
        if name.partition("/")[0] in fields
    }
    fields = restore(folder, Saved(found, 1), fields, overwrite=True)
    live = {**fields["params"], **fields["buffers"]}
    ema = {name: old.copy_(saved.get(f"ema/{name}", live[name])) for name, old in like.ema.items()}
    return like.replace(**fields, ema=ema)
