"""A run that four ranks of a mesh saved in pieces goes on as an unbroken one, on one process.

write_fixtures.sh wrote it, so what the run computes must never change.
"""

import shutil
import sys

import pytest
from released_runs import END, STOP, cross_entropy, examples, untimed, weighted
from torch import nn

import kit
import purestep as ps
from purestep._checkpoint import storage


def train(run_dir, steps, parallel=None):
    """Two ranks divide neither 3 nor 5, so that some pieces end in padding."""
    layers = nn.Linear(2, 3), nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 5)
    model = weighted(nn.Sequential(*layers))
    model[0].requires_grad_(False)
    optimizer = ps.optim.chain(ps.optim.clip_by_global_norm(0.5), ps.optim.adamw(0.01))
    init, step = ps.make_step(
        model, cross_entropy, optimizer, accumulate=2, ema=0.5, parallel=parallel
    )
    data = ps.data.batches(examples(), 4, shuffle=False, parallel=parallel)
    state, history = ps.fit(step, init(), data, steps=steps, run_dir=run_dir, keep=1, loggers=[])
    return state, [untimed(entry) for entry in history]


@pytest.mark.parametrize("version", range(3, storage.VERSION + 1))
def test_one_process_finishes_the_run_of_a_mesh(tmp_path, version, caplog):
    fixture = kit.TESTS / "fixtures" / f"format-{version}" / "mesh"
    resumed = train(shutil.copytree(fixture, tmp_path / "run"), END)
    assert f"at step {STOP}" in caplog.text
    kit.assert_trees_close(resumed, train(None, END))


if __name__ == "__main__":
    train(sys.argv[1], STOP, ps.parallel.mesh(tensor=2, plan={"1": "colwise", "3": "rowwise"}))
