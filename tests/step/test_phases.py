import copy

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_matches, assert_trees_equal, batch, batches, cross_entropy, mlp, run
from purestep import optim


def pair():
    return nn.ModuleDict({"a": mlp(), "b": mlp()})


def loss_a(model, batch):
    return cross_entropy(model.a, batch) + model.b(batch[0]).mul(model.a(batch[0])).mean()


def loss_b(model, batch):
    return (model.b(batch[0]) - model.a(batch[0])).square().mean()


def phases(window=None, optimizer=None):
    return {
        "a": ps.Phase(loss_a, optim.chain(optim.clip_by_global_norm(0.1), optim.adam(0.1)), "a.*"),
        "b": ps.Phase(
            loss_b, optimizer or optim.sgd(optim.schedules.linear(0.5, steps=10)), "b.*", window
        ),
    }


def test_phases_match_a_hand_written_loop(wrap):
    model, data = pair(), batches(7)
    init, step = ps.make_step(model, phases=phases(ps.Window(start_step=2, end_step=6)), ema=0.5)
    state = run(wrap(step), init(), data)

    first, second = (
        torch.optim.Adam(model.a.parameters(), 0.1),
        torch.optim.SGD(model.b.parameters(), 0.5),
    )
    schedule, average = torch.optim.lr_scheduler.LinearLR(second, 1, 0, 10), copy.deepcopy(model)
    for at, one in enumerate(data):
        model.zero_grad()
        loss_a(model, one).backward()
        nn.utils.clip_grad_norm_(model.a.parameters(), 0.1)
        first.step()
        if 2 <= at < 6:
            model.zero_grad()
            loss_b(model, one).backward()
            second.step()
            schedule.step()
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)  # once a call, not once a phase
    assert_matches(state, model)
    assert_matches(state.replace(params=state.ema), average)


def test_an_inactive_phase_runs_nothing_but_evaluation_runs_all():
    calls = []

    def counted(model, batch, context):
        calls.append((int(context.step), context.phase, context.training))
        return loss_b(model, batch)

    window = ps.Window(start_step=2, end_step=5, every=2)
    init, step = ps.make_step(
        pair(), phases=phases() | {"b": ps.Phase(counted, optim.sgd(), "b.*", window)}
    )
    state = run(step, init(), batches(8))
    assert not any(name.startswith("b/") for name in step(state, batch())[1])
    assert set(ps.evaluate(step.evaluate, state, [batch()])) == {"a/loss", "b/loss"}
    assert calls == [(3, "b", True), (8, "b", False)]


def test_an_inactive_phase_is_absent_from_the_graph():
    sizes = []
    init, step = ps.make_step(pair(), phases=phases(ps.Window(start_step=2)))
    run(
        ps.jit(
            step,
            backend=lambda graph, _: (
                sizes.append(graph.code.count("tanh_backward.default")),
                graph.forward,
            )[1],
        ),
        init(),
        batches(5),
    )
    assert sizes == [2, 3]


def test_epoch_windows_inside_a_users_jitted_function():
    init, step = ps.make_step(pair(), phases=phases(ps.Window(start_epoch=1, end_epoch=2)))
    fast = kit.traced(lambda state, batch: step(state, batch))
    _, history = ps.fit(fast, init(), batches(2), epochs=3, loggers=[])
    assert ["b/loss" in epoch for epoch in history] == [False, True, False]
    assert history[1]["b/lr"] == pytest.approx(0.45)


def test_a_budget_of_100_steps_uses_100_batches():
    init, step = ps.make_step(pair(), phases=phases())
    data = iter(batches(150))
    state, _ = ps.fit(step, init(), data, steps=100, loggers=[])
    assert (int(state.step), len(list(data))) == (100, 50)


def test_each_phase_skips_and_scales_by_itself(wrap):
    own = phases() | {"b": ps.Phase(lambda m, b: loss_b(m, b) / 0, optim.adam(), "b.*")}
    init, step = ps.make_step(
        pair(), phases=own, precision=ps.Precision(torch.float32, scaled=True)
    )
    state, metrics = wrap(step)(init(), batch())
    assert (float(metrics["a/skipped"]), float(metrics["b/skipped"])) == (0, 1)
    assert [float(state.scaler[name].scale) for name in "ab"] == [65536, 32768]
    assert_trees_equal(state.opt_state["b"], init().opt_state["b"])


def test_a_phase_accumulates_its_own_active_calls_and_resumes(tmp_path):
    init, step = ps.make_step(pair(), phases=phases(ps.Window(every=2)), accumulate=2)
    expected, history = ps.fit(step, init(), batches(7), epochs=2, loggers=[])
    assert [(epoch["a/updated"], epoch["b/updated"]) for epoch in history] == [(4, 2), (4, 2)]
    for stop in (3, 9, 14):
        state, resumed = ps.fit(step, init(), batches(7), steps=stop, run_dir=tmp_path, loggers=[])
    assert_trees_equal(state, expected)
    assert kit.untimed(resumed) == kit.untimed(history)


def test_the_clipping_window_closes(wrap):
    optimizer = optim.chain(
        optim.clip_by_global_norm(1.0, window=ps.Window(start_step=1, end_step=3)), optim.sgd(1.0)
    )
    init, step = ps.make_step(nn.Linear(1, 1, bias=False), lambda m, x: m(x).sum(), optimizer)
    state, step, moves = init(), wrap(step), []
    for _ in range(4):
        old, (state, _) = state, step(state, torch.tensor([[5.0]]))
        moves.append(float(old.params["weight"] - state.params["weight"]))
    assert moves == pytest.approx([5, 1, 1, 5], abs=1e-5)


def test_parameters_that_no_phase_trains_are_named():
    with pytest.warns(ps.PurestepWarning, match="No phase trains b.0.weight"):
        ps.make_step(pair(), phases={"a": phases()["a"]})


def test_a_late_phases_plateau_waits_for_it():
    lr = optim.schedules.plateau(0.1, monitor="val/b/loss", patience=0, threshold=0.99)
    init, step = ps.make_step(pair(), phases=phases(ps.Window(start_epoch=4), optim.sgd(lr)))
    _, history = ps.fit(step, init(), batches(1), epochs=5, val_data=[batch()], loggers=[])
    assert history[-1]["b/lr"] == 0.1


def test_a_window_that_closes_applies_what_is_pending(wrap):
    init, step = ps.make_step(pair(), phases=phases(ps.Window(end_step=3)), accumulate=2)
    state, step, updated = init(), wrap(step), []
    for one in batches(6):
        state, metrics = step(state, one)
        updated.append(bool(metrics.get("b/updated", False)))
    assert updated == [False, True, False, True, False, False]
