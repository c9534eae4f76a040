"""Runs written in each format version still open and finish. The fixtures must never change.

A new version's are written by tests/checkpoint/write_fixtures.sh, which runs this file.
format-1/end is the state and history of the unbroken run, as commit abdd3c3 saved them.
"""

import shutil
import sys

import pytest
import torch

import kit
import purestep as ps
from purestep import optim
from purestep._checkpoint import storage
from purestep.testing import assert_trees_close

FIXTURES = kit.TESTS / "fixtures"


def train(run_dir, steps):
    parallel, model = ps.parallel.data_parallel(shard_optimizer=True), kit.mlp()
    for param in model.parameters():  # not from a generator, whose numbers a new torch may change
        param.data = torch.arange(param.numel()).double().sin().view_as(param) / 2
    inputs, labels = torch.arange(80).double().square().cos().view(20, 4), torch.arange(20) % 3
    init, step = ps.make_step(
        model,
        kit.with_accuracy,
        optim.chain(
            optim.clip_by_global_norm(1.0), optim.adamw(optim.schedules.plateau(0.01, warmup=1))
        ),
        precision=ps.Precision(torch.float32, scaled=True),
        accumulate=2,
        ema=ps.EMA(0.5, every=2),
        grads=ps.curvature.kfac(every=3, fisher="exact", decay=0.5),
        parallel=parallel,
    )
    data = ps.data.batches((inputs, labels), 4, shuffle=False, parallel=parallel)
    loggers = [ps.loggers.TensorBoard(every=3), ps.loggers.CSV(every=3)] if run_dir else []
    state, history = ps.fit(
        step, init(), data, steps=steps, run_dir=run_dir, keep=1, loggers=loggers
    )
    return state, kit.untimed(history)


@pytest.mark.parametrize("kind", ["alone", "sharded"])
@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_a_saved_run_finishes_as_an_unbroken_one(tmp_path, version, kind):
    folder = shutil.copytree(FIXTURES / f"format-{version}" / kind, tmp_path / kind)
    resumed = train(folder, 15)
    assert_trees_close(resumed, train(None, 15), atol=1e-7)
    assert_trees_close(resumed, ps.load(FIXTURES / "format-1" / "end", like=resumed), atol=1e-7)
    log = kit.events(folder).Scalars("train/loss")
    assert [event.step for event in log] == [3, 6, 9, 12, 15]
    assert (
        log[0].wall_time
        == kit.events(FIXTURES / f"format-{version}" / kind).Scalars("train/loss")[0].wall_time
    )


@pytest.mark.slow
def test_two_ranks_finish_a_sharded_run_of_version_1(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / "sharded", tmp_path / "run")
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    kit.python("-m", *launch, __file__, folder, 15, GLOO_SOCKET_IFNAME="lo")
    unbroken, _ = train(None, 15)
    assert_trees_close(ps.load(folder, like=unbroken), unbroken, atol=1e-7)


if __name__ == "__main__":
    # 8 steps end in the middle of an epoch, and of a window that refreshes.
    train(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 8)
