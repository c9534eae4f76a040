"""The training loop itself."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from purestep import optim
from purestep._loop import checkpoint
from purestep._loop.divergence import Divergence
from purestep._loop.evaluate import EvalFn, first_seed, tally_of
from purestep._loop.feed import END, Feed
from purestep._loop.group import group_of
from purestep._loop.hook import Cadence, LastBatch, Run
from purestep._loop.observers import Observers
from purestep._loop.run_directory import RunDirectory
from purestep._loop.signals import DeferredSignals
from purestep._loop.survivor import save_alone
from purestep._loop.tally import Block, Tally
from purestep._loop.timing import Stopwatch
from purestep._values import checks, tree
from purestep._values.meters import Meter
from purestep._values.selection import all_finite
from purestep._values.state import (
    CURSOR,
    TrainState,
    counter,
    is_accumulating,
    is_donated,
    population_size,
)
from purestep._values.tree import Tree
from purestep.optim._stateful_schedules import monitored_names

StepFn = Callable[..., tuple[TrainState, Mapping[str, Any]]]
NONFINITE = "nonfinite"
_LONGEST_BLOCK = 200


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `fit` was asked to do."""

    step: StepFn
    epochs: float
    steps: float
    eval_step: EvalFn | None
    val_data: Iterable[Tree] | None
    validate_every: int
    checkpoints: Cadence
    max_nonfinite: int | None


class Loop:
    def __init__(
        self,
        plan: Plan,
        state: TrainState,
        data: Iterable[Tree],
        observers: Observers,
        directory: RunDirectory | None,
    ) -> None:
        self._plan, self._observers, self._directory = plan, observers, directory
        self._device, self._members, self._seed = (
            state.device,
            population_size(state),
            first_seed(state),
        )
        self.run = Run(state, directory.path if directory else None)
        self.run._validate_every = plan.validate_every
        self._group = group_of(state)
        self._halting, self._is_idle = False, False
        self._feed = Feed(data, self._seed, self.run.batch, self._group)
        self._divergence = Divergence(plan.max_nonfinite)
        self._stopwatch = Stopwatch(self._device)
        self._signals = DeferredSignals()
        self._epoch_tally = Tally()
        self._unread: list[tuple[Mapping[str, Any], int]] = []
        self._latest_batch: Tree = None
        self._saved_at: object = self._place()
        self._step_is_checked = False
        self._warn_once = checks.WarnOnce()

    def _place(self) -> tuple[int, int, int]:
        return self._seed, self.run.step, self.run.epoch

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.run.history,
            "epoch": self._epoch_tally.meters,
            "feeds": self._group.gather(self._feed.state_dict()),
            "divergence": self._divergence.state_dict(),
            "observers": self._observers.state_dict(),
            "samples_since_saving": self._plan.checkpoints.samples,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.run.history, self._epoch_tally = saved["history"], Tally(saved["epoch"])
        feeds = saved["feeds"]
        if len(feeds) == self._group.size:
            self._feed.load_state_dict(feeds[self._group.rank])
        else:  # right for ps.data.batches, whose state does not depend on the ranks
            self._feed.load_state_dict(feeds[0])
        self._divergence.load_state_dict(saved["divergence"])
        self._observers.load_state_dict(saved["observers"])
        self._plan.checkpoints.samples = saved["samples_since_saving"]

    def is_finished(self) -> bool:
        return self.run.epoch >= self._plan.epochs or self.run.step >= self._plan.steps

    def _should_stop(self) -> bool:
        return self._halting or self.is_finished()

    def _agree(self, *wishes: bool) -> list[bool]:
        """Whether any rank has each wish. It also settles whether to stop."""
        stop, signal, *agreed = self._group.sums(
            self.run._stopping, self._signals.received is not None, *wishes
        )
        self._halting = bool(stop or signal)
        if signal:
            self._signals.join()
        return [bool(count) for count in agreed]

    def __call__(self) -> tuple[TrainState, list[dict[str, float]]]:
        run, plan = self.run, self._plan
        self._feed.recall(self._place())
        whole = math.inf if self._feed.length is None else self._feed.length
        end = min(plan.steps, run.step - run.batch + max(plan.epochs - run.epoch, 1e-9) * whole)
        run.total_steps = None if math.isinf(end) else max(int(end), run.step)
        with contextlib.ExitStack() as stack:
            if self._directory is not None:
                stack.enter_context(self._signals)
            stack.enter_context(self._observers.watching(run, self._seed))
            try:
                self._agree()
                while not self._should_stop():
                    self._run_epoch()
                self._save()
            except Exception as error:
                self._rescue(error)
                raise
            finally:
                self._feed.leave(self._place())
            for channel in self._observers.channels:
                channel.write_window(run.step)
            self._set_idle(False)
            return run.state, run.history + self._unfinished_epoch()

    def _unfinished_epoch(self) -> list[dict[str, float]]:
        if not self._epoch_tally.meters:
            return []
        validation: dict[str, float] = {}
        if self._plan.val_data is not None and self.is_finished():
            validation, _ = self._validate(self.run.state)
            self.run.log(validation)
        return [self._summary() | validation]

    def _validate(self, state: TrainState) -> tuple[dict[str, float], dict[str, Meter]]:
        assert self._plan.eval_step is not None and self._plan.val_data is not None
        tally = tally_of(self._plan.eval_step, state, self._plan.val_data, "val_data")
        values = {f"val/{name}": value for name, value in tally.values(self._members).items()}
        return values, {f"val/{name}": meter for name, meter in tally.meters.items()}

    def _run_epoch(self) -> None:
        run, feed = self.run, self._feed
        if run.batch == 0:
            self._observers.tell("on_epoch_start", run)
            self._agree()
            if self._halting:
                return
        feed.start_epoch(run.epoch)
        self._stopwatch.restart()
        save_due, goes_on = False, True
        # After an epoch's last batch, finish the epoch even if it is time to stop.
        while not (self._should_stop() and goes_on):
            if save_due and goes_on:
                self._save()
            started = time.perf_counter()
            batch, own, examples = self._next_batch()
            if batch is END:
                if run.batch == 0:
                    raise feed.emptiness()
                self._end_epoch(save_due)
                return
            if self._should_stop():  # it is longer than it said
                return
            self._take_step(batch, own, examples, time.perf_counter() - started)
            save_due, goes_on = self._after_step()

    def _next_batch(self) -> tuple[Tree, int, int]:
        """A batch or `END`, and the number of examples on this rank and on all."""
        batch = self._feed.fetch()
        own = 0 if batch is END else tree.count_examples(batch)
        if self._group.size == 1:
            return batch if batch is END else tree.to_device(batch, self._device), own, own
        # A rank with no examples steps on an old batch at no weight, as the others wait for it.
        busy, examples, bare = self._group.sums(
            batch is not END, own, not own and self._latest_batch is None
        )
        if not busy:
            return END, 0, 0
        if bare:
            offers = self._group.gather(tree.to_device(batch, torch.device("cpu")) if own else None)
            self._latest_batch = next((offer for offer in offers if offer is not None), batch)
        self._set_idle(not own)
        return tree.to_device(batch if own else self._latest_batch, self._device), own, examples

    def _set_idle(self, idle: bool) -> None:
        if idle != self._is_idle:
            self._is_idle, state = idle, self.run._state
            assert state.ranks is not None
            active = torch.full_like(state.ranks.active, not idle)
            self.run._state = state.replace(ranks=dataclasses.replace(state.ranks, active=active))

    def _take_step(self, batch: Tree, own: int, examples: int, fetch_time: float) -> None:
        run, observers, stopwatch = self.run, self._observers, self._stopwatch
        stopwatch.fetched(fetch_time)
        stopwatch.mark()
        if observers.need_last_batch:
            result = self._plan.step(run._state, batch, observe=True)
        else:
            result = self._plan.step(run._state, batch)
        stopwatch.mark()
        if not self._step_is_checked:
            self._check_result(result)
        run._state, metrics = result
        self._feed.used()
        self._latest_batch = batch
        run.step, run.batch, run.examples = run.step + 1, run.batch + 1, examples
        if observers.need_last_batch:
            metrics = dict(metrics)
            run.last_batch = _last_batch(batch, metrics, fetch_time)
        run.metrics = metrics
        self._unread.append((metrics, own))

    def _after_step(self) -> tuple[bool, bool]:
        """Hooks and logs. Returns whether to save, and whether the epoch may have more batches."""
        run, observers = self.run, self._observers
        if observers.listeners["on_step"]:
            self._feed.note_place()
            observers.tell("on_step", run)
        due = [channel for channel in observers.channels if channel.cadence.after_step(run)]
        logs, saves, goes_on = self._agree(
            bool(due), self._plan.checkpoints.after_step(run), not self._feed.has_ended()
        )
        if logs or len(self._unread) >= _LONGEST_BLOCK:
            self._read_metrics()
        for channel in observers.channels:
            if channel.watches_steps:
                channel.attempt("on_step", run)
            if channel in due:
                channel.write_window(run.step)
        return saves, goes_on

    def _check_result(self, result: Any) -> None:
        self._step_is_checked = True
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[0], TrainState) and isinstance(result[1], Mapping)):
            raise TypeError("step(state, batch) must return the next state and a dict of metrics.")
        if int(result[0].step) != self.run.step + 1:
            raise ValueError(
                f"The step took state.step from {self.run.step} to {int(result[0].step)}, but fit "
                "needs one step for each batch. Add 1 to it in your step, and do not scan it."
            )

    def _read_metrics(self) -> None:
        """A log point: the one place where the loop waits for the device."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        block = Block(unread, self._members, self._group)
        self._add(block.columns | self._stopwatch.read(len(unread), block.examples))
        self._divergence.check(block, self.run.step - len(unread), len(unread))

    def _add(self, columns: Mapping[str, Any]) -> None:
        self._epoch_tally.add(columns)
        for channel in self._observers.channels:
            channel.window.add(columns)

    def _summary(self) -> dict[str, float]:
        place = {"epoch": float(self.run.epoch), "step": float(self.run.step)}
        return place | self._epoch_tally.values(self._members)

    def _end_epoch(self, save_due: bool) -> None:
        run, plan = self.run, self._plan
        self._read_metrics()
        self._flush()
        state = self._observers.revised(run.state)
        summary, meters = self._summary(), dict(self._epoch_tally.meters)
        if plan.val_data is not None and (run.epoch + 1) % plan.validate_every == 0:
            values, validation = self._validate(state)
            summary, meters = summary | values, meters | validation
        if plan.val_data is None or (run.epoch + 1) % plan.validate_every == 0:
            state = self._reported(state, summary)
        self._feed.end_epoch()
        run.epoch, run.batch, run.meters, self._epoch_tally = run.epoch + 1, 0, meters, Tally()
        run._state = state.replace(epoch=run.epoch, counters=state.counters | {CURSOR: counter()})
        run.history.append(summary)
        tagged = {
            name if name.startswith("val/") else f"epoch/{name}": value
            for name, value in summary.items()
            if name not in ("epoch", "step")
        }
        for channel in self._observers.channels:
            if channel.cadence.after_epoch(run):
                channel.write_window(run.step)
            channel.attempt("write_epoch", run, tagged)
        self._observers.tell("on_epoch_end", run)
        self._agree()
        if save_due or plan.checkpoints.after_epoch(run):
            self._save()

    def _flush(self) -> None:
        """Apply a partly filled accumulation window."""
        state = self.run._state
        if not is_accumulating(state):
            return
        flush = getattr(self._plan.step, "flush", None)
        if flush is None:
            self._warn_once(
                "This step has no flush(), so gradients that are pending at an epoch's end carry "
                "over. If it wraps a step from make_step, set wrapper.flush = step.flush."
            )
            return
        self.run._state, metrics = flush(state)
        self._add(Block([(metrics, 0)], self._members).columns)

    def _reported(self, state: TrainState, summary: Mapping[str, float]) -> TrainState:
        for name in monitored_names(state):
            if name not in summary:
                self._warn_once(
                    f"A plateau schedule monitors {name!r}, which this epoch does not have, so it "
                    f"stands still. The history has {tree.listing(summary, 30)}."
                )
        return optim.report(state, summary) if monitored_names(state) else state

    def _save(self) -> None:
        self._read_metrics()
        if self._directory is not None and self._saved_at != self._place():
            self._directory.save(self.run.state, self.state_dict())
            self._saved_at = self._place()

    def _rescue(self, error: Exception) -> None:
        """Save what there is to save, and say so on the error."""
        run = self.run
        if self._directory is None:
            return
        try:
            # A checkpoint takes all ranks, and only that error reaches them all.
            if self._group.size > 1 and not isinstance(error, FloatingPointError):
                error.add_note(save_alone(run, self._group.rank, self._device))
                return
            if is_donated(run._state):
                return
            with contextlib.suppress(FloatingPointError):
                self._read_metrics()
            if not all_finite(run._state.params):  # a hand-written step that keeps bad updates
                return
            self._save()
            if run.step:
                error.add_note(f"The last good state, of step {run.step}, is in {run.run_dir}.")
            if isinstance(error, FloatingPointError) and self._divergence.last_step_was_bad:
                # The step changed no weights, so only its randomness needs winding back.
                folder = self._directory.path / NONFINITE
                checkpoint.write(
                    folder,
                    run.state.replace(step=run.step - 1),
                    {"batch": self._latest_batch, "leaves": tree.leaves(self._latest_batch)},
                )
                error.add_note(
                    f"To find the cause: ps.debug.explain(step, *ps.debug.load({str(folder)!r}, "
                    "like=state))"
                )
        except Exception as failure:
            if type(failure) is not type(error):
                error.add_note(f"Saving the run failed too: {type(failure).__name__}: {failure}")


def _last_batch(batch: Tree, metrics: dict[str, Any], fetch_time: float) -> LastBatch:
    seen = metrics.pop("last_batch")
    losses = {name[:-5]: value for name, value in metrics.items() if name.endswith("/loss")}
    return LastBatch(batch, seen["sample"], seen["output"], metrics.get("loss", losses), fetch_time)
