"""Operators that torch cannot trace as they are, and what the warning says of those that remain."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    batch,
    batches,
    by_hand,
    cross_entropy,
    momentum_step,
    run,
    traced,
)
from purestep import optim
from zoo import ZOO, Custom


def with_gradients(function, count):
    """The function's result, and its gradients for its first ``count`` arguments."""

    def both(*args):
        inputs = [x.detach().requires_grad_() for x in args[:count]]
        result = function(*inputs, *args[count:])
        return result.detach(), torch.autograd.grad(result.sin().sum(), inputs)

    return both


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "shapes", [((16, 8), (3, 8, 8)), ((3, 8, 8), (3, 8, 16)), ((3, 8, 8), (8, 16))], ids=str
)
def test_grouped_products_follow_each_calls_groups(shapes, dtype):
    product = with_gradients(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), 2)
    fast, operands = traced(product), [torch.randn(shape).to(dtype) for shape in shapes]
    for ends in ([8, 8, 16], [0, 16, 16]):
        ends = None if len(shapes[0]) == len(shapes[1]) else torch.tensor(ends, dtype=torch.int32)
        assert_trees_close(fast(*operands, ends), product(*operands, ends))
    assert fast.compilations == 1


TARGETS = {
    "padded": lambda labels: labels.clamp(min=1),
    "selected": lambda labels: labels.masked_select(labels > 0),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("targets", TARGETS)
def test_ctc_loss_follows_each_calls_lengths(targets, reduction):
    def loss(scores, labels, frames):
        given = TARGETS[targets](labels), frames, (labels > 0).sum(1)
        return F.ctc_loss(scores.log_softmax(-1), *given, reduction=reduction, zero_infinity=True)

    loss = with_gradients(loss, 1)
    fast, scores = traced(loss, dynamic=False), torch.randn(6, 3, 4, dtype=torch.float64)
    # The second has a target that is empty, and one that is too long for its frames.
    for labels in ([[1, 2, -1], [3, -1, -1], [2, 2, -1]], [[-1] * 3, [1, 2, 3], [1, 1, 1]]):
        given = scores, torch.tensor(labels), torch.tensor([6, 5, 4])
        assert_trees_close(fast(*given), loss(*given))
    assert fast.compilations == 1


def test_ctc_loss_takes_tuples_of_lengths_and_one_example_alone():
    def losses(scores, labels):
        scores = scores.log_softmax(-1)
        alone = F.ctc_loss(scores[:, 0], labels[0], torch.tensor(5), torch.tensor(2))
        return alone + F.ctc_loss(scores, labels, (6, 5), (2, 1))

    given = torch.randn(6, 2, 4), torch.tensor([[1, 2], [3, 3]])
    assert_trees_close(traced(with_gradients(losses, 1))(*given), with_gradients(losses, 1)(*given))


@pytest.mark.slow
def test_literals_and_ctc_loss_go_through_inductor():
    def loss(scores, labels):
        scores = (scores * torch.tensor([1.0, 2, 3, 4]) + torch.tensor([4.0, 3, 2, 1])).log_softmax(
            2
        )
        lengths = torch.tensor([6, 5]), (labels > 0).sum(1)
        return F.ctc_loss(scores, labels.masked_select(labels > 0), *lengths)

    loss, given = with_gradients(loss, 1), (torch.randn(6, 2, 4), torch.tensor([[1, 2], [3, 0]]))
    fast = ps.jit(loss, strict=True, dynamic=False)
    for _ in range(2):
        assert_trees_close(fast(*given), loss(*given))


def forgiving(selected):
    try:
        return selected.sum()
    except AttributeError:
        return torch.zeros(())


@pytest.mark.parametrize("use", [torch.sum, len, lambda x: x, lambda x: x + 1, forgiving])
def test_any_other_use_of_selected_labels_is_refused(use):
    with pytest.raises(ps.TraceError, match=r"masked_select gives at .*awkward.*torch.where"):
        traced(lambda labels: use(labels.masked_select(labels > 0)))(torch.arange(8))


@pytest.mark.slow
def test_sparse_lookups_in_a_plain_parameter_go_through_inductor():
    def forward(m, x):
        words = F.embedding(x, m.a, sparse=True).mean(1)
        return m.b(words * F.embedding_bag(x, m.a, sparse=True))

    _, loss_fn, make_batch = ZOO["sparse_lookup_in_a_parameter"]()
    model = Custom(forward, a=nn.Parameter(torch.randn(11, 6))).double()
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
    data = [make_batch(0), make_batch(1)]
    expected = by_hand(model, loss_fn, lambda params: torch.optim.SGD(params, 0.1), data)
    assert_matches(run(ps.jit(step, strict=True), init(), data), expected)


def test_a_sparse_lookup_in_a_plain_parameter_maps_over_members():
    model, loss_fn, make_batch = ZOO["sparse_lookup_in_a_parameter"]()
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
    members, _ = ps.vmap(step)(ps.stack([init(), init()]), make_batch(0))
    expected = by_hand(model, loss_fn, lambda p: torch.optim.SGD(p, 0.1), [make_batch(0)])
    assert_matches(ps.unstack(members)[1], expected)


SPARSE = {
    "matrix": lambda m, x, links: torch.sparse.mm(links, m.a(x)),
    "gradient": lambda m, x, _: m.a.bias.gather(0, torch.arange(6), sparse_grad=True) * x[:, :1],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_tensor_is_named_before_inductor_sees_it_and_the_repair_works(name):
    links = torch.eye(8, dtype=torch.float64).flip(0).to_sparse()
    init, step = momentum_step(model=Custom(lambda m, x: m.b(SPARSE[name](m, x, links))).double())
    expected = run(step, init(), batches(2))
    with pytest.warns(ps.PurestepWarning, match=r"no sparse tensors, and \w+ has one.*aot_eager"):
        assert_trees_close(run(ps.jit(step), init(), batches(2)), expected)
    assert_trees_close(run(traced(step, backend="aot_eager"), init(), batches(2)), expected)


@torch.library.custom_op("awkward::without_shapes", mutates_args=())
def without_shapes(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_an_error_of_torchs_names_the_operator_and_the_line():
    cause = r"cannot trace without_shapes at .*awkward_operators.py:\d+, in `.*2 \* without_shapes"
    with pytest.raises(ps.TraceError, match=cause):
        traced(lambda x: 2 * without_shapes(x))(torch.ones(8))


@pytest.mark.slow
def test_an_operator_that_inductor_fails_on_is_named(monkeypatch):
    from torch._inductor import config, lowering

    def fail(*args):
        raise AssertionError("internals")

    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.atan.default, fail)
    cause = r"compile <lambda>: the backend cannot compile atan; use another"
    with config.patch(force_disable_caches=True), pytest.raises(ps.TraceError, match=cause):
        ps.jit(lambda x: x.atan(), strict=True)(torch.ones(8))


def test_a_mask_from_numpy_is_named_with_its_line():
    with pytest.raises(ps.TraceError, match=r"NumPy's random generator at .*awkward_operators"):
        traced(lambda x: x * torch.tensor(np.random.rand(8)))(torch.ones(8))


def dropping(layers):
    def loss_fn(model, batch):
        kept = sum(1 for _ in range(layers) if torch.rand(()) < 0.5)
        return cross_entropy(model, batch) * (1 + kept)

    return momentum_step(loss_fn)


def test_a_random_branch_gets_two_graphs_and_many_are_refused():
    init, step = dropping(1)
    run(fast := traced(step), init(), batches(12))
    assert fast.compilations == 2
    init, step = dropping(4)
    with pytest.raises(ps.TraceError, match="many random numbers at .*layer drop"):
        traced(step)(init(), batch())
