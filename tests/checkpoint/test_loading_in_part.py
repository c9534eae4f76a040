"""ps.load(strict=False), and the advice in ps.load's errors, which the tests follow."""

import collections
import contextlib
import re
import warnings

import pytest
import torch
from torch import nn

import kit
import purestep as ps
from purestep import optim

DATA = kit.batches(4)


def network(head="head", classes=3, width=6, seed=0):
    torch.manual_seed(seed)
    layers = {"body": nn.Linear(4, width), "tanh": nn.Tanh(), head: nn.Linear(width, classes)}
    return nn.Sequential(collections.OrderedDict(layers)).double()


def built(model, optimizer=None, ema=0.5, **options):
    return ps.make_step(model, kit.cross_entropy, optimizer or optim.adam(0.01), ema=ema, **options)


def saved_in(folder, optimizer=None):
    init, step = built(network(), optimizer)
    state = step(step(init(), DATA[0])[0], DATA[1])[0]
    ps.save(folder, state)
    return state


def loaded(*arguments, **options):
    with pytest.warns(ps.PurestepWarning) as caught:
        state = ps.load(*arguments, strict=False, **options)
    (warning,) = caught
    return state, str(warning.message)


def train(model, optimizer, data):
    for batch in data:
        model.zero_grad()
        kit.cross_entropy(model, batch).backward()
        optimizer.step()


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(("head", "classes"), [("head", 5), ("answer", 3)])  # sorts last, or first
def test_a_new_head_trains_as_in_torch(tmp_path, head, classes, weights_only):
    saved, new = saved_in(tmp_path), network(head, classes, seed=1)
    init, step = built(new)
    like = init()
    like = like.replace(ema={name: value + 1 for name, value in like.ema.items()})
    state, message = loaded(tmp_path, like, weights_only=weights_only)
    assert re.search(rf"New: the weights {head}\.\*.*Dropped: the weights head\.\*", message)
    assert "body" not in message and int(state.step) == (0 if weights_only else 2)
    for name, average in state.ema.items():
        assert torch.equal(average, (saved.ema if "body" in name else like.params)[name])
    kit.assert_trees_equal(like.params, init().params)

    old = network()
    optimizer = torch.optim.Adam(old.parameters(), 0.01)
    train(old, optimizer, DATA[:2])
    for batch in DATA[2:]:
        state, _ = step(state, batch)
    new.body = old.body
    optimizer.add_param_group({"params": list(new[2].parameters())})
    old.zero_grad()
    train(new, torch.optim.Adam(new.parameters(), 0.01) if weights_only else optimizer, DATA[2:])
    kit.assert_matches(state, new)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_whole_fit_warns_of_nothing(tmp_path, weights_only):
    saved, like = saved_in(tmp_path), built(network(seed=1))[0]()
    state = ps.load(tmp_path, like, strict=False, weights_only=weights_only)
    kit.assert_trees_equal(
        state, like.replace(params=saved.params, ema=saved.ema) if weights_only else saved
    )


@pytest.mark.parametrize(
    "optimizer", [optim.lion(0.01), optim.schedule_free_adamw(), optim.adam(0.5, amsgrad=True)]
)
def test_another_optimizer_takes_no_moments_of_the_same_name(tmp_path, optimizer):
    saved = saved_in(tmp_path)
    state, message = loaded(tmp_path, built(network(seed=1), optimizer)[0]())
    fresh = built(ps.to_module(network(), saved), optimizer)[0]()
    kit.assert_trees_equal((state.params, state.opt_state), (saved.params, fresh.opt_state))
    assert "Dropped: the moments of *;" in message


def test_counts_without_moments_follow_their_parameters(tmp_path):
    own = optim.custom(update=lambda grad, param, slot, h, count: (-grad, slot), lr=1.0)
    state = ps.init_state(network(), own)
    state.opt_state.counts.copy_(torch.tensor([1, 2, 3, 4]))
    ps.save(tmp_path, state)
    state, _ = loaded(tmp_path, ps.init_state(network("answer"), own))
    assert state.opt_state.counts.tolist() == [0, 0, 1, 2]


def test_the_warning_is_short_for_hundreds_of_leaves(tmp_path):
    def blocks(*names):
        each = (nn.ModuleDict({name: nn.Linear(1, 1) for name in names}) for _ in range(50))
        return ps.init_state(nn.ModuleDict({"blocks": nn.ModuleList(each)}), optim.adam())

    ps.save(tmp_path, blocks("base"))
    message = loaded(tmp_path, blocks("base", "adapter"))[1]
    adapters = "blocks.#.adapter.* (50 times)"
    assert message.endswith(f"the weights {adapters}; the moments of {adapters}. Dropped: nothing.")


def calls_in(error):
    found = re.findall(r"ps\.load\(path, like=state, ([^)]*)\)", str(error))
    return [{k: v == "True" for k, v in re.findall(r"(\w+)=(\w+)", call)} for call in found]


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("change", [{"classes": 5}, {"head": "answer"}, {}])
def test_each_call_that_an_error_names_works(tmp_path, change, weights_only):
    saved = saved_in(tmp_path)
    like = built(network(seed=1, **change), optim.sgd(0.1))[0]()
    if weights_only and not change:
        like = like.replace(buffers={"mean": torch.zeros(1)})
    with pytest.raises(ps.CheckpointError) as caught:
        ps.load(tmp_path, like, weights_only=weights_only)
    assert "run_dir" not in str(caught.value).replace(str(tmp_path), "")
    calls = calls_in(caught.value)
    assert len(calls) == (1 if weights_only else 2)
    for options in calls:
        with warnings.catch_warnings(action="ignore"):
            state = ps.load(tmp_path, like, **options)
        assert torch.equal(state.params["body.weight"], saved.params["body.weight"])


@pytest.mark.parametrize(
    ("like", "advice"),
    [
        (lambda: ps.init_state(nn.Linear(4, 3), optim.adam()), "build the model as it was"),
        (lambda: {"state": built(network())[0]()}, "that is a state from init"),
        (network, "that is a state from init"),
    ],
)
def test_no_call_is_named_where_none_would_load_anything(tmp_path, like, advice):
    saved_in(tmp_path)
    with pytest.raises(ps.CheckpointError, match=advice) as caught:
        ps.load(tmp_path, like())
    assert not calls_in(caught.value)


def test_the_advice_names_frozen_weights_that_must_come_first(tmp_path):
    def state_of(seed, optimizer):
        model = network(seed=seed)
        model.body.requires_grad_(False)
        return ps.init_state(model, optimizer)

    ps.save(tmp_path, state_of(0, optim.adam()), frozen=False)
    for seed in (1, 0):
        with pytest.raises(ps.CheckpointError) as caught:
            ps.load(tmp_path, state_of(seed, optim.sgd()))
        assert ("first load the values" in str(caught.value)) == (seed == 1)
        for options in calls_in(caught.value):
            outcome = pytest.raises(ps.CheckpointError) if seed else contextlib.nullcontext()
            with outcome, warnings.catch_warnings(action="ignore"):
                ps.load(tmp_path, state_of(seed, optim.sgd()), **options)


@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"strict": False}])
@pytest.mark.parametrize(("there", "here"), [(0, 2), (2, 0), (3, 2)])
def test_the_advice_for_another_population_works(tmp_path, there, here, options):
    init, _ = built(network())
    saved, like = (ps.stack([init() for _ in range(n)]) if n else init() for n in (there, here))
    ps.save(tmp_path, saved)
    with pytest.raises(ps.CheckpointError) as caught:
        ps.load(tmp_path, like, **options)
    like = eval(re.search(r"Pass like=(.*)\. Then", str(caught.value))[1], {"ps": ps, "init": init})
    kit.assert_trees_equal(ps.load(tmp_path, like, **options), saved)


def test_the_advice_for_a_runs_folders(tmp_path):
    init, step = built(network())
    ps.fit(step, init(), DATA[:1], run_dir=tmp_path, loggers=[])
    with pytest.raises(ps.CheckpointError) as caught:
        ps.load(tmp_path / "checkpoints", init())
    assert int(ps.load(re.search("or (.*) for the newest", str(caught.value))[1], init()).step) == 1
    next(tmp_path.glob("checkpoints/*/*.safetensors")).unlink()
    with pytest.raises(ps.CheckpointError, match="Copy the folder again") as caught:
        ps.load(tmp_path, init())
    assert not re.search("new run_dir|earlier one", str(caught.value))


def test_only_a_state_loads_in_part(tmp_path):
    ps.save(tmp_path, {"a": torch.ones(1)})
    with pytest.raises(TypeError, match=r"strict=False\) needs a TrainState"):
        ps.load(tmp_path, {"a": torch.ones(1)}, strict=False)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_of_which_nothing_fits_is_refused_with_both_names(tmp_path, weights_only):
    saved_in(tmp_path)
    like = built(nn.ModuleDict({"module": network()}))[0]()
    with pytest.raises(ps.CheckpointError, match=r"It has body\..*state has module\.body\."):
        ps.load(tmp_path, like, strict=False, weights_only=weights_only)
