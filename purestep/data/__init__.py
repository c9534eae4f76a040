"""Batches of tensors in memory, and wrappers for any loader. All of them resume exactly."""

# _sources has all that purestep asks of a loader. The other files have one function or a few each.
from purestep.data._batches import batches
from purestep.data._from_state import from_state
from purestep.data._wrappers import keep_on_device, map_batches, prefetch, require_keys

__all__ = ["batches", "from_state", "keep_on_device", "map_batches", "prefetch", "require_keys"]
