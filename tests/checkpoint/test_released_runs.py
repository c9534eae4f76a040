"""What the last release of format 1 saved or pickled goes on to the end that it reached itself.

The fixtures must never change. released_runs.py has the runs, and says how they were written.
"""

import functools
import io
import lzma
import pickle
import shutil
import sys

import pytest
import released_runs
import torch
from released_runs import DRAWING, END, RUNS, STOP, train

import kit
import purestep as ps
from purestep._values import tree
from purestep.testing import assert_finite, assert_trees_close, assert_trees_equal

pytestmark = pytest.mark.filterwarnings("ignore:shampoo leaves the plain gradient")
RELEASED = kit.TESTS / "fixtures" / "format-1" / "released"
# The fixture also holds settings, loggers and a hook's batch. Those are not stored data.
NOT_STORED = {
    "CSV",
    "DataParallel",
    "EMA",
    "Every",
    "LastBatch",
    "Precision",
    "TensorBoard",
    "Window",
}


class Unread:
    def __new__(cls, *fields):
        return super().__new__(cls)


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return Unread if name in NOT_STORED else super().find_class(module, name)


READERS = {
    "pickle": lambda file: Unpickler(file).load(),
    "pt": lambda file: torch.load(file, pickle_module=sys.modules[__name__], weights_only=False),
}
each_reader = pytest.mark.parametrize("suffix", READERS)
each_run = pytest.mark.parametrize("name", RUNS)


def unpacked(name):
    return lzma.decompress((RELEASED / f"{name}.xz").read_bytes())


@functools.cache
def pickled(name):
    return READERS[name.rpartition(".")[2]](io.BytesIO(unpacked(name)))


def released_end(name):
    ends = pickled("ends.pickle")
    if name in DRAWING and not torch.allclose(released_runs.draws(), ends["draws"]):
        pytest.skip("this torch draws other random numbers than the one that wrote the fixture")
    return ends[name]


def structure(value):
    """With the classes and the static fields, which comparing leaves would miss."""
    return tree.flatten(value)[1]


@each_run
def test_a_released_run_finishes_as_it_did_then_and_as_an_unbroken_one(name, tmp_path, caplog):
    resumed = train(name, shutil.copytree(RELEASED / name, tmp_path / "resumed"), END)
    assert [message.rpartition(", ")[2] for message in caplog.messages] == [f"at step {STOP}."]
    assert_finite((resumed["state"], resumed["history"]))
    assert_trees_close(resumed, released_end(name))
    assert_trees_close(resumed, train(name, tmp_path / "unbroken", END))


@each_run
@each_reader
def test_a_pickled_state_is_the_one_in_the_checkpoint(name, suffix):
    state, first = pickled(f"values.{suffix}")["states"][name], RUNS[name]()[1]
    assert structure(state) == structure(first)
    assert_trees_equal(state, ps.load(RELEASED / name, like=first))


@pytest.mark.parametrize("name", ["phases", "optimizers", "kbfgs", "sparse-accumulated"])
def test_a_pickled_state_finishes_its_run(name):
    step, state = RUNS[name]()[0], pickled("values.pickle")["states"][name]
    state, _ = ps.fit(step, state, released_runs.batches(), steps=END, loggers=[])
    assert_trees_close(state, released_end(name)["state"])


@each_reader
def test_pickled_metrics_and_meters_are_those_of_today(suffix):
    old, new = pickled(f"values.{suffix}")["values"], released_runs.values()
    old, new = ({name: own[name] for name in own if name != "last batch"} for own in (old, new))
    assert_trees_close(old, new)
    assert structure(old) == structure(new)
    for kind in ("metrics", "run.meters"):
        assert_trees_close(*({n: float(v) for n, v in own[kind].items()} for own in (old, new)))


@pytest.mark.slow
def test_a_pickled_state_loads_in_a_process_that_has_not_imported_purestep(tmp_path):
    (tmp_path / "ends").write_bytes(unpacked("ends.pickle"))
    script = (
        "import pickle, sys; sys.path.append(sys.argv[2]); file = open(sys.argv[1], 'rb'); "
        "assert 'purestep' not in sys.modules; "
        "print(int(pickle.load(file)['phases']['state'].step))"
    )
    done = kit.python("-c", script, tmp_path / "ends", kit.TESTS / "checkpoint")
    assert done.stdout.split() == [str(END)]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("observed", "scaler/good_steps"),
        ("observed", "pending/sums/0.weight"),
        ("phases", "pending/first/sums/0.weight"),
        ("phases", "pending/second/sums/3.weight"),
        ("sparse-accumulated", "pending/used/words.weight"),
        ("population", "pending/sums/0.weight"),
        *((method, "pending/statistics/") for method in ("kfac", "psgd", "seng", "kbfgs")),
    ],
)
def test_the_runs_stopped_with_work_half_done(name, path):
    leaves = tree.named_leaves(pickled("values.pickle")["states"][name])
    assert any(leaf.any() for own, leaf in leaves.items() if own.startswith(path))


@pytest.mark.parametrize(
    ("name", "setting"), [("observed", "factor"), ("population", "factor"), ("phases", "lr")]
)
def test_the_plateaus_cut_after_the_runs_stopped(name, setting):
    before, after = pickled("values.pickle")["states"][name], released_end(name)["state"]
    assert (ps.optim.hyperparams(after)[setting] < ps.optim.hyperparams(before)[setting]).any()
