"""Draws narc beside its baselines."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def draw(results: dict[str, Any], file: Path) -> None:
    burst, gitea, vm = results["burst"], results["gitea"], results["vm"]
    rows = [
        ("200 GitHub jobs, all dispatched", burst["narc_s"], "one at a time", burst["baseline_s"]),
        ("A Gitea job, dispatched", gitea["p50_s"], "5 s tick, seen twice", gitea["baseline_p50_s"]),
        (
            "Dispatch to runner started",
            vm["resumed"]["runner_started_s"],
            "plain boot",
            vm["baked"]["runner_started_s"],
        ),
        ("Queued to first step", vm["resumed"]["first_step_s"], "install at boot", vm["stock"]["first_step_s"]),
    ]
    figure = Figure(figsize=(7, 4), layout="constrained")
    for axes, (title, narc, method, baseline) in zip(figure.subplots(len(rows)), rows, strict=True):
        bars = axes.barh([method, "narc"], [baseline, narc], color=["#b0b7bf", "#1a7f5a"])
        axes.bar_label(bars, fmt="%.3g s", padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, baseline * 1.12), frame_on=False)
        axes.tick_params(length=0)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "narc"}):
        figure.savefig(file, metadata={"Date": None})
