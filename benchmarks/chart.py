"""The README's chart: seconds a step to fine-tune SmolLM2-135M."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

TITLES = {"padding": "Batches with 60% padding", "sft": "SFT on chats", "dpo": "DPO"}
"""By the name of the benchmark that a panel shows."""


def draw(results: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """``results`` has each benchmark's seconds by contender, with purestep's last."""
    figure = Figure((8, 0.6 + 1.35 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), 1, squeeze=False)[:, 0]
    for panel, (name, seconds) in zip(panels, results.items(), strict=True):
        *peers, _ = seconds
        labels = [label.replace("`", "") for label in peers] + ["purestep"]
        colours = ["#adb5bd"] * len(peers) + ["#d9480f"]
        bars = panel.barh(labels, list(seconds.values()), color=colours)
        panel.bar_label(bars, fmt="%.2f s", padding=3)
        panel.set_title(TITLES[name], fontsize=10, fontweight="bold", loc="left")
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Seconds a step: SmolLM2-135M with LoRA, in float32 on a CPU", size=11)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
