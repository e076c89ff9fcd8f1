"""The Fisher product, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.allowances import changes_sign
from tests.support import APIS, DTYPES, F32

KERNELS = {"softmax", "softmax_with_tangent", "softmax_curvature"}


class FisherProductTest(support.TestCase):
    def options(self, tokens, classes, seed):
        shaping = {"num_classes": classes, "logit_scale": [0.7, -0.5, 1.0][seed % 3]}
        shaping["softcap"] = [None, 3.0][seed % 2]
        options = {
            "temperature": 0.8 + self.rng.random(tokens, F32),
            "weights": 1 + self.rng.random(tokens, F32),
            "mask": np.arange(tokens) != 1,
            "reduction": str(self.rng.choice(["sum", "mean"])),
        }
        return shaping, options

    @parameterized.product(seed=[*range(6)], api=APIS)
    def test_array_with_random_options(self, seed, api):
        dtype, classes = DTYPES[seed // 2], int(np.exp(self.rng.uniform(1, 9)))
        logits, tangent = self.normal((2, 4, classes + 1), dtype)
        shaping, options = self.options(4, classes, seed)
        logits[2, 0] = -np.inf
        exact = oracle.fisher_product(logits, tangent, **shaping, **options)
        logits[1] = logits[:, -1] = np.nan

        def product(*arrays):
            return api.fisher_product(*(jaxlp.Logits(x, **shaping) for x in arrays), **options).x

        found = self.run_kernels(KERNELS if api is jaxlp else (), product, logits, tangent)
        self.assert_close(found, exact, dtype=dtype, allowance=changes_sign(logits))

    @parameterized.parameters(range(6))
    def test_head_with_random_options(self, seed):
        dtype, layout = DTYPES[seed // 2], ["vd", "dv"][seed % 3 == 0]

        def draw():
            return (
                self.normal((11, 9), dtype),
                self.normal((43, 9), dtype, scale=0.3),
                self.normal(43),
            )

        point, tangent = draw(), draw()
        shaping, options = self.options(11, 40, seed)
        exact = oracle.linear_fisher_product(point, tangent, **shaping, **options)
        for hidden, head, _ in (point, tangent):
            hidden[1] = head[40:] = np.nan

        def logits(hidden, head, bias):
            head = head if layout == "vd" else head.T
            return jaxlp.Logits(hidden, head, bias=bias, layout=layout, chunk_size=4, **shaping)

        def gauss_newton(point, tangent):
            _, pull = jax.vjp(logits, *point)
            return pull(jaxlp.fisher_product(*jax.jvp(logits, point, tangent), **options))

        compiled = jax.jit(gauss_newton).lower(point, tangent).compile()
        kernels = support.kernels_in(compiled.as_text())
        self.assertEqual(kernels, KERNELS | support.product_kernels())
        found = compiled(point, tangent)
        for actual, expected, primal in zip(found, exact, point, strict=True):
            self.assertEqual(actual.dtype, primal.dtype)
            self.assert_product(actual.ravel(), expected.ravel(), dtype)

    @parameterized.parameters(*APIS)
    def test_confident_row_keeps_its_digits(self, api):
        logits, tangent = np.array([[0, 25, 1]], F32), np.array([[1, 3, 2]], F32)
        self.assert_close(
            api.fisher_product(logits, tangent), oracle.fisher_product(logits, tangent)
        )

    @parameterized.parameters(*APIS)
    def test_rows_with_no_distribution_give_nan(self, api):
        logits = np.array([[0, 0], [np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]], F32)
        found = api.fisher_product(logits, np.tile(F32.type([1, 0]), (4, 1)), reduction="sum")
        self.assert_close(found[0], [0.25, -0.25])
        self.assertTrue(np.isnan(found[1:]).any(-1).all())

    @parameterized.parameters(False, True)
    def test_it_is_its_own_transpose(self, from_head):
        shapes = [(5, 3), (20, 3)] if from_head else [(5, 20)]
        point, tangent = (jaxlp.Logits(*map(self.normal, shapes), chunk_size=2) for _ in range(2))
        product = functools.partial(jaxlp.fisher_product, point)
        (found,) = jax.jit(jax.linear_transpose(product, point))(tangent)
        for actual, expected in zip(*map(jax.tree.leaves, (found, product(tangent))), strict=True):
            self.assert_close(actual.ravel(), expected.ravel(), allowance="f32 higher derivative")

    def test_mapped_tangents(self):
        point = self.normal((7, 3)), self.normal((20, 3))
        tangents = self.normal((4, 7, 3)), self.normal((4, 20, 3))
        product = functools.partial(jaxlp.fisher_product, jaxlp.Logits(*point, chunk_size=3))
        found = jax.jit(jax.vmap(lambda *d: product(jaxlp.Logits(*d)).head))(*tangents)
        exact = [
            oracle.linear_fisher_product((*point, 0), (*d, 0))[1]
            for d in zip(*tangents, strict=True)
        ]
        self.assert_close(
            found.ravel(), np.ravel(exact), allowance="f32 gradient that changes sign"
        )

    @parameterized.parameters(*APIS)
    def test_mistakes(self, api):
        square = jnp.ones((3, 3))
        logits = jaxlp.Logits(square, square)
        for tangent in (
            square,
            jaxlp.Logits(square[:2], square),
            jaxlp.Logits(square.astype(jnp.bfloat16), square),
            jaxlp.Logits(square, square, bias=square[0]),
            jaxlp.Logits(square, square, layout="dv"),
        ):
            with self.assertRaisesRegex(ValueError, "^tangent must"):
                api.fisher_product(logits, tangent)
        with self.assertRaisesRegex(ValueError, "^reduction must"):
            api.fisher_product(logits, logits, reduction="none")


if __name__ == "__main__":
    absltest.main()
