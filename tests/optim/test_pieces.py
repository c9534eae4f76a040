"""Chains of pieces, and the optimizers that are built from them."""

import pytest
import pytorch_optimizer
import torch
from test_bundles import awkward_params, follow_torch
from test_optim import compare_with_torch, some_params
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kit
import purestep as ps
from purestep import optim
from purestep.testing import check_transform

descend = optim.scale_by_learning_rate


class Lars(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None and param.numel():
                param -= 0.1 * 0.5 * param.norm() / param.grad.norm() * param.grad


def decayed_matrices(params):
    groups = [[p for p in params if p.ndim > 1], [p for p in params if p.ndim < 2]]
    return torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 0.1, weight_decay=0.3
    )


def is_matrix(name, param):
    return param.ndim > 1


CHAINS = {
    "momentum": (
        optim.chain(optim.add_decayed_weights(0.2), optim.momentum(0.8), descend(0.1)),
        lambda p: torch.optim.SGD(p, 0.1, 0.8, weight_decay=0.2),
    ),
    "nesterov": (
        optim.chain(optim.momentum(0.8, nesterov=True), descend(0.1)),
        lambda p: torch.optim.SGD(p, 0.1, 0.8, nesterov=True),
    ),
    "average": (
        optim.chain(optim.momentum(0.8, nesterov=True, average=True), descend(0.5)),
        lambda p: torch.optim.SGD(p, 0.1, 0.8, nesterov=True),
    ),
    "adam without a mean": (
        optim.chain(optim.scale_by_adam((0, 0.9), 1e-3), descend(0.1)),
        lambda p: torch.optim.Adam(p, 0.1, (0.0, 0.9), 1e-3),
    ),
    "masked adamw": (
        optim.chain(
            optim.scale_by_adam(),
            optim.masked(optim.add_decayed_weights(0.3), is_matrix),
            descend(0.1),
        ),
        decayed_matrices,
    ),
    "lars": (optim.chain(optim.scale_by_trust_ratio(0.5), descend(0.1)), Lars),
    "lion": (
        optim.lion(0.1, (0.6, 0.8), 0.2),
        lambda p: pytorch_optimizer.Lion(p, 0.1, (0.6, 0.8), 0.2),
    ),
    "lion's defaults": (optim.lion(), pytorch_optimizer.Lion),
}
ADAFACTORS = [
    {},
    {"lr": 0.6, "beta2_decay": -0.5, "weight_decay": 0.1, "maximize": True},
    {"eps": (0.9, 2.0), "d": 1.1},
]


def with_tensor_hyperparams(transform):
    def update(*arguments):
        with FlopCounterMode(display=False):  # under a mode they stay tensors, as in a graph
            return transform.update(*arguments)

    return update


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_equals_its_oracle(name, as_on_a_gpu):
    transform, reference = CHAINS[name]
    for update in (None, with_tensor_hyperparams(transform)):
        compare_with_torch(transform, reference, some_params(), update)
    as_on_a_gpu()
    follow_torch(transform, reference, awkward_params(torch.float64), 1e-10)


@pytest.mark.parametrize("options", ADAFACTORS)
def test_adafactor_equals_torchs(options):
    params = some_params() | {"kernel": torch.randn(2, 3, 2, 4, dtype=torch.float64)}
    del params["complex"]
    compare_with_torch(
        optim.adafactor(**options), lambda p: torch.optim.Adafactor(p, **options), params
    )


def test_adafactor_keeps_a_row_and_a_column():
    slot = optim.adafactor().init({"w": torch.ones(30, 40)}).slots["w"]
    assert sum(map(torch.numel, slot.values())) == 70


@pytest.mark.parametrize(
    "transform",
    [
        optim.chain(
            optim.momentum(nesterov=True),
            optim.scale_by_adam(),
            optim.masked(optim.add_decayed_weights(0.1), "weight"),
            optim.scale_by_trust_ratio(),
            descend(optim.schedules.cosine(0.1, steps=9)),
        ),
        optim.lion(weight_decay=0.1),
        optim.adafactor(optim.schedules.warmup(0.1, steps=2), weight_decay=0.1),
        optim.schedule_free_adamw(weight_decay=0.1, warmup_steps=2),
    ],
)
def test_each_keeps_the_contract(transform, as_on_a_gpu):
    check_transform(transform)
    as_on_a_gpu()  # a formula now gets bundles
    check_transform(transform, compiled=False)


def test_a_trust_ratio_leaves_an_update_alone_where_a_norm_is_zero():
    piece, params = optim.scale_by_trust_ratio(0.5), {"a": torch.zeros(2), "b": torch.ones(2)}
    grads = {"a": torch.ones(2), "b": torch.zeros(2)}
    kit.assert_trees_equal(piece.update(grads, piece.init(params), params)[0], grads)


def test_a_chain_reports_its_rate_and_takes_another():
    init, step = ps.make_step(kit.mlp(), kit.cross_entropy, CHAINS["masked adamw"][0])
    assert float(step(init(), kit.batch())[1]["lr"]) == 0.1
    state, metrics = step(optim.with_hyperparams(init(), lr=0.0), kit.batch())
    assert float(metrics["lr"]) == 0
    kit.assert_trees_equal(state.params, init().params)


@pytest.mark.parametrize("name", ["nesterov", "lars", "lion"])
def test_a_sparse_table_gets_the_dense_update_and_a_warning(name):
    (transform, reference), data = CHAINS[name], [torch.tensor([0, 2, 2]), torch.tensor([1])]
    table = nn.Embedding(4, 2).double()
    expected = kit.by_hand(table, loss_fn := lambda m, x: m(x).sin().sum(), reference, data)
    table.sparse = True
    init, step = ps.make_step(table, loss_fn, transform)
    with pytest.warns(ps.PurestepWarning, match="every row"):
        kit.assert_matches(kit.run(step, init(), data), expected)


@pytest.mark.parametrize(
    ("transform", "names"),
    [
        (optim.chain(optim.clip_by_global_norm(1), optim.scale_by_adam()), "0.bias, 0.weight, 2"),
        (optim.masked(optim.adamw(), "0.*"), "for 2.bias, 2.weight"),
        (optim.partition({"0.bias": optim.momentum(), "*": optim.sgd()}), r"for 0.bias\."),
    ],
)
def test_an_optimizer_that_would_climb_is_refused(transform, names):
    with pytest.raises(ValueError, match=f"climb the loss.*{names}"):
        ps.make_step(kit.mlp(), kit.cross_entropy, transform)[0]()


def test_masks_that_cover_everything_are_a_partition():
    model, data, groups = kit.mlp(), kit.batches(3), {"0.*": optim.adam(), "2.*": optim.lion()}
    masks = optim.chain(*(optim.masked(transform, glob) for glob, transform in groups.items()))
    steps = [ps.make_step(model, kit.cross_entropy, t) for t in (masks, optim.partition(groups))]
    kit.assert_trees_equal(*(kit.run(step, init(), data).params for init, step in steps))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.masked(optim.sgd(), "head"), "'head' of masked matches no"),
        (lambda: optim.masked("w", optim.sgd()), "first argument of masked"),
        (lambda: optim.momentum(-1), "momentum must be"),
        (lambda: optim.lion(betas=0.9), "pair"),
        (lambda: optim.adafactor(beta2_decay=0.8), "beta2_decay must be"),
        (lambda: optim.adafactor(eps=1e-3), "pair"),
        (lambda: optim.adafactor(d=0.5), "d must be"),
        (optim.adafactor, "complex"),
        (optim.schedule_free_adamw, "complex"),
        (lambda: optim.schedule_free_adamw(betas=(0, 0.9)), "above 0"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build().init({"w": torch.ones(2, dtype=torch.complex64)})


@pytest.mark.slow
def test_all_compile_in_one_step():
    groups = {
        "0.weight": optim.adafactor(0.1, weight_decay=0.1),
        "0.bias": optim.lion(0.1, weight_decay=0.1),
        "2.weight": optim.schedule_free_adamw(0.1, warmup_steps=2),
        "2.bias": optim.chain(optim.scale_by_adam(), optim.scale_by_trust_ratio(), descend(0.1)),
    }
    init, step = ps.make_step(kit.mlp(), kit.cross_entropy, optim.partition(groups))
    fast, data = ps.jit(step, strict=True, donate=True), kit.batches(5)
    kit.assert_trees_close(kit.run(fast, init(), data), kit.run(step, init(), data))
    assert fast.compilations == 1
