"""The training loop: fetch, step, observe."""

from __future__ import annotations

from purestep._loop.feed import Feed
from purestep._loop.observers import Observers
from purestep._loop.progress import Progress, StepFn


def train(progress: Progress, step: StepFn, feed: Feed, observers: Observers) -> None:
    """Timing, divergence, validation, logs and checkpoints are observers, as users' hooks are."""
    run = progress.run
    with observers.watching(progress):
        while not progress.should_stop():
            if run.batch == 0:
                observers.on_epoch_start(run)
                if progress.should_stop():
                    return
            for batch in feed.rest_of_epoch(run):
                if progress.should_stop():  # the data is longer than it said
                    return
                progress.record(batch, step(progress.current, batch))
                observers.on_step(run)
                if progress.should_stop() and progress.epoch_goes_on:
                    return  # after an epoch's last step, the epoch is finished first
            progress.end_epoch(observers.revise(run.state))
            observers.on_epoch_end(run)
