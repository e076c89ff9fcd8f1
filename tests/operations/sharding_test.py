"""Every function on four host devices: the same results as on one, and no hidden all-gather."""

import contextlib
import functools
import re
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import AxisType

import jaxlp
from jaxlp._core import partitioning
from tests import hlo, oracle, support
from tests.support import BF16, F32

TOKENS, CLASSES, DEPTH = 24, 400, 16
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "logit_scale": 0.8}
# The mesh axes of the tokens, the vocabulary and the hidden axis.
SPLITS = {
    "tokens": (("x", "y"), None, None),
    "vocabulary": (None, ("x", "y"), None),
    "both": ("x", "y", None),
    "hidden": ("x", None, "y"),
    "fsdp": ("x", "x", None),
}
TYPES = {
    "auto": 2 * (AxisType.Auto,),
    "explicit": 2 * (AxisType.Explicit,),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("x", "y"), TYPES[kind], devices=jax.devices("cpu"))


def derivatives(loss):
    """Of a scalar function of `point`: its value, tangent, gradient and Hessian-vector product."""

    def run(point, tangent, *constants):
        def at(point):
            return loss(point, *constants)

        return *jax.jvp(at, (point,), (tangent,)), *jax.jvp(jax.grad(at), (point,), (tangent,))

    return run


def loss_of_logits(logits, labels, class_weights, api=jaxlp, **options):
    classes = len(class_weights)
    loss, aux = api.cross_entropy(
        logits,
        labels,
        class_weights=class_weights,
        num_classes=classes,
        return_aux=True,
        **OPTIONS,
        **options,
    )
    return loss + (aux.argmax * aux.lse).sum() * 1e-4


def linear_loss(point, labels, class_weights, api=jaxlp, **options):
    hidden, head, bias = point
    options |= {"class_weights": class_weights, "num_classes": len(class_weights), **OPTIONS}
    loss, aux = api.linear_cross_entropy(
        hidden, head, labels, bias=bias, chunk_size=5, return_aux=True, **options
    )
    return loss.sum() + aux.argmax.sum() * 1e-3


def lookup_loss(table, ids, api=jaxlp, **options):
    return (api.embedding(table, ids, padding_idx=1, **options) ** 2).sum()


def bag_loss(point, ids, offsets=None, api=jaxlp, mode="mean", **options):
    table, weights = point
    weights = None if mode == "max" else weights
    return (
        api.embedding_bag(table, ids, offsets, weights=weights, mode=mode, padding_idx=1, **options)
        ** 2
    ).sum()


class ShardingTestCase(support.TestCase):
    def problem(self, name, split, tokens=TOKENS, classes=CLASSES, depth=DEPTH):
        """A loss, its point and constants, and their specs."""
        t, v, d = SPLITS[split]
        table, labels = self.normal((classes, depth), scale=0.5), self.integers(tokens, classes - 3)
        labels[:3], class_weights = (-100, 0, classes - 4), 1 + self.rng.random(classes - 3, F32)
        ids, weights = self.integers((tokens, 3), classes), 1 + self.rng.random((tokens, 3), F32)
        ids[:2] = (1, 0, classes - 1)
        if name == "loss":
            arrays, specs = (
                (self.normal((tokens, classes)), labels, class_weights),
                (P(t, None if v == t else v), P(t), P()),
            )
            return loss_of_logits, arrays, specs
        if name.startswith("linear"):
            arrays = (
                (self.normal((tokens, depth)), table, self.normal(classes)),
                labels,
                class_weights,
            )
            loss = functools.partial(
                linear_loss, reduction="none" if name == "linear, per token" else "mean"
            )
            return loss, arrays, ((P(t, d), P(v, d), P(v)), P(t), P())
        if name == "lookup":
            return lookup_loss, (table, ids), (P(v, d), P(t))
        if name == "ragged bags":
            offsets = np.array([1, 7, 7, 30, 3 * tokens - 2], np.int32)
            return (
                bag_loss,
                ((table, weights.ravel()), ids.ravel(), offsets),
                ((P(v, d), P(t)), P(t), P()),
            )
        return bag_loss, ((table, weights), ids), ((P(v, d), P(t)), P(t))

    def with_tangent(self, arrays, specs):
        tangent = jax.tree.map(lambda x: x + self.normal(x.shape, scale=0.1), arrays[0])
        return (arrays[0], tangent, *arrays[1:]), (specs[0], *specs)

    def assert_as_on_one_device(self, actual, loss, arrays):
        """The oracle is the reference in float64, which the kernels' tests hold to NumPy."""
        with jax.enable_x64():
            wide = jax.tree.map(lambda x: oracle.f64(x) if x.dtype == F32 else x, arrays)
            expected = jax.jit(derivatives(functools.partial(loss, api=jaxlp.reference)))(*wide)
        for found, exact in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            is_head = exact.shape == (CLASSES, DEPTH) and len(arrays[0]) == 3
            allowance = "f32 head of many classes" if is_head else "f32 higher derivative"
            self.assert_close(np.ravel(found), np.ravel(exact), allowance=allowance)

    def run_sharded(self, function, mesh, arrays, specs):
        with jax.set_mesh(mesh):
            arrays = jax.device_put(arrays, specs)
            compiled = jax.jit(function).lower(*arrays).compile()
            self.assertNotEmpty(support.kernels_in(compiled.as_text()))
            return compiled(*arrays), hlo.transfers(compiled)


PROBLEMS = ("loss", "lookup", "bags", "ragged bags", "linear", "linear, per token")


class JitTest(ShardingTestCase):
    @parameterized.parameters(
        *(
            (name, split, kind)
            for name in ("loss", "lookup", "bags", "linear")
            for split in SPLITS
            for kind in ("auto", "explicit")
            if name != "loss" or split not in ("hidden", "fsdp")
        ),
        *(
            (name, "both", kind)
            for name in ("ragged bags", "linear, per token")
            for kind in ("auto", "explicit")
        ),
        ("linear", "both", "mixed"),
        ("bags", "both", "mixed"),
    )
    def test_equals_one_device(self, name, split, kind):
        loss, *problem = self.problem(name, split)
        arrays, specs = self.with_tangent(*problem)
        results, transfers = self.run_sharded(derivatives(loss), make_mesh(kind), arrays, specs)
        self.assert_as_on_one_device(results, loss, arrays)
        if split != "fsdp":
            gathered = [t.size for t in transfers if t.kind == "all-gather"]
            self.assertLessEqual(max(gathered, default=0), max(CLASSES, TOKENS * DEPTH))
        self.assertLessEqual(max((t.size for t in transfers if t.in_loop), default=0), 3 * 5)

    @parameterized.parameters(
        *((name, "both") for name in PROBLEMS),
        ("bags", "hidden"),
        ("linear", "hidden"),
        ("lookup", "vocabulary"),
    )
    def test_sizes_that_do_not_divide_the_mesh(self, name, split):
        loss, *problem = self.problem(name, split, tokens=13, classes=9, depth=7)
        arrays, specs = self.with_tangent(*problem)

        def constrained(*arrays):
            # XLA pads with zeros or with what it finds. After `log` those are no longer harmless.
            arrays = jax.lax.with_sharding_constraint(
                jax.tree.map(lambda x: jnp.exp(x) if x.dtype == F32 else x, arrays), specs
            )
            arrays = jax.tree.map(lambda x: jnp.log(x) if x.dtype == F32 else x, arrays)
            return derivatives(loss)(*jax.lax.with_sharding_constraint(arrays, specs))

        self.assert_as_on_one_device(
            self.run_sharded(constrained, make_mesh("auto"), arrays, P())[0], loss, arrays
        )

    @parameterized.product(
        kind=["auto", "explicit"], name=["bags", "ragged bags"], mode=["sum", "max"]
    )
    def test_lookup_options(self, kind, name, mode):
        loss, *problem = self.problem(name, "both", classes=10)
        loss = functools.partial(
            loss, mode=mode, scale_grad_by_freq=True, max_norm=2.0 if mode == "max" else None
        )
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
        self.assert_close(loss(*sharded), loss(*arrays))

    @parameterized.parameters("auto", "explicit")
    def test_vmap_over_a_sharded_axis(self, kind):
        table, ids = self.normal((8, 6)), self.integers((4, 5), 8)

        def loss(table, ids):
            return jaxlp.linear_cross_entropy(jaxlp.embedding(table, ids), table, ids)

        step = jax.vmap(jax.grad(loss), (None, 0))
        gradients, _ = self.run_sharded(step, make_mesh(kind), (table, ids), (P("y"), P("x")))
        self.assert_close(
            np.ravel(gradients), np.ravel(step(table, ids)), allowance="f32 higher derivative"
        )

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
            return jaxlp.add_rows(table, rows, values / 1000, key=jax.random.key(0))

        t, v, d = SPLITS[split]
        arrays = self.normal((CLASSES, DEPTH), BF16), self.integers((8, 5), CLASSES)
        table, transfers = self.run_sharded(step, make_mesh(kind), arrays, (P(v, d), P(t)))
        self.assert_same(table, step(*arrays))
        self.assertLessEqual(max(t.size for t in transfers), 40 * DEPTH)


class ExplicitAxesTest(ShardingTestCase):
    def check(self, loss, arrays, specs):
        arrays, specs = self.with_tangent(arrays, specs)
        with jax.set_mesh(make_mesh("explicit")):
            results = jax.jit(derivatives(loss))(*jax.device_put(arrays, specs))
        self.assert_as_on_one_device(results, loss, arrays)

    def test_operands_that_disagree_about_the_tokens(self):
        for name, specs in (
            ("loss", (P(None, "x"), P("x"), P())),
            ("linear", ((P(None, "x"), P(), P()), P("x"), P())),
            ("bags", ((P(), P("y")), P("x"))),
        ):
            self.check(*self.problem(name, "both")[:2], specs)

    def test_no_ids(self):
        self.check(lookup_loss, (self.normal((8, 4)), np.zeros(0, np.int32)), (P("x"), P()))

    def test_vmap_over_sharded_offsets(self):
        def loss(table, ids, offsets, api=jaxlp):
            return (jax.vmap(api.embedding_bag, (None, 0, 0))(table, ids, offsets) ** 2).sum()

        arrays = self.normal((8, 4)), self.integers((2, 6), 8), np.int32([[0, 2, 6], [1, 1, 5]])
        self.check(loss, arrays, (P(), P("x"), P("x")))

    def test_reduced_axes_are_refused(self):
        with jax.set_mesh(make_mesh("explicit")):
            table = jax.device_put(np.ones((2, 2), F32), P(reduced={"x"}))
            self.assertRaisesRegex(
                ValueError, "^table must have no reduced", jaxlp.embedding, table, 0
            )


class ShardMapTest(ShardingTestCase):
    @parameterized.parameters(
        *((name, "both", True) for name in PROBLEMS if name != "ragged bags"),
        *((name, "tokens", True) for name in ("lookup", "linear")),
        *(
            (name, "vocabulary", check)
            for name in ("loss", "ragged bags", "linear")
            for check in (True, False)
        ),
    )
    def test_equals_one_device(self, name, split, check_vma):
        loss, *problem = self.problem(name, split)
        arrays, specs = self.with_tangent(*problem)
        t, v, _ = SPLITS[split]
        if name in ("loss", "linear"):
            loss = functools.partial(loss, reduction="sum")

        def per_shard(*arrays):
            total = loss(*arrays, vocab_axis_name=v)
            return jax.lax.psum(total, t) if t else total

        whole = jax.shard_map(per_shard, in_specs=specs[1:], out_specs=P(), check_vma=check_vma)
        results, transfers = self.run_sharded(
            derivatives(whole), make_mesh("explicit"), arrays, specs
        )
        self.assert_as_on_one_device(results, loss, arrays)
        self.assertEqual({t.kind for t in transfers}, {"all-reduce"})

    @parameterized.parameters(jaxlp, jaxlp.reference)
    def test_what_differs_along_the_vocabularys_axis_gives_nan(self, api):
        table, split = np.arange(1, 9, dtype=F32)[:, None], {"vocab_axis_name": ("x", "y")}

        @jax.shard_map(in_specs=P(("x", "y")), out_specs=P(("x", "y")))
        def run(table, ids):
            same, hidden = jnp.zeros(1, int), jnp.ones((1, 1))
            return jnp.stack(
                [
                    api.embedding(table, ids, **split)[0, 0],
                    api.embedding_bag(table, ids, **split)[0],
                    api.embedding_bag(table, same, weights=ids, **split)[0],
                    api.embedding_bag(table, jnp.zeros(9, int), jnp.append(0, ids), **split)[0, 0],
                    api.cross_entropy(table.T, ids, **split),
                    api.linear_cross_entropy(hidden, table, ids, **split),
                    api.linear_cross_entropy(
                        hidden, table, same, weights=ids, reduction="sum", **split
                    ),
                ]
            )[None]

        loss = oracle.CrossEntropy(table[:, 0], 3).loss
        first = oracle.CrossEntropy(table[:, 0], 0).loss
        with jax.set_mesh(make_mesh("auto")):
            self.assert_same(jax.jit(run)(table, np.array([7, 5, 3, 1])), np.full((4, 7), np.nan))
            equal = jax.jit(run)(table, np.full(4, 3))
        self.assert_close(equal, 4 * [[4, 4, 3, 3, loss, loss, 3 * first]])

    @parameterized.parameters(jaxlp, jaxlp.reference)
    def test_smoothing_spans_the_shards(self, api):
        logits, labels, mesh = self.normal((3, 10)), self.integers(3, 10), make_mesh("auto")
        loss = functools.partial(api.cross_entropy, label_smoothing=0.1, vocab_axis_name="x")
        sharded = jax.shard_map(loss, mesh=mesh, in_specs=(P(None, "x"), P()), out_specs=P())
        self.assert_close(
            sharded(logits, labels), oracle.CrossEntropy(logits, labels, label_smoothing=0.1).loss
        )

    @parameterized.parameters("sum", "max")
    def test_lookup_options(self, mode):
        loss, *problem = self.problem("bags", "vocabulary", classes=12)
        loss = functools.partial(
            loss, mode=mode, scale_grad_by_freq=True, max_norm=2.0 if mode == "max" else None
        )
        arrays, specs = self.with_tangent(*problem)
        whole = jax.shard_map(
            functools.partial(loss, vocab_axis_name=("x", "y")), in_specs=specs[1:], out_specs=P()
        )
        self.assert_as_on_one_device(
            self.run_sharded(derivatives(whole), make_mesh("auto"), arrays, specs)[0], loss, arrays
        )

    @parameterized.product(kind=["auto", "explicit"], name=["loss", "lookup", "linear"])
    def test_manual_vocabulary_and_other_axes_left_open(self, kind, name):
        loss, *problem = self.problem(name, "both")
        arrays, specs = self.with_tangent(*problem)
        manual = jax.tree.map(
            lambda spec: P(*(axis if axis == "y" else None for axis in spec)), specs[1:]
        )
        whole = jax.shard_map(
            functools.partial(loss, vocab_axis_name="y"),
            in_specs=manual,
            out_specs=P(),
            axis_names={"y"},
        )
        partitioning.warn_once.cache_clear()
        warns = (
            self.assertWarnsRegex(RuntimeWarning, "leaves Auto axes")
            if kind == "auto"
            else contextlib.nullcontext()
        )
        with jax.set_mesh(make_mesh(kind)), warns:
            lowered = jax.jit(derivatives(whole)).lower(*jax.device_put(arrays, specs))
            results = lowered.compile()(*jax.device_put(arrays, specs))
        self.assertEqual(bool(support.kernels_in(lowered.as_text())), kind == "explicit")
        self.assert_as_on_one_device(results, loss, arrays)


class CommunicationTest(ShardingTestCase):
    @parameterized.product(
        function=["embedding", "embedding_bag", "cross_entropy", "linear_cross_entropy"],
        split=["tokens", "vocabulary", "fsdp"],
        kind=["auto", "explicit"],
    )
    def test_bytes_are_as_documented(self, function, split, kind):
        row = re.search(
            rf"^\| `{function}` \|(.*)\|$", (support.ROOT / "docs/sharding.md").read_text(), re.M
        )
        formula = (
            row[1]
            .split("|")[["tokens", "vocabulary", "fsdp"].index(split)]
            .strip()
            .replace(" ", "*")
            .replace("*+*", "+")
        )
        t, v = {"tokens": ("x", None), "vocabulary": (None, "x"), "fsdp": ("x", "x")}[split]
        table, ids = self.normal((CLASSES, DEPTH)), self.integers(TOKENS, CLASSES)
        point, specs = (table,), (P(v),)
        if function == "cross_entropy":
            point, specs = (self.normal((TOKENS, CLASSES)),), (P(t, None if t else v),)
        elif function == "linear_cross_entropy":
            point, specs = (self.normal((TOKENS, DEPTH)), table), (P(t), P(v))
        options = {"chunk_size": TOKENS // 3} if function.startswith("linear") else {}

        def step(point, ids):
            value, pull = jax.vjp(lambda *x: getattr(jaxlp, function)(*x, ids, **options), *point)
            return (
                jax.lax.with_sharding_constraint(pull(value), specs)
                if kind == "auto"
                else pull(value)
            )

        ids = np.stack([ids, ids], -1) if function == "embedding_bag" else ids
        _, transfers = self.run_sharded(step, make_mesh(kind), (point, ids), (specs, P(t)))
        sent = sum(4 * x.size * (3 if x.in_loop else 1) for x in transfers if x.size > 1)
        self.assertEqual(sent, eval(formula, {"N": TOKENS, "V": CLASSES, "D": DEPTH, "s": 4}))


class WithoutKernelsTest(ShardingTestCase):
    """Where `custom_partitioning` cannot run."""

    @parameterized.parameters(*PROBLEMS)
    def test_tpu_gets_no_callback(self, name):
        loss, arrays, specs = self.problem(name, "both")
        with jax.set_mesh(make_mesh("auto")):
            traced = jax.jit(jax.grad(loss)).trace(*jax.device_put(arrays, specs))
            program = traced.lower(lowering_platforms=("tpu",)).as_text()
        self.assertNotIn("CustomSPMDPartitioning", program)
        self.assertEmpty(support.kernels_in(program))

    @parameterized.parameters("loss", "bags", "linear")
    def test_without_shardy(self, name):
        if "jax_use_shardy_partitioner" not in jax.config.values:
            self.skipTest("this jax has no other partitioner")
        loss, *problem = self.problem(name, "both")
        arrays, specs = self.with_tangent(*problem)
        partitioning.warn_once.cache_clear()
        with (
            support.configured(use_shardy_partitioner=False),
            jax.set_mesh(make_mesh("auto")),
            self.assertWarnsRegex(RuntimeWarning, "Shardy"),
        ):
            results = jax.jit(derivatives(loss))(*jax.device_put(arrays, specs))
        self.assert_as_on_one_device(results, loss, arrays)

    def test_pipeline_over_one_of_three_auto_axes(self):
        """In a process of its own, since it needs eight devices and XLA may abort."""
        program = "from tests.operations import pipeline; pipeline.main()"
        self.assert_succeeds(sys.executable, "-c", program)


class ExportTest(ShardingTestCase):
    @parameterized.parameters("auto", "explicit")
    def test_export(self, kind):
        loss, arrays, specs = self.problem("linear", "both")
        partitioning.warn_once.cache_clear()
        with jax.set_mesh(make_mesh(kind)), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sharded = jax.device_put(arrays, specs)
            exported = jax.export.export(jax.jit(loss), disabled_checks=jaxlp.export_checks())(
                *sharded
            )
            value = exported.call(*sharded)
        self.assertEqual(bool(support.kernels_in(exported.mlir_module())), kind == "explicit")
        self.assertLen(caught, kind == "auto")
        self.assert_close(value, loss(*arrays))


if __name__ == "__main__":
    absltest.main()
