"""A tensor outside the model that the loss would train is named."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import purestep as ps
from kit import assert_matches, batch, batches, by_hand, cross_entropy, mlp, momentum_step, run
from purestep import optim


def tempered(model, batch, temperature):
    return F.cross_entropy(model(batch[0]) * temperature, batch[1])


def one():
    return torch.ones((), dtype=torch.float64, requires_grad=True)


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(one().detach())

    def forward(self, model, batch):
        return tempered(model, batch, self.temperature)


def a_module():
    loss = Criterion()
    return mlp(), loss, loss.temperature, r"loss_fn\.temperature"


def a_module_in_a_closure():
    criterion = Criterion()
    return mlp(), lambda m, b: criterion(m, b), criterion.temperature, r"criterion\.temperature"


def a_tensor_in_a_closure():
    scale = one()
    return mlp(), lambda m, b: tempered(m, b, scale), scale, "scale"


def an_argument_of_a_partial():
    scale = one()
    return mlp(), functools.partial(tempered, temperature=scale), scale, "temperature"


def a_layer_in_a_plain_list():
    model = mlp()
    model.extra = [nn.Linear(3, 3, bias=False).double()]

    def loss_fn(model, batch):
        return F.cross_entropy(model.extra[0](model(batch[0])), batch[1])

    return model, loss_fn, model.extra[0].weight, r"model\.extra\[0\]\.weight"


def reached_by_the_losss_own_backward():
    scale = one()

    def loss_fn(model, batch):
        tempered(model, batch, scale).backward()
        return cross_entropy(model, batch)

    return mlp(), loss_fn, scale, "scale"


def reached_inside_a_reentrant_checkpoint():
    head = nn.Linear(3, 3, bias=False).double()

    def loss_fn(model, batch):
        return F.cross_entropy(checkpoint(head, model(batch[0]), use_reentrant=True), batch[1])

    return mlp(), loss_fn, head.weight, r"head\.weight"


@pytest.mark.parametrize(
    "case",
    [
        a_module,
        a_module_in_a_closure,
        a_tensor_in_a_closure,
        an_argument_of_a_partial,
        a_layer_in_a_plain_list,
        reached_by_the_losss_own_backward,
        reached_inside_a_reentrant_checkpoint,
    ],
)
def test_it_is_named_on_the_first_step_and_left_as_it_was(case, wrap):
    model, loss_fn, tensor, name = case()
    init, step = momentum_step(loss_fn, model)
    step, data = wrap(step), batches(3)
    with pytest.warns(ps.PurestepWarning, match=f"gradient for {name}, but.*ModuleDict") as caught:
        state, _ = step(init(), data[0])
    assert [x.category for x in caught].count(ps.PurestepWarning) == 1 and tensor.grad is None
    state = run(step, state, data[1:])
    assert tensor.grad is None
    assert_matches(state, by_hand(model, loss_fn, lambda p: torch.optim.SGD(p, 0.1, 0.9), data))


def test_one_that_no_search_finds_is_described(wrap):
    class Hidden:
        scale = one()

    init, step = momentum_step(lambda m, b: tempered(m, b, Hidden.scale))
    with pytest.warns(ps.PurestepWarning, match=r"gradient for a float64\[\] tensor") as caught:
        run(wrap(step), init(), batches(3))
    assert len(caught) == 1


def test_one_that_comes_in_late_is_named_then(wrap):
    criterion = Criterion()
    init, step = momentum_step(lambda m, b, c: (criterion if c.step >= 2 else cross_entropy)(m, b))
    step = wrap(step)
    state = run(step, init(), batches(2))
    with pytest.warns(ps.PurestepWarning, match=r"criterion\.temperature"):
        step(state, batch())


def test_a_population_names_it():
    init, step = momentum_step(Criterion())
    with pytest.warns(ps.PurestepWarning, match=r"loss_fn\.temperature"):
        ps.vmap(step)(ps.stack([init(0), init(1)]), batch())


def test_the_repair_trains_it(wrap):
    def loss_fn(model, batch):
        return model.criterion(model.net, batch)

    model, data = nn.ModuleDict({"net": mlp(), "criterion": Criterion()}), batches(2)
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
    reference = by_hand(model, loss_fn, lambda p: torch.optim.SGD(p, 0.1), data)
    assert_matches(run(wrap(step), init(), data), reference)


def a_frozen_teacher():
    teacher = mlp().requires_grad_(False)
    return lambda m, b: F.mse_loss(m(b[0]), teacher(b[0]))


def a_teacher_under_no_grad():
    teacher = torch.no_grad()(mlp())
    return lambda m, b: F.mse_loss(m(b[0]), teacher(b[0]))


def a_detached_teacher_that_is_also_a_metric():
    teacher = mlp()
    return lambda m, b: (
        F.mse_loss(m(b[0]), teacher(b[0]).detach()),
        {"teacher": cross_entropy(teacher, b)},
    )


def collocation_points():
    points = batch()[0].requires_grad_()

    def loss_fn(model, batch):
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return slope.square().mean() + cross_entropy(model, batch)

    return loss_fn


def a_parameter_made_in_the_loss():
    def loss_fn(model, batch):
        return cross_entropy(model, (batch[0] + nn.Parameter(torch.zeros(4)), batch[1]))

    return loss_fn


def a_dummy_input_of_a_checkpoint():
    dummy = one()

    def loss_fn(model, batch):
        hidden = checkpoint(lambda x, _: model[:2](x), batch[0], dummy, use_reentrant=True)
        return F.cross_entropy(model[2](hidden), batch[1])

    return loss_fn


@pytest.mark.parametrize(
    "case",
    [
        a_frozen_teacher,
        a_teacher_under_no_grad,
        a_detached_teacher_that_is_also_a_metric,
        collocation_points,
        a_parameter_made_in_the_loss,
        a_dummy_input_of_a_checkpoint,
    ],
)
def test_what_nobody_means_to_train_is_fine(case, wrap):
    model, loss_fn, data = mlp(), case(), batches(3)
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
    state = run(wrap(step), init(), data)

    def loss_alone(model, batch):
        loss = loss_fn(model, batch)
        return loss[0] if isinstance(loss, tuple) else loss

    assert_matches(state, by_hand(model, loss_alone, lambda p: torch.optim.SGD(p, 0.1), data))


def test_a_target_that_was_computed_once_with_a_graph_can_be_used_again():
    target = torch.ones(3, dtype=torch.float64, requires_grad=True).exp()
    init, step = momentum_step(lambda m, b: (m(b[0]) - target).square().mean())
    run(step, init(), batches(3))


def test_a_caller_that_differentiates_the_step_may_train_it():
    scale = one()
    init, step = momentum_step(lambda m, b: tempered(m, b, scale))
    params = {name: param.requires_grad_() for name, param in init().params.items()}
    state, _ = step(init().replace(params=params), batch())
    assert torch.autograd.grad(state.params["0.bias"].sum(), scale)[0] != 0


def test_an_earlier_reference_to_another_phases_parameter_has_the_states_values():
    def trained(bias_of):
        def body(model, batch):
            return cross_entropy(model, batch) * bias_of(model).sum()

        head = ps.Phase(cross_entropy, optim.sgd(0.1), "2.*")
        phases = {"body": ps.Phase(body, optim.sgd(0.1), "0.*"), "head": head}
        init, step = ps.make_step(model, phases=phases)
        return run(step, init(), batches(3)).params

    model = mlp()
    saved = model[2].bias
    ps.testing.assert_trees_equal(trained(lambda _: saved), trained(lambda model: model[2].bias))
