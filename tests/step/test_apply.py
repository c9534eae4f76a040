"""make_apply gives what a copy of the model with the state's weights would, without the copy."""

import copy

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal


def trained(model, **options):
    init, step = kit.momentum_step(model=model, **options)
    return kit.run(step, init(), kit.batches(3, dtype=torch.float32))


X = kit.batch(5, dtype=torch.float32)[0]


@pytest.mark.parametrize("ema", [False, True])
def test_it_equals_the_exported_model_in_eval_mode(wrap, ema):
    model = kit.noisy_mlp()
    state, before = trained(model, ema=0.5), copy.deepcopy(model.state_dict())
    outputs = wrap(ps.make_apply(model, ema=ema))(state, X)
    assert_trees_close(outputs, ps.to_module(model, state, ema=ema).eval()(X).detach())
    assert not outputs.requires_grad and model.training
    assert_trees_equal(model.state_dict(), before)


def test_precision_is_autocast(wrap):
    model = kit.mlp(torch.float32)
    apply = wrap(ps.make_apply(model, precision=ps.Precision(torch.bfloat16)))
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        expected = model(X)
    assert_trees_equal(apply(ps.init_state(model, ps.optim.sgd()), X), expected)


def test_vmap_gives_each_members_outputs(wrap):
    model = kit.mlp(torch.float32)
    init, step = kit.momentum_step(model=model)
    members = [step(init(), kit.batch(8, seed, torch.float32))[0] for seed in range(3)]
    apply = ps.make_apply(model, lambda model, x: {"scores": model(x)})
    expected = torch.stack([apply(member, X)["scores"] for member in members])
    assert_trees_close(wrap(ps.vmap(apply))(ps.stack(members), X), {"scores": expected})


def test_samples_follow_the_seed_and_the_step_and_leave_the_generator_alone(wrap):
    model = nn.Identity()
    sample, state = wrap(ps.make_apply(model, lambda _, x: torch.randn_like(x))), ps.TrainState({})
    before, first = torch.get_rng_state(), sample(state, X)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    assert torch.equal(sample(state, X), first)
    assert not torch.equal(sample(state.replace(step=7), X), first)
    assert not torch.equal(sample(state.replace(seed=1), X), first)


def test_writing_to_the_batch_or_the_outputs_changes_nothing():
    model = nn.Linear(4, 1)
    state, x = ps.init_state(model, ps.optim.sgd()), X.clone()
    before = state.clone()
    for output in ps.make_apply(model, lambda model, x: (model.weight, x.zero_()))(state, x):
        output.add_(1)
    assert_trees_equal((state, x), (before, X))


def test_mistakes_are_named():
    model = nn.Identity()
    with pytest.raises(TypeError, match=r"model\.forward\(batch\)"):
        ps.make_apply(model, model.forward)
    with pytest.raises(TypeError, match="fn must be a function"):
        ps.make_apply(model, "generate")
    with pytest.raises(TypeError, match="ema must be True or False"):
        ps.make_apply(model, ema=0.99)
    with pytest.raises(ValueError, match="a state with an EMA"):
        ps.make_apply(model, ema=True)(ps.TrainState({}), X)
    with pytest.raises(TypeError, match="returned an iterator"):
        ps.make_apply(model, lambda model, x: map(model, x))(ps.TrainState({}), X)


@pytest.mark.parametrize("lora", [False, True])
def test_a_hook_generates_text_from_the_live_weights(lora, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes))
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    tokens = torch.randint(3, 20, (4, 6))

    def generate(model, prompts, **options):
        return model.generate(input_ids=prompts, max_new_tokens=6, pad_token_id=0, **options)

    greedy, seen = ps.make_apply(model, generate), []
    sample = ps.make_apply(model, lambda model, x: generate(model, x, do_sample=True))

    class Generate(ps.hooks.Hook):
        def on_epoch_end(self, run):
            seen.append(greedy(run.state, tokens[:, :2]))

    init, step = ps.make_step(model.train(), lambda m, x: m(x, labels=x), ps.optim.adam(0.1))
    with monkeypatch.context() as patch:
        patch.setattr(nn.Parameter, "__deepcopy__", None)
        state, _ = ps.fit(step, init(), [tokens] * 3, epochs=2, hooks=[Generate()], loggers=[])
    assert torch.equal(seen[-1], generate(ps.to_module(model, state).eval(), tokens[:, :2]))
    assert not torch.equal(seen[-1], generate(model.eval(), tokens[:, :2]))
    assert_trees_equal(kit.run(step, init(), [tokens] * 6).params, state.params)

    before, first = torch.get_rng_state(), sample(state, tokens)
    assert torch.equal(sample(state, tokens), first)
    assert not torch.equal(sample(state.replace(seed=1), tokens), first)
    assert torch.equal(torch.get_rng_state(), before)
