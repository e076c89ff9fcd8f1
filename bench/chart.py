"""The pictures of the README and docs/performance.md."""

import collections
import pathlib
from typing import Any

import matplotlib.pyplot as plt

from bench import records
from bench.published import SUMMARY_TOKENS, Machine

_BLUE, _ORANGE, _GREY = "#2a7ab0", "#d9822b", "#9aa0a6"
_PEER_COLOURS = plt.get_cmap("tab10")(range(1, 10))  # All but its blue, which is for jaxlp.
# For each contender, a figure at each number of tokens.
Lines = dict[str, dict[int, float]]


def _save(figure: Any, machine: Machine, path: pathlib.Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Source": machine.fingerprint()})
    plt.close(figure)


def _draw_bars(axes: Any, lengths: dict[str, float], colours: list[str], label: str) -> None:
    bars = axes.barh(list(lengths), list(lengths.values()), color=colours)
    axes.bar_label(bars, fmt=label, padding=3, bbox={"color": "white", "pad": 1})
    axes.set(xmargin=0.2, ymargin=0.02)
    axes.invert_yaxis()


def draw_summary(machine: Machine, path: pathlib.Path) -> None:
    """The speed of the main kinds of work, and the scratch of the linear loss."""
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(10, 2.9), width_ratios=(3, 2), layout="constrained"
    )
    ratios = machine.summary_ratios()
    colours = [_BLUE if ratio >= 1 else _ORANGE for ratio in ratios.values()]
    _draw_bars(left, ratios, colours, "{:.2f}x")
    left.axvline(1, color="black", linewidth=0.8, zorder=0)
    left.set(title=f"Speed on a {machine.name}", xlabel="fastest other library's time / jaxlp's")

    sizes = {name: size / 2**20 for name, size in machine.summary_scratch().items()}
    colours = [_GREY if records.is_peer(name) else _BLUE for name in sizes]
    _draw_bars(right, sizes, colours, "{:.0f}")
    right.set(title=f"Linear loss, {SUMMARY_TOKENS} tokens", xlabel="scratch memory, MiB")
    _save(figure, machine, path)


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


def draw_sweep(machine: Machine, path: pathlib.Path) -> None:
    """Time and scratch against the batch."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    times, scratch = _sweep_lines(machine)
    peers = list(filter(records.is_peer, scratch))
    _draw_lines(left, times, peers)
    left.set(title=f"Time on the {machine.name}", ylabel="microseconds a token", ylim=0)
    _draw_lines(right, scratch, peers)
    right.set(title=f"Scratch memory on the {machine.name}", ylabel="MiB", yscale="log")
    right.yaxis.set_major_formatter("{x:g}")
    right.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
    _save(figure, machine, path)
