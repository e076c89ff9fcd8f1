"""JAX's transformations, on a bigram model that uses both the lookup and the loss."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import BF16, F32

ROWS, CLASSES, TOKENS = 4, 5, 6
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "logit_scale": 0.8}
FORWARD = ("gather", "cross_entropy_statistics")
TANGENT = (*FORWARD, "cross_entropy_tangent")
GRADIENT = (*FORWARD, "cross_entropy_gradient", "sum_rows")


def bigram_loss(table, ids, labels, weights, class_weights):
    logits = jaxlp.embedding(table, ids, padding_idx=0)
    return jaxlp.cross_entropy(
        logits, labels, weights=weights, class_weights=class_weights, **OPTIONS
    )


def exact_loss_and_gradient(table, ids, labels, weights, class_weights):
    table = oracle.f64(table)
    logits = np.where((ids == 0)[:, None], table[ids].real, table[ids])
    exact = oracle.CrossEntropy(
        logits, labels, weights=weights, class_weights=class_weights, **OPTIONS
    )
    selects = (ids == np.arange(len(table))[:, None]) & (ids != 0)
    return exact.loss, selects @ exact.gradient()


class BigramTestCase(support.TestCase):
    def arguments(self, tokens=TOKENS):
        return (
            self.normal((ROWS, CLASSES)),
            self.rng.permutation(np.arange(tokens, dtype=np.int32) % ROWS),
            np.append(self.integers(tokens - 1, CLASSES), np.int32(-100)),
            1 + self.rng.random(tokens, F32),
            1 + self.rng.random(CLASSES, F32),
        )

    def setUp(self):
        super().setUp()
        self.table, *rest = self.arguments()
        self.loss = lambda table: bigram_loss(table, *rest)
        self.gradient_at = lambda table: exact_loss_and_gradient(table, *rest)[1]
        self.value, self.gradient = exact_loss_and_gradient(self.table, *rest)
        self.tangent = self.uphill(self.gradient)
        self.slope = np.vdot(self.gradient, self.tangent)


class DifferentiationTest(BigramTestCase):
    def test_eager(self):
        for disabled in (False, True):
            with jax.disable_jit(disabled):
                self.assert_close(self.loss(self.table), self.value)
                self.assert_close(jax.grad(self.loss)(self.table), self.gradient)
                self.assert_close(jax.jvp(self.loss, (self.table,), (self.tangent,))[1], self.slope)

    def test_strict_promotion(self):
        with jax.numpy_dtype_promotion("strict"):
            self.assert_close(jax.grad(self.loss)(self.table), self.gradient)
            self.assertEqual(jax.hessian(self.loss)(self.table.astype(BF16)).dtype, BF16)

    def test_jacobians_run_kernels(self):
        for jacobian, kernels in ((jax.jacfwd, TANGENT), (jax.jacrev, GRADIENT)):
            gradient = self.run_kernels(kernels, jacobian(self.loss), self.table)
            self.assert_close(gradient, self.gradient)

    def test_linearize_and_transpose_twice(self):
        _, push = jax.linearize(self.loss, self.table)
        pull = jax.linear_transpose(push, self.table)
        push_again = jax.linear_transpose(pull, F32.type(1))
        self.assert_close(push(self.tangent), self.slope)
        self.assert_close(*pull(F32.type(1)), self.gradient)
        self.assert_close(*push_again((self.tangent,)), self.slope)

    def test_lookup_transposes_directly(self):
        ids, cotangent = np.array([3, 1, 3, 9]), self.normal((4, CLASSES))
        pull = jax.linear_transpose(lambda table: jaxlp.embedding(table, ids), self.table)
        self.assert_close(*pull(cotangent), oracle.embedding_gradient(cotangent, ids, ROWS))

    def test_derivatives_of_the_linear_maps(self):
        def push(tangent):
            return jax.jvp(self.loss, (self.table,), (tangent,))[1]

        def pull(cotangent):
            return jax.vjp(self.loss, self.table)[1](cotangent)[0]

        self.assert_close(jax.grad(push)(self.tangent), self.gradient)
        self.assert_close(jax.jacfwd(pull)(2.0), self.gradient)
        self.assert_close(jax.jacrev(pull)(2.0), self.gradient)

    @parameterized.product(outer=[jax.jacfwd, jax.jacrev], inner=[jax.jacfwd, jax.jacrev])
    def test_hessian(self, outer, inner):
        basis = np.eye(self.table.size).reshape(-1, ROWS, CLASSES)
        exact = [oracle.directional(self.gradient_at, self.table, e).ravel() for e in basis]
        hessian = jax.jit(outer(inner(self.loss)))(self.table)
        self.assert_close(hessian.reshape(len(basis), -1), exact, allowance="f32 higher derivative")

    @parameterized.parameters("fff", "ffr", "frr", "rrr", "rfr")
    def test_third_order(self, modes):
        first, second, third = (jax.jacfwd if mode == "f" else jax.grad for mode in modes)

        def curvature(table):
            return second(first(lambda t: self.loss(table + t * self.tangent)))(0.0)

        def exact_product(t):
            point = self.table + t * oracle.f64(self.tangent)
            return oracle.directional(self.gradient_at, point, self.tangent)

        exact = (exact_product(1e-5) - exact_product(-1e-5)) / 2e-5
        actual = jax.jit(third(curvature))(self.table)
        self.assert_close(actual, exact, allowance="f32 higher derivative")

    def test_hessian_product_in_bf16(self):
        logits, tangent = self.normal((2, 3, 500), BF16)
        labels = self.integers(3, 500)
        gradient = jax.grad(lambda x: jaxlp.cross_entropy(x, labels))
        exact = oracle.directional(
            lambda x: oracle.CrossEntropy(x, labels).gradient(), logits, tangent
        )
        self.assert_close(jax.jvp(gradient, (logits,), (tangent,))[1], exact, dtype=BF16)

    @parameterized.parameters(*support.WRAPPERS)
    def test_control_flow(self, name):
        wrap = support.WRAPPERS[name]
        gradient = self.run_kernels(GRADIENT, jax.grad(wrap(self.loss)), self.table)
        self.assert_close(gradient, self.gradient)
        push = functools.partial(jax.jvp, wrap(self.loss))
        self.assert_close(
            self.run_kernels(TANGENT, push, (self.table,), (self.tangent,))[1], self.slope
        )


class BatchingTest(BigramTestCase):
    def check(self, function, arguments, examples):
        values, gradients = self.run_kernels(GRADIENT, function, *arguments)
        exact = [exact_loss_and_gradient(*example) for example in examples]
        self.assert_close(values.ravel(), [value for value, _ in exact])
        self.assert_close(gradients.reshape(-1, ROWS, CLASSES), [gradient for _, gradient in exact])

    @parameterized.parameters(*(((i,),) for i in range(5)), ((0, 1, 4),), (tuple(range(5)),))
    def test_vmap(self, mapped):
        examples, axes, stacked = self.batch(self.arguments, mapped)
        self.check(jax.vmap(jax.value_and_grad(bigram_loss), axes), stacked, examples)

    @parameterized.parameters((0, 1), (1, 0), (4, 2), (2, 4), (0, 4))
    def test_nested_vmap(self, outer, inner):
        function, options = jax.value_and_grad(bigram_loss), [[x] for x in self.arguments()]
        arguments = [x for (x,) in options]
        for mapped, size in ((inner, 2), (outer, 3)):
            options[mapped] = [self.arguments()[mapped] for _ in range(size)]
            arguments[mapped] = np.stack(options[mapped])
            function = jax.vmap(function, [0 if i == mapped else None for i in range(5)])
        examples = []
        for first, second in itertools.product(options[outer], options[inner]):
            examples.append(
                [{outer: first, inner: second}.get(i, x[0]) for i, x in enumerate(options)]
            )
        self.check(function, arguments, examples)

    def test_bad_id_does_not_reach_the_next_table(self):
        tables = self.normal((2, 3, 8))
        rows, pull = jax.vjp(lambda t: jax.vmap(jaxlp.embedding)(t, jnp.array([3, -1])), tables)
        self.assert_same(rows, np.full((2, 8), np.nan))
        self.assert_same(*pull(jnp.ones_like(rows)), np.zeros(tables.shape))

    def test_empty_batch(self):
        values, gradients = jax.vmap(jax.value_and_grad(self.loss))(jnp.zeros((0, ROWS, CLASSES)))
        self.assertEqual((values.shape, gradients.shape), ((0,), (0, ROWS, CLASSES)))


class ExportTest(BigramTestCase):
    def test_symbolic_sizes(self):
        rows, classes, tokens = jax.export.symbolic_shape("rows, classes, tokens")
        shapes = (rows, classes), (tokens,), (tokens,), (tokens,), (classes,)
        types = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in self.arguments()))
        step = jax.jit(jax.value_and_grad(bigram_loss))
        exported = jax.export.export(step, disabled_checks=jaxlp.export_checks())(*types)
        self.assertEqual(support.kernels_in(exported.mlir_module()), set(GRADIENT))
        for count in (5, 200):
            arguments = self.arguments(count)
            jax.tree.map(
                self.assert_close, exported.call(*arguments), exact_loss_and_gradient(*arguments)
            )


if __name__ == "__main__":
    absltest.main()
