"""What the statistics of a row say about its distribution."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import nan_unless, with_rank
from jaxlp._core.weighting import factored
from jaxlp._loss.on_rows import NO_LABEL
from jaxlp._loss.softmax.rows import Factors, Largest, Rows, Statistics
from jaxlp._loss.softmax.shards import total_weight


class Distribution:
    """The softmax of `z`, from its operands and its statistics.

    Each row is measured from an origin. In a confident row, where the pivot is more probable than
    all the rest, that is the pivot's logit. Its own term is then the constant 1, so the derivatives
    of a result near zero do not cancel. In any other row it is the constant `max`. Ignored rows
    give finite numbers with no meaning.
    """

    def __init__(self, x: Rows, statistics: Statistics):
        self.query = query = x.query
        self.classes = x.classes
        self._top = statistics.top
        self._sums = sums = statistics.sums
        self._tempered = query.scales.tempered

        if query.around_top:
            has_pivot = self._top.argmax != NO_LABEL
        else:
            has_pivot = x.classes.contains(query.labels)
        pivot = jnp.where(has_pivot | ~query.kept, self._above_max(sums.pivot_logit), -jnp.inf)
        confident = (pivot == 0) & (sums.rest < 1)
        # Both choices of origin lie at `max`. They differ in how they move with the logits.
        self._origin = jnp.where(confident, pivot, 0)
        self._pivot = jnp.where(confident, 0, pivot)  # Measured from the origin, as is the rest.
        self._rest = sums.rest * jnp.exp(-self._origin)

        top = self._tempered(self._top.max)
        log_sum = jnp.log1p(self._rest + (jnp.exp(self._pivot) - 1))
        self._log_sum = nan_unless(jnp.isfinite(top + log_sum), log_sum)
        self.lse = top + self._origin + self._log_sum

    def surprise(self) -> Array:
        """`lse - z` at the label, or at each pick if the sums are around the top."""
        if not self.query.around_top:
            return self._log_sum - self._pivot
        at_top = self.query.picks == self._top.argmax[..., None]
        picked = self._above_max(self._sums.picked) - self._origin[..., None]
        return self._log_sum[..., None] - jnp.where(at_top, self._pivot[..., None], picked)

    def entropy(self) -> Array:
        moment = self._tempered(self._sums.moment) * jnp.exp(-self._origin)
        pivot_term = jnp.exp(self._pivot)
        moment += self._origin * self._rest - self._pivot * pivot_term
        return self._log_sum + moment / (pivot_term + self._rest)

    def spread(self) -> Array:
        """`sum(class_weights * (lse - z))`."""
        weight = total_weight(self.query, self.classes.total, self.lse)
        return weight * (self._log_sum + self._origin) + self._tempered(self._sums.gap)

    def argmax(self) -> Array:
        return jnp.where(jnp.isfinite(self.lse), self._top.argmax, -1)

    def nll(self) -> Array:
        """The surprise at the label, or `sum(class_weights * targets * (lse - z))`."""
        sums = self._sums
        if sums.target_gap is not None:
            below = self._tempered(sums.target_gap) + sums.target_mass * self._origin
            below -= sums.pivot_target * self._pivot
            return self._target_weight() * self._log_sum + below
        valid = self.classes.contains(self.query.labels) | ~self.query.kept
        return nan_unless(valid, self.surprise().reshape(self.lse.shape))

    def cross_entropy(self, factors: Factors) -> Array:
        """It is 0 for an ignored row."""
        loss = factored(factors.per_nll, self.nll())
        if factors.per_spread is not None:
            loss += factored(factors.per_spread, self.spread())
        if factors.per_lse_squared is not None:
            loss += factors.per_lse_squared * self._target_weight() * self.lse * self.lse
        return jnp.where(self.query.kept, loss, 0)

    def _target_weight(self) -> Array | int:
        sums = self._sums
        return 1 if sums.target_mass is None else sums.target_mass + sums.pivot_target

    def _above_max(self, u: Array) -> Array:
        row_max = self._top.max
        return self._tempered(u - with_rank(row_max, u.ndim))


def log_probs_of(chosen: Largest, x: Rows, statistics: Statistics) -> Array:
    """Of classes whose shaped logits are known. They have the bits that picks would have."""
    sums = dataclasses.replace(statistics.sums, picked=chosen.values)
    return -Distribution(
        x.asking(picks=chosen.classes), Statistics(statistics.top, sums)
    ).surprise()
