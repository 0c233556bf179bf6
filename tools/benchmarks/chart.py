"""The chart of a backbone benchmark."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def draw_chart(report: dict[str, Any], path: Path) -> None:
    """One panel of times for each case, and for training one of the memory kept for backward."""
    panels = []
    for case in report["cases"]:
        rows = case["rows"].items()
        panels.append((f"{case['case']}: seconds", {name: row["seconds"] for name, row in rows}))
        if kept := {name: row["kept_bytes"] / 1e9 for name, row in rows if row["kept_bytes"]}:
            panels.append((f"{case['case']}: GB kept for backward", kept))
    heights = [len(values) + 1.5 for _, values in panels]
    figure = Figure(figsize=(7, 0.4 + 0.23 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axis, (title, values) in zip(axes, panels, strict=True):
        names = sorted(values, key=values.__getitem__, reverse=True)
        colors = ["#1f6feb" if name.startswith("ours") else "#aab2bd" for name in names]
        labels = [name.replace("ours", "swin-det") for name in names]
        bars = axis.barh(labels, [values[name] for name in names], color=colors)
        axis.bar_label(bars, fmt="%.3g", padding=3)
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.set_xticks([])
        axis.margins(x=0.1)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    machine = report["machine"]
    figure.suptitle(
        f"{machine['device']}, {machine['threads']} threads, torch {machine['torch']}. "
        "Shorter is better.",
        fontsize=10,
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
