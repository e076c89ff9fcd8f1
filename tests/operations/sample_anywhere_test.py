"""`sample` under JAX's transformations and tools, and on a mesh. It has no derivatives to check."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from jaxlp._core.sharding import partitioning
from tests import oracle, support
from tests.compiler import AS_FOR_USERS
from tests.operations import tools_test
from tests.operations.meshes import ShardingTestCase, make_mesh
from tests.support import BF16, F32

TOKENS, CLASSES = 12, 2400


class SampleTestCase(ShardingTestCase):
    def setUp(self):
        super().setUp()
        # Small whole numbers give exact logits, and ties on every device.
        hidden, head = (np.round(self.normal((rows, 3))) for rows in (TOKENS, CLASSES))
        hidden[0] = 0
        hidden[1:4] = self.normal((3, 3))
        self.x = {
            "key": jax.random.key_data(jax.random.split(jax.random.key(0), TOKENS)),
            "hidden": hidden,
            "head": head,
            "temperature": np.resize(F32.type([1, 2, 0.7, 0]), TOKENS),
            "top_k": np.resize(np.int32([0, 0, 1500, 7, 1]), TOKENS),
            "top_p": np.resize(F32.type([0.7, 0.9, 1]), TOKENS),
            "min_p": np.resize(F32.type([0, 0.02]), TOKENS),
            "mask": np.arange(TOKENS) != 5,
        }

    def draw(self, x, api=jaxlp, from_head=True, **options):
        x = dict(x)
        key, hidden, head = (x.pop(name) for name in ("key", "hidden", "head"))
        logits = jaxlp.Logits(hidden, head, chunk_size=4) if from_head else hidden @ head.T
        return api.sample(key, logits, **x, **options)

    def specified(self, x, **options):
        """The reference in float64 is the oracle, since other tests hold it to NumPy."""
        with jax.enable_x64():
            wide = x | {name: oracle.f64(x[name]) for name in ("hidden", "head")}
            if "top_p" in x:
                wide["top_p"] = np.round(oracle.f64(x["top_p"]), 6)
            return jax.jit(functools.partial(self.draw, api=jaxlp.reference, **options))(wide)

    def assert_same_draw(self, found, exact):
        jax.tree.map(self.assert_same, (found.ids, found.kept), (exact.ids, exact.kept))
        self.assert_close(found.log_probs, exact.log_probs)
        self.assert_close(found.filtered_log_probs, exact.filtered_log_probs)


class SampleToolsTest(SampleTestCase):
    @parameterized.parameters(*tools_test.TOOLS)
    def test_tool(self, name):
        self.freeze_garbage()
        draw = functools.partial(self.draw, max_kept=2000)
        found = tools_test.TOOLS[name](draw, jax.device_put(self.x))
        self.assert_same_draw(found, self.specified(self.x, max_kept=2000))

    @parameterized.parameters(False, True)
    def test_vmap(self, from_head):
        draw = functools.partial(self.draw, from_head=from_head)
        axes = dict.fromkeys(self.x, 0) | {"head": None}
        self.assert_same_draw(jax.jit(jax.vmap(draw, (axes,)))(self.x), self.specified(self.x))

        keys = jax.random.split(jax.random.key(1), 2)
        found = jax.jit(jax.vmap(lambda key: draw(self.x | {"key": key})))(keys)
        second = jax.tree.map(lambda array: array[1], found)
        self.assert_same_draw(second, self.specified(self.x | {"key": keys[1]}))

    def test_results_are_constants(self):
        def total(hidden, temperature):
            found = self.draw(self.x | {"hidden": hidden, "temperature": temperature})
            return found.log_probs.sum() + found.filtered_log_probs.sum() + hidden.sum()

        point = self.x["hidden"], self.x["temperature"]
        d_hidden, d_temperature = jax.jit(jax.grad(total, (0, 1)))(*point)
        self.assert_same(d_hidden, np.ones((TOKENS, 3)))
        self.assert_same(d_temperature, np.zeros(TOKENS))
        self.assert_close(
            jax.jit(lambda *x: jax.jvp(total, x, x))(*point)[1], point[0].sum(dtype=float)
        )

    def test_float64(self):
        with jax.enable_x64():
            wide = self.x | {"hidden": oracle.f64(self.x["hidden"])}
            found = jax.jit(self.draw)(wide)
            self.assertEqual(found.log_probs.dtype, np.float64)
            self.assert_same_draw(found, self.draw(wide, jaxlp.reference))

    def test_export_with_symbolic_sizes(self):
        shapes = dict.fromkeys(self.x, "n, ...") | {"head": "v, _"}
        (types,) = jax.export.symbolic_args_specs((self.x,), (shapes,))
        draw = jax.jit(functools.partial(self.draw, max_kept=9))
        exported = jax.export.export(draw, disabled_checks=jaxlp.export_checks())(types)
        self.assertIn("sample", support.kernels_in(exported.mlir_module()))
        self.assert_same_draw(exported.call(self.x), self.specified(self.x, max_kept=9))

    def test_new_values_compile_nothing(self):
        key, logits = jax.random.key(0), jnp.array(self.normal((2, 9)))
        masks = jax.device_put({"allowed": np.uint32([511]), "excluded": np.uint32([[0], [1]])})
        logits = jaxlp.Logits(logits, **masks)
        jaxlp.sample(key, logits, temperature=0.5, top_k=3, top_p=0.5, min_p=0.1)
        with support.compilations() as compiled, jax.transfer_guard("disallow"):
            found = jaxlp.sample(key, logits, temperature=0, top_k=2, top_p=1, min_p=0)
        self.assertEmpty(compiled)
        self.assert_same(found.ids, np.argmax(logits.dense(), -1))

    @parameterized.parameters("scan", "while_loop")
    def test_decoding_loop_neither_sorts_nor_copies_the_head(self, loop):
        def decode(key, ids, head):
            def step(turn, ids):
                logits = jaxlp.Logits(jaxlp.embedding(head, ids), head)
                return jaxlp.sample(jax.random.fold_in(key, turn), logits, top_p=0.9).ids

            return jax.lax.fori_loop(0, 5 if loop == "scan" else ids[0], step, ids)

        head = jax.ShapeDtypeStruct((50257, 768), BF16)
        compiled = (
            jax.jit(decode)
            .lower(jax.random.key(0), np.ones(8, np.int32), head)
            .compile(AS_FOR_USERS)
        )
        self.assertNotRegex(compiled.as_text(), r" sort\(|callback")
        if support.product_kernels():
            self.assertLess(compiled.memory_analysis().temp_size_in_bytes, head.size // 4)


class SampleShardingTest(SampleTestCase):
    def specs(self, tokens="x", classes="y"):
        return dict.fromkeys(self.x, P(tokens)) | {"head": P(classes)}

    def assert_only_tallies_cross(self, transfers, tokens):
        self.assertEqual({t.kind for t in transfers}, {"all-reduce"})
        self.assertLessEqual(max(t.size for t in transfers), 256 * tokens)

    @parameterized.parameters(
        ("auto", True, ()),
        ("explicit", False, ()),
        ("explicit", True, ("top_k",)),
        ("auto", False, ("top_p",)),
        ("explicit", True, ("top_k", "top_p")),
    )
    def test_split_classes_and_tokens(self, kind, from_head, left_out):
        self.x = {name: x for name, x in self.x.items() if name not in left_out}
        draw = functools.partial(self.draw, from_head=from_head)
        found, transfers = self.run_sharded(draw, make_mesh(kind), (self.x,), (self.specs(),))
        self.assert_same_draw(found, self.specified(self.x))
        self.assert_only_tallies_cross(transfers, TOKENS // 2)

    def test_one_key_and_split_tokens(self):
        self.x["key"] = jax.random.key(3)
        specs = self.specs(("x", "y"), None) | {"key": P()}
        found, transfers = self.run_sharded(self.draw, make_mesh("explicit"), (self.x,), (specs,))
        self.assert_same_draw(found, self.specified(self.x))
        self.assertEmpty(transfers)

    def test_classes_that_do_not_divide_the_mesh(self):
        self.x["head"] = self.x["head"][:9]

        def draw(x):
            head = jax.lax.with_sharding_constraint(x["head"], P(("x", "y")))
            return self.draw(x | {"head": head}, max_kept=11)

        found, _ = self.run_sharded(draw, make_mesh("auto"), (self.x,), P())
        self.assert_same_draw(found, self.specified(self.x, max_kept=11))

    @parameterized.parameters(("auto", {"x", "y"}, True), ("explicit", {"y"}, False))
    def test_in_shard_map(self, kind, manual, from_head):
        specs = self.specs("x" if "x" in manual else None)
        options = {"from_head": from_head, "max_kept": 200}
        draw = jax.shard_map(
            functools.partial(self.draw, vocab_axis_name="y", **options),
            in_specs=(specs,),
            out_specs=specs["mask"],
            axis_names=manual,
        )
        found, transfers = self.run_sharded(draw, make_mesh(kind), (self.x,), (specs,))
        self.assert_same_draw(found, self.specified(self.x, **options))
        self.assertEqual({t.kind for t in transfers}, {"all-reduce"})

    def test_stand_ins_where_an_auto_axis_is_left_open(self):
        specs = self.specs(None)
        draw = functools.partial(self.draw, vocab_axis_name="y")
        draw = jax.shard_map(draw, in_specs=(specs,), out_specs=P(), axis_names={"y"})
        partitioning.warn_once.cache_clear()
        with jax.set_mesh(make_mesh("auto")), self.assertWarnsRegex(RuntimeWarning, "Auto"):
            found = jax.jit(draw)(jax.device_put(self.x, specs))
        self.assert_same_draw(found, self.specified(self.x))

    def test_refuses_keys_that_differ_between_parts_of_a_row(self):
        @jax.shard_map(in_specs=(P("y"), P("y")), out_specs=P())
        def draw(keys, logits):
            return jaxlp.sample(keys[0], logits, vocab_axis_name="y")

        keys = jax.random.split(jax.random.key(0), 2)
        with (
            jax.set_mesh(make_mesh("auto")),
            self.assertRaisesRegex(ValueError, re.escape("['y']")),
        ):
            jax.eval_shape(draw, keys, np.zeros(8, F32))


if __name__ == "__main__":
    absltest.main()
