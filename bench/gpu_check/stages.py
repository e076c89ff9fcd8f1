"""What `make gpu-check` runs. Each limit is about twice the time expected on a 16-core host."""

import dataclasses
import os
import pathlib
import sys
import zlib

from bench.digest import ROOT
from bench.gpu_check import plans, sanitizers
from bench.gpu_check.runner import Job, Step

BUILD = "build"
KERNEL_TESTS = (
    "tests/loss",
    "tests/rows",
    "tests/stored",
    *(f"tests/operations/{name}_test.py" for name in ("handlers", "huge", "transformations")),
)

# The benchmarks in parts that each fit one call, with their limits. The last has all the others.
_BENCH_PARTS = {
    "loss": ("^loss", 260),
    "linear": ("^linear", 500),
    "post-training": ("^(log-probs|KL|JSD|soft targets|top )", 180),
    "rows": ("^(?!loss|linear|log-probs|KL|JSD|soft targets|top )", 360),
}
# Workloads whose wall time is mostly the host's.
_SHORT_WORKLOADS = r", (8|128) x |x 10$|^lookup.*, 16384 |^(ragged )?bags,"
_REHEARSED_WORKLOAD = "^loss, 8 x"
_REHEARSAL_SLOWDOWN = 10


@dataclasses.dataclass(frozen=True)
class Stages:
    """The jobs, which keep the build and their results in `work`."""

    work: pathlib.Path
    rehearsal: bool = False
    workloads: str = ""

    @property
    def site(self) -> pathlib.Path:
        return self.work / "site"

    def results_of(self, job: str) -> pathlib.Path:
        return self.work / f"{job}.json"

    def environment(self) -> dict[str, str]:
        folders = self.site, ROOT, ROOT / "build" / "gpu-peers"
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "PYTHONSAFEPATH": "1",
            "PYTHONUNBUFFERED": "1",
            "JAX_PLATFORMS": "cpu" if self.rehearsal else "cuda,cpu",
            "CUDAARCHS": "90-real" if self.rehearsal else "native",
            "JAXLP_TEST_HUGE": "" if self.rehearsal else "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host has many, which warn.
            "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count()),
        }

    def by_name(self) -> dict[str, list[Step]]:
        """In order. The experiment is last, because it may leave the card in a bad state."""
        stages: dict[str, list[Step]] = {
            BUILD: [[self._build()]],
            "tests": [[self._tests()]],
            "sanitizers": [sanitizers.on_every_kernel(self.rehearsal)],
            "demo": [[self._demo()]],
            "bench": [[job] for job in self._benchmarks()],
            "kernel-times": [] if self.rehearsal else [[self._kernel_times()]],
            "plans": [[job] for job in self._plans()],
            "experiment": [sanitizers.experiment(self.rehearsal)],
        }
        if self.rehearsal:
            return {name: list(map(_on_a_cpu, steps)) for name, steps in stages.items()}
        return stages

    def _build(self) -> Job:
        offline = "--no-build-isolation", "--no-index", "--no-deps"
        install = sys.executable, "-m", "pip", "install", *offline, "--upgrade"
        return Job(BUILD, [*install, "--target", self.site, "."], 400)

    def _tests(self) -> Job:
        workers = max((os.cpu_count() or 1) * 3 // 4, 2)
        return Job("tests", [*sanitizers.pytest(workers), *KERNEL_TESTS], 300)

    def _demo(self) -> Job:
        steps = ["--steps=2"] if self.rehearsal else []
        return Job("demo", [sys.executable, "-m", "examples.demo", *steps], 90)

    def _benchmarks(self) -> list[Job]:
        if self.workloads or self.rehearsal:
            pattern = self.workloads or _REHEARSED_WORKLOAD
            return [self._bench(f"bench-{zlib.crc32(pattern.encode()):08x}", pattern, 400)]
        return [self._bench(f"bench-{name}", *part) for name, part in _BENCH_PARTS.items()]

    def _kernel_times(self) -> Job:
        return self._bench("kernel-times", _SHORT_WORKLOADS, 160, "--kernels")

    def _plans(self) -> list[Job]:
        """A process reads its plan once, so each plan needs its own."""
        chosen = plans.WORKLOADS
        if self.rehearsal:
            chosen = dict.fromkeys(list(chosen)[:2], _REHEARSED_WORKLOAD)
        jobs = []
        for plan, pattern in chosen.items():
            limit_seconds = 80 if plan == plans.DEFAULT else 40
            job = self._bench(plans.job_name(plan), pattern, limit_seconds, "--alone")
            environment = {
                "JAXLP_CUDA_PLAN": plan,
                # The plans share their compiled programs.
                "JAX_COMPILATION_CACHE_DIR": str(self.work / "jax-cache"),
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            jobs.append(dataclasses.replace(job, environment=environment))
        return jobs

    def _bench(self, name: str, pattern: str, limit_seconds: float, *flags: str) -> Job:
        output = f"--json={self.results_of(name)}"
        return Job(name, [sys.executable, "-m", "bench", pattern, *flags, output], limit_seconds)


def _on_a_cpu(step: Step) -> Step:
    return [
        dataclasses.replace(job, limit_seconds=_REHEARSAL_SLOWDOWN * job.limit_seconds)
        for job in step
    ]
