"""Derivatives at masks that are huge but finite, and at temperatures near the ends of f32."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import APIS, F32

LOWEST = np.finfo(F32).min


def _exact_divergence(beta):
    def exact(logits, other, temperature):
        sides = (oracle.Softmax(side, temperature=temperature) for side in (logits, other))
        return oracle.Divergence(*sides, beta=beta).loss

    return exact


# Scalar functions of a row of logits, another row and a temperature, each with its float64 form.
FUNCTIONS = {
    "entropy": (
        lambda api, x, _, t: api.log_probs(x, temperature=t).entropy,
        lambda x, _, t: oracle.Softmax(x, temperature=t).entropy,
    ),
    "loss": (
        lambda api, x, _, t: api.cross_entropy(x, 1, temperature=t, z_loss=0.1),
        lambda x, _, t: oracle.CrossEntropy(x, 1, temperature=t, z_loss=0.1).loss,
    ),
    "top_k": (
        lambda api, x, _, t: api.top_k(x, 2, temperature=t)[0].sum(),
        lambda x, _, t: oracle.top_k(x, 2, temperature=t)[0].sum(),
    ),
    **{
        f"divergence_{beta}": (
            lambda api, x, y, t, beta=beta: api.divergence(x, y, beta=beta, temperature=t),
            _exact_divergence(beta),
        )
        for beta in (0.0, 0.25, 1.0)
    },
}
each_function = parameterized.product(api=APIS, name=list(FUNCTIONS))


class ExtremeDerivativesTest(support.TestCase):
    @each_function
    def test_huge_mask_leaves_second_derivatives_as_without_its_class(self, api, name):
        function, exact = FUNCTIONS[name]
        # The logits, the other side's, and the temperature.
        point, direction = np.array([1, 0, 0.5, 2, 1.5]), np.array([4, 0, 1, -3, 2.0])

        def masked(p, masks):
            return function(api, jnp.r_[p[:2], masks[0] + p[0]], jnp.r_[p[2:4], masks[1]], p[4])

        @jax.jit
        def products(masks):
            p, v = F32.type(point), F32.type(direction)
            gradient = jax.grad(lambda p: masked(p, masks))
            return jax.jvp(gradient, (p,), (v,))[1], jax.grad(lambda p: gradient(p) @ v)(p)

        def gradient(p):
            def unmasked(p):
                return exact(p[:2], p[2:4], p[4])

            return oracle.flat_gradient(unmasked, p)

        expected = (gradient(point + 1e-6 * direction) - gradient(point - 1e-6 * direction)) / 2e-6
        for masks in ([LOWEST, LOWEST], [LOWEST, -1e9], [-1e30, -np.inf], [-np.inf, LOWEST]):
            for found in products(F32.type(masks)):
                with self.subTest(masks=str(masks)):
                    self.assert_close(found, expected, allowance="f32 higher derivative")

    @parameterized.parameters(*APIS)
    def test_entropy_at_the_lowest_float(self, api):
        gradient = jax.grad(lambda x: api.log_probs(x).entropy)
        _, found = jax.jvp(gradient, (F32.type([1, 0, LOWEST]),), (F32.type([4, 0, 0]),))
        np.testing.assert_allclose(found, [-0.42302, 0.42302, 0], rtol=1e-4)

    @parameterized.product(api=APIS, dtype=[F32, np.float64])
    def test_bad_label_reaches_a_class_that_has_underflowed(self, api, dtype):
        with jax.enable_x64():  # In f64, the stand-ins run.
            gradient = jax.grad(api.cross_entropy)(np.array([0, 1, LOWEST], dtype), 7)
        self.assert_same(gradient, 3 * [np.nan])

    @each_function
    def test_derivative_in_a_tiny_or_huge_temperature(self, api, name):
        function, exact = FUNCTIONS[name]
        logits, other = np.array([1.0, 2, 3]), np.array([2, 0.5, 1])
        expected = oracle.directional(lambda t: exact(logits, other, t), 1.0, 1.0)

        @jax.jit
        def slopes(t):
            def at(temperature):
                return function(api, t * F32.type(logits), t * F32.type(other), temperature)

            return t * jax.grad(at)(t), t * jax.jacfwd(at)(t), jax.jvp(at, (t,), (t,))[1]

        for temperature in (1e-30, 1e-20, 1e20, 1e30):
            with self.subTest(temperature=temperature):
                self.assert_close(jnp.stack(slopes(F32.type(temperature))), 3 * [expected])

    def test_tiny_temperature_from_a_head(self):
        t = F32.type(1e-20)
        logits = jaxlp.Logits(np.full((1, 1), t), F32.type([[1], [2], [3]]))

        def entropy(temperature):
            return jaxlp.log_probs(logits, temperature=temperature).entropy[0]

        for mode in (jax.grad, jax.jacfwd):
            self.assertAlmostEqual(t * mode(entropy)(t), 0.42440, places=4)


if __name__ == "__main__":
    absltest.main()
