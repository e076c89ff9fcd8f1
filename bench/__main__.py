"""Runs the benchmarks on JAX's default device."""

import argparse
import gc
import os
import pathlib
import platform
import re
import sys
import traceback

import jax
import torch

import jaxlp
from bench import (
    contenders,
    cross_entropy,
    digest,
    embedding,
    embedding_bag,
    few_tokens,
    generating,
    linear_cross_entropy,
    linear_post_training,
    masks,
    own_loss,
    post_training,
    progress,
    published,
    quantized,
    records,
    sampled,
    tables,
    timing,
)
from bench.records import Record
from bench.workload import DEVICE, Suite, Workload
from jaxlp._core import backends


def _suite() -> Suite:
    return (
        cross_entropy.suite()
        | post_training.suite()
        | embedding.suite()
        | linear_cross_entropy.suite()
        | linear_post_training.suite()
        | own_loss.suite()
        | sampled.suite()
        | few_tokens.suite()
        | generating.suite()
        | masks.suite()
        | quantized.suite()
        | embedding_bag.suite()
        | tables.suite()
    )


def _hardware() -> str:
    if DEVICE == "cuda":
        return jax.devices()[0].device_kind
    name = platform.processor()
    if (cpuinfo := pathlib.Path("/proc/cpuinfo")).exists():
        fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", cpuinfo.read_text(), re.M))
        name = f"{fields.get('model name', name)} (family {fields.get('cpu family')})"
    return f"{name}, {os.cpu_count()} cores, {backends.cpu.variant}"


def _wall_times(
    workload: Workload, field: contenders.Field, copy_rate: float, rounds: int
) -> Record:
    found = {}
    times = timing.wall_seconds(field.ready, rounds)
    for name, contender in field.ready.items():
        seconds = times[name]
        found[name] = {
            "seconds": seconds,
            "scratch_bytes": contender.scratch_bytes,
            "error": contender.error,
            "compile_seconds": contender.compile_seconds,
        }
        rate = workload.least_bytes / seconds
        speed = f"{rate / 1e9:8.1f} GB/s {rate / copy_rate:5.0%} of a copy"
        if workload.flops:
            speed = f"{workload.flops / seconds / 1e9:8.0f} GFLOP/s"
        print(
            f"  {name:28}{seconds * 1e3:10.4f} ms {seconds / times['jaxlp']:6.2f}x {speed}",
            f" scratch {contender.scratch_bytes:>14,} B  error {contender.error:.1e}",
            f" compiles in {contender.compile_seconds:.2f} s" if contender.compile_seconds else "",
        )
    return found


def _kernel_times(field: contenders.Field) -> Record:
    found = {name: timing.kernel_time(contender) for name, contender in field.ready.items()}
    for name, time in found.items():
        print(f"  {name:28}{time['seconds'] * 1e3:10.4f} ms in {time['launches']:g} launches")
    return found


def _row(workload: Workload, copy_rate: float, arguments: argparse.Namespace) -> Record:
    field = contenders.prepare(workload, arguments.alone)
    if arguments.kernels:
        found = _kernel_times(field)
    else:
        found = _wall_times(workload, field, copy_rate, arguments.rounds)
    for name, reason in field.missing.items():
        print(f"  {name:28}missing: {reason}")
    return {
        "kernels": digest.of_code(DEVICE),
        "copy_bytes_per_second": copy_rate,
        "jaxlp": jaxlp.__version__,
        "rounds": arguments.rounds,
        "least_bytes": workload.least_bytes,
        "flops": workload.flops,
        "contenders": found,
        "missing": field.missing,
        "failed": field.failed,
    }


def _chosen(suite: Suite, pattern: str, headlines: bool | None) -> list[str]:
    """One of each kind comes first, in case the run is cut short."""
    ten = published.ten_headlines(suite)
    early = [*published.first_of_each_kind(suite).values(), *sampled.suite(), *generating.suite()]
    names = list(dict.fromkeys([*ten, *early, *suite]))
    if headlines is not None:
        names = [name for name in names if (name in ten) == headlines]
    return [name for name in names if re.search(pattern, name)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex over workloads' names")
    parser.add_argument(
        "--headlines",
        action=argparse.BooleanOptionalAction,
        help="time only the ten headline workloads, or only the others",
    )
    parser.add_argument("--json", type=pathlib.Path, help="where to write the results")
    parser.add_argument("--alone", action="store_true", help="leave out all contenders but jaxlp")
    parser.add_argument(
        "--kernels", action="store_true", help="measure the GPU's kernels instead of wall time"
    )
    parser.add_argument(
        "--rounds", type=int, default=timing.ROUNDS, help="each contender's turns; more is steadier"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    suite = _suite()
    names = _chosen(suite, arguments.pattern, arguments.headlines)
    if not names:
        parser.error("the pattern matches none of:\n" + "\n".join(suite))
    if arguments.kernels and DEVICE != "cuda":
        parser.error("--kernels needs a GPU")

    finished = progress.finished_earlier()
    names = [name for name in names if name not in finished]
    copy_rate = timing.copy_bytes_per_second()
    rows: Record = {}
    results = {
        "hardware": _hardware(),
        "versions": {
            "python": platform.python_version(),
            "jax": jax.__version__,
            "torch": torch.__version__,
        },
        "copy_bytes_per_second": copy_rate,
        "suite": list(suite),
        "kernel_times" if arguments.kernels else "workloads": rows,
    }
    print(f"{results['hardware']}: a copy moves {copy_rate / 1e9:.0f} GB/s")
    for name in names:
        print(name, flush=True)
        progress.note(progress.BEGUN, name)
        torch.manual_seed(0)
        try:
            rows[name] = _row(suite[name](), copy_rate, arguments)
        except Exception:  # Out of memory, say. The others still count.
            print(f"FAILED {name}\n{traceback.format_exc(limit=-4)}")
        else:
            for peer, reason in rows[name]["failed"].items():
                print(f"FAILED {name}, with {peer}: {reason}")
        if arguments.json:
            records.write(arguments.json, results)
        progress.note(progress.FINISHED, name)
        gc.collect()
        torch.cuda.empty_cache()
    return int(len(rows) < len(names) or any(row["failed"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
