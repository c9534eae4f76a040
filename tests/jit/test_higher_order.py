"""``torch.cond`` and FlexAttention, whose functions close over tensors, and packed batches."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kit
import purestep as ps
from architectures import ARCHITECTURES
from kit import assert_matches, assert_trees_close, run, traced
from purestep import optim

ON_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BACKENDS = ["eager", pytest.param("inductor", marks=pytest.mark.slow)]
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def square(model, batch):
    return model(batch).square().mean()


def sgd(params):
    return torch.optim.SGD(params, 0.1)


def python_cond(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


class Branching(nn.Module):
    def __init__(self, cond):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.left, self.right = (nn.Linear(4, 4) for _ in range(3))
        self.cond = cond

    def forward(self, x):
        hidden = self.first(x)

        def left(x):  # not finite where it is not taken
            return self.left(x) * x.sum().sqrt() + hidden

        return self.cond(x.sum() > 0, left, lambda x: self.right(hidden).tanh() + x, (x,))


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_reach_what_a_branch_closes_over(backend):
    data = [sign * torch.rand(size, 4) / 4 for sign, size in ((1, 5), (-1, 6), (1, 7), (-1, 5))]
    init, step = ps.make_step(Branching(torch.cond), square, optim.sgd(0.1))
    fast = traced(step, backend=backend, donate=True)
    expected = kit.by_hand(Branching(python_cond), square, sgd, data)
    assert_matches(run(fast, init(), data), expected, atol=1e-5)
    assert fast.compilations == 1


@pytest.mark.slow
def test_an_uncompiled_step_takes_a_cond():
    data = [torch.rand(5, 4) / 4, -torch.rand(5, 4)]
    init, step = ps.make_step(Branching(torch.cond), square, optim.sgd(0.1))
    expected = kit.by_hand(Branching(python_cond), square, sgd, data)
    assert_matches(run(step, init(), data), expected, atol=1e-5)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum(0)


@pytest.mark.parametrize(
    ("branch", "words"),
    [
        (lambda model, x: F.dropout(x), "draws random numbers in a branch"),
        (lambda model, x: Scaled.apply(x, model.bias), "pass that tensor as an operand"),
    ],
)
def test_a_branch_that_a_trace_would_get_wrong_is_refused(branch, words):
    def loss_fn(model, x):
        return torch.cond(x.sum() > 0, lambda y: branch(model, y), torch.neg, (model(x),)).mean()

    init, step = ps.make_step(nn.Linear(4, 4), loss_fn, optim.sgd(0.1))
    with pytest.raises(ps.TraceError, match=words):
        traced(step)(init(), torch.ones(3, 4))


class Documents(nn.Module):
    """Attention within each document of a row, with a learned bias for each head."""

    def __init__(self, is_flex):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.is_flex = nn.Linear(16, 96), is_flex
        self.slopes = nn.Parameter(torch.tensor([0.1, 0.3]))

    def forward(self, batch):
        x, documents = batch
        length = x.shape[1]
        query, key, value = self.project(x).view(1, length, 3, 2, 16).permute(2, 0, 3, 1, 4)

        def is_seen(row, head, at, other):
            return (documents[at] == documents[other]) & (other <= at)

        def biased(score, row, head, at, other):
            return score + self.slopes[head] * (other - at)

        if self.is_flex:
            mask = create_block_mask(is_seen, None, None, length, length, device=x.device)
            return flex_attention(query, key, value, biased, mask)
        at = torch.arange(length, device=x.device)
        heads = torch.arange(2, device=x.device)[:, None, None]
        scores = biased(query @ key.mT / 4, 0, heads, at[:, None], at)
        return scores.masked_fill(~is_seen(0, 0, at[:, None], at), -torch.inf).softmax(-1) @ value


def rows_of_documents(device, *lengths):
    torch.manual_seed(1)
    rows = [(torch.randn(1, n, 16), torch.randint(3, (n,)).sort().values) for n in lengths]
    return [tuple(x.to(device) for x in row) for row in rows]


@pytest.mark.parametrize("backend", BACKENDS)
def test_flex_attention_evaluates_on_a_cpu(backend):
    model = Documents(is_flex=True)
    state, apply = ps.init_state(model, optim.sgd()), traced(ps.make_apply(model), backend=backend)
    for batch in rows_of_documents("cpu", 20, 20, 27):
        assert_trees_close(apply(state, batch), Documents(False)(batch).detach(), atol=1e-5)


@ON_A_GPU
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_flex_attention_trains_on_cuda(backend):
    data = rows_of_documents("cuda", 20, 20, 20, 27)
    init, step = ps.make_step(Documents(is_flex=True).cuda(), square, optim.sgd(0.1))
    state = run(traced(step, backend=backend, donate=True), init(), data)
    assert_matches(state, kit.by_hand(Documents(False).cuda(), square, sgd, data), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"return_flash_attn_kwargs": True},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    ],
    ids=["positions", "lengths", "lengths and numbers"],
)
def test_packed_documents_train_as_they_would_alone_on_one_graph(form):
    def documents(*lengths):
        return [{"input_ids": torch.randint(3, 20, (n,)).tolist()} for n in lengths]

    def each_alone(model, rows):
        tokens = [torch.tensor([row["input_ids"]]) for row in rows]
        logits = torch.cat([model(one).logits[0, :-1] for one in tokens])
        return F.cross_entropy(logits, torch.cat([one[0, 1:] for one in tokens]))

    model = ARCHITECTURES["LlamaForCausalLM"].build()
    data = [documents(4, 9), documents(3, 3, 5, 4), documents(11), documents(5, 2, 7)]
    init, step = ps.make_step(model, lambda m, b: m(**b, use_cache=False), optim.sgd(0.1))
    batches = list(map(transformers.DataCollatorWithFlattening(**form), data))
    fast, expected = traced(step, donate=True), kit.by_hand(model, each_alone, sgd, data)
    for one in (step, fast):
        assert_matches(run(one, init(), batches), expected, atol=1e-5)
    assert fast.compilations == 1
