"""Losses, hooks and functions that call ``backward`` themselves."""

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
    joined,
    mlp,
    momentum_step,
    poisoned,
    run,
    traced,
)
from purestep import optim


def contrastive(embeddings, labels):
    return F.cross_entropy(embeddings @ embeddings.T, torch.arange(embeddings.shape[0]))


def cached(model, batch, score=F.cross_entropy):
    """Gradient caching: embed without a graph, and run each chunk again in the loss's hook."""
    chunks = batch[0].chunk(2)
    with torch.no_grad():
        embeddings = [model(chunk) for chunk in chunks]
    loss = score(torch.cat([part.requires_grad_() for part in embeddings]), batch[1])
    loss.backward()

    def hook(grad):
        with torch.enable_grad():
            for chunk, part in zip(chunks, embeddings, strict=True):
                ((model(chunk) * part.grad).sum() * grad).backward()

    loss = loss.detach().requires_grad_()
    loss.register_hook(hook)
    return loss


def cached_with_a_penalty(model, batch):
    penalty = sum(param.square().sum() for param in model.parameters())
    return 0.5 * cached(model, batch) + 0.01 * penalty


def head_on_a_cached_body(model, batch):
    with torch.no_grad():
        hidden = model[:2](batch[0])

    def hook(grad):
        with torch.enable_grad():
            model[:2](batch[0]).backward(grad)

    hidden = hidden.requires_grad_() * 1
    hidden.register_hook(hook)
    return F.cross_entropy(model[2](hidden), batch[1])


def all_in_the_loss(model, batch):
    loss = cross_entropy(model, batch)
    loss.backward()
    return loss.detach()


def part_in_the_loss(model, batch):
    model(batch[0]).square().mean().backward()
    return cross_entropy(model, batch)


def attack_then_zero_grad(model, batch):
    x = batch[0].clone().requires_grad_()
    cross_entropy(model, (x, batch[1])).backward()
    model.zero_grad()
    return cross_entropy(model, (batch[0] + 0.1 * x.grad.sign(), batch[1]))


class Recomputed(torch.autograd.Function):
    """As reversible layers are written."""

    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            context.layer(x := context.x.requires_grad_()).backward(grad)
        return None, x.grad


def in_a_function(model, batch):
    return F.cross_entropy(Recomputed.apply(model[2], model[:2](batch[0])), batch[1])


def checkpoint_on_an_input_that_asks_for_gradients(model, batch):
    """The usual repair for frozen embeddings. No parameter lies beyond the checkpoint."""
    hidden = checkpoint(model[:2], batch[0].clone().requires_grad_(), use_reentrant=True)
    return F.cross_entropy(model[2](hidden), batch[1])


LOSSES = [
    cached,
    cached_with_a_penalty,
    head_on_a_cached_body,
    all_in_the_loss,
    part_in_the_loss,
    attack_then_zero_grad,
    in_a_function,
    checkpoint_on_an_input_that_asks_for_gradients,
]
SCALED = ps.Precision(torch.float32, scaled=True)


def expected(model, loss_fn, data):
    loss_fn = cross_entropy if loss_fn is all_in_the_loss else loss_fn
    return by_hand(model, loss_fn, lambda params: torch.optim.SGD(params, 0.1, 0.9), data)


@pytest.mark.parametrize("loss_fn", LOSSES)
def test_the_weights_are_the_hand_written_loops(loss_fn, wrap):
    model, data = mlp(), batches(3)
    before = copy.deepcopy(model)
    init, step = momentum_step(loss_fn, model)
    assert_matches(run(wrap(step), init(), data), expected(before, loss_fn, data))
    assert_trees_equal(model.state_dict(), before.state_dict())
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("loss_fn", LOSSES)
def test_with_a_loss_scale_and_unequal_micro_batches(loss_fn):
    model, data = mlp(), [batch(size, seed) for seed, size in enumerate((4, 10, 6, 2))]
    init, step = momentum_step(loss_fn, model, precision=SCALED, accumulate=2)
    whole = [joined(data[:2]), joined(data[2:])]
    assert_matches(run(step, init(), data), expected(model, loss_fn, whole))


def test_a_cached_contrastive_loss_equals_the_plain_one(wrap):
    model, data, options = mlp(), batches(4), {"precision": SCALED, "accumulate": 2}
    init, step = momentum_step(lambda m, b: cached(m, b, contrastive), model, **options)
    _, plain = momentum_step(lambda m, b: contrastive(m(b[0]), b[1]), model, **options)
    assert_trees_close(run(wrap(step), init(), data), run(plain, init(), data))


def test_a_hook_that_comes_in_late_is_run(wrap):
    def loss_fn(model, batch, context):
        return cross_entropy(model, batch) + (cached(model, batch) if context.step >= 2 else 0)

    def plain(model, batch, context):
        return cross_entropy(model, batch) * (2 if context.step >= 2 else 1)

    model, data = mlp(), batches(4)
    (init, step), (_, reference) = (momentum_step(loss, model) for loss in (loss_fn, plain))
    assert_trees_close(run(wrap(step), init(), data), run(reference, init(), data))


@pytest.mark.parametrize("loss_fn", [cached, all_in_the_loss])
def test_a_bad_batch_is_skipped(loss_fn):
    init, step = momentum_step(loss_fn)
    state, metrics = step(init(), poisoned(batch()))
    assert metrics["skipped"]
    assert_trees_equal(state.params, init().params)


def test_the_extra_passes_of_a_gradient_maker_do_not_count_twice():
    def loss_fn(model, batch):
        def hook(grad):
            with torch.enable_grad():
                model.extra.square().sum().backward()

        logits = model(batch[0])
        logits.register_hook(hook)
        return F.cross_entropy(logits, batch[1])

    model = mlp()
    model.extra = nn.Parameter(torch.ones(2).double())
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1), grads=ps.curvature.kfac())
    with pytest.warns(ps.PurestepWarning, match="plain gradient to extra"):
        state = init()
    assert_trees_close(step(state, batch())[0].params["extra"], 0.8 * model.extra.detach())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_sparse_table_trains_or_is_refused(reentrant):
    def loss_fn(model, tokens):
        rows = model[0](tokens)
        if reentrant:
            return checkpoint(model[1], rows, use_reentrant=True).square().mean()
        rows.square().mean().backward()
        return model[1](model[0](tokens)).square().mean()

    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 2)).double()
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
    data = [torch.tensor([0, 2, 2])] * 2
    with contextlib.nullcontext() if reentrant else pytest.raises(ValueError, match="sparse=True"):
        state = run(step, init(), data)
        assert_matches(state, by_hand(model, loss_fn, lambda p: torch.optim.SGD(p, 0.1), data))


@pytest.mark.parametrize("loss_fn", [cached_with_a_penalty, part_in_the_loss, in_a_function])
def test_differentiating_through_such_a_step_is_refused(loss_fn):
    init, step = momentum_step(loss_fn)
    params = {name: param.requires_grad_() for name, param in init().params.items()}
    with pytest.raises(ValueError, match="cannot be differentiated if backward"):
        step(init().replace(params=params), batch())
    assert all(param.grad is None for param in params.values())


def test_a_backward_into_a_reference_taken_before_the_step_counts(wrap):
    def loss_fn(model, batch):
        saved.square().sum().backward()
        return cross_entropy(model, batch)

    model = mlp()
    saved = model[0].bias
    init, step = momentum_step(loss_fn, model)
    state, _ = wrap(step)(init(), batch())
    assert saved.grad is None
    loss_fn(model, batch()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_matches(state, model)


def test_a_population_of_such_steps_is_refused():
    init, step = momentum_step(part_in_the_loss)
    with pytest.raises(RuntimeError, match=r"backward\(\) called inside a functorch"):
        ps.vmap(step)(ps.stack([init(0), init(1)]), batch())


def test_a_cached_loss_keeps_the_laws_and_can_be_cut_into_regions():
    model, data = mlp(), batches(2)
    init, step = momentum_step(cached, model)
    ps.testing.check_step(init, step, data[:1])
    fast = traced(step, donate=True, memory_budget=0, backend="aot_eager")
    assert_matches(run(fast, init(), data), expected(model, cached, data))
