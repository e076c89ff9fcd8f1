"""Top-k against float64, from arrays and from heads."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._loss.head import search
from tests import oracle, support
from tests.support import APIS, BF16, F16, F32

INF, NAN = np.inf, np.nan


class TopKTest(support.TestCase):
    @parameterized.parameters(
        (jaxlp, BF16, 9000, 64, {}),
        (jaxlp, F16, 7, 7, {"logit_scale": -2.0}),
        (jaxlp, F32, 2100, 1100, {"softcap": 8.0, "num_classes": 2000}),  # Past CUDA's shortlist.
        (jaxlp.reference, BF16, 300, 20, {"logit_scale": -2.0, "num_classes": 290}),
    )
    def test_with_ties_and_masks(self, api, dtype, width, k, shaping):
        logits = np.round(self.normal((2, 2, width), scale=3)).astype(dtype)
        logits[0, 0, 3:] = -INF
        logits[..., shaping.get("num_classes", width) :] = NAN
        values, ids = api.top_k(jaxlp.Logits(logits, **shaping), k, temperature=2.0)
        exact, exact_ids = oracle.top_k(logits, k, temperature=2.0, **shaping)
        self.assert_same(ids, exact_ids)
        self.assert_close(values, exact, dtype=F32)
        self.assertEqual(ids.dtype, np.int32)

    @parameterized.parameters(("vd", 100), ("dv", 61))
    def test_from_a_head_in_tiles(self, layout, classes):
        hidden = np.round(self.normal((9, 4), scale=2)).astype(BF16)
        head, bias = (np.round(self.normal(shape)) for shape in ((100, 4), 100))
        bias[:40] = -INF  # Whole tiles.
        hidden[0] = 0, 0, 0, 25
        head[50, 3] = 5  # So the first row is confident.
        logits = oracle.f64(hidden) @ head.T + bias
        head[classes:] = NAN
        head = head if layout == "vd" else head.T
        source = jaxlp.Logits(
            hidden, head, bias=bias, layout=layout, num_classes=classes, chunk_size=4
        )
        with absltest.mock.patch.multiple(search, _TILE=16, _UNTILED=0):
            kernels = {"top_k", "softmax", *support.product_kernels()}
            if jax.default_backend() == "cpu" and not support.ON_EMULATOR:
                kernels.add("merge_tiles")
            top_k = functools.partial(jaxlp.top_k, k=4, temperature=4.0)
            values, ids = self.run_kernels(kernels, top_k, source)
        exact, exact_ids = oracle.top_k(logits, 4, num_classes=classes, temperature=4.0)
        self.assert_same(ids, exact_ids)
        self.assert_close(values, exact)

    @parameterized.product(api=APIS, from_head=[False, True])
    def test_rows_without_a_distribution(self, api, from_head):
        for row in ([NAN, 0, 1], [0, INF, 1], [-INF, -INF, -INF]):
            row = np.array(row, F32)
            logits = jaxlp.Logits(np.zeros(2, F32), np.ones((3, 2), F32), bias=row)
            values, ids = api.top_k(logits if from_head else row, 2)
            self.assert_same(values, [NAN, NAN])
            self.assert_same(ids, [-1, -1])


if __name__ == "__main__":
    absltest.main()
