"""Losses of the logits that a head makes, as bodies for the loop over chunks."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.body import KEPT, TOKENS, Body, Chunk, Derivative, added
from jaxlp._core.signature import Axes, Shard
from jaxlp._core.types import BF16, F16, Arrays, omit, pick, varying_axes, varying_over
from jaxlp._loss import fused
from jaxlp._loss.products import PARAMETERS, Products, copies_held, fp16_unit
from jaxlp._loss.statistics import RowGradient, RowStatistics, merged, row_operands
from jaxlp._loss.types import SKIP_ROW, Labels, Projection, RowOptions, Statistics, Sums


@dataclasses.dataclass(frozen=True)
class HeadLoss(Body):
    """Any function of the statistics of each token's logits.

    It takes `hidden`, `head` and `labels`, and may take `bias` and `class_weights`. A subclass
    defines `formula` and `results`, and adds to `axes` if it takes more.
    """

    projection: Projection
    rows: RowOptions

    splits_vocabulary = True

    @property
    def finds_argmax(self) -> bool:
        return "argmax" in self.results

    def formula(self, statistics: Statistics, labels: Labels, x: Arrays) -> Arrays:
        """Results with one value for each token."""
        raise NotImplementedError

    @property
    def axes(self) -> Mapping[str, Axes]:
        per_token = dict.fromkeys(("labels", *self.results), (TOKENS,))
        return {**per_token, **self.projection.axes, "class_weights": ("all_classes",)}

    def floats_held(self, shard: Shard, derivatives: Sequence[Derivative]) -> int:
        return max(super().floats_held(shard, derivatives), copies_held(shard, derivatives))

    def prepare(self, chunk: Chunk, name: str, array: Array) -> Array:
        if name == "head" and fused.applies(chunk, self.projection):
            return array.astype(BF16)
        return Products(self.projection, chunk).prepare(name, array)

    def values(self, chunk: Chunk, x: Arrays) -> Arrays:
        passes = Passes(self, chunk, x)
        return passes.results(passes.statistics, x)

    def pull(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, totals: Mapping[str, Array | None]
    ) -> tuple[Arrays, Arrays]:
        """By hand, to write the logits' gradient in 16 bits and add to the totals in place."""
        passes = Passes(self, chunk, x)
        others = omit(totals, PARAMETERS)
        results, d_sums, d_others = passes.pull_formula(cotangents, pick(x, others))
        return results, passes.gradients(d_sums, pick(totals, PARAMETERS)) | added(d_others, others)


class Passes:
    """One chunk on its way forward, to `statistics`, and back."""

    def __init__(self, loss: HeadLoss, chunk: Chunk, x: Arrays, may_fuse: bool = True):
        self._loss = loss
        self._chunk = chunk
        self._x = x
        self._products = Products(loss.projection, chunk)
        self._rows = dataclasses.replace(loss.rows, classes=chunk.vocabulary)
        self._labels = Labels(jnp.where(x[KEPT], x["labels"], SKIP_ROW), x.get("class_weights"))
        self._fused = None
        if may_fuse and fused.applies(chunk, loss.projection):
            self._fused = fused.Passes(loss.projection, self._rows, self._labels, x)
            own, self._logits = self._fused.forward(loss.finds_argmax)
        else:
            self._logits = self._products.logits(x)
            operands = row_operands(self._logits, self._labels, self._rows)
            own = Statistics.among(RowStatistics(self._rows, loss.finds_argmax)(**operands))
        whole = merged(own, self._labels, self._rows, chunk.vocabulary.axes)
        # Every device goes back from its own copy of these, with no sum.
        self.statistics = jax.tree.map(lambda y: varying_over(varying_axes(own.max), y), whole)

    def results(self, statistics: Statistics, x: Arrays) -> Arrays:
        return self._once(self._formula(statistics, x))

    def pull_formula(self, cotangents: Arrays, others: Arrays) -> tuple[Arrays, Sums, Arrays]:
        """The results, and the cotangents of the sums and of the formula's `others` inputs."""

        def run(sums: Sums, others: Arrays) -> tuple[Arrays, Arrays]:
            results = self._formula(self.statistics._replace(sums=sums), self._x | others)
            return pick(results, cotangents), results

        _, pull, results = jax.vjp(run, self.statistics.sums, others, has_aux=True)
        d_sums, d_others = pull(cotangents)
        return self._once(results), d_sums, self._once(d_others)

    def d_logits(self, d_sums: Sums, dtype: np.dtype) -> Array:
        operands = row_operands(self._logits, self._labels, self._rows) | d_sums._asdict()
        return RowGradient(self._rows, dtype)(**operands, max=self.statistics.max)["d_logits"]

    def gradients(self, d_sums: Sums, totals: Mapping[str, Array | None]) -> Arrays:
        if self._fused:
            return self._fused.backward(self._logits, self.statistics.max, d_sums, totals)
        projection = self._loss.projection
        if projection.dtype != F16 or not self._chunk.is_first_gradient:
            d_logits = self.d_logits(d_sums, projection.gradient_dtype)
            return self._products.gradients(self._x, d_logits, totals)
        units = fp16_unit(self._bound(d_sums))
        d_logits = self.d_logits(Sums(*(d / units for d in d_sums)), F16)
        return self._products.gradients_in_units(self._x, d_logits, units, totals)

    def _bound(self, d_sums: Sums) -> Array:
        """For each token, on the elements of its logits' gradient."""
        weights = self._labels.class_weights
        rest, label_logit, gap = map(abs, d_sums)
        gap *= 1 if weights is None else abs(weights).max()
        bound = (rest * self.statistics.sums.rest + label_logit + gap) * abs(self._rows.scale)
        # The cotangents themselves, divided by the unit, have to fit in f32.
        return jnp.maximum(bound, (rest + label_logit + gap) * 2.0**-100)

    def _formula(self, statistics: Statistics, x: Arrays) -> Arrays:
        # Whatever an ignored token holds would meet a cotangent of 0, and 0 * NaN is NaN.
        scalars = [name for name in omit(x, ["labels"]) if self._loss.axes.get(name) == (TOKENS,)]
        safe = {name: jnp.where(x[KEPT], x[name], jnp.ones_like(x[name])) for name in scalars}
        results = self._loss.formula(statistics, self._labels, x | safe)
        return {name: jnp.where(x[KEPT], results[name], 0) for name in self._loss.results}

    def _once(self, arrays: Arrays) -> Arrays:
        return {name: self._chunk.vocabulary.once(array) for name, array in arrays.items()}
