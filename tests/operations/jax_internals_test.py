"""Each use of JAX's internals, so that a release that changes one fails here by name."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.experimental import serialize_executable

import jaxlp
from jaxlp._core.jax_internals import primitives, tracing
from jaxlp._core.jax_internals.program import Program
from jaxlp._core.operation.composite import Composite
from jaxlp._core.operation.modes import TwoModes
from jaxlp._core.records import jvp_of
from tests import support
from tests.operations.meshes import make_mesh
from tests.support import F32

ONES = np.ones(4, F32)


@dataclasses.dataclass(frozen=True, eq=False)
class Square(TwoModes, Composite):
    """Notes the rules that JAX calls, by way of `primitives.define` and `primitives.bind`."""

    seen: list = dataclasses.field(default_factory=list)

    def parts(self, x):
        return x * x

    def lowering(self, target, types):
        self.seen.append(target)
        return self.parts

    def separately(self, x, dx):
        return jvp_of(self.parts, x, dx)

    def forward(self, x, dx):
        self.seen.append("forward")
        return self.separately(x, dx)

    def reverse(self, x, dx):
        self.seen.append("reverse")
        return self.separately(x, dx)


@dataclasses.dataclass(frozen=True)
class Copies(Composite):
    def parts(self, x):
        return x

    def pruned(self, x, y, used):
        kept = [place for place, result in enumerate(used) if result is not None]
        return self, tuple(x[i] for i in kept), tuple(y[i] for i in kept)


def observed(question, wrap):
    """What `question` says of the argument of a function that `wrap` transforms."""
    answers = []

    def function(x):
        answers.append(question(x))
        return (x * x).sum()

    wrap(function)(ONES)
    return answers[0]


def scanned(function):
    return lambda x: jax.lax.map(function, x[None]).sum()


class TypesTest(support.TestCase):
    def test_is_traced(self):
        self.assertTrue(observed(tracing.is_traced, jax.jit))
        self.assertFalse(tracing.is_traced(jnp.ones(2)))

    def test_is_eager(self):
        self.assertTrue(tracing.is_eager())
        for wrap in (jax.jit, jax.grad):
            self.assertFalse(observed(lambda _: tracing.is_eager(), wrap))

    def test_types_on_a_mesh(self):
        with jax.set_mesh(make_mesh("explicit")):
            type_ = jax.typeof(jax.device_put(ONES, P("x", reduced={"y"})))
            self.assertEqual(tracing.gradient_spec(type_), P("x", unreduced={"y"}))
            self.assertEqual(jax.typeof(tracing.zeros_of(type_)), type_)
            self.assertEqual(tracing.output_types(lambda x: {"y": x}, type_), {"y": type_})

    def test_zero_tangent(self):
        rounded = jax.custom_jvp(lambda x: (x, jnp.int32(x)))

        def rule(primals, tangents):
            x, whole = rounded(*primals)
            return (x, whole), (2 * tangents[0], tracing.zero_tangent(whole))

        rounded.defjvp(rule, symbolic_zeros=True)
        self.assert_same(jax.grad(lambda x: rounded(x)[0])(1.5), 2)

    def test_settings(self):
        with jax.default_matmul_precision("bfloat16"):
            self.assertEqual(tracing.setting("jax_default_matmul_precision"), "bfloat16")
        self.assertIsNone(tracing.setting("no_such_flag"))

    def test_lowered_text_has_the_constants(self):
        def text(value):
            nested = jax.jit(lambda x: x * np.linspace(0, value, 4000, dtype=F32))
            return tracing.lowered_text(nested, jax.ShapeDtypeStruct((4000,), F32), "cpu")

        self.assertEqual(text(1), text(1))
        self.assertNotEqual(text(1), text(2))

    def test_mapped_first(self):
        self.assertEqual(tracing.mapped_first(jnp.ones((2, 3)), 1, 3, None).shape, (3, 2))
        self.assertEqual(tracing.mapped_first(jnp.ones(2), None, 5, None).shape, (5, 2))

    def test_unchecked(self):
        def varying(x):
            with tracing.unchecked():
                self.assertEmpty(jax.typeof(x + 1).manual_axis_type.varying)
            self.assertNotEmpty(jax.typeof(x + 1).manual_axis_type.varying)
            return x

        run = jax.shard_map(varying, mesh=make_mesh("auto"), in_specs=P("x"), out_specs=P("x"))
        jax.jit(run).trace(ONES)


class TracesTest(support.TestCase):
    @parameterized.parameters(
        (lambda f: jax.jit(jax.grad(f)), True),
        (lambda f: scanned(lambda x: jax.grad(f)(x).sum()), True),
        (jax.grad, False),
        (jax.vmap, False),
        (lambda f: jax.jit(jax.grad(jax.jit(f))), False),
    )
    def test_may_get_a_known_cotangent(self, wrap, expected):
        self.assertEqual(observed(tracing.may_get_a_known_cotangent, wrap), expected)

    @parameterized.parameters(
        (scanned, True),
        (lambda f: jax.grad(scanned(jax.jit(f))), True),
        (lambda f: lambda x: jax.lax.fori_loop(0, 2, lambda _, s: s + f(x), 0.0), True),
        (lambda f: scanned(lambda x: jax.grad(jax.jit(f))(x).sum()), False),
        (lambda f: scanned(lambda x: jax.jvp(f, (x,), (x,))[1]), False),
        (jax.jit, False),
    )
    def test_is_in_a_loop(self, wrap, expected):
        self.assertEqual(observed(lambda _: tracing.is_in_a_loop(), wrap), expected)

    @parameterized.product(factor=[None, 2.0], on_a_mesh=[False, True])
    def test_is_one(self, factor, on_a_mesh):
        answers = []
        noted = jax.custom_vjp(lambda x: x)
        noted.defvjp(lambda x: (x, None), lambda _, c: (answers.append(tracing.is_one(c)) or c,))
        step = jax.jit(jax.grad(lambda x: factor * noted(x.sum()) if factor else noted(x.sum())))
        if on_a_mesh:
            self.enterContext(jax.set_mesh(make_mesh("explicit")))
        step.trace(jax.device_put(ONES, P("x")) if on_a_mesh else ONES)
        self.assertEqual(answers, [factor is None])


class PrimitivesTest(support.TestCase):
    @parameterized.parameters(lambda f: f, jax.checkpoint, scanned)
    def test_each_mode_reaches_its_rule(self, wrap):
        square = Square()
        loss = wrap(lambda x: square(x).sum())
        self.assert_same(jax.jit(jax.grad(loss))(ONES), 2 * ONES)
        self.assertEqual([rule for rule in square.seen if isinstance(rule, str)], ["reverse"])
        square.seen.clear()
        self.assert_same(jax.jit(lambda x: jax.jvp(loss, (x,), (x,)))(ONES), (4, 8))
        self.assertEqual([rule for rule in square.seen if isinstance(rule, str)], ["forward"])

    def test_vmap_and_transpose(self):
        self.assert_same(jax.vmap(Square())(3 * ONES), 9 * ONES)
        self.assert_same(jax.linear_transpose(Copies(), (ONES,))((2 * ONES,)), [[2 * ONES]])

    def test_unused_result_is_pruned(self):
        text = jax.jit(lambda x: Copies()((x, jnp.sin(x), x))[2]).lower(ONES).as_text()
        self.assertNotIn("sine", text)

    def test_target(self):
        square, mesh = Square(), make_mesh("auto")
        jax.jit(square).lower(ONES)
        jax.export.export(jax.jit(square), platforms=["tpu"])(ONES)
        jax.jit(square).lower(jax.device_put(ONES, jax.NamedSharding(mesh, P("x"))))
        jax.jit(jax.shard_map(square, mesh=mesh, in_specs=P("x"), out_specs=P("x"))).lower(ONES)
        alone, exported, split, manual = square.seen
        self.assertEqual(exported, primitives.Target(None, True, [], None, False))
        self.assertEqual((alone.exported, alone.is_partitioned), (False, False))
        self.assertEqual((split.platform, split.is_partitioned), ("cpu", True))
        self.assertEqual(manual.manual_axes, {"x", "y"})

    def test_on_cuda_only(self):
        apply = primitives.on_cuda_only("negated", lambda *arrays: [-x for x in arrays])
        for platform in ("cpu", "cuda"):
            exported = jax.export.export(jax.jit(lambda x: apply(x)), platforms=[platform])(ONES)
            self.assertEqual("stablehlo.negate" in exported.mlir_module(), platform == "cuda")

    def test_callback_gets_its_devices_and_is_not_pickled(self):
        logits = jax.device_put(np.zeros((4, 2), F32), jax.NamedSharding(make_mesh("auto"), P("x")))
        with support.compilation_cache_in(None):
            compiled = jax.jit(lambda x: jaxlp.log_probs(x).lse).lower(logits).compile()
        self.assertNotEmpty(pickle.dumps(serialize_executable.serialize(compiled)))
        self.assert_close(compiled(logits), np.full(4, np.log(2)))

    def test_unreduced_result(self):
        with jax.set_mesh(make_mesh("explicit")):
            table, ids = jax.device_put(
                (np.ones((2, 1), F32), np.zeros(4, int)), (P(reduced={"x"}), P("x"))
            )
            gradient = jax.jit(jax.grad(lambda t: jaxlp.embedding(t, ids).sum()))(table)
            self.assertEqual(jax.typeof(gradient).sharding.spec.unreduced, {"x"})
            self.assert_same(jax.sharding.reshard(gradient, P()), [[4], [0]])


class ProgramTest(support.TestCase):
    ROW = jax.ShapeDtypeStruct((4,), F32)

    def test_equal_only_if_they_do_the_same(self):
        def program(function):
            return Program.of(function, self.ROW)[0]

        def with_slope(slope):
            same = jax.custom_jvp(lambda x: x)
            same.defjvps(lambda tangent, *_: slope * tangent)
            return same

        self.assertEqual(*(hash(program(lambda z: jnp.exp(2 * z).sum())) for _ in range(2)))
        self.assertEqual(*(program(lambda z: jnp.exp(2 * z).sum()) for _ in range(2)))
        self.assertNotEqual(program(lambda z: 0.0 * z), program(lambda z: -0.0 * z))
        self.assertNotEqual(program(lambda z: z[0]), program(lambda z: z[1]))
        # Derivative rules count wherever they could be used.
        programs = []
        jax.jit(lambda: programs.extend(map(program, map(with_slope, (1, 2))))).trace()
        self.assertNotEqual(*programs)
        self.assertNotIn(program(with_slope(1)), programs)

    def test_closure_is_seen_without_its_mesh(self):
        def run(prior):
            before = jax.typeof(prior)
            program, closed_over, _ = Program.of(lambda z: z + prior, self.ROW)
            self.assertTrue(
                all(t.sharding.mesh.empty for _, types in program.steps() for t in types)
            )
            self.assertEqual([jax.typeof(x) for x in closed_over], [before])
            return prior

        with jax.set_mesh(make_mesh("explicit")):
            jax.jit(jax.vjp, static_argnums=0).trace(run, jax.device_put(ONES, P("x")))

    def test_steps_include_nested_ones(self):
        outer = jax.jit(lambda z: jnp.outer(z, z).sum())
        program, *_ = Program.of(outer, self.ROW)
        self.assertIn((4, 4), [t.shape for _, types in program.steps() for t in types])


if __name__ == "__main__":
    absltest.main()
