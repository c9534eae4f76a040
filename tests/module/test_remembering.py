"""Attributes that a model sets: those that change later results, and those that cannot."""

import copy

import pytest
import torch
from torch import nn

import purestep as ps
from kit import assert_matches, assert_trees_close, batches, by_hand, cross_entropy, run
from purestep import optim
from zoo import Custom

SMALL = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def sgd(params):
    return torch.optim.SGD(params, 0.1)


def own_loss(model, batch):
    return model(**batch).loss


def test_dynamic_rope_remembers_its_longest_sequence():
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": "dynamic", "factor": 2.0}
    config = LlamaConfig(
        **SMALL, max_position_embeddings=8, rope_scaling=rope, initializer_range=0.5
    )
    model, lengths = LlamaForCausalLM(config), [6, 20, 12, 8, 4, 12, 24, 16]
    data = [dict.fromkeys(["input_ids", "labels"], torch.randint(11, (2, n))) for n in lengths]
    init, step = ps.make_step(model, own_loss, optim.sgd(0.1))
    state, reference = init(), copy.deepcopy(model)
    for one in data:
        state, reference = step(state, one)[0], by_hand(reference, own_loss, sgd, [one])
        assert_trees_close(dict(state.params), dict(reference.named_parameters()))
    assert model.model.rotary_emb.max_seq_len_cached == 8
    exported = ps.to_module(model, state)
    for one in data[2], data[0]:
        expected = own_loss(reference, one).detach()
        assert_trees_close(own_loss(exported, one).detach(), expected)
        assert float(step.evaluate(state, one)["loss"]) == pytest.approx(float(expected))


def test_replacing_one_of_two_tied_buffers_is_named():
    model = Custom(lambda m, x: (setattr(m, "now", m.first * 2), m.a(x))[1], now=torch.ones(1))
    model.double().register_buffer("first", model.now)
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    with pytest.warns(ps.PurestepWarning, match="replaces now, which is one tensor with first"):
        run(step, init(), batches(2))


def test_a_classifier_may_note_its_problem_type(wrap):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(**SMALL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = BertForSequenceClassification(config)
    data = [{"input_ids": torch.randint(11, (2, 4)), "labels": torch.tensor([0, 1])}] * 2
    init, step = ps.make_step(model, own_loss, optim.sgd(0.1))
    assert_matches(run(wrap(step), init(), data), by_hand(model, own_loss, sgd, data))
    assert model.config.problem_type is None


class Noting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3, dtype=torch.float64)
        self.value, self.factor = None, 1.0

    def forward(self, x):
        return super().forward(x) * self.note(x)


class LazyWidth(Noting):
    def note(self, x):
        if self.value is None:
            self.value = x.shape[1]
        return self.value


class Record(Noting):
    def note(self, x):
        self.was_called, self.value = True, x.dtype
        return 1


class SetThenUsed(Noting):
    def note(self, x):
        self.factor = 0.5
        return self.factor


@pytest.mark.parametrize("kind", [LazyWidth, Record, SetThenUsed])
def test_what_every_call_sets_alike_is_not_named(kind, wrap):
    model = kind()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1))
    state = run(wrap(step), init(), batches(3))
    assert_matches(state, by_hand(model, cross_entropy, sgd, batches(3)))
    assert (model.value, model.factor) == (None, 1.0)


class LazyCounter(Noting):
    def note(self, x):
        self.value = 1 if self.value is None else self.value + 1
        return self.value


class NewCounter(Noting):
    def note(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls


class FirstCall(Noting):
    def note(self, x):
        if self.value is None:
            self.value = True
            return 2
        return 1


class Latch(Noting):
    def note(self, x):
        if x.shape[0] > 4:
            self.factor = 0.5
        return self.factor


class FirstSize(Noting):
    def note(self, x):
        if self.value is None:
            self.value = x.shape[0]
        return self.value


@pytest.mark.parametrize("kind", [LazyCounter, NewCounter, FirstCall, Latch, FirstSize])
def test_what_a_later_call_would_find_is_named(kind, wrap):
    init, step = ps.make_step(kind(), cross_entropy, optim.sgd(0.1))
    with pytest.warns(ps.PurestepWarning, match="result differs") as said:
        run(wrap(step), init(), batches(1) + batches(2, size=4))
    assert len(said) == 1 and "ignore" not in str(said[0].message)
