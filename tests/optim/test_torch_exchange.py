"""A run that moves from torch.optim to a state and back ends as one that never left."""

import copy
import functools

import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

import purestep as ps
from kit import assert_trees_close
from purestep import optim
from purestep.testing import assert_trees_equal


class Awkward(nn.Module):
    """It has a tied, a frozen, a rarely used and a late parameter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.tied, self.frozen, self.rare, self.late = (
            nn.Linear(3, 3).double() for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)


def loss_fn(model, batch):
    x, at = batch
    x = model.frozen(model.tied(model.first(x).tanh()))
    x = model.rare(x) if at % 3 == 0 else x
    return ((model.late(x) if at in (12, 15) or at > 22 else x) - 1).square().mean()


def batch(at):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(at)).double(), at


def in_torch(model, optimizer, steps, before_step=lambda at: None):
    getattr(optimizer, "train", list)()
    for at in steps:
        model.zero_grad()
        loss_fn(model, batch(at)).backward()
        before_step(at)
        optimizer.step()


def in_purestep(step, state, steps):
    for at in steps:
        state, _ = step(state, batch(at))
    return state


def there_and_back(make, transform, before_step=lambda model, optimizer, at: None, **options):
    def train(model, optimizer, steps):
        in_torch(model, optimizer, steps, functools.partial(before_step, model, optimizer))
        return model

    stayed, model = Awkward(), Awkward()
    train(stayed, make(stayed), range(30))
    train(model, optimizer := make(model), range(10))
    init, step = ps.make_step(model, loss_fn, transform)
    state = optim.import_state(init(), model, optimizer, **options)
    state = in_purestep(step, state, range(10, 20))
    model, before = ps.to_module(model, state), state.clone()
    train(model, optim.export_state(state, model, make(model)), range(20, 30))
    assert_trees_close(model.state_dict(), stayed.state_dict())
    assert_trees_equal(state, before)


def over(cls, **options):
    return lambda model: cls(model.parameters(), **options)


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": 0.01}),
        ("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("Adafactor", {"weight_decay": 0.1}),
    ],
)
def test_a_run_imported_at_10_and_exported_at_20_ends_as_one_that_never_left(name, options):
    ours = getattr(optim, name.lower())(**options)
    there_and_back(over(getattr(torch.optim, name), **options), ours)


def test_muon():
    def make(model):
        return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.01)

    model = Awkward()
    for layer in model.children():
        layer.bias.requires_grad_(False)
    in_torch(model, optimizer := make(model), range(4))
    init, step = ps.make_step(model, loss_fn, optim.muon(0.01))
    state = in_purestep(step, optim.import_state(init(), model, optimizer), [4])
    in_torch(model, optimizer, [4])
    back = optim.export_state(state, model, make(model))
    for param in (model.first.weight, model.rare.weight):
        assert_trees_close(back.state[param], optimizer.state[param])
    with pytest.raises(ValueError, match="another optimizer than SGD"):
        optim.import_state(state, model, torch.optim.SGD(trained(model), momentum=0.9))


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (torch.optim.NAdam, {}),
        (torch.optim.Adagrad, {}),
        (prodigyopt.Prodigy, {"d0": 1e-3}),
        (schedulefree.AdamWScheduleFree, {"warmup_steps": 15}),
        (pytorch_optimizer.AdaShift, {"keep_num": 3}),
        (pytorch_optimizer.Conda, {"update_proj_gap": 7}),
    ],
)
def test_through_from_torch(cls, options):
    there_and_back(lambda model: cls(trained(model), **options), optim.from_torch(cls, **options))


def test_groups_clipping_and_a_schedule():
    def make(model):
        groups = [[p for p in model.parameters() if p.ndim == n] for n in (1, 2)]
        return torch.optim.AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}])

    def before_step(model, optimizer, at):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (1 + at)

    def lr(count):
        return 0.1 / (1 + count)

    groups = {optim.norms_and_biases: optim.adamw(lr, weight_decay=0), "*": optim.adamw(lr)}
    transform = optim.chain(optim.clip_by_global_norm(0.5), optim.partition(groups))
    with pytest.warns(ps.PurestepWarning, match="export_state.*scheduler that is at step 20"):
        there_and_back(make, transform, before_step)


def test_a_schedule_after_an_optimizer_without_a_count_needs_updates():
    def before_step(model, optimizer, at):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + at)

    make = over(torch.optim.SGD, lr=0.1, momentum=0.9)
    transform = optim.chain(optim.sgd(0.1, momentum=0.9), optim.scale(lambda n: 1 / (1 + n)))
    with pytest.warns(
        ps.PurestepWarning, match="lr is 0.01 there|factor follows a schedule"
    ) as told:
        there_and_back(make, transform, before_step, updates=10)
    assert len(told) == 2
    model = Awkward()
    with pytest.warns(ps.PurestepWarning, match="Pass updates="):
        optim.import_state(ps.init_state(model, transform), model, make(model))


def test_sparse_adam_and_complex_parameters():
    table, layer = nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2, dtype=torch.complex64)
    for model, cls, ours, x in (
        (table, torch.optim.SparseAdam, optim.sparse_adam(), torch.tensor([1, 3])),
        (layer, torch.optim.Adam, optim.adam(), torch.ones(2, dtype=torch.complex64)),
    ):
        optimizer = cls(model.parameters())
        model(x).abs().sum().backward()
        optimizer.step()
        state = optim.import_state(ps.init_state(model, ours), model, optimizer)
        back = optim.export_state(state, model, cls(model.parameters()))
        for param in model.parameters():
            assert_trees_equal(back.state[param], optimizer.state[param])


def test_phases_take_their_own_optimizers():
    model = Awkward()
    in_torch(model, optimizer := torch.optim.Adam(model.parameters()), range(2))
    phases = {name: ps.Phase(loss_fn, optim.adam(), "*") for name in "ab"}
    state = ps.make_step(model, phases=phases)[0]()
    with pytest.raises(ValueError, match="group="):
        optim.import_state(state, model, optimizer)
    state = optim.import_state(state, model, optimizer, group="b")
    assert [int(state.opt_state[name].counts.max()) for name in "ab"] == [0, 2]


def test_an_import_changes_and_shares_nothing():
    model = Awkward()
    in_torch(model, optimizer := torch.optim.AdamW(model.parameters()), range(2))
    first, before = ps.init_state(model, optim.adamw()), copy.deepcopy(optimizer.state_dict())
    state = optim.import_state(first, model, optimizer)
    assert_trees_equal(optimizer.state_dict()["state"], before["state"])
    assert_trees_equal(first, ps.init_state(model, optim.adamw()))
    kept = state.clone()
    in_torch(model, optimizer, [2])
    assert_trees_equal(state, kept)


@pytest.mark.parametrize("move", [optim.import_state, optim.export_state])
@pytest.mark.parametrize(
    ("ours", "make", "message"),
    [
        (optim.sgd(momentum=0.9), over(torch.optim.Adam), "but the state keeps velocity"),
        (optim.adam(), over(torch.optim.Adam, amsgrad=True), "max_exp_avg_sq"),
        (optim.adam(), over(torch.optim.RAdam), r"from_torch\(RAdam"),
        (optim.adam(), lambda _: torch.optim.Adam(Awkward().parameters()), "not the model's"),
        (optim.from_torch(torch.optim.Adamax), over(torch.optim.Adam), "exp_inf"),
        (optim.from_torch(prodigyopt.Prodigy), lambda m: torch.optim.Adam(trained(m)), "Prodigy"),
        (optim.scale(-1.0), over(torch.optim.Adam), "No built-in optimizer|keeps none"),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(move, ours, make, message):
    model = Awkward()
    in_torch(model, optimizer := make(model), range(1))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match=message):
        move(ps.init_state(model, ours), model, optimizer)
    assert_trees_equal(optimizer.state_dict()["state"], before)


def test_what_differs_is_told_in_one_warning():
    model = Awkward()
    state = ps.init_state(model, optim.adamw(0.5, betas=(0.9, 0.95)))
    in_torch(model, optimizer := torch.optim.AdamW(model.first.parameters()), range(1))
    with pytest.warns(ps.PurestepWarning) as caught:
        optim.import_state(state, model, optimizer)
    (message,) = [str(warning.message) for warning in caught]
    for part in ("lr is 0.001 there but 0.5", "beta2 is 0.999", "also trains tied.bias", "init()"):
        assert part in message


def test_pending_gradients_and_a_state_dict_are_refused():
    model = Awkward()
    init, step = ps.make_step(model, loss_fn, optim.adam(), accumulate=2)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="step.flush"):
        optim.export_state(in_purestep(step, init(), [0]), model, optimizer)
    with pytest.raises(TypeError, match="Load a state_dict into one"):
        optim.import_state(init(), model, optimizer.state_dict())
