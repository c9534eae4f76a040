"""Meters by class and from torchmetrics give the value of all examples, however they are split."""

import csv
import io

import pytest
import torch
import torch.nn.functional as F
from outputs_kit import CONVERTED, assert_reports, expected, loss_fn

import kit
import purestep as ps
from purestep._checkpoint import segments
from purestep._values.meters import results

DATA = [kit.batch(size, seed) for seed, size in enumerate([8, 8, 8, 8, 3])]


def still(model, **options):
    """A step that leaves the weights alone, so that one pass of the model is the oracle."""
    return ps.make_step(model, loss_fn, ps.optim.sgd(0.0), **options)


def of(model, batches):
    inputs, target = kit.joined(batches)
    return expected(model(inputs), target)


@pytest.mark.parametrize(("wrap", "data"), [(lambda step: step, DATA), (kit.traced, DATA[:2])])
def test_evaluation_equals_scikit_learn_and_torchmetrics(wrap, data):
    model = kit.mlp()
    init, step = still(model)
    found = ps.evaluate(wrap(step.evaluate), init(), data)
    assert_reports(found, of(model, data))
    assert found["confusion"].shape == (3, 3) and type(found["f1-macro"]) is float


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_history_leaves_out_a_skipped_step(accumulate):
    model, data = kit.mlp(), [*DATA[:2], kit.poisoned(DATA[2]), *DATA[3:]]
    init, step = still(model, accumulate=accumulate)
    with pytest.warns(ps.PurestepWarning, match="not finite"):
        _, (entry,) = ps.fit(step, init(), data, epochs=1, val_data=DATA, loggers=[])
    assert_reports(entry, of(model, DATA[:2] + DATA[3:]))
    assert_reports(entry, of(model, DATA), "val/{}".format)
    assert set(map(type, entry.values())) == {float}


def test_each_member_leaves_out_its_own_skipped_step():
    model = kit.mlp()
    init, step = still(model)
    other = [kit.batch(8, seed) for seed in (5, 6, 7)]
    pairs = zip(DATA, [other[0], kit.poisoned(other[1]), other[2]], strict=False)
    data = [tuple(map(torch.stack, zip(*pair, strict=True))) for pair in pairs]
    mapped = ps.vmap(step, shared_batch=False)
    with pytest.warns(ps.PurestepWarning, match="not finite"):
        _, (entry,) = ps.fit(mapped, ps.stack([init(), init()]), data, epochs=1, loggers=[])
    each = of(model, DATA[:3]), of(model, other[::2])
    assert_reports(entry, each[0], "{}/0".format)
    assert_reports(entry, each[1], "{}/1".format)
    assert_reports(entry, {name: (each[0][name] + each[1][name]) / 2 for name in each[0]})


def test_scan_gives_each_steps_value():
    model = kit.mlp()
    init, step = still(model)
    stacked = tuple(map(torch.stack, zip(kit.poisoned(DATA[0]), DATA[1], strict=True)))
    _, metrics = ps.scan(step)(init(), stacked)
    wanted, found = of(model, DATA[1:2]), {}
    for name in {name.partition("/")[0] for name in wanted}:
        found |= results(name, metrics[name])
    assert_reports({name: value[1] for name, value in found.items()}, wanted)
    assert not found.pop("confusion")[0].any()
    assert all(value[0].isnan().all() for value in found.values())


def test_a_run_resumes_within_an_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "FEWEST_EXAMPLES", 4)  # so kept examples get files of their own
    init, step = kit.momentum_step(loss_fn)
    _, unbroken = ps.fit(step, init(), DATA, epochs=1, loggers=[])
    ps.fit(step, init(), DATA, steps=2, run_dir=tmp_path, loggers=[])
    _, resumed = ps.fit(step, init(), DATA, epochs=1, run_dir=tmp_path, loggers=[])
    assert kit.untimed(resumed) == kit.untimed(unbroken)


def test_the_loggers_get_elements_and_a_picture(tmp_path):
    def sizes(model, batch):
        scores = model(batch[0])
        loss, meters = loss_fn(model, batch)
        wide = {
            f"of{n}": ps.metrics.confusion_matrix(F.pad(scores, (0, n - 3)), batch[1])
            for n in (4, 33)
        }
        return loss, meters | wide

    init, step = kit.momentum_step(sizes)
    console = ps.loggers.Console(stream=(printed := io.StringIO()))
    loggers = [console, ps.loggers.CSV(), ps.loggers.TensorBoard()]
    _, (entry,) = ps.fit(
        step, init(), DATA, epochs=1, val_data=DATA, run_dir=tmp_path, loggers=loggers
    )
    with (tmp_path / "metrics.csv").open() as file:
        (cell,) = filter(None, (row["val/of4[1][2]"] for row in csv.DictReader(file)))
    assert float(cell) == entry["val/of4[1][2]"]
    events = kit.events(tmp_path)
    assert events.Scalars("val/f1-None[1]")[0].value == pytest.approx(entry["val/f1-None[1]"])
    assert {"val/of33", "epoch/confusion"} <= set(events.Tags()["images"])
    assert "val/f1-None[2]" in printed.getvalue() and "of4" not in printed.getvalue()
    assert not any("of33" in name for name in entry)


def test_absent_classes_and_ignored_targets_count_as_in_scikit_learn():
    scores = torch.tensor([[[3.0, 1, 0], [1, 2, 0]], [[2, 1, 0], [0, 0, 9]]])
    target = torch.tensor([[0, 0], [0, -100]])
    wanted = expected(scores.flatten(0, 1)[:3], target.flatten()[:3])
    found = {
        "recall-macro": ps.metrics.recall(scores, target),
        "f1-None": ps.metrics.f1(scores, target, None),
        "confusion": ps.metrics.confusion_matrix(scores, target),
        "perplexity": ps.metrics.perplexity(scores, target),
    }
    assert_reports({n: m.compute() for n, m in found.items()}, {n: wanted[n] for n in found})


@pytest.mark.parametrize(
    "meter", [ps.metrics.f1, ps.metrics.confusion_matrix, ps.metrics.perplexity]
)
def test_a_target_that_is_no_class_raises_or_gives_nan(meter):
    scores, target = torch.randn(2, 3), torch.tensor([0, 3])
    with pytest.raises(ValueError, match="from 0 to 2, or -100 to be ignored, not 3"):
        meter(scores, target)
    assert kit.traced(meter)(scores, target).compute().isnan().all()
    with pytest.raises(ValueError, match="one class for each row"):
        meter(scores, scores.softmax(-1))


def test_an_unknown_average_is_refused():
    with pytest.raises(ValueError, match="average must be"):
        ps.metrics.f1(torch.randn(2, 3), torch.tensor([0, 1]), "binary")


@pytest.mark.slow
def test_they_compile_with_inductor():
    def some(scores, target):
        kappa = CONVERTED["kappa"](scores, target)
        return {"f1-macro": ps.metrics.f1(scores, target), "kappa": kappa}

    scores, target = torch.randn(8, 3), DATA[0][1]
    found, wanted = ps.jit(some, strict=True)(scores, target), expected(scores, target)
    assert_reports({n: m.compute() for n, m in found.items()}, {n: wanted[n] for n in found})
