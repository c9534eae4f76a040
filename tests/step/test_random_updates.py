"""Code that draws random numbers in an update gets them from the state."""

import functools
import random

import noisy_updates
import numpy as np
import pytest
import torch
from noisy_updates import CASES, NOISE, built

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, batch, batches, cross_entropy, mlp, run
from purestep import optim
from purestep._values import randomness
from purestep.optim import schedules


def differ(one, other):
    return not torch.allclose(one.params["0.bias"], other.params["0.bias"])


@pytest.mark.parametrize("name", CASES)
def test_the_numbers_follow_the_state_and_leave_the_generator_alone(name, wrap):
    init, step = built(name)
    step, results = wrap(step), []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        results.append(step(init(), batch())[0])
        assert torch.equal(torch.get_rng_state(), before)
    assert_trees_equal(*results)
    assert differ(step(init(seed=1), batch())[0], results[0])
    assert name == "init" or differ(step(init().replace(step=1), batch())[0], results[0])


@pytest.mark.parametrize("name", ["chain", "from_torch", "gradients"])
def test_such_a_step_keeps_all_the_laws(name):
    ps.testing.check_step(*built(name), batches(1), compiled="eager")


@pytest.mark.parametrize("name", ["chain", "from_torch", "init"])
def test_such_a_transform_keeps_its_contract(name):
    ps.testing.check_transform(CASES[name]["optimizer"], {"w": torch.ones(3)})


@pytest.mark.parametrize("name", ["transform", "precondition", "gradients", "after_update"])
def test_each_member_of_a_population_draws_its_own(name, wrap):
    init, step = built(name)
    step, population = wrap(ps.vmap(step)), ps.stack([init(0), init(1)])
    state, _ = step(population, batch())
    assert_trees_equal(step(population, batch())[0], state)
    assert differ(*ps.unstack(state))


def test_each_phase_draws_its_own_standard_normal_numbers(wrap):
    def update(grads, state, params, context=None):
        return {}, torch.randn(4000)

    spy = optim.Transform(lambda params: torch.zeros(4000), update)
    init, step = ps.make_step(mlp(), phases=dict.fromkeys("ab", ps.Phase(cross_entropy, spy)))
    drawn = torch.stack(list(wrap(step)(init(), batch())[0].opt_state.values()))
    assert_trees_close(drawn.cov(), torch.eye(2), atol=0.08, rtol=0)


def test_pythons_and_numpys_generators_follow_the_state_too():
    def shifted(params):
        return {name: p + random.random() + np.random.rand() for name, p in params.items()}

    init, step = kit.momentum_step(after_update=shifted)
    ps.testing.check_step(init, step, batches(1))


def test_a_makers_own_draws_leave_those_of_the_loss_as_they_were(wrap):
    class Idle(ps.GradientMaker):
        def gradients(self, objective, state):
            torch.rand(3)
            return objective()

    model, data = kit.noisy_mlp(torch.float64), batches(2)
    steps = [kit.momentum_step(model=model, grads=maker) for maker in (Idle(), None)]
    assert_trees_equal(*(run(wrap(step), init(), data).params for init, step in steps))


def seedings(optimizer, monkeypatch, **options):
    init, step = ps.make_step(mlp(), cross_entropy, optimizer, **options)
    state, keys = init(), []
    monkeypatch.setattr(randomness, "_seed_python_and_numpy", keys.append)
    step(state, batch())
    return len(keys)


def test_only_a_users_code_pays_for_seeding(monkeypatch):
    lr = schedules.warmup(schedules.cosine(0.1, steps=9), steps=2)
    groups = {"0.*": optim.adamw(lr), "2.bias": optim.sgd(schedules.plateau(0.1))}
    groups["*"] = optim.rmsprop(schedules.by_epoch(lr))
    own = optim.chain(optim.clip_by_global_norm(1.0), optim.partition(groups))
    assert seedings(own, monkeypatch, grads=ps.curvature.kfac()) == 1  # for the forward pass
    assert seedings(optim.chain(own, NOISE), monkeypatch) == 2
    wrapper = functools.wraps(own.update)(lambda *args: own.update(*args))
    assert seedings(own._replace(update=wrapper), monkeypatch) == 2


@pytest.mark.slow
def test_all_ranks_draw_the_same_numbers_as_one_process(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = noisy_updates.__file__
    kit.python(*torchrun, "--nproc-per-node=2", script, tmp_path, GLOO_SOCKET_IFNAME="lo")
    (first, warned), (second, _) = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    assert_trees_equal(list(first.values()), list(second.values()))
    assert len(warned) == 1 and "poisson" in warned[0]
    data = [kit.joined(batches(4)[at : at + 2]) for at in (0, 2)]
    for name in CASES.keys() - {"gradients"}:  # which are each rank's own, as dropout is
        init, step = built(name)
        assert_trees_close(first[name, "eager"], dict(run(step, init(), data).params))
