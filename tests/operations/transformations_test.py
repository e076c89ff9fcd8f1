"""JAX's transformations, on every operation, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jaxlp
from tests import oracle, support
from tests.operations.catalog import for_each_operation
from tests.support import F32

# Each leaves a scalar function of one array as it is.
WRAPPERS = {
    "checkpoint": lambda f: jax.checkpoint(lambda x: jnp.sqrt(jax.checkpoint(f)(x) ** 2)),
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() < 1e9, f, lambda _: 0.0, x),
    "scan": lambda f: lambda x: jax.lax.map(jax.checkpoint(f), jnp.stack([x, x])).mean(),
    "closure": lambda f: lambda x: jax.lax.fori_loop(0, 2, lambda _, s: s + f(x) / 2, 0.0),
}
MODES = {"f": jax.jacfwd, "r": jax.jacrev}


def objective(result):
    """Positive, with a third derivative, and with cotangents that depend on the result."""
    return (result * (1 + result * (1 + result * result / 16)) + 1).sum()


class Problem:
    """An operation as a scalar function of one vector, which holds all its moving arguments."""

    def __init__(self, operation, arguments):
        self.operation = operation
        self.arguments = arguments
        self.point = np.concatenate([arguments[name].ravel() for name in operation.moving])

    def unpacked(self, point):
        arguments = dict(self.arguments)
        for name in self.operation.moving:
            size = arguments[name].size
            arguments[name], point = point[:size].reshape(arguments[name].shape), point[size:]
        return arguments

    def __call__(self, point):
        return objective(self.operation.function(jaxlp, **self.unpacked(point)))

    def exact(self, point):
        return objective(self.operation.exact(**self.unpacked(oracle.f64(point))))

    def gradient(self, shift=0):
        return oracle.flat_gradient(self.exact, oracle.f64(self.point) + shift)

    def hessian_product(self, direction, step=1e-5):
        shift = step * oracle.f64(direction)
        return (self.gradient(shift) - self.gradient(-shift)) / (2 * step)

    def third_along(self, direction, step=1e-4):
        shift = step * oracle.f64(direction)
        return (self.gradient(shift) - 2 * self.gradient() + self.gradient(-shift)) / step**2


class DifferentiationTest(support.TestCase):
    def problem(self, operation):
        problem = Problem(operation, operation.draw(self))
        return problem, problem.point, problem.gradient()

    def run_on_kernels(self, operation, function, *arguments):
        lowered = jax.jit(function).lower(*arguments)
        self.assertContainsSubset(operation.kernels, support.kernel_jobs(lowered.as_text()))
        return lowered.compile()(*arguments)

    @for_each_operation()
    def test_eager(self, operation):
        problem, point, gradient = self.problem(operation)
        tangent = self.uphill(gradient)
        self.assert_close(problem(point), problem.exact(point))
        self.assert_close(jax.grad(problem)(point), gradient, allowance=operation.allowance)
        self.assert_close(jax.jvp(problem, (point,), (tangent,))[1], gradient @ tangent)

    @for_each_operation()
    def test_linear_maps(self, operation):
        problem, point, gradient = self.problem(operation)
        tangent, one = self.uphill(gradient), F32.type(1)

        def maps(point):
            _, push = jax.linearize(problem, point)
            pull = jax.linear_transpose(push, point)

            def jvp(tangent):
                return jax.jvp(problem, (point,), (tangent,))[1]

            slopes = push(tangent), *jax.linear_transpose(pull, one)((tangent,))
            transposes = *pull(one), *jax.linear_transpose(jvp, point)(one)
            return slopes, (*transposes, jax.grad(jvp)(tangent), *jax.jacfwd(pull)(one))

        slopes, gradients = self.run_on_kernels(operation, maps, point)
        for slope in slopes:
            self.assert_close(slope, gradient @ tangent)
        for found in gradients:
            self.assert_close(found, gradient, allowance=operation.allowance)

    @for_each_operation("ff", "fr", "rf", "rr")
    def test_hessian(self, operation, modes):
        problem, point, _ = self.problem(operation)
        outer, inner = map(MODES.get, modes)
        hessian = self.run_on_kernels(operation, outer(inner(problem)), point)
        exact = [problem.hessian_product(e) for e in np.eye(len(point))]
        self.assert_close(hessian.ravel(), np.ravel(exact), allowance=operation.higher_allowance)

    @for_each_operation("ffr", "rrf", "rfr", turns=1)
    def test_third_order(self, operation, modes):
        problem, point, _ = self.problem(operation)
        first, second, third = map(MODES.get, modes)
        direction = self.normal(len(point))

        def curvature(point):
            return second(first(lambda t: problem(point + t * direction)))(0.0)

        found = self.run_on_kernels(operation, third(curvature), point)
        self.assert_close(found, problem.third_along(direction), allowance="f32 higher derivative")

    @for_each_operation(*WRAPPERS, turns=3)
    def test_control_flow(self, operation, name):
        problem, point, gradient = self.problem(operation)
        wrapped, tangent = WRAPPERS[name](problem), self.uphill(gradient)

        def both_modes(point):
            return jax.grad(wrapped)(point), jax.jvp(wrapped, (point,), (tangent,))[1]

        found, slope = self.run_on_kernels(operation, both_modes, point)
        self.assert_close(found, gradient, allowance=operation.allowance)
        self.assert_close(slope, gradient @ tangent)

    @for_each_operation()
    def test_export_with_symbolic_sizes(self, operation):
        problem, _, gradient = self.problem(operation)
        shapes = {name: operation.shapes[name] for name in problem.arguments}
        (types,) = jax.export.symbolic_args_specs((problem.arguments,), (shapes,))
        export = jax.export.export(
            jax.jit(functools.partial(flat_gradient, operation)),
            disabled_checks=jaxlp.export_checks(),
        )
        exported = export(types)
        kernels = operation.kernels - support.product_kernels()
        self.assertContainsSubset(kernels, support.kernel_jobs(exported.mlir_module()))
        self.assertNotIn("head_product", support.kernels_in(exported.mlir_module()))
        self.assert_close(exported.call(problem.arguments), gradient, allowance=operation.allowance)


def value_of(operation, arguments):
    return objective(operation.function(jaxlp, **arguments))


def flat_gradient(operation, arguments):
    moving = {name: arguments[name] for name in operation.moving}
    gradients = jax.grad(lambda moved: value_of(operation, arguments | moved))(moving)
    return jnp.concatenate([gradients[name].ravel() for name in operation.moving])


def stacked(examples, names, axis):
    """The arguments for `vmap`, and their axes."""
    first = examples[0]
    mapped = {name: np.stack([x[name] for x in examples], axis) for name in names}
    return first | mapped, {name: axis if name in names else None for name in first}


class BatchingTest(support.TestCase):
    def examples(self, operation, shared, names, count=3):
        draws = [operation.draw(self) for _ in range(count)]
        return [shared | {name: draw[name] for name in names} for draw in draws]

    @for_each_operation()
    def test_vmap_over_each_argument(self, operation):
        shared = operation.draw(self)
        for names in (*([name] for name in shared), list(shared)):
            with self.subTest(mapped=names):
                self.check_vmap(operation, self.examples(operation, shared, names), names)

    def check_vmap(self, operation, examples, names):
        arguments, axes = stacked(examples, names, axis=-1)
        cotangents = np.array([1, 2, 3], F32)

        def values(moved):
            return jax.vmap(functools.partial(value_of, operation), (axes,))(arguments | moved)

        def run(moving):
            inside = jax.vmap(functools.partial(flat_gradient, operation), (axes,))(arguments)
            found, pull = jax.vjp(values, moving)
            return found, inside, *pull(cotangents)

        found, inside, outside = jax.jit(run)({name: arguments[name] for name in operation.moving})
        problems = [Problem(operation, example) for example in examples]
        gradients = np.array([problem.gradient() for problem in problems])
        self.assert_close(found, [problem.exact(problem.point) for problem in problems])
        self.assert_close(inside, gradients, allowance=operation.allowance)

        parts = [problems[0].unpacked(row) for row in gradients * cotangents[:, None]]
        exact = {name: np.stack([part[name] for part in parts], -1) for name in outside}
        exact = {name: x if name in names else x.sum(-1) for name, x in exact.items()}
        self.assert_close(
            *(np.concatenate([x[n].ravel() for n in outside]) for x in (outside, exact)),
            allowance=operation.allowance,
        )

    @for_each_operation()
    def test_vmap_of_jvp(self, operation):
        name = operation.moving[0]
        examples = self.examples(operation, operation.draw(self), [name])
        arguments, _ = stacked(examples, [name], axis=0)
        problems = [Problem(operation, example) for example in examples]
        gradients = np.array([p.unpacked(p.gradient())[name] for p in problems])
        tangents = self.uphill(gradients)

        def slope(x, tangent):
            return jax.jvp(lambda x: value_of(operation, arguments | {name: x}), (x,), (tangent,))[
                1
            ]

        found = jax.jit(jax.vmap(slope))(arguments[name], tangents)
        self.assert_close(found, (gradients * tangents).reshape(3, -1).sum(-1))

    @for_each_operation()
    def test_nested_vmap(self, operation):
        shared = operation.draw(self)
        first, second, *_, last = *shared, list(shared)[-1]
        for outer, inner in dict.fromkeys([(first, second), (second, first), (last, first)]):
            columns = self.examples(operation, shared, [inner], count=2)
            rows = self.examples(operation, shared, [outer])
            inner_arguments, inner_axes = stacked(columns, [inner], axis=0)
            outer_arguments, outer_axes = stacked(rows, [outer], axis=0)
            function = jax.vmap(functools.partial(flat_gradient, operation), (inner_axes,))
            arguments = inner_arguments | {outer: outer_arguments[outer]}
            found = jax.jit(jax.vmap(function, (outer_axes,)))(arguments)
            exact = [
                [Problem(operation, column | {outer: row[outer]}).gradient() for column in columns]
                for row in rows
            ]
            self.assert_close(found, exact, allowance=operation.allowance)

    @for_each_operation()
    def test_empty_batch(self, operation):
        problem = Problem(operation, operation.draw(self))
        points = jnp.zeros((0, len(problem.point)))
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(problem)))(points)
        self.assertEqual((values.shape, gradients.shape), ((0,), points.shape))


if __name__ == "__main__":
    absltest.main()
