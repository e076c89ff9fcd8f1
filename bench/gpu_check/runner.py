"""Runs jobs within their limits and the call's, and saves the results as they come."""

import contextlib
import math
import pathlib
import time
from collections.abc import Mapping
from typing import TextIO

from bench.gpu_check.job import INTERRUPTED, TIMED_OUT, Attempt, Job, Step
from bench.gpu_check.results import Results

# With less time than this, a job would do little but import its libraries.
SHORTEST_ATTEMPT_SECONDS = 20
_SECONDS_BETWEEN_SAVES = 1


class Runner:
    """One call of the check, which lasts at most `seconds`."""

    def __init__(
        self,
        results: Results,
        work: pathlib.Path,
        environment: Mapping[str, str],
        log: TextIO,
        seconds: float,
    ) -> None:
        self._results = results
        self._work = work
        self._environment = environment
        self._log = log
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def run(self, step: Step) -> bool:
        """Runs the jobs that are waiting. Returns False if the call has no time to end them."""
        results = self._results
        jobs = [job for job in step if results.is_waiting(job)]
        if not jobs:
            return True
        if self._deadline - time.monotonic() < self._seconds_to_start(jobs):
            return False
        allowance = max(job.limit_seconds for job in step) + results.spare_seconds
        self._watch(jobs, allowance - max(map(results.seconds, jobs)))
        if any(map(results.is_waiting, jobs)):
            return False
        results.spare_seconds = allowance - max(map(results.seconds, step))
        results.save()
        return True

    def build(self, job: Job) -> bool:
        """Returns whether it passed. It may overrun its limit, since nothing can run without it."""
        self._results.forget(job)
        self._watch([job], math.inf)
        self._results.spare_seconds += job.limit_seconds - self._results.seconds(job)
        return self._results.passed(job.name)

    def _seconds_to_start(self, jobs: Step) -> float:
        """A job that cannot resume waits for a call with room for it, if a call can have that."""
        needed = max(SHORTEST_ATTEMPT_SECONDS if job.resumes else job.limit_seconds for job in jobs)
        return min(needed, self._seconds / 2)

    def _watch(self, jobs: Step, seconds: float) -> None:
        limit = time.monotonic() + seconds
        end = min(limit, self._deadline)
        cut_short = TIMED_OUT if limit <= self._deadline else INTERRUPTED
        with contextlib.ExitStack() as cleanup:
            running = []
            for job in jobs:
                record = self._results.stages.setdefault(job.name, {})
                running.append(Attempt(job, record, self._work, self._environment))
                cleanup.callback(running[-1].kill)
            while running:
                running[0].wait(min(_SECONDS_BETWEEN_SAVES, end - time.monotonic()))
                stop_as = cut_short if time.monotonic() >= end else None
                for attempt in running:
                    if timings := attempt.update(self._log, stop_as):
                        self._results.add_timings(attempt.job, timings)
                self._results.save()
                running = [attempt for attempt in running if attempt.is_running]
