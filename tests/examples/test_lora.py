"""LoRA on a tiny Llama from a folder: the example, the benchmark's claims, and the docs' job."""

import copy
import math
import re
import string

import peft
import pytest
import tokenizers
import torch
import transformers

import kit
from benchmarks import lora as benchmark
from purestep.examples import lora

TEXT = "a pure step takes a state and a batch and gives the next state. " * 5
LENGTH = 16


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The folder of a random model, and of a tokenizer with a token for each letter."""
    folder = tmp_path_factory.mktemp("llama")
    vocabulary = {token: at for at, token in enumerate(["<end>", *string.ascii_lowercase, *" ."])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def example(llama, folder, *flags, text=None):
    (folder / "text").write_bytes(text or TEXT.encode())
    paths = ["--model", llama, "--text", str(folder / "text"), "--run-dir", str(folder)]
    cheap = ["--device", "cpu", "--length", str(LENGTH)]
    return lora.main([*paths, *cheap, *flags])


@pytest.mark.parametrize("flags", [[], pytest.param(["--backend=eager"], marks=pytest.mark.slow)])
def test_the_example_saves_the_adapter_of_its_best_validation(llama, tmp_path, capsys, flags):
    # At this rate, the run gets worse before its end.
    history = example(llama, tmp_path, "--steps=12", "--validate-every=3", "--lr=0.3", *flags)
    printed = capsys.readouterr().out
    assert [entry["step"] for entry in history] == [3, 6, 9, 12]
    values = [entry["val/perplexity"] for entry in history]
    assert min(values) < 0.99 * values[-1]

    held_out = TEXT[-2 * LENGTH :]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(llama)(held_out).input_ids)
    rows = tokens.view(2, LENGTH)
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    after = math.exp(tuned(rows, labels=rows).loss.item())
    with tuned.disable_adapter():
        before = math.exp(tuned(rows, labels=rows).loss.item())
    assert after == pytest.approx(min(values), rel=1e-4) and after < before
    said = [float(value) for value in re.findall(r"Held-out perplexity .*: (\S+)", printed)]
    assert said == pytest.approx([before, after], abs=0.01)
    samples = kit.events(tmp_path).Tensors("sample/text_summary")
    assert [sample.step for sample in samples] == [3, 6, 9, 12]
    assert len({sample.tensor_proto.string_val[0] for sample in samples}) > 1


@pytest.mark.parametrize(
    ("text", "message"), [(b"caf\xe9", "as UTF-8 text"), (b"too short", "has 9 tokens")]
)
def test_the_example_says_what_is_wrong_with_a_text(llama, tmp_path, text, message):
    with pytest.raises(SystemExit, match=message):
        example(llama, tmp_path, text=text)


def test_the_default_text_repeats_no_paragraph():
    paragraphs = lora.read_text(None).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_lora_trains_as_by_hand_with_small_checkpoints_and_loads_in_peft(llama, tmp_path):
    by_hand = benchmark.measure(benchmark.BY_HAND, llama, tmp_path / "by hand")
    ours = benchmark.measure(benchmark.FIT, llama, tmp_path / "ours")
    assert ours["losses"] == pytest.approx(by_hand["losses"], abs=1e-5)
    assert ours["losses"][-1] < ours["losses"][0] - 1e-2
    # The adapter, its two moments and its average. The base is over 30 times the adapter.
    assert len(ours["checkpoints"]) == benchmark.STEPS - 1
    assert all(4 < added < 5 for added in ours["checkpoints"])
    assert ours["logits"] < 1e-6


@pytest.mark.slow
def test_the_two_sides_of_the_docs_job_train_the_same_adapter(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    page = (kit.TESTS.parent / "docs/start/hugging-face.md").read_text(encoding="utf-8")
    setup, theirs, ours = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[:3]
    start = {}
    exec(setup, start)
    # The two shuffle differently, so every row is the same.
    start["train_set"] = start["eval_set"] = start["train_set"][:1] * 32
    adapters = []
    for name, code in {"theirs": theirs, "ours": ours}.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        exec(code, start | {"model": copy.deepcopy(start["model"])})
        adapters.append(peft.load_peft_weights("runs/adapter", device="cpu"))
    assert all(weight.abs().max() > 1e-2 for weight in adapters[1].values())
    torch.testing.assert_close(*adapters, rtol=0, atol=1e-4)
