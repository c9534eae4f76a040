"""Saying on the terminal that a compilation is under way."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

log = logging.getLogger("purestep")
QUIET_SECONDS = 2.0


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """A line at each end of a wait that one would notice, and on a terminal a clock in between."""
    started = time.perf_counter()
    done = threading.Event()

    def report() -> None:
        if done.wait(QUIET_SECONDS):
            return
        tqdm.write(f"purestep: compiling {name}; later runs reuse the kernels.", sys.stderr)
        with tqdm(bar_format="{desc}", leave=False, disable=None) as clock:
            while not done.wait(0.5):
                clock.set_description_str(f"compiling for {time.perf_counter() - started:.0f} s")
        seconds = time.perf_counter() - started
        tqdm.write(f"purestep: compiling {name} took {seconds:.0f} s.", sys.stderr)

    if not log.isEnabledFor(logging.WARNING) or os.environ.get("RANK", "0") != "0":
        yield
        return
    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
