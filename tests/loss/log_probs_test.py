"""Log-probabilities and entropy against float64, from arrays and from heads."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.allowances import changes_sign
from tests.loss.softmax_calls import SOFTMAX_KERNELS
from tests.support import APIS, BF16, DTYPES, F16, F32

INF, NAN = np.inf, np.nan


class LogProbsTest(support.TestCase):
    def check(self, logits, ids, api=jaxlp, temperature=1.0, mask=None, **shaping):
        exact = oracle.LogProbs(
            logits, ids, True if mask is None else mask, temperature=temperature, **shaping
        )
        cotangents = [
            self.normal(y.shape, mean=3) for y in (exact.values, exact.entropy, exact.lse)
        ]
        gradient = exact.softmax.of_logits(exact.of_z(*cotangents))
        tangent = self.uphill(gradient, logits.dtype)

        def run(logits, tangent, ids):
            def results(logits):
                logits = jaxlp.Logits(logits, **shaping)
                return api.log_probs(logits, ids, temperature=temperature, mask=mask)

            found, d_found = jax.jvp(results, (logits,), (tangent,))
            slope = sum(map(jnp.vdot, jax.tree.leaves(d_found), cotangents))
            return found, slope, *jax.vjp(results, logits)[1](jaxlp.LogProbs(*cotangents))

        kernels = SOFTMAX_KERNELS if api is jaxlp else ()
        found, slope, d_logits = self.run_kernels(kernels, run, logits, tangent, ids)
        for name in ("values", "entropy", "lse"):
            self.assert_close(getattr(found, name), getattr(exact, name), dtype=F32)
        self.assert_close(d_logits, gradient, dtype=logits.dtype, allowance=changes_sign(logits))
        self.assert_close(slope, np.vdot(gradient, oracle.f64(tangent)))

    @support.with_seeds(on_kernels=6, on_reference=2)
    def test_random_options(self, seed, api):
        rng = self.rng
        width = int(np.exp(rng.uniform(1.5, 10.5)))
        classes = int(rng.integers(3, width + 1))
        logits = self.normal((2, 3, width), DTYPES[seed % 3], scale=2)
        ids = self.integers((2, 3, int(rng.choice([1, 2, 9]))), classes)
        ids[rng.random(ids.shape) < 0.2] = -100
        mask = rng.random(3) < 0.8
        logits[..., classes:] = logits[:, ~mask] = NAN
        choices = {"softcap": 5.0, "logit_scale": 0.7, "temperature": 0.5 + rng.random((2, 1), F32)}
        options = {name: value for name, value in choices.items() if rng.random() < 0.5}
        self.check(logits, ids, api, mask=mask, num_classes=classes, **options)

    @parameterized.product(api=APIS, width=[3, 9000])
    def test_confident_rows_keep_their_digits(self, api, width):
        logits = self.normal((2, width))
        logits[:, 1] = 25
        self.check(logits, np.array([[1, 1], [0, 1]]), api)

    @parameterized.parameters(*APIS)
    def test_masked_classes(self, api):
        logits = self.normal((3, 5000), BF16)
        logits[:, :4000] = -INF
        self.check(logits, self.integers((3, 2), 1000) + 4000, api, temperature=0.5)

    @parameterized.parameters(*APIS)
    def test_bad_values(self, api):
        logits = np.zeros((7, 3), F32)
        logits[2, 0], logits[3, 1], logits[4], logits[5, 0] = NAN, INF, -INF, -INF
        ids = np.array([[3, 0], [-1, -100], [0, -100], [0, 0], [0, 0], [0, 1], [0, 0]])
        temperature = np.array([1, 1, 1, 1, 1, 1, -1], F32)

        def total(logits):
            found = api.log_probs(logits, ids, temperature=temperature)
            return found.values.sum(), found

        gradient, found = jax.jit(jax.grad(total, has_aux=True))(logits)
        third, half = -np.log(3), -np.log(2)
        values = [
            [NAN, third],
            [NAN, 0],
            [NAN, 0],
            [NAN, NAN],
            [NAN, NAN],
            [-INF, half],
            [NAN, NAN],
        ]
        self.assert_close(found.values, values)
        self.assert_close(found.entropy, [-third, -third, NAN, NAN, NAN, -half, NAN])
        self.assert_same(np.isnan(gradient[:, -1]), [1, 1, 1, 1, 1, 0, 1])

    @parameterized.parameters(*APIS)
    def test_shapes_of_ids(self, api):
        logits = np.zeros((2, 4), F32)
        self.assertIsNone(api.log_probs(logits).values)
        for shape in ((2,), (2, 1), (2, 0)):
            found = api.log_probs(logits, np.zeros(shape, int), ignore_index=None)
            self.assert_close(found.values, np.full(shape, -np.log(4)))
            self.assert_close(found.entropy, np.full(2, np.log(4)))

    @parameterized.parameters((BF16, 30), (F16, 30), (F32, 4))
    def test_from_a_head(self, dtype, tokens):
        # Each element of the head's gradient is then one term, and no sum of terms that cancel.
        hidden, head = (2 * np.eye(tokens)).astype(dtype), self.normal((203, tokens), dtype)
        ids, mask = self.integers((tokens, 3), 200), np.arange(tokens) % 3
        temperature = 1 + self.rng.random(tokens, F32)
        logits = oracle.f64(hidden) @ oracle.f64(head).T
        exact = oracle.LogProbs(logits, ids, mask, temperature=temperature, num_classes=200)
        dz = exact.of_z(1, 2, 0)
        expected = exact.softmax.of_logits(dz).T @ oracle.f64(hidden)
        hidden[mask == 0] = head[200:] = temperature[mask == 0] = NAN

        def total(head, temperature):
            logits = jaxlp.Logits(hidden, head, num_classes=200, chunk_size=8)
            found = jaxlp.log_probs(logits, ids, temperature=temperature, mask=mask)
            return found.values.sum() + 2 * found.entropy.sum(), found

        def run(*point):
            return jax.grad(total, has_aux=True)(*point), jax.grad(total, 1, has_aux=True)(*point)

        (d_head, found), (d_temperature, _) = jax.jit(run)(head, temperature)
        self.assert_close(found.values, exact.values)
        self.assert_close(found.entropy, exact.entropy)
        self.assert_close(d_temperature, exact.softmax.of_temperature(dz))
        self.assert_close(d_head.T, expected.T, dtype=dtype, allowance=changes_sign(head))


class LogitsTest(support.TestCase):
    def test_dense(self):
        hidden, head, bias = self.normal((2, 3, 4), BF16), self.normal((4, 6)), self.normal(6)
        bias[1] = -INF
        options = {"layout": "dv", "logit_scale": jnp.float32(0.5), "softcap": 2, "num_classes": 5}
        logits = jaxlp.Logits(hidden, head, bias=bias, **options)
        exact = 2 * np.tanh((oracle.f64(hidden) @ oracle.f64(head.astype(BF16)) + bias) / 4)
        exact[..., [1, 5]] = -INF
        self.assertEqual(logits.shape, (2, 3, 6))
        self.assert_close(jax.jit(jaxlp.Logits.dense)(logits), exact, dtype=F32)

    def test_is_a_pytree_that_can_be_mapped_and_exported(self):
        logits = jaxlp.Logits(self.normal((3, 2)), self.normal((5, 2)), softcap=2.0)
        in_axes = jaxlp.Logits(0, None, softcap=2.0)
        step = jax.jit(jax.vmap(jaxlp.log_probs, (in_axes,)))
        stored = jax.export.export(step, disabled_checks=jaxlp.export_checks())(logits).serialize()
        found = jax.export.deserialize(stored).call(logits)
        exact = oracle.Softmax(oracle.f64(logits.x) @ oracle.f64(logits.head).T, softcap=2.0)
        self.assertIsNone(found.values)
        self.assert_close(found.entropy, exact.entropy)


if __name__ == "__main__":
    absltest.main()
