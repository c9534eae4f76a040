import pytest
import torch

import purestep as ps
from kit import assert_trees_close, assert_trees_equal, batch, batches, momentum_step, run, traced
from purestep._values.state import packed_leaves


def test_donation_reuses_the_states_memory():
    init, step = momentum_step()
    fast, state = traced(step, donate=True), init()
    address = state.params["0.weight"].data_ptr()
    second, first_metrics = fast(state, batch())
    third, _ = fast(second, batch())
    assert third.params["0.weight"].data_ptr() == address
    assert_trees_close(third, run(step, init(), [batch()] * 2))
    assert_trees_close(first_metrics, step(init(), batch())[1])


@pytest.mark.parametrize("every", [None, 99, ps.hooks.Every(seconds=999)])
def test_fit_leaves_the_state_packed_between_steps(tmp_path, every):
    """To unpack it and take it apart again costs a small model as much as its step."""
    init, step = momentum_step()
    fast = traced(step, donate=True)
    were_packed = []

    def watched(state, batch):
        were_packed.append(packed_leaves(state) is not None)
        return fast(state, batch)

    loggers = [ps.loggers.TensorBoard()]
    ps.fit(watched, init(), batches(6), run_dir=tmp_path, checkpoint_every=every, loggers=loggers)
    assert were_packed[2:] == [True] * 4


def test_any_use_of_what_was_donated_raises():
    init, step = momentum_step()
    fast, state = traced(step, donate=True), init()
    weight, sibling = state.params["0.weight"], state.replace(epoch=1)
    second, _ = fast(state, batch())
    fast(second, batch())
    for use in (
        lambda: fast(state, batch()),
        lambda: fast(second, batch()),
        lambda: step(second, batch()),
        lambda: fast(sibling, batch()),
        lambda: state.params,
        lambda: weight + 1,
    ):
        with pytest.raises(RuntimeError, match="donated"):
            use()


def test_donation_never_changes_another_state_silently():
    init, step = momentum_step(accumulate=2)
    keeping, donating = traced(step), traced(step, donate=True)
    # A call that only accumulates passes the parameters on, and the next one overwrites them.
    first = init()
    sibling = first.replace(epoch=1)
    second = run(donating, first, batches(2))
    third, _ = keeping(second, batch())
    donating(third, batch())
    for state in (sibling, second):
        with pytest.raises(RuntimeError, match="donated"):
            keeping(state, batch())


def test_metrics_outlive_a_state_that_is_donated_later():
    init, step = momentum_step()
    state, metrics = step(init(), batch())
    traced(step, donate=True)(state, batch())
    assert float(metrics["lr"]) == 0.1


def test_donation_copes_with_shared_and_swapped_leaves():
    one = torch.ones(2)
    swap = traced(lambda s: ({"a": s["b"], "b": s["a"] * 2, "c": s["c"] + 1}, s["a"]), donate=True)
    new, old = swap({"a": one, "b": torch.zeros(2), "c": one})
    assert_trees_equal((new, old), ({"a": 0 * one, "b": 2 * one, "c": 2 * one}, torch.ones(2)))


def test_donation_needs_a_result_like_its_argument():
    with pytest.raises(ValueError, match="same structure"):
        traced(lambda s: s["a"].sum(), donate=True)({"a": torch.ones(2)})


def test_without_donation_old_states_and_metrics_keep_their_values():
    init, step = momentum_step()
    fast, kept, expected = traced(step), [(init(), None)], [(init(), None)]
    for one in batches(3):
        kept.append(fast(kept[-1][0], one))
        expected.append(step(expected[-1][0], one))
    assert_trees_close(kept, expected)
