"""JAX-style training for ordinary PyTorch models."""

from purestep import (
    augment,
    curvature,
    data,
    debug,
    hooks,
    loggers,
    metrics,
    optim,
    parallel,
    stages,
    testing,
)
from purestep._checkpoint import migration as _migration
from purestep._checkpoint.checkpoint import save
from purestep._checkpoint.loading import load
from purestep._checkpoint.storage import CheckpointError
from purestep._jit.jit import jit
from purestep._loop.evaluate import evaluate
from purestep._loop.fit import fit
from purestep._loop.predict import predict
from purestep._module.export import to_module
from purestep._module.generators import randomness
from purestep._step.ema import EMA
from purestep._step.evaluation import make_apply, make_eval
from purestep._step.gradient import value_and_grad
from purestep._step.makers import GradientMaker
from purestep._step.per_example import per_example
from purestep._step.phases import Phase
from purestep._step.precision import Precision
from purestep._step.step import init_state, make_step
from purestep._tracing.context import TraceError
from purestep._transforms.population import stack, unstack, vmap
from purestep._transforms.scan import scan
from purestep._values.checks import PurestepWarning
from purestep._values.context import Context, Window
from purestep._values.meters import Mean
from purestep._values.selection import all_finite, select
from purestep._values.state import TrainState

_migration.restore_old_names()

__all__ = [
    "EMA",
    "CheckpointError",
    "Context",
    "GradientMaker",
    "Mean",
    "Phase",
    "Precision",
    "PurestepWarning",
    "TraceError",
    "TrainState",
    "Window",
    "all_finite",
    "augment",
    "curvature",
    "data",
    "debug",
    "evaluate",
    "fit",
    "hooks",
    "init_state",
    "jit",
    "load",
    "loggers",
    "make_apply",
    "make_eval",
    "make_step",
    "metrics",
    "optim",
    "parallel",
    "per_example",
    "predict",
    "randomness",
    "save",
    "scan",
    "select",
    "stack",
    "stages",
    "testing",
    "to_module",
    "unstack",
    "value_and_grad",
    "vmap",
]
