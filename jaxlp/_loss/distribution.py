"""What the statistics of a row say about its distribution."""

import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import nan_unless
from jaxlp._core.types import Arrays
from jaxlp._core.weighting import factored
from jaxlp._loss.shards import total_weight
from jaxlp._loss.temperature import tempered
from jaxlp._loss.types import NO_LABEL, RowOptions


class Distribution:
    """The softmax of the tempered `u`, from a softmax's operands `x` and its statistics.

    In a row where the pivot is more probable than all the rest, everything is measured from its
    logit. Its own term is then the constant 1, so the derivatives of a result near zero do not
    cancel. Other rows are measured from the constant `max`, for the same reason. Ignored rows give
    finite numbers with no meaning.
    """

    def __init__(self, statistics: Arrays, x: Arrays, options: RowOptions):
        self._y = statistics
        self._x = x
        self._options = options
        if options.around_top:
            has_pivot = statistics["argmax"] != NO_LABEL
        else:
            has_pivot = options.classes.contains(x["labels"])
        ignored = x["labels"] == options.skip_label
        margin = jnp.where(
            has_pivot | ignored, self._above_max(statistics["pivot_logit"]), -jnp.inf
        )
        confident = (margin == 0) & (statistics["rest"] < 1)
        self._shift = jnp.where(confident, margin, 0)  # 0, but it has a derivative.
        self._below = jnp.where(confident, 0, margin)
        self._others = statistics["rest"] * jnp.exp(-self._shift)

        top = self._scaled(statistics["max"])
        log_sum = jnp.log1p(self._others + (jnp.exp(self._below) - 1))
        self._log_sum = nan_unless(jnp.isfinite(top + log_sum), log_sum)
        self.lse = top + self._shift + self._log_sum

    def surprise(self) -> Array:
        """`lse - z` at the label, or at each pick if the sums are around the top."""
        if not self._options.around_top:
            return self._log_sum - self._below
        at_top = self._x["picks"] == self._y["argmax"][..., None]
        below = self._above_max(self._y["picked"]) - self._shift[..., None]
        return self._log_sum[..., None] - jnp.where(at_top, self._below[..., None], below)

    def entropy(self) -> Array:
        moment = self._scaled(self._y["moment"]) * jnp.exp(-self._shift)
        pivot = jnp.exp(self._below)
        moment += self._shift * self._others - self._below * pivot
        return self._log_sum + moment / (pivot + self._others)

    def spread(self) -> Array:
        """`sum(class_weights * (lse - z))`."""
        weight = total_weight(self._x, self._options.classes.total, self.lse)
        return weight * (self._log_sum + self._shift) + self._scaled(self._y["gap"])

    def argmax(self) -> Array:
        return jnp.where(jnp.isfinite(self.lse), self._y["argmax"], -1)

    def nll(self) -> Array:
        """The surprise at the label, or `sum(class_weights * targets * (lse - z))`."""
        if "targets" in self._x:
            below = self._scaled(self._y["target_gap"]) + self._y["target_mass"] * self._shift
            below -= self._y["pivot_target"] * self._below
            return self._target_weight() * self._log_sum + below
        labels = self._x["labels"]
        valid = self._options.classes.contains(labels) | (labels == self._options.skip_label)
        return nan_unless(valid, self.surprise().reshape(self.lse.shape))

    def cross_entropy(self) -> Array:
        """With the FACTORS that `x` holds. It is 0 for an ignored row."""
        x = self._x
        loss = factored(x["per_nll"], self.nll())
        if "per_spread" in x:
            loss += factored(x["per_spread"], self.spread())
        if "per_lse_squared" in x:
            weight = self._target_weight() if "targets" in x else 1
            loss += x["per_lse_squared"] * weight * self.lse * self.lse
        return jnp.where(x["labels"] == self._options.skip_label, 0, loss)

    def _target_weight(self) -> Array:
        return self._y["target_mass"] + self._y["pivot_target"]

    def _scaled(self, u: Array) -> Array:
        return tempered(self._x, u)

    def _above_max(self, u: Array) -> Array:
        row_max = self._y["max"]
        return self._scaled(u - jnp.expand_dims(row_max, range(row_max.ndim, u.ndim)))
