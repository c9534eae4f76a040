import pieces_process as script
import pytest
import torch

import kit


@pytest.mark.slow
def test_two_ranks_with_sharded_moments_equal_one_process(tmp_path):
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    kit.python("-m", *launch, script.__file__, tmp_path, GLOO_SOCKET_IFNAME="lo")
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    kit.assert_trees_equal(first, second)
    parts = kit.batches(6)
    data = [kit.joined(parts[at : at + 2]) for at in (0, 2, 4)]
    for name in script.OPTIMIZERS:
        kit.assert_trees_close(first[name], (script.trained(name, data)[0], True))
    kit.assert_trees_close(first["traced"][0], script.trained("custom", data, wrap=kit.traced)[0])
    kit.assert_trees_close(first["handed over"], (script.handed_over(data)[0], True))
