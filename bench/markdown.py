"""The tables of one results file."""

from collections.abc import Collection, Sequence

from bench import records
from bench.gpu_check import plans
from bench.records import Record


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    alignment = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, f"|{'|'.join(alignment)}|")
    return "\n".join(lines)


def _library(peer: str) -> str:
    if peer.startswith("Liger"):
        return "Liger"
    return "PyTorch" if "torch" in peer.lower() else "JAX"


def _fastest(row: Record, library: str) -> str:
    """The time of a library's fastest contender over jaxlp's, or why there is none."""
    ratios = records.peer_ratios(row)
    if own := [ratio for peer, ratio in ratios.items() if _library(peer) == library]:
        return f"{min(own):.2f}"
    for fate in ("failed", "missing"):
        if library in map(_library, filter(records.is_peer, row.get(fate, ()))):
            return fate
    return ""


def _libraries(rows: Record) -> list[str]:
    has_liger = any(_fastest(row, "Liger") for row in rows.values())
    return ["JAX", "PyTorch", "Liger"] if has_liger else ["JAX", "PyTorch"]


def _wall_times(results: Record, marked: Collection[str]) -> str:
    libraries = _libraries(results["workloads"])
    lines = []
    for name, row in results["workloads"].items():
        ours = row["contenders"]["jaxlp"]
        copy_rate = row.get("copy_bytes_per_second", results["copy_bytes_per_second"])
        rate = f"{row['least_bytes'] / ours['seconds'] / copy_rate:.0%}"
        if row["flops"]:
            rate = f"{row['flops'] / ours['seconds'] / 1e12:.3g} TFLOP/s"
        cells = [
            f"{name} (earlier kernels)" if name in marked else name,
            f"{ours['seconds'] * 1e3:.4g}",
            rate,
            f"{ours['scratch_bytes'] / 1e6:.1f}",
            f"{ours['error']:.0e}" if ours["error"] else "0",
        ]
        lines.append(cells + [_fastest(row, library) for library in libraries])
    ratios = [f"{library} / jaxlp" for library in libraries]
    return _table(["Workload", "ms", "Rate", "Scratch, MB", "Error", *ratios], lines)


def _absent_peers(results: Record) -> str:
    reasons: dict[str, str] = {}
    for row in results["workloads"].values():
        reasons |= row.get("missing", {}) | row.get("failed", {})
    return "\n".join(
        f"{peer} did not run in some or all of its rows (`{reason}`)."
        for peer, reason in reasons.items()
        if records.is_peer(peer)
    )


def _beside(rows: Record, wall_times: Record) -> Record:
    """The rows whose wall time is from the same kernels, so that one sentence dates both."""
    return {
        name: row
        for name, row in rows.items()
        if name in wall_times and row["kernels"] == wall_times[name].get("kernels")
    }


def _kernel_times(results: Record) -> str:
    rows = _beside(results.get("kernel_times", {}), results["workloads"])
    libraries = _libraries(rows)
    lines = []
    for name, row in rows.items():
        wall_seconds = results["workloads"][name]["contenders"]["jaxlp"]["seconds"]
        ours = row["contenders"]["jaxlp"]
        times = [f"{seconds * 1e3:.4g}" for seconds in (wall_seconds, ours["seconds"])]
        ratios = [_fastest(row, library) for library in libraries]
        lines.append([name, *times, f"{ours['launches']:g}", *ratios])
    header = ["Short workload", "Wall, ms", "Kernels, ms", "Launches"]
    header += [f"Kernels of {library} / jaxlp" for library in libraries]
    return _table(header, lines) if lines else ""


def _alternatives(results: Record) -> str:
    lines = [
        [name, contender, f"{ratio:.2f}"]
        for name, row in results["workloads"].items()
        for contender, ratio in records.ratios(row).items()
        if not records.is_peer(contender)
    ]
    seconds = {
        (plan, name): row["contenders"]["jaxlp"]["seconds"]
        for plan, rows in results.get("plans", {}).items()
        for name, row in _beside(rows, results["workloads"]).items()
    }
    lines += [
        [name, f"`JAXLP_CUDA_PLAN={plan}`", f"{time / seconds[plans.DEFAULT, name]:.2f}"]
        for (plan, name), time in seconds.items()
        if plan != plans.DEFAULT and (plans.DEFAULT, name) in seconds
    ]
    header = "Workload", "Alternative", "Its time / the default's"
    return _table(header, lines, text_columns=2) if lines else ""


def tables(results: Record, marked: Collection[str]) -> str:
    """The `marked` workloads are labelled as coming from earlier kernels."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    copy_rate = results["copy_bytes_per_second"]
    parts = (
        f"{results['hardware']}; {versions}.\nA copy moves {copy_rate / 1e9:.0f} GB/s.",
        _wall_times(results, marked),
        _absent_peers(results),
        _kernel_times(results),
        _alternatives(results),
    )
    return "\n\n".join(filter(None, parts))
