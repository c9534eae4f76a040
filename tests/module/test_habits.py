"""Models and batches with the habits of real code train as they do by hand, and resume exactly."""

import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import purestep as ps
from habits import BATCHES, HABITS, UNCOMPILED, batches_of, loss_fn, model_with
from kit import assert_trees_close, assert_trees_equal, run, traced
from purestep import optim


def by_hand(names, kind):
    model = model_with(names)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, 0.9)
    for batch in batches_of(kind):
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
    return model


def built(names, compiles):
    model = model_with(names)
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1, 0.9))
    return model, init, traced(step, donate=True) if compiles else step


def check(names, kind, compiles, stop=2):
    model, init, step = built(names, compiles)
    state = run(step, init(), batches_of(kind)[:stop])
    with tempfile.TemporaryDirectory() as folder:
        ps.save(folder, state)
        _, new_init, new_step = built(names, compiles)
        resumed = run(new_step, ps.load(folder, like=new_init()), batches_of(kind)[stop:])
    state = run(step, state, batches_of(kind)[stop:])
    assert_trees_equal(resumed, state)

    # One more batch shows the attributes too: of the export, and of the module itself.
    exported, expected = ps.to_module(model, state), by_hand(names, kind)
    assert_trees_close(exported.state_dict(), expected.state_dict(), atol=1e-6)
    for ours, theirs in ((exported, expected), (model, model_with(names))):
        losses = (loss_fn(one, batches_of(kind)[0]).detach() for one in (ours, theirs))
        assert_trees_close(*losses, atol=1e-6)


@pytest.mark.parametrize("name", HABITS)
def test_each_habit(name):
    check([name], "Pair", compiles=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(HABITS.keys() - UNCOMPILED))
def test_each_habit_compiles(name):
    check([name], "Pair", compiles=True)


@pytest.mark.parametrize("name", sorted(UNCOMPILED))
def test_what_cannot_compile_runs_uncompiled_and_says_so_once(name):
    _, init, step = built([name], compiles=False)
    with pytest.warns(ps.PurestepWarning, match="cannot compile") as said:
        state = run(ps.jit(step, backend="eager"), init(), batches_of("Pair"))
    assert len(said) == 1
    assert_trees_equal(state, run(step, init(), batches_of("Pair")))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kind", BATCHES)
def test_each_kind_of_batch(kind, compiles):
    check(["SavedList"], kind, compiles)


names = st.lists(st.sampled_from(sorted(HABITS)), min_size=2, max_size=4)


@settings(max_examples=40)
@given(names, st.sampled_from(sorted(BATCHES)), st.integers(0, 4))
def test_generated_models(names, kind, stop):
    check(names, kind, compiles=False, stop=stop)


@pytest.mark.slow
@settings(max_examples=4)
@given(names.filter(UNCOMPILED.isdisjoint), st.sampled_from(sorted(BATCHES)), st.integers(0, 4))
def test_generated_models_compiled(names, kind, stop):
    check(names, kind, compiles=True, stop=stop)


@pytest.mark.slow
def test_several_through_inductor():
    names = ["HiddenState", "Counter", "Bank", "FlagInABuffer", "PowerIteration", "KeptActivations"]
    data = batches_of("Plain", sizes=(5, 7, 6, 5))
    assert ps.testing.check_parity(lambda: model_with(names), loss_fn, data) == []


@pytest.mark.parametrize(
    ("name", "most"), [("KeptActivations", 2), ("Counter", 3), ("Bank", 1), ("FlagInABuffer", 2)]
)
def test_a_long_run_needs_few_graphs(name, most):
    _, init, step = built([name], compiles=True)
    run(step, init(), batches_of("Pair", sizes=[3, 5, 7, 9, 11, 6] * 3))
    assert step.compilations == most


@pytest.mark.parametrize("name", ["HiddenState", "Counter", "FirstBatch", "Bank", "Window"])
def test_evaluation_carries_from_batch_to_batch_and_no_further(name, wrap):
    model, init, step = built([name], compiles=False)
    step, state, data = wrap(step), init(), batches_of("Pair", sizes=(5, 5, 5))
    if name == "Bank":  # there is nothing to warm up
        state, _ = step(state, data[0])
    reference = ps.to_module(model, state).eval()
    with torch.no_grad():
        expected = sum(float(loss_fn(reference, batch)) for batch in data) / 3
    for _ in range(2):
        assert ps.evaluate(step.evaluate, state, data)["loss"] == pytest.approx(expected)
    end, history = ps.fit(step, state, data, val_data=data, loggers=[])
    assert history[0]["val/loss"] == ps.evaluate(step.evaluate, end, data)["loss"]

    reference, inputs = ps.to_module(model, state).eval(), [batch.x for batch in data]
    outputs = ps.predict(wrap(ps.make_apply(model)), state, inputs)
    assert_trees_close(outputs, torch.cat([reference(x).detach() for x in inputs]))


@pytest.mark.parametrize("name", ["HiddenState", "Counter", "SavedList", "Window"])
def test_each_member_of_a_population_carries_its_own(name, wrap):
    _, init, step = built([name], compiles=False)
    members, data = [optim.with_hyperparams(init(), lr=lr) for lr in (0.1, 0.3)], batches_of("Pair")
    population = run(wrap(ps.vmap(step)), ps.stack(members), data[:3])
    for ours, member in zip(ps.unstack(population), members, strict=True):
        assert_trees_close(ours.params, run(step, member, data[:3]).params)


@pytest.mark.parametrize("name", ["HiddenState", "Counter", "FirstBatch"])
def test_a_hand_written_step_passes_them_on(name, wrap):
    model, optimizer = model_with([name]), optim.sgd(0.1, 0.9)
    gradients = ps.value_and_grad(model, loss_fn)

    def step(state, batch):
        found = gradients(state, batch)
        updates, opt_state = optimizer.update(found.grads, state.opt_state, state.params)
        params = optim.apply_updates(found.params, updates)
        new = state.replace(params=params, buffers=found.buffers, opt_state=opt_state)
        return ps.select(ps.all_finite(found.grads), new, state), {}

    state = run(wrap(step), ps.init_state(model, optimizer), batches_of("Pair"))
    assert_trees_close(dict(state.params), dict(by_hand([name], "Pair").named_parameters()))


@pytest.mark.parametrize("name", ["ParameterClass", "HiddenState"])
def test_a_step_with_them_can_be_differentiated(name):
    _, init, step = built([name], compiles=False)
    state, data = init(), batches_of("Pair")[:2]

    def final_loss(lr):
        end = run(step, optim.with_hyperparams(state, lr=lr), data)
        return step.evaluate(end, data[0])["loss"].compute()

    lr = torch.tensor(0.1, dtype=torch.float64)
    if name == "HiddenState":  # its detach() stops a gradient, and a difference goes through it
        data = data[:1]
    slope = (final_loss(lr + 1e-6) - final_loss(lr - 1e-6)) / 2e-6
    assert_trees_close(torch.func.grad(final_loss)(lr), slope, atol=1e-6)


def test_a_slice_of_a_parameter_list_is_refused_under_vmap():
    _, init, step = built(["SlicedList"], compiles=False)
    with pytest.raises(ValueError, match=r"Slice list\(parameters\)"):
        ps.vmap(step)(ps.stack([init(), init()]), batches_of("Pair")[0])


def test_a_compiled_evaluation_leaves_the_modes_as_they_were():
    model, init, step = built(["HiddenState", "Counter"], compiles=True)
    data = batches_of("Pair", sizes=(5, 5))
    ps.fit(step, init(), data, val_data=data, epochs=2, loggers=[])
    assert all(module.training for module in model.modules())
    graphs = step.compilations, step.evaluate.compilations
    ps.fit(step, init(), data, val_data=data, epochs=2, loggers=[])
    assert (step.compilations, step.evaluate.compilations) == graphs


def test_a_reset_of_a_name_without_its_prefix_is_refused():
    _, init, step = built(["HiddenState"], compiles=False)
    with pytest.raises(ValueError, match=r"Did you mean '0\.hidden'"):
        step(init(), batches_of("Pair")[0])[0].reset_attributes("hidden")


def test_a_dict_whose_missing_attributes_raise_key_errors(wrap):
    class Bare(dict):
        __getattr__ = dict.__getitem__

    _, init, step = built(["SavedList"], compiles=False)
    data = [Bare(x=one.x, gain=one.gain) for one in batches_of("Pair")]
    state, _ = ps.fit(wrap(step), init(), data, val_data=data, loggers=[])
    assert_trees_close(state.params, run(step, init(), batches_of("Pair")).params)
