"""Whatever is saved comes back with its bits, in files that safetensors itself reads."""

import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep import optim
from purestep._checkpoint import checkpoint, tensor_file
from purestep._values import tree


def awkward():
    """Random bytes as each dtype, which makes for NaN of every kind; and every sort of view."""
    noise = torch.randint(256, (6, 64), dtype=torch.uint8)
    dtypes = {*tensor_file._DTYPES.values(), torch.complex64, torch.complex128} - {torch.bool}
    base, waves = torch.randn(3, 4, 5, 6), torch.randn(5, 7, dtype=torch.complex64)
    return {str(dtype): noise.view(dtype) for dtype in dtypes} | {
        "flags": noise > 127,
        "zeros": torch.tensor([0.0, -0.0]),
        "scalar": torch.tensor(2**63 - 1),
        "empty": torch.ones(3, 0),
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "strided": base[1:, ::2].permute(3, 0, 2, 1),
        "expanded": base[0, 0, 0].expand(9, 6),
        "conjugate": waves.conj(),
    }


def as_bytes(tensors):
    def raw(tensor):
        return tensor.resolve_conj().flatten().clone(memory_format=torch.contiguous_format)

    return {name: raw(tensor).view(torch.uint8) for name, tensor in tensors.items()}


@pytest.mark.parametrize("block", [16, 100, tensor_file.BLOCK_BYTES])
def test_every_dtype_and_view_comes_back_in_blocks_of_any_size(tmp_path, monkeypatch, block):
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", block)
    tensors = awkward()
    ps.save(tmp_path, tensors)
    loaded = ps.load(tmp_path, tree.map_tensors(torch.zeros_like, tensors))
    assert_trees_equal(as_bytes(loaded), as_bytes(tensors))
    assert loaded["channels last"].stride() == tensors["channels last"].stride()

    theirs = safetensors.torch.load_file(next(tmp_path.glob("*.safetensors")))
    theirs = {key.removeprefix("state/"): tensor for key, tensor in theirs.items()}
    assert_trees_equal(as_bytes(theirs), as_bytes(tensors))
    for name, tensor in tensors.items():
        if not tensor.is_complex():
            assert (theirs[name].dtype, theirs[name].shape) == (tensor.dtype, tensor.shape)


def kept(folder, value):
    checkpoint.write(folder, {}, value)
    return checkpoint.read(folder).run()


ROWS = [{"b": -0.0, "a": at / 7} | ({"c": -float("inf")} if at % 3 else {}) for at in range(40)]


@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        [*ROWS, {}, {"a": kit.NAN, "b": 1.0}],
        [*ROWS, {"a": 2**60 + 1}],
        [*ROWS, {"a": "text"}],
        [{(1, "x"): 0.5}] * 20,
        [{}] * 20,
        [at / 7 for at in range(40)],
        [0.5] * 20 + [True, 2**70],
        [np.float32(0.1), np.float16(kit.NAN), np.uint8(255), np.int64(2**62 + 1)],
    ],
)
def test_a_hooks_values_keep_their_types_and_their_order(tmp_path, value):
    assert repr(kept(tmp_path, value)) == repr(value)


@pytest.mark.parametrize("tensor", [torch.ones(2, device="meta"), torch.eye(2).to_sparse()])
def test_a_tensor_that_cannot_be_stored_is_named(tmp_path, tensor):
    with pytest.raises(TypeError, match="odd.* holds a tensor that a checkpoint cannot store"):
        ps.save(tmp_path / "never", {"odd": tensor})
    assert not (tmp_path / "never").exists()


class Waves(ps.metrics.Meter):
    total: torch.Tensor

    def compute(self):
        return self.total.abs()


def test_a_complex_meter_keeps_its_imaginary_part():
    meters = [Waves(torch.tensor(value)) for value in (1 + 1j, 2 + 3j)]
    assert float(meters[0].merge(meters[1])) == 5
    assert ps.evaluate(lambda state, meter: {"it": meter}, ps.TrainState({}), meters) == {"it": 5}


class Cached(nn.Linear):
    def __init__(self, fill, length=3, persistent=False):
        super().__init__(4, 3, dtype=torch.float64)
        self.register_buffer("level", torch.tensor(float(fill)))
        if length:
            self.register_buffer("table", torch.full((length,), float(fill)), persistent=persistent)


def averaging(model):
    return ps.make_step(model, kit.cross_entropy, optim.sgd(0.1), ema=0.0)


MAKERS = {
    "init": lambda init, step: init(),
    "stepped": lambda init, step: kit.run(step, init(), kit.batches(1)),
    "compiled": lambda init, step: kit.run(kit.traced(step, donate=True), init(), kit.batches(2)),
    "pickled": lambda init, step: pickle.loads(pickle.dumps(init().to("cpu").clone())),
    "unstacked": lambda init, step: ps.unstack(ps.stack([init(), init()]))[1],
}


@pytest.mark.parametrize(
    ("saved_length", "length", "maker"),
    [(3, 5, "init"), (0, 3, "init"), (3, 0, "init"), *((3, 3, maker) for maker in MAKERS)],
)
def test_the_weights_alone_are_what_load_state_dict_takes(tmp_path, saved_length, length, maker):
    source, target = Cached(1, saved_length), Cached(2, length)
    ps.save(tmp_path, averaging(source)[0]())
    loaded = ps.load(tmp_path, MAKERS[maker](*averaging(target)), weights_only=True)
    target.load_state_dict(source.state_dict())
    kit.assert_matches(loaded, target, rtol=0, atol=0)
    assert_trees_equal(loaded.ema, loaded.params | loaded.buffers)


def by_hand(model):
    return ps.TrainState(dict(model.named_parameters()), buffers=dict(model.named_buffers()))


@pytest.mark.parametrize("knowing", ["checkpoint", "state"])
def test_it_is_enough_that_one_side_knows_which_buffers_last(tmp_path, knowing):
    source, target = Cached(1), Cached(2)
    makers = [by_hand, lambda model: ps.init_state(model, optim.sgd())]
    save, like = makers if knowing == "state" else reversed(makers)
    ps.save(tmp_path, save(source))
    loaded = ps.load(tmp_path, like(target), weights_only=True)
    target.load_state_dict(source.state_dict())
    kit.assert_matches(loaded, target, rtol=0, atol=0)


def test_a_model_that_differs_only_in_what_lasts_is_not_taken_for_the_other(tmp_path):
    ps.save(tmp_path, averaging(Cached(1, persistent=True))[0]())
    for persistent, expected in ((False, 2), (True, 1)):
        like = MAKERS["compiled"](*averaging(Cached(2, persistent=persistent)))
        assert ps.load(tmp_path, like, weights_only=True).buffers["table"][0] == expected


def test_a_whole_load_brings_back_a_buffer_that_does_not_last(tmp_path):
    saved = averaging(Cached(1))[0]()
    ps.save(tmp_path, saved)
    assert_trees_equal(ps.load(tmp_path, averaging(Cached(2))[0]()), saved)


def test_a_state_that_was_built_by_hand_still_goes_with_one_from_init():
    state = ps.init_state(Cached(1), optim.sgd())
    rebuilt = ps.TrainState(state.params, buffers=state.buffers, opt_state=state.opt_state)
    for one, other in ((state, rebuilt), (rebuilt, state)):
        assert tree.flatten(one)[1] == tree.flatten(other)[1]
        assert_trees_equal(tree.map_tensors(torch.maximum, one, other), state)
