"""Redraws the chart and rewrites the tables of docs/performance.md from bench/results."""

import json
import pathlib
import re
from typing import Any

import matplotlib.pyplot as plt

ROOT = pathlib.Path(__file__).resolve().parent.parent
# Workloads in the chart, by the start of their names. The first match counts.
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


def _ratios(workload: dict[str, Any]) -> dict[str, float]:
    """Each peer's time over jaxlp's."""
    seconds = {name: found["seconds"] for name, found in workload["contenders"].items()}
    ours = seconds.pop("jaxlp")
    return {name: time / ours for name, time in seconds.items()}


def _fastest(workload: dict[str, Any], in_torch: bool) -> str:
    ratios = {
        name: x for name, x in _ratios(workload).items() if ("torch" in name.lower()) == in_torch
    }
    return f"{min(ratios.values()):.2f}" if ratios else ""


def _table(results: dict[str, Any]) -> str:
    copy, versions = results["copy_bytes_per_second"], results["versions"]
    lines = [
        f"{results['hardware']}; {', '.join(f'{k} {v}' for k, v in versions.items())}.",
        f"A copy moves {copy / 1e9:.0f} GB/s.\n",
        "| Workload | ms | Rate | Scratch, MB | Error | JAX / jaxlp | PyTorch / jaxlp |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, workload in results["workloads"].items():
        ours = workload["contenders"]["jaxlp"]
        rate = f"{workload['least_bytes'] / ours['seconds'] / copy:.0%}"
        if workload["flops"]:
            rate = f"{workload['flops'] / ours['seconds'] / 1e12:.3g} TFLOP/s"
        cells = (
            name,
            f"{ours['seconds'] * 1e3:.4g}",
            rate,
            f"{ours['scratch_bytes'] / 1e6:.1f}",
            f"{ours['error']:.0e}" if ours["error"] else "0",
        )
        lines.append(
            f"| {' | '.join([*cells, _fastest(workload, False), _fastest(workload, True)])} |"
        )
    return "\n".join(lines)


def _draw(axes: Any, results: dict[str, Any]) -> None:
    found = (
        next(w for name, w in results["workloads"].items() if name.startswith(start))
        for start in HEADLINES
    )
    ratios = [min(_ratios(workload).values()) for workload in found]
    colours = ["#2a7ab0" if ratio >= 1 else "#d9822b" for ratio in ratios]
    bars = axes.barh(list(HEADLINES.values()), ratios, color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(title=results["hardware"], xlabel="fastest peer's time / jaxlp's time", xmargin=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    page = ROOT / "docs" / "performance.md"
    figure, panels = plt.subplots(
        1, 2, sharex=True, sharey=True, figsize=(11, 4), layout="constrained"
    )
    text = page.read_text()
    charted = dict(zip(("h200", "cpu"), panels, strict=True))
    for path in (ROOT / "bench" / "results").glob("*.json"):
        name = path.stem
        results = json.loads(path.read_text())
        if name in charted:
            _draw(charted[name], results)
        text = re.sub(
            f"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{_table(results)}\n\2", text
        )
    panels[0].invert_yaxis()
    figure.savefig(page.with_suffix(".png"), dpi=110)
    page.write_text(text)


if __name__ == "__main__":
    main()
