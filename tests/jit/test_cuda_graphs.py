"""A compiled step on a GPU is one replay of a CUDA graph, or says why it is not."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, peak_of, reconstruction, run, transformer
from purestep import optim
from purestep._jit.backends import cuda_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
compiled = functools.partial(ps.jit, donate=True, strict=True)
close = functools.partial(assert_trees_close, rtol=2e-3, atol=2e-4)


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def sequences(*lengths, size=8):
    return [x.cuda() for x in kit.sequences(*lengths, size=size)]


def training(model=None, loss_fn=reconstruction, optimizer=None, **options):
    model = model or nn.Linear(4, 4)
    return ps.make_step(model.cuda(), loss_fn, optimizer or optim.sgd(0.1, 0.9), **options)


def said(caplog):
    return [r.getMessage() for r in caplog.records if "without a CUDA graph" in r.getMessage()]


def check_replayed(init, step, replays, **options):
    data = sequences(8, 8, 8, 8)
    state = run(compiled(step, **options), init(), data)
    assert len(replays) == 3
    close(state, run(step, init(), data))


def test_a_strided_tensor_that_the_step_closes_over(replays):
    weights = torch.rand(8, 12, device="cuda")[:, 1::3]
    check_replayed(*training(loss_fn=lambda m, x: (m(x) * weights).square().mean()), replays)


def test_a_constant_made_on_the_host(replays):
    def loss_fn(model, x):
        scales = torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x.device) + torch.arange(4).to(x.device)
        return (model(x) * scales / 8).square().mean()

    check_replayed(*training(loss_fn=loss_fn), replays)


@pytest.mark.parametrize("budget", [None, 0.5])
def test_a_transformer_whole_and_in_regions(budget, replays):
    optimizer = optim.chain(optim.clip_by_global_norm(0.5), optim.adamw(1e-3, eps=1e-4))
    check_replayed(*training(transformer(), optimizer=optimizer), replays, memory_budget=budget)


def test_channels_last_convolutions_in_regions(replays):
    layers = [(nn.Conv2d(8, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8)) for _ in range(5)]
    model = nn.Sequential(*sum(layers, ())).to(memory_format=torch.channels_last)
    init, step = training(
        model, lambda m, x: reconstruction(m, x.view(8, 8, 2, 2)), optim.sgd(0.01)
    )
    check_replayed(init, step, replays, memory_budget=1)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_stay_one_operator(layer, replays):
    model = layer(4, 2, 2, batch_first=True, bidirectional=True)
    init, step = training(model, lambda m, x: (m(x)[0] - x).square().mean())
    graphs = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(data pointer|contiguous chunk)")
        fast = compiled(step, backend=lambda g, _: (graphs.append(g.code), g.forward)[1])
        run(fast, init(), sequences(5, 7))
    assert ["recurrence_backward" in code for code in graphs] == [True]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_replayed(init, step, replays)


def test_tf32_is_followed_after_the_first_call():
    fast = ps.jit(lambda x: x @ x, strict=True)
    x = torch.randn(512, 512, device="cuda")
    exact = [fast(x) for _ in range(3)][-1]
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        rough, expected = [fast(x) for _ in range(3)][-1], x @ x
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert fast.compilations == 2
    assert_trees_close((exact, rough), (x @ x, expected), rtol=1e-4, atol=1e-4)


def test_a_second_run_and_a_changed_hyperparameter_are_replayed(replays):
    init, step = training()
    fast, data = compiled(step), sequences(8, 8, 8)
    first = run(fast, init(), data)
    second = run(fast, init(), data)
    assert len(replays) >= 4
    assert_trees_equal(first, second)
    expected = run(step, optim.with_hyperparams(first, lr=0.01), data)
    replays.clear()
    second = run(fast, optim.with_hyperparams(second, lr=0.01), data)
    assert len(replays) >= 2
    close(second, expected)


def test_lengths_that_recur_are_replayed(replays):
    init, step = training()
    data = sequences(5, 7, 9) * 3
    state = run(compiled(step), init(), data)
    assert len(replays) == 6
    close(state, run(step, init(), data))


def test_a_size_that_no_copied_tensor_shows_gets_its_own_recording(replays):
    fast, x = ps.jit(lambda x, y: x * y.shape[0], strict=True), torch.ones(8, device="cuda")
    found = [fast(x, torch.ones(size, device="cuda")) for size in (5, 5, 7, 7)]
    assert len(replays) == 2
    assert_trees_equal(found, [x * size for size in (5, 5, 7, 7)])


def test_lengths_that_never_recur_are_announced_once(caplog, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_MOST_NEW_CALLS", 4)
    init, step = training()
    run(compiled(step, backend="eager", dynamic=True), init(), sequences(*range(2, 12)))
    assert ["calls do not repeat" in message for message in said(caplog)] == [True]


def masked_write(model, x):
    y = model(x).clone()
    y[x[..., 0] > 0] = torch.ones(4, device=x.device)
    return y.square().mean()


@torch.library.custom_op("tests::wait", mutates_args=())
def wait(x: torch.Tensor) -> torch.Tensor:
    x.sum().item()
    return x.clone()


wait.register_fake(torch.empty_like)
WITHOUT_GRAPH = {
    "boolean mask": masked_write,
    "recording it failed": lambda m, x: reconstruction(m, wait(x)),
    "to the host": lambda m, x: reconstruction(m, x.cpu().cuda()),
}


@pytest.mark.parametrize("cause", WITHOUT_GRAPH)
def test_a_lost_graph_is_announced_once_and_training_goes_on(cause, caplog, replays):
    init, step = training(loss_fn=WITHOUT_GRAPH[cause])
    data = sequences(8, 8, 8, 8)
    state = run(compiled(step), init(), data)
    assert [cause in message for message in said(caplog)] == [True] and not replays
    close(state, run(step, init(), data))
    # The failure has spoiled neither the generator nor later recordings.
    assert torch.rand(2, device="cuda").shape == (2,)
    check_replayed(*training(), replays)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*", "ignore::purestep.PurestepWarning")
@pytest.mark.parametrize("warm", [False, True])
def test_torchscript_launches_nothing_on_a_traced_tensor(warm):
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Sigmoid())))
    init, step = training(model)
    data = sequences(8, 8, 8, 8)
    if warm:  # TorchScript then has fused kernels of its own
        run(step, init(), data)
    close(run(ps.jit(step, donate=True), init(), data), run(step, init(), data))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checkpointing_around_attention_with_dropout(dtype, replays, deterministic):
    def train(checkpointed):
        init, step = training(transformer(2, 0.2, checkpointed), precision=ps.Precision(dtype))
        return run(compiled(step, backend="eager"), init(), sequences(8, 8, 8))

    found, expected = train(True), train(False)
    assert len(replays) == 4
    close(found, expected)


def test_bfloat16_attention_is_fused():
    graphs = []
    init, step = training(transformer(1), precision=ps.Precision(torch.bfloat16))
    compiled(step, backend=lambda g, _: (graphs.append(g.code), g.forward)[1])(
        init(), *sequences(8)
    )
    assert "flash_attention" in graphs[0] or "cudnn_attention" in graphs[0]


def test_torchs_remarks_on_its_own_choices_do_not_reach_the_user():
    logits, labels = torch.randn(2, 2**19, device="cuda"), torch.zeros(2, device="cuda").long()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ps.jit(F.cross_entropy, strict=True)(logits, labels)
    assert not [one for one in caught if "Online softmax" in str(one.message)]


def test_resume_is_bit_for_bit_in_deterministic_mode(tmp_path, deterministic):
    init, step = training(transformer(2, 0.2), optimizer=optim.adamw(1e-3), accumulate=2)
    data = sequences(*[5, 7] * 4)
    expected = run(compiled(step, memory_budget=1), init(), data)
    ps.save(tmp_path, run(compiled(step, memory_budget=1), init(), data[:5]))
    resumed = run(compiled(step, memory_budget=1), ps.load(tmp_path, like=init()), data[5:])
    assert_trees_equal(resumed, expected)


def test_a_copy_on_write_state_is_replayed_and_its_source_is_spared(replays):
    init, step = training()
    source, data = init(), sequences(8, 8, 8)
    lazy = source.replace(params={n: torch._lazy_clone(p) for n, p in source.params.items()})
    state = run(compiled(step), lazy, data)
    assert len(replays) == 2
    close(state, run(step, init(), data))
    assert_trees_equal(source.params, init().params)


def test_the_first_call_capture_and_evaluation_copy_no_state(replays):
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8)))
    init, step = training(model, optimizer=optim.adamw())
    fast, state, data = compiled(step), [init()], [torch.randn(8, 4096, device="cuda")] * 3
    weights = sum(param.nbytes for param in model.parameters())
    assert peak_of(lambda: state.append(run(fast, state.pop(), data))) < 1.3 * weights  # gradients
    assert peak_of(lambda: [fast.evaluate(state[0], one) for one in data]) < 0.2 * weights
    assert len(replays) == 4


# With dropout in it, attention keeps its result beside each block's input.
@pytest.mark.parametrize(("dropout", "most"), [(0.0, 1.15), (0.1, 1.4)])
def test_checkpointing_and_a_budget_save_memory(dropout, most):
    def peak(wrap, checkpointed):
        init, step = training(transformer(8, dropout, checkpointed))
        step, data = wrap(step), sequences(256, 256, size=512)
        return peak_of(lambda: run(step, init(), data))

    plain = peak(compiled, False)
    assert peak(functools.partial(compiled, memory_budget=0.5), False) < 0.8 * plain
    assert peak(compiled, True) < min(0.6 * plain, most * peak(lambda step: step, True))


def test_running_out_of_memory_in_the_passes_spares_the_state():
    init, step = training(transformer(2))
    fast, state, (batch,) = compiled(step), init(), sequences(512, size=4096)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**26
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError) as caught:
            fast(state, batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "still valid" in caught.value.__notes__[-1]
    assert_trees_equal(state, init())


def attended(model, x):
    queries = model(x).unsqueeze(1)  # in float32, attention takes its efficient kernel
    return F.scaled_dot_product_attention(queries, queries, queries).squeeze(1)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_seed_of_efficient_attention_is_not_taken_for_the_devices_memory(accumulate):
    def loss_fn(model, batch):
        logits, labels = attended(model, batch[0]).flatten(0, 1), batch[1].flatten()
        return ps.Mean(F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum())

    init, step = training(nn.Linear(8, 8), loss_fn, optim.adamw(), accumulate=accumulate)
    data = [(torch.randn(8, 8, 8).cuda(), torch.randint(8, (8, 8)).cuda())] * 6
    close(run(compiled(step), init(), data), run(step, init(), data))


@pytest.mark.parametrize("is_masked", [False, True])
def test_efficient_attention_has_one_graph_for_all_lengths(is_masked):
    def loss_fn(model, x):
        queries = model(x).unsqueeze(1)
        mask = (x[:, None, None, :, 0] > -1) if is_masked else None
        return F.scaled_dot_product_attention(queries, queries, queries, mask).square().mean()

    init, step = training(nn.Linear(4, 8), loss_fn)
    fast, data = compiled(step, memory_budget=1), sequences(5, 24, 37, 48)
    close(run(fast, init(), data), run(step, init(), data))
    assert fast.compilations == 1


def test_an_operator_that_is_unsafe_to_replay_runs_on_every_step(caplog):
    calls = []

    @torch.library.custom_op("tests::count", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x.clone()

    count.register_fake(torch.empty_like)
    init, step = training(loss_fn=lambda model, x: reconstruction(model, count(x)))
    run(compiled(step, backend="eager"), init(), sequences(8) * 5)
    assert len(calls) == 5 and "cudagraph_unsafe" in said(caplog)[0]


def test_a_number_that_changes_is_replayed(replays):
    init, step = training(loss_fn=lambda model, batch: reconstruction(model, batch[0]) * batch[1])
    data = [(x, 0.5 + at) for at, x in enumerate(sequences(8, 8, 8, 8))]
    close(run(compiled(step), init(), data), run(step, init(), data))
    assert len(replays) == 3


def test_a_schedule_in_python_says_why_it_is_not_replayed(caplog):
    init, step = training(optimizer=optim.sgd(lambda t: 0.1 if t < 2 else 0.01))
    data = sequences(8, 8, 8, 8)
    close(run(compiled(step), init(), data), run(step, init(), data))
    assert ["a schedule reads its count" in message for message in said(caplog)] == [True]


def test_lengths_beyond_the_limit_do_not_push_out_each_others_recordings(replays, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_MOST_RECORDINGS", 2)
    begun, begin = [], torch.cuda.CUDAGraph.capture_begin
    init, step = training()
    fast, data = compiled(step, backend="eager"), sequences(5, 7, 9, 11)
    state = run(fast, init(), data * 2)
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "capture_begin", lambda *a, **k: begun.append(begin(*a, **k))
    )
    close(run(fast, state, data * 3), run(step, init(), data * 5))
    assert (len(begun), len(replays)) == (0, 2 * 4)


def test_an_export_leaves_the_frozen_weights_where_they_are():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    init, step = training(model)
    state, address = init(), model[0].weight.data_ptr()
    exported = ps.to_module(model, state)
    state = run(compiled(step), state, sequences(8, 8, 8))
    exported[0].weight.zero_()
    assert state.params["0.weight"].data_ptr() == address
    assert state.params["0.weight"].any()


def test_an_uncompiled_step_on_a_side_stream_copies_nothing_on_write():
    """Such a copy would not wait for the stream."""
    lazy = []

    def loss_fn(model, x):
        lazy.extend(map(torch._C._is_cow_tensor, (x, *model.parameters(), *model.buffers())))
        return reconstruction(model, x.flatten(0, 1))

    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4))
    init, step = training(model, loss_fn)
    data, state, stream = sequences(8, 8), init(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        found = run(step, state, data)
    stream.synchronize()
    assert not any(lazy) and found.params["0.weight"] is state.params["0.weight"]
    assert_trees_equal(found, run(step, state, data))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_of_images_with_one_pixel_or_one_channel(layout):
    """cuDNN lays their gradients out in another way than torch's fake kernel says."""

    def network():
        torch.manual_seed(0)
        layers = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.ConvTranspose2d(8, 1, 1),
            nn.Conv2d(1, 8, 3),
            nn.Tanh(),
            nn.Conv2d(8, 1, 2),  # as a GAN's discriminator ends
            nn.Conv2d(1, 8, 1),
            nn.Tanh(),
            nn.Conv2d(8, 8, 3, padding=1),  # as a ResNet ends on small images
        )
        return layers.cuda().to(memory_format=layout)

    def loss_fn(model, images):
        return model(images).square().sum()

    data = [torch.randn(8, 1, 4, 4, device="cuda") for _ in range(3)]
    init, step = ps.make_step(network(), loss_fn, optim.sgd(0.1))
    found = run(ps.jit(step, donate=True, strict=True), init(), data)
    assert_trees_close(found.params, run(step, init(), data).params, atol=1e-3)
