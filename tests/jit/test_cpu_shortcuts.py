"""What makes a step quick on a CPU changes no result."""

import concurrent.futures
import copy
import functools

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal
from purestep import _torch, optim
from purestep._jit.backends import buffer_pool, one_thread
from purestep._jit.backends.cpu_formulas import FORMULAS
from purestep._jit.passes import products

aten = torch.ops.aten
inductor = functools.partial(ps.jit, strict=True)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_the_batch_norm_formulas_match_the_operators(form):
    # Far from 0, where a variance from E[x²] − E[x]² would be lost.
    images = (torch.randn(3, 4, 5, 2) + 100).contiguous(memory_format=form)
    grad, weight, bias = torch.randn_like(images), torch.randn(4), torch.randn(4)
    forward, backward = aten.native_batch_norm.default, aten.native_batch_norm_backward.default
    results = []
    for pick in (lambda op: op, FORMULAS.get):
        running = torch.ones(4), torch.full((4,), 2.0)
        output, *saved = pick(forward)(images, weight, bias, *running, True, 0.3, 1e-2)
        grads = pick(backward)(grad, images, weight, *running, *saved, True, 1e-2, [True] * 3)
        results.append((output, output.stride(), saved, running, grads))
    assert_trees_close(*results, rtol=1e-4, atol=1e-4)


def test_the_gelu_formula_is_as_exact_as_float32():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30])])
    found = FORMULAS[aten.gelu_backward.default](torch.ones_like(x), x)
    exact = aten.gelu_backward(torch.ones_like(x).double(), x.double())
    assert_trees_close(found.double(), exact, rtol=0, atol=5e-7)


def written_through_a_view(images):
    images.view(2, -1)[:, 0] = 7
    return images


@pytest.mark.parametrize(
    ("after", "converts"),
    [
        (lambda images: images.relu_(), True),
        (lambda images: images.view(2, -1).cumsum(1), True),
        (written_through_a_view, False),
        (lambda images: images.as_strided((3, 3), (3, 1)) * 2, False),
    ],
)
def test_channels_last_changes_no_value_and_no_stride_of_a_result(after, converts, monkeypatch):
    def function(images, weight):
        return after(nn.functional.conv2d(images, weight))

    graphs = []  # the graph that Inductor would get runs as it is
    monkeypatch.setattr(
        _torch.FakeMode, "compile", lambda _, graph, *__: graphs.append(graph) or graph
    )
    inputs = torch.randn(2, 3, 4, 4), torch.randn(5, 3, 2, 2)
    found, expected = inductor(function, dynamic=False)(*inputs), function(*inputs)
    assert_trees_close((found, found.stride()), (expected, expected.stride()), atol=1e-5)
    assert ("channels_last" in graphs[0].code) is converts


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_eager_adam_takes_any_layout_and_dtype_and_leaves_its_inputs(name):
    params = {
        "plain": torch.randn(5, 3),
        "transposed": torch.randn(3, 5).T,
        "with_transposed_gradient": torch.randn(5, 3),
        "double": torch.randn(4).double(),
        "scalar": torch.randn(()),
    }
    copies = {key: nn.Parameter(param.clone()) for key, param in params.items()}
    reference = getattr(torch.optim, name)(copies.values(), 0.1, weight_decay=0.3)
    optimizer = getattr(optim, name.lower())(0.1, weight_decay=0.3)
    state = optimizer.init(params)
    for _ in range(3):
        grads = {key: torch.randn_like(param) for key, param in params.items()}
        grads["with_transposed_gradient"] = torch.randn(3, 5).T
        for key, own in copies.items():
            own.grad = grads[key].clone()
        reference.step()
        inputs = grads, state, params
        before = copy.deepcopy(inputs)
        updates, state = optimizer.update(*inputs)
        assert_trees_equal(inputs, before)
        params = optim.apply_updates(params, updates)
    assert_trees_close(params, {key: own.detach() for key, own in copies.items()})


@pytest.mark.parametrize(
    ("rows", "inner", "tiny"), [(32, 128, True), (128, 128, False), (40_000, 1, False)]
)
def test_only_small_graphs_run_on_one_thread(rows, inner, tiny):
    graph = make_fx(lambda x, w: (x @ w).relu())(torch.ones(rows, inner), torch.ones(inner, inner))
    assert one_thread.is_tiny(graph.graph) is tiny


@pytest.mark.skipif(not _torch.mkl_threads_setter(), reason="torch has no MKL")
def test_mkl_gets_its_threads_back_after_an_error():
    set_threads = _torch.mkl_threads_setter()

    def fail():
        raise LookupError(set_threads(1))

    torch.get_num_threads()
    before = set_threads(3)
    with pytest.raises(LookupError, match="1"):
        one_thread.with_serial_products(fail)()
    assert set_threads(before) == 3


@pytest.fixture
def convolutional():
    layers = nn.Conv2d(1, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 3)
    optimizer = optim.sgd(0.1)
    init, step = ps.make_step(nn.Sequential(*layers), kit.cross_entropy, optimizer)
    data = [(torch.randn(8, 1, 3, 3), torch.randint(3, (8,))) for _ in range(4)]
    return init, step, data


def all_results(step, state, data):
    metrics = []
    for one in data:
        state, own = step(state, one)
        metrics.append(own)
    return state, metrics


@pytest.mark.slow
@pytest.mark.xdist_group("replay")
@pytest.mark.smoke
def test_replays_equal_the_eager_step_and_the_plain_kernels(convolutional, monkeypatch):
    init, step, data = convolutional
    fast = inductor(step, donate=True)
    tapes, tape_of = [], buffer_pool._pool_of
    monkeypatch.setattr(
        buffer_pool, "_pool_of", lambda made: tapes.append(tape_of(made)) or tapes[0]
    )
    replayed = all_results(fast, init(), data)
    assert any(kept is not None for kept in tapes[0])
    assert_trees_close(replayed, all_results(step, init(), data), rtol=1e-4, atol=1e-5)
    monkeypatch.setattr(_torch, "inductor_code", lambda *_: None)
    assert_trees_equal(replayed, all_results(inductor(step, donate=True), init(), data))


@pytest.mark.slow
@pytest.mark.xdist_group("replay")
def test_threads_do_not_share_buffers(convolutional):
    init, step, data = convolutional
    fast = inductor(step, donate=True)
    runs = [(init(), (data[at:] + data[:at]) * 50) for at in range(4)]
    expected = [kit.run(fast, state.clone(), own) for state, own in runs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_trees_equal(list(pool.map(lambda run: kit.run(fast, *run), runs)), expected)


@pytest.mark.slow
@pytest.mark.xdist_group("replay")
def test_autograd_notices_a_donated_tensor_that_it_saved(convolutional):
    init, step, data = convolutional
    fast, state = inductor(step, donate=True), init()
    kit.run(fast, init(), data)
    product = (torch.ones(3, requires_grad=True) * state.params["1.weight"]).sum()
    fast(state, data[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.slow
@pytest.mark.xdist_group("replay")
def test_results_that_alias_each_other_keep_their_values():
    def parts(x):
        product = x @ x
        return product, product[0], (product @ x).sum()

    fast, inputs = inductor(parts), torch.randn(3, 8, 8).unbind()
    with torch.inference_mode():  # the first call makes the buffers
        fast(inputs[0])
    assert_trees_close([fast(x) for x in inputs], [parts(x) for x in inputs], atol=1e-4)


def test_a_graph_that_needs_much_memory_keeps_none_between_calls():
    def kept(*mebibytes):
        notes = buffer_pool._Notes()
        for size in mebibytes:
            notes.add(torch.empty(size * 2**20, dtype=torch.uint8), is_allocation=True)
        return [tensor is not None for tensor in buffer_pool._pool_of(notes)]

    assert kept(40, 1, 2) == [False, True, True] and kept(130, 1, 2) == [False] * 3


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("transposed", ["neither", "left", "right", "both"])
@pytest.mark.parametrize("sizes", [(64, 512, 128), (512, 512, 64)], ids=["wide", "tall"])
def test_products_through_onednn_match_torchs(sizes, transposed, biased, monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    rows, inner, columns = sizes
    left, right = torch.randn(rows, inner), torch.randn(inner, columns)
    left = left.t().contiguous().t() if transposed in ("left", "both") else left
    right = right.t().contiguous().t() if transposed in ("right", "both") else right
    operator, given = torch.mm, (left, right)
    if biased:
        operator, given = torch.addmm, (torch.randn(columns), left, right)
    module = make_fx(lambda *xs: operator(*xs), tracing_mode="fake")(*given)
    products.use_onednn(module.graph, {})
    module.recompile()
    assert "purestep.product" in module.code
    found = module(*given)
    assert found.is_contiguous()
    assert_trees_close(found, operator(*given), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        (torch.mm, [(5, 64), (64, 3)]),
        (functools.partial(torch.addmm, alpha=2), [(3,), (5, 64), (64, 3)]),
        (torch.bmm, [(2, 5, 64), (2, 64, 3)]),
    ],
    ids=["mm", "addmm", "bmm"],
)
def test_without_kernels_for_bfloat16_a_product_is_in_float32(operator, shapes, monkeypatch):
    monkeypatch.setattr(_torch, "has_bfloat16_kernels", lambda: False)
    given = [torch.randn(shape).bfloat16() for shape in shapes]
    module = make_fx(lambda *xs: operator(*xs), tracing_mode="fake")(*given)
    products.widen_products(module.graph)
    module.recompile()
    assert module.code.count("torch.float32") == len(given)
    exact = operator(*(x.double() for x in given))
    assert_trees_equal(module(*given), exact.bfloat16())
