"""Trained parameters that no gradient reaches are named, and those that are merely rare are not."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

import purestep as ps
from kit import assert_matches, batch, by_hand, cross_entropy, mlp, run
from purestep import optim, stages
from purestep._step import unused

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
PATIENCE = 6


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(unused, "PATIENCE", PATIENCE)
    monkeypatch.setattr(unused, "PATIENCE_WITH_CONTEXT", 3 * PATIENCE)


class Adapted(nn.Module):
    """A low-rank adapter and a head, on a frozen base."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.base = reentrant, nn.Linear(4, 4).requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.randn(2, 4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        def block(hidden):
            return hidden + hidden @ self.down @ self.up

        return self.head(checkpoint(block, self.base(x), use_reentrant=self.reentrant))


def two_heads():
    return nn.ModuleDict({"main": mlp(), "other": nn.Linear(4, 3).double()})


def main_loss(model, batch):
    return cross_entropy(model.main, batch)


def other_loss(model, batch):
    return cross_entropy(model.other, batch)


def test_adapters_cut_off_by_a_reentrant_checkpoint_are_named_at_once_and_once(wrap):
    init, step = ps.make_step(Adapted(reentrant=True).double(), cross_entropy, optim.sgd(0.1))
    step = wrap(step)
    with pytest.warns(ps.PurestepWarning, match="reached down, up, so.*use_reentrant=False"):
        state, _ = step(init(), batch())
    run(step, state, [batch(), batch(size=3)])
    assert "apply" not in vars(checkpointing.CheckpointFunction)


def test_value_and_grad_names_them_too():
    model = Adapted(reentrant=True).double()
    with pytest.warns(ps.PurestepWarning, match="reached down, up, so"):
        ps.value_and_grad(model, cross_entropy)(ps.init_state(model, optim.sgd()), batch())


def test_with_nothing_else_to_train_the_error_names_the_checkpoint():
    model = Adapted(reentrant=True).double()
    model.head.requires_grad_(False)
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    with pytest.raises(ValueError, match="use_reentrant=True"):
        step(init(), batch())


def test_the_repair_trains_them(wrap):
    model, data = Adapted(reentrant=False).double(), [batch()] * 2
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    reference = by_hand(model, cross_entropy, lambda p: torch.optim.SGD(p, 0.1), data)
    assert_matches(run(wrap(step), init(), data), reference)


def test_a_checkpoint_that_cuts_nothing_off_is_fine():
    def with_a_target(model, batch):
        with torch.no_grad():
            target = checkpoint(model.main, batch[0], use_reentrant=True)
        return main_loss(model, batch) + target.mean()

    init, step = ps.make_step(two_heads(), with_a_target, optim.sgd())
    step(init(), batch())
    frozen = Adapted(reentrant=True).double().requires_grad_(False)
    frozen.head.requires_grad_()
    init, step = ps.make_step(frozen, cross_entropy, optim.sgd())
    step(init(), batch())


def detached(model, batch):
    return F.cross_entropy(model.main(batch[0]) + model.other(batch[0]).detach(), batch[1])


def through_argmax(model, batch):
    return cross_entropy(model.main, (batch[0], model.other(batch[0]).argmax(1)))


@pytest.mark.parametrize("loss_fn", [main_loss, detached, through_argmax])
def test_a_parameter_that_stays_unreached_is_named_once(loss_fn, wrap, impatient):
    init, step = ps.make_step(two_heads(), loss_fn, optim.sgd(0.1))
    step = wrap(step)
    state = run(step, init(), [batch()] * (PATIENCE - 1))
    with pytest.warns(ps.PurestepWarning, match=r"reached other\.weight, other\.bias, so.*detach"):
        state, _ = step(state, batch())
    run(step, state, [batch()] * 2 * PATIENCE)
    assert getattr(step, "compilations", 1) == 1


def test_fit_names_it_after_a_hundred_batches():
    init, step = ps.make_step(two_heads(), main_loss, optim.sgd(0.1))
    with pytest.warns(ps.PurestepWarning, match="after 100 steps") as caught:
        ps.fit(step, init(), [batch()] * 102, loggers=[])
    assert len(caught) == 1


def test_a_population_names_it(impatient):
    init, step = ps.make_step(two_heads(), main_loss, optim.sgd(0.1))
    with pytest.warns(ps.PurestepWarning, match=r"reached other\.weight"):
        run(ps.vmap(step), ps.stack([init(0), init(1)]), [batch()] * PATIENCE)


def test_experts_that_are_found_one_by_one_get_more_time(impatient):
    experts = nn.ModuleList(nn.Linear(4, 3).double() for _ in range(3))
    init, step = ps.make_step(experts, lambda m, b: cross_entropy(m[b[2]], b), optim.sgd())
    run(step, init(), [(*batch(), expert) for expert in [0] * 4 + [1] * 4 * PATIENCE + [2]])


def test_a_resumed_run_and_each_new_one_start_the_count_anew(wrap, impatient):
    init, step = ps.make_step(two_heads(), main_loss, optim.sgd())
    step = wrap(step)
    for start in (50_000, 0, 0):
        run(step, init().replace(step=start), [batch()] * (PATIENCE - 1))


def test_a_loss_that_reads_the_step_may_bring_a_part_in_late(wrap, impatient):
    def loss_fn(model, batch, context):
        late = other_loss(model, batch) if context.step >= 2 * PATIENCE else 0
        return main_loss(model, batch) + late

    init, step = ps.make_step(two_heads(), loss_fn, optim.sgd())
    run(wrap(step), init(), [batch()] * 4 * PATIENCE)


@pytest.mark.parametrize("params", ["*", "other.*"])
def test_a_phase_that_starts_late_gets_its_chance_and_the_rest_is_named(params, wrap, impatient):
    model = two_heads()
    model.other.idle = nn.Parameter(torch.ones(1).double())
    late = ps.Phase(other_loss, optim.sgd(), params, ps.Window(start_step=2 * PATIENCE))
    init, step = ps.make_step(model, phases={"a": ps.Phase(main_loss, optim.sgd()), "b": late})
    step = wrap(step)
    state = run(step, init(), [batch()] * (3 * PATIENCE - 1))
    with pytest.warns(ps.PurestepWarning, match=r"reached other\.idle, so") as caught:
        run(step, state, [batch()] * PATIENCE)
    assert len(caught) == 1


def test_two_steps_may_take_turns_with_one_state(impatient):
    model = two_heads()
    (init, one), (_, other) = (ps.make_step(model, f, optim.sgd()) for f in (main_loss, other_loss))
    state = init()
    for _ in range(2 * PATIENCE):
        state, _ = other(one(state, batch())[0], batch())


def test_a_step_of_your_own_names_it_but_value_and_grad_leaves_it_to_you(impatient):
    model = two_heads()
    plan, gradients = (
        stages.Plan(model, main_loss, optim.sgd()),
        ps.value_and_grad(model, main_loss),
    )
    state = stages.init(plan)
    for count in range(PATIENCE):
        gradients(state.replace(step=count), batch())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(2 * PATIENCE):
            stages.differentiate(plan, state.replace(step=count), batch())
    assert len(caught) == 1 and "other.weight" in str(caught[0].message)
