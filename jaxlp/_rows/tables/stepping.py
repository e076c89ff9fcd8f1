"""The operations on a group's gradient: a step by it, and the sum of its squares."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.operation.base import Operation, X, Y
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.records import jvp_of, named, only, overlaid
from jaxlp._core.sharding.partitioning import ShardedOperation
from jaxlp._core.sharding.signature import Operand, Result, Shard, Signature, Sum
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.types import INT32, sum_dtype
from jaxlp._rows.rounding import seeds_of_step, seeds_on_shard
from jaxlp._rows.sums.updates import SetRows, Write
from jaxlp._rows.tables import kernels, plain
from jaxlp._rows.tables.features import FeatureAxes, for_kernels
from jaxlp._rows.tables.group import Group
from jaxlp._rows.tables.operands import Gradient, Update
from jaxlp._rows.tables.optimizers import Rates, Rule, Trained
from jaxlp._rows.tables.split_columns import step_some_columns
from jaxlp._rows.types import Feature


def step_rows(
    old: Trained,
    rule: Rule,
    features: Sequence[Feature],
    gradients: Sequence[Array],
    rates: Rates,
    step_count: Array,
    seeds: Array | None,
) -> Trained:
    row_count, width = old.tables.shape
    factors = rule.factors(rates, step_count)
    seeds = None if seeds is None else seeds_of_step(seeds, step_count, width)
    features = for_kernels(features, sum_dtype(old.tables.dtype, gradients[0].dtype))
    gradient = Gradient(tuple(gradients), features, row_count)
    return _split_like(StepRows()(Update(old, gradient, factors, seeds, rule)), old)


def sum_of_squares(group: Group, features: Sequence[Feature], gradients: Sequence[Array]) -> Array:
    features = for_kernels(features, sum_dtype(gradients[0].dtype))
    return SumSquares()(Gradient(tuple(gradients), features, group.row_count))


@dataclass(frozen=True)
class StepRows(ShardedOperation[Update, Trained]):
    """Steps the rows that the features name, and their moments."""

    def signature(self, x: Update) -> Signature:
        axes = FeatureAxes(x.gradient.features)
        new = jax.tree.map(lambda old: Result(("rows", "width")[: old.ndim], old.dtype), x.old)
        operands = replace(
            x,
            old=jax.tree.map(lambda result: Operand(*result.axes), new),
            gradient=_operands(x.gradient, axes),
            factors=Operand("factor"),
            seeds=Operand("seed"),
        )
        # Every shard of the table sees the whole batch, so that each row takes one step.
        whole = (*axes.leading, *axes.inner, "factor", "seed")
        return Signature.of(operands, new, whole=whole, pinned=("rows", "width"))

    def run(self, shard: Shard, x: Update) -> Trained:
        held = shard.split("rows")
        first_row = jnp.array([held.start], INT32) if held.axes else None
        gradient = replace(x.gradient, first_row=first_row)
        x = replace(x, gradient=gradient, seeds=seeds_on_shard(shard, x.seeds))
        if x.rule.row_wise and shard.split("width").axes:
            return step_some_columns(shard, x)
        return kernels.step_rows(shard, x)

    def jvp(self, x: Update, dx: Update) -> tuple[Trained, Trained]:
        def from_stand_in(x: Update) -> Trained:
            x = jax.tree.map(resharded, x)
            ids, moved = plain.stepped_rows(x)
            return jax.tree.map(lambda old, rows: SetRows()(Write(old, ids, rows)), x.old, moved)

        y = self(x)
        _, dy = jvp_of(from_stand_in, x, dx)
        return y, _split_like(dy, y)

    def transpose(self, known: Update, linear: Update, cotangents: Trained) -> Update:
        raise TypeError("a TableSet's update is not a linear function; use jax.vjp")

    def batch(self, batch: Batch[Update]) -> Mapped[Trained]:
        return _one_example_at_a_time(self, batch)


@dataclass(frozen=True)
class SumSquares(ShardedOperation[Gradient, Array]):
    """Adds up the squares of the gradient's elements."""

    def signature(self, x: Gradient) -> Signature:
        axes = FeatureAxes(x.features)
        dtype = sum_dtype(x.of_bags[0].dtype)
        # A row's sum needs the whole batch, so the devices that split that share out the columns.
        return Signature.of(
            _operands(x, axes),
            Result((), dtype, Sum(("width",), dtype)),
            whole=axes.inner,
            moves=dict.fromkeys(axes.leading, "width"),
        )

    def run(self, shard: Shard, x: Gradient) -> Array:
        of_bags = tuple(shard.unpad(gradient, ("width",), 0) for gradient in x.of_bags)
        return kernels.row_squares(shard, replace(x, of_bags=of_bags)).sum()

    def jvp(self, x: Gradient, dx: Gradient) -> tuple[Array, Array]:
        _, dy = jvp_of(lambda x: plain.row_squares(jax.tree.map(resharded, x)).sum(), x, dx)
        return self(x), dy

    def transpose(self, known: Gradient, linear: Gradient, cotangent: Array) -> Gradient:
        raise TypeError("a TableSet's gradient_norm is not a linear function; use jax.vjp")

    def batch(self, batch: Batch[Gradient]) -> Mapped[Array]:
        return _one_example_at_a_time(self, batch)


def _operands(x: Gradient, axes: FeatureAxes) -> Gradient:
    of_bags = tuple(Operand(*bags, "width") for bags in axes.bags)
    return replace(x, of_bags=of_bags, features=axes.operands)


def _split_like(arrays: Trained, others: Trained) -> Trained:
    return jax.tree.map(lambda array, other: resharded(array, spec_of(other)), arrays, others)


def _one_example_at_a_time(operation: Operation[X, Y], batch: Batch[X]) -> Mapped[Y]:
    def split_first_axis(arrays: Any, mesh_axis: Hashable) -> Any:
        return jax.tree.map(lambda x: resharded(x, (mesh_axis, *spec_of(x)[1:])), arrays)

    mapped = only(batch.along(0, shared=named(batch.operands)), batch.in_axes)
    mapped = split_first_axis(mapped, None)  # A loop cannot run along a sharded axis.
    found = jax.lax.map(lambda example: operation(overlaid(batch.operands, example)), mapped)
    return Mapped(split_first_axis(found, batch.mesh_axis))
