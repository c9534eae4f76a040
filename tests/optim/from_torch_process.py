"""Ends the runs that test_from_torch_in_a_process.py began: python from_torch_process.py FOLDER"""

import sys

import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

import kit
import purestep as ps
from purestep import optim

DATA = kit.batches(8, dtype=torch.float32)


def lookahead(params):
    return pytorch_optimizer.Lookahead(torch.optim.AdamW(params), k=3)


OPTIMIZERS = {
    "counts in its groups": (prodigyopt.Prodigy, {}),
    "has modes": (schedulefree.AdamWScheduleFree, {}),
    "wraps another": (lookahead, {}),
    "keeps queues": (pytorch_optimizer.AdaShift, {"keep_num": 3}),
    "keeps helpers": (pytorch_optimizer.Conda, {"update_proj_gap": 3}),
    "draws": (pytorch_optimizer.Kron, {}),
}


def made(name):
    torch.manual_seed(0)
    make, options = OPTIMIZERS[name]
    optimizer = optim.from_torch(make, **options)
    return ps.make_step(kit.mlp(torch.float32), kit.cross_entropy, optimizer)


if __name__ == "__main__":
    for name in reversed(OPTIMIZERS):  # the order in which they are made must not matter
        init, step = made(name)
        state = ps.load(f"{sys.argv[1]}/{name}", init(1))
        ps.save(f"{sys.argv[1]}/{name} ended", kit.run(step, state, DATA[4:]))
