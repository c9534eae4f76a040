"""The same step on several processes, under ``torchrun``. The same script still runs alone."""

from __future__ import annotations

import atexit
import datetime
import importlib
import os

import torch
import torch.distributed as dist

from purestep._values import checks
from purestep.parallel._data_parallel import DataParallel
from purestep.parallel._hosts import wait_at_most

__all__ = ["data_parallel"]
_TIME_TO_SAVE = datetime.timedelta(minutes=5)


def data_parallel(
    shard_optimizer: bool = False,
    *,
    exchange: torch.dtype | None = None,
    sync_batch_norm: bool = False,
    timeout: float = 600.0,
) -> DataParallel:
    """A value for ``make_step(parallel=...)``, with a ``rank``, ``size`` and ``device``.

    Each rank steps on its own examples, and all apply the update of the joined batch. Under
    ``torchrun`` it joins the process group, unless your script has: gloo, and NCCL for GPUs.
    When it joins, it also makes the rank's GPU the current device.

    Args:
        shard_optimizer: Each rank keeps and updates 1/N of the optimizer's moments.
        exchange: ``torch.bfloat16`` or ``torch.float16``, to send gradients in half the bytes.
        sync_batch_norm: BatchNorm layers normalise with all ranks' examples.
        timeout: Seconds that a rank waits for another before it raises. It must cover compiling.

    >>> parallel = ps.parallel.data_parallel()
    >>> parallel.rank, parallel.size
    (0, 1)
    """
    if exchange not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"exchange must be torch.bfloat16 or torch.float16, but is {exchange!r}.")
    patience = datetime.timedelta(seconds=checks.finite_number("timeout", timeout, 1.0))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    rank, size = 0, 1
    if dist.is_available() and (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        if not dist.is_initialized():
            _join(device, patience)
        wait_at_most(patience)
        rank, size = dist.get_rank(), dist.get_world_size()
    return DataParallel(rank, size, device, shard_optimizer, exchange, sync_batch_norm)


def _join(device: torch.device, patience: datetime.timedelta) -> None:
    # Imported later, as by the compiler, its default arguments would keep the group alive.
    importlib.import_module("torch.distributed.nn.functional")
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    # torchrun keeps its store across restarts, and the dead ranks' addresses in it.
    store = dist.PrefixStore(f"purestep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend, timeout = "gloo", patience
    if device.type == "cuda":
        # NCCL's timeout ends the process, so it comes well after the hosts have raised.
        backend, timeout = "cpu:gloo,cuda:nccl", 1.25 * patience + _TIME_TO_SAVE
        if device.index < torch.cuda.device_count():  # further ranks may mean to use the CPU
            torch.cuda.set_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    # A thread of gloo's that outlives the interpreter aborts the process.
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
