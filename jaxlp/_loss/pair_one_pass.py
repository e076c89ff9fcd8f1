"""A summed divergence and one side's gradient, from one comparison of the classes.

The gradient is found early, for a cotangent of 1, just as in one_pass.py.
"""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
from jax import Array

from jaxlp._core.arguments import compiled
from jaxlp._core.composite import Composite
from jaxlp._core.modes import Pair, TwoModes
from jaxlp._core.operation import Operation
from jaxlp._core.signature import Shard
from jaxlp._core.specs import resharded, spec_of
from jaxlp._core.total import TOTAL, WEIGHTS
from jaxlp._core.types import Arrays, Types, jvp_of, omit, pick
from jaxlp._loss import pair, pair_kernels
from jaxlp._loss.one_pass import SlopeOfTotal, types_with_total
from jaxlp._loss.pair import SIDES, OnPair, PairGradient, PairSums, PairTangent
from jaxlp._loss.pair_kernels import PULLS
from jaxlp._loss.softmax import Softmax
from jaxlp._loss.types import ROWS, TANGENT, PairOptions


def summed_divergence(x: Arrays, weights: Array, options: PairOptions) -> Array:
    """The weighted sum of `row_divergence`. The caller must not split the classes."""
    x, options = pair.heavier_first(x, options)
    return SummedDivergence(options)(**x, **{WEIGHTS: weights})[TOTAL]


def _weighted_sum(rows: Array, weights: Array) -> Arrays:
    return {TOTAL: (resharded(weights, spec_of(rows)) * rows).sum()}


@compiled("options", "of")
def _with_gradient(x: Arrays, weights: Array, options: PairOptions, of: str) -> Pair:
    """TOTAL, and what `_DivergenceSlope` takes beside the arguments."""
    normalizers = pair.normalizers(x, options)
    found = PairSumsWithGradient(options, of)(**x, **normalizers, slope=weights)
    total = _weighted_sum(pair.divergence_of(found, normalizers, options.beta), weights)
    return total, normalizers | pick(found, PULLS) | {"unit_gradient": found[TANGENT.prefix + of]}


def _total_type(types: Types, options: PairOptions) -> Types:
    statistics = Softmax(options.rows).result_types(pick(types, ROWS))
    return pick(types_with_total(statistics), [TOTAL])


@dataclasses.dataclass(frozen=True)
class PairSumsWithGradient(OnPair):
    """`PairSums`, and then `PairGradient` with their PULLS."""

    of: str

    @property
    def _sums(self) -> PairSums:
        return PairSums(self.options)

    @property
    def _gradient(self) -> PairGradient:
        return PairGradient(self.options, self.of)

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return {**self._sums.result_dtypes(x), **self._gradient.result_dtypes(x)}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        on_shard, own, options = self.for_kernel(shard, x)
        has_kernel = on_shard.has_kernel(pair_kernels.WITH_GRADIENT, portable=False)
        if has_kernel and not options.rows.classes.axes:
            (dtype,) = self._gradient.result_dtypes(x).values()
            return pair_kernels.with_gradient(own, options, self.of, dtype)
        sums = self._sums.run(shard, x)
        return sums | self._gradient.run(shard, x | pick(sums, PULLS))

    def jvp(self, x: Arrays, dx: Arrays) -> Pair:
        def in_two_passes(x: Arrays) -> Arrays:
            sums = self._sums(**omit(x, ["slope"]))
            return sums | self._gradient(**x, **pick(sums, PULLS))

        return jvp_of(in_two_passes, x, dx)

    def pruned(self, used: Collection[str]) -> tuple[Operation, Collection[str]] | None:
        return None if TANGENT.prefix + self.of in used else (self._sums, pair_kernels.OPERANDS)


@dataclasses.dataclass(frozen=True)
class SummedDivergence(TwoModes, Composite):
    """From the operands of `row_divergence` and WEIGHTS to TOTAL."""

    options: PairOptions

    def result_types(self, types: Types) -> Types:
        return _total_type(types, self.options)

    def parts(self, x: Arrays) -> Arrays:
        return _weighted_sum(pair.row_divergence(x, self.options), x[WEIGHTS])

    def separately(self, x: Arrays, dx: Arrays) -> Pair:
        return jvp_of(self.parts, x, dx)

    def reverse(self, x: Arrays, dx: Arrays) -> Pair:
        of, *others = dx
        if others or of not in SIDES:
            return self.separately(x, dx)
        total, known = _with_gradient(omit(x, [WEIGHTS]), x[WEIGHTS], self.options, of)
        slope = _DivergenceSlope(self.options, moving=TANGENT.prefix + of)
        return total, slope(**TANGENT.joined(x | known, dx))


@dataclasses.dataclass(frozen=True)
class _DivergenceSlope(SlopeOfTotal):
    """The weighted sum of `PairTangent`."""

    options: PairOptions
    moving: str

    def result_types(self, types: Types) -> Types:
        return _total_type(types, self.options)

    def parts(self, x: Arrays) -> Arrays:
        slopes = PairTangent(self.options)(**omit(x, [WEIGHTS, "unit_gradient"]))["slope"]
        return _weighted_sum(slopes, x[WEIGHTS])
