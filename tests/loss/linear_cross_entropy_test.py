"""The linear loss, its tangent and its gradients against float64."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import BF16, DTYPES, F16, F32

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "logit_scale": 0.8}


def linear_loss(hidden, head, bias, labels, api=jaxlp, layout="vd", **options):
    head = head if layout == "vd" else head.T
    return api.linear_cross_entropy(hidden, head, labels, bias=bias, layout=layout, **options)


class LinearCrossEntropyTest(support.TestCase):
    def problem(self, tokens, depth, width, dtype=F32, head_dtype=None):
        hidden = self.normal((*tokens, depth), dtype)
        head = self.normal((width, depth), head_dtype or dtype, scale=depth**-0.5)
        return hidden, head, self.normal(width, head_dtype or dtype), self.integers(tokens, width)

    def check(
        self,
        hidden,
        head,
        bias,
        labels,
        api=jaxlp,
        layout="vd",
        chunk_size=None,
        return_aux=False,
        **options,
    ):
        exact, dtype = (
            oracle.LinearCrossEntropy(hidden, head, bias, labels, **options),
            hidden.dtype,
        )
        cotangent = self.normal(np.shape(exact.loss), mean=4)
        point, gradients = [hidden.copy(), head.copy(), bias.copy()], exact.gradients(cotangent)
        tangents = [self.uphill(g, x.dtype) for g, x in zip(exact.gradients(), point, strict=True)]
        d_logits = (
            oracle.f64(tangents[0]) @ oracle.f64(head.astype(dtype)).T
            + oracle.f64(hidden) @ oracle.f64(tangents[1]).T
        )
        along = exact.gradient() * (d_logits + oracle.f64(tangents[2]))
        for arrays in (point, tangents):  # What is not read may hold anything.
            arrays[0][labels == -100] = np.nan
            for array in arrays[1:]:
                array[options.get("num_classes", len(head)) :] = np.nan

        def derivatives(point, tangents, cotangent, labels):
            def loss(*point):
                how = {"api": api, "layout": layout, "chunk_size": chunk_size}
                found = linear_loss(*point, labels, return_aux=return_aux, **how, **options)
                return found if return_aux else (found, None)

            value, d_value, aux = jax.jvp(loss, point, tangents, has_aux=True)
            return value, aux, d_value, jax.vjp(loss, *point, has_aux=True)[1](cotangent)

        lowered = jax.jit(derivatives).lower(point, tangents, cotangent, labels)
        kernels = support.kernels_in(lowered.as_text())
        if api is not jaxlp or labels.size == 0:
            self.assertEmpty(kernels)
        else:
            self.assertContainsSubset({"softmax_with_tangent", *support.product_kernels()}, kernels)
            self.assertTrue(kernels & {"softmax_gradient", "softmax_with_gradient"})
        value, aux, d_value, actual = lowered.compile()(point, tangents, cotangent, labels)
        self.assert_close(value, exact.loss, dtype=F32)
        if return_aux:
            self.assert_close(aux.lse, exact.lse)
            self.assert_close(aux.entropy, exact.entropy)
            self.assert_same(aux.argmax, exact.argmax)
        self.assert_product(d_value, along.sum(-1 if np.ndim(exact.loss) else None), dtype)
        for primal, found, expected in zip(point, actual, gradients, strict=True):
            self.assertEqual(found.dtype, primal.dtype)
            self.assert_product(found, expected, dtype)

    @parameterized.product(
        dtypes=[(BF16, BF16), (BF16, F32), (F16, F32), (F32, BF16)], layout=["vd", "dv"]
    )
    def test_dtypes_and_layouts(self, dtypes, layout):
        problem = self.problem((3, 45), 40, 203, *dtypes)
        self.check(*problem, layout=layout, chunk_size=48, return_aux=layout == "dv")

    @parameterized.product(
        dtypes=[(BF16, BF16), (BF16, F32), (F16, F32)], sizes=[(20, 40, 203), (300, 40, 10)]
    )
    def test_few_tokens_or_few_classes(self, dtypes, sizes):
        tokens, depth, width = sizes
        *point, labels = self.problem((tokens,), depth, width, *dtypes)
        labels[::3] = -100
        chunk_size = 8 if dtypes[0] == dtypes[1] else None
        self.check(*point, labels, chunk_size=chunk_size, return_aux=tokens == 20)

    @parameterized.parameters(BF16, F32)
    def test_few_classes_in_chunks_that_overlap(self, dtype):
        """Exported, so that XLA multiplies and the way back has chunks too."""
        *point, labels = self.problem((700,), 512, 10, dtype)
        step = jax.jit(jax.grad(lambda *x: linear_loss(*x, labels), (1, 2)))
        exported = jax.export.export(step, disabled_checks=jaxlp.export_checks())(*point)
        self.assertIn("stablehlo.while", exported.mlir_module())
        _, *exact = oracle.LinearCrossEntropy(*point, labels).gradients()
        for found, expected in zip(exported.call(*point), exact, strict=True):
            self.assert_product(found, expected, dtype)

    @parameterized.product(
        sizes=[
            (1, 2, 3),
            (7, 63, 191),
            (193, 66, 193),
            (9, 1026, 1030),
            (1027, 30, 70),
            (12, 32, 3073),
        ],
        layout=["vd", "dv"],
    )
    def test_past_each_blocking_threshold(self, sizes, layout):
        """The sanitizer's experiment in `make gpu-check` repeats this test and its data."""
        tokens, depth, width = sizes
        options = {"chunk_size": tokens, "reduction": "none"}
        self.check(*self.problem((tokens + 1,), depth, width, BF16), layout=layout, **options)

    @support.with_seeds(on_kernels=12, on_reference=3)
    def test_random_options(self, seed, api):
        rng, width = self.rng, int(self.rng.integers(20, 500))
        tokens = (*map(int, rng.integers(2, 4, rng.integers(0, 2))), int(rng.integers(10, 40)))
        *point, labels = self.problem(
            tokens, 2 * int(rng.integers(8, 40)), width, [BF16, *DTYPES][seed % 4]
        )
        classes = int(rng.integers(10, width + 1))
        choices = {
            **OPTIONS,
            "weights": 1 + rng.random(tokens, F32),
            "class_weights": 0.5 + rng.random(classes, F32),
        }
        self.check(
            *point,
            np.where(rng.random(tokens) < 0.4, -100, labels % classes),
            api=api,
            layout=str(rng.choice(["vd", "dv"])),
            chunk_size=rng.choice([None, 1, 7]),
            reduction=["none", "sum", "mean"][seed % 3],
            num_classes=classes,
            return_aux=seed % 5 in (1, 2),
            **{name: value for name, value in choices.items() if rng.random() < 0.5},
        )

    @parameterized.parameters(BF16, F32)
    def test_no_tokens_or_all_ignored(self, dtype):
        for tokens in ((0,), (2, 0), (5,)):
            *point, labels = self.problem(tokens, 4, 9, dtype)
            self.check(*point, np.full_like(labels, -100), chunk_size=2)

    @support.with_dtypes()
    def test_bad_label_poisons_its_token_and_the_head(self, dtype):
        *point, _ = self.problem((3,), 4, 9, dtype)
        loss, (d_hidden, d_head) = jax.value_and_grad(linear_loss, (0, 1))(
            *point, np.array([1, 9, -100])
        )
        self.assertTrue(np.isnan(loss) and np.isnan(d_head).all())
        self.assert_same(np.isnan(d_hidden).all(-1), [False, True, False])

    def test_error_does_not_grow_with_the_chunk_count(self):
        hidden, head, bias, labels = self.problem((256,), 32, 40, BF16)
        exact = oracle.LinearCrossEntropy(hidden, head, bias, labels).gradients()[1]
        errors = []
        for chunk_size in (256, 16, 1):
            gradient = jax.grad(linear_loss, 1)(hidden, head, bias, labels, chunk_size=chunk_size)
            errors.append(np.linalg.norm(oracle.f64(gradient) - exact) / np.linalg.norm(exact))
        self.assertLess(max(errors), min(1.05 * errors[0], 0.003))

    @parameterized.parameters("mean", "none")
    def test_fp16_with_loss_scaling_does_not_underflow(self, reduction):
        hidden, head, bias, labels = self.problem((8,), 16, 32000, F16, F32)
        hidden = abs(hidden)  # So that the terms of a gradient do not cancel.
        # Eight tokens with the weight that each has in a mean over 8192.
        options = {"reduction": "sum", "weights": 1 / 8192}

        def scaled(head):
            losses = linear_loss(hidden, head, bias, labels, reduction=reduction, weights=1 / 8192)
            return 65536 * (losses.sum() if reduction == "none" else losses / 1024)

        exact = oracle.LinearCrossEntropy(hidden, head, bias, labels, **options).gradients(65536.0)[
            1
        ]
        self.assert_product(64 * jax.grad(scaled)(head), 64 * exact, F16)

    @parameterized.parameters("sum", "none")
    def test_fp16_keeps_the_gradient_of_a_confident_token(self, reduction):
        def log_odds(head):
            nll = jaxlp.linear_cross_entropy(np.ones((1, 1), F16), head, [0], reduction=reduction)
            return (-nll - jnp.log(-jnp.expm1(-nll))).sum()

        gradient = jax.grad(log_odds)(np.array([[28], [0]], F16))
        self.assert_product(gradient, [[1], [-1]], F16)

    @parameterized.product(reduction=["sum", "none"], tokens=[2, 64])
    def test_fp16_keeps_it_beside_a_token_that_is_not_confident(self, reduction, tokens):
        hidden, labels = np.tile(np.eye(2, dtype=F16), (tokens // 2, 1)), np.zeros(tokens, int)
        head = np.zeros((50257, 2), F32)
        head[0, 0] = 28

        def scaled(head):
            return (
                2**24 * jaxlp.linear_cross_entropy(hidden, head, labels, reduction=reduction).sum()
            )

        miss = 2**24 * (tokens // 2) / (np.exp(28) + 50256)
        gradient = jax.grad(scaled)(head)[1:3, 0]
        self.assert_product(gradient, [miss, miss], F16)

    @parameterized.parameters(2, 40)
    def test_fp16_takes_tangents_below_its_range(self, tokens):
        hidden, head, bias, labels = self.problem((tokens,), 4, 9, F16, F32)
        gradient = oracle.LinearCrossEntropy(hidden, head, bias, labels).gradients()[1]
        tangent = self.uphill(gradient) * F32.type(1e-12)
        _, slope = jax.jvp(lambda x: linear_loss(hidden, x, bias, labels), (head,), (tangent,))
        self.assert_close(slope, np.vdot(gradient, tangent))

    @parameterized.product(dtype=[BF16, F16], tokens=[6, 80], outer=["forward", "reverse"])
    def test_hessian_product_in_16_bits(self, dtype, tokens, outer):
        hidden, head, bias, labels = self.problem((tokens,), 16, 50, dtype)
        tangent = self.normal(head.shape, dtype)
        gradient = jax.grad(lambda x: linear_loss(hidden, x, bias, labels, chunk_size=4))
        if outer == "forward":
            _, product = jax.jvp(gradient, (head,), (tangent,))
        else:
            (product,) = jax.vjp(gradient, head)[1](tangent)
        wide = oracle.f64(hidden) + 0j
        exact = oracle.directional(
            lambda x: oracle.LinearCrossEntropy(wide, x, bias, labels).gradients()[1], head, tangent
        )
        self.assert_product(product.ravel(), exact.ravel(), dtype)

    def test_hessian_product_at_a_tie(self):
        step = jax.value_and_grad(lambda x: jaxlp.linear_cross_entropy(x, np.eye(2, dtype=BF16), 0))
        _, (tangent, product) = jax.jvp(step, (jnp.zeros(2, BF16),), (jnp.array([1, 0], BF16),))
        self.assert_close(tangent, -0.5)
        self.assert_close(product, [0.25, -0.25])

    def test_aux_of_a_scalar_loss_is_differentiable(self):
        hidden, head, bias, labels = self.problem((5,), 2, 3)

        def both(head):
            loss, aux = linear_loss(hidden, head, bias, labels, reduction="sum", return_aux=True)
            return loss + 0.1 * (aux.lse**2).sum()

        exact = oracle.LinearCrossEntropy(hidden, head, bias, labels, reduction="sum", z_loss=0.1)
        for jacobian in (jax.jacfwd, jax.jacrev):
            self.assert_close(jax.jit(jacobian(both))(head), exact.gradients()[1])

    def test_derivative_of_aux_under_vmap_over_the_weights(self):
        hidden, head, bias, labels = self.problem((5,), 2, 3)

        def nll(head, weights):
            return linear_loss(hidden, head, bias, labels, weights=weights, return_aux=True)[1].nll

        gradient = jax.grad(lambda head: jax.vmap(nll, (None, 0))(head, jnp.ones((3, 5))).sum())(
            head
        )
        exact = oracle.LinearCrossEntropy(hidden, head, bias, labels, reduction="sum").gradients(
            3.0
        )[1]
        self.assert_close(gradient.ravel(), exact.ravel())


if __name__ == "__main__":
    absltest.main()
