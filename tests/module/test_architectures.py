"""Hugging Face's architectures against a hand-written loop, and the table of them in the docs."""

import re
import warnings

import pytest
import torch

import kit
import purestep as ps
from architectures import ARCHITECTURES, text
from kit import assert_matches, assert_trees_close, assert_trees_equal, by_hand, run, traced
from purestep import optim

PAGE = (kit.TESTS.parent / "docs/reference/models.md").read_text(encoding="utf-8")
ROW = r"^\| `(\w+)` \| ([\w -]+) \| (yes|no) \| (yes|no) \|(?: (\d+)%)?"
TABLE = {name: tuple(cells) for name, *cells in re.findall(ROW, PAGE.split("## Hugging")[1], re.M)}
PADDED = "input_ids", "attention_mask", "labels"
QUICK = ("Mixtral", "Deberta", "Wav2Vec2", "Llava")


def stepped(model, loss_fn=lambda model, batch: model(**batch)):
    return ps.make_step(model, loss_fn, optim.sgd(0.1, 0.9))


def trained_by_hand(model, data, loss_fn=lambda model, batch: model(**batch).loss):
    return by_hand(model, loss_fn, lambda params: torch.optim.SGD(params, 0.1, 0.9), data)


def built(name, **changes):
    architecture = ARCHITECTURES[name]
    return architecture.build(**changes), [architecture.batch(seed) for seed in range(2)]


def test_the_table_lists_the_architectures():
    assert list(TABLE) == list(ARCHITECTURES) and len(TABLE) >= 24


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n.startswith(QUICK) else pytest.mark.slow) for n in ARCHITECTURES],
)
def test_an_architecture_does_what_the_table_says(name):
    model, data = built(name)
    (init, step), expected = stepped(model), trained_by_hand(model, data)
    assert_matches(run(step, init(), data), expected)

    fast = ps.jit(step, backend="eager", donate=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "ps.jit cannot compile")
        assert_matches(state := run(fast, init(), data), expected)
    # A classifier notes its problem_type in its first call, so the second call has another graph.
    graphs = fast.compilations - (state.reset_attributes().buffers is not state.buffers)
    refusals = [one for one in caught if one.category is ps.PurestepWarning]
    traces = {(1, 0): "yes", (0, 1): "no"}[max(graphs, fast.compilations > 0), len(refusals)]
    assert TABLE[name][:3] == (ARCHITECTURES[name].kind, "yes", traces)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row[2] == "yes"])
def test_leaving_out_dead_rows_changes_nothing(name):
    architecture = ARCHITECTURES[name].with_two_layers()
    # No grouped product takes float64.
    dtype = torch.float32 if architecture.kind == "Mixture of experts" else torch.float64
    init, step = stepped(architecture.build().to(dtype))
    right = {key: in_dtype(value, dtype) for key, value in architecture.batch(0).items()}
    left = {key: x.flip(1) for key, x in right.items() if key in PADDED and x.ndim == 2}
    data = [right | left, right] if "input_ids" in right else [right]
    ours, theirs, saved = kit.with_and_without_dead_rows(step, init(), data)
    tolerance = 1e-12 if dtype is torch.float64 else 1e-5
    if name.startswith("Gemma"):
        tolerance = 1e-9  # its norms' gradients are summed in float32
    assert_trees_close(ours[0].params, theirs[0].params, atol=tolerance, rtol=tolerance)
    assert f"{100 * saved:.0f}" == TABLE[name][3]


def in_dtype(value, dtype):
    return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value


@pytest.mark.slow
def test_a_mixture_goes_through_inductor():
    model, data = built("MixtralForCausalLM")
    init, step = stepped(model)
    state = run(ps.jit(step, donate=True, strict=True), init(), data)
    assert_matches(state, trained_by_hand(model, data))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"memory_budget": 0.0}], ids=["whole", "regions"])
def test_one_graph_of_a_mixture_serves_many_lengths(options):
    model, data = built("Qwen3MoeForCausalLM")[0], [text(5, 7), text(6, 11), text(3, 9)]
    init, step = stepped(model)
    fast = traced(step, donate=True, **options)
    assert_matches(run(fast, init(), data), trained_by_hand(model, data))
    assert fast.compilations == 1


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_mixture_traces_in_bfloat16(stored):
    model, data = built("MixtralForCausalLM")
    precision = ps.Precision(torch.bfloat16) if stored is torch.float32 else None
    init, step = ps.make_step(
        model.to(stored), lambda m, b: m(**b), optim.sgd(0.1), precision=precision
    )
    assert_trees_close(traced(step)(init(), data[0])[0], step(init(), data[0])[0], atol=1e-3)


def the_warning(step, state, data):
    """The results are the eager ones all the same."""
    with pytest.warns(ps.PurestepWarning) as caught:
        found = run(ps.jit(step, backend="eager"), state, data)
    assert_trees_equal(found, run(step, state, data))
    (message,) = [str(one.message) for one in caught if one.category is ps.PurestepWarning]
    return message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mask"),
    [("Wav2Vec2ForCTC", True), ("HubertForCTC", False), ("WhisperForConditionalGeneration", False)],
)
def test_spec_augment_is_named(name, mask):
    model, data = built(name, apply_spec_augment=True, mask_time_length=2)
    data = data if mask else [one | {"attention_mask": None} for one in data]
    init, step = stepped(model)
    assert "SpecAugment: set apply_spec_augment=False" in the_warning(step, init(), data)


@pytest.mark.slow
def test_layer_drop_is_named_and_its_repair_works():
    model, data = built("Wav2Vec2ForCTC", layerdrop=1e-3, num_hidden_layers=4)
    init, step = stepped(model)
    assert re.search(r"wav2vec2.py:\d+, as layer drop.*layerdrop", the_warning(step, init(), data))
    model.config.layerdrop = 0.0
    assert_matches(run(traced(step), init(), data), trained_by_hand(model, data))


@pytest.mark.slow
def test_a_loop_over_experts_is_named_and_its_repair_works():
    model, data = built("MixtralForCausalLM")
    model.set_experts_implementation("eager")
    (init, step), expected = stepped(model), trained_by_hand(model, data)
    assert "model.set_experts_implementation('grouped_mm')" in the_warning(step, init(), data)
    model.set_experts_implementation("grouped_mm")
    assert_matches(run(traced(step), init(), data), expected)


@pytest.mark.slow
def test_an_unlabelled_example_is_named_and_its_repair_works():
    model, data = built("DebertaV2ForSequenceClassification")
    for one in data:
        one["labels"][2] = -100
    (init, step), expected = stepped(model), trained_by_hand(model, data)
    assert "problem_type = 'single_label_classification'" in the_warning(step, init(), data)
    model.config.problem_type = "single_label_classification"
    assert_matches(run(traced(step), init(), data), expected)


@pytest.mark.slow
def test_hungarian_matching_is_named_and_the_docs_repair_works():
    model, data = built("DetrForObjectDetection")
    init, step = stepped(model)
    assert re.search("Hungarian matching: .*custom_op", the_warning(step, init(), data))

    page = {}
    exec(re.search(r"```python\n(.*?linear_sum_assignment.*?)```", PAGE, re.S)[1], page)

    def loss_fn(model, batch):
        output = model(batch["pixel_values"])
        targets = torch.stack([one["boxes"] for one in batch["labels"]])
        return page["box_loss"](output.pred_boxes, targets) + output.logits.square().mean()

    init, step = stepped(model, loss_fn)
    assert_matches(run(traced(step), init(), data), trained_by_hand(model, data, loss_fn))
