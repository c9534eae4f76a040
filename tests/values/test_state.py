import dataclasses
import pickle

import optree
import pytest
import torch
from torch.utils import _pytree

import kit
import purestep as ps
from kit import assert_trees_equal, batch, cross_entropy, noisy_mlp, run
from purestep import optim

F32 = torch.float32


@pytest.fixture(scope="module")
def new_state():
    """From a traced step, which packs its results, and with gradients pending."""
    torch.manual_seed(0)
    init, step = ps.make_step(noisy_mlp(), cross_entropy, optim.adam(), accumulate=2, ema=0.9)
    step = kit.traced(step)
    return lambda: run(step, init(seed=5), [batch(dtype=F32)])


def test_a_state_pickles(new_state):
    state = new_state()
    assert_trees_equal(pickle.loads(pickle.dumps(state)), state)


@pytest.mark.parametrize("library", [optree, _pytree], ids=["optree", "torch"])
def test_a_state_is_a_pytree(new_state, library):
    state = new_state()
    assert_trees_equal(library.tree_map(torch.clone, state), state)
    assert len(library.tree_leaves(state)) > 30


def test_a_state_is_frozen(new_state):
    state = new_state()
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.step = 3
    with pytest.raises(TypeError):
        state.params["0.weight"] = None


def test_a_state_moves_all_but_the_hosts_counters(new_state):
    moved = new_state().to("meta")
    assert moved.params["0.weight"].is_meta and moved.pending.spoiled.is_meta
    assert (int(moved.step), int(moved.seed)) == (1, 5)


def test_a_states_repr_is_short(new_state):
    assert len(repr(new_state())) < 120
