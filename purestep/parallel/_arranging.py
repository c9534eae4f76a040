"""Joining the other processes, and arranging them in a mesh."""

from __future__ import annotations

import atexit
import datetime
import importlib
import math
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from purestep import _torch
from purestep._hosts import finishes, wait_at_most
from purestep._values import checks
from purestep._values.placement import Grid
from purestep.parallel import _tensor_plan
from purestep.parallel._data_parallel import DataParallel, Mesh

_TIME_TO_SAVE = datetime.timedelta(minutes=5)
_TIME_TO_FINISH = 60.0
_AXES = ("replicas", "shards", "tensor")
# Equal meshes share their groups, and so their states. Weak, as in _hosts.py.
_groups: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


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
        shard_optimizer: Each rank keeps and updates 1/N of the optimizer's moments: ZeRO-1.
        exchange: ``torch.bfloat16`` or ``torch.float16``, to send gradients in half the bytes.
        sync_batch_norm: BatchNorm layers normalise with all ranks' examples.
        timeout: Seconds that a rank waits for another before it raises. It must cover compiling.
            That of the process's first call holds.

    >>> parallel = ps.parallel.data_parallel()
    >>> parallel.rank, parallel.size
    (0, 1)
    """
    _require_half(exchange=exchange)
    return DataParallel(*_joined(timeout), shard_optimizer, exchange, sync_batch_norm)


def mesh(
    replicas: int = 1,
    shards: int = -1,
    tensor: int = 1,
    plan: Mapping[str, str] | None = None,
    *,
    gather: torch.dtype | None = None,
    exchange: torch.dtype | None = None,
    sync_batch_norm: bool = False,
    timeout: float = 600.0,
) -> Mesh:
    """A value for ``make_step(parallel=...)`` that shards the model: FSDP, and TP.

    The sizes multiply to the number of processes, and one may be -1 for what is left. It joins the
    process group as `data_parallel` does, and takes that function's last three options. Beside
    ``rank``, ``size`` and ``device``, the result has ``data_rank`` and ``data_size``, by which to
    split the data. With it, ``init`` gives weights to a model that is on the meta device.

    Args:
        replicas: Copies of the whole state, each with other examples.
        shards: Ranks with other examples that hold a shard each of the parameters, the gradients,
            the moments and the EMA, as in ZeRO-3. They all-gather a layer when they need it.
        tensor: Ranks with the same examples that each compute a slice of some layers.
        plan: For ``tensor``, a style for each glob of modules' names, such as ``"colwise"`` and
            ``"rowwise"``. By default it is a Hugging Face model's own ``tp_plan``.
        gather: ``torch.bfloat16`` or ``torch.float16``, to gather float32 weights in half the
            bytes. The forward pass then sees them rounded.

    >>> parallel = ps.parallel.mesh()
    >>> parallel.data_rank, parallel.data_size
    (0, 1)
    """
    _require_half(gather=gather, exchange=exchange)
    rules = None if plan is None else _tensor_plan.checked(plan)
    asked = (replicas, shards, tensor)
    if sync_batch_norm and tensor != 1:
        raise ValueError("sync_batch_norm does not combine with tensor=. Use shards= or replicas=.")
    rank, size, device = _joined(timeout)
    sizes = _sizes(asked, size)
    groups: tuple[str | None, ...] = (None,) * 4
    if size > 1:
        groups = _groups_for(sizes, device)
    grid = Grid.of(sizes, rank, groups)
    return Mesh(rank, size, device, False, exchange, sync_batch_norm, grid, rules, gather)


def imagined_mesh(
    replicas: int, shards: int, tensor: int, plan: Any, gather: Any, exchange: Any
) -> Mesh:
    """Rank 0 of a mesh whose processes do not exist. Its step can only be traced."""
    _require_half(gather=gather, exchange=exchange)
    sizes = tuple(map(checks.whole_number, _AXES, (replicas, shards, tensor)))
    grid = Grid.of(sizes, 0, (*_AXES, "world"))
    cpu = torch.device("cpu")
    rules = None if plan is None else _tensor_plan.checked(plan)
    return Mesh(0, math.prod(sizes), cpu, False, exchange, False, grid, rules, gather, True)


def _require_half(**dtypes: object) -> None:
    for name, dtype in dtypes.items():
        if dtype not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"{name} must be torch.bfloat16 or torch.float16, but is {dtype!r}.")


def _sizes(asked: tuple[int, ...], processes: int) -> tuple[int, ...]:
    """The sizes of a mesh, with any -1 worked out."""
    named = dict(zip(_AXES, asked, strict=True))
    known = math.prod(checks.whole_number(name, n) for name, n in named.items() if n != -1)
    if asked.count(-1) > 1:
        raise ValueError(
            "Only one size of a mesh may be -1, and shards is by default. Give shards=."
        )
    sizes = tuple(processes // known if size == -1 else size for size in asked)
    if math.prod(sizes) != processes:
        given = ", ".join(f"{name}={size}" for name, size in named.items())
        need = f"a multiple of {known}" if -1 in asked else known
        raise ValueError(
            f"A mesh with {given} needs {need} processes, but this run has {processes}. Change the "
            f"sizes, or start it with torchrun --nproc-per-node={known}."
        )
    return sizes


def _groups_for(sizes: tuple[int, ...], device: torch.device) -> tuple[str | None, ...]:
    """The names of this rank's process groups, for each axis and then for the world."""
    known = _groups.setdefault(dist.group.WORLD, {})
    if sizes not in known:
        kind = device.type if "nccl" in dist.get_backend_config() else "cpu"
        axes = init_device_mesh(kind, sizes, mesh_dim_names=_AXES)
        groups = list(map(axes.get_group, _AXES))
        patience = _torch.collective_timeout(torch.device(kind))
        for group in groups:
            group.set_timeout(patience)
        known[sizes] = (*(group.group_name for group in groups), None)
    return known[sizes]


def _joined(timeout: float) -> tuple[int, int, torch.device]:
    """This process's rank, the number of processes, and its device."""
    patience = datetime.timedelta(seconds=checks.finite_number("timeout", timeout, 1.0))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # Another launcher than torchrun leaves the choice to the script's set_device.
        current = 0
        if torch.cuda.is_initialized():
            current = torch.cuda.current_device()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", current)))
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not (dist.is_available() and (dist.is_initialized() or is_launched)):
        return 0, 1, device
    if not dist.is_initialized():
        _join(device, patience)
    wait_at_most(patience)
    return dist.get_rank(), dist.get_world_size(), device


def _join(device: torch.device, patience: datetime.timedelta) -> None:
    # Imported later, as by the compiler, its default arguments would keep the group alive.
    importlib.import_module("torch.distributed.nn.functional")
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    # torchrun keeps its store across restarts, and the dead ranks' addresses in it.
    store = dist.PrefixStore(f"purestep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "gloo"
    timeout = patience
    if device.type == "cuda":
        # NCCL's timeout ends the process, so it comes well after the hosts have raised.
        backend = "cpu:gloo,cuda:nccl"
        timeout = 1.25 * patience + _TIME_TO_SAVE
        if device.index < torch.cuda.device_count():  # further ranks may mean to use the CPU
            torch.cuda.set_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave, device)


def _leave(device: torch.device) -> None:
    """Ends the groups, as a thread of gloo's that outlives the interpreter aborts the process."""
    if not dist.is_initialized():
        return
    if device.type != "cuda":
        dist.destroy_process_group()
        return
    # To destroy NCCL's groups is a collective, in which a rank that has failed would wait for ever.
    has_raised = hasattr(sys, "last_value")
    if torch.cuda.is_initialized() and not has_raised:  # others may need its last collectives
        finishes(torch.device("cuda", torch.cuda.current_device()), _TIME_TO_FINISH)
    _torch.abort_process_groups()
