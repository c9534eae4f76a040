import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import kit
import purestep as ps
from curvature_kit import F32, F64, cnn, descended, flat, loss_of, params_of, trained, unflat
from kit import assert_trees_close, batch, batches, cross_entropy, mlp
from purestep import curvature, optim
from purestep.testing import check_step

MATRICES = ("hessian", "gauss_newton")


def dense(matrix, model, params, one):
    if matrix == "hessian":
        slope = torch.func.grad(lambda vector: loss_of(model)(unflat(vector, params), *one))
        return torch.func.jacrev(slope)(flat(params))
    logits = lambda vector: functional_call(model, unflat(vector, params), one[0])  # noqa: E731
    jacobian, chances = torch.func.jacrev(logits)(flat(params)), logits(flat(params)).softmax(1)
    middle = chances.diag_embed() - chances[:, :, None] * chances[:, None]
    return (jacobian.mT @ middle @ jacobian).mean(0)


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("make", [mlp, cnn])
def test_newton_matches_a_dense_solution(make, matrix):
    model, data = make(), batches(3)

    def direction(number, params, one, slope):
        damping = torch.eye(len(slope), dtype=F64) * (1.5 + number)
        return torch.linalg.solve(dense(matrix, model, params, one) + damping, slope)

    maker = curvature.newton(lambda count: 1.5 + count, 60, matrix)
    assert_trees_close(trained(model, maker, data, 1.0), descended(model, data, 1.0, direction))


def test_a_few_iterations_give_the_best_step_in_the_krylov_space(wrap):
    model, data = mlp(), batches(2)

    def direction(number, params, one, slope):
        damped = dense("gauss_newton", model, params, one) + 0.1 * torch.eye(len(slope), dtype=F64)
        space = torch.stack([slope, damped @ slope, damped @ damped @ slope], 1)
        return space @ torch.linalg.solve(space.T @ damped @ space, space.T @ slope)

    found = trained(model, curvature.newton(0.1, 3, "gauss_newton"), data, wrap=wrap)
    assert_trees_close(found, descended(model, data, 0.1, direction))


def on_quadratic(curvatures, start, wrap, **options):
    """The direction and the metrics for the loss Σ curvature·w²/2."""
    model = nn.ParameterDict({"w": torch.tensor(start, dtype=F64)})
    maker = curvature.newton(0.0, 4, **options)
    init, step = ps.make_step(
        model, lambda m, c: (c * m.w.square()).sum() / 2, optim.sgd(1.0), grads=maker
    )
    state, metrics = wrap(step)(init(), torch.tensor(curvatures, dtype=F64))
    assert not metrics["skipped"]
    direction = (model.w - state.params["w"]).tolist()
    return pytest.approx(direction), int(metrics["cg_iterations"]), bool(metrics["cg_negative"])


def test_iterations_after_convergence_change_nothing(wrap):
    assert on_quadratic([2, 2], [1, 0], wrap) == ([1, 0], 1, False)
    assert on_quadratic([2, 2], [0, 0], wrap) == ([0, 0], 0, False)
    assert on_quadratic([1, 5], [3, 4], wrap)[0] == [3, 4]
    assert on_quadratic([1, 1.01], [3, 4], wrap, tolerance=0.1)[1] == 1


def test_the_solver_stops_before_negative_curvature(wrap):
    assert on_quadratic([-2, -3], [1, 1], wrap) == ([-2, -3], 0, True)
    # The first step is along g = (4, −1), by gᵀg / gᵀHg.
    assert on_quadratic([4, -1], [1, 1], wrap) == ([4 * 17 / 63, -17 / 63], 1, True)


@pytest.mark.parametrize("matrix", MATRICES)
def test_a_loss_without_curvature_gets_the_gradient_over_the_damping(matrix):
    model, options = nn.Linear(4, 1).double(), {"loss_fn": lambda m, b: m(b[0]).mean()}
    assert_trees_close(
        trained(model, curvature.newton(4.0, matrix=matrix), [batch()], 1.0, **options),
        trained(model, None, [batch()], 0.25, **options),
    )


def test_a_product_that_is_not_finite_skips_the_update(wrap):
    model = nn.ParameterDict({"w": torch.tensor([0.0, 1.0])})
    init, step = ps.make_step(
        model, lambda m, _: (m.w**1.5).sum(), optim.sgd(), grads=curvature.newton(iterations=2)
    )
    state, metrics = wrap(step)(init(), torch.zeros(1))
    assert metrics["skipped"] and state.params["w"].tolist() == [0, 1]


@pytest.mark.parametrize("matrix", MATRICES)
def test_the_laws_hold(matrix):
    maker = curvature.newton(iterations=2, matrix=matrix)
    init, step = ps.make_step(mlp(), cross_entropy, optim.sgd(0.5), grads=maker)
    check_step(init, step, batches(3), compiled="eager")
    init, step = ps.make_step(kit.noisy_mlp(F64), cross_entropy, optim.sgd(0.5), grads=maker)
    check_step(init, step, [batch(), kit.poisoned(batch()), batch(5)])


@pytest.mark.parametrize("matrix", MATRICES)
def test_attention_and_checkpointing_change_nothing(matrix):
    maker, data = curvature.newton(5.0, 2, matrix), [x.double() for x in kit.sequences(3, size=2)]
    plain, checkpointed = (
        trained(kit.transformer(1, checkpointed=on).double(), maker, data, 1.0, kit.reconstruction)
        for on in (False, True)
    )
    assert_trees_close(checkpointed, plain)


def test_a_step_can_be_differentiated_with_respect_to_its_damping():
    model, maker = mlp(), curvature.newton(1.0, 3, "gauss_newton")
    init, step = ps.make_step(model, cross_entropy, optim.sgd(1.0), grads=maker)

    def loss_after(damping, factor):
        state = optim.with_hyperparams(init(), damping=damping)
        state = state.replace(params={name: p * factor for name, p in params_of(model).items()})
        return loss_of(model)(dict(step(state, batch())[0].params), *batch(seed=1))

    given = [torch.tensor(value, dtype=F64, requires_grad=True) for value in (0.5, 1.1)]
    assert torch.autograd.gradcheck(loss_after, given)


def test_a_sparse_table_keeps_the_plain_gradient():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), mlp()).double()
    one = torch.arange(8) % 5, batch()[1]
    with pytest.warns(ps.PurestepWarning, match=r"plain gradient to 0\.weight"):
        found = trained(model, curvature.newton(), [one])
    assert_trees_close(found["0.weight"], trained(model, None, [one])["0.weight"])
    body = trained(model[1], curvature.newton(), [(model[0](one[0]).detach(), one[1])])
    assert_trees_close(found["1.0.weight"], body["0.weight"])


def test_gauss_newton_is_loud_about_a_prediction_that_hides_the_curvature():
    def attempt(model, loss_fn, **options):
        maker = curvature.newton(matrix="gauss_newton", **options)
        return trained(model, maker, [batch()], loss_fn=loss_fn)

    model = nn.Sequential(*mlp(), nn.LogSoftmax(1))
    likelihood = lambda m, b: F.nll_loss(m(b[0]), b[1])  # noqa: E731
    with pytest.raises(ValueError, match=r"log-probabilities.*output="):
        attempt(model, likelihood)
    assert_trees_close(attempt(model, likelihood, output="2"), attempt(model[:3], cross_entropy))
    pair = nn.ModuleList([mlp(), mlp()])
    with pytest.warns(ps.PurestepWarning, match=r"does not depend on 0\.0\.weight"):
        attempt(pair, lambda m, b: cross_entropy(m[0], b) + cross_entropy(m[1], b))
    with pytest.raises(ValueError, match="the loss does not depend on the output"):
        attempt(pair, lambda m, b: (cross_entropy(m[0], b), m[1](b[0]))[0])


def test_what_newton_cannot_do_is_refused():
    def with_own_backward(model, batch):
        cross_entropy(model, batch).backward()
        return cross_entropy(model, batch)

    model, maker = mlp(F32), curvature.newton()
    with pytest.raises(ValueError, match="cannot take accumulate="):
        ps.make_step(model, cross_entropy, optim.sgd(), grads=maker, accumulate=2)
    ranks = ps.parallel.DataParallel(0, 2, torch.device("cpu"), False, None, False)
    with pytest.raises(ValueError, match="cannot take parallel="):
        ps.make_step(model, cross_entropy, optim.sgd(), grads=maker, parallel=ranks)
    with pytest.raises(ValueError, match=r"cannot see a backward\(\)"):
        trained(model, maker, [batch(dtype=F32)], loss_fn=with_own_backward)
    for bad in ({"matrix": "fisher"}, {"iterations": 0}, {"tolerance": 1}, {"output": "2"}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            curvature.newton(**bad)
