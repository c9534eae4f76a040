"""Errors and signals on two ranks. All the cases share one launch of endings_process.py."""

import shutil
import sys

import pytest
import torch
from endings_kit import DATA, Counter, by_hand, fit

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("endings"),
    pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals"),
]
JOINED = [kit.joined(DATA[at : at + 2]) for at in (0, 2, 4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    done = kit.python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *("--nproc-per-node=2", kit.TESTS / "loop" / "endings_process.py", folder),
        check=False,  # its last case ends torchrun
        GLOO_SOCKET_IFNAME="lo",
        TORCH_ELASTIC_SHUTDOWN_TIMEOUT="300",
    )
    assert len(list(folder.glob("rank-*.pt"))) == 2, done.stderr[-6000:]
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("case", "error", "step"),
    [
        ("on_start", "OSError('it broke')", 0),
        ("on_epoch_start", "OSError('it broke')", 0),
        ("on_step", "OSError('it broke')", 1),
        ("revise", "OSError('it broke')", 3),
        ("on_epoch_end", "OSError('it broke')", 3),
        ("on_end", "OSError('it broke')", 6),
        ("loader", "OSError('it broke')", 2),
        ("first loader", "OSError('it broke')", 2),
        ("exit", "SystemExit(3)", 1),
        ("awkward", "it broke", 1),
        ("before a meeting", "OSError('it broke')", 3),
        ("validation", "OSError('it broke')", 3),
        ("hang", "SystemExit(143)", 2),
    ],
)
def test_a_failure_on_one_rank_reaches_all_and_leaves_a_checkpoint(ranks, case, error, step):
    expected = {name: p.detach() for name, p in by_hand(JOINED * 2).named_parameters()}
    for rank, own in enumerate(ranks):
        raised, saved_at, params, counted, _ = own[case]
        assert error in raised and saved_at == step
        assert_trees_close(params, expected)
        assert counted == 6 * (rank + 1)  # a hook's values come back on their own rank


def test_the_error_names_its_rank(ranks):
    assert "raised on rank 1" in ranks[0]["loader"][0]
    assert "raised on rank 0" in ranks[1]["first loader"][0]
    assert all("it broke" in own["no folder"] for own in ranks)


@pytest.mark.parametrize("case", ["loader", "first loader", "hang"])
def test_no_rank_replays_its_stream(ranks, case):
    assert [own[case][-1] for own in ranks] == [4, 4]


def test_the_hosts_meet_twice_a_step(ranks):
    assert ranks[0]["per step"] == 2


@pytest.mark.parametrize("sender", ["torchrun", "slurm"])
def test_sigterm_to_a_job_with_loader_workers_leaves_a_checkpoint(ranks, sender):
    for error, step, resumed, expected in (own[sender] for own in ranks):
        assert "SystemExit(143)" in error and step == 4
        assert_trees_equal(resumed, expected)


def test_ranks_that_cannot_share_one_order_are_refused(ranks):
    for own in ranks:
        assert "give batches other seed" in own["order"]
        assert "give batches other examples" in own["sizes"]
        assert "DistributedSamplers have different seeds" in own["sampler"]


def test_hooks_values_that_fit_no_other_number_of_ranks_are_announced(folder, tmp_path):
    def resume(name):
        run_dir = shutil.copytree(folder / name, tmp_path / name)
        fit(JOINED, counter := Counter(), steps=2, run_dir=run_dir)
        return counter.total

    assert resume("equal values") == 2
    with pytest.warns(ps.PurestepWarning, match="Counter kept other values on each of 2 ranks"):
        assert resume("own values") == 2
