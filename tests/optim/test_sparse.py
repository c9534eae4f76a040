import copy

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_matches, assert_trees_equal, cross_entropy, run
from purestep import optim
from purestep.testing import check_step
from zoo import Custom

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
ROWS = 37


def ragged(m, x):
    return m.a(x.flatten(), torch.tensor([0, 3, 3, 4, 9, 10, 20, 21]))


TABLES = {
    "embedding": (
        lambda: nn.Embedding(ROWS, 6, sparse=True),
        lambda m, x: m.a(x).sum(1) * m.a(x[:, 0]),
    ),
    "padding": (
        lambda: nn.Embedding(ROWS, 6, padding_idx=0, sparse=True),
        lambda m, x: m.a(x).sum(1),
    ),
    "mean bag": (lambda: nn.EmbeddingBag(ROWS, 6, sparse=True, padding_idx=0), lambda m, x: m.a(x)),
    "ragged bag": (lambda: nn.EmbeddingBag(ROWS, 6, sparse=True), ragged),
    "weighted bag": (
        lambda: nn.EmbeddingBag(ROWS, 6, mode="sum", sparse=True),
        lambda m, x: m.a(x, per_sample_weights=(x + 1).double().log()),
    ),
}
OPTIMIZERS = {
    "sparse_adam": (optim.sparse_adam(0.1), lambda p: torch.optim.SparseAdam(p, 0.1)),
    "maximize": (
        optim.sparse_adam(0.1, (0.5, 0.6), 1e-3, maximize=True),
        lambda p: torch.optim.SparseAdam(p, 0.1, (0.5, 0.6), 1e-3, True),
    ),
    "adagrad": (optim.adagrad(0.1, 0.1), lambda p: torch.optim.Adagrad(p, 0.1, 0.1)),
    "sgd": (optim.sgd(0.5), lambda p: torch.optim.SGD(p, 0.5)),
}


def data(count):
    generator = torch.Generator().manual_seed(0)
    return [
        ((torch.rand(8, 3, generator=generator) ** 2 * ROWS).long(), kit.batch(seed=n)[1])
        for n in range(count)
    ]


def build(table="embedding", optimizer="sparse_adam", **options):
    make, lookup = TABLES[table]
    model = Custom(lambda m, x: m.b(lookup(m, x).tanh()), a=make()).double()
    groups = optim.partition({"a.*": OPTIMIZERS[optimizer][0], "*": optim.adam(0.01)})
    return model, *ps.make_step(
        model, cross_entropy, optim.chain(optim.clip_by_global_norm(0.3), groups), **options
    )


def check_against_torch(table, optimizer, accumulate, wrap):
    model, init, step = build(table, optimizer, accumulate=accumulate)
    state, model = run(wrap(step), init(), data(6)), copy.deepcopy(model)
    optimizers = (
        OPTIMIZERS[optimizer][1](model.a.parameters()),
        torch.optim.Adam(model.b.parameters(), 0.01),
    )
    for at, one in enumerate(data(6)):
        (cross_entropy(model, one) / accumulate).backward()
        if at % accumulate == accumulate - 1:
            norm = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm()
            for param in model.parameters():
                param.grad = param.grad * min(1, 0.3 / (float(norm) + 1e-6))
            for each in optimizers:
                each.step()
                each.zero_grad()
    assert_matches(state, model)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("table", TABLES)
def test_matches_torch(table, optimizer, accumulate):
    check_against_torch(table, optimizer, accumulate, lambda step: step)


@pytest.mark.parametrize(
    ("table", "optimizer", "accumulate"),
    [("embedding", "sparse_adam", 3), ("mean bag", "adagrad", 1), ("ragged bag", "sgd", 1)],
)
def test_matches_torch_jitted(table, optimizer, accumulate):
    check_against_torch(table, optimizer, accumulate, lambda step: kit.traced(step, donate=True))


@pytest.mark.slow
def test_inductor_updates_tables_in_place_with_no_loop_over_them():
    from torch._inductor.utils import run_and_get_code

    _, (code,) = run_and_get_code(
        check_against_torch, "embedding", "sparse_adam", 1, lambda step: ps.jit(step, donate=True)
    )
    allocations = [line for line in code.splitlines() if "empty_strided_cpu((" in line]
    assert allocations and not any(f"({ROWS}, 6)" in line for line in allocations)
    assert (
        f"x0<static_cast<int64_t>({ROWS * 6}L)" not in code and "x0<static_cast<int64_t>(" in code
    )


def test_the_laws_hold():
    _, init, step = build(precision=ps.Precision(torch.float32, scaled=True))
    check_step(init, step, data(2), partition=True, compiled="eager")


def test_a_skipped_step_writes_nothing():
    _, init, step = build(precision=ps.Precision(torch.float32, scaled=True))
    state = run(step, init(), data(1))
    state = state.replace(params=state.params | {"b.bias": state.params["b.bias"] * kit.NAN})
    after, _ = kit.traced(step, donate=True)(state.clone(), data(1)[0])
    assert_trees_equal(kit.learned(after), kit.learned(state), nan_at="params/b.bias")


def test_a_dense_optimizer_takes_a_table_and_says_what_it_costs():
    model = build()[0]
    init, step = ps.make_step(model, cross_entropy, optim.rmsprop())
    with pytest.warns(ps.PurestepWarning, match="every row of a sparse table"):
        state = run(step, init(), data(3))
    model.a.sparse = False
    assert_matches(state, kit.by_hand(model, cross_entropy, torch.optim.RMSprop, data(3)))
