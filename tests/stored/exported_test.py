"""Functions that an earlier release exported must go on loading, and giving the right results.

Each folder's make.py shows its functions.
A failure here is never mended by exporting them again.
"""

import contextlib
import functools
import os
import pathlib
import re

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core import backends
from tests import oracle, quantized_oracle, sample_oracle, sampling, support
from tests.stored.version1.make import LOSS_OPTIONS, PADDING
from tests.stored.version2 import make as version2
from tests.stored.version2 import make_logits as logits2
from tests.stored.version3 import make as version3
from tests.stored.version3 import make_generating as generating3
from tests.stored.version3 import make_quantized as quantized3
from tests.support import BF16, F16, F32

VERSION1 = pathlib.Path(__file__).with_name("version1")
RELEASED_TARGETS = {
    "cross_entropy_statistics",
    "cross_entropy_tangent",
    "cross_entropy_gradient",
    "gather",
    "sum_rows",
    "add_rows",
    "dot_rows",
    "distinct",
}
LABELS = np.array([0, 36, -100, 5, 5, 20], np.int32)


def load(name, folder=VERSION1):
    return jax.export.deserialize(bytearray((folder / f"{name}.bin").read_bytes()))


class Version1Test(support.TestCase):
    def loss_case(self):
        logits = self.normal((6, 40), scale=6)
        class_weights = self.rng.uniform(0.5, 2, 37).astype(F32)
        exact = oracle.CrossEntropy(logits, LABELS, class_weights=class_weights, **LOSS_OPTIONS)
        return logits, class_weights, exact

    def test_together_they_name_every_released_target(self):
        functions = [load(path.stem) for path in VERSION1.glob("*.bin")]
        programs = "".join(function.mlir_module() for function in functions)
        self.assertEqual(support.kernels_in(programs), RELEASED_TARGETS)
        self.assertEqual({function.platforms for function in functions}, {("cpu", "cuda")})
        self.assertNotIn(".py", programs)

    def test_loss_and_its_stored_vjp(self):
        logits, class_weights, exact = self.loss_case()
        loss, gradient = jax.value_and_grad(load("loss").call)(logits, LABELS, class_weights)
        self.assert_close(loss, exact.loss, dtype=F32)
        self.assert_close(gradient, exact.gradient(), dtype=F32)

    def test_loss_tangent(self):
        logits, class_weights, exact = self.loss_case()
        tangent = self.uphill(exact.gradient())
        loss, slope = load("loss_tangent").call(logits, tangent, LABELS, class_weights)
        self.assert_close(loss, exact.loss)
        self.assert_close(slope, (exact.gradient() * tangent).sum())

    def test_loss_with_aux_and_symbolic_sizes(self):
        function = load("loss_with_aux")
        for tokens, classes in ((2, 37), (6, 3000)):
            logits = self.normal((tokens, classes), BF16, scale=3)
            exact = oracle.CrossEntropy(logits, LABELS[:tokens], reduction="none")
            losses, aux = function.call(logits, LABELS[:tokens])
            self.assert_close(losses, exact.loss)
            self.assert_close(aux.nll, exact.nll)
            self.assert_close(aux.lse, exact.lse)
            self.assert_same(aux.argmax, exact.argmax)

    def test_linear_loss_with_a_narrower_gradient(self):
        function = load("linear_loss")
        narrowing = re.compile(r"@jaxlp_cross_entropy_gradient.*: \(tensor<\w+f32>.* -> .*bf16>")
        self.assertRegex(function.mlir_module(), narrowing)
        arguments = self.normal((6, 16), BF16), self.normal((40, 16), scale=0.2), self.normal(40)
        exact = oracle.LinearCrossEntropy(*arguments, LABELS)
        loss, gradients = function.call(*arguments, LABELS)
        self.assert_close(loss, exact.loss)
        for gradient, expected in zip(gradients, exact.gradients(), strict=True):
            self.assert_product(gradient, expected, BF16)

    def test_lookup_and_gradient_with_symbolic_sizes(self):
        function = load("lookup")
        for rows, width, count in ((5, 3, 9), (600, 16, 200)):
            table = self.normal((rows, width), F16)
            ids = self.integers(count, rows)
            ids[:2] = PADDING, rows
            cotangent = self.normal((count, width), F16)
            values, gradient = function.call(table, ids, cotangent)
            self.assert_same(values, oracle.embedding(table, ids, PADDING))
            self.assert_close(gradient, oracle.embedding_gradient(cotangent, ids, rows), dtype=F16)

    def test_weighted_bags_and_gradients(self):
        table = self.normal((20, 8))
        weights = self.normal(100)
        ids = self.integers(100, 21) - 1
        offsets = np.array([0, 3, 3, 90, 98], np.int32)
        cotangent = self.normal((4, 8))
        bounds = oracle.bounds_of(ids, offsets)
        exact = oracle.Bags(table, ids, bounds, weights, padding_idx=PADDING)
        results = load("bags").call(table, weights, ids, offsets, cotangent)
        expected = exact.pooled, *exact.gradients(cotangent)
        for result, exact_result in zip(results, expected, strict=True):
            self.assert_close(result, exact_result, dtype=F32)

    @absltest.skipIf(os.environ.get("JAXLP_TEST_EMULATOR"), "only the CPU has jaxlp_distinct")
    def test_take_rows(self):
        table = self.normal((20, 8))
        ids = np.array([7, 3, PADDING, 7, 20, 19], np.int32)
        rows, values, local_ids = load("take_rows").call(table, ids)
        self.assert_same(rows, [3, 7, 19, 20, 20, 20])
        self.assert_same(values, oracle.embedding(table, rows, padding_idx=20))
        self.assert_same(local_ids, [1, 0, PADDING, 1, 6, 2])

    def test_add_rows_with_and_without_a_key(self):
        spacing = 2.0**-7  # Of bf16, between 1 and 2.
        table = np.ones((4, 512), BF16)
        rows = np.array([1, 3, 1, 4], np.int32)
        updates = np.full((4, 512), 3 / 8 * spacing, F32)
        exact = 1 + oracle.embedding_gradient(updates, rows, len(table))
        nearest, stochastic = load("add_rows").call(table, rows, updates, np.uint32(0))
        self.assert_same(nearest, exact.astype(BF16))
        errors = (oracle.f64(stochastic) - exact) / spacing
        self.assertLess(np.abs(errors).max(), 1)
        # One standard error of a row's mean is 0.02. Rounding to nearest is off by 0.25 or more.
        self.assertLess(np.abs(errors.mean(-1)).max(), 0.08)


class EveryVersionTest(support.TestCase):
    def test_every_portable_target_is_in_some_stored_function(self):
        paths = VERSION1.parent.glob("*/*.bin")
        programs = (load(path.stem, path.parent).mlir_module() for path in paths)
        targets = {name.removeprefix("jaxlp_") for name in backends.cpu.handlers}
        never_exported = {"head_product", "soft_targets_with_gradient", "divergence_with_gradient"}
        never_exported |= {"divergence_with_softmax", "pool_rows_on_cpu", "max_rows_on_cpu"}
        never_exported |= {"merge_tiles"}
        self.assertContainsSubset(targets - never_exported, support.kernels_in("".join(programs)))


class Version2Test(support.TestCase):
    @parameterized.named_parameters((f.__name__, f) for f in version2.FUNCTIONS)
    def test_values_and_derivatives(self, function):
        """The oracle is the reference in float64, which the other tests hold to NumPy."""
        arrays = self.normal((2, *version2.SHAPE))
        found = load(function.__name__, version2.FOLDER).call(*arrays)
        with jax.enable_x64():
            exact = functools.partial(version2.derivatives, function, jaxlp.reference)
            expected = jax.jit(exact)(*oracle.f64(arrays))
        for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            self.assert_close(*map(np.ravel, pair), allowance="f32 higher derivative")

    def test_logits_from_before_it_had_a_key(self):
        hidden, head = self.normal((3, 2)), self.normal((6, 2))
        found = load("logits", version2.FOLDER).call(jaxlp.Logits(hidden, head, **logits2.OPTIONS))
        exact = oracle.LinearCrossEntropy(hidden, head, 0, logits2.LABELS, **logits2.OPTIONS)
        self.assertEqual((found.softcap, found.key), (5.0, None))
        for pair in zip((found.x, found.head), exact.gradients(), strict=False):
            self.assert_close(*map(np.ravel, pair))


class Version3Test(sampling.TestCase):
    def test_sampled_gradients(self):
        point = [self.normal(shape, scale=0.7) for shape in version3.SHAPES]
        stored = load("sampled", version3.FOLDER)

        def gradients(key):
            return stored.call(
                jaxlp.Logits(*point, gradient_samples=8, key=jax.random.key_data(key))
            )

        exact = oracle.LinearCrossEntropy(*point, 0, version3.LABELS).gradients()[:2]
        self.assert_unbiased(sampling.for_each_key(gradients)(), exact)

    @parameterized.parameters(False, True)
    def test_draws_with_masks(self, split):
        hidden, head = (self.normal(shape) for shape in version3.SHAPES)
        masks = {"allowed": self.integers((6, 2), 2**31), "excluded": self.integers((6, 3), 40)}
        arguments = jax.random.PRNGKey(0), jaxlp.Logits(hidden, head, **masks)
        stored = load("split_draw" if split else "draw", version3.FOLDER)
        with jax.set_mesh(generating3.mesh()) if split else contextlib.nullcontext():
            drawn, taken = jax.jit(stored.call)(
                *jax.device_put(arguments, jax.P() if split else None)
            )

        z = sample_oracle.masked(oracle.f64(hidden) @ oracle.f64(head).T, **masks)
        for token, row in enumerate(z):
            kept = sample_oracle.survivors(row, top_k=generating3.MAX_KEPT, top_p=generating3.TOP_P)
            self.assert_same(np.asarray(drawn.kept)[token, : len(kept)], kept)
            self.assert_close(
                np.asarray(taken)[token],
                [*row[kept], *[-np.inf] * (generating3.MAX_KEPT - len(kept))],
            )
            place = list(kept).index(np.asarray(drawn.ids)[token])
            exact = oracle.Softmax(row[kept]).log_p[place]
            self.assert_close(np.asarray(drawn.filtered_log_probs)[token], exact)

    def test_quantized_head_and_table(self):
        ids, grid, rank = quantized3.IDS, quantized3.GRID, quantized3.RANK
        head = quantized_oracle.draw(self, quantized3.SHAPE, quantized_oracle.INT4, grid, grid)
        hidden, u, b, weights = map(self.normal, [(3, 6), (3, rank), (40, rank), 5])
        stored = load("quantized", version3.FOLDER)
        kernels = {"gather", "pool_rows", "max_rows", "shrink_rows", "sum_rows", "dot_rows"}
        self.assertContainsSubset(kernels, support.kernels_in(stored.mlir_module()))
        found = stored.call(jaxlp.Logits(hidden, head, low_rank=(u, b)), weights)

        table, bounds = quantized_oracle.exact(head), oracle.bounds_of(ids, quantized3.OFFSETS)
        logits = oracle.f64(hidden) @ table.T + oracle.f64(u) @ oracle.f64(b).T
        maxima = oracle.Bags(table, ids, bounds, mode="max", max_norm=quantized3.MAX_NORM).pooled
        sums = oracle.Bags(table, ids, bounds, weights).pooled
        exact = logits, table[ids], maxima, sums, sums, table[ids].sum(1)
        for pair in zip(found, exact, strict=True):
            self.assert_close(*pair)


if __name__ == "__main__":
    absltest.main()
