"""The same step on several processes, under ``torchrun``. The same script still runs alone."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from purestep.parallel._arranging import data_parallel, mesh
from purestep.parallel._data_parallel import DataParallel as DataParallel
from purestep.parallel._pretrained import export

if TYPE_CHECKING:
    from purestep._estimate import estimate

__all__ = ["data_parallel", "estimate", "export", "mesh"]


def __getattr__(name: str) -> Any:
    # It traces a step, and so imports much that imports this package.
    if name == "estimate":
        return importlib.import_module("purestep._estimate").estimate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
