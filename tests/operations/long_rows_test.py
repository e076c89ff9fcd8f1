"""The functions of logits under JAX's transformations, on rows that take the kernels' main loops.

transformations_test.py has short f32 rows, and cotangents that are never 1. Here the objective is
the plain sum, so the gradients that are found early go through each transformation too.
"""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.operations import catalog
from tests.support import BF16, F16, F32

CLASSES = 531  # Too many to be taken in groups of rows, and no multiple of a vector.
OPERATIONS = catalog.of_logits(CLASSES)
MATRICES = ("logits", "hidden", "head", "other_logits", "other_hidden", "other_head", "targets")
# These find a gradient with their value.
EARLY = {
    "cross_entropy": "softmax_with_gradient",
    "linear_loss": "softmax_with_gradient",
    "linear_loss_of_few_tokens": "softmax_with_gradient",
}


@dataclasses.dataclass(eq=False)
class Sum:
    """The sum of an operation's results, as a function of its first argument."""

    operation: catalog.Operation
    arguments: dict

    @property
    def name(self):
        return self.operation.moving[0]

    @property
    def point(self):
        return self.arguments[self.name]

    def __call__(self, point):
        return self.operation.function(jaxlp, **self.arguments | {self.name: point}).sum()

    def exact(self, point):
        return self.operation.exact(**self.arguments | {self.name: oracle.f64(point)}).sum()

    def gradient(self, shift=0):
        return oracle.flat_gradient(self.exact, oracle.f64(self.point) + shift)


def each_operation(*dtypes):
    """A Fisher product has its inputs' dtype, so only in f32 is its value as exact as a loss."""
    turns = zip(OPERATIONS, itertools.cycle(dtypes))
    cases = ((name, F32 if "fisher" in name else dtype) for name, dtype in turns)
    return parameterized.named_parameters((f"{n}_{dtype}", n, dtype) for n, dtype in cases)


class LongRowsTest(support.TestCase):
    def draw(self, name, dtype):
        operation = OPERATIONS[name]
        drawn = operation.draw(self)
        return Sum(
            operation, {n: x.astype(dtype) if n in MATRICES else x for n, x in drawn.items()}
        )

    def assert_gradient(self, found, exact, function):
        if function.name == "hidden" and function.point.dtype != F32:
            return self.assert_product(found.ravel(), exact, function.point.dtype)
        allowance = function.operation.allowance if found.dtype == F32 else None
        self.assert_close(found.ravel(), exact, dtype=function.point.dtype, allowance=allowance)

    @each_operation(BF16, BF16, F16)
    def test_first_derivatives(self, name, dtype):
        function = self.draw(name, dtype)
        point, exact = function.point, function.gradient()
        tangent = self.uphill(exact, dtype).reshape(point.shape)

        def in_a_loop(x):
            return jax.lax.map(jax.checkpoint(function), x[None]).sum()

        def run(x):
            gradient = jax.grad(function)
            mapped = jax.vmap(gradient)(jnp.stack([tangent, x]))[1]
            return jax.jvp(function, (x,), (tangent,)), (
                gradient(x),
                mapped,
                jax.grad(in_a_loop)(x),
            )

        lowered = jax.jit(run).lower(point)
        self.assertContainsSubset(
            function.operation.kernels, support.kernel_jobs(lowered.as_text())
        )
        if name in EARLY and (dtype != F16 or name == "cross_entropy"):
            self.assertIn(EARLY[name], support.kernels_in(lowered.as_text()))
        (value, slope), gradients = lowered.compile()(point)
        self.assert_close(value, function.exact(point))
        self.assert_close(slope, exact @ oracle.f64(tangent).ravel())
        for found in gradients:
            self.assert_gradient(found, exact, function)

    @each_operation(F32)
    def test_hessian_products(self, name, dtype):
        function = self.draw(name, dtype)
        point, direction = function.point, self.normal(function.point.shape)
        gradient = jax.grad(function)

        def run(x):
            along = jax.grad(lambda x: (gradient(x) * direction).sum())
            return jax.jvp(gradient, (x,), (direction,))[1], along(x)

        shift = 1e-5 * oracle.f64(direction)
        exact = (function.gradient(shift) - function.gradient(-shift)) / 2e-5
        for found in jax.jit(run)(point):
            self.assert_close(found.ravel(), exact, allowance="f32 higher derivative")

    @parameterized.parameters(2, None)
    def test_hessian_product_in_a_head_with_few_tokens(self, chunk_size):
        point = self.normal((3, 16)), self.normal((CLASSES, 16), scale=0.25)
        direction, labels = jax.tree.map(lambda x: self.normal(x.shape), point), [5, -100, 70]

        @jax.grad
        def gradient(point):
            return jaxlp.linear_cross_entropy(*point, labels, chunk_size=chunk_size)

        def run(point):
            _, pull = jax.vjp(gradient, point)
            return jax.jvp(gradient, (point,), (direction,))[1], *pull(direction)

        moved = (x + 1e-40j * oracle.f64(dx) for x, dx in zip(point, direction, strict=True))
        exact = oracle.LinearCrossEntropy(*moved, 0, labels).gradients()
        for found in jax.jit(run)(point):
            for actual, expected in zip(found, exact[:2], strict=True):
                allowance = "f32 head of many classes"
                self.assert_close(actual.ravel(), expected.imag.ravel() * 1e40, allowance=allowance)


if __name__ == "__main__":
    absltest.main()
