"""The logic of `make gpu-check`, with stand-ins for its jobs."""

import contextlib
import io
import itertools
import os
import pathlib
import pickle
import re
import shutil
import signal
import sys
import tempfile
from unittest import mock

from absl.testing import absltest

from bench import progress, records
from bench.gpu_check import __main__ as gpu_check
from bench.gpu_check import host, plans, runner, sanitizers
from bench.gpu_check.job import Job, pytest_command, timings_file
from bench.gpu_check.stages import SECONDS_PER_CALL, Stages
from tests import support
from tests.bench_test import results, row

IN_ITS_OWN_PROCESS = """
import os, pickle, sys
from bench.gpu_check import __main__ as gpu_check
with open(sys.argv.pop(), "rb") as file:
    gpu_check.WORK, stages = pickle.load(file)
gpu_check.Stages.by_name = lambda _: stages
os.environ["CHECK_PID"] = str(os.getpid())
gpu_check.main()
"""
# The third kills the check, as soon as the results file knows that it has begun.
THREE_TESTS = """
import json, os, pathlib, signal, time
import pytest

FOLDER = pathlib.Path(__file__).parent

@pytest.fixture(autouse=True)
def note(request):
    with (FOLDER / "ran").open("a") as ran:
        print(request.node.name, file=ran)

def test_right():
    assert FOLDER.exists()

def test_wrong():
    assert FOLDER.name == "no such name"

def test_slow():
    if "CHECK_PID" in os.environ:
        saved = FOLDER / "out" / "gpu.json"
        while "test_slow" not in str(json.loads(saved.read_text())["stages"].get("tests")):
            time.sleep(0.1)
        os.kill(int(os.environ["CHECK_PID"]), signal.SIGKILL)
        os.killpg(0, signal.SIGKILL)
"""


def as_stages(jobs):
    return {job.name: [[job]] for job in jobs}


class CallsTest(absltest.TestCase):
    """Stand-in jobs note their names in a file."""

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.work, self.out = self.folder / "work", self.folder / "out"
        self.enterContext(mock.patch.object(gpu_check, "WORK", self.work))

    def job(self, name, then="true", limit_seconds=60, **options):
        command = "sh", "-c", f"echo {name} >> {self.folder}/ran; {then}"
        return Job(name, command, limit_seconds, **options)

    def build(self, then="true"):
        return self.job("build", then, limit_seconds=0)  # It leaves no time to the others.

    def timing(self, name, rows, then="true", **options):
        """A job that times those of `rows` that no earlier call has finished."""
        notes = f"${progress.VARIABLE}"
        script = ""
        for each in rows:
            records.write(self.folder / each, results({each: row()}))
            script += f"""
                if ! grep -qx {each} {notes}/{progress.FINISHED_EARLIER}; then
                    echo {each} >> {self.folder}/ran
                    cp {self.folder / each} {notes}/draft
                    mv {notes}/draft {timings_file(self.work, name)}
                    echo {each} >> {notes}/{progress.FINISHED}
                    {then}
                fi"""
        return self.job(name, script, resumes=True, **options)

    def call(self, jobs, *arguments):
        """The exit status, and the jobs that ran."""
        ran = self.folder / "ran"
        ran.write_text("")
        with (
            mock.patch.object(Stages, "by_name", lambda _: as_stages(jobs)),
            mock.patch.object(sys, "argv", ["gpu_check", f"--out={self.out}", *arguments]),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            return gpu_check.main(), ran.read_text().split()

    def call_on_a_wiped_host(self, jobs, *arguments):
        carried = shutil.copy(self.out / "gpu.json", self.folder / "carried.json")
        for folder in (self.work, self.out):
            shutil.rmtree(folder)
        return self.call(jobs, f"--resume={carried}", *arguments)

    def saved(self):
        return records.read(self.out / "gpu.json")

    def outcomes(self):
        return [stage["outcome"] for stage in self.saved()["stages"].values()]

    def test_goes_on_where_time_ran_out_and_builds_once(self):
        long = self.job("b", limit_seconds=1000)
        jobs = [self.build(), self.job("a", "sleep 6"), long, self.job("c")]
        self.assertEqual(self.call(jobs, "--seconds=10"), (1, ["build", "a"]))
        self.assertEqual(self.call(jobs), (0, ["b", "c"]))
        self.assertEqual(self.call(jobs), (0, []))
        self.assertEqual(self.call(jobs, "c", "--again"), (0, ["c"]))
        self.assertEqual(self.call(jobs, "c", "--rehearse"), (0, ["build", "c"]))

    def test_a_wiped_host_builds_again_and_repeats_nothing_else(self):
        jobs = [self.build(), self.job("a"), self.job("b", "false"), self.job("c")]
        self.assertEqual(self.call(jobs, "a", "b"), (1, ["build", "a", "b"]))
        self.assertEqual(self.call_on_a_wiped_host(jobs), (1, ["build", "c"]))
        self.assertEqual(self.call_on_a_wiped_host(jobs), (1, []))
        self.assertEqual(self.outcomes(), ["passed", "failed with status 1", "passed", "passed"])

    def test_rows_outlive_the_end_of_a_call_and_a_wipe(self):
        for plan in (None, "n=1"):
            stalled = self.timing("bench", ["x", "y"], then="sleep 60", plan=plan)
            found = self.call([self.build(), stalled], "--seconds=4", "--again")
            self.assertEqual((found[0], found[1][-2:]), (1, ["bench", "x"]))
            jobs = [self.build(), self.timing("bench", ["x", "y"], plan=plan)]
            self.assertEqual(self.call_on_a_wiped_host(jobs), (0, ["build", "bench", "y"]))
        self.assertSameElements(self.saved()["workloads"], ["x", "y"])
        self.assertSameElements(self.saved()["plans"]["n=1"], ["x", "y"])

    def test_a_kill_loses_no_failed_test_and_repeats_no_finished_one(self):
        # The check's own pytest must not take itself for one of this suite's workers.
        self.enterContext(mock.patch.dict(os.environ))
        os.environ.pop("PYTEST_XDIST_WORKER", None)
        (self.folder / "three_test.py").write_text(THREE_TESTS)
        command = [*pytest_command(workers=1), f"--rootdir={self.folder}", self.folder]
        command += ["--override-ini=python_files=three_test.py"]
        jobs = [self.build(), Job("tests", command, 200, resumes=True)]
        (self.folder / "jobs").write_bytes(pickle.dumps((self.work, as_stages(jobs))))
        arguments = f"--out={self.out}", self.folder / "jobs"
        killed = support.run(sys.executable, "-c", IN_ITS_OWN_PROCESS, *arguments)
        self.assertEqual(killed.returncode, -signal.SIGKILL, killed.stdout)

        (failure,) = self.saved()["stages"]["tests"]["failures"]
        self.assertEndsWith(failure, "three_test.py::test_wrong")
        self.assertIn("no such name", (self.out / "gpu.log").read_text())
        self.assertEqual(self.call_on_a_wiped_host(jobs), (1, ["build", "test_slow"]))
        self.assertEqual(self.saved()["stages"]["tests"]["failures"], [failure])
        self.assertEqual(self.saved()["stages"]["tests"]["outcome"], "failed")

    def test_a_timeout_keeps_the_failures_and_names_what_hung(self):
        begun = f"echo slow >> ${progress.VARIABLE}/{progress.BEGUN}"
        reports = "echo FAILED fast; echo ========= Invalid read"
        hung = self.job("a", f"{reports}; {begun}; sleep 60", 2)
        self.assertEqual(self.call([self.build(), hung])[0], 1)
        record = self.saved()["stages"]["a"]
        self.assertEqual(record["failures"], ["FAILED fast", "========= Invalid read"])
        self.assertEqual(record["under_way"], ["slow"])

    def test_only_a_failed_build_stops_the_others(self):
        missing = Job("c", [self.folder / "missing"], 60)
        jobs = [self.job("a", "sleep 60", 0.5), self.job("b", "exit 3"), missing, self.job("d")]
        self.assertEqual(self.call([self.build("false"), *jobs]), (1, ["build"]))
        self.assertEqual(self.call([self.build(), *jobs])[0], 1)
        failures = ["timed out", "failed with status 3", "failed with status 127"]
        self.assertEqual(self.outcomes(), ["passed", *failures, "passed"])

    def test_a_job_gets_the_time_that_earlier_ones_left(self):
        jobs = [self.build(), self.job("a"), self.job("b", "sleep 1", limit_seconds=0.1)]
        self.assertEqual(self.call(jobs), (0, ["build", "a", "b"]))
        self.assertBetween(self.saved()["spare_seconds"], 50, 59.2)

    def test_timings_that_ran_out_of_time_go_on_when_named(self):
        slow = self.timing("a", ["x", "y"], "sleep 60", limit_seconds=2, must_finish=False)
        jobs = [self.build(), slow]
        self.assertEqual(self.call(jobs), (0, ["build", "a", "x"]))
        self.assertEqual(self.outcomes(), ["passed", "timed out"])
        self.assertEqual(self.call(jobs), (0, []))
        self.assertEqual(self.call(jobs, "a"), (0, ["a", "y"]))

    def test_an_experiment_may_fail(self):
        jobs = [self.build(), self.job("a", "false", must_pass=False)]
        self.assertEqual(self.call(jobs), (0, ["build", "a"]))

    def test_refuses_results_that_are_missing_or_from_another_card(self):
        jobs = [self.build(), self.job("a")]
        self.call(jobs)
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            with self.assertRaises(SystemExit):
                self.call(jobs, f"--resume={self.folder}/absent.json")
            with mock.patch.object(host, "card", lambda: "Z"), self.assertRaises(SystemExit):
                self.call(jobs)
        self.assertRegex(errors.getvalue(), "(?s)absent.json.*cannot go on with Z")


class StagesTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.stages = Stages(pathlib.Path(os.devnull), cores=16).by_name()
        self.steps = list(itertools.chain(*self.stages.values()))
        self.limits = [max(job.limit_seconds for job in step) for step in self.steps]

    def test_the_first_call_settles_the_most_and_has_room_to_spare(self):
        first = [[job.name for job in step] for step in self.steps[:3]]
        self.assertEqual(first, [["build"], ["self-check", "demo"], ["headlines"]])
        self.assertLessEqual(sum(self.limits[:3]), SECONDS_PER_CALL - 60)
        self.assertEqual(list(self.stages)[-3:], ["sanitizers", "plans", "experiment"])

    def test_three_calls_suffice_if_each_builds_and_every_job_takes_its_limit(self):
        self.assertLessEqual(SECONDS_PER_CALL, 9 * 60)  # A host may take a minute to start.
        build, *limits = self.limits
        calls, left = 1, SECONDS_PER_CALL - build
        for step, limit in zip(self.steps[1:], limits, strict=True):
            resumes = all(job.resumes for job in step)
            if left < (runner.SHORTEST_ATTEMPT_SECONDS if resumes else limit):
                left = 0
            left -= limit
            while left < 0:
                calls += 1
                left += SECONDS_PER_CALL - build
        self.assertLessEqual(calls, 3)

    def test_each_line_of_the_launch_plan_has_an_alternative(self):
        source = (support.ROOT / "cc/cuda/tuning.h").read_text()
        lines = re.findall(r'{"(\w+)", &Tuning::', source)
        self.assertSameElements(re.findall(r"(\w+)=", " ".join(plans.WORKLOADS)), lines)

    def test_jobs_have_their_own_names_and_name_files_that_exist(self):
        jobs = list(itertools.chain(*self.steps))
        self.assertLen({job.name for job in jobs}, len(jobs))
        words = {str(word) for job in jobs for word in job.command}
        for path in (word for word in words if word.startswith("tests/")):
            self.assertTrue((support.ROOT / path).exists(), path)
        source = (support.ROOT / sanitizers._ON_KERNELS).read_text()
        self.assertIn(f"def {sanitizers._TEST_THAT_HUNG}(", source)


if __name__ == "__main__":
    absltest.main()
