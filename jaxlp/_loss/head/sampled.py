"""A first gradient that goes through a head by a few sampled classes of each token.

    a chunk at a time:   logits -> their gradient -> samples    (`Sparsifying`)
    all tokens at once:  samples -> the head's gradients        (`_Estimating`)

So the head's gradient needs no f32 total. The loop treats samples as a gradient: they are asked for
in place of those of the head's arrays. A summed loss draws them early, and keeps nothing else.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.loop.body import Chunk
from jaxlp._core.loop.loop import gradients_in_chunks, in_chunks
from jaxlp._core.records import added, emptied, is_empty, jvp_of
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import F32, INT32
from jaxlp._loss.dense import Gradient
from jaxlp._loss.function import PerToken, RowFunction, where_kept
from jaxlp._loss.head import sparsify
from jaxlp._loss.head.body import Applying, Inputs
from jaxlp._loss.head.head import AnyLogits, Head
from jaxlp._loss.head.sparse_products import OnSlots, pull_samples
from jaxlp._loss.head.sparsify import Samples
from jaxlp._rows.rounding import mix


def applying(logits: tuple[AnyLogits, ...], may_ignore: bool, function: RowFunction) -> Applying:
    """The body for these sides."""
    body = Sparsifying if any(map(is_sampled, logits)) else Applying
    return body.of(logits, may_ignore, function)


def is_sampled(side: AnyLogits) -> bool:
    return isinstance(side, Head) and side.sampling is not None


def sampled_heads(d: Inputs) -> dict[int, Head]:
    """Of a derivative: the sampled heads that have any of their own arrays, by their numbers."""
    heads = {i: side for i, side in enumerate(d.logits) if isinstance(side, Head)}
    return {i: head for i, head in heads.items() if head.sampling and head.has_factors}


def with_samples(
    body: Applying, x: Inputs, cotangents: PerToken, wanted: Inputs
) -> tuple[PerToken, Inputs]:
    """The results and the `wanted` gradients, with samples in place of those of sampled heads."""
    for i in sampled_heads(wanted):
        head = x.head(i)
        assert head.sampling is not None
        # The loop gives gradients only to its inputs, so blank samples go in.
        zeros = jnp.zeros_like(head.sampling.bits)[..., None].repeat(head.sampling.count, -1)
        blank = Samples(zeros.astype(INT32), zeros.astype(head.wide))
        x = x.with_side(i, head.holding(blank))
        wanted = wanted.with_side(i, emptied(head).holding(blank))
    return gradients_in_chunks(body, x, cotangents, wanted, x.chunk_size)


def slope(body: Applying, x: Inputs, early: Inputs, dx: Inputs) -> Array:
    """The sampled heads' part of a weighted sum's tangent. It is exact, but its transpose is not.

    `early` has the weights, and the samples that were drawn with them as the cotangent.
    """
    assert early.weights is not None
    # The loop's transpose reads constants. Higher derivatives reach the weights in the last line.
    drawn = jax.lax.stop_gradient(early)
    x, moving = dataclasses.replace(x, weights=drawn.weights), emptied(dx)
    for i, tangent in sampled_heads(dx).items():
        x = x.with_side(i, x.head(i).holding(drawn.head(i).samples))
        moving = moving.with_side(i, tangent)
    _, d_each = jvp_of(lambda moved: in_chunks(body, moved, x.chunk_size), x, moving)
    return (resharded(early.weights, spec_of(d_each.loss)) * d_each.loss).sum()


@dataclasses.dataclass(frozen=True)
class Sparsifying(Applying):
    """A body in which some heads are sampled."""

    def estimator(self, wanted: Inputs) -> "_Estimating | None":
        slots = sum(head.sampling.count for head in sampled_heads(wanted).values() if head.sampling)
        if slots == 0:
            return None
        return _Estimating(self.class_axes, self.heads, self.may_ignore, slots, self)

    def pull_side(
        self, chunk: Chunk, x: Inputs, number: int, gradient: Gradient, wanted: Any, totals: Any
    ) -> AnyLogits:
        if not is_sampled(wanted) or is_empty(wanted.sampling):
            return super().pull_side(chunk, x, number, gradient, wanted, totals)
        head = x.head(number)
        assert head.sampling is not None
        bits, rows = head.sampling.bits, jax.lax.stop_gradient(gradient.values)
        samples = sparsify.sparsify(chunk.shard, rows, _uniform(bits), head.sampling.count)
        classes = chunk.shard.split(self.class_axes[number])
        if classes.axes:
            samples = _in_shared_slots(samples, _uniform(mix(bits)), classes)
        return emptied(head).holding(jax.tree.map(lambda a: where_kept(x.kept, a), samples))


def _uniform(bits: Array) -> Array:
    return (bits >> 8).astype(F32) * 2.0**-24


def _in_shared_slots(own: Samples, starts: Array, classes: Split) -> Samples:
    """The loop adds up what the devices give. So they sample again, and fill different slots.

    A slot that is another device's holds 0 in both its id and its value.
    """
    kept = sparsify.plain(own.values, starts, own.ids.shape[-1], classes.axes)
    ids = jnp.take_along_axis(own.ids, kept.ids, -1, mode="clip") + classes.start
    return Samples(jnp.where(kept.values == 0, 0, ids), kept.values)


@dataclasses.dataclass(frozen=True)
class _Estimating(OnSlots):
    """`sparsifying` goes through its tokens in smaller chunks."""

    sparsifying: Sparsifying

    def pull(
        self, chunk: Chunk, x: Inputs, cotangents: PerToken, wanted: Inputs, totals: Inputs
    ) -> tuple[PerToken, Inputs]:
        x = dataclasses.replace(x, logits=tuple(self.on_shard(chunk, x)))
        heads = sampled_heads(wanted)
        if x.weights is None:
            results, found = with_samples(self.sparsifying, x, cotangents, wanted)
            found = added(found, totals)
            samples = {i: found.head(i).samples for i in heads}
        else:  # This is the transpose of `slope`, whose samples already hold the weights.
            results, found = PerToken(), emptied(x)
            factors = cotangents.loss / jnp.where(x.weights == 0, 1, x.weights)
            samples = {i: self._drawn_early(chunk, x, i, factors) for i in heads}
        for i, own in heads.items():
            gradient = pull_samples(chunk.shard, x.head(i), samples[i], own, totals.head(i))
            found = found.with_side(i, gradient)
        return results, found

    def _drawn_early(self, chunk: Chunk, x: Inputs, number: int, factors: Array) -> Samples:
        """Those of this device's classes, times each token's factor."""
        samples = x.head(number).samples
        ids = chunk.shard.split(self.class_axes[number]).local(samples.ids, elsewhere=-1)
        counts = x.kept[:, None] & (ids >= 0) & (samples.values != 0)
        return Samples(ids, jnp.where(counts, samples.values * factors[:, None], 0))
