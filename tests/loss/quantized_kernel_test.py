"""The products of a quantized head, by the kernel where there is one and otherwise by XLA."""

import dataclasses

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._loss.head import plain, search
from tests import oracle, quantized_oracle, support
from tests.quantized_oracle import FLOAT8, INT4, INT8
from tests.support import BF16, F16, F32

# Heads of a million elements are streamed. These are the type of code, the dtype of the hidden
# states, the classes, the depth, and the shapes of the scales and zero points in layout "vd".
LARGE = {
    "int8": (INT8, BF16, 1001, 1088, (1001, 1), None),
    "int4_in_blocks": (INT4, BF16, 1001, 1152, (1001, 36), None),
    "int4_of_two_stretches": (INT4, F32, 459, 2304, (459, 24), (459, 24)),
    "float8_in_squares": (FLOAT8, F32, 4176, 256, (29, 2), (1, 1)),
    "int8_with_a_ragged_pass": (INT8, BF16, 250, 4352 + 40, (1, 1), (250, 1)),
    "int4_of_odd_depth": (INT4, F32, 1040, 1015, (1040, 5), None),
}


def logits_of(hidden, head, layout, **options):
    head = head if layout == "vd" else quantized_oracle.transposed(head)
    return jaxlp.Logits(hidden, head, layout=layout, **options)


class QuantizedProductTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(absltest.mock.patch.object(plain, "_WIDENED_ON_A_CPU", 2**17))

    @parameterized.product(name=list(LARGE), layout=["vd", "dv"])
    def test_any_number_of_tokens(self, name, layout):
        code, dtype, classes, depth, *grids = LARGE[name]
        head = quantized_oracle.draw(self, (classes, depth), code, *grids)
        hidden = self.normal((10, depth), dtype)
        exact_head = quantized_oracle.exact(head)
        exact = oracle.f64(hidden) @ exact_head.T

        def run(hidden, head):
            return [logits_of(hidden[:n], head, layout).dense() for n in (1, 3, 7, 10)]

        *few, found = self.run_kernels(support.product_kernels(), run, hidden, head)
        # A product may round each weight to the dtype of the hidden states.
        rounded = oracle.f64(hidden) @ oracle.f64(exact_head.astype(F32).astype(dtype)).T
        closer = min((exact, rounded), key=lambda expected: abs(found - expected).max())
        if support.product_kernels():
            self.assert_close(found, closer, dtype=F32)
            for part in few:
                self.assert_same(part, found[: len(part)])
        for part in (*few, found):
            self.assert_close(part, closer[: len(part)], allowance="long sums by XLA")

    @parameterized.parameters(
        ("int8", "vd", 2),
        ("int4_in_blocks", "dv", 2),
        ("float8_in_squares", "vd", 1),
        ("float8_in_squares", "dv", 5),
        ("int4_of_odd_depth", "dv", 11),
    )
    def test_gradient_of_the_hidden_states(self, name, layout, tokens):
        code, dtype, classes, depth, *grids = LARGE[name]
        head = quantized_oracle.draw(self, (classes, depth), code, *grids)
        head = quantized_oracle.held_by_bf16(head)
        hidden, cotangent = (
            self.normal((tokens, depth), dtype),
            self.normal((tokens, classes), dtype),
        )

        def gradient(hidden, head):
            _, pull = jax.vjp(lambda x: logits_of(x, head, layout).dense(), hidden)
            return pull(cotangent.astype(F32))

        (found,) = self.run_kernels(support.product_kernels(), gradient, hidden, head)
        self.assert_close(found, oracle.f64(cotangent) @ quantized_oracle.exact(head), dtype=dtype)

    @parameterized.parameters((BF16, INT4, "vd"), (F16, INT8, "dv"), (F32, FLOAT8, "vd"))
    def test_loss_with_a_low_rank_and_padding_of_nan(self, dtype, code, layout):
        head = quantized_oracle.draw(self, (50, 21), code, (50, 3), (1, 1), size=0.5)
        head = quantized_oracle.held_by_bf16(head)
        exact_head = quantized_oracle.exact(head)
        head.scales[47:] = np.nan
        hidden, labels = self.normal((30, 21), dtype), self.integers(30, 47)
        u, b = self.normal((30, 4), dtype, scale=0.5), self.normal((50, 4), scale=0.5)
        labels[3] = -100
        exact = oracle.LinearCrossEntropy(
            np.hstack([oracle.f64(hidden), oracle.f64(u)]),
            np.hstack([exact_head, oracle.f64(b.astype(dtype))]),
            0,
            labels,
            num_classes=47,
        )
        hidden[3], u[3], b[47:] = np.nan, np.nan, np.nan

        def loss(hidden, u, b):
            options = {"low_rank": (u, b if layout == "vd" else b.T), "chunk_size": 16}
            logits = logits_of(hidden, head, layout, num_classes=47, **options)
            return jaxlp.cross_entropy(logits, labels)

        value, (d_hidden, d_u, d_b) = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(hidden, u, b)
        of_rows, of_head, _ = exact.gradients()
        self.assert_close(value, exact.loss)
        self.assert_product(np.hstack([d_hidden, d_u]), of_rows, dtype)
        self.assert_product(d_b.T, of_head[:, 21:].T, dtype)
        self.assertEqual(d_b.dtype, F32)

    @parameterized.parameters((INT4, "dv", 1), (INT8, "vd", 2))
    def test_top_k_in_tiles_of_classes(self, code, layout, tokens):
        classes = 2 * 32768 + 77  # Blocks of 11 classes straddle the tiles.
        classes -= classes % 11
        head = quantized_oracle.draw(self, (classes, 32), code, (classes // 11, 1))
        hidden, u, b = (
            self.normal((tokens, 32)),
            self.normal((tokens, 1)),
            self.normal((classes, 1)),
        )
        logits = logits_of(hidden, head, layout)
        logits = dataclasses.replace(logits, low_rank=(u, b if layout == "vd" else b.T))
        z = oracle.f64(hidden) @ quantized_oracle.exact(head).T + oracle.f64(u) @ oracle.f64(b).T
        with absltest.mock.patch.object(search, "_UNTILED", 0):  # For XLA's products too.
            values, ids = jaxlp.top_k(logits, 5)
        exact_values, exact_ids = oracle.top_k(z, 5)
        self.assert_same(ids, exact_ids)
        self.assert_close(values, exact_values)


if __name__ == "__main__":
    absltest.main()
