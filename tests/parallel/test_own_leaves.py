"""On two real processes, every leaf keeps its bits and its rank, when saved and when exchanged."""

import json

import own_leaves_process as script
import pytest
import torch

import kit
import purestep as ps
from kit import assert_trees_equal

# One worker runs the whole file, as the tests share their launch.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own leaves")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    kit.python("-m", *launch, script.__file__, folder, GLOO_SOCKET_IFNAME="lo")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_resumed_rank_has_its_own_buffers_average_and_extras(ranks, accumulate):
    for rank, found in enumerate(ranks):
        resumed, unbroken = found["resumed", accumulate]
        assert_trees_equal(resumed, unbroken)
        inputs = [batch[0] for batch in kit.batches(12)[rank::2]]
        assert_trees_equal(resumed.buffers["before"], inputs[-1].mean(0))
        assert_trees_equal(resumed.extras["sum"], sum(x.sum() for x in inputs))


def test_leaves_may_differ_in_order_sign_shape_kind_and_name(ranks):
    for rank, found in enumerate(ranks):
        assert_trees_equal(found["extras"], script.extras(rank))


def test_frozen_weights_are_sent_only_if_they_differ_and_no_module_is_written(ranks):
    first = script.with_frozen_layer(0).state_dict()
    for rank, found in enumerate(own["frozen"] for own in ranks):
        assert found["sent"] == [first[name].nbytes for name in ("0.weight", "1.weight", "1.bias")]
        assert found["shared"] == ["0.bias"]
        assert_trees_equal(found["state"].params["0.weight"], first["0.weight"])
        assert_trees_equal(found["state"].ema["0.weight"], first["0.weight"])
        assert_trees_equal(found["module"], dict(script.with_frozen_layer(rank).state_dict()))


def test_only_what_differs_is_saved_by_each_rank(folder):
    spread = json.loads((folder / "buffers" / "manifest.json").read_text())["values"]["spread"]
    assert sorted(spread) == ["buffers/before", "ema/before"]


def test_one_process_gets_the_first_ranks_and_is_told_of_extras(folder):
    like = script.remembering()[0]()
    loaded = ps.load(folder / "buffers", like)
    assert_trees_equal(loaded.buffers["before"], kit.batch(8, 0)[0].mean(0))
    with pytest.warns(ps.PurestepWarning, match="2 ranks differ in extras/array, extras/memory"):
        whole = ps.load(folder / "extras", like.replace(extras=script.extras(0)))
    assert_trees_equal(whole, loaded.replace(extras=script.extras(0)))
    assert_trees_equal(ps.load(folder / "extras", like, weights_only=True).params, loaded.params)


def test_what_one_rank_cannot_store_raises_on_all(ranks):
    for found in ranks:
        assert found["unstorable"].startswith("TypeError: extras/odd holds a object")


def test_one_ranks_part_is_not_saved_as_the_whole(ranks):
    for found in ranks:
        assert found["shards"].startswith("ValueError: This holds only one rank's part")
        assert found["pending"].startswith("ValueError: This holds only one rank's part")


@pytest.mark.parametrize(("length", "backend"), script.EXCHANGES)
def test_buffers_get_the_bits_of_the_first_ranks(ranks, length, backend):
    for found in ranks:
        for buffers in found[length, backend][:2]:  # at the start, and after an update
            assert_trees_equal(buffers, script.buffers(0, length), nan_at=["spe*", "signalling"])


@pytest.mark.parametrize(("length", "backend"), script.EXCHANGES)
def test_meters_add_up_in_64_bits(ranks, length, backend):
    expected = {
        "long": torch.tensor([2**54 + 2, -(2**63) + 1, 2**33 - 2]),
        "octet": torch.tensor(400),
        "flag": torch.tensor(2),
        "half": torch.tensor(120000.0, dtype=torch.float64),
        "wave": torch.tensor(1 + 4j, dtype=torch.complex128),
    }
    for found in ranks:
        assert_trees_equal(found[length, backend][2], expected)


@pytest.mark.parametrize(("half", "tolerance"), [(None, 1e-6), (torch.float16, 1e-3)])
def test_a_complex_gradient_keeps_its_imaginary_part(ranks, half, tolerance):
    data, model = [kit.joined(kit.batches(2))], script.complex_model()
    expected = kit.by_hand(model, script.magnitude, lambda p: torch.optim.SGD(p, 1.0), data)
    kit.assert_matches(ranks[1]["complex", half], expected, atol=tolerance)
