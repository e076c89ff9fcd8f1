"""Every function under sharded `jit`: the results of one device, and no hidden all-gather."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from tests import oracle
from tests.operations.meshes import (
    CLASSES,
    DEPTH,
    PROBLEMS,
    SPLITS,
    TOKENS,
    ShardingTestCase,
    derivatives,
    exact_form,
    lookup_loss,
    make_mesh,
    with_harmful_padding,
)
from tests.support import BF16, F32

MANY_TOKENS = {"tokens": 40, "classes": 8}


class JitTest(ShardingTestCase):
    @parameterized.parameters(
        *(
            (name, split, kind)
            for name in ("loss", "lookup", "bags", "linear")
            for split in SPLITS
            for kind in ("auto", "explicit")
            if name != "loss" or split in ("tokens", "vocabulary", "both")
        ),
        *(
            (name, "both", kind)
            for name in ("ragged bags", "linear, per token")
            for kind in ("auto", "explicit")
        ),
        ("lists of bags", "both", "explicit"),
        ("linear", "both", "mixed"),
        ("bags", "both", "mixed"),
        ("linear", "fsdp", "mixed"),
    )
    def test_equals_one_device(self, name, split, kind):
        loss, *problem = self.problem(name, split)
        arrays, specs = self.with_tangent(*problem)
        results, transfers = self.run_sharded(derivatives(loss), make_mesh(kind), arrays, specs)
        self.assert_as_on_one_device(results, loss, arrays)
        gathered = [t.size for t in transfers if t.kind == "all-gather"]
        # A lookup has three rows a token, and a bag one for each term of its Hessian product.
        rows_of_ids = TOKENS * DEPTH * {"lookup": 3, "bags": 2, "lists of bags": 2}.get(name, 1)
        self.assertLessEqual(max(gathered, default=0), max(CLASSES, rows_of_ids))
        # With `return_aux` there are five sums for each of a chunk's five tokens.
        self.assertLessEqual(max((t.size for t in transfers if t.in_loop), default=0), 5 * 5)

    @parameterized.parameters(
        ("lookup", "fsdp", "auto", MANY_TOKENS),
        ("bags", "fsdp", "explicit", MANY_TOKENS),
        ("linear", "fsdp", "auto", MANY_TOKENS),
        ("linear", "sequence", "explicit", MANY_TOKENS),
        ("lookup", "tokens", "explicit", MANY_TOKENS),
        ("bags", "both", "auto", MANY_TOKENS),
        ("ragged bags", "columns", "explicit", {}),
        ("lists of bags", "sequence", "auto", {}),
        ("linear, per token", "columns", "auto", {}),
    )
    def test_equals_one_device_whichever_side_moves(self, name, split, kind, sizes):
        loss, *problem = self.problem(name, split, **sizes)
        arrays, specs = self.with_tangent(*problem)
        results, _ = self.run_sharded(derivatives(loss), make_mesh(kind), arrays, specs)
        self.assert_as_on_one_device(results, loss, arrays)

    @parameterized.parameters(
        *((name, "both") for name in PROBLEMS),
        ("bags", "columns"),
        ("linear", "sequence"),
        ("bags", "hidden"),
        ("linear", "hidden"),
        ("lookup", "vocabulary"),
        ("ragged bags", "both", {"mode": "max"}),
        ("lists of bags", "hidden", {"mode": "sqrtn", "max_norm": 1.2}),
    )
    def test_sizes_that_do_not_divide_the_mesh(self, name, split, options=None):
        loss, *problem = self.problem(name, split, tokens=13, classes=9, depth=7)
        loss = functools.partial(loss, **options or {})
        arrays, specs = self.with_tangent(*problem)

        def constrained(*arrays):
            return derivatives(loss)(*with_harmful_padding(arrays, specs))

        self.assert_as_on_one_device(
            self.run_sharded(constrained, make_mesh("auto"), arrays, P())[0], loss, arrays
        )

    @parameterized.product(
        kind=["auto", "explicit"], name=["bags", "ragged bags"], mode=["sum", "max"]
    )
    def test_lookup_options(self, kind, name, mode):
        loss, *problem = self.problem(name, "both", classes=10)
        max_norm = 2.0 if (mode == "max") == (name == "bags") else None
        loss = functools.partial(loss, mode=mode, scale_grad_by_freq=True, max_norm=max_norm)
        arrays, specs = self.with_tangent(*problem)
        self.assert_as_on_one_device(
            self.run_sharded(derivatives(loss), make_mesh(kind), arrays, specs)[0], loss, arrays
        )

    @parameterized.product(
        kind=["auto", "explicit"], name=["loss", "lookup", "bags", "ragged bags", "linear"]
    )
    def test_reference(self, kind, name):
        loss, *problem = self.problem(name, "both")
        arrays, specs = self.with_tangent(*problem)
        with jax.set_mesh(make_mesh(kind)):
            results = jax.jit(derivatives(functools.partial(loss, api=jaxlp.reference)))(
                *jax.device_put(arrays, specs)
            )
        self.assert_as_on_one_device(results, loss, arrays)

    @parameterized.product(kind=["auto", "explicit"], name=["loss", "lookup", "bags", "linear"])
    def test_eager_without_a_mesh_in_context(self, kind, name):
        loss, arrays, specs = self.problem(name, "both")
        mesh = make_mesh(kind)
        sharded = jax.device_put(
            arrays, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
        )
        exact, _ = exact_form(loss)(jax.tree.map(oracle.f64, arrays[0]), *arrays[1:])
        self.assert_close(loss(*sharded), exact)

    @parameterized.parameters("auto", "explicit")
    def test_vmap_over_a_sharded_axis(self, kind):
        table, ids = self.normal((8, 6), scale=0.5), self.integers((4, 5), 8)

        def loss(table, ids):
            return jaxlp.linear_cross_entropy(jaxlp.embedding(table, ids), table, ids)

        step = jax.vmap(jax.grad(loss), (None, 0))
        gradients, _ = self.run_sharded(step, make_mesh(kind), (table, ids), (P("y"), P("x")))
        for found, own in zip(np.asarray(gradients), ids, strict=True):
            d_rows, d_head, _ = oracle.LinearCrossEntropy(table[own], table, 0, own).gradients()
            exact = d_head + oracle.embedding_gradient(d_rows, own, len(table))
            self.assert_close(found.ravel(), exact.ravel())

    @parameterized.parameters("auto", "explicit")
    def test_bad_ids_and_labels(self, kind):
        def run(table, ids):
            rows = jaxlp.embedding(table, ids, padding_idx=-1)
            return rows[:, 0], jaxlp.cross_entropy(table.T, ids, reduction="none")

        arrays = np.ones((8, 4), F32), np.array([7, 8, -1, -100], np.int32)
        (rows, losses), _ = self.run_sharded(run, make_mesh(kind), arrays, (P("y"), P("x")))
        self.assert_same(rows, [1, np.nan, 0, np.nan])
        self.assert_close(losses, [np.log(8), np.nan, np.nan, 0])

    @parameterized.product(kind=["auto", "explicit"], split=["both", "hidden", "fsdp"])
    def test_sparse_step_draws_the_same_bits(self, kind, split):
        def step(table, ids):
            rows, values, _ = jaxlp.take_rows(table, ids, dtype=F32)
            table = jaxlp.add_rows(table, rows, values / 1000, key=jax.random.key(0))
            return jaxlp.set_rows(table, rows[::2], values[::2] / 3, key=jax.random.key(1))

        t, v, d = SPLITS[split]
        arrays = self.normal((CLASSES, DEPTH), BF16), self.integers((8, 5), CLASSES)
        table, transfers = self.run_sharded(step, make_mesh(kind), arrays, (P(v, d), P(t)))
        self.assert_same(table, step(*arrays))
        self.assertLessEqual(max(t.size for t in transfers), 40 * DEPTH)


class ExplicitAxesTest(ShardingTestCase):
    def check(self, loss, arrays, specs, exact=None):
        arrays, specs = self.with_tangent(arrays, specs)
        with jax.set_mesh(make_mesh("explicit")):
            results = jax.jit(derivatives(loss))(*jax.device_put(arrays, specs))
        self.assert_derivatives(results, exact or exact_form(loss), arrays)

    def test_operands_that_disagree_about_the_tokens(self):
        for name, specs in (
            ("loss", (P(None, "x"), P("x"), P())),
            ("linear", ((P(None, "x"), P(), P()), P("x"), P())),
            ("bags", ((P(), P("y")), P("x"))),
        ):
            self.check(*self.problem(name, "both")[:2], specs)

    @parameterized.parameters({}, {"mode": "max"}, {"max_norm": 1.0})
    def test_gradients_of_stacked_tables_for_split_examples_send_nothing(self, **options):
        def gradient(tables, ids):
            pool = jax.vmap(functools.partial(jaxlp.embedding_bag, **options))
            return jax.grad(lambda tables: jnp.exp(pool(tables, ids)).sum())(tables)

        arrays = self.normal((3, 5, 4)), self.integers((2, 3, 2), 5)
        step = jax.vmap(gradient, (None, 0))
        found, transfers = self.run_sharded(step, make_mesh("explicit"), arrays, (P(), P("x")))
        self.assertEqual(jax.typeof(found).sharding.spec, P("x", None, None, None))
        self.assertEmpty(transfers)

        def exact(table, ids):
            bags = oracle.Bags(table, ids, [(0, len(ids))], **options)
            return bags.gradients(np.exp(bags.pooled))[0]

        tables, examples = arrays
        expected = [list(map(exact, tables, ids)) for ids in examples]
        self.assert_close(found, expected, allowance="across a limited row")

    def test_dense_logits_whose_bias_shares_the_tokens_axis(self):
        hidden, head, bias = self.normal((4, 3)), self.normal((6, 3)), self.normal(6)
        with jax.set_mesh(make_mesh("explicit")):
            x, w, b = jax.device_put((hidden, head, bias), P("x"))
            found = jaxlp.Logits(x, w, bias=b).dense()
        self.assert_close(found, np.float64(hidden) @ head.T + bias)

    def test_no_ids(self):
        self.check(lookup_loss, (self.normal((8, 4)), np.zeros(0, np.int32)), (P("x"), P()))

    def test_vmap_over_sharded_offsets(self):
        def loss(table, ids, offsets):
            return (jax.vmap(jaxlp.embedding_bag, (None, 0, 0))(table, ids, offsets) ** 2).sum()

        def exact(table, ids, offsets):
            bags = oracle.Bags(table, ids, oracle.bounds_of(ids, offsets))
            return (bags.pooled**2).sum(), bags.gradients(2 * bags.pooled)[0]

        arrays = self.normal((8, 4)), self.integers((2, 6), 8), np.int32([[0, 2, 6], [1, 1, 5]])
        self.check(loss, arrays, (P(), P("x"), P("x")), exact)


if __name__ == "__main__":
    absltest.main()
