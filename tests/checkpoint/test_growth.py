"""What a long run, much data or a large state costs. Bytes are counted, and nothing is timed."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kit
import purestep as ps
from kit import assert_trees_equal
from purestep._checkpoint import checkpoint, segments, storage, tensor_file
from purestep._checkpoint.run_directory import RunDirectory
from purestep._hosts import ALONE
from purestep._loop import resuming
from purestep._values import tree
from purestep.metrics._binary import ExactAUC


@pytest.fixture
def written(monkeypatch):
    """The size of each tensor file that is written."""
    sizes, write = [], tensor_file.write

    def counting(path, tensors):
        checksum = write(path, tensors)
        sizes.append(path.stat().st_size)
        return checksum

    monkeypatch.setattr(tensor_file, "write", counting)
    monkeypatch.setattr(storage, "_sync", lambda path: None)
    return sizes


def entry(epoch):
    """As of a population of 50 that is validated now and then."""
    names = ["loss", "val/loss"] if epoch % 3 == 0 else ["loss"]
    return {f"{name}/{at}": epoch + at / 64 for name in names for at in range(50)}


def save_run(folder, epochs, keep, times=1, every=16):
    directory, entries, state = RunDirectory(folder, keep, ALONE), [], ps.TrainState({})
    for epoch in range(1, epochs + 1):
        entries.append(entry(epoch))
        for _ in range(times * (epoch % every == 0)):
            directory.save(state.replace(step=epoch), {"history": entries})
    return directory, entries


def saved_history(run_dir):
    return checkpoint.read_newest(run_dir)[1].run()["history"]


@pytest.mark.parametrize(("keep", "times"), [(1, 1), (3, 1), (2, 2)])
def test_ten_times_the_epochs_write_about_ten_times_the_bytes(tmp_path, written, keep, times):
    totals, manifests = [], []
    for epochs in (208, 2080):
        written.clear()
        _, entries = save_run(tmp_path / str(epochs), epochs, keep, times)
        totals.append(sum(written))
        newest = checkpoint.saved_steps(tmp_path / str(epochs))[-1]
        manifests.append((newest / "manifest.json").stat().st_size)
    assert totals[1] < 20 * totals[0]  # where writing it whole each time takes 93 times
    assert manifests[1] < 2 * manifests[0]
    assert sum(f.stat().st_size for f in newest.iterdir()) < 9 * sum(map(len, entries))
    assert saved_history(tmp_path / "2080") == entries


def test_a_checkpoint_stands_alone_and_shares_nothing_with_the_one_before(tmp_path, written):
    _, entries = save_run(tmp_path / "run", 368, keep=3)
    *_, before, newest = checkpoint.saved_steps(tmp_path / "run")
    assert checkpoint.read(shutil.copytree(newest, tmp_path / "copy")).run()["history"] == entries
    assert any(file.stat().st_nlink > 1 for file in newest.iterdir())
    for file in newest.glob("*.safetensors"):
        os.truncate(file, 10)
    with pytest.warns(ps.PurestepWarning, match=f"Falling back to .*{before.name}"):
        assert saved_history(tmp_path / "run") == entries[:352]


def test_a_file_system_without_links_still_gets_the_history(tmp_path, written, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    _, entries = save_run(tmp_path, 208, keep=1)
    assert saved_history(tmp_path) == entries


@pytest.mark.parametrize(
    "change",
    [
        lambda entries, run_dir: entries[-20].update(note="late", count=2**60 + 1),
        lambda entries, run_dir: entries.pop(0),
        lambda entries, run_dir: shutil.rmtree(run_dir / "checkpoints"),
        lambda entries, run_dir: [os.truncate(f, 10) for f in run_dir.rglob("*.safetensors")],
    ],
)
def test_the_next_save_follows_a_change_to_the_history_or_its_files(tmp_path, written, change):
    directory, entries = save_run(tmp_path, 208, keep=1)
    change(entries, tmp_path)
    directory.save(ps.TrainState({}, step=209), {"history": entries})
    assert saved_history(tmp_path) == entries


def test_a_population_resumes_with_its_whole_history(tmp_path, written, monkeypatch):
    monkeypatch.setattr(segments, "FEWEST_EPOCHS", 2)
    init, step = kit.momentum_step()

    def train(epochs, run_dir):
        members, options = ps.stack([init(0), init(1)]), {"run_dir": run_dir, "loggers": []}
        state, entries = ps.fit(ps.vmap(step), members, kit.batches(1), epochs=epochs, **options)
        return state, kit.untimed(entries)

    for epochs in (9, 13):
        train(epochs, tmp_path)
    assert_trees_equal(train(17, tmp_path), train(17, None))
    manifest = (checkpoint.saved_steps(tmp_path)[-1] / "manifest.json").read_text()
    assert len(json.loads(manifest)["files"]) > 1


def test_a_monitor_looks_at_each_epoch_only_twice_and_forgets_it_with_the_run(monkeypatch):
    hook, looks = ps.hooks.EarlyStopping("it"), []
    monkeypatch.setattr(hook, "_cost", lambda epoch, name: looks.append(name) or epoch[name])

    def epochs_until_it_stops(best):
        def step(state, batch):
            return state.replace(step=state.step + 1), {"it": abs(int(state.step) - best)}

        return len(ps.fit(step, ps.TrainState({}), [0], epochs=50, hooks=[hook], loggers=[])[1])

    assert [epochs_until_it_stops(30), epochs_until_it_stops(5)] == [34, 9]
    assert len(looks) <= 2 * (34 + 9)


def test_a_hooks_long_list_of_numbers_stays_out_of_the_manifest(tmp_path):
    losses = torch.rand(100_000, dtype=torch.float64).tolist()
    checkpoint.write(tmp_path, {}, {"losses": losses})
    assert (tmp_path / "manifest.json").stat().st_size < 1000
    assert checkpoint.read(tmp_path).run() == {"losses": losses}


class Joined(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.bytes += result.nbytes if op is torch.ops.aten.cat.default else 0
        return result


class Median(ps.metrics.Meter):
    """A user's own meter that keeps its examples."""

    values: torch.Tensor

    def merge(self, other):
        return Median(torch.cat([self.values, other.values]))

    def compute(self):
        return self.values.median()


def share_of_pairs_in_order(scores, labels):
    ranks = scores.argsort().argsort()[labels].double()
    return (ranks.sum() - len(ranks) * (len(ranks) - 1) / 2) / len(ranks) / (~labels).sum()


@pytest.mark.parametrize(
    ("meter", "oracle", "copies"),
    [
        (ps.metrics.roc_auc, share_of_pairs_in_order, 4),
        (lambda scores, labels: Median(scores), lambda scores, labels: scores.median(), 16),
    ],
)
def test_a_meter_that_keeps_its_examples_is_not_copied_at_every_log_point(meter, oracle, copies):
    def step(state, batch):
        return state.replace(step=state.step + 1), {"it": batch}

    scores, labels = torch.randn(160, 16, dtype=torch.float64), torch.rand(160, 16) < 0.3
    meters, logger = list(map(meter, scores, labels)), ps.loggers.Logger(every=1)
    logger.write = lambda step, values: None
    with Joined() as joined:
        _, (epoch,) = ps.fit(step, ps.TrainState({}), meters, loggers=[logger])
    assert epoch["it"] == pytest.approx(float(oracle(scores.flatten(), labels.flatten())))
    # Merging at each log point would make 80 copies.
    assert joined.bytes < copies * sum(tensor.nbytes for tensor in tree.tensors(meters))


@pytest.mark.parametrize("members", [(), (2,)])
def test_checkpoints_within_an_epoch_write_each_score_only_a_few_times(tmp_path, written, members):
    directory, meter = RunDirectory(tmp_path, 3, ALONE), None
    for step in range(1, 25):
        more = ExactAUC(*torch.randn(3, *members, 3000))
        meter = more if meter is None else meter.merge(more)
        # As of a logger: another meter under the same name, at times of the same length.
        run = {"epoch": {"auc": meter}, "window": ExactAUC(*torch.randn(3, 4096 + step % 3))}
        directory.save(ps.TrainState({}, step=step), run)
        assert_trees_equal(checkpoint.read_newest(tmp_path)[1].run(), run)
    whole, window = (sum(t.nbytes for t in tree.tensors(part)) for part in run.values())
    assert sum(written) - 24 * window < 3 * whole  # where writing it whole each time takes 12.5


def test_a_run_resumes_within_an_epoch_with_every_score(tmp_path, written, monkeypatch):
    monkeypatch.setattr(segments, "FEWEST_EXAMPLES", 12)

    def loss_fn(model, batch):
        auc = ps.metrics.roc_auc(batch[0][:, 0], batch[1] == 0)
        return kit.cross_entropy(model, batch), {"auc": auc}

    (init, step), data = kit.momentum_step(loss_fn), kit.batches(12)
    options = {"run_dir": tmp_path, "checkpoint_every": 1, "loggers": []}
    for steps in (7, 12):
        _, (epoch,) = ps.fit(step, init(), data, steps=steps, **options)
    inputs, labels = kit.joined(data)
    assert epoch["auc"] == pytest.approx(float(share_of_pairs_in_order(inputs[:, 0], labels == 0)))


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def measure_memory(folder):
    """Prints the peak with one state of 288 MB, and after each way of saving and reading it."""
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24)))
    init, _ = ps.make_step(model, lambda m, x: m(x).sum(), ps.optim.adam())
    state = init().replace(step=1)
    peaks = {"state": peak_megabytes()}
    RunDirectory(folder, 1, ALONE).save(state, {"history": []})
    peaks["save"] = peak_megabytes()
    del state
    for name in ("load", "weights"):
        ps.load(folder, init(), weights_only=name == "weights")
        peaks[name] = peak_megabytes()
    resuming.choose(RunDirectory(folder, 1, ALONE), init(), was_returned=False)
    print(json.dumps(peaks | {"resume": peak_megabytes()}))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_and_loading_need_little_memory_beside_the_state(tmp_path):
    # The threshold makes malloc give a freed tensor back, so that the peak is of live memory.
    done = kit.python(__file__, tmp_path / "run", MALLOC_MMAP_THRESHOLD_="1000000")
    shutil.rmtree(tmp_path / "run")
    peaks = json.loads(done.stdout)
    assert max(peaks.values()) - peaks["state"] < 288 / 6, peaks


if __name__ == "__main__":
    measure_memory(Path(sys.argv[1]))
