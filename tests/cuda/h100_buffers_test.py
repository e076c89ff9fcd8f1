"""Compiles every function for an H100 where XLA fuses slices, and checks the calls' buffers.

XLA slices at whole elements, and handlers take any such pointer and any dropped alias. What is left
to check is that no result lies over a buffer unless its handler allows that.
"""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._check.generating import first_tally
from jaxlp._core import backends
from jaxlp._core.operation import kernel
from tests.cuda import call_buffers
from tests.cuda.h100 import H100TestCase, compiled_for_h100
from tests.support import BF16, F32

# Besides the declared aliases, as (result, operand). handlers_test.py runs the handlers that way.
OVERWRITES = {"softmax_gradient": {(0, 0)}}
# The CUDA plugin of this version is the first to fuse slices into custom calls by default.
FUSES_SLICES = jax.__version_info__ >= (0, 11)

# XLA fuses only slices that are a multiple of 256 bytes long.
SIZE = 64
MATRIX, FACTORS = (jax.ShapeDtypeStruct(shape, F32) for shape in [(SIZE, SIZE), (SIZE,)])
IDS, BAGS = (jax.ShapeDtypeStruct(shape, np.int32) for shape in [(SIZE,), (SIZE, 2)])


def table_set(optimizer):
    """The set, the types of its state's leaves, and a function from such leaves to the state."""
    tables = jaxlp.TableSet({"t": (SIZE, SIZE)}, optimizer=optimizer, dtype=F32)
    leaves, structure = jax.tree.flatten(jax.eval_shape(tables.init, jax.random.key(0)))
    return tables, leaves, structure.unflatten


def set_lookup():
    tables, leaves, state = table_set(jaxlp.optim.sgd(0.1))
    return lambda ids, *x: tables.lookup(state(x), {"t": ids})["t"], BAGS, *leaves


def set_norm(gradients, ids):
    tables, *_ = table_set(jaxlp.optim.sgd(0.1))
    return tables.gradient_norm({"t": ids}, {"t": gradients})


def set_update(optimizer):
    tables, leaves, state = table_set(optimizer)

    def update(ids, gradients, *x):
        return tables.update(state(x), {"t": ids}, {"t": gradients}, jax.random.key(0))

    return update, BAGS, MATRIX, *leaves


def sampled_linear_loss(hidden, head, labels):
    options = {"gradient_samples": 8, "key": jax.random.key(0), "chunk_size": SIZE // 2}
    return jaxlp.linear_cross_entropy(hidden, head, labels, **options)


def linear_loss(hidden, head, labels):
    return jaxlp.linear_cross_entropy(hidden, head, labels, chunk_size=SIZE // 2)


def masked_loss(hidden, head, labels, ids):
    logits = jaxlp.Logits(hidden, head, allowed=ids, excluded=ids, chunk_size=SIZE // 2)
    return jaxlp.cross_entropy(logits, labels)


def masked_sample(logits, ids):
    drawn = jaxlp.sample(jax.random.key(0), jaxlp.Logits(logits, allowed=ids), top_p=0.9)
    return drawn.filtered_log_probs, drawn.ids


def bags(**options):
    return functools.partial(jaxlp.embedding_bag, **options)


def quantized_bags(weights, ids, codes):
    table = jaxlp.Quantized(codes, np.ones((1, 1), F32))
    return jaxlp.embedding_bag(table, ids, ids[:3], weights=weights)


# Each function, and the types of its arguments.
FUNCTIONS = {
    "cross_entropy": (jaxlp.cross_entropy, MATRIX, IDS),
    "soft_targets": (jaxlp.cross_entropy, MATRIX, MATRIX),
    "log_probs": (lambda x, ids: jaxlp.log_probs(x, ids).values, MATRIX, BAGS),
    "divergence": (jaxlp.divergence, MATRIX, MATRIX),
    "top_k": (lambda x: jaxlp.top_k(x, 2), MATRIX),
    "masked_loss": (masked_loss, MATRIX, MATRIX, IDS, BAGS),
    "take": (lambda *x: jaxlp.Logits(*x[:2]).take(x[2]), MATRIX, MATRIX, BAGS),
    "sample": (masked_sample, MATRIX, BAGS),
    "linear_loss": (linear_loss, MATRIX, MATRIX, IDS),
    "sampled_linear_loss": (sampled_linear_loss, MATRIX, MATRIX, IDS),
    "embedding": (jaxlp.embedding, MATRIX, IDS),
    "embedding_bag": (lambda t, ids, w: bags(weights=w)(t, ids, ids[:3]), MATRIX, IDS, FACTORS),
    "max_bags": (bags(mode="max", max_norm=1.0), MATRIX, BAGS),
    "quantized_bags": (quantized_bags, FACTORS, IDS, MATRIX.update(dtype=np.int8)),
    "take_rows": (lambda table, ids: jaxlp.take_rows(table, ids)[1], MATRIX, IDS),
    "add_rows": (jaxlp.add_rows, MATRIX, IDS, MATRIX),
    "set_rows": (jaxlp.set_rows, MATRIX, IDS, MATRIX),
    "table_set_lookup": set_lookup(),
    "table_set_norm": (set_norm, MATRIX, BAGS),
}
UPDATES = {"sgd": set_update(jaxlp.optim.sgd(0.1)), "adam": set_update(jaxlp.optim.adam(0.1))}


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_derivatives(function, *types):
    """Its value, gradients and tangent, as three programs. Each is a function and its types."""
    moving = [i for i, x in enumerate(types) if is_float(x)]

    def at(arguments):
        def of_floats(*floats):
            given = dict(enumerate(arguments)) | dict(zip(moving, floats, strict=True))
            return jax.tree.leaves(function(*given.values()))[0]

        return of_floats, [arguments[i] for i in moving]

    def gradients(cotangent, *arguments):
        of_floats, point = at(arguments)
        return jax.vjp(of_floats, *point)[1](cotangent)

    def tangent(*arguments):
        of_floats, point = at(arguments[: len(types)])
        return jax.jvp(of_floats, point, list(arguments[len(types) :]))[1]

    result = jax.tree.leaves(jax.eval_shape(function, *types))[0]
    tangents = [types[i] for i in moving]
    return [(function, *types), (gradients, result, *types), (tangent, *types, *tangents)]


def on_slices(function, types, pools, start):
    """Reads each argument from the pool of its dtype, and writes results over the arguments."""
    arguments = []
    for position, x in enumerate(types):
        flat = jax.lax.dynamic_slice(pools[x.dtype.name], [start + 3 * position], [x.size])
        arguments.append(flat.reshape(x.shape))
    results = jax.tree.leaves(function(*arguments))
    # XLA fuses only the last update of an array, so the largest result of each dtype gets it.
    written = {x.dtype.name: x for x in sorted(results, key=jnp.size)}
    updated = {
        name: jax.lax.dynamic_update_slice(pools[name], x.ravel(), [start + 1])
        for name, x in written.items()
    }
    return pools | updated, [x for x in results if x is not written[x.dtype.name]]


def pools_for(types):
    length = 2 * max(SIZE * SIZE, *(x.size for x in types))
    return {x.dtype.name: jax.ShapeDtypeStruct([length], x.dtype) for x in (*types, IDS)}


def in_slices(function, *types):
    return lambda pools: on_slices(function, types, pools, 1), pools_for(types)


def in_a_scan(function, *types):
    def turn(carry, _):
        pools, count = carry
        pools, others = on_slices(function, types, pools, 5 * count)
        return (pools, count + 1), others

    return lambda pools: jax.lax.scan(turn, (pools, 0), length=4), pools_for(types)


def under_vmap(function, *types):
    stacked = [jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in types]
    return lambda arguments: jax.vmap(function)(*arguments), stacked


def donated(function, *types):
    """Arguments of one type are one array."""
    distinct = {str(x): x for x in types}
    return lambda arrays: function(*(arrays[str(x)] for x in types)), distinct


CONTEXTS = (in_slices, in_a_scan, under_vmap, donated)


def calls_in(programs, contexts=CONTEXTS):
    """They are compiled as one, which is quicker."""
    functions, types = zip(*(c(*program) for program in programs for c in contexts), strict=True)

    def all_of_them(*arguments):
        return [function(x) for function, x in zip(functions, arguments, strict=True)]

    everything = tuple(range(len(types)))
    return call_buffers.calls(compiled_for_h100(all_of_them, *types, donate_argnums=everything))


def faults(call):
    allowed = {*call.aliases.items(), *OVERWRITES.get(call.target, ())}
    found = [f"{call.target}: result {r} over operand {o}" for r, o in call.shared() - allowed]
    arrays = [place.array for place in call.results if place.array]
    if len(set(arrays)) < len(arrays):
        found.append(f"{call.target}: two results in one array")
    return found


class H100BuffersTest(H100TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")

    def assert_sound(self, programs, contexts=CONTEXTS):
        calls = calls_in(programs, contexts)
        self.assertEmpty([fault for call in calls for fault in faults(call)])
        return {call.target for call in calls}

    def test_every_function_and_its_derivatives(self):
        targets = set()
        for name, program in FUNCTIONS.items():
            with self.subTest(name):
                targets |= self.assert_sound(with_derivatives(*program))
        hessian_product = with_derivatives(jax.grad(jaxlp.cross_entropy), MATRIX, IDS)[2]
        names = "cross_entropy", "soft_targets", "divergence"
        one_pass = [(jax.value_and_grad(f), *types) for f, *types in map(FUNCTIONS.get, names)]

        def in_steps(temperature, student, teacher):
            return jax.grad(lambda t: jaxlp.divergence(student, teacher, temperature=t))(
                temperature
            )

        others = hessian_product, *one_pass, (in_steps, FACTORS, MATRIX, MATRIX)
        targets |= self.assert_sound([*UPDATES.values(), *others])
        rows = jax.ShapeDtypeStruct((8, SIZE), F32)
        targets |= self.assert_sound([(first_tally, rows)], [in_slices, in_a_scan, donated])
        # Only exported functions have the first release's loss.
        current = [name for name in backends.cuda.handlers if "cross_entropy" not in name]
        self.assertSameElements([f"jaxlp_{target}" for target in targets], current)

    @absltest.skipUnless(FUSES_SLICES, "this XLA fuses no slices")
    @parameterized.product(name=["embedding", "embedding_bag"], context=[in_slices, in_a_scan])
    def test_finds_the_overlaps_that_the_barriers_prevent(self, name, context):
        self.addCleanup(jax.clear_caches)
        jax.clear_caches()
        with absltest.mock.patch.object(kernel, "_kept_apart", lambda *_, **__: {}):
            (call,) = calls_in([FUNCTIONS[name]], [context])
        self.assertNotEmpty(faults(call))

    @absltest.skipUnless(FUSES_SLICES, "this XLA fuses no slices")
    @parameterized.named_parameters(
        ("rows", lambda x, y: jaxlp.cross_entropy(x[1:], y), (129, 50257), (128,), 1),
        ("tokens", lambda x, y: jaxlp.log_probs(x[:, -256:], y), (1, 333, 50257), (1, 256), 77),
        ("table", lambda t, ids: jaxlp.embedding(t[1:], ids), (4097, 100), (8,), 1),
    )
    def test_misaligned_slice_is_not_copied(self, function, shape, ids, rows_before):
        types = jax.ShapeDtypeStruct(shape, BF16), jax.ShapeDtypeStruct(ids, np.int32)
        (call,) = call_buffers.calls(compiled_for_h100(function, *types))
        self.assertEqual(call.operands[0].offset, rows_before * shape[-1] * BF16.itemsize)

    @absltest.skipUnless(FUSES_SLICES, "this XLA fuses no slices")
    def test_sliced_table_loses_its_alias(self):
        stack = jax.ShapeDtypeStruct((3, *MATRIX.shape), F32)
        compiled = compiled_for_h100(lambda s, *x: jaxlp.add_rows(s[1], *x), stack, IDS, MATRIX)
        (call,) = call_buffers.calls(compiled)
        self.assertEqual(call.operands[call.aliases[0]].offset, 4 * math.prod(MATRIX.shape))
        self.assertEmpty(call.shared())

    @absltest.skipUnless(FUSES_SLICES, "this XLA fuses no slices")
    def test_linear_loss_writes_each_gradient_straight_into_its_stack(self):
        def loss(hidden, head, labels):
            return jaxlp.linear_cross_entropy(
                hidden, head, labels, ignore_index=None, chunk_size=16
            )

        factor = jax.ShapeDtypeStruct((SIZE, 16 * SIZE), BF16)  # Deep, so the logits are kept.
        (call,) = call_buffers.calls(compiled_for_h100(jax.grad(loss, (0, 1)), factor, factor, IDS))
        self.assertLen([place for place in call.results if place.offset is None], 1)

    @absltest.skipUnless(FUSES_SLICES, "this XLA fuses no slices")
    def test_loop_writes_a_gradient_over_its_logits(self):
        gradients = with_derivatives(*FUNCTIONS["log_probs"])[1]
        calls = {call.target: call for call in calls_in([gradients], [in_a_scan])}
        self.assertEqual(calls["softmax_gradient"].shared(), {(0, 0)})


if __name__ == "__main__":
    absltest.main()
