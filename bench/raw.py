"""Every row of one results file, as `python -m bench.report --show` prints them."""

from bench import markdown, records
from bench.gpu_check import plans
from bench.records import Record

# These have a column only in a file whose rows name them.
_OPTIONAL = "Liger", "Tokamax"


def _library(peer: str) -> str:
    if peer.startswith(_OPTIONAL):
        return peer.split()[0]
    return "PyTorch" if "torch" in peer.lower() else "JAX"


def library_ratio(row: Record, library: str) -> str:
    """The time of a library's fastest contender over jaxlp's, or why there is none."""
    ratios = records.peer_ratios(row)
    if own := [ratio for peer, ratio in ratios.items() if _library(peer) == library]:
        return f"{min(own):.2f}"
    for fate in ("failed", "missing"):
        if library in map(_library, filter(records.is_peer, row.get(fate, ()))):
            return fate
    return ""


def _libraries(rows: Record) -> list[str]:
    others = [name for name in _OPTIONAL if any(library_ratio(row, name) for row in rows.values())]
    return ["JAX", "PyTorch", *others]


def _wall_times(results: Record) -> str:
    libraries = _libraries(results["workloads"])
    lines = []
    for name, row in results["workloads"].items():
        ours = row["contenders"]["jaxlp"]
        copy_rate = row.get("copy_bytes_per_second", results["copy_bytes_per_second"])
        rate = f"{row['least_bytes'] / ours['seconds'] / copy_rate:.0%}"
        if row["flops"]:
            rate = f"{row['flops'] / ours['seconds'] / 1e12:.3g} TFLOP/s"
        cells = [
            name,
            markdown.milliseconds(ours["seconds"]),
            rate,
            markdown.mebibytes(ours["scratch_bytes"]),
            markdown.error(ours["error"]),
        ]
        lines.append(cells + [library_ratio(row, library) for library in libraries])
    ratios = [f"{library} / jaxlp" for library in libraries]
    return markdown.table(["Workload", "ms", "Rate", "Scratch, MiB", "Error", *ratios], lines)


def absent_peers(results: Record) -> str:
    reasons: dict[str, str] = {}
    for row in results["workloads"].values():
        reasons |= row.get("missing", {}) | row.get("failed", {})
    return "\n".join(
        f"{peer} did not run in some or all of its rows (`{reason}`)."
        for peer, reason in reasons.items()
        if records.is_peer(peer)
    )


def _beside(rows: Record, wall_times: Record) -> Record:
    """The rows whose wall time is from the same code, so that the two can be compared."""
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
        times = [markdown.milliseconds(seconds) for seconds in (wall_seconds, ours["seconds"])]
        ratios = [library_ratio(row, library) for library in libraries]
        lines.append([name, *times, f"{ours['launches']:g}", *ratios])
    header = ["Short workload", "Wall, ms", "Kernels, ms", "Launches"]
    header += [f"Kernels of {library} / jaxlp" for library in libraries]
    return markdown.table(header, lines) if lines else ""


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
    return markdown.table(header, lines, text_columns=2) if lines else ""


def versions(results: Record) -> str:
    return ", ".join(f"{name} {version}" for name, version in results["versions"].items())


def conditions(results: Record) -> str:
    gigabytes = results["copy_bytes_per_second"] / 1e9
    return (
        f"The hardware is `{results['hardware']}`, on which a copy moves {gigabytes:.0f} GB/s.\n"
        f"The software is {versions(results)}."
    )


def tables(results: Record) -> str:
    parts = (
        conditions(results),
        _wall_times(results),
        absent_peers(results),
        _kernel_times(results),
        _alternatives(results),
    )
    return "\n\n".join(filter(None, parts))
