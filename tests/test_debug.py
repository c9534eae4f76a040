import pytest
import torch
import torch.nn.functional as F

import kit
import purestep as ps
from kit import batch, cross_entropy
from purestep import optim
from zoo import Custom


def explained(middle, loss_fn=cross_entropy):
    model = Custom(
        lambda m, x: m.b(m.middle(m.a(x))), middle=Custom(lambda m, x: middle(x), a=None, b=None)
    )
    init, step = ps.make_step(model.double(), loss_fn, optim.sgd())
    return ps.debug.explain(step, init(), batch())


@pytest.mark.parametrize(
    ("middle", "loss_fn", "stage", "name", "words"),
    [
        (torch.log, cross_entropy, "forward", "middle", "its input was finite"),
        (torch.tanh, lambda m, b: cross_entropy(m, b) / 0, "loss", "", "The loss is inf"),
        (lambda h: (h * 0).sqrt(), cross_entropy, "backward", "a", "derivative of middle"),
        (
            torch.tanh,
            lambda m, b: cross_entropy(m, b) + (m.b.bias * 0).sqrt().sum(),
            "gradient",
            "b.bias",
            "NaN",
        ),
    ],
)
def test_it_names_the_first_place(middle, loss_fn, stage, name, words):
    finding = explained(middle, loss_fn)
    assert (finding.stage, finding.name) == (stage, name) and words in str(finding)


def test_a_finite_step_has_no_finding_even_with_masks():
    assert (
        explained(lambda h: h.masked_fill(h < h.mean(1, keepdim=True), -torch.inf).softmax(1))
        is None
    )


def test_a_compiled_step_is_replayed_with_its_own_dropout_and_keeps_its_state():
    init, step = ps.make_step(
        kit.mlp(), lambda m, b: cross_entropy(m, b) / F.dropout(torch.ones(()), 0.5), optim.sgd()
    )
    fast = kit.traced(step, donate=True)
    only_compiled = next(
        s
        for s in range(50)
        if fast(init(s), batch())[1]["skipped"] and not step(init(s), batch())[1]["skipped"]
    )
    state = init(only_compiled)
    assert ps.debug.explain(fast, state, batch()).stage == "loss"
    assert int(state.step) == 0
