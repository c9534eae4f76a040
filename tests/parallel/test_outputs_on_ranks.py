"""On three real processes with uneven shares, predictions and meters are those of one."""

import outputs_process as script
import pytest
import torch
from outputs_kit import assert_reports, expected
from torch.utils.data import DistributedSampler

import kit

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("outputs")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"
    kit.python("-m", *launch, script.__file__, folder, GLOO_SOCKET_IFNAME="lo")
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(3)]


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        *[(source, slice(None)) for source in ("batches", "sampler", "whole")],
        ("two examples", slice(2)),
        ("shuffled", list(DistributedSampler(range(25), 1, 0))),
    ],
)
def test_every_rank_gets_each_example_once_and_in_order(ranks, source, rows):
    with torch.no_grad():
        wanted = script.outputs(script.made(), [script.EXAMPLES[0][rows]])
    for found in ranks:
        kit.assert_trees_close(found[source], wanted)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("by hand", "cannot tell the order"),
        ("dropped", "drop_last=False"),
        ("filtered", "a share of 10 examples, but its batches hold 7"),
        ("unequal", "do not add up"),
    ],
)
def test_an_unknown_order_is_refused_on_every_rank(ranks, source, message):
    assert all(message in found[source] for found in ranks)


def test_meters_equal_scikit_learn_and_torchmetrics_after_a_resume(ranks):
    inputs, target = script.EXAMPLES
    wanted = expected(script.made()(inputs), target)
    for found in ranks:
        assert_reports(found["evaluated"], wanted)
        for (entry,) in (found["history", 1], found["history", 2]):
            assert_reports(entry, wanted)
            assert_reports(entry, wanted, "val/{}".format)
