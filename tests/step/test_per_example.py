"""per_example against Opacus and a loop over examples, and its noise."""

import copy

import example_loop
import pytest
import torch
import torch.nn.functional as F
from example_loop import CLIP, LR, by_loop, private_step
from torch import nn
from torch.utils.checkpoint import checkpoint

import kit
import purestep as ps

WRAPS = pytest.mark.parametrize("wrap", [lambda step: step, kit.traced], ids=["eager", "traced"])


def labelled(*shape, count=2, size=5):
    return [(torch.randn(size, *shape).double(), torch.randint(3, (size,))) for _ in range(count)]


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 16, (3, 2), stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(96, 3)),
    ).double()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@WRAPS
def test_it_equals_opacus(wrap):
    opacus = pytest.importorskip("opacus")
    model, data = cnn(), labelled(2, 6, 6, count=3, size=8)
    model[2].inplace = False  # which Opacus's hooks do not take
    theirs = copy.deepcopy(model)
    hooked = opacus.GradSampleModule(theirs)
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs.parameters(), LR),
        noise_multiplier=0.0,
        max_grad_norm=CLIP,
        expected_batch_size=10,
    )
    for batch in data:
        optimizer.zero_grad()
        kit.cross_entropy(hooked, batch).backward()
        optimizer.step()
    init, step = private_step(model, grads={"batch_size": 10})
    kit.assert_matches(kit.run(wrap(step), init(), data), theirs, rtol=1e-5, atol=1e-6)


class Words(nn.Module):
    """A padded table, a layer that is called twice and written over, and idle parameters."""

    def __init__(self, *, tied=False, sparse=False):
        super().__init__()
        self.table = nn.Embedding(9, 24, padding_idx=0, sparse=sparse)
        self.twice, self.head = nn.Linear(24, 24), nn.Linear(24, 9, bias=False)
        self.norm, self.unused = nn.LayerNorm(24).requires_grad_(False), nn.Linear(2, 2)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, words):
        self.twice(self.table(words))
        return self.head(self.norm(self.twice(self.twice(self.table(words)).relu_()))).mean(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            kind(4, 4, batch_first=True) for kind in (nn.LSTM, nn.GRU, nn.RNN)
        )
        self.cell = nn.GRUCell(4, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)[0]
        return self.cell(x[:, -1])


def words():
    return [(torch.randint(9, (5, 4)), torch.randint(3, (5,))) for _ in range(2)]


def flat(*layers):
    return nn.Sequential(*layers, nn.Flatten())


def masked():
    model = kit.mlp()
    model[2].weight.register_hook(lambda grad: grad.triu())
    return model


def with_decay(model, batch):
    return kit.cross_entropy(model, batch) + 0.1 * sum(p.square().sum() for p in model.parameters())


def with_penalty(model, batch):
    hidden = model[0](batch[0])
    loss = F.cross_entropy(model[1:](hidden), batch[1])
    return loss + torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()


def with_slope(model, batch):
    slope = torch.func.jvp(model, (batch[0],), (torch.ones_like(batch[0]),))[1]
    return F.cross_entropy(slope, batch[1])


CASES = {
    "cnn": lambda: (cnn(), labelled(2, 6, 6)),
    "conv1d": lambda: (
        flat(
            nn.Conv1d(2, 4, 3, bias=False),
            nn.Conv1d(4, 4, 3, 2, padding=2, dilation=2),
            nn.Conv1d(4, 4, 3, groups=2, padding=1),
            nn.Conv1d(4, 4, 3, padding="same"),
            nn.Conv1d(4, 3, 3, padding=1, padding_mode="circular"),
        ),
        labelled(2, 9),
    ),
    "conv3d": lambda: (flat(nn.Conv3d(2, 3, (1, 2, 3), padding=(0, 1, 2))), labelled(2, 2, 3, 4)),
    "words": lambda: (Words(), words()),
    "tied": lambda: (Words(tied=True), words()),
    "sparse": lambda: (Words(sparse=True), words()),
    "attention": lambda: (
        flat(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)),
        labelled(3, 4),
    ),
    "recurrent": lambda: (Recurrent(), labelled(3, 4)),
    "frozen_statistics": lambda: (flat(nn.Linear(4, 3), nn.BatchNorm1d(3).eval()), labelled(4)),
    "decay": lambda: (cnn(), labelled(2, 6, 6), with_decay),
    "penalty": lambda: (kit.mlp(), labelled(4), with_penalty),
    "slope": lambda: (kit.mlp(), labelled(4), with_slope),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_a_loop_over_examples(name):
    model, data, loss_fn = (*CASES[name](), kit.cross_entropy)[:3]
    expected = by_loop(model.double(), loss_fn, data)
    for chunk in (None, 2, 1):
        init, step = private_step(model, loss_fn, grads={"chunk": chunk})
        kit.assert_matches(kit.run(step, init(), data), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "penalty"])
def test_traced_chunks_equal_the_loop(name):
    model, data, loss_fn = (*CASES[name](), kit.cross_entropy)[:3]
    init, step = private_step(model.double(), loss_fn, grads={"chunk": 3})
    state = kit.run(kit.traced(step, dynamic=False), init(), data)
    kit.assert_matches(state, by_loop(model, loss_fn, data))


def test_a_parameters_hook_sees_each_examples_gradient():
    model = masked()
    init, step = private_step(model)
    moved = step(init(), kit.batch())[0].params["2.weight"] - model[2].weight
    assert moved.triu().any() and not moved.tril(-1).any()


def test_only_large_gradients_are_clipped():
    init, step = private_step(nn.Linear(2, 1, bias=False), lambda m, x: m(x).mean())
    _, metrics = step(init(), torch.tensor([[0.3, 0.0], [0.0, 50.0], [0.0, 0.0]]))
    assert float(metrics["grad_norm"]) == pytest.approx((0.3**2 + CLIP**2) ** 0.5 / 3)


def test_it_obeys_the_laws():
    init, step = private_step(kit.mlp(), kit.with_accuracy, grads={"chunk": 4})
    ps.testing.check_step(init, step, kit.batches(2), partition=True, compiled="eager")


def test_it_obeys_the_laws_with_noise_and_dropout():
    model = nn.Sequential(nn.Dropout(), kit.mlp())
    init, step = private_step(model, grads={"noise": 1.0}, accumulate=2)
    ps.testing.check_step(init, step, kit.batches(2), compiled="eager")


def idle(size=150):
    """A model with no gradient, half of which the loss does not even reach."""
    model = nn.ParameterDict({name: torch.zeros(size, size) for name in ("used", "unused")})
    return model, lambda model, x: (model["used"] * 0).sum() * x.mean()


@WRAPS
@pytest.mark.parametrize(("accumulate", "batch_size"), [(1, None), (2, None), (2, 5)])
def test_noise_is_added_once_to_every_parameter(wrap, accumulate, batch_size):
    grads = {"noise": 3.0, "batch_size": batch_size}
    init, step = private_step(*idle(), grads=grads, accumulate=accumulate)
    step, data = wrap(step), [torch.ones(8)] * accumulate
    first = kit.run(step, init(), data)
    second = kit.run(step, first.replace(params=init().params), data)
    draws = torch.stack([x.flatten() for state in (first, second) for x in state.params.values()])
    draws = draws / (LR * 3.0 * CLIP / (batch_size or 8 * accumulate))
    torch.testing.assert_close(draws.cov(), torch.eye(4), rtol=0, atol=0.04)
    assert draws.mean().abs() < 0.015 and abs(draws.pow(4).mean() - 3) < 0.15


def test_a_flush_adds_noise_to_all_rows_of_a_sparse_table():
    init, step = private_step(Words(sparse=True), grads={"noise": 1.0}, accumulate=3)
    state, _ = step.flush(step(init(), (torch.ones(2, 4).long(), torch.ones(2).long()))[0])
    assert (state.params["table.weight"] != init().params["table.weight"]).all()


@pytest.mark.slow
def test_poisson_batches_share_a_graph_and_an_empty_one_updates():
    traces, model = [], kit.mlp()
    data = [kit.batch(size, size) for size in (11, 13, 0, 9, 15)]
    init, step = private_step(model, kit.with_accuracy, grads={"batch_size": 12})
    fast = ps.jit(step, strict=True, backend=lambda graph, _: traces.append(1) or graph)
    state, counts = init(), []
    for batch in data:
        expected = step(state, batch)[1]
        state, metrics = fast(state, batch)
        counts.append(len(traces))
        kit.assert_trees_close(metrics, expected)
        assert not metrics["skipped"] and metrics["accuracy"].weight == len(batch[0])
    kit.assert_matches(state, by_loop(model, kit.cross_entropy, data, divisor=12))
    assert 0 < counts[0] == counts[1] and counts[2] == counts[4]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_empty_batch_gets_the_noise_of_any_other(accumulate):
    grads = {"noise": 1.0, "batch_size": 4}
    init, step = private_step(*idle(3), grads=grads, accumulate=accumulate)
    empty, full = (kit.run(step, init(), [torch.ones(size)] * accumulate) for size in (0, 3))
    assert empty.params["used"].all()
    kit.assert_trees_close(empty.params, full.params)


@WRAPS
def test_each_example_has_its_own_dropout_in_every_chunk(wrap):
    model = nn.Sequential(nn.Dropout(), nn.Linear(64, 1))
    init, step = private_step(model, lambda m, x: m(x).mean(), grads={"chunk": 4})
    output = wrap(step)(init(), torch.ones(8, 64), observe=True)[1]["last_batch"]["output"]
    assert output.shape == (8, 1) and len(output.unique()) == 8


@pytest.mark.parametrize("chunk", [None, 3, 1])
def test_metrics_are_those_of_the_whole_batch(chunk):
    def loss_fn(model, batch):
        logits, labels = model(batch[0]), batch[1]
        return ps.Mean(F.cross_entropy(logits, labels, reduction="sum"), len(labels)), {
            "accuracy": ps.metrics.accuracy(logits, labels),
            "binned": ps.metrics.roc_auc(logits[:, 0], labels == 0, bins=50),
            "exact": ps.metrics.roc_auc(logits[:, 0], labels == 0, bins=None),
            "tensor": logits.mean(),
            "number": 2.0,
        }

    model, batch = kit.mlp(), kit.batch(11)
    steps = private_step(model, loss_fn, grads={"chunk": chunk}), kit.momentum_step(loss_fn, model)
    ours, plain = (step(init(), batch)[1] for init, step in steps)
    for name in ("loss", "accuracy", "binned", "exact", "tensor", "number"):
        assert float(ours[name]) == pytest.approx(float(plain[name]))


def test_float16_clips_the_unscaled_gradient():
    model, data = kit.mlp(torch.float32), kit.batches(3, dtype=torch.float32)
    init, step = private_step(model, precision=ps.Precision(torch.float16, init_scale=256.0))
    expected = by_loop(model, kit.cross_entropy, data)
    kit.assert_matches(kit.run(step, init(), data), expected, rtol=0, atol=2e-3)

    init, step = private_step(model, precision=ps.Precision(torch.float16, init_scale=2.0**30))
    state, metrics = step(init(), data[0])
    assert metrics["skipped"] and state.scaler.scale < 2.0**30


def test_a_population_equals_its_members():
    init, step = private_step(kit.mlp(), grads={"chunk": 4})
    members = [ps.optim.with_hyperparams(init(seed), lr=lr) for seed, lr in enumerate((0.1, 1.0))]
    together = ps.unstack(ps.vmap(step)(ps.stack(members), kit.batch())[0])
    for found, member in zip(together, members, strict=True):
        kit.assert_trees_close(found.params, step(member, kit.batch())[0].params)


def branching(model, batch):
    return kit.cross_entropy(model, batch) * (2 if batch[1].sum() > 0 else 1)


def recomputing(model, batch):
    return F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])


@pytest.mark.parametrize("loss_fn", [branching, recomputing])
def test_what_vmap_cannot_run_takes_one_example_at_a_time(loss_fn):
    model, data = kit.mlp(), kit.batches(2)
    init, step = private_step(model, loss_fn)
    with pytest.warns(ps.PurestepWarning, match="one example at a time") as caught:
        kit.assert_matches(kit.run(step, init(), data), by_loop(model, loss_fn, data))
    assert len(caught) == 1


@pytest.mark.slow
def test_inductor_equals_the_loop():
    model, data = cnn(), labelled(2, 6, 6, size=7)
    init, step = private_step(model)
    state = kit.run(ps.jit(step, strict=True), init(), data)
    kit.assert_matches(state, by_loop(model, kit.cross_entropy, data))


@pytest.mark.slow
def test_two_ranks_equal_one_process_and_add_the_same_noise_once(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [example_loop.__file__, tmp_path]
    kit.python(*torchrun, "--nproc-per-node=2", *script, GLOO_SOCKET_IFNAME="lo")
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    kit.assert_trees_equal(first, second)
    kit.assert_trees_close(first, example_loop.on_ranks())


def test_a_sampling_rate_is_no_batch_size():
    with pytest.raises(ValueError, match="the expected number of examples"):
        ps.per_example(1.0, batch_size=0.05)
