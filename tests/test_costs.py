"""What a step costs: `ps.debug.report`, FLOP/s and totals in `fit`, and the profile's ranges."""

import io
import json
import logging
import time
import warnings

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kit
import purestep as ps
from architectures import ARCHITECTURES
from kit import traced
from purestep import optim
from purestep._jit.rows import call as rows
from purestep._loop import timing
from purestep._values import checks
from purestep.loggers._bar import Bar


def counted_by_hand(model, loss_fn, batch):
    with FlopCounterMode(display=False) as counter:
        loss_fn(model, batch).backward()
    return counter.get_total_flops()


def hugging_face(name):
    architecture = ARCHITECTURES[name]
    return architecture.build(), lambda m, batch: m(**batch).loss, architecture.batch(0)


JOBS = {
    "transformer": lambda: (kit.transformer(), kit.reconstruction, kit.sequences(7)[0]),
    "resnet": lambda: hugging_face("ResNetForImageClassification"),
    "llama": lambda: hugging_face("LlamaForCausalLM"),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_report_has_the_flops_that_torch_counts(job, compiled, capsys):
    model, loss_fn, batch = JOBS[job]()
    init, step = ps.make_step(model, loss_fn, optim.sgd(1e-3), accumulate=2)
    state = init()
    found = ps.debug.report(traced(step, donate=True) if compiled else step, state, batch)
    assert found.flops == pytest.approx(counted_by_hand(model, loss_fn, batch), rel=0.02)
    assert not found.skipped_flops and not found.replays
    graphs = 2 + (job == "resnet")  # a classifier notes its problem_type in its first call
    assert len(found.graphs) == graphs * compiled and all(x.seconds > 0 for x in found.graphs)
    assert all(found.section_seconds.values()) and found.operators
    assert capsys.readouterr().out == f"{found}\n"
    kit.assert_trees_equal(state.params, init().params)


def test_done_and_skipped_flops_add_up(monkeypatch):
    monkeypatch.setitem(rows.FEWEST_MULTIPLICATIONS, "cpu", 0)
    model, loss_fn, batch = JOBS["llama"]()
    init, step = ps.make_step(model, loss_fn, optim.sgd(1e-3))
    fast = traced(step, donate=True)
    found = ps.debug.report(fast, init(), batch)
    with FlopCounterMode(display=False) as counter:
        fast(init(), batch)
    assert found.flops == counter.get_total_flops()
    whole = counted_by_hand(model, loss_fn, batch)
    assert found.flops + found.skipped_flops == pytest.approx(whole, rel=0.02)
    assert found.skipped_flops > 0.05 * whole


@pytest.mark.parametrize("compiled", [False, True])
def test_a_report_finds_the_section_that_takes_the_memory(compiled):
    def loss_fn(model, x):
        return model(x).mean() * torch.linspace(0, 1, 2**22).cumsum(0)[-1]

    init, step = ps.make_step(nn.Linear(4, 4), loss_fn, optim.sgd(1e-9))
    peaks = ps.debug.report(traced(step) if compiled else step, init(), torch.ones(2, 4)).peak_bytes
    assert 2**25 <= peaks["forward"] < 2**26 and peaks["update"] < 2**20


def test_fit_logs_totals_and_the_flops_of_each_size(monkeypatch):
    def loss_fn(model, sequence):
        return kit.reconstruction(model, sequence), {"tokens": ps.metrics.total(sequence.shape[1])}

    monkeypatch.setattr(timing, "peak_flops", lambda device: 1e12)
    model, data = kit.transformer(1), kit.sequences(5, 7, 9)
    init, step = ps.make_step(model, loss_fn, optim.sgd(1e-3))
    (entry,) = ps.fit(traced(step), init(), data, val_data=data[:2], loggers=[])[1]
    flops = sum(counted_by_hand(model, kit.reconstruction, one) for one in data)
    assert entry["flops_per_second"] * entry["step_time"] * 3 == pytest.approx(flops)
    assert entry["mfu"] == pytest.approx(entry["flops_per_second"] / 1e12)
    assert (entry["tokens"], entry["val/tokens"]) == (21, 12)
    assert entry["tokens_per_second"] == pytest.approx(21 / entry["total_time"])
    assert "val/tokens_per_second" not in entry


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 PCIe", 756e12), ("NVIDIA A100-SXM4-80GB", 312e12), ("NVIDIA L40", None)],
)
def test_a_gpus_peak_is_known_by_its_name(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert timing.peak_flops(torch.device("cuda")) == peak


@pytest.fixture
def slow_compiler(monkeypatch):
    """A backend that moves the clocks on by an hour."""
    skipped, clocks = [0.0], {name: getattr(time, name) for name in ("perf_counter", "time")}
    for name, clock in clocks.items():
        monkeypatch.setattr(time, name, lambda own=clock: own() + skipped[0])

    def backend(graph, inputs):
        skipped[0] += 3600
        return graph

    return backend


def test_compiling_is_left_out_of_the_step_time(slow_compiler):
    init, step = kit.momentum_step()
    (entry,) = ps.fit(traced(step, backend=slow_compiler), init(), kit.batches(2), loggers=[])[1]
    assert entry["step_time"] < 600 and entry["total_time"] > 3600


def test_compiling_is_left_out_of_the_bars_estimate(slow_compiler):
    bar = Bar(io.StringIO(), 0, 10)
    bar._time = time.time
    init, step = kit.momentum_step()
    traced(step, backend=slow_compiler)(init(), kit.batch())
    bar.advance()
    assert bar.format_dict["elapsed"] < 600
    bar.close()


@pytest.mark.parametrize("say", [checks.warn, logging.getLogger("purestep").warning])
def test_a_message_gets_a_line_of_its_own(say, monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(
        logging.getLogger("purestep"), "handlers", [logging.StreamHandler(terminal)]
    )
    with warnings.catch_warnings(action="always"), Bar(terminal, 0, 10):
        warnings.showwarning = lambda message, *_: print(message, file=terminal)
        say("a message")
    before = terminal.getvalue().partition("a message")[0]
    assert "0/10" in before and before.endswith(" \r")
    assert not logging.getLogger("purestep").filters


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (None, {"forward", "backward", "update"}),
        ({}, {"forward, backward, update"}),
        ({"memory_budget": 0.0}, {"forward", "backward", "update"}),
    ],
)
def test_a_profile_names_the_parts_of_a_step(options, names, tmp_path):
    init, step = ps.make_step(kit.transformer(4), kit.reconstruction, optim.sgd(1e-3))
    step = step if options is None else traced(step, **options)
    hook = ps.hooks.Profile(1, 2, path=tmp_path / "trace.json")
    ps.fit(step, init(), kit.sequences(5, 5, 5, 5), hooks=[hook], loggers=[])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ranges = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert all(ranges.count(name) == 2 for name in names)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_profile_with_shapes_changes_no_result(compiled):
    """It pins the tensors that it sees, for as long as it lives."""

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
        model.scale = torch.ones(4)
        init, step = ps.make_step(model, loss_fn, optim.sgd(0.1))
        return model, init(), traced(step) if compiled else step

    def loss_fn(model, x):
        return (model(x) * model.scale.mul_(0.5)).square().mean()

    data = [torch.ones(size, 4) for size in (8, 8, 16, 32)]
    model, state, step = build()
    with torch.profiler.profile(record_shapes=True):
        state = kit.run(step, state, data[:2])
    with torch.profiler.profile(record_shapes=True) as profile:
        model(data[0])
    state = kit.run(step, state, data[2:])
    _, first, unprofiled = build()
    kit.assert_trees_equal(state, kit.run(unprofiled, first, data))
    assert profile.events() and model.scale.eq(1).all()
