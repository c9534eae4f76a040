"""Models and runs for the tests of meshes. Alone, each run is its own reference."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import kit
import purestep as ps
from purestep import optim

WORDS, WIDTH = 11, 7  # which no number of ranks divides
PLAN = {
    "*.up": "colwise",
    "*.gate": "colwise",
    "*.heads": "replicated_with_grad_allreduce",
    "*.down": "rowwise",
    "*.wide": "colwise_gather_output",
    "*.narrow": "rowwise_split_input",
}


class Block(nn.Module):
    def __init__(self, hidden, checkpointed, dropout):
        super().__init__()
        self.norm, self.heads, self.dropout = (
            nn.LayerNorm(WIDTH),
            nn.RMSNorm(2),
            nn.Dropout(dropout),
        )
        self.up, self.gate = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden, bias=False)
        self.down, self.checkpointed = nn.Linear(hidden, WIDTH), checkpointed

    def work(self, x):
        normed = self.norm(x)
        heads = self.heads(self.up(normed).unflatten(-1, (-1, 2))).flatten(-2)
        return x + self.dropout(self.down(heads * self.gate(normed).sigmoid()))

    def forward(self, x):
        return checkpoint(self.work, x, use_reentrant=False) if self.checkpointed else self.work(x)


class Net(nn.Module):
    """Its output layer is tied to its table, one parameter is a scalar, and one is never used."""

    def __init__(self, layers=2, hidden=24, checkpointed=False, dropout=0.0, sparse=False):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(hidden, checkpointed, dropout) for _ in range(layers)))
        self.table = nn.Embedding(WORDS, WIDTH)  # defined late, but used first
        self.places = nn.Embedding(50, WIDTH, sparse=sparse)
        self.last = nn.ModuleDict({"wide": nn.Linear(WIDTH, 12), "narrow": nn.Linear(12, WIDTH)})
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight, self.heat = self.table.weight, nn.Parameter(torch.tensor(0.5))
        self.idle = nn.Linear(3, 3)

    def reset_parameters(self):
        nn.init.constant_(self.heat, 0.5)

    def forward(self, tokens):
        x = self.blocks(self.table(tokens) + self.places(tokens * 3 + tokens[:, :1]))
        return self.head(self.last.narrow(self.last.wide(x).softmax(-1))) * self.heat


def net(dtype=torch.float64, frozen=(), **options):
    torch.manual_seed(0)
    model = Net(**options).to(dtype)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return model


def texts(count):
    """Tokens and labels. The examples have different numbers of labels."""
    generator = torch.Generator().manual_seed(count)
    tokens, labels = torch.randint(WORDS, (2, count, 5), generator=generator)
    return tokens, labels.masked_fill(torch.arange(5) > torch.arange(count)[:, None] % 5, -100)


def loss_fn(model, batch):
    logits, labels = model(batch[0]), batch[1]
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    first = logits[:, 0], labels[:, 0]
    metrics = {"right": ps.metrics.accuracy(*first), "seen": Count(torch.ones_like(first[1]).sum())}
    return ps.Mean(total, (labels >= 0).sum()), metrics


class Count(ps.metrics.Meter):
    examples: torch.Tensor

    def compute(self):
        return self.examples


def logits_of(model, batch):
    return model(batch[0])


def clipped(optimizer):
    return optim.chain(optim.clip_by_global_norm(0.3), optimizer)


def _matrices(transform):
    def is_large(name, param):
        return param.ndim == 2 and param.numel() > 100  # as a whole, and not as a piece

    return optim.partition({is_large: transform, "*": clipped(optim.sgd(0.1))})


def _centred(grads, slots, params, h, counts):
    sums = {name: {"sum": slots[name]["sum"] + grad} for name, grad in grads.items()}
    return {n: (own["sum"].mean() - own["sum"]) * h["lr"] for n, own in sums.items()}, sums


_ADAMW, _SGD = clipped(optim.adamw(0.01, weight_decay=0.1)), clipped(optim.sgd(0.1, 0.9))
_LAMB = optim.chain(optim.scale_by_adam(), optim.scale_by_trust_ratio(), optim.scale(-0.01))
_PHASES = {
    "blocks": ps.Phase(loss_fn, _ADAMW, "blocks.*"),
    "rest": ps.Phase(loss_fn, _SGD, ("[thlip]*",), ps.Window(every=2)),
}
# The first step overflows, and then the scale is 4096.
_HALF = ps.Precision(torch.float16, init_scale=2.0**26, backoff_factor=2.0**-14)
# name: (options of the model, of make_step, of the mesh; tolerance)
CASES = {
    "plain": ({}, {"optimizer": _ADAMW, "ema": 0.9}, {}, 1e-9),
    "accumulation": (
        {"checkpointed": True, "frozen": ["blocks.0.down", "places"]},
        {"optimizer": _ADAMW, "accumulate": 2, "ema": 0.9},
        {},
        1e-9,
    ),
    "phases": ({}, {"phases": _PHASES, "loss_fn": None}, {}, 1e-9),
    "float16": ({"dtype": torch.float32}, {"optimizer": _SGD, "precision": _HALF}, {}, 5e-3),
    "in half": (
        {"dtype": torch.float32},
        {"optimizer": _SGD},
        {"gather": torch.bfloat16, "exchange": torch.bfloat16},
        2e-2,
    ),
    "sparse": (
        {"sparse": True},
        {
            "optimizer": optim.partition({"places.*": optim.sparse_adam(0.01), "*": _SGD}),
            "accumulate": 2,
        },
        {},
        1e-9,
    ),
    "muon": ({}, {"optimizer": _matrices(optim.muon(0.02, ns_dtype=torch.float64))}, {}, 1e-9),
    # Each mesh has other blocks, and so rounds otherwise.
    "int8": ({}, {"optimizer": optim.adamw(1e-3, moment_dtype=torch.int8)}, {}, 1e-3),
    "adafactor": ({}, {"optimizer": optim.adafactor()}, {}, 1e-9),
    "lamb": ({}, {"optimizer": _matrices(_LAMB)}, {}, 1e-9),
    "soap": (
        {},
        {
            "optimizer": _matrices(
                optim.soap(precondition_frequency=2, max_precondition_dim=7, eps=0.01)
            )
        },
        {},
        1e-6,
    ),
    "custom": (
        {},
        {"optimizer": optim.custom(_centred, lambda p: {"sum": torch.zeros_like(p)}, lr=0.1)},
        {},
        1e-9,
    ),
}


def build(case, sizes=None):
    of_model, of_step, of_mesh, _ = CASES[case]
    parallel = sizes and ps.parallel.mesh(*sizes, PLAN, **of_mesh)
    model = net(**of_model)
    return (
        model,
        parallel,
        *ps.make_step(model, **{"loss_fn": loss_fn} | of_step, parallel=parallel),
    )


def train(case, sizes=None, backend=None, **options):
    """Batches of 9, 9 and 1: uneven on any ranks, and the last has nothing for most of them."""
    model, parallel, init, step = build(case, sizes)
    data, held_out = (
        ps.data.batches(texts(count), 9, shuffle=count == 19, parallel=parallel)
        for count in (19, 10)
    )
    fast = ps.jit(step, backend=backend, donate=True, dynamic=True) if backend else step
    options = {
        "epochs": 2,
        "val_data": held_out,
        "eval_step": step.evaluate,
        "loggers": [],
    } | options
    state, history = ps.fit(fast, init(), data, **options)
    return {
        "weights": ps.to_module(model, state).state_dict(),
        "average": state.ema and ps.to_module(model, state, ema=True).state_dict(),
        "samples": int(state.samples),
        "history": kit.untimed(history),
        "outputs": ps.predict(ps.make_apply(model, logits_of), state, held_out),
    }


def language_model(kind):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=WORDS + 1,
        hidden_size=24,
        intermediate_size=36,
        num_hidden_layers=2,
        num_attention_heads=12,
        num_key_value_heads=6,
        head_dim=4,
        tie_word_embeddings=kind == "qwen3",
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def adapted():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(language_model("llama"), config)


def next_token_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[1])


def language_batches(parallel=None):
    tokens, labels = texts(27)
    labels[:, 1] = tokens[:, 1]  # so that each example has one after the shift
    return ps.data.batches((tokens, labels), 9, shuffle=False, parallel=parallel)
