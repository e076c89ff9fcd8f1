"""A summed divergence and one side's gradient, from one comparison of the classes.

The gradient is found early, for a cotangent of 1, just as in one_pass.py.
"""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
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
from jaxlp._core.weighting import is_dropped, weighted
from jaxlp._loss import pair, pair_kernels
from jaxlp._loss.one_pass import SlopeOfTotal, types_with_total
from jaxlp._loss.pair import SIDES, OnPair, PairGradient, PairSums, PairTangent
from jaxlp._loss.pair_kernels import PULLS
from jaxlp._loss.softmax import Softmax
from jaxlp._loss.temperature import SCALES
from jaxlp._loss.types import ROWS, TANGENT, PairOptions


def summed_divergence(x: Arrays, weights: Array, options: PairOptions) -> Arrays:
    """Each token's `row_divergence` as a constant `loss`, and their weighted sum as TOTAL.

    The caller must not split the classes.
    """
    x, options = pair.heavier_first(x, options)
    return SummedDivergence(options)(**x, **{WEIGHTS: weights})


def _summed(losses: Array, weights: Array) -> Arrays:
    return {TOTAL: weighted(weights, losses).sum(), "loss": jax.lax.stop_gradient(losses)}


@compiled("options", "of")
def _with_gradient(x: Arrays, weights: Array, options: PairOptions, of: str) -> Pair:
    """The results, and what `_DivergenceSlope` takes beside the arguments."""
    normalizers = pair.normalizers(x, options)
    found = PairSumsWithGradient(options, of)(**x, **normalizers, slope=weights)
    results = _summed(pair.divergence_of(found, normalizers, options.beta), weights)
    known = normalizers | pick(found, PULLS) | {"unit_gradient": found[TANGENT.prefix + of]}
    return results, known


def _summed_types(types: Types, options: PairOptions) -> Types:
    statistics = types_with_total(Softmax(options.rows).result_types(pick(types, ROWS)))
    return {TOTAL: statistics[TOTAL], "loss": statistics["rest"]}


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
        if TANGENT.prefix + self.of in used:
            return None
        return self._sums, [*pair_kernels.OPERANDS, *SCALES]


@dataclasses.dataclass(frozen=True)
class SummedDivergence(TwoModes, Composite):
    """From the operands of `row_divergence` and WEIGHTS to TOTAL and `loss`."""

    options: PairOptions

    def result_types(self, types: Types) -> Types:
        return _summed_types(types, self.options)

    def parts(self, x: Arrays) -> Arrays:
        return _summed(pair.row_divergence(x, self.options), x[WEIGHTS])

    def separately(self, x: Arrays, dx: Arrays) -> Pair:
        return jvp_of(self.parts, x, dx)

    def reverse(self, x: Arrays, dx: Arrays) -> Pair:
        of, *others = dx
        if others or of not in SIDES:
            return self.separately(x, dx)
        results, known = _with_gradient(omit(x, [WEIGHTS]), x[WEIGHTS], self.options, of)
        slope = _DivergenceSlope(self.options, moving=TANGENT.prefix + of)
        tangents = slope(**TANGENT.joined(x | known, dx))
        return results, tangents | {"loss": jnp.zeros_like(results["loss"])}


@dataclasses.dataclass(frozen=True)
class _DivergenceSlope(SlopeOfTotal):
    """The weighted sum of `PairTangent`."""

    options: PairOptions
    moving: str

    def result_types(self, types: Types) -> Types:
        return pick(_summed_types(types, self.options), [TOTAL])

    def parts(self, x: Arrays) -> Arrays:
        slopes = PairTangent(self.options)(**omit(x, [WEIGHTS, "unit_gradient"]))["slope"]
        weights = resharded(x[WEIGHTS], spec_of(slopes))
        return {TOTAL: (weights * jnp.where(is_dropped(weights, x["other_pull"]), 0, slopes)).sum()}
