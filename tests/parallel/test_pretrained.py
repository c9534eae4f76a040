"""First weights for a module on the meta device, and folders of safetensors files."""

import mesh_kit
import pytest
import safetensors.torch
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep import optim
from purestep.parallel import _pretrained


def first_state(model, seed=0, weights=None):
    init, _ = ps.make_step(model, kit.cross_entropy, optim.adam(), parallel=ps.parallel.mesh())
    return init(seed, weights=weights)


def on_meta(build, *arguments):
    with torch.device("meta"):
        return build(*arguments)


def test_layers_on_meta_get_their_own_kind_of_weights_from_the_seed():
    model = on_meta(
        lambda: nn.Sequential(nn.Linear(400, 50), nn.BatchNorm1d(50), nn.MultiheadAttention(50, 2))
    )
    generator, state = torch.get_rng_state(), first_state(model)
    assert 0.049 < state.params["0.weight"].abs().max() <= 400**-0.5
    assert (
        state.buffers["1.running_var"].eq(1).all() and state.buffers["1.num_batches_tracked"] == 0
    )
    assert not state.params["2.out_proj.bias"].any()  # which the layer around it sets
    assert_trees_equal(first_state(model), state)
    assert not torch.equal(first_state(model, 1).params["0.weight"], state.params["0.weight"])
    assert model[0].weight.is_meta and torch.equal(torch.get_rng_state(), generator)


def test_a_language_model_on_meta_is_initialised_as_by_its_constructor():
    state, real = (
        first_state(on_meta(mesh_kit.language_model, "llama")),
        mesh_kit.language_model("llama"),
    )
    assert_trees_equal(dict(state.buffers), dict(real.named_buffers()))
    for name, param in real.named_parameters():
        assert float(state.params[name].std()) == pytest.approx(
            float(param.detach().std()), rel=0.2
        )


@pytest.mark.parametrize("kind", ["parameter", "buffer", "flags", "attribute"])
def test_a_tensor_that_nothing_initialises_is_named(kind):
    model = on_meta(nn.Linear, 4, 3)
    lost = torch.ones(3, dtype=torch.bool if kind == "flags" else None, device="meta")
    lost = {"parameter": nn.Parameter, "attribute": lambda x: x}.get(kind, nn.Buffer)(lost)
    model.mask = lost
    with pytest.raises(ValueError, match=r"mask is .*on the meta device"):
        first_state(model)
    if kind != "parameter":
        model.mask = torch.ones(3, dtype=lost.dtype)
        assert first_state(model).device.type == "cpu"


def test_an_export_in_several_files_replaces_an_earlier_one_and_is_read_back(tmp_path, monkeypatch):
    model = mesh_kit.language_model("qwen3").bfloat16()
    model.save_pretrained(tmp_path)
    init, step = ps.make_step(model, mesh_kit.next_token_loss, optim.sgd(1.0), ema=0.5)
    state = kit.run(step, init(), mesh_kit.language_batches())
    monkeypatch.setattr(_pretrained, "_MOST_FILE_BYTES", 10_000)
    ps.parallel.export(tmp_path, model, state, ema=True)
    expected = ps.to_module(model, state, ema=True)
    assert len(list(tmp_path.glob("model-*"))) > 2 and not list(tmp_path.glob(".*"))
    assert_trees_equal(type(model).from_pretrained(tmp_path).state_dict(), expected.state_dict())
    again = ps.to_module(model, init(weights=tmp_path))
    assert_trees_equal(again.state_dict(), expected.state_dict())


def test_a_base_models_file_serves_a_model_with_a_new_head(tmp_path):
    base = mesh_kit.language_model("llama").model
    base.save_pretrained(tmp_path)
    with pytest.warns(ps.PurestepWarning, match=r"does not have lm_head\.weight"):
        state = first_state(on_meta(mesh_kit.language_model, "llama"), weights=tmp_path)
    assert_trees_equal(state.params["model.embed_tokens.weight"], base.embed_tokens.weight.data)


def test_weights_that_are_read_leave_the_modules_frozen_ones_alone(tmp_path):
    model, other = kit.mlp(), kit.mlp()
    model[0].requires_grad_(False)
    before = model[0].weight.clone()
    safetensors.torch.save_file(other.state_dict(), tmp_path / "any.safetensors")
    state = first_state(model, weights=tmp_path / "any.safetensors")
    assert_trees_equal(dict(state.params), dict(other.state_dict()))
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("shape", ValueError, r"weight is \[3, 5\] in .* but \[3, 4\] in the model"),
        ("names", ValueError, "weight, which is most of the model. It has other"),
        ("quantized", ValueError, "would lose their scales"),
        ("cut short", ValueError, "not a whole safetensors file"),
        ("absent", FileNotFoundError, "no safetensors file"),
        ("checkpoint", ValueError, r"Read it with ps\.load"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, fault, error, message):
    file, model = tmp_path / "model.safetensors", nn.Linear(4, 3, bias=False)
    if fault == "checkpoint":
        ps.save(tmp_path, first_state(model))
    elif fault == "quantized":
        safetensors.torch.save_file({"weight": torch.ones(3, 4, dtype=torch.int8)}, file)
    elif fault != "absent":
        safetensors.torch.save_file(
            {"other" if fault == "names" else "weight": torch.ones(3, 5)}, file
        )
    if fault == "cut short":
        file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(error, match=message):
        first_state(model, weights=tmp_path)


def test_what_a_constructor_sets_by_itself_is_named():
    model = on_meta(kit.mlp)
    nn.init.zeros_(model[2].weight)
    with pytest.raises(ValueError, match=r"seems to have set 2\.weight"):
        first_state(model)


def test_tensors_that_the_model_has_no_place_for_are_named(tmp_path):
    safetensors.torch.save_file(nn.Linear(4, 3).state_dict(), tmp_path / "model.safetensors")
    with pytest.warns(ps.PurestepWarning, match="has bias, which the model has not"):
        first_state(nn.Linear(4, 3, bias=False), weights=tmp_path)


def test_a_model_that_ties_weights_takes_two_in_its_files_only_if_they_are_equal(tmp_path):
    tensors = {name: x.clone() for name, x in mesh_kit.net().state_dict().items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    first_state(mesh_kit.net(), weights=tmp_path)
    tensors["head.weight"] += 1
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"ties table\.weight to head\.weight"):
        first_state(mesh_kit.net(), weights=tmp_path)


def test_frozen_weights_that_stay_random_are_named():
    model = on_meta(kit.mlp)
    model[0].bias.requires_grad_(False)
    with pytest.warns(ps.PurestepWarning, match=r"frozen 0\.bias will stay random"):
        first_state(model)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "copied"), [("llama", None), ("llama", ["lm_head"]), ("qwen3", ["lm_head"])]
)
def test_lora_starts_at_the_base_and_exports_an_adapter_to_go_on_from(tmp_path, kind, copied):
    import peft

    base, data = mesh_kit.language_model(kind), mesh_kit.language_batches()
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=copied)
    model = peft.get_peft_model(on_meta(mesh_kit.language_model, kind), config)
    parts = mesh_kit.next_token_loss, optim.adam(0.1)
    init, step = ps.make_step(model, *parts, parallel=ps.parallel.mesh())
    apply, tokens = ps.make_apply(model, lambda m, x: m(x).logits), next(iter(data))[0]
    state = init(weights=tmp_path / "base")
    kit.assert_trees_close(apply(state, tokens), base(tokens).logits.detach())
    state = kit.run(step, state, data)
    ps.parallel.export(tmp_path / "adapter", model, state)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    kit.assert_trees_close(apply(state, tokens), loaded(tokens).logits.detach())
    assert_trees_equal(init(weights=[tmp_path / "base", tmp_path / "adapter"]).params, state.params)
    with pytest.raises(ValueError, match=r"weights=\[base, adapter\]"):
        init(weights=tmp_path / "adapter")


def test_dora_goes_on_from_its_adapter_in_a_model_on_meta(tmp_path):
    import peft

    base = mesh_kit.language_model("llama")
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, init_lora_weights=False)
    trained = peft.get_peft_model(base, config)
    trained.save_pretrained(tmp_path / "adapter")
    model = peft.get_peft_model(on_meta(mesh_kit.language_model, "llama"), config)
    state = first_state(model, weights=[tmp_path / "base", tmp_path / "adapter"])
    assert_trees_equal(dict(state.params), dict(trained.state_dict()))


def test_lora_for_classification_gets_a_new_head(tmp_path):
    import peft
    import transformers

    base = mesh_kit.language_model("llama").model
    base.save_pretrained(tmp_path)
    model = on_meta(transformers.AutoModelForSequenceClassification.from_config, base.config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
    with pytest.warns(ps.PurestepWarning, match=r"does not have \S*score\.modules_to_save\S*, so"):
        state = first_state(model, weights=tmp_path)
    assert state.params["base_model.model.score.modules_to_save.default.weight"].std() > 0.01


def from_files(model, weights):
    init, _ = ps.make_step(model, lambda m, b: m(b).sum(), ps.optim.sgd())
    return ps.to_module(model, init(weights=weights)).eval()


def test_two_files_with_the_same_tensor_are_refused(tmp_path):
    for name in ("epoch_9", "epoch_10"):
        safetensors.torch.save_file(nn.Linear(4, 4).state_dict(), tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match="Both .*epoch_10.* and .*epoch_9.* have bias"):
        from_files(nn.Linear(4, 4), tmp_path)


def test_an_export_into_a_runs_folder_is_read(tmp_path):
    model = nn.Linear(4, 1)
    init, step = ps.make_step(model, lambda m, x: m(x).sum(), ps.optim.sgd(0.1))
    state, _ = ps.fit(step, init(), [torch.ones(1, 4)], run_dir=tmp_path, loggers=[])
    ps.parallel.export(tmp_path, model, state)
    assert torch.equal(init(weights=tmp_path).params["bias"], state.params["bias"])


TINY = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2}
TOKENS = torch.arange(8)[None]


def test_names_in_files_are_those_that_from_pretrained_takes(tmp_path):
    import transformers

    config = transformers.GPTNeoXConfig(**TINY)
    saved = transformers.GPTNeoXForCausalLM(config).eval()
    saved.save_pretrained(tmp_path)  # under the name embed_out
    loaded = from_files(transformers.GPTNeoXForCausalLM(config), tmp_path)
    assert torch.equal(loaded(TOKENS).logits, saved(TOKENS).logits)

    config = transformers.MixtralConfig(**TINY, num_key_value_heads=2)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "experts")
    with pytest.raises(ValueError, match="from_pretrained joins or splits"):
        from_files(transformers.MixtralForCausalLM(config), tmp_path / "experts")


def test_an_adapter_is_read_beside_its_base_and_only_under_its_own_settings(tmp_path):
    import peft
    import transformers

    def base():
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))

    def adapted(model, alpha):
        options = {"r": 2, "lora_alpha": alpha, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(**options))

    (model := base()).save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path)
    (saved := adapted(model, 64).eval()).save_pretrained(tmp_path)
    loaded = from_files(adapted(base(), 64), tmp_path)
    assert torch.equal(loaded(input_ids=TOKENS).logits, saved(input_ids=TOKENS).logits)
    with pytest.raises(ValueError, match="lora_alpha=64, not 8"):
        from_files(adapted(base(), 8), tmp_path)
    with pytest.raises(ValueError, match="is an adapter, but the model has none"):
        from_files(base(), tmp_path)

    with torch.device("meta"):
        blank = base()
    with pytest.warns(UserWarning, match="meta"):
        blank = peft.PeftModel.from_pretrained(blank, tmp_path, is_trainable=True)
    with pytest.raises(ValueError, match="lora_A|init_lora_weights"):
        from_files(blank, tmp_path / "base")


def test_a_constructors_write_through_data_is_refused_on_the_meta_device():
    class Gate(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.weight.data.zero_()

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), Gate())
    init, _ = ps.make_step(model, lambda m, x: x, ps.optim.sgd(), parallel=ps.parallel.mesh())
    with pytest.raises(ValueError, match=r"have set 1\.weight, 1\.bias on the meta device"):
        init()
    with pytest.raises(ValueError, match="has no values"):
        ps.to_module(model, ps.init_state(model, ps.optim.sgd()))
