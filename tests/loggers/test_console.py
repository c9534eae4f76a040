import contextlib
import io
import os
import re
import threading
import unicodedata

import pytest
import torch
from torch import nn

import purestep as ps
from purestep.hooks import Every


def loss(model, x):
    value = model(x).square().mean()
    return value, {f"{'精度' * size}{size}": value.detach() for size in (9, 8, 1, 2, 3)}


INIT, STEP = ps.make_step(nn.Linear(2, 1), loss, ps.optim.sgd(0.01))
DATA = [torch.full((4, 2), float(value)) for value in range(4)]


class Unsized:
    def __iter__(self):
        return iter(DATA)


def fit(stream, every=2, data=DATA, **options):
    ps.fit(STEP, INIT(), data, loggers=[ps.loggers.Console(every, stream=stream)], **options)


def on_a_terminal(**options):
    (reading, writing), chunks = pytest.importorskip("pty").openpty(), []

    def read():
        with contextlib.suppress(OSError):
            while chunk := os.read(reading, 4096):
                chunks.append(chunk)

    (reader := threading.Thread(target=read)).start()
    with open(writing, "w", encoding="utf-8") as stream:
        fit(stream, **options)
    reader.join()
    os.close(reading)
    return b"".join(chunks).decode()


def width(text):
    return sum(1 + (unicodedata.east_asian_width(letter) == "W") for letter in text)


@pytest.mark.parametrize("columns", [80, 60])
def test_the_bar_keeps_its_place_beside_many_long_names(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    frames = re.split("[\r\n]", on_a_terminal(epochs=2, val_data=DATA))
    assert max(width(frame) for frame in frames if "ps.to_module" not in frame) < columns
    bars = [frame for frame in frames if "step/s" in frame or "s/step" in frame]
    assert bars and all(re.search(r"%\|.{10,}\| \d/8 \[.*\]", bar) for bar in bars)
    assert columns < 80 or "]  loss " in bars[-1]


@pytest.mark.parametrize("data", [DATA, Unsized()], ids=["sized", "unsized"])
def test_the_terminal_shows_each_validation_set(monkeypatch, data):
    from purestep.loggers._bar import Bar

    monkeypatch.setenv("COLUMNS", "80")
    draw = Bar.show_validation
    monkeypatch.setattr(Bar, "show_validation", lambda bar, *a: (draw(bar, *a), bar.refresh()))
    sets = {"near": DATA[:3], "far": Unsized(), "x" * 90: DATA}
    text = on_a_terminal(data=data, val_data=sets, validate_every=Every(steps=3))
    assert re.search(r"val/near +67%\|.{10,}\| 2/3", text) and "val/far batch 4 [" in text
    assert re.search(r"\rval/x+\.\.\.x+ 100%\|.{10,}\| 4/4", text)
    assert text.count("val/near/loss") == 2  # at step 3, and at the end


@pytest.mark.parametrize("data", [DATA, Unsized()], ids=["sized", "unsized"])
@pytest.mark.parametrize("validate_every", [1, Every(steps=4)], ids=["epochs", "steps"])
@pytest.mark.parametrize("every", [4, 50, Every(epochs=1)], ids=["4", "50", "epoch"])
def test_a_file_gets_no_numbers_twice(tmp_path, every, validate_every, data):
    stream = io.StringIO()
    options = {"val_data": DATA, "validate_every": validate_every, "run_dir": tmp_path}
    for limit in ({"epochs": 1}, {"steps": 6}, {"steps": 6}, {"epochs": 2}, {"epochs": 2}):
        fit(stream, every, data, **limit, **options)
    for name in (" loss", "val/loss"):
        shown = re.findall(rf"step (\d+):.*?{name} (\S+)", stream.getvalue())
        assert len(shown) == len(set(shown)) and {step for step, _ in shown} == {"4", "6", "8"}


def test_a_hooks_training_values_are_not_taken_for_a_repeat():
    hook = ps.hooks.Call(lambda run: run.log({"train": {"mine": 7}}), Every(epochs=1))
    fit(stream := io.StringIO(), hooks=[hook])
    assert "step 4:  mine 7" in stream.getvalue()
