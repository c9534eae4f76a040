"""The loop's side of the loggers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from purestep._loop.signals import HOOK, interrupted_after
from purestep._loop.tally import Tally
from purestep._values import checks
from purestep.hooks import Run
from purestep.hooks._hook import Trigger
from purestep.loggers import Logger
from purestep.metrics._classes import ConfusionMatrix

_PICTURE_SIZE = 256


class LogWriter:
    """Writes to one logger, whose errors do not harm the run.

    Attributes:
        interval: The meters of the steps since the logger's last training values.
        is_due: Whether that interval ends with the latest step.
    """

    def __init__(self, logger: Logger, members: int | None) -> None:
        self.logger = logger
        self._members = members
        self.trigger = Trigger(logger.every)
        self.interval = Tally()
        self.is_due = False
        self._saved: dict[str, Any] | None = None
        self._failed = False

    @interrupted_after(HOOK)
    def _attempt(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except Exception as error:
            if not self._failed:
                self._failed = True
                checks.warn(
                    f"The logger {type(self.logger).__name__} failed, and its log may have gaps. "
                    f"Training goes on. {type(error).__name__}: {error}"
                )
            return None

    def open(self, run: Run) -> None:
        run._loggers.append(self._log)
        self._attempt(self.logger.open, run, self._saved)

    def check_trigger(self, run: Run) -> None:
        self.is_due = self.trigger.after_step(run)

    def on_step(self, run: Run) -> None:
        """If the interval is due, its metrics must have been read."""
        self._attempt(self.logger.on_step, run)
        if self.is_due:
            self.write_interval(run.step)

    def on_validation(self, run: Run) -> None:
        values = {name: value for name, value in run.history[-1].items() if name.startswith("val/")}
        if values:
            self._attempt(self.logger.write_validation, run, values)
            self._draw_matrices(run, "val/")

    def on_epoch_end(self, run: Run) -> None:
        if self.trigger.after_epoch(run):
            self.write_interval(run.step)
        tagged = {
            _epoch_tag(name): value
            for name, value in run._last_epoch.items()
            if name not in ("epoch", "step")
        }
        self._attempt(self.logger.write_epoch, run, tagged)
        self._draw_matrices(run)

    def close(self) -> None:
        self._attempt(self.logger.close)

    def show_validation(self, name: str | None, done: int, total: int | None) -> None:
        self._attempt(self.logger._show_validation, name, done, total)

    def _draw_matrices(self, run: Run, prefix: str = "") -> None:
        for name, meter in run.meters.items():
            if isinstance(meter, ConfusionMatrix) and name.startswith(prefix):
                picture = _picture(meter.counts)
                self._attempt(self.logger.write_media, run.step, _epoch_tag(name), picture)

    def write_interval(self, step: int) -> None:
        if self.interval.meters:
            values = self.interval.values(self._members)
            self.interval = Tally()
            tagged = {f"train/{name}": value for name, value in values.items()}
            self._attempt(self.logger.write, step, tagged)

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        """What ``run.log`` calls."""
        numbers = {}
        for name, value in values.items():
            if isinstance(value, Sequence) and all(isinstance(item, str) for item in value):
                text = value if isinstance(value, str) else "\n\n".join(value)
                self._attempt(self.logger.write_media, step, name, text)
            elif isinstance(value, Tensor) and value.numel() != 1:
                self._attempt(self.logger.write_media, step, name, _images(name, value))
            else:
                numbers[name] = _number(name, value)
        if numbers:
            self._attempt(self.logger.write, step, numbers)

    def state_dict(self) -> dict[str, Any]:
        own = self._attempt(self.logger.state_dict)
        return {"window": self.interval.meters, "samples": self.trigger.samples, "own": own}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.interval = Tally(saved["window"])
        self.trigger.samples = saved["samples"]
        self._saved = saved["own"]


def _epoch_tag(name: str) -> str:
    return name if name.startswith("val/") else f"epoch/{name}"


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except TypeError:
        raise TypeError(
            f"run.log got a {type(value).__name__} for {name!r}. Give it a number, text, images "
            "as a tensor, or a dict of those."
        ) from None


def _picture(counts: Tensor) -> Tensor:
    """An image for each member, in which a cell is as bright as its share of its row."""
    size = counts.shape[-1]
    shares = (counts / counts.sum(-1, keepdim=True).clamp(min=1)).reshape(-1, 1, size, size)
    pixels = max(1, _PICTURE_SIZE // size)
    return shares.repeat_interleave(pixels, -1).repeat_interleave(pixels, -2)


def _images(name: str, tensor: Tensor) -> Tensor:
    images = tensor[None] if tensor.ndim == 3 else tensor
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise ValueError(
            f"{name!r} must be a number, text, or images of [C, H, W] or [N, C, H, W] with 1 or 3 "
            f"channels, but has the shape {list(tensor.shape)}."
        )
    scale = 1 if images.is_floating_point() else 255
    return (images.detach().cpu().float() / scale).nan_to_num().clamp(0, 1)
