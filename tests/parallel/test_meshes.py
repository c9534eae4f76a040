"""Real processes on loopback that hold pieces of a model, against one that holds all of it."""

import functools
import json
import shutil

import mesh_kit
import pytest
import torch
from mesh_kit import CASES
from mesh_process import KINDS, MESHES, MOVED, MOVES, RUNS, resumed, stopped
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal
from purestep import optim

# One worker runs the whole file, as the tests share their launches.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("meshes")]
SCRIPT = kit.TESTS / "parallel" / "mesh_process.py"
alone = functools.cache(mesh_kit.train)


def launch(size, folder, scenario, *arguments, **options):
    done = kit.torchrun(size, SCRIPT, scenario, folder, *arguments, **options)
    files = (folder / f"{scenario}-{size}-{rank}.pt" for rank in range(size))
    return [torch.load(file, weights_only=False) for file in files], done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("meshes")


@pytest.fixture(scope="module")
def surveys(folder):
    for kind in KINDS:
        mesh_kit.language_model(kind).save_pretrained(folder / kind, max_shard_size="10KB")
    for case in MOVED:
        mesh_kit.train(case, steps=4, run_dir=stopped(folder, case, None))
    ps.save(
        folder / "narrow", ps.make_step(nn.Linear(4, 4, False), mesh_kit.loss_fn, optim.sgd())[0]()
    )
    return {size: launch(size, folder, "survey")[0] for size in (4, 2, 3)}


def assert_equals_one_process(found, case):
    expected, tolerance = alone(case), CASES[case][3]
    if tolerance > 1e-6:  # in half precision, a near tie may rank the other way
        found, expected = (
            run | {"history": [(epoch["loss"], epoch["skipped"]) for epoch in run["history"]]}
            for run in (found, expected)
        )
    assert_trees_close(found, expected, rtol=tolerance, atol=tolerance)


def test_the_reference_is_a_hand_written_loop():
    model, data = mesh_kit.net(), ps.data.batches(mesh_kit.texts(19), 9)
    adamw = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)

    def mean_loss(model, batch):
        loss = mesh_kit.loss_fn(model, batch)[0]
        return loss.total / loss.weight

    trained = kit.by_hand(model, mean_loss, adamw, [*data, *data], 0.3)
    assert_trees_close(dict(alone("plain")["weights"]), dict(trained.state_dict()))


@pytest.mark.parametrize(("size", "run"), [(n, run) for n in RUNS for run in RUNS[n]], ids=str)
@pytest.mark.filterwarnings("ignore:optim.custom gives")
def test_a_mesh_equals_one_process_on_the_joined_batches(surveys, size, run):
    first, *others = surveys[size]
    assert_equals_one_process(first[run], run[0])
    for other in others:
        assert_trees_equal(other[run], first[run])


@pytest.mark.parametrize("kind", KINDS)
def test_language_models_go_from_a_folder_through_any_mesh_into_a_folder(surveys, folder, kind):
    model, data = mesh_kit.language_model(kind), mesh_kit.language_batches()
    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    expected = kit.by_hand(model, lambda m, b: mesh_kit.next_token_loss(m, b).loss, sgd, data, 0.3)
    for sizes in (sizes for each in MESHES.values() for sizes in each):
        found = type(model).from_pretrained(folder / f"{kind} {sizes}")
        assert_trees_close(found.state_dict(), expected.state_dict(), rtol=0, atol=2e-6)


def test_lora_is_sliced_with_the_layers_that_it_adapts(surveys):
    model, sgd = mesh_kit.adapted(), functools.partial(torch.optim.SGD, lr=0.5)
    data = mesh_kit.language_batches()
    expected = kit.by_hand(model, lambda m, b: mesh_kit.next_token_loss(m, b).loss, sgd, data)
    # This loop is 5e-5 from itself in float64, and moves every adapter by more than 1e-3.
    assert_trees_close(surveys[2][1]["lora"], expected.state_dict(), rtol=0, atol=5e-5)


@pytest.mark.parametrize("case", MOVED)
@pytest.mark.parametrize(("source", "sizes"), [(a, b) for a in MOVES for b in MOVES[a]], ids=str)
def test_a_run_goes_on_with_any_other_mesh(surveys, folder, case, source, sizes):
    if sizes is None:
        found = resumed(folder, case, source, None)
    else:
        found = surveys[sizes[0] * sizes[1] * sizes[2]][0][case, source, sizes]
    assert_equals_one_process(found, case)


def test_a_run_holds_each_piece_once_and_frozen_ones_outside_its_checkpoints(surveys, folder):
    (saved,) = stopped(folder, "accumulation", (2, 2, 1)).glob("checkpoints/*4")
    keys = list(ps._checkpoint.storage.read(saved)[0])
    assert sorted(key for key in keys if key.endswith("params/blocks.0.up.weight")) == [
        f"rank/{rank}/params/blocks.0.up.weight" for rank in (0, 1)
    ]
    assert not [key for key in keys if "blocks.0.down" in key]


@pytest.mark.parametrize("fault", ["file", "frozen", "bit", "shape"])
def test_a_checkpoint_with_a_piece_amiss_is_refused(surveys, folder, tmp_path, fault):
    run = shutil.copytree(stopped(folder, "accumulation", (1, 2, 2)), tmp_path / "run")
    (saved,) = run.glob("checkpoints/*4")
    if fault == "file":
        next(saved.glob("*.safetensors")).unlink()
    elif fault == "shape":
        manifest = json.loads((saved / "manifest.json").read_text())
        manifest["values"]["spread"]["params/blocks.0.up.weight"]["shape"][0] += 4
        ps._checkpoint.storage.write_manifest(saved, manifest["files"], manifest["values"])
    else:
        file = next(run.glob("frozen/*.safetensors") if fault == "frozen" else saved.glob("t*"))
        content = file.read_bytes()
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ps.CheckpointError, match="frozen" if fault == "frozen" else "damaged"):
        ps.load(saved, mesh_kit.build("accumulation")[2]())


def test_weights_for_a_model_on_meta_do_not_depend_on_the_mesh(surveys):
    with torch.device("meta"):
        model = mesh_kit.Net()
    init, _ = ps.make_step(model, mesh_kit.loss_fn, optim.adam(), parallel=ps.parallel.mesh())
    for sizes in ((1, 4, 1), (1, 2, 2)):
        expected = ps.to_module(model, init(seed=3)).state_dict()
        assert_trees_equal(surveys[4][2]["from meta", sizes], expected)


def test_a_nan_in_one_ranks_piece_skips_the_update_on_all(surveys):
    assert all(rank["skipped"] for rank in surveys[4])


def test_a_rank_holds_a_quarter_of_the_state(surveys):
    layer = 4 * 64 * 65  # one is frozen; the others have two moments, an average and a sum
    for rank in surveys[4]:
        assert rank["bytes"] == pytest.approx((1 + 2 * 5) * layer / 4, rel=0.01)


def test_a_sparse_table_sends_only_the_rows_that_were_used(surveys):
    for sent, moved in (rank["rows"] for rank in surveys[2]):
        assert moved.tolist() == [0, 5, 10, 15] and 4 * 8 < sent < 100


def test_uncompiled_ranks_may_use_different_layers(surveys):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, 2) for name in "abc"})
    adamw, data = functools.partial(torch.optim.AdamW, lr=0.1), [torch.ones(2, 4)]
    expected = kit.by_hand(model, lambda m, x: (m.a(x).sum() + m.b(x).sum()) / 2, adamw, data)
    assert_trees_close(surveys[2][1]["branches"], expected.state_dict())


@pytest.mark.parametrize(("size", "backend"), [(4, "none"), (2, "inductor")])
def test_a_killed_rank_and_a_restart_give_the_bits_of_an_unbroken_run(tmp_path, size, backend):
    ranks, output = launch(size, tmp_path, "interrupted", backend, restarts=1)
    assert "at step 5" in output
    for struck, whole, uncompiled in ranks:
        assert_trees_equal(struck, whole)
        assert_trees_close(whole, uncompiled)
