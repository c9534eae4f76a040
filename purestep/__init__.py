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
    testing,
)
from purestep._jit.jit import jit
from purestep._loop.checkpoint import load, save
from purestep._loop.evaluate import evaluate
from purestep._loop.fit import fit
from purestep._loop.storage import CheckpointError
from purestep._math.ema import EMA
from purestep._math.precision import Precision
from purestep._math.window import Window
from purestep._step.evaluation import make_eval
from purestep._step.gradient import value_and_grad
from purestep._step.layout import to_module
from purestep._step.makers import GradientMaker
from purestep._step.phases import Phase
from purestep._step.step import init_state, make_step
from purestep._transforms.population import stack, unstack, vmap
from purestep._transforms.scan import scan
from purestep._values.checks import PurestepWarning
from purestep._values.context import Context
from purestep._values.meters import Mean
from purestep._values.randomness import randomness
from purestep._values.selection import all_finite, select
from purestep._values.state import TrainState
from purestep._values.tracing import TraceError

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
    "make_eval",
    "make_step",
    "metrics",
    "optim",
    "parallel",
    "randomness",
    "save",
    "scan",
    "select",
    "stack",
    "testing",
    "to_module",
    "unstack",
    "value_and_grad",
    "vmap",
]
