"""The names under which checkpoints and pickles know classes. Each is a promise to old files."""

import json
import pickle
import pickletools
import re
import shutil

import pytest
import torch

import kit
import purestep as ps
from purestep._checkpoint import codec, migration
from purestep._values import placement, tree
from purestep.testing import assert_trees_equal

# Each class that a checkpoint can hold, by its module in the last release of format 1.
STORED = {
    "_loop.tally": ["Last", "Sum"],
    "_math.precision": ["LossScale"],
    "_step.accumulation": ["Pending"],
    "_step.gradient": ["Gradients"],
    "_values.meters": ["Mean"],
    "_values.ranks": ["Ranks", "Shard"],
    "_values.rows": ["Rows"],
    "curvature._layers": ["Layer"],
    "metrics": ["BinnedAUC", "ExactAUC", "NormalizedEntropy"],
    "optim._hyperparams": ["Hyperparams", "TransformState"],
    "optim._stateful_schedules": ["PlateauState"],
}
# Those that format 3 was the first to have.
STORED_SINCE_3 = [
    *("ClassScore", "ConfusionMatrix", "Perplexity"),
    *("Extreme", "Kept", "MergedTorchmetric", "Summed", "Torchmetric"),
    "Call",
]
STORED_SINCE_4 = ["Packed", "Total"]


def paths(*tables):
    return [(f"purestep.{m}", n) for table in tables for m, names in table.items() for n in names]


def stored_names():
    return [name for _, name in paths(STORED)] + STORED_SINCE_3 + STORED_SINCE_4


def test_purestep_stores_these_classes_under_these_names():
    own = {name for name, cls in tree.NODE_TYPES.items() if cls.__module__.startswith("purestep.")}
    assert own == {f"purestep.{name}" for name in stored_names()}


@pytest.mark.parametrize(("module", "name"), paths(STORED))
def test_a_released_name_in_a_checkpoint_gives_the_class_that_a_pickle_gets(module, name):
    cls = tree.NODE_TYPES[f"purestep.{name}"]
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is cls
    for stored in (f"{module}.{name}", f"purestep.{name}"):
        fields = codec.encode({"slots": {}} if name == "TransformState" else {}, {}, "")
        assert type(codec.decode({"node": [stored, fields]}, {})) is cls


@pytest.mark.parametrize(("module", "name"), paths(migration.OLD_NAMES))
def test_a_name_in_a_released_pickle_is_found(module, name):
    renamed = {"Cut": "ShardSpec", "NonPersistent": "Names", "_assemble": "_old_state"}
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == renamed.get(name, name)


@pytest.mark.slow
def test_a_module_that_has_gone_may_be_what_first_imports_purestep():
    content = b"cpurestep._math.precision\nLossScale\n."
    done = kit.python("-c", f"import pickle; print(pickle.loads({content}).__name__)")
    assert done.stdout.split() == ["LossScale"]


def test_a_placement_of_format_3_keeps_its_shard_specs():
    specs = {"weight": placement.ShardSpec((4, 2), None, 0)}
    new = placement.Placement(placement.Grid.of((1, 2, 1), 0), specs, [], {}, {}, frozenset())
    old = pickle.dumps(new, 0).replace(b"Vspecs\n", b"Vcuts\n")
    assert b"Vcuts" in old and pickle.loads(old) == new


@pytest.mark.parametrize(
    "options",
    [
        {"ema": ps.EMA(0.9), "accumulate": 2, "precision": ps.Precision(torch.float16)},
        {"grads": ps.curvature.kfac()},
    ],
)
def test_a_pickled_state_names_one_function_of_purestep(options):
    optimizer = ps.optim.adam(ps.optim.schedules.plateau(0.1))
    init, step = ps.make_step(kit.mlp(), kit.cross_entropy, optimizer, **options)
    state, metrics = step(init(), kit.batches(1)[0])
    state = state.replace(extras={"loss": metrics["loss"]})
    content = pickle.dumps(state, 2)
    names = {name for code, name, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    assert {name for name in names if "purestep" in name} == {"purestep.pickled new"}
    assert_trees_equal(pickle.loads(content), state)


@pytest.mark.parametrize("name", ["mine.Sum", "purestep_extras.meters.Sum", "mine.purestep.a.Sum"])
def test_a_users_class_is_not_taken_for_one_of_puresteps(name):
    with pytest.raises(ps.CheckpointError, match=f"holds a {name},"):
        codec.decode({"node": [name, {"dict": []}]}, {})


def define_meter():
    class Count(ps.metrics.Meter):
        __module__, __qualname__ = "my_project.meters", "Count"
        total: torch.Tensor

        def compute(self):
            return self.total

    return Count


def train(run_dir, steps, meter=None, state=None):
    """The meter is in the checkpoints from step 3 on, so those before can be read without it."""

    def loss_fn(model, batch, context):
        counts = meter and context.step >= 2
        return kit.cross_entropy(model, batch), {"count": meter(torch.tensor(1))} if counts else {}

    torch.manual_seed(0)
    init, step = ps.make_step(kit.mlp(), loss_fn, ps.optim.adam())
    options = {"steps": steps, "run_dir": run_dir, "checkpoint_every": 1, "loggers": []}
    return ps.fit(step, state or init(), kit.batches(5), **options)


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def forgotten(tmp_path, monkeypatch):
    """A run whose newest checkpoint holds a class that is no longer defined, and its state."""
    monkeypatch.setattr(tree, "NODE_TYPES", dict(tree.NODE_TYPES))
    state, _ = train(tmp_path / "run", 3, define_meter())
    del tree.NODE_TYPES["my_project.meters.Count"]
    return tmp_path / "run", state


def test_a_new_checkpoint_has_no_module_of_purestep_in_it(forgotten):
    manifest = forgotten[0] / "checkpoints" / "step-00000003" / "manifest.json"
    names = re.findall(r'"node": \["(.*?)"', json.dumps(json.loads(manifest.read_text())))
    assert set(names) == {
        "my_project.meters.Count",
        "purestep.Last",
        "purestep.Mean",
        "purestep.Sum",
    }


def test_an_unknown_class_stops_a_resume_and_leaves_the_run_as_it_is(forgotten):
    run_dir, _ = forgotten
    before = files(run_dir)
    with pytest.raises(ps.CheckpointError, match=r"holds a my_project\.meters\.Count,"):
        train(run_dir, 5)
    assert files(run_dir) == before


def test_an_older_checkpoint_of_that_run_would_have_resumed(forgotten):
    shutil.rmtree(forgotten[0] / "checkpoints" / "step-00000003")
    assert int(train(forgotten[0], 5)[0].step) == 5


def test_defining_the_class_again_repairs_the_run(forgotten):
    with pytest.raises(ps.CheckpointError, match="Define or import it under that name"):
        train(forgotten[0], 5)
    meter = define_meter()
    (state, history), unbroken = train(forgotten[0], 5, meter), train(forgotten[0] / "b", 5, meter)
    assert history[0]["count"] == 3
    assert_trees_equal((state, kit.untimed(history)), (unbroken[0], kit.untimed(unbroken[1])))


def test_the_state_loads_without_the_class_and_goes_on_in_a_new_folder(forgotten, tmp_path):
    run_dir, state = forgotten
    with pytest.raises(ps.CheckpointError, match=r"new run_dir, from ps\.load\(run_dir, like="):
        train(run_dir, 5)
    loaded = ps.load(run_dir, like=train(tmp_path / "fresh", 0)[0])
    assert_trees_equal(loaded, state)
    assert_trees_equal(train(tmp_path / "new", 5, state=loaded)[0], train(tmp_path / "b", 5)[0])
