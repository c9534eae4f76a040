"""Adam with moments in bfloat16 and in int8."""

import itertools

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, run, traced
from purestep import optim

DTYPES = torch.bfloat16, torch.int8
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def updates_of(optimizer, grads):
    params = {"w": torch.zeros_like(grads[0])}
    state, found = optimizer.init(params), []
    for grad in grads:
        update, state = optimizer.update({"w": grad}, state, params)
        found.append(update["w"])
    return torch.stack(found)


def torchs_updates(grads):
    param = torch.zeros_like(grads[0], requires_grad=True)
    optimizer, places = torch.optim.Adam([param], 1.0), [param.detach().clone()]
    for grad in grads:
        param.grad = grad
        optimizer.step()
        places.append(param.detach().clone())
    return torch.stack(places).diff(dim=0)


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.02), (torch.int8, 0.1)])
@pytest.mark.parametrize("shape", [(), (5,), (3, 100), (4, 128)])
def test_updates_are_near_torchs_over_several_magnitudes(dtype, error, shape):
    torch.manual_seed(0)
    grads = (torch.randn(60, *shape) + 0.5) * 10 ** (-2 * torch.rand(shape))
    found, expected = updates_of(optim.adam(1.0, moment_dtype=dtype), grads), torchs_updates(grads)
    assert (found - expected).norm() < error * expected.norm()


@each_dtype
def test_a_second_moment_moves_by_less_than_its_last_digit(dtype):
    """Rounded to the nearest value, it would stay, and the updates would not grow back."""
    torch.manual_seed(0)
    sizes = torch.rand(512) / 2 + 0.25
    sizes[::256] = 1  # these hold each block's scale still
    later = torch.where(sizes == 1, sizes, sizes / 4)
    grads = [sizes] * 300 + [later] * 900
    found, expected = updates_of(optim.adam(1.0, moment_dtype=dtype), grads), torchs_updates(grads)
    assert float(found[-1].mean()) == pytest.approx(float(expected[-1].mean()), rel=0.04)


def test_a_tiny_gradient_beside_a_large_one_takes_no_large_step():
    grads = [torch.tensor([1.0, 1e-4, 1e-6, 0.0])] * 5 + [torch.tensor([1.0, 0, 0, 0])] * 20
    found = updates_of(optim.adam(1.0, eps=1e-12, moment_dtype=torch.int8), grads)
    assert found.abs().max() < 10 and not found[:, 3].any()


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.5), (torch.int8, 0.254)])
def test_the_moments_take_less_memory(dtype, share):
    slot = optim.adamw(moment_dtype=dtype).init({"w": torch.ones(64, 64)}).slots["w"]
    assert sum(x.nbytes for x in slot.values()) / (2 * 64 * 64 * 4) == pytest.approx(share, 1e-3)


@each_dtype
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_in_regions_it_follows_the_uncompiled_step_and_resumes(dtype, backend, tmp_path):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-2, moment_dtype=dtype))
    init, step = ps.make_step(kit.transformer(4), kit.reconstruction, optimizer)
    data = kit.sequences(5, 5, 5)
    fast = traced(step, donate=True, backend=backend, memory_budget=1.0)
    whole, _ = ps.fit(fast, init(), data, epochs=2, loggers=[])
    assert_trees_close(whole.params, run(step, init(), data * 2).params, atol=1e-2, rtol=0)
    for epochs in (1, 2):
        resumed, _ = ps.fit(fast, init(), data, epochs=epochs, run_dir=tmp_path, loggers=[])
    assert_trees_equal(kit.learned(resumed), kit.learned(whole))


def test_equal_parameters_share_the_region_of_their_update():
    def regions(layers):
        graphs = []
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(layers)))
        optimizer = optim.adamw(moment_dtype=torch.int8)
        init, step = ps.make_step(model, lambda m, x: m(x).square().mean(), optimizer)
        fast = traced(step, backend=lambda graph, _: graphs.append(graph) or graph, memory_budget=1)
        fast(init(), torch.ones(2, 32))
        return sum(graph.code.count("amax.default") for graph in graphs)

    assert regions(3) == regions(9) == 2


def test_what_would_be_wrong_is_refused():
    with pytest.raises(ValueError, match="moment_dtype must be"):
        optim.adamw(moment_dtype=torch.float16)
    model = kit.mlp()
    init, step = ps.make_step(model, kit.cross_entropy, optim.adam(moment_dtype=torch.int8))
    with pytest.raises(ValueError, match="in int8"):
        optim.export_state(init(), model, torch.optim.Adam(model.parameters()))

    def loss_after(params):
        return step(init().replace(params=params), kit.batch())[0].params["0.bias"].sum()

    with pytest.raises(ValueError, match="No gradient passes"):
        torch.func.grad(loss_after)(dict(init().params))


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations([None, *DTYPES], 2)))
def test_a_run_goes_on_with_another_dtype(before, after, tmp_path):
    model, data = kit.mlp(torch.float32), kit.batches(4, dtype=torch.float32)
    (init, old), (new_init, new) = (
        ps.make_step(model, kit.cross_entropy, optim.adam(0.01, moment_dtype=dtype))
        for dtype in (before, after)
    )
    state, _ = ps.fit(old, init(), data, run_dir=tmp_path, loggers=[])
    with pytest.raises(ValueError, match="another moment_dtype"):
        new(state, data[0])
    expected = run(old, state, data).params
    adopted = run(new, new.adopt(state), data).params
    assert_trees_close(adopted, expected, atol=2e-3, rtol=0)
    resumed, _ = ps.fit(new, new_init(), data, epochs=2, run_dir=tmp_path, loggers=[])
    assert_trees_equal(resumed.params, adopted)
