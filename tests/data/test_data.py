import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purestep as ps


def listed(data):
    return [batch.tolist() for batch in data]


@given(st.integers(1, 30), st.integers(1, 9), st.booleans())
def test_each_example_comes_once_an_epoch_with_its_label(count, size, drop_last):
    data = ps.data.batches(
        {"x": torch.arange(count), "y": -torch.arange(count).numpy()}, size, drop_last=drop_last
    )
    found = list(data)
    seen = [x for batch in found for x in batch["x"].tolist()]
    assert len(found) == len(data) and all(torch.equal(batch["x"], -batch["y"]) for batch in found)
    assert len(set(seen)) == len(seen) == count - count % size * drop_last


def test_the_order_follows_the_seed_and_the_epoch():
    data, twin, other = (ps.data.batches(torch.arange(20), 4, seed=seed) for seed in (0, 0, 1))
    first, second = listed(data), listed(data)
    twin.set_epoch(1)
    assert listed(twin) == second != first != listed(other)


def test_its_state_finds_the_place_again():
    data, twin = (ps.data.batches(torch.arange(20), 4) for _ in range(2))
    iterator = iter(data)
    next(iterator)
    twin.load_state_dict(state := data.state_dict())
    assert listed(twin) == listed(iterator) and listed(twin) == listed(data)
    with pytest.raises(ValueError, match="batch_size=4"):
        ps.data.batches(torch.arange(20), 5).load_state_dict(state)


def test_prefetch_runs_ahead_and_keeps_the_order():
    source = iter([torch.tensor(n) for n in range(6)])
    ahead = iter(ps.data.prefetch(source, "cpu", ahead=2))
    assert (int(next(ahead)), int(next(source)), listed(ahead)) == (0, 3, [1, 2, 4, 5])


def test_only_the_first_batches_stay_on_the_device():
    kept = ps.data.keep_on_device([{"x": torch.ones(1)}] * 3, "meta", first=1)
    assert [batch["x"].is_meta for batch in kept] == [True, False, False]


def test_keys_are_checked():
    good = {"input": 1, "target": 2}
    assert list(ps.data.require_keys([good])) == [good]
    with pytest.raises(KeyError, match="lacks 'target'"):
        list(ps.data.require_keys([good, {"input": 1}]))
    with pytest.raises(TypeError, match="but is a tuple"):
        list(ps.data.require_keys([(1, 2)]))
