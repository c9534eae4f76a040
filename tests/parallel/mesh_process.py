"""What each rank runs in test_meshes.py: python mesh_process.py SCENARIO FOLDER"""

import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import mesh_kit
import pytest
import safetensors.torch
import torch
from mesh_kit import CASES, PLAN, loss_fn, net, texts, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kit
import purestep as ps
from purestep import optim
from purestep._jit.backends import job
from purestep._jit.rows import call as rows
from purestep._jit.rows import chunks
from purestep._values import placement, tree
from purestep.parallel import _on_mesh, _shards

MESHES = {
    2: [(1, 2, 1), (1, 1, 2)],
    3: [(1, 3, 1), (1, 1, 3), (3, 1, 1)],
    4: [(1, 4, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2)],
}
RUNS = {
    2: [("plain", sizes, None) for sizes in MESHES[2]] + [("accumulation", (1, 2, 1), "eager")],
    3: [(case, sizes, None) for case in ("plain", "sparse") for sizes in MESHES[3]]
    + [("sparse", (3, 1, 1), "eager"), ("phases", (1, 3, 1), "eager")],
    4: [(case, sizes, None) for case in ("plain", "accumulation") for sizes in MESHES[4]]
    + [(case, (1, 2, 2), None) for case in CASES if case not in ("plain", "accumulation")]
    + [("sparse", (2, 2, 1), None), ("float16", (2, 2, 1), None)]
    + [("plain", (2, 2, 1), "eager"), ("muon", (1, 2, 2), "eager")],
}
# The mesh that stops a run in the middle of an accumulation, and those that go on with it.
MOVES = {
    (2, 2, 1): [(1, 2, 2), (1, 2, 1), None],
    (1, 2, 2): [(4, 1, 1), (1, 1, 2)],
    None: [(2, 2, 1)],
}
MOVED = ("accumulation", "sparse", "adafactor", "int8")
KINDS = ("llama", "qwen3")


def as_for_a_large_model():
    """Many buckets, no single exchange for everything, and a head in chunks of live rows."""
    rows.FEWEST_MULTIPLICATIONS["cpu"], rows.CannotPack = 0, RuntimeError  # which nothing hides
    chunks.FEWEST_CLASSES, chunks.LOGITS_IN_A_CHUNK, chunks.FEWEST_ROWS["cpu"] = (
        mesh_kit.WORDS,
        1,
        4,
    )
    _shards._LEAST_BYTES = _on_mesh._LEAST_BUCKET_BYTES = _on_mesh._SMALL = 1
    placement._BUCKETS = 8


def stopped(folder, case, sizes):
    return folder / "stopped" / f"{case} {sizes}"


def resumed(folder, case, source, sizes):
    copy = folder / "resumed" / f"{case} {source} {sizes}"
    if not sizes or os.environ["RANK"] == "0":
        shutil.copytree(stopped(folder, case, source), copy)
    if sizes:
        torch.distributed.barrier()
    return train(case, sizes, run_dir=copy)


def language_run(folder, kind, sizes, backend):
    """From a folder into a model on the meta device, and back into a folder."""
    parallel = ps.parallel.mesh(*sizes)
    with torch.device("meta"):
        model = mesh_kit.language_model(kind)
    optimizer = mesh_kit.clipped(optim.sgd(0.1, 0.9))
    init, step = ps.make_step(model, mesh_kit.next_token_loss, optimizer, parallel=parallel)
    step = ps.jit(step, backend=backend, donate=True) if backend else step
    state = kit.run(step, init(weights=folder / kind), mesh_kit.language_batches(parallel))
    ps.parallel.export(folder / f"{kind} {sizes}", model, state)


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.sent += args[0].numel() if "c10d" in str(op) and "wait" not in str(op) else 0
        if "sum_of_rows" not in str(op):
            return op(*args, **(kwargs or {}))
        with self:
            return ps.parallel._collectives._sum_of_rows(*args)


def two_ranks(folder, found):
    parallel = ps.parallel.mesh()
    table = nn.Embedding(100_000, 8, sparse=True)
    init, step = ps.make_step(
        table, lambda m, x: m(x).sum(), optim.sgd(1.0), parallel=ps.parallel.data_parallel()
    )
    state = init()
    with Traffic() as traffic:
        moved = step(state, torch.arange(3 + parallel.rank) * 5)[0].params["weight"]
    found["rows"] = traffic.sent, (state.params["weight"] - moved)[:, 0].nonzero().flatten()

    torch.manual_seed(0)
    parts = kit.noisy_mlp(), kit.cross_entropy, optim.sgd()
    init, step = ps.make_step(*parts, accumulate=2, parallel=ps.parallel.data_parallel())
    before = step(init(), batch := kit.batch(dtype=torch.float32))[0]
    kit.assert_trees_close(step(before, kit.poisoned(batch))[0].buffers, before.buffers)

    def with_small_moments(shards):
        torch.manual_seed(0)
        parts = nn.Linear(30, 20), lambda m, x: m(x).square().mean()
        parallel = ps.parallel.data_parallel(shard_optimizer=shards)
        return ps.make_step(*parts, optim.adamw(moment_dtype=torch.int8), parallel=parallel)

    (init, step), (whole_init, whole_step) = map(with_small_moments, (True, False))
    data = [torch.randn(4, 30) for _ in range(3)]
    sharded, whole = kit.run(step, init(), data), kit.run(whole_step, whole_init(), data)
    ps.save(folder / "int8", sharded)
    kit.assert_trees_equal(kit.learned(ps.load(folder / "int8", whole_init())), kit.learned(whole))
    assert len(sharded.opt_state.slots["weight"]["exp_avg"].values) == 512  # two of three blocks

    def by_length(model, x):
        return model["ab"[x.shape[1] % 2]](x[:, :4]).sum()

    torch.manual_seed(0)
    branches = nn.ModuleDict({name: nn.Linear(4, 2) for name in "abc"})
    init, step = ps.make_step(branches, by_length, optim.adamw(0.1), parallel=parallel)
    batch = torch.ones(2, 4 + parallel.rank)
    found["branches"] = ps.to_module(branches, step(init(), batch)[0]).state_dict()
    with pytest.raises(RuntimeError, match="different paths through the model"):
        kit.traced(step)(init(), batch)

    init, step = ps.make_step(
        net(), lambda m, b: m(b[0]).sum() * m.heat.item(), optim.sgd(), parallel=parallel
    )
    with pytest.raises(ps.TraceError, match="each rank would then hold the full model"):
        ps.jit(step, backend="eager")(init(), texts(2))
    with pytest.raises(ValueError, match="only one rank's shards"):
        ps.save(folder / "nested", {"state": init()})
    with pytest.raises(ValueError, match="only one rank's shards"):
        ps.save(folder / "bare", init().params)
    with pytest.raises(RuntimeError, match="every rank must call"):
        ps.to_module(net(), init()) if parallel.rank else ps.load(folder / "narrow", init())
    with pytest.raises(ZeroDivisionError):
        ps.evaluate(lambda *_: {"loss": torch.tensor(1 / parallel.rank)}, init(), [texts(2)] * 2)
    with pytest.raises(ValueError, match="needs full moments"):
        optim.export_state(init(), net(), torch.optim.SGD(net().parameters()))
    with pytest.raises(ValueError, match="needs 3 processes, but this run has 2"):
        ps.parallel.mesh(shards=3)

    *_, sliced_init, sliced = mesh_kit.build("plain", (1, 1, 2))
    with pytest.raises(ValueError, match="other meshes"):
        sliced(init(), texts(2))
    with pytest.raises(ValueError, match="have different batches"):
        sliced(sliced_init(), texts(2 + parallel.rank))
    with pytest.raises(ValueError, match="have different batches"):
        ps.evaluate(sliced.evaluate, sliced_init(), [texts(2 + parallel.rank)])
    with pytest.raises(ValueError, match="have different batches"):
        ps.fit(sliced, sliced_init(), [texts(2), texts(3 + parallel.rank)], loggers=[])

    wider = nn.Linear(4, 8, bias=False)  # whose piece has the shape of the saved whole
    like = ps.make_step(wider, loss_fn, optim.sgd(), parallel=parallel)[0]()
    with pytest.raises(ps.CheckpointError, match="another model"):
        ps.load(folder / "narrow", like)
    found["lora"] = pretrained(folder)


def pretrained(folder):
    """On two ranks: LoRA under the model's own plan, and files or models that do not fit."""
    model, parallel = mesh_kit.adapted(), ps.parallel.mesh(tensor=2)
    init, step = ps.make_step(model, mesh_kit.next_token_loss, optim.sgd(0.5), parallel=parallel)
    state = kit.run(step, init(), mesh_kit.language_batches(parallel))

    layer, parallel = nn.Linear(4, 4), ps.parallel.mesh()
    init, _ = ps.make_step(layer, loss_fn, optim.sgd(), parallel=parallel)
    own = folder / f"rank {parallel.rank}.safetensors"
    safetensors.torch.save_file({n: x + parallel.rank for n, x in layer.state_dict().items()}, own)
    with pytest.raises(ValueError, match="differ in bias, weight"):
        init(weights=own)
    with pytest.raises(FileNotFoundError):
        init(weights=folder / "absent" if parallel.rank else own)
    with pytest.raises(ValueError, match=r"weight is \[4, 4\], not \[4, 5\]"):
        ps.parallel.export(folder / "another", nn.Linear(5, 4), init())
    return ps.to_module(model, state).state_dict()


def four_ranks(folder, found):
    for source in filter(None, MOVES):
        for case in MOVED:
            train(case, source, steps=4, run_dir=stopped(folder, case, source))
    for sizes in ((1, 4, 1), (1, 2, 2)):
        with torch.device("meta"):
            model = mesh_kit.Net()
        parallel = ps.parallel.mesh(*sizes, PLAN)
        state = ps.make_step(model, loss_fn, optim.adam(), ema=0.9, parallel=parallel)[0](seed=3)
        found["from meta", sizes] = ps.to_module(model, state).state_dict()

    *_, init, step = mesh_kit.build("plain", (1, 2, 2))
    before = step(init(), texts(4))[0]
    broken = before.params | {"blocks.1.up.weight": before.params["blocks.1.up.weight"].clone()}
    broken["blocks.1.up.weight"][0, 0] = kit.NAN if parallel.rank == 3 else 1.0
    after, metrics = step(before.replace(params=broken), texts(4))
    kit.assert_trees_equal((after.opt_state, after.ema), (before.opt_state, before.ema))
    found["skipped"] = bool(metrics["skipped"])

    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    model[0].requires_grad_(False)
    options = {"ema": 0.9, "accumulate": 2, "parallel": ps.parallel.mesh()}
    state = ps.make_step(model, loss_fn, optim.adam(), **options)[0]()
    memory = {
        x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tree.tensors(state)
    }
    found["bytes"] = sum(memory.values())


def survey(folder):
    """Everything that one launch can check, as starting processes is slow."""
    as_for_a_large_model()
    size = ps.parallel.mesh().size
    if size != 3:  # in regions, whose backward pass computes some activations again
        job.MOST_ELEMENTS = 0
    found = {run: train(*run) for run in RUNS[size]}
    {2: two_ranks, 3: lambda *_: None, 4: four_ranks}[size](folder, found)
    for source, targets in MOVES.items():
        for sizes in (x for x in targets if x and x[0] * x[1] * x[2] == size):
            found |= {(case, source, sizes): resumed(folder, case, source, sizes) for case in MOVED}
    for kind in KINDS:
        for sizes in MESHES[size]:
            is_traced = (kind, sizes) in (("llama", (1, 2, 1)), ("qwen3", (1, 2, 2)))
            language_run(folder, kind, sizes, "eager" if is_traced else None)
    return found


def interrupted(folder, backend):
    """A run in which rank 1 is killed once, one without a break, and that one uncompiled."""
    as_for_a_large_model()
    is_compiled = backend == "inductor"
    parallel = ps.parallel.mesh(tensor=1 if is_compiled else 2, plan=PLAN, timeout=900)
    model = net(torch.float32, ["places"], layers=1) if is_compiled else net(dropout=0.2)
    options = {} if is_compiled else {"accumulate": 2, "ema": 0.9}
    init, step = ps.make_step(model, loss_fn, optim.sgd(0.1, 0.9), parallel=parallel, **options)
    fast = ps.jit(step, donate=True) if is_compiled else step

    def strike(run):
        if parallel.rank == 1 and run.step == 8 and not (folder / "struck").exists():
            (folder / "struck").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def run(step, name, *hooks):
        data = ps.data.batches(texts(96), 16, parallel=parallel)
        options = {"run_dir": folder / name, "checkpoint_every": 5, "hooks": hooks}
        return kit.learned(ps.fit(step, init(), data, epochs=2, **options)[0])

    return run(fast, "struck-run", strike), run(fast, "whole"), run(step, "uncompiled")


if __name__ == "__main__":
    warnings.simplefilter("error", ps.PurestepWarning)
    warnings.filterwarnings("ignore", "optim.custom gives its rule all tensors whole")
    result = globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    torch.save(
        result, f"{sys.argv[2]}/{sys.argv[1]}-{os.environ['WORLD_SIZE']}-{os.environ['RANK']}.pt"
    )
