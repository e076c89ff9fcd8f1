"""What `make gpu-check` runs, in the order of what it settles.

On a host with 16 cores the limits add up to three calls, even if each of them has to build again.
The stages up to `headlines` leave a minute of the first call.
"""

import dataclasses
import os
import pathlib
import sys
import zlib

from bench.digest import ROOT
from bench.gpu_check import plans, sanitizers
from bench.gpu_check.job import Job, Step, pytest_command, timings_file

SECONDS_PER_CALL = 540
BUILD = "build"
KERNEL_TESTS = (
    "tests/loss",
    "tests/rows",
    "tests/stored",
    *(f"tests/operations/{name}_test.py" for name in ("handlers", "huge", "transformations")),
)

# Workloads whose wall time is mostly the host's.
_SHORT_WORKLOADS = r", (8|128) x |x 10$|^lookup.*, 16384 |^(ragged )?bags,"
# One headline, and one other workload.
_REHEARSED_WORKLOADS = "^lookup, 16384 Zipf.* 768$|^loss, 8 x"
_REHEARSAL_SLOWDOWN = 10
_PLANNED_CORES = 16


@dataclasses.dataclass(frozen=True)
class Stages:
    """The jobs, which keep the build and their own files in `work`."""

    work: pathlib.Path
    rehearsal: bool = False
    workloads: str = ""
    cores: int = os.cpu_count() or 1

    @property
    def site(self) -> pathlib.Path:
        return self.work / "site"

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
            "CMAKE_BUILD_PARALLEL_LEVEL": str(self.cores),
        }

    def by_name(self) -> dict[str, list[Step]]:
        """In order. The experiment is last, because it may leave the card in a bad state."""
        stages: dict[str, list[Step]] = {
            BUILD: [[self._build()]],
            "first-run": [[self._self_check(), self._demo()]],
            "headlines": [[self._headlines()]],
            "tests": [[self._tests()]],
            "bench": [[self._other_workloads()]],
            "kernel-times": [] if self.rehearsal else [[self._kernel_times()]],
            "sanitizers": [sanitizers.on_every_kernel(self.rehearsal)],
            "plans": [[job] for job in self._plans()],
            "experiment": [] if self.rehearsal else [sanitizers.experiment()],
        }
        if self.rehearsal:
            return {name: list(map(_on_a_cpu, steps)) for name, steps in stages.items()}
        return stages

    def _build(self) -> Job:
        offline = "--no-build-isolation", "--no-index", "--no-deps"
        with_cuda = "--config-settings=cmake.define.JAXLP_NEEDS_CUDA=ON"
        install = sys.executable, "-m", "pip", "install", *offline, with_cuda
        return Job(BUILD, [*install, "--target", self.site, "."], 120)

    def _self_check(self) -> Job:
        return Job("self-check", [sys.executable, "-m", "jaxlp"], 180)

    def _demo(self) -> Job:
        return Job("demo", [sys.executable, "-m", "examples.demo", "--steps=20"], 180)

    def _headlines(self) -> Job:
        pattern = _REHEARSED_WORKLOADS if self.rehearsal else ""
        job = self._bench("headlines", pattern, 180, "--headlines")
        return dataclasses.replace(job, must_finish=True)

    def _tests(self) -> Job:
        command = [*pytest_command(workers=max(self.cores * 3 // 4, 2)), *KERNEL_TESTS]
        return Job("tests", command, 240 * max(_PLANNED_CORES / self.cores, 1), resumes=True)

    def _other_workloads(self) -> Job:
        if self.workloads:
            name = f"bench-{zlib.crc32(self.workloads.encode()):08x}"
            return self._bench(name, self.workloads, 400)
        pattern = _REHEARSED_WORKLOADS if self.rehearsal else ""
        return self._bench("bench", pattern, 200, "--no-headlines")

    def _kernel_times(self) -> Job:
        return self._bench("kernel-times", _SHORT_WORKLOADS, 40, "--kernels")

    def _plans(self) -> list[Job]:
        """A process reads its plan once, so each plan needs its own."""
        chosen = plans.WORKLOADS
        if self.rehearsal:
            chosen = dict.fromkeys(list(chosen)[:2], _REHEARSED_WORKLOADS)
        jobs = []
        for plan, pattern in chosen.items():
            limit_seconds = 30 if plan == plans.DEFAULT else 10
            job = self._bench(plans.job_name(plan), pattern, limit_seconds, "--alone")
            environment = {
                "JAXLP_CUDA_PLAN": plan,
                # The plans share their compiled programs.
                "JAX_COMPILATION_CACHE_DIR": str(self.work / "jax-cache"),
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            jobs.append(dataclasses.replace(job, environment=environment, plan=plan))
        return jobs

    def _bench(self, name: str, pattern: str, limit_seconds: float, *flags: str) -> Job:
        output = f"--json={timings_file(self.work, name)}"
        command = [sys.executable, "-m", "bench", pattern, *flags, output]
        return Job(name, command, limit_seconds, resumes=True, must_finish=False)


def _on_a_cpu(step: Step) -> Step:
    return [
        dataclasses.replace(job, limit_seconds=_REHEARSAL_SLOWDOWN * job.limit_seconds)
        for job in step
    ]
