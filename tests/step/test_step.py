import gc

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal, batch, batches, cross_entropy, mlp, noisy_mlp, run
from purestep import optim

F32 = torch.float32


def test_init_copies_the_current_weights():
    model = mlp()
    init, _ = ps.make_step(model, cross_entropy, optim.sgd())
    nn.init.ones_(model[0].weight)
    state = init()
    nn.init.zeros_(model[0].weight)
    assert state.params["0.weight"].eq(1).all()


def test_the_context(wrap):
    def loss_fn(model, batch, context):
        seen = {"step": context.step, "epoch": context.epoch, "training": context.training}
        return cross_entropy(model, batch), seen

    init, step = ps.make_step(mlp(), loss_fn, optim.sgd())
    _, history = ps.fit(wrap(step), init(), batches(2), epochs=2, val_data=[batch()], loggers=[])
    assert (history[1]["step"], history[1]["metric/step"]) == (4, 2.5)
    assert [history[1][name] for name in ("training", "val/training", "val/step", "val/epoch")] == [
        1,
        0,
        4,
        1,
    ]


def test_a_third_parameter_with_a_default_is_no_context():
    init, step = ps.make_step(
        mlp(), lambda m, b, alpha=0.5: (cross_entropy(m, b), {"alpha": alpha}), optim.sgd()
    )
    assert float(step(init(), batch())[1]["alpha"]) == 0.5


@pytest.mark.parametrize("donate", [None, False, True])
def test_live_memory_is_flat(donate):
    init, step = ps.make_step(mlp(), kit.with_accuracy, optim.adam())
    step = step if donate is None else kit.traced(step, donate=donate)

    def live():
        gc.collect()
        objects = gc.get_objects()
        return sum(type(o) is torch.Tensor for o in objects), len(objects)

    state = run(step, init(), [batch()] * 10)
    before = live()
    state = run(step, state, [batch()] * 2000)
    after = live()
    assert after[0] <= before[0] and after[1] < before[1] + 200


@pytest.mark.filterwarnings("ignore:torch.compile cannot")
def test_plain_torch_compile_gives_the_same_results():
    init, step = ps.make_step(noisy_mlp(), kit.with_accuracy, optim.adam(), accumulate=2)
    data = batches(4, dtype=F32)
    assert_trees_equal(run(torch.compile(step), init(), data), run(step, init(), data))


def test_using_purestep_changes_no_process_wide_setting(tmp_path):
    script = """
import logging, os, random, signal, sys, warnings
import numpy, torch, torch._dynamo, torch._inductor.config as inductor
model, data = torch.nn.Linear(2, 2), [torch.ones(8, 2)]
torch.compile(lambda x: x + 1, backend="aot_eager")(data[0])  # torch's own first-use effects
def settings():
    return (
        dict(os.environ), torch.get_rng_state().tolist(), random.getstate(),
        numpy.random.get_state()[1].tolist(), torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM),
        list(logging.root.handlers), inductor.get_config_copy(),
        torch._dynamo.config.cache_size_limit, torch.backends.mkldnn.enabled,
    )
before = settings()
import purestep as ps
init, step = ps.make_step(model, lambda m, x: torch.dropout(m(x), 0.5, True).mean(), ps.optim.sgd())
ps.fit(ps.jit(step, backend="aot_eager"), init(), data, run_dir=sys.argv[1])
print([at for at, (old, new) in enumerate(zip(before, settings())) if old != new])
"""
    assert kit.python("-c", script, tmp_path).stdout.splitlines()[-1] == "[]"
