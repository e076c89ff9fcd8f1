"""Weights and cotangents of 0 beside bad labels and infinite losses, and weights of both signs."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import APIS, F32

# The CPU's kernels take short rows in groups, and a few long ones in parts.
SHAPES = ((3, 4), (40, 300))


def from_array(logits, bias=None):
    return logits if bias is None else logits + bias[None]


def from_head(logits, bias=None):
    return jaxlp.Logits(logits, np.eye(logits.shape[-1], dtype=F32), bias=bias, chunk_size=16)


class WeightsTest(support.TestCase):
    @parameterized.product(api=APIS, source=[from_array, from_head])
    def test_mean_divides_by_the_sizes_of_the_weights(self, api, source):
        logits, labels, weights = self.normal((3, 4)), np.array([1, 2, 0]), F32.type([1, -3, 0])
        class_weights = F32.type([2, 1, 0.5, 1])
        losses = oracle.CrossEntropy(logits, labels, reduction="none").loss * [1, 0.5, 2]
        mean = (losses[0] - 3 * losses[1]) / 2.5

        def loss(weights):
            options = {"weights": weights, "class_weights": class_weights}
            return api.cross_entropy(source(logits), labels, **options)

        value, gradient = jax.jit(jax.value_and_grad(loss))(weights)
        self.assert_close(value, mean)
        exact = (losses - mean * np.array([1, -0.5, 2])) / 2.5  # The 0 counts as positive.
        self.assert_close(gradient, exact, allowance="weights of a mean")

    @parameterized.parameters(*APIS)
    def test_mean_divergence_does_too(self, api):
        student, teacher = self.normal((2, 2, 4))
        sides = oracle.Softmax(student), oracle.Softmax(teacher)
        first, second = oracle.Divergence(*sides, reduction="none").loss
        found = api.divergence(student, teacher, weights=[1.0, -3.0])
        self.assert_close(found, (first - 3 * second) / 4)

    def assert_first_token_is_ignored(self, loss, exact, logits):
        """`loss` and `exact` take logits and weights. `exact` never sees the first token."""
        weights = np.r_[0, 1 + self.rng.random(len(logits) - 1)].astype(F32)
        point, tangent = (logits, weights), (self.normal(logits.shape), np.ones_like(weights))

        def run(point):
            return (
                jax.value_and_grad(loss, (0, 1))(*point),
                jax.grad(loss)(*point),  # This one takes a single pass.
                jax.jvp(loss, point, tangent)[1],
                jax.jvp(lambda x: jax.grad(loss)(x, weights), point[:1], tangent[:1])[1],
            )

        (value, (d_logits, d_weights)), alone, slope, curvature = jax.jit(run)(point)
        expected, gradient = exact(logits[1:], weights[1:])
        self.assert_close(value, expected)
        for found in (d_logits, alone):
            self.assert_same(found[0], np.zeros(logits.shape[1]))
            self.assert_close(found[1:], gradient, allowance="f32 gradient that changes sign")
        # In a mean that is found in one pass, two terms cancel there.
        self.assertLessEqual(abs(d_weights[0]), np.finfo(F32).eps * abs(value))
        self.assert_same(curvature[0], np.zeros(logits.shape[1]))
        terms = np.r_[np.ravel(d_logits * tangent[0]), d_weights].astype(np.float64)
        self.assertLess(abs(slope - terms.sum()), 1e-5 * abs(terms).sum())

    @parameterized.product(
        api=APIS,
        source=[from_array, from_head],
        label=[-1, 0],  # The second is a masked class.
        reduction=["mean", "none"],
    )
    def test_weight_of_zero_on_a_bad_label_or_infinite_loss(self, api, source, label, reduction):
        logits, labels, bias = (
            self.normal((3, 4)),
            np.array([label, 1, 3]),
            F32.type([-np.inf, 0, 0, 0]),
        )

        def loss(logits, weights):
            options = {"weights": weights, "reduction": reduction}
            return api.cross_entropy(source(logits, bias), labels, **options).sum()

        def exact(logits, weights):
            found = oracle.CrossEntropy(
                logits + bias, labels[1:], weights=weights, reduction=reduction
            )
            return found.loss.sum(), found.gradient()

        self.assert_first_token_is_ignored(loss, exact, logits)

    @parameterized.parameters(
        *((jaxlp, from_array, shape) for shape in SHAPES),
        (jaxlp, from_head, SHAPES[0]),
        (jaxlp.reference, from_array, SHAPES[0]),
    )
    def test_weight_of_zero_on_an_infinite_divergence(self, api, source, shape):
        student, teacher = self.normal((2, *shape))
        teacher[0, 1] = -np.inf

        def loss(student, weights):
            return api.divergence(source(student), teacher, beta=1.0, weights=weights)

        def exact(student, weights):
            sides = oracle.Softmax(student), oracle.Softmax(teacher[1:])
            found = oracle.Divergence(*sides, beta=1, weights=weights)
            return found.loss, found.of_z[0]

        self.assert_first_token_is_ignored(loss, exact, student)

    @parameterized.product(api=APIS, ignore_index=[-100, None, 2])
    def test_aux_of_weights_of_zero(self, api, ignore_index):
        logits = F32.type(4 * [[-np.inf, 0, 0, 1]])
        options = {"weights": [0, 0, 0, 1], "ignore_index": ignore_index, "return_aux": True}
        loss, aux = api.cross_entropy(logits, [-1, 0, 1, 1], **options)
        nll = np.log(2 + np.e)
        self.assert_close(loss, nll)
        self.assert_close(aux.nll, [0, 0, nll, nll])
        self.assert_same(aux.argmax, [-1, -1, 3, 3])

    @parameterized.parameters(*APIS)
    def test_other_weights_excuse_nothing(self, api):
        logits = F32.type([[0, 0], [-np.inf, 0], [np.nan, 0]])
        found = api.cross_entropy(logits, [-1, 0, 1], weights=[1e-9, -1, 0], reduction="none")
        self.assert_same(found, [np.nan, -np.inf, np.nan])


class UnusedInfinityTest(support.TestCase):
    """The first token's loss is infinite, and only the second's is differentiated."""

    def assert_only_the_second_counts(self, losses, *point):
        def run(*point):
            gradients = jax.grad(lambda *x: losses(*x)[1], range(len(point)))
            return losses(*point)[0], gradients(*point)

        def alone(*point):
            return losses(*point, mask=np.array([False, True]))[1]

        first, found = jax.jit(run)(*point)
        self.assert_same(first, np.inf)
        expected = jax.jit(jax.grad(alone, range(len(point))))(*point)
        for gradient, exact in zip(found, expected, strict=True):
            self.assertTrue(np.isfinite(exact).all() and np.any(exact))
            self.assert_close(gradient, exact)

    @parameterized.product(api=APIS, source=[from_array, from_head], beta=[0.0, 1.0])
    def test_divergence(self, api, source, beta):
        def losses(student, teacher, temperature, weight, mask=None):
            sides = source(student), teacher + F32.type([[-np.inf, 0, 0], [0, 0, 0]])
            options = {"temperature": temperature, "weights": weight, "mask": mask}
            ordered = sides if beta else sides[::-1]
            return api.divergence(*ordered, beta=beta, reduction="none", **options)

        self.assert_only_the_second_counts(losses, *self.normal((2, 2, 3)), 1.5, 2.0)

    @parameterized.product(api=APIS, soft=[False, True])
    def test_cross_entropy(self, api, soft):
        def losses(logits, targets, smoothing, temperature, weight, mask=None):
            logits = logits + F32.type([[-np.inf, 0, 0], [0, 0, 0]])
            options = {"label_smoothing": smoothing, "temperature": temperature, "mask": mask}
            labels, weight = (targets, weight) if soft else ([0, 1], weight * targets[1, 1])
            return api.cross_entropy(logits, labels, weights=weight, reduction="none", **options)

        targets = F32.type(2 * [[0.2, 0.3, 0.5]])
        self.assert_only_the_second_counts(losses, self.normal((2, 3)), targets, 0.1, 1.5, 2.0)


class SmoothingTest(support.TestCase):
    def slopes(self, api, source, **options):
        def loss(smoothing):
            logits = source(F32.type([[1, 0, 2]]), F32.type([0, -np.inf, 0]))
            return api.cross_entropy(logits, **options, label_smoothing=smoothing)

        return jax.jit(lambda x: (loss(x), jax.grad(loss)(x), jax.jacfwd(loss)(x)))(0.0)

    @parameterized.product(api=APIS, source=[from_array, from_head])
    def test_derivative_at_zero_is_infinite_beside_a_masked_class(self, api, source):
        value, *slopes = self.slopes(api, source, labels=[0])
        self.assert_close(value, np.log1p(np.e))
        self.assert_same(jnp.stack(slopes), [np.inf, np.inf])

    @parameterized.product(api=APIS, label=[0, 1])
    def test_it_is_finite_if_that_class_has_no_weight(self, api, label):
        options = {"labels": [label], "class_weights": [1.0, 0.0, 1.0], "reduction": "sum"}
        _, *slopes = self.slopes(api, from_array, **options)
        nll = np.log1p(np.e)
        exact = (2 * nll - 1) / 3 - (nll if label == 0 else 0)
        self.assert_close(jnp.stack(slopes), [exact, exact])


if __name__ == "__main__":
    absltest.main()
