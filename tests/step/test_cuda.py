import pytest
import torch

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal, batches, mlp, noisy_mlp, run
from purestep import optim
from purestep._values import tree
from purestep.testing import check_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def data(count):
    return tree.to_device(batches(count, dtype=torch.float32), torch.device("cuda", 0))


def build(model, **options):
    optimizer = optim.chain(
        optim.clip_by_global_norm(1.0), optim.adamw(optim.schedules.cosine(0.01, steps=20))
    )
    return ps.make_step(model.cuda(), kit.with_accuracy, optimizer, **options)


@pytest.mark.parametrize("donate", [False, True])
def test_cuda_graphs_equal_eager_and_kept_results_keep_their_values(donate):
    init, step = build(mlp(torch.float32), accumulate=2)
    fast, state, plain, kept, expected = (
        ps.jit(step, donate=donate, strict=True),
        init(),
        init(),
        [],
        [],
    )
    for batch in data(8):
        (state, metrics), (plain, plain_metrics) = fast(state, batch), step(plain, batch)
        kept.append(
            (
                None if donate else state.params,
                {k: float(v) for k, v in metrics.items()},
                metrics["grad_norm"],
            )
        )
        expected.append(
            (
                None if donate else plain.params,
                {k: float(v) for k, v in plain_metrics.items()},
                plain_metrics["grad_norm"],
            )
        )
    assert_trees_close(kept, expected, rtol=1e-3, atol=1e-4)


def test_two_donated_runs_share_one_compiled_step():
    init, step = build(noisy_mlp())
    fast = ps.jit(step, donate=True, strict=True)
    first = run(fast, init(), data(4))
    snapshot = first.clone()
    assert_trees_equal(run(fast, init(), data(4)), snapshot)
    assert_trees_equal(first, snapshot)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_float16_step_never_waits_for_the_device(compiled):
    init, step = build(noisy_mlp(), precision=ps.Precision(torch.float16), accumulate=2, ema=0.9)
    step, some = ps.jit(step, donate=True, strict=True) if compiled else step, data(4)
    state = run(step, init(), some)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert int(run(step, state, some).step) == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_laws():
    check_step(*build(noisy_mlp(), precision=ps.Precision(torch.bfloat16)), data(2))


def test_fit_compiles_prefetches_and_resumes(tmp_path):
    init, step = build(noisy_mlp())
    loader = ps.data.prefetch(batches(5, dtype=torch.float32), "cuda")
    expected, history = ps.fit(step, init(), loader, epochs=2)
    for stop in (3, 10):
        state, _ = ps.fit(step, init(), loader, steps=stop, run_dir=tmp_path)
    assert_trees_equal(state, expected)
    assert history[1]["step_time"] > 0 and history[1]["peak_memory"] > 0
