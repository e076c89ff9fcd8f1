"""The chart of docs/performance.md: the first workload of each kind, on one GPU and one CPU."""

import pathlib
from typing import Any

import matplotlib.pyplot as plt

from bench import records
from bench.records import Record

# Labels, by the start of the workloads' names. A file is charted only if it has all of these.
HEADLINES = {
    "loss, ": "loss",
    "loss and gradient": "loss and gradient",
    "loss and tangent": "loss and tangent",
    "lookup, ": "lookup",
    "lookup gradient": "lookup's gradient",
    "linear gradients": "linear loss and gradients",
    "linear Hessian": "linear loss, Hessian product",
    "bags, ": "bags",
    "ragged bags": "ragged bags",
    "bags and gradient": "bags and gradient",
    "sparse step": "sparse step",
}
# These are shown where they have been measured.
OPTIONAL = {
    "table step": "step on many tables",
    "log-probs": "log-probabilities and entropy",
    "KL": "forward KL",
    "JSD": "JSD",
    "soft targets": "soft targets",
    "top 64, ": "top 64",
}
# For each panel, the results files in order of preference.
PANELS = ("h100", "h200"), ("zen3", "cpu")


def _ratio(results: Record, start: str) -> float | None:
    """The fastest peer's time over jaxlp's. No later workload stands in for a missing first one."""
    rows = results["workloads"]
    names = results.get("suite") or list(rows)
    first = next((name for name in names if name.startswith(start)), None)
    return min(records.peer_ratios(rows[first]).values(), default=None) if first in rows else None


def _preferred(files: dict[str, Record], names: tuple[str, ...]) -> Record:
    candidates = (files[name] for name in names if name in files)
    return next(each for each in candidates if all(_ratio(each, start) for start in HEADLINES))


def _draw_panel(axes: Any, results: Record, labels: dict[str, str]) -> None:
    ratios = [_ratio(results, start) or 0 for start in labels]
    colours = ["#2a7ab0" if ratio >= 1 else "#d9822b" for ratio in ratios]
    bars = axes.barh(list(labels.values()), ratios, color=colours)
    texts = [f"{ratio:.2f}" if ratio else "not measured" for ratio in ratios]
    axes.bar_label(bars, texts, padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(title=results["hardware"], xlabel="fastest peer's time / jaxlp's time", xmargin=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def draw(files: dict[str, Record], path: pathlib.Path) -> None:
    charted = [_preferred(files, names) for names in PANELS]
    labels = {
        start: label
        for start, label in (HEADLINES | OPTIONAL).items()
        if any(_ratio(results, start) for results in charted)
    }
    size = 11, 0.7 + 0.3 * len(labels)
    figure, panels = plt.subplots(
        1, 2, sharex=True, sharey=True, figsize=size, layout="constrained"
    )
    for axes, results in zip(panels, charted, strict=True):
        _draw_panel(axes, results, labels)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
