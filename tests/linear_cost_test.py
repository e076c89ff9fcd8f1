"""How many products the linear loss takes, and how much memory."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._primitives.linear_chunk import Projection
from jaxlp._primitives.linear_loop import Loop
from jaxlp._primitives.signature import Shard
from tests import support
from tests.support import BF16, F32


def compiled(function, tokens, depth, width, dtype):
    shapes = ((tokens, depth), dtype), ((width, depth), dtype), ((tokens,), np.int32)
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()


def hessian_product(hidden, head, labels):
    gradient = jax.grad(functools.partial(jaxlp.linear_cross_entropy, labels=labels), (0, 1))
    return jax.jvp(gradient, (hidden, head), (hidden, head))[1]


class LinearCostTest(support.TestCase):
    @parameterized.parameters(BF16, F32)
    def test_number_of_products(self, dtype):
        loss = jaxlp.linear_cross_entropy
        with_aux = functools.partial(loss, return_aux=True)
        for function, products in (
            (loss, 1),
            (jax.value_and_grad(loss), 2),
            (jax.value_and_grad(loss, (0, 1)), 3),
            (jax.value_and_grad(with_aux, (0, 1), has_aux=True), 3),
        ):
            text = compiled(function, 32, 16, 48, dtype).as_text()
            count = text.count(" dot(") + text.count('target="jaxlp_linear_forward"')
            for results in re.findall(r'= (.*) custom-call\(.*"jaxlp_linear_backward"', text):
                count += len(re.findall(r"f32\[\d+,16\]", results))
            self.assertEqual(count, products)

    def test_ignored_tokens_cost_no_chunks(self):
        hidden, labels = self.normal((64, 4)), np.where(np.arange(64) % 4 == 3, 0, -1)
        projection = Projection(None, "vd", F32, None, chunk_size=8)
        loop = Loop(
            Shard(None, "cpu", False, {}), projection, hidden, hidden, None, jnp.array(labels), None
        )

        def count_chunks(_labels, rows, totals):
            return rows, {0: totals.get(0, 0) + 1}

        with absltest.mock.patch.object(Loop, "_chunk_size", return_value=8):
            rows, totals = loop._fold(count_chunks, jnp.array(hidden))
        self.assertEqual(totals[0], 2)
        self.assert_same(rows, np.where(labels[:, None] == 0, hidden, 0))

    def test_scratch_is_a_small_part_of_the_logits(self):
        for function, limit in (
            (jax.value_and_grad(jaxlp.linear_cross_entropy, (0, 1)), 2**29),
            (hessian_product, 2**31),
        ):
            memory = compiled(function, 65536, 256, 131072, BF16).memory_analysis()
            self.assertLessEqual(memory.temp_size_in_bytes, limit)


if __name__ == "__main__":
    absltest.main()
