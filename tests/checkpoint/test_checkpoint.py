import errno
import itertools
import json
import os
import pathlib
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal, batches, cross_entropy, mlp
from purestep import optim
from purestep._checkpoint import storage

INIT, STEP = ps.make_step(mlp(), cross_entropy, optim.adam())


def fit(run_dir, steps, **options):
    return ps.fit(
        STEP,
        INIT(),
        batches(20),
        steps=steps,
        run_dir=run_dir,
        loggers=[],
        **{"checkpoint_every": 2} | options,
    )[0]


def names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def test_the_files_are_safetensors_and_json_keyed_by_path(tmp_path):
    ps.save(tmp_path, INIT(1))
    ps.save(tmp_path, INIT(2))
    manifest, tensors = sorted(tmp_path.iterdir())
    assert json.loads(manifest.read_text())["version"] == 4
    assert torch.equal(
        safetensors.torch.load_file(tensors)["state/params/0.weight"], INIT().params["0.weight"]
    )
    assert int(ps.load(tmp_path, INIT()).seed) == 2


def test_any_dtype_shared_memory_and_plain_values_survive(tmp_path):
    base = torch.randn(4, 4)
    values = {"views": [base, base.T, base[0]], "half": base.bfloat16(), "flags": base > 0}
    values |= {
        "complex": base.to(torch.complex128),
        "empty": torch.ones(0, 2),
        "plain": (1, kit.NAN, "é"),
    }
    ps.save(tmp_path, values)
    assert_trees_equal(ps.load(tmp_path, values), values, nan_at="plain/1")


def test_only_the_last_n_are_kept(tmp_path):
    fit(tmp_path, 9, keep=2)
    assert names(tmp_path) == ["step-00000008", "step-00000009"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_kill_or_a_full_disk_at_each_write_leaves_the_newest_whole_checkpoint(
    tmp_path, monkeypatch, failure
):
    expected = {step: fit(None, step, checkpoint_every=None) for step in (2, 4)}
    writers = [
        (os, "replace"),
        (os, "fsync"),
        (os, "unlink"),
        (os, "rmdir"),
        (os, "mkdir"),
        (pathlib.Path, "write_text"),
        (storage.tensor_file, "write"),
    ]
    fit(tmp_path / "start", 2)
    found = set()
    for allowed in itertools.count():
        folder, count = (
            shutil.copytree(tmp_path / "start", tmp_path / str(allowed)),
            itertools.count(),
        )

        def failing(name, real, allowed=allowed, count=count):
            def call(*arguments, **options):
                if next(count) < allowed:
                    return real(*arguments, **options)
                if name in ("write_text", "write"):  # a torn write
                    pathlib.Path(arguments[0]).write_bytes(b'{"for')
                raise failure  # from here on nothing works, so no clean-up runs either

            return call

        with monkeypatch.context() as patch:
            for owner, name in writers:
                patch.setattr(owner, name, failing(name, getattr(owner, name)))
            try:
                fit(folder, 4, keep=1)
                break
            except (Killed, OSError):
                pass
        loaded = ps.load(folder, like=INIT())
        found.add(int(loaded.step))
        assert_trees_equal(loaded, expected[int(loaded.step)])
        assert_trees_equal(fit(folder, 4, keep=1), expected[4])
    assert found == {2, 4} and allowed > 8


def tensor_file(folder):
    return next(folder.glob("*.safetensors"))


def flip_last_bit(folder):
    raw = tensor_file(folder).read_bytes()
    tensor_file(folder).write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))


def edit(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def link_outside(folder):
    path = tensor_file(folder)
    path.symlink_to(path.rename(folder.parent.parent / "elsewhere"))


DAMAGE = {
    "truncated": lambda folder: os.truncate(tensor_file(folder), 100),
    "does not match its checksum": flip_last_bit,
    "is missing": lambda folder: tensor_file(folder).unlink(),
    "not whole JSON": lambda folder: os.truncate(folder / "manifest.json", 40),
    "manifest does not match": lambda folder: edit(folder, values={}),
    "outside its own files": lambda folder: edit(folder, files={"../secret.safetensors": {}}),
    "leads outside": link_outside,
    "deeper than 128": lambda folder: (folder / "manifest.json").write_text("[" * 100_000),
    "larger than 64 MiB": lambda folder: os.truncate(folder / "manifest.json", 2**32),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_a_run_falls_back(tmp_path, problem):
    fit(tmp_path, 4)
    newest = tmp_path / "checkpoints/step-00000004"
    DAMAGE[problem](newest)
    with pytest.raises(ps.CheckpointError, match=problem):
        ps.load(newest, INIT())
    with pytest.warns(ps.PurestepWarning, match="Falling back to .*step-00000002"):
        state = fit(tmp_path, 3, keep=1)
    assert_trees_equal(state, fit(None, 3, checkpoint_every=None))
    assert names(tmp_path) == ["damaged-step-00000004", "step-00000003"]


@pytest.mark.parametrize(
    "name",
    [
        "step-1000/model.pt",
        "step-00001000/model.pt",
        "step-00000002/exported/model.safetensors",
        "step-00000001/manifest.json",
        "damaged-step-00000004/notes.txt",
    ],
)
def test_a_run_deletes_no_file_that_it_did_not_write(tmp_path, name):
    fit(tmp_path, 4)
    (tmp_path / "checkpoints/step-00000004/manifest.json").write_text("{")
    own = tmp_path / "checkpoints" / name
    own.parent.mkdir(parents=True, exist_ok=True)
    own.write_text('"mine"')
    with pytest.warns(ps.PurestepWarning, match="Falling back"):
        fit(tmp_path, 8, keep=1)
    assert own.read_text() == '"mine"'
    left = tmp_path.glob("checkpoints/step-*/tensors-*")
    assert [path.parent.name for path in left] == ["step-00000008"]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_again(tmp_path):
    fit(tmp_path, 2)
    flip_last_bit(tmp_path / "checkpoints/step-00000002")
    with pytest.raises(ps.CheckpointError, match="No checkpoint"):
        fit(tmp_path, 4)


def test_a_newer_format_is_neither_read_nor_skipped_nor_overwritten(tmp_path):
    fit(tmp_path, 4)
    newest = tmp_path / "checkpoints/step-00000004"
    edit(newest, version=storage.VERSION + 1)
    for attempt in (lambda: fit(tmp_path, 6), lambda: ps.save(newest, INIT())):
        with pytest.raises(ps.CheckpointError, match="Upgrade purestep"):
            attempt()


def test_foreign_files_are_refused(tmp_path):
    torch.save({}, tmp_path / "model.pt")
    for path in (tmp_path, tmp_path / "model.pt"):
        with pytest.raises(ps.CheckpointError, match="not a purestep checkpoint"):
            ps.load(path, INIT())


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ps.CheckpointError, match="another program's"):
        ps.save(tmp_path, INIT())


def test_a_missing_folder_is_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        ps.load(tmp_path / "nowhere", INIT())


def test_another_models_checkpoint_lists_the_leaves(tmp_path):
    ps.save(tmp_path, INIT())
    other = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 3)).double()
    with pytest.raises(ps.CheckpointError) as caught:
        ps.load(tmp_path, ps.init_state(other, optim.adam()))
    for part in (
        "params/0.weight is float64[6, 4] there but float64[7, 4] here",
        "params/1.bias is missing",
        "params/2.bias is extra",
    ):
        assert part in str(caught.value)


def test_weights_alone_load_into_another_optimizers_state(tmp_path):
    trained = fit(tmp_path, 3)
    fresh = ps.make_step(mlp(), cross_entropy, optim.sgd(0.1, 0.9), ema=0.9)[0]()
    loaded = ps.load(tmp_path, fresh, weights_only=True)
    assert_trees_equal(loaded, fresh.replace(params=trained.params, ema=trained.params))


def test_two_runs_cannot_share_a_folder(tmp_path):
    script = (
        "import sys, pathlib; from purestep._checkpoint.run_directory import locked; "
        "locked(pathlib.Path(sys.argv[1])).__enter__()"
    )
    errors = []

    def intrude(run):
        with pytest.raises(RuntimeError, match="Another run is using"):
            fit(tmp_path, 1)
        errors.append(kit.python("-c", script, tmp_path, check=False).stderr)

    fit(tmp_path, 1, hooks=[intrude])
    assert "Another run is using" in errors[0]
    assert int(fit(tmp_path, 2).step) == 2
