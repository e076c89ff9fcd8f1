"""Every function of a `Logits` with a quantized head or a low rank, on one device and on four."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from jaxlp._loss.head import picked, sparse_products
from tests import oracle, quantized_oracle, sample_oracle, support
from tests.operations import costs_test, meshes
from tests.quantized_oracle import FLOAT8, INT4, INT8
from tests.support import F16, F32

TOKENS, DEPTH, RANK = 8, 24, 3


class Problem:
    """The moving arrays are `point`. `exact` takes them, and gives the logits."""

    def __init__(self, case, code, layout="vd", classes=40, scales=None, zero_points=None):
        head = quantized_oracle.draw(
            case, (classes, DEPTH), code or INT8, scales or (classes, 3), zero_points, size=0.5
        )
        self.weights = quantized_oracle.exact(head)
        self.head = head if code else self.weights.astype(F32)
        if layout == "dv":
            self.head = jax.tree.map(np.transpose, self.head)
        self.layout = layout
        shapes = (TOKENS, DEPTH), (TOKENS, RANK), (classes, RANK)
        self.point = tuple(case.normal(shape, scale=0.5) for shape in shapes)
        self.tangent = tuple(x + case.normal(x.shape, scale=0.1) for x in self.point)
        self.ids = case.integers((TOKENS, 2), classes)

    def logits(self, point, head=None, **options):
        hidden, u, b = point
        low_rank = u, b if self.layout == "vd" else b.T
        head = self.head if head is None else head
        return jaxlp.Logits(hidden, head, layout=self.layout, low_rank=low_rank, **options)

    def exact(self, point):
        hidden, u, b = map(oracle.f64, point)
        return hidden @ self.weights.T + u @ b.T

    def pulled(self, d_logits):
        _, u, b = map(oracle.f64, self.point)
        return d_logits @ self.weights, d_logits @ b, d_logits.T @ u

    def objective(self, api, point, head=None, **axis):
        logits = self.logits(point, head, chunk_size=3)
        loss = api.cross_entropy(logits, self.ids[:, 0], **axis)
        loss += api.log_probs(logits, self.ids, **axis).entropy.mean()
        loss -= api.top_k(logits, 2, **axis)[0].mean()
        return loss + (logits.take(self.ids, **axis) ** 2).mean()

    def exact_objective(self, point):
        z = self.exact(point)
        loss = oracle.CrossEntropy(z, self.ids[:, 0]).loss + oracle.Softmax(z).entropy.mean()
        return (
            loss - oracle.top_k(z, 2)[0].mean() + (np.take_along_axis(z, self.ids, -1) ** 2).mean()
        )


def both_modes(function):
    def run(point, tangent, *others):
        def at(point):
            return function(point, *others)

        return *jax.jvp(at, (point,), (tangent,)), jax.grad(at)(point)

    return run


class ProblemTestCase(meshes.ShardingTestCase):
    def setUp(self):
        super().setUp()
        for module in (picked, sparse_products):  # So that these small heads have slabs.
            self.enter_context(absltest.mock.patch.object(module, "SLAB_ELEMENTS", 330))

    def assert_gradients(self, found, exact):
        for ours, expected in zip(found, exact, strict=True):
            self.assert_close(
                np.ravel(ours), expected.ravel(), allowance="f32 gradient that changes sign"
            )

    def assert_both_modes(self, found, problem, exact):
        def partial(number, direction):
            def moved(x):
                return exact([x if i == number else y for i, y in enumerate(problem.point)])

            return oracle.directional(moved, problem.point[number], direction)

        gradients = [
            np.array([partial(i, e.reshape(x.shape)) for e in np.eye(x.size)])
            for i, x in enumerate(problem.point)
        ]
        slope = sum(g @ t.ravel() for g, t in zip(gradients, problem.tangent, strict=True))
        self.assert_close(found[0], exact(problem.point))
        self.assert_close(found[1], slope)
        self.assert_gradients(found[2], gradients)


class FunctionsTest(ProblemTestCase):
    @parameterized.parameters(
        (jaxlp, INT8, "vd"),
        (jaxlp, INT4, "dv"),
        (jaxlp, None, "dv"),
        (jaxlp.reference, FLOAT8, "dv"),
    )
    def test_loss_log_probs_top_k_and_take(self, api, code, layout):
        problem = Problem(self, code, layout, zero_points=(1, 1))
        run = both_modes(functools.partial(problem.objective, api))
        found = jax.jit(run)(problem.point, problem.tangent, problem.head)
        self.assert_both_modes(found, problem, problem.exact_objective)

    def test_masked_divergence_and_own_loss_beside_a_teacher(self):
        problem, teacher = Problem(self, INT4), Problem(self, FLOAT8, "dv", classes=44)
        excluded = problem.ids[:, :1]

        def loss(point):
            logits = problem.logits(point, excluded=excluded)
            other = teacher.logits(teacher.point, num_classes=40, excluded=excluded)
            own = jaxlp.map_logits(lambda z: jax.nn.softplus(z).sum(), logits, reduction="mean")
            return jaxlp.divergence(logits, other, beta=0.5) + own

        def exact(point):
            sides = problem.exact(point), teacher.exact(teacher.point)[:, :40]
            z, other = (sample_oracle.masked(side, excluded=excluded) for side in sides)
            softplus = np.where(z.real == -np.inf, 0, np.log1p(np.exp(sides[0]))).sum(-1).mean()
            return oracle.Divergence(oracle.Softmax(z), oracle.Softmax(other), 0.5).loss + softplus

        self.assert_both_modes(
            jax.jit(both_modes(loss))(problem.point, problem.tangent), problem, exact
        )

    @parameterized.product(api=support.APIS, code=[INT8, FLOAT8])
    def test_fisher_product_fits_the_models_vjp(self, api, code):
        problem = Problem(self, code)

        def product(point, tangent):
            logits, d_logits = jax.jvp(problem.logits, (point,), (tangent,))
            return jax.vjp(problem.logits, point)[1](api.fisher_product(logits, d_logits))[0]

        (_, u, b), (d_hidden, d_u, d_b) = (
            map(oracle.f64, x) for x in (problem.point, problem.tangent)
        )
        dz = d_hidden @ problem.weights.T + d_u @ b.T + u @ d_b.T
        exact = problem.pulled(oracle.fisher_product(problem.exact(problem.point), dz))
        self.assert_gradients(jax.jit(product)(problem.point, problem.tangent), exact)

    def test_draws_and_indices(self):
        problem = Problem(self, INT4)
        logits, z = problem.logits(problem.point)[2:, None], problem.exact(problem.point)[2:, None]
        self.assert_close(logits.dense(), z)
        drawn = jaxlp.sample(jax.random.key(0), logits, top_p=0.9)
        self.assert_close(
            drawn.log_probs, oracle.LogProbs(z, np.asarray(drawn.ids)[..., None]).values[..., 0]
        )

    @parameterized.parameters((INT8, "vd"), (INT4, "dv"))
    def test_sampled_gradient_is_the_exact_product_of_its_samples(self, code, layout):
        problem = Problem(self, code, layout)
        # With this few classes in each row of the logits' gradient, all are kept.
        sparse = np.zeros((TOKENS, 40), F32)
        np.put_along_axis(sparse, problem.ids, 1 + self.rng.random(problem.ids.shape, F32), -1)

        def loss(point):
            logits = problem.logits(point, gradient_samples=16, key=jax.random.key(1))
            return jaxlp.map_logits(jnp.dot, logits, sparse, reduction="sum")

        lowered = jax.jit(jax.grad(loss)).lower(problem.point)
        self.assertIn("sparsify", support.kernels_in(lowered.as_text()))
        self.assert_gradients(lowered.compile()(problem.point), problem.pulled(oracle.f64(sparse)))

    @parameterized.parameters(1e-9, 1e6)
    def test_take_keeps_a_tangent_that_fp16_would_not(self, size):
        def take(head, *low_rank):
            return jaxlp.Logits(np.ones((1, 2), F16), head, low_rank=low_rank).take([[0]])

        point = tuple(np.ones(shape, F32) for shape in [(3, 2), (1, 1), (3, 1)])
        _, slope = jax.jvp(take, point, tuple(F32.type(size) * x for x in point))
        self.assert_close(slope, [[4 * size]])

    def test_f64_scales_alone_keep_the_kernels(self):
        problem = Problem(self, INT8, zero_points=(1, 1))
        with jax.enable_x64():
            head = jaxlp.Quantized(
                problem.head.values, *map(oracle.f64, jax.tree.leaves(problem.head)[1:])
            )
            found = self.run_kernels(
                support.product_kernels(), problem.logits(problem.point, head).dense
            )
        self.assert_close(found, problem.exact(problem.point), dtype=F32)

    def test_f64_has_no_kernels(self):
        problem = Problem(self, INT4, scales=(40, 1))
        problem.weights = oracle.f64(problem.weights.astype(F32))
        with jax.enable_x64():
            point = jax.tree.map(oracle.f64, problem.point)
            found = self.run_kernels([], lambda point: problem.logits(point).dense(), point)
        self.assert_close(found, problem.exact(point), dtype=np.float64)

    @parameterized.parameters(
        (1.0, TypeError, "^low_rank must be a pair"),
        ((np.ones((8, 3)),), TypeError, "^low_rank must be a pair"),
        ((np.ones((24, 3)), np.ones((40, 3))), ValueError, "^u of low_rank .*hidden @ a"),
        ((np.ones((8, 3), int), np.ones((40, 3))), TypeError, "^u of low_rank "),
        ((np.ones((8, 3)), np.ones((3, 40))), ValueError, r"^b of low_rank .*\(40, 3\)"),
    )
    def test_mistakes_in_a_low_rank(self, low_rank, error, message):
        logits = jaxlp.Logits(np.ones((8, 24)), np.ones((40, 24)), low_rank=low_rank)
        self.assertRaisesRegex(error, message, jaxlp.log_probs, logits)
        with self.assertRaisesRegex(ValueError, "^low_rank needs a head"):
            jaxlp.log_probs(dataclasses.replace(logits, head=None))

    def test_vmap_over_adapters_shares_the_heads_product(self):
        problem = Problem(self, INT8)
        hidden, u, b = problem.point
        each = jax.vmap(lambda b: jaxlp.log_probs(problem.logits((hidden, u, b))).lse)
        compiled = jax.jit(each).lower(np.stack([b, 2 * b, 3 * b])).compile()
        in_loop = ["while/body" in line for line in costs_test.product_lines(compiled)]
        self.assertCountEqual(in_loop, [False, True])
        exact = [oracle.Softmax(problem.exact((hidden, u, k * b))).lse for k in (1, 2, 3)]
        self.assert_close(compiled(np.stack([b, 2 * b, 3 * b])), exact)


def specs_like(matrix, spec):
    """Each array is split like the values, along the axes whose sizes allow it."""

    def of(array):
        return P(
            *(name if size % 4 == 0 else None for name, size in zip(spec, array.shape, strict=True))
        )

    return jax.tree.map(of, matrix)


class QuantizedShardingTest(ProblemTestCase):
    @parameterized.parameters(
        ("explicit", INT8, "vd", (40, 1), P(("x", "y"), None)),
        ("auto", INT4, "dv", (8, 4), P("x", "y")),
        ("explicit", FLOAT8, "vd", (5, 4), P("y", "x")),  # Its blocks straddle the devices.
    )
    def test_head(self, kind, code, layout, scales, spec):
        problem = Problem(self, code, layout, scales=scales, zero_points=(1, 1))
        point = P("x"), P("x"), P("y")
        found, _ = self.run_sharded(
            both_modes(functools.partial(problem.objective, jaxlp)),
            meshes.make_mesh(kind),
            (problem.point, problem.tangent, problem.head),
            (point, point, specs_like(problem.head, spec)),
        )
        self.assert_both_modes(found, problem, problem.exact_objective)

    def test_head_in_shard_map(self):
        problem = Problem(self, INT4)
        specs = (P(), P(), P("y")), specs_like(problem.head, P("y", None))
        objective = functools.partial(problem.objective, jaxlp, vocab_axis_name="y")
        found, _ = self.run_sharded(
            both_modes(jax.shard_map(objective, in_specs=specs, out_specs=P())),
            meshes.make_mesh("explicit"),
            (problem.point, problem.tangent, problem.head),
            (specs[0], *specs),
        )
        self.assert_both_modes(found, problem, problem.exact_objective)

    @parameterized.parameters((42, 1), (6, 3))
    def test_classes_that_do_not_divide_the_mesh(self, *scales):
        problem, teacher = Problem(self, INT8, classes=42, scales=scales), self.normal((TOKENS, 44))

        def loss(point, head):
            values = jax.lax.with_sharding_constraint(head.values, P(("x", "y")))
            logits = problem.logits(point, dataclasses.replace(head, values=values))
            other = jaxlp.Logits(teacher, num_classes=42)
            return jaxlp.cross_entropy(logits, problem.ids[:, 0]) + jaxlp.divergence(logits, other)

        def exact(point):
            z, other = problem.exact(point), oracle.Softmax(teacher[:, :42])
            return (
                oracle.CrossEntropy(z, problem.ids[:, 0]).loss
                + oracle.Divergence(oracle.Softmax(z), other).loss
            )

        arrays = problem.point, problem.tangent, problem.head
        found, _ = self.run_sharded(both_modes(loss), meshes.make_mesh("auto"), arrays, P())
        self.assert_both_modes(found, problem, exact)

    @parameterized.parameters(
        ("explicit", INT4, (400, 4), P(("x", "y"), None)),
        ("auto", INT8, (400, 4), P("x", "y")),
        ("explicit", FLOAT8, (5, 3), P("y", "x")),
    )
    def test_table_stays_where_it_is(self, kind, code, scales, spec):
        table = quantized_oracle.draw(self, (400, DEPTH), code, scales, (1, 1))
        ids, weights = self.integers((4, 3), 400), self.normal((4, 3), mean=3)

        def run(table, ids, weights):
            def pooled(weights):
                return jaxlp.embedding_bag(table, ids, weights=weights, max_norm=2.0)

            maxima = jaxlp.embedding_bag(table, ids, mode="max")
            d_weights = jax.grad(lambda w: jaxlp.embedding_bag(table, ids, weights=w).sum())(
                weights
            )
            return jaxlp.embedding(table, ids), pooled(weights), maxima, d_weights

        (rows, pooled, maxima, d_weights), transfers = self.run_sharded(
            run,
            meshes.make_mesh(kind),
            (table, ids, weights),
            (specs_like(table, spec), P("x"), P("x")),
        )
        exact = quantized_oracle.exact(table)
        self.assert_close(rows, exact[ids])
        bounds = oracle.bounds_of(ids, None)
        self.assert_close(pooled, oracle.Bags(exact, ids, bounds, weights, max_norm=2.0).pooled)
        self.assert_close(maxima, exact[ids].max(1))
        self.assert_close(d_weights, exact[ids].sum(-1))
        self.assertLessEqual(max(transfer.size for transfer in transfers), rows.size)

    @parameterized.parameters(("explicit", 4), ("explicit", 8), ("auto", None))
    def test_quantize_and_dense_keep_the_sharding(self, kind, block):
        matrix = self.normal((8, DEPTH))
        with jax.set_mesh(meshes.make_mesh(kind)):
            found = jaxlp.quantize(jax.device_put(matrix, P("x", "y")), INT4, block=block)
            dense = found.dense()
        self.assert_same(dense, jaxlp.quantize(matrix, INT4, block=block).dense())
        for array in (found.values, dense):
            self.assertEqual(array.sharding.shard_shape(array.shape), (4, DEPTH // 2))


if __name__ == "__main__":
    absltest.main()
