"""The results file, which is all that a later call needs in order to go on."""

import pathlib
from collections.abc import Sequence

from bench import records
from bench.gpu_check.job import INTERRUPTED, PASSED, TIMED_OUT, Job
from bench.records import Record

FILE = "gpu.json"


class Results:
    """bench/records.py says what `content` holds. It is saved in each of `folders`."""

    def __init__(self, content: Record, folders: Sequence[pathlib.Path]) -> None:
        self.content = content
        self._folders = folders

    @property
    def stages(self) -> Record:
        return self.content["stages"]

    @property
    def spare_seconds(self) -> float:
        """What the jobs that have ended left of their limits."""
        return self.content["spare_seconds"]

    @spare_seconds.setter
    def spare_seconds(self, seconds: float) -> None:
        self.content["spare_seconds"] = round(max(seconds, 0), 1)

    def outcome(self, name: str) -> str | None:
        return self.stages.get(name, {}).get("outcome")

    def seconds(self, job: Job) -> float:
        return self.stages.get(job.name, {}).get("seconds", 0)

    def passed(self, name: str) -> bool:
        return self.outcome(name) == PASSED

    def is_waiting(self, job: Job) -> bool:
        return self.outcome(job.name) in (None, INTERRUPTED)

    def has_failed(self, job: Job) -> bool:
        if not job.must_pass or job.name not in self.stages:
            return False
        excused = [PASSED, INTERRUPTED] if job.must_finish else [PASSED, INTERRUPTED, TIMED_OUT]
        return self.outcome(job.name) not in excused or bool(self.stages[job.name]["failures"])

    def forget(self, job: Job) -> None:
        self.stages.pop(job.name, None)

    def allow_more_time(self, job: Job) -> None:
        if self.outcome(job.name) == TIMED_OUT:
            self.stages[job.name] |= {"outcome": INTERRUPTED, "seconds": 0}

    def add_timings(self, job: Job, piece: Record) -> None:
        if job.plan is not None:
            earlier = self.content.get("plans", {}).get(job.plan, {})
            piece["plans"] = {job.plan: earlier | piece.pop("workloads")}
        self.content = records.merged(self.content | {"hardware": piece["hardware"]}, piece)

    def save(self) -> None:
        for folder in self._folders:
            records.write(folder / FILE, self.content)
