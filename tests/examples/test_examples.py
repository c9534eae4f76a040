import copy
import gzip
import re
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kit
import purestep as ps
from kit import assert_matches, assert_trees_close, assert_trees_equal, run
from purestep.examples import (
    _criteo,
    classify,
    clicks,
    digits,
    finetune,
    gan,
    meta,
    second_order,
    sweep,
)
from purestep.examples._shared import load_digits

CHEAP = ["--backend", "eager", "--device", "cpu"]


def test_digits_reaches_98_percent(tmp_path):
    assert digits.main([*CHEAP, "--run-dir", str(tmp_path)]) >= 0.98
    assert kit.events(tmp_path).Scalars("val/accuracy")[-1].value >= 0.98


def test_gan_matches_a_hand_written_loop(monkeypatch):
    monkeypatch.setattr(gan, "WARMUP", 3)
    monkeypatch.setattr(gan, "PATIENCE", 0)
    model, data = gan.make_model().double(), load_digits()[0][0].flatten(1).double().split(8)[:14]
    init, step = gan.build(model, critic_start=5)
    state = run(kit.traced(step, donate=True), init(), data)

    first = torch.optim.Adam(model.autoencoder.parameters(), gan.PEAK_LR)
    second = torch.optim.Adam(model.critic.parameters(), gan.CRITIC_LR, (0.5, 0.9))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(first, factor=0.5, patience=0, min_lr=3e-4)
    average = copy.deepcopy(model)
    for at, images in enumerate(data):
        if at <= 3:
            first.param_groups[0]["lr"] = gan.PEAK_LR * at / 3
        model.zero_grad()
        copies = model.autoencoder(images)
        loss = (
            F.mse_loss(copies, images)
            - (at >= 5) * gan.CRITIC_WEIGHT * F.logsigmoid(model.critic(copies)).mean()
        )
        loss.backward()
        first.step()
        if at >= 3:
            plateau.step(loss.item())
        if at >= 5:
            model.zero_grad()
            real, fake = model.critic(images), model.critic(model.autoencoder(images).detach())
            (-F.logsigmoid(real) - F.logsigmoid(-fake)).mean().backward()
            nn.utils.clip_grad_norm_(model.critic.parameters(), 1.0)
            second.step()
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 1 - gan.EMA_DECAY)
    assert first.param_groups[0]["lr"] < gan.PEAK_LR
    assert_matches(state, model)
    assert_matches(state.replace(params=state.ema), average)


def test_gan_runs_and_leaves_samples(tmp_path):
    history = gan.main(
        [*CHEAP, "--epochs", "2", "--critic-start", "45", "--run-dir", str(tmp_path)]
    )
    assert ["critic/loss" in epoch for epoch in history] == [False, True]
    assert len(kit.events(tmp_path).Images("digits and their copies")) == 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-3)])
def test_classify_matches_a_hand_written_loop(dtype, tolerance):
    model, data = classify.make_model(), list(ps.data.batches(load_digits()[0], 16))[:6]
    init, step = classify.build(copy.deepcopy(model), dtype, updates=3)
    state, fast = init(), kit.traced(step, donate=True)
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": classify.WEIGHT_DECAY * decays,
        }
        for decays in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, classify.PEAK_LR)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for at, (images, labels) in enumerate(data):
        state, metrics = fast(state, (images, labels), observe=True)
        # Only λ comes from the step, read off an example whose partner has another label.
        row = int((labels != labels.roll(1)).int().argmax())
        share = (metrics["last_batch"]["sample"][1][row, labels[row]] - 0.01) / 0.9
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            logits = (
                model.net(images.roll(1, 0).lerp(images, share)).float()
                / model.loss.log_temperature.exp()
            )
            losses = [
                F.cross_entropy(logits, own, label_smoothing=0.1)
                for own in (labels, labels.roll(1))
            ]
        ((share * losses[0] + (1 - share) * losses[1]) / 2).backward()
        if at % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    for name, param in model.named_parameters():
        assert (state.params[name] - param).abs().mean() < tolerance / 10, name
    assert abs(state.params["loss.log_temperature"]) > 5e-3


def test_classify_runs(tmp_path):
    history = classify.main([*CHEAP, "--epochs", "3", "--run-dir", str(tmp_path)])
    assert history[-1]["val/top3"] >= history[-1]["val/top1"] > 0.8


@pytest.fixture
def few_tables(monkeypatch):
    monkeypatch.setattr(_criteo, "CATEGORIES", 4)


def test_clicks_matches_a_hand_written_loop(few_tables):
    model, data = clicks.ClickModel(50).double(), _criteo.generate(64, 50)
    data = {name: v.double() if v.is_floating_point() else v for name, v in data.items()}
    some = list(ps.data.batches(data | {"weight": 1 + data["label"]}, 16))
    init, step = clicks.build(model, 0.01)
    state = run(kit.traced(step, donate=True), init(), some)
    optimizers = (
        torch.optim.SparseAdam(model.tables.parameters(), 0.01),
        torch.optim.Adam(model.head.parameters(), 0.01),
    )
    for one in some:
        F.binary_cross_entropy_with_logits(
            model(one["counts"], one["categories"]), one["label"], one["weight"]
        ).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_matches(state, model)


@pytest.mark.slow
def test_clicks_runs_two_trainers(tmp_path):
    options = [
        "--rows",
        "5120",
        "--buckets",
        "100",
        "--epochs",
        "20",
        "--lr",
        "0.01",
        "0.02",
        "--run-dir",
        tmp_path,
    ]
    output = kit.python("-m", "purestep.examples.clicks", *CHEAP, *options).stdout
    assert all(
        part in output for part in ("generated data", "[0] epoch 1 done", "[1] epoch 1 done")
    )
    assert "epoch 19 done" not in output  # both overfit, and stop early
    assert float(output.splitlines()[-1].split()[3]) > 0.7


LINES = [
    "\t".join(["1", "3", "", "-2", *["0"] * 10, "68fd1e64", *[""] * 25]),
    "\t".join(["0"] * 40),
]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("day_0", TEXT.encode()),
        ("trailing", TEXT.replace("\n", "\t\n").encode()),
        ("day_0.gz", gzip.compress(TEXT.encode())),
        ("windows.txt", (TEXT + "\n").replace("\n", "\r\n").encode("utf-16")),
        ("sheet.csv", ("Label" + "\tx" * 39 + "\n" + TEXT).replace("\t", ",").encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_criteo_layout_is_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    encoding = "utf-16" if name == "windows.txt" else _criteo.ENCODING
    found = _criteo.read(tmp_path / name, 1000, encoding=encoding)
    assert_trees_equal(found["label"], torch.tensor([1.0, 0.0]))
    assert found["counts"][0, :3].tolist() == pytest.approx([1.386294, 0, 0])
    assert found["categories"][0, :2].tolist() == [zlib.crc32(b"68fd1e64") % 1000, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0\t1", "Line 3 .* fewer than 40"),
        ("2" + "\t" * 39, "Line 3 .* '2' in column 1"),
        ("0\t1,5" + "\t" * 38, "'1,5' in column 2"),
    ],
)
def test_a_bad_criteo_line_is_named(tmp_path, line, message):
    (tmp_path / "log").write_text(TEXT + line)
    with pytest.raises(SystemExit, match=message):
        _criteo.read(tmp_path / "log", 10)


@pytest.mark.slow
def test_finetune_matches_a_hand_written_loop_and_exports(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    try:
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(name),
            AutoTokenizer.from_pretrained(name),
        )
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    lines = [
        "Hello there",
        "A pure step takes a state and a batch, and gives the next state.",
        "No",
        "It rains in May",
    ] * 2
    (tmp_path / "text").write_text("\n\n".join(lines))
    options = [
        "--batch-size",
        "2",
        "--no-dropout",
        "--no-shuffle",
        "--lr",
        "1e-4",
        "--run-dir",
        str(tmp_path),
    ]
    (epoch,) = finetune.main([str(tmp_path / "text"), *CHEAP, *options])

    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(
        [line + tokenizer.eos_token for line in lines[:4]], padding=True, return_tensors="pt"
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(
            **batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        ).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert epoch["loss"] == pytest.approx(sum(losses) / 2, rel=1e-4) and losses[1] < losses[0] - 0.1
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert (
        exported(**batch).logits.log_softmax(-1) - model(**batch).logits.log_softmax(-1)
    ).abs().max() < 0.01


@pytest.mark.slow
def test_finetune_lowers_the_held_out_loss_through_inductor_by_default(
    tmp_path, monkeypatch, capsys
):
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    try:
        tokenizer = AutoTokenizer.from_pretrained(finetune.MODEL)
    except OSError:
        pytest.skip(f"{finetune.MODEL} cannot be downloaded")
    first = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2)).eval()
    for part in (first, tokenizer):
        part.save_pretrained(tmp_path / "first")
    lines = [f"Line {at} says" + " more and" * (at // 2) + " no more." for at in range(23)]
    (tmp_path / "text").write_text("\n".join(lines))
    jit, asked, shapes, seen = ps.jit, [], set(), set()

    def cheaply(step, backend, **options):
        fast = jit(step, backend="eager", strict=True, **options)
        asked.append((backend, fast))

        def watched(state, batch):
            shapes.add(batch["input_ids"].shape)
            seen.update(tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True))
            return fast(state, batch)

        return watched

    monkeypatch.setattr(ps, "jit", cheaply)
    flags = ["--model", tmp_path / "first", "--run-dir", tmp_path, "--lr", 0.02, "--accumulate", 1]
    (epoch,) = finetune.main(list(map(str, [tmp_path / "text", "--device", "cpu", *flags])))

    ((backend, fast),) = asked
    # 21 lines leave one for the last batch.
    assert (backend, fast.compilations) == ("inductor", 1) and len(shapes) > 2
    held_out = [tokenizer(line + tokenizer.eos_token).input_ids for line in set(lines) - seen]
    assert len(held_out) == 2

    def loss_of(model):
        losses = [model(x := torch.tensor([ids]), labels=x).loss.item() for ids in held_out]
        return np.average(losses, weights=[len(ids) - 1 for ids in held_out])

    before, after = map(float, re.findall(r"Held-out loss \w+: (\S+)", capsys.readouterr().out))
    trained = GPT2LMHeadModel.from_pretrained(tmp_path / "model")
    assert (before, after) == pytest.approx((loss_of(first), loss_of(trained)), abs=1e-3)
    assert epoch["val/loss"] == pytest.approx(after, abs=1e-3) and after < before - 0.5


@pytest.mark.parametrize("fraction", ["1", "-0.1", "nan"])
def test_finetune_refuses_a_held_out_fraction_outside_its_range(fraction, capsys):
    with pytest.raises(SystemExit):
        finetune.main(["text", "--held-out", fraction])
    assert "--held-out must be" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:shampoo leaves the plain")
@pytest.mark.parametrize("method", second_order.METHODS)
def test_second_order_learns_with_each_method(tmp_path, method):
    history = second_order.main(
        [*CHEAP, "--method", method, "--epochs", "4", "--run-dir", str(tmp_path)]
    )
    assert history[-1]["val/accuracy"] > 0.85


def test_sweep_ranks_learning_rates_and_saves_the_best(tmp_path):
    flags = ["--lr", "1e-5", "0.01", "--seeds", "2", "--epochs", "2", "--run-dir", str(tmp_path)]
    means = sweep.main([*CHEAP, *flags])
    assert means[1e-5] < 0.3 < 0.9 < means[0.01]
    best = ps.load(tmp_path / "best", like=ps.init_state(sweep.make_model(0), ps.optim.adamw()))
    assert float(ps.optim.hyperparams(best)["lr"]) == 0.01


def test_maml_matches_a_hand_written_second_order_gradient():
    model, tasks = meta.make_model(), meta.sine_waves(3, 0, "cpu")
    params, total = dict(model.named_parameters()), 0

    def error(params, x, y):
        return F.mse_loss(torch.func.functional_call(model, params, x), y)

    for x, y, test_x, test_y in zip(*tasks[0], *tasks[1], strict=True):
        inner = torch.autograd.grad(error(params, x, y), params.values(), create_graph=True)
        adapted = {
            n: p - meta.INNER_LR * g for (n, p), g in zip(params.items(), inner, strict=True)
        }
        total = total + error(adapted, test_x, test_y) / 3
    expected = dict(zip(params, torch.autograd.grad(total, params.values()), strict=True))
    maml = meta.Maml(model)
    found = kit.traced(torch.func.grad(maml.adapted_loss))(maml.first.params, tasks)
    assert_trees_close(dict(found), expected, rtol=1e-4, atol=1e-5)


def test_meta_learns_to_adapt_and_its_slopes_agree(tmp_path):
    result = meta.main([*CHEAP, "--epochs", "3", "--run-dir", str(tmp_path)])
    assert result["after"] < 0.6 * result["before"]
    assert result["slope"] == pytest.approx(result["estimated_slope"], rel=1e-2)
