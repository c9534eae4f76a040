"""Hooks for `fit`. They observe a run, and may ask it to stop. Their state survives resume."""

# _hook has the contract, and all that a hook sees. The other files have the built-in hooks.

from purestep.hooks._hook import Call, Every, Hook, LastBatch, Run
from purestep.hooks._monitors import EarlyStopping, KeepBest, StopAtLocalOptimum
from purestep.hooks._profile import Profile
from purestep.hooks._weights import RecomputeBatchNorm, Sample

__all__ = [
    "Call",
    "EarlyStopping",
    "Every",
    "Hook",
    "KeepBest",
    "LastBatch",
    "Profile",
    "RecomputeBatchNorm",
    "Run",
    "Sample",
    "StopAtLocalOptimum",
]
