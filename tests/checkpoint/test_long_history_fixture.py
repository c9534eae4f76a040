"""A run of format 2 whose older history is in files that its checkpoints share. It never changes.

It was written by: PYTHONPATH=tests python tests/checkpoint/test_long_history_fixture.py FOLDER
"""

import shutil
import sys

import torch

import kit
import purestep as ps


def train(run_dir, epochs):
    model = torch.nn.Linear(2, 1).double()
    for param in model.parameters():
        param.data.fill_(0.5)
    init, step = ps.make_step(model, lambda m, x: m(x).square().mean(), ps.optim.sgd(0.01))
    data = [torch.arange(6).double().cos().view(3, 2)]
    state, history = ps.fit(step, init(), data, epochs=epochs, run_dir=run_dir, keep=1, loggers=[])
    return state, kit.untimed(history)


def test_a_long_history_comes_back_whole(tmp_path):
    folder = shutil.copytree(kit.TESTS / "fixtures" / "format-2" / "long", tmp_path / "run")
    kit.assert_trees_close(train(folder, 110), train(None, 110))


if __name__ == "__main__":
    train(sys.argv[1], 100)
