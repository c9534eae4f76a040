"""The README's chart: each contender's speed on each workload."""

import statistics
import textwrap
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import timing


def draw(speeds: Mapping[str, timing.Times], path: Path) -> None:
    """``speeds`` has, for each workload and contender, the relative speed in each round."""
    labels = list(dict.fromkeys(label for own in speeds.values() for label in own))
    figure = Figure((3.4 + 2.1 * len(speeds), 1.2 + 0.3 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(speeds), sharey=True, squeeze=False)[0]
    for panel, (title, own) in zip(panels, speeds.items(), strict=True):
        for label, rounds in own.items():
            row = labels.index(label)
            (low, median, high) = statistics.quantiles(rounds)
            colour = "#d9480f" if label.startswith("`") else "#adb5bd"  # purestep's are code
            panel.barh(row, median, xerr=[[median - low], [high - median]], color=colour)
            panel.annotate(f"{median:.2f}", (high, row), (3, -3), textcoords="offset points")
        panel.axvline(1, color="black", linewidth=0.6, zorder=0)
        panel.set_title(textwrap.fill(title, 22), fontsize=10)
        panel.margins(x=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(labels)), [label.replace("`", "") for label in labels])
    panels[0].invert_yaxis()
    figure.supxlabel(
        "Steps a second, relative to the fastest hand-written loop (median and quartiles)", size=10
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
