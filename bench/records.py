"""Results files: what they hold, and how the pieces of a measurement are joined.

hardware, versions, copy_bytes_per_second   what the run was made on
suite          the names of all the workloads in order, measured or not
workloads      a row for each, with its contenders' wall times, the version of `jaxlp` and the
               digest of its code as `kernels`
kernel_times   rows whose contenders have the time and number of the GPU's kernels instead
plans          for each value of JAXLP_CUDA_PLAN, rows with jaxlp alone
stages         for each job of `make gpu-check`, its `outcome`, `seconds` and `failures`, and the
               rows or tests that it had `finished` or had `under_way` if it was cut short
card, sources, spare_seconds, sanitizer_finding   the rest of that check's state

scratch.json is another kind of file. For each target of `bench.scratch` it has `versions`, and
`cases` with each contender's bytes.
"""

import json
import pathlib
from typing import Any

from bench.digest import ROOT

Record = dict[str, Any]
RESULTS = ROOT / "bench" / "results"
SCRATCH = RESULTS / "scratch.json"
_SECTIONS = ("versions", "workloads", "kernel_times", "plans", "stages")


def read(path: pathlib.Path) -> Record:
    return json.loads(path.read_text())


def write(path: pathlib.Path, results: Record) -> None:
    """In one step, so that neither a reader nor a kill can find half a file."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def is_peer(contender: str) -> bool:
    return not contender.startswith("jaxlp")


def ratios(row: Record) -> dict[str, float]:
    """Each other contender's time over jaxlp's."""
    seconds = {name: found["seconds"] for name, found in row["contenders"].items()}
    ours = seconds.pop("jaxlp")
    return {name: time / ours for name, time in seconds.items()}


def peer_ratios(row: Record) -> dict[str, float]:
    return {name: ratio for name, ratio in ratios(row).items() if is_peer(name)}


def fastest_peer(row: Record) -> tuple[str, float]:
    """Its name, and its time over jaxlp's."""
    return min(peer_ratios(row).items(), key=lambda peer: peer[1])


def merged(old: Record, new: Record) -> Record:
    """Rows of `new` replace those of the same name. The others keep their digest and copy rate."""
    if old["hardware"] != new["hardware"]:
        raise ValueError(f"Results from {new['hardware']} cannot join those from {old['hardware']}")
    kept = old.get("workloads", {}).keys() - new.get("workloads", {}).keys()
    for library in ("jax", "torch"):
        versions = {each["versions"].get(library) for each in (old, new)} - {None}
        if kept and len(versions) > 1:
            raise ValueError(f"One table cannot hold results from {library} {sorted(versions)}")

    results = old | new
    for section in _SECTIONS:
        if section in results:
            results[section] = old.get(section, {}) | new.get(section, {})
    rows = results.get("workloads", {})
    for name in kept:
        rows[name] = {"copy_bytes_per_second": old["copy_bytes_per_second"]} | rows[name]
    order = dict.fromkeys([*results.get("suite", ()), *rows])
    return results | {"workloads": {name: rows[name] for name in order if name in rows}}
