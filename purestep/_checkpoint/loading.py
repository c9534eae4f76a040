"""Putting what a checkpoint holds into a state."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from purestep._checkpoint import background, frozen, pieces, storage
from purestep._checkpoint.checkpoint import PathLike, read, read_newest, saved_steps
from purestep._checkpoint.handover import Handover
from purestep._checkpoint.pieces import Saved, Sharded
from purestep._checkpoint.storage import CheckpointError
from purestep._checkpoint.tensor_file import Stored
from purestep._values import tree
from purestep._values.ranks import Shard
from purestep._values.roles import non_persistent
from purestep._values.state import TrainState, require_state
from purestep._values.transform_state import EVALUATED, evaluated_params
from purestep.parallel._hosts import ALONE, hosts_of

T = TypeVar("T")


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
    forms = {name: _form(leaf) for name, leaf in saved.items()}
    # Formats 1 and 2 have the average of a frozen weight in float32, whatever the weight's dtype.
    for name in map(frozen.average_of, frozen.paths(like)):
        if name in saved and name in wanted:
            forms[name] = _form(saved[name], wanted[name].dtype)
    _require_fit(folder, forms, wanted)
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


def _form(leaf: Any, as_float: torch.dtype | None = None) -> str:
    """A leaf's dtype and shape. Any float may be read as ``as_float``."""
    if not isinstance(leaf, Tensor | Shard | Stored | Sharded | frozen.LeftOut):
        return "not a tensor"
    dtype = leaf.values.dtype if isinstance(leaf, Shard) else leaf.dtype
    dtype = as_float if as_float and dtype.is_floating_point else dtype
    return f"{str(dtype).removeprefix('torch.')}{list(leaf.shape)}"


def load(path: PathLike, like: T, *, weights_only: bool = False) -> T:
    """The state in a checkpoint, or in the newest whole checkpoint of a ``run_dir``.

    ``like`` gives the structure and the devices; a fresh ``init()`` will do. With ``weights_only``,
    only the parameters, the buffers and their average are read, and the rest stays as in ``like``.
    So do non-persistent buffers, as with ``load_state_dict``. An average that the checkpoint lacks
    starts from the loaded weights. A frozen weight that has the saved values is taken as it is.
    Of a schedule-free run, the averaged parameters are read.

    >>> model = nn.Linear(2, 1)
    >>> ps.save(folder / "weights", ps.init_state(model, optim.adam()).replace(step=5))
    >>> int(ps.load(folder / "weights", ps.init_state(model, optim.sgd()), weights_only=True).step)
    0
    """
    background.wait_for(folder := Path(path))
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


def _evaluated(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that the saved optimizer evaluates with, under the names of the parameters."""
    found = (re.fullmatch(f"opt_state/(?:.*/)?slots/(.*)/{EVALUATED}", name) for name in leaves)
    return {f"params/{match[1]}": leaves[match[0]] for match in found if match}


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
            forms[name] = _form(leaf, wanted[name].dtype if name in wanted else None)
    _require_fit(folder, forms, wanted)
    sources = leaves | _evaluated(leaves)
    chosen = {name: sources[name] for name in wanted}
    named, frozen_here = tree.named_leaves(like), frozen.paths(like)
    averages = {f"ema/{name.partition('/')[2]}": name for name in wanted}
    averages = {name: live for name, live in averages.items() if name in named}
    counts = [f"ema/{n}" for n in like.ema if n not in like.params and n not in like.buffers]
    chosen |= {name: leaves[name] for name in (*averages, *counts) if name in leaves}
    loaded = frozen.restored(like, named, chosen)
    loaded |= {n: pieces.leaf_from(named[n], leaf) for n, leaf in chosen.items() if n not in loaded}
    for name, own in evaluated_params(like.opt_state).items():
        own.copy_(loaded[f"params/{name}"])
    for name, live in averages.items():
        if name not in chosen:
            own, value = named[name], loaded[live]
            loaded[name] = value.to(own.dtype) if live in frozen_here else own.copy_(value)
    return tree.flatten(like)[1].unflatten((named | loaded).values())  # type: ignore[return-value]
