import logging
import os
import signal

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# A shell ignores Ctrl-C for a command in the background, and the tests of signals would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Under nohup, the processes that tests start would ignore a hangup. They inherit no handler.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)
# The models are tiny, and two test processes share the machine.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# pytest listens to loggers that do not propagate, and torch would then describe each graph to it.
logging.getLogger("torch.__trace").handlers.clear()
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "jitted"])
def wrap(request):
    """Runs a test on a plain step, and on a traced one with a cheap backend."""
    from kit import traced

    return traced if request.param == "jitted" else lambda step: step


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Calling it makes every tensor count as a GPU's, and gives the list of grouped operators."""
    from purestep import _torch
    from purestep._values import bundles, selection

    def switch():
        used, each, fused = [], _torch.each, _torch.adam_in_place
        monkeypatch.setattr(bundles, "has_foreach_kernels", torch.is_tensor)
        monkeypatch.setattr(_torch, "each", lambda name: used.append(name) or each(name))
        monkeypatch.setattr(_torch, "adam_in_place", lambda *a: used.append("adam") or fused(*a))
        monkeypatch.setattr(selection, "is_free_to_read", lambda tensor: False)
        return used

    return switch


@pytest.fixture
def replays(monkeypatch):
    """Grows by one for each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(replay(g)))
    return seen
