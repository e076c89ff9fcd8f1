"""Which kernels each mode takes, and that the fused ones give the right results."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import BF16, DTYPES, F32

ONE = ["softmax_with_gradient"]
TWO = ["softmax", "softmax_gradient"]


def calls(compiled):
    return sorted(re.findall(r'custom_call_target="jaxlp_(\w+)', compiled.as_text()))


class OnePassTest(support.TestCase):
    def run_calls(self, expected, function, *arguments):
        compiled = jax.jit(function).lower(*arguments).compile()
        self.assertEqual(calls(compiled), sorted(expected))
        return compiled(*arguments)

    @parameterized.parameters(range(10))
    def test_value_and_gradient_with_random_options(self, seed):
        rng = self.rng
        classes = int(np.exp(rng.uniform(1, 11)))
        logits = self.normal((5, classes + seed % 2), DTYPES[seed % 3], scale=2)
        labels = self.integers(5, classes)
        logits[0, labels[0]] = 16  # A confident row.
        labels[1] = -100
        mask = np.array([1, 1, 1, 0, 1])
        logits[:, classes:] = logits[[1, 3]] = np.nan
        choices = {
            "weights": 1 + rng.random(5, F32),
            "class_weights": 0.5 + rng.random(classes, F32),
            "label_smoothing": 0.2,
            "z_loss": 1e-2,
            "softcap": 30.0,
            "logit_scale": 0.7,
            "temperature": 0.8 + rng.random(5, F32),
        }
        options = {name: value for name, value in choices.items() if rng.random() < 0.4}
        options |= {"mask": mask, "num_classes": classes, "reduction": rng.choice(["sum", "mean"])}
        exact = oracle.CrossEntropy(logits, labels, **options)
        has_aux = seed >= 6
        loss = functools.partial(jaxlp.cross_entropy, return_aux=has_aux, **options)
        value, gradient = self.run_calls(
            ONE, jax.value_and_grad(loss, has_aux=has_aux), logits, labels
        )
        if has_aux:
            value, aux = value
            self.assert_close(aux.nll, exact.nll)
            self.assert_close(aux.entropy, exact.entropy)
            self.assert_same(aux.argmax, exact.argmax)
        self.assert_close(value, exact.loss)
        self.assert_close(gradient, exact.gradient(), dtype=logits.dtype)

    @parameterized.named_parameters(
        ("plus another term", lambda loss, aux: loss + 1, 1, ONE),
        ("scaled", lambda loss, aux: 3 * loss, 3, TWO),
        ("with its aux", lambda loss, aux: loss + aux.nll.sum(), 2, TWO),
    )
    def test_one_pass_only_for_a_cotangent_of_one(self, objective, factor, kernels):
        logits, labels = self.normal((3, 50), BF16), self.integers(3, 50)
        loss = functools.partial(
            jaxlp.cross_entropy, labels=labels, reduction="sum", return_aux=True
        )
        _, gradient = self.run_calls(
            kernels, jax.value_and_grad(lambda x: objective(*loss(x))), logits
        )
        exact = oracle.CrossEntropy(logits, labels, reduction="sum")
        self.assert_close(gradient, exact.gradient(factor))

    def test_eagerly_under_debug_nans(self):
        logits, labels = self.normal((2, 3, 50)), self.integers((2, 3), 50)
        with jax.debug_nans(True):
            losses = jax.vmap(jaxlp.cross_entropy)(logits, labels)
            _, pull = jax.vjp(lambda x: jaxlp.cross_entropy(x, labels), logits)
            pull(1.0)[0].delete()  # As donating it would.
            (gradient,) = pull(1.0)
        self.assert_close(losses, [each.loss for each in map(oracle.CrossEntropy, logits, labels)])
        self.assert_close(gradient, oracle.CrossEntropy(logits, labels).gradient())

    @parameterized.product(
        [
            {"loss": jaxlp.cross_entropy, "has_labels": True},
            {"loss": jaxlp.cross_entropy, "has_labels": False},
            {"loss": jaxlp.divergence, "has_labels": False},
        ],
        wrap=[False, True],
    )
    def test_no_early_gradient_without_an_outer_jit(self, loss, has_labels, wrap):
        logits = jnp.asarray(self.normal((4, 500)))
        other = jnp.zeros(4, int) if has_labels else jnp.abs(logits)
        _, pull = jax.vjp(lambda x: (jax.jit(loss) if wrap else loss)(x, other), logits)
        kept = [x for x in jax.tree.leaves(pull) if x.shape == logits.shape]
        self.assertLen(kept, 1 if has_labels else 2)

    def test_mapped_and_scanned_gradients(self):
        logits, labels = self.normal((2, 3, 50), BF16), self.integers((2, 3), 50)
        step = jax.value_and_grad(jaxlp.cross_entropy)
        exact = [each.gradient() for each in map(oracle.CrossEntropy, logits, labels)]
        for repeated in (jax.vmap(step), lambda *x: jax.lax.map(lambda each: step(*each), x)):
            _, gradients = self.run_calls(ONE, repeated, logits, labels)
            self.assert_close(gradients, exact)

    @parameterized.parameters(
        (BF16, {}),
        (F32, {"softcap": 3.0, "label_smoothing": 0.1, "z_loss": 0.01, "temperature": 2}),
    )
    def test_tangent_and_hessian_products(self, dtype, options):
        logits, labels = self.normal((3, 9001), dtype), self.integers(3, 9001)
        exact = functools.partial(oracle.CrossEntropy, labels=labels, **options)
        tangent = self.uphill(exact(logits).gradient(), dtype)
        product = oracle.directional(lambda x: exact(x).gradient(), logits, tangent)
        allowance = "f32 higher derivative" if dtype == F32 else None
        loss = functools.partial(jaxlp.cross_entropy, labels=labels, **options)

        def along(function):
            return lambda x, tangent: jax.jvp(function, (x,), (tangent,))[1]

        slope = self.run_calls(["softmax_with_tangent"], along(loss), logits, tangent)
        self.assert_close(slope, np.vdot(exact(logits).gradient(), oracle.f64(tangent)))
        kernels = ["softmax_with_tangent", "softmax_curvature"]
        found = self.run_calls(kernels, along(jax.grad(loss)), logits, tangent)
        self.assert_close(found, product, dtype=dtype, allowance=allowance)

    def test_linear_loss_reads_its_logits_once(self):
        hidden, head, labels = self.normal((40, 7)), self.normal((50, 7)), self.integers(40, 50)
        loss = functools.partial(jaxlp.linear_cross_entropy, chunk_size=8)
        kernels = [*ONE, *3 * list(support.product_kernels())]
        _, found = self.run_calls(kernels, jax.value_and_grad(loss, (0, 1)), hidden, head, labels)
        exact = oracle.LinearCrossEntropy(hidden, head, 0, labels).gradients()
        jax.tree.map(self.assert_close, found, exact[:2])

    @parameterized.product(api=[jaxlp, jaxlp.reference], from_head=[False, True])
    def test_traced_options_are_differentiable(self, api, from_head):
        hidden, head = self.normal((4, 3)), self.normal((30, 3))
        logits = oracle.f64(hidden) @ oracle.f64(head).T
        labels = np.append(logits[:3].argmin(-1), -100)  # So that no derivative cancels.
        source = jaxlp.Logits(hidden, head) if from_head else jaxlp.Logits(logits.astype(F32))
        options = {"temperature": 1.5, "label_smoothing": 0.0, "z_loss": 0.25}
        loss = jax.jit(lambda options: api.cross_entropy(source, labels, **options))
        for name, found in jax.jit(jax.grad(loss))(options).items():

            def exact(value, name=name):
                return oracle.CrossEntropy(logits, labels, **options | {name: value}).loss

            self.assert_close(found, oracle.directional(exact, options[name], 1))
        for bad in ({"temperature": 0.0}, {"temperature": -1.0}, {"label_smoothing": 1.5}):
            self.assert_same(loss(options | bad), np.nan)


if __name__ == "__main__":
    absltest.main()
