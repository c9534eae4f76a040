import itertools

import pytest
import torch
from hypothesis import given
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    batch,
    batches,
    by_hand,
    cross_entropy,
    mlp,
    run,
    traced,
)
from purestep import optim
from purestep._values import tree
from purestep.testing import check_transform, pytrees


def grid(name, **options):
    return [
        (name, dict(zip(options, values, strict=True)))
        for values in itertools.product(*options.values())
    ]


BOTH, DECAY = [False, True], [0, 0.1]
CASES = [
    *[(name, {}) for name in ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")],
    *grid(
        "SGD", lr=[0.1], momentum=[0, 0.9], dampening=[0, 0.3], weight_decay=DECAY, maximize=BOTH
    ),
    *grid("SGD", momentum=[0.8], nesterov=[True], weight_decay=DECAY),
    *grid(
        "Adam",
        betas=[(0.5, 0.6), (0.0, 0.9)],
        eps=[1e-3],
        weight_decay=DECAY,
        amsgrad=BOTH,
        maximize=BOTH,
        decoupled_weight_decay=BOTH,
    ),
    *grid("AdamW", lr=[0.1], betas=[(0.8, 0.5)], weight_decay=DECAY, amsgrad=BOTH, maximize=BOTH),
    *grid(
        "Adagrad",
        lr_decay=[0, 0.2],
        weight_decay=DECAY,
        initial_accumulator_value=[0, 0.5],
        eps=[1e-4],
        maximize=BOTH,
    ),
    *grid(
        "RMSprop",
        alpha=[0.8],
        eps=[1e-4],
        weight_decay=DECAY,
        momentum=[0, 0.7],
        centered=BOTH,
        maximize=BOTH,
    ),
]


def compare_with_torch(transform, make_reference, params, update=None):
    own = {name: param.clone().requires_grad_() for name, param in params.items()}
    reference, state = make_reference(list(own.values())), transform.init(params)
    for step in range(6):
        grads = {name: torch.randn_like(param) for name, param in params.items()}
        if step in (0, 3):
            del grads["sometimes"]
        for name, param in own.items():
            param.grad = grads[name].clone() if name in grads else None
        reference.step()
        updates, state = (update or transform.update)(grads, state, params)
        params = optim.apply_updates(params, updates)
    assert_trees_close(params, own, rtol=1e-11, atol=1e-12)


def some_params():
    shapes = {"matrix": (3, 4), "scalar": (), "sometimes": (2,)}
    params = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    return params | {"complex": torch.randn(2, dtype=torch.complex128)}


@pytest.mark.parametrize(("name", "options"), CASES)
def test_matches_torch_optim(name, options):
    transform = getattr(optim, name.lower())(**options)

    def reference(params):
        return getattr(torch.optim, name)(params, **options)

    def on_device(*arguments):
        # Under a mode the hyperparameters stay tensors, as they do on a GPU and in a graph.
        with FlopCounterMode(display=False):
            return transform.update(*arguments)

    compare_with_torch(transform, reference, some_params())
    compare_with_torch(transform, reference, some_params(), on_device)


@pytest.mark.parametrize(
    "transform", [optim.adamw(), optim.sgd(momentum=0.9, dampening=0.1), optim.adagrad()]
)
def test_a_trace_has_no_scalar_arithmetic_for_each_parameter(transform):
    def scalar_operators(count):
        params = {f"w{at}": torch.ones(2, 3) for at in range(count)}
        graph = make_fx(lambda p, s: transform.update(p, s, p))(
            params, transform.init(params)
        ).graph
        calls = [node for node in graph.nodes if hasattr(node.target, "is_view")]
        assert not any("foreach" in str(n.target) or "fused" in str(n.target) for n in calls)
        return [n.target for n in calls if not n.target.is_view and n.meta["val"].ndim < 2]

    assert scalar_operators(2) == scalar_operators(7) != []


def test_counts_follow_sorted_names_whatever_the_order_of_the_dicts():
    params, transform = {name: torch.ones(2) for name in "cadb"}, optim.adam()
    state = transform.init(params)
    for names in ("dbca", "db", "", "cd"):
        _, state = transform.update({n: params[n] for n in names}, state, params)
    assert state.counts.tolist() == [1, 2, 2, 3]


@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
def test_a_count_stands_still_in_a_window_that_leaves_its_parameter_out(name, wrap):
    model = mlp()
    model.counts = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))

    def loss_fn(model, batch):
        extra = model.counts.square().sum() if len(batch[0]) % 3 == 0 else 0
        return cross_entropy(model, batch) + extra

    data = [batch(size, seed) for seed, size in enumerate((4, 6, 4, 4, 6, 6))]
    options = {"lr": 0.1} | ({"lr_decay": 0.5} if name == "Adagrad" else {})
    init, step = ps.make_step(model, loss_fn, getattr(optim, name.lower())(**options), accumulate=2)
    state = run(wrap(step), init(), [one for one in data for _ in range(2)])
    assert_matches(
        state, by_hand(model, loss_fn, lambda p: getattr(torch.optim, name)(p, **options), data)
    )
    assert state.opt_state.counts.tolist() == [6, 6, 6, 6, 3]


@given(pytrees())
def test_any_pytree_is_updated_like_its_leaves(params):
    transform = optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(0.1))
    updates, _ = transform.update(params, transform.init(params), params)
    moved = optim.apply_updates(params, updates)
    own = [leaf.clone().requires_grad_() for leaf in tree.leaves(params)]
    for leaf in own:
        leaf.grad = leaf.detach().clone()
    if own:
        torch.nn.utils.clip_grad_norm_(own, 0.5)
        torch.optim.AdamW(own, 0.1).step()
    assert tree.flatten(moved)[1] == tree.flatten(params)[1]
    assert_trees_close(tree.leaves(moved), own)


@pytest.mark.parametrize(
    "transform",
    [
        optim.sgd(0.1, momentum=0.9),
        optim.adam(amsgrad=True),
        optim.adamw(optim.schedules.warmup(0.1, steps=2)),
        optim.adagrad(optim.schedules.plateau(0.1, patience=0)),
        optim.rmsprop(optim.schedules.by_epoch(lambda epoch: 0.1 / (1 + epoch)), centered=True),
        optim.chain(optim.clip_by_global_norm(1, window=ps.Window(end_step=3)), optim.scale(-1)),
        optim.partition({"w*": optim.adam(), "*": optim.sgd()}),
        optim.from_torch(torch.optim.NAdam),
    ],
)
def test_every_transform_keeps_the_contract(transform):
    check_transform(transform)


def test_partition_gives_each_parameter_to_its_first_match():
    model, data = mlp(), batches(4)
    groups = {
        "0.bias": optim.adamw(0.3),
        optim.norms_and_biases: optim.adamw(0.1, weight_decay=0),
        "*": optim.adamw(0.01, weight_decay=0.5),
    }
    init, step = ps.make_step(model, cross_entropy, optim.partition(groups))

    def reference(p):
        return torch.optim.AdamW(
            [
                {"params": p[1], "lr": 0.3},
                {"params": p[3], "lr": 0.1, "weight_decay": 0},
                {"params": p[::2], "lr": 0.01, "weight_decay": 0.5},
            ]
        )

    assert_matches(run(step, init(), data), by_hand(model, cross_entropy, reference, data))
    _, metrics = step(optim.with_hyperparams(init(), "*", lr=0.02), data[0])
    assert [float(metrics[name]) for name in ("lr", "lr/0.bias", "lr/*")] == [0.3, 0.3, 0.02]


def test_with_hyperparams_equals_building_with_them_and_spares_the_old_state():
    model, data = mlp(), batches(3)
    init, step = ps.make_step(model, cross_entropy, optim.adam())
    first = init()
    changed = optim.with_hyperparams(first, lr=0.1, betas=(0.5, 0.7), weight_decay=0.2)
    expected = by_hand(
        model, cross_entropy, lambda p: torch.optim.Adam(p, 0.1, (0.5, 0.7), weight_decay=0.2), data
    )
    assert_matches(run(step, changed, data), expected)
    assert float(optim.hyperparams(first)["lr"]) == 1e-3


WRAPPED = [
    ("RAdam", {"lr": 0.1, "betas": (0.9, 0.6)}),
    ("Adafactor", {"weight_decay": 0.1}),
    ("Muon", {"lr": 0.05}),
    ("NAdam", {}),
    ("Adamax", {}),
    ("Adadelta", {}),
    ("ASGD", {}),
    ("Rprop", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), WRAPPED)
def test_from_torch_matches_the_optimizer(name, options):
    cls = getattr(torch.optim, name)
    params = {key: torch.randn(3, 4, dtype=torch.float64) for key in ("always", "sometimes")}
    compare_with_torch(optim.from_torch(cls, **options), lambda p: cls(p, **options), params)


def test_from_torch_compiles_and_follows_a_schedule():
    model, data = mlp(), batches(7)
    transform = optim.from_torch(
        torch.optim.RAdam, lr=optim.schedules.step(0.1, every=1, factor=0.9)
    )
    init, step = ps.make_step(model, cross_entropy, transform)

    def reference(params):
        optimizer = torch.optim.RAdam(params, 0.1)
        optimizer.register_step_post_hook(
            lambda o, *_: o.param_groups[0].update(lr=o.param_groups[0]["lr"] * 0.9)
        )
        return optimizer

    fast = traced(step, backend="aot_eager", donate=True)
    assert_matches(run(fast, init(), data), by_hand(model, cross_entropy, reference, data))
    assert fast.compilations == 1
