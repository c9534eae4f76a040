"""The eight laws, as properties."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    by_hand,
    cross_entropy,
    learned,
    mlp,
    noisy_mlp,
    run,
    traced,
)
from purestep import optim
from purestep._values import tree
from purestep.testing import batches_like, splits

OPTIMIZERS = {
    "sgd": (
        optim.sgd(0.1, 0.9, weight_decay=0.1),
        lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1),
    ),
    "adamw": (optim.adamw(0.01), lambda p: torch.optim.AdamW(p, 0.01)),
    "adagrad": (optim.adagrad(eps=1e-4), lambda p: torch.optim.Adagrad(p, eps=1e-4)),
    "rmsprop": (optim.rmsprop(), torch.optim.RMSprop),
}
names = st.sampled_from(list(OPTIMIZERS))
seeds = st.integers(0, 2**63 - 1)
EXAMPLE = kit.batch(9, dtype=torch.float32)
sequences = st.lists(batches_like(EXAMPLE, min_size=2), min_size=1, max_size=4)
rough = st.lists(
    batches_like(EXAMPLE, min_size=2, extreme=True, non_finite=True), min_size=1, max_size=4
)
doubles = batches_like(kit.batch(9))


@st.composite
def steps(draw):
    model = noisy_mlp()
    lr = optim.schedules.cosine(1.0, steps=5)
    return model, *ps.make_step(
        model,
        kit.with_accuracy,
        optim.chain(optim.clip_by_global_norm(1.0), OPTIMIZERS[draw(names)][0], optim.scale(lr)),
        precision=draw(
            st.sampled_from(
                [None, ps.Precision(torch.bfloat16), ps.Precision(torch.float16, init_scale=64)]
            )
        ),
        accumulate=draw(st.integers(1, 3)),
        ema=draw(st.sampled_from([None, 0.9, ps.EMA(0.5, every=2)])),
        augment=draw(st.sampled_from([None, ps.augment.mixup(3)])),
    )


def generators():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()[1:]


@given(steps(), rough)
def test_no_mutation(built, data):
    model, init, step = built
    np.random.randn()  # leaves a spare normal, which is part of NumPy's state
    state = run(step, init(), data[:-1])
    things = state, data, model.state_dict(), [m.training for m in model.modules()]
    before = copy.deepcopy((things, generators()))
    step(state, data[-1])
    assert_trees_equal((things, generators()), before, nan_at="0/1/*")  # in the data
    assert all(param.grad is None for param in model.parameters())


@given(steps(), sequences, seeds)
def test_determinism(built, data, seed):
    _, init, step = built
    first = run(step, init(seed), data)
    torch.manual_seed(seed % 1000)
    assert_trees_equal(run(step, init(seed), data), first)


@functools.cache
def noise_step(compiled):
    def loss_fn(model, x):
        return model(x).sum(), {"noise": torch.rand(64).double().mean()}

    phases = {name: ps.Phase(loss_fn, optim.sgd()) for name in "ab"}
    init, step = ps.make_step(torch.nn.Linear(1, 1), phases=phases)
    return init, traced(step) if compiled else step


@given(st.sets(seeds, min_size=2, max_size=3), st.booleans())
def test_seeds_steps_and_phases_draw_different_numbers(several, compiled):
    (init, step), drawn = noise_step(compiled), []
    for seed in several:
        state = init(seed)
        for _ in range(3):
            state, metrics = step(state, torch.ones(1, 1))
            drawn += [float(metrics["a/noise"]), float(metrics["b/noise"])]
    assert len(set(drawn)) == len(drawn)


@given(steps(), rough)
def test_stable_shape(built, data):
    _, init, step = built
    state = first = init()
    for batch in data:
        state, metrics = step(state, batch)
        assert tree.flatten(state)[1] == tree.flatten(first)[1]
        assert list(map(tree.describe, tree.leaves(state))) == list(
            map(tree.describe, tree.leaves(first))
        )
        assert not any(leaf.requires_grad for leaf in tree.leaves((state, metrics)))


@given(steps(), sequences, st.sampled_from([kit.NAN, float("inf"), -float("inf")]))
def test_all_or_nothing(built, data, value):
    _, init, step = built
    state = run(step, init(), data[:-1])
    after, metrics = step(state, kit.poisoned(data[-1], value))
    assert_trees_equal(learned(after), learned(state))
    assert int(after.step) == int(state.step) + 1
    assert metrics["skipped"]
    assert metrics["loss"].weight == metrics["accuracy"].weight == metrics["loss"].total == 0


@given(doubles.flatmap(splits), names)
def test_partition(parts, name):
    model, optimizer = mlp(), optim.chain(optim.clip_by_global_norm(0.2), OPTIMIZERS[name][0])
    init, whole = ps.make_step(model, cross_entropy, optimizer)
    expected = run(whole, init(), [kit.joined(parts)] * 2)
    init, step = ps.make_step(model, cross_entropy, optimizer, accumulate=len(parts))
    assert_trees_close(learned(run(step, init(), parts * 2)), learned(expected))


@given(steps(), rough, st.integers(0, 4))
def test_resume(tmp_path_factory, built, data, stop):
    _, init, step = built
    path = tmp_path_factory.mktemp("law")
    ps.save(path, run(step, init(3), data[:stop]))
    assert_trees_equal(
        run(step, ps.load(path, like=init(9)), data[stop:]), run(step, init(3), data)
    )


@functools.cache
def eager_and_compiled(backend):
    model = noisy_mlp(torch.float64)
    model[3].p = 0.0
    # Equal rows give BatchNorm a gradient of pure rounding, which a smaller eps would magnify.
    optimizer = optim.chain(
        optim.clip_by_global_norm(0.5), optim.adamw(optim.schedules.cosine(0.1, steps=9), eps=1e-4)
    )
    accumulate = 1 if backend == "inductor" else 2
    init, step = ps.make_step(model, kit.with_accuracy, optimizer, accumulate=accumulate, ema=0.9)
    return init, step, traced(step, backend=backend, donate=True, dynamic=True)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.smoke])]
)
@given(
    data=st.lists(batches_like(kit.batch(9), min_size=3, non_finite=True), min_size=1, max_size=4)
)
def test_compiled_equals_eager(backend, data):
    init, step, fast = eager_and_compiled(backend)
    plain, compiled = init(), init()
    for batch in data:
        (plain, expected), (compiled, metrics) = step(plain, batch), fast(compiled, batch)
        assert_trees_close(compiled, plain, atol=1e-7)
        if not expected["skipped"]:
            assert_trees_close(metrics, expected, atol=1e-7)


@settings(max_examples=30)
@given(
    st.lists(doubles, min_size=1, max_size=5), names, st.sampled_from([0.1, 100.0]), st.booleans()
)
def test_parity(data, name, clip, freeze):
    model = mlp()
    model[0].weight.requires_grad_(not freeze)
    model.unused = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    ours, theirs = OPTIMIZERS[name]
    init, step = ps.make_step(
        model, cross_entropy, optim.chain(optim.clip_by_global_norm(clip), ours)
    )
    state = run(step, init(), data)
    assert_matches(state, by_hand(model, cross_entropy, theirs, data, clip))
    assert torch.equal(state.params["unused"], model.unused)
    assert torch.equal(state.params["0.weight"], model[0].weight) == freeze
