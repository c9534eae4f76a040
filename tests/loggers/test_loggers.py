import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import precision_score, recall_score
from tensorboard.util.tensor_util import make_ndarray
from torch import nn

import kit
import purestep as ps
from purestep import loggers, optim
from purestep.hooks import Every

INIT, STEP = ps.make_step(
    nn.Linear(1, 1), lambda m, x: x.mean() + 0 * m(x[:, None]).sum(), optim.sgd()
)
DATA = [torch.full((size,), float(size)) for size in (1, 2, 3, 4, 5, 6)]


class Memory(loggers.Logger):
    def __init__(self, every):
        super().__init__(every)
        self.losses = {}

    def write(self, step, values):
        if "train/loss" in values:
            self.losses[step] = values["train/loss"]


def fit(*own, **options):
    return ps.fit(STEP, INIT(), DATA, loggers=own, **options)


def test_each_logger_has_its_own_window_of_exact_means():
    pairs, fours = Memory(2), Memory(4)
    _, history = fit(pairs, fours)
    assert pairs.losses == {2: 5 / 3, 4: 25 / 7, 6: 61 / 11}
    assert fours.losses == {4: 30 / 10, 6: 61 / 11}
    assert history[0]["loss"] == 91 / 21


def test_a_window_survives_resume(tmp_path):
    fit(Memory(4), steps=3, run_dir=tmp_path)
    fit(later := Memory(4), run_dir=tmp_path)
    assert later.losses[4] == 3


@pytest.mark.parametrize("method", ["open", "write", "on_step", "state_dict", "close"])
def test_a_logger_that_fails_does_not_lose_the_run(tmp_path, method):
    broken, sound = type("Broken", (Memory,), {method: lambda *_: 1 / 0})(1), Memory(1)
    with pytest.warns(ps.PurestepWarning, match="Broken failed.*ZeroDivisionError") as caught:
        state, _ = fit(broken, sound, run_dir=tmp_path)
    assert (len(caught), int(state.step), len(sound.losses)) == (1, 6, 6)


def test_console_lines_carry_the_trainer_and_are_written_under_the_lock():
    stream = io.StringIO()

    class Lock:
        def __enter__(self):
            stream.write("<")

        def __exit__(self, *error):
            stream.write(">")

    fit(loggers.Console(3, trainer=7, lock=Lock(), stream=stream))
    *lines, last, _ = stream.getvalue().split(">")
    assert last.startswith("<[7] The trained weights are in the state")
    assert len(lines) == 3 and all(
        line.startswith("<[7] epoch 0 ") and "samples/s" in line for line in lines
    )


def test_tensorboard_histograms(tmp_path):
    fit(loggers.TensorBoard(histograms=Every(epochs=1), exclude="bias"), epochs=2, run_dir=tmp_path)
    log = kit.events(tmp_path)
    assert log.Tags()["histograms"] == ["params/weight"]
    assert [event.step for event in log.Histograms("params/weight")] == [6, 12]


def test_tensorboard_images(tmp_path):
    picture = torch.rand(3, 5, 7)
    hook = ps.hooks.Call(lambda run: run.log({"picture": picture}), 12)
    fit(loggers.TensorBoard(), epochs=2, run_dir=tmp_path, hooks=[hook])
    encoded = kit.events(tmp_path).Images("picture")[0].encoded_image_string
    decoded = np.array(Image.open(io.BytesIO(encoded)))
    assert np.array_equal(decoded, (picture * 255).round().permute(1, 2, 0))


def test_tensorboard_curves_of_precision_and_recall(tmp_path):
    logits, labels = torch.randn(200), torch.rand(200) < 0.4
    fit(
        loggers.TensorBoard(),
        epochs=2,
        run_dir=tmp_path,
        val_data=[(logits, labels)],
        eval_step=lambda state, batch: {"auc": ps.metrics.roc_auc(*batch)},
    )
    curve = make_ndarray(kit.events(tmp_path).Tensors("val/auc/pr_curve")[0].tensor_proto)
    at_one_half = [precision_score(labels, logits >= 0), recall_score(labels, logits >= 0)]
    assert curve[4:, 63] == pytest.approx(at_one_half)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_csv_keeps_names_as_text_and_goes_back_with_the_run(tmp_path):
    hook = ps.hooks.Call(lambda run: run.log({"=1+1": 1, "1/2": 2, 'a,"b"': 3}), 5)
    options = {"run_dir": tmp_path, "hooks": [hook], "checkpoint_every": 2}
    fit(loggers.CSV(every=1), **options)
    (tmp_path / "checkpoints/step-00000006/manifest.json").unlink()
    fit(loggers.CSV(every=1), **options)
    rows = table(tmp_path / "metrics.csv")
    assert [float(row["train/loss"]) for row in rows if row["train/loss"]] == [1, 2, 3, 4, 5, 6]
    assert [(row["'=1+1"], row["'1/2"], row['a,"b"']) for row in rows if row["'1/2"]] == [
        ("1.0", "2.0", "3.0")
    ]


def test_csv_leaves_a_file_in_another_form_alone(tmp_path):
    (path := tmp_path / "mine.csv").write_text("step;loss\n1;0,5\n")
    with pytest.warns(ps.PurestepWarning, match="left as it is"):
        fit(loggers.CSV(path))
    assert path.read_text() == "step;loss\n1;0,5\n"


def wandb_history(path):
    """The rows in the client's own log: 7 bytes of header, then records with 7 bytes of framing."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if (left := -at % 32768) and left < 7:
            at += left
        length, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        pending, at = pending + raw[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            items, pending = Record.FromString(pending).history.item, b""
            yield {
                item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
            }


@pytest.mark.slow
def test_wandb_offline_goes_on_under_one_id(tmp_path, monkeypatch):
    import wandb

    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    hook = ps.hooks.Call(lambda run: run.log({"picture": torch.rand(1, 4, 4)}), 6)
    for stop in (2, 6):
        fit(
            loggers.WandB(2, project="test", mode="offline"),
            steps=stop,
            run_dir=tmp_path,
            hooks=[hook],
        )
    wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    rows = [row for file in files for row in wandb_history(file) if "train/loss" in row]
    assert rows[-1]["step"] == 6 and rows[-1]["train/loss"] == 61 / 11
    assert {
        "train/lr",
        "train/grad_norm",
        "train/data_time",
        "train/step_time",
        "train/total_time",
        "train/peak_memory",
    } <= set(rows[0])
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/images/picture*.png"))
