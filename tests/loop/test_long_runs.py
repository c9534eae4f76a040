"""Runs on an endless stream that are killed, or cut into parts by the clock."""

import os
import sys

import pytest
import stream_process
import torch

import kit
import purestep as ps
from kit import assert_trees_equal

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="forks")]
SCRIPT = kit.TESTS / "loop" / "stream_process.py"


def best_states(run_dir, like, **options):
    folders = [run_dir / "best", *(path for path in run_dir.glob("best/*") if path.is_dir())]
    return {folder.name: ps.load(folder, like, **options) for folder in folders}


def test_a_stream_that_is_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    """KILLS=20 is the full form."""
    kills = int(os.environ.get("KILLS", 6))
    endings = kit.python(SCRIPT, "kills", tmp_path, kills).stdout.splitlines()
    assert endings.count("killed") >= min(kills, 6) and set(endings) <= {"killed", "ended with 0"}
    like = stream_process.build(ema=0.9)[1]()
    whole, killed = (
        (torch.load(folder / "result.pt")[1], ps.load(folder, like), best_states(folder, like))
        for folder in (tmp_path / "whole", tmp_path / "killed")
    )
    assert_trees_equal(killed, whole)

    history, state, best = whole
    assert [entry["step"] for entry in history] == list(range(50, int(state.step) + 1, 50))
    first, second, *_ = (int(e["step"]) for e in sorted(history, key=lambda e: e["val/loss"]))
    assert best.keys() == {"best", f"step-{first:08d}", f"step-{second:08d}"}
    assert best["best"].step == first == state.step - 3 * 50 and first > 100


def test_ranks_agree_on_when_to_validate_and_when_time_is_up(tmp_path):
    kit.python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *("--nproc-per-node=2", SCRIPT, "ranks", tmp_path),
        GLOO_SOCKET_IFNAME="lo",
    )
    for rank in range(2):
        found = torch.load(tmp_path / f"rank-{rank}.pt")
        steps = [[entry["step"] for entry in history] for _, history in found["parts"]]
        assert steps == [[3, 4], [3, 6, 8], [3, 6, 9, 10]]
        assert_trees_equal(found["parts"][-1], found["whole"])
        assert_trees_equal(found["timed"], found["whole"])
    like = stream_process.build(ema=0.9)[1]()
    parts, whole = (best_states(tmp_path / n, like, weights_only=True) for n in ("parts", "whole"))
    assert_trees_equal(parts, whole)
