"""Runs the benchmarks on JAX's default device."""

import argparse
import gc
import json
import os
import pathlib
import platform
import re
import sys
import traceback
from typing import Any

import jax
import torch

from bench import cross_entropy, embedding, embedding_bag, linear_cross_entropy, tables, timing
from bench.workload import DEVICE, Workload
from jaxlp._core import backends


def _hardware() -> str:
    if DEVICE == "cuda":
        return jax.devices()[0].device_kind
    name = platform.processor()
    if (cpuinfo := pathlib.Path("/proc/cpuinfo")).exists():
        fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", cpuinfo.read_text(), re.M))
        name = f"{fields.get('model name', name)} (family {fields.get('cpu family')})"
    return f"{name}, {os.cpu_count()} cores, {backends.cpu.variant}"


def _run(name: str, workload: Workload, copy_rate: float) -> dict[str, Any]:
    contenders = timing.measure(workload)
    print(name)
    for contender, found in contenders.items():
        seconds = found["seconds"]
        rate, ratio = workload.least_bytes / seconds, seconds / contenders["jaxlp"]["seconds"]
        speed = f"{rate / 1e9:8.1f} GB/s {rate / copy_rate:5.0%} of a copy"
        if workload.flops:
            speed = f"{workload.flops / seconds / 1e9:8.0f} GFLOP/s"
        compiling = found["compile_seconds"]
        print(
            f"  {contender:20}{seconds * 1e3:10.4f} ms {ratio:6.2f}x"
            f" {speed}  scratch {found['scratch_bytes']:>14,} B  error {found['error']:.1e}",
            f" compiles in {compiling:.2f} s" if compiling else "",
            flush=True,
        )
    return {"least_bytes": workload.least_bytes, "flops": workload.flops, "contenders": contenders}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex over workloads' names")
    parser.add_argument("--json", type=pathlib.Path, help="where to write the results")
    arguments = parser.parse_args()
    suite = (
        cross_entropy.suite()
        | embedding.suite()
        | linear_cross_entropy.suite()
        | embedding_bag.suite()
        | tables.suite()
    )
    names = [name for name in suite if re.search(arguments.pattern, name)]
    if not names:
        parser.error("the pattern matches none of:\n" + "\n".join(suite))

    copy_rate = timing.copy_bytes_per_second()
    results: dict[str, Any] = {
        "hardware": _hardware(),
        "versions": {
            "python": platform.python_version(),
            "jax": jax.__version__,
            "torch": torch.__version__,
        },
        "copy_bytes_per_second": copy_rate,
        "workloads": {},
    }
    print(f"{results['hardware']}: a copy moves {copy_rate / 1e9:.0f} GB/s")
    for name in names:
        torch.manual_seed(0)
        try:
            results["workloads"][name] = _run(name, suite[name](), copy_rate)
        except RuntimeError:  # Out of memory, say. The others still count.
            print(f"{name}: FAILED\n{traceback.format_exc(limit=-4)}")
        gc.collect()
        torch.cuda.empty_cache()
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    return int(len(results["workloads"]) < len(names))


if __name__ == "__main__":
    sys.exit(main())
