"""A formula of the softmax and its gradient together, in fewer steps than `jax.vjp` takes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import fp16_unit, scaled
from jaxlp._core.records import Record, jvp_of, named, only
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.specs import varying_axes, varying_over
from jaxlp._core.types import F16
from jaxlp._loss.dense import Gradient
from jaxlp._loss.on_rows import Linear, OnRows
from jaxlp._loss.softmax import kernels
from jaxlp._loss.softmax.distribution import Distribution
from jaxlp._loss.softmax.operations import Softmax, SoftmaxGradient, rows_on, softmax
from jaxlp._loss.softmax.rows import Factors, LikeLogits, Point, Rows, Statistics, Sums

_Loss = tuple[Rows, Factors]


def in_one_pass(x: Rows, factors: Factors, weights: Array) -> tuple[Distribution, Gradient]:
    """With the gradient of the weighted cross-entropies. The caller splits no classes."""
    weighted = jax.tree.map(lambda factor: weights * factor, factors)
    statistics, gradient = SoftmaxWithGradient()((x, weighted))
    return Distribution(x, statistics.held()), Gradient(gradient.logits)


def in_two_passes(
    formula: Callable[[Distribution], Record], x: Rows, cotangents: Record, in_units: bool
) -> tuple[Record, Gradient]:
    """Every device goes back from its own copy of the statistics, so that no sum crosses again."""
    own = functools.partial(varying_over, varying_axes(*jax.tree.leaves((x, cotangents))))
    statistics, cotangents = jax.tree.map(own, (softmax(x.unrounded), cotangents))
    results, d_sums = _pull_sums(formula, x, statistics, cotangents)
    units = None
    if in_units:  # The statistics bound each row's gradient, so the kernel can write it in fp16.
        units = fp16_unit(_bound(x, statistics.sums, d_sums))
        d_sums = jax.tree.map(lambda d: scaled(1 / units, d), d_sums)
        x = dataclasses.replace(x, gradient_dtype=F16)
    gradient = SoftmaxGradient()(Linear(Point(x, statistics.top), d_sums))
    return results, Gradient(gradient.logits, units)


def _pull_sums(
    formula: Callable[[Distribution], Record], x: Rows, y: Statistics, cotangents: Record
) -> tuple[Record, Sums]:
    def run(sums: Sums) -> tuple[dict[str, Array], Record]:
        results = formula(Distribution(x, Statistics(y.top, sums)))
        return named(only(results, cotangents)), results

    _, pull, results = jax.vjp(run, y.sums, has_aux=True)
    (d_sums,) = pull(named(cotangents))
    return results, d_sums


def _bound(x: Rows, sums: Sums, cotangents: Sums) -> Array:
    """For each token, on the elements of its gradient."""
    sizes = jax.tree.map(abs, cotangents)
    scale = 1 if x.query.scales.row_scale is None else x.query.scales.row_scale
    largest_weight = 1 if x.query.class_weights is None else abs(x.query.class_weights).max()
    bound = sizes.rest * scale * sums.rest + sizes.pivot_logit + sizes.gap * largest_weight
    if sizes.moment is not None:
        bound += sizes.moment * (scale * sums.moment + sums.rest)
    if sizes.picked is not None:
        bound += sizes.picked.sum(-1)
    # The cotangents themselves, divided by the unit, have to fit in f32.
    floor = sum(size.sum(range(1, size.ndim)) for size in jax.tree.leaves(sizes)) * 2.0**-100
    return jnp.maximum(bound * abs(x.shaping.scale), floor)


@dataclasses.dataclass(frozen=True)
class SoftmaxWithGradient(OnRows[_Loss, tuple[Statistics, LikeLogits]]):
    """The statistics, and the gradient of the sum of the cross-entropies with these factors."""

    def buffers(self, x: _Loss) -> tuple[Statistics, LikeLogits]:
        rows, _ = x
        return kernels.statistics_buffers(rows), LikeLogits(kernels.gradient_buffer(rows))

    def run(self, shard: Shard, x: _Loss) -> tuple[Statistics, LikeLogits]:
        rows, factors = x
        own_shard, own_rows = rows_on(shard, rows)
        if not own_rows.classes.axes and kernels.has_with_gradient(own_shard, own_rows):
            statistics, gradient = kernels.with_gradient(own_rows, factors)
            return statistics, LikeLogits(gradient)
        # Split classes have to be merged between the two passes.
        statistics = Softmax().run(shard, rows)
        return statistics, SoftmaxGradient().run(shard, _for_gradient(rows, factors, statistics))

    def jvp(self, x: _Loss, dx: _Loss) -> tuple[Any, Any]:
        def parts(x: _Loss) -> tuple[Statistics, LikeLogits]:
            rows, factors = x
            statistics = Softmax()(rows.unrounded).held()
            return statistics, SoftmaxGradient()(_for_gradient(rows, factors, statistics))

        return jvp_of(parts, x, dx)


def _for_gradient(x: Rows, factors: Factors, y: Statistics) -> Linear[Point, Sums]:
    ones = jnp.ones_like(y.sums.rest)
    _, d_sums = _pull_sums(lambda found: found.cross_entropy(factors), x, y.held(), ones)
    return Linear(Point(x, y.top), dataclasses.replace(d_sums, moment=None))  # type: ignore[arg-type]
