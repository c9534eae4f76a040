"""Each pass, and regions, against the graph as it was traced: with views, writes and free sizes."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import purestep as ps
from purestep._jit import nodes, passes
from purestep._jit.backends import cpu, cuda, job
from purestep._jit.passes import arithmetic
from purestep._jit.regions import prepare, recompute
from purestep._tracing.context import Section, tracer

WIDTH = 16
ROWS = torch.tensor([0, 2, 3])


def written(x):
    return x.relu_()


# Each takes two matrices of [rows, WIDTH], and gives one. It may be a view, or write to the first.
STEPS = {
    "add": lambda x, y: x + y,
    "tanh": lambda x, y: x.tanh(),
    "alias": lambda x, y: x.view(-1).view(-1, WIDTH),
    "detach": lambda x, y: x.detach(),
    "turned twice": lambda x, y: x.t().t(),
    "copy": lambda x, y: tracer().clone(x),
    "relu_": lambda x, y: x.relu_(),
    "add_": lambda x, y: x.add_(y.sin()),
    "out": lambda x, y: torch.mul(y.cos(), 2, out=x),
    "write a column": lambda x, y: (x[:, 1].mul_(-2), x)[1],
    "write a transpose": lambda x, y: x.t().sub_(0.5).t(),
    "write a chunk": lambda x, y: (x.chunk(2, 1)[1].zero_(), x)[1],
    "put": lambda x, y: x.index_put_((ROWS,), y[ROWS] * 3),
    "fill": lambda x, y: x.copy_(torch.ones_like(y)),
    "transpose_": lambda x, y: (x * 2).transpose_(0, 1).cumsum(0).t().contiguous(),
    "unsqueeze_": lambda x, y: (x + 1).unsqueeze_(0).sum(0),
    "resize_": lambda x, y: x.new_empty(0).resize_(x.shape).copy_(y),
    "scalar": lambda x, y: x * y.mean().exp(),
    "layers": lambda x, y: functools.reduce(layer, range(3), x),
    "widen": lambda x, y: x.bfloat16().float().to(x.dtype),
}


def layer(x, _):
    """Long enough to be a region when it repeats."""
    mixed = (x @ (x.t() @ x).tanh()).tanh_() * 0.5
    mixed[:, :2].neg_()
    return (mixed.sin() + x.cos() * 0.5).tanh()


# The shapes that passes look for. They yield their parts, which other steps may then write to.
def three_products(x, y):
    left, right = (x.t() @ x).tanh(), (y.t() @ y).tanh()
    first, second = x[:2].t(), y[:2]
    yield first, second
    thin = first @ second
    yield (thin,)
    inner = thin @ right
    yield first, second, right
    yield x + (left @ inner).sum(0).tanh()


def skipped_update_of_rows(x, y):
    rows = y[ROWS] * 2
    new = x.index_put((ROWS,), rows)
    yield new, x, rows
    yield torch.where(y[0, 0] > 0, new, x)


def norm_of_norms(x, y):
    norms = [torch.linalg.vector_norm(one) for one in (x, y)]
    yield x, y, *norms
    stacked = torch.stack(norms)
    yield (stacked,)
    yield x / (1 + torch.linalg.vector_norm(stacked))


def dropout(x, y):
    mask = torch.empty_like(x).copy_(y > 0).div_(0.5)
    yield mask, y
    yield x * mask


def convolution(x, y):
    images = x.reshape(-1, 4, 2, 2)
    mapped = F.conv2d(images, y[:4].reshape(4, 4, 2, 2).tanh(), padding=1)
    yield mapped, images, mapped.flatten(1)
    yield mapped.flatten(1)[:, :WIDTH].contiguous()


PATTERNS = (three_products, skipped_update_of_rows, norm_of_norms, dropout, convolution)
CHOICE = st.integers(0, 7)
INSTRUCTION = st.tuples(
    st.sampled_from(list(STEPS)) | st.sampled_from(PATTERNS),
    CHOICE,
    CHOICE,
    st.lists(st.none() | CHOICE, min_size=3, max_size=3),  # which parts of a pattern to write to
)
PROGRAMS = st.lists(st.lists(INSTRUCTION, min_size=1, max_size=3), min_size=3, max_size=3)


def function_of(program):
    """A forward pass, a backward pass and an update, on two donated matrices."""

    def function(pair):
        values = [tracer().clone(matrix) for matrix in pair]
        for section, instructions in zip(Section, program, strict=True):
            tracer().begin(section)
            for name, first, second, victims in instructions:
                x, y = values[-1 - first % len(values)], values[-1 - second % len(values)]
                values.append(STEPS[name](x, y) if name in STEPS else follow(name(x, y), victims))
        return (values[-1], values[len(values) // 2]), values

    return function


def follow(pattern, victims):
    for parts, victim in zip(pattern, [*victims, None], strict=False):
        if isinstance(parts, torch.Tensor):
            return parts
        if victim is not None:
            written(parts[victim % len(parts)])
    raise AssertionError("a pattern ends with its result")


def on_graph(rewrite):
    return functools.wraps(rewrite)(lambda trace: rewrite(trace.graph))


OPTIONAL = tuple(dict.fromkeys([*cpu.PASSES, *cpu.INDUCTOR_PASSES, *cuda.INDUCTOR_PASSES]))
OPTIONAL += (on_graph(arithmetic.hoist_scalars),)


@contextlib.contextmanager
def rewriting(common, optional, in_regions):
    with (
        mock.patch.object(passes, "FOR_EVERY_BACKEND", common),
        mock.patch.object(cpu, "PASSES", optional),
        mock.patch.object(
            job.Job,
            "stays_whole",
            lambda job, _=None, **__: not (in_regions and job.trace.can_be_cut),
        ),
    ):
        yield


def results(program, sizes, common, optional=(), budget=None):
    function, found = function_of(program), []
    fast = ps.jit(function, donate=True, backend="eager", strict=True, memory_budget=budget)
    with rewriting(common, optional, in_regions=budget is not None):
        for rows in sizes:
            found.append(fast(matrices(rows)))
    return found


def matrices(rows):
    generator = torch.Generator().manual_seed(rows)
    return tuple(torch.randn(rows, WIDTH, generator=generator, dtype=torch.float64) for _ in "xy")


def check(program, sizes, optional=OPTIONAL):
    assert_close = functools.partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)
    common, needed = passes.FOR_EVERY_BACKEND, (passes.tidy.lift_captured_tensors,)
    expected = results(program, sizes, needed)
    with torch.no_grad():
        plain = [function_of(program)(matrices(rows)) for rows in sizes]
    assert_close(expected, plain)
    # Each pass in turn joins those before it, so a failure names the first that is wrong.
    for count in range(len(optional) + 1):
        name = optional[count - 1].__name__ if count else "the common passes"
        found = results(program, sizes, common, optional[:count])
        assert_close(found, expected, msg=lambda text, name=name: f"After {name}: {text}")
    for budget in (0, 1):
        assert_close(results(program, sizes, common, optional[:1], budget), expected)


@settings(max_examples=15)
@given(PROGRAMS, st.sampled_from([(8,), (8,), (5, 7)]))
def test_no_pass_and_no_region_changes_a_result(program, sizes):
    check(program, sizes)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_write_to_any_part_of_what_a_pass_looks_for(pattern):
    idle = [("add", 0, 1, [])]
    for stage, parts in enumerate(list(pattern(*matrices(8)))[:-1]):
        for victim in range(len(parts)):
            victims = [victim if at == stage else None for at in range(3)]
            program = [idle, [(pattern, 0, 1, victims)], idle]
            found = results(program, (8,), passes.FOR_EVERY_BACKEND, OPTIONAL)
            torch.testing.assert_close(found, [function_of(program)(matrices(8))])


def test_the_property_finds_a_relu_that_is_lost_between_products(monkeypatch):
    class Blind(nodes.Writes):
        def to(self, node):
            return ()

    @settings(max_examples=100, phases=[Phase.generate], report_multiple_bugs=False)
    @given(PROGRAMS)
    def with_the_fault(program):
        check(program, (8,), cpu.PASSES)

    monkeypatch.setattr(arithmetic, "Writes", Blind)
    with pytest.raises(AssertionError, match="After precondition_factors"):
        with_the_fault()


@pytest.mark.parametrize(
    "rewrite",
    [
        *passes.FOR_EVERY_BACKEND,
        *OPTIONAL,
        *(prepare.lift_salts, prepare.copy_inputs_where_used, recompute.recompute),
        prepare.widen_gradients_in_the_update,
    ],
)
def test_each_pass_says_how_it_handles_writes(rewrite):
    assert "Writes: " in rewrite.__doc__
