"""A job, and one attempt at it: a process whose progress is copied to the job's record."""

import contextlib
import dataclasses
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TextIO

from bench import progress, records
from bench.digest import ROOT
from bench.records import Record

PASSED, TIMED_OUT, INTERRUPTED = "passed", "timed out", "interrupted"
# A job's own report, or the first line of one of compute-sanitizer's.
_FAILURE = re.compile(r"FAILED|=+ (Invalid|Uninitialized|Error|Barrier error|Program hit)")
_SUMMARY = re.compile(r"\d+ (passed|failed)|SUMMARY|missing:|custom call")
_LAST_LINES = 20
_MOST_LOGGED_LINES = 4000


@dataclasses.dataclass(frozen=True)
class Job:
    """One command.

    Attributes:
      limit_seconds: for all its attempts together. It also gets what earlier jobs left unused.
      resumes: it can leave out the rows or tests that an earlier attempt finished.
      must_pass: false for an experiment, which tells something however it ends.
      must_finish: false for timings that are of use even if time runs out before the last.
      plan: the launch plan under which to file its timings.
    """

    name: str
    command: Sequence[str | pathlib.Path]
    limit_seconds: float
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    resumes: bool = False
    must_pass: bool = True
    must_finish: bool = True
    plan: str | None = None


# Jobs that run at the same time.
Step = Sequence[Job]


def timings_file(work: pathlib.Path, job_name: str) -> pathlib.Path:
    return work / "jobs" / job_name / "timings.json"


class Attempt:
    """Until it ends, its record says that it was interrupted, which a kill would make true."""

    def __init__(
        self, job: Job, record: Record, work: pathlib.Path, environment: Mapping[str, str]
    ) -> None:
        self.job = job
        self.record = record
        self.is_running = True
        self._start = time.monotonic() - record.get("seconds", 0)
        self._earlier = record.get("finished", []) if job.resumes else []
        self._lines: list[str] = []
        record["outcome"] = INTERRUPTED
        record.setdefault("failures", [])

        self._timings = timings_file(work, job.name)
        self._folder = self._timings.parent
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        (self._folder / progress.FINISHED_EARLIER).write_text("\n".join([*self._earlier, ""]))
        with (self._folder / "log").open("w") as output:
            self._process = subprocess.Popen(
                ["env", *job.command],  # So a missing program fails like any other.
                cwd=ROOT,
                env={**environment, **job.environment, progress.VARIABLE: str(self._folder)},
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def update(self, log: TextIO, stop_as: str | None) -> Record | None:
        """Brings the record up to date, and returns the timings so far. `stop_as` is an outcome."""
        status = self._process.poll()
        self.is_running = status is None and stop_as is None
        if not self.is_running:
            self.kill()
        # These notes are read first, since a job writes them after a row's timings or failure.
        self._read_progress()
        self._read_output(log)
        self.record["seconds"] = round(time.monotonic() - self._start, 1)
        if not self.is_running:
            self._end(status, stop_as)
        return records.read(self._timings) if self._timings.exists() else None

    def _read_progress(self) -> None:
        finished = progress.read(self._folder, progress.FINISHED)
        begun = progress.read(self._folder, progress.BEGUN)
        self.record["finished"] = [*self._earlier, *finished]
        self.record["under_way"] = sorted(set(begun) - set(finished))

    def _read_output(self, log: TextIO) -> None:
        *lines, partial = (self._folder / "log").read_text(errors="replace").split("\n")
        if partial and not self.is_running:
            lines.append(partial)
        for line in lines[len(self._lines) :]:
            self._lines.append(line)
            if len(self._lines) <= _MOST_LOGGED_LINES:
                print(f"{self.job.name}: {line}", file=log, flush=True)
            if _FAILURE.match(line) and line not in self.record["failures"]:
                self.record["failures"].append(line)
                print(f"{self.job.name}: {line}", flush=True)

    def _end(self, status: int | None, stop_as: str | None) -> None:
        record = self.record
        if status is None:
            record["outcome"] = stop_as
        elif status:
            record["outcome"] = f"failed with status {status}"
        else:
            record["outcome"] = "failed" if record["failures"] else PASSED
        if status is not None:
            del record["finished"]  # No later attempt needs this long list.
        telling = [line for line in self._lines if status or _SUMMARY.search(line)]
        record["summary"] = telling[-_LAST_LINES:]
        heading = f"{self.job.name}: {record['outcome']}, in {record['seconds']:.0f} s"
        under_way = [f"under way: {name}" for name in record["under_way"]]
        print("\n  ".join([heading, *record["summary"], *under_way]), flush=True)


def pytest_command(workers: int) -> list[str]:
    flags = "-q", "--tb=short", "-rN", "--import-mode=append", f"--numprocesses={workers}"
    plugins = "-p", "xdist.plugin", "-p", "bench.gpu_check.pytest_progress"
    return [sys.executable, "-m", "pytest", *plugins, *flags]
