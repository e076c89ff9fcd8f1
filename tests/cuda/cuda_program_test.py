"""Runs on the CPU what is lowered for CUDA, where the linear loss has other chunks and padding.

Both platforms' kernels take the same custom calls.
"""

import functools

import jax
from absl.testing import absltest, parameterized

import jaxlp
from tests import support
from tests.operations import meshes


class CudaProgramTest(meshes.ShardingTestCase):
    @parameterized.product(
        name=["linear", "linear, per token"], split=["tokens", "both"], tokens=[12, 44]
    )
    def test_unaligned_head(self, name, split, tokens):
        loss, *problem = self.problem(name, split, tokens=tokens, classes=54, depth=16)
        arrays, specs = self.with_tangent(*problem)
        checks = [*jaxlp.export_checks(), jax.export.DisabledSafetyCheck.platform()]
        export = functools.partial(jax.export.export, platforms=["cuda"], disabled_checks=checks)
        with jax.set_mesh(meshes.make_mesh("explicit")):
            sharded = jax.device_put(arrays, specs)
            exported = export(jax.jit(meshes.derivatives(loss)))(*sharded)
            results = exported.call(*sharded)
        self.assertIn("cross_entropy_gradient", support.kernels_in(exported.mlir_module()))
        self.assert_as_on_one_device(results, loss, arrays)


if __name__ == "__main__":
    absltest.main()
