"""The custom calls by themselves: whatever they are given, they answer or return an error."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core import backends
from tests import oracle, support
from tests.support import BF16, F16, F32

RELEASED_OPTIONS = {
    "num_classes": np.int64(0),
    "scale": F32.type(1),
    "softcap": F32.type(0),
    "smoothing": False,
}


def model(table, ids):
    """Between them, this function's derivatives call every kernel."""
    _, values, local_ids = jaxlp.take_rows(table, ids)
    hidden = jaxlp.embedding_bag(values, local_ids, weights=values[:, 0].reshape(ids.shape))
    hidden += jaxlp.embedding_bag(table, ids.ravel(), np.arange(7), mode="max", max_norm=1)
    table = jaxlp.add_rows(table, ids[:, 0], hidden, key=jax.random.key(0))
    table = jaxlp.set_rows(table, ids[:, 1], hidden)
    linear = jaxlp.linear_cross_entropy(
        hidden, table, ids[:, 0], bias=table[:, 0], reduction="none", chunk_size=4
    )
    loss = jaxlp.cross_entropy(hidden, ids[:, 1], class_weights=np.ones(8), label_smoothing=0.1)
    loss += jaxlp.divergence(hidden, 2 * hidden) + jaxlp.top_k(hidden, 2)[0].sum()
    return linear.sum() + loss


def hessian_product(logits, labels):
    step = jax.value_and_grad(lambda x: jaxlp.cross_entropy(x, labels))
    return step(logits), jax.jvp(step, (logits,), (logits,))


def student_gradients(logits):
    return [jax.grad(loss)(logits, logits) for loss in (jaxlp.cross_entropy, jaxlp.divergence)]


def table_step(table, ids):
    tables = jaxlp.TableSet({"t": table.shape}, optimizer=jaxlp.optim.adam(1))
    state = tables.from_arrays({"t": table})
    batch = {"t": jaxlp.Bags(ids, np.zeros((6, 4), np.int32), ids)}
    return tables.update(state, batch, {"t": np.ones((6, 3, 8), F32)}, jax.random.key(0))


def call(target, operands, results, aliases=None, **attributes):
    types = [jax.ShapeDtypeStruct(*result) for result in results]
    return jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(*operands, **attributes)


def recorded_calls():
    """One sound call of each kernel, as `call` takes it but with types for operands."""
    calls, ffi_call = {}, jax.ffi.ffi_call

    def record(target, results, input_output_aliases):
        def run(*operands, **attributes):
            types = ([(x.shape, x.dtype) for x in arrays] for arrays in (operands, results))
            calls[target] = (*types, input_output_aliases, attributes)
            bound = ffi_call(target, results, input_output_aliases=input_output_aliases)
            return bound(*operands, **attributes)

        return run

    def derivatives(table):
        tangents = jax.jvp(lambda t: model(t, ids), (table,), (table,))
        second = hessian_product(table[:6], ids[:, 0]), student_gradients(jnp.tile(table, 3))
        return jax.grad(model)(table, ids), tangents, table_step(table, ids), second

    ids = np.zeros((6, 2), np.int32)
    with absltest.mock.patch.object(jax.ffi, "ffi_call", record):
        jax.jit(derivatives).lower(np.ones((11, 8), BF16))
    return calls | released_loss_calls()


def released_loss_calls():
    """Only exported functions make these."""
    logits, each, none = ((6, 8), BF16), ((6,), F32), ((0,), F32)
    rows, scratch = [logits, ((6,), np.int32), none, none], ((10240,), F32)
    statistics = [*4 * [each], ((6,), np.int32), scratch]
    options = RELEASED_OPTIONS
    return {
        "jaxlp_cross_entropy_statistics": (rows, statistics, None, options | {"find_argmax": True}),
        "jaxlp_cross_entropy_tangent": (
            [*rows, each, logits],
            [*3 * [each], scratch],
            None,
            options,
        ),
        "jaxlp_cross_entropy_gradient": ([*rows, *4 * [each]], [logits], None, options),
    }


class HandlersTest(support.TestCase):
    def run_call(self, kernel, operands, results, aliases, attributes):
        def fill(shape, dtype):
            return self.rng.integers(-3, 20, shape).astype(dtype)

        run = jax.jit(lambda *arrays: call(kernel, arrays, results, aliases, **attributes))
        jax.block_until_ready(run(*(fill(*operand) for operand in operands)))

    def test_each_handler_checks_its_buffers_and_attributes(self):
        calls = recorded_calls()
        module = backends.cpu if jax.default_backend() == "cpu" else backends.cuda
        self.assertSameElements(calls, module.handlers)
        for kernel, (operands, results, aliases, attributes) in calls.items():
            self.run_call(kernel, operands, results, aliases, attributes)  # With arbitrary values.
            broken = [
                (operands[:-1], results, None, attributes),
                ([*operands, operands[0]], results, aliases, attributes),
            ]
            broken += [(operands, results, aliases, {})] if attributes else []
            broken += [([(operands[0][0], np.int8), *operands[1:]], results, None, attributes)]
            for i, (shape, dtype) in enumerate(results):
                # That kernel's result is what tells it the length of the lists.
                if np.prod(shape) > 1 and kernel != "jaxlp_locate_slots":
                    shorter = [
                        *results[:i],
                        ((*shape[:-1], shape[-1] - 1), dtype),
                        *results[i + 1 :],
                    ]
                    broken.append((operands, shorter, None, attributes))
            for number, arguments in enumerate(broken):
                with self.assertRaisesRegex(
                    Exception, "jaxlp: .* must ", msg=f"{kernel}, case {number}"
                ):
                    self.run_call(kernel, *arguments)

    def test_slices_survive_ids_that_are_not_in_the_promised_order(self):
        ids, none = self.integers(5000, 9) - 1, np.zeros(0, np.int32)
        scratch = [
            ((30000,), np.int32),
            ((backends.cpu.sort_counters,), np.int32),
            ((200, 8), F32),
            ((7,), np.uint8),
        ]
        flags = {"from_padding_id": np.int64(-1), "to_padding_id": np.int64(-1), "linear": True}
        updates = np.ones((5000, 8), F32)
        for ascending in (True, False):  # The first result is unspecified.
            sums, *_ = call(
                "jaxlp_sum_rows",
                [updates, none, ids, none],
                [((7, 8), F32), *scratch],
                ascending=ascending,
                **flags,
            )
            sums.block_until_ready()
        self.assert_same(sums, oracle.embedding_gradient(updates, ids, 7))

    @parameterized.product(dtype=[BF16, F16], width=[13, 9001])
    def test_gradient_narrower_than_f32_logits(self, dtype, width):
        logits, labels, ones = self.normal((3, width)), self.integers(3, width - 2), np.ones(3, F32)
        operands = logits, labels, ones[:0], np.int32([width - 2]), 5 * ones, ones, -ones, ones
        (gradient,) = call(
            "jaxlp_cross_entropy_gradient", operands, [(logits.shape, dtype)], **RELEASED_OPTIONS
        )
        exact = np.exp(oracle.f64(logits) - 5)
        exact[np.arange(3), labels], exact[:, -2:] = -1, 0
        self.assert_close(gradient, exact, dtype=dtype)


if __name__ == "__main__":
    absltest.main()
