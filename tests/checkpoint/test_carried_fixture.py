"""Runs of a model that carries attributes, in each format since 4, and one that was accumulating.

Each was written by: PYTHONPATH=tests python tests/checkpoint/test_carried_fixture.py FOLDER
format-3/accumulating is from commit 9d27877, which weighed a scalar loss by its batch's size.
"""

import pickle
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

import kit
import purestep as ps
from purestep._checkpoint import storage

FIXTURES = kit.TESTS / "fixtures"


def without_generators(model):
    """Their numbers may change with a new torch."""
    for param in model.parameters():
        param.data = torch.arange(param.numel()).double().sin().view_as(param) / 2
    return model


def carrying(run_dir, steps):
    from habits import Pair, loss_fn, model_with

    names = ["HiddenState", "Annealing", "Window", "OwnObject", "ExtraState", "KeptActivations"]
    model = without_generators(model_with([*names, "RunningMeanInPlace", "LateBuffer"]))
    init, step = ps.make_step(model, loss_fn, ps.optim.sgd(0.1, 0.9))
    data = [Pair(torch.arange(n, n + 20).double().cos().view(5, 4), 1.0) for n in range(4)]
    return ps.fit(step, init(), data, steps=steps, run_dir=run_dir, keep=1, loggers=[])[0]


@pytest.mark.parametrize("version", range(4, storage.VERSION + 1))
def test_a_run_goes_on_with_its_attributes(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"format-{version}" / "carried", tmp_path / "run")
    kit.assert_trees_close(carrying(folder, 9), carrying(None, 9), atol=1e-7)
    state = pickle.loads((FIXTURES / f"format-{version}" / "carried.pickle").read_bytes())
    kit.assert_trees_close(state, carrying(None, 6), atol=1e-7)


LABELS = [[0, -100, -100], [1, 2, 0], [2, -100, 1], [0, 0, -100]]
DATA = [
    (torch.arange(n, n + 12).double().cos().view(3, 4), torch.tensor(y))
    for n, y in enumerate(LABELS)
]


def accumulating(loss_fn=kit.cross_entropy):
    return ps.make_step(without_generators(kit.mlp()), loss_fn, ps.optim.sgd(1.0), accumulate=2)


@pytest.mark.parametrize("stored", ["checkpoint", "pickle", "saved again"])
def test_an_older_accumulation_ends_in_its_own_unit(stored, wrap, tmp_path):
    init, step = accumulating()
    state = ps.load(FIXTURES / "format-3" / "accumulating", like=init())
    if stored == "pickle":
        state = pickle.loads((FIXTURES / "format-3" / "accumulating.pickle").read_bytes())
    elif stored == "saved again":
        ps.save(tmp_path, state)
        state = ps.load(tmp_path, like=init())

    _, by_examples = accumulating(lambda m, b: ps.Mean(3 * F.cross_entropy(m(b[0]), b[1]), 3))
    expected = kit.run(step, kit.run(by_examples, init(), DATA[:2]), DATA[2:])
    kit.assert_trees_close(kit.run(wrap(step), state, DATA[1:]).params, expected.params)


if __name__ == "__main__":
    if storage.VERSION < 4:
        init, step = accumulating()
        ps.save(sys.argv[1], state := step(init(), DATA[0])[0])
    else:
        state = carrying(sys.argv[1], 6)
    with open(f"{sys.argv[1]}.pickle", "wb") as file:
        pickle.dump(state, file)
