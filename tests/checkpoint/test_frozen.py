"""Frozen weights: left out of a checkpoint, kept once in a run's folder, and never written to."""

import os
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep._checkpoint import checkpoint, frozen, loading, tensor_file
from purestep._checkpoint.run_directory import RunDirectory
from purestep._hosts import ALONE
from purestep._values.state import with_roles


def state_of(base=0.0, *, dtype=torch.bfloat16, names=("base",), step=0, members=None):
    """With the sharing that ``init`` and ``stack`` give a frozen weight."""
    params = {
        "base": (torch.arange(12.0).view(3, 4) + base).to(dtype),
        "head": torch.ones(2) * step,
    }
    if members:
        params = {n: value.expand(members, *value.shape) for n, value in params.items()}
        params = {n: value if n in names else value.clone() for n, value in params.items()}
    ema = {n: value if n in names else value.float() + 1 for n, value in params.items()}
    seed = torch.arange(members) if members else 0
    state = ps.TrainState(params, ema=ema, step=step, seed=seed)
    return with_roles(state, non_persistent=(), frozen=names)


def into(like, folder):
    """Loads over ``like`` itself, as a resuming run does, and checks its frozen weights after."""
    weights = {name: (like.params[name], like.params[name].clone()) for name in like._frozen}
    loaded = loading.resume(*RunDirectory(folder, 3, ALONE).newest(like), like)[0]
    for weight, before in weights.values():
        assert torch.equal(weight, before)
    return loaded


def keys(folder):
    return {key for f in folder.glob("*.safetensors") for key in safetensors.torch.load_file(f)}


def stores(run_dir):
    return sorted((run_dir / "frozen").iterdir())


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: (state, [0.5])])
def test_what_is_left_out_comes_from_like_and_must_be_the_same(tmp_path, members, wrap):
    state = wrap(state_of(step=4, members=members))
    ps.save(tmp_path, state, frozen=False)
    assert not [key for key in keys(tmp_path) if "base" in key]
    assert_trees_equal(ps.load(tmp_path, wrap(state_of(members=members))), state)
    with pytest.raises(ps.CheckpointError, match=r"values of (0/)?params/base than.*before init"):
        ps.load(tmp_path, wrap(state_of(1.0, members=members)))


def test_a_tree_that_knows_of_no_frozen_weights_cannot_leave_them_out(tmp_path):
    with pytest.raises(TypeError, match="frozen=False needs a TrainState"):
        ps.save(tmp_path, state_of().params, frozen=False)


@pytest.mark.parametrize("members", [None, 3])
def test_a_whole_save_has_a_frozen_weight_once(tmp_path, members):
    ps.save(folder := tmp_path / "checkpoints/step-1", state := state_of(members=members))
    (file,) = folder.glob("*.safetensors")
    tensors = safetensors.torch.load_file(file)
    assert tensors["state/params/base"].shape == (3, 4) and "state/ema/base" not in tensors
    for like in (state_of(members=members), state_of(1.0, members=members)):
        assert_trees_equal(into(like, tmp_path), state)


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("base", [0.0, 1.0])
def test_a_run_shares_the_weights_of_like_only_if_they_match(tmp_path, members, is_whole, base):
    state, like = state_of(step=2, members=members), state_of(base, members=members)
    if is_whole:
        ps.save(tmp_path / "checkpoints/step-2", state)
    else:
        RunDirectory(tmp_path, 3, ALONE).save(state, {})
    loaded = into(like, tmp_path)
    assert_trees_equal(loaded, state)
    assert (loaded.params["base"] is like.params["base"]) == (base == 0)
    assert loaded.ema["base"] is loaded.params["base"]
    assert loaded.params["base"].untyped_storage().nbytes() == 24


def test_members_may_differ_in_a_frozen_weight(tmp_path):
    state = state_of(members=3)
    base = torch.stack([state_of(at % 2).params["base"] for at in range(3)])
    state = state.replace(params=state.params | {"base": base}, ema=state.ema | {"base": base})
    RunDirectory(tmp_path, 3, ALONE).save(state, {})
    assert_trees_equal(into(state_of(members=3), tmp_path), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("how", ["whole", "left out", "run"])
def test_a_weight_that_was_frozen_can_be_trained(tmp_path, dtype, how):
    if how == "run":
        RunDirectory(tmp_path, 3, ALONE).save(state_of(), {})
    else:
        ps.save(tmp_path, state_of(), frozen=how == "whole")
    # In bfloat16, the first value is still 0, and the others are whole numbers.
    like = state_of(
        0.001 * (torch.arange(4) > 0) if how == "left out" else 5, dtype=dtype, names=()
    )
    loaded, expected = ps.load(tmp_path, like, weights_only=True), torch.arange(12.0).view(3, 4)
    assert_trees_equal((loaded.params["base"], loaded.ema["base"]), (expected.to(dtype), expected))
    loaded.params["base"].zero_()
    assert torch.equal(loaded.ema["base"], expected)


def test_a_weight_that_was_trained_can_be_frozen_and_keeps_its_average(tmp_path):
    ps.save(tmp_path, trained := state_of(2.0, dtype=torch.float32, names=()))
    loaded = ps.load(tmp_path, like := state_of(), weights_only=True)
    assert_trees_equal(loaded.params["base"], trained.params["base"].bfloat16())
    assert_trees_equal(loaded.ema["base"], trained.ema["base"].bfloat16())
    assert_trees_equal(like, state_of())


def test_an_average_in_float32_of_an_earlier_format_becomes_the_weight_itself(tmp_path):
    old = state_of(names=())
    old = old.replace(ema=old.ema | {"base": old.params["base"].float()})
    ps.save(tmp_path / "checkpoints/step-1", old)
    loaded = into(like := state_of(), tmp_path)
    assert loaded.ema["base"] is loaded.params["base"] is like.params["base"]


def test_the_store_follows_the_frozen_weights_and_keeps_what_any_folder_needs(tmp_path):
    directory = RunDirectory(tmp_path, 1, ALONE)
    directory.save(state_of(names=("base", "head"), step=1), {})
    (first,) = stores(tmp_path)
    directory.save(state_of(step=2), {})  # one is unfrozen
    directory.write(tmp_path / "best/second", state_of(step=2), None)
    assert stores(tmp_path) == [first]
    (tmp_path / "frozen/frozen-0123456789ab.partial").touch()
    directory.save(state_of(1.0, step=3), {})
    assert len(stores(tmp_path)) == 2
    assert_trees_equal(ps.load(tmp_path / "best/second", state_of(7.0)), state_of(step=2))
    shutil.rmtree(tmp_path / "best")
    directory.save(state_of(1.0, step=4), {})
    assert len(stores(tmp_path)) == 1 and not first.exists()
    assert_trees_equal(into(state_of(), tmp_path), state_of(1.0, step=4))


def test_a_folder_outside_the_run_is_whole(tmp_path):
    RunDirectory(tmp_path / "run", 1, ALONE).write(tmp_path / "best", state_of(), None)
    assert_trees_equal(ps.load(tmp_path / "best", state_of(1.0)), state_of())


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_damaged_store_is_refused_and_is_not_needed_with_the_same_base(tmp_path, is_cut):
    RunDirectory(tmp_path, 3, ALONE).save(state_of(), {})
    (file,) = stores(tmp_path)
    file.write_bytes(file.read_bytes()[:-1] + (b"" if is_cut else b"\x07"))
    with pytest.raises(ps.CheckpointError, match="params/base"):
        ps.load(tmp_path, state_of(1.0))
    assert_trees_equal(ps.load(tmp_path, state_of()), state_of())


def test_a_complex_weight_comes_back_from_the_store(tmp_path):
    RunDirectory(tmp_path, 3, ALONE).save(state := state_of(1j, dtype=torch.complex64), {})
    assert_trees_equal(into(state_of(dtype=torch.complex64), tmp_path), state)


def test_a_weight_is_read_again_only_after_a_write(monkeypatch):
    digests, weight, reads, contents = frozen.Digests(), torch.ones(4), [], tensor_file.contents
    monkeypatch.setattr(tensor_file, "contents", lambda *a: reads.append(1) or contents(*a))
    before = digests.of(weight)
    assert digests.of(weight.detach()) == before and len(reads) == 1
    assert len({before, digests.of(weight.view(2, 2)), digests.of(weight.add_(1))}) == 3


class Adapted(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(512, 512).requires_grad_(False)
        self.down, self.up = nn.Linear(512, 8, bias=False), nn.Linear(8, 512, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_each_checkpoint_of_an_adapter_is_small_and_its_run_resumes_on_another_base(tmp_path):
    def train(seed, steps, run_dir):
        init, step = ps.make_step(Adapted(seed), kit.reconstruction, ps.optim.adamw(), ema=0.9)
        options = {"run_dir": run_dir, "checkpoint_every": 1, "keep": None} if run_dir else {}
        data = [torch.ones(2, 512)] * 9
        return ps.fit(step, init(), data, steps=steps, loggers=[], **options)[0]

    train(0, 2, tmp_path)
    assert_trees_equal(train(1, 4, tmp_path), train(0, 4, None))
    (store,) = stores(tmp_path)
    assert store.stat().st_nlink == 1
    sizes = [sum(map(os.path.getsize, f.iterdir())) for f in checkpoint.saved_steps(tmp_path)]
    assert len(sizes) == 4 and max(sizes) < 5 * 2 * 8 * 512 * 4


@pytest.mark.parametrize("members", [None, 3])
def test_a_run_says_once_that_it_keeps_its_own_base(tmp_path, caplog, members):
    RunDirectory(tmp_path, 3, ALONE).save(state_of(members=members), {})
    into(state_of(members=members), tmp_path)
    assert not caplog.messages
    into(state_of(1.0, members=members), tmp_path)
    for weights_only in (False, True):
        ps.load(tmp_path, state_of(1.0, members=members), weights_only=weights_only)
    assert len(caplog.messages) == 3
    assert all("has: params/base. " in told and "second copy" in told for told in caplog.messages)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_the_same_base_in_another_dtype_is_not_called_another(tmp_path, caplog, dtypes):
    RunDirectory(tmp_path, 3, ALONE).save(state_of(0.1, dtype=dtypes[0]), {})
    ps.load(tmp_path, state_of(0.1, dtype=dtypes[1]), weights_only=True)
    assert not caplog.messages


def test_a_base_that_has_lost_digits_is_refused_with_both_dtypes(tmp_path):
    ps.save(tmp_path, state_of(0.1, dtype=torch.float32), frozen=False)
    with pytest.raises(ps.CheckpointError, match="base is float32 there but bfloat16 here"):
        ps.load(tmp_path, state_of(0.1), weights_only=True)
