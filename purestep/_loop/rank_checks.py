"""The mistakes with several processes that would otherwise train on without a word."""

from __future__ import annotations

import torch.distributed as dist

from purestep._loop.feed import fingerprint_of, parts_of
from purestep._loop.group import Group
from purestep._values import checks
from purestep._values.state import TrainState
from purestep.optim import hyperparams


def check_ranks(group: Group, state: TrainState, data: object, run_dir: object) -> None:
    if group.size == 1:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            checks.warn(
                "This state was made without parallel=, so each process trains a model of its own. "
                "To train one together, pass make_step parallel=ps.parallel.data_parallel()."
            )
        return
    if any(getattr(part, "_ranks", None) == 1 for part in parts_of(data)):
        checks.warn(
            "Every rank gets the whole of these batches. Pass ps.data.batches parallel= too."
        )
    own = {
        "weights": fingerprint_of(state.params),
        "hyperparameters": fingerprint_of(hyperparams(state)),
        "step or epoch": (int(state.step), int(state.epoch)),
        "run_dir": str(run_dir),
    }
    first, *others = group.gather(own)
    for rank, theirs in enumerate(others, 1):
        if odd := [name for name in first if theirs[name] != first[name]]:
            raise ValueError(
                f"Ranks 0 and {rank} differ in their {' and '.join(odd)}. Whatever loads or "
                "changes the state must run on every rank, and all share one run_dir."
            )
