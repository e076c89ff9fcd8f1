"""The loss, its tangent and its gradient against float64, over shapes, dtypes and options."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core import backends
from tests import oracle, support
from tests.loss.softmax_calls import SOFTMAX_KERNELS
from tests.support import BF16, DTYPES, F32


class CrossEntropyTest(support.TestCase):
    def check(self, logits, labels, api=jaxlp, **options):
        exact = oracle.CrossEntropy(logits, labels, **options)
        tangent = self.uphill(exact.gradient(), logits.dtype)
        cotangent = self.normal(np.shape(exact.loss), mean=2)

        def derivatives(logits, labels, tangent, cotangent):
            loss = functools.partial(api.cross_entropy, labels=labels, **options)
            value, d_value = jax.jvp(loss, (logits,), (tangent,))
            (gradient,) = jax.vjp(loss, logits)[1](cotangent)
            return value, d_value, gradient, *loss(logits, return_aux=True)

        value, d_value, gradient, value_beside_aux, aux = self.run_kernels(
            SOFTMAX_KERNELS if api is jaxlp else (), derivatives, logits, labels, tangent, cotangent
        )
        self.assert_close(value_beside_aux, exact.loss, dtype=F32)
        self.assert_close(aux.entropy, exact.entropy, dtype=F32)
        self.assert_close(value, exact.loss, dtype=F32)
        self.assert_close(aux.nll, exact.nll, dtype=F32)
        self.assert_close(aux.lse, exact.lse, dtype=F32)
        self.assert_same(aux.argmax, exact.argmax)
        self.assert_close(gradient, exact.gradient(cotangent), dtype=logits.dtype)
        # Both modes are held to one gradient, so they are transposes of each other.
        along = exact.gradient() * oracle.f64(tangent)
        self.assert_close(d_value, along.sum(-1 if np.ndim(exact.loss) else None), dtype=F32)

    def problem(self, shape, dtype, classes=None):
        logits = self.normal(shape, dtype, scale=2)
        return logits, self.integers(shape[:-1], classes or shape[-1])

    @parameterized.parameters(
        (BF16, 3, 1),
        (BF16, 300, 7),  # Under one pack, and many rows a block.
        (BF16, 300, 10),
        (F32, 70, 16),  # One vector exactly.
        (BF16, 70, 33),  # Two lanes a row, unaligned.
        (BF16, 17, 128),  # The longest row that takes one AVX-512 lane.
        (BF16, 17, 129),
        (BF16, 9, 1024),  # One warp.
        (BF16, 9, 1025),
        (F32, 5, 2047),
        (BF16, 3, 8192),  # The longest row that one CUDA block takes.
        (BF16, 3, 8193),
        (F32, 3, 16384),  # The longest that one CPU task takes.
        (BF16, 3, 16385),
        (BF16, 1, 270_001),  # More splits than a warp has lanes.
        (BF16, 1100, 1031),  # Enough rows to fill a GPU without wide teams.
        (BF16, 9, 256),  # The longest row that takes one AVX2 lane.
        (BF16, 9, 257),
        (BF16, 3, 2049),  # One more than a block of the CPU kernel.
    )
    def test_both_sides_of_each_threshold(self, dtype, rows, width):
        self.check(*self.problem((rows, width), dtype), reduction="none")

    @support.with_dtypes()
    def test_unaligned_vocabulary_with_labels_at_its_edges(self, dtype):
        logits, _ = self.problem((9, 50257), dtype)
        labels = np.array([0, 50256, 1, 50255, 7, 8, 16383, 16384, -100], np.int32)
        self.check(logits, labels, reduction="none")

    def test_more_segments_than_the_scratch_holds(self):
        rows = backends.cpu.row_scratch_bytes // (2 * 48) + 1  # Two partial sums of 48 bytes each.
        kept = np.isin(np.arange(rows), [*range(4), *range(rows - 4, rows)])
        logits, labels = np.zeros((rows, 16385), BF16), np.full(rows, -100, np.int32)
        logits[kept], labels[kept] = self.problem((8, 16385), BF16)
        loss = jaxlp.cross_entropy(logits, labels, reduction="none")
        exact = oracle.CrossEntropy(logits[kept], labels[kept], reduction="none")
        self.assert_close(loss[kept], exact.loss)
        self.assert_same(loss[~kept], np.zeros(rows - 8))

    @parameterized.product(
        api=[jaxlp, jaxlp.reference],
        options=[
            {"reduction": "sum"},
            {"ignore_index": 3},
            {"label_smoothing": 0.1},
            {"label_smoothing": 1.0},
            {"z_loss": 0.01},
            {"softcap": 3.0},
            {"logit_scale": -0.5},
            {"num_classes": 37},
        ],
    )
    def test_each_option(self, api, options):
        self.check(*self.problem((4, 9, 45), F32, classes=37), api=api, **options)

    @support.with_seeds(on_kernels=18, on_reference=6)
    def test_random_options(self, seed, api):
        rng, dtype = self.rng, DTYPES[seed % 3]
        width = int(np.exp(rng.uniform(1, 10)))
        tokens = tuple(map(int, rng.integers(1, 5, rng.integers(0, 4))))
        classes = int(rng.integers(2, width + 1)) if rng.random() < 0.5 else width
        logits, labels = self.problem((*tokens, width), dtype, classes)
        labels = np.where(rng.random(tokens) < 0.2, -100, labels)
        logits[..., classes:] = np.nan
        logits[labels == -100] = np.nan
        choices = {
            "weights": rng.random(tokens[-1:]) < 0.8 if seed % 2 else 1 + rng.random(tokens, F32),
            "class_weights": 0.5 + rng.random(classes, F32),
            "label_smoothing": 0.2,
            "z_loss": 1e-2,
            "softcap": float(rng.choice([2, 30])),
            "logit_scale": 0.7,
        }
        options = {name: value for name, value in choices.items() if rng.random() < 0.5}
        options.update(reduction=str(rng.choice(["none", "sum", "mean"])), num_classes=classes)
        self.check(logits, labels, api=api, **options)

    @parameterized.parameters(5, 9000, 40_000)
    def test_masked_classes(self, width):
        logits, labels = self.problem((4, width), BF16)
        masked = (self.rng.random(logits.shape) < 0.5) | (np.arange(width) < width // 2)
        logits[masked & (np.arange(width) != labels[:, None])] = -np.inf
        logits[:, -2:] = 1
        self.check(logits, labels, softcap=5.0 if width > 5 else None)

    @parameterized.parameters(20, 9000, 40_000)
    def test_argmax_takes_the_first_of_equals(self, width):
        logits = (self.rng.random((6, width)) < 5 / width).astype(BF16)
        _, aux = jaxlp.cross_entropy(logits, np.zeros(6, int), return_aux=True)
        self.assert_same(aux.argmax, logits.argmax(-1))

    @parameterized.parameters("none", "sum", "mean")
    def test_weights_are_differentiable(self, reduction):
        logits, labels = self.problem((3, 4, 11), F32)
        labels[0, 0] = -100
        weights, tangent = self.normal(4, mean=3), self.normal(4, scale=5)
        options = {"reduction": reduction, "class_weights": 0.5 + self.rng.random(11, F32)}
        loss = functools.partial(jaxlp.cross_entropy, logits, labels, **options)
        _, actual = jax.jvp(lambda w: loss(weights=w), (weights,), (tangent,))
        exact = oracle.directional(
            lambda w: oracle.CrossEntropy(logits, labels, weights=w, **options).loss,
            weights,
            tangent,
        )
        self.assert_close(actual, exact)

    @parameterized.parameters("nll", "lse", "entropy")
    def test_aux_is_differentiable(self, field):
        logits, labels = self.problem((5, 11), F32)
        labels[0] = -100

        def total(logits):
            _, aux = jaxlp.cross_entropy(logits, labels, softcap=4.0, return_aux=True)
            return getattr(aux, field).sum()

        def exact(logits):
            return getattr(oracle.CrossEntropy(logits, labels, softcap=4.0), field).sum()

        gradient = oracle.flat_gradient(exact, logits).reshape(logits.shape)
        self.assert_close(jax.grad(total)(logits), gradient)

    @parameterized.parameters(((0, 5),), ((3, 0, 5),))
    def test_no_tokens(self, shape):
        logits, labels = self.problem(shape, BF16)
        step = jax.value_and_grad(lambda x: jaxlp.cross_entropy(x, labels))
        (loss, gradient), (slope, _) = jax.jvp(step, (logits,), (logits,))
        self.assertEqual((loss, slope, gradient.shape, gradient.dtype), (0, 0, shape, BF16))

    @parameterized.parameters(BF16, F32)
    def test_many_labels_for_large_shared_logits(self, dtype):
        """`vmap` loops over these examples, where it would copy small logits."""
        logits, labels = self.normal((16, 9000), dtype), self.integers((40, 16), 9000)
        losses = jax.vmap(jaxlp.cross_entropy, (None, 0))
        exact = [oracle.CrossEntropy(logits, each) for each in labels]
        values, pull = jax.vjp(lambda x: losses(x, labels), logits)
        self.assert_close(values, [each.loss for each in exact])
        gradient = sum(each.gradient() for each in exact)
        self.assert_close(
            *pull(np.ones(40, F32)),
            gradient,
            allowance=None if dtype == F32 else "products of a rounded gradient",
        )

        def push(tangent):
            def slope(labels):
                return jax.jvp(lambda x: jaxlp.cross_entropy(x, labels), (logits,), (tangent,))[1]

            return jax.vmap(slope)(labels[:8])

        if dtype == F32:
            (found,) = jax.linear_transpose(push, logits)(np.ones(8, F32))
            self.assert_close(found, sum(each.gradient() for each in exact[:8]))

    def test_same_bits_every_run(self):
        logits, labels = self.problem((5, 50257), F32)
        step = jax.jit(jax.value_and_grad(jaxlp.cross_entropy))
        first = step(logits, labels)
        for _ in range(3):
            jax.tree.map(self.assert_same, step(logits, labels), first)


if __name__ == "__main__":
    absltest.main()
