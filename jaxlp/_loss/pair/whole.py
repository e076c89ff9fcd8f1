"""Both softmaxes, the sums and perhaps a gradient, from one read of rows that are not split."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import nan_unless
from jaxlp._core.records import jvp_of
from jaxlp._core.sharding.signature import Shard
from jaxlp._loss.dense import Dense
from jaxlp._loss.on_rows import Linear, OnRows
from jaxlp._loss.pair import kernels
from jaxlp._loss.pair.operations import PairGradient, Pulled, SumPair, pair_on
from jaxlp._loss.pair.rows import Both, Normalizer, Pair, Summary
from jaxlp._loss.softmax.operations import Softmax, softmax
from jaxlp._loss.softmax.rows import Rows, Statistics

# Sums of the same terms in another order agree to within this many epsilons.
_SAME_TOTAL = 16


def in_steps(x: Pair) -> Summary:
    """Of whole rows, also where the caller splits the classes."""
    x = _normalized(x.unrounded, softmax)
    return Summary(x.normalizers, jax.tree.map(x.own.classes.sum, SumPair()(x)))


@dataclasses.dataclass(frozen=True)
class WholePair(OnRows[Pair, Summary]):
    """`in_steps`, where the caller splits no classes."""

    def buffers(self, x: Pair) -> Summary:
        return kernels.summary_buffers(x)

    def run(self, shard: Shard, x: Pair) -> Summary:
        if _has_kernel(shard, x, kernels.WHOLE):
            return _with_ignored_totals(x, kernels.whole(x))
        x = _normalized(x, functools.partial(Softmax().run, shard))
        return Summary(x.normalizers, SumPair().run(shard, x))

    def jvp(self, x: Pair, dx: Pair) -> tuple[Any, Any]:
        return jvp_of(in_steps, x, dx)


@dataclasses.dataclass(frozen=True)
class WholePairWithGradient(OnRows[Pulled, tuple[Summary, Both]]):
    """`WholePair`, and then `PairGradient` with what it finds."""

    gradient: PairGradient

    def buffers(self, x: Pulled) -> tuple[Summary, Both]:
        return kernels.summary_buffers(x.point), self.gradient.buffers(x)

    def run(self, shard: Shard, x: Pulled) -> tuple[Summary, Both]:
        if _has_kernel(shard, x.point, kernels.WITH_GRADIENT):
            summary, found = kernels.with_gradient(x.point, x.direction, self.gradient.buffers(x))
            return _with_ignored_totals(x.point, summary), found
        summary = WholePair().run(shard, x.point.unrounded)
        return summary, self.gradient.run(shard, Linear(x.point.given(summary), x.direction))

    def jvp(self, x: Pulled, dx: Pulled) -> tuple[Any, Any]:
        def parts(x: Pulled) -> tuple[Summary, Both]:
            summary = in_steps(x.point)
            return summary, self.gradient(Linear(x.point.given(summary), x.direction))

        return jvp_of(parts, x, dx)


def _has_kernel(shard: Shard, x: Pair, target: str) -> bool:
    shard, x = pair_on(shard, x)
    return shard.has_kernel(target, portable=False) and not x.own.classes.axes


def _with_ignored_totals(x: Pair, found: Summary) -> Summary:
    normalizers = (Normalizer(each.max, _total(x, each.total)) for each in found.normalizers)
    return Summary(tuple(normalizers), found.sums)


def _normalized(x: Pair, statistics_of: Callable[[Rows], Statistics]) -> Pair:
    def normalizer(side: Dense) -> Normalizer:
        found = statistics_of(x.rows(side))
        return Normalizer(found.top.max, _total(x, found.sums.rest))

    own, other = normalizer(x.own), normalizer(x.other)
    # Equal logits have to give exactly 0. `excess` corrects the result for this small change.
    apart = jax.lax.stop_gradient(own.total - other.total)
    same = abs(apart) <= _SAME_TOTAL * jnp.finfo(apart.dtype).eps * own.total
    other = Normalizer(other.max, other.total + jnp.where(same, apart, 0))
    return dataclasses.replace(x, normalizers=(own, other))


def _total(x: Pair, found: Array) -> Array:
    """That of a row with no distribution is NaN, and that of an ignored one is 1."""
    total = jnp.where(x.query.kept, found, 1)
    return nan_unless(total > 0, total)
