"""Soft targets against float64, from arrays and from heads."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.allowances import changes_sign
from tests.loss.softmax_calls import SOFTMAX_KERNELS
from tests.support import APIS, BF16, DTYPES, F16, F32

INF, NAN = np.inf, np.nan


class SoftTargetsTest(support.TestCase):
    def check(self, logits, targets, api=jaxlp, **options):
        exact = oracle.CrossEntropy(logits, targets, **options)
        classes = exact.softmax.classes
        d_targets = np.where(exact.softmax.masked, 0, exact.target_gradient)
        d_targets = np.pad(d_targets, ((0, 0), (0, logits.shape[-1] - classes)))
        gradients = exact.gradient(), d_targets
        point = logits, targets
        tangents = tuple(self.uphill(g, x.dtype) for g, x in zip(gradients, point, strict=True))

        def run(point, tangents):
            def total(*point):
                loss, aux = api.cross_entropy(*point, return_aux=True, **options)
                return loss.sum(), (loss, aux)

            _, slope, results = jax.jvp(total, point, tangents, has_aux=True)
            return *results, slope, jax.grad(total, (0, 1), has_aux=True)(*point)[0]

        kernels = SOFTMAX_KERNELS if api is jaxlp else ()
        loss, aux, slope, found = self.run_kernels(kernels, run, point, tangents)
        self.assert_close(loss, exact.loss, dtype=F32)
        self.assert_close(aux.nll, exact.nll)
        self.assert_close(aux.entropy, exact.entropy)
        self.assert_close(slope, sum(map(np.vdot, gradients, map(oracle.f64, tangents))))
        for array, actual, expected in zip(point, found, gradients, strict=True):
            self.assert_close(actual, expected, dtype=array.dtype, allowance=changes_sign(array))

    @support.with_seeds(on_kernels=6, on_reference=2)
    def test_random_options(self, seed, api):
        rng = self.rng
        classes = int(np.exp(rng.uniform(1, 10)))
        logits = self.normal((4, classes + seed % 2), DTYPES[seed % 3], scale=2)
        targets = rng.random(logits.shape).astype(rng.choice(DTYPES))
        mask = rng.permutation([0.0, 1, 2, 1])
        for array in (logits, targets):
            array[:, classes:] = array[mask == 0] = NAN
        choices = {
            "weights": 1 + rng.random(4, F32),
            "class_weights": 0.5 + rng.random(classes, F32),
            "label_smoothing": 0.2,
            "z_loss": 1e-2,
            "softcap": 4.0,
            "temperature": 1.5,
        }
        options = {name: value for name, value in choices.items() if rng.random() < 0.5}
        options["reduction"] = ["none", "sum", "mean"][seed % 3]
        self.check(logits, targets, api, mask=mask, num_classes=classes, **options)

    @parameterized.parameters(*APIS)
    def test_masked_classes_with_no_share_and_a_confident_row(self, api):
        logits = np.array([[-INF, 0, 1], [-INF, 20, 0]], F32)
        self.check(logits, np.array([[0, 0.3, 0.7], [0, 1, 0]], F32), api, reduction="none")
        self.assert_same(api.cross_entropy(logits[0], [0.1, 0.2, 0.7]), INF)

    @parameterized.parameters((BF16, 40), (F16, 40), (BF16, 3))
    def test_from_a_head(self, dtype, tokens):
        hidden, head = self.normal((tokens, 16), dtype), self.normal((203, 16), dtype, scale=0.3)
        targets = self.rng.dirichlet(np.full(203, 0.1), tokens).astype(BF16)
        mask = np.arange(tokens) % 4 != 1
        exact = oracle.LinearCrossEntropy(hidden, head, 0, targets, mask=mask)
        step = jax.value_and_grad(
            lambda x: jaxlp.linear_cross_entropy(x, head, targets, mask=mask, chunk_size=8)
        )
        loss, gradient = jax.jit(step)(hidden)
        self.assert_close(loss, exact.loss)
        self.assert_product(gradient, exact.gradients()[0], dtype)


if __name__ == "__main__":
    absltest.main()
