"""A step follows a model's modes and its own train(), and leaves the model as it was."""

import copy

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
    noisy_mlp,
    run,
    traced,
)
from purestep import optim

F64 = torch.float64


class Merging(nn.Linear):
    """A frozen weight with a low-rank adapter, which is added into it outside training."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down = nn.Parameter(torch.randn(2, inputs) / 4)
        self.up = nn.Parameter(torch.randn(outputs, 2) / 4)
        self.weight.requires_grad, self.merged = False, False

    def add(self, change):
        self.weight.data += change

    def train(self, mode=True):
        if self.merged == mode:
            self.add(self.up @ self.down * (-1 if mode else 1))
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


class MergingByAssignment(Merging):
    def add(self, change):
        self.weight.data = self.weight.data + change


class MergingWithoutGrad(Merging):
    def add(self, change):
        with torch.no_grad():
            self.weight.add_(change)


class Detector(nn.Sequential):
    """Its train() keeps BatchNorm frozen, freezes a layer, and sets an attribute and a buffer."""

    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
        self.sharpness = 1.0
        self.register_buffer("margin", torch.zeros(3))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        self[0].weight.requires_grad = False
        self[0].bias.requires_grad_(False)
        self.sharpness = 2.0 if mode else 3.0
        self.margin.copy_(torch.arange(3) * mode)
        return self

    def forward(self, x):
        return super().forward(x) * self.sharpness + self.margin


def adapted(layer=Merging):
    return nn.Sequential(layer(4, 6), nn.Tanh(), layer(6, 3)).double()


MODELS = {
    "merging": adapted,
    "by assignment": lambda: adapted(MergingByAssignment),
    "without grad": lambda: adapted(MergingWithoutGrad),
    "detector": lambda: Detector().double(),
}


def sgd(params):
    return torch.optim.SGD(params, 0.1)


def everything(model):
    plain = [[v for v in vars(m).values() if isinstance(v, bool | float)] for m in model.modules()]
    frozen = [param.requires_grad for param in model.parameters()]
    return copy.deepcopy(dict(model.state_dict())), plain, frozen


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_models_own_train_is_followed_and_changes_nothing(name, is_loaded, wrap):
    model = MODELS[name]().eval() if is_loaded else MODELS[name]()
    before = everything(model)
    reference = by_hand(copy.deepcopy(model).train(), cross_entropy, sgd, batches(3))
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state = run(wrap(step), init(), batches(3))
    assert_matches(state, reference)

    loss = wrap(step.evaluate)(state, batch())["loss"]
    exported = ps.to_module(model, state)
    assert_trees_equal(everything(model), before)
    assert exported.training is not is_loaded
    reference.eval()
    assert float(loss) == pytest.approx(cross_entropy(reference, batch()).item())
    assert_trees_close(exported.eval().state_dict(), reference.state_dict())
    assert_trees_close(exported(batch()[0]), reference(batch()[0]))


@pytest.mark.parametrize("name", MODELS)
def test_a_look_in_eval_mode_between_steps_changes_no_result(name, wrap):
    model = MODELS[name]()
    reference = by_hand(copy.deepcopy(model).train(), cross_entropy, sgd, batches(4))
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state, step = init(), wrap(step)
    for one, mode in zip(batches(4), [False, False, True, False], strict=True):
        state, _ = step(state, one)
        model.eval()(one[0])
        model.train(mode)
    assert_matches(state, reference)
    assert_trees_close(ps.to_module(model, state).state_dict(), reference.eval().state_dict())


def test_a_part_that_trains_merged_does_not_drift(wrap):
    model = adapted()
    model[0].requires_grad_(False).eval()
    reference = by_hand(model, cross_entropy, sgd, batches(3))
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state = run(wrap(step), init(), batches(3))
    assert_trees_equal(state.params["0.weight"], init().params["0.weight"])
    assert_trees_close(ps.to_module(model, state).state_dict(), reference.state_dict())


def test_a_hand_written_step_trains_what_train_leaves_trainable():
    model = Detector().double()
    state = ps.init_state(model, optim.sgd())
    grads = ps.value_and_grad(model, cross_entropy)(state, batch()).grads
    assert list(grads) == ["1.weight", "1.bias", "3.weight", "3.bias"]


def test_evaluation_of_adapters_can_be_mapped_and_differentiated():
    model = adapted()
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    expected = cross_entropy(model, batch())
    losses = ps.vmap(step.evaluate)(ps.stack([init(), init()]), batch())["loss"].compute()
    assert_trees_close(losses, expected.detach().expand(2))
    up = init().params["0.up"].requires_grad_()
    loss = step.evaluate(init().replace(params=init().params | {"0.up": up}), batch())["loss"]
    assert_trees_close(
        torch.autograd.grad(loss.compute(), up), torch.autograd.grad(expected, model[0].up)
    )


def test_a_parts_mode_is_followed_after_make_step(wrap):
    model = nn.Sequential(*noisy_mlp(F64)[:3], nn.Linear(6, 3)).double()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state, step, reference = init(), wrap(step), copy.deepcopy(model)
    for mode in (True, False, True, False):
        model[1].train(mode), reference[1].train(mode)
        state, _ = step(state, batch())
        reference = by_hand(reference, cross_entropy, sgd, [batch()])
        assert_matches(state, reference)
    assert getattr(step, "compilations", 2) == 2


def test_a_part_can_be_put_back_in_training_against_train():
    model = Detector().double().train()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    model[1].train()
    assert_matches(step(init(), batch())[0], by_hand(model, cross_entropy, sgd, [batch()]))


def test_a_whole_model_in_eval_mode_keeps_dropout_on_and_its_frozen_part_frozen(wrap):
    model = noisy_mlp(F64)
    model[1].eval()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    step = wrap(step)
    expected = step(init(), batch())
    model.eval()
    assert_trees_equal(step(init(), batch()), expected)
    assert getattr(step, "compilations", 1) == 1


def test_a_layer_that_is_frozen_after_a_compiled_call_stands_still():
    model = noisy_mlp(F64)
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    fast = traced(step)
    state, _ = fast(init(), batch())
    model[0].requires_grad_(False)
    after = fast(state, batch())[0].params
    assert torch.equal(after["0.weight"], state.params["0.weight"])
    assert not torch.equal(after["4.weight"], state.params["4.weight"])


def under_a_head(*layers):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 6), *layers).eval(), nn.Linear(6, 3))
    return model.double()


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), nn.BatchNorm1d(6)])
def test_a_base_that_was_loaded_in_eval_mode_is_named_once(layer, wrap):
    init, step = ps.make_step(under_a_head(layer), cross_entropy, optim.sgd())
    with pytest.warns(ps.PurestepWarning, match=r"0 is in eval.*train\(\).*requires_grad_") as said:
        run(wrap(step), init(), batches(3))
    assert len(said) == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (nn.Module.train, id),
        (id, nn.Module.train),
        (lambda m: m[0].requires_grad_(False), id),
        (lambda m: m.train()[0][1].eval(), id),
        (lambda m: setattr(m[0][1], "p", 0.0), id),
    ],
)
def test_each_repair_of_a_base_in_eval_mode_is_silent(before, after):
    model = under_a_head(nn.Dropout(0.1))
    before(model)
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    after(model)
    step(init(), batch())


def test_recomputed_statistics_leave_out_what_is_frozen_by_now():
    model = nn.Sequential(Detector(), nn.BatchNorm1d(3), nn.BatchNorm1d(3)).double()
    hook = ps.hooks.RecomputeBatchNorm(model, lambda m, b: m(b[0]), batches(1))
    model[1].eval()
    old = ps.init_state(model, optim.sgd())
    new = hook.revise(old).buffers
    moved = [name for name in new if not torch.equal(new[name], old.buffers[name])]
    assert moved == ["2.running_mean", "2.running_var"]
