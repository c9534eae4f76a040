"""Which batches a run's history sums up, on one process and on two."""

import pytest

import kit
import purestep as ps

pytestmark = pytest.mark.filterwarnings("ignore:The .*loss or its gradient was not finite")


def with_auc(model, batch):
    logits = model(batch[0])
    auc = ps.metrics.roc_auc(logits[:, 0].nan_to_num(), batch[1] == 0)
    return kit.cross_entropy(model, batch), {"auc": auc}


@pytest.mark.parametrize("order", [1, -1])
def test_a_finite_batch_counts_wherever_it_is_in_a_spoiled_accumulation(wrap, order):
    model, good = kit.mlp(), kit.batch(16)
    init, step = kit.momentum_step(with_auc, model, accumulate=2)
    _, (epoch,) = ps.fit(wrap(step), init(), [kit.poisoned(kit.batch()), good][::order], loggers=[])
    loss, metrics = with_auc(model, good)
    assert (epoch["loss"], epoch["auc"]) == pytest.approx((loss.item(), float(metrics["auc"])))
    assert epoch["updated"] == 0


RANK = """
import sys, warnings
import pytest, torch, torch.nn.functional as F
import kit, purestep as ps
sys.path.append(str(kit.TESTS / "step"))
from test_label_weights import as_output, halves, mean_over_tokens, padded, tagger

warnings.simplefilter("error", ps.PurestepWarning)
parallel = ps.parallel.data_parallel(timeout=120)
rank = parallel.rank
data = [kit.batch(4 + rank, seed) for seed in range(4)]


def named(model, batch, context):
    metrics = {f"rank{rank}": rank + 1.0, "all": rank + 1.0}
    metrics |= {"some": 7.0} if context.step == rank else {}
    return kit.cross_entropy(model, batch), metrics


def later(model, batch, context):
    return kit.cross_entropy(model, batch), {"b" if rank and context.step > 1 else "a": 1.0}


for wrap in (lambda step: step, lambda step: ps.jit(step, backend="eager")):
    init, step = kit.momentum_step(named, parallel=parallel)
    with pytest.raises(ValueError, match="Only some ranks report the metric 'rank0', 'rank1'"):
        wrap(step)(init(), data[0])
expected = {"rank0": 1, "rank1": 2, "all": 14 / 9, "some": 7}
found = ps.evaluate(step.evaluate, init(), data)
assert {name: found[name] for name in expected} == pytest.approx(expected)

init, step = kit.momentum_step(named, parallel=parallel, accumulate=2)
found = ps.fit(step, init(), data, loggers=[])[1][0]
assert {name: found[name] for name in expected} == pytest.approx(expected)

init, step = kit.momentum_step(later, parallel=parallel)
with pytest.raises(ValueError, match="Only some ranks report the metric 'a'"):
    ps.fit(step, init(), data, loggers=[])

torch.manual_seed(0)
model = kit.mlp()
init, step = kit.momentum_step(model=model, parallel=parallel, accumulate=2)
with warnings.catch_warnings(action="ignore"):
    spoiled = [kit.poisoned(data[0]) if rank else data[0], data[1]]
    found = ps.fit(step, init(), spoiled, loggers=[])[1][0]
second = kit.joined([kit.batch(4, 1), kit.batch(5, 1)])
assert found["loss"] == pytest.approx(kit.cross_entropy(model, second).item())

model, own = tagger(), halves(padded())[rank]
init, step = ps.make_step(model, as_output(mean_over_tokens), ps.optim.sgd(1), parallel=parallel)
joined = kit.by_hand(model, mean_over_tokens, lambda p: torch.optim.SGD(p, 1), [padded()])
kit.assert_matches(step(init(), own)[0], joined)
init, step = ps.make_step(model, mean_over_tokens, ps.optim.sgd(1), parallel=parallel)
kit.assert_matches(kit.traced(step)(init(), own)[0], joined)

noisy = ps.make_eval(model, lambda m, b: (torch.rand(()), {f"noise{rank}": torch.rand(())}))
found = ps.evaluate(noisy, init(), [own] * 2)
assert found["noise0"] != found["noise1"]
assert found == ps.evaluate(noisy, init().replace(step=5), [own] * 2)
"""


@pytest.mark.slow
def test_two_ranks_with_other_metrics_labels_and_noise(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    kit.python(
        "-m", "torch.distributed.run", *options, tmp_path / "rank.py", GLOO_SOCKET_IFNAME="lo"
    )
