"""A step runs with its own settings, whichever step made the state, and can be sent elsewhere."""

import multiprocessing
import pickle

import pytest
import torch

import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    cross_entropy,
    mlp,
    poisoned,
    run,
    traced,
)
from purestep import optim


def step_with(model, optimizer, **options):
    return ps.make_step(model, cross_entropy, optimizer, **options)


def train(model, optimizer, data):
    for one in data:
        optimizer.zero_grad()
        cross_entropy(model, one).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", ["plain", "donating", "adopted", "after a bad batch", "loaded"])
def test_a_new_step_runs_at_its_own_rate_with_the_old_moments(kind, tmp_path):
    model, data = mlp(), batches(6)
    init, fast = step_with(model, optim.adamw(1e-2))
    new_init, slow = step_with(model, optim.adamw(1e-4, weight_decay=0.5))
    state = run(fast, init(), data[:3])
    if kind == "adopted":
        state = slow.adopt(state)
    elif kind == "loaded":
        ps.save(tmp_path, state)
        state = ps.load(tmp_path, like=new_init())
    elif kind != "plain":
        slow = traced(slow, donate=True)
        slow(new_init(), data[0])  # a graph for its own states must not take this one
    if kind == "after a bad batch":
        state, _ = slow(state, poisoned(data[0]))
    state = run(slow, state, data[3:])

    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    train(model, optimizer, data[:3])
    optimizer.param_groups[0].update(lr=1e-4, weight_decay=0.5)
    train(model, optimizer, data[3:])
    assert_matches(state, model)


def test_a_rate_that_the_run_has_changed_stays_until_the_script_changes_it():
    model = mlp()
    state = optim.with_hyperparams(step_with(model, optim.sgd(0.1, 0.9))[0](), lr=0.5)
    for optimizer, lr in (
        (optim.sgd(0.1, 0.9), 0.5),
        (optim.sgd(0.1, 0.5), 0.5),
        (optim.sgd(0.2, 0.9), 0.2),
    ):
        assert float(step_with(model, optimizer)[1](state, batch())[1]["lr"]) == lr


def test_members_from_several_inits_keep_their_rates():
    model = mlp()
    steps = [step_with(model, optim.sgd(lr)) for lr in (0.1, 0.2)]
    for _, step in steps:
        _, metrics = ps.vmap(step)(ps.stack(init() for init, _ in steps), batch())
        assert metrics["lr"].tolist() == [0.1, 0.2]


def test_a_plateau_with_another_peak_goes_on_from_that():
    model = mlp()
    init, step = step_with(model, optim.sgd(optim.schedules.plateau(0.1)))
    _, other = step_with(model, optim.sgd(optim.schedules.plateau(0.3)))
    assert float(other(step(init(), batch())[0], batch())[1]["lr"]) == 0.3


OTHERS = {
    "a schedule": (optim.adam(optim.schedules.cosine(0.1, steps=9)), {}),
    "a chain": (optim.chain(optim.clip_by_global_norm(1.0), optim.adam()), {}),
    "another kind": (optim.sgd(0.1, 0.9), {}),
    "groups": (optim.partition({"0.*": optim.adam(), "*": optim.adam(0.1)}), {}),
    "an average": (optim.adam(), {"ema": 0.9}),
    "accumulation": (optim.adam(), {"accumulate": 2}),
    "a loss scale": (optim.adam(), {"precision": ps.Precision(torch.float32, scaled=True)}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_state_of_another_form_is_refused_until_it_is_adopted(name):
    model, (optimizer, options) = mlp(), OTHERS[name]
    init, step = step_with(model, optim.adam())
    state, (new_init, other) = run(step, init(), batches(2)), step_with(model, optimizer, **options)
    with pytest.raises(ValueError, match=r"step\.adopt\(state\)"):
        run(other, state, batches(2))
    before = state.clone()
    adopted = traced(other).adopt(state)
    assert_trees_equal(adopted.params, state.params)
    assert ps._values.tree.flatten(adopted)[1] == ps._values.tree.flatten(new_init())[1]
    assert int(run(other, adopted, batches(2)).step) == 4
    assert_trees_equal(state, before)


def test_adopting_after_unfreezing_equals_adding_a_group():
    model, data = mlp(), batches(6)
    model[0].requires_grad_(False)
    init, step = step_with(model, optim.adamw(1e-2))
    reference = ps.to_module(model, init())
    state = run(step, init(), data[:3])
    model.requires_grad_(True)
    _, step = step_with(model, optim.chain(optim.clip_by_global_norm(1e9), optim.adamw(1e-2)))
    frozen = model[0].weight.detach().clone()
    state = run(traced(step, donate=True), step.adopt(state), data[3:])

    optimizer = torch.optim.AdamW(reference[2].parameters(), 1e-2)
    train(reference, optimizer, data[:3])
    optimizer.add_param_group({"params": reference[0].requires_grad_(True).parameters()})
    train(reference, optimizer, data[3:])
    assert_matches(state, reference)
    assert_trees_equal(model[0].weight.detach(), frozen)


def test_adopting_gives_what_resuming_does(tmp_path):
    model, data = mlp(), batches(3)
    init, step = step_with(model, optim.adamw(1e-2), accumulate=2)
    state, _ = ps.fit(step, init(), data, steps=1, run_dir=tmp_path, loggers=[])
    model[0].requires_grad_(False)
    init, step = step_with(model, optim.adamw(1e-3), accumulate=3, ema=0.5)
    with pytest.warns(ps.PurestepWarning, match="The step has changed"):
        resumed, _ = ps.fit(step, init(), data, steps=1, run_dir=tmp_path, loggers=[])
    assert_trees_equal(step.adopt(state), resumed)


def test_another_model_is_not_adopted():
    state = step_with(mlp(), optim.sgd())[0]()
    with pytest.raises(ValueError, match="does not fit this model"):
        step_with(torch.nn.Linear(4, 3), optim.sgd())[1].adopt(state)


def a_full_step():
    schedule = optim.schedules.warmup(optim.schedules.cosine(0.1, steps=9), steps=2)
    groups = {lambda name, param: param.ndim > 1: optim.muon(schedule), "*": optim.adamw(0.01)}
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.partition(groups))
    average = ps.EMA(optim.schedules.linear(0.5, 0.9, steps=4))
    return step_with(mlp(), optimizer, ema=average, augment=ps.augment.mixup(3, 0.2), accumulate=2)


@pytest.mark.parametrize(
    "build",
    [
        a_full_step,
        lambda: step_with(mlp(), optim.from_torch(torch.optim.RMSprop, lr=0.01)),
        lambda: step_with(mlp(), optim.unfreeze(optim.sgd(0.1), {"0.*": 2})),
        lambda: step_with(mlp(), optim.sgd(0.1), grads=ps.curvature.kfac()),
    ],
)
def test_a_step_that_has_run_can_be_pickled(build):
    init, step = build()
    expected = run(step, init(), batches(4))
    new_init, new_step, evaluate, fast = pickle.loads(
        pickle.dumps((init, step, step.evaluate, traced(step)))
    )
    assert_trees_equal(run(new_step, new_init(), batches(4)), expected)
    assert_trees_equal(evaluate(expected, batch()), step.evaluate(expected, batch()))
    assert fast.__wrapped__ is new_step


@pytest.mark.slow
def test_a_spawned_process_takes_a_step_and_a_state():
    init, step = a_full_step()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        state = pool.apply(run, (step, init(), batches(4)))
    assert_trees_close(state, run(step, init(), batches(4)))


def test_a_state_cannot_be_pickled_while_a_call_overwrites_it():
    init, step = step_with(mlp(), optim.sgd(0.1))
    seen = []

    def backend(graph, inputs):
        def pickling(*tensors):
            with pytest.raises(RuntimeError, match="donated"):
                pickle.dumps(seen[-1])
            return graph(*tensors)

        return pickling

    fast = ps.jit(step, donate=True, strict=True, backend=backend)
    seen.append(init())
    for one in batches(2):
        seen.append(fast(seen[-1], one)[0])
    # What a queue's thread has taken to send stays as it was.
    _, _, fields = seen[-1].__reduce__()
    before = fields["params"]["0.weight"].clone()
    fast(seen[-1], batch())
    assert_trees_equal(fields["params"]["0.weight"], before)
