"""Runs commands under time limits, and remembers how each ended so that a later call can go on."""

import concurrent.futures
import contextlib
import dataclasses
import os
import pathlib
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence

from bench import records
from bench.digest import ROOT
from bench.records import Record

PASSED = "passed"
_SUMMARY = re.compile(r"\d+ (passed|failed)|SUMMARY|FAILED|missing:|custom call")


@dataclasses.dataclass(frozen=True)
class Job:
    """One command. An experiment's job is not `required`: it tells something however it ends."""

    name: str
    command: Sequence[str | pathlib.Path]
    limit_seconds: float
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    required: bool = True


# Jobs that run at the same time.
Step = Sequence[Job]


class Runner:
    """Keeps the logs and outcomes in `folder`, and starts nothing that could outlast `seconds`."""

    def __init__(self, folder: pathlib.Path, environment: Mapping[str, str], seconds: float):
        self._folder = folder
        self._environment = environment
        self._deadline = time.monotonic() + seconds
        self._has_run = False
        self._state = folder / "outcomes.json"
        self.outcomes: Record = records.read(self._state) if self._state.exists() else {}

    def passed(self, name: str) -> bool:
        return name in self.outcomes and self.outcomes[name]["outcome"] == PASSED

    def log(self, name: str) -> pathlib.Path:
        return self._folder / f"{name}.log"

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.outcomes.pop(name, None)
        records.write(self._state, self.outcomes)

    def run(self, step: Step) -> bool:
        """Runs the jobs that have no outcome yet. Returns False if there is no time for them."""
        jobs = [job for job in step if job.name not in self.outcomes]
        if not jobs:
            return True
        needed = max(job.limit_seconds for job in jobs)
        # A call's first step always starts, since no later call would have more time for it.
        if self._has_run and time.monotonic() + needed > self._deadline:
            return False
        self._has_run = True
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
            for job, outcome in zip(jobs, pool.map(self._outcome, jobs), strict=True):
                self.outcomes[job.name] = outcome
                records.write(self._state, self.outcomes)
        return True

    def _outcome(self, job: Job) -> Record:
        start = time.monotonic()
        try:
            outcome = self._execute(job, min(job.limit_seconds, self._deadline - start))
        except OSError as error:
            outcome = f"failed: {error}"
        seconds = round(time.monotonic() - start)
        lines = self.log(job.name).read_text(errors="replace").splitlines()
        summary = [line.strip() for line in lines if _SUMMARY.search(line)][-20:]
        shown = summary if outcome == PASSED else lines[-20:]
        print("\n  ".join([f"{job.name}: {outcome}, in {seconds} s", *shown]), flush=True)
        return {"outcome": outcome, "seconds": seconds, "summary": summary}

    def _execute(self, job: Job, seconds: float) -> str:
        with (
            self.log(job.name).open("w") as output,
            subprocess.Popen(
                job.command,
                cwd=ROOT,
                env={**self._environment, **job.environment},
                stdout=output,
                stderr=output,
                process_group=0,
            ) as process,
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
                return f"failed with status {status}" if status else PASSED
            os.killpg(process.pid, signal.SIGKILL)
            return "timed out"
