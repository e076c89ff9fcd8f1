"""JAX's facilities for debugging, checking, caching and saving leave every result as it is."""

import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.experimental import checkify, serialize_executable
from jax.sharding import AxisType

import jaxlp
from tests import oracle, support
from tests.operations import meshes
from tests.operations.catalog import for_each_operation
from tests.operations.transformations_test import Problem, objective
from tests.support import F32, configured


def under(**settings):
    def run(function, arguments):
        with configured(**settings):
            return function(arguments)

    return run


def checkified(function, arguments):
    error, results = jax.jit(checkify.checkify(function, checkify.all_checks))(arguments)
    error.throw()
    return results


def exported(function, arguments):
    export = jax.export.export(jax.jit(function), disabled_checks=jaxlp.export_checks())
    return jax.export.deserialize(export(arguments).serialize()).call(arguments)


def pickled_executable(function, arguments):
    with support.compilation_cache_in(None):  # XLA cannot save again what it has loaded.
        compiled = jax.jit(function).lower(arguments).compile()
    saved = pickle.dumps(serialize_executable.serialize(compiled))
    load = serialize_executable.deserialize_and_load
    return load(*pickle.loads(saved), execution_devices=jax.devices()[:1])(arguments)


def at_compile_time(function, arguments):
    def run():
        with jax.ensure_compile_time_eval():
            return function(arguments)

    return jax.jit(run)()


TOOLS = {
    "debugging": under(debug_nans=True, debug_infs=True, disable_jit=True),
    "checking": under(
        enable_checks=True,
        check_tracer_leaks=True,
        debug_key_reuse=True,
        numpy_dtype_promotion="strict",
        enable_x64=True,
    ),
    "checkify": checkified,
    "export": exported,
    "pickled_executable": pickled_executable,
    "compile_time_eval": at_compile_time,
}


class ToolsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.freeze_garbage()

    def check(self, operation, api, tool):
        problem = Problem(operation, operation.draw(self))

        def value_and_gradients(arguments):
            moving = {name: arguments[name] for name in operation.moving}
            step = jax.value_and_grad(lambda x: objective(operation.function(api, **arguments | x)))
            return step(moving)

        value, gradients = tool(value_and_gradients, jax.device_put(problem.arguments))
        self.assert_close(value, problem.exact(problem.point))
        flat = np.concatenate([np.ravel(gradients[name]) for name in operation.moving])
        self.assert_close(flat, problem.gradient(), allowance=operation.allowance)

    @for_each_operation(*TOOLS)
    def test_tool(self, operation, name):
        self.check(operation, jaxlp, TOOLS[name])

    @for_each_operation("debugging", "checkify")
    def test_reference(self, operation, name):
        self.check(operation, jaxlp.reference, TOOLS[name])

    @for_each_operation()
    def test_transfer_guard(self, operation):
        arguments = operation.draw(self)
        on_device = jax.device_put(arguments)
        with jax.transfer_guard("disallow"):
            found = operation.function(jaxlp, **on_device)
        self.assert_close(np.ravel(found), np.ravel(operation.exact(**arguments)))

    def test_transfer_guard_with_wide_ids(self):
        table, ids = jax.device_put((np.eye(2, dtype=F32), np.array([1, 2**32 - 1], np.uint32)))
        with jax.transfer_guard("disallow"):
            rows = jaxlp.embedding(table, ids, padding_idx=2**32 - 1)
        self.assert_same(rows, [[0, 1], [0, 0]])

    @for_each_operation()
    def test_strict_promotion_of_a_bf16_hessian_product(self, operation):
        problem = Problem(operation, operation.draw(self))
        x = {
            n: a.astype(support.BF16) if a.dtype == F32 else a for n, a in problem.arguments.items()
        }
        moving = {name: x[name] for name in operation.moving}
        gradient = jax.grad(lambda y: objective(operation.function(jaxlp, **x | y)))
        with jax.numpy_dtype_promotion("strict"):
            lowered = jax.jit(lambda y: jax.jvp(gradient, (y,), (y,))).lower(moving)
        self.assertEqual({t.dtype for t in jax.tree.leaves(lowered.out_info)}, {support.BF16})

    @parameterized.parameters("auto", "explicit")
    def test_executable_on_a_mesh_can_be_pickled(self, kind):
        hidden, head, labels = self.normal((6, 3)), self.normal((8, 3)), self.integers(6, 8)
        mesh = meshes.make_mesh(kind)
        with jax.set_mesh(mesh), support.compilation_cache_in(None):
            arrays = jax.device_put((hidden, head, labels), (P("x"), P("y"), P("x")))
            compiled = jax.jit(jax.grad(jaxlp.linear_cross_entropy)).lower(*arrays).compile()
        self.assertIn("softmax", support.kernel_jobs(compiled.as_text()))
        saved = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
        loaded = serialize_executable.deserialize_and_load(*saved, backend="cpu")
        exact, *_ = oracle.LinearCrossEntropy(hidden, head, 0, labels).gradients()
        self.assert_close(loaded(*arrays).ravel(), exact.ravel())

    @parameterized.product(api=support.APIS, from_head=[False, True])
    def test_top_k_exports_with_a_symbolic_k(self, api, from_head):
        hidden, head = self.normal((2, 3)), self.normal((9, 3))

        def best(hidden, like):
            logits = jaxlp.Logits(hidden, head) if from_head else hidden @ head.T
            return api.top_k(logits, like.shape[0])

        def with_gradient(hidden, like):
            return *best(hidden, like), jax.grad(lambda x: best(x, like)[0].sum())(hidden)

        export = jax.export.export(jax.jit(with_gradient), disabled_checks=jaxlp.export_checks())
        (k,) = jax.export.symbolic_shape("k", constraints=["k <= 9"])
        exported = export(hidden, jax.ShapeDtypeStruct((k,), F32))
        logits = oracle.f64(hidden) @ head.T
        for count in (1, 4):
            values, ids, gradient = exported.call(hidden, np.zeros(count, F32))
            exact_values, exact_ids = oracle.top_k(logits, count)
            self.assert_close(values, exact_values)
            self.assert_same(ids, exact_ids)
            d_logits = oracle.LogProbs(logits, exact_ids).of_z(np.ones((2, count)), 0, 0)
            self.assert_close(gradient.ravel(), (d_logits @ head).ravel())
        with self.assertRaisesRegex(ValueError, "^k must be in"):
            export(hidden, jax.ShapeDtypeStruct(jax.export.symbolic_shape("k"), F32))

    @parameterized.parameters(float, F32.type, jnp.float32)
    def test_new_value_of_an_option_compiles_nothing(self, number):
        logits, labels = jax.device_put((self.normal((2, 3)), np.array([0, 2])))

        def run(value):
            options = {"temperature": value, "label_smoothing": value, "z_loss": value}
            jaxlp.log_probs(logits, labels, temperature=value)
            jaxlp.divergence(logits, logits, temperature=value)
            jaxlp.top_k(logits, 2, temperature=value)
            return jaxlp.cross_entropy(logits, labels, **options)

        first, *later = map(number, (0.25, 0.5, 0.75))
        jax.clear_caches()
        with support.compilations() as compiled:
            run(first)
        self.assertNotEmpty(compiled)
        with support.compilations() as compiled, jax.transfer_guard("disallow"):
            losses = [run(value) for value in later]
        self.assertEmpty(compiled)
        options = dict.fromkeys(("temperature", "label_smoothing", "z_loss"), 0.75)
        self.assert_close(losses[-1], oracle.CrossEntropy(logits, labels, **options).loss)

    @parameterized.parameters("auto", "explicit")
    def test_transfer_guard_with_an_option_on_a_mesh(self, kind):
        arrays = self.normal((4, 6)), self.integers(4, 6)
        sharded = jax.device_put(arrays, jax.NamedSharding(meshes.make_mesh(kind), P("x")))
        with jax.transfer_guard("disallow"):
            loss = jaxlp.cross_entropy(*sharded, temperature=0.5)
        self.assert_close(loss, oracle.CrossEntropy(*arrays, temperature=0.5).loss)

    def test_functions_and_aux_can_be_pickled(self):
        for api in (jaxlp, jaxlp.reference):
            _, aux = pickle.loads(pickle.dumps(api.cross_entropy))([0.0, 1], 0, return_aux=True)
            self.assert_same(pickle.loads(pickle.dumps(aux)).argmax, 1)


class PersistentCacheTest(support.TestCase):
    """On Auto mesh axes, what an operation runs is hidden in a Python callback."""

    def setUp(self):
        super().setUp()
        folder = self.enterContext(tempfile.TemporaryDirectory())
        self.enterContext(support.compilation_cache_in(folder))
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        self.enterContext(jax.set_mesh(mesh))

    def run_afresh(self, function, *arrays, **options):
        """Each compilation has to go to the cache on disk, since its function is new."""
        jitted = jax.jit(lambda *arrays: function(*arrays, **options))
        return jitted(*jax.device_put(arrays, P("x")))

    @parameterized.parameters(
        ({"softcap": 2.0},), ({"logit_scale": 0.5},), ({"num_classes": 3},), ({"z_loss": 0.5},)
    )
    def test_changed_option_of_a_loss(self, option):
        logits, labels = np.array(2 * [[8, 0, 1, 7]], F32), np.array([1, 1])
        for options in ({}, option):
            exact = oracle.CrossEntropy(logits, labels, **options).loss
            self.assert_close(
                self.run_afresh(jaxlp.cross_entropy, logits, labels, **options), exact
            )
            arrays = logits, np.eye(4, dtype=F32), labels
            self.assert_close(
                self.run_afresh(jaxlp.linear_cross_entropy, *arrays, **options), exact
            )

    def test_changed_function_of_a_user(self):
        """Not even a derivative rule, or a constant inside a nested program, may go unnoticed."""

        def gradient(logits, slope, constant):
            same = jax.custom_jvp(lambda x: x)
            same.defjvps(lambda tangent, *_: slope * tangent)
            loss = jax.jit(lambda z: (same(z) * np.full(300, constant, F32)).sum())
            return jax.grad(lambda x: jaxlp.map_logits(loss, jaxlp.Logits(x)).sum())(logits)

        for slope, constant in ((1, 1), (2, 1), (2, 3)):
            found = self.run_afresh(
                gradient, np.ones((2, 300), F32), slope=slope, constant=constant
            )
            self.assert_same(found, np.full((2, 300), slope * constant))

    def test_changed_padding(self):
        table, ids = np.array([[1], [2]], F32), np.array([[0, 1], [0, 1]])
        for padding_idx, pooled in ((None, 3), (0, 2), (1, 1)):
            found = self.run_afresh(jaxlp.embedding_bag, table, ids, padding_idx=padding_idx)
            self.assert_same(found, [[pooled], [pooled]])

    def test_same_program_is_found_again(self):
        events = []

        def listener(event, **_):
            events.append(event)

        jax.monitoring.register_event_listener(listener)
        self.addCleanup(jax.monitoring.unregister_event_listener, listener)
        arrays = np.ones((2, 3), F32), np.ones((4, 3), F32), np.zeros(2, int)
        self.run_afresh(jaxlp.linear_cross_entropy, *arrays)
        events.clear()
        self.run_afresh(jaxlp.linear_cross_entropy, *arrays)
        self.assertIn("/jax/compilation_cache/cache_hits", events)


if __name__ == "__main__":
    absltest.main()
