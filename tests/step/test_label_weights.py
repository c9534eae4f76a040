"""Micro-batches with unequal numbers of labels give the joined batch's result, or a warning."""

import copy
import dataclasses
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import kit
import purestep as ps
from kit import assert_matches, assert_trees_close, run
from purestep import optim

LENGTHS = torch.tensor([6, 5, 6, 2, 3])
BERT = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 8, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT2 = {"vocab_size": 11, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
GPT2 |= {"attn_pdrop": 0.0}
BART = {"vocab_size": 11, "d_model": 8, "dropout": 0.0, "max_position_embeddings": 8}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}


def padded(classes=11):
    tokens = torch.randint(3, 11, (5, 6), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < LENGTHS[:, None]).long()
    labels = (tokens % classes).masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def halves(batch):
    return [{name: rows[part] for name, rows in batch.items()} for part in (slice(3), slice(3, 5))]


# name: (the model's class, its configuration's, the settings, the labels)
MODELS = {
    "causal": ("GPT2LMHeadModel", "GPT2Config", GPT2, padded()["labels"]),
    "causal, with no shift": ("BartForCausalLM", "BartConfig", BART, padded()["labels"]),
    "masked": ("BertForMaskedLM", "BertConfig", BERT, padded()["labels"]),
    "seq2seq": ("BartForConditionalGeneration", "BartConfig", BART, padded()["labels"]),
    "tokens": ("BertForTokenClassification", "BertConfig", BERT, padded(2)["labels"]),
    "sequences": (
        "BertForSequenceClassification",
        "BertConfig",
        BERT | {"problem_type": "single_label_classification"},
        torch.tensor([0, 1, 1, -100, 0]),
    ),
    "regression": (
        "BertForSequenceClassification",
        "BertConfig",
        BERT | {"num_labels": 1, "problem_type": "regression"},
        torch.arange(5.0),
    ),
}


def own_output(model, batch):
    return model(**batch)


def assert_equals_joined(model, loss_fn, whole, parts, wrap=lambda step: step):
    def bare(model, batch):
        return loss_fn(model, batch).loss

    init, step = ps.make_step(model, loss_fn, optim.sgd(1.0), accumulate=len(parts))
    expected = kit.by_hand(model, bare, lambda p: torch.optim.SGD(p, 1.0), [whole])
    assert_matches(run(wrap(step), init(), parts), expected, atol=1e-5, rtol=1e-4)
    loss = bare(copy.deepcopy(model).eval(), whole).item()
    assert ps.evaluate(wrap(step).evaluate, init(), parts)["loss"] == pytest.approx(loss, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_hugging_face_output_is_weighted_by_the_labels_that_count(name):
    import transformers

    kind, config, settings, labels = MODELS[name]
    model = getattr(transformers, kind)(getattr(transformers, config)(**settings))
    whole = padded() | {"labels": labels}
    assert_equals_joined(model, own_output, whole, halves(whole))


def test_labels_that_the_loss_makes_itself_count_too():
    import transformers

    def loss_fn(model, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model["lm"](**batch, labels=labels)

    model = nn.ModuleDict({"lm": transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2))})
    whole = {name: rows for name, rows in padded().items() if name != "labels"}
    assert_equals_joined(model, loss_fn, whole, halves(whole))


def tagger():
    return nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11))


def mean_over_tokens(model, batch, **options):
    return F.cross_entropy(model(batch["input_ids"]).mT, batch["labels"], **options)


def as_output(loss_fn, **options):
    return lambda model, batch: types.SimpleNamespace(loss=loss_fn(model, batch, **options))


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"weight": torch.arange(1.0, 12.0)}])
def test_any_output_is_weighted_as_its_cross_entropy_is(options):
    loss_fn = as_output(mean_over_tokens, **options)
    assert_equals_joined(tagger(), loss_fn, padded(), halves(padded()))


def test_a_label_other_than_minus_100_may_be_the_ignored_one():
    whole = padded() | {"labels": padded()["labels"].clamp(min=0)}
    assert_equals_joined(
        tagger(), as_output(mean_over_tokens, ignore_index=0), whole, halves(whole)
    )


def test_a_micro_batch_without_labels_is_empty_and_spoils_nothing(wrap):
    whole = padded()
    whole["labels"][3:] = -100
    assert_equals_joined(tagger(), as_output(mean_over_tokens), whole, halves(whole)[::-1], wrap)


@dataclasses.dataclass
class CausalLMOutput:
    loss: torch.Tensor


def test_a_loss_that_shows_no_cross_entropy_goes_by_the_labels():
    def fused(model, batch):
        labels = batch["labels"][:, 1:]
        chances = model(batch["input_ids"][:, :-1]).log_softmax(-1)
        picked = chances.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return CausalLMOutput(-(picked * (labels >= 0)).sum() / (labels >= 0).sum())

    assert_equals_joined(tagger(), fused, padded(), halves(padded()))


def test_a_checkpointed_loss_runs_no_more_often_for_being_weighed():
    calls = []

    def counted(model, batch):
        calls.append(None)
        return mean_over_tokens(model, batch)

    loss_fn = as_output(lambda m, b: checkpoint(counted, m, b, use_reentrant=False))
    init, step = ps.make_step(tagger(), loss_fn, optim.sgd(1.0))
    _, metrics = step(init(), padded())
    assert (len(calls), int(metrics["loss"].weight)) == (2, LENGTHS.sum())


def test_each_member_of_a_population_is_weighted_by_labels(wrap):
    init, step = ps.make_step(tagger(), as_output(mean_over_tokens), optim.sgd(1.0), accumulate=2)
    state = run(wrap(ps.vmap(step)), ps.stack([init(), init()]), halves(padded()))
    assert_trees_close(ps.unstack(state)[1].params, run(step, init(), halves(padded())).params)


def masked_mean(model, batch):
    losses = mean_over_tokens(model, batch, reduction="none")
    return losses.sum() / batch["attention_mask"].sum()


def unpadded(*lengths):
    return [dict.fromkeys(("input_ids", "labels"), padded()["input_ids"][:1, :n]) for n in lengths]


UNEVEN = {
    "ignored labels": (mean_over_tokens, halves(padded())),
    "with a penalty": (
        lambda m, b: mean_over_tokens(m, b) + m[1].weight.square().sum(),
        halves(padded()),
    ),
    "in a tuple": (
        lambda m, b: F.cross_entropy(m(b[0]).flatten(0, 1), b[1].flatten()),
        [(half["input_ids"], half["labels"]) for half in halves(padded())],
    ),
    "class weights": (
        lambda m, b: mean_over_tokens(m, b, weight=torch.arange(1.0, 12.0)),
        unpadded(6, 6),
    ),
    "other lengths": (mean_over_tokens, unpadded(6, 3)),
    "a mask of its own": (masked_mean, halves(padded())),
}


def cases(names, *compiled):
    return [*((name, lambda step: step) for name in names), *((n, kit.traced) for n in compiled)]


@pytest.mark.parametrize(("name", "wrap"), cases(UNEVEN, "in a tuple", "a mask of its own"))
def test_a_bare_mean_over_unequal_counts_warns_once_if_it_accumulates(wrap, name):
    loss_fn, parts = UNEVEN[name]
    init, step = ps.make_step(tagger(), loss_fn, optim.sgd(0.1))
    run(step, init(), parts)
    init, step = ps.make_step(tagger(), loss_fn, optim.sgd(0.1), accumulate=2)
    with pytest.warns(ps.PurestepWarning, match=r"joined batch.*ps\.Mean") as caught:
        run(wrap(step), init(), parts * 2)
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["ignored labels", "class weights", "other lengths"])
def test_the_warning_needs_no_value_from_a_device(as_on_a_gpu, name):
    as_on_a_gpu()
    loss_fn, parts = UNEVEN[name]
    init, step = ps.make_step(tagger(), loss_fn, optim.sgd(0.1), accumulate=2)
    with pytest.warns(ps.PurestepWarning, match="joined batch"):
        run(step, init(), parts)


def shifted(model, batch):
    labels = F.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
    return mean_over_tokens(model, batch | {"labels": labels})


FULL = halves(padded() | {"labels": padded()["input_ids"]})
EVEN = {
    "classification": (lambda m, b: F.cross_entropy(m(b["input_ids"][:, 0]), b["labels"][:, 0])),
    "full blocks": mean_over_tokens,
    "as many ignored in each row": shifted,
    "a sum over the size": (
        lambda m, b: mean_over_tokens(m, b, reduction="sum") / b["labels"].shape[0]
    ),
    "a sum over a constant": lambda m, b: mean_over_tokens(m, b) + m[1].weight.sum() / 100,
    "a full mask": lambda m, b: masked_mean(m, b | {"attention_mask": b["labels"] >= 0}),
}


@pytest.mark.parametrize(
    ("name", "wrap"), cases(EVEN, "as many ignored in each row", "a sum over the size")
)
def test_a_mean_that_follows_the_batch_size_is_silent(wrap, name):
    model = tagger()
    init, step = ps.make_step(model, EVEN[name], optim.sgd(1.0), accumulate=2)
    with warnings.catch_warnings(action="error"):
        state = run(wrap(step), init(), FULL)
    whole = padded() | {"labels": padded()["input_ids"]}
    assert_matches(state, kit.by_hand(model, EVEN[name], lambda p: torch.optim.SGD(p, 1), [whole]))
