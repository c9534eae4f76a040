"""Meters for a loss function to return: exact over batches, micro-batches and ranks.

Each function takes one batch and gives an immutable `Meter`. None of them reads a value on the
host, so they compile with the step.
"""

from purestep._values.meters import Meter
from purestep.metrics._binary import normalized_entropy, roc_auc
from purestep.metrics._classes import (
    accuracy,
    confusion_matrix,
    f1,
    perplexity,
    precision,
    precision_at_k,
    recall,
    recall_at_k,
)
from purestep.metrics._means import total, weighted_mean
from purestep.metrics._torchmetrics import from_torchmetrics

__all__ = [
    "Meter",
    "accuracy",
    "confusion_matrix",
    "f1",
    "from_torchmetrics",
    "normalized_entropy",
    "perplexity",
    "precision",
    "precision_at_k",
    "recall",
    "recall_at_k",
    "roc_auc",
    "total",
    "weighted_mean",
]
