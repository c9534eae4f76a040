"""Numbers, strings and unread parts of a batch take few graphs, and give the eager result."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps
from kit import assert_trees_close, assert_trees_equal, run, traced
from purestep import optim
from purestep._jit import recompiles

X = torch.linspace(-1, 1, 32).view(8, 4)


def error(model, batch):
    return (model(batch["x"]) - 1).square().mean()


def step_for(loss_fn=error, model=None, **options):
    return ps.make_step(model or nn.Linear(4, 4), loss_fn, optim.sgd(0.01), **options)


def graphs_for(loss_fn, data, **options):
    """Their number, for a run that must end as the uncompiled one does."""
    init, step = step_for(loss_fn, accumulate=options.pop("accumulate", 1))
    fast = traced(step, donate=True, **options)
    assert_trees_close(run(fast, init(), data), run(step, init(), data))
    return fast.compilations


USES = {
    "divides": lambda x, n: x / n,
    "is divided": lambda x, n: n / (x + 2),
    "in Python first": lambda x, n: x * (1 - n / 7) + 2 * n,
    "with a size": lambda x, n: x.sum() / (n * x.shape[0] + 0.5),
    "in place": lambda x, n: x.clone().mul_(n).sub_(n),
    "compares": lambda x, n: torch.where(x * 9 > n, x, n),
    "fills": lambda x, n: x.masked_fill(x > 0, n),
    "clamps": lambda x, n: (x * 9).clamp(-2, max=n),
    "is a power": lambda x, n: (x + 2) ** n,
    "is listed": lambda x, n: x[:, :2] * torch.tensor([n, 1]),
    "is not used": lambda x, n: x + 1,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("numbers", [(5, 1, -3, 9), (0.1, 1.0, -2.5, 7.25)])
def test_a_number_is_an_input(use, numbers):
    fast, x = traced(USES[use]), X[:5]
    for number in numbers:
        assert_trees_close(fast(x, number), USES[use](x, number))
    assert fast.compilations == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(), (8,)])
@pytest.mark.parametrize("number", [3, 0.1])
def test_a_number_gives_the_dtype_and_the_precision_that_it_does_eagerly(dtype, shape, number):
    x = torch.full(shape, 7).to(dtype)
    assert_trees_equal(traced(torch.mul)(x, number), x * number)


@pytest.mark.slow
def test_numbers_are_inputs_of_inductors_kernels():
    def loss_fn(model, batch):
        return (model(batch["x"])[: batch["rows"]] * batch["gain"]).sum() / batch["tokens"]

    data = [{"x": X, "rows": 2 + n, "gain": n / 3, "tokens": 10**n} for n in range(5)]
    assert graphs_for(loss_fn, data, backend="inductor") == 1
    assert graphs_for(loss_fn, data, backend="inductor", memory_budget=1) == 1


@pytest.mark.parametrize(
    ("use", "numbers", "graphs"),
    [
        (lambda x, n: x[:n], (2, 7, 3, 1, 0, 5), 3),
        (lambda x, n: x.sum(n), (0, 1, 0), 2),
        (lambda x, n: x * math.sqrt(n), (2.0, 3.0, 2.0), 2),
        (lambda x, n: x if n > 0.5 else -x, (0.1, 0.2, 0.7, 0.9), 2),
        (lambda x, n: x * {1: 2, 3: 4}[n], (1, 3, 1), 2),
        (lambda x, n: F.leaky_relu(x, n), (0.1, 0.2, 0.1), 2),
        (lambda x, n: x * n if isinstance(n, float) else x, (2.0, 3.0), 2),
        (lambda x, n: x.clamp(max=n), (0.5, math.inf, 0.25), 1),
        (lambda x, n: (x + 1, n, n * 2), (0.5, 1.5), 1),
        (lambda x, n: x * n, (np.float32(2), np.float32(3)), 2),
    ],
)
def test_a_number_that_python_needs_gets_its_graphs(use, numbers, graphs):
    fast = traced(use)
    for number in numbers:
        assert_trees_close(fast(X, number), use(X, number))
    assert fast.compilations == graphs


class Note:
    pass


UNREAD = {
    "words": lambda n: [["word"] * (3 + n)] * 8,
    "ids": lambda n: list(range(n)),
    "names": lambda n: {f"key {n}": n, "flag": n % 2 == 0},
    "objects": lambda n: [Note() for _ in range(n)],
    "an object": lambda n: Note(),
    "an array": lambda n: np.ones((8, n)),
    "a tensor": lambda n: torch.ones(8, 2**n),
    "boxes": lambda n: [torch.ones(row + n, 4) for row in range(8)],
}


@pytest.mark.parametrize("part", UNREAD)
def test_a_part_that_the_loss_never_reads_is_not_in_the_key(part):
    data = [{"x": X + n, "y": X, "other": UNREAD[part](n)} for n in range(6)]
    assert graphs_for(lambda m, b: F.mse_loss(m(b["x"]), b["y"]), data) == 1


def test_an_unread_part_is_not_kept():
    init, step = step_for()
    fast, note, tensor = traced(step), Note(), torch.ones(8, 3)
    references = [weakref.ref(note), weakref.ref(tensor)]
    fast(init(), {"x": X, "notes": [note], "tensor": tensor})
    del note, tensor
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.filterwarnings("ignore:This batch counts as")
def test_an_unread_part_still_counts_the_examples():
    """Of sizes that tie, the last one's is the number of examples, and so the weight."""
    sizes = [(5, 5), (5, 7), (6, 3), (7, 7)]
    for other in (torch.ones, lambda n: ["text"] * n):
        data = [{"x": X[:rows], "y": X[:3, 0], "z": other(count)} for rows, count in sizes]
        graphs_for(error, data, accumulate=2)


@pytest.mark.parametrize(
    ("gain", "graphs"),
    [
        (lambda b: 2 if b["meta"]["task"] == "a" else 1, 2),
        (lambda b: {"a": 2, "b": 3}[b["meta"]["task"]], 2),
        (lambda b: 2 if isinstance(b["meta"]["task"], str) else 1, 1),
        (lambda b: len({k: v.cpu() if hasattr(v, "cpu") else v for k, v in b.items()}), 1),
        (lambda b: len(b["names"]), 1),
        (lambda b: b["meta"]["count"], 1),
        (lambda b: 2 if type(b["meta"]["task"]) is str and b["meta"]["task"] == "b" else 1, 4),
    ],
)
def test_a_string_costs_a_graph_only_if_it_is_read(gain, graphs):
    data = [
        {"x": X, "names": [f"file {n}"] * 8, "meta": {"task": task, "id": f"#{n}", "count": n}}
        for n, task in enumerate("abab")
    ]
    assert graphs_for(lambda m, b: error(m, b) * gain(b), data) == graphs


def test_a_part_that_is_read_only_later_and_one_that_is_passed_on():
    def loss_fn(model, batch, context):
        return error(model, batch) * (len(batch["text"]) if context.step >= 2 else 1)

    graphs_for(loss_fn, [{"x": X, "text": "w" * n} for n in (1, 2, 3, 4, 3)])
    passing = traced(lambda batch: (batch["x"] * 2, batch["rest"]))
    for rest in (["a", X], ["b", "c", X + 1]):
        assert_trees_equal(passing({"x": X, "rest": rest}), (X * 2, rest))
    assert passing.compilations == 1


def test_an_object_that_is_read_is_named():
    note = Note()
    note.gain = 2
    with pytest.raises(
        ps.TraceError, match="argument 1/0 is a Note, and is read at .*arguments.py"
    ):
        traced(lambda x, notes: x * notes[0].gain)(X, [note])


def texts(count):
    return [{"x": X + n / 10, "text": "w" * (n + 1)} for n in range(count)]


def by_its_text(model, batch):
    return error(model, batch) / len(batch["text"])


def test_a_step_that_would_compile_without_end_runs_uncompiled_and_says_why_once():
    init, step = step_for(by_its_text)
    fast = ps.jit(step, donate=True, backend="eager")
    with pytest.warns(ps.PurestepWarning) as caught:
        assert_trees_close(run(fast, init(), texts(20)), run(step, init(), texts(20)))
    (warning,) = caught
    assert "one graph after another, as batch/text changed from 'wwwwwwww' to" in str(
        warning.message
    )
    assert fast.compilations == recompiles.MOST_VARIANTS
    with pytest.raises(ps.TraceError, match="one graph after another"):
        run(traced(step), init(), texts(20))


def test_graphs_that_lie_far_apart_are_all_compiled(monkeypatch):
    monkeypatch.setattr(recompiles, "WINDOW", 4)
    assert graphs_for(by_its_text, texts(12)) == 12


def test_a_step_that_would_be_traced_for_every_call_runs_uncompiled():
    gain = torch.ones(())
    fast = ps.jit(lambda x: x * gain, backend="eager")
    with pytest.warns(ps.PurestepWarning, match="traced again for almost every call, as gain"):
        for number in range(40):
            gain = torch.tensor(float(number))
            assert_trees_equal(fast(X), X * number)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:ps.jit cannot compile")
@pytest.mark.parametrize("stop", [4, 9, 13])
def test_a_resumed_run_turns_to_uncompiled_at_the_same_step(tmp_path, stop):
    """With dropout, an uncompiled step draws other numbers."""
    init, step = step_for(by_its_text, nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)))
    data = [texts(14)[n] for n in (0, 1, 2, 3, 0, 1, 4, 5, 6, 7, 8, 0, 9, 1, 10, 2)]

    def fit(**options):
        fast = ps.jit(step, donate=True, backend="eager")
        return ps.fit(fast, init(), data, epochs=1, loggers=[], **options)[0]

    fit(steps=stop, run_dir=tmp_path)
    assert_trees_equal(fit(run_dir=tmp_path), fit())
