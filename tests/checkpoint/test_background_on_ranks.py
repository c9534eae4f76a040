"""Writes in the background on two ranks, each with a part of the moments. One launch has all."""

import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import kit
import purestep as ps
from purestep._checkpoint import background, checkpoint, tensor_file

DATA = kit.batches(8)


def train(parallel, run_dir, *hooks, wrap=lambda step: step):
    torch.manual_seed(0)
    model = kit.mlp()
    model[0].requires_grad_(False)
    optimizer = ps.optim.adam(0.01)
    init, step = ps.make_step(model, kit.cross_entropy, optimizer, ema=0.5, parallel=parallel)
    options = {"run_dir": run_dir, "checkpoint_every": 3} if run_dir else {}
    state, _ = ps.fit(wrap(step), init(), DATA, hooks=hooks, loggers=[], **options)
    return dict(state.params)


def main(folder):
    parallel = ps.parallel.data_parallel(shard_optimizer=True, timeout=120)
    rank, write, found = parallel.rank, tensor_file.write, {"unbroken": train(parallel, None)}

    def outcome(name, *hooks, **options):
        error = None
        try:
            train(parallel, folder / name, *hooks, **options)
        except OSError as raised:
            error = " ".join([str(raised), *raised.__notes__])
        torch.distributed.barrier()
        steps = [int(path.name[5:]) for path in checkpoint.saved_steps(folder / name)]
        found[name] = error, steps, train(parallel, folder / name)

    for struck in (0, 1):

        def failing(path, tensors, struck=struck):
            is_first_run = not checkpoint.saved_steps(folder / f"full on {struck}")
            if rank == struck and is_first_run and isinstance(tensors, tensor_file.Packed):
                raise OSError("the disk is full")
            return write(path, tensors)

        with mock.patch.object(tensor_file, "write", failing):
            outcome(f"full on {struck}")

    # As on a file system that shows another machine's files late.
    with mock.patch.object(Path, "read_bytes", side_effect=FileNotFoundError):
        outcome("no receipts")

    released = threading.Event()

    def slow(path, tensors):
        assert rank == 0 or released.wait(120)
        return write(path, tensors)

    def breaking(step):
        def broken(state, batch):
            if int(state.step) == 4 and not released.is_set():
                released.set()
                raise OSError("the step broke")  # after which the ranks cannot meet
            return step(state, batch)

        return broken

    with (
        mock.patch.object(tensor_file, "write", slow),
        mock.patch.object(background, "PATIENCE", 120),
    ):
        outcome("parted", wrap=breaking)
    torch.save(found, folder / f"rank-{rank}.pt")


@pytest.mark.slow
def test_no_failure_leaves_a_rank_waiting_or_loses_the_run(tmp_path):
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    kit.python("-m", *launch, __file__, tmp_path, GLOO_SOCKET_IFNAME="lo")
    for rank in range(2):
        found = torch.load(tmp_path / f"rank-{rank}.pt")
        unbroken = found.pop("unbroken")
        for name, (_, _, resumed) in found.items():
            kit.assert_trees_equal(resumed, unbroken)
            assert len(list((tmp_path / name / "frozen").iterdir())) == 1
        for struck in range(2):
            error, steps, _ = found[f"full on {struck}"]
            assert "the disk is full" in error and len(steps) == 1 and steps[0] <= 6
        assert found["no receipts"][:2] == (None, [3, 6, 8])
        assert "the step broke" in found["parted"][0] and found["parted"][1] == [3]
    (rescued,) = (tmp_path / "parted/rescued-rank-0").glob("*.safetensors")
    assert b"params/2.weight" in rescued.read_bytes()
    assert b"params/0.weight" not in rescued.read_bytes()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
