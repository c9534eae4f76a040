import csv

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from purestep.loggers._logger import Tags


def fit(run_dir, steps, **options):
    optimizer = ps.optim.partition({"*.bias": ps.optim.sgd(0.5), "*": ps.optim.sgd(0.25)})
    init, step = ps.make_step(nn.Sequential(nn.Linear(2, 1)), lambda m, x: m(x).mean(), optimizer)
    options["loggers"] = [ps.loggers.TensorBoard(every=1), ps.loggers.CSV(every=1)]
    return ps.fit(step, init(), [torch.ones(4, 2)] * 2, steps=steps, run_dir=run_dir, **options)[1]


def test_globs_leave_the_tags_but_stay_in_the_history_and_the_csv(tmp_path):
    fit(tmp_path, 1)
    assert fit(tmp_path, 2)[0]["lr/*"] == 0.25
    log = kit.events(tmp_path)
    assert not [tag for tag in log.Tags()["scalars"] if "*" in tag]
    assert [event.value for event in log.Scalars("train/lr/rest")] == [0.25, 0.25]
    assert [event.value for event in log.Scalars("epoch/lr/any.bias")] == [0.5]
    with (tmp_path / "metrics.csv").open(newline="") as file:
        assert [row["train/lr/*"] for row in csv.DictReader(file)] == ["0.25", "0.25", ""]


def test_tags_are_readable_and_distinct():
    tags = {
        "lr/*": "lr/rest_2",
        "lr/rest": "lr/rest",
        "lr/*norm*": "lr/any_norm_any",
        "lr/head.*,norm?.*": "lr/head.any+normx.any",
        "lr/layers.[0-3].*": "lr/layers.0-3.any",
        "train/lr/[!0].bias": "train/lr/not-0.bias",
        "val/f1[3]": "val/f1[3]",
        "better?": "better?",
    }
    assert Tags()(tags) == {tag: tag for tag in tags.values()}


def test_run_log_takes_nested_dicts(tmp_path):
    values = {"a": {"b": {3: torch.tensor(2.0)}, "note": "text", "none": {}}}
    fit(tmp_path, 1, hooks=[lambda run: run.log(values)])
    log = kit.events(tmp_path)
    assert log.Scalars("a/b/3")[0].value == 2 and "a/note/text_summary" in log.Tags()["tensors"]


@pytest.mark.parametrize(
    ("values", "message"),
    [({"a": {"b": None}}, "NoneType for 'a/b'"), ({"a/b": 1, "a": {"b": 2}}, "both"), (1, "takes")],
)
def test_run_log_names_what_it_cannot_take(tmp_path, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(tmp_path, 1, hooks=[lambda run: run.log(values)])
