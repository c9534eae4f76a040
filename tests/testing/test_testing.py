import itertools

import pytest
import torch
from hypothesis import find, given
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal, batch, batches, cross_entropy, mlp, noisy_mlp
from purestep import optim
from purestep.testing import (
    LawViolation,
    batches_like,
    check_step,
    check_transform,
    splits,
)

MODEL = mlp()
INIT, STEP = ps.make_step(MODEL, cross_entropy, optim.adam(0.05))
CALLS = itertools.count()


def then(change):
    def step(state, batch):
        new, metrics = STEP(state, batch)
        return change(state, new, batch) or new, metrics

    return step


def nudged(state, amount):
    return state.replace(params=state.params | {"0.bias": state.params["0.bias"] + amount})


def careless(state, batch):
    found = ps.value_and_grad(MODEL, cross_entropy)(state, batch)
    params = {name: p - 0.1 * found.grads[name] for name, p in state.params.items()}
    return state.replace(params=params, step=state.step + 1), {"loss": found.loss}


def mean_of_means(k):
    return ps.make_step(
        MODEL, lambda m, b: ps.Mean(cross_entropy(m, b), 1), optim.sgd(0.1), accumulate=k
    )


def differs_when_traced(old, new, batch):
    return nudged(new, 1.0 * (type(batch[0]) is not torch.Tensor))


BROKEN = [
    ("determinism", "did not advance", then(lambda old, new, b: new.replace(step=old.step)), {}),
    (
        "no mutation",
        "state/params/0.bias",
        then(lambda old, new, b: old.params["0.bias"].add_(1) is None),
        {},
    ),
    ("no mutation", "batch/0", then(lambda old, new, b: b[0].zero_() is None), {}),
    ("no mutation", "torch's generator", then(lambda old, new, b: torch.rand(1) is None), {}),
    (
        "no mutation",
        "model/0.training",
        then(lambda old, new, b: MODEL[0].train(not MODEL[0].training) is None),
        {},
    ),
    ("determinism", "ps.randomness", then(lambda old, new, b: nudged(new, torch.rand(()))), {}),
    ("determinism", "params/0.bias", then(lambda old, new, b: nudged(new, next(CALLS))), {}),
    (
        "stable shape",
        "samples is float32",
        then(lambda old, new, b: new.replace(samples=new.samples.float())),
        {},
    ),
    (
        "stable shape",
        "grad_fn",
        then(lambda old, new, b: nudged(new, torch.zeros((), requires_grad=True))),
        {},
    ),
    ("all or nothing", "params/0.weight", careless, {}),
    (
        "all or nothing",
        "opt_state",
        then(lambda old, new, b: optim.with_hyperparams(new, lr=0.5 / (1 + int(new.step)))),
        {},
    ),
    ("partition", "params/0.weight", STEP, {"partition": mean_of_means}),
    ("compiled equals eager", "params/0.bias", then(differs_when_traced), {"compiled": "eager"}),
    (
        "overfit",
        "at best",
        then(lambda old, new, b: new.replace(params=old.params)),
        {"overfit": True},
    ),
]


@pytest.mark.parametrize(("law", "leaf", "step", "options"), BROKEN)
def test_a_broken_step_is_caught_by_its_law(law, leaf, step, options):
    with pytest.raises(LawViolation, match=leaf) as caught:
        check_step(INIT, step, batches(1), **options)
    assert caught.value.law == law and law in str(caught.value).lower()


def test_a_state_that_cannot_be_saved_breaks_resume():
    with pytest.raises(LawViolation, match=r"Resume.*extras/notes"):
        check_step(lambda seed: INIT(seed).replace(extras={"notes": 2j}), STEP, batches(1))


@pytest.mark.parametrize("data", [batches(3, 7), batches_like(batch(7))], ids=["list", "strategy"])
def test_a_failure_shrinks(data):
    sizes = []

    def on_odd_batches(old, new, one):
        if len(one[0]) % 2:
            sizes.append(len(one[0]))
            one[0].add_(1)

    with pytest.raises(LawViolation, match="No mutation") as caught:
        check_step(INIT, then(on_odd_batches), data)
    assert sizes[-1] == 1 and caught.value.__notes__


def two_phases():
    model = nn.ModuleDict({"a": mlp(torch.float32), "b": noisy_mlp()})
    phases = {
        "a": ps.Phase(lambda m, b: cross_entropy(m.a, b), optim.adam(), "a.*"),
        "b": ps.Phase(lambda m, b: cross_entropy(m.b, b), optim.sgd(), "b.*", ps.Window(every=2)),
    }
    return ps.make_step(model, phases=phases, ema=0.9)


def built(optimizer=None, **options):
    return lambda: ps.make_step(
        noisy_mlp(), kit.with_accuracy, optimizer or optim.adamw(), **options
    )


LIBRARY = {
    "plain": built(),
    "float16": built(precision=ps.Precision(torch.float16), accumulate=2),
    "bfloat16": built(precision=ps.Precision(torch.bfloat16), ema=ps.EMA(0.9, every=2)),
    "mixup": built(augment=ps.augment.mixup(3, smoothing=0.1)),
    "plateau": built(optim.sgd(optim.schedules.plateau(0.1, warmup=1, patience=0))),
    "from_torch": built(optim.from_torch(torch.optim.RAdam)),
    "phases": two_phases,
}


@pytest.mark.parametrize("name", LIBRARY)
def test_the_librarys_steps_pass(name):
    init, step = LIBRARY[name]()
    example = batch(dtype=torch.float32)
    check_step(
        init, step, batches_like(example, min_size=2, extreme=True, non_finite=True), examples=6
    )
    check_step(init, kit.traced(step, donate=True), [example] * 2)


def test_the_optional_checks_pass_a_good_step():
    check_step(INIT, STEP, batches(2), partition=True, compiled="aot_eager", overfit=True)
    check_step(*built(optim.sgd(0.1))(), batches(2, dtype=torch.float32), compiled="eager")


def test_batches_like_reaches_the_corners():
    strategy = batches_like(
        {"x": batch()[0], "y": batch()[1], "ids": list("abcdefgh")}, extreme=True, non_finite=True
    )
    for corner in (
        lambda b: len(b["x"]) == len(b["ids"]) == 1,
        lambda b: len(b["y"]) == 9,
        lambda b: b["x"].isnan().any(),
        lambda b: b["x"].isfinite().all() and b["x"].abs().max() > 1e300,
    ):
        assert corner(find(strategy, corner))


@given(splits(batch(7)))
def test_splits_join_up_again(parts):
    assert all(len(part[0]) for part in parts)
    assert_trees_equal(kit.joined(parts), batch(7))


TICKS = itertools.count()


def transform(update):
    return optim.Transform(
        lambda params: {"count": torch.zeros(())}, lambda g, s, p, context=None: update(g, s, p)
    )


@pytest.mark.parametrize(
    ("law", "update"),
    [
        ("no mutation", lambda g, s, p: ({n: v.mul_(-1) for n, v in g.items()}, s)),
        ("determinism", lambda g, s, p: ({n: v + next(TICKS) for n, v in g.items()}, s)),
        ("stable shape", lambda g, s, p: (g, {"count": torch.zeros(1)})),
        ("update shape", lambda g, s, p: ({n: v / v.norm() for n, v in g.items()}, s)),
        ("update shape", lambda g, s, p: ({n: g.get(n, 0) - v for n, v in p.items()}, s)),
        ("unused parameters", lambda g, s, p: ({n: g[n] for n in p}, s)),
        (
            "compiled equals eager",
            lambda g, s, p: ({n: v * float(s["count"]) for n, v in g.items()}, s),
        ),
    ],
)
def test_a_broken_transform_is_caught(law, update):
    with pytest.raises(LawViolation) as caught:
        check_transform(transform(update))
    assert caught.value.law == law


def test_a_passing_check_of_a_transform_logs_nothing(caplog):
    check_transform(optim.sgd(0.1), compiled="eager")
    assert not [record.message for record in caplog.records if record.name == "purestep"]
