"""Builds jaxlp for the local GPU, tests it, sanitizes it and times it, with no network.

Every stage runs even if another has failed, and all end up in one results file.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "gpu-check"
TIME_LIMIT_SECONDS = 470
KERNEL_TESTS = (
    "tests/loss",
    "tests/rows",
    "tests/stored",
    *(f"tests/operations/{name}_test.py" for name in ("handlers", "huge", "transformations")),
)
# Small cases that between them reach every kernel. None has a matrix product: under the sanitizer,
# a test with one hung.
SANITIZED_TESTS = "each_threshold or slices or masked_classes or key_decides or narrower"


class Check:
    def __init__(self, logs: pathlib.Path, rehearsal: bool) -> None:
        self.deadline = time.monotonic() + TIME_LIMIT_SECONDS
        self.logs = logs
        self.stages: dict[str, dict[str, Any]] = {}
        self.environment = os.environ | {
            "PYTHONPATH": f"{WORK / 'site'}{os.pathsep}{ROOT}",
            "PYTHONSAFEPATH": "1",
            "PYTHONUNBUFFERED": "1",
            "JAX_PLATFORMS": "cpu" if rehearsal else "cuda,cpu",
            "CUDAARCHS": "90-real" if rehearsal else "native",
            "JAXLP_TEST_HUGE": "" if rehearsal else "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host has many, which warn.
            "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count()),
        }

    def stage(self, name: str, *command: str | pathlib.Path, seconds: float) -> None:
        start, log = time.monotonic(), self.logs / f"{name}.log"
        with log.open("w") as output:
            try:
                outcome = self._run(command, output, min(seconds, self.deadline - start))
            except OSError as error:
                outcome = f"failed: {error}"
        lines = log.read_text(errors="replace").splitlines()
        summary = [
            line for line in lines if re.search(r"\d+ (passed|failed)|SUMMARY|Self-check", line)
        ]
        self.stages[name] = {
            "outcome": outcome,
            "seconds": round(time.monotonic() - start),
            "summary": summary,
        }
        print(
            f"{name}: {self.stages[name]}",
            *([] if outcome == "passed" else lines[-20:]),
            sep="\n",
            flush=True,
        )

    def _run(self, command: Any, output: Any, seconds: float) -> str:
        with subprocess.Popen(
            command, cwd=ROOT, env=self.environment, stdout=output, stderr=output, process_group=0
        ) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return (
                    f"failed with status {status}"
                    if (status := process.wait(seconds))
                    else "passed"
                )
            os.killpg(process.pid, signal.SIGKILL)
            return "timed out"


def _first_match(pattern: str, *command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    found = re.search(pattern, subprocess.run(command, capture_output=True, text=True).stdout)
    return found and found[1]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument(
        "--out", type=pathlib.Path, default=WORK, help="a folder for results and logs"
    )
    parser.add_argument("--workloads", default="", help="a regex over the benchmarks' names")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the CPU, without sanitizers"
    )
    arguments = parser.parse_args()
    shutil.rmtree(WORK, ignore_errors=True)
    for folder in (WORK, arguments.out):
        folder.mkdir(parents=True, exist_ok=True)
    check, python, timings = (
        Check(arguments.out, arguments.rehearse),
        sys.executable,
        WORK / "bench.json",
    )

    offline = "--no-build-isolation", "--no-index", "--no-deps"
    check.stage(
        "build",
        python,
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        WORK / "site",
        ".",
        seconds=150,
    )
    pytest = (
        python,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--import-mode=append",
        "-p",
        "xdist.plugin",
    )
    workers = f"--numprocesses={max((os.cpu_count() or 1) // 2, 2)}"
    check.stage("tests", *pytest, workers, *KERNEL_TESTS, seconds=150)

    def sanitize(tool: str) -> None:
        flags = "--error-exitcode=1", "--kernel-name=kns=jaxlp", "--report-api-errors=no"
        tests = *pytest, "-k", SANITIZED_TESTS, *KERNEL_TESTS
        check.stage(tool, "compute-sanitizer", f"--tool={tool}", *flags, *tests, seconds=50)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(
            pool.map(sanitize, [] if arguments.rehearse else ["memcheck", "racecheck", "synccheck"])
        )
    check.stage(
        "bench",
        python,
        "-m",
        "bench",
        arguments.workloads,
        "--json",
        timings,
        seconds=TIME_LIMIT_SECONDS,
    )

    results = json.loads(timings.read_text()) if timings.exists() else {"versions": {}}
    results.setdefault("hardware", _first_match("GPU 0: (.*) \\(", "nvidia-smi", "-L"))
    results["versions"]["nvcc"] = _first_match(r"release ([\d.]+)", "nvcc", "--version")
    results["versions"]["driver"] = _first_match(r"Driver Version: ([\d.]+)", "nvidia-smi")
    results["stages"] = check.stages
    (arguments.out / "gpu.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"Results and logs are in {arguments.out}")
    return int(any(stage["outcome"] != "passed" for stage in check.stages.values()))


if __name__ == "__main__":
    sys.exit(main())
