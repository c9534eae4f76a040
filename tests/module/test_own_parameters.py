"""Inside a step, and in an optimizer's rules, a parameter is the user's own object."""

import pytest
import torch
from torch import nn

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
    run,
)
from purestep import optim


def sgd(params):
    return torch.optim.SGD(params, 0.1)


@pytest.mark.parametrize("is_mapped_from_a_file", [False, True])
def test_each_is_the_very_object_and_has_its_own_tensor_back(is_mapped_from_a_file, wrap):
    model = mlp()
    if is_mapped_from_a_file:  # memory that torch cannot copy on write
        model[0].weight.data = torch.from_numpy(model[0].weight.detach().numpy().copy())
    model[0].requires_grad_(False)
    own = list(model.parameters())
    for param in own:
        param.grad = torch.ones_like(param)
    before = [(type(param), param.data_ptr(), param.grad, dict(vars(param))) for param in own]

    def loss_fn(model, batch):
        assert all(
            a is b and isinstance(a, nn.Parameter)
            for a, b in zip(own, model.parameters(), strict=True)
        )
        assert all(param.grad is None for param in own)
        return cross_entropy(model, batch) + sum(param.square().sum() for param in own)

    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
    state = run(wrap(step), init(), batches(3))
    after = [(type(param), param.data_ptr(), param.grad, dict(vars(param))) for param in own]
    assert all(
        a[:2] == b[:2] and a[2] is b[2] and a[3] == b[3] for a, b in zip(after, before, strict=True)
    )

    def penalized(model, batch):
        return cross_entropy(model, batch) + sum(x.square().sum() for x in model.parameters())

    assert_matches(state, by_hand(model, penalized, sgd, batches(3)))


def test_a_view_that_was_made_earlier_is_refused():
    model = mlp()
    transposed = model[0].weight.t()
    init, step = ps.make_step(
        model, lambda m, b: cross_entropy(m, b) + transposed.sum(), optim.sgd()
    )
    with pytest.raises(ValueError, match=r"own 0\.weight through something made before"):
        step(init(), batch())


def test_a_parameter_in_a_result_has_the_states_values(wrap):
    model = mlp()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state = run(step, init(), batches(2))
    apply = ps.make_apply(model, lambda m, _: {"bias": m[2].bias})
    assert_trees_equal(wrap(apply)(state, batch()), {"bias": state.params["2.bias"]})
    noise = ps.make_apply(model, lambda m, _: torch.distributions.Normal(m[2].bias, 1.0))
    assert_trees_equal(noise(state, batch()).mean, state.params["2.bias"])


def test_setting_data_to_another_parameters_is_a_write(wrap):
    def loss_fn(model, batch):
        model.key.weight.data = model.query.weight.data
        return (model.query(batch[0]) - 2 * model.key(batch[0])).square().mean()

    layers = {"query": nn.Linear(4, 3), "key": nn.Linear(4, 3).requires_grad_(False)}
    init, step = ps.make_step(nn.ModuleDict(layers).double(), loss_fn, optim.sgd(0.1))
    state, _ = wrap(step)(init(), batch())
    assert_trees_equal(state.params["key.weight"], init().params["query.weight"])


@pytest.mark.parametrize("is_hand_written", [False, True])
def test_a_rule_sees_marks_and_identity(is_hand_written, wrap):
    model = mlp()
    model[0].weight.is_slow = True
    rules = {
        lambda name, param: getattr(param, "is_slow", False): optim.sgd(0.01),
        lambda name, param: param is model[2].bias: optim.sgd(0.5),
        "*": optim.sgd(0.1),
    }
    optimizer, gradients = optim.partition(rules), ps.value_and_grad(model, cross_entropy)

    def own_step(state, batch):
        updates, _ = optimizer.update(gradients(state, batch).grads, state.opt_state, state.params)
        return state.replace(params=optim.apply_updates(state.params, updates)), {}

    def groups(params):
        rates = zip(params, (0.01, 0.1, 0.1, 0.5), strict=True)
        return torch.optim.SGD([{"params": [param], "lr": lr} for param, lr in rates])

    init, step = ps.make_step(model, cross_entropy, optimizer)
    state = ps.init_state(model, optimizer) if is_hand_written else init()
    state = run(wrap(own_step if is_hand_written else step), state, batches(3))
    assert_matches(state, by_hand(model, cross_entropy, groups, batches(3)))


def test_a_layer_that_is_frozen_later_stands_still_and_may_go_on(wrap):
    model = mlp()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1, 0.9))
    step, state, reference = wrap(step), init(), ps.to_module(model, init())
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, 0.9)
    for number, one in enumerate(batches(40)):
        for each in (model, reference):
            each[0].requires_grad_(not 35 <= number < 38)
        state, _ = step(state, one)
        optimizer.zero_grad()
        cross_entropy(reference, one).backward()
        optimizer.step()
    assert_matches(state, reference)


def test_a_layer_that_is_unfrozen_later_is_refused():
    model = mlp()
    model[0].requires_grad_(False)
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    state = init()
    model.requires_grad_(True)
    with pytest.raises(ValueError, match=r"0\.weight, 0\.bias got requires_grad=True.*adopt"):
        step(state, batch())


def test_a_post_accumulate_hook_runs(wrap):
    def keep_first_row(param):
        param.grad[0] = 0

    model = mlp()
    model[2].weight.register_post_accumulate_grad_hook(keep_first_row)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    old, new = init().params["2.weight"], wrap(step)(init(), batch())[0].params["2.weight"]
    plain = ps.make_step(ps.to_module(model, init()), cross_entropy, optim.sgd(0.1))[1]
    assert_trees_equal(new[0], old[0])
    assert_trees_close(new[1:], plain(init(), batch())[0].params["2.weight"][1:])

    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), accumulate=2)
    with pytest.raises(ValueError, match=r"2\.weight has a post-accumulate hook"):
        step(init(), batch())
