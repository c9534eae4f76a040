"""The grouped update of an uncompiled step on a GPU, run on the CPU to check its values."""

import copy

import pytest
import torch
from test_optim import CASES
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal
from purestep import optim
from purestep._values import bundles

NAN, INF = float("nan"), float("inf")


def awkward_params(dtype):
    shapes = {"matrix": (3, 4), "other": (4, 3), "scalar": (), "sometimes": (2,), "empty": (0,)}
    params = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    return params | {
        "last": torch.randn(2, 3, 2, 2, dtype=dtype).contiguous(memory_format=torch.channels_last),
        "transposed": torch.randn(3, 2, dtype=dtype).T,
        "wide": torch.randn(3, dtype=torch.float64),
        "complex": torch.randn(2, dtype=torch.complex128),
    }


def follow_torch(transform, reference_for, params, tolerance, before_step=lambda *_: None):
    own = {name: param.clone().requires_grad_() for name, param in params.items()}
    reference, state = reference_for(list(own.values())), transform.init(params)
    for step in range(5):
        grads = {n: torch.randn(p.shape, dtype=p.dtype) for n, p in params.items()}
        grads["other"] = grads["other"].T.contiguous().T
        if step in (0, 3):
            del grads["sometimes"]
        for name, param in own.items():
            param.grad = torch.empty_like(param).copy_(grads[name]) if name in grads else None
        before_step(reference, step)
        reference.step()
        inputs = grads, state, params
        before = copy.deepcopy(inputs)
        updates, state = transform.update(*inputs)
        params = optim.apply_updates(params, updates)
        assert_trees_equal(inputs, before)
    assert_trees_close(params, own, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_matches_torch_optim(name, options, dtype, tolerance, as_on_a_gpu):
    used, cls = as_on_a_gpu(), getattr(torch.optim, name)
    transform = getattr(optim, name.lower())(**options)
    follow_torch(transform, lambda p: cls(p, **options), awkward_params(dtype), tolerance)
    assert "mul" in used
    assert ("adam" in used) is (name.startswith("Adam") and dtype is torch.float32)


@pytest.mark.parametrize("scheduled", [("lr", "weight_decay"), ("lr", "eps", "betas")])
def test_clipped_adamw_follows_schedules_in_several_bundles(scheduled, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(bundles, "MOST_ELEMENTS", 26)
    used = as_on_a_gpu()

    def falling(count):
        return 0.5 / (2 + count)

    def options(value):
        return {name: (value, value) if name == "betas" else value for name in scheduled}

    def before_step(reference, step):
        reference.param_groups[0].update(options(falling(step)))
        nn.utils.clip_grad_norm_(reference.param_groups[0]["params"], 0.5)

    transform = optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(**options(falling)))
    follow_torch(transform, torch.optim.AdamW, awkward_params(torch.float32), 1e-5, before_step)
    assert used.count("adam") == (0 if "eps" in scheduled else 10)


def gated(model, batch):
    loss, metrics = kit.with_accuracy(model, batch)
    return loss + (model.gate.square().sum() if len(batch[0]) == 6 else 0), metrics


def gated_model():
    layers = [nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh()]
    layers += [nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3)]
    model = nn.Sequential(*layers)
    model.gate = nn.Parameter(torch.ones(2))
    model.register_buffer("mask", torch.tensor([0.0, -INF]))
    return model


OPTIMIZERS = {
    "adamw": optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(0.01, eps=1e-3)),
    "sgd": optim.sgd(optim.schedules.cosine(0.1, steps=9), momentum=0.9, dampening=0.3),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate": 2}, {"ema": 0.3}, {"precision": ps.Precision(torch.float32, scaled=True)}],
    ids=str,
)
def test_a_step_equals_the_plain_one_and_a_bad_batch_changes_no_bit(
    optimizer, options, as_on_a_gpu
):
    init, step = ps.make_step(gated_model(), gated, OPTIMIZERS[optimizer], **options)
    data = [kit.batch(size, at, torch.float32) for at, size in enumerate((8, 8, 6, 8, 8, 8, 8, 6))]
    data[4:4] = [kit.poisoned(data[2]), kit.poisoned(data[0], INF)]

    def history():
        results = [(init(), {})]
        for one in data:
            state, metrics = step(results[-1][0], one)
            # The rate of an update that was skipped means nothing.
            results.append((state, metrics | {"lr": metrics["lr"] * ~metrics["skipped"]}))
        return results

    plain, used = history(), as_on_a_gpu()
    grouped = history()
    assert_trees_close(grouped, plain, rtol=1e-4, atol=1e-5, nan_at="[56]/1/grad_norm")
    assert_trees_equal(kit.learned(grouped[6][0]), kit.learned(grouped[4][0]))
    assert used.count("mul_") >= len(data) // 2


def test_constants_are_read_only_when_unknown_and_never_go_stale(as_on_a_gpu, monkeypatch):
    as_on_a_gpu()
    params, transform = {"a": torch.ones(2), "b": torch.ones(2)}, optim.sgd(1.0, weight_decay=1.0)
    reads, item = [], torch.Tensor.item
    monkeypatch.setattr(torch.Tensor, "item", lambda tensor: reads.append(1) or item(tensor))

    def decay_and_reads(state):
        reads.clear()
        updates, _ = transform.update(bundles.zeros_like(params), state, params)
        return -updates["a"].tolist()[0], len(reads)

    state = transform.init(params)
    assert decay_and_reads(state) == (1, 0)
    state = optim.with_hyperparams(state, weight_decay=2.0, lr=torch.tensor(1.0))
    assert decay_and_reads(state) == (2, 0)
    state = copy.deepcopy(state)
    assert [decay_and_reads(state) for _ in range(2)] == [(2, 1), (2, 0)]
    state.hyper.constants["weight_decay"].fill_(3)
    assert [decay_and_reads(state) for _ in range(2)] == [(3, 1), (3, 0)]


@pytest.mark.parametrize("name", ["lr", "weight_decay", "beta1"])
def test_a_hyperparameter_keeps_its_gradient(name, as_on_a_gpu):
    params, transform = {key: torch.randn(3) for key in "abc"}, optim.adamw(0.1, eps=0.1)

    def gradient():
        value = torch.tensor(0.5, requires_grad=True)
        state, total = optim.with_hyperparams(transform.init(params), **{name: value}), 0
        for size in (1, 3):
            updates, state = transform.update(
                {k: p * size for k, p in params.items()}, state, params
            )
            total = total + sum(updates.values()).sum()
        return torch.autograd.grad(total, value)

    plain = gradient()
    as_on_a_gpu()
    assert_trees_close(gradient(), plain)


def test_a_trace_has_no_grouped_operators(as_on_a_gpu):
    init, step = ps.make_step(gated_model(), gated, OPTIMIZERS["adamw"], accumulate=2, ema=0.5)
    data, first = kit.batches(2, dtype=torch.float32), init()
    expected, used = kit.run(step, first, data), as_on_a_gpu()
    assert_trees_close(kit.run(kit.traced(step), first, data), expected)
    assert used == []
