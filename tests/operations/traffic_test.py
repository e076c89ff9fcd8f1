"""The bytes that cross devices: those that docs/sharding.md gives, and those of large trainers."""

import functools
import json
import math
import re
import sys

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import AxisType

import jaxlp
from tests import compiler, hlo, pages, support
from tests.operations import steps
from tests.operations.steps import array, bytes_sent, compiled_gradients

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
DEVICES, DEPTH, BAG, TOP = 4, 1024, 8, 5
FEW, MANY = (2048, 30720), (32768, 1536)  # Tokens and classes.
# For each of the page's columns: the specs of the tokens and of the table, and the sizes.
LAYOUTS = {
    "Tokens": (P("x"), P(None, None), MANY),
    "Rows": (P(), P("x", None), FEW),
    "Columns": (P(), P(None, "x"), FEW),
    "Many tokens and rows": (P("x"), P("x", None), MANY),
    "Few tokens and rows": (P("x"), P("x", None), FEW),
    "Few tokens and columns": (P("x"), P(None, "x"), FEW),
}
HEADS = ("`linear_cross_entropy`", "`log_probs`", "`divergence`", "`top_k`")


def table_on_the_page(first_heading):
    """The cells of each row by their headings."""
    text = re.search(rf"^\| {first_heading} \|.*?\n\n", pages.PAGES["sharding"], re.M | re.S)
    lines = [re.findall(r"\| ?([^|]*?) ?(?=\|)", line) for line in text[0].strip().splitlines()]
    headings, _, *rows = lines
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


FORMULAS = table_on_the_page("Function")


def mesh_of(shape, names, kind):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, names, len(shape) * (KINDS[kind],), devices=devices)


def compiled_cell(row, tokens, table_spec, count, classes):
    table, hidden = array((classes, DEPTH), table_spec), array((count, DEPTH), tokens)
    ids, bags = array((count,), tokens, jnp.int32), array((count, BAG), tokens, jnp.int32)
    point = hidden, table
    head = functools.partial(jaxlp.Logits, chunk_size=count)  # Each collective runs once.

    def of_head(function):
        return compiled_gradients(lambda x, w, ids: function(head(x, w), ids), point, ids)

    def distilled(x, w, *teacher):
        return jaxlp.divergence(head(x, w), head(*teacher))

    def top_k(x, w):
        return jaxlp.top_k(head(x, w), TOP)

    return {
        "`embedding`": lambda: steps.compiled_lookup(jaxlp.embedding, table, ids),
        "`embedding_bag`": lambda: steps.compiled_lookup(jaxlp.embedding_bag, table, bags),
        "`TableSet` step": lambda: steps.compiled_table_step(table, bags),
        "step with `take_rows`": lambda: steps.compiled_sparse_step(table, bags),
        "`linear_cross_entropy`": lambda: of_head(jaxlp.cross_entropy),
        "`log_probs`": lambda: of_head(jaxlp.log_probs),
        "`divergence`": lambda: compiled_gradients(distilled, point, *point),
        "`top_k`": lambda: jax.jit(top_k).lower(*point).compile(),
    }[row]()


class DocumentedTest(support.TestCase):
    @parameterized.product(row=list(FORMULAS), column=list(LAYOUTS), kind=list(KINDS))
    def test_cell(self, row, column, kind):
        tokens, table_spec, (count, classes) = LAYOUTS[column]
        with jax.set_mesh(mesh_of((DEVICES,), ("x",), kind)):
            sent = bytes_sent(compiled_cell(row, tokens, table_spec, count, classes))
        ids = count * (1 if row == "`embedding`" or row in HEADS else BAG)
        sizes = {"N": count, "V": classes, "D": DEPTH, "I": ids, "s": 4, "p": DEVICES}
        least = eval(re.sub(r"(?<=[\w)])(?=[A-Za-z])", "*", FORMULAS[row][column]), sizes)

        left_out = 16 * ids + (160 * count if row in HEADS else 0)
        if row == "`top_k`":
            left_out += 16 * (TOP + 1) * (DEVICES + 1) * count
        if row == "`log_probs`" and kind == "auto" and "olumns" in column:
            left_out += 4 * classes * DEPTH / DEVICES
        self.assertBetween(sent, least, least + left_out)

    @parameterized.parameters(*KINDS)
    def test_few_tokens_and_a_whole_table_sum_nothing(self, kind):
        with jax.set_mesh(mesh_of((DEVICES,), ("x",), kind)):
            compiled = compiled_cell("`embedding`", P("x"), P(), *FEW)
        self.assertEqual(bytes_sent(compiled), 4 * FEW[0] * (DEPTH + 1))

    @parameterized.parameters(*KINDS)
    def test_logits_stay_where_labels_share_their_axis(self, kind):
        count, _ = FEW
        with jax.set_mesh(mesh_of((DEVICES,), ("x",), kind)):
            logits, labels = array(FEW, P(None, "x")), array((count,), P("x"), jnp.int32)
            compiled = compiled_gradients(jaxlp.cross_entropy, (logits,), labels)
        self.assertBetween(bytes_sent(compiled), 1, 140 * count)

    @parameterized.parameters(*KINDS)
    def test_kept_gradient_of_the_logits_stays_with_the_head(self, kind):
        with jax.set_mesh(mesh_of((DEVICES,), ("x",), kind)):
            compiled = compiled_cell("`linear_cross_entropy`", P("x"), P("x"), 256, FEW[1])
        self.assertBetween(bytes_sent(compiled), 1, 256 * (8 * DEPTH + 140))


def large_cases(kind):
    """For each case, the results of its collectives on one device, in MB."""
    compiled = {}
    with jax.set_mesh(mesh_of((8,), ("x",), kind)):
        ids = array((8192, 16), P("x"), jnp.int32)
        for name, spec in {"columns": P(None, "x"), "rows": P("x", None)}.items():
            table = array((2**24, 128), spec)
            pool = jax.jit(jaxlp.embedding_bag, out_shardings=P("x"))
            compiled[f"bags by {name}"] = pool.lower(table, ids).compile()
            compiled[f"table set by {name}"] = steps.compiled_table_step(table, ids)
            compiled[f"sparse step by {name}"] = steps.compiled_sparse_step(table, ids)
    with jax.set_mesh(mesh_of((8,), ("model",), kind)):
        rows = P("model")
        step = jax.shard_map(
            pages.recipes_of("sharding")["own_rows_step"], in_specs=rows, out_specs=rows
        )
        arrays = (
            array((2**24, 128), rows),
            array((8192, 16), rows, jnp.int32),
            array((8192, 128), rows),
        )
        compiled["step on own rows"] = jax.jit(step).lower(*arrays).compile()
    with jax.set_mesh(mesh_of((2, 2, 2), ("data", "fsdp", "tensor"), kind)):
        tokens = P(("data", "fsdp"), "tensor")
        point = (
            array((16, 4096, 1024), tokens, jnp.bfloat16),
            array((1024, 128256), P("fsdp", "tensor")),
        )
        loss = functools.partial(jaxlp.linear_cross_entropy, layout="dv")
        labels = array((16, 4096), tokens, jnp.int32)
        compiled["sequence parallelism"] = compiled_gradients(loss, point, labels)
    return {name: sum(4e-6 * t.size for t in hlo.transfers(c)) for name, c in compiled.items()}


def sent_on_256_devices(kind):
    with jax.set_mesh(mesh_of((4, 8, 8), ("data", "fsdp", "tensor"), kind)):
        tokens = P(("data", "fsdp"))
        point = (
            array((2**20, 4096), tokens, jnp.bfloat16),
            array((128256, 4096), P("tensor", "fsdp")),
        )
        labels = array((2**20,), tokens, jnp.int32)
        loss = functools.partial(jaxlp.linear_cross_entropy, chunk_size=2**15)
        return bytes_sent(compiled_gradients(loss, point, labels))


def work(kind):
    compiler.set_quick(True)
    print("found:", json.dumps([large_cases(kind), sent_on_256_devices(kind)]))


class ManyDevicesTest(support.TestCase):
    @parameterized.parameters(*KINDS)
    def test_large_trainers(self, kind):
        """In a process of its own, which can have more devices."""
        program = (
            "import jax, tests; jax.config.update('jax_num_cpu_devices', 256);"
            f"from tests.operations import traffic_test; traffic_test.work({kind!r})"
        )
        output = self.assert_succeeds(sys.executable, "-c", program, JAX_PLATFORMS="cpu")
        megabytes, sent = json.loads(output.split("found:")[1].splitlines()[0])
        limits = {
            "bags by columns": 1.1,
            "bags by rows": 1.1,
            "table set by columns": 2.2,
            "table set by rows": 5.3,
            "sparse step by columns": 2.2,
            "sparse step by rows": 73,  # Each device gets the 67 MB of rows that were taken.
            "step on own rows": 5.3,
            "sequence parallelism": 630,
        }
        for name, limit in limits.items():
            self.assertBetween(megabytes[name], 0.5, limit, name)

        *parts, total = table_on_the_page("Step").values()
        for part in parts:
            self.assertEqual(round(eval(part["Bytes"].replace("x", "*")) / 1e6), int(part["MB"]))
        self.assertEqual(sum(int(part["MB"]) for part in parts), int(total["MB"]))
        self.assertAlmostEqual(sent / 1e6, int(total["MB"]), delta=1.5)


if __name__ == "__main__":
    absltest.main()
