"""Logs for TensorBoard."""

from __future__ import annotations

import io
import json
import math
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purestep._checkpoint.checkpoint import PathLike
from purestep._checkpoint.storage import write_whole
from purestep._module.gathering import placement_of
from purestep._values import checks, globs
from purestep._values.plain import flattened
from purestep.hooks._hook import Every, Run, Trigger
from purestep.loggers._logger import FileLogger, Tags, run_name
from purestep.metrics._binary import BinnedAUC, ExactAUC

_SUFFIX = ".purestep"
# Readers keep the first HParams that they meet. So these have a file that a resume can replace.
_HPARAMS = "events.out.tfevents.0.purestep-hparams"
_EMPTY_BYTES = 40  # of a file that has only its version
_THRESHOLDS = 127  # TensorBoard's own limit for a precision-recall curve


def image_grid(images: Tensor) -> Tensor:
    """Images of [N, C, H, W] in [0, 1] as one of bytes, [H, W, 3]."""
    count = len(images)
    columns = math.ceil(math.sqrt(count))
    gap = int(count > 1)
    missing = -count % columns
    padded = F.pad(images.expand(-1, 3, -1, -1), (0, gap, 0, gap, 0, 0, 0, missing))
    grid = padded.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return (grid * 255).round().to(torch.uint8)


def _png(pixels: Tensor) -> bytes:
    from PIL import Image  # few runs log images

    file = io.BytesIO()
    Image.fromarray(pixels.numpy()).save(file, "PNG")
    return file.getvalue()


def _hparam(value: Any) -> tuple[str, Any]:
    if isinstance(value, bool):
        return "bool_value", value
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        return "number_value", value  # a double, which would round a larger seed
    text = value
    if not isinstance(value, str):
        text = json.dumps(value, ensure_ascii=False)
    return "string_value", text


def _tensorboardx() -> Any:
    environment = set(os.environ)
    import tensorboardX.proto.plugin_hparams_pb2
    import tensorboardX.record_writer
    import tensorboardX.summary

    for name in set(os.environ) - environment:  # importing it sets a variable for its checksums
        del os.environ[name]
    return tensorboardX


class TensorBoard(FileLogger):
    """Scalars, images and text; a precision-recall curve for each ROC-AUC meter, each epoch.

    The ``config`` of `fit` is the run's row in the HParams tab, beside its latest scalars.
    On resume this run's log is cut back to the checkpoint, so that each step has one value.

    Args:
        path: The folder. By default the run's.
        every: The interval of the scalars.
        histograms: How often to record a histogram of each parameter. By default never.
        exclude: Globs of parameters to leave out of the histograms.

    >>> logger = ps.loggers.TensorBoard(histograms=ps.hooks.Every(epochs=1), exclude="tables.*")
    """

    def __init__(
        self,
        path: PathLike | None = None,
        every: Every | int = 50,
        *,
        histograms: Every | int | None = None,
        exclude: globs.Globs = (),
    ) -> None:
        super().__init__(path, every)
        self._exclude = globs.as_globs(exclude)
        self._histograms = None
        if histograms is not None:
            self._histograms = Trigger(histograms, "histograms")
        self._file: Any = None

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        self._folder = checks.as_path(self._given_path or str(run.run_dir))
        self._folder.mkdir(parents=True, exist_ok=True)
        self._name = run_name(saved)
        if self._histograms is not None:
            self._histograms.samples = saved["samples"] if saved else 0
        was_cut = self._cut_back(saved) if saved else False
        # Readers take files in the order of their names, and clocks can stand still or go back.
        later = [int(file.name.split(".")[3]) + 1 for file in self._files()]
        stamp = max([int(time.time()), *later])
        self._library = _tensorboardx()
        self._tags = Tags()
        if run.config:
            self._write_hparams(run.config)
        name = f"events.out.tfevents.{stamp}.{self._name}{_SUFFIX}"
        self._file = (self._folder / name).open("xb")
        self._event(0, file_version="brain.Event:2")
        if was_cut or self._given_path is None:
            # Tells a TensorBoard that is already running to forget what came after this step.
            start = self._library.proto.event_pb2.SessionLog
            self._event(run.step + 1, session_log=start(status=start.START))

    def _cut_back(self, saved: dict[str, Any]) -> bool:
        """Removes what this run wrote after its checkpoint. Says if there was any."""
        was_cut = False
        for file in self._files():
            # A checkpoint of format 3 or older has no name, and in its own folder needs none.
            is_own = self._name in file.name or ("run" not in saved and self._given_path is None)
            size = saved["sizes"].get(file.name)
            if is_own and (size is None or size < file.stat().st_size):
                was_cut |= file.stat().st_size > _EMPTY_BYTES
                if size is None:
                    file.unlink()
                else:
                    os.truncate(file, size)
        return was_cut

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"events.out.tfevents.[0-9]*{_SUFFIX}"))

    def _record(self, step: int, **content: Any) -> bytes:
        event = self._library.proto.event_pb2.Event(wall_time=time.time(), step=step, **content)
        # tensorboardX's own writer would wait for the disk on each flush.
        record = event.SerializeToString()
        checksum = self._library.record_writer.masked_crc32c
        parts = struct.pack("<Q", len(record)), record
        return b"".join(part + struct.pack("<I", checksum(part)) for part in parts)

    def _event(self, step: int, **content: Any) -> None:
        self._file.write(self._record(step, **content))
        self._file.flush()

    def _write_hparams(self, config: Mapping[str, Any]) -> None:
        # With no "experiment" record, TensorBoard finds all runs' settings and scalars by itself.
        data = self._library.proto.plugin_hparams_pb2.HParamsPluginData()
        data.session_start_info.start_time_secs = time.time()
        for name, value in flattened(config, "config").items():
            setattr(data.session_start_info.hparams[name], *_hparam(value))
        plugin = {"plugin_name": "hparams", "content": data.SerializeToString()}
        entry = {"tag": "_hparams_/session_start_info", "metadata": {"plugin_data": plugin}}
        summary = {"value": [entry | {"tensor": {"dtype": "DT_FLOAT", "float_val": [0]}}]}
        records = self._record(0, file_version="brain.Event:2"), self._record(0, summary=summary)
        own = "" if self._given_path is None else f"-{self._name}"
        write_whole(self._folder / f"{_HPARAMS}{own}", b"".join(records))

    def _summary(self, step: int, values: list[dict[str, Any]]) -> None:
        self._event(step, summary=self._library.summary.Summary(value=values))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._summary(step, [{"tag": t, "simple_value": v} for t, v in self._tags(values).items()])

    def write_media(self, step: int, name: str, value: str | Tensor) -> None:
        (name,) = self._tags({name: value})
        if isinstance(value, str):
            self._event(step, summary=self._library.summary.text(name, value))
            return
        pixels = image_grid(value)
        image: dict[str, Any] = {"height": len(pixels), "width": pixels.shape[1], "colorspace": 3}
        image["encoded_image_string"] = _png(pixels)
        self._summary(step, [{"tag": name, "image": image}])

    def on_step(self, run: Run) -> None:
        if self._histograms is not None and self._histograms.after_step(run):
            self._write_histograms(run)

    def write_validation(self, run: Run, values: Mapping[str, float]) -> None:
        self.write(run.step, values)
        for name, meter in run.meters.items():
            if isinstance(meter, ExactAUC | BinnedAUC) and meter.positives.ndim == 1:
                self._write_curve(run.step, name, meter.binned(_THRESHOLDS - 1))

    def write_epoch(self, run: Run, values: Mapping[str, float]) -> None:
        self.write_validation(run, values)
        if self._histograms is not None and self._histograms.after_epoch(run):
            self._write_histograms(run)

    def _write_curve(self, step: int, name: str, counts: BinnedAUC) -> None:
        # At each threshold i/126, the weight of the examples at or above it.
        sides = counts.positives, counts.negatives
        hits, alarms = (F.pad(side.double(), (0, 1)).flip(0).cumsum(0).flip(0) for side in sides)
        precision = hits / (hits + alarms).clamp(min=1e-7)
        recall = hits / hits[0].clamp(min=1e-7)
        rows = (hits, alarms, alarms[0] - alarms, hits[0] - hits, precision, recall)
        curve = self._library.summary.pr_curve_raw(
            f"{name}/pr_curve", *(row.numpy() for row in rows), num_thresholds=_THRESHOLDS
        )
        self._event(step, summary=curve)

    def _write_histograms(self, run: Run) -> None:
        group = "params_of_rank_0" if placement_of(run.state) else "params"
        for name, param in run.state.params.items():
            has_floats = param.numel() and param.is_floating_point()
            if has_floats and not globs.matches(name, self._exclude):
                values = param.detach().cpu().double().numpy()
                histogram = self._library.summary.histogram(f"{group}/{name}", values, 64)
                self._event(run.step, summary=histogram)

    def state_dict(self) -> dict[str, Any]:
        if self._file is not None:  # the checkpoint counts on these bytes
            os.fsync(self._file.fileno())
        sizes = {file.name: file.stat().st_size for file in self._files()}
        samples = self._histograms.samples if self._histograms else 0
        return {"sizes": sizes, "samples": samples, "run": self._name}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
