"""How a run's end is reported, to a mock of the client."""

import contextlib
import importlib.machinery
import signal
import sys
from unittest import mock

import pytest

import kit
import purestep as ps


class FailsLast(ps.hooks.Hook):
    def on_end(self, run):
        raise OSError


@pytest.mark.parametrize(
    ("hook", "exit_code"),
    [
        (lambda run: None, 0),
        (lambda run: True, 0),
        (lambda run: sys.exit(0), 0),
        (lambda run: 1 / 0, 1),
        (lambda run: sys.exit(2), 1),
        (lambda run: signal.raise_signal(signal.SIGTERM), 1),
        (FailsLast(), 1),
    ],
    ids=["finished", "stopped", "exit 0", "error", "exit 2", "signal", "error at the end"],
)
def test_only_a_run_that_crashed_is_marked_as_failed(tmp_path, monkeypatch, hook, exit_code):
    client = mock.Mock(__spec__=importlib.machinery.ModuleSpec("wandb", None))
    client.init.return_value.id = "one"
    monkeypatch.setitem(sys.modules, "wandb", client)
    init, step = kit.momentum_step()
    with contextlib.suppress(ZeroDivisionError, OSError, SystemExit):
        loggers = [ps.loggers.WandB()]
        ps.fit(step, init(), kit.batches(3), run_dir=tmp_path, hooks=[hook], loggers=loggers)
    client.init.return_value.finish.assert_called_once_with(exit_code=exit_code)
