"""Instruction tuning of a tiny Llama from a folder, on a CPU and on a GPU."""

import copy
import json
import re
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

import kit
import purestep as ps
from purestep.examples import _chats, instruct
from purestep.examples._shared import pretrained, with_lora

WORDS = "a pure step takes a state and a batch and gives the next state".split()  # noqa: SIM905
ON_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def lines(count=40):
    chats = (chat(WORDS[n % 13], " ".join(WORDS[: 1 + n * 5 % 11])) for n in range(count))
    return [json.dumps({"messages": one}) for one in chats]


def flags(llama, folder, content=None):
    folder.mkdir(exist_ok=True)
    (folder / "chats.jsonl").write_bytes(content or "\n".join(lines()).encode())
    return [str(folder / "chats.jsonl"), f"--model={llama}", f"--run-dir={folder}"]


def by_hand(model, batches, lr):
    """Each update has the mean over the labels of two batches."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for update, window in enumerate(zip(batches[::2], batches[1::2], strict=True)):
        logits = [model(b["input_ids"], b["attention_mask"]).logits[:, :-1] for b in window]
        labels = torch.cat([b["labels"][:, 1:].flatten() for b in window])
        optimizer.zero_grad()
        F.cross_entropy(torch.cat([x.flatten(0, 1) for x in logits]), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = lr * min(update / instruct.WARMUP, 1)
        optimizer.step()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "eager"),
        ("cpu", "inductor"),
        pytest.param("cuda", "inductor", marks=ON_A_GPU),
    ],
)
def test_it_follows_the_hand_written_loop_and_resumes_to_the_same_bits(
    llama, tmp_path, capsys, monkeypatch, device, backend
):
    if device == "cuda":
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    seen, padded = [], _chats.padded
    monkeypatch.setattr(_chats, "padded", lambda *a: (seen.append(padded(*a)), seen[-1])[1])

    def example(name, steps):
        options = f"--device={device}", f"--backend={backend}", "--lr=0.01", "--batch-size=3"
        limits = f"--steps={steps}", "--validate-every=4", "--epochs=2"
        torch.use_deterministic_algorithms(device == "cuda")
        try:
            instruct.main([*flags(llama, tmp_path / name), *options, *limits])
        finally:
            torch.use_deterministic_algorithms(False)
        return safetensors.torch.load_file(tmp_path / name / "model" / "model.safetensors")

    whole = example("whole", 12)
    printed, (held_out, *trained_on) = capsys.readouterr().out, seen
    assert len({batch["labels"].shape for batch in trained_on}) > 3
    assert "Graphs: 2 to train, 1 to validate." in printed
    assert len(kit.events(tmp_path / "whole").Tensors("sample/text_summary")) == 3

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    expected = by_hand(model, trained_on[:12], 0.01)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole" / "model")
    kit.assert_trees_close(tuned.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)
    said = [float(value) for value in re.findall(r"Held-out loss \w+: (\S+)", printed)]
    losses = [one(**held_out).loss.item() for one in (model, expected)]
    assert said == pytest.approx(losses, abs=1e-3) and losses[1] < losses[0] - 0.1

    example("broken", 5)
    with pytest.raises(SystemExit, match="began with other chats"):
        instruct.main(flags(llama, tmp_path / "broken", "\n".join(lines(41)).encode()))
    kit.assert_trees_equal(example("broken", 12), whole)


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--quantize=4"], ["--quantize=8", "--pack"]], ids=" ".join)
def test_an_adapter_follows_the_loop_resumes_and_loads_in_peft(llama, tmp_path, options):
    def example(name, steps):
        settings = "--lora=4", "--backend=eager", "--device=cpu", "--lr=0.01", f"--steps={steps}"
        arguments = [*flags(llama, tmp_path / name), *settings, "--batch-size=3", *options]
        instruct.main(arguments)
        return instruct.parsed(arguments), peft.load_peft_weights(tmp_path / name / "model")

    rows, collate = [], _chats.packed if "--pack" in options else _chats.padded
    noted = mock.Mock(side_effect=lambda *given: (rows.append(given[-1]), collate(*given))[1])
    with mock.patch.object(_chats, collate.__name__, noted):
        args, whole = example("whole", 6)
    if args.quantize == 4:  # each run takes 15 s to trace
        example("broken", 3)
        kit.assert_trees_equal(example("broken", 6)[1], whole)

    def base():
        return pretrained(llama, dtype=torch.float32, bits=args.quantize)[0]

    batches = [_chats.padded(0, some) for some in rows[1:7]]
    expected = by_hand(with_lora(base(), 4, 0), batches, 0.01)
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "whole" / "model").train()
    kit.assert_trees_close(loaded(**batches[0]).logits, expected(**batches[0]).logits, atol=1e-4)


@pytest.mark.slow
def test_with_jits_defaults_only_a_power_of_two_adds_a_graph(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama).train()
    init, step = instruct.build(model, 0.01, accumulate=1)
    fast, state, graphs = kit.traced(step), init(), []
    for length in (23, 181, 40, 16, 300):
        tokens = [torch.randint(9, (n,)) for n in (length, 5, 7, length - 1)]
        state, _ = fast(state, _chats.padded(0, [_chats.Row(ids, ids) for ids in tokens]))
        graphs.append(fast.compilations)
    assert graphs == [1, 1, 1, 2, 2]
    assert isinstance(state, ps.TrainState) and int(state.step) == 5


def test_only_the_answers_have_labels(llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    turns = [{"role": "system", "content": "be"}, *chat("hi", "ho", "and", "so on")]

    def labelled(max_length):
        row = _chats.tokenized(tokenizer, turns, max_length)
        return "".join(tokenizer.convert_ids_to_tokens(row.labels[row.labels != _chats.IGNORED]))

    assert (labelled(99), labelled(20), labelled(9)) == ("ho<end>so on<end>", "ho<end>so", "")


def test_a_file_as_people_save_it_gives_the_same_chats(tmp_path):
    chats = [chat("naïve", "one\u2028line\x85"), chat("b", "c")]
    first = json.dumps({"id": 1, "messages": chats[0]}, ensure_ascii=False)
    (file := tmp_path / "chats").write_text(
        f"\ufeff{first}\r\n\r\n {json.dumps(chats[1])}\r\n\n", "utf-8", newline=""
    )
    found = _chats.read_chats(file)
    assert list(found.values()) == chats and list(found)[1].startswith("Line 3 of")


BAD_LINES = {
    "is not JSON": b'{"messages": [',
    "is not UTF-8": b'{"messages": "caf\xe9"}',
    'has no list of "messages"': b'{"prompt": "a", "completion": "b"}',
    'has no "role" of .* in message 2': b'[{"role": "user", "content": ""}, 3]',
    'has no text as "content" in message 1': b'[{"role": "user", "content": null}]',
    "has a list of chats": f"[{lines()[0]}]".encode(),
    "has no message of the assistant": json.dumps(chat("only a question")).encode(),
    "has half a character in message 2": json.dumps(chat("a", "\ud83d")).encode(),
}


@pytest.mark.parametrize("problem", BAD_LINES)
def test_a_bad_line_is_named_by_its_number(llama, tmp_path, problem):
    content = b"\n".join([lines()[0].encode(), b"", BAD_LINES[problem]])
    with pytest.raises(SystemExit, match=f"Line 3 of .*chats.jsonl {problem}"):
        instruct.main(flags(llama, tmp_path, content))


def test_too_few_chats_are_refused(llama, tmp_path):
    with pytest.raises(SystemExit, match="There are 7 chats"):
        instruct.main(flags(llama, tmp_path, "\n".join(lines(7)).encode()))


def test_the_default_chats_repeat_no_answer():
    answers = [one[1]["content"] for one in _chats.docstring_chats().values()]
    assert len(set(answers)) == len(answers) > 1000
