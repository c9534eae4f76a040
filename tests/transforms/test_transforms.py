"""vmap, scan, and differentiating through a step."""

import types

import pytest
import torch
from torch import nn

import kit
import purestep as ps
import zoo
from kit import assert_trees_close, assert_trees_equal, batch, batches, cross_entropy, mlp, run
from purestep import optim

OPTIMIZER = optim.chain(optim.clip_by_global_norm(1.0), optim.adam(eps=1e-4))


def members(init, rates=(0.1, 0.01, 0.0)):
    return [optim.with_hyperparams(init(seed), lr=lr) for seed, lr in enumerate(rates)]


@pytest.mark.filterwarnings("ignore:adam updates every row", "ignore:There is a performance drop")
@pytest.mark.parametrize(
    "name", ["batch_norm", "transformer_layer", "tied_embedding", "sparse_embedding"]
)
def test_each_member_equals_its_own_run(name, wrap):
    model, loss_fn, data = zoo.ZOO[name]()
    model.unused = nn.Parameter(torch.ones(1).double())
    init, step = ps.make_step(model, loss_fn, OPTIMIZER, ema=0.5)
    some = [data(seed) for seed in range(3)]
    together = run(wrap(ps.vmap(step)), ps.stack(members(init)), some)
    assert_trees_close(ps.unstack(together), [run(step, member, some) for member in members(init)])


def test_members_draw_different_dropout_repeatably(wrap):
    init, step = ps.make_step(kit.noisy_mlp(), cross_entropy, OPTIMIZER)
    fast, population, one = (
        wrap(ps.vmap(step)),
        ps.stack([init(0), init(0), init(1)]),
        batch(dtype=torch.float32),
    )
    assert len(set(fast(population, one)[1]["loss"].compute().tolist())) == 3
    assert_trees_equal(fast(population, one), fast(population, one))


@pytest.mark.filterwarnings("ignore:The loss or its gradient")
def test_fit_with_a_member_that_diverges(tmp_path):
    init, step = ps.make_step(mlp(), kit.with_accuracy, OPTIMIZER, accumulate=2)
    sound = members(init)[0]
    broken = sound.replace(params={name: p * kit.NAN for name, p in sound.params.items()})
    options = {"epochs": 3, "val_data": [batch()], "loggers": None}
    expected, alone = ps.fit(step, sound, batches(5), **options)
    for stop in (3, 15):
        state, history = ps.fit(
            ps.vmap(step),
            ps.stack([broken, sound]),
            batches(5),
            steps=stop,
            run_dir=tmp_path,
            **options,
        )
    assert_trees_close(ps.unstack(state)[1], expected)
    for name in ("loss", "accuracy", "val/loss", "grad_norm", "lr", "skipped"):
        assert history[-1][f"{name}/1"] == pytest.approx(alone[-1][name])
    assert history[-1]["skipped/0"] > 0


def test_members_can_have_their_own_batches():
    init, step = ps.make_step(mlp(), cross_entropy, OPTIMIZER)
    stacked = tuple(map(torch.stack, zip(*batches(3), strict=True)))
    state, _ = ps.vmap(step, shared_batch=False)(ps.stack(members(init)), stacked)
    assert_trees_close(
        ps.unstack(state),
        [step(m, one)[0] for m, one in zip(members(init), batches(3), strict=True)],
    )


def test_stack_names_what_differs():
    init, _ = ps.make_step(mlp(), cross_entropy, OPTIMIZER)
    with pytest.raises(ValueError, match="differ in step"):
        ps.stack([init(), init().replace(step=1)])


def test_scan_equals_calls_in_turn_with_dropout_and_accumulation(wrap):
    init, step = ps.make_step(kit.noisy_mlp(), cross_entropy, OPTIMIZER, accumulate=2)
    data, scanned, state = batches(6, dtype=torch.float32), wrap(ps.scan(step)), init()
    for some in (data[:3], data[3:]):
        state, metrics = scanned(state, tuple(map(torch.stack, zip(*some, strict=True))))
    assert_trees_equal(state, run(wrap(step), init(), data))
    assert metrics["updated"].tolist() == [True, False, True]


@pytest.mark.parametrize("optimizer", [optim.sgd(momentum=0.9), OPTIMIZER])
@pytest.mark.parametrize("name", ["batch_norm", "transformer_layer"])
def test_gradients_through_steps_match_finite_differences(optimizer, name):
    model, loss_fn, data = zoo.ZOO[name]()
    init, step = ps.make_step(model, loss_fn, optimizer)
    first = init()
    direction = {n: torch.randn_like(p) for n, p in first.params.items()}

    def held_out_loss(lr, shift):
        state = first.replace(params={n: p + shift * direction[n] for n, p in first.params.items()})
        state = run(step, optim.with_hyperparams(state, lr=lr), map(data, range(2)))
        return step.evaluate(state, data(9))["loss"].compute()

    at = torch.tensor([0.05, 0.0], dtype=torch.float64)
    expected = torch.stack(
        [
            (held_out_loss(*(at + d)) - held_out_loss(*(at - d))) / 2e-8
            for d in 1e-8 * torch.eye(2, dtype=torch.float64)
        ]
    )
    assert_trees_close(
        torch.func.grad(lambda x: held_out_loss(*x))(at), expected, rtol=1e-4, atol=1e-6
    )
    assert_trees_close(
        torch.autograd.grad(held_out_loss(*at.requires_grad_()), at)[0],
        expected,
        rtol=1e-4,
        atol=1e-6,
    )


@pytest.mark.slow
def test_a_scan_of_a_population_through_inductor():
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, affine=False))
    init, step = ps.make_step(model, cross_entropy, optim.sgd(momentum=0.5))
    runs, data = members(init), batches(4, dtype=torch.float32)
    runs[2] = runs[2].replace(params={"0.weight": runs[2].params["0.weight"] * kit.NAN})
    fast = ps.jit(ps.scan(ps.vmap(step)), donate=True, strict=True)
    pairs = [tuple(map(torch.stack, zip(*data[at : at + 2], strict=True))) for at in (0, 2)]
    *sound, broken = ps.unstack(run(fast, ps.stack(runs), pairs))
    assert_trees_close(sound, [run(step, one, data) for one in runs[:2]], rtol=1e-4, atol=1e-5)
    assert broken.buffers["1.num_batches_tracked"] == 0


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(6, 6, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(2),
    "layer norm": lambda: nn.LayerNorm(6),
    "group norm": lambda: nn.GroupNorm(1, 2),
    "attention": Attention,
    "encoder": lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_population_trains_and_evaluates_each_layer_in_each_precision(name, dtype):
    model = nn.Sequential(nn.Linear(4, 6), LAYERS[name](), nn.Flatten(), nn.Linear(12, 3))
    init, exact = ps.make_step(model, cross_entropy, optim.sgd())
    _, step = ps.make_step(model, cross_entropy, optim.sgd(), precision=ps.Precision(dtype))
    one, tolerance = (torch.randn(8, 2, 4), batch()[1]), 1e-5 if dtype is torch.float32 else 3e-2
    runs = members(init, (0.5, 0.1))
    together, _ = ps.vmap(step)(ps.stack(runs), one)
    apart = [exact(run, one)[0] for run in runs]
    assert_trees_close(ps.unstack(together), apart, atol=tolerance)
    assert_trees_close(
        ps.vmap(step).evaluate(together, one)["loss"].compute(),
        torch.stack([exact.evaluate(run, one)["loss"].compute() for run in apart]),
        atol=tolerance,
    )


def test_stack_refuses_members_with_other_schedules():
    states = [
        ps.init_state(mlp(), optim.sgd(optim.schedules.cosine(peak, steps=9))) for peak in (1, 2)
    ]
    with pytest.raises(ValueError, match="different schedules for lr"):
        ps.stack(states)


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    """A run of two members, the second of which gets worse, and its folder."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 6), nn.Linear(6, 3)).double()
    init, step = ps.make_step(model, cross_entropy, optim.sgd())
    hooks = [
        ps.hooks.EarlyStopping(patience=1),
        ps.hooks.RecomputeBatchNorm(model, lambda m, b: m(b[0]), [batch(seed=5)]),
        ps.hooks.Sample(model, lambda m: {"bias": m[2].bias[0]}, every=3),
    ]
    population, folder = ps.stack(members(init, (0.01, 50))), tmp_path_factory.mktemp("hooked")
    options = {"epochs": 4, "val_data": [batch(seed=5)], "hooks": hooks, "run_dir": folder}
    state, history = ps.fit(ps.vmap(step), population, [batch(seed=5)], **options)
    return types.SimpleNamespace(init=init, state=state, history=history, folder=folder)


def test_early_stopping_follows_the_best_member(hooked):
    history = hooked.history
    assert len(history) == 4 and history[-1]["val/loss"] > history[0]["val/loss"]


def test_statistics_are_recomputed_for_each_member(hooked):
    assert_trees_close(hooked.state.buffers["0.running_mean"][1], batch(seed=5)[0].mean(0))


def test_each_member_logs_its_own_samples(hooked):
    assert {"bias/0", "bias/1"} <= set(kit.events(hooked.folder).Tags()["scalars"])


def test_a_populations_checkpoint_does_not_load_as_one_run(hooked):
    with pytest.raises(ps.CheckpointError, match="a population of 2, but this state is one run"):
        ps.load(hooked.folder, like=hooked.init())


def test_forgetting_vmap_or_stack_is_named():
    init, step = ps.make_step(mlp(), cross_entropy, OPTIMIZER)
    with pytest.raises(ValueError, match=r"ps.vmap\(step\)"):
        step(ps.stack(members(init)), batch())
    with pytest.raises(ValueError, match="ps.stack"):
        ps.vmap(step)(members(init), batch())
