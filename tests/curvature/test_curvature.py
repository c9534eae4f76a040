import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils.flop_counter import FlopCounterMode

import kit
import purestep as ps
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    cross_entropy,
    mlp,
    run,
)
from purestep import curvature, optim
from purestep.curvature import _kbfgs, _linalg
from purestep.testing import assert_finite, check_step

pytestmark = pytest.mark.filterwarnings(
    "ignore:shampoo leaves the plain", "ignore::FutureWarning", "ignore:Full backward hook"
)
F32, F64 = torch.float32, torch.float64


def cnn():
    layers = [nn.Conv2d(2, 3, 2, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 2, stride=1), nn.Tanh()]
    return nn.Sequential(
        nn.Unflatten(1, (2, 1, 2)), *layers, nn.Flatten(), nn.Linear(4, 3)
    ).double()


def squared_error(model, batch):
    return (model(batch[0]) - F.one_hot(batch[1], 3)).square().sum(1).mean() / 2


def shaped(model, maker, data, loss_fn=cross_entropy):
    """The last batch's preconditioned gradient as {layer: [weight | bias]}, and the state."""
    spy = optim.Transform(
        lambda p: {n: 0 * v for n, v in p.items()}, lambda g, s, p, context=None: ({}, dict(g))
    )
    init, step = ps.make_step(model, loss_fn, spy, grads=maker)
    state = run(step, init(), data)
    return matrices(state.opt_state), state


def matrices(named, lead=0):
    layers = [name.removesuffix("weight") for name in named if name.endswith("weight")]
    return {
        layer: torch.cat(
            [
                named[layer + "weight"].flatten(lead + 1),
                *([named[layer + "bias"][..., None]] if layer + "bias" in named else []),
            ],
            -1,
        )
        for layer in layers
    }


def loss_of(model):
    return lambda params, x, y: F.cross_entropy(functional_call(model, params, x), y)


def params_of(model):
    return {name: param.detach() for name, param in model.named_parameters()}


@pytest.fixture
def asdl(monkeypatch):
    # It decorates some helpers with TorchScript, which newer releases of torch lack.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    return importlib.import_module("asdl")


def with_asdl(model, maker, data, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for inputs, labels in data:
        optimizer.zero_grad()
        maker.setup_loss_call(loss, maker.setup_model_call(model, inputs), labels)
        maker.forward_and_backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("make", [mlp, cnn])
@pytest.mark.parametrize(
    ("fisher", "likelihood"),
    [("empirical", "categorical"), ("exact", "categorical"), ("exact", "gaussian")],
)
def test_kfac_matches_asdl(asdl, make, fisher, likelihood):
    model, data = make(), batches(7)
    maker = curvature.kfac(0.05, 3, fisher, likelihood=likelihood, warmup=2, bias="separate")
    gaussian = likelihood == "gaussian"
    init, step = ps.make_step(
        model, squared_error if gaussian else cross_entropy, optim.sgd(0.02), grads=maker
    )
    state = run(step, init(), data)
    config = asdl.PreconditioningConfig(
        data_size=8, damping=0.05, preconditioner_upd_interval=3, preconditioner_warmup_steps=2
    )
    theirs = asdl.KfacGradientMaker(
        model,
        config,
        fisher_type=asdl.FISHER_EMP if fisher == "empirical" else asdl.FISHER_EXACT,
        loss_type=asdl.LOSS_MSE if gaussian else asdl.LOSS_CROSS_ENTROPY,
    )

    def half_squares(output, labels, reduction="mean"):
        losses = (output - F.one_hot(labels, 3)).square().sum(1) / 2
        return losses.mean() if reduction == "mean" else losses.sum()

    assert_matches(
        state,
        with_asdl(model, theirs, data, half_squares if gaussian else F.cross_entropy),
        atol=1e-7,
    )


@pytest.mark.parametrize("make", [mlp, cnn])
def test_shampoo_matches_asdl(asdl, make, monkeypatch):
    # ASDL's root adds the damping to the stored sum itself, so give it a copy. And its iteration
    # gives up early on some ill-conditioned sums, so damp well.
    root = asdl.precondition.shampoo.ComputePower
    monkeypatch.setattr(
        asdl.precondition.shampoo, "ComputePower", lambda s, *a, **k: root(s.clone(), *a, **k)
    )
    model, data = make().float(), batches(6, dtype=F32)
    start = copy.deepcopy(params_of(model))
    init, step = ps.make_step(
        model, cross_entropy, optim.sgd(0.02), grads=curvature.shampoo(0.1, 2)
    )
    state = run(step, init(), data)
    config = asdl.PreconditioningConfig(damping=0.1, preconditioner_upd_interval=2)
    theirs = params_of(
        with_asdl(model, asdl.ShampooGradientMaker(model, config), data, F.cross_entropy)
    )
    for name, param in state.params.items():
        assert (param - theirs[name]).norm() < 0.01 * (param - start[name]).norm(), name


def test_kfac_is_the_inverse_of_the_dense_kronecker_product_with_a_column_of_ones():
    model, (x, y) = mlp(), batch()
    found, _ = shaped(model, curvature.kfac(0.1, fisher="exact"), [(x, y)])
    plain = matrices(grad(loss_of(model))(params_of(model), x, y))["0."]
    hidden = model[0](x).detach()
    chances, slopes = model(x).detach().softmax(1), vmap(jacrev(model[1:]))(hidden).detach()
    outer = (
        slopes.mT @ (chances.diag_embed() - chances[:, :, None] * chances[:, None]) @ slopes
    ).mean(0)
    inner = F.pad(x, (0, 1), value=1).T @ F.pad(x, (0, 1), value=1) / 8
    pi = (inner.trace() / 5 / (outer.trace() / 6)).sqrt()
    dense = torch.kron(
        outer + 0.1**0.5 / pi * torch.eye(6, dtype=F64),
        inner + 0.1**0.5 * pi * torch.eye(5, dtype=F64),
    )
    assert_trees_close(found["0."], torch.linalg.solve(dense, plain.flatten()).view(6, 5))


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_the_sampled_fisher_approaches_the_exact(likelihood):
    model, data = mlp(), [batch(20_000)]
    model[2].weight.data *= 4
    sampled, exact = (
        shaped(model, curvature.kfac(fisher=kind, likelihood=likelihood), data)[
            1
        ].grads_state.own.slots
        for kind in ("mc", "exact")
    )
    for name in exact:
        assert 0 < (sampled[name]["B"] - exact[name]["B"]).norm() < 0.05 * exact[name]["B"].norm()


@pytest.mark.parametrize(
    "options",
    [{"padding": "same", "padding_mode": "reflect", "dilation": 2}, {"stride": 2, "padding": 1}],
)
def test_a_convolutions_patches_give_its_gradient(options):
    model, data = nn.Conv2d(2, 3, (2, 3), **options).double(), [torch.randn(1, 2, 5, 6, dtype=F64)]
    _, state = shaped(
        model, curvature.seng(examples=1, rank=32), data, lambda m, x: m(x).sin().sum()
    )
    slot = state.grads_state.own.slots["weight"]
    expected = grad(lambda p: functional_call(model, p, data[0]).sin().sum())(params_of(model))
    assert_trees_close(slot["deltas"][0].T @ slot["inputs"][0], matrices(expected)[""])


def test_kfac_on_a_sequence_sums_over_positions():
    model, x, target = (
        nn.Linear(3, 2).double(),
        torch.randn(4, 5, 3, dtype=F64),
        torch.randn(4, 5, 2, dtype=F64),
    )
    _, state = shaped(
        model,
        curvature.kfac(fisher="empirical"),
        [x],
        lambda m, x: (m(x) * target).sum((1, 2)).mean(),
    )
    slot, rows = state.grads_state.own.slots["weight"], F.pad(x, (0, 1), value=1).flatten(0, 1)
    assert_trees_close(
        (slot["A"], slot["B"]),
        (rows.T @ rows / 20, target.flatten(0, 1).T @ target.flatten(0, 1) / 4),
    )


def test_a_of_4_and_b_of_1_divide_the_gradient_by_4_41():
    model, root = nn.Linear(2, 2, bias=False).double(), 2**0.5 * torch.eye(2, dtype=F64)
    found, _ = shaped(
        model,
        curvature.kfac(0.01, fisher="empirical"),
        [2 * root],
        lambda m, x: (m(x) * root).sum(1).mean(),
    )
    assert_trees_close(found[""], 2 * torch.eye(2, dtype=F64) / 4.41)


def changes(maker, key):
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(), grads=maker)
    state, moved = init(), []
    for at, one in enumerate(batches(10)):
        old, (state, _) = state.grads_state.own.slots["0.weight"][key], step(state, one)
        moved += [at] * (not torch.equal(old, state.grads_state.own.slots["0.weight"][key]))
    return moved


def test_the_refresh_schedule():
    assert changes(curvature.kfac(every=3, warmup=2), "A_inv") == [0, 1, 2, 5, 8]
    two_rates = curvature.kfac(every=6, statistics_every=2, decay=0.9)
    assert (changes(two_rates, "A"), changes(two_rates, "A_inv")) == ([0, 2, 4, 6, 8], [0, 6])


def test_statistics_are_a_moving_average():
    model, data = mlp(), batches(2)
    first, second, both = (
        shaped(model, curvature.kfac(every=1, decay=0.75), d)[1].grads_state.own.slots["0.weight"][
            "A"
        ]
        for d in (data[:1], data[1:], data)
    )
    assert_trees_close(both, 0.75 * first + 0.25 * second)


def linear_loss(model, slope):
    return (model.weight * slope).sum()


def test_shampoos_first_step_on_diag_3_4_is_the_identity():
    found, _ = shaped(
        nn.Linear(2, 2, bias=False).double(),
        curvature.shampoo(0.0),
        [torch.tensor([3.0, 4.0], dtype=F64).diag()],
        linear_loss,
    )
    assert_trees_close(found[""], torch.eye(2, dtype=F64))


@pytest.mark.parametrize("graft", [False, True])
def test_shampoo_in_blocks_matches_scipy(graft):
    from scipy.linalg import fractional_matrix_power

    slopes = list(torch.randn(3, 5, 7, dtype=F64))
    found, _ = shaped(
        nn.Linear(7, 5, bias=False).double(),
        curvature.shampoo(0.01, 1, block_size=4, graft=graft),
        slopes,
        linear_loss,
    )

    def root(total):
        damped = total + 0.01 * torch.linalg.matrix_norm(total, 2) * torch.eye(
            len(total), dtype=F64
        )
        return torch.tensor(fractional_matrix_power(damped.numpy(), -0.25).real)

    expected = torch.empty(5, 7, dtype=F64)
    for place in [
        (rows, columns) for rows in (slice(4), slice(4, 5)) for columns in (slice(4), slice(4, 7))
    ]:
        blocks = [slope[place] for slope in slopes]
        expected[place] = (
            root(sum(b @ b.T for b in blocks)) @ blocks[-1] @ root(sum(b.T @ b for b in blocks))
        )
    assert_trees_close(found[""], expected * (slopes[-1].norm() / expected.norm() if graft else 1))


def test_psgd_learns_the_inverse_of_a_kronecker_hessian():
    left, right = (
        torch.tensor([[4.0, 1], [1, 1]], dtype=F64),
        torch.tensor([[3.0, -1, 0], [-1, 1, 0.3], [0, 0.3, 0.5]], dtype=F64),
    )
    model = nn.Linear(3, 2, bias=False).double()
    found, _ = shaped(
        model,
        curvature.psgd(0.01, 1),
        [torch.zeros(1)] * 700,
        lambda m, _: (m.weight * (left @ m.weight @ right)).sum() / 2,
    )
    # Newton's step from W is W.
    assert (found[""] - model.weight).norm() < 0.1 * model.weight.norm()


@pytest.mark.parametrize(("make", "examples"), [(mlp, 16), (mlp, 5), (cnn, 8)])
def test_seng_solves_the_dense_damped_empirical_fisher(make, examples):
    model, first, later = make(), batch(), batch(3, seed=1)
    found, _ = shaped(model, curvature.seng(0.1, examples=examples, rank=3), [first, later])
    each = vmap(grad(loss_of(model)), (None, 0, 0))(
        params_of(model), first[0][:examples, None], first[1][:examples, None]
    )
    plain = matrices(grad(loss_of(model))(params_of(model), *later))
    for layer, rows in matrices(each, lead=1).items():
        rows = rows.flatten(1)
        fisher = rows.T @ rows / len(rows) + 0.1 * torch.eye(rows.shape[1], dtype=F64)
        assert_trees_close(
            found[layer].flatten(), torch.linalg.solve(fisher, plain[layer].flatten())
        )


def test_sengs_sketch_approximates_the_exact_step():
    model, data = nn.Linear(400, 3).double(), [(torch.randn(8, 400, dtype=F64), batch()[1])]
    sketched, exact, plain = (
        shaped(model, maker, data)[0][""]
        for maker in (curvature.seng(5.0, sketch=200), curvature.seng(5.0), None)
    )
    assert 0 < (sketched - exact).norm() < 0.1 * (plain / 5 - exact).norm()


def test_a_bfgs_update_meets_the_secant_equation():
    root, step, change = (
        torch.randn(4, 4, dtype=F64),
        torch.ones(4, dtype=F64),
        torch.rand(4, dtype=F64),
    )
    inverse = root @ root.T + torch.eye(4)
    assert_trees_close(_linalg.bfgs_update(inverse, step, change) @ change, step)
    damped = _kbfgs.powell_damped(inverse, -step, change)
    assert_trees_close(damped @ change, 0.2 * change @ inverse @ change)


def test_kbfgs_matches_the_papers_recursion():
    model, data, root = nn.Linear(4, 3).double(), batches(5), 0.3**0.5
    init, step = ps.make_step(
        model, cross_entropy, optim.sgd(0.5), grads=curvature.kbfgs(0.3, 1, decay=0.9)
    )

    def bfgs(h, s, y):
        turn = torch.eye(len(s), dtype=F64) - torch.outer(s, y) / (s @ y)
        return turn @ h @ turn.T + torch.outer(s, s) / (s @ y)

    weight, earlier, outer = matrices(params_of(model))[""], None, torch.eye(3, dtype=F64)
    for x, labels in data:
        a = F.pad(x, (0, 1), value=1)
        errors = [
            (a @ w.T).softmax(1) - F.one_hot(labels, 3)
            for w in (weight, weight if earlier is None else earlier)
        ]
        if earlier is None:
            moment = a.T @ a / 8
            inner = (moment + root * torch.eye(5, dtype=F64)).inverse()
        else:
            moment = 0.9 * moment + 0.1 * a.T @ a / 8
            s, y = (weight - earlier) @ a.mean(0), (errors[0] - errors[1]).mean(0)
            if s @ y < 0.2 * y @ outer @ y:
                theta = 0.8 * y @ outer @ y / (y @ outer @ y - s @ y)
                s = theta * s + (1 - theta) * outer @ y
            outer = bfgs(outer, s, y + root * s)
        s = inner @ a.mean(0)
        inner = bfgs(inner, s, moment @ s + root * s)
        earlier, weight = weight, weight - 0.5 * outer @ (errors[0].T @ a / 8) @ inner
    assert_trees_close(matrices(run(step, init(), data).params)[""], weight)


METHODS = {
    "kfac": lambda: curvature.kfac(every=2, fisher="exact", decay=0.5),
    "kfac empirical": lambda: curvature.kfac(every=2, fisher="empirical"),
    "shampoo": lambda: curvature.shampoo(every=2, graft=True),
    "psgd": lambda: curvature.psgd(every=2),
    "seng": lambda: curvature.seng(every=2, examples=7, sketch=6),
    "kbfgs": lambda: curvature.kbfgs(every=2),
}


@pytest.mark.parametrize("name", METHODS)
def test_the_laws_hold(name):
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(0.05), grads=METHODS[name]())
    check_step(init, step, batches(3), compiled="eager")
    check_step(
        *step.accumulating(2),
        ps.testing.batches_like(batch(), extreme=True, non_finite=True),
        examples=5,
    )


@pytest.mark.parametrize("make", [mlp, cnn])
@pytest.mark.parametrize("name", METHODS)
def test_accumulation_short_batches_loss_scaling_and_resume_change_nothing(name, make, tmp_path):
    model, parts = make(), [batch(size, seed) for seed, size in enumerate((5, 1, 2, 4, 3))]
    init, whole = ps.make_step(model, cross_entropy, optim.sgd(0.05), grads=METHODS[name]())
    expected = run(whole, init(), [kit.joined(parts[:2]), kit.joined(parts[2:4]), parts[4]] * 2)
    scaled = ps.Precision(F32, scaled=True)
    init, step = ps.make_step(
        model, cross_entropy, optim.sgd(0.05), grads=METHODS[name](), accumulate=2, precision=scaled
    )
    for stop in (1, 10):
        state, history = ps.fit(step, init(), parts, steps=stop, run_dir=tmp_path, loggers=[])
    assert_trees_close(state.params, expected.params, atol=1e-7)
    assert history[-1]["curvature_failures"] == 0


def test_phases_keep_their_own_curvature_and_count():
    model = nn.ModuleDict({"a": mlp(), "b": mlp()})
    phases = {
        "a": ps.Phase(lambda m, b: cross_entropy(m.a, b), optim.sgd(), "a.*"),
        "b": ps.Phase(
            lambda m, b: cross_entropy(m.b, b),
            optim.sgd(0.05),
            "b.*",
            ps.Window(every=2),
            METHODS["kfac"](),
        ),
    }
    init, step = ps.make_step(model, phases=phases)
    state = run(step, init(), batches(8))
    init, alone = ps.make_step(model.b, cross_entropy, optim.sgd(0.05), grads=METHODS["kfac"]())
    assert_trees_close(
        ps.to_module(model, state).b.state_dict(),
        ps.to_module(model.b, run(alone, init(), batches(8)[1::2])).state_dict(),
    )


def test_only_a_refresh_factorises_and_it_does_so_in_float32():
    graphs = []
    init, step = ps.make_step(
        mlp(F32),
        cross_entropy,
        optim.sgd(),
        grads=curvature.kfac(every=3),
        precision=ps.Precision(torch.bfloat16),
    )
    state = run(
        ps.jit(step, strict=True, backend=lambda g, _: (graphs.append(g.code), g.forward)[1]),
        init(),
        batches(7, dtype=F32),
    )
    assert ["cholesky" in code for code in graphs] == [True, False]
    assert state.grads_state.own.slots["0.weight"]["A_inv"].dtype is F32


def test_a_failed_factorisation_keeps_the_last_good_one_and_is_counted(wrap):
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(), grads=curvature.kfac(every=1))
    step = wrap(step)
    good, _ = step(init(), batch())
    singular = torch.zeros(8, 4, dtype=F64), batch()[1]
    state, metrics = step(optim.with_hyperparams(good, damping=0.0), singular)
    assert_trees_equal(
        state.grads_state.own.slots["0.weight"], good.grads_state.own.slots["0.weight"]
    )
    assert metrics["curvature_failures"] >= 1 and not metrics["skipped"]
    assert_finite(state)


def test_layers_left_alone_are_named_once_and_get_the_plain_gradient():
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True), nn.LayerNorm(3)).double()
    with pytest.warns(
        ps.PurestepWarning, match="kfac leaves the plain gradient to 2.weight, 2.bias"
    ) as caught:
        init, step = ps.make_step(model, cross_entropy, optim.sgd(1.0), grads=curvature.kfac())
        state, _ = step(init(), batch()), init()
    plain = grad(loss_of(model))(params_of(model), *batch())
    assert len(caught) == 1
    assert_trees_close(model[2].weight - state[0].params["2.weight"], plain["2.weight"])


def test_the_docs_sharpness_aware_minimisation_matches_a_hand_written_loop(wrap):
    from test_docs import BLOCK

    scope = {}
    exec("\n".join(BLOCK.findall((kit.TESTS.parent / "docs/curvature.md").read_text())), scope)
    model, data = mlp(), batches(3)
    init, step = ps.make_step(
        model, cross_entropy, optim.sgd(0.1), grads=scope["SharpnessAware"](0.5)
    )
    state, params = run(wrap(step), init(), data), params_of(model)
    for one in data:
        slope = grad(loss_of(model))(params, *one)
        norm = torch.cat([g.flatten() for g in slope.values()]).norm()
        slope = grad(loss_of(model))(
            {n: p + 0.5 * slope[n] / norm for n, p in params.items()}, *one
        )
        params = {n: p - 0.1 * slope[n] for n, p in params.items()}
    assert_trees_close(dict(state.params), params)


@pytest.mark.parametrize("name", ["kfac empirical", "shampoo"])
def test_a_compiled_step_preconditions_the_thin_factors_of_a_gradient(name):
    def operations(step, state):
        with FlopCounterMode(display=False) as counter:
            state, _ = step(state, batch())
        return counter.get_total_flops(), state

    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64)).double()
    init, step = ps.make_step(model, cross_entropy, optim.sgd(0.1), grads=METHODS[name]())
    fast, state = kit.traced(step), run(step, init(), [batch()])
    fast(state, batch())
    (few, ours), (many, expected) = operations(fast, state), operations(step, state)
    assert few < 0.6 * many
    assert_trees_close(ours, expected)


def test_kfac_finds_the_classes_of_a_segmentation():
    class ChannelsLast(nn.Sequential):
        def forward(self, x):
            return super().forward(x).permute(0, 2, 3, 1).flatten(1, 2)

    layer, data = (
        nn.Conv2d(2, 3, 1).double(),
        [(torch.randn(4, 2, 5, 5, dtype=F64), torch.randint(3, (4, 5, 5)))],
    )
    first = shaped(nn.Sequential(layer), curvature.kfac(fisher="exact"), data)[0]
    last = shaped(
        ChannelsLast(layer),
        curvature.kfac(fisher="exact"),
        data,
        lambda m, b: F.cross_entropy(m(b[0]).mT, b[1].flatten(1)),
    )[0]
    assert_trees_close(first, last)


def test_kfac_says_when_the_prediction_is_in_doubt():
    with pytest.raises(ValueError, match="comes from a Softmax"):
        shaped(mlp().append(nn.Softmax(1)), curvature.kfac(), [batch()])
    with pytest.raises(ValueError, match="squared error"):
        shaped(mlp(), curvature.kfac(), [batch()], lambda m, b: F.mse_loss(m(b[0]), b[0][:, :3]))
    with pytest.warns(ps.PurestepWarning, match="does not depend on 0.0.weight"):
        shaped(
            nn.ModuleList([mlp(), mlp()]),
            curvature.kfac(),
            [batch()],
            lambda m, b: cross_entropy(m[0], b) + m[1](b[0]).mean(),
        )


def step_with(**methods):
    maker = type("Own", (ps.GradientMaker,), {"init": lambda *_: torch.zeros(()), **methods})()
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(), grads=maker)
    return step(init(), batch())


@pytest.mark.parametrize(
    ("message", "methods"),
    [
        (
            "for 0.weight",
            {"precondition": lambda _, g, __, s, c: ({n: v.mean(0) for n, v in g.items()}, s)},
        ),
        ("left out 0.weight", {"precondition": lambda _, g, __, s, c: ({}, s)}),
        ("must return", {"precondition": lambda _, g, __, s, c: g}),
        ("dataclasses.replace", {"gradients": lambda _, objective, s: objective().grads}),
        ("reports 'loss' itself", {"metrics": lambda _, s: {"loss": s}}),
    ],
)
def test_a_makers_mistakes_are_named(message, methods):
    with pytest.raises((TypeError, ValueError), match=message):
        step_with(**methods)


def test_a_makers_state_stays_finite():
    state, metrics = step_with(precondition=lambda _, g, __, s, c: (g, s * kit.NAN))
    assert metrics["skipped"] and state.grads_state == 0
