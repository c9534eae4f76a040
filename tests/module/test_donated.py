"""After init(donate=True), the state has the only copy of the trained weights."""

import pytest
import torch
from torch import nn

import purestep as ps
from kit import assert_trees_equal, batch, batches, cross_entropy, mlp, momentum_step, run


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    return model.double()


def test_it_trains_exports_and_resumes_as_without(wrap, tmp_path):
    model = tied()
    init, step = momentum_step(model=model)
    expected, first = run(wrap(step), init(), batches(4)), init(donate=True)
    assert [name for name, x in model.named_parameters() if not x.is_meta] == ["3.bias"]
    ps.fit(wrap(step), first, batches(4), steps=2, run_dir=tmp_path, loggers=[])
    state, _ = ps.fit(wrap(step), first, batches(4), run_dir=tmp_path, loggers=[])
    assert_trees_equal(state.params, expected.params)

    trained = ps.to_module(model, state).eval()
    assert trained[2].weight is trained[0].weight and not trained[0]._forward_pre_hooks
    assert torch.equal(trained(batch()[0]), ps.make_apply(model)(state, batch()[0]))
    _, other = ps.make_step(model, cross_entropy, ps.optim.adam())
    assert int(other(other.adopt(state), batch())[0].step) == 5


def test_the_module_by_itself_and_a_second_init_name_the_repair():
    model = nn.Embedding(3, 2)  # which would give a result without values
    init, _ = ps.make_step(model, lambda m, x: m(x).sum(), ps.optim.sgd())
    init(donate=True)
    with pytest.raises(RuntimeError, match=r"ps\.to_module"):
        model(torch.tensor([0]))
    for again in (init, lambda: ps.init_state(model, ps.optim.sgd())):
        with pytest.raises(ValueError, match=r"state\.clone"):
            again()


def test_an_init_that_fails_leaves_the_weights():
    model = mlp()
    init, _ = ps.make_step(model, cross_entropy, ps.optim.clip_by_global_norm(1.0))
    with pytest.raises(ValueError, match="climb"):
        init(donate=True)
    assert model(batch()[0]).isfinite().all()


def test_a_module_that_has_donated_saves_no_empty_weights():
    model = mlp()
    state = momentum_step(model=model)[0](donate=True)
    with pytest.raises(RuntimeError, match="gave its weights"):
        model.state_dict()
    assert_trees_equal(dict(ps.to_module(model, state).state_dict()), dict(state.params))
