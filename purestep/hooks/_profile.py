"""Profiling a few steps."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from purestep._checkpoint.checkpoint import PathLike
from purestep._tracing.costs import Labels, spent
from purestep._values import checks
from purestep.hooks._hook import Hook, Run, output_path


class Profile(Hook):
    """Runs torch's profiler over ``steps`` steps from step ``start``, and writes a Chrome trace.

    The file is ``path``, or ``<run_dir>/trace.json``. ``options`` go to ``torch.profiler.profile``.
    The trace has ranges named forward, backward and update. Where compiled kernels serve several
    of those, one range has their names.

    >>> hook = ps.hooks.Profile(start=10, steps=5, record_shapes=True)
    """

    def __init__(
        self, start: int = 5, steps: int = 5, *, path: PathLike | None = None, **options: Any
    ) -> None:
        self._start = checks.whole_number("start", start, least=0)
        self._end = self._start + checks.whole_number("steps", steps)
        inspect.signature(torch.profiler.profile).bind(**options)  # a slip shows at once
        self._path = path
        self._options = options
        self._profiler: torch.profiler.profile | None = None
        self._labels = Labels()

    def on_start(self, run: Run) -> None:
        self._file = output_path("Profile", self._path, run, "trace.json")
        if run.total_steps is not None and self._start >= run.total_steps:
            checks.warn(
                f"Profile starts at step {self._start}, but the run ends at step "
                f"{run.total_steps}, so it writes no trace. Pass a lower start=."
            )
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        self._labels(None)
        if run.step >= self._end:
            self.on_end(run)
        elif run.step >= self._start and self._profiler is None:
            self._profiler = torch.profiler.profile(**self._options)
            self._profiler.start()
            spent.on_section = self._labels

    def on_validation(self, run: Run) -> None:
        self._labels(None)

    def on_epoch_end(self, run: Run) -> None:
        self._labels(None)

    def on_end(self, run: Run) -> None:
        profiler = self._profiler
        self._profiler = None
        if profiler is not None:
            spent.on_section = None
            self._labels(None)
            profiler.stop()
            self._file.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(self._file))
