"""The edges of carrying what a model keeps outside its parameters and buffers."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

import purestep as ps
from habits import batches_of, loss_fn, model_with
from kit import (
    assert_matches,
    assert_trees_close,
    assert_trees_equal,
    batch,
    batches,
    by_hand,
    cross_entropy,
    mlp,
    run,
    traced,
)
from purestep import optim
from zoo import Custom

SMALL = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def sgd(params):
    return torch.optim.SGD(params, 0.1)


def own_loss(model, batch):
    return model(**batch).loss


def doing(action, **parts):
    """A model that calls ``action(model, x)`` first."""
    return Custom(lambda m, x: (action(m, x), m.b(m.a(x)))[1], **parts).double()


def step_of(model, loss=cross_entropy, **options):
    return ps.make_step(model, loss, optim.sgd(0.1), **options)


def test_a_dict_with_lookups_of_its_own_is_watched(wrap):
    class ByType(dict):
        def __setitem__(self, key, value):
            super().__setitem__(type(key).__name__, value)

        def get(self, key):
            return super().get(type(key).__name__)

    model = mlp()
    model.factors = ByType()
    init, step = step_of(model, lambda m, b: cross_entropy(m, b) * m.factors.get(m))
    step, losses = wrap(step), []
    for factor in (1, 2):
        model.factors[model] = factor
        losses.append(float(step(init(), batch())[1]["loss"]))
    assert losses[1] == pytest.approx(2 * losses[0])


@pytest.mark.parametrize("is_of_format_3", [False, True])
def test_dynamic_rope_remembers_its_longest_sequence(is_of_format_3):
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": "dynamic", "factor": 2.0}
    config = LlamaConfig(
        **SMALL, max_position_embeddings=8, rope_scaling=rope, initializer_range=0.5
    )
    model, lengths = LlamaForCausalLM(config), [6, 20, 12, 8, 4, 12, 24, 16]
    data = [dict.fromkeys(["input_ids", "labels"], torch.randint(11, (2, n))) for n in lengths]
    init, step = step_of(model, own_loss)
    state, reference = init(), copy.deepcopy(model)
    for one in data:
        state, reference = step(state, one)[0], by_hand(reference, own_loss, sgd, [one])
        state = state.reset_attributes() if is_of_format_3 else state
        assert_trees_close(dict(state.params), dict(reference.named_parameters()))
    assert model.model.rotary_emb.max_seq_len_cached == 8
    exported = ps.to_module(model, state)
    for one in data[2], data[0]:
        expected = own_loss(reference, one).detach()
        assert_trees_close(own_loss(exported, one).detach(), expected)
        assert float(step.evaluate(state, one)["loss"]) == pytest.approx(float(expected))


@pytest.mark.parametrize("replaced", ["now", "first"])
def test_a_model_may_replace_one_of_two_tied_buffers(replaced, wrap):
    def forward(model, x):
        setattr(model, replaced, model.now + model.first)
        return model.b(model.a(x)) * model.now / model.first

    model = Custom(forward, now=torch.ones(1)).double()
    model.register_buffer("first", model.now)
    init, step = step_of(model)
    expected = by_hand(model, cross_entropy, sgd, batches(3))
    assert_trees_close(
        ps.to_module(model, run(wrap(step), init(), batches(3))).state_dict(), expected.state_dict()
    )


def test_a_cache_in_a_buffer_may_grow(wrap):
    def forward(model, x):
        if x.shape[0] > model.table.shape[0]:
            model.table = torch.arange(x.shape[0]).to(x)
        return model.b(model.a(x)) * model.table.mean()

    model = Custom(forward).double()
    model.register_buffer("table", torch.ones(4).double(), persistent=False)
    init, step = step_of(model)
    data = [batch(size) for size in (4, 8, 4)]
    state = run(wrap(step), init(), data)
    assert_trees_close(
        dict(state.params), dict(by_hand(model, cross_entropy, sgd, data).state_dict())
    )


def test_a_weight_keeps_its_shape():
    init, step = step_of(doing(lambda m, x: m.seen.resize_(9), seen=torch.zeros(2)))
    with pytest.raises(
        ValueError, match=r"changes seen from .*\[2\] to .*\[9\].*call the model once"
    ):
        step(init(), batch())


def test_a_classifier_notes_its_problem_type_in_the_state(wrap):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(**SMALL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = BertForSequenceClassification(config)
    data = [{"input_ids": torch.randint(11, (2, 4)), "labels": torch.tensor([0, 1])}] * 2
    init, step = step_of(model, own_loss)
    state = run(wrap(step), init(), data)
    assert_matches(state, by_hand(model, own_loss, sgd, data))
    assert model.config.problem_type is None
    assert ps.to_module(model, state).config.problem_type == "single_label_classification"


def test_hidden_states_come_on_every_step_and_from_the_export(wrap):
    from transformers import LlamaConfig, LlamaModel

    def deep_loss(model, tokens):
        return sum(
            x.square().mean() for x in model(tokens, output_hidden_states=True).hidden_states
        )

    model, data = LlamaModel(LlamaConfig(**SMALL)), [torch.randint(11, (2, 4))] * 3
    init, step = step_of(model, deep_loss)
    state, expected = run(wrap(step), init(), data), by_hand(model, deep_loss, sgd, data)
    assert_matches(state, expected)
    assert_trees_close(deep_loss(ps.to_module(model, state), data[0]), deep_loss(expected, data[0]))


def installs_a_hook(model, x):
    if not getattr(model, "is_hooked", False):
        model.a.register_forward_hook(lambda module, inputs, output: 2 * output)
        model.is_hooked = True


def test_a_hook_and_its_flag_stay_together(wrap):
    model = doing(installs_a_hook)
    init, step = step_of(model)
    assert_matches(
        run(wrap(step), init(), batches(3)), by_hand(model, cross_entropy, sgd, batches(3))
    )
    assert not model.a._forward_hooks


def set_beside_a_hook(model, x):
    if not getattr(model, "is_hooked", False):
        model.scale = x.std()
    installs_a_hook(model, x)


def reads_a_late_layer(model, x):
    if not hasattr(model, "late"):
        model.late = nn.Tanh()
    model.late(x)


REFUSED = {
    "installs hooks as it runs, and sets is_hooked, scale": set_beside_a_hook,
    "reads late, where an earlier call left a Tanh": reads_a_late_layer,
    "changes numbers, but a state cannot carry an iterator": lambda m, x: next(m.numbers),
    "changes long.*over 1,000 items": lambda m, x: m.long.append(0),
    "more than 10,000 values in seen": lambda m, x: setattr(m, "seen", [0] * 10_001),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_carried_raises_and_leaves_the_module_whole(message):
    model = doing(REFUSED[message])
    model.numbers, model.long = itertools.count(), [0] * 1001
    before, weights = set(vars(model)), copy.deepcopy(model.state_dict())
    init, step = step_of(model)
    with pytest.raises(ValueError, match=message):
        run(step, init(), batches(2))
    assert set(vars(model)) == before
    assert_trees_equal(model.state_dict(), weights)


@pytest.mark.filterwarnings("ignore:ps.jit cannot compile")
@pytest.mark.parametrize("compiles", [False, True])
def test_a_state_that_is_neither_detached_nor_reset_is_refused(compiles):
    """By hand that is an error too, unless the loop resets it, which the state would not see."""

    def forward(model, x):
        model.potential = getattr(model, "potential", 0) + model.a(x)
        return model.b(model.potential)

    init, step = step_of(Custom(forward).double())
    with pytest.raises(ValueError, match="gradient through potential.*detach it"):
        run(ps.jit(step, backend="eager") if compiles else step, init(), batches(2))


@pytest.mark.filterwarnings("ignore:ps.jit cannot compile")
@pytest.mark.parametrize("compiles", [False, True])
def test_a_reset_on_the_module_is_refused_and_one_of_the_state_works(compiles):
    model, data = model_with(["HiddenState"]), batches_of("Pair")
    init, step = step_of(model, loss_fn)
    step = ps.jit(step, backend="eager") if compiles else step
    state = run(step, init(), data[:2])
    reference = ps.to_module(model, state)
    model[0].hidden = reference[0].hidden = torch.zeros(4).double()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"own 0\.hidden between steps.*reset_attributes"):
            step(state, data[2])
    state = run(step, state.reset_attributes("*.hidden"), data[2:])
    assert_matches(state, by_hand(reference, loss_fn, sgd, data[2:]))


def test_calling_the_module_itself_between_steps_is_no_reset():
    model, data = model_with(["HiddenState"]), batches_of("Pair")
    init, step = step_of(model, loss_fn)
    state = run(step, init(), data[:2])
    expected = run(step, state, data[2:])
    model(data[0].x)
    assert_trees_equal(run(step, state, data[2:]), expected)


@pytest.mark.parametrize("name", ["HiddenState", "RunningMeanInPlace"])
def test_a_batch_that_is_not_finite_leaves_no_nan_behind(name, wrap):
    init, step = step_of(model_with([name]), loss_fn)
    data = batches_of("Pair", sizes=(5, 5, 5))
    spoiled = [data[0], data[1]._replace(x=data[1].x * torch.nan), *data[1:]]
    assert_trees_close(run(wrap(step), init(), spoiled).params, run(step, init(), data).params)


def test_first_values_stay_with_their_flag_when_the_update_overflows(wrap):
    model, data = model_with(["FirstBatch"]), batches_of("Pair")
    init, step = step_of(model, lambda m, b: loss_fn(m, b) + (m[0].bias * 0).sqrt().sum())
    state, metrics = wrap(step)(init(), data[0])
    exported = ps.to_module(model, state)
    assert metrics["skipped"] and exported[0].ready
    assert_trees_close(exported[0].shift.data, -nn.Linear.forward(model[0], data[0].x).mean(0).data)


def test_only_extra_state_counts_as_weights(tmp_path):
    model = model_with(["ExtraState", "Counter"])
    init, step = step_of(model, loss_fn)
    ps.save(tmp_path, run(step, init(), batches_of("Pair")[:2]))
    exported = ps.to_module(model, ps.load(tmp_path, like=init(), weights_only=True))
    assert (exported[0].scales, exported[1].calls) == ({"input": 0.25}, 0)


def test_a_state_with_attributes_can_be_pickled_cloned_and_mapped():
    init, step = step_of(model_with(["Window", "OwnObject", "OwnGenerators"]), loss_fn)
    state = run(step, init(), batches_of("Pair")[:2])
    mapped = torch.utils._pytree.tree_map(torch.clone, state)
    for same in (pickle.loads(pickle.dumps(state)), state.clone(), mapped):
        assert_trees_equal(same, state)
    assert list(state.replace(buffers={}).buffers.attributes) == list(state.buffers.attributes)


def test_a_state_of_another_model_is_named():
    init, step = step_of(model_with(["Annealing"]), loss_fn)
    state, _ = step(init(), batches_of("Pair")[0])
    with pytest.raises(ValueError, match=r"value for 0\.config\.temperature.*reset_attributes"):
        step_of(model_with(["GradientHooks"]), loss_fn)[1](state, batches_of("Pair")[0])


def test_a_private_step_lets_no_later_call_read_an_example():
    grads = ps.per_example(clip=1.0)
    init, step = step_of(model_with(["KeptActivations"]), lambda m, x: m(x).sum(), grads=grads)
    data = [one.x for one in batches_of("Pair")]
    assert int(run(step, init(), data).step) == 5
    init, step = step_of(model_with(["HiddenState"]), lambda m, x: m(x).sum(), grads=grads)
    with pytest.raises(ValueError, match="reads 0.hidden"):
        run(step, init(), data)


def test_a_constant_attribute_can_be_read_in_python_and_changed_in_place():
    model = Custom(lambda m, x: m.b(m.a(x)).split(m.sizes.tolist(), 1)[1] * m.gain).double()
    model.sizes, model.gain = torch.tensor([1, 2]), torch.ones(())
    init, step = step_of(model, lambda m, b: m(b[0]).mean())
    fast = traced(step)
    first = float(fast(init(), batch())[1]["loss"])
    model.gain.mul_(3)
    assert float(fast(init(), batch())[1]["loss"]) == pytest.approx(3 * first)
    assert fast.compilations == 1
