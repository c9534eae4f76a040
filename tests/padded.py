"""Small models of padded tokens, made of parts. In some of them the padding does matter."""

import torch
import torch.nn.functional as F
from torch import nn

import purestep as ps

WIDTH, HEADS, WORDS, IGNORED = 8, 2, 11, -100


def _positions(mask):
    at = torch.arange(mask.shape[1])
    return at[:, None], at[None], mask.bool()[:, None, None]


def padding(mask):
    return _positions(mask)[2]


def causal(mask):
    query, key, real = _positions(mask)
    return (key <= query) & real


def window(mask):
    query, key, real = _positions(mask)
    return (key <= query) & (key > query - 2) & real


def stripes(mask):
    query, key, real = _positions(mask)
    return ((query - key) % 2 == 0) | real


def ahead(mask):
    """No token sees itself."""
    query, key, real = _positions(mask)
    return ~(key <= query) & real


def fused(query, key, value, shown):
    return F.scaled_dot_product_attention(query, key, value, shown)


def fused_with_a_bias(query, key, value, shown):
    bias = (1 - shown.to(query.dtype)) * torch.finfo(query.dtype).min
    return F.scaled_dot_product_attention(query, key, value, bias)


def filled(query, key, value, shown):
    return (query @ key.mT).masked_fill(~shown, -1e30).softmax(-1) @ value


def with_a_bias(query, key, value, shown):
    bias = torch.zeros(shown.shape, dtype=query.dtype).masked_fill_(~shown, -1e30)
    return (query @ key.mT + bias).softmax(-1) @ value


def with_a_weak_bias(query, key, value, shown):
    return (query @ key.mT + torch.where(shown, 0, -3.0)).softmax(-1) @ value


def only_causal(query, key, value, shown):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def with_dropout(query, key, value, shown):
    return F.scaled_dot_product_attention(query, key, value, shown, dropout_p=0.3)


MASKS = padding, causal, window, stripes, ahead
KERNELS = fused, fused_with_a_bias, filled, with_a_bias, with_a_weak_bias, only_causal, with_dropout


class Attention(nn.Module):
    def __init__(self, kernel, shown):
        super().__init__()
        self.kernel, self.shown, self.qkv = kernel, shown, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask):
        parts = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        return x + self.kernel(*parts, self.shown(mask)).transpose(1, 2).flatten(2)


class Mixer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.linear = name, nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if name == "batch norm" else nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        return MIXERS[self.name](self, self.linear(x), mask)


MIXERS = {
    "layer norm": lambda m, x, mask: m.norm(x),
    "rms norm": lambda m, x, mask: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "unit length": lambda m, x, mask: x / x.norm(dim=-1, keepdim=True),
    "gate": lambda m, x, mask: F.silu(x) * x.flip(-1),
    "dropout": lambda m, x, mask: F.dropout(F.gelu(x), 0.3),
    "in place": lambda m, x, mask: (x + 1).mul_(2).relu_(),
    "write to a view": lambda m, x, mask: (x[:, 0].add_(1), x)[1],
    "masked": lambda m, x, mask: x * mask[..., None],
    "filled": lambda m, x, mask: x.masked_fill(mask[..., None] == 0, 1.0),
    "batch norm": lambda m, x, mask: m.norm(x.transpose(1, 2)).transpose(1, 2),
    "mean of all": lambda m, x, mask: x - x.mean(1, keepdim=True),
    "masked mean": lambda m, x, mask: x - (x * mask[..., None]).sum(1, keepdim=True),
    "running sum": lambda m, x, mask: x.cumsum(1).tanh(),
    "shift": lambda m, x, mask: torch.cat([x[:, -1:], x[:, :-1]], 1),
    "time first": lambda m, x, mask: m.linear(x.transpose(0, 1)).transpose(0, 1),
}


class Tokens(nn.Module):
    """A part is a key of `MIXERS`, or a kernel and a mask."""

    def __init__(self, parts, words=WORDS):
        super().__init__()
        self.table, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        self.layers = nn.ModuleList(Mixer(x) if x in MIXERS else Attention(*x) for x in parts)
        self.double()

    def forward(self, batch):
        x = self.table(batch["words"])
        for layer in self.layers:
            x = layer(x, batch["mask"])
        return self.head(x)


def labelled(model, batch, **options):
    return F.cross_entropy(model(batch).flatten(0, 1), batch["labels"].flatten(), **options)


def smoothed(model, batch):
    return labelled(model, batch, label_smoothing=0.1)


def by_class_weights(model, batch):
    return labelled(model, batch, weight=torch.arange(model.head.out_features).double() + 1)


def shifted(model, batch):
    return F.cross_entropy(model(batch)[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def with_accuracy(model, batch):
    logits, labels = model(batch)[:, :-1], batch["labels"][:, 1:]
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return loss, {"accuracy": ps.metrics.accuracy(logits, labels)}


def with_a_meter_of_other_rows(model, batch):
    logits, labels = model(batch), batch["labels"]
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return loss, {"accuracy": ps.metrics.accuracy(logits[:, :-1], labels[:, 1:], k=2)}


def preference(model, batch):
    scores, labels = model(batch)[:, :-1].log_softmax(-1), batch["labels"][:, 1:]
    each = scores.gather(2, labels.clamp(min=0)[..., None])[..., 0]
    totals = (each * (labels != IGNORED)).sum(1)
    return -F.logsigmoid(totals - totals.flip(0) / 2).mean()


def first_token(model, batch):
    return F.cross_entropy(model(batch)[:, 0], batch["words"][:, -1])


def masked_by_hand(model, batch):
    each = F.cross_entropy(model(batch).flatten(0, 1), batch["words"].flatten(), reduction="none")
    return (each * batch["mask"].flatten()).sum() / (batch["mask"].sum() + 1)


def with_a_penalty_on_all(model, batch):
    logits = model(batch)
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()) + logits.square().mean()


LOSSES = (
    *(labelled, smoothed, by_class_weights, shifted, with_accuracy, preference, first_token),
    *(with_a_meter_of_other_rows, masked_by_hand, with_a_penalty_on_all),
)
PADDINGS = "right", "left", "holes", "none", "one token"


def padded_batch(kind, size=4, length=7, seed=0, words=WORDS):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, words, (size, length), generator=generator)
    lengths = torch.randint(2, length, (size, 1), generator=generator)
    chances = torch.rand(2, size, length, generator=generator)
    mask = {
        "right": torch.arange(length) < lengths,
        "left": torch.arange(length) >= length - lengths,
        "holes": chances[0] < 0.6,
        "none": chances[0] < 1,
        "one token": torch.arange(size * length).view(size, length) == size * length - 2,
    }[kind]
    counts = mask & (chances[1] < (0.6 if kind in ("right", "left", "holes") else 1))
    return {"words": tokens * mask, "mask": mask.long(), "labels": tokens.where(counts, IGNORED)}
