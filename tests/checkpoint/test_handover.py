"""How many copies of a state `fit` and `load` hold. The CPU stands in for a GPU."""

import pickle
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep import optim
from purestep._checkpoint import handover
from purestep._values import tree

DATA = kit.batches(3)


def build():
    return ps.make_step(kit.mlp(), kit.cross_entropy, optim.adamw(0.1), ema=0.9)


def memory_of(state):
    large = state.params, state.opt_state, state.ema
    return [StorageWeakRef(leaf.untyped_storage()) for leaf in tree.tensors(large)]


@pytest.fixture
def evicting(monkeypatch):
    monkeypatch.setattr(handover, "_OWN_MEMORY", ("cpu",))


@pytest.mark.parametrize("resumes", [False, True])
def test_fit_holds_no_state_but_the_latest(tmp_path, resumes):
    (init, step), earlier, alive = build(), [], []
    if resumes:
        ps.fit(step, init(), DATA, steps=1, run_dir=tmp_path, loggers=[])

    def watched(state):
        earlier.extend(memory_of(state))
        return state

    def counting(state, batch):
        now = {ref.cdata for ref in memory_of(state)}
        alive.append(sum(not ref.expired() and ref.cdata not in now for ref in earlier))
        return step(watched(state), batch)

    ps.fit(counting, watched(init()), DATA, run_dir=tmp_path, loggers=[])
    assert alive == [0] * (3 - resumes)


def test_a_held_state_gives_up_its_memory_and_comes_back_unchanged(evicting, wrap):
    init, step = build()
    held, expected = (kit.run(step, init(), DATA) for _ in range(2))
    memory, freed = memory_of(held), []
    hooks = [lambda run: freed.append(all(ref.expired() for ref in memory))]
    ps.fit(kit.traced(step, donate=True), held, DATA, hooks=hooks, loggers=[])
    assert freed == [True] * 3
    assert_trees_equal(wrap(step)(held, DATA[0]), wrap(step)(expected, DATA[0]))
    assert_trees_equal(held, expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda state, step: pickle.loads(pickle.dumps(state)),
        lambda state, step: state.replace(params=dict(state.ema)),
        lambda state, step: kit.traced(step, donate=True)(state, DATA[0]),
        lambda state, step: ps.fit(step, state, DATA, loggers=[])[0],
    ],
)
def test_an_evicted_state_works_as_any_other(evicting, use):
    init, step = build()
    held = init()
    ps.fit(step, held, DATA, loggers=[])
    assert_trees_equal(use(held, step), use(init(), step))


def test_a_tensor_that_the_caller_holds_stays_the_states_own(evicting):
    init, step = build()
    held = init()
    weight = held.params["0.weight"]
    ps.fit(kit.traced(step, donate=True), held, DATA, loggers=[])
    assert held.params["0.weight"] is weight and torch.equal(weight, init().params["0.weight"])


def test_running_out_of_memory_half_way_leaves_the_callers_state_whole(evicting, monkeypatch):
    init, step = build()
    held, room, clone = init(), iter(range(5)), torch.Tensor.clone

    def scarce(tensor):
        if next(room, None) is None:
            raise torch.OutOfMemoryError
        return clone(tensor)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch.Tensor, "clone", scarce)
        ps.fit(step, held, DATA, loggers=[])
    assert_trees_equal(held, init())


@pytest.mark.parametrize("weights_only", [False, True])
def test_resuming_and_loading_leave_the_callers_state_alone(tmp_path, weights_only):
    init, step = build()
    held = init()
    for steps in (1, 2):
        trained, _ = ps.fit(step, held, DATA, steps=steps, run_dir=tmp_path, loggers=[])
    assert_trees_equal(ps.load(tmp_path, held, weights_only=weights_only).ema, trained.ema)
    assert_trees_equal(held, init())


def test_each_tensor_is_freed_before_the_next_is_copied(tmp_path, monkeypatch):
    ps.save(tmp_path, [torch.ones(2) for _ in range(4)])
    originals, alive, clone = [], [], torch.Tensor.clone

    def like():
        tensors = [torch.zeros(2) for _ in range(4)]
        originals.extend(map(weakref.ref, tensors))
        return tensors

    def counting(tensor):
        alive.append(sum(ref() is not None for ref in originals))
        return clone(tensor)

    monkeypatch.setattr(torch.Tensor, "clone", counting)
    ps.load(tmp_path, like())
    assert alive == [4, 3, 2, 1]
