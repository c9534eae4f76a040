"""What holds for every curvature method."""

import pytest
import torch
from torch import nn
from torch.func import grad
from torch.utils.flop_counter import FlopCounterMode

import kit
import purestep as ps
from curvature_kit import F32, cnn, loss_of, params_of, trained
from kit import assert_trees_close, assert_trees_equal, batch, batches, cross_entropy, mlp, run
from purestep import curvature, optim
from purestep.testing import check_step

pytestmark = pytest.mark.filterwarnings(
    "ignore:shampoo leaves the plain", "ignore::FutureWarning", "ignore:Full backward hook"
)


METHODS = {
    "kfac": lambda: curvature.kfac(every=2, fisher="exact", decay=0.5),
    "kfac empirical": lambda: curvature.kfac(every=2, fisher="empirical"),
    "ekfac": lambda: curvature.ekfac(every=2, fisher="exact", statistics_every=1, decay=0.5),
    "full": lambda: curvature.natural_gradient(every=2, fisher="empirical", structure="full"),
    "layer": lambda: curvature.natural_gradient(every=2, fisher="empirical", structure="layer"),
    "unit": lambda: curvature.natural_gradient(
        every=2, fisher="exact", structure="unit", decay=0.5
    ),
    "diagonal": lambda: curvature.natural_gradient(every=2, fisher="empirical"),
    "shampoo": lambda: curvature.shampoo(every=2, graft=True),
    "psgd": lambda: curvature.psgd(every=2),
    "seng": lambda: curvature.seng(every=2, examples=7, sketch=6),
    "kbfgs": lambda: curvature.kbfgs(every=2),
}
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if name in ("full", "layer", "unit") else [])
    for name in METHODS
]


@pytest.mark.parametrize("name", NAMES)
def test_the_laws_hold(name):
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(0.05), grads=METHODS[name]())
    check_step(init, step, batches(3), compiled="eager")
    check_step(
        *step.accumulating(2),
        ps.testing.batches_like(batch(), extreme=True, non_finite=True),
        examples=5,
    )


@pytest.mark.parametrize("make", [mlp, cnn])
@pytest.mark.parametrize("name", NAMES)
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


BY_EXAMPLE = {name: METHODS[name] for name in ("ekfac", "full", "layer", "unit", "diagonal")} | {
    "hessian": lambda: curvature.newton(iterations=3),
    "gauss_newton": lambda: curvature.newton(iterations=3, matrix="gauss_newton"),
}


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_each_member_of_a_population_has_its_own_curvature(name):
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(0.02), grads=BY_EXAMPLE[name]())
    members = [optim.with_hyperparams(init(), damping=damping) for damping in (0.1, 2.0)]
    together = run(ps.vmap(step), ps.stack(members), batches(3))
    for at, member in enumerate(members):
        own = {name: param[at] for name, param in together.params.items()}
        assert_trees_close(own, dict(run(step, member, batches(3)).params))


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_a_frozen_layer_is_as_good_as_a_change_of_the_inputs(name):
    model, data = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), mlp()).double(), batches(2)
    model[1][2].bias.requires_grad_(False)
    found = trained(model, BY_EXAMPLE[name](), data)
    body = trained(model[1], BY_EXAMPLE[name](), [(model[0](x), y) for x, y in data])
    assert_trees_close(found, params_of(model) | {f"1.{key}": p for key, p in body.items()})
    assert torch.equal(found["1.2.bias"], model[1][2].bias)


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_float16_under_a_loss_scale_moves_as_float32_does(name):
    model, data = mlp(F32), batches(2, size=16, dtype=F32)
    half = ps.Precision(torch.float16, init_scale=256.0)
    found = trained(model, BY_EXAMPLE[name](), data, 0.01, precision=half)
    for key, expected in trained(model, BY_EXAMPLE[name](), data, 0.01).items():
        assert (found[key] - expected).norm() < 0.03 * (expected - params_of(model)[key]).norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ekfac", "gauss_newton"])
def test_inductor_gives_the_eager_result(name):
    model, maker = mlp(), BY_EXAMPLE[name]()
    found = trained(model, maker, batches(1), wrap=lambda step: ps.jit(step, strict=True))
    assert_trees_close(found, trained(model, maker, batches(1)))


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


def test_the_docs_sharpness_aware_minimisation_matches_a_hand_written_loop(wrap):
    from test_docs import BLOCK

    scope = {}
    page = (kit.TESTS.parent / "docs/how-to/second-order.md").read_text(encoding="utf-8")
    exec("\n".join(BLOCK.findall(page)), scope)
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


@pytest.mark.slow
@pytest.mark.parametrize("method", ps.curvature.__all__)
def test_a_traced_float32_step_keeps_the_dtypes_of_its_curvature(method, tmp_path):
    maker = getattr(ps.curvature, method)()
    init, step = ps.make_step(kit.mlp(torch.float32), kit.cross_entropy, optim.sgd(), grads=maker)
    state, _ = kit.traced(step)(init(), kit.batch(dtype=torch.float32))
    ps.save(tmp_path / "state", state)
    assert_trees_equal(ps.load(tmp_path / "state", like=init()), state)
