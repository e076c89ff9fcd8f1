"""Builds jaxlp for the local GPU, tests it, sanitizes it and times it, with no network.

A call runs the jobs that have not run yet, as far as its time allows. The next call goes on from
there. Only a failed build stops the others.
"""

import argparse
import hashlib
import math
import pathlib
import re
import shutil
import subprocess
import sys

from bench import records
from bench.digest import ROOT
from bench.gpu_check import plans, sanitizers
from bench.gpu_check.runner import Job, Runner, Step
from bench.gpu_check.stages import BUILD, Stages
from bench.records import Record

WORK = ROOT / "build" / "gpu-check"
SECONDS_PER_CALL = 560


def _first_match(pattern: str, *command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    found = re.search(pattern, subprocess.run(command, capture_output=True, text=True).stdout)
    return found and found[1]


def _prepare_folder(stages: Stages) -> None:
    """Starts afresh if the C++ has changed. The build takes any other change without compiling."""
    digest = hashlib.sha256(b"rehearsal" if stages.rehearsal else b"card")
    for path in [ROOT / "CMakeLists.txt", *sorted((ROOT / "cc").rglob("*.*"))]:
        digest.update(path.read_bytes())
    stamp = stages.work / "sources"
    if not stamp.exists() or stamp.read_text() != digest.hexdigest():
        shutil.rmtree(stages.work, ignore_errors=True)
        stages.work.mkdir(parents=True)
        stamp.write_text(digest.hexdigest())
    if (installed := stages.site / "jaxlp").exists():
        compiled = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / "jaxlp", installed, ignore=compiled, dirs_exist_ok=True)


def _chosen_steps(stages: Stages, names: list[str]) -> list[Step]:
    """The build, and the stages and jobs that are named. No names means all."""
    steps: list[Step] = []
    known = []
    for stage, its_steps in stages.by_name().items():
        known.append(stage)
        whole = stage == BUILD or stage in names or not names
        for step in its_steps:
            known += [job.name for job in step]
            if jobs := [job for job in step if whole or job.name in names]:
                steps.append(jobs)
    if unknown := set(names) - set(known):
        raise ValueError(f"{sorted(unknown)} is not among {', '.join(dict.fromkeys(known))}")
    return steps


def _results(stages: Stages, runner: Runner) -> Record:
    """Those of every job so far, the later over the earlier."""
    plan_of_job = {plans.job_name(plan): plan for plan in plans.WORKLOADS}
    results: Record = {}
    for job in runner.outcomes:
        if stages.results_of(job).exists():
            piece = records.read(stages.results_of(job))
            if job in plan_of_job:
                piece["plans"] = {plan_of_job[job]: piece.pop("workloads")}
            results = records.merged(results, piece) if results else piece
    results.setdefault("hardware", _first_match(r"GPU 0: (.*) \(", "nvidia-smi", "-L"))
    versions = results.get("versions", {}) | {
        "nvcc": _first_match(r"release ([\d.]+)", "nvcc", "--version"),
        "driver": _first_match(r"Driver Version: ([\d.]+)", "nvidia-smi"),
    }
    results["versions"] = {name: version for name, version in versions.items() if version}
    results["stages"] = runner.outcomes
    experiment = sanitizers.experiment(stages.rehearsal)
    if not stages.rehearsal and all(job.name in runner.outcomes for job in experiment):
        results["sanitizer_finding"] = sanitizers.finding(runner.passed)
    return results


def _publish(stages: Stages, runner: Runner, out: pathlib.Path) -> None:
    """Two files, which are easy to fetch from another machine."""
    out.mkdir(parents=True, exist_ok=True)
    records.write(out / "gpu.json", _results(stages, runner))
    with (out / "gpu.log").open("wb") as log:
        for job in runner.outcomes:
            log.write(f"\n== {job}\n".encode() + runner.log(job).read_bytes()[: 2**19])


def _conclude(jobs: list[Job], runner: Runner, out: pathlib.Path) -> int:
    waiting = [job.name for job in jobs if job.name not in runner.outcomes]
    ended = [job for job in jobs if job.name in runner.outcomes]
    failed = [job.name for job in ended if job.required and not runner.passed(job.name)]
    if finding := records.read(out / "gpu.json").get("sanitizer_finding"):
        print(finding)
    print(f"The results and logs so far are {out / 'gpu.json'} and {out / 'gpu.log'}.")
    if failed:
        print(f"FAILED: {', '.join(failed)}")
    if waiting:
        print(f"NOT FINISHED. Call again, without --again, to run: {', '.join(waiting)}")
    return int(bool(failed or waiting))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", help="the stages or jobs to run; by default, all")
    parser.add_argument("--again", action="store_true", help="run them even if they have run")
    parser.add_argument("--out", type=pathlib.Path, default=WORK, help="a folder for the results")
    parser.add_argument("--workloads", default="", help="a regex that narrows the stage `bench`")
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU, without sanitizers")
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"the time for this call ({SECONDS_PER_CALL}); inf for no limit",
    )
    arguments = parser.parse_args()
    stages = Stages(WORK, arguments.rehearse, arguments.workloads)
    try:
        steps = _chosen_steps(stages, arguments.names)
    except ValueError as error:
        parser.error(str(error))
    jobs = [job for step in steps for job in step]

    _prepare_folder(stages)
    seconds = arguments.seconds or (math.inf if arguments.rehearse else SECONDS_PER_CALL)
    runner = Runner(WORK, stages.environment(), seconds)
    if arguments.again:
        runner.forget(job.name for job in jobs if job.name != BUILD or BUILD in arguments.names)
    if not runner.passed(BUILD):
        runner.forget([BUILD])
    for job in jobs:
        if job.name not in runner.outcomes:
            stages.results_of(job.name).unlink(missing_ok=True)
    for step in steps:
        had_time = runner.run(step)
        _publish(stages, runner, arguments.out)
        if not (had_time and runner.passed(BUILD)):
            break
    return _conclude(jobs, runner, arguments.out)


if __name__ == "__main__":
    sys.exit(main())
