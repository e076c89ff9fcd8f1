"""The benchmarks' reports, and the logic of `make gpu-check`. Nothing here is timed."""

import contextlib
import io
import itertools
import pathlib
import re
import shutil
import sys
import tempfile
from unittest import mock

from absl.testing import absltest

from bench import digest, parts, published, raw, records, report
from bench.gpu_check import __main__ as gpu_check
from bench.gpu_check import plans, sanitizers
from bench.gpu_check.runner import Job
from bench.gpu_check.stages import Stages
from bench.published import Machine, Published


def row(kernels=None, others=None, **fields):
    seconds = {"jaxlp": 1, "JAX": 3} | (others or {})
    contenders = {n: {"seconds": s, "scratch_bytes": 0, "error": 0} for n, s in seconds.items()}
    work = {"least_bytes": 10, "flops": 0}
    return {"jaxlp": "9", "kernels": kernels, "contenders": contenders} | work | fields


def results(rows, **fields):
    common = {"hardware": "X", "versions": {"jax": "1"}, "copy_bytes_per_second": 20}
    return common | {"workloads": rows} | fields


def part(name, rows, compiled=None, **fields):
    machine = Machine("X", results(rows, **fields), compiled or {})
    return parts.filled(f"<!-- {name} x --><!-- end -->", Published({"x": machine}))


class ReportTest(absltest.TestCase):
    def test_pages_and_pictures_are_up_to_date(self):
        found = published.load()
        advice = "Run python -m bench.report"
        for page in report.PAGES:
            text = page.read_text()
            self.assertEqual(text, parts.filled(text, found), advice)
        for picture in report.PICTURES:
            self.assertTrue(found.fingerprint().encode() in picture.read_bytes(), advice)

    def test_pages_give_each_machines_age_and_losses(self):
        readme, performance = (page.read_text() for page in report.PAGES)
        machines = published.load().machines
        self.assertIn(parts.age(machines["h200"]), readme)
        for file in machines:
            self.assertIn(f"<!-- headlines {file} -->", performance)
            self.assertIn(f"<!-- losses {file} -->", performance)

    def test_age_follows_the_digest(self):
        present = digest.of_kernels("cpu")
        for digests, expected in [
            ([present, present], "are from the present kernels."),
            ([None, "0123"], "are from earlier kernels than"),
            ([present, None], "earlier kernels in 1 of 2 rows"),
        ]:
            rows = dict(zip(["loss, a", "lookup, b"], map(row, digests), strict=True))
            self.assertIn(expected, part("headlines", rows))
        marked = re.findall(r"\| ([^|]+) \(earlier kernels\)", part("headlines", rows))
        self.assertEqual(marked, ["lookup, b"])

    def test_a_headline_is_the_first_workload_of_its_kind_or_none(self):
        rows = {name: row() for name in ("loss, a", "loss, b", "lookup, d")}
        suite = ["loss, a", "loss, b", "lookup, c", "lookup, d"]
        self.assertEqual(Machine("X", results(rows, suite=suite)).headlines(), {"loss": "loss, a"})

    def test_losses_and_ties_are_listed_against_the_fastest_peer(self):
        rows = {
            "won": row(others={"jaxlp in larger chunks": 0.5}),
            "tied": row(others={"PyTorch": 1.1}),
            "lost": row(others={"PyTorch": 0.9, "Liger": 0.5}),
        }
        text = part("losses", rows)
        self.assertIn("in 2 of the 3 measured rows", text)
        self.assertIn("| tied | PyTorch | 1.10 |\n| lost | Liger | 0.50 |", text)

    def test_sweep_gives_no_time_where_it_was_only_compiled(self):
        name = "linear gradients, {} x 768 x 50257".format
        rows = {name(8): row(others={"JAX with lax.map": 2}), f"{name(8)}, half ignored": row()}
        compiled = {name(64): {"jaxlp": 2**20, "JAX": 2**30, "JAX with lax.map": 2**25}}
        lines = "| 8 | 1000 | 2.00 | 0.0 | 0.0 | 0.0 |\n| 64 | not timed |  | 1.0 | 1024 | 32 |"
        self.assertIn(lines, part("sweep", rows, compiled))

    def test_only_cases_with_more_scratch_than_plain_jax_are_listed(self):
        cases = {"a": {"jaxlp": 2**21, "JAX": 2**20}, "b": {"jaxlp": 2**20, "JAX": 2**21}}
        found = Published({}, {"T": {"versions": {"jax": "1"}, "cases": cases}})
        text = parts.filled("<!-- larger --><!-- end -->", found)
        self.assertEqual(re.findall(r"\| \w \| T .*", text), ["| a | T | 2.0 | 1.0 |"])

    def test_digest_sees_only_the_code_of_its_device(self):
        root = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copytree(digest.ROOT / "cc", root / "cc")

        def changed_by(file, addition):
            before = {device: digest.of_kernels(device, root) for device in ("cpu", "cuda")}
            with (root / "cc" / file).open("a") as source:
                source.write(addition)
            return [
                device for device in before if digest.of_kernels(device, root) != before[device]
            ]

        self.assertEqual(changed_by("base/portable.h", "\n  // A remark.\n/* And\none. */"), [])
        self.assertEqual(changed_by("base/portable.h", "int x;"), ["cpu", "cuda"])
        self.assertEqual(changed_by("cpu/simd.h", "int x;"), ["cpu"])
        self.assertEqual(changed_by("cuda/pack.h", "int x;"), ["cuda"])

    def test_merge_keeps_the_other_rows_in_the_suites_order(self):
        old = results({"c": row("old"), "b": row("old")})
        new = results({"c": row("new"), "a": row("new")}, suite=[*"abc"], copy_bytes_per_second=40)
        rows = records.merged(old, new)["workloads"]
        found = [(name, each["kernels"]) for name, each in rows.items()]
        self.assertEqual(found, [("a", "new"), ("b", "old"), ("c", "new")])
        self.assertEqual(rows["b"]["copy_bytes_per_second"], 20)
        for change in ({"hardware": "Y"}, {"versions": {"jax": "2"}}):
            with self.assertRaisesRegex(ValueError, "cannot"):
                records.merged(old, new | change)

    def test_tables_show_missing_peers_and_count_no_alternative_as_one(self):
        wall = row("k", {"jaxlp in larger chunks": 0.5}, missing={"Liger": "not installed"})
        kernels = {"kernels": "k", "contenders": {"jaxlp": {"seconds": 0.25, "launches": 3}}}
        timed = {"": {"a": row("k", {"jaxlp": 2})}, "n=1": {"a": row("k", {"jaxlp": 3})}}
        text = raw.tables(results({"a": wall}, kernel_times={"a": kernels}, plans=timed))
        self.assertIn("| a | 1000 | 50% | 0.0 | 0 | 3.00 |  | missing |", text)
        self.assertIn("not installed", text)
        self.assertIn("| a | 1000 | 250 | 3 |", text)
        self.assertIn("| a | jaxlp in larger chunks | 0.50 |", text)
        self.assertIn("| a | `JAXLP_CUDA_PLAN=n=1` | 1.50 |", text)


class GpuCheckTest(absltest.TestCase):
    """Stand-in jobs note their names in a file."""

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.object(gpu_check, "WORK", self.folder / "work"))

    def job(self, name, then="true", limit_seconds=60, **options):
        command = "sh", "-c", f"echo {name} >> {self.folder}/ran; {then}"
        return Job(name, command, limit_seconds, **options)

    def call(self, jobs, *arguments):
        """The exit status, and the jobs that ran."""
        ran = self.folder / "ran"
        ran.write_text("")
        with (
            mock.patch.object(Stages, "by_name", lambda _: {job.name: [[job]] for job in jobs}),
            mock.patch.object(sys, "argv", ["gpu_check", *arguments]),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            return gpu_check.main(), ran.read_text().split()

    def published(self):
        return records.read(self.folder / "work" / "gpu.json")

    def test_goes_on_where_time_ran_out_and_builds_once(self):
        jobs = [self.job("build"), self.job("a"), self.job("b", limit_seconds=1000), self.job("c")]
        self.assertEqual(self.call(jobs), (1, ["build", "a"]))
        self.assertEqual(self.call(jobs), (0, ["b", "c"]))
        self.assertEqual(self.call(jobs), (0, []))
        self.assertEqual(self.call(jobs, "a", "--again"), (0, ["a"]))
        self.assertEqual(self.call(jobs, "c", "--rehearse"), (0, ["build", "c"]))

    def test_only_a_failed_build_stops_the_others(self):
        jobs = [self.job("a", "sleep 60", 0.5), self.job("b", "exit 3"), self.job("c")]
        self.assertEqual(self.call([self.job("build", "false"), *jobs]), (1, ["build"]))
        self.assertEqual(self.call([self.job("build"), *jobs])[0], 1)
        outcomes = [stage["outcome"] for stage in self.published()["stages"].values()]
        self.assertEqual(outcomes, ["passed", "timed out", "failed with status 3", "passed"])

    def test_an_experiment_may_fail(self):
        jobs = [self.job("build"), self.job("a", "false", required=False)]
        self.assertEqual(self.call(jobs), (0, ["build", "a"]))

    def test_joins_the_results_of_all_jobs(self):
        jobs = [self.job("build")]
        for name in ("a", "b", "plan-default"):
            records.write(self.folder / f"{name}.json", results({name: row()}))
            jobs.append(self.job(name, f"cp {self.folder}/{name}.json {self.folder}/work"))
        self.call(jobs, "b", "plan-default")
        self.call(jobs, "a")
        self.assertSameElements(self.published()["workloads"], ["a", "b"])
        self.assertEqual(self.published()["plans"], {"": {"plan-default": row()}})

    def test_each_line_of_the_launch_plan_has_an_alternative(self):
        source = (digest.ROOT / "cc/loss/cuda_tuning.h").read_text()
        lines = re.findall(r'{"(\w+)", &Tuning::', source)
        self.assertSameElements(re.findall(r"(\w+)=", " ".join(plans.WORKLOADS)), lines)

    def test_each_job_fits_a_call_and_names_files_that_exist(self):
        steps = itertools.chain(*Stages(self.folder).by_name().values())
        jobs = list(itertools.chain(*steps))
        self.assertLen({job.name for job in jobs}, len(jobs))
        self.assertLess(max(job.limit_seconds for job in jobs), gpu_check.SECONDS_PER_CALL)
        words = {str(word) for job in jobs for word in job.command}
        for path in (word for word in words if word.startswith("tests/")):
            self.assertTrue((digest.ROOT / path).exists(), path)
        source = (digest.ROOT / sanitizers._ON_KERNELS).read_text()
        self.assertIn(f"def {sanitizers._TEST_THAT_HUNG}(", source)


if __name__ == "__main__":
    absltest.main()
