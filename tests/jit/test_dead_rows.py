"""A step that leaves out dead rows gives the results of one that computes them."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import kit
import padded
import purestep as ps
from padded import KERNELS, LOSSES, MASKS, MIXERS, PADDINGS, Tokens, padded_batch
from purestep._jit import passes
from purestep._jit.passes.channels_last import keep_channels_last
from purestep._jit.rows import call, chunks
from purestep._jit.rows.terms import Host

DECODER = [(padded.fused, padded.causal), "rms norm", (padded.fused, padded.causal), "gate"]


@pytest.fixture
def packs(monkeypatch):
    """However little it pays."""
    monkeypatch.setattr(call, "FEWEST_MULTIPLICATIONS", {"cpu": 0, "cuda": 0})


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEWEST_CLASSES", 11)
    monkeypatch.setattr(chunks, "LOGITS_IN_A_CHUNK", 1)
    monkeypatch.setattr(chunks, "FEWEST_ROWS", {"cpu": 4, "cuda": 4})


def built(parts, loss_fn, **options):
    torch.manual_seed(0)
    return ps.make_step(Tokens(parts), loss_fn, ps.optim.sgd(0.1, 0.9), **options)


def share_saved(parts, loss_fn, kinds, size=4, length=7, dynamic=False, **options):
    init, step = built(parts, loss_fn)
    data = [padded_batch(kind, size, length, seed) for seed, kind in enumerate(kinds)]
    ours, theirs, saved = kit.with_and_without_dead_rows(
        step, init(), data, dynamic=dynamic, **options
    )
    # A step without any label reports NaN, as its meters are empty.
    kit.assert_trees_close(ours, theirs, atol=1e-10, rtol=1e-9, nan_at="1/*")
    return saved


part = st.sampled_from(sorted(MIXERS)) | st.tuples(*map(st.sampled_from, (KERNELS, MASKS)))
models = st.lists(part, min_size=1, max_size=3), st.sampled_from(LOSSES), st.permutations(PADDINGS)


@settings(max_examples=8)
@given(*models, st.sampled_from([1, 4]), st.sampled_from([None, 8]))
def test_generated_models_and_masks(parts, loss_fn, kinds, size, buckets):
    with mock.patch.dict(call.BUCKETS, cpu=buckets):
        share_saved(parts, loss_fn, kinds, size)


@pytest.mark.parametrize(
    ("loss_fn", "kernel"),
    [
        (padded.labelled, padded.fused),
        (padded.shifted, padded.fused),
        (padded.preference, padded.fused),
        (padded.shifted, padded.fused_with_a_bias),
        (padded.labelled, padded.fused_with_a_bias),
    ],
)
def test_rows_that_fill_a_bucket_are_computed_like_any_other(loss_fn, kernel, monkeypatch):
    monkeypatch.setitem(call.BUCKETS, "cpu", 4)
    parts = [(kernel, padded.causal), "unit length"] * 2  # which makes NaN of zeros
    assert share_saved(parts, loss_fn, ["left", "holes", "right", "one token"]) > 0.2


@pytest.mark.slow
@settings(max_examples=6)
@given(*models)
def test_generated_models_with_free_sizes(parts, loss_fn, kinds):
    share_saved(parts, loss_fn, kinds, size=5, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", LOSSES[:-1])
def test_each_loss_saves_work_and_runs_in_chunks(loss_fn, small_chunks):
    assert share_saved(DECODER, loss_fn, ["none", "left", "one token"]) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 9])  # fewer rows than tokens in each, and more
@pytest.mark.parametrize("loss_fn", LOSSES)
def test_dynamic_sizes_save_as_much_as_fixed_ones(loss_fn, size):
    fixed, free = (
        share_saved(DECODER[:2], loss_fn, ["right"], size=size, dynamic=dynamic)
        for dynamic in (False, True)
    )
    assert free == pytest.approx(fixed)


def test_dropout_in_attention_saves_as_much_with_dynamic_sizes():
    parts = ["gate", (padded.with_dropout, padded.causal)]
    fixed, free = (
        share_saved(parts, padded.labelled, ["right"], size=5, dynamic=dynamic)
        for dynamic in (False, True)
    )
    assert free == pytest.approx(fixed)


@pytest.mark.parametrize("mixer", ["batch norm", "mean of all", "running sum"])
def test_padding_that_matters_is_computed(mixer):
    assert 0 < share_saved(["gate", mixer], padded.labelled, ["right", "one token"]) < 0.6


class Patches(torch.nn.Module):
    """A vision transformer that classifies by its first token."""

    def __init__(self):
        super().__init__()
        self.patches = torch.nn.Conv2d(3, 8, 2, stride=2)
        self.block = torch.nn.TransformerEncoderLayer(8, 2, 32, dropout=0.0, batch_first=True)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, images):
        return self.head(self.block(self.patches(images).flatten(2).mT)[:, 0])


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_rows_are_dead_after_a_convolution_with_its_channels_last(backend, monkeypatch):
    if backend == "eager":
        with_layouts = (*passes.FOR_EVERY_BACKEND, keep_channels_last)
        monkeypatch.setattr(passes, "FOR_EVERY_BACKEND", with_layouts)
    torch.manual_seed(0)
    init, step = ps.make_step(Patches().double(), kit.cross_entropy, ps.optim.sgd(0.1))
    data = [(torch.randn(4, 3, 6, 6).double(), torch.randint(3, (4,))) for _ in range(2)]
    options = {"backend": backend, "dynamic": False}
    (ours, _), _, saved = kit.with_and_without_dead_rows(step, init(), data, **options)
    kit.assert_trees_close(ours, kit.run(step, init(), data), atol=1e-10, rtol=1e-9)
    assert saved > 0.3


@pytest.mark.parametrize("kernel", [padded.fused_with_a_bias, padded.filled])
def test_a_query_that_a_finite_bias_blinds_attends_to_all(kernel):
    share_saved([(kernel, padded.causal)], padded.first_token, ["left", "holes"])


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_bias_that_cudnn_gets_saves_as_much_as_a_boolean_mask(side, monkeypatch):
    def as_for_cudnn(query, key, value, shown):
        return padded.fused(query, key, value, torch.where(shown, 0, -65504).to(query.dtype))

    monkeypatch.setitem(call.BUCKETS, "cpu", 8)  # so that padding fills the count up
    with_a_bias, with_a_mask = (
        share_saved([(kernel, padded.causal)] * 3, padded.labelled, [side], size=8, length=64)
        for kernel in (as_for_cudnn, padded.fused)
    )
    assert with_a_bias == with_a_mask


def test_recomputing_keeps_the_results():
    assert share_saved(DECODER, padded.shifted, ["right", "one token"], memory_budget=0) > 0.5


def test_accumulation_evaluation_and_resuming(packs, tmp_path):
    data = [padded_batch(kind, seed=seed) for seed, kind in enumerate(PADDINGS)]

    def fitted(wrap, **options):
        init, step = built(DECODER, padded.with_accuracy, accumulate=2)
        fast = wrap(step)
        return fast, *ps.fit(fast, init(), data, val_data=data, loggers=[], **options)

    def fixed(step):
        return kit.traced(step, donate=True, dynamic=False)

    (fast, state, history), (_, eager, expected) = fitted(fixed), fitted(lambda step: step)
    assert (fast.compilations, fast.evaluate.compilations) == (2, 1)
    kit.assert_trees_close((state, kit.untimed(history)), (eager, kit.untimed(expected)))
    fitted(fixed, steps=3, run_dir=tmp_path)
    kit.assert_trees_equal(fitted(fixed, run_dir=tmp_path)[1], state)


class Largest(TorchDispatchMode):
    """The most elements in a tensor that passes a test."""

    def __init__(self, counts=lambda tensor: True):
        super().__init__()
        self.counts, self.elements = counts, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view and self.counts(result):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("loss_fn", [x for x in LOSSES[:-1] if x is not padded.first_token])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_logits_never_exist_whole(loss_fn, dynamic, packs, small_chunks, monkeypatch):
    rows, whole_loop = [], chunks.Loop.__call__

    def noting(loop, *arguments):
        run = loop._run
        with monkeypatch.context() as patch:
            patch.setattr(loop, "_run", lambda x: rows.append(x[-1]) or run(x))
            return whole_loop(loop, *arguments)

    monkeypatch.setattr(chunks.Loop, "__call__", noting)
    init, step = built(["gate"], loss_fn)
    fast, state, batch = kit.traced(step, dynamic=dynamic), init(), padded_batch("none", 8)
    fast(state, batch)
    with Largest(lambda x: x.shape[-1:] == (padded.WORDS,)) as outside:
        fast(state, batch)
    assert outside.elements <= padded.WIDTH * padded.WORDS and 0 < max(rows) <= 4


@pytest.mark.parametrize("mask", [padded.causal, padded.window, padded.padding])
def test_the_hosts_work_is_linear_in_the_length(mask, packs, monkeypatch):
    init, step = built([(padded.fused, mask)], padded.labelled)
    largest, index = Largest(), Host.index

    def watched(host, rows):
        largest.elements = max(largest.elements, *(x.numel() for x in host.values.values()))
        with largest:
            return index(host, rows)

    monkeypatch.setattr(Host, "index", watched)
    kit.traced(step, dynamic=False)(init(), padded_batch("right", 2, 100))
    assert 200 <= largest.elements <= 600


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, ps.Precision(torch.bfloat16)])
def test_through_inductor_with_varying_lengths(precision, packs, small_chunks):
    model = Tokens(DECODER).float()
    init, step = ps.make_step(model, padded.shifted, ps.optim.sgd(0.1), precision=precision)
    data = [padded_batch(kind, 5, 7 + 2 * n, seed=n) for n, kind in enumerate(PADDINGS)]
    fast = ps.jit(step, donate=True, strict=True)
    ours, theirs = (kit.run(one, init(), data).params for one in (fast, step))
    kit.assert_trees_close(ours, theirs, atol=2e-2 if precision else 1e-5)
    assert fast.compilations == 1
