import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    by_hand,
    cross_entropy,
    mlp,
    noisy_mlp,
    run,
    traced,
)
from purestep import optim
from purestep._jit.capture import recurrent
from zoo import EAGER_ONLY, ZOO, Custom

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


def built(name):
    torch.manual_seed(1)
    return ZOO[name]()


def check_against_hand_written_loop(name, compile_step):
    model, loss_fn, data = built(name)
    before = copy.deepcopy(model.state_dict())
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
    state = run(compile_step(step), init(), map(data, range(4)))
    assert_trees_equal(model.state_dict(), before)

    reference, _, _ = built(name)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for seed in range(4):
        optimizer.zero_grad()
        loss = loss_fn(reference, data(seed))
        getattr(loss, "loss", loss).backward()
        optimizer.step()
    # Hugging Face takes its loss in float32.
    tolerance = {"atol": 1e-6} if name in ("gpt2", "bert") else {}
    assert_matches(state, reference, **tolerance)
    assert_trees_close(ps.to_module(model, state).state_dict(), reference.state_dict(), **tolerance)


@pytest.mark.parametrize("name", ZOO)
def test_eager(name):
    check_against_hand_written_loop(name, lambda step: step)


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_jitted(name):
    cause = EAGER_ONLY.get(name)
    # Functionalization is slower, and matters where a model writes to its tensors.
    writes = any(word in name for word in ("norm", "buffer", "momentum", "shared"))
    backend = "aot_eager" if writes else "eager"
    with pytest.warns(ps.PurestepWarning, match=cause) if cause else contextlib.nullcontext():
        check_against_hand_written_loop(
            name, lambda step: ps.jit(step, donate=True, backend=backend)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gradient_penalty"])
def test_through_inductor(name):
    check_against_hand_written_loop(name, lambda step: ps.jit(step, donate=True))


@pytest.mark.parametrize("name", ["lstm", "deep_projected_lstm", "gru", "deep_rnn"])
def test_recurrent_layers_as_one_operator(name, monkeypatch):
    """The form that CUDA gets, with the CPU's kernels in it."""
    monkeypatch.setattr(recurrent, "has_fused_kernels", lambda *_: True)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    check_against_hand_written_loop(name, lambda step: traced(step, backend=backend))
    assert "recurrence_backward" in graphs[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ZOO if name not in EAGER_ONLY][::3])
def test_cut_into_regions_with_everything_recomputed(name):
    check_against_hand_written_loop(name, lambda step: traced(step, donate=True, memory_budget=0))


def test_float32_lstm_compiles():
    model, loss_fn, _ = built("lstm")
    init, step = ps.make_step(model.float(), loss_fn, optim.adam(0.01))
    data = batches(3, dtype=torch.float32)
    assert_trees_close(run(traced(step), init(), data), run(step, init(), data))


def test_checkpointing_recomputes_the_same_dropout(wrap):
    def train(call):
        torch.manual_seed(0)
        model = Custom(lambda m, x: call(lambda h: m.b(F.dropout(m.a(h)).tanh()), x)).double()
        init, step = ps.make_step(model, cross_entropy, optim.sgd(0.5))
        return run(wrap(step), init(), batches(3))

    assert_trees_close(
        train(lambda f, x: checkpoint(f, x, use_reentrant=False)), train(lambda f, x: f(x))
    )


def test_checkpointing_keeps_a_draw_that_has_no_formula():
    """As fused attention's dropout has none."""

    def train(call):
        def noisy(hidden):
            return (hidden * torch.poisson(torch.full_like(hidden, 3)).add_(1)).tanh()

        torch.manual_seed(0)
        model = Custom(lambda m, x: m.b(call(noisy, m.a(x)))).double()
        init, step = ps.make_step(model, cross_entropy, optim.sgd(0.5))
        return run(traced(step), init(), batches(3))

    assert_trees_close(
        train(lambda f, x: checkpoint(f, x, use_reentrant=False)), train(lambda f, x: f(x))
    )


def test_tied_weights_are_one_leaf_and_stay_tied():
    model, loss_fn, data = built("tied_embedding")
    init, step = ps.make_step(model, loss_fn, optim.adam())
    state, _ = step(init(), data(0))
    trained = ps.to_module(model, state)
    assert list(state.params) == ["a.weight", "b.bias"]
    assert trained.a.weight is trained.b.weight
    assert trained.a.weight.data_ptr() != state.params["a.weight"].data_ptr()


def test_compiled_modules_train_and_export_under_plain_names(wrap):
    plain = mlp()
    model = copy.deepcopy(plain)
    model[0] = torch.compile(model[0])
    model[2].compile()
    model = torch.compile(model)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    trained = ps.to_module(model, run(wrap(step), init(), batches(2)))
    init, step = ps.make_step(plain, cross_entropy, optim.sgd(0.1))
    assert_trees_close(dict(trained.state_dict()), dict(run(step, init(), batches(2)).params))
    assert_trees_close(
        trained(batch()[0]), ps.to_module(plain, run(step, init(), batches(2)))(batch()[0])
    )


def test_a_buffer_that_changes_shape_is_refused():
    model = Custom(
        lambda m, x: (setattr(m, "queue", torch.cat([m.queue, x])), m.a(x))[1],
        queue=torch.zeros(1, 4),
    ).double()
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    with pytest.raises(ValueError, match=r"queue from float64\[1, 4\] to float64\[9, 4\]"):
        step(init(), batch())


def test_channels_last_weights_keep_their_layout_and_one_graph():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
        memory_format=torch.channels_last
    )
    init, step = ps.make_step(model, lambda m, x: m(x).sin().mean(), optim.sgd(0.1, 0.9))
    fast, data = traced(step), [torch.randn(8, 2, 3, 3).to(memory_format=torch.channels_last)] * 3
    state = run(fast, init(), data)
    assert_trees_close(state, run(step, init(), data))
    assert state.params["0.weight"].stride() == model[0].weight.stride() and fast.compilations == 1


def test_a_layer_that_is_frozen_after_make_step_stands_still():
    model = mlp()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state = init()
    model[0].requires_grad_(False)
    expected = by_hand(model, cross_entropy, lambda p: torch.optim.SGD(p, 0.1), [batch()])
    assert_matches(step(state, batch())[0], expected)
    with pytest.raises(ValueError, match="Call make_step again"):
        init()


def test_hooks_that_a_model_installs_once_do_not_pile_up(wrap):
    model, _, data = built("bert")

    def loss_fn(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.loss, {"layers": len(output.hidden_states)}

    init, step = ps.make_step(model, loss_fn, optim.sgd())
    step = wrap(step)
    assert [float(step(init(), data(0))[1]["layers"]) for _ in range(3)] == [2, 2, 2]
    assert getattr(step, "compilations", 1) == 1


def test_weights_tied_through_their_memory_are_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match="share memory"):
        ps.make_step(model, cross_entropy, optim.sgd())


def test_a_module_can_give_up_its_own_weights_after_init(wrap):
    model, data = noisy_mlp(), batches(2, dtype=torch.float32)
    init, step = ps.make_step(model, cross_entropy, optim.adam())
    first, fast = init(), wrap(step)
    expected = run(fast, first, data)
    model.to("meta")
    found = run(wrap(step), first, data)
    assert_trees_equal(found, expected)
    assert_matches(found, ps.to_module(model, found))
    with pytest.raises(ValueError, match="no weights to copy"):
        init()
