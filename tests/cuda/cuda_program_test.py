"""Runs on the CPU what is lowered for CUDA, where the linear loss has other chunks and padding.

Both platforms' kernels take the same custom calls.
"""

import functools
import re

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core.loop import chunk_size
from jaxlp._loss import on_rows
from tests import FEW_CLASSES, oracle, support
from tests.operations import logits_sharding_test, meshes


class CudaProgramTest(meshes.ShardingTestCase):
    def exported(self, function, *arrays):
        checks = [*jaxlp.export_checks(), jax.export.DisabledSafetyCheck.platform()]
        export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
        return export(*arrays)

    def run_on_the_cpu(self, function, *arrays):
        exported = self.exported(function, *arrays)
        return exported.call(*arrays), exported.mlir_module()

    @parameterized.product(
        name=["linear", "linear, per token"], split=["tokens", "both"], tokens=[12, 44]
    )
    def test_unaligned_head(self, name, split, tokens):
        loss, *problem = self.problem(name, split, tokens=tokens, classes=54, depth=16)
        arrays, specs = self.with_tangent(*problem)
        with jax.set_mesh(meshes.make_mesh("explicit")):
            sharded = jax.device_put(arrays, specs)
            results, program = self.run_on_the_cpu(meshes.derivatives(loss), *sharded)
        self.assertIn("softmax_gradient", support.kernels_in(program))
        self.assert_as_on_one_device(results, loss, arrays)

    def test_functions_of_an_unaligned_head(self):
        function, arrays, _ = logits_sharding_test.problem(self, True, 12, width=54, classes=53)
        results, _ = self.run_on_the_cpu(
            logits_sharding_test.both_modes_with_ids(function), *arrays
        )
        logits_sharding_test.assert_as_the_reference(self, results, function, arrays)

    def with_short_loops(self):
        """44 tokens in chunks of 16 then have loops for 8, 16, 24 and 32 kept ones."""
        small = {"GPU_PACKING_WORK": 0, "_GPU_FEWEST": 4, "_TILE": 4}
        self.enterContext(absltest.mock.patch.multiple(chunk_size, **small))
        self.addCleanup(jax.clear_caches)

    def labels_keeping(self, kept):
        return self.rng.permutation(np.where(np.arange(44) < kept, self.integers(44, 24), -100))

    def test_each_loop_has_room_for_its_kept_tokens(self):
        self.with_short_loops()
        hidden, head = self.normal((44, 2)), self.normal((24, 2))
        loss = functools.partial(jaxlp.linear_cross_entropy, chunk_size=16)

        def results(hidden, head, labels):
            gradients = jax.grad(loss, (0, 1))(hidden, head, labels)
            return *gradients, loss(hidden, head, labels, reduction="none")

        exported = self.exported(results, hidden, head, self.labels_keeping(0))
        self.assertContainsSubset(
            {"16", "8"}, re.findall(r"<(\d+)x24xf32>", exported.mlir_module())
        )
        run = jax.jit(exported.call)
        for kept in (0, 1, 8, 9, 16, 17, 24, 25, 32, 33, 44):
            labels = self.labels_keeping(kept)
            exact = oracle.LinearCrossEntropy(hidden, head, 0, labels)
            each = oracle.LinearCrossEntropy(hidden, head, 0, labels, reduction="none").loss
            found = run(np.where(labels[:, None] < 0, np.nan, hidden), head, labels)
            for array, expected in zip(found, (*exact.gradients()[:2], each), strict=True):
                self.assert_close(array.ravel(), expected.ravel())

    def test_examples_share_the_loop_of_the_one_that_keeps_most(self):
        self.with_short_loops()
        hidden, heads = self.normal((44, 2)), self.normal((3, 24, 2))
        labels = np.stack([self.labels_keeping(kept) for kept in (3, 17, 9)])
        step = jax.grad(functools.partial(jaxlp.linear_cross_entropy, chunk_size=16), (0, 1))
        found, program = self.run_on_the_cpu(jax.vmap(step, (None, 0, 0)), hidden, heads, labels)
        self.assertEqual(program.count("stablehlo.case"), 1)
        for i in range(3):
            exact = oracle.LinearCrossEntropy(hidden, heads[i], 0, labels[i]).gradients()
            for gradient, expected in zip(found, exact[:2], strict=True):
                self.assert_close(gradient[i].ravel(), expected.ravel())

    def test_devices_with_other_tokens_take_other_loops(self):
        self.with_short_loops()
        hidden, head = self.normal((88, 2)), self.normal((24, 2))
        labels = np.concatenate([self.labels_keeping(5), self.labels_keeping(40)])
        step = jax.grad(functools.partial(jaxlp.linear_cross_entropy, chunk_size=16), (0, 1))
        with jax.set_mesh(meshes.make_mesh("explicit")):
            sharded = jax.device_put((hidden, head, labels), (jax.P("x"), jax.P("y"), jax.P("x")))
            found, program = self.run_on_the_cpu(step, *sharded)
        self.assertIn("stablehlo.case", program)
        exact = oracle.LinearCrossEntropy(hidden, head, 0, labels).gradients()
        for gradient, expected in zip(found, exact[:2], strict=True):
            self.assert_close(np.ravel(gradient), expected.ravel())

    def test_few_classes_go_to_xla(self):
        logits, labels = self.normal((5, 10), support.BF16), self.integers(5, 10)
        step = jax.value_and_grad(jaxlp.cross_entropy)
        with absltest.mock.patch.object(on_rows, "FEW_CLASSES", FEW_CLASSES):
            (loss, gradient), program = self.run_on_the_cpu(step, logits, labels)
        self.assertEmpty(support.kernels_in(program))
        self.assert_close(loss, oracle.CrossEntropy(logits, labels).loss)
        self.assert_close(gradient, oracle.CrossEntropy(logits, labels).gradient())


if __name__ == "__main__":
    absltest.main()
