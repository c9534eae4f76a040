"""What can be told of a mesh without its processes: the traced step, refusals and estimates."""

import functools
import itertools

import mesh_kit
import pytest
import torch
from mesh_kit import PLAN, loss_fn, net, texts
from torch import nn

import purestep as ps
from purestep import _estimate, _torch, optim
from purestep._jit import nodes
from purestep._jit.regions.driver import planned
from purestep._jit.regions.update import Kind
from purestep.parallel import _on_mesh
from purestep.parallel._arranging import imagined_mesh

PRODUCTS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm}


def mesh(replicas=1, shards=1, tensor=1, plan=PLAN):
    return imagined_mesh(replicas, shards, tensor, plan, None, None)


def stack(layers=16, width=128):
    with torch.device("meta"):
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
        )


def squares(model, x):
    return model(x).square().mean()


def in_order(model, loss, batch, parallel):
    """The operators as the compiled step runs them."""
    optimizer = mesh_kit.clipped(optim.adamw())
    init, step = ps.make_step(_estimate._on_meta(model), loss, optimizer, parallel=parallel)
    trace = _estimate._traced(step, _estimate._untouched(init(), 1), batch)
    parts = planned(trace, None, 1)[1]
    assert all(
        (part.kind is Kind.COLLECTIVE) == bool(_torch.collective_of(node))
        for part in parts
        for node in part.operators
    )
    return [node for part in parts for node in part.operators]


def starts_of(order):
    return [node for node in order if _torch.collective_of(node) and not _torch.is_wait(node)]


def hidden(order, start):
    """Whether a matrix product runs while a collective travels."""
    between = order[order.index(start) : order.index(next(iter(start.users)))]
    return any(nodes.is_one_of(node, PRODUCTS) for node in between)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 4), (2, 2)])
def test_most_collectives_travel_while_the_rank_multiplies(sizes):
    order = in_order(stack(32), squares, torch.ones(4, 128), mesh(*sizes))
    starts = starts_of(order)
    assert len(starts) > 40 and sum(hidden(order, x) for x in starts) >= 0.85 * len(starts)


def test_replicas_start_their_exchanges_during_the_backward_pass(monkeypatch):
    monkeypatch.setattr(_on_mesh, "_LEAST_BUCKET_BYTES", 1)
    order = in_order(stack(), squares, torch.ones(4, 128), mesh(replicas=4))
    buckets = [start for start in starts_of(order) if nodes.value(start).numel() == 128 * 128]
    assert [hidden(order, start) for start in buckets] == [True] * 15 + [False]


def test_the_order_of_collectives_does_not_depend_on_the_size_of_the_batch(monkeypatch):
    monkeypatch.setattr(ps.parallel._shards, "_LEAST_BYTES", 1)
    first, *others = (
        [(x.target, x.args[1:], nodes.meta(x).shape) for x in starts_of(order)]
        for order in (in_order(net(), loss_fn, texts(n), mesh(2, 2)) for n in (1, 64))
    )
    assert len(first) > 20 and others == [first]


def test_a_rank_holds_a_few_layers_even_if_the_loss_calls_the_model_twice():
    def twice(model, x):
        return squares(model, model(x))

    model, batch = stack(32), torch.ones(1, 128)
    whole = sum(param.nbytes for param in model.parameters())
    once = ps.parallel.estimate(model, squares, optim.sgd(), batch, shards=64)
    assert whole / 16 < once.working < whole / 3
    model[:-1].requires_grad_(False)  # or each gradient would wait, whole, for its second term
    assert ps.parallel.estimate(model, twice, optim.sgd(), batch, shards=64).working < whole / 3


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def feed_forward():
    return Residual(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))


def convolution():
    return Residual(nn.Conv1d(8, 8, 1), nn.GroupNorm(2, 8), nn.GELU())


@pytest.mark.parametrize(
    ("block", "mesh_axis", "copies"),
    [
        (feed_forward, "replicas", 1 + 1 + 4 + 4 + 2 / 8),  # the last are the norm's statistics
        (feed_forward, "shards", 1 + 4),
        (convolution, "shards", 1 + 1),
    ],
)
def test_shards_keep_only_a_blocks_input_and_its_products(block, mesh_axis, copies):
    def working(layers):
        model = nn.Sequential(*(block() for _ in range(layers)))
        return ps.parallel.estimate(model, squares, optim.sgd(), batch, **{mesh_axis: 2}).working

    batch = torch.ones(1000, 8, 8)
    assert (working(5) - working(3)) / 2 == pytest.approx(copies * batch.nbytes, rel=0.02)


def test_the_estimate_has_the_textbook_state_and_traffic():
    model, batch = stack(width=256), torch.ones(2, 256)
    whole = sum(param.nbytes for param in model.parameters())
    estimate = functools.partial(ps.parallel.estimate, model, squares, optim.adamw(), batch)
    replicated, sharded = estimate(replicas=4, ema=0.9), estimate(shards=4, accumulate=2)
    assert (replicated.state, sharded.state) == pytest.approx((4 * whole, whole), rel=0.01)
    assert replicated.sent == pytest.approx(2 * whole * 3 / 4, rel=0.01)
    # The last three layers stay for the backward pass, in which the first needs no weight.
    assert sharded.sent == pytest.approx((3 - 4 / 16) * whole * 3 / 4, rel=0.01)
    halved = estimate(shards=4, gather=torch.bfloat16, exchange=torch.bfloat16)
    assert halved.sent == pytest.approx(sharded.sent / 2, rel=0.01)
    assert "MiB of state" in str(sharded) and sharded.memory == sharded.state + sharded.working


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"*.heads": None}, "heads.weight.* gradient would be partial"),
        ({"*.down": None}, "without passing a 'rowwise' layer"),
        ({"*.wide": "colwise", "*.narrow": None}, "slices .*last.wide"),
    ],
)
def test_a_plan_with_a_gap_is_refused_by_name(changes, message):
    plan = {glob: style for glob, style in (PLAN | changes).items() if style}

    def forward(self, x):  # takes any width, so that no shape gives the gap away
        return nn.functional.linear(x, self.weight[:, : x.shape[-1]])

    model = net()
    for name, layer in model.named_modules():
        if name.endswith(("down", "narrow")) and f"*.{name.rpartition('.')[2]}" not in plan:
            layer.forward = functools.partial(forward, layer)
    with pytest.raises(ValueError, match=message):
        ps.parallel.estimate(model, loss_fn, optim.sgd(), texts(2), tensor=2, plan=plan)


def test_an_error_of_shapes_points_to_the_plan():
    with pytest.raises(RuntimeError, match=r"1\.0 gets 64 features, but takes 128.* in plan="):
        ps.parallel.estimate(
            stack(2), squares, optim.sgd(), torch.ones(1, 128), tensor=2, plan={"0.0": "colwise"}
        )


def test_a_loss_that_reads_a_sliced_weight_is_refused():
    def penalised(model, batch):
        return model(batch[0]).mean() + model.blocks[0].up.weight.square().sum()

    with pytest.raises(ValueError, match=r"blocks\.0\.up\.weight.* must not read sliced"):
        ps.parallel.estimate(net(), penalised, optim.sgd(), texts(2), tensor=2, plan=PLAN)


_OWN = optim.Transform(lambda params: (), lambda grads, state, params, context: (grads, state))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grads": ps.curvature.kfac()}, "grads= needs full parameters"),
        ({"grads": ps.per_example(clip=1.0)}, "grads= needs full parameters"),
        ({"after_update": lambda params: params}, "after_update= needs full"),
        ({"optimizer": optim.from_torch(torch.optim.Rprop)}, "only shards"),
        (
            {"optimizer": optim.partition({"*": optim.masked(optim.chain(_OWN), "*")})},
            "only shards",
        ),
        ({"parallel": mesh(tensor=2, plan=None)}, "has no tp_plan"),
        ({"parallel": mesh(tensor=5)}, "does not divide its 24 features"),
        ({"parallel": mesh(tensor=2, plan={"*.upp": "colwise"})}, "matches no module"),
        ({"parallel": mesh(tensor=2, plan={"*.norm": "colwise"})}, "only a plain nn.Linear"),
        ({"parallel": mesh(tensor=2, plan={"head": "rowwise"})}, "shares a parameter"),
    ],
)
def test_what_cannot_combine_is_refused_by_make_step(options, message):
    with pytest.raises(ValueError, match=message):
        ps.make_step(
            net(), loss_fn, **{"optimizer": optim.sgd(), "parallel": mesh(shards=2)} | options
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": 2}, "needs a multiple of 2 processes, but this run has 1"),
        ({"replicas": -1}, "Only one size"),
        ({"shards": 0}, "shards"),
        ({"plan": {"*": "sideways"}}, "style 'sideways'"),
        ({"gather": torch.int8}, "gather must be"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ps.parallel.mesh(**options)


@pytest.mark.parametrize(("shards", "most"), [(2, 2), (8, 8), (64, 16)])
def test_a_bucket_is_at_most_a_sixteenth_of_the_model_and_4_mib_of_each_rank(shards, most):
    layout = ps._module.layout.ModuleLayout(stack(256, width=1024))  # of 4 MiB each
    assert set(map(len, mesh(shards=shards).applied_to(layout, False).placement.buckets[1:])) == {
        most
    }


def test_equal_layers_get_equal_buckets():
    model = mesh_kit.Net(layers=6, hidden=2400)
    placement = mesh(shards=2).applied_to(ps._module.layout.ModuleLayout(model), False).placement
    by_layer = itertools.groupby(placement.buckets[1:-1], lambda names: names[0].split(".")[1])
    kinds = [[[name.split(".", 2)[2] for name in names] for names in some] for _, some in by_layer]
    assert len(kinds) == 6 and all(kind == kinds[0] for kind in kinds) and len(kinds[0]) > 1
