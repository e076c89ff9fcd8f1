"""Functions of the logits that a head makes, as bodies for the loop over chunks."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import scaled
from jaxlp._core.body import KEPT, TOKENS, Body, Chunk, Derivative, added
from jaxlp._core.signature import Axes, Shard
from jaxlp._core.specs import varying_axes, varying_over
from jaxlp._core.types import F16, Arrays, omit, pick, sum_dtype
from jaxlp._loss.distribution import Distribution
from jaxlp._loss.products import Products, copies_held, fp16_unit
from jaxlp._loss.softmax import CONSTANTS, SoftmaxGradient, softmax
from jaxlp._loss.temperature import SCALES
from jaxlp._loss.types import FACTORS, PARAMETERS, ROWS, SUMS, Projection, RowOptions

Totals = Mapping[str, Array | None]


@dataclasses.dataclass(frozen=True)
class HeadBody(Body):
    """Any function of each token's logits.

    It takes `hidden`, `head` and `labels`, and may take `bias`. A subclass defines `of_logits` and
    `results`, and adds to `axes` if it takes more than a softmax does.
    """

    projection: Projection
    rows: RowOptions

    splits_vocabulary = True

    def of_logits(self, chunk: Chunk, x: Arrays) -> Arrays:
        """Each token's results, which every device that shares the vocabulary has alike."""
        raise NotImplementedError

    @property
    def axes(self) -> Mapping[str, Axes]:
        per_token = dict.fromkeys(("labels", *SCALES, *FACTORS, *self.results), (TOKENS,))
        return {
            **per_token,
            **self.projection.axes,
            "targets": self.projection.axes["logits"],
            "picks": (TOKENS, "picks"),
            "class_weights": ("all_classes",),
        }

    @property
    def may_ignore(self) -> bool:
        return self.rows.may_skip

    def rows_in(self, chunk: Chunk) -> RowOptions:
        dtype = self.projection.gradient_dtype
        return dataclasses.replace(self.rows, classes=chunk.vocabulary, gradient_dtype=dtype)

    def floats_held(self, shard: Shard, derivatives: Sequence[Derivative]) -> int:
        return max(super().floats_held(shard, derivatives), copies_held(shard, derivatives))

    def prepare(self, chunk: Chunk, name: str, array: Array) -> Array:
        return Products(self.projection, chunk).prepare(name, array)

    def values(self, chunk: Chunk, x: Arrays) -> Arrays:
        return self.finished(chunk, x, self.of_logits(chunk, self.with_logits(chunk, x)))

    def pull(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, totals: Totals
    ) -> tuple[Arrays, Arrays]:
        """By hand, to keep the logits' gradient in 16 bits and add to the totals in place."""
        x = self.with_logits(chunk, x)
        others = {n: x[n].astype(sum_dtype(x[n].dtype)) for n in omit(totals, PARAMETERS)}
        results, found = self.pull_logits(chunk, x, cotangents, others)
        d_logits = found.pop("logits")
        products = Products(self.projection, chunk)
        wanted = pick(totals, PARAMETERS)
        if self.in_fp16(chunk):
            units = fp16_unit(abs(d_logits).max(-1, initial=0))
            d_logits = (d_logits / units[:, None]).astype(F16)
            gradients = products.gradients_in_units(x, d_logits, units, wanted)
        else:
            gradients = products.gradients(x, d_logits, wanted)
        return self.finished(chunk, x, results), gradients | added(found, pick(totals, others))

    def pull_logits(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, others: Arrays
    ) -> tuple[Arrays, Arrays]:
        """The results of `of_logits`, and the gradients of `logits` and of the `others` inputs."""

        def run(moved: Arrays) -> tuple[Arrays, Arrays]:
            results = self.of_logits(chunk, x | moved)
            return self.finished(chunk, x, pick(results, cotangents)), results

        _, pull, results = jax.vjp(run, pick(x, ["logits"]) | others, has_aux=True)
        (found,) = pull(cotangents)
        # The kernel has rounded it already, and XLA cancels this against the widening since.
        return results, found | {"logits": found["logits"].astype(self.projection.gradient_dtype)}

    def in_fp16(self, chunk: Chunk) -> bool:
        """Whether the backward products take fp16, which could not hold a higher derivative."""
        return self.projection.dtype == F16 and chunk.is_first_gradient

    def with_logits(self, chunk: Chunk, x: Arrays) -> Arrays:
        return self.harmless(x) | {"logits": Products(self.projection, chunk).logits(x)}

    def harmless(self, x: Arrays) -> Arrays:
        """Whatever an ignored token holds would meet a cotangent of 0, and 0 * NaN is NaN."""
        scalars = [name for name in x if self.axes.get(name) == (TOKENS,)]
        ones = {name: jnp.where(x[KEPT], x[name], jnp.ones_like(x[name])) for name in scalars}
        return x | ones | {"labels": jnp.where(x[KEPT], x["labels"], self.rows.skip_label)}

    def finished(self, chunk: Chunk, x: Arrays, results: Arrays) -> Arrays:
        """With zeros for ignored tokens, and as terms that the loop adds up over the devices."""
        return {name: chunk.vocabulary.once(_where_kept(x, y)) for name, y in results.items()}


@dataclasses.dataclass(frozen=True)
class HeadLoss(HeadBody):
    """A function of each token's softmax. A subclass defines `formula` and `results`."""

    def formula(self, distribution: Distribution, x: Arrays) -> Arrays:
        raise NotImplementedError

    def of_statistics(self, chunk: Chunk, x: Arrays, statistics: Arrays) -> Arrays:
        return self.formula(Distribution(statistics, x, self.rows_in(chunk)), x)

    def of_logits(self, chunk: Chunk, x: Arrays) -> Arrays:
        return self.of_statistics(chunk, x, softmax(x, self.rows_in(chunk)))

    def pull(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, totals: Totals
    ) -> tuple[Arrays, Arrays]:
        if self.in_fp16(chunk) and "targets" not in x and not omit(totals, PARAMETERS):
            return self._pull_in_fp16(chunk, self.with_logits(chunk, x), cotangents, totals)
        return super().pull(chunk, x, cotangents, totals)

    def pull_logits(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, others: Arrays
    ) -> tuple[Arrays, Arrays]:
        if others:
            return super().pull_logits(chunk, x, cotangents, others)
        rows = self.rows_in(chunk)
        results, given = self._pull_sums(chunk, x, softmax(x, rows.unrounded), cotangents)
        return results, {"logits": SoftmaxGradient(rows)(**pick(x, ROWS), **given)["d_logits"]}

    def _pull_in_fp16(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, totals: Totals
    ) -> tuple[Arrays, Arrays]:
        """The statistics bound each row's gradient, so the kernel can write it in units."""
        rows = dataclasses.replace(self.rows_in(chunk), gradient_dtype=F16)
        statistics = softmax(x, rows)
        results, given = self._pull_sums(chunk, x, statistics, cotangents)
        units = fp16_unit(_bound(x, statistics, given, rows))
        in_units = {name: scaled(1 / units, d) for name, d in pick(given, SUMS).items()}
        d_logits = SoftmaxGradient(rows)(**pick(x, ROWS), **given | in_units)["d_logits"]
        gradients = Products(self.projection, chunk).gradients_in_units(x, d_logits, units, totals)
        return self.finished(chunk, x, results), gradients

    def _pull_sums(
        self, chunk: Chunk, x: Arrays, statistics: Arrays, cotangents: Arrays
    ) -> tuple[Arrays, Arrays]:
        """The results, and what a gradient kernel takes: the CONSTANTS and the sums' cotangents."""
        # Every device goes back from its own copy of the statistics, with no sum.
        own = {name: varying_over(varying_axes(x[KEPT]), y) for name, y in statistics.items()}

        def run(sums: Arrays) -> tuple[Arrays, Arrays]:
            results = self.of_statistics(chunk, x, own | sums)
            return pick(results, cotangents), results

        _, pull, results = jax.vjp(run, pick(own, SUMS), has_aux=True)
        (d_sums,) = pull({name: _where_kept(x, d) for name, d in cotangents.items()})
        return results, pick(own, CONSTANTS) | d_sums


def _where_kept(x: Arrays, array: Array) -> Array:
    return jnp.where(jnp.expand_dims(x[KEPT], range(1, array.ndim)), array, 0)


def _bound(x: Arrays, statistics: Arrays, given: Arrays, rows: RowOptions) -> Array:
    """For each token, on the elements of its gradient, from the cotangents that are `given`."""
    sizes = {name: abs(cotangent) for name, cotangent in pick(given, SUMS).items()}
    scale = x.get("row_scale", 1)
    rest = statistics["rest"]
    largest_weight = abs(x["class_weights"]).max() if "class_weights" in x else 1
    bound = sizes["rest"] * scale * rest + sizes["pivot_logit"] + sizes["gap"] * largest_weight
    if "moment" in sizes:
        bound += sizes["moment"] * (scale * statistics["moment"] + rest)
    if "picked" in sizes:
        bound += sizes["picked"].sum(-1)
    # The cotangents themselves, divided by the unit, have to fit in f32.
    floor = sum(size.sum(range(1, size.ndim)) for size in sizes.values()) * 2.0**-100
    return jnp.maximum(bound * abs(rows.shaping.scale), floor)
