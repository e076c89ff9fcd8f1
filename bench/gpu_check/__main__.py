"""Builds jaxlp for the local GPU, checks it, times it and sanitizes it, with no network.

A call runs the jobs that have not ended yet, as far as its time allows. The next call goes on from
the results file, even on a wiped host. Only a failed build stops the other jobs.
"""

import argparse
import math
import pathlib
import signal
import sys

from bench import records
from bench.digest import ROOT
from bench.gpu_check import host, sanitizers
from bench.gpu_check.job import TIMED_OUT, Job, Step
from bench.gpu_check.results import FILE, Results
from bench.gpu_check.runner import Runner
from bench.gpu_check.stages import BUILD, SECONDS_PER_CALL, Stages
from bench.records import Record

WORK = ROOT / "build" / "gpu-check"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", help="the stages or jobs to run; by default, all")
    parser.add_argument("--again", action="store_true", help="run them even if they have run")
    parser.add_argument("--out", type=pathlib.Path, default=WORK, help="a folder for the results")
    parser.add_argument(
        "--resume", type=pathlib.Path, metavar="FILE", help=f"an earlier call's {FILE}"
    )
    parser.add_argument("--workloads", default="", help="a regex that narrows the stage `bench`")
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU, without sanitizers")
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"the time for this call ({SECONDS_PER_CALL}); inf for no limit",
    )
    return parser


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


def _results_so_far(arguments: argparse.Namespace, sources: str) -> Record:
    card = host.card()
    fresh = {
        "hardware": card,
        "versions": host.versions(),
        "card": card,
        "sources": sources,
        "spare_seconds": 0,
        "stages": {},
    }
    left_here = (path for path in (arguments.out / FILE, WORK / FILE) if path.exists())
    if not (path := arguments.resume or next(left_here, None)):
        return fresh
    earlier = records.read(path)
    if earlier.get("sources") != sources:
        print(f"{path} is from another build, so the check starts afresh.")
        return fresh
    if earlier["card"] != card:
        raise ValueError(f"{path} is from {earlier['card']}, so it cannot go on with {card}")
    return earlier


def _run(build_job: Job, steps: list[Step], build: host.Build, runner: Runner) -> None:
    if build.exists():
        build.refresh_python()
    else:
        build.remove()  # Of other sources, or half made.
        if not runner.build(build_job):
            return
        build.mark_complete()
    for step in steps:
        if not runner.run(step):
            return


def _conclude(jobs: list[Job], results: Results, out: pathlib.Path) -> int:
    if finding := sanitizers.finding(results):
        results.content["sanitizer_finding"] = finding
        print(finding)
    results.save()
    print(f"The results and logs so far are {out / FILE} and {out / 'gpu.log'}.")
    failed = [job.name for job in jobs if results.has_failed(job)]
    waiting = [job.name for job in jobs if results.is_waiting(job)]
    late = [job.name for job in jobs if job.must_pass and results.outcome(job.name) == TIMED_OUT]
    if late:
        print(f"OUT OF TIME. Name these to give them more: {' '.join(late)}")
    if failed:
        print(f"FAILED: {', '.join(failed)}")
    if waiting:
        print(f"NOT FINISHED. Call again, without --again, to run: {', '.join(waiting)}")
    return int(bool(failed or waiting))


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    stages = Stages(WORK, arguments.rehearse, arguments.workloads)
    sources = host.digest_of_build(arguments.rehearse)
    try:
        (build_job,), *steps = _chosen_steps(stages, arguments.names)
        results = Results(_results_so_far(arguments, sources), [WORK, arguments.out])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for folder in (WORK, arguments.out):
        folder.mkdir(parents=True, exist_ok=True)

    build = host.Build(stages.site, sources)
    jobs = [job for step in steps for job in step]
    if not results.passed(BUILD) or (arguments.again and BUILD in arguments.names):
        build.remove()
    for job in jobs:
        if arguments.again:
            results.forget(job)
        elif arguments.names:
            results.allow_more_time(job)

    if BUILD in arguments.names or any(map(results.is_waiting, jobs)):
        seconds = arguments.seconds or (math.inf if arguments.rehearse else SECONDS_PER_CALL)
        with (arguments.out / "gpu.log").open("a") as log:
            runner = Runner(results, WORK, stages.environment(), log, seconds)
            _run(build_job, steps, build, runner)
    return _conclude([build_job, *jobs], results, arguments.out)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are ended too.
    sys.exit(main())
