"""SOAP against pytorch_optimizer's, and when it refreshes.

The basis of a gradient's null space is arbitrary, so the comparisons use shapes that have none.
"""

import pytest
import pytorch_optimizer
import torch
from test_muon import noise, trained, trained_by_torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal
from purestep import optim

SHAPES = {"a": (4, 4), "b": (4, 4), "tall": (5, 4), "kernel": (4, 3, 2, 2), "bias": (2,)}


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()


def soap_step(frequency=2, **options):
    optimizer = optim.soap(0.05, precondition_frequency=frequency)
    return ps.make_step(model(), loss_fn, optimizer, **options)


def loss_fn(model, batch):
    return kit.reconstruction(model, batch[0])


def slot(state):
    return state.opt_state[0].slots["0.weight"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "weight_decay": 0.5, "precondition_frequency": 3, "shampoo_beta": 0.5},
        {"lr": 0.1, "betas": (0.5, 0.8), "precondition_frequency": 1, "max_precondition_dim": 4},
        {"lr": 0.1, "precondition_frequency": 2, "precondition_1d": True, "eps": 0.1},
    ],
)
def test_it_has_the_numbers_of_pytorch_optimizer(options):
    params, *gradients = (noise(SHAPES, seed, torch.float64) for seed in range(14))
    for grads in gradients[8:]:  # the oracle has one count for all, so no gap may end
        del grads["b"]
    expected = trained_by_torch(lambda p: pytorch_optimizer.SOAP(p, **options), params, gradients)
    # The oracle's QR is in float32.
    tolerance = {"rtol": 0, "atol": options.get("lr", 3e-3) * 1e-4}
    assert_trees_close(trained(optim.soap(**options), params, gradients), expected, **tolerance)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_equals_the_hand_written_loop(wrap, accumulate):
    data, (init, step) = kit.batches(10), soap_step(accumulate=accumulate)
    wholes = [kit.joined(data[at : at + accumulate]) for at in range(0, 10, accumulate)]
    expected = kit.by_hand(
        model(),
        loss_fn,
        lambda p: pytorch_optimizer.SOAP(p, 0.05, precondition_frequency=2),
        wholes,
    )
    kit.assert_matches(kit.run(wrap(step), init(), data), expected, rtol=0, atol=1e-5)


def test_it_keeps_the_contract():
    ps.testing.check_transform(optim.soap(optim.schedules.cosine(0.1, steps=9), eps=0))


def test_half_precision_weights_get_a_state_in_float32():
    params = noise({"w": (3, 3)}, 0, torch.bfloat16)
    ps.testing.check_transform(optim.soap(precondition_frequency=2), params, compiled=False)
    assert optim.soap().init(params)[0].slots["w"]["basis1"].dtype is torch.float32


def test_one_graph_refreshes_and_one_does_not():
    init, step = soap_step(3)
    fast, states = kit.traced(step), [init()]
    for batch in kit.batches(8):
        states.append(fast(states[-1], batch)[0])
    bases = [slot(state)["basis1"] for state in states]
    assert [at for at in range(8) if not bases[at].equal(bases[at + 1])] == [0, 3, 6]
    assert fast.compilations == 2


def test_a_skipped_refresh_changes_nothing_and_the_next_finds_the_eigenvectors(wrap):
    init, step = soap_step()
    step, state, bad = wrap(step), init(), kit.poisoned(kit.batch())
    for _ in range(2):  # the first refresh, and a later one
        skipped = step(state, bad)[0]
        assert_trees_equal(kit.learned(skipped), kit.learned(state))
        moved = kit.run(step, skipped, kit.batches(3))
        if state.step == 0:
            found = slot(kit.run(step, skipped, kit.batches(2)))
            rotated = found["basis1"] @ found["gram1"] @ found["basis1"].T
            assert_trees_close(rotated, torch.linalg.eigvalsh(found["gram1"]).flip(0).diag())
        state = moved


def test_a_late_first_refresh_keeps_the_updates_small():
    """Rows that were never looked up have v = 0, and the new basis moves other rows' m there."""
    torch.manual_seed(0)
    table = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 5))
    optimizer = optim.unfreeze(optim.soap(1e-3, precondition_frequency=5), {"0.*": 1})
    init, step = ps.make_step(table, kit.cross_entropy, optimizer)
    state, tokens = init(), torch.arange(49, 13, -1).view(9, 4)
    for batch in zip(tokens, tokens % 5, strict=True):
        before, (state, _) = state, step(state, batch)
        assert (state.params["0.weight"] - before.params["0.weight"]).abs().max() < 1e-2
    assert slot(state)["refreshed"]


def test_it_resumes_with_the_same_bits(tmp_path):
    data, (init, step) = kit.batches(14), soap_step(3, accumulate=2)
    ps.save(tmp_path / "state", kit.run(step, init(), data[:5]))
    resumed = kit.run(step, ps.load(tmp_path / "state", init()), data[5:])
    assert_trees_equal(resumed, kit.run(step, init(), data))


def test_only_an_optimizer_that_refreshes_has_its_updates_counted():
    assert "updates" not in kit.momentum_step()[0]().counters
    wrapped = optim.Transform(optim.soap().init, lambda *given: optim.soap().update(*given))
    init, step = ps.make_step(model(), loss_fn, wrapped, accumulate=2)
    assert kit.run(step, init(), kit.batches(5)).counters["updates"] == 2


def test_members_of_a_population_train_as_they_would_alone(wrap):
    data, (init, step) = kit.batches(4), soap_step()
    members = [optim.with_hyperparams(init(), lr=lr) for lr in (0.1, 0.01)]
    together = ps.unstack(kit.run(wrap(ps.vmap(step)), ps.stack(members), data))
    for one, member in zip(together, members, strict=True):
        assert_trees_close(one.params, kit.run(step, member, data).params)


@pytest.mark.slow
def test_two_ranks_with_sharded_moments_equal_one_process():
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    kit.python("-m", *launch, __file__, GLOO_SOCKET_IFNAME="lo")


def test_a_trace_needs_a_context():
    optimizer, params = optim.soap(), noise({"w": (2, 2)}, 0)
    with pytest.raises(ps.TraceError, match="fourth argument"):
        kit.traced(optimizer.update)(params, optimizer.init(params), params)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: optim.soap(precondition_frequency=0), "precondition_frequency must be at least"),
        (lambda: optim.soap(shampoo_beta=1), r"shampoo_beta must be in \[0, 1\)"),
        (lambda: optim.soap().init({"w": torch.ones(2, 2) * 1j}), "complex parameters, but got w"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def on_a_rank():
    parallel, data = ps.parallel.data_parallel(shard_optimizer=True, timeout=120), kit.batches(5)
    muon = optim.muon(0.02, ns_dtype=torch.float64)
    soap = optim.soap(0.05, precondition_frequency=2)
    optimizer = optim.partition({"0.weight": muon, "*": soap})
    init, step = ps.make_step(model(), loss_fn, optimizer, parallel=parallel)
    with pytest.warns(ps.PurestepWarning, match="Every rank keeps the whole of .*2.weight"):
        first = init()
    shared = kit.run(step, first, [(inputs[parallel.rank :: 2],) for inputs, _ in data])
    init, step = ps.make_step(model(), loss_fn, optimizer)
    assert_trees_close(shared.params, kit.run(step, init(), data).params)


if __name__ == "__main__":
    on_a_rank()
