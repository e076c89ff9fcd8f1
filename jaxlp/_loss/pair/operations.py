"""The sums of a divergence and their first derivatives, as operations."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.operation.kernel import Buffer
from jaxlp._core.records import named, only, overlaid
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.weighting import is_dropped
from jaxlp._loss.on_rows import CLASSES, Linear, LinearOnRows, OnRows, on_shard
from jaxlp._loss.pair import kernels
from jaxlp._loss.pair.rows import Both, Pair, PairSums, Pulls

_Pushed = Linear[Pair, Both]  # With the tangents of the logits.
Pulled = Linear[Pair, Array]  # With the cotangent of the divergence.


def pair_on(shard: Shard, x: Pair) -> tuple[Shard, Pair]:
    shard, classes = on_shard(shard, x.own.classes)
    limit = classes.real_length[None] if classes.axes else None
    return shard, dataclasses.replace(x.with_sides(classes=classes), class_limit=limit)


@dataclasses.dataclass(frozen=True)
class SumPair(OnRows[Pair, PairSums]):
    def buffers(self, x: Pair) -> PairSums:
        return kernels.sum_buffers(x)

    def run(self, shard: Shard, x: Pair) -> PairSums:
        return jax.tree.map(shard.split(CLASSES).sum, kernels.sums(*pair_on(shard, x)))


@dataclasses.dataclass(frozen=True)
class PairTangent(LinearOnRows[Pair, Both, Array]):
    """From the tangents of the logits to that of the divergence."""

    def buffers(self, x: _Pushed) -> Array:
        return kernels.each_token(x.point)

    def run(self, shard: Shard, x: _Pushed) -> Array:
        return shard.split(CLASSES).sum(kernels.tangent(*pair_on(shard, x.point), x.direction))

    def transpose(self, known: _Pushed, linear: _Pushed, cotangents: Array) -> _Pushed:
        found = Both()
        for of in named(linear.direction):
            found = overlaid(found, PairGradient(of)(Linear(known.point, cotangents)))
        return Linear(linear.point, found)


@dataclasses.dataclass(frozen=True)
class PairGradient(LinearOnRows[Pair, Array, Both]):
    """From the cotangent of the divergence to the gradient `of` its own side or the other."""

    of: str

    def buffers(self, x: Pulled) -> Both:
        side = x.point.own if self.of == "own" else x.point.other
        return Both(
            **{self.of: Buffer(side.values.shape, side.gradient_dtype or side.values.dtype)}
        )

    def run(self, shard: Shard, x: Pulled) -> Both:
        pair = _without_unused_infinities(x.point, x.direction)
        return kernels.gradient(*pair_on(shard, pair), x.direction, self.buffers(x))

    def transpose(self, known: Pulled, linear: Pulled, cotangents: Both) -> Pulled:
        primals = only(known.point.logits, cotangents)
        tangents = jax.tree.map(lambda c, primal: c.astype(primal.dtype), cotangents, primals)
        return Linear(linear.point, PairTangent()(Linear(known.point.unrounded, tangents)))


def _without_unused_infinities(x: Pair, cotangent: Array) -> Pair:
    """Ignores each infinite row whose cotangent is 0, since 0 times its gradient would be NaN."""
    unused = is_dropped(cotangent, x.pulls.other)
    labels = jnp.where(unused, x.query.skip_label, x.query.labels)
    pulls = Pulls(x.pulls.own, jnp.where(unused, 0, x.pulls.other))
    return dataclasses.replace(x, query=dataclasses.replace(x.query, labels=labels), pulls=pulls)
