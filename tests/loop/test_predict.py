"""predict gives what one pass of the model over all examples would."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import kit
import purestep as ps
from kit import assert_trees_close, assert_trees_equal

X = kit.batch(11)[0]
BATCHES = list(X.split(4))


def outputs_of(function, data=BATCHES):
    return ps.predict(
        ps.make_apply(nn.Identity(), lambda _, x: function(x)), ps.TrainState({}), data
    )


def test_it_equals_the_model(wrap):
    model = kit.noisy_mlp(torch.float64)
    init, step = kit.momentum_step(model=model)
    state = kit.run(step, init(), kit.batches(2))
    found = ps.predict(wrap(ps.make_apply(model)), state, DataLoader(X, batch_size=4))
    assert_trees_close(found, ps.to_module(model, state).eval()(X).detach())


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@pytest.mark.parametrize("size", [1, 2, 4])
def test_any_tree_is_joined(size):
    def outputs(x):
        return {"pair": Pair(x, None), "maps": [x[:, :3], x[:, 1:] > 0], "row": (x[:, 0].numpy(),)}

    found, wanted = outputs_of(outputs, X.split(size)), outputs(X)
    assert np.array_equal(found.pop("row")[0], wanted.pop("row")[0])
    assert_trees_equal(found, wanted)


def test_lists_of_examples_are_joined():
    def outputs(x):
        return [str(row) for row in x], [{"kept": row[row > 0]} for row in x], x.tolist()

    assert_trees_equal(outputs_of(outputs), outputs(X))


def test_a_hugging_face_output_keeps_its_type_and_loses_its_cache():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes))
    tokens = torch.randint(20, (5, 6))
    apply = ps.make_apply(model, lambda model, x: model(x, output_hidden_states=True))
    found = ps.predict(apply, ps.init_state(model, ps.optim.sgd()), tokens.split(2))
    with torch.no_grad():
        wanted = model.eval()(tokens, output_hidden_states=True, use_cache=False)
    assert type(found) is type(wanted) and found.past_key_values is None
    assert_trees_close(found.to_tuple(), wanted.to_tuple())


def test_a_population_has_its_members_first():
    model = kit.mlp()
    init, step = kit.momentum_step(model=model)
    members, apply = [step(init(), one)[0] for one in kit.batches(4)], ps.make_apply(model)
    found = ps.predict(ps.vmap(apply), ps.stack(members), BATCHES)
    assert_trees_close(found, torch.stack([apply(member, X) for member in members]))


def test_each_batch_draws_its_own_numbers_at_every_call():
    noise = outputs_of(torch.randn_like)
    assert len(noise.unique()) == noise.numel()
    assert torch.equal(outputs_of(torch.randn_like), noise)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: {"loss": x.mean()}, r"outputs/loss has the shape \[\] for a batch of 4"),
        (lambda x: x.repeat(2, 1), r"shape \[8, 4\] for a batch of 4"),
        (lambda x: x @ x.T, r"\[4, 4\] in one batch and \[3, 3\] in another. Pad"),
        (lambda x: (x, 0.5), "outputs/1 is 0.5, which cannot be joined"),
        (lambda x: {len(x): x}, "other keys"),
    ],
)
def test_what_cannot_be_joined_is_named_before_the_data_ends(function, message):
    data = iter([*BATCHES, X])
    with pytest.raises((TypeError, ValueError), match=message):
        outputs_of(function, data)
    assert list(data)


def test_a_list_that_reads_both_ways_is_refused():
    with pytest.raises(ValueError, match="for each example or for each output"):
        outputs_of(list, BATCHES[:2])


@pytest.mark.parametrize("data", [ps.data.batches(X, 4), DataLoader(X, 4, shuffle=True)])
def test_shuffled_data_gives_a_warning(data):
    with pytest.warns(ps.PurestepWarning, match="shuffle=False"):
        outputs_of(abs, data)


def test_mistakes_are_named():
    model = kit.mlp()
    init, step = kit.momentum_step(model=model)
    with pytest.raises(TypeError, match=r"ps\.make_apply\(model\)"):
        ps.predict(model, init(), BATCHES)
    with pytest.raises(TypeError, match="not a training step"):
        ps.predict(step, init(), kit.batches(1))
    with pytest.raises(ValueError, match="data is empty"):
        outputs_of(abs, [])
    with pytest.raises(ValueError, match="one rank's share"):
        outputs_of(abs, DataLoader(X, 4, sampler=DistributedSampler(X, 2, 0, shuffle=False)))
