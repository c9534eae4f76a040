"""The `dpo` and `grpo` examples, on a tiny Llama from a folder."""

import json
import random
import signal
import subprocess
import sys
import time

import peft
import pytest
import torch
import torch.nn.functional as F

import kit
from purestep.examples import _chats, dpo, grpo
from purestep.examples._shared import pretrained, with_lora


def pairs(folder, count=24):
    records = [
        {
            "prompt": "ab" * (1 + n % 3),
            "chosen": "yes" * (1 + n % 4),
            "rejected": "no" * (1 + n % 5),
        }
        for n in range(count)
    ]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return str(folder / "pairs.jsonl")


def dpo_by_hand(llama, batches):
    reference, policy = pretrained(llama)[0], with_lora(pretrained(llama)[0], 16, 0)

    def log_probability(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return -F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)

    def loss_fn(model, batch):
        ratios = log_probability(model, batch) - log_probability(reference, batch).detach()
        chosen, rejected = ratios.chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    def adamw(params):
        return torch.optim.AdamW(params, 1e-3, weight_decay=0)

    return kit.by_hand(policy, loss_fn, adamw, batches, clip=1.0)


@pytest.mark.slow
def test_dpo_follows_a_loop_with_a_separate_reference(llama, tmp_path, monkeypatch):
    seen, padded = [], _chats.padded
    monkeypatch.setattr(_chats, "padded", lambda *a: (seen.append(padded(*a)), seen[-1])[1])
    options = "--backend=eager", "--device=cpu", "--lr=1e-3", "--batch-size=3", "--validate-every=7"
    (entry,) = dpo.main([pairs(tmp_path), f"--model={llama}", f"--run-dir={tmp_path}", *options])
    assert entry["val/accuracy"] == 1 and entry["val/loss"] < 0.69
    expected = peft.get_peft_model_state_dict(dpo_by_hand(llama, seen[1:]))
    kit.assert_trees_close(peft.load_peft_weights(tmp_path / "adapter"), expected, atol=1e-4)


def test_dpo_names_a_bad_line(llama, tmp_path):
    (file := tmp_path / "pairs").write_text('\n{"prompt": "a", "chosen": "b"}')
    with pytest.raises(SystemExit, match='Line 2 of .* has no text as "rejected"'):
        dpo.main([str(file), f"--model={llama}"])


def grpo_flags(llama, folder):
    options = "--backend=eager", "--device=cpu", "--lr=0.01", "--new-tokens=2", "--steps=60"
    return [f"--model={llama}", f"--run-dir={folder}", *options, "--checkpoint-every=3"]


@pytest.mark.slow
def test_grpo_raises_its_reward(llama, tmp_path, monkeypatch):
    # A random model would hardly ever find the right sum. An adapter cannot sharpen its head.
    monkeypatch.setattr(grpo, "reward", lambda answer, _: sum(map(str.isupper, answer)))
    model, tokenizer = pretrained(llama)
    model.lm_head.weight.data *= 10
    monkeypatch.setattr(grpo, "pretrained", lambda *_: (model, tokenizer))
    grpo.main([*grpo_flags(llama, tmp_path), "--lr=0.001"])
    rewards = [event.value for event in kit.events(tmp_path).Scalars("train/reward")]
    assert rewards[0] < 1.3 and min(rewards[-5:]) > 1.5


@pytest.mark.slow
def test_grpo_ends_with_the_same_bits_after_kills(llama, tmp_path):
    grpo.main(grpo_flags(llama, tmp_path / "whole"))
    command = [sys.executable, "-m", "purestep.examples.grpo", *grpo_flags(llama, tmp_path / "hit")]
    delays = random.Random(0)
    for step in (3, 12):
        with subprocess.Popen(command, env=kit.environment(), stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and latest_step(tmp_path / "hit") < step:
                time.sleep(0.005)
            time.sleep(delays.random() / 20)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    grpo.main(grpo_flags(llama, tmp_path / "hit"))
    adapters = (peft.load_peft_weights(tmp_path / name / "adapter") for name in ("hit", "whole"))
    kit.assert_trees_equal(*adapters)


def latest_step(run_dir):
    folders = (run_dir / "checkpoints").glob("step-*/manifest.json")
    return max((int(path.parent.name.removeprefix("step-")) for path in folders), default=0)


@pytest.mark.parametrize(
    ("answer", "expected"), [("7", 1.0), ("8", 0.5), ("", 0.0), ("3 + 4 = 7.", 0.55), ("17", 0.25)]
)
def test_grpos_reward(answer, expected):
    assert grpo.reward(answer, 7) == pytest.approx(expected)
