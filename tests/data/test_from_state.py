"""Data that comes from the live state."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

import purestep as ps
from kit import assert_trees_equal, traced
from purestep import optim

Pair = collections.namedtuple("Pair", "inputs noise")


@dataclasses.dataclass
class Rollout:
    pair: Pair
    name: str


class Job:
    def __init__(self, fails_at=None):
        torch.manual_seed(0)
        model, self.made, self.fails_at = nn.Linear(3, 3), [], fails_at
        self.init, self.step = ps.make_step(model, self.loss_fn, optim.sgd(0.1))
        self.act = ps.make_apply(model, lambda m, x: m(x) + torch.randn(4, 3))

    @staticmethod
    def loss_fn(model, batch):
        return (model(batch.pair.inputs) - batch.pair.noise).square().mean()

    def rollouts(self, state):
        if int(state.step) == self.fails_at:
            raise OSError("the reward's server is down")
        self.made.append(int(state.step))
        inputs = self.act(state, torch.ones(4, 3))
        return [Rollout(Pair(inputs, torch.rand(4, 3)), f"part {at}") for at in range(3)]

    def fit(self, steps, state=None, data=None, **options):
        data = ps.data.from_state(self.rollouts) if data is None else data
        return ps.fit(self.step, state or self.init(), data, steps=steps, loggers=[], **options)[0]


def test_each_list_comes_from_the_state_that_used_up_the_one_before():
    job, seen = Job(), []

    def rollouts(state):
        seen.append(state.params["bias"].clone())
        return [Rollout(Pair(torch.ones(4, 3), torch.zeros(4, 3)), "")] * 2

    job.fit(5, data=ps.data.from_state(rollouts))
    state, expected = job.init(), []
    for _ in range(5):
        expected.append(state.params["bias"])
        state, _ = job.step(state, Rollout(Pair(torch.ones(4, 3), torch.zeros(4, 3)), ""))
    assert_trees_equal(seen, expected[::2])


@pytest.mark.parametrize("stop", [1, 3, 4, 5])
@pytest.mark.parametrize("compiled", [False, True])
def test_it_resumes_exactly_and_makes_nothing_again(stop, compiled, tmp_path):
    job = Job()
    job.step = traced(job.step, donate=True) if compiled else job.step
    whole = job.fit(8)
    job.fit(stop, run_dir=tmp_path)
    assert_trees_equal(job.fit(8, run_dir=tmp_path).params, whole.params)
    assert job.made == [0, 3, 6] * 2


def test_it_resumes_after_its_function_has_raised(tmp_path):
    with pytest.raises(OSError, match="server"):
        Job(fails_at=6).fit(8, run_dir=tmp_path)
    job = Job()
    assert_trees_equal(job.fit(8, run_dir=tmp_path).params, Job().fit(8).params)
    assert job.made == [6]


def test_a_later_fit_goes_on_and_a_new_run_starts_afresh():
    job = Job()
    data = ps.data.map_batches(ps.data.from_state(job.rollouts), lambda batch: batch)
    whole = Job().fit(8)
    for _ in range(2):
        state = job.fit(4, data=data)
        assert_trees_equal(job.fit(8, state, data).params, whole.params)
        job.fit(1, data=data)


def test_a_state_with_new_data_replays_nothing():
    job = Job()
    job.fit(8, job.fit(4))
    assert job.made == [0, 3, 4, 7]


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda job: job.fit(None), ValueError, "needs steps= or seconds="),
        (lambda job: job.fit(1, data=ps.data.from_state(lambda _: [])), ValueError, "no batch"),
        (lambda job: job.fit(1, data=ps.data.from_state(lambda _: {})), TypeError, r"\[batch\]"),
        (
            lambda job: job.fit(1, data=ps.data.from_state(lambda _: [{"f": len}])),
            TypeError,
            "at 'f'",
        ),
        (lambda job: list(ps.data.from_state(job.rollouts)), TypeError, "for fit to train on"),
        (lambda job: ps.data.prefetch(ps.data.from_state(print), "cpu"), TypeError, "old state"),
        (lambda job: ps.data.from_state([1]), TypeError, "takes a function"),
    ],
)
def test_bad_input_is_named(use, error, words):
    with pytest.raises(error, match=words):
        use(Job())
