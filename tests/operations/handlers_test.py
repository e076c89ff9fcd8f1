"""The custom calls by themselves: whatever they are given, they answer or return an error."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._check.generating import first_tally
from jaxlp._core import backends
from tests import oracle, support, table_oracle
from tests.support import BF16, F16, F32

SHARINGS = ("apart", "same", "before", "after")  # See cc/emulator/placement.h.
RELEASED_OPTIONS = {
    "num_classes": np.int64(0),
    "scale": F32.type(1),
    "softcap": F32.type(0),
    "smoothing": False,
}


def model(table, ids):
    """Its derivatives call the kernels of the lookups and the losses."""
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
    wide = jnp.tile(table, (2, 1))
    loss += jaxlp.linear_cross_entropy(
        hidden, wide, ids[:, 0], gradient_samples=8, key=jax.random.key(0)
    )
    return linear.sum() + loss


def bags(table, ids):
    """On a CPU, an export of this makes other calls than `model` does."""
    return [jaxlp.embedding_bag(table, ids, mode=mode) for mode in ("sum", "max")]


def hessian_product(logits, labels):
    step = jax.value_and_grad(lambda x: jaxlp.cross_entropy(x, labels))
    return step(logits), jax.jvp(step, (logits,), (logits,))


def student_gradients(logits):
    early = [jax.grad(loss)(logits, logits) for loss in (jaxlp.cross_entropy, jaxlp.divergence)]
    return early, jax.grad(lambda t: jaxlp.divergence(logits, logits, temperature=t))(1.0)


def table_step(table, ids):
    tables = jaxlp.TableSet({"t": table.shape}, optimizer=jaxlp.optim.adam(1))
    state = tables.from_arrays({"t": table})
    batch = {"t": jaxlp.Bags(ids, np.zeros((6, 4), np.int32), ids)}
    gradients = {"t": np.ones((6, 3, 8), F32)}
    stepped = tables.update(state, batch, gradients, jax.random.key(0))
    return stepped, tables.gradient_norm(batch, gradients)


def generating(table, ids):
    masked = jaxlp.Logits(table[:6], table, allowed=~ids[:, :1] | 2**9, excluded=ids)
    drawn = jaxlp.sample(jax.random.key(0), masked, temperature=2.0, top_k=5, top_p=0.9, min_p=0.01)
    return drawn, first_tally(table)


def top_in_tiles(table):
    """Only a CPU has a kernel to merge them. With XLA's products, fewer logits are one tile."""
    return jaxlp.top_k(jaxlp.Logits(table, jnp.tile(table, (150_000, 1))), 1)


def every_kernel(table, ids):
    tangents = jax.jvp(lambda t: model(t, ids), (table,), (table,))
    second = hessian_product(table[:6], ids[:, 0]), student_gradients(jnp.tile(table, 3))
    without_derivatives = table_step(table, ids), generating(table, ids)
    return jax.grad(model)(table, ids), tangents, second, without_derivatives


def call(target, operands, results, aliases=None, **attributes):
    types = [jax.ShapeDtypeStruct(*result) for result in results]
    return jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(*operands, **attributes)


@functools.cache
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

    table, ids = np.ones((11, 8), BF16), np.zeros((6, 2), np.int32)
    with absltest.mock.patch.object(jax.ffi, "ffi_call", record):
        jax.export.export(jax.jit(bags), disabled_checks=jaxlp.export_checks())(table, ids)
        jax.jit(top_in_tiles).lower(table)
        jax.jit(lambda table: every_kernel(table, ids)).lower(table)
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

    def test_dropped_alias_gives_the_same_result_and_leaves_the_operand(self):
        calls = {kernel: found for kernel, found in recorded_calls().items() if found[2]}
        self.assertContainsSubset({"jaxlp_add_rows", "jaxlp_step_rows"}, calls)
        for kernel, (operands, results, aliases, attributes) in calls.items():
            values = [self.rng.integers(1, 6, shape).astype(dtype) for shape, dtype in operands]
            arrays = [jnp.array(x) for x in values]
            with_alias = call(kernel, values, results, aliases, **attributes)
            without = call(kernel, arrays, results, None, **attributes)
            for operand, result in aliases.items():
                self.assert_same(without[result], with_alias[result])
                self.assert_same(arrays[operand], values[operand])

    def test_overlap_that_a_kernel_cannot_take_is_an_error(self):
        if support.ON_EMULATOR:
            self.addCleanup(backends.cpu.vary_placement)
            backends.cpu.fix_placement(sharing="same")
        operands, options = [self.normal((4, 8)), self.integers(4, 4)], {"padding_id": np.int64(-1)}
        with self.assertRaisesRegex(Exception, "'out' must not overlap 'table'"):
            (rows,) = call(
                "jaxlp_gather", operands, [((4, 8), F32)], {0: 0}, linear=True, **options
            )
            rows.block_until_ready()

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


class PlacementTest(support.TestCase):
    """Programs whose buffers XLA's GPU compiler misaligns, parts from an alias or overlaps."""

    def placed(self, function, *arguments, buffers=(None, 0)):
        """The results. The emulator has them for each sharing, with each buffer misaligned."""
        run = jax.jit(function)
        if not support.ON_EMULATOR:
            return [run(*arguments)]
        self.addCleanup(backends.cpu.vary_placement)
        found = []
        for misaligned, sharing in itertools.product(buffers, SHARINGS):
            backends.cpu.fix_placement(misaligned, sharing)
            found.append(jax.block_until_ready(run(*arguments)))
        return found

    @support.with_dtypes()
    def test_loss_of_later_rows(self, dtype):
        logits, labels = self.normal((129, 141), dtype), self.integers(128, 141)
        exact = oracle.CrossEntropy(logits[1:], labels)
        tangent = self.uphill(exact.gradient(), dtype)

        def derivatives(logits):
            loss = functools.partial(jaxlp.cross_entropy, labels=labels)
            return *jax.value_and_grad(loss)(logits[1:]), jax.jvp(loss, [logits[1:]], [tangent])[1]

        for loss, gradient, slope in self.placed(derivatives, logits):
            self.assert_close(loss, exact.loss)
            self.assert_close(gradient, exact.gradient(), dtype=dtype)
            self.assert_close(slope, np.vdot(exact.gradient(), oracle.f64(tangent)))

    def test_log_probs_of_the_last_tokens(self):
        logits, ids = self.normal((1, 133, 141), BF16), self.integers((1, 128, 1), 141)
        for found in self.placed(lambda x: jaxlp.log_probs(x[:, -128:], ids), logits):
            self.assert_close(found.values, oracle.LogProbs(logits[:, -128:], ids).values)

    def test_lookup_in_later_rows(self):
        table, ids = self.normal((33, 100), BF16), self.integers(9, 32)
        for rows in self.placed(lambda t: jaxlp.embedding(t[1:], ids), table):
            self.assert_same(rows, table[1:][ids])

    def test_add_rows_to_tables_of_a_stack(self):
        stack, updates = self.normal((3, 16, 8)), self.normal((5, 8))
        ids = self.integers(5, 16)
        add = functools.partial(jaxlp.add_rows, rows=ids, updates=updates)
        exact = stack + oracle.embedding_gradient(updates, ids, 16)
        on_device = jnp.array(stack)
        for one, each in self.placed(lambda s: (add(s[1]), jax.lax.map(add, s)), on_device):
            self.assert_close(one, exact[1])
            self.assert_close(each, exact)
            self.assert_same(on_device, stack)

    def test_update_of_each_table_set(self):
        arrays, ids = self.normal((2, 16, 8)), self.integers((4, 3), 16)
        gradients = {"t": self.normal((4, 8))}
        tables = jaxlp.TableSet({"t": (16, 8)}, optimizer=jaxlp.optim.adam(0.5), dtype=F32)

        def stepped(array):
            state = tables.update(tables.from_arrays({"t": array}), {"t": ids}, gradients)
            return tables.to_arrays(state)["t"]

        exact = [table_oracle.Tables({"t": x}, {"t": ("t", "sum")}, "adam", 0.5) for x in arrays]
        exact = [each.update({"t": ids}, gradients)["t"] for each in exact]
        for found in self.placed(jax.vmap(stepped), arrays):
            self.assert_close(found, exact)

    @parameterized.product(dtype=[BF16, F32], picks=[1, 40])
    def test_loop_that_overwrites_logits_with_their_gradient(self, dtype, picks):
        logits, ids = self.normal((2, 4, 544), dtype), self.integers((4, picks), 544)
        ids[0, 0], ids[1, -1] = np.argmax(logits[0, 0]), ids[1, 0]  # The pivot, and a repeat.
        gradient = jax.grad(lambda x: jaxlp.log_probs(x, ids).values.sum())

        def overwrite(logits):
            return jax.lax.fori_loop(0, 2, lambda i, x: x.at[i].set(gradient(x[i])), logits)

        exact = oracle.LogProbs(logits, np.stack([ids, ids]))
        exact = exact.of_z(np.ones((2, *ids.shape)), np.zeros((2, 4)), np.zeros((2, 4)))
        for found in self.placed(overwrite, logits):
            self.assert_close(found, exact, dtype=dtype)

    @parameterized.product(dtype=[BF16, F16], width=[13, 9001])
    def test_gradient_narrower_than_f32_logits(self, dtype, width):
        logits, labels, ones = self.normal((3, width)), self.integers(3, width - 2), np.ones(3, F32)
        operands = logits, labels, ones[:0], np.int32([width - 2]), 5 * ones, ones, -ones, ones

        def narrow(*operands):
            results = [(logits.shape, dtype)]
            return call("jaxlp_cross_entropy_gradient", operands, results, **RELEASED_OPTIONS)[0]

        exact = np.exp(oracle.f64(logits) - 5)
        exact[np.arange(3), labels], exact[:, -2:] = -1, 0
        # Buffer 7 is the gradient.
        for gradient in self.placed(narrow, *operands, buffers=(None, 0, 7)):
            self.assert_close(gradient, exact, dtype=dtype)

    @absltest.skipUnless(support.ON_EMULATOR, "only the emulator can misalign any buffer")
    def test_each_buffer_of_each_kernel_misaligned_by_itself(self):
        most = max(
            len(operands) + len(results) for operands, results, *_ in recorded_calls().values()
        )
        self.addCleanup(backends.cpu.vary_placement)
        run = jax.jit(every_kernel)
        table, ids = self.normal((11, 8)), self.integers((6, 2), 8)
        backends.cpu.fix_placement()
        aligned = jax.tree.leaves(jax.block_until_ready(run(table, ids)))
        for buffer, sharing in zip(range(most), itertools.cycle(SHARINGS), strict=False):
            backends.cpu.fix_placement(buffer, sharing)
            for found, expected in zip(jax.tree.leaves(run(table, ids)), aligned, strict=True):
                check = self.assert_close if found.dtype != np.int32 else self.assert_same
                check(found, expected)


if __name__ == "__main__":
    absltest.main()
