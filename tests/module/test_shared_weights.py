"""Frozen weights share the module's memory, and nothing copies them or writes to them."""

import copy
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, batches, cross_entropy, run
from purestep import optim
from purestep._module.lazy_copy import CopiedOnWrite, lazy_copy

FROZEN = ("0.weight", "0.bias")
WRITTEN = "wrote to the frozen 0.weight after init"


@pytest.fixture(params=["own memory", "mapped file"])
def freeze(request, tmp_path):
    """Freezes a layer. A pretrained model's weights may lie in a file that is mapped."""

    def frozen(layer):
        if request.param == "mapped file":
            path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
            safetensors.torch.save_file(layer.state_dict(), path)
            layer.load_state_dict(safetensors.torch.load_file(path), assign=True)
            assert not layer.weight.untyped_storage().resizable()
        return layer.requires_grad_(False)

    return frozen


@pytest.fixture
def model(freeze):
    return nn.Sequential(freeze(nn.Linear(4, 512).double()), nn.Tanh(), nn.Linear(512, 3).double())


def address(tensor):
    """Without ``data_ptr``, which would end a copy on write."""
    return torch._C._data_address(tensor)


def assert_shared(state, model):
    for name in FROZEN:
        assert address(state.params[name]) == address(model.get_parameter(name))
        assert not state.ema or state.ema[name] is state.params[name]


@pytest.mark.parametrize("mode", ["eager", "jitted", "donating"])
def test_a_run_shares_them_throughout_and_equals_the_hand_written_loop(model, mode):
    seen, data = set(), batches(6)
    expected = kit.by_hand(
        copy.deepcopy(model), cross_entropy, lambda p: torch.optim.AdamW(p, 0.01), data
    )
    if mode == "eager":
        model[0].register_forward_pre_hook(lambda layer, _: seen.add(address(layer.weight)))
    init, step = ps.make_step(
        model, cross_entropy, optim.adamw(0.01), ema=0.5, after_update=lambda params: params
    )
    step = step if mode == "eager" else kit.traced(step, donate=mode == "donating")
    state, _ = ps.fit(step, init(), data, val_data=data, loggers=[])
    kit.assert_matches(state, expected)
    for each in (
        state,
        state.clone(),
        state.to("cpu"),
        step(state.clone(), kit.poisoned(data[0]))[0],
    ):
        assert_shared(each, model)
    assert seen == ({address(model[0].weight)} if mode == "eager" else set())


def test_they_keep_their_dtype_in_the_average():
    model = kit.mlp(torch.bfloat16)
    model[0].requires_grad_(False)
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), ema=0.5)
    state = run(step, init(), batches(2, dtype=torch.bfloat16))
    assert [x.dtype for x in state.ema.values()] == [torch.bfloat16] * 2 + [torch.float32] * 2


def test_one_that_is_unfrozen_in_the_same_state_is_averaged(wrap):
    model = kit.mlp()
    model[0].requires_grad_(False)
    old = ps.make_step(model, cross_entropy, optim.adam(0.1), ema=0.5)[0]()
    init, step = ps.make_step(model.requires_grad_(), cross_entropy, optim.adam(0.1), ema=0.5)
    state = run(wrap(step), old.replace(opt_state=init().opt_state), batches(3))
    expected = run(step, init(), batches(3)).ema
    assert_trees_close(state.ema, expected)
    assert_trees_close(dict(ps.to_module(model, state, ema=True).state_dict()), dict(expected))


def test_a_move_to_another_device_copies_each_once(model):
    init, _ = ps.make_step(model, cross_entropy, optim.sgd(0.1), ema=0.5)
    for state in (init().to("meta"), ps.stack([init(0), init(1)]).to("meta")):
        assert state.ema["0.weight"] is state.params["0.weight"]
        assert state.params["0.weight"].untyped_storage().nbytes() == model[0].weight.nbytes


EDITS = {
    "in place": lambda weight: weight[300, 1].add_(1),
    "through data": lambda weight: weight.data.mul_(-1),
    "one element through data": lambda weight: weight.data[300, 1].add_(1),
}


@pytest.mark.parametrize("edit", ["in place", "through data"])
def test_a_write_in_the_module_is_told_once_by_the_next_call(model, wrap, edit):
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    step, data = wrap(step), batches(40)
    state = run(step, init(), data)
    for call in (step, step.evaluate):
        call(state, data[0])
        EDITS[edit](model[0].weight)
        with pytest.raises(ValueError, match=WRITTEN):
            call(state, data[0])
        call(state, data[0])


@pytest.mark.parametrize("use", ["first step", "fit", "save", "to_module", "stack"])
def test_the_smallest_write_is_told_before_the_state_is_kept(model, use, tmp_path):
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state = run(step, init(), batches(0 if use == "first step" else 2))
    EDITS["one element through data"](model[0].weight)
    uses = {
        "first step": lambda: step(state, kit.batch()),
        "fit": lambda: ps.fit(step, state, batches(1), loggers=[]),
        "save": lambda: ps.save(tmp_path / "saved", state),
        "to_module": lambda: ps.to_module(model, state),
        "stack": lambda: ps.stack([state, state]),
    }
    with pytest.raises(ValueError, match=WRITTEN):
        uses[use]()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("change", [torch.neg, torch.fliplr])
def test_a_write_that_keeps_the_sum_of_the_bits_is_told(change, dtype):
    model = nn.Linear(4, 512, dtype=dtype).requires_grad_(False)
    model = nn.Sequential(model, nn.Linear(512, 3, dtype=dtype))
    state = ps.init_state(model, optim.sgd())
    model[0].weight.data[1:2] = change(model[0].weight[1:2])  # the sample leaves this row out
    with pytest.raises(ValueError, match=WRITTEN):
        ps.to_module(model, state)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_loaded_state_shares_them_and_tells_of_a_write(model, tmp_path, weights_only):
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), ema=0.5)
    ps.fit(step, init(), batches(2), run_dir=tmp_path, loggers=[])
    state = ps.load(tmp_path, like=init(), weights_only=weights_only)
    assert_shared(state, model)
    model[0].weight.add_(1)
    with pytest.raises(ValueError, match=WRITTEN):
        step(state, kit.batch())


def test_writes_that_change_no_state_are_not_told(model):
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state = run(step, init(), batches(2))
    model.load_state_dict(ps.to_module(model, state).state_dict())
    step(state, kit.batch())
    apart, before = copy.deepcopy(state), model[0].weight.clone()
    model[0].weight.add_(1)
    step(init(), kit.batch())
    assert_trees_equal(ps.to_module(model, apart)[0].weight.detach(), before)


def test_a_state_that_is_dropped_lets_go_of_the_memory():
    model = kit.mlp()
    model[0].requires_grad_(False)
    state = ps.init_state(model, optim.sgd())
    memory = weakref.ref(state.params["0.weight"].untyped_storage())
    del model, state
    gc.collect()
    assert memory() is None


class Following(nn.Module):
    """A frozen teacher that moves towards its student in the forward pass."""

    def __init__(self, freeze):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 3).double(), freeze(nn.Linear(4, 3).double())

    def forward(self, x):
        with torch.no_grad():
            self.teacher.weight[1:].lerp_(self.student.weight[1:], 0.5)
        return self.student(x) - self.teacher(x)


@pytest.mark.parametrize("mode", ["eager", "donating", "vmapped"])
def test_a_model_that_writes_to_one_changes_the_next_state_alone(freeze, mode):
    model, data = Following(freeze), batches(3)
    before = copy.deepcopy(model.state_dict())
    expected = kit.by_hand(
        copy.deepcopy(model), cross_entropy, lambda p: torch.optim.SGD(p, 0.1), data
    )
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    if mode == "vmapped":
        state = ps.unstack(run(ps.vmap(step), ps.stack([init(0), init(1)]), data))[1]
    else:
        state = run(step if mode == "eager" else kit.traced(step, donate=True), init(), data)
    kit.assert_matches(state, expected)
    assert_trees_equal(dict(model.state_dict()), dict(before))


def test_after_update_may_write_to_one(model, wrap):
    def halved(params):
        params["0.bias"].mul_(0.5)
        return params

    before = model[0].bias.clone()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), after_update=halved)
    state = run(wrap(step), init(), batches(2))
    assert_trees_equal((state.params["0.bias"], model[0].bias.detach()), (before / 4, before))
    assert type(state.params["0.bias"]) is torch.Tensor


@pytest.mark.parametrize("mode", ["eager", "jitted", "donating"])
def test_a_population_holds_them_once(model, mode):
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), ema=0.5)
    members = [optim.with_hyperparams(init(), lr=lr) for lr in (0.1, 0.2, 0.3)]
    many = ps.vmap(step) if mode == "eager" else kit.traced(ps.vmap(step), donate=mode != "jitted")
    population = run(many, ps.stack(members), batches(3))
    assert population.params["0.weight"].shape == (3, 512, 4)
    assert getattr(many, "compilations", 1) == 1
    assert_shared(population, model)
    for member, first in zip(ps.unstack(population), members, strict=True):
        assert_shared(member, model)
        assert_trees_close(member, run(step, first, batches(3)))
    model[0].weight.add_(1)
    with pytest.raises(ValueError, match=WRITTEN):
        many(population, kit.batch())


def test_members_with_other_frozen_weights_keep_their_own(model):
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    other = init().replace(params=init().params | {"0.bias": torch.zeros(512).double()})
    population = run(ps.vmap(step), ps.stack([init(), other]), batches(2))
    assert_trees_close(ps.unstack(population)[1], run(step, other, batches(2)))


def _merged(layer):
    layer.weight.data += 1


USES = {
    "merge": _merged,
    "load": lambda layer: layer.load_state_dict(nn.Linear(4, 512).state_dict()),
    "state dict": lambda layer: layer.state_dict()["weight"].zero_(),
    "view": lambda layer: layer.weight.t().chunk(2)[1][0].fill_(3),
    "item": lambda layer: layer.weight.__setitem__(0, 2.0),
    "init": lambda layer: nn.init.uniform_(layer.weight),
    "out": lambda layer: torch.neg(layer.weight, out=layer.weight),
    "numpy": lambda layer: layer.weight.numpy().fill(1),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight, layer.bias], 2),
    "convert": lambda layer: layer.float(),
    "train": lambda layer: kit.by_hand(
        layer.requires_grad_(), cross_entropy, lambda p: torch.optim.SGD(p, 0.1), batches(2)
    ),
}


@pytest.mark.parametrize("use", USES)
def test_an_export_shares_them_until_it_is_written(model, use):
    state, expected = ps.init_state(model, optim.sgd()), copy.deepcopy(model)
    before, exported = copy.deepcopy(model.state_dict()), ps.to_module(model, state)
    assert_trees_equal(exported(kit.batch()[0]).detach(), model(kit.batch()[0]).detach())
    assert address(exported[0].weight) == address(model[0].weight)
    for each in (exported, expected):
        torch.manual_seed(1)
        USES[use](each[0])
    assert type(exported[0].weight) is nn.Parameter
    assert torch.equal(exported[0].weight, expected[0].weight)
    assert_trees_equal(dict(model.state_dict()), dict(before))


def test_an_export_still_shares_them_while_training_goes_on(model):
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    exported = ps.to_module(model, init())
    state = run(step, init(), batches(2))
    ps.make_apply(model)(state, kit.batch()[0])
    assert address(exported[0].weight) == address(model[0].weight)


def test_an_export_is_saved_copied_and_trained_as_any_module(model, wrap):
    exported, file = ps.to_module(model, ps.init_state(model, optim.sgd())), io.BytesIO()
    torch.save(exported.requires_grad_(False).state_dict(), file)
    file.seek(0)
    assert_trees_equal(dict(torch.load(file, weights_only=True)), dict(model.state_dict()))
    saved = safetensors.torch.load(safetensors.torch.save(exported.state_dict()))
    assert_trees_equal(saved, dict(model.state_dict()))
    assert type(copy.deepcopy(exported)[0].weight) is nn.Parameter

    def distilling(teacher):
        def loss(student, batch):
            return (student(batch[0]) - 2 * teacher(batch[0])).square().mean()

        student = ps.to_module(model, ps.init_state(model, optim.sgd()))
        init, step = ps.make_step(student, loss, optim.sgd(0.01))
        return run(wrap(step), init(), batches(2))

    assert_trees_equal(distilling(exported), distilling(copy.deepcopy(exported)))


def test_adding_a_mapped_weight_to_another_tensor_copies_nothing():
    weight = lazy_copy(torch.from_numpy(torch.ones(3).numpy()))
    total = torch.ones(3)
    total += weight
    assert type(weight) is CopiedOnWrite and total.tolist() == [2, 2, 2]
