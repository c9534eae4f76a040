"""The same step on several processes, under ``torchrun``. The same script still runs alone."""

# In the order in which to read them:
#   _arranging, _data_parallel: The values for parallel=, and joining the process group.
#   _strategy: All that a step asks of them. Its base class is one process.
#   _on_mesh: The answers for several. DDP is the mesh that has only replicas.
#   _collectives: All-reduce and all-gather, as pure functions.
#   _shards: FSDP's shard specs, and the reduce-scatter. _module/gathering.py has the all-gather.
#   _tensor_plan, _tensor, _sliced_axis: Tensor parallelism, and the check of its plan.
#   _agreement, _batch_norm: What ranks must have in common, and sync_batch_norm.
#   _first_weights, _pretrained, _peft: Weights for a model on meta, and Hugging Face's files.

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
