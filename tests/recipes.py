"""Generated training runs. A recipe is plain data, from which both sides build their own trainer.

`reference.Trainer` is the hand-written side, and `lockstep.make_step` is purestep's.
"""

import dataclasses

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

FEATURES, CLASSES, TABLE_ROWS = 4, 3, 11


@dataclasses.dataclass(frozen=True)
class Layer:
    width: int
    norm: str | None = None
    activation: str = "Tanh"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """``rare`` is a parameter that only some batches use; ``unused`` is one that none does."""

    layers: tuple[Layer, ...]
    frozen: bool = False
    unused: bool = False
    rare: bool = False
    tied: bool = False
    table: bool = False


@dataclasses.dataclass(frozen=True)
class Objective:
    """One loss and its optimizer. With a ``name`` it is a phase, and the rest is its window."""

    optimizer: str = "sgd"
    schedule: str = "constant"
    clip: float | None = None
    table_optimizer: str = "sparse_adam"
    name: str | None = None
    params: str = "*"
    start_step: int = 0
    end_step: int | None = None
    every: int = 1


@dataclasses.dataclass(frozen=True)
class Scale:
    init_scale: float
    growth_interval: int
    backoff_factor: float = 0.5


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Without ``autocast`` a run is in float64, so that rounding can hide no mistake."""

    architecture: Architecture
    objectives: tuple[Objective, ...] = (Objective(),)
    accumulate: int = 1
    ema_decay: float | None = None
    ema_every: int = 1
    autocast: torch.dtype | None = None
    scale: Scale | None = None
    weighted: bool = False

    @property
    def dtype(self):
        return torch.float64 if self.autocast is None else torch.float32


@dataclasses.dataclass(frozen=True)
class Draw:
    """One batch. Its ``kind`` is one of `KINDS`."""

    seed: int
    size: int = 6
    kind: str = "good"
    uses_rare: bool = False


KINDS = {
    "good": "an ordinary batch",
    "nan": "an input is NaN",
    "overflow": "the loss is finite and its gradient is not",
    "empty": "every weight is 0, which only a weighted loss heeds",
}

# Each eps is large, as a small one would magnify a gradient that is nothing but rounding.
OPTIMIZERS = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    "nesterov": ("SGD", {"momentum": 0.5, "nesterov": True, "weight_decay": 0.05}),
    "adam": ("Adam", {"eps": 0.05, "weight_decay": 0.1, "amsgrad": True}),
    "adamw": ("AdamW", {"eps": 0.05, "weight_decay": 0.2, "betas": (0.8, 0.9)}),
    "adagrad": ("Adagrad", {"eps": 0.05, "lr_decay": 0.1, "weight_decay": 0.1}),
    "rmsprop": ("RMSprop", {"eps": 0.1, "alpha": 0.8, "momentum": 0.3, "weight_decay": 0.1}),
}
TABLE_OPTIMIZERS = {
    "sparse_adam": ("SparseAdam", {"eps": 0.05}),
    "adagrad": ("Adagrad", {"eps": 0.05}),
    "sgd": ("SGD", {}),
}
PEAK_RATE, SCHEDULE_STEPS = 0.1, 5


class Network(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        layers, width = [], FEATURES
        for layer in architecture.layers:
            layers.append(nn.Linear(width, width := layer.width, bias=layer.norm != "BatchNorm1d"))
            layers += [getattr(nn, layer.norm)(width)] if layer.norm else []
            layers.append(getattr(nn, layer.activation)())
        if architecture.tied:
            layers += [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)]
            layers[-1].weight = layers[-3].weight
        self.body, self.head = nn.Sequential(*layers), nn.Linear(width, CLASSES)
        self.body[0].weight.requires_grad_(not architecture.frozen)
        self.table = nn.Embedding(TABLE_ROWS, FEATURES, sparse=True) if architecture.table else None
        self.rare = nn.Parameter(torch.randn(CLASSES)) if architecture.rare else None
        self.unused = nn.Parameter(torch.randn(2)) if architecture.unused else None

    def forward(self, batch):
        inputs = batch["inputs"]
        if self.table is not None:
            inputs = inputs + self.table(batch["ids"])
        logits = self.head(self.body(inputs)).to(inputs.dtype)
        return logits + self.rare * batch["rare"] if "rare" in batch else logits


def make_model(recipe, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Network(recipe.architecture).to(recipe.dtype)


def make_batch(recipe, draw):
    generator, size = torch.Generator().manual_seed(draw.seed), draw.size
    batch = {
        "inputs": torch.randn(size, FEATURES, generator=generator, dtype=recipe.dtype),
        "ids": torch.randint(TABLE_ROWS, (size,), generator=generator),
        "labels": torch.randint(CLASSES, (size,), generator=generator),
        "weights": (0.25 + 2 * torch.rand(size, generator=generator)).to(recipe.dtype),
        "gain": torch.zeros(size, dtype=recipe.dtype),
    }
    if draw.uses_rare and recipe.architecture.rare:
        batch["rare"] = torch.randn(size, CLASSES, generator=generator, dtype=recipe.dtype)
    if draw.kind == "nan":
        batch["inputs"][0, 0] = torch.nan
    elif draw.kind == "overflow":
        batch["gain"][0] = torch.finfo(recipe.dtype).max
    elif draw.kind == "empty":
        batch["weights"].zero_()
    return batch


def losses_and_hits(model, batch, name):
    """For each example. A second phase learns other labels, so that the two cannot be confused."""
    logits, labels = model(batch), (batch["labels"] + (name == "second")) % CLASSES
    spike = (logits - logits.detach())[:, 0] * batch["gain"] * batch["gain"]  # 0, with a slope
    hits = logits.argmax(1) == labels
    return F.cross_entropy(logits, labels, reduction="none") + spike, hits


def architectures(batch_norm=True):
    layer = st.builds(
        Layer,
        st.integers(3, 6),
        st.sampled_from([None, "LayerNorm"] + ["BatchNorm1d"] * 2 * batch_norm),
        st.sampled_from(["Tanh", "GELU", "Sigmoid"]),
    )
    flags = dict.fromkeys(("frozen", "unused", "rare", "tied", "table"), st.booleans())
    return st.builds(Architecture, st.lists(layer, min_size=1, max_size=2).map(tuple), **flags)


def objectives(**phase):
    return st.builds(
        Objective,
        st.sampled_from(list(OPTIMIZERS)),
        st.sampled_from(["constant", "cosine", "warmup", "step"]),
        st.sampled_from([None, 0.2, 100.0]),
        st.sampled_from(list(TABLE_OPTIMIZERS)),
        **phase,
    )


ONE_OBJECTIVE = st.tuples(objectives())
TWO_PHASES = st.tuples(
    objectives(name=st.just("first")),
    objectives(
        name=st.just("second"),
        params=st.sampled_from(["head.*", "body.*"]),
        start_step=st.integers(0, 2),
        end_step=st.sampled_from([None, 3, 5]),
        every=st.integers(1, 2),
    ),
)


def scales(*starts):
    return st.builds(
        Scale, st.sampled_from(starts), st.integers(1, 3), st.sampled_from([0.5, 0.25])
    )


def recipes(autocast=None, **fixed):
    """Any field of `Recipe` may be given as a strategy, in place of its default."""
    # From 2**18, float16 overflows on ordinary batches until the scale has come down.
    scale = scales(64.0, 2.0**18) if autocast is torch.float16 else st.none() | scales(64.0)
    fields = {
        "architecture": architectures(),
        "objectives": ONE_OBJECTIVE | TWO_PHASES,
        "accumulate": st.integers(1, 3),
        "ema_decay": st.sampled_from([0.5, 0.9, None]),
        "ema_every": st.integers(1, 2),
        "autocast": st.just(autocast),
        "scale": scale,
        "weighted": st.booleans(),
    }
    return st.builds(Recipe, **fields | fixed)


def draws(kinds=("good",) * 7 + ("nan", "overflow", "empty"), **fixed):
    """Mostly good batches, so that a run of them makes several updates."""
    fields = {
        "seed": st.integers(0, 999),
        "size": st.integers(4, 9),
        "kind": st.sampled_from(kinds),
        "uses_rare": st.booleans(),
    }
    return st.builds(Draw, **fields | fixed)


def runs(draw=None, length=7):
    return st.lists(draws() if draw is None else draw, min_size=length, max_size=length)
