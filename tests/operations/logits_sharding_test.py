"""Log-probabilities, soft targets, divergences and top-k with the tokens and the classes split."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from tests import oracle, support
from tests.operations.meshes import ShardingTestCase, make_mesh, with_harmful_padding
from tests.support import F32

K = 3


def objective(point, teacher, targets, ids, classes, api=jaxlp, **axis):
    """A sum over the tokens that uses every function, and the top classes."""
    *student, temperature = point
    student = jaxlp.Logits(*student, num_classes=classes, chunk_size=5)
    teacher = jaxlp.Logits(*teacher, num_classes=classes, softcap=4.0)
    options = {"temperature": temperature, **axis}
    summed = {"reduction": "sum", "mask": ids[:, 0] >= 0, **options}
    found = api.log_probs(student, ids, **options)
    top, top_ids = api.top_k(student, K, **options)
    total = (found.entropy + found.lse).sum() - found.values.sum() - top.sum()
    total += api.cross_entropy(student, targets, label_smoothing=0.1, **summed)
    return total + api.divergence(student, teacher, beta=0.25, **summed), top_ids


def both_modes_with_ids(function):
    def run(point, tangent, *constants):
        def at(point):
            return function(point, *constants)

        value, slope, ids = jax.jvp(at, (point,), (tangent,), has_aux=True)
        return value, slope, ids, jax.grad(at, has_aux=True)(point)[0]

    return run


def problem(case, from_head, tokens=24, width=400, classes=397):
    def side(depth):
        if from_head:
            return case.normal((tokens, depth)), case.normal((width, depth), scale=0.5)
        return (case.normal((tokens, width), scale=2),)

    point = (*side(8), 1 + case.rng.random(tokens, F32))
    if not from_head:  # Equal tops on two devices, and a device that has only masked classes.
        point[0][1, [0, classes - 1]] = 9
        point[0][0, : width // 2] = -np.inf
    ids = case.integers((tokens, 2), classes)
    ids[0] = -100
    tangent = jax.tree.map(lambda x: case.normal(x.shape, mean=1), point)
    targets = case.rng.dirichlet(np.ones(width), tokens).astype(F32)
    side_specs = (P("x"), P("y")) if from_head else (P("x", "y"),)
    point_specs = (*side_specs, P("x"))
    specs = point_specs, point_specs, side_specs, P("x", "y"), P("x")
    function = functools.partial(objective, classes=classes)
    return function, (point, tangent, side(4), targets, ids), specs


def assert_as_the_reference(case, actual, function, arrays):
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: oracle.f64(x) if x.dtype == F32 else x, arrays)
        expected = jax.jit(both_modes_with_ids(functools.partial(function, api=jaxlp.reference)))(
            *wide
        )
    for found, exact in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        if exact.dtype == np.int32:
            case.assert_same(found, exact)
        else:
            allowance = "f32 gradient that changes sign"
            case.assert_close(np.ravel(found), np.ravel(exact), allowance=allowance)


class LogitsShardingTest(ShardingTestCase):
    @parameterized.product(from_head=[False, True], kind=["auto", "explicit", "manual"])
    def test_equals_one_device_and_sends_no_logits(self, from_head, kind):
        function, arrays, specs = problem(self, from_head)
        whole = function
        if kind == "manual":

            @jax.shard_map(in_specs=specs[1:], out_specs=(P(), P("x")))
            def whole(*arrays):
                total, ids = function(*arrays, vocab_axis_name="y")
                return jax.lax.psum(total, "x"), ids

        mesh = make_mesh("auto" if kind == "manual" else kind)
        results, transfers = self.run_sharded(both_modes_with_ids(whole), mesh, arrays, specs)
        assert_as_the_reference(self, results, function, arrays)
        self.assertEqual({t.kind for t in transfers}, {"all-reduce"})
        # Apart from the head's gradient, there are a few values for each of a device's 12 tokens.
        self.assertLessEqual(max(t.size for t in transfers if t.size != 200 * 8), 12 * 8)

    @parameterized.parameters(False, True)
    def test_pipeline_that_leaves_an_explicit_axis_open(self, from_head):
        function, arrays, specs = problem(self, from_head)
        stages = jax.tree.map(lambda spec: P("x") if spec[0] == "x" else P(), specs[1:])

        @jax.shard_map(in_specs=stages, out_specs=(P(), P("x")), axis_names={"x"})
        def pipeline(*arrays):
            total, ids = function(*arrays)
            return jax.lax.psum(total, "x"), ids

        results, _ = self.run_sharded(
            both_modes_with_ids(pipeline), make_mesh("explicit"), arrays, specs
        )
        assert_as_the_reference(self, results, function, arrays)

    @parameterized.parameters(False, True)
    def test_sizes_that_do_not_divide_the_mesh(self, from_head):
        function, arrays, specs = problem(self, from_head, tokens=7, width=5, classes=5)

        def constrained(*arrays):
            return both_modes_with_ids(function)(*with_harmful_padding(arrays, specs))

        results, _ = self.run_sharded(constrained, make_mesh("auto"), arrays, P())
        assert_as_the_reference(self, results, function, arrays)

    @parameterized.parameters("auto", "explicit")
    def test_teacher_of_another_width(self, kind):
        def divergence(hidden, head, other_head):
            sides = (jaxlp.Logits(hidden, x, num_classes=37) for x in (head, other_head))
            return jaxlp.divergence(*sides)

        hidden, *heads = self.normal((6, 4)), self.normal((40, 4)), self.normal((48, 4))
        specs = P("x"), P("y"), P("y")
        found, _ = self.run_sharded(divergence, make_mesh(kind), (hidden, *heads), specs)
        sides = (oracle.Softmax(oracle.f64(hidden) @ head.T, num_classes=37) for head in heads)
        self.assert_close(found, oracle.Divergence(*sides).loss)

    @parameterized.parameters((P("x"), P("y"), P()), (P(), P(), P("y")))
    def test_explicit_specs_that_differ_with_no_labels(self, *specs):
        def gradient(logits, other, temperature, api=jaxlp):
            def total(temperature):
                options = {"temperature": temperature}
                found = api.log_probs(logits, **options).entropy.sum()
                found += api.cross_entropy(logits, other**2, **options)
                found += api.divergence(logits, other, **options)
                return found + api.top_k(logits, 2, **options)[0].sum()

            return jax.grad(total)(temperature)

        arrays = *self.normal((2, 4, 8)), 1 + self.rng.random(4, F32)
        found, _ = self.run_sharded(gradient, make_mesh("explicit"), arrays, specs)
        with jax.enable_x64():
            exact = jax.jit(functools.partial(gradient, api=jaxlp.reference))(
                *map(oracle.f64, arrays)
            )
        self.assert_close(found, exact, allowance="f32 gradient that changes sign")

    @parameterized.parameters("auto", "explicit")
    def test_split_tokens_still_take_one_pass(self, kind):
        arrays = self.normal((8, 30)), self.integers(8, 30)
        with jax.set_mesh(make_mesh(kind)):
            sharded = jax.device_put(arrays, P("x"))
            step = jax.jit(jax.value_and_grad(jaxlp.cross_entropy)).lower(*sharded).compile()
            self.assert_close(step(*sharded)[1], oracle.CrossEntropy(*arrays).gradient())
        self.assertEqual(support.kernels_in(step.as_text()), {"softmax_with_gradient"})


if __name__ == "__main__":
    absltest.main()
