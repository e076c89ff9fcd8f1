"""Inputs on which losses go wrong, on the kernels and on the reference."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import BF16, F16, F32

INF, NAN = np.inf, np.nan


@parameterized.named_parameters(("kernels", jaxlp), ("reference", jaxlp.reference))
class CrossEntropyCasesTest(support.TestCase):
    def derivatives(self, api, logits, labels, tangent=None, dtype=F32, **options):
        """The loss, its tangent, and the gradient of its sum."""

        def run(logits, labels, tangent):
            def loss(logits):
                return api.cross_entropy(logits, labels, **options)

            return *jax.jvp(loss, (logits,), (tangent,)), jax.grad(lambda x: loss(x).sum())(logits)

        logits = np.array(logits, dtype)
        tangent = np.ones_like(logits) if tangent is None else np.array(tangent, dtype)
        return jax.jit(run)(logits, np.array(labels), tangent)

    def test_small_loss_keeps_its_digits(self, api):
        for dtype, margin in ((BF16, 6), (F32, 30)):
            loss, tangent, gradient = self.derivatives(api, [20, 20 - margin], 0, [1, 0], dtype)
            miss = 1 / (1 + np.exp(margin))
            self.assert_close(loss, np.log1p(np.exp(-margin)))
            self.assert_close(tangent, -miss)
            self.assert_close(gradient, [-miss, miss])

    def test_sum_past_the_range_of_fp16(self, api):
        self.assert_close(api.cross_entropy(np.zeros(70_000, F16), 5), np.log(70_000))

    def test_large_logits(self, api):
        for size in (1e8, -1e8, 3e38, -3e38):
            loss, _, gradient = self.derivatives(api, [size, size], 0, label_smoothing=0.5)
            self.assert_close(loss, np.log(2))
            self.assert_close(gradient, [-0.25, 0.25])

    def test_ignored_label_is_not_a_class_from_the_end(self, api):
        for result in self.derivatives(api, self.normal(128), -100):
            self.assert_same(result, np.zeros(result.shape))

    def test_ignored_rows_may_hold_anything(self, api):
        logits, tangent = [[NAN, INF], [0, 0], [-INF, -INF]], [[NAN, NAN], [1, 0], [INF, 1]]
        for labels, weights in (([-100, 0, -100], [NAN, 1, 1]), ([0, 0, 7], [False, True, False])):
            loss, d_loss, gradient = self.derivatives(api, logits, labels, tangent, weights=weights)
            self.assert_close(loss, np.log(2))
            self.assert_close(d_loss, -0.5)
            self.assert_same(gradient, [[0, 0], [-0.5, 0.5], [0, 0]])

    def test_mean_over_weights_that_sum_to_zero(self, api):
        for result in self.derivatives(api, [[1, 2], [3, 5]], [0, 1], weights=[0.0, 0.0]):
            self.assert_same(result, np.zeros(result.shape))

    def test_bad_label_poisons_its_row(self, api):
        logits, labels = np.zeros((4, 3)), [-1, 0, 2, 3]
        options = {"num_classes": 2, "class_weights": [0.0, 1.0]}
        loss, tangent, gradient = self.derivatives(api, logits, labels, reduction="none", **options)
        self.assert_same(loss, [NAN, 0, NAN, NAN])
        self.assert_same(tangent, [NAN, 0, NAN, NAN])
        self.assert_same(gradient, [[NAN, NAN, 0], [0, 0, 0], [NAN, NAN, 0], [NAN, NAN, 0]])
        for options in ({}, {"weights": 1e-30}, {"label_smoothing": 1.0}, {"ignore_index": None}):
            label = -100 if "ignore_index" in options else 9
            self.assert_same(api.cross_entropy(logits[:1], [label], **options), NAN)

    def test_rows_without_a_distribution(self, api):
        for width in (3, 40_000):
            logits = np.zeros((5, width), BF16)
            logits[0, -1], logits[1, -1], logits[2], logits[3, 0] = NAN, INF, -INF, -INF
            logits[4, :-1], logits[4, -1] = -INF, NAN
            loss, aux = api.cross_entropy(logits, 5 * [0], reduction="none", return_aux=True)
            self.assert_same(loss, [NAN, NAN, NAN, INF, NAN])
            self.assert_same(aux.argmax, [-1, -1, -1, 1, -1])

    def test_label_is_the_bad_logit(self, api):
        loss = api.cross_entropy([[NAN, 0.0], [INF, 0.0]], [0, 0], reduction="none")
        self.assert_same(loss, [NAN, NAN])

    def test_masked_class_under_smoothing(self, api):
        self.assert_same(api.cross_entropy([-INF, 0.0], 1, label_smoothing=0.1), INF)

    def test_cap_makes_infinity_finite_and_leaves_nan(self, api):
        loss = api.cross_entropy([[INF, 0.0], [NAN, 0.0]], [1, 1], softcap=2, reduction="none")
        self.assert_close(loss, [np.log1p(np.exp(2)), NAN])

    def test_only_the_last_class_is_unmasked(self, api):
        logits = np.append(np.full(65536, -INF), 3)
        for result in self.derivatives(api, logits, 65536, dtype=BF16):
            self.assert_same(result, np.zeros(result.shape))

    def test_masked_class_stays_masked(self, api):
        for options in ({}, {"softcap": 2}, {"logit_scale": -1}, {"logit_scale": 0}):
            slope = options.get("logit_scale", 1)
            loss, tangent, gradient = self.derivatives(api, [-INF, 0, 0], 1, [0, 1, 0], **options)
            self.assert_close(loss, np.log(2))
            self.assert_close(tangent, -0.5 * slope)
            self.assert_close(gradient, [0, -0.5 * slope, 0.5 * slope])

    def test_logits_survive_the_gradient(self, api):
        values, labels = self.normal((4, 300)), self.integers(4, 300)
        logits = jnp.array(values)
        _, pull = jax.vjp(lambda x: api.cross_entropy(x, labels) + (x * x).sum(), logits)
        exact = oracle.CrossEntropy(values, labels).gradient() + 2 * values
        for _ in range(2):
            self.assert_close(*pull(1.0), exact)
        self.assert_same(logits, values)

    def test_each_token_has_its_own_cotangent(self, api):
        _, pull = jax.vjp(
            lambda x: api.cross_entropy(x, 3 * [0], reduction="none"), jnp.ones((3, 2))
        )
        self.assert_same(*pull(jnp.array([0.0, 1, -2])), [[0, 0], [-0.5, 0.5], [1, -1]])

    def test_hessian_of_large_scaled_logits(self, api):
        exact = 0.09 * (np.eye(3) / 3 - 1 / 9)
        hessian = jax.jit(jax.hessian(lambda x: api.cross_entropy(x, 0, logit_scale=0.3)))
        for size in (-1e9, 1e9, 3e38):
            self.assert_close(hessian(jnp.full(3, size)), exact)

    def test_hessian_product_in_bf16(self, api):
        logits, tangent = self.normal((2, 3, 500), BF16)
        labels = self.integers(3, 500)
        gradient = jax.grad(lambda x: api.cross_entropy(x, labels))
        exact = oracle.directional(
            lambda x: oracle.CrossEntropy(x, labels).gradient(), logits, tangent
        )
        self.assert_close(jax.jvp(gradient, (logits,), (tangent,))[1], exact, dtype=BF16)

    def test_masked_class_of_weight_zero_adds_nothing(self, api):
        options = {"label_smoothing": 0.1, "class_weights": [0.0, 1, 1]}
        for label in (0, 1):
            exact = oracle.CrossEntropy([-1e4, 0, 1], label, reduction="sum", **options)
            found = self.derivatives(
                api, [-INF, 0, 1], label, [1, 1, 0], reduction="sum", **options
            )
            jax.tree.map(
                self.assert_close, found, (exact.loss, exact.gradient()[1], exact.gradient())
            )

    def test_cap_at_the_top_of_the_range_changes_nothing(self, api):
        exact = oracle.CrossEntropy([1.0, 3.0], 0)
        loss, _, gradient = self.derivatives(api, [1, 3], 0, softcap=3e38)
        self.assert_close(loss, exact.loss)
        self.assert_close(gradient, exact.gradient())

    def test_mean_does_not_depend_on_the_size_of_the_weights(self, api):
        logits, labels = np.array([[0, 1], [0, 0]], F32), [0, 0]
        losses = oracle.CrossEntropy(logits, labels, reduction="none").loss
        for size in (1e-30, 1e30):
            step = jax.value_and_grad(lambda w: api.cross_entropy(logits, labels, weights=w))
            value, gradient = step(jnp.full(2, size))
            self.assert_close(value, losses.mean())
            self.assert_close(gradient, (losses - losses.mean()) / 2 / size)

    def test_hessian_product_at_a_tie(self, api):
        step = jax.value_and_grad(lambda x: api.cross_entropy(x, 0))
        _, (tangent, product) = jax.jvp(step, (jnp.zeros(2),), (jnp.array([1.0, 0]),))
        self.assert_close(tangent, -0.5)
        self.assert_close(product, [0.25, -0.25])


class LongRowCasesTest(support.TestCase):
    """Most rows above take the CPU's kernel for short rows, which have at most 512 classes."""

    @parameterized.parameters(
        ({},), ({"softcap": 2},), ({"logit_scale": -1},), ({"label_smoothing": 0.5},)
    )
    def test_special_values_are_as_specified(self, options):
        values = (NAN, INF, -INF, 1e8, -1e8, 0, 3)
        cases = np.array(list(itertools.product(values, values, (0, -100, 99))))
        logits, labels = np.repeat(cases[:, :2], (1, 512), 1).astype(F32), cases[:, 2].astype(int)
        (loss, aux), (expected, expected_aux) = (
            api.cross_entropy(logits, labels, reduction="none", return_aux=True, **options)
            for api in (jaxlp, jaxlp.reference)
        )
        np.testing.assert_allclose(loss, expected, rtol=1e-5)
        self.assert_same(aux.argmax, expected_aux.argmax)


if __name__ == "__main__":
    absltest.main()
