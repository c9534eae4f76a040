"""A small run, the loop that it must equal, and data that fails."""

import os
import signal
import threading

import torch
from torch.utils.data import Dataset

import kit
import purestep as ps

DATA = kit.batches(6)


def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kit.mlp()


def build(**options):
    return ps.make_step(model(), kit.cross_entropy, ps.optim.adam(0.01), **options)


def fit(data, *hooks, parallel=None, **options):
    init, step = build(parallel=parallel)
    return ps.fit(step, init(), data, hooks=hooks, **{"loggers": []} | options)[0]


def by_hand(data):
    return kit.by_hand(model(), kit.cross_entropy, lambda p: torch.optim.Adam(p, 0.01), data)


def saved(folder):
    return ps.load(folder, like=build()[0]())


def throw(error):
    raise error


def hang(number=signal.SIGTERM):
    """Waits for something that never comes, and is sent a signal meanwhile."""
    signal.raise_signal(number)
    threading.Event().wait(120)
    os._exit(1)  # an exception could pass for the interruption


class Stream:
    """Knows its place. It makes a batch of two halves, and may be struck between them."""

    def __init__(self, data=DATA, at=None, strike=None):
        self.data, self.at, self.strike = data, at, strike
        self.halves, self.read = 0, []

    def __iter__(self):
        while self.halves < 2 * len(self.data):
            index, self.halves = self.halves // 2, self.halves + 1
            if index == self.at:
                self.at = None
                self.strike()
            self.halves += 1
            self.read.append(index)
            yield self.data[index]
        self.halves = 0

    def state_dict(self):
        return {"halves": self.halves}

    def load_state_dict(self, state):
        self.halves = state["halves"]


class Noisy(Dataset):
    def __init__(self, draw=lambda: torch.randn(())):
        self.draw, self.reads = draw, torch.zeros(24).share_memory_()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.reads[index] += 1
        return torch.arange(4.0).double() * index / 24 + self.draw(), index % 3


class Counter(ps.hooks.Hook):
    def __init__(self, unit=1):
        self.unit, self.total = unit, torch.zeros(())

    def on_step(self, run):
        self.total = self.total + self.unit

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def at_event(event, act):
    """A hook that calls ``act`` at one event."""

    def method(self, argument):
        act()
        return argument if event == "revise" else None

    return type("Acting", (ps.hooks.Hook,), {event: method})()
