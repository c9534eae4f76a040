"""States with a count in each slot, saved or pickled, go on as if they had never stopped.

The fixtures must never change. A purestep that writes format version 1 made them with:
python tests/checkpoint/test_migration.py tests/fixtures/format-1/states
"""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch

import kit
import purestep as ps
from purestep import optim
from purestep._checkpoint import checkpoint
from purestep.testing import assert_trees_close, assert_trees_equal

STATES = kit.TESTS / "fixtures" / "format-1" / "states"
KINDS = ["partition", "phases", "population"]
SAVED_AT = 4


def sometimes_gated(model, batch):
    gate = model.gate.square().sum() if len(batch[0]) == 6 else 0
    return kit.cross_entropy(model, batch) + gate


def build(kind):
    model = kit.mlp()
    model.gate = torch.nn.Parameter(torch.ones(2))  # first in the module, and last by name
    for param in model.parameters():  # not from a generator, whose numbers a new torch may change
        param.data = torch.arange(1, param.numel() + 1).double().sin().view_as(param) / 2
    adam = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.05))
    if kind == "population":
        init, step = ps.make_step(model, sometimes_gated, adam)
        members = [optim.with_hyperparams(init(), lr=lr) for lr in (0.01, 0.1)]
        return ps.stack(members), ps.vmap(step)
    if kind == "phases":
        heavy = optim.sgd(optim.schedules.linear(0.1, steps=9), momentum=0.9, dampening=0.5)
        phases = {
            "first": ps.Phase(sometimes_gated, adam, params=("gate", "0.*")),
            "second": ps.Phase(kit.cross_entropy, heavy, params="2.*", window=ps.Window(every=2)),
        }
        init, step = ps.make_step(model, phases=phases)
        return init(), step
    groups = {
        ("gate", "0.bias"): optim.adagrad(0.1, lr_decay=0.5),
        "0.weight": optim.from_torch(torch.optim.RAdam, lr=0.1),
        "2.bias": optim.rmsprop(),
        "*": optim.adam(0.1, amsgrad=True),
    }
    init, step = ps.make_step(model, sometimes_gated, optim.partition(groups))
    return init(), step


def data():
    inputs, labels = torch.arange(24).double().square().cos().view(6, 4), torch.arange(6) % 3
    return [(inputs[:size], labels[:size]) for size in (4, 6, 4, 5, 6, 4, 6)]


def unpickled(kind):
    return pickle.loads((STATES / f"{kind}.pickle").read_bytes())


@pytest.mark.parametrize("source", ["checkpoint", "pickle"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_old_state_goes_on_as_an_unbroken_run(kind, source):
    first, step = build(kind)
    old = unpickled(kind) if source == "pickle" else ps.load(STATES / kind, like=first)
    unbroken = kit.run(step, first, data()[:SAVED_AT])
    assert_trees_close(old, unbroken, atol=1e-10)
    rest = data()[SAVED_AT:]
    assert_trees_close(kit.run(step, old, rest), kit.run(step, unbroken, rest), atol=1e-10)


def test_the_weights_alone_load_from_an_old_checkpoint():
    loaded = ps.load(STATES / "phases", like=build("partition")[0], weights_only=True)
    assert_trees_equal(loaded.params, unpickled("phases").params)


def test_an_optimizers_state_that_a_hook_kept_is_converted_too():
    kept = checkpoint.read(STATES / "partition").run()
    assert kept["gate,0.bias"].counts.tolist() == [4, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_state_is_saved_and_pickled_as_it_is(kind, tmp_path):
    state = unpickled(kind)
    ps.save(tmp_path / "again", state)
    assert json.loads((tmp_path / "again" / "manifest.json").read_text())["version"] > 1
    assert_trees_equal(ps.load(tmp_path / "again", like=build(kind)[0]), state)
    assert_trees_equal(pickle.loads(pickle.dumps(state)), state)


if __name__ == "__main__":
    for kind in KINDS:
        first, step = build(kind)
        state = kit.run(step, first, data()[:SAVED_AT])
        checkpoint.write(Path(sys.argv[1], kind), state, state.opt_state)
        Path(sys.argv[1], f"{kind}.pickle").write_bytes(pickle.dumps(state))
