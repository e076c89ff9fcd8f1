"""`reduced` and `unreduced` specs, and `out_sharding`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from tests import hlo, oracle
from tests.operations.meshes import ShardingTestCase, derivatives, make_mesh
from tests.support import F32

CLASSES, DEPTH, STEPS = 1536, 4, 3
TABLES = jaxlp.TableSet({"t": (CLASSES, DEPTH)}, optimizer=jaxlp.optim.sgd(1), dtype=F32)
(GROUP,) = jax.eval_shape(TABLES.init, jax.random.key(0))["tables"]


def tied_model(point, ids, api=jaxlp):
    table, bias = point
    hidden = api.embedding(table, ids[:, 0])
    return api.linear_cross_entropy(hidden, table, ids[:, 1], bias=bias, num_classes=CLASSES - 3)


def bags(point, ids, api=jaxlp):
    table, _ = point
    pooled = api.embedding_bag(table, ids, mode="max") + api.embedding_bag(table, ids, max_norm=1)
    tables = api.TableSet(TABLES.shapes, optimizer=TABLES.optimizer, dtype=table.dtype)
    return (pooled * tables.lookup({"tables": {GROUP: table}}, {"t": ids})["t"] + pooled**2).sum()


def post_training(point, ids, api=jaxlp):
    table, bias = point
    hidden = jnp.cos(ids[:, :1] * jnp.arange(DEPTH)[None])
    student = jaxlp.Logits(hidden, table, bias=bias)
    teacher = jaxlp.Logits(hidden, jax.lax.stop_gradient(table), logit_scale=2)
    found = api.log_probs(student, ids)
    total = found.entropy.sum() - found.values.sum() - api.top_k(student, 2)[0].sum()
    return total + api.divergence(student, teacher)


class ReducedTest(ShardingTestCase):
    def point_and_batches(self, tokens):
        point = self.normal((CLASSES, DEPTH), scale=0.5), self.normal(CLASSES, scale=0.1)
        return point, self.integers((STEPS, tokens, 2), CLASSES - 3)

    def assert_as_the_reference(self, actual, function, *arrays):
        with jax.enable_x64():
            wide = jax.tree.map(lambda x: oracle.f64(x) if x.dtype == F32 else x, arrays)
            expected = jax.jit(function)(*wide)
        for found, exact in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            self.assert_close(
                np.ravel(found), np.ravel(exact), allowance="f32 head of many classes"
            )

    @parameterized.parameters(
        (tied_model, 4, None),  # It keeps the logits' gradient.
        (tied_model, 32, None),  # It keeps the head's.
        (tied_model, 32, "y"),
        (bags, 8, "y"),
        (post_training, 32, None),
    )
    def test_accumulation_reduces_once_a_step(self, loss, tokens, rows):
        def accumulated(point, batches):
            def add(totals, ids):
                return jax.tree.map(jnp.add, totals, jax.grad(loss)(point, ids)), None

            zeros = [jnp.zeros_like(x, out_sharding=P(rows, unreduced={"x"})) for x in point]
            totals, _ = jax.lax.scan(add, tuple(zeros), batches)
            return jax.sharding.reshard(totals, P(rows))

        def expected(point, batches):
            reference = functools.partial(loss, api=jaxlp.reference)
            return jax.grad(lambda x: jax.vmap(reference, (None, 0))(x, batches).sum())(point)

        arrays = self.point_and_batches(tokens)
        specs = P(rows, reduced={"x"}), P(None, "x")
        found, transfers = self.run_sharded(accumulated, make_mesh("explicit"), arrays, specs)
        self.assert_as_the_reference(found, expected, *arrays)
        in_loop = max((t.size for t in transfers if t.in_loop), default=0)
        self.assertLessEqual(in_loop, 1 if rows is None else tokens * DEPTH)
        after = sum(t.size for t in transfers if not t.in_loop)
        self.assertBetween(after, 1, CLASSES * (DEPTH + 1) // (2 if rows else 1))

    @parameterized.parameters(
        ("x", jaxlp),
        ("y", jaxlp),  # No device along "x" has a part of the batch to itself.
        ("x", jaxlp.reference),
    )
    def test_every_derivative(self, batch, api):
        point, batches = self.point_and_batches(32)
        arrays = point, jax.tree.map(lambda x: x + 0.1, point), batches[0]
        reduced = P(reduced={"x"})

        def run(*arrays):
            value, slope, *gradients = derivatives(functools.partial(tied_model, api=api))(*arrays)
            for gradient in jax.tree.leaves(gradients):
                self.assertEqual(jax.typeof(gradient).sharding.spec.unreduced, {"x"})
            return value, slope, *jax.sharding.reshard(gradients, P())

        with jax.set_mesh(make_mesh("explicit")):
            plain = jax.device_put(arrays, (P(), P(), P(batch)))
            found = jax.jit(lambda *x: run(*jax.sharding.reshard(x[:2], reduced), x[2]))(*plain)
        reference = derivatives(functools.partial(tied_model, api=jaxlp.reference))
        self.assert_as_the_reference(found, reference, *arrays)

    def test_refused_beside_auto_axes(self):
        with jax.set_mesh(make_mesh("mixed")):
            table = jax.device_put(np.ones((2, 2), F32), P(reduced={"x"}))
            with self.assertRaisesRegex(ValueError, "^table must have no reduced .* are Explicit"):
                jaxlp.embedding(table, 0)

    def test_refused_in_a_shard_map_over_some_axes(self):
        @jax.shard_map(in_specs=P(), out_specs=P(), axis_names={"y"})
        def stage(table):
            return jaxlp.embedding(jax.sharding.reshard(table, P(reduced={"x"})), 0)

        refused = self.assertRaisesRegex(ValueError, "^table must have no reduced .* are Explicit")
        with jax.set_mesh(make_mesh("explicit")), refused:
            jax.jit(stage)(np.ones((2, 2), F32))

    def test_vmap_of_a_write(self):
        write = jax.vmap(jaxlp.add_rows, (None, 0, 0))
        arrays = np.zeros((2, 1), F32), np.int32([0, 1]), np.float32([[3], [4]])
        found, _ = self.run_sharded(
            write, make_mesh("explicit"), arrays, (P(reduced={"x"}), P(), P())
        )
        self.assert_same(found, [[[3], [0]], [[0], [4]]])

    def test_padding_of_a_tangent_is_not_read(self):
        (table, _), batches = self.point_and_batches(32)
        tangent = np.where(np.arange(CLASSES)[:, None] < CLASSES - 3, table, np.nan)
        hidden, labels = self.normal((32, DEPTH)), batches[0, :, 0]

        def slope(table, tangent, hidden, labels):
            loss = functools.partial(jaxlp.linear_cross_entropy, num_classes=CLASSES - 3)
            return jax.linearize(lambda table: loss(hidden, table, labels), table)[1](tangent)

        arrays = table, tangent, hidden, labels
        specs = *2 * [P(reduced={"x"})], P("x"), P("x")
        found, _ = self.run_sharded(slope, make_mesh("explicit"), arrays, specs)
        self.assert_close(found, slope(*arrays), allowance="f32 higher derivative")

    def test_unreduced_arguments_are_summed_first(self):
        def run(left, right, table, ids):
            logits = jnp.matmul(left, right, out_sharding=P(unreduced={"x"}))
            return jaxlp.cross_entropy(logits, ids), jaxlp.add_rows(table, ids, logits)

        left, right, table = self.normal((3, 4, 4))
        ids = np.int32([3, 0, 1, 2])
        specs = P(None, "x"), P("x"), P(reduced={"x"}), P()
        arrays = left, right, table, ids
        (loss, stepped), _ = self.run_sharded(run, make_mesh("explicit"), arrays, specs)
        logits = oracle.f64(left) @ right
        self.assert_close(loss, oracle.CrossEntropy(logits, ids).loss)
        self.assert_close(stepped, table + logits[np.argsort(ids)])

    def test_unreduced_argument_inside_shard_map(self):
        @jax.shard_map(in_specs=(P("x"), P()), out_specs=P())
        def loss(terms, labels):
            return jaxlp.cross_entropy(jax.lax.pcast(terms[0], "x", to="unreduced"), labels)

        terms, labels = self.normal((2, 3, 5)), self.integers(3, 5)
        found, _ = self.run_sharded(loss, make_mesh("explicit"), (terms, labels), (P("x"), P()))
        self.assert_close(found, oracle.CrossEntropy(oracle.f64(terms).sum(0), labels).loss)

    def test_inside_shard_map(self):
        point, batches = self.point_and_batches(32)

        @jax.shard_map(in_specs=(P(reduced={"x"}), P("x")), out_specs=P())
        def loss(point, ids):
            return jax.lax.pmean(tied_model(point, ids), "x")

        with jax.set_mesh(make_mesh("explicit")):
            arrays = jax.device_put((point, batches[0]), (P(reduced={"x"}), P("x")))
            step = jax.jit(jax.grad(loss)).lower(*arrays).compile()
            found = jax.sharding.reshard(step(*arrays), P())
        self.assertLessEqual(max((t.size for t in hlo.transfers(step)), default=0), 1)
        reference = jax.grad(functools.partial(tied_model, api=jaxlp.reference))
        self.assert_as_the_reference(found, reference, point, batches[0])


def lookups(table, ids, api, **options):
    offsets = jnp.array([0, 3, 3, 8, 16])
    return (
        api.embedding(table, ids[:, 0], **options),
        api.embedding(table, ids[:, 0], max_norm=1.5, **options),
        api.embedding_bag(table, ids, mode="mean", **options),
        api.embedding_bag(table, ids, mode="max", **options),
        api.embedding_bag(table, ids.ravel(), offsets, **options),
    )


class OutShardingTest(ShardingTestCase):
    @parameterized.parameters(
        ("explicit", P("y", "x"), jaxlp),
        ("explicit", P(unreduced={"y"}), jaxlp),
        ("auto", P("y", "x"), jaxlp),
        ("mixed", P("y", "x"), jaxlp),
        ("explicit", P("y", "x"), jaxlp.reference),
    )
    def test_places_the_result_and_keeps_its_derivatives(self, kind, spec, api):
        table, ids = self.normal((40, 4)), self.integers((8, 2), 40)

        def run(table, ids, api=api, out_sharding=spec):
            found, pull = jax.vjp(lambda x: lookups(x, ids, api, out_sharding=out_sharding), table)
            if not spec.unreduced or out_sharding is None:
                return found, pull(found)
            self.assertEqual(
                {jax.typeof(x).sharding.spec.unreduced for x in found}, {spec.unreduced}
            )
            whole = jax.sharding.reshard(found, P())
            return whole, pull(jax.sharding.reshard(whole, P(reduced=spec.unreduced)))

        mesh = make_mesh(kind)
        with jax.set_mesh(mesh):
            found = jax.jit(run)(*jax.device_put((table, ids), (P("y"), P("x"))))
        for rows in () if spec.unreduced else found[0]:
            self.assertTrue(rows.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2))
        with jax.enable_x64():
            wide = oracle.f64(table)
            expected = jax.jit(lambda: run(wide, ids, jaxlp.reference, None))()
        jax.tree.map(self.assert_close, found, expected)

    @parameterized.parameters("auto", "explicit")
    def test_the_sum_over_a_split_table_is_scattered(self, kind):
        lookup = functools.partial(jaxlp.embedding, out_sharding=P("y"))
        arrays = self.normal((40, 4)), self.integers(8, 40)
        rows, transfers = self.run_sharded(lookup, make_mesh(kind), arrays, (P("y"), P()))
        self.assert_same(rows, arrays[0][arrays[1]])
        self.assertEqual([t.kind for t in transfers], ["reduce-scatter"])

    @parameterized.parameters("auto", "explicit")
    def test_named_sharding_with_no_mesh_set(self, kind):
        sharding = jax.NamedSharding(make_mesh(kind), P("x"))
        table, ids = self.normal((40, 4)), self.integers(8, 40)
        rows = jaxlp.embedding(jax.device_put(table, sharding), ids, out_sharding=sharding)
        self.assertTrue(rows.sharding.is_equivalent_to(sharding, 2))
        self.assert_same(rows, table[ids])

    def test_under_vmap(self):
        lookup = jax.vmap(functools.partial(jaxlp.embedding, out_sharding=P("y")), (None, 0))
        arrays = self.normal((40, 4)), self.integers((2, 6), 40)
        rows, _ = self.run_sharded(lookup, make_mesh("explicit"), arrays, (P("y"), P("x")))
        self.assertEqual(jax.typeof(rows).sharding.spec, P("x", "y", None))
        self.assert_same(rows, arrays[0][arrays[1]])

    def test_mistakes_are_named(self):
        lookup = functools.partial(jaxlp.embedding, np.ones((4, 4), F32), np.zeros(4, int))
        with self.assertRaisesRegex(ValueError, "^out_sharding must be a NamedSharding where no"):
            lookup(out_sharding=P("x"))
        with jax.set_mesh(make_mesh("explicit")):
            with self.assertRaisesRegex(TypeError, "^out_sharding must be a PartitionSpec"):
                lookup(out_sharding="x")
            with self.assertRaisesRegex(ValueError, "^out_sharding must have at most 2 entries"):
                lookup(out_sharding=P(None, None, "x"))
            with self.assertRaisesRegex(ValueError, "^out_sharding must name no axis of an enclos"):
                jax.shard_map(lambda: lookup(out_sharding=P("x")), in_specs=(), out_specs=P())()


if __name__ == "__main__":
    absltest.main()
