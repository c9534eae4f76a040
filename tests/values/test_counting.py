"""How many examples a batch holds."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch import zeros as z
from torch.nn.utils.rnn import pack_sequence

import kit
import purestep as ps
from purestep import optim
from purestep._values import counting, tree

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Fields:
    images: list
    labels: torch.Tensor


def images(count=4):
    return [torch.randn(3, 5 + n, 9 - n, dtype=torch.float64) for n in range(count)]


def targets(*counts):
    return [{"boxes": z(n, 4), "labels": z(n).long()} for n in counts]


SEQUENCES = [z(5, 2), z(3, 2), z(3, 2), z(1, 2)]
GRAPHS = {"x": z(9, 3), "edge_index": z(2, 12).long(), "batch": z(9).long(), "y": z(4)}
FOUR = {
    "a tensor": z(4, 3),
    "a pair": (z(4, 3), z(4)),
    "a loader's columns": [z(4, 3), z(4, 3), z(4, 3)],
    "a named tuple": Pair(z(4, 3), z(4)),
    "arrays": {"x": np.zeros((4, 3)), "y": np.zeros(4)},
    "a table beside them": {"x": z(4, 3), "y": z(4), "z": z(7)},
    "settings beside them": {"x": z(4, 3), "size": (8, 8), "classes": ["a", "b"], "none": []},
    "two views": ([z(4, 3, 8, 8), z(4, 3, 6, 6)], z(4)),
    "two views alone": {"views": [z(4, 3, 8, 8), z(4, 3, 6, 6)]},
    "two tokenized texts": [{"ids": z(4, 5)}, {"ids": z(4, 7)}],
    "collated lists of words": {"words": [tuple("abcd"), tuple("efgh")], "y": z(4)},
    "images": images(),
    "a tuple of images": tuple(images()),
    "images of one height": [z(3, 5, 5 + n) for n in range(4)],
    "images in a dict": {"images": images()},
    "images and labels": (images(), z(4)),
    "labels and images": (z(4), images()),
    "images and numbers": (images(), [0, 1, 1, 0]),
    "images and masks": (images(), images()),
    "images in a dataclass": Fields(images(), z(4)),
    "a list of images of one size": ([z(3, 5, 5)] * 4, z(4)),
    "detection": (tuple(images()), tuple(targets(2, 0, 3, 3))),
    "detection, all alike": ([z(3, 5, 5)] * 4, targets(1, 1, 1, 1)),
    "stacked images and targets": {"pixels": z(4, 3, 5, 5), "labels": targets(2, 2, 2, 2)},
    "records": [{"image": image, "boxes": z(2, 4)} for image in images()],
    "pairs": [(image, 1) for image in images()],
    "texts": list("abcd"),
    "texts in a dict": {"question": list("abcd"), "answer": list("efgh")},
    "lists of tokens": {"ids": [[1, 2], [3], [4, 5, 6], [7]]},
    "sequences": SEQUENCES,
    "packed": pack_sequence(SEQUENCES),
    "packed, unsorted": (pack_sequence(SEQUENCES[::-1], enforce_sorted=False), z(4)),
    "time-major inputs": (z(7, 4, 3), z(4)),
    "joined graphs": GRAPHS | {"ptr": z(5).long()},
    "a batch of graphs": types.SimpleNamespace(num_graphs=4),
}


@pytest.mark.parametrize("name", FOUR)
def test_four_examples_count_as_four(name):
    assert tree.count_examples(FOUR[name]) == 4
    assert counting.read(FOUR[name]).examples == 4


def test_three_sequences_in_columns_are_no_images():
    assert tree.count_examples([z(3, 9, 7), z(3, 5, 7), z(3, 9, 4), z(3, 5, 4)]) == 3
    assert tree.count_examples([z(3, 9, 7), z(3, 5, 1)]) == 3
    assert tree.count_examples((z(3), [z(3, 9, 7), z(3, 5, 1)])) == 3


def test_a_batch_may_have_no_examples_or_nothing_to_count():
    assert list(map(tree.count_examples, [([], []), z(0, 3), None, (), z(())])) == [0, 0, 1, 1, 1]


def test_rows_are_taken_from_lists_of_examples():
    batch = images(), targets(2, 0, 3, 3), torch.arange(4)
    expected = [batch[0][3], batch[0][1]], [batch[1][3], batch[1][1]], torch.tensor([3, 1])
    kit.assert_trees_equal(tree.take_rows(batch, [3, 1]), expected)


def brightness(model, batch):
    some = batch["images"] if isinstance(batch, dict) else batch
    return torch.stack([model(image).square().mean() for image in some]).mean()


def test_lists_of_images_accumulate_and_evaluate_as_the_joined_list(wrap):
    model, whole = nn.Conv2d(3, 2, 2).double(), images(6)
    parts = [{"images": whole[:4]}, {"images": whole[4:]}]
    init, step = ps.make_step(model, brightness, optim.sgd(0.1), accumulate=2)
    state = kit.run(wrap(step), init(), parts)
    kit.assert_matches(
        state, kit.by_hand(model, brightness, lambda p: torch.optim.SGD(p, 0.1), [whole])
    )
    assert int(state.samples) == 6
    found = ps.evaluate(wrap(step).evaluate, init(), parts)["loss"]
    assert found == pytest.approx(brightness(model, whole).item())
