"""What lookups and bags must not cost: dense gradients, scratch, XLA code and launches."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core import backends
from tests import oracle, support
from tests.compiler import AS_FOR_USERS
from tests.support import BF16, F32

MIB = 2**20
TABLE = jax.ShapeDtypeStruct((50000, 128), F32)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile(AS_FOR_USERS)


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def gradient(lookup, rows):
    """From the cotangent and the ids."""

    def pull(cotangent, ids):
        table = jnp.zeros((rows, cotangent.shape[-1]), cotangent.dtype)
        return jax.vjp(lambda t: lookup(t, ids), table)[1](cotangent)[0]

    return pull


def one_by_one(table, ids):
    return jnp.stack([jaxlp.embedding(table, each, padding_idx=7) for each in ids])


def in_a_scan(table, ids):
    return jax.lax.map(lambda each: jaxlp.embedding(table, each, padding_idx=7), ids)


class CostsTest(support.TestCase):
    @parameterized.parameters((one_by_one, 16), (in_a_scan, 64))
    def test_lookups_in_one_table_share_one_gradient(self, lookups, count):
        rows, width = TABLE.shape
        ids = self.rng.choice(np.int32([-1, 0, 7, 8, 31_000, rows - 1, rows]), (count, 32))
        cotangent = self.normal((count, 32, width), mean=1)
        program = compiled(gradient(lookups, rows), cotangent, ids)
        self.assertIn("sum_rows", support.kernels_in(program.as_text()))
        self.assertLess(scratch(program), TABLE.size * 4 / 2)
        self.assertNotRegex(program.as_text(), rf"f32\[{rows},{width}\]\S* (add|copy)\(")
        self.assert_close(
            program(cotangent, ids), oracle.embedding_gradient(cotangent, ids, rows, 7)
        )

    @parameterized.product(mode=("sum", "mean", "max"), ragged=(False, True))
    def test_bags_take_little_scratch_on_a_cpu(self, mode, ragged):
        if support.ON_EMULATOR or jax.default_backend() != "cpu":
            self.skipTest("CUDA lists the entries")
        table, ids = jax.ShapeDtypeStruct((10**6, 128), BF16), np.zeros((8192, 32), np.int32)
        bags = (ids.ravel(), np.zeros(8193, np.int32)) if ragged else (ids,)
        program = compiled(functools.partial(jaxlp.embedding_bag, mode=mode), table, *bags)
        winners = 8192 * 128 * 4 if mode == "max" else 0
        self.assertLess(scratch(program) - winners, 0.6 * MIB)

    def test_exported_bags_keep_their_scratch_and_give_the_same_bits(self):
        table, ids = self.normal((50, 24)), self.integers(9000, 50)
        arguments = table, ids, np.int32([0, 5, 300, 4000, 9000])
        pool = jax.jit(jaxlp.embedding_bag)
        exported = jax.export.export(pool, disabled_checks=jaxlp.export_checks())(*arguments)
        self.assertIn("@jaxlp_pool_rows(", exported.mlir_module())
        self.assert_same(exported.call(*arguments), pool(*arguments))

    @parameterized.parameters("sum", "mean")
    def test_weighted_bags_hold_no_array_of_all_the_rows(self, mode):
        def loss(table, weights, ids):
            options = {"weights": weights, "mode": mode, "scale_grad_by_freq": True}
            return (jaxlp.embedding_bag(table, ids, **options) ** 2).sum()

        table, ids = jax.ShapeDtypeStruct((1000, 256), BF16), np.zeros((64, 4096), np.int32)
        program = compiled(jax.grad(loss, (0, 1)), table, np.ones(ids.shape, F32), ids)
        self.assertLess(scratch(program), ids.size * 256 * 2 / 4)

    def test_max_bags_hold_no_array_of_all_the_rows(self):
        def step(table, ids):
            pooled, pull = jax.vjp(lambda t: jaxlp.embedding_bag(t, ids, mode="max"), table)
            return pull(pooled)

        table, ids = jax.ShapeDtypeStruct((50000, 128), BF16), np.zeros((8192, 32), np.int32)
        self.assertLess(scratch(compiled(step, table, ids)), ids.size * 128 * 2 / 2)

    def test_max_norm_holds_no_array_of_all_the_rows(self):
        table, ids = jax.ShapeDtypeStruct((50000, 512), BF16), np.zeros((8192, 32), np.int32)
        for lookup in (jaxlp.embedding, jaxlp.embedding_bag):
            program = compiled(lambda t, i, lookup=lookup: lookup(t, i, max_norm=1), table, ids)
            self.assertLess(scratch(program), ids.size * 512 * 2 / 8)

    @parameterized.parameters(jaxlp.embedding, jaxlp.embedding_bag)
    def test_examples_count_their_ids_without_a_table_each(self, lookup):
        def loss(table, ids):
            return jax.vmap(lambda own: lookup(table, own, scale_grad_by_freq=True))(ids).sum()

        table, ids = jax.ShapeDtypeStruct((2**20, 16), F32), np.zeros((512, 128), np.int32)
        self.assertLess(scratch(compiled(jax.grad(loss), table, ids)), 16 * MIB)

    def test_set_rows_does_not_sort_many_ids(self):
        has_kernel = "jaxlp_set_rows" in backends.cpu.handlers and jax.default_backend() == "cpu"
        counts = (10**7 if has_kernel else 2 * 10**5), 10**5
        table, values = (jax.ShapeDtypeStruct((rows, 16), F32) for rows in counts)
        write = jax.jit(jaxlp.set_rows, donate_argnums=0)
        program = write.lower(table, np.zeros(10**5, np.int32), values).compile(AS_FOR_USERS)
        self.assertNotRegex(program.as_text(), r"jaxlp_distinct| sort\(")
        self.assertLess(scratch(program), 2 * MIB)

    def test_gradient_of_a_narrow_table_marks_no_rows(self):
        pull = gradient(jaxlp.embedding, 4 * MIB)
        self.assertLess(scratch(compiled(pull, np.ones((64, 1), BF16), np.arange(64))), MIB)

    @parameterized.parameters("sum", "mean", "sqrtn", "max")
    def test_ragged_bags_are_one_custom_call(self, mode):
        def pool(table, ids, offsets):
            return jaxlp.embedding_bag(table, ids, offsets, mode=mode, padding_idx=-1)

        program = compiled(pool, TABLE, np.zeros((2, 99), np.int32), np.zeros((2, 9), np.int32))
        steps = set(re.findall(r" ([a-z-]+)\(", program.as_text().partition("ENTRY")[2]))
        free = {"parameter", "constant", "get-tuple-element", "bitcast"}
        self.assertEqual(steps - free, {"custom-call"})


@absltest.skipUnless(support.ON_EMULATOR, "only the emulator counts CUDA's launches")
class LaunchesTest(support.TestCase):
    def launches(self, function, *arguments):
        backends.cpu.fix_placement()  # Misaligned rows take more.
        self.addCleanup(backends.cpu.vary_placement)
        before = backends.cpu.launches()
        jax.block_until_ready(jax.jit(function)(*arguments))
        return backends.cpu.launches() - before

    def test_gradient_of_16384_ids(self):
        cotangent, ids = self.normal((16384, 8), BF16), self.integers(16384, 50257)
        self.assertEqual(self.launches(gradient(jaxlp.embedding, 50257), cotangent, ids), 3)

    def test_ragged_bags_take_as_many_as_fixed_ones(self):
        table, ids = self.normal((9, 8), BF16), self.integers((300, 4), 9)
        self.assertEqual(self.launches(jaxlp.embedding_bag, table, ids), 3)
        self.assertEqual(self.launches(jaxlp.embedding_bag, table, ids.ravel(), np.arange(300)), 3)

    def test_a_step_has_no_team_for_each_id(self):
        """A team has 16 lanes here, and all the launches have about 10 threads for each id."""
        tables = jaxlp.TableSet({"t": (9, 128)}, optimizer=jaxlp.optim.sgd(1), dtype=F32)
        state = tables.from_arrays({"t": self.normal((9, 128))})
        batch, gradients = {"t": self.integers((64, 1024), 9)}, {"t": self.normal((64, 128))}
        before = backends.cpu.launched_threads()
        self.launches(tables.update, state, batch, gradients)
        self.assertLess(backends.cpu.launched_threads() - before, 12 * batch["t"].size)


if __name__ == "__main__":
    absltest.main()
