"""Real processes on loopback, against one process on the joined batches."""

import functools
import shutil
import sys

import pytest
import torch

import kit
import purestep as ps
import ranks_process
from kit import assert_trees_close, assert_trees_equal
from ranks_process import CASES, JITTED

# One worker runs the whole file, as the tests share their launches.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("parallel")]


def launch(size, folder, scenario, *arguments, restarts=0, check=True):
    script = kit.TESTS / "ranks_process.py", scenario, folder, *arguments
    return kit.torchrun(size, *script, restarts=restarts, check=check)


def results(size, folder):
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(size)]


alone = functools.cache(ranks_process.train)


@pytest.fixture(scope="module")
def surveys(tmp_path_factory):
    """One process stops a run for two to resume, and two for three."""
    folders = {size: tmp_path_factory.mktemp(f"ranks{size}") for size in (2, 3)}
    for name in ("sharded", "kfac"):
        ranks_process.train(name, steps=4, run_dir=folders[2] / "resume" / name)
    outputs = {2: launch(2, folders[2], "survey").stdout}
    shutil.copytree(folders[2] / "stopped", folders[3] / "resume")
    outputs[3] = launch(3, folders[3], "survey").stdout
    return {
        size: (results(size, folder), folder, outputs[size]) for size, folder in folders.items()
    }


@pytest.fixture(params=[2, 3])
def ranks(request, surveys):
    return surveys[request.param][0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_gloo_outlives_the_interpreter(surveys):
    # One that frees a tensor while Python is ending aborts a rank that had finished.
    names = (surveys[2][1] / "threads-1").read_text()
    assert names and "gloo" not in names


def assert_equals_one_process(found, name):
    expected, tolerance = alone(name), CASES[name][2]
    if tolerance > 1e-6:  # in half precision, a near tie may rank the other way
        found, expected = (
            run | {"history": [epoch["loss"] for epoch in run["history"]]}
            for run in (found, expected)
        )
    assert_trees_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("size", "name", "backend"),
    [
        *((size, name, None) for size in (2, 3) for name in CASES),
        *((3, n, "eager") for n in JITTED),
    ],
)
def test_ranks_equal_one_process_on_the_joined_batches(surveys, size, name, backend):
    ranks = surveys[size][0]
    assert_equals_one_process(ranks[0][name, backend], name)
    for other in ranks[1:]:
        assert_trees_equal(other[name, backend], ranks[0][name, backend])


def test_accumulating_calls_exchange_nothing(ranks):
    first, second, (sent,) = ranks[0]["collectives"]
    gradients = 4 * 6 + 6 + 6 * 3 + 3
    assert first == second == [] and gradients < sent < gradients + 20


def test_each_rank_holds_its_share_of_the_optimizer(ranks):
    for own in ranks:
        assert own["bytes"][0] / own["bytes"][1] == pytest.approx(1 / len(ranks), rel=0.01)


def test_uneven_data_nan_on_one_rank_and_a_stop_on_one_rank(ranks):
    for other in ranks[1:]:
        assert_trees_equal(other["uneven"], ranks[0]["uneven"])
    _, scaler, steps, history = ranks[0]["uneven"]
    assert (steps, float(scaler.scale), [epoch["skipped"] for epoch in history]) == (7, 16, [1, 1])


def test_ranks_draw_different_numbers(ranks):
    assert len({own["noise"] for own in ranks}) == len(ranks)


def test_evaluation_counts_each_of_11_examples_once(ranks):
    init, step = ranks_process.single()()
    expected = ps.evaluate(step.evaluate, init(), [kit.batch(11)]) | {"count": 11}
    assert all(own["evaluation"] == pytest.approx(expected) for own in ranks)
    assert all(own["packed"] == 5 for own in ranks)


def test_recomputed_statistics_are_those_of_all_ranks(ranks):
    for own in ranks:
        assert_trees_close(*own["recomputed"])


def test_one_rank_logs(surveys):
    _, folder, output = surveys[3]
    assert output.count("epoch 0 done") == 1 and len(list(folder.glob("uneven/events*"))) == 1


@pytest.mark.parametrize("name", ["sharded", "kfac"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(surveys, name, tmp_path):
    for size in (2, 3):
        assert_equals_one_process(surveys[size][0][0]["resumed", name], name)
    folder = shutil.copytree(surveys[2][1] / "stopped" / name, tmp_path / name)
    assert len(list(folder.glob("checkpoints/*4/*.safetensors"))) == 2  # each rank wrote its own
    assert_equals_one_process(ranks_process.train(name, run_dir=folder), name)


@pytest.mark.parametrize("backend", [pytest.param("none", marks=pytest.mark.smoke), "inductor"])
def test_a_killed_rank_and_a_restart_give_the_bits_of_an_unbroken_run(tmp_path, backend):
    done = launch(2, tmp_path, "interrupted", backend, "SIGKILL", restarts=1)
    assert "at step 5" in done.stdout
    for struck, whole in results(2, tmp_path):
        assert_trees_equal(struck, whole)


def test_a_signal_to_one_rank_saves_and_ends_all(tmp_path):
    done = launch(2, tmp_path, "interrupted", "none", "SIGTERM", check=False)
    assert (
        done.returncode
        and (tmp_path / "struck-run/checkpoints/step-00000008/manifest.json").exists()
    )


@pytest.mark.smoke
def test_a_rank_that_is_left_waiting_saves_what_it_has_and_says_what_is_lost(tmp_path):
    launch(2, tmp_path, "abandoned")
    notes, model, data = results(2, tmp_path)[0], kit.mlp(), kit.batches(6)
    joined = [kit.joined(data[at : at + 2]) for at in (0, 2, 4)]
    expected = kit.by_hand(model, kit.cross_entropy, lambda p: torch.optim.Adam(p, 0.01), joined)
    like = ps.make_step(model, kit.cross_entropy, ps.optim.adam(0.01))[0]()
    for name, weights_only in (("whole", False), ("sharded", True)):
        assert (
            f"at step 3, restarts from {tmp_path / name}/checkpoints/step-00000002" in notes[name]
        )
        assert ("weights_only=True" in notes[name]) == weights_only
        state = ps.load(tmp_path / name / "rescued-rank-0", like, weights_only=weights_only)
        kit.assert_matches(state, expected)
        assert int(state.step) == (0 if weights_only else 3)
