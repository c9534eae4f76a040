"""Logs for Weights & Biases."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from purestep.hooks._hook import Every, Run
from purestep.loggers._logger import Logger, Tags
from purestep.loggers._tensorboard import image_grid


class WandB(Logger):
    """Scalars, images and text in a Weights & Biases run. ``options`` go to ``wandb.init``.

    The ``config`` of `fit` is added to the W&B run's.

    A resumed run goes on under the same id. Charts use the metric ``step`` as their axis, since
    the client's own step cannot go back to a checkpoint's; steps after it appear twice.
    A run that an error or a signal ends is marked as failed.

    >>> logger = ps.loggers.WandB(project="digits")  # doctest: +SKIP
    """

    def __init__(self, every: Every | int = 50, **options: Any) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise ImportError("The WandB logger needs its client: pip install wandb.")
        super().__init__(every)
        self._options = options
        self._fit: Any = None
        self._run: Any = None
        self._saved: dict[str, Any] = {}

    def open(self, run: Run, saved: dict[str, Any] | None) -> None:
        import wandb

        # By default the client would take over the process's stdout and its global run.
        apart = {"settings": {"console": "off"}, "reinit": "create_new"}
        options: dict[str, Any] = {**apart, "dir": run.run_dir}
        self._saved = saved or {}
        self._fit = run
        self._tags = Tags()
        if saved:
            options |= {"id": saved["id"], "resume": "allow"}
        self._run = wandb.init(**options | self._options)
        self._run.define_metric("*", step_metric="step")
        self._saved = {"id": self._run.id}
        if run.config:  # beside any in the options. A resumed run may have had other values.
            self._run.config.update(dict(run.config), allow_val_change=True)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({**self._tags(values), "step": step})

    def write_media(self, step: int, name: str, value: str | Tensor) -> None:
        import wandb

        media = value
        if not isinstance(value, str):
            media = wandb.Image(image_grid(value).numpy())
        self.write(step, {name: media})

    def state_dict(self) -> dict[str, Any]:
        return self._saved

    def close(self) -> None:
        run = self._run
        self._run = None
        fit = self._fit
        self._fit = None
        if run is not None:
            run.finish(exit_code=int(fit._has_failed))
