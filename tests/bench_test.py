"""The benchmarks' reports. Nothing here is timed."""

import re

from absl.testing import absltest

from bench import digest, parts, published, raw, records, report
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
        fingerprint = found.machines[published.PICTURED].fingerprint()
        for picture in report.PICTURES:
            self.assertTrue(fingerprint.encode() in picture.read_bytes(), advice)

    def test_pages_give_each_machines_headlines_and_losses_once(self):
        pages = "".join(page.read_text() for page in report.PAGES)
        for file in published.load().machines:
            self.assertEqual(pages.count(f"<!-- headlines {file} -->"), 1)
            self.assertEqual(pages.count(f"<!-- losses {file} -->"), 1)

    def test_summary_says_when_the_code_has_changed(self):
        machine = published.load().machines[published.PICTURED]
        for kernels, changed in [(digest.of_code("cpu"), False), ("0123", True)]:
            rows = {name: each | {"kernels": kernels} for name, each in machine.rows.items()}
            text = part("summary", rows, machine.compiled)
            self.assertEqual("the code has changed" in text, changed)

    def test_age_follows_the_digest(self):
        present = digest.of_code("cpu")
        for digests, expected in [
            ([present, present], "jaxlp 9, with the present code."),
            ([None, "0123"], "jaxlp 9, and the code has changed since."),
            ([present, None], "changed since 1 of the 2 rows"),
        ]:
            rows = dict(zip(["loss, a", "lookup, b"], map(row, digests), strict=True))
            self.assertIn(expected, part("headlines", rows))
        marked = re.findall(r"\| ([^|]+) \(earlier code\)", part("headlines", rows))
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

    def test_sampled_rows_stand_apart_and_beside_their_error(self):
        sampled = row(others={published.EXACT: 2.5, published.FEWER_SAMPLES: 0.5, "JAX": 1.1})
        sampled["contenders"]["jaxlp"]["error"] = 0.02
        rows = {"sampled gradients, a": sampled, "linear gradients, b": row()}
        self.assertRegex(part("sampled", rows), r"\| 256 \| 1000 \| 2.50 \| 1.10 \| .* \| 2e-02 \|")
        self.assertNotIn("linear", part("sampled", rows))
        for name in ("headlines", "losses"):
            self.assertNotIn("sampled", part(name, rows))

    def test_generating_rows_have_their_second_ratio(self):
        rows = {"draw from a head, a": row(others={published.PRODUCT_ALONE: 0.8}), "draw, b": row()}
        text = part("generating", rows)
        self.assertIn("| JAX | jaxlp, the product alone | 1000 | 3.00 | 0.80 |", text)
        self.assertIn("| draw, b | JAX |  | 1000 | 3.00 |  |", text)

    def test_sweep_gives_no_time_where_it_was_only_compiled(self):
        name = "linear gradients, {} x 768 x 50257".format
        others = {"JAX with lax.map": 2, "Tokamax": 5, "Tokamax in chunks": 4}
        rows = {name(8): row(others=others), f"{name(8)}, half ignored": row()}
        compiled = {name(64): {"jaxlp": 2**20, "JAX": 2**30, "JAX with lax.map": 2**25}}
        text = part("sweep", rows, compiled)
        self.assertIn("| 8 | JAX with lax.map | 1000 | 2.00 | 4.00 | 0.0 | 0.0 | 0.0 |", text)
        self.assertIn("| 64 | not timed |  |  |  | 1.0 | 1024 | 32 |", text)

    def test_only_cases_with_more_scratch_than_plain_jax_are_listed(self):
        cases = {"a": {"jaxlp": 2**21, "JAX": 2**20}, "b": {"jaxlp": 2**20, "JAX": 2**21}}
        found = Published({}, {"T": {"versions": {"jax": "1"}, "cases": cases}})
        text = parts.filled("<!-- larger --><!-- end -->", found)
        self.assertEqual(re.findall(r"\| \w \| T .*", text), ["| a | T | 2.0 | 1.0 |"])

    def test_ten_headlines_include_the_readmes_rows(self):
        machine = published.load().machines[published.PICTURED]
        ten = set(published.ten_headlines(machine.results["suite"]))
        self.assertLen(ten, 10)
        self.assertContainsSubset([machine.headlines()[kind] for kind in published.IN_SUMMARY], ten)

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


if __name__ == "__main__":
    absltest.main()
