"""What the functions accept, and what they say when they refuse."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import BF16, F32

MATRIX, NAN = np.arange(12, dtype=F32).reshape(3, 4), np.nan
SOUND = {
    "embedding": {"table": MATRIX, "ids": [0, 1]},
    "embedding_bag": {"table": MATRIX, "ids": [0, 1]},
    "take_rows": {"table": MATRIX, "ids": [0, 1]},
    "add_rows": {"table": MATRIX, "rows": [0, 1, 1], "updates": MATRIX},
    "set_rows": {"table": MATRIX, "rows": [0, 1, 1], "values": MATRIX},
    "cross_entropy": {"logits": MATRIX, "labels": [0, 1, 2]},
    "linear_cross_entropy": {"hidden": MATRIX, "head": MATRIX, "labels": [0, 1, 2]},
    "log_probs": {"logits": MATRIX, "ids": [0, 1, 2]},
    "divergence": {"student": MATRIX, "teacher": MATRIX},
    "top_k": {"logits": MATRIX, "k": 2},
    "sample": {"key": jax.random.key(0), "logits": MATRIX},
    "quantize": {"matrix": MATRIX, "dtype": np.int8},
}
NOT_A_MATRIX = [
    MATRIX[0],
    MATRIX[None],
    MATRIX.astype(int),
    MATRIX.astype(jnp.float8_e4m3fn),
    "x",
    None,
]
NOT_INTEGERS = [[0.0, 1.0, 2.0], [True, False, True], None, [[0], [1, 2]], [2**70, 0, 0]]
NOT_NUMBERS = ["1", NAN, np.inf, True, np.ones(2), 1e39]
NOT_LOGITS = [1.0, MATRIX[:, :0], MATRIX.astype(int), MATRIX.astype(complex)]
MISTAKES = {
    "table": NOT_A_MATRIX,
    "matrix": NOT_A_MATRIX,
    "block": [0, -2, 3, 8, 2.0],
    "head": [*NOT_A_MATRIX, MATRIX[:0]],
    "logits": NOT_LOGITS,
    "student": NOT_LOGITS,
    "teacher": [*NOT_LOGITS, MATRIX[:2], MATRIX[:, :3]],
    "k": [0, 5, 2.0, None],
    "top_k": [2.0, True, "x", [1, 2]],
    "top_p": [*NOT_NUMBERS, -0.1, 1.1],
    "min_p": [*NOT_NUMBERS, -0.1, 1.1],
    "max_kept": [0, 2.0, [2], 2**31],
    "beta": [*NOT_NUMBERS, -0.1, 1.1],
    "temperature": [*NOT_NUMBERS, 0, -1, None],
    "mask": [np.ones(5), np.ones((3, 3)), "x"],
    "hidden": [1.0, MATRIX.T, MATRIX.astype(int)],
    "updates": [MATRIX[0], MATRIX[:, :1], MATRIX.astype(int)],
    "values": [MATRIX[0], MATRIX[:, :1], MATRIX.astype(complex), "x"],
    "size": [-1, 2**31, 2.0, True],
    "ids": NOT_INTEGERS,
    "rows": NOT_INTEGERS,
    "labels": [*NOT_INTEGERS, [0], 0, [[0], [1], [2]], MATRIX[:, :2]],
    "offsets": [[], 0, [[0, 1]], [0.0, 1.0]],
    "dtype": [np.int32, "no such type"],
    "padding_idx": [1.0, True, [0]],
    "ignore_index": [1.0, "x"],
    "num_classes": [-1, 0, 5, 2.0],
    "chunk_size": [0, -1, 2.0],
    "gradient_samples": [7, -1, 8.0, 8],
    "max_norm": [*NOT_NUMBERS, 0, -1],
    "softcap": [*NOT_NUMBERS, 0, -1],
    "label_smoothing": [*NOT_NUMBERS, -0.1, 1.1, None],
    "z_loss": NOT_NUMBERS,
    "logit_scale": NOT_NUMBERS,
    "scale_grad_by_freq": [1, None],
    "return_aux": [1, "no"],
    "mode": ["avg", None],
    "layout": ["VD", 0],
    "reduction": ["avg", None],
    "weights": [np.ones(5), np.ones((3, 3)), "x", [1j, 1j]],
    "class_weights": [np.ones(5), 1.0, np.ones((1, 4))],
    "bias": [np.ones(4), 1.0, np.ones(3, int)],
    "key": [0, "x", np.zeros((3, 2), np.uint32)],
    "vocab_axis_name": ["no such axis"],
    "out_sharding": ["x", jax.P("x")],
}
OWN_MISTAKES = {
    ("log_probs", "ids"): [value for value in NOT_INTEGERS if value is not None],
    ("sample", "key"): [0, "x", None, np.zeros((2, 2), np.uint32), np.zeros((3, 2))],
    ("sample", "temperature"): [*NOT_NUMBERS, -1, None],
    ("set_rows", "table"): [1.0, "x", None],
}


class ArgumentsTest(support.TestCase):
    @parameterized.product(api=[jaxlp, jaxlp.reference], name=list(SOUND))
    def test_every_argument_is_checked_and_named(self, api, name):
        function = getattr(api, name)
        jax.eval_shape(lambda: function(**SOUND[name]))
        for argument in inspect.signature(function).parameters:
            for value in OWN_MISTAKES.get((name, argument), MISTAKES[argument]):
                with self.assertRaisesRegex(
                    (TypeError, ValueError), f"^{argument} ", msg=f"{argument}={value!r}"
                ):
                    function(**SOUND[name] | {argument: value})

    def test_bags_refuse_what_has_no_meaning(self):
        for message, arguments in (
            ("^weights .*'max'", {"ids": [0], "weights": [1.0], "mode": "max"}),
            ("^ids .*scalar", {"ids": 0}),
            ("^offsets must have the leading axes", {"ids": [[0]], "offsets": [0, 1]}),
        ):
            self.assertRaisesRegex(ValueError, message, jaxlp.embedding_bag, MATRIX, **arguments)

    def test_options_may_be_concrete_arrays(self):
        options = {
            "logit_scale": 1 / jnp.sqrt(32.0),
            "softcap": np.array(2),
            "z_loss": jnp.bfloat16(1),
        }
        options |= {"label_smoothing": F32.type(0.5), "num_classes": jnp.int32(3)}
        exact = oracle.CrossEntropy(MATRIX, [0, 1, 2], **{n: x.item() for n, x in options.items()})
        loss, _ = jaxlp.cross_entropy(MATRIX, [0, 1, 2], return_aux=jnp.array(True), **options)
        self.assert_close(loss, exact.loss)
        rows = jaxlp.embedding(MATRIX, [0, 7], padding_idx=jnp.array(7), max_norm=jnp.array(99.0))
        self.assert_same(rows, [MATRIX[0], np.zeros(4)])

    def test_logits_refuse_what_has_no_meaning(self):
        logits, labels = jaxlp.Logits(MATRIX), [0, 1, 2]
        for option in ({"softcap": 2.0}, {"logit_scale": 2.0}, {"num_classes": 2}):
            with self.assertRaisesRegex(ValueError, "not beside it"):
                jaxlp.cross_entropy(logits, labels, **option)
        with self.assertRaisesRegex(ValueError, "^bias needs a head"):
            jaxlp.log_probs(jaxlp.Logits(MATRIX, bias=MATRIX[0]))
        with self.assertRaisesRegex(ValueError, "^ids must have the tokens' shape"):
            jaxlp.log_probs(logits, [0, 1])

    def test_cap_that_overflows_is_refused(self):
        with self.assertRaisesRegex(ValueError, "^softcap "):
            jaxlp.cross_entropy(MATRIX, [0, 1, 2], softcap=1e-30, logit_scale=1e10)

    def test_traced_option_is_refused(self):
        with self.assertRaisesRegex(TypeError, "^softcap must be a Python number"):
            jax.jit(lambda cap: jaxlp.cross_entropy(MATRIX, [0, 1, 2], softcap=cap))(30.0)

    def test_more_than_int32_can_count(self):
        for function, floats, integers in (
            (jaxlp.embedding, (2**31, 1), ()),
            (jaxlp.embedding, (1, 1), (2**16, 2**15)),
            (jaxlp.cross_entropy, (2**31,), ()),
            (jaxlp.cross_entropy, (2**31, 1), (2**31,)),
            (jax.vmap(jaxlp.embedding), (2**16, 2**15, 1), (2**16,)),
        ):
            with self.assertRaisesRegex(ValueError, "at most 2147483647"):
                jax.eval_shape(
                    function,
                    jax.ShapeDtypeStruct(floats, BF16),
                    jax.ShapeDtypeStruct(integers, np.int32),
                )

    @parameterized.parameters(
        np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.int64, np.uint64
    )
    def test_any_integer_type(self, dtype):
        table, ids = self.normal((300, 200)), np.array([0, 127, 100], dtype)
        for run in (lambda f: f, jax.jit):
            self.assert_same(
                run(functools.partial(jaxlp.embedding, padding_idx=299))(table, ids), table[ids]
            )
            self.assert_close(
                run(jaxlp.cross_entropy)(table[:3], ids), oracle.CrossEntropy(table[:3], ids).loss
            )

    @parameterized.parameters(False, True)
    def test_wide_values_do_not_wrap_into_range(self, x64):
        wide = np.array([2**32 + 1, -(2**32), 2**32 - 100])
        with jax.enable_x64(x64):
            ids = jnp.asarray(wide) if x64 else wide
            self.assert_same(
                jaxlp.embedding(MATRIX, ids, padding_idx=-(2**32))[:, 0], [NAN, 0, NAN]
            )
            self.assert_same(jaxlp.cross_entropy(MATRIX, ids, reduction="none"), 3 * [NAN])
            self.assert_same(
                jaxlp.embedding_bag(MATRIX, [0, 0], ids[:2] * np.array([0, -1])), [4 * [NAN]]
            )
            self.assert_same(jaxlp.add_rows(MATRIX, ids, MATRIX), MATRIX)
            self.assert_same(jaxlp.cross_entropy(MATRIX[0], jnp.uint32(2**32 - 100)), NAN)

    @parameterized.parameters(
        (np.array([2**32 + 1]), None, NAN),
        ([2**32 + 1], -1, NAN),
        (np.array([2**32 + 1]), 2**32 + 1, 0),
        (np.array([-1], np.int8), -1, 0),
        (np.array([-1]), -(2**32), NAN),
        (np.array([2**32 - 1], np.uint32), -1, NAN),
    )
    def test_parts_of_a_list_do_not_wrap_either(self, part, padding_idx, expected):
        def first_column(on_device):
            return jaxlp.embedding(MATRIX, [on_device, part], padding_idx=padding_idx)[:, 0, 0]

        for run in (first_column, jax.jit(first_column)):
            self.assert_same(run(jnp.array([1])), [4, expected])

    def test_wide_masks_and_weights_do_not_wrap(self):
        wide = np.array([2**32, 0, 3 * 2**32])
        for name in ("mask", "weights"):
            exact = oracle.CrossEntropy(MATRIX, [0, 1, 2], **{name: wide}).loss
            self.assert_close(jaxlp.cross_entropy(MATRIX, [0, 1, 2], **{name: wide}), exact)

    @parameterized.parameters(F32, np.dtype(np.float64))
    def test_with_x64_only_float64_leaves_the_kernels(self, dtype):
        table, ids = self.normal((7, 4), dtype), self.integers((5, 2), 7).astype(np.int64)

        def loss(table):
            _, values, local_ids = jaxlp.take_rows(table, ids)
            hidden = jaxlp.embedding_bag(
                values, local_ids.ravel(), np.arange(0, 11, 2), mode="mean"
            )
            return jaxlp.linear_cross_entropy(hidden, table, ids[:, 0], chunk_size=2)

        with jax.enable_x64():
            lowered = jax.jit(jax.value_and_grad(loss)).lower(table)
            value, gradient = lowered.compile()(table)
        on_floats = support.kernels_in(lowered.as_text()) - {"distinct", "locate_slots"}
        self.assertEqual(bool(on_floats), dtype == F32)
        exact = oracle.LinearCrossEntropy(oracle.f64(table)[ids].mean(1), table, 0, ids[:, 0])
        d_hidden, d_head, _ = exact.gradients()
        self.assert_close(value, exact.loss, dtype=dtype)
        exact_gradient = d_head + oracle.embedding_gradient(
            np.repeat(d_hidden[:, None], 2, 1) / 2, ids, 7
        )
        self.assert_close(gradient.ravel(), exact_gradient.ravel(), dtype=dtype)


if __name__ == "__main__":
    absltest.main()
