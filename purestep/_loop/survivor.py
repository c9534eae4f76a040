"""What one rank can save without the others, when a run on several fails."""

from __future__ import annotations

import torch

from purestep._checkpoint import checkpoint, frozen
from purestep._checkpoint.run_directory import RunDirectory
from purestep._hosts import finishes
from purestep._module.gathering import placement_of
from purestep._values import tree
from purestep._values.ranks import is_shard
from purestep._values.selection import all_finite
from purestep._values.state import is_accumulating, is_donated
from purestep.hooks import Run

_WRITERS = 2  # one of them outlives any single failure, and more would only fill the disk
_DEVICE_PATIENCE = 10.0


def save_alone(run: Run, directory: RunDirectory, rank: int, device: torch.device) -> str:
    """Saves what this rank has, and returns a note on what is kept and what is lost.

    It is not one of the run's checkpoints: those need every rank's place in its data.
    """
    newest = checkpoint.saved_steps(directory.path)[-1:]
    restart = "from the start, as it has no checkpoint"
    if newest:
        restart = f"from {newest[0]}"
    note = f"A checkpoint takes all ranks, so this run, now at step {run.step}, restarts {restart}."
    if rank >= _WRITERS or not run.step:
        return note
    if is_donated(run._state):
        return f"{note} Rank {rank}'s state is lost: it was donated to the step that failed."
    if placement_of(run._state):
        return note  # it has only its own pieces
    if not finishes(device, _DEVICE_PATIENCE):
        return f"{note} Rank {rank}'s state is lost: its GPU is still waiting for the others."
    state = run.state.replace(ranks=None)
    folder = directory.path / f"rescued-rank-{rank}"
    if not all_finite(frozen.trainable(state)):
        return note
    if is_accumulating(state) or any(map(is_shard, tree.flatten(state, is_shard)[0])):
        # Other ranks hold the rest of the pending gradients, or of the moments.
        weights = state.replace(opt_state=None, pending=None, grads_state=None)
        directory.write(folder, weights, None)
        return (
            f"{note} The latest weights are kept, without the optimizer's state: "
            f"ps.load({str(folder)!r}, like=init(), weights_only=True)"
        )
    directory.write(folder, state, None)
    return f"{note} The latest state is kept: ps.load({str(folder)!r}, like=init())"
