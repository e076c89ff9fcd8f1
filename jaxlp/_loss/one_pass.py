"""A summed cross-entropy and its gradient from one read of the logits.

The gradient's factors are known before the pass, up to the sum's cotangent. So the pass writes the
gradient for a cotangent of 1. If that is what comes, the backward pass has nothing left to do.
Otherwise it makes the gradient anew, to round only once, and the first one is never written.
"""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arguments import compiled
from jaxlp._core.arithmetic import added_up
from jaxlp._core.body import added
from jaxlp._core.composite import Composite
from jaxlp._core.modes import Pair, TwoModes, is_one
from jaxlp._core.operation import Operation
from jaxlp._core.signature import Shard
from jaxlp._core.total import TOTAL, WEIGHTS
from jaxlp._core.types import Arrays, Types, jvp_of, omit, pick
from jaxlp._core.weighting import weighted
from jaxlp._loss import kernels
from jaxlp._loss.distribution import Distribution
from jaxlp._loss.shards import total_weight
from jaxlp._loss.softmax import (
    CONSTANTS,
    OnSoftmax,
    Softmax,
    SoftmaxGradient,
    SoftmaxTangent,
    held_constant,
)
from jaxlp._loss.types import FACTORS, ROWS, SUMS, RowOptions


def with_gradient(x: Arrays, weights: Array, options: RowOptions, in_place: bool) -> Arrays:
    """The statistics, and as `d_logits` the gradient of the weighted sum of the losses."""
    factors = {name: weights * factor for name, factor in pick(x, FACTORS).items()}
    return SoftmaxWithGradient(options, in_place)(**pick(x, ROWS), **factors)


@compiled("options")
def _total(statistics: Arrays, x: Arrays, options: RowOptions) -> Array:
    losses = Distribution(held_constant(statistics), x, options).cross_entropy()
    return (weighted(x[WEIGHTS], losses) if WEIGHTS in x else losses).sum()


@compiled("options")
def _cotangents(statistics: Arrays, x: Arrays, options: RowOptions) -> Arrays:
    """The gradient of `_total` in the sums that it depends on."""
    sums = omit(pick(statistics, SUMS), ["moment"])
    return jax.grad(lambda sums: _total(statistics | sums, x, options))(sums)


@dataclasses.dataclass(frozen=True)
class SoftmaxWithGradient(OnSoftmax):
    """Takes the ROWS and the FACTORS. The caller must not split the classes.

    Attributes:
      in_place: nothing else needs the logits, so the gradient may take their place.
    """

    in_place: bool

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return self.statistics_dtypes(x) | {"d_logits": self.gradient_dtype(x)}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        shard, options = self.on(shard)
        if not options.classes.axes and kernels.has_with_gradient(shard, x):
            x = x | {"total_weight": total_weight(x, options.classes.total, x["per_nll"])}
            return kernels.with_gradient(x, options, self.gradient_dtype(x), self.in_place)
        # Split classes have to be merged between the two passes.
        y = Softmax(self.options).run(shard, pick(x, ROWS))
        return y | SoftmaxGradient(self.options).run(shard, self._for_gradient(x, y))

    def jvp(self, x: Arrays, dx: Arrays) -> Pair:
        def in_two_passes(x: Arrays) -> Arrays:
            y = held_constant(Softmax(self.options.unrounded)(**pick(x, ROWS)))
            return y | SoftmaxGradient(self.options)(**self._for_gradient(x, y))

        return jvp_of(in_two_passes, x, dx)

    def pruned(self, used: Collection[str]) -> tuple[Operation, Collection[str]] | None:
        return None if "d_logits" in used else (Softmax(self.options), ROWS)

    def _for_gradient(self, x: Arrays, y: Arrays) -> Arrays:
        return pick(x, ROWS) | pick(y, CONSTANTS) | _cotangents(y, x, self.options)


def types_with_total(types: Types) -> Types:
    rest = types["rest"]
    return {**types, TOTAL: rest.update(shape=(), sharding=rest.sharding.update(spec=jax.P()))}


@dataclasses.dataclass(frozen=True)
class SummedLoss(TwoModes, Composite):
    """From the ROWS, the FACTORS and WEIGHTS to the statistics and TOTAL."""

    options: RowOptions

    def result_types(self, types: Types) -> Types:
        return types_with_total(Softmax(self.options).result_types(pick(types, ROWS)))

    def parts(self, x: Arrays) -> Arrays:
        y = Softmax(self.options)(**pick(x, ROWS))
        return y | {TOTAL: _total(y, omit(x, ["logits"]), self.options)}

    def separately(self, x: Arrays, dx: Arrays) -> Pair:
        return jvp_of(self.parts, x, dx)

    def reverse(self, x: Arrays, dx: Arrays) -> Pair:
        if list(pick(dx, ROWS)) != ["logits"]:
            return self.separately(x, dx)
        found = with_gradient(x, x[WEIGHTS], self.options, in_place=False)
        y = omit(found, ["d_logits"])
        dy = _Slope(self.options)(
            **pick(x, ROWS),
            **pick(y, CONSTANTS),
            **_cotangents(y, x, self.options),
            unit_gradient=found["d_logits"],
            d_logits=dx["logits"],
        )
        total, d_total = jvp_of(lambda x: {TOTAL: _total(y, x, self.options)}, x, omit(dx, ROWS))
        return y | total, added(dy, d_total) | {"max": jnp.zeros_like(y["max"])}


class SlopeOfTotal(Composite):
    """Among its results is the tangent of TOTAL. As `unit_gradient`, it takes the gradient of TOTAL
    in the one operand that moves."""

    moving: str = "d_logits"

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        only_total = list(linear) == [self.moving] and list(cotangents) == [TOTAL]
        if only_total and is_one(cotangents[TOTAL]):
            return {self.moving: jnp.copy(known["unit_gradient"])}  # The caller may donate it.
        return super().transpose(known, linear, cotangents)


@dataclasses.dataclass(frozen=True)
class _Slope(SlopeOfTotal):
    """`SoftmaxTangent`, and the tangent of TOTAL. It takes the latter's gradient in the sums."""

    options: RowOptions

    def result_types(self, types: Types) -> Types:
        tangent = SoftmaxTangent(self.options)
        return types_with_total(tangent.result_types(omit(types, [*SUMS, "unit_gradient"])))

    def parts(self, x: Arrays) -> Arrays:
        dy = SoftmaxTangent(self.options)(**omit(x, [*SUMS, "unit_gradient"]))
        slopes = [(x[name] * dy[name]).sum() for name in pick(x, SUMS)]
        return dy | {TOTAL: added_up(slopes)}
