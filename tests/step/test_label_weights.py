"""Micro-batches with unequal numbers of labels give the joined batch's result."""

import copy
import dataclasses
import types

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


def token_losses(model, batch):
    return mean_over_tokens(model, batch, reduction="none")


def hidden(model, batch):
    """A row for each label that counts, so that the parts' numbers of rows differ."""
    return model(batch["input_ids"][batch["labels"] >= 0])


def masked_mean(model, batch):
    return token_losses(model, batch).sum() / batch["attention_mask"].sum()


def mask(batch):
    return batch["attention_mask"].float()


def penalty(model):
    return model[1].weight.square().mean()


def per_row(model, batch):
    return token_losses(model, batch).sum(1) / batch["attention_mask"].sum(1)


def soft(model, batch):
    logits = hidden(model, batch)
    return F.cross_entropy(logits, torch.full_like(logits, 1 / 11))


def shifted(model, batch):
    labels = F.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
    return mean_over_tokens(model, batch | {"labels": labels})


TRACED = {
    "ignored labels": mean_over_tokens,
    "shifted labels": shifted,
    "class weights": lambda m, b: mean_over_tokens(m, b, weight=torch.arange(1.0, 12.0)),
    "smoothed labels": lambda m, b: mean_over_tokens(m, b, label_smoothing=0.1),
    "scaled, with a penalty": lambda m, b: mean_over_tokens(m, b) / 2 + 0.1 * penalty(m),
    "two heads": lambda m, b: mean_over_tokens(m, b) + 0.3 * mean_over_tokens(m, b),
    "a mask of its own": masked_mean,
    "a mask and a penalty": lambda m, b: penalty(m) - masked_mean(m, b),
    "a mean of a scalar": lambda m, b: masked_mean(m, b).mean(),
    "a mean of rows' means": lambda m, b: per_row(m, b).mean(),
    "a stack of rows' means": lambda m, b: torch.stack(per_row(m, b).unbind()).mean(),
    "a sum over the size": lambda m, b: token_losses(m, b).sum() / b["labels"].shape[0],
    "a stack of heads": lambda m, b: torch.stack([mean_over_tokens(m, b)] * 7).mean(),
    "a mask that sums to one": lambda m, b: (token_losses(m, b) * (mask(b) / mask(b).sum())).sum(),
    "each over the count": lambda m, b: (token_losses(m, b) / mask(b).sum()).sum(),
    "times an inverse": lambda m, b: token_losses(m, b).sum() * (1 / mask(b).sum()),
    "a mean over a share": lambda m, b: token_losses(m, b).mean() / mask(b).mean(),
    "a mean without NaN": lambda m, b: token_losses(m, b).where(mask(b) > 0, torch.nan).nanmean(),
    "a checkpoint": lambda m, b: checkpoint(masked_mean, m, b, use_reentrant=False),
}
LOSSES = TRACED | {
    "elements": lambda m, b: hidden(m, b).square().mean(),
    "a number of rows": lambda m, b: (x := hidden(m, b)).square().sum() / len(x),
    "squared error": lambda m, b: F.mse_loss(x := hidden(m, b), torch.ones_like(x)),
    "two errors alike": lambda m, b: (x := hidden(m, b)).abs().mean() + x.square().mean(),
    "error and penalty": lambda m, b: hidden(m, b).abs().mean() + penalty(m),
    "binary": lambda m, b: F.binary_cross_entropy_with_logits(x := hidden(m, b), x.detach() * 0),
    "soft labels": soft,
    "divergence": lambda m, b: F.kl_div(
        x := hidden(m, b).log_softmax(1), torch.full_like(x, 1 / 11), reduction="batchmean"
    ),
}


def cases(names, compiled):
    plain = (pytest.param(name, lambda step: step, id=name) for name in names)
    return [*plain, *(pytest.param(name, kit.traced, id=f"{name}, traced") for name in compiled)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "wrap"), cases(LOSSES, TRACED))
def test_a_bare_loss_weighs_what_its_mean_counted(name, wrap):
    model, loss_fn, parts = tagger(), LOSSES[name], halves(padded())
    init, step = ps.make_step(model, loss_fn, optim.sgd(1.0), accumulate=2)
    expected = kit.by_hand(model, loss_fn, lambda p: torch.optim.SGD(p, 1.0), [padded()])
    assert_matches(run(wrap(step), init(), parts), expected, atol=1e-5)
    loss = loss_fn(model, padded()).item()
    assert ps.evaluate(wrap(step).evaluate, init(), parts)["loss"] == pytest.approx(loss, 1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "weight"),
    [
        (lambda m, b: token_losses(m, b).sum(), 5),
        (lambda m, b: hidden(m, b).mean() + token_losses(m, b).mean(), 5),
        (lambda m, b: hidden(m, b).mean() + mean_over_tokens(m, b), LENGTHS.sum()),
        (lambda m, b: ps.Mean(mean_over_tokens(m, b), 7), 7),
    ],
    ids=["no mean", "two kinds of means", "labels decide", "its own weight"],
)
def test_training_and_evaluation_agree_on_which_term_decides(loss_fn, weight):
    init, step = ps.make_step(tagger(), loss_fn, optim.sgd())
    for metrics in (step(init(), padded())[1], step.evaluate(init(), padded())):
        assert metrics["loss"].weight == weight


def test_a_guard_against_an_empty_mask_adds_no_weight(wrap):
    def loss_fn(model, batch):
        return (model(batch[0]).square() * batch[1]).sum() / batch[1].sum().clamp(min=1)

    model, parts = nn.Linear(1, 1), [(torch.ones(1, 1), torch.full((1, 1), n)) for n in (1, 0)]
    init, step = ps.make_step(model, loss_fn, optim.sgd(1.0), accumulate=2)
    expected = kit.by_hand(model, loss_fn, lambda p: torch.optim.SGD(p, 1.0), parts[:1])
    assert_matches(run(wrap(step), init(), parts), expected)
    loss = loss_fn(model, parts[0]).item()
    assert ps.evaluate(wrap(step).evaluate, init(), parts)["loss"] == pytest.approx(loss)


def test_the_weight_needs_no_value_from_a_device(as_on_a_gpu):
    as_on_a_gpu()
    test_a_bare_loss_weighs_what_its_mean_counted("ignored labels", lambda step: step)


def test_a_running_total_of_thousands_of_scalars():
    def loss_fn(model, x):
        return sum(model(x).sum() for _ in range(3000)) / 3000

    init, step = ps.make_step(nn.Linear(1, 1), loss_fn, optim.sgd())
    for metrics in (step(init(), torch.ones(1, 1))[1], step.evaluate(init(), torch.ones(1, 1))):
        assert metrics["loss"].weight == 3000


def test_images_without_boxes_are_examples():
    init, step = ps.make_step(nn.Linear(4, 1), lambda m, b: m(b[0]).sum(), optim.sgd(0.1))
    data = [(torch.ones(3, 4), torch.zeros(0, 6))]
    state, history = ps.fit(step, init(), data, val_data=data, loggers=[])
    assert (int(state.samples), history[0]["skipped"]) == (3, 0)
