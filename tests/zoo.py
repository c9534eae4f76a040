"""Awkward models. An entry builds a float64 model, its loss, and a batch for each seed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from kit import batch, cross_entropy, mlp

ZOO = {}


def entry(function):
    ZOO[function.__name__] = function
    return function


class Custom(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in ({"a": nn.Linear(4, 6), "b": nn.Linear(6, 3)} | parts).items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


def classifier(model):
    return model.double(), cross_entropy, lambda seed: batch(seed=seed)


def around(layer):
    return classifier(nn.Sequential(nn.Linear(4, 6, bias=False), layer, nn.Tanh(), nn.Linear(6, 3)))


def through(function):
    return classifier(Custom(lambda m, x: m.b(function(m.a(x)))))


def tokens(seed):
    return torch.randint(1, 11, (8, 4), generator=torch.Generator().manual_seed(seed))


def on_tokens(model):
    return model.double(), cross_entropy, lambda seed: (tokens(seed), batch(seed=seed)[1])


@entry
def batch_norm():
    return around(nn.BatchNorm1d(6))


@entry
def cumulative_batch_norm():
    return around(nn.BatchNorm1d(6, momentum=None))


@entry
def convolution_with_instance_norm():
    layers = [
        nn.Conv2d(1, 2, 2, padding=1),
        nn.InstanceNorm2d(2, track_running_stats=True),
        nn.MaxPool2d(2, 1),
    ]
    return classifier(
        nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *layers, nn.Flatten(), nn.Linear(8, 3))
    )


@entry
def activation_checkpointing():
    return classifier(
        Custom(lambda m, x: checkpoint(lambda h: m.b(m.a(h).tanh()).sin(), x, use_reentrant=False))
    )


@entry
def reentrant_checkpointing():
    return classifier(
        Custom(lambda m, x: checkpoint(lambda h: m.b(h.tanh()).sin(), m.a(x), use_reentrant=True))
    )


class OldStyleCube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, grad):
        return 3 * context.saved_tensors[0] ** 2 * grad


@entry
def old_style_function():
    return through(OldStyleCube.apply)


@torch.library.custom_op("zoo::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


sine.register_fake(lambda x: torch.empty_like(x))
sine.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@entry
def library_operator():
    return through(sine)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -0.5 * grad


@entry
def gradient_reversal():
    return through(Reverse.apply)


@entry
def straight_through():
    return through(lambda h: h + (h.sign() - h).detach())


@entry
def gradient_penalty():
    def loss_fn(model, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return cross_entropy(model, batch) + (slope.norm(dim=1) - 1).square().mean()

    return mlp(), loss_fn, lambda seed: batch(seed=seed)


def recurrent(layer):
    return classifier(Custom(lambda m, x: m.b(m.a(x.view(-1, 2, 2))[0].mean(1)), a=layer))


@entry
def lstm():
    return recurrent(nn.LSTM(2, 6, batch_first=True))


@entry
def deep_projected_lstm():
    return recurrent(nn.LSTM(2, 5, 2, batch_first=True, bidirectional=True, proj_size=3))


@entry
def gru():
    return recurrent(nn.GRU(2, 6, batch_first=True))


@entry
def deep_rnn():
    return recurrent(nn.RNN(2, 3, 2, "relu", bias=False, batch_first=True, bidirectional=True))


@entry
def packed_lstm():
    def forward(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(
            x.view(-1, 2, 2), [2] * 5 + [1] * 3, batch_first=True
        )
        return m.b(m.a(packed)[1][0][0])

    return classifier(Custom(forward, a=nn.LSTM(2, 6)))


@entry
def sparse_embedding():
    return on_tokens(Custom(lambda m, x: m.b(m.a(x).mean(1)), a=nn.Embedding(11, 6, sparse=True)))


def on_own_table(lookup):
    table = nn.Parameter(torch.randn(11, 6))
    return on_tokens(Custom(lambda m, x: m.b(lookup(x, m.a).tanh()), a=table))


@entry
def sparse_lookup_in_a_parameter():
    return on_own_table(lambda x, table: F.embedding(x, table, 3, sparse=True).mean(1))


@entry
def sparse_bag_of_a_parameter():
    return on_own_table(lambda x, table: F.embedding_bag(x, table, sparse=True))


@entry
def max_norm_embedding():
    return on_tokens(Custom(lambda m, x: m.b(m.a(x).mean(1)), a=nn.Embedding(11, 6, max_norm=1.0)))


@entry
def tied_embedding():
    model = Custom(
        lambda m, x: m.b(m.a(x).mean(1).tanh()), a=nn.Embedding(11, 6), b=nn.Linear(6, 11)
    )
    model.b.weight = model.a.weight
    return on_tokens(model)


@entry
def shared_layers():
    layer, norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
    return classifier(nn.Sequential(layer, norm, nn.Tanh(), layer, norm, nn.Linear(4, 3)))


@entry
def spectral_norm():
    return around(parametrizations.spectral_norm(nn.Linear(6, 6)))


@entry
def old_spectral_norm():
    return around(nn.utils.spectral_norm(nn.Linear(6, 6).double()))


@entry
def weight_norm():
    return around(parametrizations.weight_norm(nn.Linear(6, 6)))


@entry
def orthogonal():
    return around(parametrizations.orthogonal(nn.Linear(6, 6), orthogonal_map="cayley"))


@entry
def pruned():
    return around(prune.l1_unstructured(nn.Linear(6, 6).double(), "weight", 0.5))


@entry
def transformer_layer():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    return on_tokens(
        Custom(lambda m, x: m.b(m.layer(m.a(x)).mean(1)), a=nn.Embedding(11, 6), layer=layer)
    )


@entry
def data_dependent_branch():
    return through(lambda h: h.relu() if h.sum() > 0 else h.tanh())


@entry
def buffer_assigned_anew():
    def forward(m, x):
        m.centre = 0.9 * m.centre + 0.1 * x.mean(0)
        m.calls += 1
        return m.b(m.a(x - m.centre).tanh()) / m.calls

    return classifier(Custom(forward, centre=torch.zeros(4), calls=torch.tensor(0)))


@entry
def infinite_mask_buffer():
    mask = torch.tensor([0, 0, 0, 0, 0, -torch.inf])
    return classifier(Custom(lambda m, x: m.b((m.a(x) + m.mask).softmax(1)), mask=mask))


@entry
def momentum_encoder():
    def forward(m, x):
        for slow, fast in zip(m.slow.parameters(), m.a.parameters(), strict=True):
            slow.data.mul_(0.5).add_(0.5 * fast.data)
        return m.b(m.a(x) * m.slow(x))

    return classifier(Custom(forward, slow=nn.Linear(4, 6).requires_grad_(False)))


@entry
def data_assignment():
    def forward(m, x):
        m.a.weight.data = m.a.weight.data.clamp(-0.2, 0.2)
        return m.b(m.a(x).tanh())

    return classifier(Custom(forward))


@entry
def hooks():
    model = mlp()
    model[0].register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    model[1].register_forward_hook(lambda module, inputs, output: output + 1)
    model[2].register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,))
    model[2].weight.register_hook(lambda grad: grad.tril())
    return classifier(model)


@entry
def auxiliary_loss_on_the_module():
    def forward(m, x):
        m.penalty = (hidden := m.a(x)).square().mean()
        return m.b(hidden.tanh())

    model, _, data = classifier(Custom(forward))
    return model, lambda m, b: cross_entropy(m, b) + m.penalty, data


@entry
def lazy_layer():
    model = nn.Sequential(nn.LazyLinear(3))
    model(torch.ones(1, 4))
    return classifier(model)


@entry
def plain_tensor_attribute():
    model, loss_fn, data = classifier(Custom(lambda m, x: m.b(m.a(x @ m.projection))))
    model.projection = torch.randn(4, 4, dtype=torch.float64)
    return model, loss_fn, data


@entry
def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this release of torch has no TorchScript")
    return classifier(nn.Sequential(torch.jit.script(mlp())))


def hugging_face(model):
    from transformers import BatchEncoding

    def data(seed):
        mask = (torch.arange(4) < torch.arange(8)[:, None] % 3 + 2).long()
        labels = tokens(seed).masked_fill(mask == 0, -100)
        return BatchEncoding({"input_ids": tokens(seed), "attention_mask": mask, "labels": labels})

    return model.double(), lambda m, b: m(**b), data


@entry
def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    quiet = dict.fromkeys(("bos_token_id", "eos_token_id"), 0)
    quiet |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return hugging_face(
        GPT2LMHeadModel(
            GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2, **quiet)
        )
    )


@entry
def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = BertConfig(
        vocab_size=11, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    return hugging_face(BertForMaskedLM(config))


EAGER_ONLY = {
    "cumulative_batch_norm": "reads a tensor's value on the host in BatchNorm1d",
    "data_dependent_branch": "reads a tensor's value on the host at",
    "packed_lstm": "packs sequences",
}
