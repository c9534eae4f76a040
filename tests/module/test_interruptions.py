"""Ctrl-C and forks, at any point of a step."""

import gc
import itertools
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from test_modes import adapted
from torch import nn

import purestep as ps
from kit import assert_trees_equal, batch, cross_entropy, noisy_mlp, python, traced
from purestep import optim
from purestep._module.lock import LOCK, UNDO_STACK
from purestep._tracing.context import tracer
from purestep._values.randomness import host_generator_states

PACKAGE = str(Path(ps.__file__).parent)
CONTEXTS = ("contextlib.py", "grad_mode.py", "autocast_mode.py")


def instructions(work, on_each):
    """Calls ``on_each(place)`` before each instruction of purestep and of the contexts it uses."""

    def trace(frame, event, argument):
        file = frame.f_code.co_filename
        if not (file.startswith(PACKAGE) or file.endswith(CONTEXTS)):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            on_each((frame.f_code, frame.f_lasti))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)


def is_lock_free():
    found = []
    other = threading.Thread(
        target=lambda: found.append(LOCK.acquire(False) and not LOCK.release())
    )
    other.start(), other.join()
    return found[0]


def world(model):
    parts = list(model.modules())
    stores = [s for m in parts for s in (vars(m), m._parameters, m._buffers, m._forward_hooks)]
    return (
        [{key: id(value) for key, value in store.items()} for store in stores],
        [tensor.tolist() for tensor in model.state_dict().values()],
        list(model.notes),
        torch.get_rng_state().numpy().tobytes(),
        host_generator_states(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.distributions.Distribution._validate_args,
        tracer(),
        len(UNDO_STACK),
        is_lock_free(),
    )


def meddling(model, one):
    model.hidden = loss = cross_entropy(model, one)
    model.notes.append(loss)
    model[0].register_forward_hook(lambda *_: None)
    return loss


def sweep(model, work, every, where=lambda code: True):
    """Interrupts at some of the instructions, each at its first turn."""
    random.gauss(), np.random.standard_normal()  # each leaves a spare
    work()
    places = {}
    instructions(work, places.setdefault)
    before, interrupted = world(model), 0
    for target in itertools.islice((p for p in places if where(p[0])), 0, None, every):

        def interrupt(place, target=target):
            if place == target:
                raise KeyboardInterrupt

        try:
            instructions(work, interrupt)
        except KeyboardInterrupt:  # a notebook keeps the traceback, so look while it lives
            interrupted += 1
            assert world(model) == before, target
    gc.collect()
    assert world(model) == before and interrupted > 20


def prepared(model, **options):
    model.notes = []
    init, step = ps.make_step(model.eval(), meddling, optim.adam(), **options)
    return model, step, init(), batch(dtype=next(model.parameters()).dtype)


def borrows(code):
    files = ("lock.py", "generators.py", "randomness.py", "own_train.py", *CONTEXTS)
    return code.co_filename.endswith(files) or code.co_name in (
        *("__enter__", "__exit__", "restore", "_put", "was_refrozen", "tracing"),
    )


def test_an_interrupted_step_leaves_everything_as_it_was():
    precision = ps.Precision(torch.bfloat16)
    model, step, state, one = prepared(noisy_mlp(), precision=precision, augment=lambda b: b)
    expected = step(state, one)
    sweep(model, lambda: step(state, one), 7, borrows)
    sweep(model, lambda: step(state, one), 199)
    assert_trees_equal(step(state, one), expected)


def test_an_interrupted_compiled_call_gives_back_the_generator():
    model, _, state, one = prepared(noisy_mlp())

    def loss_fn(model, one):
        return cross_entropy(model, one) * torch.poisson(torch.ones(()))

    fast = traced(ps.make_step(model, loss_fn, optim.adam())[1])
    sweep(model, lambda: fast(state, one), 7, lambda c: borrows(c) or c.co_name == "_run_graph")


def test_an_interrupted_evaluation_leaves_a_merged_model_as_it_was():
    model, step, state, one = prepared(adapted())
    sweep(model, lambda: step.evaluate(state, one), 11, borrows)


@pytest.mark.slow
def test_every_instruction_that_borrows_can_be_interrupted():
    model, step, state, one = prepared(noisy_mlp())
    sweep(model, lambda: step(state, one), 1, borrows)


@pytest.mark.slow
def test_an_interrupted_trace_leaves_everything_as_it_was():
    model, step, state, one = prepared(nn.Sequential(nn.Linear(4, 3), nn.Dropout()))
    expected = traced(step)(state, one)

    def is_ours(code):  # torch's tracer cannot always recover from a cut in its own contexts
        return code.co_filename.startswith(PACKAGE) and borrows(code)

    sweep(model, lambda: traced(step)(state, one), 29, is_ours)
    assert_trees_equal(traced(step)(state, one), expected)


FORKING = """
import os, signal, threading, warnings, torch, purestep as ps
warnings.simplefilter("ignore", DeprecationWarning)
torch.set_num_threads(2)
model, x = torch.nn.Linear(256, 256), torch.ones(256, 256)
inside, go_on, own = threading.Event(), threading.Event(), model.weight

def loss_fn(model, x):
    if threading.current_thread() is not threading.main_thread():
        inside.set(), go_on.wait()
    return model(x).square().mean()

init, step = ps.make_step(model, loss_fn, ps.optim.sgd(0.1))
state = init()
expected = step(state, x)[0]  # starts torch's workers
thread = threading.Thread(target=step, args=(state, x))
thread.start(), inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    same = torch.equal(step(state, x)[0].params["weight"], expected.params["weight"])
    os._exit(0 if same and model.weight is own and torch.get_num_threads() == 2 else 1)
status = os.waitpid(child, 0)[1]
go_on.set(), thread.join()
assert status == 0, status
ps.testing.assert_trees_equal(step(state, x)[0], expected)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_can_step_while_its_parent_is_in_a_step():
    python("-c", FORKING)
