"""Runs with a frozen bfloat16 layer and an average, in each format since 2. They never change.

Each was written by: PYTHONPATH=tests python tests/checkpoint/test_frozen_fixture.py FOLDER
"""

import shutil
import sys

import pytest
import torch

import kit
import purestep as ps
from purestep._checkpoint import storage


def train(run_dir, steps, base=0.0):
    model = torch.nn.ModuleList([torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)]).double()
    for param in model.parameters():
        param.data = torch.arange(param.numel()).double().view_as(param) / 4
    model[0].bias.data += base
    model[0].bfloat16().requires_grad_(False)

    def loss_fn(model, x):
        return model[1](model[0](x).double()).square().mean()

    init, step = ps.make_step(model, loss_fn, ps.optim.adam(0.01), ema=0.5)
    data = [torch.arange(6).bfloat16().view(3, 2)] * 4
    state, history = ps.fit(step, init(), data, steps=steps, run_dir=run_dir, keep=1, loggers=[])
    return state, kit.untimed(history)


@pytest.mark.parametrize("base", [0.0, 1.0])
@pytest.mark.parametrize("version", range(2, storage.VERSION + 1))
def test_a_run_goes_on_with_its_own_frozen_weights(tmp_path, version, base):
    fixture = kit.TESTS / "fixtures" / f"format-{version}" / "frozen"
    folder = shutil.copytree(fixture, tmp_path / "run")
    for steps in (8, 10):  # the second call reads what the first has written
        kit.assert_trees_close(train(folder, steps, base), train(None, steps))


if __name__ == "__main__":
    train(sys.argv[1], 6)
