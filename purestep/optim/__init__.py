"""Optimizers as pairs of pure functions, ``init`` and ``update``, that compose.

Any numeric hyperparameter takes a number or a schedule from `purestep.optim.schedules`.
"""

# In the order in which to read them:
#   _transform, _masks: The contract, and chain, partition, masked and unfreeze.
#   _hyperparams, schedules, _stateful_schedules: A transform's numbers, in its state.
#   _per_parameter: From a formula for one parameter to a transform. _lion is the shortest example.
#   _optimizers, _parts, _scaling, _schedule_free: Those that are written so.
#   _custom: The same for rules that need full tensors: _adafactor, _muon and _soap.
#   _counts, _small_moments, _stacks: Counts of updates, 8 and 16 bits, and batched products.
#   _interop: torch.optim's optimizers, as transforms and as sources of a state.

from purestep._values.rows import Rows
from purestep.optim import schedules
from purestep.optim._adafactor import adafactor
from purestep.optim._custom import custom
from purestep.optim._hyperparams import hyperparams, with_hyperparams
from purestep.optim._interop.from_torch import from_torch
from purestep.optim._interop.states import export_state, import_state
from purestep.optim._lion import lion
from purestep.optim._masks import masked, unfreeze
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
from purestep.optim._parts import add_decayed_weights, momentum, scale_by_adam, scale_by_trust_ratio
from purestep.optim._scaling import clip_by_global_norm, global_norm, scale, scale_by_learning_rate
from purestep.optim._schedule_free import schedule_free_adamw
from purestep.optim._soap import scale_by_soap, soap
from purestep.optim._stateful_schedules import report
from purestep.optim._transform import Transform, apply_updates, chain, partition

__all__ = [
    "Rows",
    "Transform",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "custom",
    "export_state",
    "from_torch",
    "global_norm",
    "hidden_matrices",
    "hyperparams",
    "import_state",
    "lion",
    "masked",
    "momentum",
    "muon",
    "norms_and_biases",
    "orthogonalize",
    "partition",
    "report",
    "rmsprop",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_soap",
    "scale_by_trust_ratio",
    "schedule_free_adamw",
    "schedules",
    "sgd",
    "soap",
    "sparse_adam",
    "unfreeze",
    "with_hyperparams",
]
