"""What a rank asks of CUDA and NCCL, with mocks in their place."""

import atexit
import datetime
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import kit
import purestep as ps
from purestep import _hosts as group
from purestep._checkpoint.run_directory import RunDirectory
from purestep._hosts import ALONE
from purestep._loop import saving
from purestep._loop.progress import Progress

MINUTE = datetime.timedelta(minutes=1)


@pytest.fixture
def cuda(monkeypatch):
    """Rank 1 of 2 under torchrun. The process group is a real one, of gloo and of one rank."""
    calls, start = mock.Mock(), dist.init_process_group
    calls.init_process_group.side_effect = lambda *_, timeout, **__: start(
        "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
    )
    for name, value in {"LOCAL_RANK": "1", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(group, "_patience", group._patience)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 1, 2)]))
    monkeypatch.setattr(dist, "init_process_group", calls.init_process_group)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(dist, "new_group", calls.new_group)
    monkeypatch.setattr(atexit, "register", calls.at_exit)
    yield calls
    if dist.is_initialized():
        dist.destroy_process_group()


def hosts_timeout(cuda):
    group._host_group(dist.group.WORLD)
    return cuda.new_group.call_args.kwargs["timeout"]


def test_a_rank_takes_its_gpu_before_joining_and_its_host_gives_up_well_before_nccl(cuda):
    ps.parallel.data_parallel(timeout=120)
    first, second, _ = cuda.mock_calls
    assert first == mock.call.set_device(torch.device("cuda", 1))
    assert second.args == ("cpu:gloo,cuda:nccl",)
    assert hosts_timeout(cuda) == 2 * MINUTE <= second.kwargs["timeout"] - 5 * MINUTE


def test_a_scripts_own_group_keeps_its_device_and_bounds_the_hosts_timeout(cuda):
    cuda.init_process_group(timeout=10 * MINUTE)
    ps.parallel.data_parallel(timeout=600)
    assert hosts_timeout(cuda) == 8 * MINUTE and not cuda.set_device.called


def test_a_rank_without_a_gpu_of_its_own_still_joins(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    ps.parallel.data_parallel()
    assert cuda.init_process_group.called and not cuda.set_device.called


def test_without_torchrun_a_rank_keeps_the_gpu_that_its_script_chose(cuda, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    cuda.init_process_group(timeout=10 * MINUTE)
    assert ps.parallel.data_parallel().device == torch.device("cuda", 1)


@pytest.mark.parametrize("has_raised", [False, True])
def test_a_rank_leaves_without_a_collective(cuda, monkeypatch, has_raised):
    ps.parallel.data_parallel()
    leave, *arguments = cuda.at_exit.call_args.args
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 1)
        patch.setattr(torch.cuda, "current_stream", cuda.current_stream)
        patch.setattr(dist, "destroy_process_group", cuda.destroy)
        patch.setattr(sys, "last_value", ValueError(), raising=False)
        if not has_raised:
            patch.delattr(sys, "last_value")
        leave(*arguments)
    assert not dist.is_initialized() and not cuda.destroy.called
    assert cuda.current_stream.called is not has_raised  # it lets its last exchanges end


def test_a_gpu_that_waits_in_an_exchange_is_not_read(tmp_path, monkeypatch):
    stuck = types.SimpleNamespace(query=lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stuck)
    monkeypatch.setattr(saving, "_DEVICE_PATIENCE", 0.05)
    state = ps.init_state(kit.mlp(), ps.optim.adam()).replace(step=7)
    progress, error = Progress(state, tmp_path, 1, 10), RuntimeError()
    progress.device = torch.device("cuda", 0)
    directory = RunDirectory(tmp_path, 1, ALONE)
    saving.Checkpointer(progress, directory, None, None, {}).save_emergency(error)
    (note,) = error.__notes__
    assert "step 7, restarts from the start" in note and "state is lost" in note
    assert not list(tmp_path.iterdir())
