"""What from_torchmetrics takes, what it refuses, and that it leaves the metric alone."""

import pickle

import pytest
import torch
import torchmetrics as tm
from torchmetrics import classification

import kit
import purestep as ps
from purestep.metrics import _torchmetrics, from_torchmetrics


def binary(size):
    return torch.randn(size) * 3, torch.randint(2, (size,))


def pairs(size):
    return torch.rand(size), torch.rand(size)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (classification.BinaryAUROC, binary),
        (classification.BinaryF1Score, binary),
        (lambda: classification.BinaryAveragePrecision(thresholds=9), binary),
        (classification.BinaryROC, binary),
        (tm.R2Score, pairs),
        (lambda: tm.image.PeakSignalNoiseRatio(2.0), pairs),  # it has a constant state
        (tm.retrieval.RetrievalMAP, lambda n: (*binary(n), torch.arange(n) % 3)),
        (tm.text.WordErrorRate, lambda n: (["a b"] * n, ["a " + "c " * n] * n)),
    ],
)
def test_merged_meters_equal_the_metric(wrap, make, arguments):
    metric, one, other = make(), arguments(8), arguments(8)
    metric.update(*one)  # what it has seen is no part of a meter
    meter = wrap(from_torchmetrics(metric))
    found = meter(*one).merge(meter(*other)).compute()
    metric.update(*other)
    torch.testing.assert_close(found, metric.compute(), check_dtype=False, rtol=1e-5, atol=1e-6)


def test_a_batch_may_add_no_rows():
    meter = from_torchmetrics(tm.CatMetric(nan_strategy="ignore"))
    empty = meter(torch.tensor([kit.NAN]))
    assert empty.compute().isnan()
    assert empty.merge(meter(value=torch.tensor([1.0, 2.0]))).compute().tolist() == [1, 2]


def test_a_metric_that_reads_values_falls_back_with_a_warning():
    meter = ps.jit(from_torchmetrics(tm.MinMetric()), backend="eager")
    with pytest.warns(ps.PurestepWarning, match="torchmetrics.*runs eagerly"):
        assert float(meter(torch.tensor([3.0, 2.0]))) == 2


def test_arguments_are_validated_in_an_eager_call():
    with pytest.raises(RuntimeError, match="Detected the following values"):
        from_torchmetrics(classification.BinaryF1Score())(torch.rand(2), torch.tensor([0, 2]))


class Custom(tm.Metric):
    def __init__(self, reduction="sum", finish=abs, remembers=False):
        super().__init__()
        self._finish, self._remembers = finish, remembers
        self.add_state("total", torch.tensor(0.0), reduction)

    def update(self, value):
        self.total += value
        if self._remembers:
            self.latest = value

    def compute(self):
        return self._finish(self.total)


def test_what_cannot_merge_is_refused():
    with pytest.raises(ValueError, match="PearsonCorrCoef.*'mean_x' is not reduced by"):
        from_torchmetrics(tm.PearsonCorrCoef())
    with pytest.raises(ValueError, match="a wrapper of other metrics"):
        from_torchmetrics(tm.MinMaxMetric(tm.R2Score()))
    with pytest.raises(TypeError, match="convert each metric"):
        from_torchmetrics(tm.MetricCollection([tm.R2Score()]))
    with pytest.raises(ValueError, match="a mean of means"):
        from_torchmetrics(Custom("mean"))(torch.tensor(1.0))
    with pytest.raises(ValueError, match="sets latest beside its states"):
        from_torchmetrics(Custom(remembers=True))(torch.tensor(1.0))


def test_a_meter_finds_its_metric_by_class_and_settings(monkeypatch):
    def times(factor):
        return from_torchmetrics(Custom(finish=lambda total: total * factor))

    meters = [meter(torch.tensor(1.0)) for meter in (times(2), times(3))]
    assert list(map(float, meters)) == [2, 3]
    pickled = pickle.dumps(from_torchmetrics(Custom()))
    monkeypatch.setattr(_torchmetrics, "_METRICS", {})  # as in a new process
    times(3)
    assert float(meters[1]) == 3
    with pytest.raises(ValueError, match="keep its settings"):
        float(meters[0])
    assert float(pickle.loads(pickled)(torch.tensor(-4.0))) == 4
