"""A batch of the user's own class reaches the loss with its own items and attributes."""

import collections
import types
from collections.abc import MutableMapping

import pytest
import tokenizers
import torch
import transformers
from torch import nn

import purestep as ps
from kit import assert_matches, by_hand, run


class OwnNamespace(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Mirroring(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class WithAttribute(collections.OrderedDict):
    def __init__(self, x, gain):
        super().__init__(x=x)
        self.x, self.gain = x, gain


class Wrapping(MutableMapping):
    __slots__ = ("inner",)

    def __init__(self, **items):
        self.inner = items

    x = property(lambda self: self["x"])
    gain = property(lambda self: self["gain"])

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Layered(collections.ChainMap):
    def __init__(self, x, gain):
        super().__init__({"x": x}, {"gain": gain})

    x = property(lambda self: self["x"])
    gain = property(lambda self: self["gain"])


def check(model, loss_fn, data, wrap):
    init, step = ps.make_step(model, loss_fn, ps.optim.sgd(0.1))
    expected = by_hand(model, loss_fn, lambda params: torch.optim.SGD(params, 0.1), data)
    assert_matches(run(wrap(step), init(), data), expected)


@pytest.mark.parametrize("cls", [OwnNamespace, Mirroring, WithAttribute, Wrapping, Layered])
def test_each_batch_has_its_own_values_and_stays_as_it_was(cls, wrap):
    def loss_fn(model, batch):
        assert type(batch) is cls and batch.x is batch["x"]
        return model(batch.x).square().mean() * batch.gain

    data = [cls(x=torch.randn(8, 4), gain=gain) for gain in (1.0, 2.0, 0.5)]
    before = [dict(batch) for batch in data]
    check(nn.Linear(4, 2), loss_fn, data, wrap)
    assert [dict(batch) for batch in data] == before


def test_a_mapping_that_cannot_be_changed(wrap):
    data = [types.MappingProxyType({"x": torch.randn(8, 4)}) for _ in range(3)]
    check(nn.Linear(4, 2), lambda model, batch: model(batch["x"]).square().mean(), data, wrap)


@pytest.mark.filterwarnings("ignore:ps.jit cannot compile")
@pytest.mark.parametrize("compiles", [False, True])
def test_a_tokenizers_word_ids_are_those_of_the_batch(compiles):
    pieces = {piece: at for at, piece in enumerate(["[UNK]", "a", "b", "##a", "##b"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    data = [tokenizer([text], return_tensors="pt") for text in ("a b a b", "abab", "ab ba")]

    def loss_fn(model, batch):
        words = torch.tensor(batch.word_ids(0))
        return (model(batch["input_ids"])[0, :, 0] - words).square().mean()

    def wrap(step):
        return ps.jit(step, backend="eager") if compiles else step

    check(nn.Embedding(5, 1), loss_fn, data, wrap)
