"""Runs a `HeadBody`, and chooses what its sum keeps for the backward pass.

With many tokens and many classes, it keeps the f32 gradients. With few of either, the gradient of
the logits takes less room, which matters most where `scan` keeps one for every step. Both ways take
three products.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from jaxlp._core.body import KEPT, TOKENS, Body, Chunk, Derivative, DTypes, Jvp, Vjp
from jaxlp._core.loop import Loop
from jaxlp._core.signature import Axes, Shard
from jaxlp._core.specs import varying_axes, varying_over
from jaxlp._core.total import TOTAL, WEIGHTS, Total
from jaxlp._core.types import Arrays, Size, is_symbolic, omit, pick, sum_dtype
from jaxlp._loss.head import HeadBody
from jaxlp._loss.logits import Source
from jaxlp._loss.products import Products, copies_held
from jaxlp._loss.types import PARAMETERS, Projection


def over_head(body: HeadBody, source: Source, x: Arrays, weights: Array | None = None) -> Arrays:
    """The results of `body`, which takes the arrays of `source` and `x`.

    With `weights`, there is also TOTAL: the weighted sum of the result "loss".
    """
    loop = Loop(body, source.classes, source.chunk_size)
    inputs = x | head_operands(source) | {KEPT: x["labels"] != body.rows.skip_label}
    if weights is None:
        found = loop(**inputs)
    else:
        found = HeadTotal(loop, term="loss")(**inputs, weights=weights)
    return {name: source.classes.sum(array) for name, array in found.items()}


def head_operands(source: Source) -> Arrays:
    x = dict(source.arrays)
    if source.classes.axes:  # Its gradient crosses devices in this dtype.
        x["hidden"] = x["hidden"].astype(source.wide)
    x["head"] = varying_over(varying_axes(source.classes.start), x["head"])
    return x


@dataclasses.dataclass(frozen=True)
class HeadTotal(Total):
    """Its loop runs a `HeadBody`."""

    def results_and_slope(self, x: Arrays, weights: Array, dx: Arrays) -> tuple[Arrays, Array]:
        loss = self.loop.body
        assert isinstance(loss, HeadBody)
        if not self._logits_are_smaller(loss.projection, x[KEPT].size, dx):
            return super().results_and_slope(x, weights, dx)

        like_the_term = [(name, self.term) for name in (WEIGHTS, "logits", TOTAL)]
        first = self.loop.of(_WithLogitsGradient(loss, self.term), like_the_term)
        y = first(**x, **{WEIGHTS: weights})
        # The slope is <d_logits, tangent of the logits>, and its transpose is the two products.
        second = dataclasses.replace(first.of(_AlongLogits(loss.projection)), chunk_size=None)
        inputs = pick(x, [*PARAMETERS, KEPT]) | pick(y, ["logits"])
        _, slope = second.differentiated(Jvp(second.body, with_results=False), inputs, dx)
        return omit(y, ["logits"]), slope[TOTAL]

    def _logits_are_smaller(self, projection: Projection, tokens: Size, dx: Arrays) -> bool:
        logits = tokens * self.loop.vocabulary.length * projection.gradient_dtype.itemsize
        gradients = 4 * sum(tangent.size for tangent in dx.values())
        # A formula's other inputs get their gradients only from the first way.
        if omit(dx, PARAMETERS) or is_symbolic(logits, gradients):
            return False
        return logits < gradients


@dataclasses.dataclass(frozen=True)
class _WithLogitsGradient(Body):
    """The results of `loss`, and as `logits` the gradient there of the sum of WEIGHTS * `term`."""

    loss: HeadBody
    term: str

    splits_vocabulary = True

    @property
    def axes(self) -> Mapping[str, Axes]:
        return {**self.loss.axes, WEIGHTS: (TOKENS,)}

    @property
    def results(self) -> DTypes:
        return {**self.loss.results, "logits": self.loss.projection.gradient_dtype}

    def prepare(self, chunk: Chunk, name: str, array: Array) -> Array:
        return self.loss.prepare(chunk, name, array)

    def floats_held(self, shard: Shard, derivatives: Sequence[Derivative]) -> int:
        return self.loss.floats_held(shard, derivatives)

    def values(self, chunk: Chunk, x: Arrays) -> Arrays:
        cotangents = {self.term: x[WEIGHTS]}
        results, d_logits = self.loss.pull_logits(
            chunk, self.loss.with_logits(chunk, x), cotangents, {}
        )
        return self.loss.finished(chunk, x, results) | d_logits


@dataclasses.dataclass(frozen=True)
class _AlongLogits(Body):
    """The inner product of the given `logits` with those that the head makes."""

    projection: Projection

    splits_vocabulary = True

    @property
    def axes(self) -> Mapping[str, Axes]:
        return {**self.projection.axes, TOTAL: ()}

    @property
    def results(self) -> DTypes:
        return {TOTAL: sum_dtype(self.projection.dtype)}

    def floats_held(self, shard: Shard, derivatives: Sequence[Derivative]) -> int:
        only_pulled = isinstance(derivatives[0], Vjp)  # Then the logits are never made.
        logits = 0 if only_pulled else super().floats_held(shard, derivatives)
        return max(logits, copies_held(shard, derivatives))

    def prepare(self, chunk: Chunk, name: str, array: Array) -> Array:
        return Products(self.projection, chunk).prepare(name, array)

    def values(self, chunk: Chunk, x: Arrays) -> Arrays:
        made = Products(self.projection, chunk).logits(x)
        counts = x[KEPT][:, None] & chunk.vocabulary.is_real(made.shape, -1)
        given = x["logits"].astype(made.dtype)
        return {TOTAL: (jnp.where(counts, given, 0) * jnp.where(counts, made, 0)).sum()}

    def pull(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, totals: Mapping[str, Array | None]
    ) -> tuple[Arrays, Arrays]:
        """By hand, so that the cotangent scales f32 sums and nothing is rounded twice."""
        if "logits" in totals:
            return super().pull(chunk, x, cotangents, totals)
        products = Products(self.projection, chunk)
        return self.values(chunk, x), products.gradients(x, x["logits"], totals, cotangents[TOTAL])
