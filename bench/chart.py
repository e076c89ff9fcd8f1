"""The pictures of docs/performance.md."""

import collections
import pathlib
from typing import Any

import matplotlib.pyplot as plt

from bench import records
from bench.published import KINDS, Machine, Published

_BLUE, _ORANGE = "#2a7ab0", "#d9822b"
_PEER_COLOURS = plt.get_cmap("tab10")(range(1, 10))  # All but its blue, which is for jaxlp.
# For each contender, a figure at each number of tokens.
Lines = dict[str, dict[int, float]]


def _save(figure: Any, published: Published, path: pathlib.Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Source": published.fingerprint()})
    plt.close(figure)


def _draw_bars(axes: Any, machine: Machine) -> None:
    ratios = dict.fromkeys(KINDS.values(), 0.0)
    for kind, name in machine.headlines().items():
        _, ratios[kind] = records.fastest_peer(machine.rows[name])
    colours = [_BLUE if ratio >= 1 else _ORANGE for ratio in ratios.values()]
    bars = axes.barh(list(ratios), list(ratios.values()), color=colours)
    texts = [f"{ratio:.2f}" if ratio else "not measured" for ratio in ratios.values()]
    axes.bar_label(bars, texts, padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(title=machine.title(), xmargin=0.2, ymargin=0.02)


def draw_ratios(published: Published, path: pathlib.Path) -> None:
    """The headline rows, with a panel for each machine."""
    machines = published.machines.values()
    size = 11, 0.9 + 0.28 * len(KINDS)
    figure, panels = plt.subplots(
        1, len(machines), sharex=True, sharey=True, figsize=size, layout="constrained"
    )
    for axes, machine in zip(panels, machines, strict=True):
        _draw_bars(axes, machine)
    panels[0].invert_yaxis()
    figure.supxlabel("fastest peer's time / jaxlp's time (above 1, jaxlp is faster)", size="medium")
    _save(figure, published, path)


def _sweep_lines(machine: Machine) -> tuple[Lines, Lines]:
    """Microseconds for each token, and MiB."""
    times: Lines = collections.defaultdict(dict)
    for tokens, row in machine.sweep_times().items():
        for name, found in row["contenders"].items():
            times[name][tokens] = found["seconds"] / tokens * 1e6
    scratch: Lines = collections.defaultdict(dict)
    for tokens, sizes in machine.sweep_scratch().items():
        for name, size in sizes.items():
            scratch[name][tokens] = size / 2**20
    return times, scratch


def _draw_lines(axes: Any, lines: Lines, peers: list[str]) -> None:
    axes.set_prop_cycle(color=_PEER_COLOURS)
    for peer in peers:
        axes.plot(list(lines[peer]), list(lines[peer].values()), ".-", linewidth=1, label=peer)
    ours = lines["jaxlp"]
    axes.plot(list(ours), list(ours.values()), "o-", color=_BLUE, linewidth=2.5, label="jaxlp")
    axes.set(xscale="log", xlabel="tokens")
    axes.set_xticks(list(ours), [f"{n // 1024}K" if n >= 1024 else str(n) for n in ours])
    axes.minorticks_off()
    axes.grid(axis="y", linewidth=0.4)


def draw_sweep(published: Published, path: pathlib.Path) -> None:
    """Time and scratch against the batch, for each machine that has several batch sizes."""
    machines = [each for each in published.machines.values() if len(each.sweep_scratch()) > 1]
    size = 11, 4 * len(machines)
    figure, rows = plt.subplots(len(machines), 2, squeeze=False, figsize=size, layout="constrained")
    for (left, right), machine in zip(rows, machines, strict=True):
        times, scratch = _sweep_lines(machine)
        peers = list(filter(records.is_peer, scratch))
        _draw_lines(left, times, peers)
        left.set(title=f"Time on the {machine.name}", ylabel="microseconds a token", ylim=0)
        _draw_lines(right, scratch, peers)
        right.set(title=f"Scratch memory on the {machine.name}", ylabel="MiB", yscale="log")
        right.yaxis.set_major_formatter("{x:g}")
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
    _save(figure, published, path)
