"""Divergences against float64, from arrays and from heads."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.allowances import changes_sign
from tests.support import APIS, BF16, DTYPES, F16, F32

INF, NAN = np.inf, np.nan
KERNELS = ("divergence_with_softmax", "divergence_tangent", "divergence_gradient")


class DivergenceTest(support.TestCase):
    def check(
        self, sides, beta, api=jaxlp, shapings=({}, {}), temperature=1.0, mask=True, **options
    ):
        softmaxes = [
            oracle.Softmax(x, mask, temperature=temperature, **shaping)
            for x, shaping in zip(sides, shapings, strict=True)
        ]
        exact = oracle.Divergence(*softmaxes, beta, **options)
        gradients = list(map(oracle.Softmax.of_logits, softmaxes, exact.of_z))
        tangents = [self.uphill(g, x.dtype) for g, x in zip(gradients, sides, strict=True)]

        def run(sides, tangents):
            def total(*sides):
                logits = (jaxlp.Logits(x, **s) for x, s in zip(sides, shapings, strict=True))
                loss = api.divergence(
                    *logits, beta=beta, temperature=temperature, mask=mask, **options
                )
                return loss.sum(), loss

            _, slope, loss = jax.jvp(total, sides, tangents, has_aux=True)
            return loss, slope, jax.grad(total, (0, 1), has_aux=True)(*sides)[0]

        loss, slope, found = self.run_kernels(
            KERNELS if api is jaxlp else (), run, list(sides), tangents
        )
        self.assert_close(loss, exact.loss, dtype=F32)
        self.assert_close(slope, sum(map(np.vdot, gradients, map(oracle.f64, tangents))))
        for side, actual, expected in zip(sides, found, gradients, strict=True):
            self.assert_close(actual, expected, dtype=side.dtype, allowance=changes_sign(side))

    @support.with_seeds(on_kernels=6, on_reference=3)
    def test_random_options(self, seed, api):
        rng = self.rng
        classes = int(np.exp(rng.uniform(1, 10.5)))
        mask = rng.permutation([False, True, True])
        sides, shapings = [], []
        for dtype in rng.choice(DTYPES, 2):
            side = self.normal((2, 3, classes + int(rng.integers(3))), dtype, scale=2)
            side[..., classes:] = side[:, ~mask] = NAN
            choices = {"softcap": 5.0, "logit_scale": 0.7}
            sides.append(side)
            shapings.append({n: x for n, x in choices.items() if rng.random() < 0.5})
            shapings[-1]["num_classes"] = classes
        self.check(
            sides,
            beta=[0.0, 1.0, 0.5, 0.01, 0.9][seed % 5],
            api=api,
            shapings=shapings,
            temperature=0.5 + rng.random(3, F32),
            mask=mask,
            weights=1 + rng.random((2, 1), F32),
            reduction=str(rng.choice(["none", "sum", "mean"])),
        )

    @parameterized.parameters(0.0, 0.5, 1.0)
    def test_student_almost_equal_to_its_teacher(self, beta):
        teacher = self.normal((3, 9000), scale=2)
        student = teacher + self.normal(teacher.shape) * np.array([[1e-2], [1e-3], [1e-4]], F32)
        self.check((student, teacher), beta, reduction="none")

    @parameterized.parameters(0.0, 0.5)
    def test_confident_rows(self, beta):
        sides = self.normal((2, 2, 40))
        sides[..., 7] = 15
        self.check(sides, beta, reduction="none")

    @parameterized.parameters((jaxlp, 0.0), (jaxlp, 0.3), (jaxlp, 1.0), (jaxlp.reference, 0.3))
    def test_masks_that_leave_it_finite(self, api, beta):
        sides = self.normal((2, 3, 300), BF16)
        sides[..., :100] = -INF
        if beta < 1:
            sides[1, :, 100:150] = -INF
        if beta > 0:
            sides[0, :, 150:200] = -INF
        self.check(sides, beta, api)

    @parameterized.product(api=APIS, beta=[0.0, 0.5, 1.0])
    def test_equal_logits_give_exactly_zero(self, api, beta):
        student = self.normal((5, 3001), BF16, scale=3)
        student[:, 5] = -INF
        teacher = np.pad(student.astype(F32), ((0, 0), (0, 3)))

        def divergence(student, teacher):
            teacher = jaxlp.Logits(teacher, num_classes=3001)
            return api.divergence(student, teacher, beta=beta, temperature=0.7)

        for found in jax.tree.leaves(
            jax.jit(jax.value_and_grad(divergence, (0, 1)))(student, teacher)
        ):
            self.assert_same(found, np.zeros(found.shape))

    @parameterized.parameters(*APIS)
    def test_bad_values(self, api):
        good, masked = [0, 0], [0, -INF]
        bad = [[NAN, 0], [0, INF], [-INF, -INF]]
        student, teacher = [*bad, good, good, good, masked], [good, good, good, *bad, good]
        for beta, last in ((0, INF), (1, np.log(2))):
            found = api.divergence(student, teacher, beta=beta, reduction="none")
            self.assert_close(found, [*6 * [NAN], last])

    @parameterized.parameters(
        (BF16, 40, "head", "head"),
        (F16, 40, "head", "array"),
        (BF16, 3, "head", "head"),  # It keeps the logits' gradient.
        (F32, 12, "array", "head"),
    )
    def test_from_heads_of_other_depths_and_widths(self, dtype, tokens, *kinds):
        mask = np.arange(tokens) % 4 != 1
        sides, softmaxes = [], []
        for kind, depth, width, softcap in zip(
            kinds, (16, 24), (203, 208), (None, 5.0), strict=True
        ):
            hidden = self.normal((tokens, depth), dtype)
            head = self.normal((width, depth), dtype, scale=0.3)
            logits = oracle.f64(hidden) @ oracle.f64(head).T
            arrays = (logits.astype(F32),) if kind == "array" else (hidden, head)
            options = {"num_classes": 200, "softcap": softcap}
            softmaxes.append(
                oracle.Softmax(arrays[0] if kind == "array" else logits, mask, **options)
            )
            sides.append(jaxlp.Logits(*arrays, chunk_size=8, **options))
        exact = oracle.Divergence(*softmaxes, beta=0.25)
        expected = softmaxes[0].of_logits(exact.of_z[0])
        expected = expected @ oracle.f64(sides[0].head) if kinds[0] == "head" else expected
        for side in sides:
            side.x[~mask] = NAN
            if side.head is not None:
                side.head[200:] = NAN

        step = jax.value_and_grad(lambda *sides: jaxlp.divergence(*sides, beta=0.25, mask=mask))
        loss, gradient = jax.jit(step)(*sides)
        self.assert_close(loss, exact.loss)
        self.assert_product(gradient.x.ravel(), expected.ravel(), dtype)

    def test_f64_teacher_beside_an_ignored_token_that_holds_nan(self):
        hidden, head, teacher = self.normal((2, 3)), self.normal((5, 3)), self.normal((2, 5), float)
        student = oracle.Softmax(oracle.f64(hidden) @ oracle.f64(head).T, [True, False])
        exact = oracle.Divergence(student, oracle.Softmax(teacher, [True, False]))
        expected = student.of_logits(exact.of_z[0]).T @ hidden
        hidden[1] = NAN
        with jax.enable_x64():
            step = jax.grad(lambda x: jaxlp.divergence(x, teacher, mask=[1, 0]))
            self.assert_close(jax.jit(step)(jaxlp.Logits(hidden, head)).head, expected, dtype=F32)


if __name__ == "__main__":
    absltest.main()
