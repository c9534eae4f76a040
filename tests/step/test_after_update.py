import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    cross_entropy,
    learned,
    mlp,
    momentum_step,
    poisoned,
    run,
    traced,
)
from purestep import optim, stages

CEILING = math.log(2)


def clip_model():
    model = nn.ModuleDict({"image": nn.Linear(4, 3), "text": nn.Embedding(3, 3)})
    model.logit_scale = nn.Parameter(torch.tensor(CEILING + 0.3))
    return model.double()


def clip_loss(model, batch):
    images, texts = F.normalize(model.image(batch[0])), F.normalize(model.text.weight)
    return F.cross_entropy(model.logit_scale.exp() * images @ texts.T, batch[1])


def merged(params):
    return params | {"logit_scale": params["logit_scale"].clamp(0, CEILING)}


def assigned(params):
    params["logit_scale"] = params["logit_scale"].clamp(0, CEILING)
    return params


def in_place(params):
    params["logit_scale"].clamp_(0, CEILING)
    return params


def clamp(params):
    return {name: param.clamp(-0.2, 0.2) for name, param in params.items()}


@pytest.mark.parametrize("after_update", [merged, assigned, in_place])
def test_clips_clamp_and_the_average_equal_the_hand_written_loop(after_update, wrap):
    model, data = clip_model(), batches(4)
    init, step = ps.make_step(model, clip_loss, optim.adam(0.1), ema=0.5, after_update=after_update)
    state = run(wrap(step), init(), data)

    optimizer, average = (
        torch.optim.Adam(model.parameters(), 0.1),
        copy.deepcopy(model).state_dict(),
    )
    for one in data:
        optimizer.zero_grad()
        clip_loss(model, one).backward()
        optimizer.step()
        with torch.no_grad():
            model.logit_scale.clamp_(0, CEILING)
        average = {name: (average[name] + new) / 2 for name, new in model.state_dict().items()}
    assert_matches(state, model)
    assert_trees_close(dict(state.ema), average)


def test_a_write_to_a_frozen_parameter_reaches_only_the_next_state(wrap):
    def halve(params):
        params["0.weight"].mul_(0.5)
        return params

    model = mlp()
    model[0].requires_grad_(False)
    init, step = momentum_step(model=model, after_update=halve)
    first = init()
    state, _ = wrap(step)(first, batch())
    assert_trees_equal(first, init())
    assert_trees_equal(state.params["0.weight"], first.params["0.weight"] * 0.5)
    assert state.params["0.bias"] is first.params["0.bias"]


def test_a_bad_step_rolls_it_back(wrap):
    init, step = momentum_step(after_update=clamp, ema=0.5)
    assert_trees_equal(learned(wrap(step)(init(), poisoned(batch()))[0]), learned(init()))


def test_a_result_that_is_not_finite_skips_the_update(wrap):
    init, step = momentum_step(after_update=lambda p: p | {"0.bias": p["0.bias"] / 0}, ema=0.5)
    state, metrics = wrap(step)(init(), batch())
    assert metrics["skipped"] and metrics["nonfinite"]
    assert_trees_equal(learned(state), learned(init()))


def test_it_runs_on_updates_and_flushes_and_not_on_calls_that_accumulate(wrap):
    model = mlp()
    init, step = momentum_step(model=model, after_update=clamp, accumulate=2)
    _, plain = momentum_step(model=model, accumulate=2)
    held, _ = (step := wrap(step))(init(), batch())
    assert_trees_equal(held.params, init().params)
    assert_trees_close(dict(step.flush(held)[0].params), clamp(plain.flush(held)[0].params))


def test_each_phase_sees_the_clamped_weights_of_the_one_before(wrap):
    model, data = mlp(), batches(2)
    phases = {name: ps.Phase(cross_entropy, optim.sgd(0.5), f"{name}.*") for name in "02"}
    init, step = ps.make_step(model, phases=phases, after_update=clamp)
    state = run(wrap(step), init(), data)
    for one in data:
        for layer in (model[0], model[2]):
            model.zero_grad()
            cross_entropy(model, one).backward()
            torch.optim.SGD(layer.parameters(), 0.5).step()
            model.load_state_dict(clamp(model.state_dict()))
    assert_matches(state, model)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("after_update", [merged, in_place])
def test_each_member_of_a_population_is_clamped(after_update, wrap):
    init, step = ps.make_step(clip_model(), clip_loss, optim.sgd(), after_update=after_update)
    members = [optim.with_hyperparams(init(), lr=lr) for lr in (0.1, 1.0)]
    population = run(wrap(ps.vmap(step)), ps.stack(members), batches(2))
    assert_trees_close(ps.unstack(population), [run(step, one, batches(2)) for one in members])


def test_a_plan_takes_it():
    model = mlp()
    plan = stages.Plan(model, cross_entropy, optim.sgd(0.1, 0.9), after_update=clamp)
    state = stages.init(plan)
    sums = stages.accumulate(plan, state, stages.differentiate(plan, state, batch()), batch())
    proposal = stages.optimize(plan, state, stages.reduce(plan, state, sums))
    plain, _ = momentum_step(model=model)[1](state, batch())
    assert_trees_equal(dict(proposal.state.params), clamp(plain.params))


def test_a_compiled_step_follows_a_value_that_it_reads():
    limit = 0.2
    init, step = momentum_step(after_update=lambda p: {n: v.clamp(max=limit) for n, v in p.items()})
    fast = traced(step)
    state, _ = fast(init(), batch())
    limit = 0.1
    assert float(fast(state, batch())[0].params["0.weight"].max()) == 0.1


def test_a_projection_keeps_the_laws_and_the_layout():
    def project(params):
        return params | {"0.weight": torch.linalg.qr(params["0.weight"]).Q}

    init, step = momentum_step(after_update=project)
    assert step(init(), batch())[0].params["0.weight"].is_contiguous()
    ps.testing.check_step(init, step, batches(1), compiled="eager", partition=True)


def test_a_tensor_of_its_own_is_neither_shared_nor_followed_by_autograd():
    fixed = nn.Parameter(torch.ones(3).double())
    init, step = momentum_step(after_update=lambda params: params | {"2.bias": fixed})
    state, _ = step(init(), batch())
    assert not state.params["2.bias"].requires_grad
    run(traced(momentum_step()[1], donate=True), state, batches(2))
    assert fixed.tolist() == [1, 1, 1]


def test_a_step_can_be_differentiated_through_it():
    init, step = momentum_step(after_update=lambda p: {name: 3 * v for name, v in p.items()})
    _, plain = momentum_step()

    def slope(step):
        def result(lr):
            return step(optim.with_hyperparams(init(), lr=lr), batch())[0].params["0.bias"].sum()

        return torch.func.grad(result)(torch.tensor(0.1, dtype=torch.float64))

    assert_trees_close(slope(step), 3 * slope(plain))


@pytest.mark.parametrize(
    ("message", "after_update"),
    [
        ("must be a function", 3),
        ("as a dict, not None", lambda p: None),
        (r"left out 0\.weight, 2\.weight", lambda p: {n: p[n] for n in p if "bias" in n}),
        (r"gave bias, but the parameters are 0\.weight", lambda p: p | {"bias": p["0.bias"]}),
        (r"float64\[\] for 0\.bias.*float64\[6\]", lambda p: p | {"0.bias": p["0.bias"].sum()}),
        (r"float32\[6\] for 0\.bias.*float64\[6\]", lambda p: p | {"0.bias": p["0.bias"].float()}),
        (r"gave 0\.5 for 0\.bias", lambda p: p | {"0.bias": 0.5}),
    ],
)
def test_a_wrong_result_is_refused(message, after_update):
    with pytest.raises((TypeError, ValueError), match=f"after_update.*{message}"):
        init, step = momentum_step(after_update=after_update)
        step(init(), batch())
