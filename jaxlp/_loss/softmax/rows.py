"""The operands and results of a softmax. cc/loss/softmax/args.h defines the statistics."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.loop.body import TOKENS
from jaxlp._core.records import along, record, static
from jaxlp._core.sharding.split import Split
from jaxlp._loss.dense import Dense
from jaxlp._loss.on_rows import CLASSES, PICKS
from jaxlp._loss.shaping import Scales, Shaping


@record
class Query:
    """What a softmax is asked about each token.

    Attributes:
      skip_label: a negative label whose rows are ignored.
      smoothing: whether to find `gap`.
      around_top: the sums leave out the largest logit instead of the label's. Only then are there
        `argmax`, `moment`, `picks` and `targets`.
    """

    labels: Array = along(TOKENS)
    scales: Scales = Scales()
    picks: Array | None = along(TOKENS, PICKS, default=None)
    class_weights: Array | None = along("all_classes", default=None)
    skip_label: int = static(default=-1)
    smoothing: bool = static(default=False)
    around_top: bool = static(default=False)

    @property
    def kept(self) -> Array:
        return self.labels != self.skip_label

    def only(self, kept: Array) -> "Query":
        """Whatever an ignored token holds would meet a cotangent of 0, and 0 * NaN is NaN."""
        scales = jax.tree.map(lambda scale: jnp.where(kept, scale, 1), self.scales)
        labels = jnp.where(kept, self.labels, self.skip_label)
        return dataclasses.replace(self, labels=labels, scales=scales)


@record
class LikeLogits:
    """Arrays that are like the logits: they, their soft targets, or a derivative of each."""

    logits: Array = along(TOKENS, CLASSES, default=None)
    targets: Array = along(TOKENS, CLASSES, default=None)


@record
class Rows:
    """The operands of a softmax.

    Attributes:
      gradient_dtype: what the gradient of f32 logits is rounded to, if not to f32.
      class_limit: `[1]`, how many columns are classes, if only the running program knows.
    """

    matrices: LikeLogits
    query: Query
    classes: Split = static()
    shaping: Shaping = static(default=Shaping())
    gradient_dtype: np.dtype | None = static(default=None)
    class_limit: Array | None = along("limit", default=None)

    @classmethod
    def of(cls, query: Query, logits: Dense, targets: Dense | None = None) -> "Rows":
        matrices = (
            LikeLogits(logits.values, targets.values) if targets else LikeLogits(logits.values)
        )
        return cls(matrices, query, logits.classes, logits.shaping, logits.gradient_dtype)

    @property
    def logits(self) -> Array:
        return self.matrices.logits

    @property
    def has_targets(self) -> bool:
        return self.matrices.targets is not None

    @property
    def unrounded(self) -> "Rows":
        """For all that is not the first gradient or its tangent."""
        return dataclasses.replace(self, gradient_dtype=None)

    def asking(self, **changes: object) -> "Rows":
        """With these fields of its query changed."""
        return dataclasses.replace(self, query=dataclasses.replace(self.query, **changes))  # type: ignore[arg-type]


@record
class Top:
    """The constants that a row's sums are measured from."""

    max: Array = along(TOKENS)
    argmax: Array = along(TOKENS, default=None)


@record
class Sums:
    """The differentiable results, in the kernels' order. The first three are always found."""

    rest: Array = along(TOKENS, default=None)
    pivot_logit: Array = along(TOKENS, default=None)
    gap: Array = along(TOKENS, default=None)
    moment: Array = along(TOKENS, default=None)
    picked: Array = along(TOKENS, PICKS, default=None)
    target_mass: Array = along(TOKENS, default=None)
    target_gap: Array = along(TOKENS, default=None)
    pivot_target: Array = along(TOKENS, default=None)


@record
class Statistics:
    top: Top
    sums: Sums

    def held(self) -> "Statistics":
        """With `top` as a constant."""
        return Statistics(jax.lax.stop_gradient(self.top), self.sums)


@record
class Point:
    """Where a derivative of the sums is taken."""

    rows: Rows
    top: Top

    def around_pivots(self) -> "Point":
        """With each row's pivot as its label, which is what the derivatives' kernels take."""
        query = self.rows.query
        if not query.around_top:
            return self
        pivots = jnp.where(query.kept, self.top.argmax, query.labels)
        return Point(self.rows.asking(labels=pivots), self.top)


@record
class Factors:
    """What a token's cross-entropy multiplies its three terms by."""

    per_nll: Array = along(TOKENS)
    per_spread: Array | None = along(TOKENS, default=None)
    per_lse_squared: Array | None = along(TOKENS, default=None)


@record
class Largest:
    """The largest shaped logits of each row, in descending order, and their classes."""

    values: Array = along(TOKENS, PICKS)
    classes: Array = along(TOKENS, PICKS)
