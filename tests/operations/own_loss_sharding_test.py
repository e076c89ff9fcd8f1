"""A user's function, the Fisher product and `dense` with the tokens and the classes split."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from tests import oracle
from tests.operations.meshes import ShardingTestCase, derivatives, make_mesh
from tests.support import F32

TOKENS, WIDTH, CLASSES = 12, 40, 38
SIGNED = "f32 gradient that changes sign"


def own_loss(point, labels, **axis):
    """It reads what it closes over directly, and inside each kind of nested program."""
    hidden, head, scale, prior = point

    def loss(z, label):
        tilted = jax.lax.cond(label > 9, lambda: scale * z + prior, lambda: z - prior)
        square, _ = jax.lax.scan(lambda x, _: (x * scale, None), z[0] * scale, length=1)
        return jaxlp.cross_entropy(tilted, label) + jax.nn.softplus(scale * z).mean() + square

    logits = jaxlp.Logits(hidden, head, num_classes=CLASSES, chunk_size=4)
    return jaxlp.map_logits(loss, logits, labels, mask=labels >= 0, reduction="sum", **axis)


def exact_own_loss(point, labels):
    hidden, head, scale, prior = point
    z, labels = (hidden @ head[:CLASSES].T)[labels >= 0], labels[labels >= 0]
    tilted = np.where(labels[:, None] > 9, scale * z + prior, z - prior)
    others = np.log1p(np.exp(scale * z)).mean(-1) + z[:, 0] * scale**2
    return oracle.CrossEntropy(tilted, labels, reduction="sum").loss + others.sum()


class OwnLossShardingTest(ShardingTestCase):
    def own_problem(self, tokens=TOKENS, width=WIDTH):
        hidden, head = self.normal((tokens, 3)), self.normal((width, 3))
        point = hidden, head, np.asarray(0.7, F32), self.normal(CLASSES)
        labels = self.integers(tokens, CLASSES)
        labels[1] = -100
        return self.with_tangent((point, labels), ((P("x"), P("y"), P(), P("y")), P("x")))

    def assert_own_loss(self, results, point, tangent, labels):
        flat = np.concatenate([oracle.f64(x).ravel() for x in point])
        direction = np.concatenate([oracle.f64(x).ravel() for x in tangent])

        def at(flat):
            parts = np.split(flat, np.cumsum([x.size for x in point])[:-1])
            return exact_own_loss(
                [a.reshape(x.shape) for a, x in zip(parts, point, strict=True)], labels
            )

        behind, gradient, ahead = (
            oracle.flat_gradient(at, flat + step * direction) for step in (-1e-5, 0, 1e-5)
        )
        product = (ahead - behind) / 2e-5
        value, slope, *vectors = results
        found = [np.concatenate([np.ravel(x) for x in vector]) for vector in vectors]
        self.assert_close(value, at(flat))
        self.assert_close(slope, gradient @ direction)
        self.assert_close(found[0], gradient, allowance=SIGNED)
        self.assert_close(found[1], product, allowance="f32 higher derivative")

    @parameterized.parameters("auto", "explicit")
    def test_under_jit(self, kind):
        arrays, specs = self.own_problem()
        results, _ = self.run_sharded(derivatives(own_loss), make_mesh(kind), arrays, specs)
        self.assert_own_loss(results, *arrays)

    def test_on_mixed_axes(self):
        arrays, specs = self.own_problem()
        with jax.set_mesh(make_mesh("mixed")):
            results = jax.jit(derivatives(own_loss))(*jax.device_put(arrays, specs))
        self.assert_own_loss(results, *arrays)

    @parameterized.parameters(({"x", "y"}, "auto"), ({"x"}, "explicit"))
    def test_in_shard_map(self, manual, kind):
        arrays, specs = self.own_problem()
        axis = "y" if "y" in manual else None

        @jax.shard_map(
            in_specs=((P("x"), P(axis), P(), P()), P("x")), out_specs=P(), axis_names=manual
        )
        def loss(point, labels):
            varying = jax.lax.pcast(point[3], "x", to="varying")
            return jax.lax.psum(own_loss((*point[:3], varying), labels, vocab_axis_name=axis), "x")

        results, _ = self.run_sharded(derivatives(loss), make_mesh(kind), arrays, specs)
        self.assert_own_loss(results, *arrays)

    def test_sizes_that_do_not_divide_the_mesh(self):
        arrays, specs = self.own_problem(tokens=7, width=39)

        def constrained(*arrays):
            return derivatives(own_loss)(*jax.lax.with_sharding_constraint(arrays, specs))

        results, _ = self.run_sharded(constrained, make_mesh("auto"), arrays, P())
        self.assert_own_loss(results, *arrays)

    def test_constants_on_explicit_axes(self):
        (point, _, labels), (specs, *_) = self.own_problem()
        with jax.set_mesh(make_mesh("explicit")):
            sharded = jax.device_put(point, specs)
            with self.assertRaisesRegex(ValueError, "sharded constant"):
                own_loss(sharded, labels)
            found = own_loss((*sharded[:3], jax.sharding.reshard(sharded[3], P())), labels)
        self.assert_close(found, exact_own_loss([oracle.f64(x) for x in point], labels))

    def test_split_tokens_send_only_sums(self):
        arrays, _ = self.own_problem()
        specs = (P(("x", "y")), P(), P(), P())
        step = jax.value_and_grad(own_loss)
        _, transfers = self.run_sharded(step, make_mesh("explicit"), arrays[::2], (specs, specs[0]))
        self.assertEqual({(t.kind, t.in_loop) for t in transfers}, {("all-reduce", False)})

    @parameterized.product(from_head=[False, True], kind=["auto", "explicit", "manual"])
    def test_fisher_product_sends_no_logits(self, from_head, kind):
        shapes = [(TOKENS, 3), (400, 3)] if from_head else [(TOKENS, 400)]
        point, tangent = ([self.normal(shape) for shape in shapes] for _ in range(2))
        specs = [P("x"), P("y")] if from_head else [P("x", "y")]
        options = {"num_classes": 397, "softcap": 5.0}

        def product(point, tangent, **axis):
            sides = (jaxlp.Logits(*x, chunk_size=4, **options) for x in (point, tangent))
            return jax.tree.leaves(jaxlp.fisher_product(*sides, reduction="sum", **axis))

        run = product
        if kind == "manual":
            run = functools.partial(product, vocab_axis_name="y")
            run = jax.shard_map(run, in_specs=(specs, specs), out_specs=specs)
        mesh = make_mesh("auto" if kind == "manual" else kind)
        found, transfers = self.run_sharded(run, mesh, (point, tangent), (specs, specs))
        exact = (
            [oracle.fisher_product(point[0], tangent[0], reduction="sum", **options)]
            if not from_head
            else oracle.linear_fisher_product(
                (*point, 0), (*tangent, 0), reduction="sum", **options
            )[:2]
        )
        for actual, expected in zip(found, exact, strict=True):
            self.assert_close(
                np.ravel(actual),
                expected.ravel(),
                allowance="f32 head of many classes" if from_head else SIGNED,
            )
        self.assertEqual({t.kind for t in transfers}, {"all-reduce"})
        self.assertLessEqual(max(t.size for t in transfers if t.size != 200 * 3), 6 * 8)

    @parameterized.parameters("auto", "explicit")
    def test_dense(self, kind):
        arrays = self.normal((2, 4, 3)), self.normal((WIDTH, 3))

        def run(hidden, head):
            z, pull = jax.vjp(lambda head: jaxlp.Logits(hidden, head)[:, 1:].dense(), head)
            return z, *pull(jnp.ones_like(z))

        with jax.set_mesh(make_mesh(kind)):
            z, gradient = jax.jit(run)(*jax.device_put(arrays, (P("x"), P("y"))))
        hidden, head = oracle.f64(arrays[0][:, 1:]), arrays[1]
        self.assert_close(z, hidden @ head.T)
        self.assert_close(gradient, np.broadcast_to(hidden.sum((0, 1)), head.shape))
        if kind == "explicit":
            self.assertEqual(jax.typeof(z).sharding.spec, P("x", None, None))


if __name__ == "__main__":
    absltest.main()
