"""A loss with every kind of meter, and what scikit-learn and torchmetrics say they should be."""

import torch
import torch.nn.functional as F
import torchmetrics
from torchmetrics import classification

import purestep as ps

AVERAGES = ("macro", "micro", None)


class Span(torchmetrics.Metric):
    """Its states are extremes that exclude 0, and a sum that does not begin at 0."""

    def __init__(self):
        super().__init__()
        self.add_state("least", torch.tensor(torch.inf), "min")
        self.add_state("most", torch.tensor(-torch.inf), "max")
        self.add_state("seen", torch.tensor(7), "sum")

    def update(self, probabilities, target):
        self.least = torch.minimum(self.least, probabilities.min())
        self.most = torch.maximum(self.most, probabilities.max().log())
        self.seen += target.shape[0]

    def compute(self):
        return {"least": self.least, "most": self.most, "seen": self.seen}


def foreign():
    return {
        "auroc": classification.MulticlassAUROC(3),
        "kappa": classification.MulticlassCohenKappa(3),
        "specificity": classification.MulticlassSpecificity(3, average=None),
        "span": Span(),
    }


CONVERTED = {name: ps.metrics.from_torchmetrics(metric) for name, metric in foreign().items()}


def meters(scores, target):
    found = {
        f"{score.__name__}-{average}": score(scores, target, average)
        for score in (ps.metrics.precision, ps.metrics.recall, ps.metrics.f1)
        for average in AVERAGES
    }
    found["confusion"] = ps.metrics.confusion_matrix(scores, target)
    found["perplexity"] = ps.metrics.perplexity(scores, target)
    return found | {name: meter(scores.softmax(-1), target) for name, meter in CONVERTED.items()}


def loss_fn(model, batch):
    scores = model(batch[0])
    return F.cross_entropy(scores, batch[1]), meters(scores, batch[1])


def expected(scores, target):
    """As ``ps.evaluate`` names them."""
    from sklearn import metrics

    scores = scores.detach()
    chosen = scores.argmax(-1)
    found = {"confusion": metrics.confusion_matrix(target, chosen, labels=range(3))}
    for average in AVERAGES:
        options = {"average": average, "zero_division": 0, "labels": None if average else range(3)}
        values = metrics.precision_recall_fscore_support(target, chosen, **options)
        for name, value in zip(("precision", "recall", "f1"), values, strict=False):
            found[f"{name}-{average}"] = value
    found["perplexity"] = F.cross_entropy(scores, target).exp()
    found |= {name: metric(scores.softmax(-1), target) for name, metric in foreign().items()}
    span = found.pop("span")
    return found | {f"span/{key}": value for key, value in span.items()}


def assert_reports(actual, wanted, name_of=lambda name: name):
    """``actual`` has whole tensors, as ``ps.evaluate``, or their elements, as the history."""
    for name, value in wanted.items():
        value, name = torch.as_tensor(value).double(), name_of(name)
        found = actual.get(name, [v for n, v in actual.items() if n.startswith(f"{name}[")])
        found = torch.as_tensor(found, dtype=torch.float64).reshape(value.shape)
        torch.testing.assert_close(found, value, rtol=1e-6, atol=1e-6, msg=name)
