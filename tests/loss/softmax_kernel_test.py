"""The custom calls of the softmax by themselves, against float64."""

import numpy as np
from absl.testing import absltest, parameterized

from jaxlp._core import backends
from tests import support
from tests.loss.softmax_calls import NO_CLASS, SKIP, STEP, SUMS, Softmax
from tests.support import BF16, F16, F32

CAP = {"scale": 0.75, "softcap": 6.0}
TOP = {"around_top": True}
SMOOTH = {"smoothing": True}

# Rows, classes, the logits' type and options. Short rows, one block, several blocks, a few long
# rows and many long rows each take a path of their own.
CASES = {
    "short": (21, 10, BF16, {}),
    "short_top": (21, 13, F16, {"picks": 1, **TOP, **CAP}),
    "short_smooth": (21, 7, F32, {"scale": -0.5, **SMOOTH}),
    "short_targets": (9, 5, F32, {"targets": F32, **TOP}),
    "short_weights": (19, 101, BF16, {"weights": True, "targets": BF16, **TOP, **SMOOTH}),
    "one_block": (9, 601, F32, {"narrow": BF16}),
    "one_block_weights": (9, 555, BF16, {"weights": True, **SMOOTH, **CAP}),
    "one_block_top": (9, 1000, BF16, {"picks": 40, **TOP, **SMOOTH}),
    "blocks": (9, 8195, BF16, {}),  # The last holds less than a vector.
    "blocks_capped": (9, 4500, F16, CAP),
    "blocks_top": (9, 8200, BF16, {"picks": 3, **TOP}),
    "blocks_top_capped": (9, 4100, F32, {**TOP, **CAP}),
    "blocks_targets": (9, 4099, BF16, {"targets": F16, "weights": True, "picks": 2, **TOP}),
    "long": (7, 35001, F32, SMOOTH),
    "long_targets": (7, 33000, F16, {"targets": BF16, **TOP, **SMOOTH, **CAP}),
    "many_long": (64, 18500, BF16, TOP),
}
EACH_CASE = parameterized.named_parameters((name, *case) for name, case in CASES.items())


class SoftmaxTest(support.TestCase):
    def positive(self, shape, dtype=F32):
        return self.rng.uniform(0.5, 1.5, shape).astype(dtype)

    def softmax(self, count, classes, dtype, options):
        """Rows that are ordinary, skipped, confident, ascending, tied, negative and unlabelled."""
        options = {name: value for name, value in options.items() if name != "narrow"}
        logits = self.normal((count, classes + 3), scale=2)
        labels = self.integers(count, classes)
        sign = np.sign(options.get("scale", 1))
        labels[1], logits[1] = SKIP, np.nan
        logits[2, labels[2]] = 25 * sign
        logits[3].sort()
        logits[4, [classes // 3, classes // 3 + 1, classes - 1]] = 11 * sign
        logits[5] -= 12 if "softcap" not in options else 0
        labels[6] = NO_CLASS
        logits[:, classes:] = np.nan

        masked = np.zeros(logits.shape[1], bool)
        if options.get("weights") or not options.get("smoothing"):
            masked[: classes // 4] = masked[classes - 2] = True
            labels[np.isin(labels, np.flatnonzero(masked))] = classes // 2
            logits[::3, masked] = -np.inf
        if options.pop("weights", False):
            options["class_weights"] = self.positive(classes) * ~masked[:classes]
        if "targets" in options:
            targets = np.where(np.isfinite(logits), self.positive(logits.shape), 0)
            options["targets"] = np.where(np.isnan(logits), np.nan, targets).astype(
                options["targets"]
            )
        if "picks" in options:
            choices = [-1, classes // 3, classes // 2, classes - 1, classes, NO_CLASS]
            picks = self.rng.choice(choices, (count, options["picks"]))
            options["picks"] = np.sort(picks).astype(np.int32)
        row_scale = self.rng.uniform(0.5, 1, count).astype(F32)
        return Softmax(logits.astype(dtype), labels, classes, row_scale, **options)

    def tangent(self, softmax):
        tangent = self.positive(softmax.logits.shape, softmax.logits.dtype)
        return np.where(softmax.finite, tangent, np.array(np.inf, tangent.dtype))

    def check_sums(self, softmax, found):
        self.assert_close(found["max"], softmax.max)
        if softmax.around_top:
            self.assert_same(found["argmax"], softmax.argmax)
        for name, exact in softmax.exact_sums().items():
            with self.subTest(name):  # Each by itself, so that a confident row's digits count.
                self.assert_close(found[name][..., None], exact.real[..., None])

    @EACH_CASE
    def test_sums_and_tangents(self, *case):
        softmax = self.softmax(*case)
        self.check_sums(softmax, softmax.sums())
        dx, dq = self.tangent(softmax), None
        if softmax.targets is not None:
            dq = self.positive(dx.shape, softmax.targets.dtype)
        for tangents in [(dx, dq)] + [(None, dq)] * (dq is not None):
            found = softmax.with_tangent(*tangents)
            self.check_sums(softmax, found)
            for name, exact in softmax.exact_sums(
                *(0 if t is None else t for t in tangents)
            ).items():
                cancels = "f32 higher derivative" if name in ("moment", "target_gap") else None
                with self.subTest(f"tangent of {name}"):
                    self.assert_close(found[f"d_{name}"], exact.imag / STEP, allowance=cancels)

    @EACH_CASE
    def test_gradients(self, count, classes, dtype, options):
        softmax = self.softmax(count, classes, dtype, options)
        dtype = options.get("narrow", dtype)
        # With these signs, the terms do not cancel.
        sizes = {"gap": -0.01, "target_gap": -0.01, "moment": 0.25}
        cotangents = {
            n: sizes.get(n, 1) * self.positive(softmax.shape_of(n)) for n in softmax.names
        }
        cotangents["rest"] *= 4
        self.assert_close(softmax.gradient(cotangents, dtype), softmax.exact_gradient(cotangents))
        if softmax.targets is not None:
            some = {name: cotangents[name] for name in ("rest", "target_gap")}  # Others are absent.
            self.assert_close(softmax.gradient(some, dtype), softmax.exact_gradient(some))
            found = softmax.gradient(cotangents, softmax.targets.dtype, of_targets=True)
            self.assert_close(found, softmax.exact_gradient(cotangents, of_targets=True))
            return

        per_nll = self.positive(count)
        for others in (0, 0, 0), (0.25, 2**-9, 2**-10 * softmax.smoothing):
            found = softmax.with_gradient((per_nll, *others), dtype)
            self.check_sums(softmax, found)
            self.assert_close(found["gradient"], softmax.exact_loss_gradient(per_nll, *others))

        if not softmax.around_top:
            dx = self.tangent(softmax)
            moves = {name: cotangents[name][::-1].copy() for name in SUMS[:3]}
            found = softmax.curvature(dx, cotangents, moves, dtype)
            self.assert_close(found, softmax.exact_curvature(dx, cotangents, moves))

    @parameterized.product(classes=[6, 4200, 17000], around_top=[False, True])
    def test_rows_without_a_distribution_have_a_gradient_of_nan(self, classes, around_top):
        logits = self.normal((6, classes + 1), BF16)
        logits[0, classes // 2], logits[1, classes // 2], logits[2] = np.nan, np.inf, -np.inf
        per_nll, row_scale = np.ones((2, 6), F32)
        per_nll[3] = row_scale[4] = np.uint32(0x7FFFFFFF).view(F32)  # It must not round up to -0.
        softmax = Softmax(
            np.zeros_like(logits), np.ones(6, np.int32), classes, row_scale, around_top=around_top
        )
        softmax.logits = logits
        found = softmax.with_gradient((per_nll, (), (), ()), BF16)
        gradient = found["gradient"].astype(F32)
        self.assertTrue(np.isnan(gradient[:5, :-1]).all())
        self.assertTrue(np.isfinite(gradient[5]).all())
        self.assert_same(gradient[:, -1], np.zeros(6))

    def test_a_bf16_gradient_is_the_f32_one_rounded_to_nearest_even(self):
        # Every e is 1, so each element is its row's cotangent. These are ties, their neighbours,
        # the largest floats and NaNs with every bit set.
        bits = [0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF]
        rest = np.uint32([*bits, *(0x80000000 | x for x in bits)]).view(F32)
        softmax = Softmax(
            np.zeros((len(rest), 600), F32), np.full(len(rest), NO_CLASS, np.int32), 600
        )
        with np.errstate(over="ignore", invalid="ignore"):
            expected = np.broadcast_to(rest.astype(BF16)[:, None], softmax.logits.shape)
        self.assert_same(softmax.gradient({"rest": rest}, BF16), expected)

    @parameterized.parameters(6, 17000)
    def test_masked_rows_with_targets(self, classes):
        logits = np.full((3, classes), -np.inf, F32)
        logits[1:, -1] = 2
        logits[2, :-1] = np.finfo(F32).min  # As some models mask.
        targets = np.zeros_like(logits)
        targets[0, 1], targets[:, -1] = 0.5, 0.25
        found = Softmax(logits, np.zeros(3, np.int32), classes, targets=targets, **TOP).sums()
        self.assert_same(found["max"], [np.finfo(F32).min, 2, 2])
        self.assert_same(found["argmax"], [NO_CLASS, classes - 1, classes - 1])
        self.assert_same(found["target_mass"], [0.75, 0, 0])
        self.assert_same(found["target_gap"], [np.inf, 0, 0])
        self.assert_same(found["pivot_target"], [0, 0.25, 0.25])
        self.assert_same([found["rest"], found["moment"]], np.zeros((2, 3)))

    @absltest.skipUnless(support.ON_EMULATOR, "only the emulator counts loads")
    @parameterized.parameters((24, 4), (128, 16), (200, 32), (1000, 128))
    def test_a_label_or_a_short_row_loads_no_pack_again(self, classes, most_loads):
        """Each thread loads four packs at once. A second path would load them again."""
        backends.cpu.fix_placement()
        self.addCleanup(backends.cpu.vary_placement)
        softmax = Softmax(self.normal((64, classes), BF16), self.integers(64, classes), classes)
        before = backends.cpu.loads()
        softmax.sums()
        self.assertBetween((backends.cpu.loads() - before) / 64, classes / 8, most_loads)


if __name__ == "__main__":
    absltest.main()
