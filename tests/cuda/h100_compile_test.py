"""Compiles for one H100, and for eight, with XLA's real CUDA plugin and no GPU."""

import functools
import math
import re

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import AxisType

import jaxlp
from jaxlp._core import backends
from jaxlp._core.sharding import partitioning
from jaxlp._loss import on_rows
from tests import FEW_CLASSES, hlo, support
from tests.cuda.h100 import H100TestCase, compiled_for_h100, devices
from tests.operations import costs_test, jobs
from tests.operations import quantized_scratch_test as quantized
from tests.quantized_oracle import FLOAT8, INT4, INT8
from tests.support import BF16, F32

TOKENS, CLASSES, DEPTH = 8192, 128256, 4096


def compile_for_one(function, *types, **options):
    return compiled_for_h100(function, *(jax.ShapeDtypeStruct(*t) for t in types), **options)


def entry(compiled):
    return compiled.as_text().partition("\nENTRY ")[2]


def launches(compiled):
    """The lines of the program's top level that each start a kernel."""
    return re.findall(r".* (?:fusion|custom-call|copy)\(.*", entry(compiled))


def host_waits(compiled):
    """The host waits for the GPU once at a branch, and each turn in a loop of unknown length."""
    text = compiled.as_text()
    branches = entry(compiled).count(" conditional(")
    unknown = [line for line in re.findall(r".* while\(.*", text) if "known_trip_count" not in line]
    return math.inf if unknown or text.count(" conditional(") > branches else branches


def tied_loss(table, ids):
    return jaxlp.linear_cross_entropy(jaxlp.embedding(table, ids), table, ids, chunk_size=512)


def with_tangent(function):
    return lambda x, ids, tangent: jax.jvp(lambda x: function(x, ids), (x,), (tangent,))


def with_gradients(loss):
    return jax.value_and_grad(lambda *x: loss(*x).sum(), (0, 1))


def along_hidden(loss):
    return lambda hidden, *others: jax.jvp(lambda x: loss(x, *others), (hidden,), (hidden,))


def transposed(function):
    return lambda x, ids, cotangent: jax.vjp(lambda x: function(x, ids), x)[1](cotangent)


class H100CompileTest(H100TestCase):
    def check(self, kernels, scratch, function, *types, **options):
        compiled = compile_for_one(function, *types, **options)
        self.assertEqual(support.kernels_in(compiled.as_text()), set(kernels))
        self.assertLessEqual(compiled.memory_analysis().temp_size_in_bytes, scratch)
        return compiled

    @support.with_dtypes()
    def test_loss_reads_its_logits_once_in_few_launches(self, dtype):
        logits, labels = ((TOKENS, CLASSES), dtype), ((TOKENS,), np.int32)
        for kernel, most_launches, function, more in (
            ("softmax", 4, jaxlp.cross_entropy, []),
            ("softmax_with_gradient", 5, jax.value_and_grad(jaxlp.cross_entropy), []),
            ("softmax_with_tangent", 5, with_tangent(jaxlp.cross_entropy), [logits]),
        ):
            compiled = self.check([kernel], 2**20, function, logits, labels, *more)
            found = launches(compiled)
            self.assertLessEqual(len(found), most_launches, found)
            (name,) = re.findall(r"(%\S+) = \S+ parameter\(0\)", entry(compiled))
            self.assertLen([line for line in found if re.search(rf"{name}[,)]", line)], 1)

    def test_hessian_product_of_the_loss(self):
        logits, labels = ((TOKENS, CLASSES), BF16), ((TOKENS,), np.int32)

        def product(*arguments):
            return with_tangent(jax.grad(jaxlp.cross_entropy))(*arguments)[1]

        self.check(
            ["softmax_with_tangent", "softmax_curvature"], 2**21, product, logits, labels, logits
        )

    def test_decoding_neither_waits_nor_sorts_nor_copies_the_head(self):
        def decode(ids, head, allowed):
            def step(ids, key):
                logits = jaxlp.Logits(jaxlp.embedding(head, ids), head, allowed=allowed)
                return jaxlp.sample(key, logits, top_p=0.9, mask=ids >= 0).ids, ids

            return jax.lax.scan(step, ids, jax.random.split(jax.random.key(0), 5))

        tokens = 640  # So many that a loss would wait, to skip those that are masked.
        types = ((tokens,), np.int32), ((CLASSES, DEPTH), BF16), ((tokens, CLASSES // 32), np.int32)
        scratch = 2 * tokens * CLASSES * F32.itemsize  # That is less than the head.
        compiled = self.check(["gather", "mask", "softmax", "sample"], scratch, decode, *types)
        self.assertEqual(host_waits(compiled), 0)
        self.assertNotIn(" sort(", compiled.as_text())

    @parameterized.parameters(
        (INT8, "vd", 1),
        (INT8, "dv", 1),
        (INT4, "vd", 32),
        (INT4, "dv", 1),
        (INT4, "dv", 32),
        (FLOAT8, "vd", 1),
        (FLOAT8, "dv", 32),
    )
    def test_decoding_makes_no_copy_of_a_quantized_head(self, code, layout, blocks):
        head = quantized.head_type(code, layout, CLASSES, DEPTH, blocks)
        types = [((8, DEPTH), BF16), *((x.shape, x.dtype) for x in jax.tree.leaves(head))]

        def decode(hidden, *head):
            return quantized.decode(hidden, jaxlp.Quantized(*head), layout)

        scratch = compile_for_one(decode, *types).memory_analysis().temp_size_in_bytes
        has_slabs = blocks > 1 or (code, layout) == (INT4, "dv")
        self.assertLessEqual(scratch, 2**26 if has_slabs else 2**24)

    def test_lora_makes_no_copy_of_a_quantized_head(self):
        factors = ((TOKENS, DEPTH), BF16), ((DEPTH, 16), F32), ((CLASSES, 16), F32)

        def scratch(wrap, *head):
            def run(labels, hidden, a, b, *head):
                return quantized.lora_gradients(hidden, a, b, wrap(*head), labels)

            compiled = compile_for_one(run, ((TOKENS,), np.int32), *factors, *head)
            return compiled.memory_analysis().temp_size_in_bytes

        in_bf16 = scratch(lambda head: head, ((CLASSES, DEPTH), BF16))
        in_int8 = scratch(jaxlp.Quantized, ((CLASSES, DEPTH), INT8), ((CLASSES, 1), F32))
        slabs = 2**27  # Of the head, and of the logits' gradient.
        self.assertLessEqual(in_int8, in_bf16 + slabs)

    def test_few_classes_go_to_xla(self):
        tokens = 2**22
        step = jax.value_and_grad(jaxlp.cross_entropy)
        with absltest.mock.patch.object(on_rows, "FEW_CLASSES", FEW_CLASSES):
            self.check(
                [],
                costs_test.BYTES_AN_INDEX * tokens,
                step,
                ((tokens, 10), BF16),
                ((tokens,), np.int32),
            )

    @parameterized.parameters(
        ("log_probs", ["softmax", "softmax_gradient"]),
        ("soft_targets", ["soft_targets_with_gradient"]),
        ("divergence", ["divergence_with_gradient"]),
        ("top_k", ["top_k", "softmax", "softmax_gradient"]),
    )
    def test_functions_of_logits(self, name, kernels):
        for depth, scratch in ((None, 2**25), (256, 3 * 2**30)):
            job = jobs.logits_job(name, TOKENS, CLASSES, depth)

            def step(*arrays, job=job):
                x = dict(zip(job.types, arrays, strict=True))
                return costs_test.gradients(lambda x: job.function(**x), job.moving)(x)

            self.check(kernels, scratch, step, *((t.shape, t.dtype) for t in job.types.values()))

    @support.with_dtypes()
    def test_lookup_and_bags(self, dtype):
        table, rows = ((CLASSES, DEPTH), dtype), ((TOKENS, DEPTH), dtype)
        ids, bags = ((TOKENS,), np.int32), ((TOKENS, 32), np.int32)
        self.check(["gather"], 0, with_tangent(jaxlp.embedding), table, ids, table)
        self.check(["sum_rows"], 2**24, transposed(jaxlp.embedding), table, ids, rows)
        self.check(["pool_rows"], 2**25, with_tangent(jaxlp.embedding_bag), table, bags, table)
        self.check(["sum_rows"], 2**25, transposed(jaxlp.embedding_bag), table, bags, rows)

    def test_ragged_bags_need_no_xla_kernel(self):
        types = ((10**6, 128), BF16), ((32 * TOKENS,), np.int32), ((TOKENS + 1,), np.int32)
        text = compile_for_one(
            functools.partial(jaxlp.embedding_bag, mode="mean"), *types
        ).as_text()
        self.assertEqual(support.kernels_in(text), {"pool_rows"})
        self.assertNotIn("fusion", text)

    def test_lookups_in_one_table_share_one_gradient(self):
        def lookups(table, ids):
            return sum(jaxlp.embedding(table, each) for each in ids)

        types = ((CLASSES, 128), BF16), ((4, 32), np.int32), ((32, 128), BF16)
        compiled = compile_for_one(transposed(lookups), *types)
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2**22)
        # They stay apart, so no two additions to a row race.
        self.assertEqual(compiled.as_text().count(f"bf16[{CLASSES},128]{{1,0}} scatter("), 4)

    def test_sparse_step(self):
        def step(table, ids):
            rows, values, _ = jaxlp.take_rows(table, ids, dtype=F32)
            return jaxlp.add_rows(table, rows, values, key=jax.random.key(0))

        self.check(
            ["gather", "add_rows"],
            2**22,
            step,
            ((10**7, 64), BF16),
            ((256,), np.int32),
            donate_argnums=0,
        )

    def test_step_that_sets_rows_and_returns_its_loss(self):
        def step(table, ids):
            rows, values, _ = jaxlp.take_rows(table, ids, dtype=F32, size=100)
            return jaxlp.set_rows(table, rows, np.ones((100, 64), F32)), values.sum()

        self.check(
            ["gather"], 2**22, step, ((10**7, 64), BF16), ((256,), np.int32), donate_argnums=0
        )

    @parameterized.parameters(False, True)
    def test_table_step_is_two_calls_in_place(self, row_wise):
        shapes = {f"t{i}": (10**6 + i, 128) for i in range(26)}
        tables = jaxlp.TableSet(shapes, optimizer=jaxlp.optim.adam(0.1, row_wise=row_wise))
        batch = dict.fromkeys(shapes, jax.ShapeDtypeStruct((2048, 32), np.int32))
        batch["t0"] = jaxlp.Bags(*(jax.ShapeDtypeStruct([n], np.int32) for n in (65536, 2049)))

        def step(state, batch):
            return tables.update(state, batch, tables.lookup(state, batch), jax.random.key(0))

        state = jax.eval_shape(tables.init, jax.random.key(0))
        compiled = compiled_for_h100(step, state, batch, donate_argnums=0)
        calls = re.findall(r'custom_call_target="jaxlp_(\w+)"', compiled.as_text())
        self.assertCountEqual(calls, ["pool_rows", "step_rows"])
        # A row for each id would take 256 bytes.
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 26 * 65536 * 48)

    def test_linear_loss(self):
        step, head = (
            jax.value_and_grad(jaxlp.linear_cross_entropy, (0, 1)),
            ((CLASSES, DEPTH), BF16),
        )
        limit = 16.8e9 / 3  # A third of what plain JAX takes.
        for tokens in (32768, 131072):
            compiled = self.check(
                ["softmax_with_gradient"],
                limit,
                step,
                ((tokens, DEPTH), BF16),
                head,
                ((tokens,), np.int32),
            )
            self.assertEqual(host_waits(compiled), 1)
            # Only the f32 gradient of `hidden` grows.
            limit = compiled.memory_analysis().temp_size_in_bytes + (131072 - 32768) * DEPTH * 4.1

    # Two large chunks make few loops, which compile sooner.
    @parameterized.named_parameters(
        ("gradients", 1, with_gradients, {}),
        ("tangent", 1, along_hidden, {"chunk_size": 8192}),
        ("each_token", 1, lambda loss: loss, {"chunk_size": 8192, "reduction": "none"}),
        ("both_passes", 2, with_gradients, {"chunk_size": 8192, "reduction": "none"}),
    )
    def test_skipping_tokens_takes_one_wait_a_pass(self, waits, transformed, options):
        types = ((10240, DEPTH), BF16), ((CLASSES, DEPTH), BF16), ((10240,), np.int32)
        loss = functools.partial(jaxlp.linear_cross_entropy, **options)
        skipping = compile_for_one(transformed(loss), *types)
        plain = compile_for_one(transformed(functools.partial(loss, ignore_index=None)), *types)
        self.assertEqual((host_waits(skipping), host_waits(plain)), (waits, 0))
        scratch = [program.memory_analysis().temp_size_in_bytes for program in (skipping, plain)]
        self.assertLessEqual(scratch[0], 1.1 * scratch[1])
        for scatter in re.findall(r".* scatter\(.*", skipping.as_text()):
            self.assertIn("unique_indices=true", scatter)

    @parameterized.parameters("vd", "dv")
    def test_sampled_gradients_take_one_product_and_no_f32_head(self, layout):
        def loss(*x):
            options = {"gradient_samples": 256, "key": jax.random.key(0), "layout": layout}
            return jaxlp.linear_cross_entropy(*x, ignore_index=None, **options)

        kernels = {"softmax_with_gradient", "sparsify", "pool_rows", "sum_rows"}
        kernels |= {"gather"} if layout == "dv" else set()
        head = (CLASSES, DEPTH) if layout == "vd" else (DEPTH, CLASSES)
        types = ((TOKENS, DEPTH), BF16), (head, BF16), ((TOKENS,), np.int32)
        text = self.check(kernels, 5 * 2**29, jax.value_and_grad(loss, (0, 1)), *types).as_text()
        self.assertLen(re.findall(r' dot\(|target="__cublas', text), 1)
        self.assertNotIn("f32[{},{}]".format(*head), text)

    def test_hessian_product_of_an_unaligned_head(self):
        product = with_tangent(jax.grad(tied_loss))
        table, ids = ((50257, 768), BF16), ((TOKENS,), np.int32)
        kernels = {f"softmax_{name}" for name in ("with_tangent", "gradient", "curvature")}
        kernels |= {"gather", "sum_rows"}
        self.check(kernels, 2 * TOKENS * 50257 * 2, product, table, ids, table)

    @parameterized.product(
        specs=[(P("x"), P()), (P(), P("x")), (P("x"), P("y"))],
        kind=[AxisType.Auto, AxisType.Explicit],
    )
    def test_eight_devices(self, specs, kind):
        mesh = jax.sharding.Mesh(np.reshape(devices(), (4, 2)), ("x", "y"), axis_types=(kind, kind))
        ids, table = (jax.NamedSharding(mesh, spec) for spec in specs)
        types = (
            jax.ShapeDtypeStruct((CLASSES, 256), BF16, sharding=table),
            jax.ShapeDtypeStruct((TOKENS,), np.int32, sharding=ids),
        )
        compiled = (
            jax.jit(jax.value_and_grad(tied_loss), out_shardings=(None, table))
            .lower(*types)
            .compile()
        )
        loss = {"softmax_with_gradient"} if specs[1] == P() else {"softmax", "softmax_gradient"}
        self.assertEqual(support.kernels_in(compiled.as_text()), {*loss, "gather", "sum_rows"})
        transfers = hlo.transfers(compiled)
        # With so few tokens, the lookup's gradient gathers its rows in place of a second sum.
        splits_tokens = specs[0] != P()
        kinds = {"all-reduce", "all-gather"} if splits_tokens else {"all-reduce"}
        self.assertEqual({t.kind for t in transfers}, kinds)
        self.assertLessEqual(max((t.size for t in transfers if t.in_loop), default=0), 3 * 512)
        large = [t.kind for t in transfers if t.size > 2 * TOKENS * 256]
        self.assertEqual(large, ["all-reduce"] if splits_tokens else [])

    def test_card_without_code_warns_and_takes_jax_numpy(self):
        partitioning.warn_once.cache_clear()
        with (
            absltest.mock.patch.object(backends.cuda, "variant", "100-real"),
            self.assertWarnsRegex(RuntimeWarning, "compute capability 9.0"),
        ):
            self.check([], 2**20, jax.grad(tied_loss), ((97, 8), BF16), ((5,), np.int32))

    def test_without_cuda_kernels_warns_once_and_takes_jax_numpy(self):
        partitioning.warn_once.cache_clear()
        types = ((99, 8), BF16), ((5,), np.int32)
        with absltest.mock.patch.object(backends, "cuda", None):
            with self.assertWarnsRegex(RuntimeWarning, "JAXLP_CUDA=pypi pip install") as caught:
                self.check([], 2**20, jax.grad(tied_loss), *types)
            self.assertLen(caught.warnings, 1)


if __name__ == "__main__":
    absltest.main()
