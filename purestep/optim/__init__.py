"""Optimizers as pairs of pure functions, ``init`` and ``update``, that compose.

Any numeric hyperparameter takes a number or a schedule from `purestep.optim.schedules`.
"""

from purestep._values.rows import Rows
from purestep.optim import schedules
from purestep.optim._from_torch import from_torch
from purestep.optim._hyperparams import hyperparams, with_hyperparams
from purestep.optim._muon import hidden_matrices, muon, orthogonalize
from purestep.optim._optimizers import (
    adagrad,
    adam,
    adamw,
    norms_and_biases,
    rmsprop,
    sgd,
    sparse_adam,
)
from purestep.optim._scaling import clip_by_global_norm, global_norm, scale
from purestep.optim._soap import scale_by_soap, soap
from purestep.optim._stateful_schedules import report
from purestep.optim._transform import Transform, apply_updates, chain, partition

__all__ = [
    "Rows",
    "Transform",
    "adagrad",
    "adam",
    "adamw",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "from_torch",
    "global_norm",
    "hidden_matrices",
    "hyperparams",
    "muon",
    "norms_and_biases",
    "orthogonalize",
    "partition",
    "report",
    "rmsprop",
    "scale",
    "scale_by_soap",
    "schedules",
    "sgd",
    "soap",
    "sparse_adam",
    "with_hyperparams",
]
