"""On a GPU too a step leaves out dead rows, and is still replayed with no wait for the device."""

import pytest
import torch
import transformers

import kit
import purestep as ps
from padded import padded_batch
from purestep._jit.rows import call, chunks
from purestep._values.host_copies import on_the_host

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WORDS = 40


@pytest.fixture(autouse=True)
def packs_in_chunks(monkeypatch):
    monkeypatch.setitem(call.FEWEST_MULTIPLICATIONS, "cuda", 0)
    monkeypatch.setitem(chunks.FEWEST_ROWS, "cuda", 8)
    monkeypatch.setattr(chunks, "FEWEST_CLASSES", WORDS)
    monkeypatch.setattr(chunks, "LOGITS_IN_A_CHUNK", 1)


def training(kind, precision=None, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = kind.config_class(vocab_size=WORDS, num_attention_heads=2, **sizes, **settings)
    model = kind(config).cuda().train()
    return ps.make_step(model, lambda m, b: m(**b).loss, ps.optim.sgd(0.1), precision=precision)


def chats(*paddings, length=13):
    """They reach the device as they do in `fit`."""
    names = {"words": "input_ids", "mask": "attention_mask", "labels": "labels"}
    made = [padded_batch(kind, 4, length, seed, WORDS) for seed, kind in enumerate(paddings)]
    renamed = [{names[key]: value for key, value in batch.items()} for batch in made]
    return list(ps.data.prefetch(renamed, "cuda"))


@pytest.mark.parametrize("kind", [transformers.LlamaForCausalLM, transformers.BertForMaskedLM])
def test_the_same_results_with_less_work(kind):
    init, step = training(kind)  # BERT has dropout
    data = chats("left", "none", "right")
    ours, theirs, saved = kit.with_and_without_dead_rows(step, init(), data, cuda_graphs=False)
    kit.assert_trees_close(ours, theirs, atol=1e-5)
    assert saved > 0.25


def test_the_same_results_in_16_bits():
    """From Hopper on, torch then picks cuDNN's attention, whose results have other shapes."""
    precision = ps.Precision(torch.bfloat16)
    init, step = training(transformers.LlamaForCausalLM, precision, use_cache=False, head_dim=64)
    data = chats("left", "none", "right", length=64)
    ours, theirs, saved = kit.with_and_without_dead_rows(step, init(), data, cuda_graphs=False)
    kit.assert_trees_close(ours, theirs, atol=2e-3)
    assert saved > 0.1


@pytest.mark.parametrize("precision", [None, ps.Precision(torch.bfloat16)])
def test_other_counts_of_rows_share_a_recording(precision, replays):
    init, step = training(transformers.LlamaForCausalLM, precision, use_cache=False)
    data = chats(*["right"] * 10)
    fast = ps.jit(step, donate=True, strict=True)
    state = kit.run(fast, init(), data[:4])
    torch.cuda.set_sync_debug_mode("error")
    try:
        state = kit.run(fast, state, data[4:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = kit.run(step, init(), data).params
    kit.assert_trees_close(state.params, expected, atol=2e-2 if precision else 1e-4)
    assert fast.compilations == 1 and len(replays) >= 5


def test_a_batch_that_is_edited_on_the_device_is_read_there():
    (batch,) = chats("right")
    batch["labels"].fill_(3)
    assert on_the_host(batch["labels"]).eq(3).all()


def test_a_loader_may_refill_its_own_tensor():
    own = torch.ones(3, dtype=torch.int64)
    (sent,) = ps.data.prefetch([own], "cuda")
    own.zero_()
    assert on_the_host(sent).tolist() == [1, 1, 1]
