"""Arrays past 2^32 elements, which take up to 18 GB. Set JAXLP_TEST_HUGE=1 to run these."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jaxlp
from tests import oracle, support
from tests.support import BF16

ROWS, WIDTH = 85_500, 50_257
# Rows that hold elements 0, 2^31 and 2^32, and the last.
PROBES = np.array([0, 2**31 // WIDTH, 2**32 // WIDTH, ROWS - 1], np.int32)


@absltest.skipUnless(os.environ.get("JAXLP_TEST_HUGE"), "JAXLP_TEST_HUGE is not set")
class HugeTest(support.TestCase):
    optimized = True

    def test_rows_past_2_to_the_32_equal_those_rows_alone(self):
        rows, labels = self.normal((4, WIDTH), BF16), self.integers(4, WIDTH)
        ids, all_labels = np.zeros((2, ROWS), np.int32)
        ids[PROBES], all_labels[PROBES] = np.arange(4), labels
        exact = oracle.CrossEntropy(rows, labels, reduction="none")

        def losses(logits):
            return jaxlp.cross_entropy(logits, all_labels, reduction="none")

        logits = jaxlp.embedding(rows, ids)
        self.assertGreater(logits.size, 2**32)
        self.assert_same(jaxlp.embedding(logits, PROBES), rows)
        values, tangents = jax.jit(lambda x: jax.jvp(losses, (x,), (x,)))(logits)
        self.assert_close(values[PROBES], exact.loss)
        self.assert_close(tangents[PROBES], (exact.gradient() * oracle.f64(rows)).sum(-1))

        only_probes = np.full(ROWS, -1, np.int32)
        only_probes[PROBES] = np.arange(4)
        pull = jax.vjp(lambda table: jaxlp.embedding(table, only_probes), rows)[1]
        self.assert_same(*pull(logits), rows)

        gradient = jax.jit(jax.grad(lambda x: losses(x).sum()))(logits)
        self.assert_close(jaxlp.embedding(gradient, PROBES), exact.gradient())
        del gradient

        pull = jax.vjp(lambda table: jaxlp.embedding(table, PROBES), logits)[1]
        del logits
        (table,) = pull(jnp.asarray(rows))
        self.assert_same(jaxlp.embedding(table, PROBES), rows)
        self.assert_same(jaxlp.embedding(table, ROWS - 2), np.zeros(WIDTH))


if __name__ == "__main__":
    absltest.main()
