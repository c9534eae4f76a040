import argparse
import dataclasses
import enum
import functools
import importlib.machinery
import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import kit
import purestep as ps

INIT, STEP = kit.momentum_step()


def fit(run_dir, config, steps=2, loggers=(), **options):
    stream = io.StringIO()
    loggers = [ps.loggers.Console(stream=stream), *loggers]
    options |= {"steps": steps, "run_dir": run_dir, "config": config, "loggers": loggers}
    _, history = ps.fit(STEP, INIT(), kit.batches(2), **options)
    return [line for line in stream.getvalue().splitlines() if "config.json" in line], history


def read(path):
    return json.loads(path.read_text(encoding="utf-8"), parse_constant=pytest.fail)


@dataclasses.dataclass
class Model:
    width: int = 3
    dtype: torch.dtype = torch.bfloat16


class Constants:
    width = 3


def test_the_folder_holds_readable_json_of_what_users_pass(tmp_path):
    given_and_kept = {
        "model": (Model(), {"width": 3, "dtype": "torch.bfloat16"}),
        "args": (argparse.Namespace(data=Path("données")), {"data": "données"}),
        "numpy": ((np.float32(0.1), np.int64(3), np.True_, np.longdouble(2)), [0.1, 3, True, 2]),
        "tensors": ([torch.tensor([0.1]), torch.ones(2000)], [[0.1], "Tensor of shape [2000]"]),
        "odd": ([None, float("nan"), -np.inf], [None, "nan", "-inf"]),
        "text": (["1e3", "007", "=1+1", "日本語"], ["1e3", "007", "=1+1", "日本語"]),
        "file": (Path(os.fsdecode(b"\xff")), "\\udcff"),
        "keys": ({1: {"b", "a"}}, {"1": ["a", "b"]}),
        "named": ([torch.nn.ReLU, len, enum.IntEnum("Mode", "FAST").FAST], ["ReLU", "len", "FAST"]),
        "partial": (functools.partial(read), "functools.partial(<function read>)"),
    }
    fit(tmp_path, {name: given for name, (given, _) in given_and_kept.items()})
    assert read(tmp_path / "config.json") == {n: kept for n, (_, kept) in given_and_kept.items()}
    assert "日本語" in (tmp_path / "config.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("config", [Model(), argparse.Namespace(width=3), Constants, Constants()])
def test_a_logger_of_ones_own_gets_the_config_without_a_folder(config):
    class Mine(ps.loggers.Logger):
        def open(self, run, saved):
            self.width = run.config["width"]

        def write(self, step, values):
            pass

    fit(None, config, loggers=[mine := Mine()])
    assert mine.width == 3


def test_a_bad_config_is_refused_before_anything_is_written(tmp_path):
    loop = {}
    loop["again"] = loop
    for config, message in [
        ("settings.yaml", "config must be a dict"),
        ({"a/b": 1, "a": {"b": 2}}, "both named 'a/b'"),
        ({1: 1, "1": 2}, "both named '1'"),
        (loop, "contains itself"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fit(tmp_path, config)
    assert not list(tmp_path.iterdir())


def test_a_changed_config_is_told_once_and_the_earlier_one_is_kept(tmp_path):
    first = {"opt": {"lr": 0.1}, "gone": True, "same": (float("nan"), object())}
    second = {"same": (float("nan"), object()), "opt": {"lr": 0.2}, "new": "é"}
    assert fit(tmp_path, first, 2)[0] == fit(tmp_path, None, 3)[0] == []
    before = (tmp_path / "config.json").read_bytes()
    (told,), _ = fit(tmp_path, second, 4)
    assert 'opt/lr from 0.1 to 0.2; gone from true to unset; new from unset to "é".' in told
    assert fit(tmp_path, second, 5)[0] == []
    (told,), _ = fit(tmp_path, first, 5)
    assert "no step is left" in told and read(tmp_path / "config.json")["opt"] == {"lr": 0.2}
    kept = {path.name: path.read_bytes() for path in (tmp_path / "earlier-configs").iterdir()}
    assert kept == {"1-until-step-3.json": before}


@pytest.mark.parametrize("content", [b"{broken", b"[1]", b"\xff"])
def test_a_file_that_is_no_config_is_kept(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert len(fit(tmp_path, {"a": 1})[0]) == 1
    assert (tmp_path / "earlier-configs/1-until-step-0.json").read_bytes() == content


def test_a_failed_write_leaves_the_earlier_config_whole(tmp_path):
    fit(tmp_path, {"a": 1})
    with mock.patch("os.replace", side_effect=OSError("full")), pytest.raises(OSError):
        fit(tmp_path, {"a": 2}, 4)
    assert read(tmp_path / "config.json") == {"a": 1} and not list(tmp_path.rglob("*.partial"))


def hparams_tab(folder):
    """The rows that TensorBoard's server would send to its page."""
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    statuses = api_pb2.Status.values()
    request = api_pb2.ListSessionGroupsRequest(slice_size=10, allowed_statuses=statuses)
    rows = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    assert sorted(runs.Runs()) == sorted(row.name for row in rows.session_groups)
    return {
        row.name: (
            {name: getattr(value, value.WhichOneof("kind")) for name, value in row.hparams.items()},
            {metric.name.tag: metric.value for metric in row.metric_values},
        )
        for row in rows.session_groups
    }


def test_the_hparams_tab_has_each_runs_latest_config_and_metrics(tmp_path):
    def run(name, config, steps):
        options = {"loggers": [ps.loggers.TensorBoard()], "val_data": kit.batches(1)}
        return fit(tmp_path / name, config, steps, **options)[1][-1]["val/loss"]

    run("a", {"opt": {"lr": 0.1}}, 2)
    run("a", {"opt": {"lr": 0.2}}, 4)
    loss = run("a", None, 6)
    run("b", {"seed": 2**60 + 1, "on": True, "none": None, "betas": (0.9, 1), "名": "é"}, 2)
    rows = hparams_tab(tmp_path)
    assert rows["a"][0] == {"opt/lr": 0.2} and rows["a"][1]["val/loss"] == pytest.approx(loss)
    texts = {"seed": str(2**60 + 1), "none": "null", "betas": "[0.9, 1]", "名": "é"}
    assert rows["b"][0] == texts | {"on": True}


def test_wandb_gets_the_config_and_tags_without_globs(monkeypatch):
    client = mock.Mock(__spec__=importlib.machinery.ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", client)
    hooks = [lambda run: run.log({"decay": {"*.bias": 1}})]
    fit(None, Model(), loggers=[ps.loggers.WandB()], hooks=hooks)
    run, config = client.init.return_value, {"width": 3, "dtype": "torch.bfloat16"}
    run.config.update.assert_called_once_with(config, allow_val_change=True)
    run.log.assert_any_call({"decay/any.bias": 1, "step": 1})
