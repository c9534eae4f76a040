"""A write to the module's own tensors after init reaches no state, and is refused."""

import pytest
import torch
from torch import nn

import purestep as ps
from kit import assert_trees_equal, batch, batches, cross_entropy, noisy_mlp, run
from purestep import optim

WRITES = {
    "clamp": lambda m: m[4].bias.clamp_(-0.01, 0.01),
    "clamp that changes nothing yet": lambda m: m[4].bias.clamp_(-9, 9),
    "through data": lambda m: m[4].bias.data.clamp_(-0.01, 0.01),
    "new data": lambda m: setattr(m[4].bias, "data", m[4].bias.data.clamp(-9, 9)),
    "new parameter": lambda m: setattr(m[4], "bias", nn.Parameter(m[4].bias * 2)),
    "every parameter": lambda m: [p.data.clamp_(-0.01, 0.01) for p in m.parameters()],
    "buffer": lambda m: m[4].temperature.mul_(0.9),
    "new buffer": lambda m: setattr(m[4], "temperature", m[4].temperature * 0.9),
}


def built(**options):
    model = noisy_mlp(torch.float64)
    model[4].register_buffer("temperature", torch.ones(()))
    return model, *ps.make_step(model, cross_entropy, optim.sgd(0.1), **options)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_steps_is_refused_until_the_next_init(write, wrap):
    model, init, step = built()
    step = wrap(step)
    state, _ = step(init(), batch())
    torch.no_grad()(WRITES[write])(model)
    with pytest.raises(ValueError, match=r"own \d\.\w+.*after_update=fn"):
        step(state, batch())
    with pytest.raises(ValueError, match="after_update=fn"):
        step(state, batch())
    step(init(), batch())


def test_a_hooks_late_write_is_named(wrap):
    model, init, step = built()
    hook = ps.hooks.Call(torch.no_grad()(lambda run: model[4].bias.zero_()), 13)
    with pytest.raises(ValueError, match=r"own 4\.bias after init"):
        ps.fit(wrap(step), init(), batches(15), hooks=[hook], compile=False)


def test_weights_that_are_loaded_after_init_are_named(wrap):
    model, init, step = built()
    state = init()
    model.load_state_dict(built()[0].state_dict())
    with pytest.raises(ValueError, match="call init again"):
        wrap(step)(state, batch())


def copy_through_data(model, state):
    for name, param in model.named_parameters():
        param.data.copy_(state.params[name])


HARMLESS = {
    "copy back": lambda m, s: m.load_state_dict(s.params | s.buffers),
    "copy through data": copy_through_data,
    "copy the average": lambda m, s: m.load_state_dict(s.ema),
    "call in training mode": lambda m, s: m(batch()[0]),
    "move": lambda m, s: m.share_memory(),
    "give up the weights": lambda m, s: m.to("meta"),
}


@pytest.mark.parametrize("action", HARMLESS)
def test_what_loses_nothing_is_not_named(action, wrap):
    model, init, step = built(ema=0.5)
    step = wrap(step)
    expected = run(step, init(), batches(14))
    state = init()
    for at, one in enumerate(batches(14)):
        if at in (0, 1, 12):
            HARMLESS[action](model, state)
        state, _ = step(state, one)
    assert_trees_equal(state, expected)


def test_new_weights_and_a_new_init_are_not_named(wrap):
    model, init, step = built()
    step = wrap(step)
    old, _ = step(init(), batch())
    model.load_state_dict(built()[0].state_dict())
    new = init()
    step(old, batch()), step(new, batch())
