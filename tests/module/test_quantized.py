"""Adapters beside quantized bases, against a hand-written loop."""

import copy
import pickle

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch import nn
from torchao import quantization
from torchao.quantization.quantize_.workflows.nf4 import nf4_tensor

import purestep as ps
from architectures import ARCHITECTURES
from kit import assert_trees_close, assert_trees_equal, run, traced
from purestep import optim
from purestep._values import tree
from purestep._values.state import FIELDS

WIDTH = 64


class NF4(nn.Module):
    def __init__(self):
        super().__init__()
        values = nf4_tensor.to_nf4(torch.randn(WIDTH, WIDTH) / 8, 16, 16)
        self.weight = nn.Parameter(values, requires_grad=False)

    def forward(self, x):
        return nf4_tensor.linear_nf4(x, self.weight)


def torchao_int8():
    base = nn.Sequential(nn.Linear(WIDTH, WIDTH)).requires_grad_(False)
    quantization.quantize_(base, quantization.Int8WeightOnlyConfig())
    return base


def bnb_4bit(**options):
    layer = bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4", **options)
    return layer.requires_grad_(False).to("cpu")


def bnb_8bit():
    layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)
    return layer.requires_grad_(False).to("cpu")


def called_once(layer):
    layer(torch.ones(2, WIDTH))  # which moves its scales from the weight to the layer
    return layer


BASES = {
    "4bit": bnb_4bit,
    "4bit, plain scales": lambda: bnb_4bit(compress_statistics=False),
    "8bit": bnb_8bit,
    "8bit, called": lambda: called_once(bnb_8bit()),
    "int8": torchao_int8,
    "nf4": NF4,
}
each_base = pytest.mark.parametrize("base", BASES)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.first, self.base = nn.Linear(WIDTH, WIDTH), base
        self.down, self.up = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def forward(self, x):
        x = self.first(x)
        return self.base(x) + self.up(self.down(x))


def build(base, seed=0):
    torch.manual_seed(seed)
    return Adapted(BASES[base]())


def loss_fn(model, x):
    return (model(x) - x).square().mean()


def stepped(model):
    return ps.make_step(model, loss_fn, optim.sgd(0.1))


def inputs(*sizes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(size, WIDTH, generator=generator) for size in sizes]


def by_hand(model, data):
    optimizer = torch.optim.SGD(trained(model).values(), 0.1)
    for x in data:
        optimizer.zero_grad()
        loss_fn(model, x).backward()
        optimizer.step()
    return model


def trained(model):
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def assert_follows(state, model):
    expected = {name: param.detach() for name, param in trained(model).items()}
    assert_trees_close({name: state.params[name] for name in expected}, expected, atol=1e-5)


@each_base
@pytest.mark.parametrize(
    "backend", [None, "eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_it_follows_the_hand_written_loop_and_copies_no_base(base, backend):
    data = inputs(5, 6, 7, 9)
    init, step = stepped(build(base))
    first = init()
    frozen = {n: x.data_ptr() for n, x in first.params.items() if n.startswith("base.")}
    step = step if backend is None else traced(step, backend=backend, donate=True)
    state = run(step, first, data)
    assert_follows(state, by_hand(build(base), data))
    assert {name: state.params[name].data_ptr() for name in frozen} == frozen
    assert not tree.tensors(state.buffers)
    assert getattr(step, "compilations", 0) <= 2  # a layer's first call notes its settings


@each_base
def test_evaluating_leaves_the_base_as_it_was(base):
    data, model = inputs(6, 6), build(base)
    init, step = stepped(model)
    with torch.no_grad():
        evaluated = build(base).eval()
        expected = sum(float(loss_fn(evaluated, x)) for x in data) / 2
    for evaluate in (step.evaluate, traced(step.evaluate)):
        assert ps.evaluate(evaluate, init(), data)["loss"] == pytest.approx(expected, rel=1e-5)
    assert_follows(run(step, init(), data), by_hand(build(base), data))


@each_base
def test_a_run_resumes_with_its_own_base_and_exports_it(base, tmp_path):
    data = inputs(6, 6, 6)
    init, step = stepped(build(base))
    whole, _ = ps.fit(step, init(), data, epochs=2, loggers=[])
    ps.fit(step, init(), data, epochs=1, run_dir=tmp_path, loggers=[])

    other = build(base, seed=1)
    init, step = stepped(other)
    resumed, _ = ps.fit(step, init(), data, epochs=2, run_dir=tmp_path, loggers=[])
    assert_trees_equal(resumed.params, whole.params)

    exported, expected = ps.to_module(other, resumed), by_hand(build(base), data * 2)
    assert exported.state_dict().keys() == expected.state_dict().keys()
    assert_trees_close(exported(data[0]), expected(data[0]), atol=1e-5)
    assert_trees_equal(other(data[0]), build(base, seed=1)(data[0]))


def test_scales_have_one_name_wherever_the_layer_keeps_them():
    fresh, called = (stepped(build(base))[0]() for base in ("8bit", "8bit, called"))
    assert_trees_equal(fresh.params, called.params)
    assert "base.SCB" in fresh.params


def test_a_checkpoint_without_scales_takes_the_modules(tmp_path, monkeypatch):
    """As format 3 wrote one."""
    model, data = build("4bit"), inputs(6, 6)
    init, step = stepped(model)
    state = run(step, init(), data)
    names = dict(model.named_parameters())
    bare = ps.TrainState({n: state.params[n] for n in names}, opt_state=state.opt_state, step=2)
    with monkeypatch.context() as patch:
        patch.setattr("purestep._checkpoint.storage.VERSION", 3)
        ps.save(tmp_path / "old", bare.replace(counters=state.counters))
    assert_trees_equal(ps.load(tmp_path / "old", like=init()).params, state.params)
    assert_follows(run(step, bare, data), by_hand(build("4bit"), data * 2))


@pytest.mark.parametrize("base", ["int8", "nf4"])
def test_a_pickled_state_that_holds_a_wrapper_opens_with_its_parts(base):
    """As the release of format 3 pickled one."""
    model, data = build(base), inputs(6, 6)
    init, step = stepped(model)
    state = run(step, init(), data)
    own = dict(model.named_parameters())
    old = state.replace(params={name: state.params.get(name, own[name]) for name in own})
    fields = [getattr(old, name) for name in FIELDS]
    frozen = own.keys() - trained(model).keys()
    assemble = pickle.loads(b"cpurestep._values.state\n_assemble\n.")
    opened = assemble((), fields, frozen)
    assert_trees_equal(opened, state)
    assert_follows(run(step, opened, data), by_hand(build(base), data * 2))


@pytest.mark.parametrize("base", ["4bit", "8bit"])
def test_an_export_merges_as_peft_does(base):
    def with_lora():
        torch.manual_seed(0)
        model = nn.Sequential(BASES[base]())
        setattr(model, f"is_loaded_in_{base}", True)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))

    model, data = with_lora(), inputs(6, 6)
    init, step = stepped(model)
    state, before = run(step, init(), data), copy.deepcopy(model)
    merged = ps.to_module(model, state).merge_and_unload()
    expected = by_hand(with_lora(), data).merge_and_unload()
    assert_trees_close(merged(data[0]), expected(data[0]), atol=1e-5)
    assert_trees_equal(model(data[0]), before(data[0]))


def test_a_loss_that_changes_a_quantized_weight_is_refused():
    def repacking(model, x):
        model.base.weight.data = model.base.weight.data.flip(0)
        return loss_fn(model, x)

    model = build("4bit")
    init, step = ps.make_step(model, repacking, optim.sgd(0.1))
    with pytest.raises(ValueError, match="changes the quantized base.weight"):
        step(init(), inputs(6)[0])
    assert torch.equal(model.base.weight, build("4bit").base.weight)


def test_a_merged_torchao_model_saves(tmp_path):
    ARCHITECTURES["LlamaForCausalLM"].build().save_pretrained(tmp_path / "base")
    config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = peft.get_peft_model(
        load(tmp_path / "base", quantization_config=config), peft.LoraConfig()
    )
    merged = ps.to_module(model, ps.init_state(model, optim.sgd())).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    tokens = torch.arange(6)[None]
    assert_trees_equal(load(tmp_path / "merged")(tokens).logits, merged(tokens).logits)
