"""LoRA on SmolLM2-135M: memory and checkpoints, beside the loop that one writes for PEFT."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import purestep as ps
from benchmarks import processes, timing

MODEL = "HuggingFaceTB/SmolLM2-135M"
BY_HAND = "Hand-written PEFT loop"
FIT = "`ps.fit`, with an EMA and checkpoints"
JITTED_FIT = f"{FIT}, under `ps.jit`"
STEPS, TOKENS, LR = 4, 32, 1e-3  # few and short, as most CPUs are slow in the model's bfloat16


def _base(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def _loss(model: Any, tokens: torch.Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens, use_cache=False)


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, use_cache=False).logits


class _Record(ps.hooks.Hook):
    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_step(self, run: ps.hooks.Run) -> None:
        self.losses.append(float(run.metrics["loss"]))


def _train_by_hand(model: Any, batches: list[torch.Tensor], folder: Path) -> list[float]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR)
    losses = []
    for tokens in batches:
        loss = _loss(model, tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(folder / "adapter")
    return losses


def _train_with_fit(
    model: Any, batches: list[torch.Tensor], folder: Path, compiled: bool
) -> tuple[list[float], ps.TrainState]:
    init, step = ps.make_step(model, _loss, ps.optim.adamw(LR), ema=0.9)
    record = _Record()
    state, _ = ps.fit(
        ps.jit(step, donate=True, strict=True) if compiled else step,
        init(),
        batches,
        run_dir=folder / "run",
        checkpoint_every=1,
        keep=None,
        hooks=[record],
    )
    ps.to_module(model, state, ema=True).save_pretrained(folder / "adapter")
    return record.losses, state


def _added_bytes(run_dir: Path) -> list[int]:
    """For each checkpoint after the first, the size of all the files written since the one before.

    So it counts logs too, and frozen weights wherever in the run's folder they are written again.
    """
    ends = sorted(path.stat().st_mtime_ns for path in run_dir.glob("checkpoints/*/manifest.json"))
    files = [path.stat() for path in run_dir.rglob("*") if path.is_file()]
    sizes = [sum(file.st_size for file in files if file.st_mtime_ns <= end) for end in ends[:-1]]
    sizes.append(sum(file.st_size for file in files))
    return [after - before for before, after in itertools.pairwise(sizes)]


def measure(label: str, name: str, where: str) -> dict[str, Any]:
    """Trains and exports an adapter in the folder ``where``, and gives the figures of that."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(_base(name), config).train()
    folder = Path(where)
    # One batch throughout, so that the losses fall and show whether the updates agree.
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    if label == BY_HAND:
        losses = _train_by_hand(model, [tokens] * STEPS, folder)
        return {"losses": losses, "peak": processes.peak_mebibytes("cpu")}
    losses, state = _train_with_fit(model, [tokens] * STEPS, folder, label == JITTED_FIT)
    peak = processes.peak_mebibytes("cpu")  # before the check below loads a second base

    adapter = (folder / "adapter" / "adapter_model.safetensors").stat().st_size
    expected = ps.make_apply(model, _logits, ema=True)(state, tokens)
    with torch.no_grad():
        found = _logits(peft.PeftModel.from_pretrained(_base(name), folder / "adapter"), tokens)
    return {
        "losses": losses,
        "peak": peak,
        "checkpoints": [added / adapter for added in _added_bytes(folder / "run")],
        "logits": float((found - expected).abs().max()),
    }


def main(compiled: bool = False) -> None:
    results = {}
    for label in (BY_HAND, JITTED_FIT if compiled else FIT):
        with tempfile.TemporaryDirectory() as folder:
            results[label] = processes.in_new_process(measure, label, MODEL, folder)
    by_hand, ours = results.values()
    pairs = zip(by_hand["losses"], ours["losses"], strict=True)
    timing.table(
        ["LoRA on SmolLM2-135M, with its export", "Peak MiB", "Ratio", "First loss", "Last loss"],
        (
            [label, f"{own['peak']:.0f}", f"{own['peak'] / by_hand['peak']:.2f}"]
            + [f"{own['losses'][at]:.4f}" for at in (0, -1)]
            for label, own in results.items()
        ),
    )
    timing.table(
        ["The largest", "Value"],
        [
            ["Difference between the two losses", f"{max(abs(a - b) for a, b in pairs):.2g}"],
            [
                "Checkpoint after the first, over the adapter's bytes",
                f"{max(ours['checkpoints']):.2f}",
            ],
            [
                "Difference in the logits, once plain PEFT has loaded the adapter",
                f"{ours['logits']:.2g}",
            ],
        ],
    )
