"""Muon against torch's and against the singular value decomposition."""

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal
from purestep import _torch, optim

SHAPES = {"a": (6, 4), "b": (6, 4), "wide": (4, 9), "square": (5, 5)}


def noise(shapes, seed, dtype=torch.float32):
    draws = torch.Generator().manual_seed(seed)
    return {n: torch.randn(shape, generator=draws, dtype=dtype) for n, shape in shapes.items()}


def trained(optimizer, params, gradients):
    state = optimizer.init(params)
    for grads in gradients:
        updates, state = optimizer.update(grads, state, params)
        params = optim.apply_updates(params, updates)
    return params


def trained_by_torch(make, params, gradients):
    params = {name: nn.Parameter(param.clone()) for name, param in params.items()}
    optimizer = make(list(params.values()))
    for grads in gradients:
        for name, param in params.items():
            param.grad = grads[name].clone() if name in grads else None
        optimizer.step()
    return {name: param.detach() for name, param in params.items()}


def recipe(model, **options):
    hidden = optim.hidden_matrices(model)
    return optim.partition({hidden: optim.muon(0.02, **options), "*": optim.adamw(0.01)})


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "nesterov": False, "momentum": 0.5, "weight_decay": 0.3},
        {"lr": 0.1, "adjust_lr_fn": "match_rms_adamw", "eps": 2.0},
        {"lr": 0.1, "ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5)},
    ],
)
def test_it_has_the_numbers_of_torch(options, has_bfloat16, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_has_bfloat16", lambda: has_bfloat16)
    params, gradients = noise(SHAPES, 0), [noise(SHAPES, seed) for seed in range(1, 6)]
    del gradients[2]["b"]
    expected = trained_by_torch(lambda p: torch.optim.Muon(p, **options), params, gradients)
    # Of all five updates, one unit in bfloat16's last place may differ.
    tolerance = {"rtol": 0, "atol": options.get("lr", 1e-3) * 2e-2}
    assert_trees_close(trained(optim.muon(**options), params, gradients), expected, **tolerance)


def test_a_kernel_is_a_matrix_with_a_row_for_each_output_channel():
    grads = noise({"kernel": (20, 2, 3, 3)}, 0, torch.float64)
    grads["kernel"] = grads["kernel"].contiguous(memory_format=torch.channels_last)
    converging = optim.orthogonalize((1.5, -0.5, 0.0), ns_steps=40, ns_dtype=torch.float64)
    left, _, right = torch.linalg.svd(grads["kernel"].flatten(1), full_matrices=False)
    expected = (left @ right).reshape(20, 2, 3, 3) * (20 / 18) ** 0.5
    assert_trees_close(
        converging.update(grads, converging.init(grads), grads)[0]["kernel"], expected
    )


def test_matrices_of_one_shape_share_their_products():
    def products(count):
        grads, piece = (
            noise(dict.fromkeys(map(str, range(count)), (4, 4)), 0),
            optim.orthogonalize(),
        )
        with torch.profiler.profile() as profile:
            piece.update(grads, piece.init(grads), grads)
        return sum(event.name in ("aten::bmm", "aten::baddbmm") for event in profile.events())

    assert products(1) == products(7) == 15


def test_it_keeps_the_contract():
    params = noise({"a": (4, 3), "b": (4, 3), "kernel": (2, 2, 3)}, 0)
    falling = optim.schedules.linear(0.9, 0.5, steps=4)
    ps.testing.check_transform(optim.muon(0.1, momentum=falling, ns_steps=2), params)


@pytest.mark.slow
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_inductor_keeps_the_rounding_to_bfloat16(has_bfloat16, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_has_bfloat16", lambda: has_bfloat16)
    grads, piece = {"w": torch.outer(torch.randn(8), torch.randn(12))}, optim.orthogonalize()
    arguments = grads, piece.init(grads), grads
    assert_trees_close(ps.jit(piece.update, strict=True)(*arguments), piece.update(*arguments))


def test_members_of_a_population_train_as_they_would_alone():
    model, data = kit.mlp(), kit.batches(3)
    init, step = ps.make_step(model, kit.cross_entropy, recipe(model, ns_dtype=torch.float64))
    members = [optim.with_hyperparams(init(), momentum=momentum) for momentum in (0.5, 0.9)]
    together = ps.unstack(kit.run(ps.vmap(step), ps.stack(members), data))
    assert_trees_close(together, [kit.run(step, member, data) for member in members])


def test_a_bad_batch_changes_nothing(wrap):
    model = kit.mlp()
    init, step = ps.make_step(model, kit.cross_entropy, recipe(model))
    before = step(init(), kit.batch())[0]
    after = wrap(step)(before, kit.poisoned(kit.batch()))[0]
    assert_trees_equal(kit.learned(after), kit.learned(before))


def taken(model, **options):
    hidden = optim.hidden_matrices(model, **options)
    return [name for name, param in model.named_parameters() if hidden(name, param)]


def test_the_recipe_leaves_tables_norms_and_the_output_layer_to_adamw():
    layers = {"words": nn.Embedding(9, 4), "conv": nn.Conv1d(4, 4, 3), "norm": nn.LayerNorm((2, 4))}
    model = nn.ModuleDict(layers | {"mix": nn.MultiheadAttention(4, 2), "head": nn.Linear(4, 9)})
    model.places = nn.Parameter(torch.zeros(2, 4))
    hidden = ["conv.weight", "mix.in_proj_weight", "mix.out_proj.weight"]
    assert taken(model) == hidden
    assert taken(model, exclude="mix.*") == ["conv.weight", "head.weight"]
    model.head.weight = model.words.weight
    assert taken(model) == taken(model, exclude=()) == hidden


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ps.init_state(nn.Linear(2, 2), optim.muon()), "got bias. Write optim.partition"),
        (lambda: optim.muon().init({"w": torch.ones(2, 2) * 1j}), "complex parameters, but got w"),
        (lambda: optim.muon(adjust_lr_fn="rms"), "adjust_lr_fn must be 'original' or"),
        (lambda: optim.muon(ns_coefficients=(1, 2)), "three numbers"),
        (lambda: optim.muon(ns_steps=0), "ns_steps must be at least 1"),
        (lambda: optim.muon(momentum=1), r"momentum must be in \[0, 1\)"),
        (lambda: optim.muon(ns_dtype=torch.float16), "ns_dtype must be"),
        (lambda: optim.hidden_matrices(nn.Linear(2, 2)), "no matrix but"),
        (lambda: optim.hidden_matrices(kit.mlp(), exclude="head.*"), "matches no"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def test_a_recipe_that_gives_muon_nothing_is_told():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    hidden = {optim.hidden_matrices(model): optim.muon()}
    with pytest.warns(ps.PurestepWarning, match="gets no parameter. Earlier groups"):
        ps.init_state(model, optim.partition({"*": optim.adamw(), **hidden}))
    with pytest.warns(ps.PurestepWarning, match="gets no parameter. Make it from the very model"):
        ps.init_state(nn.Sequential(model), optim.partition({**hidden, "*": optim.adamw()}))
    with pytest.raises(TypeError, match=r"Pass hidden_matrices\(model\)"):
        ps.init_state(model, optim.partition({optim.hidden_matrices: optim.muon()}))
