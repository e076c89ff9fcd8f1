"""What compiled programs cost under each transformation: their scratch, and their matrix products.

These only compile. variants_test.py runs those with a head again, with XLA's products.
"""

import dataclasses
import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import support
from tests.compiler import AS_FOR_USERS
from tests.operations.jobs import JOBS, linear_job, logits_job
from tests.support import BF16, F16, F32

MIB = 2**20
# Room for the kernels' working blocks, and for arrays with a few values a token or an id.
BLOCKS = (4 + 2 * os.cpu_count()) * MIB
BYTES_AN_INDEX = 48
EXAMPLES = 8


def value(function, moving):
    return function


def gradients(function, moving):
    def run(x):
        def total(moved):
            result = function(x | moved).astype(F32)
            return (result**2).sum() if result.ndim else result

        return jax.grad(total)({name: x[name] for name in moving})

    return run


def value_and_gradients(function, moving):
    return lambda x: jax.value_and_grad(lambda y: function(x | y))({n: x[n] for n in moving})


def tangent(function, moving):
    def run(x):
        point = {name: x[name] for name in moving}
        return jax.jvp(lambda moved: function(x | moved), (point,), (x["direction"],))

    return run


def hessian_product(function, moving):
    return tangent(gradients(function, moving), moving)


def reverse_hessian_product(function, moving):
    def along(x):
        found = gradients(function, moving)(x)
        return sum((found[name] * x["direction"][name]).sum(dtype=F32) for name in moving)

    return lambda x: jax.grad(lambda moved: along(x | moved))({name: x[name] for name in moving})


def third_order(function, moving):
    def second(x):
        return hessian_product(function, moving)(x)[1]

    return lambda x: tangent(lambda y: second(y | {"direction": x["other"]}), moving)(x)[1]


def scanned(function, names):
    return lambda x: jax.lax.map(lambda each: function(x | each), {n: x[n] for n in names})


def mapped(function, names):
    return lambda x: jax.vmap(lambda each: function(x | each))({n: x[n] for n in names})


def shifted(x, step):
    return x | {"labels": x["labels"] + step}


def compiled(job, function, transformation, over=None, names=(), examples=EXAMPLES):
    """`over` first repeats the function for several examples of the arguments `names`."""
    types = dict(job.types)
    for name in names:
        types[name] = jax.ShapeDtypeStruct((examples, *types[name].shape), types[name].dtype)
    types["direction"] = types["other"] = {name: types[name] for name in job.moving}

    def once(x):
        return function(**{name: x[name] for name in job.types})

    repeated = over(once, names) if over else once
    return jax.jit(transformation(repeated, job.moving)).lower(types).compile(AS_FOR_USERS)


def scratch(job, *how, plain=False, **options):
    program = compiled(job, job.plain if plain else job.function, *how, **options)
    return program.memory_analysis().temp_size_in_bytes


def product_lines(program):
    return re.findall(r'(?: dot\(|target="jaxlp_head_product").*', program.as_text())


def products(program):
    return len(product_lines(program))


class CostTestCase(support.TestCase):
    def assert_no_larger(self, job, *how, share=1.0, **options):
        plain = scratch(job, *how, plain=True, **options)
        indices = sum(t.size for t in job.types.values() if t.dtype == np.int32)
        examples = options.get("examples", EXAMPLES) if len(how) > 1 else 1
        limit = share * plain + BLOCKS + BYTES_AN_INDEX * indices * examples
        self.assertLessEqual(scratch(job, *how, **options) / MIB, limit / MIB)


def cases(names, variants):
    return parameterized.named_parameters(
        (f"{name}_{getattr(variant, '__name__', variant)}", JOBS[name], variant)
        for name in names
        for variant in variants(name)
    )


def mappable(name):
    """The other functions of a head differ from the first only in what they keep."""
    return ["hidden"] if name.startswith(("linear_loss_", "head_")) else JOBS[name].types


class ScratchTest(CostTestCase):
    @cases(JOBS, lambda _: [value, gradients, tangent, hessian_product])
    def test_no_more_than_plain_jax(self, job, transformation):
        self.assert_no_larger(job, transformation)

    @cases([name for name in JOBS if name != "fisher_product"], mappable)
    def test_vmap(self, job, argument):
        widens = jax.__version_info__[:2] == (0, 11) and not support.product_kernels()
        if widens and "_of_few_tokens" in self.id():  # docs/performance.md lists this loss.
            self.skipTest("this XLA widens the logits' gradient for the head's product")
        # XLA gives all of that plain value to one library call, whose memory it does not report.
        is_hidden = "soft_targets" in self.id()
        for transformation in [gradients] if is_hidden else [value, gradients]:
            self.assert_no_larger(job, transformation, mapped, [argument])

    @parameterized.parameters("logits", "other_logits")
    def test_vmap_of_a_fisher_product(self, argument):
        """XLA may give all of the plain one to a library call, whose memory it does not report."""
        job = JOBS["fisher_product"]
        # In f32, because jax 0.10 widens a bf16 array that a loop takes slices of.
        job = dataclasses.replace(job, types={n: t.update(dtype=F32) for n, t in job.types.items()})
        array = job.types["logits"].size * F32.itemsize
        # The loop's slices, and then the product and its cotangent for all the examples.
        self.assertLessEqual(scratch(job, value, mapped, [argument]), 3 * array + BLOCKS)
        self.assertLessEqual(
            scratch(job, gradients, mapped, [argument]), (2 * EXAMPLES + 8) * array
        )

    @cases([name for name in JOBS if "labels" in JOBS[name].types], lambda _: [gradients])
    def test_scan(self, job, transformation):
        names = [name for name in job.types if name not in ("head", "bias")]
        self.assert_no_larger(job, transformation, scanned, names)

    def test_jacobians_do_not_copy_the_logits(self):
        """In f32, because jax 0.10 widens a bf16 array that a loop takes slices of."""
        logits, labels = jax.ShapeDtypeStruct((512, 32000), F32), np.zeros(512, np.int32)
        tangents = jax.ShapeDtypeStruct((EXAMPLES, *logits.shape), F32)

        def columns_and_rows(logits, labels, tangents):
            _, push = jax.linearize(lambda x: jaxlp.cross_entropy(x, labels), logits)
            slopes = jax.vmap(push)(tangents)
            return jax.vmap(jax.linear_transpose(push, logits))(slopes)

        program = jax.jit(columns_and_rows).lower(logits, labels, tangents).compile(AS_FOR_USERS)
        self.assertLess(program.memory_analysis().temp_size_in_bytes, tangents.size * 4 / 2)


class LinearLossTest(CostTestCase):
    def test_gradient_of_a_mapped_loss_takes_under_half(self):
        job = linear_job(128, 1024, 32000)
        self.assert_no_larger(job, gradients, mapped, ["hidden", "labels"], examples=32, share=0.5)

    def test_gradient_of_a_scanned_loss(self):
        job = linear_job(128, 1024, 32000)
        self.assert_no_larger(job, gradients, scanned, ["hidden", "labels"], examples=32)

    def test_biases_share_one_master_head(self):
        job = linear_job(64, 512, 32000, F32, more={"bias": (32000,)})
        self.assert_no_larger(job, value, mapped, ["bias", "hidden", "labels"], examples=16)

    def test_padding_costs_nothing_forward(self):
        padded, whole = (linear_job(4096, 768, 50304, num_classes=k) for k in (50257, None))
        self.assertLessEqual(scratch(padded, value), scratch(whole, value) + MIB)

    @parameterized.parameters(
        (value, 2**29),
        (gradients, 2**29),
        (tangent, 2**29),
        (hessian_product, 2**31),
        (reverse_hessian_product, 2**31),
        (third_order, 2**31),
    )
    def test_scratch_is_flat_in_the_tokens(self, transformation, limit):
        few, many = (scratch(linear_job(n, 256, 131072), transformation) for n in (16384, 65536))
        self.assertLessEqual(many, limit)
        # Only f32 arrays shaped like `hidden` grow, a few at each order.
        self.assertLessEqual(many - few, (65536 - 16384) * 256 * 4 * 6)

    @parameterized.parameters(BF16, F32)
    def test_tangent_holds_nothing_of_the_heads_size(self, head_dtype):
        job = linear_job(1024, 2048, 32000, head_dtype, chunk_size=128)
        head_bytes = 32000 * 2048 * 2
        # XLA's products need a master head and its tangent rounded beforehand, as plain JAX's do.
        rounded = 2 * head_bytes if head_dtype == F32 and not support.product_kernels() else 0
        self.assertLess(scratch(job, tangent), rounded + head_bytes / 2 + BLOCKS)

    @parameterized.product(dtype=[BF16, F16, F32], tokens=[20, 200])
    def test_number_of_products(self, dtype, tokens):
        job = linear_job(tokens, 32, 48, dtype, chunk_size=8)
        hidden = jax.ShapeDtypeStruct((tokens, 32), dtype)
        job = dataclasses.replace(job, types=job.types | {"hidden": hidden})
        frozen_head = dataclasses.replace(job, moving=("hidden",))

        def count(job, transformation):
            return products(compiled(job, job.function, transformation))

        self.assertEqual(count(job, value), 1)
        self.assertEqual(count(frozen_head, gradients), 2)
        self.assertEqual(count(job, gradients), 3)
        self.assertEqual(count(job, tangent), 3)
        if dtype != F16:
            self.assertLessEqual(count(job, hessian_product), 10)
            self.assertLessEqual(count(job, reverse_hessian_product), 10)
            self.assertLessEqual(count(job, third_order), 14)

    @parameterized.parameters(
        (jax.checkpoint, 4),  # Its value, and then one pass for the gradients.
        (lambda f: lambda x: jax.lax.cond(x["labels"][0] > 0, f, lambda _: 0.0, x), 3),
        # A loop finds no gradient early, since it would keep one for each turn.
        (lambda f: lambda x: jax.lax.fori_loop(0, 3, lambda i, s: s + f(shifted(x, i)), 0.0), 4),
    )
    def test_both_modes_stay_fused_under_control_flow(self, wrap, in_reverse):
        job = linear_job(200, 32, 48, chunk_size=8)

        def forward(function, moving):
            return tangent(wrap(function), moving)

        def reverse(function, moving):
            return value_and_gradients(wrap(function), moving)

        self.assertEqual(products(compiled(job, job.function, forward)), 3)
        self.assertEqual(products(compiled(job, job.function, reverse)), in_reverse)


class PostTrainingTest(CostTestCase):
    @parameterized.parameters(("log_probs", 2**29), ("divergence", 2**30), ("own_loss", 2**30))
    def test_gradients_are_flat_in_the_tokens(self, function, limit):
        few, many = (
            scratch(logits_job(function, n, 131072, 256), gradients) for n in (16384, 65536)
        )
        self.assertLessEqual(many, limit)
        self.assertLessEqual(many - few, (65536 - 16384) * 256 * 4 * 2)

    @parameterized.parameters(10**6, 10**7)
    def test_top_k_tiles_the_classes_and_sorts_no_row(self, classes):
        job = logits_job("top_k", 4096, classes, depth=64)
        program = compiled(job, job.function, value)
        self.assertLessEqual(program.memory_analysis().temp_size_in_bytes, 2**29)
        self.assertNotRegex(program.as_text(), r"\d{4}\]\S*\)? sort\(")
        # A chunk has as many tokens at any size, so the time is linear.
        tiles = re.findall(r"f32\[(\d+),32768\]", program.as_text())
        self.assertGreaterEqual(max(map(int, tiles)), 1024)

    @parameterized.product(function=["log_probs", "divergence", "top_k"], tokens=[20, 200])
    def test_number_of_products(self, function, tokens):
        job = logits_job(function, tokens, 48, depth=32, k=5)
        self.assertBetween(products(compiled(job, job.function, gradients)), 3, 4)

    def test_products_of_a_users_loss(self):
        def count(job, transformation):
            return products(compiled(job, job.function, transformation))

        def own(hidden, head, labels):
            logits = jaxlp.Logits(hidden, head, chunk_size=8)
            return jaxlp.map_logits(jaxlp.cross_entropy, logits, labels, reduction="mean")

        for tokens in (20, 200):
            job = dataclasses.replace(linear_job(tokens, 32, 48), function=own)
            self.assertEqual(count(job, value_and_gradients), 3)
            self.assertEqual(count(job, tangent), 3)
            self.assertEqual(count(logits_job("own_loss", tokens, 48, 32), value_and_gradients), 4)
            self.assertEqual(count(logits_job("fisher_product", tokens, 48, 32), value), 5)

    @parameterized.product(layout=["vd", "dv"], head_dtype=[BF16, F32], tokens=[1, 8192])
    def test_take_holds_neither_rows_for_each_token_nor_a_head(self, layout, head_dtype, tokens):
        def take(hidden, head, ids):
            return jaxlp.Logits(hidden, head, layout=layout).take(ids)

        job = logits_job("take", tokens, 128256, 2048)
        head = jax.ShapeDtypeStruct((128256, 2048)[:: 1 if layout == "vd" else -1], head_dtype)
        job = dataclasses.replace(job, function=take, types=job.types | {"head": head})
        self.assertLessEqual(scratch(job, gradients), 256 * MIB)

    def test_masks_take_little_more_than_a_chunk_of_their_bits(self):
        def masked(hidden, head, labels, allowed, excluded):
            logits = jaxlp.Logits(hidden, head, allowed=allowed, excluded=excluded)
            return jaxlp.cross_entropy(logits, labels)

        job = linear_job(16384, 256, 131072)
        shapes = {"allowed": (16384, 4096), "excluded": (16384, 100)}
        masks = {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in shapes.items()}
        with_masks = dataclasses.replace(job, function=masked, types=job.types | masks)
        self.assertLessEqual(scratch(with_masks, gradients), scratch(job, gradients) + 16 * MIB)

    @parameterized.named_parameters(
        ("take", lambda z, ids: z.take(ids[:, :256]), [(8192, 64), (128256, 64)], (8192, 1000), 64),
        ("shared", lambda z, _: jaxlp.log_probs(z).lse, [(8192, 64), (128256, 64)], (30000,), 256),
        ("top_k", lambda z, _: jaxlp.top_k(z, 4), [(8192, 32768)], (8192, 10), 128),
    )
    def test_excluded_ids_make_no_large_array(self, function, shapes, excluded, mebibytes):
        def run(arrays, ids):
            return function(jaxlp.Logits(*arrays, excluded=ids), ids)

        arrays = [jax.ShapeDtypeStruct(shape, F32) for shape in shapes]
        program = (
            jax.jit(run)
            .lower(arrays, jax.ShapeDtypeStruct(excluded, np.int32))
            .compile(AS_FOR_USERS)
        )
        limit = mebibytes * MIB + BLOCKS
        self.assertLessEqual(program.memory_analysis().temp_size_in_bytes, limit)

    def test_chunks_shrink_with_a_users_intermediates(self):
        def pairs(hidden, head, labels):
            def loss(z):
                return jnp.sort(z[:, None] - z[None], axis=None)[1]

            return jaxlp.map_logits(loss, jaxlp.Logits(hidden, head), reduction="sum")

        job = dataclasses.replace(linear_job(4096, 16, 1024), function=pairs)
        self.assertLessEqual(scratch(job, value), 2**30)  # All the tokens would take 16 GiB.


class CliffsTest(CostTestCase):
    def scratch_of(self, function, *types):
        return (
            jax.jit(function)
            .lower(*types)
            .compile(AS_FOR_USERS)
            .memory_analysis()
            .temp_size_in_bytes
        )

    def floats(self, *shapes, dtype=BF16):
        return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]

    @parameterized.product(tokens=[1, 8, 64], layout=["vd", "dv"], dtype=[BF16, F32])
    def test_few_tokens_copy_no_head(self, tokens, layout, dtype):
        types = self.floats(
            (tokens, 768), (50257, 768)[:: 1 if layout == "vd" else -1], dtype=dtype
        )

        def plain(hidden, head):
            return jnp.einsum(f"td,{layout}->tv", hidden, head, preferred_element_type=F32)

        by_xla = 0 if support.product_kernels() else self.scratch_of(plain, *types)
        limit = by_xla + 2 * tokens * 50257 * 4 + BLOCKS
        for function in (jaxlp.Logits.dense, functools.partial(jaxlp.top_k, k=50)):

            def run(*arrays, function=function):
                return function(jaxlp.Logits(*arrays, layout=layout, num_classes=50000))

            self.assertLessEqual(self.scratch_of(run, *types), limit)

    def test_heads_of_two_widths_are_not_copied(self):
        def divergence(hidden, *heads):
            return jaxlp.divergence(*(jaxlp.Logits(hidden, x, num_classes=128000) for x in heads))

        types = self.floats((8, 1024), (128000, 1024), (128256, 1024), dtype=F32)
        self.assertLessEqual(self.scratch_of(divergence, *types), 3 * 8 * 128256 * 4 + BLOCKS)

    @parameterized.product(tokens=[64, 8192], wrap=[False, True])
    def test_scratch_is_flat_in_the_turns_of_a_scan(self, tokens, wrap):
        job = linear_job(tokens, 512, 32000)
        job = dataclasses.replace(job, function=jax.jit(job.function) if wrap else job.function)
        few, many = (
            scratch(job, gradients, scanned, ["hidden", "labels"], examples=n) for n in (4, 16)
        )
        # Only arrays shaped like `hidden` grow.
        self.assertLessEqual(many - few, (16 - 4) * tokens * 512 * 4 * 2)

    def test_gradient_inside_a_scan_is_still_early(self):
        job = linear_job(200, 32, 48, chunk_size=8)

        def accumulated(function, moving):
            return scanned(value_and_gradients(jax.jit(function), moving), ["hidden", "labels"])

        types = job.types | {
            n: jax.ShapeDtypeStruct((2, *job.types[n].shape), job.types[n].dtype)
            for n in ("hidden", "labels")
        }
        step = accumulated(lambda x: job.function(**x), job.moving)
        self.assertEqual(products(jax.jit(step).lower(types).compile(AS_FOR_USERS)), 3)

    @parameterized.parameters(None, 8)
    def test_mapped_tangents_share_the_logits(self, chunk_size):
        """Two products are left in the loop over the directions."""
        point = self.floats((200, 32), (48, 32))
        loss = functools.partial(jaxlp.linear_cross_entropy, chunk_size=chunk_size)

        def slopes(point, labels, *tangents):
            return jax.vmap(lambda *d: jax.jvp(lambda *x: loss(*x, labels), point, d))(*tangents)

        labels, tangents = np.zeros(200, np.int32), self.floats((16, 200, 32), (16, 48, 32))
        program = jax.jit(slopes).lower(tuple(point), labels, *tangents).compile(AS_FOR_USERS)
        depths = sorted(line.count("while/body") for line in product_lines(program))
        self.assertEqual(depths, [depths[0], depths[0] + 1, depths[0] + 1])

    @parameterized.parameters(jaxlp.cross_entropy, lambda *x: jaxlp.log_probs(*x).values)
    def test_mapped_ids_share_one_softmax(self, function):
        (logits,), ids = self.floats((64, 50257)), np.zeros((64, 64), np.int32)
        text = (
            jax.jit(jax.vmap(function, (None, 0)))
            .lower(logits, ids)
            .compile(AS_FOR_USERS)
            .as_text()
        )
        self.assertEqual(text.count('target="jaxlp_softmax"'), 1)
        self.assertNotIn(" while(", text)
        self.assertNotIn("64,64,50257", text)

    def test_mapped_heads_need_no_total_for_all_the_tokens(self):
        job = linear_job(100_000, 1024, 10)
        self.assert_no_larger(job, gradients, mapped, ["head"])

    @parameterized.parameters(1, 4)
    def test_one_gradient_without_dead_code_elimination(self, divisor):
        (logits,), labels = self.floats((512, 32000)), np.zeros(512, np.int32)

        def loss(*x):
            found = jaxlp.cross_entropy(*x)
            return found if divisor == 1 else found / divisor

        step = (
            jax.jit(jax.value_and_grad(loss), keep_unused=True)
            .lower(logits, labels)
            .compile(AS_FOR_USERS)
        )
        self.assertLessEqual(step.memory_analysis().temp_size_in_bytes, BLOCKS)
        self.assertLen(re.findall(r'target="jaxlp_softmax\w*_gradient"', step.as_text()), 1)


if __name__ == "__main__":
    absltest.main()
